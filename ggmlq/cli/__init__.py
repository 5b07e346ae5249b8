"""The `ggmlq` command."""

import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from ..errors import GgmlqError, option_spelling
from .arguments import as_flag, parse_arguments
from .terminal import give_up_on, prepare_streams, say


def main(argv: Sequence[str] | None = None) -> int:
    # ggmlq uses no BLAS, whose idle threads would otherwise spin while NumPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    prepare_streams()
    spelling = option_spelling.set(as_flag)
    try:
        command, arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
        _load(command).run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        say("interrupted")
        return 130
    except BrokenPipeError:  # as in `ggmlq inspect model | head`
        give_up_on(sys.stdout)
        return 1
    except (GgmlqError, OSError, MemoryError) as error:
        say("error", _describe(error))
        try:
            sys.stdout.flush()
        except OSError:  # which may be the error itself, as on a full disk
            give_up_on(sys.stdout)
        return 1
    finally:
        option_spelling.reset(spelling)
    return 0


def _load(command: str) -> ModuleType:
    """Modules live until exit, so searching them for garbage would be a tenth of a small job."""
    gc.disable()
    try:
        return import_module(f".{command}", __name__)
    finally:
        gc.freeze()
        gc.enable()


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error) or "out of memory."
