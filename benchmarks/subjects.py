"""The models, text and calibration files that quality is measured on."""

import hashlib
import itertools
from pathlib import Path
from typing import NamedTuple

import ggmlq
from testkit.cache import cached, download
from testkit.peers import UnavailableError
from testkit.real import real_file, real_imatrix

_FORTUNES = Path("/usr/share/games/fortunes")
_TOPICS = ("education", "food", "law", "literature", "science", "sports")
_OTHER_TOPICS = ("computers", "cookie", "definitions", "people", "politics", "songs-poems", "work")
_PASSAGE = 2000  # characters, or about a chunk


class Subject(NamedTuple):
    file: str
    repository: str = ""  # if the test kit does not build it

    @property
    def stem(self) -> str:
        return self.file.removesuffix(".gguf")

    def checkpoint(self) -> Path:
        return download(self.repository, ("*.json", "model.safetensors", "merges.txt"))

    def path(self) -> Path:
        def convert(path: Path) -> None:
            ggmlq.quantize_file(self.checkpoint(), path, self.stem.rpartition("-")[2])

        return cached(self.file, convert) if self.repository else real_file(self.file)

    def imatrix(self) -> Path:
        """llama-imatrix's."""
        self.path()
        return real_imatrix(self.file)

    def calibration(self, threads: int | None = None, tokens: int | None = None) -> Path:
        """ggmlq's, on the model's own text."""
        name = f"{self.stem}.calibration{tokens or ''}.gguf"

        def calibrate(path: Path) -> None:
            ggmlq.calibrate_model(self.path(), path, tokens=tokens, threads=threads)

        return cached(name, calibrate)


SUBJECTS = {
    "SmolLM2-1.7B": Subject("smollm2-1.7b-bf16.gguf", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    "granite-4.0-350m": Subject("granite-4.0-350m-bf16.gguf", "ibm-granite/granite-4.0-350m"),
    "SmolLM2-135M": Subject("smollm2-bf16.gguf"),
    "GPT-2": Subject("gpt2-f16.gguf"),
    "pythia-160m": Subject("pythia-160m-f16.gguf", "EleutherAI/pythia-160m"),
}


def _quotations(topics: tuple[str, ...]) -> str:
    if not _FORTUNES.is_dir():
        raise UnavailableError("the text needs Debian's package `fortunes`")
    entries = (e for topic in topics for e in (_FORTUNES / topic).read_text().split("\n%\n"))
    lines = {" ".join(entry.split()) for entry in entries}
    long = (line for line in lines if len(line) >= 500 and line.isprintable())
    return "\n\n".join(sorted(long, key=lambda line: hashlib.sha256(line.encode()).digest()))


def _in_turn(texts: list[str], length: int) -> list[str]:
    """Passages of each text in turn, until one runs out."""
    cut = [
        [text[at : at + length] for at in range(0, len(text) - length, length)] for text in texts
    ]
    return list(itertools.chain.from_iterable(zip(*cut, strict=False)))


def mixed_text() -> Path:
    """Passages of literary quotations, of Python's language reference and of code, in turn."""

    def build(path: Path) -> None:
        others = (real_file(name).read_text() for name in ("evaluation.txt", "code.txt"))
        path.write_text("\n\n".join(_in_turn([_quotations(_TOPICS), *others], _PASSAGE)))

    return cached("mixed.txt", build)


def calibration_passages() -> list[str]:
    """Other quotations, and docstrings, for a peer that needs a text. Each fills a chunk."""
    texts = [_quotations(_OTHER_TOPICS), real_file("calibration.txt").read_text()]
    return _in_turn(texts, 3 * _PASSAGE // 2)
