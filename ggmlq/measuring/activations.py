"""Watching the inputs of every matrix while a model runs."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from ..containers.calibration import MeasuredInput
from ..errors import BadValueError, printable, quoted
from .correlations import Sketch
from .graph import Node, Watcher
from .runner import ModelFile

Floats = NDArray[np.float32]

_ROWS_AT_ONCE = 256  # fewer would make the sketch's products wait for memory
_LAST_NORM = "result_norm"  # llama.cpp's name for the output matrix's input


class _Input:
    """What is known of one input, which several matrices may share."""

    def __init__(self, name: str, slices: int, columns: int) -> None:
        self.names = [name]
        self.sums = np.zeros((slices, columns))
        self.counts = np.zeros(slices)
        self.sketch: Sketch | None = None
        self.waiting: list[Floats] = []  # rows that the sketch has yet to see

    def add_to_sketch(self) -> None:
        rows = self.waiting[0] if len(self.waiting) == 1 else np.concatenate(self.waiting)
        self.waiting = []
        squares = np.einsum("ij,ij->j", rows, rows).astype(np.float64)
        if len(self.sums) == 1:
            self.sums += squares
            self.counts += len(rows)
        if np.isfinite(squares).all():
            self.sketch = self.sketch or Sketch(rows.shape[1])
            self.sketch.add(rows, squares)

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


class Activations(Watcher):
    """Call `digest` after each run of the model."""

    def __init__(self, matrices: Collection[str], file: ModelFile) -> None:
        self._matrices, self._file = matrices, file
        self.skips_logits = False  # which are a quarter of a small model's work
        self._inputs: dict[str, _Input] = {}  # under the first matrix that was seen to use each
        self._known: set[str] = set()
        self._by_address: dict[tuple[str, int, int], _Input] = {}
        self._head: _Input | None = None  # known from the second run on

    def next_graph(self) -> None:
        self._by_address.clear()
        self.has_seen_enough = False

    def wants(self, node: Node) -> bool:
        if not node.is_product:
            return self._head is not None and node.name == _LAST_NORM
        weight = node.source(0)
        name = weight.name
        if name in self._matrices and name not in self._known:
            self._known.add(name)
            _, slices, _, columns = weight.shape
            key = (node.operation, node.source(1).address, slices)
            if key in self._by_address:
                self._by_address[key].names.append(name)
            else:
                self._by_address[key] = self._inputs[name] = _Input(name, slices, columns)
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
                raise BadValueError(
                    f"{printable(self._file.name)}: NaN or infinity reaches tensor {quoted(name)} "
                    "when the model runs. Its weights are damaged, or need BF16 rather than F16."
                )

    def finish(self) -> list[MeasuredInput]:
        self.digest(least_rows=1)
        measured = []
        for name in list(self._inputs):
            known = self._inputs.pop(name)  # frees its sketch
            measured.append(
                MeasuredInput(
                    matrices=tuple(known.names),
                    sums=known.sums.astype(np.float32),
                    counts=known.counts.astype(np.float32),
                    correlations=known.sketch.factor() if known.sketch else None,
                )
            )
        return measured
