"""`calibrate_model`: run a model, and write what `quantize_file` takes as its imatrix."""

import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..containers.calibration import Calibration, lay_out_calibration
from ..containers.destinations import check_destinations, check_folder, refuse_existing
from ..containers.layout import FileLayout
from ..containers.output_file import writing
from ..errors import printable, quoted
from ..measuring.calibration import OWN_TEXT, calibrate, matrices_of
from ..measuring.child import Progress, require_llama, run_model
from ..measuring.correlations import RANK
from ..measuring.texts import Text
from ..model.model import LazyModel
from ..parsing.layer_lists import format_layers
from ..parsing.paths import StrPath, as_path
from ..qtype import QType, is_quantized
from ..remarks import collecting, note, warn
from ..sources.adapter_list import Adapters
from ..sources.conversion_options import conversion_options
from ..sources.spec import SourceSpec
from ..stages import advance
from .report import JSON_VERSION, plain_data
from .runnable import (
    as_list,
    as_text,
    check_runnable,
    check_running,
    runnable_file,
    scratch_folder,
    usual_type,
)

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
