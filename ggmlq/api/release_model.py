"""`release_model`: calibrate, write every target, evaluate them, and write a model card."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from .. import __version__
from ..encoding.array_checks import Effort, effort_number
from ..errors import BadTypeError, BadValueError, printable
from ..model.model import LazyModel
from ..model.naming import last_name
from ..parsing.paths import StrPath, as_path
from ..planning.importance import ImatrixSpec
from ..planning.inputs import InputSpec
from ..planning.metadata_edits import Metadata, read_metadata_edits
from ..planning.options import Options
from ..planning.targets import Target, check_spelling, is_named_target
from ..qtype import is_quantized
from ..releasing import folder as folders
from ..releasing.card import CardFacts, card_text
from ..releasing.card_file import copy_licences, write_card, write_chart
from ..releasing.files import recommended, released_file
from ..releasing.identity import identity_of, remark_on_gaps
from ..releasing.record import Product, Record, digest, stamp
from ..releasing.rungs import Rung, Sketcher
from ..releasing.usage import use_of
from ..remarks import collecting, warn
from ..run.passes import Progress
from ..run.runner import Placement, Runner
from ..sources.adapter_list import Adapters
from ..sources.conversion_options import conversion_options
from ..sources.description import CARD
from ..sources.spec import SourceSpec
from ..sources.stamps import source_stamps
from ..stages import Watcher, watching
from .release_files import QUANTIZING, FileWriter, key_of
from .release_measures import CALIBRATION, Measurer
from .release_report import ReleaseReport
from .runnable import Paths, as_paths, check_running, read_text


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
) -> ReleaseReport:
    """Turn a model into a folder of quantized files with a model card, fit to upload.

    source    as for `quantize_file`
    folder    is made if need be; what an earlier run finished there is kept
    targets   presets, sizes or recipes; by default a ladder that suits the model
    imatrix   a calibration file, instead of calibrating
    text      one or more files to calibrate and evaluate on; by default the model writes its own
    tokens    how many to calibrate on; with `imatrix`, to evaluate on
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

    with collecting() as remarks, ExitStack() as stack:
        texts = [read_text(path) for path in ([] if text is None else as_paths(text, "text"))]
        runner = Runner(stack, resume=resume, ray=ray, placement=placement)
        model = stack.enter_context(closing(spec.open()))
        _check_source(model)
        stack.enter_context(watching(_as_weights(progress, model.size)))
        identity = identity_of(model, options.metadata.resolved(model.metadata))
        record, scratch = stack.enter_context(folders.opened_folder(place))
        runner.prepare(record.path("release"), spec, model)
        measurer = Measurer(
            spec, model, identity, record, scratch, _weights_digest(spec, model), texts,
            None if tokens is None else int(tokens), threads, calibrates=imatrix is None,
        )  # fmt: skip
        release = _Release(measurer, options, given, runner)
        release.check()
        measurer.calibrate()
        products, written = release.write()
        measurer.evaluate(products)

        files = [released_file(record, p, kept=p not in written) for p in products]
        chart = write_chart(record, identity, files)
        on = next((str(p.facts["on"]) for p in products if "on" in p.facts), "")
        facts = CardFacts(identity, use_of(model, identity), files, chart, release.calibration, on)
        card = write_card(place, card_text(facts))
        copy_licences(spec.path, place)
        remark_on_gaps(identity, model)
        done = {"calibration": release.imatrix, "evaluation": on, "chart": chart}
        return ReleaseReport(
            source=spec.path,
            folder=place,
            files=tuple(files),
            recommended=recommended(files)[0].target,
            imatrix=release.imatrix,
            card=card,
            chart=chart and record.path(chart),
            skipped=tuple(step for step, result in done.items() if not result),
            upload_command=folders.upload_command(place, identity),
            seconds=time.perf_counter() - started,
            warnings=tuple(dict.fromkeys(remarks.warnings)),
            notices=tuple(dict.fromkeys(remarks.notices)),
        )


class _Release:
    """What the files are made from, which changes when the calibration is done or fails."""

    def __init__(
        self, measurer: Measurer, options: Options, given: Sequence[Target], runner: Runner
    ) -> None:
        self._measurer, self._options, self._given = measurer, options, given
        self._record, self._model, self._runner = measurer.record, measurer.model, runner

    @property
    def imatrix(self) -> str | None:
        if self._measurer.calibrates and (product := self._measurer.finished_calibration()):
            return self._record.path(product.name)
        return self._options.imatrix

    @property
    def calibration(self) -> tuple[str, str] | None:
        """The file's name, and what it was made on, if a release made it."""
        if self.imatrix is None:
            return None
        facts = self._record.products[CALIBRATION].facts if self._measurer.calibrates else {}
        return last_name(self.imatrix), str(facts.get("on", ""))

    def _rungs(self, will_calibrate: bool) -> list[Rung]:
        imatrix = None if self.imatrix is None else ImatrixSpec(self.imatrix)
        with InputSpec(self._measurer.spec, (), imatrix).open(self._model) as inputs:
            sketcher = Sketcher(
                inputs, replace(self._options, imatrix=self.imatrix), will_calibrate
            )
            if self._given:
                return sketcher.chosen(self._given)
            return sketcher.ladder(self._measurer.identity.is_adapter)

    def _writer(self) -> FileWriter:
        measurer, imatrix = self._measurer, self.imatrix
        inputs = digest(
            __version__,
            measurer.weights,
            measurer.identity.stem,
            [(key, value.raw) for key, value in measurer.identity.keys.items()],
            self._options.metadata.items,
            imatrix and (last_name(imatrix), stamp(imatrix)),
        )
        options = replace(self._options, imatrix=imatrix)
        return FileWriter(
            measurer.spec,
            self._model,
            options,
            measurer.identity,
            self._record,
            inputs,
            self._runner,
        )

    def check(self) -> None:
        """All that can be known before the long work."""
        measurer, writer = self._measurer, self._writer()
        will_calibrate = measurer.can_run and self.imatrix is None
        rungs = self._rungs(will_calibrate)
        folders.check_names(self._record, measurer.identity, rungs)
        waiting = [rung for rung in rungs if will_calibrate or not writer.finished(rung)]
        needed = sum(rung.nbytes for rung in waiting)
        if will_calibrate:
            needed = measurer.room_needed(needed)
        folders.check_room(self._record.folder, needed)

    def write(self) -> tuple[list[Product], list[Product]]:
        """The files for the card from the largest down, and those among them that are new."""
        writer = self._writer()
        waiting = [rung for rung in self._rungs(False) if not writer.finished(rung)]
        writer.write(waiting)
        written = [self._record.products[key_of(rung)] for rung in waiting]
        current = _current_files(self._record, writer.inputs)
        return sorted(current, key=lambda product: -product.nbytes), written


def _current_files(record: Record, inputs: str) -> list[Product]:
    """An earlier run's other targets stay on the card, unless the model has changed since."""
    files = [product for product in record.products.values() if "target" in product.facts]
    current = [file for file in files if file.inputs == inputs and record.is_intact(file)]
    if stale := [file.name for file in files if file not in current]:
        warn(
            f"Left off the card, since they or what they were made from have changed: "
            f"{printable(', '.join(stale))}. Delete them before uploading, or name their targets."
        )
    return current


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
