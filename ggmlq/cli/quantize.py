"""`ggmlq quantize`."""

import argparse
import re
import sys

from ..api.quantize_file import quantize_file
from ..planning.targets import is_named_target
from .arguments import thread_count
from .progress import progress_bars
from .report_text import print_report
from .streams import print_remarks
from .tables import print_json


def run(arguments: argparse.Namespace) -> None:
    source, destination, target, threads = _positionals(arguments)
    keywords = vars(arguments).copy()
    for name in ("positionals", "usage_error", "json", "quiet", "verbose", "max_buffer_size"):
        del keywords[name]
    keywords["threads"] = thread_count(arguments.threads if threads is None else threads)
    keywords["feedback"] = not keywords.pop("no_feedback")
    keywords["estimate_importance"] = not keywords.pop("no_estimate_importance")
    keywords["prune_layers"] = arguments.prune_layers and ",".join(arguments.prune_layers)
    with progress_bars(sys.stderr.isatty() and not arguments.quiet) as progress:
        report = quantize_file(source, destination, target, progress=progress, **keywords)
    try:
        if arguments.json:
            print_json(report)
        elif not arguments.quiet:
            print_report(report, verbose=arguments.verbose)
    finally:  # they matter even if nobody reads the report
        print_remarks(() if arguments.quiet else report.notices, report.warnings)


def _positionals(arguments: argparse.Namespace) -> tuple[str, str | None, str, int | None]:
    """SOURCE [DESTINATION] TARGET [THREADS], as llama-quantize reads them."""
    words: list[str] = list(arguments.positionals)

    def is_target(word: str) -> bool:
        return is_named_target(word) or word.lower().endswith((".toml", ".json"))

    threads = None
    ends_in_number = len(words) > 2 and re.fullmatch(r"-?[0-9]{1,9}", words[-1])
    if ends_in_number and (len(words) == 4 or is_target(words[1])):
        threads = int(words.pop())
    if len(words) == 2 and not words[1].lower().endswith((".gguf", ".bin")):
        return words[0], None, words[1], threads
    if len(words) > 3 and all(map(is_target, words[2:])):
        arguments.usage_error("quantize takes one TARGET; for several, use `ggmlq release`")
    if len(words) != 3:
        arguments.usage_error(
            "expected SOURCE, DESTINATION and TARGET, such as: in.gguf out.gguf q4_k_m"
        )
    return words[0], words[1], words[2], threads
