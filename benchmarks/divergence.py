"""Mean KL divergence from the float model, as llama-perplexity measures it."""

import hashlib
import re
from pathlib import Path

from testkit.cache import cached
from testkit.peers import run
from testkit.real import real_file

CHUNKS = {"evaluation.txt": 6, "code.txt": 4}


def _perplexity(model: Path, text: str, *arguments: object) -> str:
    done = run(
        "llama-perplexity",
        "-m",
        model,
        "-c",
        512,
        "-b",
        512,
        "--chunks",
        CHUNKS[text],
        "-t",
        1,
        *arguments,
    )
    return done.stdout + done.stderr


def mean_kld(quantized: Path, original: str, text: str = "evaluation.txt") -> float:
    """A result is kept under the file's digest, because each takes up to a minute."""

    def save_logits(path: Path) -> None:
        _perplexity(real_file(original), text, "-f", real_file(text), "--kl-divergence-base", path)

    def measure(path: Path) -> None:
        logits = cached(f"{original}.{text}.{CHUNKS[text]}.logits", save_logits)
        output = _perplexity(quantized, text, "--kl-divergence-base", logits, "--kl-divergence")
        path.write_text(re.findall(r"Mean\s+KLD:\s+([0-9.]+)", output)[0])

    with quantized.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:24]
    return float(cached(f"{digest}.{text}.{CHUNKS[text]}.kld", measure).read_text())
