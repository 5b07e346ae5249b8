"""How much each tensor's relative squared error matters to the model's output."""

from ..model import LazyModel, LazyTensor
from .importance import Importances


def sensitivities(
    model: LazyModel, tensors: list[LazyTensor], importances: Importances
) -> dict[LazyTensor, float]:
    return {tensor: float(tensor.size) for tensor in tensors}
