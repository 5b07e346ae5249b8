"""Running a model a few layers at a time, so that it need not fit in memory.

All the texts go through one stage before any goes through the next, so each weight is fetched once
for all of them. In each stage llama.cpp builds its whole graph, and is told to skip the nodes of
the other stages. What later nodes will read waits in a file, and is put back in its place for them.
So the outputs are those of a plain run, and no architecture needs code of its own.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import RuntimeFailedError, quoted
from ..files.in_use import remove_file
from ..kernels.array_checks import Bytes, Floats
from ..model.tensor import position_of
from .graph import Node, NodeWatcher
from .loaded_model import LoadedModel, Tokens
from .memory import CHUNK

_CACHE_LAYER = re.compile(r"_l([0-9]+)$")
_NEXT_NODE = "next"  # in a file, beside the values, which are under their nodes' numbers


class Stages:
    """The stages that start at the first layer and at each of the `cuts`."""

    def __init__(self, cuts: Sequence[int], folder: str) -> None:
        self._ends, self._folder = [*cuts, None], folder

    def __len__(self) -> int:
        return len(self._ends)

    def watcher(self, stage: int, text: int, inner: NodeWatcher | None) -> NodeWatcher | None:
        """Return a watcher that runs one stage of the text of this number, and shows it `inner`."""
        if len(self) == 1:
            return inner
        before, after = (
            os.path.join(self._folder, f"stage.{n}.{text}") for n in (stage - 1, stage)
        )
        return _Stage(before if stage else None, after, self._ends[stage], inner)

    def files(self, stage: int, texts: int = sys.maxsize) -> list[str]:
        """Return the names of the files that a stage has left for the next, of its first texts."""
        parts = (name.split(".") for name in os.listdir(self._folder))
        own = (part for part in parts if part[:2] == ["stage", str(stage)])
        return [".".join(part) for part in own if int(part[2]) < texts]

    def share(self, stage: int, tokens: int) -> int:
        """Return the part of so many tokens that counts as one stage's progress."""
        return tokens * (stage + 1) // len(self) - tokens * stage // len(self)


class Run(NamedTuple):
    """A text to run, with the first of its tokens whose output is wanted."""

    tokens: Tokens
    first_output: int = 0
    watcher: NodeWatcher | None = None
    position: int = 0  # of its first token, if it continues the run before it


def run_each(
    loaded: LoadedModel, runs: Sequence[Run], advance: Callable[[int], None] | None = None
) -> Iterator[Floats]:
    """Yield each run's outputs, which are valid until the next, and count the tokens run."""
    folder = loaded.file.scratch
    stages = Stages(loaded.file.placement.cuts(), folder)
    for stage in range(len(stages)):
        for number, run in enumerate(runs):
            loaded.watcher = stages.watcher(stage, number, run.watcher)
            outputs = loaded.run(run.tokens, run.first_output, run.position)
            if advance:
                advance(stages.share(stage, len(run.tokens)))
            if stage and number == len(runs) - 1:
                for name in stages.files(stage - 1):
                    remove_file(os.path.join(folder, name))
            if stage == len(stages) - 1:
                yield outputs


def _layer(tensor: Node) -> int:
    """Return the layer whose weight or cache this is, and 0 for any other tensor."""
    if tensor.is_weight:
        return position_of(tensor.name).block or 0
    found = _CACHE_LAYER.search(tensor.name) if tensor.is_cache else None
    return int(found[1]) if found else 0


class _Stage(NodeWatcher):
    """Runs from where the stage before stopped to the first node that uses the layer `end`."""

    def __init__(
        self, before: str | None, after: str, end: int | None, inner: NodeWatcher | None
    ) -> None:
        self._before, self._after, self._end, self._inner = before, after, end, inner
        self._graphs = 0  # a long text has several

    def next_graph(self, first_tokens: int) -> None:
        self._graphs += 1
        self._carried: dict[str, Bytes] = {}
        self._start, self._number = 0, -1
        self._stop: int | None = None
        self._writers: dict[int, int] = {}  # the last node before the stop, by what it wrote
        self._read_later: set[int] = set()
        self._caches: set[int] = set()  # that are used before the stop
        self._continues, self.has_seen_enough = not first_tokens, False
        if self._before:
            with np.load(f"{self._before}.{self._graphs}.npz") as stored:
                self._carried = dict(stored)
            self._start = int(self._carried.pop(_NEXT_NODE))
        if self._inner:
            self._inner.next_graph(first_tokens)

    def skips(self, node: Node) -> bool:
        self._number += 1
        # Nothing is computed before the start, so these values stay until their readers come.
        if (values := self._carried.pop(str(self._number), None)) is not None:
            node.storage.memory()[:] = values
        if self._end is not None:
            self._follow(node, self._end)
        return self._number < self._start or self._stop is not None

    def _follow(self, node: Node, end: int) -> None:
        """Note what the node writes if it comes before the stop, and else what it reads."""
        read, written = [source.storage for source in node.sources], node.storage
        if (
            self._stop is None
            and self._number >= self._start
            and any(_layer(x) >= end for x in read)
        ):
            self._stop = self._number
        if self._stop is not None:
            self._read_later.update(tensor.address for tensor in read)
            if self._continues and not node.is_view and written.address in self._caches:
                raise RuntimeFailedError(
                    f"This model cannot go on with a text in stages, since two of them would share "
                    f"{quoted(written.name)}. Give it more memory, or chunks of at most {CHUNK}."
                )
        elif not node.is_view:
            self._writers[written.address] = self._number
            self._caches.update(tensor.address for tensor in (*read, written) if tensor.is_cache)
        if node.is_output:
            self._read_later.add(node.storage.address)

    def wants(self, node: Node) -> bool:
        return self._inner is not None and self._inner.wants(node)

    def sees(self, node: Node) -> None:
        assert self._inner is not None
        self._inner.sees(node)
        self.has_seen_enough = self._end is None and self._inner.has_seen_enough

    def end_graph(self) -> None:
        if self._end is not None:
            # These include the cache of any layer whose keys a later one shares.
            live = self._read_later & self._writers.keys()
            stop = self._number + 1 if self._stop is None else self._stop
            stored: dict[str, Any] = {_NEXT_NODE: stop}
            stored |= {str(self._writers[address]): Node(address).memory() for address in live}
            np.savez(f"{self._after}.{self._graphs}.npz", **stored)
