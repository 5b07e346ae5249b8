"""A report for people. In a large model, tensors that differ only in their layer share a line."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Sequence

from ..comparison import full_name
from ..errors import printable
from ..planning.recipe import format_layers
from ..report import Report, TensorReport
from .tables import WIDTH, print_table, shape_text, size_text, sparkline

_MOST_LINES_UNGROUPED = 60
_FIRST_NUMBER = re.compile(r"(?:(?<=[./])|(?<=/h))[0-9]{1,5}(?=[./]|$)")

Group = tuple[str, list[TensorReport]]


def print_report(report: Report) -> None:
    groups = _grouped(report.tensors)
    if report.dry_run:
        rows = [
            [*_describe(group), group[1][0].importance or "", group[1][0].reason]
            for group in groups
        ]
        print_table(["tensor", "shape", "type", "size", "importance", "reason"], rows, right="size")
    else:
        rows = [[*_describe(group), *_measurements(group[1])] for group in groups]
        print_table(["tensor", "shape", "type", "size", "error", "codes"], rows, right="size,error")
    print()
    _print_types(report.tensors)
    print()
    _print_totals(report)


def _grouped(tensors: Sequence[TensorReport]) -> list[Group]:
    if len(tensors) <= _MOST_LINES_UNGROUPED:
        return [(full_name(tensor.name, tensor.section), [tensor]) for tensor in tensors]
    members: dict[tuple[object, ...], list[TensorReport]] = {}
    for t in tensors:
        parts = tuple(_FIRST_NUMBER.split(t.name, maxsplit=1))
        key = (t.section, parts, t.shape, t.source_qtype, t.qtype, t.reason, t.importance)
        members.setdefault(key, []).append(t)
    groups = []
    for group in members.values():
        name = group[0].name
        if len(group) > 1:
            numbers = sorted(int(m[0]) for t in group if (m := _FIRST_NUMBER.search(t.name)))
            spans = format_layers(numbers)
            name = _FIRST_NUMBER.sub(
                f"{{{spans if len(spans) <= 9 else f'{len(group)}x'}}}", name, 1
            )
        groups.append((full_name(name, group[0].section), group))
    return groups


def _describe(group: Group) -> list[str]:
    name, tensors = group
    first = tensors[0]
    types = first.qtype.name + ("*" if first.fallback_from is not None else "")
    if first.qtype is not first.source_qtype:
        types = f"{first.source_qtype.name}>{types}"
    return [name, shape_text(first.shape), types, size_text(sum(t.nbytes for t in tensors))]


def _measurements(tensors: list[TensorReport]) -> list[str]:
    worst = max(tensor.relative_rmse or 0 for tensor in tensors)
    histograms = [tensor.histogram for tensor in tensors if tensor.histogram]
    codes = sparkline([sum(bins) for bins in zip(*histograms, strict=True)]) if histograms else ""
    return ["" if tensors[0].qtype is tensors[0].source_qtype else f"{worst:.4f}", codes]


def _print_types(tensors: Sequence[TensorReport]) -> None:
    groups: dict[tuple[str, str, str], list[TensorReport]] = {}
    for tensor in tensors:
        reason = tensor.reason
        if tensor.fallback_from is not None:
            reason = f"* {reason.partition(' (')[0]}"
        reason = re.sub(r"^rule [0-9]+$", "a recipe's rule", reason)
        groups.setdefault((tensor.qtype.name, tensor.importance or "", reason), []).append(tensor)
    sizes = Counter({key: sum(t.nbytes for t in group) for key, group in groups.items()})
    rows = [
        [key[0], str(len(groups[key])), size_text(size), *key[1:]]
        for key, size in sizes.most_common()
    ]
    print_table(["type", "tensors", "size", "importance", "reason"], rows, right="tensors,size")


def _print_totals(report: Report) -> None:
    weights = sum(math.prod(tensor.shape) for tensor in report.tensors)
    shards = f" and {len(report.destinations) - 1} more" if len(report.destinations) > 1 else ""
    lines = {
        "size": f"{size_text(report.source_nbytes)} -> {size_text(report.nbytes)}, "
        f"{report.bits_per_weight:.2f} bits per weight, {weights:,} weights"
    }
    if report.relative_rmse is not None:
        lines["error"] = (
            f"{report.relative_rmse:.4f} relative RMSE (a shared line shows its worst tensor)"
        )
    if report.histogram:
        shares = (f"{count / sum(report.histogram):.3f}" for count in report.histogram)
        lines["codes"] = " ".join(share.removeprefix("0") for share in shares)
    action = "would be" if report.dry_run else "wrote"
    lines[action] = f"{printable(report.destinations[0])}{shards} ({printable(report.target)})"
    lines["time"] = f"{report.seconds:.2f} s"
    for label, text in lines.items():
        print(
            textwrap.fill(
                f"{label:<9}{text}", WIDTH, subsequent_indent=" " * 9, break_on_hyphens=False
            )
        )
