"""Choosing the instruction set."""

import os
from functools import cache

from ..errors import BadValueError, quoted
from . import _kernels


@cache
def backend() -> _kernels.Backend:
    """The fastest that this CPU runs, unless GGMLQ_ISA names another."""
    available = {kernels.name: kernels for kernels in _kernels.backends()}
    wanted = os.environ.get("GGMLQ_ISA", "").strip().lower() or next(iter(available))
    if wanted not in available:
        raise BadValueError(
            f"GGMLQ_ISA is {quoted(wanted)}, but this CPU runs only {' and '.join(available)}."
        )
    return available[wanted]
