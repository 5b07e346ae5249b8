"""The jobs of an evaluation: record what the original does, then score each file against that."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..errors import RuntimeFailedError, printable
from .child import Tally
from .divergence import compress, cosine, expand, kl_divergence, log_probabilities
from .generation import chunk_shape, write_chunks
from .prompts import FOR_EVALUATION
from .runner import Floats, ModelFile, Runner, Tokens
from .texts import Text, cut_into_chunks, python_manual

Numbers = NDArray[np.float64]

_PASSAGE = 128  # tokens in a text that is embedded


class NotFiniteError(RuntimeFailedError):
    pass


@dataclass(frozen=True)
class Recording:
    path: str  # of the original's outputs: compressed logits, or embeddings
    chunks: list[Tokens]
    embeds: bool
    surprises: Numbers  # minus the log-probability of each scored token


@dataclass(frozen=True)
class Scores:
    """One entry for each scored token; or for an embedding model, each passage."""

    divergences: Numbers
    same_top: Numbers
    surprises: Numbers
    cosines: Numbers


def check_loads(file: ModelFile, tally: Tally) -> None:
    Runner(file, repack=False).prepare()


def choose_chunks(
    file: ModelFile, text: Text | None, tokens: int, tally: Tally
) -> tuple[str | None, list[Tokens]]:
    """The name of the text, which is None if the model wrote it, and its chunks."""
    runner = Runner(file, repack=text is None)
    if text is None and runner.can_write:
        shape = chunk_shape(tokens, runner.chunk_size)
        tally.expect(shape.tokens)
        runner.prepare(sequences=shape.sequences)
        return None, write_chunks(runner, FOR_EVALUATION, shape, tally.add)
    text = text or python_manual(1)
    size = min(runner.chunk_size, _PASSAGE if runner.embeds else tokens)
    return text.name, cut_into_chunks(runner, [text], tokens, size)


def record(file: ModelFile, chunks: list[Tokens], path: str, tally: Tally) -> Recording:
    tally.expect(sum(map(len, chunks)))
    runner = Runner(file)
    runner.prepare(pooled=True)
    surprises: list[float] = []
    with open(path, "wb") as saved:
        for chunk in chunks:
            outputs = _scored_outputs(runner, chunk)
            if runner.embeds:
                saved.write(outputs.tobytes())
            else:
                saved.writelines(compress(logits).tobytes() for logits in outputs)
                surprises += _surprises(outputs, chunk)
            tally.add(len(chunk))
    return Recording(path, chunks, runner.embeds, np.array(surprises))


def score(file: ModelFile, recording: Recording, tally: Tally) -> Scores:
    tally.expect(sum(map(len, recording.chunks)))
    runner = Runner(file)
    runner.prepare(pooled=True)
    divergences, same_top, surprises, cosines = [], [], [], []
    with open(recording.path, "rb") as saved:
        for chunk in recording.chunks:
            outputs = _scored_outputs(runner, chunk)
            for output in outputs:
                if recording.embeds:
                    cosines.append(cosine(np.fromfile(saved, np.float32, output.size), output))
                    continue
                original = expand(np.fromfile(saved, np.uint16, output.size))
                divergences.append(kl_divergence(original, output))
                same_top.append(float(original.argmax() == output.argmax()))
            if not recording.embeds:
                surprises += _surprises(outputs, chunk)
            tally.add(len(chunk))
    return Scores(np.array(divergences), np.array(same_top), np.array(surprises), np.array(cosines))


def _scored_outputs(runner: Runner, chunk: Tokens) -> Floats:
    """The chunk's embedding, or the logits of its second half for which the next token is known."""
    outputs = runner.run(chunk) if runner.embeds else runner.run(chunk, len(chunk) // 2)[:-1]
    if not np.isfinite(outputs.max(axis=1)).all():
        raise NotFiniteError(
            f"{printable(runner.file.name)} gives NaN or infinity when it runs. Its weights are "
            "damaged, or too large for their type."
        )
    return outputs


def _surprises(outputs: Floats, chunk: Tokens) -> list[float]:
    following = chunk[-len(outputs) :]
    return [
        -float(log_probabilities(logits)[token])
        for logits, token in zip(outputs, following, strict=True)
    ]
