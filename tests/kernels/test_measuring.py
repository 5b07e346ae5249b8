"""Encoding and measuring in one call says what the separate calls say."""

import numpy as np
import pytest

from ggmlq import GgmlqError, QType, quantize_array
from ggmlq.kernels.codec import Conversion, measured
from ggmlq.kernels.pieces import Piece

from .samples import ENCODABLE, bell, corner_cases, name_of, skewed_importance


def stored(x, source):
    data = x.astype(np.float64) if source is QType.F64 else quantize_array(x, source)
    return data.reshape(-1).view(np.uint8)


@pytest.mark.parametrize("target", ENCODABLE, ids=name_of)
def test_the_same_blocks_sums_and_counts(target):
    columns = 768 if target.block_size > 32 else 416  # so that the last tile is cut short
    x = corner_cases().ravel()[: 23 * columns].reshape(-1, columns)
    importance = skewed_importance(columns)[None] / np.float32(2**26)
    for source in {QType.F32, QType.F16, QType.BF16, QType.F64, QType.Q8_0} - {target}:
        for weights in (None, importance):
            conversion = Conversion(x.shape, source, target, weights, effort=0)
            data, piece = stored(x, source), Piece(0, x.size)
            expected = measured(data, source, conversion.convert(data, piece), target)
            found = conversion.convert_and_measure(data, piece)
            assert found.data.tobytes() == expected.data.tobytes()
            assert (found.difference, found.histogram) == (expected.difference, expected.histogram)


@pytest.mark.parametrize("target", [QType.Q8_0, QType.Q4_K, QType.IQ4_NL], ids=name_of)
def test_weights_too_small_for_float32_sums_are_measured(target):
    x = bell(3) * np.float32([[1e-30], [0], [1e-20]])
    data = stored(x, QType.F32)
    found = Conversion(x.shape, QType.F32, target).convert_and_measure(data, Piece(0, x.size))
    assert found.difference.signal == pytest.approx((x.astype(np.float64) ** 2).sum(), 1e-9, 0)
    assert found.difference.relative_rmse == pytest.approx(1)


@pytest.mark.parametrize("target", [QType.Q8_0, QType.Q4_K, QType.IQ2_XS], ids=name_of)
def test_the_first_refused_weight_is_named(target):
    x = bell(40)
    x[21, 300] = x[22, 5] = np.nan
    conversion = Conversion(x.shape, QType.F32, target)
    with pytest.raises(GgmlqError, match=r"NaN at index \(21, 300\)"):
        conversion.convert_and_measure(stored(x, QType.F32), Piece(0, x.size))
