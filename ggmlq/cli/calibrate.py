"""`ggmlq calibrate`."""

import argparse
import sys

from ..api.calibrate_model import CalibrationReport, calibrate_model
from ..errors import printable
from .arguments import running_keywords
from .progress import progress_bars
from .streams import print_remarks
from .tables import print_json, size_text


def run(arguments: argparse.Namespace) -> None:
    with progress_bars(sys.stderr.isatty() and not arguments.quiet):
        report = calibrate_model(
            arguments.source, arguments.destination, **running_keywords(arguments)
        )
    if arguments.json:
        print_json(report)
    elif not arguments.quiet:
        _print_report(report)
    print_remarks(() if arguments.quiet else report.notices, report.warnings)


def _print_report(report: CalibrationReport) -> None:
    texts = printable(", ".join(report.texts)) or "the model's own text"
    print(f"ran       {report.tokens:,} tokens of {texts}")
    print(
        f"measured  the importance of {report.matrices} matrices, the correlations of "
        f"{report.correlations} and the sensitivity of {report.sensitivities}"
    )
    print(f"wrote     {printable(report.destination)} ({size_text(report.nbytes)})")
    print(f"time      {report.seconds:.0f} s")
