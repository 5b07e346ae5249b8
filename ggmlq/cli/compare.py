"""`ggmlq compare`."""

import argparse
from contextlib import closing

from ..api.comparison import Comparison, compare_models, full_name
from ..errors import BadValueError, printable
from ..sources.spec import SourceSpec
from . import plot
from .arguments import thread_count
from .tables import print_json, print_table, shape_text


def run(arguments: argparse.Namespace) -> None:
    with (
        closing(SourceSpec(arguments.original).open()) as a,
        closing(SourceSpec(arguments.quantized).open()) as b,
    ):
        if arguments.plot:
            plot.check_plot(arguments.plot, a.files.paths + b.files.paths)
        comparison = compare_models(a, b, thread_count(arguments.threads))
    if arguments.json:
        print_json(comparison)
    else:
        _print_comparison(comparison)
    if arguments.plot:
        if not comparison.tensors:
            raise BadValueError("The models have no tensor in common, so there is nothing to plot.")
        plot.write_plot(comparison, arguments.plot)


def _print_comparison(comparison: Comparison) -> None:
    different = [t for t in comparison.tensors if t.max_error or t.not_finite]
    rows = [
        [
            full_name(t.name, t.section),
            shape_text(t.shape),
            f"{t.original_qtype.name}>{t.qtype.name}",
            f"{t.relative_rmse:.5f}",
            f"{t.max_error:.3g}",
            str(t.not_finite or ""),
        ]
        for t in different
    ]
    heads = ["tensor", "shape", "type", "rel. RMSE", "max error", "not finite"]
    print_table(heads, rows, right=",".join(heads[3:]))
    problems = [[name, "missing from the second model"] for name in comparison.only_in_original]
    problems += [[name, "missing from the first model"] for name in comparison.only_in_quantized]
    problems += [
        [m.name, f"shape {shape_text(m.original_shape)} against {shape_text(m.shape)}"]
        for m in comparison.shape_mismatches
    ]
    if problems:
        print()
        print_table(["tensor", "not compared"], problems)
    print(f"\n{printable(comparison.original)} against {printable(comparison.quantized)}")
    print(
        f"{len(different)} tensors differ, with relative RMSE {comparison.relative_rmse:.5f}; "
        f"{len(comparison.tensors) - len(different)} are equal; {len(problems)} were not compared"
    )
