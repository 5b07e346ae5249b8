"""The child's tasks in an evaluation: record the original's outputs, and score files by them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

from ..errors import BadValueError, printable
from ..kernels.array_checks import Floats
from ..kernels.threads import run_jobs
from ..measuring.child import TokenCounter
from ..measuring.divergence import Prediction, cosine
from ..measuring.loaded_model import LoadedModel, ModelFile, Tokens
from ..measuring.stages import Run, run_each
from ..measuring.texts import Text, cut_into_chunks, cut_into_pairs

ScoredUnit = Literal["token", "passage", "pair"]  # what a model gives one output for
Figures = dict[str, float]  # under the names that the report has for them

EVALUATING = "evaluating"  # the stage of progress that counts the tokens run
# The share of each chunk that is only context: llama-perplexity's, and that for ggmlq's own text,
# whose passages are so short that more context would hardly help.
HALF, OPENING = 1 / 2, 1 / 16

_PASSAGE = 128  # tokens in a text that is embedded or scored
_MOST_LOGITS = 1 << 26  # in one batch: 256 MiB, which llama.cpp holds twice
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
    scored: int = 0
    perplexity: float | None = None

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
    context_share: float = HALF,
) -> Recording:
    """Run the original, as the first of so many `runs`, and save its outputs at `path`.

    A language model is not scored on that share of each chunk which it starts with. One that has
    an encoder reads the first half there.
    """
    loaded = LoadedModel(file)
    unit = _unit(loaded)
    size = min(loaded.chunk_size, _PASSAGE if loaded.embeds else tokens)
    if unit == "pair":
        chunks = cut_into_pairs(loaded, text, tokens, size)
    else:
        chunks = cut_into_chunks(loaded, [text], tokens, size)
    first = int(size * (context_share if loaded.can_write else HALF))
    counter = TokenCounter(EVALUATING, runs * sum(map(len, chunks)))
    loaded.prepare(pooled=True)
    recording = Recording(path, chunks, first, unit, loaded.width)
    with open(path, "wb") as saved:
        if unit == "token":
            surprises = _save_predictions(loaded, recording, counter, saved)
            return replace(recording, scored=len(surprises), perplexity=_perplexity(surprises))
        saved.write(_pooled_outputs(loaded, recording, counter).data)
    return replace(recording, scored=len(chunks))


def score(
    recording: Recording, file: ModelFile, *, run: int = 0, runs: int = 1, repack: bool = True
) -> Figures:
    """Run a file on the recording's text. Its progress follows that of `run` earlier runs."""
    counter = TokenCounter(EVALUATING, runs * recording.tokens, run * recording.tokens)
    loaded = LoadedModel(file, repack=repack)
    if (_unit(loaded), loaded.width) != (recording.unit, recording.width):
        raise BadValueError(
            f"{printable(file.name)} is {_KINDS[_unit(loaded)]} with {loaded.width} outputs, and "
            f"the original is {_KINDS[recording.unit]} with {recording.width}; convert it again."
        )
    loaded.prepare(pooled=True)
    if recording.unit == "token":
        return _compare_predictions(loaded, recording, counter)
    originals = np.fromfile(recording.path, np.float32).reshape(-1, recording.width)
    outputs = _pooled_outputs(loaded, recording, counter)
    if recording.unit == "pair":
        return _compare_scores(originals, outputs)
    cosines = list(map(cosine, originals, outputs))
    return {"mean_cosine": float(np.mean(cosines)), "min_cosine": min(cosines)}


def _unit(loaded: LoadedModel) -> ScoredUnit:
    return "pair" if loaded.file.has_scores else "passage" if loaded.embeds else "token"


def _save_predictions(
    loaded: LoadedModel, recording: Recording, counter: TokenCounter, saved: BinaryIO
) -> list[float]:
    """Write the original's logits, and return its surprise at each token that is scored."""
    surprises: list[float] = []

    def compress(job: tuple[Floats, int]) -> tuple[NDArray[np.uint16], float]:
        prediction = Prediction.from_logits(job[0])
        return prediction.steps(), prediction.surprise(job[1])

    def save(result: tuple[NDArray[np.uint16], float]) -> None:
        saved.write(result[0].data)
        surprises.append(result[1])

    for logits, following in _predictions(loaded, recording, counter):
        run_jobs(compress, zip(logits, following, strict=True), loaded.file.threads, save)
    return surprises


def _compare_predictions(
    loaded: LoadedModel, recording: Recording, counter: TokenCounter
) -> Figures:
    def compare(job: tuple[bytes, Floats, int]) -> tuple[float, bool, float]:
        steps, logits, following = job
        original = Prediction.from_steps(np.frombuffer(steps, np.uint16))
        own = Prediction.from_logits(logits)
        return original.divergence(own), original.top == own.top, own.surprise(following)

    results: list[tuple[float, bool, float]] = []
    with open(recording.path, "rb") as saved:
        for logits, following in _predictions(loaded, recording, counter):
            originals = (saved.read(2 * recording.width) for _ in logits)
            jobs = zip(originals, logits, following, strict=True)
            run_jobs(compare, jobs, loaded.file.threads, results.append)
    divergences, same_top, surprises = zip(*results, strict=True)
    return {
        "mean_kld": float(np.mean(divergences)),
        "mean_kld_error": _standard_error(divergences),
        "median_kld": float(np.median(divergences)),
        "p99_kld": float(np.quantile(divergences, 0.99)),
        "same_top": float(np.mean(same_top)),
        "same_top_error": _standard_error(same_top),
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


def _pooled_outputs(loaded: LoadedModel, recording: Recording, counter: TokenCounter) -> Floats:
    """Return each chunk's embedding or scores."""
    outputs = run_each(loaded, list(map(Run, recording.chunks)), counter.add)
    return np.concatenate([loaded.finite(output).copy() for output in outputs])


def _predictions(
    loaded: LoadedModel, recording: Recording, counter: TokenCounter
) -> Iterator[tuple[Floats, list[int]]]:
    """Yield batches of scored logits, valid until the next, with the token that follows each.

    With a large vocabulary a chunk runs in several batches, so that memory does not grow with it.
    """
    first, size = recording.first_scored, len(recording.chunks[0])
    step = _MOST_LOGITS // recording.width if loaded.can_write else size
    runs, following = [], []
    for chunk in recording.chunks:
        for start in range(first, size, step):
            position = 0 if start == first else start
            runs.append(Run(chunk[position : start + step], start - position, position=position))
            following.append(chunk[start + 1 : start + step + 1].tolist())
    for tokens, logits in zip(following, run_each(loaded, runs, counter.add), strict=True):
        yield loaded.finite(logits[: len(tokens)]), tokens


def _standard_error(values: Sequence[float]) -> float:
    """Return that of their mean. As in llama-perplexity, the tokens count as independent."""
    return float(np.std(values, ddof=1) / len(values) ** 0.5)


def _perplexity(surprises: Sequence[float]) -> float:
    return float(np.exp(np.mean(surprises)))
