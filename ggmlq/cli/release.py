"""`ggmlq release`."""

import argparse
import os

from ..errors import printable
from ..inputs import size_text
from ..release.release_model import release_model
from ..release.report import ReleaseReport, figures_table
from .terminal import (
    counted,
    print_fields,
    print_json,
    print_remarks,
    print_table,
    print_wrapped,
    progress_bars,
)


def run(arguments: argparse.Namespace) -> None:
    with progress_bars(arguments.quiet):
        report = release_model(
            arguments.source,
            arguments.folder,
            arguments.targets,
            text=arguments.text,
            tokens=arguments.tokens,
            chunk_size=arguments.chunk_size,
            **arguments.options,
        )
    # They come first, so that the last thing printed is what to do next.
    print_remarks(() if arguments.quiet else report.notices, report.warnings)
    if arguments.json:
        print_json(report)
    elif not arguments.quiet:
        _print_report(report)


def _print_report(report: ReleaseReport) -> None:
    size = size_text(sum(file.nbytes for file in report.files))
    best = next(file for file in report.files if file.target == report.recommended)
    kept = [file.target for file in report.files if file.kept]
    fields = {
        "take": os.path.basename(best.paths[0]),
        "projector": os.path.basename(report.projector or ""),
        "card": os.path.basename(report.card),
        "imatrix": os.path.basename(report.imatrix or ""),
        "kept": f"{', '.join(kept)}, from an earlier run" if kept else "",
        "skipped": ", ".join(report.skipped),
        "time": f"{report.seconds:.0f} s",
    }
    title = f"Released {counted(len(report.files), 'file')} in {report.folder} ({size})"
    print_fields(title, {label: text for label, text in fields.items() if text})
    print()
    heads, cells = figures_table(report.files)
    rows = [[file.target, *figures] for file, figures in zip(report.files, cells, strict=True)]
    print_table(["target", *heads], rows, right=",".join(heads))
    if "KLD" in heads:
        print_wrapped("KLD is how far a file's predictions are from the original's: 0 is the same.")
    print("\nTo upload it, with huggingface_hub 1.0 or later, after `hf auth login`:")
    print(printable(report.upload_command))
