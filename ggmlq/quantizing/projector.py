"""The second job of a multimodal model: its projector, which llama.cpp takes as `--mmproj`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ..errors import BadValueError, option, printable
from ..files.output_file import OutputFile
from ..job import Job
from ..model.model import LazyModel
from ..model.naming import MMPROJ, SAMPLING, TEXT_ONLY, TYPE
from ..plan.options import NO_PROJECTOR, Options
from ..plan.plan import Plan
from ..plan.recipes import Recipe
from ..qtype import FLOATS, QType
from ..remarks import advance, collecting, note, warn
from ..run.passes import run_plans
from ..run.report import Report, make_report
from ..run.tasks import Outcome
from ..runtimes.memory import projector_memory

USUAL_TYPE = "F16"
_STAGE = "writing the projector"
_NOT_SHARED = ("general.architecture", "general.file_type", TYPE, SAMPLING)


def projector_path(destination: str) -> str:
    folder, name = os.path.split(destination)
    return os.path.join(folder, f"{MMPROJ}-{name}")


def checkpoint_projector(model: LazyModel, options: Options) -> LazyModel | None:
    """Return the projector that a checkpoint has, if it is wanted. Say what is left behind."""
    if model.origin is None or not model.setting(TEXT_ONLY):
        return None
    from ..checkpoints.projectors.opening import encoder_tensors, projector_of  # late, as it is big

    where, stored = printable(model.path), encoder_tensors(model)
    if options.mmproj == NO_PROJECTOR:
        if any(stored.values()):
            note(f"Only the text model of {where} is converted, so the result is blind.")
        return None
    if not stored:
        warn(
            f"The result is blind, and takes only text: ggmlq writes no projector for the family "
            f"of {where}. llama.cpp's convert_hf_to_gguf.py may, with --mmproj."
        )
    with naming_the_way_around():
        return projector_of(model)


def refuse_type_for_no_projector(model: LazyModel, options: Options) -> None:
    if options.mmproj not in (None, NO_PROJECTOR):
        remedy = "Leave it out"
        if model.format == "gguf":
            remedy += "; an mmproj file is quantized as a source of its own"
        raise BadValueError(
            f"{option('mmproj', options.mmproj)} does not apply, since {printable(model.path)} "
            f"gives no projector here. {remedy}."
        )


@contextmanager
def naming_the_way_around() -> Iterator[None]:
    try:
        yield
    except BadValueError as error:
        raise BadValueError(
            f"{error} This concerns only the projector; for the text model alone, pass "
            f"{option('mmproj', NO_PROJECTOR)}."
        ) from None


class ProjectorFile:
    """A planned projector. It is small, so this machine writes it, in one piece and afresh.

    Of the options that shape the text model, only the effort and the description apply to it.
    """

    def __init__(self, job: Job, projector: LazyModel, target: str, path: str) -> None:
        given = job.options
        options = Options(
            effort=given.effort,
            threads=given.threads,
            force=given.force,
            strict=given.strict,
            pure=True,
            allow_requantize=given.allow_requantize or QType.__members__.get(target) in FLOATS,
            override_kv=_descriptive(given.override_kv),
            metadata=given.metadata._replace(items=_descriptive(given.metadata.items)),
        )
        self._job = job.with_options(options, projector)
        with collecting(), naming_the_way_around():  # the plan has its own remarks
            self.plan: Plan = self._job.plan(Recipe(target), path)
        for warning in self.plan.remarks.warnings:
            warn(f"The projector: {warning}")
        self._outcomes: list[Outcome] | None = None

    def memory(self) -> int:
        """Return what llama.cpp takes for it, beside the text model."""
        with naming_the_way_around():
            return projector_memory(self._job.model, sum(d.nbytes for d in self.plan.decisions))

    def fill(self, files: Sequence[OutputFile]) -> None:
        """Write the tensors into its file, which is among these."""
        inputs, threads = self._job.inputs_of(self.plan), self._job.options.threads
        with naming_the_way_around():
            [self._outcomes] = run_plans(
                [self.plan], inputs, files, threads, partial(advance, _STAGE)
            )

    def report(self) -> Report:
        """Report on the file, which is a dry run's if it was never filled."""
        report = make_report(self._job.model, self.plan, self._outcomes)
        return replace(report, source_nbytes=sum(t.source_nbytes for t in report.tensors))


def _descriptive(edits: Sequence[tuple[str, object]]) -> tuple[tuple[str, object], ...]:
    general = (edit for edit in edits if edit[0].startswith("general."))
    return tuple(edit for edit in general if not edit[0].startswith(_NOT_SHARED))
