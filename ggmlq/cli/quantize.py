"""`ggmlq quantize`, and its report for people."""

import argparse
import math
import re
from collections import Counter
from collections.abc import Sequence

from ..inputs import memory_text, size_text
from ..quantizing.quantize_file import quantize_file
from ..quantizing.targets import MODEL_ENDINGS, RECIPE_ENDINGS, is_named_target
from ..run.report import Report, TensorReport, full_name
from .terminal import (
    counted,
    print_fields,
    print_json,
    print_remarks,
    print_table,
    progress_bars,
    shape_text,
    sparkline,
)

_MOST_REASONS_NAMED = 12
_IMPORTANCE = {"imatrix": "from the imatrix", "estimated": "estimated from the weights"}


def print_report(report: Report, *, verbose: bool = False) -> None:
    _print_summary(report)
    print()
    _print_reasons(report.tensors)
    print()
    if verbose:
        _print_tensors([*report.tensors, *(report.projector.tensors if report.projector else ())])
    else:
        print("Add --verbose to see each tensor.")


def _print_summary(report: Report) -> None:
    files = report.destinations[0]
    if len(report.destinations) > 1:
        files += f" and {counted(len(report.destinations) - 1, 'more shard')}"
    title = f"Wrote {files} ({report.target}) in {report.seconds:.1f} s"
    if report.dry_run:
        title = f"Would write {files} ({report.target})"
    weights = sum(math.prod(tensor.shape) for tensor in report.tensors)
    fields = {
        "size": f"{size_text(report.nbytes)}, from {size_text(report.source_nbytes)}",
        "weights": f"{weights:,}, at {report.bits_per_weight:.2f} bits per weight",
    }
    if report.memory is not None:
        fields["memory"] = f"{memory_text(report.memory)} in llama.cpp, at that context"
    if report.relative_rmse is not None:
        fields["error"] = f"{report.relative_rmse:.2%} of the converted weights (relative RMSE)"
    if origins := Counter(tensor.importance for tensor in report.tensors if tensor.importance):
        fields["importance"] = "; ".join(
            f"{_IMPORTANCE[origin]} for {counted(count, 'tensor')}"
            for origin, count in origins.most_common()
        )
    if projector := report.projector:
        size = size_text(projector.nbytes)
        fields["projector"] = f"{projector.destinations[0]} ({projector.target}, {size})"
    print_fields(title, fields)


def _nbytes(tensors: Sequence[TensorReport]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _print_reasons(tensors: Sequence[TensorReport]) -> None:
    too_many = len({tensor.reason for tensor in tensors}) > _MOST_REASONS_NAMED
    groups: dict[object, list[TensorReport]] = {}
    for t in tensors:
        groups.setdefault((t.qtype, t.fallback_from, None if too_many else t.reason), []).append(t)
    rows = []
    for group in sorted(groups.values(), key=_nbytes, reverse=True):
        reason, others = group[0].reason, len({tensor.reason for tensor in group}) - 1
        if others:
            reason += f", and {counted(others, 'other reason')}"
        rows.append([group[0].qtype.name, str(len(group)), size_text(_nbytes(group)), reason])
    print_table(["type", "tensors", "size", "why"], rows, right="tensors,size", wrap_last=True)


def _print_tensors(tensors: Sequence[TensorReport]) -> None:
    rows = []
    for t in tensors:
        measured = t.relative_rmse is not None and t.qtype is not t.source_qtype
        rows.append(
            [
                full_name(t.name, t.section),
                shape_text(t.shape),
                t.qtype.name,
                f"{t.relative_rmse:.2%}" if measured else "",
                sparkline(t.histogram) if t.histogram else "",
            ]
        )
    print_table(["tensor", "shape", "type", "error", "codes used"], rows, right="error")


def run(arguments: argparse.Namespace) -> None:
    source, destination, target, threads = _positionals(arguments)
    if threads is not None:
        arguments.options["threads"] = threads if threads > 0 else None
    with progress_bars(arguments.quiet, may_be_quick=True):
        report = quantize_file(source, destination, target, **arguments.options)
    try:
        if arguments.json:
            print_json(report)
        elif not arguments.quiet:
            print_report(report, verbose=arguments.verbose)
    finally:  # they matter even if nobody reads the report
        print_remarks(() if arguments.quiet else report.notices, report.warnings)


def _positionals(arguments: argparse.Namespace) -> tuple[str, str | None, str, int | None]:
    """Read SOURCE [DESTINATION] TARGET [THREADS] as llama-quantize does."""
    words: list[str] = list(arguments.positionals)

    def is_target(word: str) -> bool:
        return is_named_target(word) or word.lower().endswith(RECIPE_ENDINGS)

    threads = None
    ends_in_number = len(words) > 2 and re.fullmatch(r"-?[0-9]{1,9}", words[-1])
    if ends_in_number and (len(words) == 4 or is_target(words[1])):
        threads = int(words.pop())
    if len(words) == 2 and not words[1].lower().endswith(MODEL_ENDINGS):
        return words[0], None, words[1], threads
    if len(words) > 3 and all(map(is_target, words[2:])):
        arguments.usage_error("quantize takes one TARGET; for several, use `ggmlq release`")
    if len(words) != 3:
        arguments.usage_error(
            "expected SOURCE, DESTINATION and TARGET, such as: in.gguf out.gguf q4_k_m"
        )
    return words[0], words[1], words[2], threads
