"""The child's tasks in an evaluation: record the original's outputs, and score files by them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..errors import BadValueError, printable
from ..kernels.array_checks import Floats
from ..measuring.child import TokenCounter
from ..measuring.divergence import compress, cosine, expand, kl_divergence, log_probabilities
from ..measuring.loaded_model import LoadedModel, ModelFile, Tokens
from ..measuring.texts import Text, cut_into_chunks, cut_into_pairs

ScoredUnit = Literal["token", "passage", "pair"]  # what a model gives one output for
Figures = dict[str, float]  # under the names that the report has for them

EVALUATING = "evaluating"  # the stage of progress that counts the tokens run

_PASSAGE = 128  # tokens in a text that is embedded or scored
_MOST_RIVALS = 64  # whose scores each pair's is ranked against
_KINDS = {"token": "a language model", "passage": "an embedding model", "pair": "a classifier"}


@dataclass(frozen=True)
class Recording:
    """What the original was run on, and where its outputs are saved."""

    path: str  # of the original's outputs: compressed logits, embeddings or scores
    chunks: list[Tokens]
    first_scored: int  # token of each chunk
    unit: ScoredUnit
    width: int  # of one output
    scored: int
    perplexity: float | None

    @property
    def tokens(self) -> int:
        return sum(map(len, self.chunks))


def check_loads(file: ModelFile) -> None:
    LoadedModel(file, repack=False).prepare()


def record(
    text: Text,
    tokens: int,
    path: str,
    file: ModelFile,
    *,
    runs: int = 1,
    first_scored: int | None = None,
) -> Recording:
    """Run the original, as the first of so many `runs`, and save its outputs at `path`.

    A language model is scored from the middle of each chunk, or from the token `first_scored`.
    """
    loaded = LoadedModel(file)
    unit = _unit(loaded)
    size = min(loaded.chunk_size, _PASSAGE if loaded.embeds else tokens)
    if unit == "pair":
        chunks = cut_into_pairs(loaded, text, tokens, size)
    else:
        chunks = cut_into_chunks(loaded, [text], tokens, size)
    first = size // 2 if first_scored is None else first_scored
    counter = TokenCounter(EVALUATING, runs * sum(map(len, chunks)))
    loaded.prepare(pooled=True)
    surprises: list[float] = []
    with open(path, "wb") as saved:
        for chunk in chunks:
            outputs = _scored_outputs(loaded, chunk, first)
            if unit == "token":
                saved.writelines(compress(logits).tobytes() for logits in outputs)
                surprises += _surprises(outputs, chunk)
            else:
                saved.write(outputs.tobytes())
            counter.add(len(chunk))
    perplexity = _perplexity(surprises) if surprises else None
    return Recording(path, chunks, first, unit, loaded.width, len(surprises or chunks), perplexity)


def score(recording: Recording, file: ModelFile, *, run: int = 0, runs: int = 1) -> Figures:
    """Run a file on the recording's text. Its progress follows that of `run` earlier runs."""
    counter = TokenCounter(EVALUATING, runs * recording.tokens, run * recording.tokens)
    loaded = LoadedModel(file)
    if (_unit(loaded), loaded.width) != (recording.unit, recording.width):
        raise BadValueError(
            f"{printable(file.name)} is {_KINDS[_unit(loaded)]} with {loaded.width} outputs, and "
            f"the original is {_KINDS[recording.unit]} with {recording.width}; convert it again."
        )
    loaded.prepare(pooled=True)
    if recording.unit == "token":
        return _compare_predictions(loaded, recording, counter)
    originals = np.fromfile(recording.path, np.float32).reshape(-1, recording.width)
    outputs = np.empty_like(originals)
    for output, chunk in zip(outputs, recording.chunks, strict=True):
        output[:] = _scored_outputs(loaded, chunk, recording.first_scored)[0]
        counter.add(len(chunk))
    if recording.unit == "pair":
        return _compare_scores(originals, outputs)
    cosines = list(map(cosine, originals, outputs))
    return {"mean_cosine": float(np.mean(cosines)), "min_cosine": min(cosines)}


def _unit(loaded: LoadedModel) -> ScoredUnit:
    return "pair" if loaded.file.has_scores else "passage" if loaded.embeds else "token"


def _compare_predictions(
    loaded: LoadedModel, recording: Recording, counter: TokenCounter
) -> Figures:
    divergences, same_top, surprises = [], [], []
    with open(recording.path, "rb") as saved:
        for chunk in recording.chunks:
            outputs = _scored_outputs(loaded, chunk, recording.first_scored)
            for output in outputs:
                original = expand(np.fromfile(saved, np.uint16, output.size))
                divergences.append(kl_divergence(original, output))
                same_top.append(original.argmax() == output.argmax())
            surprises += _surprises(outputs, chunk)
            counter.add(len(chunk))
    return {
        "mean_kld": float(np.mean(divergences)),
        "mean_kld_error": float(np.std(divergences, ddof=1) / len(divergences) ** 0.5),
        "median_kld": float(np.median(divergences)),
        "p99_kld": float(np.quantile(divergences, 0.99)),
        "same_top": float(np.mean(same_top)),
        "perplexity": _perplexity(surprises),
    }


def _compare_scores(originals: Floats, scores: Floats) -> Figures:
    """Compare rows of a pair's scores by label. llama-server ranks by the first label."""
    changes = np.abs(scores - originals)
    figures = {"mean_score_change": changes.mean(), "max_score_change": changes.max()}
    if shifts := range(1, min(len(scores), _MOST_RIVALS)):
        before, after = (
            np.sign([first - np.roll(first, shift) for shift in shifts])
            for first in (originals[:, 0], scores[:, 0])
        )
        figures["same_order"] = np.mean(before == after)
    if scores.shape[1] > 1:
        figures["same_top"] = np.mean(originals.argmax(axis=1) == scores.argmax(axis=1))
    return {name: float(figure) for name, figure in figures.items()}


def _scored_outputs(loaded: LoadedModel, chunk: Tokens, first: int) -> Floats:
    """Return the chunk's one output, or its logits from `first` on whose next token is known."""
    outputs = loaded.run(chunk) if loaded.embeds else loaded.run(chunk, first)[:-1]
    return loaded.finite(outputs)


def _surprises(outputs: Floats, chunk: Tokens) -> list[float]:
    following = chunk[-len(outputs) :]
    return [
        -float(log_probabilities(logits)[token])
        for logits, token in zip(outputs, following, strict=True)
    ]


def _perplexity(surprises: list[float]) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(np.mean(surprises)))
