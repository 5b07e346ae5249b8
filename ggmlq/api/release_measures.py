"""The steps of a release that run the model. Where it cannot be run, they are skipped."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..errors import BadValueError, MissingExtraError, NoSpaceError, option, printable
from ..measuring.child import require_llama
from ..measuring.texts import Text
from ..model.model import LazyModel
from ..model.naming import last_name
from ..releasing.files import MEASURES
from ..releasing.identity import Identity
from ..releasing.record import Product, Record, digest
from ..remarks import note, warn
from ..sources.hub_address import HUB
from ..sources.model_names import as_text
from ..sources.spec import SourceSpec
from .calibrate_model import CalibrationReport, calibrate_model
from .evaluate_models import DEFAULT_TOKENS, EvaluationReport, evaluate_models
from .runnable import check_runnable, is_runnable_as_stored
from .streamed_copy import write_streamed_copy

CALIBRATION = "calibration"  # its key in the record

_LEAST_TO_SPLIT = 20_000  # characters, so that the part held out fills a chunk
_MOST_HELD_OUT = 200_000
_BYTES_PER_COLUMN = 260  # of a calibration file, at most


@dataclass
class Measurer:
    spec: SourceSpec
    model: LazyModel
    identity: Identity
    record: Record
    scratch: str
    weights: str  # a digest of the source
    texts: Sequence[Text]
    tokens: int | None
    threads: int | None
    calibrates: bool
    can_run: bool = field(init=False)

    def __post_init__(self) -> None:
        self.can_run = False
        try:
            check_runnable(self.model)
            require_llama()
            self.can_run = True
        except BadValueError:
            steps = "calibrated or evaluated" if self.calibrates else "evaluated"
            note(f"Only a text model that llama.cpp runs can be {steps}, and this is none.")
        except MissingExtraError as error:
            self._give_up(str(error))
        if self.can_run and self._streams and not self.calibrates:
            self.can_run = False
            note(f"The files were not evaluated, since {option('stream', True)} keeps no original.")

    @property
    def _streams(self) -> bool:
        return self.spec.stream and self.spec.path.startswith(HUB)

    @cached_property
    def _original(self) -> str:
        if not self._streams:
            return self.spec.path
        note("llama.cpp runs only local files, so a copy of the model was kept while measuring.")
        path = os.path.join(self.scratch, "original.gguf")
        write_streamed_copy(self.spec, self.model, path, self.threads)
        return path

    @property
    def _keywords(self) -> dict[str, Any]:
        conversion = {} if self._streams else self.spec.conversion._asdict()
        return {"threads": self.threads, **conversion}

    def _give_up(self, reason: str) -> None:
        self.can_run = False
        uncalibrated = self.calibrates and self.finished_calibration() is None
        steps = "calibrated or evaluated" if uncalibrated else "evaluated"
        warn(f"The model was not {steps}. {self._in_users_terms(reason)}")

    def room_needed(self, for_files: int) -> int:
        """Calibrating may need a float file, which is gone before the others are written."""
        tensors, is_stored = self.model.tensors, is_runnable_as_stored(self.spec, self.model)
        calibration = sum(_BYTES_PER_COLUMN * t.columns for t in tensors if len(t.shape) > 1)
        if self._streams:  # whose copy stays for evaluating
            copy = self.model.files.nbytes if is_stored else 2 * self.model.size
            return calibration + for_files + copy
        return calibration + max(for_files, 0 if is_stored else 2 * self.model.size)

    def _in_users_terms(self, message: str) -> str:
        """The scratch folder's files stand for the user's texts."""
        for number in range(len(self.texts) + 1):
            message = message.replace(printable(self._text_folder(number) + os.sep), "")
        return message

    def _pass_on(self, report: CalibrationReport | EvaluationReport) -> None:
        for warning in report.warnings:
            warn(self._in_users_terms(warning))
        for notice in report.notices:
            note(self._in_users_terms(notice))

    @contextmanager
    def _skipped_on_failure(self) -> Iterator[None]:
        """A fault in the user's text is theirs to mend, so it stops the release."""
        try:
            yield
        except (BadValueError, NoSpaceError) as error:
            if self._text_folder("") in str(error):
                raise BadValueError(self._in_users_terms(str(error))) from None
            self._give_up(str(error))

    def _text_folder(self, number: int | str) -> str:
        return os.path.join(self.scratch, f"text-{number}")

    def _saved(self, number: int, text: Text) -> str:
        os.mkdir(self._text_folder(number))
        path = os.path.join(self._text_folder(number), last_name(text.name))
        with open(path, "w", encoding="utf-8", errors="replace") as file:
            file.write(text.content)
        return path

    @cached_property
    def _split_texts(self) -> tuple[list[Text], list[Text]]:
        """To calibrate on, and to evaluate on: one text for both would flatter the files."""
        if not self.calibrates:
            return [], list(self.texts)
        starts, ends = [], []
        for text in self.texts:
            length = len(text.content)
            cut = length - min(length // 5, _MOST_HELD_OUT) if length >= _LEAST_TO_SPLIT else length
            starts.append(Text(last_name(text.name), text.content[:cut]))
            if cut < length:
                ends.append(Text(last_name(text.name), text.content[cut:]))
        return starts, ends

    @cached_property
    def _calibration_inputs(self) -> str:
        return digest(self._split_texts[0], self.tokens)

    def finished_calibration(self) -> Product | None:
        return self.record.finished(CALIBRATION, self.weights, self._calibration_inputs)

    def calibrate(self) -> None:
        name = self.identity.calibration_name
        if self.calibrates and self.finished_calibration():
            self.record.rename(CALIBRATION, name)  # the model may have been given another
            return
        if not (self.calibrates and self.can_run):
            return
        self.record.claim([name])
        paths = [self._saved(n, text) for n, text in enumerate(self._split_texts[0], 1)]
        with self._skipped_on_failure():
            report = calibrate_model(
                self._original,
                self.record.path(name),
                text=paths or None,
                tokens=self.tokens,
                **self._keywords,
            )
            self._pass_on(report)
            product = self.record.add(CALIBRATION, self.weights, self._calibration_inputs, [name])
            texts = " and ".join(map(last_name, report.texts)) or "text that the model wrote"
            product.facts["on"] = as_text(f"{report.tokens:,} tokens of {texts}")
            self.record.save()

    def evaluate(self, products: Sequence[Product]) -> None:
        """All on the same text, or their figures could not be compared."""
        ends, tokens = self._split_texts[1], self.tokens
        if tokens and self.calibrates:
            tokens = min(tokens, DEFAULT_TOKENS)
        inputs = digest([(last_name(text.name), text.content) for text in ends], tokens)
        waiting = [product for product in products if product.facts.get("evaluation") != inputs]
        for product in waiting:
            for fact in ("evaluation", "on", *MEASURES):
                product.facts.pop(fact, None)
        if not (waiting and self.can_run):
            return
        text, origin = None, "text that the original wrote"
        if ends:
            joined = "\n".join(end.content for end in ends)
            text = self._saved(0, Text(ends[0].name, joined))
            origin = as_text(" and ".join(last_name(end.name) for end in ends))
            origin += " that calibration did not see" if self.calibrates else ""
        elif self.texts:
            note("The text is too short to hold a part out, so the files are not evaluated on it.")
        paths = [self.record.path(product.name) for product in waiting]
        with self._skipped_on_failure():
            report = evaluate_models(
                self._original, paths, text=text, tokens=tokens, **self._keywords
            )
            self._pass_on(report)
            unit = "passages" if report.original_perplexity is None else "tokens"
            on = f"{report.scored:,} {unit} of {origin if ends else report.text or origin}"
            for product, result in zip(waiting, report.models, strict=True):
                measured = {name: getattr(result, name) for name in MEASURES}
                product.facts |= {name: x for name, x in measured.items() if x is not None}
                product.facts |= {"evaluation": inputs, "on": on}
            self.record.save()
