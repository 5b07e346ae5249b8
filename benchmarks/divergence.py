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


class Result(NamedTuple):
    size: int
    kld: float
    median: float


class Judge:
    """Runs the original at most once, and a file only if no result is kept under its digest."""

    def __init__(self, subject: Subject, scratch: str, threads: int | None) -> None:
        self.subject, self.scratch, self.threads = subject, Path(scratch), threads

    def _file(self, path: Path) -> ModelFile:
        return ModelFile(str(path), path.name, self.threads or usable_cpus())

    @cached_property
    def _recording(self) -> Recording:
        tokens = CHUNK * self.subject.chunks
        text = read_text_file(str(mixed_text()), tokens)
        task = partial(record, text, tokens, str(self.scratch / "outputs"))
        return run_model(task, self._file(self.subject.path()))

    def result_of(self, quantized: Path) -> Result:
        def measure(path: Path) -> None:
            task = partial(score, self._recording)
            figures = run_model(task, self._file(quantized))
            size = quantized.stat().st_size
            path.write_text(json.dumps([size, figures["mean_kld"], figures["median_kld"]]))

        with quantized.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:24]
        saved = cached(f"{digest}.{self.subject.chunks}.stored-kld.json", measure)
        return Result(*json.loads(saved.read_text()))


@contextmanager
def judging(subject: Subject, threads: int | None) -> Iterator[Judge]:
    with scratch_folder() as scratch:
        yield Judge(subject, scratch, threads)
