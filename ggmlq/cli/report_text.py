"""A report for people. In a large model, tensors that differ only in their layer share a line."""

import math
import re
import sys
import textwrap
from collections.abc import Sequence

from ..api.comparison import full_name
from ..api.report import Report, TensorReport
from ..errors import printable
from ..parsing.layer_lists import format_layers
from .tables import WIDTH, print_table, shape_text, size_text, sparkline

_MOST_LINES_UNGROUPED = 60
_MOST_REASONS_NAMED = 24
_LONGEST_NAME_IN_FULL = 36
_FIRST_NUMBER = re.compile(r"(?:(?<=[./])|(?<=/h))[0-9]{1,5}(?=[./]|$)")

Group = tuple[str, list[TensorReport]]


def print_report(report: Report) -> None:
    """Reasons are too long for the tensors' table, so it refers to a second one by number."""
    explanations = _explanations(report.tensors)
    number_of = {id(t): str(n) for n, (_, tensors) in enumerate(explanations, 1) for t in tensors}
    groups = _grouped(report.tensors, number_of)
    rows = [[*_describe(g), *_measurements(g[1]), number_of[id(g[1][0])]] for g in groups]
    heads = ["tensor", "shape", "type", "size", "error", "codes", "why"]
    print_table(heads, rows, right="size,error,why")
    print()
    rows = [
        [str(n), qtype, str(len(tensors)), size_text(_nbytes(tensors)), importance, reason]
        for n, ((qtype, importance, reason), tensors) in enumerate(explanations, 1)
    ]
    heads = ["why", "type", "tensors", "size", "importance", "reason"]
    print_table(heads, rows, right="why,tensors,size", wrap_last=True)
    print()
    _print_totals(report)


def _nbytes(tensors: Sequence[TensorReport]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _explanations(
    tensors: Sequence[TensorReport],
) -> list[tuple[tuple[str, str, str], list[TensorReport]]]:
    """Each combination of type, importance and reason, with its tensors; the largest first."""
    too_many = len({tensor.reason for tensor in tensors}) > _MOST_REASONS_NAMED
    groups: dict[object, list[TensorReport]] = {}
    for t in tensors:
        key = t.qtype, t.importance, t.fallback_from, None if too_many else t.reason
        groups.setdefault(key, []).append(t)
    explanations = []
    for group in sorted(groups.values(), key=_nbytes, reverse=True):
        first, others = group[0], len({tensor.reason for tensor in group}) - 1
        reason = first.reason if first.fallback_from is None else f"* {first.reason}"
        if others:
            reason += f", and {others} more"
        explanations.append(((first.qtype.name, first.importance or "", reason), group))
    return explanations


def _grouped(tensors: Sequence[TensorReport], number_of: dict[int, str]) -> list[Group]:
    if len(tensors) <= _MOST_LINES_UNGROUPED:
        return [(full_name(tensor.name, tensor.section), [tensor]) for tensor in tensors]
    families: dict[object, dict[object, list[TensorReport]]] = {}
    for t in tensors:
        family = families.setdefault((t.section, *_FIRST_NUMBER.split(t.name, maxsplit=1)), {})
        family.setdefault((t.shape, t.source_qtype, number_of[id(t)]), []).append(t)
    groups = [(_shared_name(g), g) for family in families.values() for g in family.values()]
    if max(len(name) for name, _ in groups) > _LONGEST_NAME_IN_FULL:
        return [(re.sub(r"\.(blocks|layers)\.", ".", name), group) for name, group in groups]
    return groups


def _shared_name(tensors: list[TensorReport]) -> str:
    name = tensors[0].name
    if len(tensors) > 1:
        numbers = sorted(int(m[0]) for t in tensors if (m := _FIRST_NUMBER.search(t.name)))
        spans = format_layers(numbers)
        name = _FIRST_NUMBER.sub(f"{{{spans if len(spans) <= 9 else f'{len(numbers)}x'}}}", name, 1)
    return full_name(name, tensors[0].section)


def _describe(group: Group) -> list[str]:
    name, tensors = group
    first = tensors[0]
    types = first.qtype.name + ("*" if first.fallback_from is not None else "")
    if first.qtype is not first.source_qtype:
        types = f"{first.source_qtype.name}>{types}"
    return [name, shape_text(first.shape), types, size_text(_nbytes(tensors))]


def _measurements(tensors: list[TensorReport]) -> list[str]:
    first, worst = tensors[0], max(tensor.relative_rmse or 0 for tensor in tensors)
    measured = first.relative_rmse is not None and first.qtype is not first.source_qtype
    histograms = [tensor.histogram for tensor in tensors if tensor.histogram]
    codes = sparkline([sum(bins) for bins in zip(*histograms, strict=True)]) if histograms else ""
    return [f"{worst:.4f}" if measured else "", codes]


def _print_totals(report: Report) -> None:
    weights = sum(math.prod(tensor.shape) for tensor in report.tensors)
    shards = f" and {len(report.destinations) - 1} more" if len(report.destinations) > 1 else ""
    lines = {
        "size": f"{size_text(report.source_nbytes)} -> {size_text(report.nbytes)}, "
        f"{report.bits_per_weight:.2f} bits per weight, {weights:,} weights"
    }
    if report.relative_rmse is not None:
        lines["error"] = f"{report.relative_rmse:.4f} relative RMSE over the converted tensors"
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


def print_remarks(notices: Sequence[str], warnings: Sequence[str]) -> None:
    sys.stdout.flush()
    for notice in notices:
        print(f"ggmlq: note: {printable(notice)}", file=sys.stderr)
    for warning in warnings:
        print(f"ggmlq: warning: {printable(warning)}", file=sys.stderr)
