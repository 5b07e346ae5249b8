"""Parse DeepSpeed's `compression_training` into plain settings, with DeepSpeed's defaults.

A section that is absent or not enabled is None. Each `table` is the JSON object that a part was
read from, for messages that name a setting.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import printable, quoted
from ..inputs import compile_pattern
from ..plan.recipes import Unit
from ..settings import Settings

# DeepSpeed applies its kinds of pruning in this order.
PRUNING_SECTIONS = {
    "sparse_pruning": Unit.WEIGHTS,
    "row_pruning": Unit.ROWS,
    "head_pruning": Unit.HEADS,
    "channel_pruning": Unit.CHANNELS,
}
_SECTIONS = ("layer_reduction", "weight_quantization", *PRUNING_SECTIONS, "activation_quantization")
_LATE_OFFSET = 1000  # DeepSpeed's default for all but the quantization of weights
_BLOCK_PATTERN = re.compile(r"([1-9][0-9]{0,5})([x:])([1-9][0-9]{0,5})")


@dataclass(frozen=True)
class ModuleGroup:
    """One of a section's `different_groups`. Its patterns are searched for in modules' names."""

    table: Settings
    patterns: list[str]

    def compiled(self, pattern: str) -> re.Pattern[str]:
        where = f"{printable(self.table.origin)}: {self.table.name('modules')}"
        return compile_pattern("" if pattern == "*" else pattern, where)

    def claim(self, pattern: str, modules: Iterable[str], claims: dict[str, str]) -> None:
        """Record in `claims` that the pattern took these modules, unless another one has."""
        for module in modules:
            if module in claims:
                raise self.table.error(
                    f"{quoted(module)} is matched by both {quoted(claims[module])} and "
                    f"{quoted(pattern)}, which DeepSpeed refuses too; narrow one of them"
                )
            claims[module] = pattern


@dataclass(frozen=True)
class WeightGroup(ModuleGroup):
    start_bits: int
    target_bits: int
    period: int


@dataclass(frozen=True)
class ActivationGroup(ModuleGroup):
    bits: int


@dataclass(frozen=True)
class PruningGroup(ModuleGroup):
    dense_ratio: float  # the share that is kept
    related: list[list[str]]  # for each of `patterns`, the patterns of the modules tied to it


class LayerReduction(NamedTuple):
    table: Settings
    prefix: str  # of the layers' module names
    layers: list[int]  # the teacher's, in the student's order


class WeightQuantization(NamedTuple):
    table: Settings
    groups: list[WeightGroup]
    offset: int
    symmetric: bool
    stochastic: bool
    scales: int  # quantize_groups: how many a tensor has
    in_forward: bool
    mixing_step: float | None  # by which the float weights' share falls at each step


class ActivationQuantization(NamedTuple):
    groups: list[ActivationGroup]
    offset: int
    symmetric: bool
    static: bool


class SnipMomentum(NamedTuple):
    """This method has no groups: it prunes all matrices but the excluded, with one threshold."""

    dense_ratio: float
    block: tuple[int, int]  # outputs by inputs; or N and M, if `n_of_m`
    n_of_m: bool
    stride: int
    end: int
    excluded: list[str]


class PruningSection(NamedTuple):
    table: Settings
    key: str  # one of PRUNING_SECTIONS
    method: str  # "l1", "topk" or "snip_momentum"
    offset: int
    groups: list[PruningGroup]
    heads: int | None = None
    snip: SnipMomentum | None = None

    @property
    def unit(self) -> Unit:
        return PRUNING_SECTIONS[self.key]


class DeepSpeedConfig(NamedTuple):
    table: Settings
    layer_reduction: LayerReduction | None
    weights: WeightQuantization | None
    prunings: list[PruningSection]
    quantizes_activations: bool
    disabled: list[str]  # the keys of the sections that are there, but not enabled

    def activations(self) -> ActivationQuantization:
        """Parse `activation_quantization`. It is read late, since a file does not need it."""
        section = self.table.section("activation_quantization")
        shared = section.section("shared_parameters")
        return ActivationQuantization(
            groups=[
                ActivationGroup(table, patterns, table.section("params").count("bits", 2, 16))
                for table, patterns in _groups(section)
            ],
            offset=_count(shared, "schedule_offset", _LATE_OFFSET, least=0),
            symmetric=_is_symmetric(shared),
            static=_choice(shared, "range_calibration", "dynamic", "static") == "static",
        )


def parse_deepspeed(table: Settings) -> DeepSpeedConfig:
    on = {key: table.section(key) for key in _SECTIONS if _is_enabled(table, key)}
    reduction, weights = on.get("layer_reduction"), on.get("weight_quantization")
    return DeepSpeedConfig(
        table,
        layer_reduction=_layer_reduction(reduction) if reduction else None,
        weights=_weight_quantization(weights) if weights else None,
        prunings=[_pruning(on[key], key) for key in PRUNING_SECTIONS if key in on],
        quantizes_activations="activation_quantization" in on,
        disabled=[key for key in _SECTIONS if key in table.values and key not in on],
    )


def _is_enabled(table: Settings, key: str) -> bool:
    section = table.section(key)
    switch = section if key == "layer_reduction" else section.section("shared_parameters")
    if not switch.flag("enabled") and section.flag("enabled"):
        raise section.error(f"{section.name('enabled')} belongs in shared_parameters")
    return switch.flag("enabled")


def _layer_reduction(section: Settings) -> LayerReduction:
    prefix = section.typed("module_name_prefix", str)
    return LayerReduction(section, prefix, section.indices("teacher_layer"))


def _weight_quantization(section: Settings) -> WeightQuantization:
    shared = section.section("shared_parameters")
    symmetric, groups = _is_symmetric(shared), []
    for table, patterns in _groups(section):
        params = table.section("params")
        target = params.count("target_bits", most=32)
        if target <= 2 and not symmetric:
            raise params.wrong("target_bits", "at least 3 with asymmetric quantization")
        start = _count(params, "start_bits", target, most=32)
        period = _count(params, "quantization_period", 1, least=0)
        groups.append(WeightGroup(table, patterns, start, target, period))
    mixed = shared.section("fp16_mixed_quantize")
    mixing_step = _share(mixed, "quantize_change_ratio", 0.001) if mixed.flag("enabled") else None
    return WeightQuantization(
        section,
        groups,
        offset=_count(shared, "schedule_offset", 0, least=0),
        symmetric=symmetric,
        stochastic=_choice(shared, "rounding", "nearest", "stochastic") == "stochastic",
        scales=_count(shared, "quantize_groups", 1),
        in_forward=shared.flag("quantize_weight_in_forward"),
        mixing_step=mixing_step,
    )


def _pruning(section: Settings, key: str) -> PruningSection:
    shared, unit = section.section("shared_parameters"), PRUNING_SECTIONS[key]
    methods = ["topk", "l1"] if unit is Unit.HEADS else ["l1", "topk"]
    if unit is Unit.WEIGHTS:
        methods.append("snip_momentum")
    method = _choice(shared, "method", *methods)
    offset = _count(shared, "schedule_offset", _LATE_OFFSET, least=0)
    if method == "snip_momentum":
        return PruningSection(section, key, method, offset, [], snip=_snip_momentum(shared, offset))
    groups = [
        PruningGroup(t, patterns, _share(t.section("params"), "dense_ratio"), _related(t))
        for t, patterns in _groups(section)
    ]
    heads = shared.count("num_heads") if unit is Unit.HEADS else None
    return PruningSection(section, key, method, offset, groups, heads)


def _snip_momentum(shared: Settings, offset: int) -> SnipMomentum:
    block = _BLOCK_PATTERN.fullmatch(shared.typed("block_pattern", str, "4x1"))
    if block is None or (block[2] == ":" and int(block[1]) >= int(block[3])):
        raise shared.wrong("block_pattern", 'like "4x1" or "2:4"')
    return SnipMomentum(
        dense_ratio=_share(shared, "dense_ratio", 0.1),
        block=(int(block[1]), int(block[3])),
        n_of_m=block[2] == ":",
        stride=_count(shared, "schedule_offset_stride", 1),
        end=_count(shared, "schedule_offset_end", offset, least=offset),
        excluded=shared.strings("excluded_modules", []),
    )


def _groups(section: Settings) -> list[tuple[Settings, list[str]]]:
    """Return the table and the module patterns of each of `different_groups`."""
    groups = section.section("different_groups")
    if not groups.values:
        raise section.wrong("different_groups", "an object with at least one group")
    return [(table, _patterns(table)) for table in map(groups.section, groups.values)]


def _patterns(group: Settings) -> list[str]:
    """A group without `modules` takes all of them, which a misspelt key must not bring about."""
    is_plain = group.values.keys() <= {"params", "modules", "related_modules"}
    patterns = group.strings("modules", ["*"] if is_plain else [])
    if not patterns:
        raise group.wrong("modules", 'a list of patterns, or ["*"] for all modules')
    return patterns


def _related(group: Settings) -> list[list[str]]:
    lists = group.typed("related_modules", list, [])
    for patterns in lists:
        if not (isinstance(patterns, (list, tuple)) and all(isinstance(p, str) for p in patterns)):
            raise group.wrong("related_modules", "a list of lists of strings")
    return lists


def _is_symmetric(shared: Settings) -> bool:
    return _choice(shared, "quantization_type", "symmetric", "asymmetric") == "symmetric"


def _choice(table: Settings, key: str, *choices: str) -> str:
    """Return the key's value, which must be one of `choices`. The first is the default."""
    value = table.get(key, choices[0])
    if value not in choices:
        raise table.wrong(key, " or ".join(choices))
    return str(value)


def _count(table: Settings, key: str, default: int, least: int = 1, most: int = 2**31 - 1) -> int:
    return default if table.get(key) is None else table.count(key, least, most)


def _share(table: Settings, key: str, default: float | None = None) -> float:
    if not 0 < table.number(key, default) <= 1:
        raise table.wrong(key, "above 0 and at most 1")
    return table.number(key, default)
