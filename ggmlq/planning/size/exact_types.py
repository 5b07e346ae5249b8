"""Weights that already lie on a grid need no larger type than the smallest that holds them."""

from collections.abc import Callable, Iterable

import numpy as np

from ...encoding.array_checks import Floats
from ...errors import BadValueError
from ...qtype import QType

# Too poor for other weights, or beaten there by a K-quant of their size.
ONLY_IF_EXACT = (QType.TQ1_0, QType.Q4_0, QType.IQ4_NL, QType.Q4_1, QType.Q5_0, QType.Q5_1)

_RUN, _MOST_RUNS = 32, 256
_MOST_DISTINCT = 0.95  # of a run's weights; ordinary ones in bfloat16 have 0.98
# Relative errors: from rounding scales to fp16, and weights to bfloat16.
_FP16_ERROR, _BFLOAT16_ERROR = 6e-4, 2.5e-3


def smallest_exact_type(
    sample: Floats, types: Iterable[QType], error_of: Callable[[QType], float]
) -> QType | None:
    """`error_of` gives a type's relative error on the sample, with every weight counting alike."""
    is_bfloat16 = not (sample.view(np.uint32) & 0xFFFF).any()
    for qtype in sorted(types, key=lambda qtype: qtype.bits_per_weight):
        try:
            if error_of(qtype) <= (_BFLOAT16_ERROR if is_bfloat16 else _FP16_ERROR):
                return qtype
        except BadValueError:  # too large for this type
            continue
    return None


def repeats_itself(sample: Floats) -> bool:
    """A quick look, which spares ordinary weights the trials."""
    runs = sample[: sample.size // _RUN * _RUN].reshape(-1, _RUN)
    if len(runs) == 0:
        return False
    ordered = np.sort(runs[:: max(len(runs) // _MOST_RUNS, 1)])
    return bool((ordered[:, 1:] != ordered[:, :-1]).mean() < _MOST_DISTINCT)
