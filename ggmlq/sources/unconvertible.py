"""A checkpoint that can be inspected and compared, but not converted."""

from dataclasses import dataclass, field

from ..errors import GgmlqError
from ..model.model import LazyModel


@dataclass(frozen=True, eq=False)
class UnconvertibleModel(LazyModel):
    refusal: GgmlqError = field(kw_only=True)  # planning raises it

    @staticmethod
    def of(model: LazyModel, refusal: GgmlqError) -> "UnconvertibleModel":
        return UnconvertibleModel(**vars(model), refusal=refusal)
