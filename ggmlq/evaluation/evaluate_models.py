"""`evaluate_models`: what quantized files have lost, measured by running them."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..errors import BadValueError, printable
from ..files.destinations import check_space
from ..files.in_use import remove_file
from ..files.output_file import FileLayout
from ..files.scratch import scratch_folder
from ..inputs import Paths, StrPath, as_path, as_paths
from ..job import Job
from ..kernels.cpu import backend
from ..measuring.child import require_llama, run_model
from ..measuring.memory import forecast
from ..measuring.runnable import (
    check_runnable,
    check_tokens,
    copy_size,
    is_streamed,
    placement_of,
    runnable_file,
    threads_of,
    usual_type,
)
from ..measuring.texts import EVALUATION_TEXT, Text, evaluation_text, read_text_file
from ..model.metadata import Kind
from ..model.model import LazyModel
from ..plan.options import RUNNING_OPTIONS, Options, takes_options
from ..qtype import QType, is_quantized
from ..quantizing import new_job, source_at
from ..remarks import Progress, announce, collecting, note, reporting_progress, warn
from ..run.report import JSON_VERSION, plain_data
from ..runtimes.architectures import predicts_tokens
from ..source import SourceSpec
from .scoring import (
    EVALUATING,
    HALF,
    OPENING,
    Figures,
    Recording,
    ScoredUnit,
    check_loads,
    record,
    score,
)

DEFAULT_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class ModelEvaluation:
    """One file's figures: a language model's divergences, or else cosines, or else scores."""

    path: str
    nbytes: int
    bits_per_weight: float
    mean_kld: float | None = None
    mean_kld_error: float | None = None
    median_kld: float | None = None
    p99_kld: float | None = None
    same_top: float | None = None  # from 0 to 1
    same_top_error: float | None = None
    perplexity: float | None = None
    mean_cosine: float | None = None
    min_cosine: float | None = None
    mean_score_change: float | None = None
    max_score_change: float | None = None
    same_order: float | None = None  # from 0 to 1


@dataclass(frozen=True, kw_only=True)
class EvaluationReport:
    """What each file has lost against the original, and on what that was measured."""

    original: str
    original_nbytes: int
    original_perplexity: float | None
    text: str | None  # None for the text that ggmlq comes with
    tokens: int  # that each model ran
    scored: int
    scored_unit: ScoredUnit
    models: tuple[ModelEvaluation, ...]
    seconds: float = 0
    warnings: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return plain data, as `--json` prints it."""
        return {"version": JSON_VERSION, **plain_data(self)}


@takes_options(RUNNING_OPTIONS)
def evaluate_models(
    original: StrPath,
    quantized: Paths,
    *,
    text: StrPath | None = None,
    tokens: int | None = None,
    progress: Progress | None = None,
    **keywords: Any,
) -> EvaluationReport:
    """Run a model and one or more quantized files in llama.cpp, and compare what they predict.

    Files run as they are stored, on `text` or else on a fixed text that calibration never reads.
    `progress` is called in this thread with the tokens run and their total. The other keywords are
    `quantize_file`'s, and those that convert a checkpoint apply to the original.
    Nothing is printed: warnings are in the report. It needs the `llama` extra.
    """
    started = time.perf_counter()
    check_tokens(tokens)
    wanted = int(tokens or DEFAULT_TOKENS)
    with collecting() as remarks:
        options = Options.of(keywords)
        spec, paths = source_at(original, options, "original"), as_paths(quantized, "quantized")
        if not paths:
            raise BadValueError("Give at least one quantized file to evaluate.")
        read = None if text is None else read_text_file(as_path(text, "text"), wanted)
        require_llama()
        with (
            new_job(spec, options) as job,
            scratch_folder() as scratch,
            reporting_progress(progress, EVALUATING, wanted * (1 + len(paths))),
        ):
            report = run_evaluation(job, scratch, paths, read, tokens)
    seconds, warnings, notices = time.perf_counter() - started, remarks.warnings, remarks.notices
    return replace(
        report, seconds=seconds, warnings=tuple(dict.fromkeys(warnings)), notices=tuple(notices)
    )


def run_evaluation(
    job: Job,
    scratch: str,
    paths: Sequence[str],
    text: Text | None,
    tokens: int | None,
    *,
    are_trusted: bool = False,
) -> EvaluationReport:
    """Compare files with an open job's source, whatever the job's options do to its own files.

    Unless they `are_trusted` to load if the source does, each is tried before the long work.
    """
    name = text.name if text else EVALUATION_TEXT
    with ExitStack() as stack:
        given = job.options
        plain = Options(threads=given.threads, memory=given.memory, gpu_layers=given.gpu_layers)
        others = [stack.enter_context(new_job(SourceSpec(path), plain)) for path in paths]
        models = [opened.model for opened in (job, *others)]
        for model in models:
            check_runnable(model)
            _check_same_vocabulary(job.model, model)
        if is_quantized(usual_type(job.model)):
            note(f"{printable(job.source.path)} is quantized, so what it has lost is not counted.")
        for other in () if are_trusted else others:
            if not copy_size(other):  # so it is quick to try
                with runnable_file(other, scratch) as file:
                    run_model(check_loads, file)
        recording, figures = _compare(job, others, scratch, text, int(tokens or DEFAULT_TOKENS))
        for model in models:
            model.files.check_unchanged()
        if tokens and recording.tokens + len(recording.chunks[0]) <= tokens:
            remark = note if text is None else warn
            remark(
                f"{printable(name)} is too short for {tokens} tokens: {recording.tokens} were run."
            )
    return EvaluationReport(
        original=job.source.path,
        original_nbytes=job.model.files.nbytes,
        original_perplexity=recording.perplexity,
        text=None if text is None else name,
        tokens=recording.tokens,
        scored=recording.scored,
        scored_unit=recording.unit,
        models=tuple(map(_evaluation, models[1:], figures)),
    )


def logits_size(model: LazyModel, text: Text | None, tokens: int | None) -> int:
    """Return about the bytes in which an evaluation saves the original's logits, at two each."""
    if not predicts_tokens(model):  # so it saves only a few embeddings or scores
        return 0
    read, context_share = _with_context_share(text)
    scored = int(min(tokens or DEFAULT_TOKENS, read.length) * (1 - context_share))
    return 2 * _vocabulary_size(model) * scored


def _with_context_share(text: Text | None) -> tuple[Text, float]:
    return (text, HALF) if text else (evaluation_text(), OPENING)


def _compare(
    original: Job, others: Sequence[Job], scratch: str, given: Text | None, tokens: int
) -> tuple[Recording, list[Figures]]:
    """Record what the original does, and score each of the others against that."""
    text, context_share = _with_context_share(given)
    # A checkpoint runs in its own type, since any other would round its weights.
    file_of = partial(runnable_file, scratch=scratch, keep_f32=True)
    saved, runs = os.path.join(scratch, "outputs"), 1 + len(others)
    # One conversion exists at a time. A streamed model's copy may be there already, and is
    # checked when it is written.
    local = (job for job in (original, *others) if not is_streamed(job))
    conversion = max(copy_size(job, keep_f32=True) for job in local)
    logits = logits_size(original.model, given, tokens)
    placement = placement_of(original, keep_f32=True)
    known, run = placement.footprint, min(tokens, text.length)
    disk = conversion + logits + (known.carried(run) if placement.cuts() else 0)
    check_space([FileLayout(saved, disk)])
    seconds = known.seconds(runs * run, threads_of(original))
    announce(forecast("Evaluating", placement, known.reading(), disk, seconds))

    with file_of(original) as file:
        recorder = partial(record, text, tokens, saved, runs=runs, context_share=context_share)
        recording = run_model(recorder, file)
    figures = []
    for number, other in enumerate(others, 1):
        with file_of(other) as file:
            task = partial(
                score, recording, run=number, runs=runs, repack=_repacking_pays(other.model)
            )
            figures.append(run_model(task, file))
    remove_file(saved)
    return recording, figures


def _repacking_pays(model: LazyModel) -> bool:
    """On x86, llama.cpp multiplies batches by K-quants and IQ types faster as they are stored."""
    is_x86 = backend().name in ("avx2", "avx512")
    return not (is_x86 and usual_type(model).block_size == QType.Q4_K.block_size)


def _vocabulary_size(model: LazyModel) -> int:
    tokens = model.metadata.get("tokenizer.ggml.tokens")
    return tokens.array_head[1] if tokens and tokens.kind is Kind.ARRAY else 0


def _check_same_vocabulary(original: LazyModel, model: LazyModel) -> None:
    def traits(model: LazyModel) -> str:
        width = model.count_setting("embedding_length")
        return f"{model.architecture} of width {width} with {_vocabulary_size(model)} tokens"

    if traits(model) != traits(original):
        raise BadValueError(
            f"{printable(model.path)} was not made from {printable(original.path)}: it is a "
            f"{printable(traits(model))}, and that is a {printable(traits(original))}."
        )


def _evaluation(model: LazyModel, figures: Figures) -> ModelEvaluation:
    bits = 8 * sum(tensor.nbytes for tensor in model.tensors) / max(model.size, 1)
    return ModelEvaluation(
        path=model.path, nbytes=model.files.nbytes, bits_per_weight=bits, **figures
    )
