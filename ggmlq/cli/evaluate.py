"""`ggmlq evaluate`."""

import argparse
import os
import sys

from ..api.evaluate_models import EvaluationReport, ModelEvaluation, evaluate_models
from ..errors import printable
from ..parsing.byte_sizes import size_text
from . import plot
from .arguments import running_keywords
from .progress import progress_bars
from .streams import print_remarks
from .tables import counted, print_fields, print_json, print_table

_LANGUAGE_HEADS = ["mean KLD", "+-", "median", "99%", "same top", "PPL"]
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
    return [
        f"{model.mean_kld:.3g}",
        f"{model.mean_kld_error:.2g}",
        f"{model.median_kld:.3g}",
        f"{model.p99_kld:.3g}",
        f"{model.same_top:.1%}",
        f"{model.perplexity:.4g}",
    ]


def _short_names(paths: list[str]) -> list[str]:
    names = [os.path.basename(os.path.normpath(path)).removesuffix(".gguf") for path in paths]
    return names if len(set(names)) == len(names) else paths


def _print_report(report: EvaluationReport) -> None:
    embeds = report.original_perplexity is None
    heads = ["file", "size", *(_EMBEDDING_HEADS if embeds else _LANGUAGE_HEADS)]
    names = _short_names([model.path for model in report.models])
    rows = [
        [name, size_text(model.nbytes), *_figures(model)]
        for name, model in zip(names, report.models, strict=True)
    ]
    print_table(heads, rows, right=",".join(heads[1:]))
    print()
    original = size_text(report.original_nbytes)
    if not embeds:
        original += f", perplexity {report.original_perplexity:.4g}"
    scored = counted(report.scored, "passage" if embeds else "token")
    text = printable(report.text or "the original's own text")
    print_fields(
        f"Against {printable(report.original)}",
        {"original": original, "scored": f"{scored} of {text}"},
    )
