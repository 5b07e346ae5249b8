"""A mapping as data: rules from checkpoint names to target names, and the metadata to write."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

from ..errors import BadValueError, printable, quoted, suggestion
from ..model.metadata import Kind, Value
from ..settings import Settings, is_formula, shown
from .family import Family, Step

VERSION = 1
LAYER = "{n}"
Formula = str | float

_KEYS = "version architecture optional_prefix layers defaults requires metadata rope vocabulary"
_RULE_KEYS = "from to drop bias optional layers tied_to transpose rows rotary scale float32 shape"
_BUILT_IN_RULE_KEYS = "steps when in_layers"  # no part of the format that users write
_WILDCARD = re.compile(r"(\{n\}|\*)")
_MAX_STARS = 2  # matching takes the name's length to this power


@dataclass(frozen=True)
class Captures:
    """What a pattern's wildcards matched in a name."""

    layer: int | None = None
    stars: tuple[str, ...] = ()

    def fill(self, pattern: str) -> str:
        stars = iter(self.stars)
        return _WILDCARD.sub(
            lambda found: next(stars, "*") if found[0] == "*" else str(self.layer), pattern
        )


@lru_cache(maxsize=1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    wildcards = {LAYER: "(?P<n>0|[1-9][0-9]{0,8})", "*": "(.*)"}
    parts = (wildcards.get(part) or re.escape(part) for part in _WILDCARD.split(pattern))
    return re.compile("".join(parts), re.S)


def captures_of(pattern: str, name: str) -> Captures | None:
    match = _compiled(pattern).fullmatch(name)
    if match is None:
        return None
    layer_group = match.re.groupindex.get("n")
    stars = tuple(text for group, text in enumerate(match.groups(), 1) if group != layer_group)
    return Captures(int(match["n"]) if layer_group else None, stars)


@dataclass(frozen=True, eq=False)
class TensorRule:
    """One row of a mapping. Its operations apply in the order of these fields."""

    sources: tuple[str, ...]  # several are stacked
    targets: tuple[str, ...]  # none drops the tensor
    optional: bool
    when: str | None  # a flag of the config, without which the rule does not exist
    layers: Formula | None
    in_layers: Callable[[Settings, int], bool] | None
    tied_to: str | None
    transpose: bool
    rows: Sequence[Formula] | None
    rotary: Formula | None  # the number of heads
    scale: Formula
    steps: Sequence[Step]
    float32: bool
    shape: Sequence[Formula] | None


@dataclass(frozen=True)
class TensorMapping:
    origin: str
    architecture: str
    optional_prefix: str
    defaults: Mapping[str, Any]
    requires: Mapping[str, list[Any]]
    metadata: Mapping[str, tuple[Kind, Any]]  # numbers are formulas
    rope: bool
    vocabulary: bool
    rules: Sequence[TensorRule]

    def configured(self, config: Settings, **changes: Any) -> Settings:
        """Return the config with this mapping's defaults, and with `changes`."""
        return Settings({**config.values, **changes}, config.origin, self.defaults, config.path)

    def check(self, config: Settings) -> None:
        """Refuse a config that has another value than the mapping requires."""
        for key, allowed in self.requires.items():
            if config.get(key) is not None and config.get(key) not in allowed:
                raise config.error(
                    f"{config.name(key)} is {shown(config.get(key))}, but {printable(self.origin)} "
                    f"needs {' or '.join(map(shown, allowed))}: the model would run wrongly"
                )

    def values(self, config: Settings) -> dict[str, Value]:
        """Compute the metadata, under keys that lack the architecture's prefix."""

        def value(kind: Kind, given: Any) -> Any:
            if kind is Kind.U32:
                return config.count(given, least=0 if given == 0 else 1)
            return float(config.evaluate(given)) if kind is Kind.F32 else given

        return {
            key: Value.of(kind, value(kind, given)) for key, (kind, given) in self.metadata.items()
        }

    def full_key(self, key: str) -> str:
        is_global = key.startswith(("general.", "tokenizer.", "ggmlq."))
        return key if is_global else f"{self.architecture}.{key}"


def parse_mapping(
    document: Mapping[str, Any], origin: str, *, built_in: bool = False
) -> TensorMapping:
    table = Settings(document, origin)
    if table.get("version") != VERSION:
        raise table.wrong("version", f"{VERSION}, the one that this ggmlq reads")
    _check_keys(table, [*_KEYS.split(), "tensors"])
    layers = _formula(table, "layers")
    rule_keys = _RULE_KEYS.split() + (_BUILT_IN_RULE_KEYS.split() if built_in else [])
    rules = []
    for row in table.sections("tensors"):
        _check_keys(row, rule_keys)
        rules += _rules(row, layers)
    if not rules:
        raise table.wrong("tensors", "a list of rules")
    requires, metadata = table.section("requires"), table.section("metadata")
    return TensorMapping(
        origin=origin,
        architecture=checked_name(table.typed("architecture", str), f"{origin}: architecture"),
        optional_prefix=table.typed("optional_prefix", str, ""),
        defaults=table.typed("defaults", dict, {}),
        requires={key: requires.typed(key, list) for key in requires.values},
        metadata=dict(_metadata(metadata)),
        rope=table.flag("rope"),
        vocabulary=table.flag("vocabulary", True),
        rules=rules,
    )


def checked_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.+-]{1,64}", name, re.ASCII):
        raise BadValueError(
            f"{printable(what)} takes a name of letters, digits and hyphens, not {quoted(name)}."
        )
    return name


def _check_keys(table: Settings, known: list[str]) -> None:
    for key in table.values:
        if key not in known:
            raise table.error(f"unknown key {table.name(key)}.{suggestion(str(key), known)[:-1]}")


def _formula(table: Settings, key: str, default: Formula | None = None) -> Any:
    value = table.get(key, default)
    if value is not None and not is_formula(value):
        raise table.wrong(key, 'a number, a key of config.json, or a formula such as "4 * n_embd"')
    return value


def _formulas(table: Settings, key: str, most: int) -> list[Formula] | None:
    if table.get(key) is None:
        return None
    items = table.typed(key, list)
    if not 0 < len(items) <= most or not all(map(is_formula, items)):
        raise table.wrong(key, f"a list of up to {most} numbers or formulas")
    return items


def _metadata(table: Settings, prefix: str = "") -> Iterable[tuple[str, tuple[Kind, Any]]]:
    for name, value in table.values.items():
        key = f"{prefix}{name}"
        if value is None or not name or key.count(".") > 8:
            raise table.wrong(name, "a value under a dotted name")
        if not isinstance(value, Mapping):
            kind = {bool: Kind.BOOL, float: Kind.F32}.get(type(value), Kind.U32)
            yield key, (kind, value if kind is Kind.BOOL else _formula(table, name))
        elif list(value) == ["float"] and value["float"] is not None:
            yield key, (Kind.F32, _formula(table.section(name), "float"))
        elif list(value) == ["string"]:
            yield key, (Kind.STRING, table.section(name).typed("string", str))
        else:  # TOML nests a dotted key that has no quotes
            yield from _metadata(table.section(name), f"{key}.")


def _rules(row: Settings, layers: Formula | None) -> list[TensorRule]:
    """Read one row of `tensors`, which stands for two rules if it has `bias`."""
    drop, sources = row.flag("drop"), row.strings("from")
    targets = row.strings("to", [] if drop else None)
    if drop == bool(targets) or not sources or "" in (*sources, *targets):
        raise row.error(f"{row.name('from')} needs names, and either `to` or `drop = true`")
    wildcards = {(name.count(LAYER), name.count("*")) for name in (*sources, *targets)}
    numbered, stars = max(wildcards)
    if len(wildcards) > 1 or numbered > 1 or stars > _MAX_STARS or (drop and sources[1:]):
        raise row.error(
            f"{row.name('from')} and `to` must all have the same wildcards: at most one {LAYER} "
            f"and {_MAX_STARS} *. A rule that drops takes one pattern"
        )
    layers = _formula(row, "layers", layers) if numbered and not drop else None
    if numbered and not drop and layers is None:
        raise row.error(f"{row.name('from')} has {LAYER}, so `layers` must give their number")
    rule = TensorRule(
        sources=tuple(sources),
        targets=tuple(targets),
        optional=drop or row.flag("optional"),
        when=row.get("when"),
        layers=layers,
        in_layers=row.get("in_layers"),
        tied_to=row.typed("tied_to", str, "") or None,
        transpose=row.flag("transpose"),
        rows=_formulas(row, "rows", 2),
        rotary=_formula(row, "rotary"),
        scale=_formula(row, "scale", 1),
        steps=row.get("steps", ()),
        float32=row.flag("float32"),
        shape=_formulas(row, "shape", 4),
    )
    if rule.tied_to and (numbered or stars or sources[1:]):
        raise row.error(f"{row.name('tied_to')} needs one source, without wildcards")
    bias = row.get("bias", False)
    if bias is False:
        return [rule]
    if not isinstance(bias, (bool, str)) or not all(
        n.endswith("weight") for n in sources + targets
    ):
        raise row.wrong("bias", "true or a key of config.json, in a rule for a `weight`")
    of_bias = replace(
        rule,
        sources=tuple(name.removesuffix("weight") + "bias" for name in sources),
        targets=tuple(name.removesuffix("weight") + "bias" for name in targets),
        when=bias if isinstance(bias, str) else rule.when,
        tied_to=None,
        transpose=False,
        shape=rule.shape and rule.shape[:1],
    )
    return [rule, of_bias]


@cache
def mapping_of(family: Family) -> TensorMapping | None:
    """Parse a family's built-in table, if it has one."""
    if family.table is None:
        return None
    document = {"version": VERSION, "architecture": family.architecture, **family.table}
    return parse_mapping(document, f"the {family.name} mapping", built_in=True)
