"""Text that a model writes itself, many chunks at once."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..errors import BadValueError
from ..remarks import warn
from .chats import Chat
from .prompts import BEGINNINGS, REQUESTS
from .runner import Floats, Runner, Tokens

_MOST_SEQUENCES = 32  # each needs a cache; more would run little faster
_SHORTEST_CHUNK = 128
_LONGEST_ANSWER = 200  # then another prompt changes the subject
_GROUP = 256


class Shape(NamedTuple):
    rounds: int
    sequences: int  # in a round
    length: int  # of a sequence

    @property
    def tokens(self) -> int:
        return self.rounds * self.sequences * self.length


def chunk_shape(tokens: int, chunk_size: int) -> Shape:
    """One that comes to `tokens`, or a few less."""
    sequences = min(max(tokens // _SHORTEST_CHUNK, 1), _MOST_SEQUENCES)
    rounds = -(-tokens // (sequences * chunk_size))
    return Shape(rounds, sequences, tokens // (rounds * sequences))


def write_chunks(runner: Runner, shape: Shape, after_step: Callable[[int], None]) -> list[Tokens]:
    """The runner must be prepared for the shape's sequences."""
    rounds, sequences, length = shape
    random = np.random.default_rng(0)
    openings = _openings(runner, random)
    chunks: list[Tokens] = []
    for _ in range(rounds):
        runner.forget()
        written = np.empty((sequences, length), np.int32)
        queues = [deque(next(openings)) for _ in range(sequences)]
        answered = [0] * sequences
        for position in range(length):
            written[:, position] = [queue.popleft() for queue in queues]
            logits = runner.step(written[:, position], position)
            for index, queue in enumerate(queues):
                if queue:
                    continue
                queue.append(token := _sample(logits[index], random))
                answered[index] += 1
                if runner.ends_text(token) or answered[index] == _LONGEST_ANSWER:
                    queue.extend(runner.tokenize("\n\n").tolist())
                    queue.extend(t for t in next(openings) if t != runner.first_token)
                    answered[index] = 0
            after_step(sequences)
            runner.finite(logits)
        chunks.extend(written)
    return chunks


def _openings(runner: Runner, random: np.random.Generator) -> Iterator[list[int]]:
    texts = [*BEGINNINGS, *_requests(runner)]
    return itertools.cycle(
        runner.opened(runner.tokenize(texts[index])).tolist()
        for index in random.permutation(len(texts))
    )


def _requests(runner: Runner) -> list[str]:
    if runner.template():
        chats = (Chat([{"role": "user", "content": request}]) for request in REQUESTS)
        try:
            return [runner.render(chat, add_generation_prompt=True) for chat in chats]
        except BadValueError as error:
            warn(f"The model answered plain questions, since its chat template failed: {error}.")
    return [f"Question: {request}\nAnswer:" for request in REQUESTS]


def _sample(logits: Floats, random: np.random.Generator) -> int:
    """From the model's whole distribution: a lower temperature would narrow the text."""

    def pick(weights: Floats) -> int:
        cumulative = np.cumsum(weights)
        index = np.searchsorted(cumulative, random.random() * cumulative[-1], side="right")
        return min(int(index), len(weights) - 1)

    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max())
    # A group first, and then one of its tokens: a running sum over a whole vocabulary is slow.
    start = _GROUP * pick(np.add.reduceat(weights, np.arange(0, len(weights), _GROUP)))
    return start + pick(weights[start : start + _GROUP])
