"""A plan is plain data: each tensor's type, the reason for it, and where everything goes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from ..containers.layout import FileLayout, Typed
from ..encoding.array_checks import Floats
from ..errors import BadValueError, printable
from ..model.model import LazyModel, LazyTensor
from ..qtype import QType, is_quantized
from .options import Options


@dataclass(frozen=True)
class Importance:
    origin: Literal["imatrix", "estimated"]
    load: Callable[[], Floats]  # normalised, with one row per expert


@dataclass
class Decision:
    tensor: LazyTensor
    qtype: QType
    reason: str
    selected: bool = True  # False for tensors that no preset or rule may convert
    fallback_from: QType | None = None
    importance: Importance | None = None

    @property
    def converts(self) -> bool:
        return self.qtype is not self.tensor.qtype

    @property
    def typed(self) -> Typed:
        return self.tensor, self.qtype


@dataclass
class Plan:
    model: LazyModel
    base: str  # the preset or type that the file's header names
    decisions: list[Decision]
    layouts: list[FileLayout]
    warnings: list[str]
    kept_layers: list[int] | None = None
    included: list[str] = field(default_factory=list)  # the patterns that widened the selection


def listed(tensors: list[LazyTensor], most: int = 3) -> str:
    names = ", ".join(printable(tensor.name) for tensor in tensors[:most])
    return names + (f" and {len(tensors) - most} more" if len(tensors) > most else "")


def check_requantizing(model: LazyModel, decisions: list[Decision], options: Options) -> None:
    for decision in decisions:
        tensor = decision.tensor
        stored = tensor.qtype if tensor.decoded_from is None else tensor.decoded_from
        changes = decision.converts or tensor.decoded_from is not None
        if changes and is_quantized(stored) and not options.allow_requantize:
            raise BadValueError(
                f"{printable(model.path)} is already quantized ({tensor.label} is "
                f"{stored.name}), and errors add up. Start from the float model, or pass "
                "--allow-requantize."
            )
