"""`evaluate_models`: what quantized files have lost, measured by running them."""

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..containers.destinations import check_space
from ..containers.layout import FileLayout
from ..errors import BadValueError, printable
from ..measuring.child import Progress, require_llama
from ..measuring.evaluation import (
    Numbers,
    Scores,
)
from ..measuring.texts import Text
from ..model.metadata import Kind
from ..model.model import LazyModel
from ..parsing.paths import StrPath, as_path
from ..qtype import is_quantized
from ..remarks import collecting, note, warn
from ..sources.adapter_list import Adapters
from ..sources.conversion_options import conversion_options
from ..sources.spec import SourceSpec
from .evaluation_run import EvaluationRun, Source
from .report import JSON_VERSION, plain_data
from .runnable import (
    Paths,
    as_paths,
    check_runnable,
    check_running,
    read_text,
    scratch_folder,
    usual_type,
)

DEFAULT_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class ModelEvaluation:
    """An embedding model has only the cosines, and any other model all but those."""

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


@dataclass(frozen=True, kw_only=True)
class EvaluationReport:
    original: str
    original_nbytes: int
    original_perplexity: float | None
    text: str | None  # None if the original wrote it
    tokens: int  # that each model ran
    scored: int  # tokens; or for an embedding model, passages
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
    text: StrPath | None = None,
    tokens: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    lora: Adapters = None,
    arch: str | None = None,
    pre_tokenizer: str | None = None,
    mapping: Mapping[str, Any] | StrPath | None = None,
) -> EvaluationReport:
    """Run a model and one or more quantized files in llama.cpp, and compare what they predict.

    Without `text` the original writes one. `progress` is called in this thread with the tokens
    run and their total. The last four keywords are `quantize_file`'s, and apply to the original.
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

    with collecting() as remarks, ExitStack() as stack:
        given = None if text is None else read_text(as_path(text, "text"))
        require_llama()
        models = [stack.enter_context(closing(spec.open())) for spec in specs]
        for model in models:
            check_runnable(model)
            _check_same_vocabulary(models[0], model)
        scratch = stack.enter_context(scratch_folder())
        check_space([FileLayout(os.path.join(scratch, "outputs"), _room(models[0], wanted, given))])
        first, *others = map(Source, specs, models)
        steps = EvaluationRun(scratch, threads, progress, len(models))
        for source in others:
            steps.check_loads(source)
        text_name, recording = steps.record(first, given, wanted)
        results = [_evaluation(source.model, steps.score(source, recording)) for source in others]
        chunks = recording.chunks
        run = sum(map(len, chunks))
        if text_name and not given:
            note(f"This model cannot write text, so it read {text_name}.")
        if given and tokens and run + len(chunks[0]) <= tokens:
            warn(f"{printable(given.name)} is too short for {tokens} tokens: {run} were run.")

    return EvaluationReport(
        original=specs[0].path,
        original_nbytes=models[0].files.nbytes,
        original_perplexity=None if recording.embeds else _perplexity(recording.surprises),
        text=text_name,
        tokens=run,
        scored=len(chunks) if recording.embeds else len(recording.surprises),
        models=tuple(results),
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


def _room(original: LazyModel, tokens: int, text: Text | None) -> int:
    """For one model's decoded weights, and two bytes a logit for half of the tokens."""
    if text:
        tokens = min(tokens, len(text.content))
    decoded = 0 if is_quantized(usual_type(original)) else 2 * original.size
    return decoded + _vocabulary_size(original) * tokens


def _perplexity(surprises: Numbers) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(surprises.mean()))


def _evaluation(model: LazyModel, scores: Scores) -> ModelEvaluation:
    bits = 8 * sum(tensor.nbytes for tensor in model.tensors) / max(model.size, 1)
    sized = ModelEvaluation(path=model.path, nbytes=model.files.nbytes, bits_per_weight=bits)
    if scores.cosines.size:
        cosines = scores.cosines
        return replace(sized, mean_cosine=float(cosines.mean()), min_cosine=float(cosines.min()))
    divergences = scores.divergences
    return replace(
        sized,
        mean_kld=float(divergences.mean()),
        mean_kld_error=float(divergences.std(ddof=1) / len(divergences) ** 0.5),
        median_kld=float(np.median(divergences)),
        p99_kld=float(np.quantile(divergences, 0.99)),
        same_top=float(scores.same_top.mean()),
        perplexity=_perplexity(scores.surprises),
    )
