"""The searches: fit the scales, then round. Their tuned constants are the kernels' own."""

import numpy as np
from numpy.typing import NDArray

from ..encoding import _kernels
from ..encoding.array_checks import Floats
from ..qtype import QType
from ._decoding import CODEBOOK_UNITS, entries_of
from ._fit_affine import fit_affine
from ._fit_codebook import fit_codebook
from ._fit_exact import with_exact_fits
from ._fit_symmetric import fit_symmetric
from ._layouts import Fields
from ._rounding import nearest_codes
from ._search_formats import SEARCHED_FORMATS, Fit, Kind
from ._search_tools import Weights

_F16_OVERFLOW = 65520.0
_STORED_PLUS_32 = (QType.Q3_K, QType.IQ4_XS)


def fit(x: Floats, qtype: QType, importance: Floats | None, effort: int) -> Fit:
    """`x` has a block to a row. A codebook's fit comes with its entries."""
    searched, tuning = SEARCHED_FORMATS[qtype], _kernels.tuning(qtype)
    emphasis = tuning["emphasis"] if importance is None else tuning["emphasis_with_importance"]
    # Less would vanish from the float32 sums of the codebook kernels.
    least_share = 2.0**-20 if searched.kind is Kind.CODEBOOK else 0
    weights = Weights.of(x, importance, searched.span, emphasis, least_share)
    if searched.kind is Kind.CODEBOOK:
        return fit_codebook(weights, qtype, tuning, effort)
    fit_usually = fit_affine if searched.kind is Kind.AFFINE else fit_symmetric
    usual = fit_usually(weights, searched, tuning["efforts"][effort])
    plain = np.ones(x.shape) if importance is None else importance
    fitted = with_exact_fits(weights.x, plain.reshape(weights.x.shape), searched, usual)
    if qtype in _STORED_PLUS_32:
        fitted.fields["c"] = fitted.fields["c"] + 32
    return fitted


def encode(x: Floats, qtype: QType, importance: Floats | None, effort: int) -> Fields:
    searched, fitted = SEARCHED_FORMATS[qtype], fit(x, qtype, importance, effort)
    fields = dict(fitted.fields)
    if searched.kind is not Kind.CODEBOOK:
        sub_blocks = x.reshape(len(x), -1, searched.span)
        fields["q"] = nearest_codes(sub_blocks, searched.levels, fitted.scale, fitted.offset)
    return {name: values.reshape(len(x), -1) for name, values in fields.items()}


def holds(x: Floats, qtype: QType) -> NDArray[np.bool_]:
    """For each block, whether its weights are within the format's reach."""
    searched = SEARCHED_FORMATS[qtype]
    ladder = searched.multipliers
    if ladder is None and searched.kind is Kind.AFFINE:
        lo, widest = x.min(axis=1), _F16_OVERFLOW * float(searched.levels[-1])
        return np.asarray((np.abs(lo) < _F16_OVERFLOW) & (x.max(axis=1) - lo < widest))
    if ladder is None:
        limit = _F16_OVERFLOW * -float(searched.levels[0])
    elif searched.kind is Kind.AFFINE:
        limit = _F16_OVERFLOW
    elif searched.kind is Kind.SYMMETRIC:
        limit = searched.largest_d * ladder.lowest * float(searched.levels[0])
    else:
        top_level = CODEBOOK_UNITS.get(qtype.name, 1) * float(entries_of(qtype).max())
        limit = searched.largest_d * ladder.highest * top_level
    return np.asarray(np.abs(x).max(axis=1) < np.float32(limit))
