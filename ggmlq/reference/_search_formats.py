"""What the searches know of each format, and what a fit hands on to rounding and packing."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ..qtype import QType
from ._decoding import IQ4_LEVELS
from ._layouts import Fields
from ._search_tools import F16_MAX, Array, Ladder


class Kind(Enum):
    SYMMETRIC = auto()  # y = scale * level
    AFFINE = auto()  # y = scale * level + offset
    CODEBOOK = auto()  # y = scale * level, with a group's levels from a codebook


class SearchedFormat(NamedTuple):
    kind: Kind
    span: int  # weights to a sub-block
    multipliers: Ladder | None = None  # None where each sub-block is a block, with its own d
    levels: Array = np.empty(0)  # ascending; a codebook has none
    largest_d: float = F16_MAX


class Fit(NamedTuple):
    """A fit's result: each sub-block's grid, and the fields that store it."""

    fields: Fields
    scale: Array
    offset: Array | float = 0.0
    on_grid: Array | bool = False  # for each block: its weights already lay on these grids


_IQ1_LARGEST_D = 3880.0  # GPU kernels form 1.125 * d * 15 in fp16
_ODD_TO_15, _ODD_TO_31 = Ladder(1, 15, step=2), Ladder(1, 31, step=2)

SEARCHED_FORMATS = {
    QType.Q4_0: SearchedFormat(Kind.SYMMETRIC, 32, levels=np.arange(-8, 8)),
    QType.Q5_0: SearchedFormat(Kind.SYMMETRIC, 32, levels=np.arange(-16, 16)),
    QType.Q3_K: SearchedFormat(Kind.SYMMETRIC, 16, Ladder(-32, 31), np.arange(-4, 4)),
    QType.Q6_K: SearchedFormat(Kind.SYMMETRIC, 16, Ladder(-128, 127), np.arange(-32, 32)),
    QType.IQ4_NL: SearchedFormat(Kind.SYMMETRIC, 32, levels=IQ4_LEVELS),
    QType.IQ4_XS: SearchedFormat(Kind.SYMMETRIC, 32, Ladder(-32, 31), IQ4_LEVELS),
    QType.Q4_1: SearchedFormat(Kind.AFFINE, 32, levels=np.arange(16)),
    QType.Q5_1: SearchedFormat(Kind.AFFINE, 32, levels=np.arange(32)),
    QType.Q2_K: SearchedFormat(Kind.AFFINE, 16, Ladder(0, 15), np.arange(4)),
    QType.Q4_K: SearchedFormat(Kind.AFFINE, 32, Ladder(0, 63), np.arange(16)),
    QType.Q5_K: SearchedFormat(Kind.AFFINE, 32, Ladder(0, 63), np.arange(32)),
    QType.IQ1_S: SearchedFormat(Kind.CODEBOOK, 32, _ODD_TO_15, largest_d=_IQ1_LARGEST_D),
    QType.IQ1_M: SearchedFormat(Kind.CODEBOOK, 16, _ODD_TO_15, largest_d=_IQ1_LARGEST_D),
    QType.IQ2_XXS: SearchedFormat(Kind.CODEBOOK, 32, _ODD_TO_31),
    QType.IQ2_XS: SearchedFormat(Kind.CODEBOOK, 16, _ODD_TO_31),
    QType.IQ2_S: SearchedFormat(Kind.CODEBOOK, 16, _ODD_TO_31),
    QType.IQ3_XXS: SearchedFormat(Kind.CODEBOOK, 32, _ODD_TO_31),
    QType.IQ3_S: SearchedFormat(Kind.CODEBOOK, 32, _ODD_TO_31),
}
