"""The job of calibrating a model.

`calibrate_model`: run a model, and write what `quantize_file` takes as its imatrix.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..checkpoints.options import Adapters, conversion_options
from ..errors import BadValueError, printable, quoted
from ..files.destinations import check_destinations, check_folder, refuse_existing
from ..files.imatrix import Calibration, lay_out_calibration
from ..files.output_file import FileLayout, writing
from ..inputs import StrPath, as_path, format_layers
from ..measuring.child import Progress, Tally, require_llama, run_model
from ..measuring.runnable import (
    as_list,
    as_text,
    check_runnable,
    check_running,
    runnable_file,
    scratch_folder,
    usual_type,
)
from ..measuring.runner import ModelFile, Runner
from ..measuring.texts import Text, cut_into_chunks, python_manual
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..qtype import QType, is_quantized
from ..remarks import advance, collecting, note, warn
from ..run.report import JSON_VERSION, plain_data
from ..source import SourceSpec
from .activations import Activations
from .correlations import RANK
from .generation import chunk_shape, write_chunks
from .sensitivities import can_disturb, measure_sensitivities, plan_probes

OWN_TEXT = "the model's own text"


def matrices_of(model: LazyModel) -> list[LazyTensor]:
    """Those that are worth measuring: a preset or a rule can convert them."""
    return [t for t in model.tensors if t.size > t.columns and not t.tags.locked]


def calibrate(texts: Sequence[Text], tokens: int, file: ModelFile, tally: Tally) -> Calibration:
    runner = Runner(file, own_products=True)
    if not texts and not runner.can_write:
        texts = [python_manual()]
    chunks = cut_into_chunks(runner, texts, tokens, runner.chunk_size) if texts else []
    shape = chunk_shape(tokens, runner.chunk_size)
    tokens = sum(map(len, chunks)) or shape.tokens

    with closing(SourceSpec(file.path).open()) as model:
        matrices = matrices_of(model)
        probes = plan_probes([t for t in matrices if can_disturb(t) and not t.tags.kept], tokens)
        tally.expect(tokens + probes.tokens)
        runner.watcher = activations = Activations(matrices, file)

        def after_run(count: int) -> None:
            activations.digest()
            tally.add(count)

        if chunks:
            runner.prepare(watched=True)
            activations.skips_logits = runner.can_write
            for chunk in chunks:
                runner.run(chunk)
                after_run(len(chunk))
        else:
            runner.prepare(sequences=shape.sequences, watched=True)
            chunks = write_chunks(runner, shape, after_run)
        inputs = activations.finish()
        if not inputs:
            raise BadValueError(f"{printable(file.name)} ran without using any matrix.")
        sensitivities = measure_sensitivities(runner, probes, inputs, chunks, tally)
    datasets = [text.name for text in texts] or [OWN_TEXT]
    return Calibration(inputs, sensitivities, datasets, len(chunks), len(chunks[0]))


DEFAULT_TOKENS = 32768
_FEW_TOKENS = 4096


@dataclass(frozen=True, kw_only=True)
class CalibrationReport:
    """`matrices`, `correlations` and `sensitivities` count the tensors that have each."""

    source: str
    destination: str
    nbytes: int
    texts: tuple[str, ...]  # empty if the model wrote its own
    tokens: int
    matrices: int
    correlations: int
    sensitivities: int
    unreached_experts: dict[str, tuple[int, ...]]  # by tensor
    seconds: float
    warnings: tuple[str, ...]
    notices: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it."""
        return {"version": JSON_VERSION, **plain_data(self)}


def calibrate_model(
    source: StrPath,
    destination: StrPath,
    *,
    text: StrPath | Text | Iterable[StrPath | Text] | None = None,
    tokens: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    lora: Adapters = None,
    arch: str | None = None,
    pre_tokenizer: str | None = None,
    mapping: Mapping[str, Any] | StrPath | None = None,
    force: bool = False,
) -> CalibrationReport:
    """Run a model in llama.cpp, and write an imatrix with correlations and sensitivities.

    `text` is a file or several; without one the model writes its own. `progress` is called in this
    thread with the tokens run and their total. The last five keywords are `quantize_file`'s.
    Nothing is printed: warnings are in the report. It needs the `llama` extra.
    """
    started = time.perf_counter()
    check_running(tokens, threads, progress)
    conversion = conversion_options(lora, arch, pre_tokenizer, mapping)
    spec = SourceSpec(as_path(source, "source"), conversion)
    path = as_path(destination, "destination")
    wanted = int(tokens or DEFAULT_TOKENS)
    texts = [as_text(given, wanted) for given in as_list([] if text is None else text)]
    text_paths = [given.name for given in texts]
    check_destinations([FileLayout(path)], [spec.path, *text_paths], force=force)

    def report_progress(done: int, total: int) -> None:
        advance("calibrating", done, total)
        if progress:
            progress(done, total)

    with collecting() as remarks:
        require_llama()
        with closing(spec.open()) as model, scratch_folder(check_folder(path)) as scratch:
            check_runnable(model)
            inputs = [*model.files.paths, *text_paths]
            check_destinations([FileLayout(path, _largest_size(model))], inputs, force=force)
            if is_quantized(usual_type(model)):
                note(f"{printable(spec.path)} is quantized; its float weights would serve better.")
            qtype = QType.F16 if usual_type(model) is QType.F16 else QType.BF16
            file = runnable_file(spec, model, qtype, scratch, threads)
            calibration = run_model(partial(calibrate, texts, wanted), file, report_progress)
            model.files.check_unchanged()
        layout = lay_out_calibration(path, calibration)
        with writing([layout]):
            if not force:  # another run may have finished meanwhile
                refuse_existing([path])
        _remark_on_text(calibration, text_paths, tokens)
        unreached = _unreached_experts(calibration)

    return CalibrationReport(
        source=spec.path,
        destination=path,
        nbytes=layout.size,
        texts=tuple(name for name in calibration.datasets if name != OWN_TEXT),
        tokens=calibration.tokens,
        matrices=sum(len(known.matrices) for known in calibration.inputs),
        correlations=sum(len(k.matrices) for k in calibration.inputs if k.correlations is not None),
        sensitivities=len(calibration.sensitivities),
        unreached_experts=unreached,
        seconds=time.perf_counter() - started,
        warnings=tuple(remarks.warnings),
        notices=tuple(remarks.notices),
    )


def _largest_size(model: LazyModel) -> int:
    """Return the size that the file would have if no matrices shared an input."""
    return sum(t.columns * (4 * t.experts + 4 + 2 * RANK) for t in matrices_of(model))


def _remark_on_text(calibration: Calibration, paths: list[str], asked: int | None) -> None:
    if not paths and calibration.datasets[0] != OWN_TEXT:
        note(f"This model cannot write text, so it read {calibration.datasets[0]}.")
    if paths and calibration.tokens + calibration.chunk_size <= (asked or _FEW_TOKENS):
        warn(
            f"The text is too short for {asked or DEFAULT_TOKENS} tokens: {calibration.tokens} "
            "were run. More text, or none, would calibrate better."
        )


def _unreached_experts(calibration: Calibration) -> dict[str, tuple[int, ...]]:
    unreached = {
        name: tuple(np.flatnonzero(known.counts == 0).tolist())
        for known in calibration.inputs
        if not known.counts.all()
        for name in known.matrices
    }
    if unreached:
        name, experts = next(iter(unreached.items()))
        warn(
            f"No token reached some experts of {len(unreached)} tensors, such as expert "
            f"{format_layers(experts)} of {quoted(name)}. They will be quantized unweighted; "
            "more tokens, or more varied text, may reach them."
        )
    return unreached
