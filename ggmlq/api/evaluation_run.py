"""The steps of an evaluation, each in a process of its own."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ..errors import BadValueError, printable
from ..measuring.child import Progress, run_in_child
from ..measuring.evaluation import (
    NotFiniteError,
    Recording,
    Scores,
    check_loads,
    choose_chunks,
    record,
    score,
)
from ..measuring.runner import ModelFile
from ..measuring.texts import Text
from ..model.model import LazyModel
from ..qtype import QType, is_quantized
from ..remarks import note
from ..sources.spec import SourceSpec
from ..stages import advance
from .runnable import converted_file, is_runnable_as_stored, stored_file, usual_type


class Source(NamedTuple):
    spec: SourceSpec
    model: LazyModel


@dataclass
class EvaluationRun:
    """Weights are decoded to floats before they are run.

    On a CPU, llama.cpp would otherwise round each matrix's inputs to eight bits as well. That loss
    is not the file's, and differs from one build to the next.
    """

    scratch: str
    threads: int | None
    progress: Progress | None
    passes: int  # over the text: each model's, and perhaps one that writes it
    _started: int = 0
    _float_type: QType | None = QType.F16  # None to run files as they are stored

    def check_loads(self, source: Source) -> None:
        if is_runnable_as_stored(*source):
            file = stored_file(*source, self.threads)
            run_in_child(partial(check_loads, file), file.name, self._show)

    def record(
        self, original: Source, text: Text | None, tokens: int
    ) -> tuple[str | None, Recording]:
        """Also returns the name of the text, or None if the original wrote it."""
        if is_quantized(usual_type(original.model)):  # decoded, it might not fit in memory
            self._float_type = None
            note(f"{printable(original.spec.path)} is quantized, so all files ran as stored.")
            return self._record(self._file(original), text, tokens)
        try:
            file = self._file(original)
        except BadValueError:  # a weight may be too large for F16; another fault will recur below
            pass
        else:
            with suppress(NotFiniteError):  # or what the weights compute may be
                return self._record(file, text, tokens)
        self._float_type = QType.BF16
        self.passes += self._started
        return self._record(self._file(original), text, tokens)

    def score(self, source: Source, recording: Recording) -> Scores:
        file = self._file(source)
        self._started += 1
        return run_in_child(partial(score, file, recording), file.name, self._show)

    def _record(
        self, file: ModelFile, text: Text | None, tokens: int
    ) -> tuple[str | None, Recording]:
        def show_writing(done: int, total: int) -> None:
            if done == 0:
                self.passes += 1
                self._started += 1
            self._show(done, total)

        job = partial(choose_chunks, file, text, tokens)
        text_name, chunks = run_in_child(job, file.name, show_writing)
        self._started += 1
        saved = os.path.join(self.scratch, "outputs")
        return text_name, run_in_child(partial(record, file, chunks, saved), file.name, self._show)

    def _file(self, source: Source) -> ModelFile:
        qtype = self._float_type
        matrices = (t for t in source.model.tensors if t.size > t.columns and not t.tags.kept)
        as_wanted = qtype is None or all(tensor.qtype is qtype for tensor in matrices)
        if as_wanted and is_runnable_as_stored(*source):
            return stored_file(*source, self.threads)
        path = os.path.join(self.scratch, "decoded.gguf")
        return converted_file(source.spec, qtype or QType.BF16, path, self.threads)

    def _show(self, done: int, total: int) -> None:
        counts = (self._started - 1) * total + done, self.passes * total
        advance("evaluating", *counts)
        if self.progress:
            self.progress(*counts)
