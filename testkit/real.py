"""Real models, texts and importance matrices, built on first use.

    python -m testkit.real [NAME...]

They are kept in the folder that GGMLQ_MODELS names, by default ~/.cache/ggmlq.
"""

import argparse
from pathlib import Path

from .cache import cached
from .peers import UnavailableError, run


def real_file(name: str) -> Path:
    """A model or text of `testkit.models`."""

    def build(path: Path) -> None:
        try:
            from .models import BUILDERS
        except ImportError as error:
            raise UnavailableError(f"{name} needs the bench extra: {error}") from error
        BUILDERS[name](path)

    return cached(name, build)


def real_imatrix(model: str) -> Path:
    def build(path: Path) -> None:
        inputs = ("-m", real_file(model), "-f", real_file("calibration.txt"))
        size = ("-c", 512, "-b", 512, "--chunks", 16)
        run("llama-imatrix", *inputs, "-o", path, *size, "-t", 1, "--no-ppl")

    return cached(model.replace(".gguf", ".imatrix.gguf"), build)


def main() -> None:
    from .models import BUILDERS

    parser = argparse.ArgumentParser(description="Build real models and texts for testing.")
    parser.add_argument("names", metavar="NAME", nargs="*", help=", ".join(BUILDERS))
    names = parser.parse_args().names or list(BUILDERS)
    if unknown := [name for name in names if name not in BUILDERS]:
        parser.error(f"unknown: {', '.join(unknown)} (choose from {', '.join(BUILDERS)})")
    for name in names:
        print(real_file(name))


if __name__ == "__main__":
    main()
