"""KL divergence from the float model, by the steps of `ggmlq evaluate`."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ggmlq.api.evaluation_run import EvaluationRun, Source
from ggmlq.api.runnable import read_text, scratch_folder
from ggmlq.measuring.evaluation import Recording
from ggmlq.measuring.runner import CHUNK
from ggmlq.sources.spec import SourceSpec
from testkit.cache import cached

from .subjects import Subject, mixed_text


class Result(NamedTuple):
    size: int
    kld: float
    median: float


@contextmanager
def _opened(path: Path) -> Iterator[Source]:
    spec = SourceSpec(str(path))
    with closing(spec.open()) as model:
        yield Source(spec, model)


class Judge:
    """Runs the original at most once, and a file only if no result is kept under its digest."""

    def __init__(self, subject: Subject, scratch: str, threads: int | None) -> None:
        self.subject, self.scratch, self.threads = subject, Path(scratch), threads
        self._steps = EvaluationRun(scratch, threads, progress=None, passes=0)

    @cached_property
    def _recording(self) -> Recording:
        text, tokens = read_text(str(mixed_text())), CHUNK * self.subject.chunks
        with _opened(self.subject.path()) as original:
            return self._steps.record(original, text, tokens)[1]

    def result_of(self, quantized: Path) -> Result:
        def measure(path: Path) -> None:
            with _opened(quantized) as source:
                divergences = self._steps.score(source, self._recording).divergences
            size = quantized.stat().st_size
            path.write_text(json.dumps([size, divergences.mean(), np.median(divergences)]))

        with quantized.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:24]
        saved = cached(f"{digest}.{self.subject.chunks}.kld.json", measure)
        return Result(*json.loads(saved.read_text()))


@contextmanager
def judging(subject: Subject, threads: int | None) -> Iterator[Judge]:
    with scratch_folder() as scratch:
        yield Judge(subject, scratch, threads)
