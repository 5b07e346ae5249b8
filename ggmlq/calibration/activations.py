"""Feeding each matrix's statistics from the nodes of a model that runs in llama.cpp."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..errors import RuntimeFailedError, printable, quoted
from ..files.imatrix import MeasuredInput
from ..measuring.graph import Node, NodeWatcher
from ..measuring.loaded_model import ModelFile
from ..model.tensor import TensorInfo
from .statistics import ROWS_AT_ONCE, InputStatistics

_LAST_NORM = "result_norm"  # llama.cpp's name for the output matrix's input


class Activations(NodeWatcher):
    """A watcher of these matrices' inputs. Call `digest` after each run of the model."""

    def __init__(self, matrices: Iterable[TensorInfo], file: ModelFile) -> None:
        self._unseen = {matrix.name: matrix.tags.like or matrix.tags.role for matrix in matrices}
        self._file, self._first_tokens = file, 0
        self.skips_logits = False  # which are a quarter of a small model's work
        self._inputs: dict[str, InputStatistics] = {}  # under the first matrix seen to use each
        self._by_address: dict[tuple[str, int, int], InputStatistics] = {}
        self._head: InputStatistics | None = None  # known from the second run on

    def next_graph(self, first_tokens: int) -> None:
        self._first_tokens = first_tokens
        self._by_address.clear()
        self.has_seen_enough = False

    def wants(self, node: Node) -> bool:
        if not node.is_product:
            return self._head is not None and node.name == _LAST_NORM
        weight = node.source(0)
        name = weight.name
        if name in self._unseen:
            _, slices, _, columns = weight.shape
            key = (node.operation, node.source(1).address, slices)
            if key not in self._by_address:
                self._by_address[key] = self._inputs[name] = InputStatistics(slices, columns)
            self._by_address[key].matrices[name] = self._unseen.pop(name)
        return name in self._inputs

    def sees(self, node: Node) -> None:
        if self._head is not None and not node.is_product:
            self._head.add(node.read().astype(np.float32, copy=False))
            self.has_seen_enough = True
            return
        statistics = self._inputs[node.source(0).name]
        inputs = node.source(1).read().astype(np.float32, copy=False)
        if not statistics.is_stack:
            statistics.add(inputs, self._first_tokens)
            if self.skips_logits and node.source(1).name == _LAST_NORM:
                self._head = statistics
        elif node.operation == "MUL_MAT_ID":
            statistics.add_routed(inputs[0], node.source(2).read()[0, 0])
        else:
            statistics.add_by_head(inputs)

    def digest(self, least_rows: int = ROWS_AT_ONCE) -> None:
        ready = [each for each in self._inputs.values() if each.waiting_rows >= least_rows]
        if not ready:
            return
        with ThreadPoolExecutor(self._file.threads) as pool:
            list(pool.map(InputStatistics.digest, ready))
        for name, statistics in self._inputs.items():
            if not np.isfinite(statistics.sums).all():
                raise RuntimeFailedError(
                    f"{printable(self._file.name)}: NaN or infinity reaches tensor {quoted(name)} "
                    "when the model runs. Its weights are damaged, or need BF16 rather than F16."
                )

    def finish(self) -> list[MeasuredInput]:
        self.digest(least_rows=1)
        # Popping frees each sketch before the next result is made.
        return [self._inputs.pop(name).result() for name in list(self._inputs)]
