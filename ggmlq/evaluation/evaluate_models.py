"""`evaluate_models`: what quantized files have lost, measured by running them."""

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..checkpoints.options import Adapters, conversion_options
from ..errors import BadValueError, printable
from ..files.destinations import check_space
from ..files.output_file import FileLayout
from ..inputs import StrPath, as_path
from ..measuring.child import Progress, require_llama, run_model
from ..measuring.runnable import (
    Paths,
    as_paths,
    as_text,
    check_runnable,
    check_running,
    is_runnable_as_stored,
    runnable_file,
    scratch_folder,
    usual_type,
)
from ..measuring.runner import ModelFile
from ..measuring.texts import Text, evaluation_text
from ..model.metadata import Kind
from ..model.model import LazyModel
from ..qtype import QType, is_quantized
from ..remarks import advance, collecting, note, warn
from ..run.report import JSON_VERSION, plain_data
from ..source import SourceSpec
from .scoring import Figures, Unit, check_loads, record, score

DEFAULT_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class ModelEvaluation:
    """A language model has divergences, an embedding model cosines, and a classifier scores."""

    path: str
    nbytes: int
    bits_per_weight: float
    mean_kld: float | None = None
    mean_kld_error: float | None = None
    median_kld: float | None = None
    p99_kld: float | None = None
    same_top: float | None = None  # from 0 to 1
    perplexity: float | None = None
    mean_cosine: float | None = None
    min_cosine: float | None = None
    mean_score_change: float | None = None
    max_score_change: float | None = None
    same_order: float | None = None  # from 0 to 1


@dataclass(frozen=True, kw_only=True)
class EvaluationReport:
    original: str
    original_nbytes: int
    original_perplexity: float | None
    text: str | None  # None for the text that ggmlq comes with
    tokens: int  # that each model ran
    scored: int
    scored_unit: Unit
    models: tuple[ModelEvaluation, ...]
    seconds: float
    warnings: tuple[str, ...]
    notices: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it."""
        return {"version": JSON_VERSION, **plain_data(self)}


def evaluate_models(
    original: StrPath,
    quantized: Paths,
    *,
    text: StrPath | Text | None = None,
    tokens: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    lora: Adapters = None,
    arch: str | None = None,
    pre_tokenizer: str | None = None,
    mapping: Mapping[str, Any] | StrPath | None = None,
) -> EvaluationReport:
    """Run a model and one or more quantized files in llama.cpp, and compare what they predict.

    Files run as they are stored, on `text` or else on a fixed text that calibration never reads.
    `progress` is called in this thread with the tokens run and their total. The last four keywords
    are `quantize_file`'s, and apply to the original.
    Nothing is printed: warnings are in the report. It needs the `llama` extra.
    """
    started = time.perf_counter()
    check_running(tokens, threads, progress)
    conversion = conversion_options(lora, arch, pre_tokenizer, mapping)
    specs = [SourceSpec(as_path(original, "original"), conversion)]
    specs += [SourceSpec(path) for path in as_paths(quantized, "quantized")]
    if len(specs) == 1:
        raise BadValueError("Give at least one quantized file to evaluate.")
    wanted = int(tokens or DEFAULT_TOKENS)

    def show_pass(number: int, done: int, total: int) -> None:
        counts = number * total + done, len(specs) * total
        advance("evaluating", *counts)
        if progress:
            progress(*counts)

    def file_of(number: int) -> ModelFile:
        model = models[number]
        return runnable_file(specs[number], model, _float_type(model), scratch, threads)

    with collecting() as remarks, ExitStack() as stack:
        read = evaluation_text() if text is None else as_text(text, wanted)
        require_llama()
        models = [stack.enter_context(closing(spec.open())) for spec in specs]
        for model in models:
            check_runnable(model)
            _check_same_vocabulary(models[0], model)
        if is_quantized(usual_type(models[0])):
            note(f"{printable(specs[0].path)} is quantized, so what it has lost is not counted.")
        scratch = stack.enter_context(scratch_folder())
        saved = os.path.join(scratch, "outputs")
        check_space([FileLayout(saved, _room(specs, models, min(wanted, read.length)))])
        for number in range(1, len(specs)):
            if is_runnable_as_stored(specs[number], models[number]):
                run_model(check_loads, file_of(number), partial(show_pass, 0))
        job = partial(record, read, wanted, saved)
        recording = run_model(job, file_of(0), partial(show_pass, 0))
        figures = [
            run_model(partial(score, recording), file_of(number), partial(show_pass, number))
            for number in range(1, len(specs))
        ]
        for model in models:
            model.files.check_unchanged()
        run = sum(map(len, recording.chunks))
        if tokens and run + len(recording.chunks[0]) <= tokens:
            remark = note if text is None else warn
            remark(f"{printable(read.name)} is too short for {tokens} tokens: {run} were run.")

    return EvaluationReport(
        original=specs[0].path,
        original_nbytes=models[0].files.nbytes,
        original_perplexity=recording.perplexity,
        text=None if text is None else read.name,
        tokens=run,
        scored=recording.scored,
        scored_unit=recording.unit,
        models=tuple(map(_evaluation, models[1:], figures)),
        seconds=time.perf_counter() - started,
        warnings=tuple(remarks.warnings),
        notices=tuple(remarks.notices),
    )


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


def _float_type(model: LazyModel) -> QType:
    """A checkpoint runs in its own type, since any other would round its weights."""
    return usual_type(model) if usual_type(model) in (QType.F32, QType.F16) else QType.BF16


def _room(specs: list[SourceSpec], models: list[LazyModel], tokens: int) -> int:
    """Return the bytes of one converted model, and of two a logit for half of the tokens."""
    converted = (
        model.size * (4 if _float_type(model) is QType.F32 else 2)
        for spec, model in zip(specs, models, strict=True)
        if not is_runnable_as_stored(spec, model)
    )
    return max(converted, default=0) + _vocabulary_size(models[0]) * tokens


def _evaluation(model: LazyModel, figures: Figures) -> ModelEvaluation:
    bits = 8 * sum(tensor.nbytes for tensor in model.tensors) / max(model.size, 1)
    return ModelEvaluation(
        path=model.path, nbytes=model.files.nbytes, bits_per_weight=bits, **figures
    )
