"""SmolLM2-1.7B as a whole file: beside llama-quantize, and beside a plain copy."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from testkit.peers import UnavailableError, program

from .files import ours, scratch, usages
from .subjects import SUBJECTS
from .tables import print_table

_SUBJECT = SUBJECTS["SmolLM2-1.7B"]
_COPY_BUFFER = 1 << 20


def beside_llama_quantize() -> None:
    source, peer, rows = _SUBJECT.path(), program("llama-quantize"), []
    with scratch() as folder:
        out = folder / "out"
        jobs = {"no imatrix": [], "the same calibration": ["--imatrix", _SUBJECT.calibration()]}
        for label, flags in jobs.items():
            (mine,) = usages(ours(source, out, "q4_k_m", *flags), rounds=2)
            (theirs,) = usages([peer, *flags, source, out, "q4_k_m", 1], rounds=1)
            rows.append(
                [label, *mine.cells, *theirs.cells, f"{theirs.seconds / mine.seconds:.1f}x"]
            )
    heads = ["importance", "CPU s", "MiB", "peer's CPU s", "peer's MiB", "speed-up"]
    print_table("SmolLM2-1.7B to q4_k_m, one thread", heads, rows)


def _cold_seconds(source: Path, out: Path, job: Callable[[], object]) -> float:
    with source.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    out.unlink(missing_ok=True)
    os.sync()
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def cold_cache() -> None:
    if not hasattr(os, "posix_fadvise"):
        raise UnavailableError("emptying the page cache needs posix_fadvise")
    source = _SUBJECT.path()
    with scratch() as folder:
        out = folder / "out"

        def copy() -> None:
            with source.open("rb") as reader, out.open("wb") as writer:
                shutil.copyfileobj(reader, writer, _COPY_BUFFER)
                writer.flush()
                os.fsync(writer.fileno())

        def quantizing(target: str) -> Callable[[], object]:
            command = list(map(str, ours(source, out, target, "--quiet", threads=2)))
            return lambda: subprocess.run(command, check=True)

        jobs = {"a plain copy": copy, "q8_0": quantizing("q8_0"), "q4_k_m": quantizing("q4_k_m")}
        rounds = [[_cold_seconds(source, out, job) for job in jobs.values()] for _ in range(2)]
    best = [min(times) for times in zip(*rounds, strict=True)]
    rows = [[job, f"{t:.1f}", f"{t / best[0]:.2f}"] for job, t in zip(jobs, best, strict=True)]
    print_table(
        "SmolLM2-1.7B from a cold cache, two threads", ["job", "wall s", "over the copy"], rows
    )
