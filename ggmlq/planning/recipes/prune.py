"""One of a recipe's `prune` tables."""

from dataclasses import dataclass, fields
from enum import StrEnum
from numbers import Real
from typing import TypeVar

from ...errors import BadTypeError, BadValueError, quoted
from ...parsing.layer_lists import format_layers, parse_layers
from ...parsing.patterns import compile_pattern
from ...transforms.pruning.blocks import Unit

Choice = TypeVar("Choice", bound=StrEnum)


class Score(StrEnum):
    IMPORTANCE = "importance"
    L1 = "l1"


_ONLY_FOR = {
    "shrink": (Unit.NEURONS, Unit.HEADS),
    "heads": (Unit.HEADS,),
    "parts": (Unit.WEIGHTS, Unit.ROWS),
    "related": (Unit.CHANNELS,),
}


@dataclass(frozen=True)
class Prune:
    """docs/pruning.md describes the keys."""

    unit: Unit
    keep: float
    score: Score = Score.IMPORTANCE
    pattern: str | None = None
    layers: str | None = None
    shrink: bool | None = None  # by default, whatever can be removed is
    heads: int | None = None
    parts: str | None = None
    related: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "unit", _choice("unit", self.unit, Unit))
        object.__setattr__(self, "score", _choice("score", self.score, Score))
        if not isinstance(self.keep, Real) or isinstance(self.keep, bool) or not 0 < self.keep <= 1:
            raise BadValueError(
                f"keep is the share that stays, above 0 and at most 1, not {quoted(self.keep)}."
            )
        object.__setattr__(self, "keep", float(self.keep))
        for key, kind in {"pattern": str, "related": str, "shrink": bool, "heads": int}.items():
            value = getattr(self, key)
            if value is not None and type(value) is not kind:
                raise BadTypeError(f"{key} must be a {kind.__name__}, not {quoted(value)}.")
            if isinstance(value, str):
                compile_pattern(value, key)
        if self.heads is not None and self.heads < 1:
            raise BadValueError(f"heads must be at least 1, not {self.heads}.")
        for key in ("layers", "parts"):
            if getattr(self, key) is not None:
                object.__setattr__(self, key, format_layers(parse_layers(getattr(self, key), key)))
        for key, units in _ONLY_FOR.items():
            if getattr(self, key) is not None and self.unit not in units:
                raise BadValueError(f"{key} is for {' and '.join(units)}, not for {self.unit}.")

    @property
    def shrinks(self) -> bool:
        return self.unit in _ONLY_FOR["shrink"] and self.shrink is not False

    def stated(self) -> dict[str, object]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values |= {"unit": str(self.unit), "score": str(self.score)}
        return {key: value for key, value in values.items() if value is not None}


def _choice(key: str, value: object, kind: type[Choice]) -> Choice:
    if not isinstance(value, str) or value not in list(kind):
        raise BadValueError(f"{key} is one of {', '.join(kind)}; not {quoted(value)}.")
    return kind(value)
