"""The text that a model writes to be calibrated on, and the prompts that it starts from."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..errors import BadValueError
from ..kernels.array_checks import Floats
from ..measuring.chats import Chat
from ..measuring.loaded_model import CHUNK, LoadedModel, Tokens
from ..remarks import warn

# ruff: noqa: RUF001

BEGINNINGS = (  # of documents
    "The city council voted on Tuesday to",
    "LONDON (Reuters) - Shares in",
    "With ten minutes left in the second half,",
    "She had not meant to open the letter, but",
    '"You can\'t be serious," he said. "',
    "CHAPTER IV.\n\nIt was late in the autumn of that year when",
    "Once upon a time, in a village by the sea,",
    "The Byzantine Empire was",
    "= Early life and career =\n\nBorn in 1921 in",
    "The river rises in the mountains of",
    "Abstract. We present a new method for",
    "Patients with chronic kidney disease",
    "In quantum mechanics, the",
    "The enzyme catalyses the",
    "Theorem 2.1. Let $G$ be a finite group and",
    "Problem: A train travels 240 km in 3 hours.",
    "\\begin{equation}\n",
    "The court held that the defendant",
    "1. Definitions. In this Agreement,",
    "Revenue for the third quarter rose",
    "Philosophers have long disagreed about whether",
    "Ingredients:\n- 2 cups",
    "I bought this last month and honestly",
    "ok so here's the thing, i",
    "Dear Ms. Okafor,\n\nThank you for",
    "INTERVIEWER: How did you get started?\n",
    "The album's second track,",
    "O wind of the evening,\n",
    "Mr. President, I rise today to",
    "To configure the server, first",
    "# Installation\n\n",
    "The function returns",
    "| Year | Country | Population |\n|---",
    "References\n\n[1]",
    "import os\nimport sys\n\n\ndef",
    "class Node:\n    def __init__(self",
    "import numpy as np\n",
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic",
    "export async function",
    "public class",
    "use std::collections::HashMap;\n\n",
    "SELECT c.name,",
    "#!/bin/bash\nset -e\n",
    '{\n  "id": 1042,\n  "',
    '<!DOCTYPE html>\n<html lang="en">\n',
    "Die Bundesregierung hat am Mittwoch",
    "La ville est située au bord de",
    "El objetivo de este estudio es",
    "Negli ultimi anni, il",
    "A história do Brasil",
    "В начале двадцатого века",
    "随着经济的发展，",
    "今日は朝から雨が降っていて、",
    "한국의 전통 음식은",
    "تعتبر اللغة العربية",
    "भारत एक विशाल देश है",
)
REQUESTS = (  # which go through the model's chat template
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists.",
    "Solve 3x + 7 = 25, step by step.",
    "What caused the First World War?",
    "Plan three days in Lisbon for me.",
    "I feel stuck in my job. Any advice?",
    "Compare TCP and UDP.",
    "Draft an email asking for a refund.",
    "Translate into French: The meeting was moved to Friday.",
    "List five planets and their moons as JSON.",
    "How do vaccines work?",
    "Tell me a joke, then explain it.",
    "Is it better to rent or to buy a home?",
    "请介绍一下中国的四大发明。",
    "¿Cómo se prepara una paella?",
)

_MOST_SEQUENCES = 32  # each needs a cache; more would run little faster
_MOST_CACHED = _MOST_SEQUENCES * CHUNK  # tokens, so longer chunks take no more memory
_SHORTEST_CHUNK = 128
_LONGEST_ANSWER = 200  # then another prompt changes the subject
_GROUP = 256  # tokens of the vocabulary


class ChunkShape(NamedTuple):
    """How the tokens to write are divided."""

    chunks: int
    sequences: int  # the chunks that are written at once
    length: int  # of a chunk

    @property
    def tokens(self) -> int:
        return self.chunks * self.length


def chunk_shape(tokens: int, chunk_size: int, *, exact: bool = False) -> ChunkShape:
    """Return a shape of at most `tokens`. Unless `exact`, chunks are shortened to run faster."""
    if exact:
        chunks = tokens // chunk_size
        sequences = min(chunks, max(_MOST_CACHED // chunk_size, 1), _MOST_SEQUENCES)
        return ChunkShape(chunks, sequences, chunk_size)
    sequences = min(max(tokens // _SHORTEST_CHUNK, 1), _MOST_SEQUENCES)
    chunks = sequences * -(-tokens // (sequences * chunk_size))
    return ChunkShape(chunks, sequences, tokens // chunks)


def write_chunks(
    loaded: LoadedModel, shape: ChunkShape, after_step: Callable[[int], None]
) -> list[Tokens]:
    """Let the model write chunks of text. It must be prepared for the shape's sequences."""
    random = np.random.default_rng(0)
    openings = _openings(loaded, random)
    chunks: list[Tokens] = []
    while sequences := min(shape.sequences, shape.chunks - len(chunks)):
        loaded.forget()
        written = np.empty((sequences, shape.length), np.int32)
        queues = [deque(next(openings)) for _ in range(sequences)]
        answered = [0] * sequences
        for position in range(shape.length):
            written[:, position] = [queue.popleft() for queue in queues]
            logits = loaded.step(written[:, position], position)
            for index, queue in enumerate(queues):
                if queue:
                    continue
                queue.append(token := _sample(logits[index], random))
                answered[index] += 1
                if loaded.ends_text(token) or answered[index] == _LONGEST_ANSWER:
                    queue.extend(loaded.tokenize("\n\n").tolist())
                    queue.extend(t for t in next(openings) if t != loaded.first_token)
                    answered[index] = 0
            after_step(sequences)
            loaded.finite(logits)
        chunks.extend(written)
    return chunks


def _openings(loaded: LoadedModel, random: np.random.Generator) -> Iterator[list[int]]:
    texts = [*BEGINNINGS, *_requests(loaded)]
    return itertools.cycle(
        loaded.opened(loaded.tokenize(texts[index])).tolist()
        for index in random.permutation(len(texts))
    )


def _requests(loaded: LoadedModel) -> list[str]:
    if loaded.template():
        chats = (Chat([{"role": "user", "content": request}]) for request in REQUESTS)
        try:
            return [loaded.render(chat, add_generation_prompt=True) for chat in chats]
        except BadValueError as error:
            warn(f"The model answered plain questions, since its chat template failed: {error}.")
    return [f"Question: {request}\nAnswer:" for request in REQUESTS]


def _sample(logits: Floats, random: np.random.Generator) -> int:
    """Draw a token from the whole distribution, since a lower temperature would narrow the text."""

    def pick(weights: Floats) -> int:
        cumulative = np.cumsum(weights)
        index = np.searchsorted(cumulative, random.random() * cumulative[-1], side="right")
        return min(int(index), len(weights) - 1)

    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max())
    # A group first, and then one of its tokens: a running sum over a whole vocabulary is slow.
    start = _GROUP * pick(np.add.reduceat(weights, np.arange(0, len(weights), _GROUP)))
    return start + pick(weights[start : start + _GROUP])
