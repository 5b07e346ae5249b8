"""`ggmlq verify`."""

import argparse

from ..errors import BadValueError, printable
from ..verification.report import VerificationReport
from ..verification.verify_model import verify_model
from .terminal import print_json, print_wrapped, progress_bars

_MARKS = {
    "same": "ok",
    "different": "DIFFERS",
    "unavoidable": "llama.cpp",
    "unchecked": "unchecked",
}


def run(arguments: argparse.Namespace) -> None:
    with progress_bars(arguments.quiet):
        report = verify_model(
            arguments.source, arguments.file, tokens=arguments.tokens, **arguments.options
        )
    if arguments.json:
        print_json(report)
    else:
        _print_report(report)
    if not report.same:
        raise BadValueError(
            f"{printable(report.file)} is not the model in {printable(report.source)}: it differs "
            f"in its {', '.join(report.subjects('different'))}."
        )


def _print_report(report: VerificationReport) -> None:
    for finding in report.findings:
        print_wrapped(f"{_MARKS[finding.outcome]:<11}{finding.subject}: {finding.detail}", 11)
    if report.same:
        verdict = f"{report.file} is the model in {report.source}"
        if not report.complete:
            unchecked = ", ".join(report.subjects("unchecked"))
            verdict += f", as far as could be checked. Not checked in full: {unchecked}"
        print()
        print_wrapped(f"{verdict}.")
