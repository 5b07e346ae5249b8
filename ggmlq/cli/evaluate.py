"""`ggmlq evaluate`."""

import argparse
import os
import sys

from ..api.evaluate_models import EvaluationReport, ModelEvaluation, evaluate_models
from ..errors import printable
from . import plot
from .arguments import running_keywords
from .progress import progress_bars
from .streams import print_remarks
from .tables import print_json, print_table, size_text

_LANGUAGE_HEADS = ["mean KLD", "+-", "median", "99%", "same top", "perplexity"]
_EMBEDDING_HEADS = ["mean cosine", "least"]


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        named = filter(None, [arguments.original, *arguments.quantized, arguments.text])
        plot.check_plot(arguments.plot, [path for path in named if os.path.exists(path)])
    with progress_bars(sys.stderr.isatty() and not arguments.quiet):
        report = evaluate_models(
            arguments.original, arguments.quantized, **running_keywords(arguments)
        )
    if arguments.json:
        print_json(report)
    else:
        _print_report(report)
    if arguments.plot:
        plot.write_divergence_plot(report, arguments.plot)
    print_remarks(() if arguments.quiet else report.notices, report.warnings)


def _figures(model: ModelEvaluation) -> list[str]:
    if model.mean_cosine is not None:
        return [f"{model.mean_cosine:.6f}", f"{model.min_cosine:.6f}"]
    divergences = (model.mean_kld, model.mean_kld_error, model.median_kld, model.p99_kld)
    shown = [f"{value:.5f}" for value in divergences]
    return [*shown, f"{model.same_top:.1%}", f"{model.perplexity:.5g}"]


def _print_report(report: EvaluationReport) -> None:
    embeds = report.original_perplexity is None
    heads = ["file", "size", "bits", *(_EMBEDDING_HEADS if embeds else _LANGUAGE_HEADS)]
    rows = [
        [model.path, size_text(model.nbytes), f"{model.bits_per_weight:.2f}", *_figures(model)]
        for model in report.models
    ]
    print_table(heads, rows, right=",".join(heads[1:]))
    perplexity = "" if embeds else f", perplexity {report.original_perplexity:.5g}"
    print(
        f"\nagainst {printable(report.original)} ({size_text(report.original_nbytes)}{perplexity})"
    )
    text = printable(report.text or "the original's own text")
    print(f"on {report.scored:,} {'passages' if embeds else 'tokens'} of {text}")
