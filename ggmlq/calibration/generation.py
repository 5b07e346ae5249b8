"""The text that a model writes to be calibrated on, and the prompts that it starts from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..errors import BadValueError
from ..kernels.array_checks import Floats
from ..measuring.chats import Chat
from ..measuring.loaded_model import LoadedModel, Tokens
from ..remarks import warn
from .workspace import Workspace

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

_ENOUGH_CHUNKS = 32  # to write at once, quickly; a short text is cut into as many
_SHORTEST_CHUNK = 128
_LONGEST_ANSWER = 200  # then another prompt changes the subject
_GROUP = 256  # tokens of the vocabulary


class ChunkShape(NamedTuple):
    """How the tokens to write are divided."""

    chunks: int
    length: int  # of a chunk

    @property
    def tokens(self) -> int:
        return self.chunks * self.length


def chunk_shape(tokens: int, chunk_size: int, *, exact: bool = False) -> ChunkShape:
    """Return a shape of at most `tokens`. Unless `exact`, chunks are shortened to run faster."""
    if exact:
        return ChunkShape(tokens // chunk_size, chunk_size)
    at_once = min(max(tokens // _SHORTEST_CHUNK, 1), _ENOUGH_CHUNKS)
    chunks = at_once * -(-tokens // (at_once * chunk_size))
    return ChunkShape(chunks, tokens // chunks)


class Writer:
    """Lets the model write chunks of text, in rounds of so many `sequences` at once."""

    def __init__(
        self,
        loaded: LoadedModel,
        shape: ChunkShape,
        sequences: int,
        work: Workspace,
        saved: dict[str, Any] | None = None,
    ) -> None:
        """Start, or go on from what `save` returned."""
        self._loaded, self._sequences, self._work = loaded, sequences, work
        self._random = np.random.default_rng(0)
        texts = [*BEGINNINGS, *_requests(loaded)]
        self._openings: list[list[int]] = [
            loaded.opened(loaded.tokenize(texts[index])).tolist()
            for index in self._random.permutation(len(texts))
        ]
        self._written = np.zeros(shape, np.int32)
        self._steps = self._opened = 0
        self._queues: list[list[int]] = []  # of the tokens that each sequence will be given
        self._answered: list[int] = []  # how many it has drawn since its last prompt
        if saved:
            self._written = work.load(saved["written"])["tokens"]
            self._steps, self._opened = saved["steps"], saved["opened"]
            self._queues, self._answered = saved["queues"], saved["answered"]
            self._random.bit_generator.state = saved["random"]
        if not self.is_done:
            loaded.prepare(sequences=sequences, watched=loaded.watcher is not None)
        if saved and saved["cache"]:
            loaded.load_cache(work.path(saved["cache"]))

    @property
    def chunks(self) -> list[Tokens]:
        return list(self._written)

    @property
    def is_done(self) -> bool:
        return self._steps // self._written.shape[1] * self._sequences >= len(self._written)

    @property
    def can_save(self) -> bool:
        return self._loaded.can_save_cache(self._steps % self._written.shape[1])

    def step(self, after_run: Callable[[], None]) -> int:
        """Run one more token of each sequence, and return how many that was."""
        loaded = self._loaded
        rounds, position = divmod(self._steps, self._written.shape[1])
        written = self._written[rounds * self._sequences :][: self._sequences]
        if position == 0:
            loaded.forget()
            self._queues = [self._next_opening() for _ in written]
            self._answered = [0] * len(written)
        written[:, position] = [queue.pop(0) for queue in self._queues]
        logits = loaded.step(written[:, position], position)
        after_run()  # first, since it can name the tensor that NaN has reached
        loaded.finite(logits)
        for index, queue in enumerate(self._queues):
            if queue:
                continue
            queue.append(token := _sample(logits[index], self._random))
            self._answered[index] += 1
            if loaded.ends_text(token) or self._answered[index] == _LONGEST_ANSWER:
                queue.extend(loaded.tokenize("\n\n").tolist())
                queue.extend(t for t in self._next_opening() if t != loaded.first_token)
                self._answered[index] = 0
        self._steps += 1
        return len(written)

    def _next_opening(self) -> list[int]:
        self._opened += 1
        return list(self._openings[(self._opened - 1) % len(self._openings)])

    def save(self) -> dict[str, Any]:
        """Save the text so far, and llama.cpp's cache within a round. Return the rest as data."""
        cache = self._work.new_name() if self._steps % self._written.shape[1] else None
        if cache:
            self._loaded.save_cache(self._work.path(cache))
        return {
            "written": self._work.save({"tokens": self._written}),
            "cache": cache,
            "steps": self._steps,
            "opened": self._opened,
            "queues": self._queues,
            "answered": self._answered,
            "random": self._random.bit_generator.state,
        }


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

    weights = np.exp(logits - logits.max())
    # A group first, and then one of its tokens: a running sum over a whole vocabulary is slow.
    start = _GROUP * pick(np.add.reduceat(weights, np.arange(0, len(weights), _GROUP)))
    return start + pick(weights[start : start + _GROUP])
