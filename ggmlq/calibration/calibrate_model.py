"""`calibrate_model`: run a model, and write what `quantize_file` takes as its imatrix."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..errors import BadValueError, option, printable, quoted
from ..files.destinations import check_destinations, check_folder
from ..files.imatrix import Calibration, lay_out_calibration, write_calibration
from ..files.output_file import FileLayout
from ..files.scratch import scratch_folder
from ..inputs import Paths, StrPath, as_path, as_paths, check_whole_number, format_layers
from ..job import Job
from ..measuring.child import TokenCounter, require_llama, run_model
from ..measuring.loaded_model import CHUNK, LoadedModel, ModelFile
from ..measuring.runnable import (
    FEWEST_TOKENS,
    check_runnable,
    check_tokens,
    runnable_file,
    usual_type,
)
from ..measuring.texts import Text, cut_into_chunks, python_manual, read_text_file
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..plan.options import RUNNING_OPTIONS, Options, takes_options
from ..qtype import is_quantized
from ..quantizing import new_job, source_at
from ..remarks import Progress, collecting, note, reporting_progress, warn
from ..run.report import JSON_VERSION, plain_data
from ..source import SourceSpec
from .activations import Activations
from .generation import chunk_shape, write_chunks
from .sensitivities import can_disturb, measure_sensitivities, plan_probes
from .statistics import RANK

DEFAULT_TOKENS = 32768

_FEW_TOKENS = 4096
_LONGEST_CHUNK = 1 << 24
_OWN_TEXT = "the model's own text"
_CALIBRATING = "calibrating"  # the stage of progress that counts the tokens run


@dataclass(frozen=True, kw_only=True)
class CalibrationReport:
    """What a calibration measured. `matrices` and the next two count the tensors with each."""

    source: str
    destination: str
    nbytes: int
    texts: tuple[str, ...]  # empty if the model wrote its own
    tokens: int
    matrices: int
    correlations: int
    sensitivities: int
    unreached_experts: dict[str, tuple[int, ...]]  # by tensor
    seconds: float = 0
    warnings: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return plain data, as `--json` prints it."""
        return {"version": JSON_VERSION, **plain_data(self)}


@takes_options([*RUNNING_OPTIONS, "force", "resume"])
def calibrate_model(
    source: StrPath,
    destination: StrPath,
    *,
    text: Paths | None = None,
    tokens: int | None = None,
    chunk_size: int | None = None,
    progress: Progress | None = None,
    **keywords: Any,
) -> CalibrationReport:
    """Run a model in llama.cpp, and write an imatrix with correlations and sensitivities.

    `text` is a file or several; without one the model writes its own. `chunk_size` is how many
    tokens the model sees at once: by default up to 512, and at most its context. `progress` is
    called in this thread with the tokens run and their total. Other keywords are `quantize_file`'s.
    Nothing is printed: warnings are in the report. It needs the `llama` extra.
    """
    started = time.perf_counter()
    check_lengths(tokens, chunk_size)
    wanted = int(tokens or DEFAULT_TOKENS)
    with collecting() as remarks, reporting_progress(progress, _CALIBRATING, wanted):
        options = Options.of(keywords)
        spec, path = source_at(source, options), as_path(destination, "destination")
        text_paths = [] if text is None else as_paths(text, "text")
        texts = [read_text_file(name, wanted) for name in text_paths]
        check_destinations([FileLayout(path)], [spec.path, *text_paths], force=options.force)
        require_llama()
        with new_job(spec, options) as job, scratch_folder(check_folder(path)) as scratch:
            report = run_calibration(
                job, scratch, path, texts, tokens, chunk_size, force=options.force
            )
    seconds, warnings, notices = time.perf_counter() - started, remarks.warnings, remarks.notices
    return replace(report, seconds=seconds, warnings=tuple(warnings), notices=tuple(notices))


def check_lengths(tokens: int | None, chunk_size: int | None) -> None:
    check_tokens(tokens)
    if chunk_size is not None:
        check_whole_number(chunk_size, "The chunk size", FEWEST_TOKENS, _LONGEST_CHUNK)
        if chunk_size > (tokens or DEFAULT_TOKENS):
            raise BadValueError(
                f"{tokens or DEFAULT_TOKENS} tokens do not fill one chunk of {chunk_size}; "
                f"pass {option('tokens', str(chunk_size))} or more."
            )


def run_calibration(
    job: Job,
    scratch: str,
    path: str,
    texts: Sequence[Text],
    tokens: int | None,
    chunk_size: int | None = None,
    *,
    force: bool,
) -> CalibrationReport:
    """Calibrate an open job's source as it is, whatever the job's options do to its own files."""
    model, size = job.model, chunk_size and int(chunk_size)
    check_runnable(model)
    context = model.count_setting("context_length")
    if size and context and size > context:
        raise BadValueError(
            f"{printable(job.source.path)} has a context of {context} tokens, so it cannot read "
            f"chunks of {size}; pass {option('chunk_size', str(context))} or less."
        )
    inputs = [*job.input_paths, *(text.name for text in texts)]
    check_destinations([FileLayout(path, largest_size(model))], inputs, force=force)
    if is_quantized(usual_type(model)):
        note(f"{printable(job.source.path)} is quantized; its float weights would serve better.")
    with runnable_file(job, scratch) as file:
        calibration = run_model(partial(_measure, texts, int(tokens or DEFAULT_TOKENS), size), file)
    model.files.check_unchanged()
    layout = lay_out_calibration(path, calibration)
    write_calibration(layout, calibration, force=force)
    _remark_on_text(calibration, texts, tokens)
    return CalibrationReport(
        source=job.source.path,
        destination=path,
        nbytes=layout.size,
        texts=tuple(name for name in calibration.datasets if name != _OWN_TEXT),
        tokens=calibration.tokens,
        matrices=sum(len(known.matrices) for known in calibration.inputs),
        correlations=sum(len(k.matrices) for k in calibration.inputs if k.correlations is not None),
        sensitivities=len(calibration.sensitivities),
        unreached_experts=_unreached_experts(calibration),
    )


def _measure(
    texts: Sequence[Text], tokens: int, chunk_size: int | None, file: ModelFile
) -> Calibration:
    """Run the model, in the child process: first to watch its inputs, and then to disturb it."""
    loaded = LoadedModel(file, chunk_size=chunk_size or CHUNK, own_products=True)
    if not texts and not loaded.can_write:
        texts = [python_manual()]
    chunks = cut_into_chunks(loaded, texts, tokens, loaded.chunk_size) if texts else []
    shape = chunk_shape(tokens, loaded.chunk_size, exact=chunk_size is not None)
    tokens = sum(map(len, chunks)) or shape.tokens

    with closing(SourceSpec(file.path).open()) as model:
        matrices = _matrices_of(model)
        probes = plan_probes([t for t in matrices if can_disturb(t) and not t.tags.kept], tokens)
        counter = TokenCounter(_CALIBRATING, tokens + probes.tokens)
        loaded.watcher = activations = Activations(matrices, file)

        def after_run(count: int) -> None:
            activations.digest()
            counter.add(count)

        if chunks:
            loaded.prepare(watched=True)
            activations.skips_logits = loaded.can_write
            for chunk in chunks:
                loaded.read(chunk, after_run)
        else:
            loaded.prepare(sequences=shape.sequences, watched=True)
            chunks = write_chunks(loaded, shape, after_run)
        inputs = activations.finish()
        if not inputs:
            raise BadValueError(f"{printable(file.name)} ran without using any matrix.")
        sensitivities = measure_sensitivities(loaded, probes, inputs, chunks, counter)
    datasets = [text.name for text in texts] or [_OWN_TEXT]
    return Calibration(inputs, sensitivities, datasets, len(chunks), len(chunks[0]))


def _matrices_of(model: LazyModel) -> list[LazyTensor]:
    """Return the matrices that are worth measuring, since a preset or a rule can convert them."""
    return [t for t in model.tensors if t.size > t.columns and not t.tags.locked]


def largest_size(model: LazyModel) -> int:
    """Return the size that the file would have if no matrices shared an input."""
    return sum(t.columns * (4 * t.experts + 4 + 2 * RANK) for t in _matrices_of(model))


def _remark_on_text(calibration: Calibration, texts: Sequence[Text], asked: int | None) -> None:
    if not texts and calibration.datasets[0] != _OWN_TEXT:
        note(f"This model cannot write text, so it read {calibration.datasets[0]}.")
    if texts and calibration.tokens + calibration.chunk_size <= (asked or _FEW_TOKENS):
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
