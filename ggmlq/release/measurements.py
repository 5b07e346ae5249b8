"""The steps of a release that run the model: calibrating it, and evaluating its files."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from .. import __version__
from ..calibration.calibrate_model import largest_size, run_calibration, would_write
from ..checkpoints.description import CARD
from ..errors import (
    BadValueError,
    MissingExtraError,
    RuntimeFailedError,
    UnknownArchitectureError,
    option,
    printable,
)
from ..evaluation.evaluate_models import DEFAULT_TOKENS, logits_size, run_evaluation
from ..files.input_file import quick_stamp, source_stamps
from ..job import Job
from ..measuring.child import require_llama
from ..measuring.runnable import check_runnable, copy_size, is_streamed
from ..measuring.texts import EVALUATION_TEXT, PYTHON_MANUAL, Text
from ..model.naming import last_name
from ..remarks import collecting, note, warn
from .identity import Identity
from .record import Artifact, Record, digest
from .report import MEASURES

CALIBRATION = "calibration"  # its key in the record

_PRIVATE = "the publisher's text"  # is all that a release says of the user's


class Measurements:
    """Calibrates and evaluates in the work folder, unless the record has the results already."""

    def __init__(
        self,
        job: Job,
        record: Record,
        identity: Identity,
        texts: Sequence[Text],
        tokens: int | None,
        chunk_size: int | None,
    ) -> None:
        self._job, self._record, self._identity, self._tokens = job, record, identity, tokens
        self.texts, self.source_digest = texts, _source_digest(job)
        self._chunk_size = chunk_size
        # Without permission, a packed source's codes are only copied, which needs no importance.
        rounds = job.options.allow_requantize or not job.model.in_own_codes
        self.calibrates = job.options.imatrix is None and (rounds or chunk_size is not None)

        # A text's name would go into the imatrix, and from there into every file.
        self._unnamed = [
            replace(text, name=f"{_PRIVATE} {number}" if len(texts) > 1 else _PRIVATE)
            for number, text in enumerate(texts, 1)
        ]
        # Evaluating on the text that was calibrated on would flatter the files.
        halves = [text.hold_out() for text in self._unnamed if self.calibrates]
        self._calibration_texts = [start for start, _ in halves]
        self._evaluation_texts = [end for _, end in halves if end] if halves else self._unnamed
        lengths = (tokens, chunk_size) if chunk_size else (tokens,)
        self._calibration_inputs = digest(self._calibration_texts, *lengths)
        self._stopgap: Artifact | None = None  # a calibration that a lack of memory made poorer
        self.can_run = self._check_can_run()
        earlier = self.finished_calibration() if self.can_run else None
        if earlier and PYTHON_MANUAL in str(earlier.facts.get("on")):
            self._stopgap = earlier if would_write(job, tokens, chunk_size) else None

    def room_needed(self, *, will_calibrate: bool) -> int:
        """Return about the bytes of the model's float copy, its logits and a coming calibration."""
        if not self.can_run:
            return 0
        job = self._job
        copy = copy_size(job, keep_f32=not is_streamed(job))
        logits = logits_size(job.model, self._evaluation_text(), self._evaluation_tokens())
        return copy + logits + (largest_size(job.model) if will_calibrate else 0)

    def finished_calibration(self) -> Artifact | None:
        if not self.calibrates:
            return None
        found = self._record.finished(CALIBRATION, self.source_digest, self._calibration_inputs)
        return None if found is self._stopgap else found

    def calibrate(self) -> None:
        work, texts = self._record.work, self._calibration_texts
        path = os.path.join(work, self._identity.calibration_name)
        if earlier := self.finished_calibration():
            if earlier.name != self._identity.calibration_name:  # the model was given another name
                shutil.copyfile(earlier.paths[0], path)
                self._add_calibration(path, str(earlier.facts.get("on", "")))
        elif self.calibrates and self.can_run:
            if self._stopgap:
                note("The model was calibrated again, since it now has the memory to write a text.")
            with self._running():
                report = run_calibration(
                    self._job,
                    work,
                    path,
                    texts,
                    self._tokens,
                    self._chunk_size,
                    force=True,
                    kept_as=self._record.path(CALIBRATION),
                )
                public = " and ".join(report.texts) or "text that the model wrote"
                origin = _PRIVATE if texts else public
                origin += f", in chunks of {self._chunk_size:,}" if self._chunk_size else ""
                self._add_calibration(path, f"{report.tokens:,} tokens of {origin}")

    def evaluate(self, files: Sequence[Artifact]) -> None:
        """Give the files their measures, all from one text, or those could not be compared."""
        text, tokens = self._evaluation_text(), self._evaluation_tokens()
        inputs = digest(__version__, self._evaluation_texts, tokens)
        waiting = [file for file in files if file.facts.get("evaluation") != inputs]
        for file in waiting:
            for fact in ("evaluation", "on", "original_perplexity", *MEASURES):
                file.facts.pop(fact, None)
        if not (waiting and self.can_run):
            return
        origin = _PRIVATE if text else EVALUATION_TEXT
        if self.texts and not text:
            note("The text is too short to hold a part out, so the files are not evaluated on it.")
        with self._running():
            paths = [file.paths[0] for file in waiting]
            report = run_evaluation(
                self._job, self._record.work, paths, text, tokens, are_trusted=True
            )
            on = f"{report.scored:,} {report.scored_unit}s of {origin}"
            on += ", which calibration did not see" if self.calibrates else ""
            for file, result in zip(waiting, report.models, strict=True):
                measured = {name: getattr(result, name) for name in MEASURES}
                measured["original_perplexity"] = report.original_perplexity
                file.facts |= {name: x for name, x in measured.items() if x is not None}
                file.facts |= {"evaluation": inputs, "on": on}
            self._record.save()

    def _evaluation_text(self) -> Text | None:
        if not (texts := self._evaluation_texts):
            return None
        return replace(texts[0], parts=tuple(part for text in texts for part in text.parts))

    def _evaluation_tokens(self) -> int | None:
        """Return the tokens asked for. A calibration's length only shortens the evaluation."""
        is_longer = self._tokens is not None and self._tokens >= DEFAULT_TOKENS
        return None if self.calibrates and is_longer else self._tokens

    def _add_calibration(self, path: str, on: str) -> None:
        added = self._record.add(CALIBRATION, self.source_digest, self._calibration_inputs, [path])
        added.facts["on"] = on
        self._record.publish_if_new(CALIBRATION)

    def _check_can_run(self) -> bool:
        """Return whether llama.cpp can run the model, and say why if it cannot."""
        try:
            check_runnable(self._job.model)
            require_llama()
        except MissingExtraError as error:
            self._give_up(str(error))
            return False
        except BadValueError:
            steps = "calibrated or evaluated" if self.calibrates else "evaluated"
            note(f"Only a text model that llama.cpp runs can be {steps}, and this is none.")
            return False
        if is_streamed(self._job) and not self.calibrates:
            note(f"The files were not evaluated, since {option('stream', True)} keeps no original.")
            return False
        return True

    def _give_up(self, reason: str) -> None:
        self.can_run = False
        uncalibrated = self.calibrates and self.finished_calibration() is None
        steps = "calibrated or evaluated" if uncalibrated else "evaluated"
        warn(f"The model was not {steps}. {self._in_users_terms(reason)}")

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Fail if llama.cpp fails, unless it lacks the architecture, which is no model's fault."""
        if is_streamed(self._job):
            note(
                "llama.cpp runs only local files, so a copy of the model was kept while measuring."
            )
        try:
            with collecting() as remarks:
                yield
        except (UnknownArchitectureError, MissingExtraError) as error:
            self._give_up(str(error))
        except RuntimeFailedError as error:
            raise RuntimeFailedError(
                f"{self._in_users_terms(str(error))} No card was written, and the next run keeps "
                "what is finished. `ggmlq quantize` writes a file without running it."
            ) from None
        except BadValueError as error:
            raise BadValueError(self._in_users_terms(str(error))) from None
        for warning in remarks.warnings:
            warn(self._in_users_terms(warning))
        for notice in remarks.notices:
            note(self._in_users_terms(notice))

    def _in_users_terms(self, message: str) -> str:
        """Give the texts their own names back, and leave out the work folder."""
        for text, unnamed in zip(self.texts[::-1], self._unnamed[::-1], strict=True):
            message = message.replace(unnamed.name, printable(text.name))
        return message.replace(printable(self._record.work + os.sep), "")


def _source_digest(job: Job) -> str:
    """Digest the source, but not its card or sampling defaults, which no calibration reads."""
    model, conversion = job.model, job.source.conversion
    paths = [p for p in model.files.paths if last_name(p) not in (CARD, "generation_config.json")]
    scales = [scale for _, scale in conversion.lora or ()]
    mapping = conversion.mapping if isinstance(conversion.mapping, dict) else None
    stamps: list[object] = [(last_name(path), quick_stamp(path)) for path in paths]
    if job.source.stream:  # which leaves the weights without a path
        stamps += source_stamps(model)
    return digest(stamps, scales, conversion.arch, conversion.pre_tokenizer, mapping)
