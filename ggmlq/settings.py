"""Typed access to a JSON object such as config.json, with errors that name the file and the key."""

import json
import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, TypeVar

from .errors import BadValueError, printable, quoted

Item = TypeVar("Item")

_KIND_NAMES: dict[type, str] = {
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_OPERAND = r" *(?:[0-9]{1,18}(?:\.[0-9]{1,18})?|[A-Za-z_]\w*(?:\.\w+){0,4}) *"
_FORMULA = re.compile(rf"{_OPERAND}(?:[*/+]{_OPERAND}){{0,8}}")
_MAX_DEPTH = 4  # of defaults that refer to one another


def shown(value: object) -> str:
    """Return a value as a JSON file spells it, shortened for a message."""
    try:
        text = json.dumps(value, default=str, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        text = type(value).__name__
    return printable(text if len(text) <= 300 else text[:300] + "...")


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 1e38


def is_formula(value: object) -> bool:
    """Say whether this is a number, or numbers and keys joined by *, / and +."""
    return is_number(value) or (isinstance(value, str) and bool(_FORMULA.fullmatch(value)))


class Settings:
    """A JSON object whose values are checked as they are read.

    A key that is null counts as absent. A default may be a formula over other keys. `a.b` is the
    key `b` of the object `a`.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        origin: str,
        defaults: Mapping[str, Any] | None = None,
        path: str = "",
    ) -> None:
        self.values, self.origin, self.path = values, origin, path
        self._defaults = defaults or {}

    def changed(self, **changes: Any) -> "Settings":
        return Settings({**self.values, **changes}, self.origin, self._defaults, self.path)

    def error(self, problem: str) -> BadValueError:
        return BadValueError(f"{printable(self.origin)}: {problem}.")

    def name(self, key: object) -> str:
        return printable(f"{self.path}{key}")

    def wrong(self, key: str, expected: str) -> BadValueError:
        if self.get(key) is None:
            return self.error(f"{self.name(key)} is missing; it must be {expected}")
        return self.error(f"{self.name(key)} must be {expected}, not {shown(self.get(key))}")

    def get(self, key: str, default: Any = None) -> Any:
        value = self._stated(key)
        return self._defaults.get(key, default) if value is None else value

    def _stated(self, key: str) -> Any:
        if key in self.values:
            return self.values[key]
        value: Any = self.values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    def typed(self, key: str, kind: type[Item], default: Item | None = None) -> Item:
        value = self.get(key, default)
        value = list(value) if isinstance(value, tuple) else value
        value = dict(value) if isinstance(value, Mapping) else value
        if not isinstance(value, kind):
            raise self.wrong(key, _KIND_NAMES[kind])
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return self.typed(key, bool, default)

    def section(self, key: str) -> "Settings":
        return Settings(self.typed(key, dict, {}), self.origin, path=f"{self.path}{key}.")

    def sections(self, key: str) -> list["Settings"]:
        items = self.typed(key, list, [])
        if not all(isinstance(item, Mapping) for item in items):
            raise self.wrong(key, "a list of objects")
        return [
            Settings(item, self.origin, path=f"{self.path}{key}[{index}].")
            for index, item in enumerate(items)
        ]

    def strings(self, key: str, default: list[str] | None = None) -> list[str]:
        """Return a list of strings, for which the file may give a single one."""
        value = self.get(key, default)
        items = list(value) if isinstance(value, (list, tuple)) else [value]
        if not all(isinstance(item, str) for item in items):
            raise self.wrong(key, "a string or a list of strings")
        return items

    def indices(self, key: str) -> list[int]:
        items = self.typed(key, list)
        if not all(type(item) is int and item >= 0 for item in items):
            raise self.wrong(key, "a list of whole numbers from 0 up")
        return items

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not is_number(value):
            raise self.wrong(key, "a number")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if not self.number(key, default) > 1e-38:
            raise self.wrong(key, "a positive number")
        return self.number(key, default)

    def evaluate(self, formula: str | float, depth: int = 0) -> Fraction:
        if not isinstance(formula, str):
            return Fraction(formula)
        total = Fraction(0)
        for term in formula.split("+"):
            factors = re.findall(r"([*/]) *([\w.]+)", "*" + term)
            operands = [(sign, self._operand(word, depth)) for sign, word in factors]
            if ("/", Fraction(0)) in operands:
                raise self.error(f"{quoted(formula)} divides by zero")
            total += math.prod(x if sign == "*" else 1 / x for sign, x in operands)
        if abs(total) > 1e38:
            raise self.error(f"{quoted(formula)} is too large")
        return total

    def _operand(self, word: str, depth: int) -> Fraction:
        if word[0] in "0123456789":
            return Fraction(word)
        default = self._defaults.get(word)
        derived = self._stated(word) is None and isinstance(default, str)
        if derived and is_formula(default) and depth < _MAX_DEPTH:
            return self.evaluate(str(default), depth + 1)
        return Fraction(self.number(word))

    def count(self, formula: str | float, least: int = 1, most: int = 2**31 - 1) -> int:
        """Return the whole number that a key, or a formula over keys, comes to."""
        value = self.evaluate(formula)
        if value.denominator != 1 or not least <= value <= most:
            what = self.name(formula)
            if isinstance(formula, str) and isinstance(self.get(formula), str):
                what += f" ({printable(self.get(formula))})"
            raise self.error(
                f"{what} must be a whole number from {least} to {most}, not {float(value):.10g}"
            )
        return int(value)
