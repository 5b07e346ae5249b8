"""`calibrate_model`: run a model, and write what `quantize_file` takes as its imatrix."""

import hashlib
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import distributions
from typing import Any

import numpy as np

import ggmlq

from ..errors import BadValueError, option, printable, quoted
from ..files.destinations import check_destinations, check_folder, check_space
from ..files.imatrix import Calibration, lay_out_calibration, write_calibration
from ..files.input_file import source_stamps
from ..files.output_file import FileLayout
from ..files.scratch import scratch_folder
from ..inputs import Paths, StrPath, as_path, as_paths, check_whole_number, format_layers
from ..job import Job
from ..measuring.child import require_llama, run_model
from ..measuring.memory import Placement, forecast
from ..measuring.runnable import (
    FEWEST_TOKENS,
    check_runnable,
    check_tokens,
    copy_size,
    placement_of,
    runnable_file,
    threads_of,
    usual_type,
)
from ..measuring.texts import Text, read_text_file
from ..model.model import LazyModel
from ..plan.options import RUNNING_OPTIONS, Options, takes_options
from ..qtype import is_quantized
from ..quantizing import new_job, source_at
from ..remarks import Progress, announce, collecting, note, reporting_progress, warn
from ..run.report import JSON_VERSION, plain_data
from .approach import choose_approach, statistics_size
from .passes import CALIBRATING, OWN_TEXT, Request, matrices_of, measure
from .statistics import RANK
from .workspace import Workspace, workspace

DEFAULT_TOKENS = 32768

_FEW_TOKENS = 4096
_LONGEST_CHUNK = 1 << 24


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
    with collecting() as remarks, reporting_progress(progress, CALIBRATING, wanted):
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
    kept_as: str | None = None,
) -> CalibrationReport:
    """Calibrate an open job's source as it is, whatever the job's options do to its own files.

    With the option `resume`, unfinished work is kept beside `kept_as`, or else beside `path`.
    """
    model, size = job.model, chunk_size and int(chunk_size)
    check_runnable(model)
    context = model.count_setting("context_length")
    if size and context and size > context:
        raise BadValueError(
            f"{printable(job.source.path)} has a context of {context} tokens, so it cannot read "
            f"chunks of {size}; pass {option('chunk_size', str(context))} or less."
        )
    sources = [*job.input_paths, *(text.name for text in texts)]
    check_destinations([FileLayout(path, largest_size(model))], sources, force=force)
    if is_quantized(usual_type(model)):
        note(f"{printable(job.source.path)} is quantized; its float weights would serve better.")
    request = Request(texts, int(tokens or DEFAULT_TOKENS), size)
    with workspace(scratch, kept_as or path, _made_from(job, request), job.options) as work:
        placement = _place_and_announce(job, request, work, path)
        with runnable_file(job, scratch, placement=placement) as file:
            calibration = run_model(partial(measure, request, work), file)
        model.files.check_unchanged()
        layout = lay_out_calibration(path, calibration)
        write_calibration(layout, calibration, force=force)
        _warn_of_short_text(calibration, texts, tokens)
        inputs = calibration.inputs
        return CalibrationReport(
            source=job.source.path,
            destination=path,
            nbytes=layout.size,
            texts=tuple(name for name in calibration.datasets if name != OWN_TEXT),
            tokens=calibration.tokens,
            matrices=sum(len(known.matrices) for known in inputs),
            correlations=sum(len(k.matrices) for k in inputs if k.correlations is not None),
            sensitivities=len(calibration.sensitivities),
            unreached_experts=_unreached_experts(calibration),
        )


def _made_from(job: Job, request: Request) -> dict[str, str]:
    """Digest what decides a calibration, in parts that a refusal to resume can name."""
    options = job.options
    if not options.resume:
        return {}
    bindings = distributions(name="llama-cpp-python")
    parts = {
        "ggmlq's version": ggmlq.__version__,
        # What waits between stages is stored under the numbers of llama.cpp's nodes.
        "llama-cpp-python's version": [package.version for package in bindings],
        "Python's version": sys.version_info[:3],  # whose manual may be the text
        "the source": (source_stamps(job.model), job.source.conversion),
        "the text": [text.parts for text in request.texts],
        "the number of tokens": request.tokens,
        "the chunk size": request.chunk_size,
        "the memory or the GPU's share": (options.memory, options.gpu_layers),
    }
    return {
        part: hashlib.sha256(ascii(value).encode()).hexdigest() for part, value in parts.items()
    }


def _place_and_announce(job: Job, request: Request, work: Workspace, path: str) -> Placement:
    """Place the model, as before if this run resumes, and say and check what that will take."""
    model, matrices = job.model, matrices_of(job.model)
    placement = placement_of(job, beside=statistics_size(matrices))
    if earlier := work.progress:
        placement = replace(placement, memory=earlier["memory"], gpu_layers=earlier["gpu_layers"])
    shape = request.shape(model.count_setting("context_length"))
    writes = not request.texts and _can_write(model)
    approach = choose_approach(
        placement, matrices, shape, threads_of(job), writes=writes, resume=job.options.resume
    )
    disk = approach.disk + copy_size(job)
    check_space([FileLayout(path, disk)])
    sentence = forecast("Calibrating", placement, approach.memory, disk, approach.seconds)
    if writes and not approach.sequences:
        sentence += f" That is too little to write a text, so a varied {option('text')} would help."
    announce(sentence)
    return placement


def _can_write(model: LazyModel) -> bool:
    """Say whether the headers describe a plain decoder, as `LoadedModel.can_write` does later."""
    return (
        bool(model.count_setting("attention.causal", 1))
        and not model.count_setting("pooling_type")
        and not any(t.name.startswith(("enc.", "cls.output.")) for t in model.tensors)
    )


def would_write(job: Job, tokens: int | None, chunk_size: int | None) -> bool:
    """Say whether the model would now write its own text, which takes more memory than reading."""
    model, matrices = job.model, matrices_of(job.model)
    request = Request((), int(tokens or DEFAULT_TOKENS), chunk_size and int(chunk_size))
    shape = request.shape(model.count_setting("context_length"))
    placement = placement_of(job, beside=statistics_size(matrices))
    writes = _can_write(model)
    return choose_approach(placement, matrices, shape, threads_of(job), writes=writes).sequences > 0


def largest_size(model: LazyModel) -> int:
    """Return the size that the file would have if no matrices shared an input."""
    return sum(t.columns * (4 * t.experts + 4 + 2 * RANK) for t in matrices_of(model))


def _warn_of_short_text(calibration: Calibration, texts: Sequence[Text], asked: int | None) -> None:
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
