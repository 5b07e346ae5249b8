"""Watching the inputs of every matrix while a model runs."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from ..errors import RuntimeFailedError, printable, quoted
from ..files.imatrix import MeasuredInput
from ..measuring.graph import Node, NodeWatcher
from ..measuring.loaded_model import ModelFile
from ..model.tensor import Role, TensorInfo
from .correlations import Sketch

Floats = NDArray[np.float32]

_ROWS_AT_ONCE = 256  # fewer would make the sketch's products wait for memory
_LAST_NORM = "result_norm"  # llama.cpp's name for the output matrix's input
_AVERAGED = {Role.K, Role.V, Role.QKV}
_ATTENTION = {*_AVERAGED, Role.Q, Role.O}
# Attention averages keys and values over the tokens. Errors that differ between tokens mostly
# cancel there, so what counts is the error on the mean input, and on a text's first token, which
# most heads attend to throughout. Ten times these weights does about as well.
_FIRST_TOKEN_WEIGHT = 300
_MEAN_WEIGHT = 2  # times that of all the tokens


class _Input:
    """What is known of one input, which several matrices may share."""

    def __init__(self, name: str, slices: int, columns: int) -> None:
        self.names = [name]
        self.sums = np.zeros((slices, columns))
        self.counts = np.zeros(slices)
        self.sketch: Sketch | None = None
        self.waiting: list[Floats] = []  # rows that the sketch has yet to see
        self.first_tokens: list[Floats] = []  # those of them that start a text
        self.roles: set[Role] = set()

    @property
    def is_attended(self) -> bool:
        """Some models feed their attention's input to their feed-forward block too."""
        return len(self.sums) == 1 and self.roles <= _ATTENTION and bool(self.roles & _AVERAGED)

    def add_to_sketch(self) -> None:
        rows = self.waiting[0] if len(self.waiting) == 1 else np.concatenate(self.waiting)
        self.waiting = []
        squares = np.einsum("ij,ij->j", rows, rows).astype(np.float64)
        if len(self.sums) == 1:
            self.sums += squares
            self.counts += len(rows)
        if np.isfinite(squares).all():
            self.sketch = self.sketch or Sketch(rows.shape[1])
            if self.is_attended:
                rows = np.concatenate([rows, *self._attended_rows(rows)])
                squares = np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
            self.sketch.add(rows, squares)
        self.first_tokens = []

    def _attended_rows(self, rows: Floats) -> list[Floats]:
        mean = rows.mean(axis=0, keepdims=True) * np.float32((_MEAN_WEIGHT * len(rows)) ** 0.5)
        return [
            mean,
            *(first * np.float32(_FIRST_TOKEN_WEIGHT**0.5) for first in self.first_tokens),
        ]

    def result(self) -> MeasuredInput:
        importance = None
        if self.sketch and self.is_attended:
            importance = (self.sketch.squares / self.counts[0]).astype(np.float32)
        return MeasuredInput(
            matrices=tuple(self.names),
            sums=self.sums.astype(np.float32),
            counts=self.counts.astype(np.float32),
            correlations=self.sketch.factor() if self.sketch else None,
            importance=importance,
        )

    def add_routed(self, inputs: Floats, experts: NDArray[np.int32]) -> None:
        """`inputs` is (tokens, 1 or the experts used, columns), `experts` (tokens, those used)."""
        chosen = (experts[..., None] == np.arange(len(self.sums))).astype(np.float32)
        if inputs.shape[1] == 1:  # the experts share it, so its correlations serve them all
            chosen = chosen.sum(axis=1)
            self.waiting.append(inputs[:, 0])
        chosen = chosen.reshape(-1, len(self.sums))
        self.sums += chosen.T @ np.square(inputs).reshape(len(chosen), -1)
        self.counts += chosen.sum(axis=0)

    def add_by_head(self, inputs: Floats) -> None:
        """For a stack of matrices, each of which has its own part of the input."""
        heads, columns = self.sums.shape
        by_head = inputs.swapaxes(0, 1).reshape(heads, -1, columns)
        self.sums += np.square(by_head).sum(axis=1)
        self.counts += by_head.shape[1]


class Activations(NodeWatcher):
    """Call `digest` after each run of the model."""

    def __init__(self, matrices: Iterable[TensorInfo], file: ModelFile) -> None:
        self._roles = {matrix.name: matrix.tags.like or matrix.tags.role for matrix in matrices}
        self._file, self._first_tokens = file, 0
        self.skips_logits = False  # which are a quarter of a small model's work
        self._inputs: dict[str, _Input] = {}  # under the first matrix that was seen to use each
        self._known: set[str] = set()
        self._by_address: dict[tuple[str, int, int], _Input] = {}
        self._head: _Input | None = None  # known from the second run on

    def next_graph(self, first_tokens: int) -> None:
        self._first_tokens = first_tokens
        self._by_address.clear()
        self.has_seen_enough = False

    def wants(self, node: Node) -> bool:
        if not node.is_product:
            return self._head is not None and node.name == _LAST_NORM
        weight = node.source(0)
        name = weight.name
        if name in self._roles and name not in self._known:
            self._known.add(name)
            _, slices, _, columns = weight.shape
            key = (node.operation, node.source(1).address, slices)
            if key in self._by_address:
                self._by_address[key].names.append(name)
            else:
                self._by_address[key] = self._inputs[name] = _Input(name, slices, columns)
            self._by_address[key].roles.add(self._roles[name])
        return name in self._inputs

    def sees(self, node: Node) -> None:
        if self._head is not None and not node.is_product:
            outputs = node.read().astype(np.float32, copy=False)
            self._head.waiting.append(outputs.reshape(-1, outputs.shape[-1]))
            self.has_seen_enough = True
            return
        known = self._inputs[node.source(0).name]
        inputs = node.source(1).read().astype(np.float32, copy=False)
        if len(known.sums) == 1:
            known.waiting.append(inputs.reshape(-1, inputs.shape[-1]))
            known.first_tokens.append(known.waiting[-1][: self._first_tokens])
            if self.skips_logits and node.source(1).name == _LAST_NORM:
                self._head = known
        elif node.operation == "MUL_MAT_ID":
            known.add_routed(inputs[0], node.source(2).read()[0, 0])
        else:
            known.add_by_head(inputs)

    def digest(self, least_rows: int = _ROWS_AT_ONCE) -> None:
        ready = [i for i in self._inputs.values() if sum(map(len, i.waiting)) >= least_rows]
        if not ready:
            return
        with ThreadPoolExecutor(self._file.threads) as pool:
            list(pool.map(_Input.add_to_sketch, ready))
        for name, known in self._inputs.items():
            if not np.isfinite(known.sums).all():
                raise RuntimeFailedError(
                    f"{printable(self._file.name)}: NaN or infinity reaches tensor {quoted(name)} "
                    "when the model runs. Its weights are damaged, or need BF16 rather than F16."
                )

    def finish(self) -> list[MeasuredInput]:
        self.digest(least_rows=1)
        # Popping frees each sketch before the next result is made.
        return [self._inputs.pop(name).result() for name in list(self._inputs)]
