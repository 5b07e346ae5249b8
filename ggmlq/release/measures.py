"""A streamed model as a local file, for llama.cpp, which cannot read from the Hub.

The steps of a release that run the model.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from .. import __version__
from ..calibration.calibrate_model import CalibrationReport, calibrate_model
from ..errors import (
    BadValueError,
    MissingExtraError,
    RuntimeFailedError,
    UnknownArchitectureError,
    option,
    printable,
)
from ..evaluation.evaluate_models import DEFAULT_TOKENS, EvaluationReport, evaluate_models
from ..files.destinations import check_space
from ..files.hub import HUB
from ..files.output_file import writing
from ..measuring.child import require_llama
from ..measuring.runnable import check_runnable, is_runnable_as_stored, usual_type
from ..measuring.texts import EVALUATION_TEXT, Text
from ..model.model import LazyModel
from ..plan.options import Options
from ..plan.planner import inputs_for, make_plan
from ..plan.recipes import Recipe
from ..qtype import QType
from ..remarks import advance, collecting, note, warn
from ..run.passes import run_plans
from ..source import SourceSpec
from .files import MEASURES
from .identity import Identity
from .record import Product, Record, digest


def write_streamed_copy(spec: SourceSpec, model: LazyModel, path: str, threads: int | None) -> None:
    """With the weights that `calibrate_model` would run."""
    float_type = "F16" if usual_type(model) is QType.F16 else "BF16"
    recipe = Recipe("COPY" if is_runnable_as_stored(spec, model) else float_type)
    options = Options(threads=threads, allow_requantize=True)
    with collecting(), inputs_for(spec, model, recipe, options).open(model) as inputs:
        plan = make_plan(inputs, path, recipe, options)
        check_space(plan.layouts)
        with writing(plan.layouts) as files:
            run_plans([plan], inputs, files, threads, lambda *counts: advance("fetching", *counts))


CALIBRATION = "calibration"  # its key in the record

_PRIVATE = "the publisher's text"  # is all that a release says of the user's
_BYTES_PER_COLUMN = 260  # of a calibration file, at most


@dataclass
class Measurer:
    spec: SourceSpec
    model: LazyModel
    identity: Identity
    record: Record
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
        path = os.path.join(self.record.work, "original.gguf")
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

    @cached_property
    def _unnamed_texts(self) -> list[Text]:
        """A text's name would go into the imatrix, and from there into every file."""
        numbers = [f" {n}" if len(self.texts) > 1 else "" for n in range(1, len(self.texts) + 1)]
        return [
            replace(text, name=_PRIVATE + n) for text, n in zip(self.texts, numbers, strict=True)
        ]

    def _in_users_terms(self, message: str) -> str:
        for text, unnamed in zip(self.texts[::-1], self._unnamed_texts[::-1], strict=True):
            message = message.replace(unnamed.name, printable(text.name))
        return message.replace(printable(self.record.work + os.sep), "")

    def _pass_on(self, report: CalibrationReport | EvaluationReport) -> None:
        for warning in report.warnings:
            warn(self._in_users_terms(warning))
        for notice in report.notices:
            note(self._in_users_terms(notice))

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Only an architecture that this llama.cpp lacks says nothing against the model."""
        try:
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

    @cached_property
    def _split_texts(self) -> tuple[list[Text], list[Text]]:
        """To calibrate on, and to evaluate on: one text for both would flatter the files."""
        if not self.calibrates:
            return [], self._unnamed_texts
        halves = [text.hold_out() for text in self._unnamed_texts]
        return [start for start, _ in halves], [end for _, end in halves if end]

    @cached_property
    def _calibration_inputs(self) -> str:
        return digest(self._split_texts[0], self.tokens)

    def finished_calibration(self) -> Product | None:
        return self.record.finished(CALIBRATION, self.weights, self._calibration_inputs)

    def calibrate(self) -> None:
        if not self.calibrates:
            return
        path = os.path.join(self.record.work, self.identity.calibration_name)
        if earlier := self.finished_calibration():
            if earlier.name != self.identity.calibration_name:  # the model was given another name
                shutil.copyfile(earlier.paths[0], path)
                self._add_calibration(path, str(earlier.facts.get("on", "")))
        elif self.can_run:
            with self._running():
                texts = self._split_texts[0] or None
                report = calibrate_model(
                    self._original,
                    path,
                    text=texts,
                    tokens=self.tokens,
                    force=True,
                    **self._keywords,
                )
                self._pass_on(report)
                public = " and ".join(report.texts) or "text that the model wrote"
                self._add_calibration(
                    path, f"{report.tokens:,} tokens of {_PRIVATE if texts else public}"
                )

    def _add_calibration(self, path: str, on: str) -> None:
        product = self.record.add(CALIBRATION, self.weights, self._calibration_inputs, [path])
        product.facts["on"] = on
        self.record.publish_if_new(CALIBRATION)

    def evaluate(self, products: Sequence[Product]) -> None:
        """All on the same text, or their figures could not be compared."""
        ends, tokens = self._split_texts[1], self.tokens
        if tokens and self.calibrates:
            tokens = min(tokens, DEFAULT_TOKENS)
        inputs = digest(__version__, ends, tokens)
        waiting = [product for product in products if product.facts.get("evaluation") != inputs]
        for product in waiting:
            for fact in ("evaluation", "on", "original_perplexity", *MEASURES):
                product.facts.pop(fact, None)
        if not (waiting and self.can_run):
            return
        text, origin = None, EVALUATION_TEXT
        if ends:
            text = replace(ends[0], parts=tuple(part for end in ends for part in end.parts))
            origin = _PRIVATE
        elif self.texts:
            note("The text is too short to hold a part out, so the files are not evaluated on it.")
        with self._running():
            paths = [product.paths[0] for product in waiting]
            report = evaluate_models(
                self._original, paths, text=text, tokens=tokens, **self._keywords
            )
            self._pass_on(report)
            on = f"{report.scored:,} {report.scored_unit}s of {origin}"
            on += ", which calibration did not see" if self.calibrates else ""
            for product, result in zip(waiting, report.models, strict=True):
                measured = {name: getattr(result, name) for name in MEASURES}
                measured["original_perplexity"] = report.original_perplexity
                product.facts |= {name: x for name, x in measured.items() if x is not None}
                product.facts |= {"evaluation": inputs, "on": on}
            self.record.save()
