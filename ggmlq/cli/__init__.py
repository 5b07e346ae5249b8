"""The `ggmlq` command."""

import os
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    # ggmlq uses no BLAS, whose idle threads would otherwise spin while NumPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from .commands import run_command

    return run_command(sys.argv[1:] if argv is None else argv)
