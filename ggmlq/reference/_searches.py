"""Each searched format's grid and trials, which are those of `csrc/formats`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..encoding.array_checks import Floats
from ..qtype import CODEBOOKS, QType
from ._affine import AffineEffort, search_affine
from ._codebook_search import IQ1_LARGEST_D, CodebookEffort, search_codebook
from ._decoding import CODEBOOK_UNITS, IQ4_LEVELS, entries_of
from ._layouts import Fields
from ._search_tools import F16_MAX, Array, Ladder, Weights
from ._symmetric import SymmetricEffort, search_symmetric

_F16_OVERFLOW = 65520.0
_SUB_BLOCKS_OF_16 = ("Q2_K", "Q3_K", "Q6_K", "IQ1_M", "IQ2_XS", "IQ2_S")
# levels, multipliers
_SYMMETRIC: dict[str, tuple[Array, Ladder | None]] = {
    "Q4_0": (np.arange(-8, 8), None),
    "Q5_0": (np.arange(-16, 16), None),
    "Q3_K": (np.arange(-4, 4), Ladder(-32, 31)),
    "Q6_K": (np.arange(-32, 32), Ladder(-128, 127)),
    "IQ4_NL": (IQ4_LEVELS, None),
    "IQ4_XS": (IQ4_LEVELS, Ladder(-32, 31)),
}
# top code, multipliers
_AFFINE = {
    "Q4_1": (15, None),
    "Q5_1": (31, None),
    "Q2_K": (3, Ladder(0, 15)),
    "Q4_K": (15, Ladder(0, 63)),
    "Q5_K": (31, Ladder(0, 63)),
}
# A codebook's first scale, per RMS and per peak.
_GUESSES = {
    "IQ1": (1.12, 0),
    "IQ2": (0.02, 0.012),
    "IQ3_XXS": (0.0072, 0.0127),
    "IQ3_S": (0.03, 0.056),
}
# The emphasis without and with importance, then the fast, normal and best efforts.
_TRIALS: dict[str, tuple[Any, ...]] = {
    "Q4_0": (
        (0.3, 0.05),
        SymmetricEffort((2, -8, -0.8), (1, 7, 0), 0, (0, 0, 0), 0),
        SymmetricEffort((7, -7.2, -0.5), (2, 6.4, 0.8), 1, (0, 0, 0), 0),
        SymmetricEffort((28, -6, -0.2), (16, 5.5, 0.2), 2, (0, 0, 0), 0),
    ),
    "Q5_0": (
        (0.3, 0.05),
        SymmetricEffort((3, -15, -0.95), (0, 0, 0), 0, (0, 0, 0), 0),
        SymmetricEffort((9, -13, -0.65), (1, 15.2, 0), 0, (0, 0, 0), 0),
        SymmetricEffort((32, -11.6, -0.22), (12, 12.6, 0.3), 2, (0, 0, 0), 0),
    ),
    "Q3_K": (
        (0.8, 0.05),
        SymmetricEffort((3, -3.9, -0.6), (1, 3.2, 0), 0, (1, -32, 0), 0),
        SymmetricEffort((6, -3.5, -0.5), (3, 2.9, 0.7), 1, (4, -32.7, 0.9), 2),
        SymmetricEffort((16, -2.8, -0.24), (10, 2.4, 0.3), 2, (16, -33, 0.3), 3),
    ),
    "Q6_K": (
        (2, 0.1),
        SymmetricEffort((3, -31, -0.75), (0, 0, 0), 0, (1, -128, 0), 0),
        SymmetricEffort((10, -27, -0.65), (0, 0, 0), 0, (4, -128, 1), 0),
        SymmetricEffort((40, -22, -0.28), (4, 29.5, 0.6), 1, (16, -128, 0.6), 3),
    ),
    "IQ4": (
        (0.3, 0.1),
        SymmetricEffort((4, -108, -10), (3, 104, 12), 0, (1, -32, 0), 0),
        SymmetricEffort((8, -100, -6.5), (6, 96, 7.5), 2, (6, -32, 0.5), 2),
        SymmetricEffort((48, -78, -1.8), (40, 76, 2), 2, (32, -33, 0.2), 4),
    ),
    "Q4_1": (
        (0.3, 0.05),
        AffineEffort((2, 14.2, 1.4), (2, -0.23, 0.46), 1, (0, 0, 0), 0),
        AffineEffort((5, 13.2, 0.85), (3, -0.33, 0.33), 1, (0, 0, 0), 0),
        AffineEffort((17, 11.8, 0.35), (7, -0.66, 0.22), 2, (0, 0, 0), 0),
    ),
    "Q5_1": (
        (0.3, 0.05),
        AffineEffort((2, 29.7, 1.5), (2, -0.23, 0.46), 1, (0, 0, 0), 0),
        AffineEffort((5, 27.6, 1), (3, -0.33, 0.33), 0, (0, 0, 0), 0),
        AffineEffort((23, 25.4, 0.35), (5, -0.44, 0.22), 2, (0, 0, 0), 0),
    ),
    "Q2_K": (
        (1, 0.1),
        AffineEffort((1, 3.4, 0), (2, -0.22, 0.44), 0, (1, -0.2, 0), 0),
        AffineEffort((2, 2.9, 1.1), (2, -0.23, 0.46), 1, (3, -0.4, 0.5), 0),
        AffineEffort((9, 2.2, 0.35), (5, -0.5, 0.25), 2, (10, -1, 0.3), 10),
    ),
    "Q4_K": (
        (0.4, 0.1),
        AffineEffort((2, 14.2, 1.3), (2, -0.22, 0.44), 0, (1, 0, 0), 0),
        AffineEffort((3, 13.9, 1), (3, -0.31, 0.31), 0, (2, 0, 1), 2),
        AffineEffort((15, 12.2, 0.36), (7, -0.66, 0.22), 2, (16, -0.5, 0.3), 10),
    ),
    "Q5_K": (
        (0.5, 0.1),
        AffineEffort((1, 30.6, 0), (3, -0.33, 0.33), 0, (1, 0.3, 0), 0),
        AffineEffort((3, 28.7, 1.25), (2, -0.23, 0.46), 0, (2, 0, 1), 2),
        AffineEffort((19, 26, 0.37), (5, -0.44, 0.22), 2, (16, -0.5, 0.3), 10),
    ),
    "IQ1_S": (
        (0.5, 0.1),
        CodebookEffort((1, 0.95, 0), 0, (4, 15, 0.5), 1),
        CodebookEffort((2, 0.8, 0.25), 0, (8, 13.5, 0.5), 1),
        CodebookEffort((3, 0.7, 0.2), 1, (16, 12, 0.3), 2),
    ),
    "IQ1_M": (
        (0.5, 0.1),
        CodebookEffort((1, 0.95, 0), 0, (4, 15, 0.5), 1),
        CodebookEffort((2, 0.8, 0.25), 0, (8, 13.5, 0.5), 2),
        CodebookEffort((5, 0.6, 0.17), 1, (16, 12, 0.3), 3),
    ),
    "IQ2": (
        (0.5, 0.1),
        CodebookEffort((2, 0.77, 0.24), 0, (4, 28, 2), 1),
        CodebookEffort((4, 0.64, 0.18), 0, (8, 26, 1.4), 2),
        CodebookEffort((12, 0.5, 0.08), 1, (24, 22, 0.6), 5),
    ),
    "IQ3": (
        (0.5, 0.1),
        CodebookEffort((1, 0.91, 0), 0, (4, 28, 1.4), 1),
        CodebookEffort((3, 0.82, 0.14), 0, (8, 26, 1), 2),
        CodebookEffort((10, 0.64, 0.07), 1, (24, 23, 0.5), 5),
    ),
}


def _for_family(table: dict[str, Any], qtype: QType) -> Any:
    return table.get(qtype.name) or table[qtype.name[:3]]


def encode(x: Floats, qtype: QType, importance: Floats | None, effort: int) -> Fields:
    emphasis, *efforts = _for_family(_TRIALS, qtype)
    weights = Weights.of(x, importance, 16 if qtype.name in _SUB_BLOCKS_OF_16 else 32, emphasis)
    if qtype in CODEBOOKS:
        fields = search_codebook(weights, qtype, _for_family(_GUESSES, qtype), efforts[effort])
    elif qtype.name in _AFFINE:
        fields = search_affine(weights, *_AFFINE[qtype.name], efforts[effort])
    else:
        fields = search_symmetric(weights, *_SYMMETRIC[qtype.name], efforts[effort])
    if qtype in (QType.Q3_K, QType.IQ4_XS):
        fields["c"] = fields["c"] + 32
    return {name: values.reshape(len(x), -1) for name, values in fields.items()}


def holds(x: Floats, qtype: QType) -> NDArray[np.bool_]:
    """For each block, whether its weights are within the format's reach."""
    if qtype in (QType.Q4_1, QType.Q5_1):
        lo, widest = x.min(axis=1), _F16_OVERFLOW * _AFFINE[qtype.name][0]
        return np.asarray((np.abs(lo) < _F16_OVERFLOW) & (x.max(axis=1) - lo < widest))
    if qtype.name in _AFFINE:
        limit = _F16_OVERFLOW
    elif qtype in CODEBOOKS:
        largest_scale = IQ1_LARGEST_D * 15 if qtype.name.startswith("IQ1") else F16_MAX * 31
        limit = largest_scale * CODEBOOK_UNITS.get(qtype.name, 1) * float(entries_of(qtype).max())
    else:
        levels, ladder = _SYMMETRIC[qtype.name]
        limit = float(levels[0]) * (F16_MAX * ladder.lowest if ladder else -_F16_OVERFLOW)
    return np.asarray(np.abs(x).max(axis=1) < np.float32(limit))
