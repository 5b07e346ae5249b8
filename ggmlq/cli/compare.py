"""`ggmlq compare`."""

import argparse
from contextlib import closing

from ..errors import BadValueError
from ..inspecting import Comparison, TensorDifference, compare_models
from ..source import SourceSpec
from . import plot
from .terminal import (
    grouped,
    print_fields,
    print_json,
    print_remarks,
    print_table,
    progress_bars,
    shape_text,
    ungrouped,
)

_MOST_PROBLEMS = 10
_GIVE_THE_FOLDER = (
    "A file of weights is compared under its own names. To compare it with a converted model, give "
    "its folder."
)


def run(arguments: argparse.Namespace) -> None:
    with (
        closing(SourceSpec(arguments.original).open(file_alone=True)) as a,
        closing(SourceSpec(arguments.quantized).open(file_alone=True)) as b,
    ):
        if arguments.plot:
            plot.check_plot(arguments.plot, a.files.paths + b.files.paths, arguments.force)
        with progress_bars(quiet=False, may_be_quick=True):
            comparison = compare_models(a, b, arguments.options.get("threads"))
    if arguments.json:
        print_json(comparison)
    else:
        _print_comparison(comparison, arguments.verbose)
    if not comparison.tensors and {a.format, b.format} & {"safetensors", "pytorch"}:
        print_remarks([], [_GIVE_THE_FOLDER])
    if arguments.plot:
        if not comparison.tensors:
            raise BadValueError("The models have no tensor in common, so there is nothing to plot.")
        plot.write_plot(comparison, arguments.plot, bool(arguments.force))


def _print_comparison(comparison: Comparison, verbose: bool) -> None:
    different = [t for t in comparison.tensors if t.max_error or t.not_finite]
    problems = [[name, "missing from the second model"] for name in comparison.only_in_original]
    problems += [[name, "missing from the first model"] for name in comparison.only_in_quantized]
    problems += [
        [m.name, f"shape {shape_text(m.original_shape)} against {shape_text(m.shape)}"]
        for m in comparison.shape_mismatches
    ]
    fields = {
        "error": f"{comparison.relative_rmse:.2%} of the weights that differ (relative RMSE)",
        "tensors": f"{len(different)} tensors differ, {len(comparison.tensors) - len(different)} "
        f"are equal, {len(problems)} were not compared",
    }
    print_fields(f"{comparison.quantized} against {comparison.original}", fields)
    if different:
        print()
        _print_differences(different, verbose)
    if problems:
        shown = problems if verbose else problems[:_MOST_PROBLEMS]
        print()
        print_table(["tensor", "not compared"], shown)
        if len(shown) < len(problems):
            print(f"Add --verbose to see {len(problems) - len(shown)} more.")


def _print_differences(tensors: list[TensorDifference], verbose: bool) -> None:
    """Print each group's worst tensor, which is its first, since they come worst first."""
    groups = grouped(tensors, lambda tensor: (tensor.qtype, tensor.not_finite > 0))
    rows = []
    for name, layers, members in ungrouped(tensors) if verbose else groups:
        worst = members[0]
        largest = max(tensor.max_error for tensor in members)
        not_finite = sum(tensor.not_finite for tensor in members)
        errors = [f"{worst.relative_rmse:.2%}", f"{largest:.3g}", str(not_finite or "")]
        rows.append([name, layers, worst.qtype.name, *errors])
    heads = ["tensor", "layers", "type", "error", "largest", "not finite"]
    print_table(heads, rows, right=",".join(heads[3:]))
