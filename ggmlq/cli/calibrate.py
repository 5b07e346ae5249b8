"""`ggmlq calibrate`."""

import argparse

from ..calibration.calibrate_model import CalibrationReport, calibrate_model
from ..errors import printable
from ..inputs import size_text
from .terminal import counted, print_fields, print_json, print_remarks, progress_bars


def run(arguments: argparse.Namespace) -> None:
    with progress_bars(arguments.quiet):
        report = calibrate_model(
            arguments.source,
            arguments.destination,
            text=arguments.text,
            tokens=arguments.tokens,
            chunk_size=arguments.chunk_size,
            **arguments.options,
        )
    if arguments.json:
        print_json(report)
    elif not arguments.quiet:
        _print_report(report)
    print_remarks(() if arguments.quiet else report.notices, report.warnings)


def _print_report(report: CalibrationReport) -> None:
    texts = printable(", ".join(report.texts)) or "the model's own text"
    print_fields(
        f"Wrote {printable(report.destination)} ({size_text(report.nbytes)})",
        {
            "ran": f"{counted(report.tokens, 'token')} of {texts}, in {report.seconds:.0f} s",
            "measured": f"the importance of {counted(report.matrices, 'tensor')}, the "
            f"correlations of {report.correlations} and the sensitivity of {report.sensitivities}",
            "next": "give it to `ggmlq quantize` with --imatrix",
        },
    )
