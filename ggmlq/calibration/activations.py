"""Feeding each matrix's statistics from the nodes of a model that runs in llama.cpp."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..errors import RuntimeFailedError, printable, quoted
from ..files.imatrix import MeasuredInput
from ..measuring.graph import Node, NodeWatcher
from ..measuring.loaded_model import ModelFile
from ..model.tensor import TensorInfo
from .statistics import ROWS_AT_ONCE, InputStatistics
from .workspace import Workspace

_LAST_NORM = "result_norm"  # llama.cpp's name for the output matrix's input


class Activations(NodeWatcher):
    """A watcher of these matrices' inputs. Call `digest` after each run of the model.

    An input's statistics are in memory from when it is seen until they are put away.
    """

    def __init__(self, matrices: Iterable[TensorInfo], file: ModelFile, work: Workspace) -> None:
        self._roles = {matrix.name: matrix.tags.like or matrix.tags.role for matrix in matrices}
        self._file, self._work, self._first_tokens = file, work, 0
        self.skips_logits = False  # which are a quarter of a small model's work
        self._unseen: set[str] = set(work.progress.get("unseen", self._roles))
        # Both are under the first matrix seen to use each input.
        self._saved: dict[str, str] = dict(work.progress.get("statistics", {}))
        self._inputs: dict[str, InputStatistics] = {}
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
            self._by_address[key].matrices[name] = self._roles[name]
            self._unseen.remove(name)
        elif name in self._saved and name not in self._inputs:
            self._inputs[name] = self._load(name)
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

    def _load(self, name: str) -> InputStatistics:
        return InputStatistics.from_arrays(self._work.load(self._saved[name]))

    def save(self) -> dict[str, object]:
        """Save the statistics that are in memory, and return the progress to commit."""
        for name, statistics in self._inputs.items():
            self._saved[name] = self._work.save(statistics.to_arrays())
        return {"statistics": dict(self._saved), "unseen": sorted(self._unseen)}

    def put_away(self) -> None:
        """Move all the statistics to the disk. One is read back only if its matrix runs again."""
        self.digest(least_rows=1)
        self.save()
        self._forget()

    def _forget(self) -> None:
        self._inputs, self._by_address, self._head = {}, {}, None

    def finish(self) -> list[str]:
        """Save each input's result, and return the files' names."""
        names = []
        inputs, order = self._inputs, list(self._saved | self._inputs)
        for name in order:
            self._forget()
            self._inputs[name] = inputs.pop(name) if name in inputs else self._load(name)
            self.digest(least_rows=1)
            fields = vars(self._inputs[name].result())
            names.append(self._work.save({k: v for k, v in fields.items() if v is not None}))
        self._forget()
        self._saved = {}
        return names


class StoredInputs(Sequence[MeasuredInput]):
    """The results that `Activations.finish` saved, each of which is read when it is asked for."""

    def __init__(self, work: Workspace, names: Sequence[str]) -> None:
        self._work, self._names = work, names

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: Any) -> Any:
        arrays = self._work.load(self._names[index])
        matrices, sums, counts = arrays["matrices"].tolist(), arrays["sums"], arrays["counts"]
        optional = arrays.get("correlations"), arrays.get("importance")
        return MeasuredInput(tuple(matrices), sums, counts, *optional)
