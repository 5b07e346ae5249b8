"""`Calibrator`: the statistics for error feedback, from any model that the caller runs."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import BadTypeError, BadValueError, NoSuchTensorError, quoted, suggestion
from ..files.destinations import check_destinations
from ..files.imatrix import Calibration, MeasuredInput, lay_out_calibration, write_calibration
from ..inputs import StrPath, as_path
from ..kernels.array_checks import Floats, as_array, is_tensor, widen_bfloat16
from ..model.tensor import Role
from .statistics import ROWS_AT_ONCE, InputStatistics

_LARGEST_INPUT = 1e15  # so that sums of squares stay within float32


class Calibrator(Mapping[str, dict[str, NDArray[Any]]]):
    """Gathers the importance and correlations of matrices' inputs, in bounded memory.

    `calibrator[name]` is a dict of those two, which `quantize_array` takes as keywords.
    """

    def __init__(self) -> None:
        self._statistics: dict[str, InputStatistics] = {}  # a tied weight's names share theirs

    def add(self, name: str, inputs: ArrayLike) -> None:
        """Add a batch of one matrix's inputs, NumPy or torch, of shape `(..., columns)`."""
        if not isinstance(name, str) or not name:
            raise BadTypeError(f"name must be the name of a weight, not {name!r}.")
        self._add([name], inputs)

    @contextmanager
    def watch(self, module: Any) -> Iterator["Calibrator"]:
        """Add the inputs of each linear layer that a torch model runs, under its weight's name."""
        layers = _linear_layers(module)
        with ExitStack() as hooks:
            for layer, names in layers.items():
                hook = partial(self._before_layer, names)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            yield self

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Write a calibration file for `--imatrix`. Only `force` replaces a file."""
        if not self._statistics:
            raise BadValueError("The calibrator has seen no inputs, so there is nothing to save.")
        inputs = [_result_of(each) for each in dict.fromkeys(self._statistics.values())]
        calibration = Calibration(inputs, {}, datasets=[], chunks=0, chunk_size=0)
        layout = lay_out_calibration(as_path(path, "path"), calibration)
        check_destinations([layout], [], force=force)
        write_calibration(layout, calibration, force=force)

    def __getitem__(self, name: str) -> dict[str, NDArray[Any]]:
        if name not in self._statistics:
            near = suggestion(str(name), self._statistics)
            raise NoSuchTensorError(f"The calibrator has seen no inputs of {quoted(name)}.{near}")
        measured = _result_of(self._statistics[name])
        assert measured.correlations is not None
        means = measured.sums[0] / measured.counts[0]
        importance = means if measured.importance is None else measured.importance
        return {"importance": importance, "correlations": measured.correlations}

    def __contains__(self, name: object) -> bool:
        return name in self._statistics

    def __iter__(self) -> Iterator[str]:
        return iter(self._statistics)

    def __len__(self) -> int:
        return len(self._statistics)

    def _before_layer(
        self, names: list[str], _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        self._add(names, [*arguments, *keywords.values()][0])

    def _add(self, names: list[str], inputs: Any) -> None:
        batch = _Batch(inputs, f"The input of {quoted(names[0])}")
        if not batch.rows.size:
            return
        if names[0] not in self._statistics:
            fresh = InputStatistics(1, batch.columns)
            fresh.matrices = {name: Role.OTHER for name in names if name not in self._statistics}
            self._statistics |= dict.fromkeys(fresh.matrices, fresh)
        statistics = self._statistics[names[0]]
        if batch.columns != statistics.sums.shape[1]:
            raise BadValueError(
                f"The input of {quoted(names[0])} has {batch.columns} columns, and its earlier "
                f"ones had {statistics.sums.shape[1]}."
            )
        for rows in batch.pieces():
            statistics.add(rows)
            if statistics.waiting_rows >= ROWS_AT_ONCE:
                statistics.digest()


class _Batch:
    """Inputs that were checked whole, so that a bad batch leaves the statistics as they were."""

    def __init__(self, inputs: Any, role: str) -> None:
        if is_tensor(inputs) and not inputs.is_meta:
            inputs = inputs.detach().cpu()
        array, self._is_bfloat16 = as_array(inputs, role)
        if array.ndim == 0 or not (self._is_bfloat16 or array.dtype.kind == "f"):
            raise BadTypeError(
                f"{role} must be floats of shape (..., columns), not {array.dtype} of shape "
                f"{array.shape}."
            )
        self.columns = array.shape[-1]
        self.rows = array.reshape(array.size // max(self.columns, 1), self.columns)
        for rows in self.pieces():
            if not np.abs(rows).max() <= _LARGEST_INPUT:
                raise BadValueError(
                    f"{role} has NaN, infinity or a value above {_LARGEST_INPUT:g}. If the model "
                    "overflows in float16, run it in bfloat16 or float32."
                )

    def pieces(self) -> Iterator[Floats]:
        """Yield copies of a few rows at a time, since the caller may reuse its buffer."""
        for start in range(0, len(self.rows), ROWS_AT_ONCE):
            rows = self.rows[start : start + ROWS_AT_ONCE]
            with np.errstate(over="ignore"):
                floats = widen_bfloat16(rows) if self._is_bfloat16 else rows.astype(np.float32)
            yield floats


def _result_of(statistics: InputStatistics) -> MeasuredInput:
    if statistics.waiting_rows:
        statistics.digest()
    return statistics.result()


def _linear_layers(module: Any) -> dict[Any, list[str]]:
    """Return a torch model's linear layers, each with all the names that its weight has."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(module, torch.nn.Module):
        raise BadTypeError(
            f"watch takes a torch.nn.Module, not a {type(module).__name__}; for others, use add."
        )
    names_by_weight: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names_by_weight.setdefault(id(parameter), []).append(name)
    layers = {
        # A weight that is computed, as under weight norm, is no parameter.
        layer: names_by_weight.get(id(layer.weight), [f"{name}.weight".removeprefix(".")])
        for name, layer in module.named_modules()
        # transformers' Conv1D is a linear layer that stores its weight transposed.
        if isinstance(layer, torch.nn.Linear) or type(layer).__name__ == "Conv1D"
    }
    if not layers:
        raise BadValueError(f"This {type(module).__name__} has no linear layer to watch.")
    return layers
