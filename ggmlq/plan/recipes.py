"""Recipes: a base preset or size, ordered rules and prunings, as objects and as TOML."""

import json
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, StrEnum
from numbers import Integral, Real
from typing import Any, TypeVar

from ..errors import BadTypeError, BadValueError, GgmlqError, printable, quoted, suggestion
from ..inputs import as_strings, compile_pattern, format_layers, layer_spans, parse_layers
from ..qtype import ACTIVATIONS, QType, as_encodable
from .presets import SizeTarget, parse_size

VERSION = 1
KEEP = "keep"

Member = TypeVar("Member", bound=StrEnum)


class Unit(StrEnum):
    """What a pruning keeps or drops."""

    NEURONS = "neurons"
    HEADS = "heads"
    WEIGHTS = "weights"
    ROWS = "rows"
    CHANNELS = "channels"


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
    """One of a recipe's `prune` tables. docs/pruning.md describes the keys."""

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


def _choice(key: str, value: object, kind: type[Member]) -> Member:
    if not isinstance(value, str) or value not in list(kind):
        raise BadValueError(f"{key} is one of {', '.join(kind)}; not {quoted(value)}.")
    return kind(value)


@dataclass(frozen=True)
class Rule:
    """Tensors whose name contains the regular expression `pattern` get `type`, or "keep" theirs.

    `layers` limits the rule to a layer, a `range`, or text such as "0-3,7".
    """

    pattern: str
    type: QType | str
    layers: int | str | range | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str):
            raise BadTypeError(f"A rule's pattern is a string, not {quoted(self.pattern)}.")
        compile_pattern(self.pattern, "pattern")
        rule_type(self.type)
        if not isinstance(self.layers, (Integral, str, range, type(None))):
            raise BadTypeError(
                f'A rule\'s layers look like 3 or "0-3,7", not {quoted(self.layers)}.'
            )
        if self.layers is not None:
            layer_spans(self.layers, "layers")


@dataclass(frozen=True)
class Recipe:
    """A tensor gets the type of the first rule that matches it, or else what `base` gives it.

    `base` is a preset, a size, or "copy". `keep_layers` lists the source's layers in their new
    order. `include` has patterns for tensors that would otherwise never be converted. `prune` has
    a dictionary for each pruning, such as {"unit": "neurons", "keep": 0.75}.
    """

    base: QType | str
    rules: Sequence[Rule] = ()
    keep_layers: Sequence[int] | str | None = None
    include: Sequence[str] = ()
    version: int = VERSION
    prune: Sequence[Mapping[str, Any]] = field(default=(), hash=False)

    def __post_init__(self) -> None:
        if type(self.version) is not int:
            raise BadTypeError(f"version is a whole number without quotes: version = {VERSION}.")
        if self.version != VERSION:
            raise BadValueError(
                f"version is {quoted(self.version)}, and this ggmlq reads recipes of version "
                f"{VERSION}. For a later one, upgrade ggmlq."
            )
        if not isinstance(self.base, (str, Enum)):
            raise BadTypeError(f'base looks like "q4_k_m" or "4.5bpw", not {quoted(self.base)}.')
        rules = tuple(self.rules) if isinstance(self.rules, Iterable) else (self.rules,)
        if not all(isinstance(rule, Rule) for rule in rules):
            raise BadTypeError("rules must be a list of Rule objects.")
        object.__setattr__(self, "rules", rules)
        object.__setattr__(self, "include", tuple(as_strings(self.include, "include")))
        if self.keep_layers is not None:
            layers = tuple(parse_layers(self.keep_layers, "keep_layers"))
            object.__setattr__(self, "keep_layers", layers)
        if self.prune != ():
            object.__setattr__(self, "prune", tuple(prune.stated() for prune in self.prunings))

    @property
    def base_text(self) -> str:
        """The base as text. An enum goes by its name, since each kind has its own numbering."""
        if isinstance(self.base, Enum):
            return self.base.name.removeprefix("MOSTLY_").removeprefix("ALL_")
        return self.base.strip()

    @property
    def size(self) -> SizeTarget | None:
        """The base, if it is a size."""
        return parse_size(self.base_text)

    @property
    def kept_layers(self) -> list[int] | None:
        return None if self.keep_layers is None else [int(layer) for layer in self.keep_layers]

    @property
    def prunings(self) -> list[Prune]:
        if not isinstance(self.prune, (list, tuple)):
            raise BadValueError("prune must be a list of tables: start each with [[prune]].")
        prunings = []
        for number, table in enumerate(self.prune, start=1):
            try:
                _check_keys(table, Prune, required=("unit", "keep"))
                prunings.append(Prune(**table))
            except GgmlqError as error:
                raise BadValueError(f"pruning {number}: {error}") from None
        return prunings


def storable_type(value: object) -> QType:
    qtype = as_encodable(value)
    if qtype in ACTIVATIONS:
        raise BadValueError(f"{qtype.name} holds activations, not a file's weights; use Q8_0.")
    return qtype


def rule_type(value: object) -> QType | None:
    """Parse a rule's type, and return None for "keep"."""
    if isinstance(value, str) and value.strip().lower() == KEEP:
        return None
    try:
        return storable_type(value)
    except BadValueError as error:
        raise BadValueError(f'{error} To leave a tensor as it is, write "{KEEP}".') from None


def recipe_from_mapping(document: Mapping[str, Any]) -> Recipe:
    if "version" in document:  # first, because a later version may have other keys
        Recipe("copy", version=document["version"])
    _check_keys(document, Recipe, required=("version", "base"))
    tables = document.get("rules", [])
    if not isinstance(tables, (list, tuple)):
        raise BadValueError("rules must be a list of tables: start each with [[rules]].")
    rules = []
    for number, table in enumerate(tables, start=1):
        try:
            _check_keys(table, Rule, required=("pattern", "type"))
            rules.append(Rule(**table))
        except GgmlqError as error:
            raise BadValueError(f"rule {number}: {error}") from None
    return Recipe(**{**document, "rules": rules})


def _check_keys(table: object, kind: type[Recipe | Rule | Prune], required: Sequence[str]) -> None:
    known = [member.name for member in fields(kind)]
    if not isinstance(table, Mapping):
        raise BadValueError(f"expected a table with {' and '.join(required)}.")
    for key in table:
        if key not in known:
            hint = suggestion(str(key), known)
            if kind is not Recipe and key in Recipe.__dataclass_fields__:
                hint = f" Put it above the first [[{'rules' if kind is Rule else 'prune'}]]."
            raise BadValueError(f"unknown key {quoted(key)}.{hint}")
    for key in required:
        if key not in table:
            example = f"; add `version = {VERSION}` at the top" if key == "version" else ""
            raise BadValueError(f"the key '{key}' is missing{example}.")


def recipe_as_text(recipe: Recipe, path: str) -> str:
    """Return a recipe as TOML, or as JSON for a file whose name says so."""
    import tomli_w  # late, since few runs save a recipe

    def layers(value: object) -> str | None:
        return None if value is None else format_layers(parse_layers(value, "layers"))

    def table(**values: object) -> str:
        return tomli_w.dumps({key: value for key, value in values.items() if value})

    parts = [
        table(
            version=recipe.version,
            base=recipe.base_text,
            keep_layers=layers(recipe.keep_layers),
            include=recipe.include,
        )
    ]
    # Each table is written apart, since tomli-w would put short ones inline, which is hard to edit.
    parts += [f"[[prune]]\n{tomli_w.dumps(prune)}" for prune in recipe.prune]
    for rule in recipe.rules:
        qtype = rule.type.name.lower() if isinstance(rule.type, Enum) else rule.type
        rule_table = table(pattern=printable(rule.pattern), layers=layers(rule.layers), type=qtype)
        parts.append(f"[[rules]]\n{rule_table}")
    text = "\n".join(parts)
    is_json = path.lower().endswith(".json")
    return json.dumps(tomllib.loads(text), indent=1) + "\n" if is_json else text
