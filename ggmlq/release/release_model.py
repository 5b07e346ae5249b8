"""`release_model`: calibrate, write every target, evaluate them, and write a model card."""

from __future__ import annotations  # so that help() shows the types by their short names

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from ..calibration.calibrate_model import DEFAULT_TOKENS, check_lengths
from ..errors import BadValueError, option, printable
from ..inputs import Paths, StrPath, as_list, as_path, as_paths
from ..job import QUANTIZING, Job
from ..measuring.texts import read_text_file
from ..plan.options import RELEASE_OPTIONS, Options, takes_options
from ..qtype import is_quantized
from ..quantizing import new_job, source_at
from ..quantizing.targets import Target, check_spelling, is_named_target, lender_path, recipe_path
from ..remarks import Progress, collecting, reporting_progress
from .folder import check_release_folder, claim_for_model, opened_folder, upload_command
from .identity import identity_of, remark_on_gaps
from .measurements import Measurements
from .projector import ReleasedProjector, opened_projector
from .report import ReleaseReport
from .steps import Release


@takes_options(RELEASE_OPTIONS)
def release_model(
    source: StrPath,
    folder: StrPath,
    targets: Target | Iterable[Target] | None = None,
    *,
    text: Paths | None = None,
    tokens: int | None = None,
    chunk_size: int | None = None,
    progress: Progress | None = None,
    **keywords: Any,
) -> ReleaseReport:
    """Turn a model into a folder of quantized files with a model card, fit to upload.

    source    as for `quantize_file`
    folder    is made if need be; what an earlier run finished there is kept
    targets   presets, sizes or recipes; by default a ladder that suits the model
    imatrix   a calibration file, instead of calibrating
    text      one or more files to calibrate and evaluate on, of which nothing is published
    tokens    how many to calibrate on; with `imatrix`, to evaluate on
    force     replace what is in the way, but never an input
    progress  called in this thread with the weights done and their total, also during other steps

    `chunk_size` is as for `calibrate_model`, and the other keywords as for `quantize_file`.
    Nothing is printed: warnings are in the report.
    Calibrating and evaluating need the `llama` extra, and verifying the conversion needs `verify`.
    Without its extra, a step is skipped.
    """
    started = time.perf_counter()
    with collecting() as remarks, ExitStack() as stack:
        options = Options.of(keywords)
        check_lengths(tokens, chunk_size)
        tokens, chunk_size = tokens and int(tokens), chunk_size and int(chunk_size)
        if chunk_size and options.imatrix:
            raise BadValueError(
                f"{option('chunk_size', 'N')} is for calibrating, which "
                f"{option('imatrix', 'FILE')} replaces; leave one of them out."
            )
        spec, place = source_at(source, options), as_path(folder, "folder")
        given = _as_targets(targets, place)
        check_release_folder(place, spec.path)
        text_paths = [] if text is None else as_paths(text, "text")
        texts = [read_text_file(path, tokens or DEFAULT_TOKENS) for path in text_paths]

        # The job ends before any file is published, since Windows moves no file that is open.
        with (
            new_job(spec, options) as job,
            reporting_progress(progress, QUANTIZING, job.model.size),
            opened_projector(job) as encoders,
        ):
            is_requantized, identity = _check_quantized_source(job), identity_of(job)
            inputs = [*job.input_paths, *text_paths, *filter(None, map(recipe_path, given))]
            inputs += filter(None, map(lender_path, given))
            inputs += encoders.files.paths if encoders else []
            record = stack.enter_context(opened_folder(place, inputs, force=options.force))
            claim_for_model(record, job.model, identity)
            job.find_unfinished_work(record.path("release"))
            measurements = Measurements(job, record, identity, texts, tokens, chunk_size)
            projector = ReleasedProjector(job, encoders, record, identity) if encoders else None
            if projector and options.context:
                job.projector_memory = projector.memory()
            release = Release(job, record, identity, measurements, given, projector)
            release.check()
            release.make()
            job.model.files.check_unchanged()
        facts, card, uploads = release.publish(is_requantized=is_requantized)
        remark_on_gaps(identity)

    done = {"calibration": release.imatrix, "evaluation": facts.evaluation, "chart": facts.chart}
    return ReleaseReport(
        source=spec.path,
        folder=place,
        files=tuple(facts.files),
        recommended=facts.recommendation[0].target,
        projector=facts.projector and record.path(facts.projector),
        imatrix=release.imatrix,
        card=record.path(card),
        chart=facts.chart and record.path(facts.chart),
        skipped=tuple(step for step, result in done.items() if not result),
        upload_command=upload_command(place, identity, uploads),
        seconds=time.perf_counter() - started,
        warnings=tuple(dict.fromkeys(remarks.warnings)),
        notices=tuple(dict.fromkeys(remarks.notices)),
    )


def _as_targets(targets: Target | Iterable[Target] | None, folder: str) -> list[Target]:
    if is_named_target(folder) and not os.path.isdir(folder):
        raise BadValueError(
            f"{printable(folder)} is a target, and the release's folder comes before those. For a "
            f"folder of that name, write {printable(os.path.join(os.curdir, folder))}."
        )
    if targets is None:
        return []
    given: list[Any] = [targets] if isinstance(targets, Mapping) else as_list(targets)
    for target in given:
        check_spelling(target)
    return given


def _check_quantized_source(job: Job) -> bool:
    """Return whether the source was quantized after training, and refuse that unless allowed."""
    if job.model.in_own_codes:  # a packed source, of which each target is judged by itself
        return True
    for tensor in job.model.tensors:
        stored = tensor.qtype if tensor.decoded_from is None else tensor.decoded_from
        if is_quantized(stored) and not tensor.tags.native:
            if job.options.allow_requantize:
                return True
            raise BadValueError(
                f"{printable(job.model.path)} is already quantized ({tensor.label} is "
                f"{stored.name}), and errors add up. Start a release from the float model, or pass "
                f"{option('allow_requantize', True)}."
            )
    return False
