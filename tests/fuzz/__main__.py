"""Coverage-guided fuzzing with atheris: python -m tests.fuzz PARSER [libFuzzer's flags].

For example `python -m tests.fuzz gguf -max_total_time=600`. A crash, a hang or a large allocation
stops the run, and its input is saved in the current folder.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ggmlq", "tomllib"]):
    import tomllib  # noqa: F401

    import ggmlq.inspecting  # noqa: F401

    from .targets import PARSERS, Workbench

LIMITS = ["-max_len=8192", "-timeout=60", "-rss_limit_mb=1024", "-print_final_stats=1"]


def main(parser="", *flags):
    if parser not in PARSERS:
        sys.exit(f"{__doc__}\nPARSER is one of: {', '.join(PARSERS)}")
    with tempfile.TemporaryDirectory(prefix="ggmlq-fuzz-") as folder:
        bench, corpus = Workbench(folder), Path(folder, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(bench.seeds(parser)):
            (corpus / str(number)).write_bytes(seed)

        def test_one_input(data):
            bench.run(parser, data)

        atheris.Setup([sys.argv[0], *LIMITS, *flags, str(corpus)], test_one_input)
        atheris.Fuzz()


main(*sys.argv[1:])
