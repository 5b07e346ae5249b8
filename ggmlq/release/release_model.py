"""What `release_model` made.

`release_model`: calibrate, write every target, evaluate them, and write a model card.
"""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from ..calibration.calibrate_model import DEFAULT_TOKENS
from ..checkpoints.description import CARD
from ..checkpoints.options import Adapters, conversion_options
from ..errors import BadTypeError, BadValueError, printable
from ..files.input_file import source_stamps
from ..inputs import StrPath, as_path
from ..kernels.array_checks import Effort, effort_number
from ..measuring.runnable import Paths, as_paths, check_running
from ..measuring.texts import read_text_file
from ..model.model import LazyModel
from ..model.naming import last_name
from ..plan.metadata_edits import Metadata, read_metadata_edits
from ..plan.options import Options
from ..qtype import is_quantized
from ..quantizing.targets import Target, check_spelling, is_named_target, recipe_path
from ..remarks import Progress, Watcher, collecting, watching
from ..run.report import JSON_VERSION, plain_data
from ..run.runner import Placement, Runner
from ..source import SourceSpec
from . import folder as folders
from .files import ReleasedFile, recommended
from .folder import claim_for_model
from .identity import identity_of, remark_on_gaps
from .measures import Measurer
from .record import digest, stamp
from .steps import Release
from .writing import QUANTIZING


@dataclass(frozen=True, kw_only=True)
class ReleaseReport:
    """`files` are all that the card lists, from the largest down."""

    source: str
    folder: str
    files: tuple[ReleasedFile, ...]
    recommended: str  # one file's target
    imatrix: str | None  # that the files were made with
    card: str
    chart: str | None
    skipped: tuple[str, ...]  # of "calibration", "evaluation" and "chart"
    upload_command: str
    seconds: float
    warnings: tuple[str, ...]
    notices: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it."""
        return {"version": JSON_VERSION, **plain_data(self)}

    def __repr__(self) -> str:
        return f"<ReleaseReport {self.folder!r}: {', '.join(file.target for file in self.files)}>"


def release_model(
    source: StrPath,
    folder: StrPath,
    targets: Target | Iterable[Target] | None = None,
    *,
    imatrix: StrPath | None = None,
    text: Paths | None = None,
    tokens: int | None = None,
    effort: Effort = "normal",
    threads: int | None = None,
    progress: Progress | None = None,
    metadata: Metadata = None,
    lora: Adapters = None,
    arch: str | None = None,
    pre_tokenizer: str | None = None,
    mapping: Mapping[str, Any] | StrPath | None = None,
    resume: bool = False,
    stream: bool = False,
    ray: str | None = None,
    placement: Placement | None = None,
    force: bool = False,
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

    The other keywords are `quantize_file`'s. Nothing is printed: warnings are in the report.
    Calibrating and evaluating need the `llama` extra, and are skipped without it.
    """
    started = time.perf_counter()
    effort_number(effort)
    if progress is not None and not callable(progress):
        raise BadTypeError("progress must be a function of the weights done and their total.")
    check_running(tokens, threads, None)
    conversion = conversion_options(lora, arch, pre_tokenizer, mapping)
    spec = SourceSpec(as_path(source, "source"), conversion, stream)
    place = as_path(folder, "folder")
    given = _as_targets(targets, place)
    options = Options(effort=effort, threads=threads, metadata=read_metadata_edits(metadata))
    if imatrix is not None:
        options = replace(options, imatrix=as_path(imatrix, "imatrix"))
        os.stat(str(options.imatrix))
    folders.check_release_folder(place, spec.path)

    text_paths = [] if text is None else as_paths(text, "text")
    settings = [options.imatrix, options.metadata.path, *map(recipe_path, given)]

    with collecting() as remarks, ExitStack() as stack:
        tokens = None if tokens is None else int(tokens)
        texts = [read_text_file(path, tokens or DEFAULT_TOKENS) for path in text_paths]
        runner = Runner(stack, resume=resume, ray=ray, placement=placement, force=force)
        model = stack.enter_context(closing(spec.open()))
        _check_source(model)
        stack.enter_context(watching(_as_weights(progress, model.size)))
        identity = identity_of(model, options.metadata.resolved(model.metadata))
        inputs = [*model.files.paths, *text_paths, *filter(None, settings)]
        record = stack.enter_context(folders.opened_folder(place, inputs, force=force))
        claim_for_model(record, model, identity)
        runner.prepare(record.path("release"), spec, model)
        measurer = Measurer(
            spec, model, identity, record, _weights_digest(spec, model), texts, tokens, threads,
            calibrates=imatrix is None,
        )  # fmt: skip
        release = Release(measurer, options, given, runner)
        release.check()
        release.make()
        model.files.check_unchanged()
        facts, card, uploads = release.publish()
        remark_on_gaps(identity, model)
        done = {
            "calibration": release.imatrix,
            "evaluation": facts.evaluation,
            "chart": facts.chart,
        }
        return ReleaseReport(
            source=spec.path,
            folder=place,
            files=tuple(facts.files),
            recommended=recommended(facts.files)[0].target,
            imatrix=release.imatrix,
            card=record.path(card),
            chart=facts.chart and record.path(facts.chart),
            skipped=tuple(step for step, result in done.items() if not result),
            upload_command=folders.upload_command(place, identity, uploads),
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
    given: list[Any] = [] if targets is None else [targets]
    if isinstance(targets, Iterable) and not isinstance(targets, (str, bytes, Mapping)):
        given = list(targets)
    for target in given:
        check_spelling(target)
    return given


def _check_source(model: LazyModel) -> None:
    if model.refusal:
        raise model.refusal
    for tensor in model.tensors:
        stored = tensor.qtype if tensor.decoded_from is None else tensor.decoded_from
        if is_quantized(stored) and not tensor.tags.native:
            raise BadValueError(
                f"{printable(model.path)} is already quantized ({tensor.label} is {stored.name}), "
                "and errors add up. Start a release from the float model."
            )


def _weights_digest(spec: SourceSpec, model: LazyModel) -> str:
    """A change to the card or the sampling defaults is no reason to calibrate again."""
    paths = [p for p in model.files.paths if last_name(p) not in (CARD, "generation_config.json")]
    conversion = spec.conversion
    scales = [scale for _, scale in conversion.lora or ()]
    mapping = conversion.mapping if isinstance(conversion.mapping, dict) else None
    stamps: list[object] = [(last_name(path), stamp(path)) for path in paths]
    if spec.stream:  # which leaves the weights without a path
        stamps += source_stamps(model)
    return digest(stamps, scales, conversion.arch, conversion.pre_tokenizer, mapping)


def _as_weights(progress: Progress | None, weights: int) -> Watcher:
    """The other stages repeat the last count, so that `progress` can stop them too."""
    counts = (0, weights)

    def watch(stage: str, done: int, total: int) -> None:
        nonlocal counts
        if stage == QUANTIZING:
            counts = (done, total)
        if progress:
            progress(*counts)

    return watch
