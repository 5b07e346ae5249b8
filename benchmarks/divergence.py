"""KL divergence from the float model, by the steps of `ggmlq evaluate`."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from ggmlq.evaluation.scoring import Recording, record, score
from ggmlq.files.scratch import scratch_folder
from ggmlq.kernels.cpu import usable_cpus
from ggmlq.measuring.child import run_model
from ggmlq.measuring.loaded_model import CHUNK, ModelFile
from ggmlq.measuring.texts import read_text_file
from testkit.cache import cached

from .subjects import Subject, mixed_text

# Scoring most of each chunk gives 4,023 tokens for the price of 4,608.
_CHUNKS, _FIRST_SCORED = 9, 64
METHOD = f"{_CHUNKS}x{_FIRST_SCORED}"  # names the results that are kept


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


class Result(NamedTuple):
    size: int
    kld: float
    error: float  # the standard error of that mean
    median: float


class Judge:
    """Runs the original at most once, and a file only if no result is kept under its digest."""

    def __init__(self, subject: Subject, scratch: str, threads: int | None) -> None:
        self.subject, self.scratch, self.threads = subject, Path(scratch), threads

    def _file(self, path: Path) -> ModelFile:
        return ModelFile(str(path), path.name, self.threads or usable_cpus())

    @cached_property
    def _recording(self) -> Recording:
        tokens = CHUNK * _CHUNKS
        text = read_text_file(str(mixed_text()), tokens)
        outputs = str(self.scratch / "outputs")
        task = partial(record, text, tokens, outputs, context_share=_FIRST_SCORED / CHUNK)
        return run_model(task, self._file(self.subject.path()))

    def result_of(self, quantized: Path) -> Result:
        def measure(path: Path) -> None:
            task = partial(score, self._recording)
            figures = run_model(task, self._file(quantized))
            klds = [figures[name] for name in ("mean_kld", "mean_kld_error", "median_kld")]
            path.write_text(json.dumps([quantized.stat().st_size, *klds]))

        saved = cached(f"{digest_of(quantized)}.{METHOD}.kld.json", measure)
        return Result(*json.loads(saved.read_text()))


@contextmanager
def judging(subject: Subject, threads: int | None) -> Iterator[Judge]:
    with scratch_folder() as scratch:
        yield Judge(subject, scratch, threads)
