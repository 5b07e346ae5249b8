"""What a DeepSpeed or Paddle config asks for, as plain settings with the frameworks' defaults.

A section that is absent or not enabled is None. Each `table` is where a part was read from, for
messages that name a setting.
"""

import re
from dataclasses import dataclass, field
from enum import Enum

from ..errors import printable
from ..inputs import compile_pattern
from ..settings import Settings

_LATE_OFFSET = 1000  # DeepSpeed's default for all but the quantization of weights
_BLOCK_PATTERN = re.compile(r"([1-9][0-9]{0,5})([x:])([1-9][0-9]{0,5})")


@dataclass(frozen=True)
class Group:
    """One of `different_groups`. Its patterns are searched for in modules' names."""

    table: Settings = field(compare=False, repr=False)
    modules: tuple[str, ...]

    def compiled(self, pattern: str) -> re.Pattern[str]:
        where = f"{printable(self.table.origin)}: {self.table.name('modules')}"
        return compile_pattern("" if pattern == "*" else pattern, where)


@dataclass(frozen=True)
class WeightGroup(Group):
    start_bits: int
    target_bits: int
    period: int


@dataclass(frozen=True)
class WeightQuantization:
    groups: tuple[WeightGroup, ...]
    offset: int
    symmetric: bool
    stochastic: bool
    scales: int  # quantize_groups: how many a tensor has
    in_forward: bool
    mixing_step: float | None  # by which the float weights' share falls at each step


@dataclass(frozen=True)
class ActivationGroup(Group):
    bits: int


@dataclass(frozen=True)
class ActivationQuantization:
    groups: tuple[ActivationGroup, ...]
    offset: int
    symmetric: bool
    static: bool


class PruningKind(Enum):
    """In the order in which DeepSpeed applies them. The values are the sections' keys."""

    SPARSE = "sparse_pruning"
    ROW = "row_pruning"
    HEAD = "head_pruning"
    CHANNEL = "channel_pruning"


@dataclass(frozen=True)
class PruningGroup(Group):
    dense_ratio: float  # the share that is kept
    related: tuple[tuple[str, ...], ...]  # for each of `modules`, the patterns tied to it


@dataclass(frozen=True)
class SnipMomentum:
    """It prunes all matrices but the excluded ones, with one threshold, and has no groups."""

    dense_ratio: float
    block: tuple[int, int]  # outputs by inputs; or N and M, if `n_of_m`
    n_of_m: bool
    stride: int
    end: int
    excluded: tuple[str, ...]


@dataclass(frozen=True)
class Pruning:
    table: Settings = field(compare=False, repr=False)
    kind: PruningKind
    method: str  # "l1", "topk" or "snip_momentum"
    offset: int
    groups: tuple[PruningGroup, ...]
    heads: int | None = None
    snip: SnipMomentum | None = None


@dataclass(frozen=True)
class PaddleQat:
    table: Settings = field(compare=False, repr=False)
    weight_bits: int
    activation_bits: int
    channel_wise: bool
    skipped: tuple[str, ...]  # substrings


def weight_quantization(compression: Settings) -> WeightQuantization | None:
    section = compression.section("weight_quantization")
    shared = section.section("shared_parameters")
    if not shared.flag("enabled"):
        return None
    symmetric = _is_symmetric(shared)
    groups = []
    for table in _groups(section):
        params = table.section("params")
        target = params.count("target_bits", most=32)
        if target <= 2 and not symmetric:
            raise params.wrong("target_bits", "at least 3 with asymmetric quantization")
        start = _count(params, "start_bits", target, most=32)
        period = _count(params, "quantization_period", 1, least=0)
        groups.append(WeightGroup(table, _modules(table), start, target, period))
    mixed = shared.section("fp16_mixed_quantize")
    return WeightQuantization(
        tuple(groups),
        offset=_count(shared, "schedule_offset", 0, least=0),
        symmetric=symmetric,
        stochastic=_choice(shared, "rounding", "nearest", "stochastic") == "stochastic",
        scales=_count(shared, "quantize_groups", 1),
        in_forward=shared.flag("quantize_weight_in_forward"),
        mixing_step=_share(mixed, "quantize_change_ratio", 0.001)
        if mixed.flag("enabled")
        else None,
    )


def activation_quantization(compression: Settings) -> ActivationQuantization | None:
    section = compression.section("activation_quantization")
    shared = section.section("shared_parameters")
    if not shared.flag("enabled"):
        return None
    groups = [
        ActivationGroup(t, _modules(t), t.section("params").count("bits", least=2, most=16))
        for t in _groups(section)
    ]
    return ActivationQuantization(
        tuple(groups),
        offset=_count(shared, "schedule_offset", _LATE_OFFSET, least=0),
        symmetric=_is_symmetric(shared),
        static=_choice(shared, "range_calibration", "dynamic", "static") == "static",
    )


def pruning(compression: Settings, kind: PruningKind) -> Pruning | None:
    section = compression.section(kind.value)
    shared = section.section("shared_parameters")
    if not shared.flag("enabled"):
        if section.flag("enabled"):
            raise section.error(f"{section.name('enabled')} belongs in shared_parameters")
        return None
    methods = ["topk", "l1"] if kind is PruningKind.HEAD else ["l1", "topk"]
    if kind is PruningKind.SPARSE:
        methods.append("snip_momentum")
    method = _choice(shared, "method", *methods)
    offset = _count(shared, "schedule_offset", _LATE_OFFSET, least=0)
    if method == "snip_momentum":
        return Pruning(section, kind, method, offset, (), snip=_snip_momentum(shared, offset))
    groups = [
        PruningGroup(t, _modules(t), _share(t.section("params"), "dense_ratio"), _related(t))
        for t in _groups(section)
    ]
    heads = shared.count("num_heads") if kind is PruningKind.HEAD else None
    return Pruning(section, kind, method, offset, tuple(groups), heads)


def paddle_qat(strategy: Settings) -> PaddleQat | None:
    in_fleet_form = isinstance(strategy.get("qat"), bool)
    table = strategy.section("qat_configs" if in_fleet_form else "qat")
    if not (strategy.flag("qat") if in_fleet_form else table.flag("enable")):
        return None
    return PaddleQat(
        table,
        weight_bits=_count(table, "weight_bits", 8, least=2, most=32),
        activation_bits=_count(table, "activation_bits", 8, least=2, most=32),
        channel_wise=table.flag("channel_wise_abs_max", True),
        skipped=tuple(table.strings("not_quant_pattern", ["skip_quant"])),
    )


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
        excluded=tuple(shared.strings("excluded_modules", [])),
    )


def _groups(section: Settings) -> list[Settings]:
    groups = section.section("different_groups")
    if not groups.values:
        raise section.wrong("different_groups", "an object with at least one group")
    return [groups.section(name) for name in groups.values]


def _modules(group: Settings) -> tuple[str, ...]:
    return tuple(group.strings("modules", ["*"]))


def _related(group: Settings) -> tuple[tuple[str, ...], ...]:
    lists = group.typed("related_modules", list, [])
    for patterns in lists:
        if not (isinstance(patterns, (list, tuple)) and all(isinstance(p, str) for p in patterns)):
            raise group.wrong("related_modules", "a list of lists of strings")
    return tuple(map(tuple, lists))


def _is_symmetric(shared: Settings) -> bool:
    return _choice(shared, "quantization_type", "symmetric", "asymmetric") == "symmetric"


def _choice(table: Settings, key: str, *choices: str) -> str:
    """The first is the default."""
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
