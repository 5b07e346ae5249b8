"""`ggmlq evaluate`."""

import argparse
import os

from ..errors import printable
from ..evaluation.evaluate_models import EvaluationReport, evaluate_models
from ..inputs import size_text
from ..measuring.texts import EVALUATION_TEXT
from . import plot
from .terminal import counted, print_fields, print_json, print_remarks, print_table, progress_bars

_COLUMNS = {  # each figure's head and format
    "mean_kld": ("mean KLD", ".3g"),
    "mean_kld_error": ("+-", ".2g"),
    "median_kld": ("median", ".3g"),
    "p99_kld": ("99%", ".3g"),
    "mean_cosine": ("mean cosine", ".6f"),
    "min_cosine": ("least", ".6f"),
    "mean_score_change": ("mean score change", ".3g"),
    "max_score_change": ("most", ".3g"),
    "same_order": ("same order", ".1%"),
    "same_top": ("same top", ".1%"),
    "perplexity": ("PPL", ".4g"),
}


def run(arguments: argparse.Namespace) -> None:
    force = arguments.options.pop("force", False)  # only the plot is written
    if arguments.plot:
        named = filter(None, [arguments.original, *arguments.quantized, arguments.text])
        plot.check_plot(arguments.plot, list(named), force)
    with progress_bars(arguments.quiet):
        report = evaluate_models(
            arguments.original,
            arguments.quantized,
            text=arguments.text,
            tokens=arguments.tokens,
            **arguments.options,
        )
    if arguments.json:
        print_json(report)
    else:
        _print_report(report)
    if arguments.plot:
        plot.write_divergence_plot(report, arguments.plot, force)
    print_remarks(() if arguments.quiet else report.notices, report.warnings)


def _short_names(paths: list[str]) -> list[str]:
    names = [os.path.basename(os.path.normpath(path)).removesuffix(".gguf") for path in paths]
    return names if len(set(names)) == len(names) else paths


def _print_report(report: EvaluationReport) -> None:
    shown = [field for field in _COLUMNS if getattr(report.models[0], field) is not None]
    heads = ["file", "size", *(_COLUMNS[field][0] for field in shown)]
    names = _short_names([model.path for model in report.models])
    rows = [
        [name, size_text(model.nbytes), *(format(getattr(model, f), _COLUMNS[f][1]) for f in shown)]
        for name, model in zip(names, report.models, strict=True)
    ]
    print_table(heads, rows, right=",".join(heads[1:]))
    print()
    original = size_text(report.original_nbytes)
    if report.original_perplexity is not None:
        original += f", perplexity {report.original_perplexity:.4g}"
    scored = counted(report.scored, report.scored_unit)
    text = printable(report.text or EVALUATION_TEXT)
    print_fields(
        f"Against {printable(report.original)}",
        {"original": original, "scored": f"{scored} of {text}"},
    )
