"""The attention that calibration runs a model with."""

import numpy as np
import pytest

from ggmlq.kernels import _kernels


def arrays(heads=6, cached_heads=2, key_width=24, value_width=16, cells=40):
    """Queries, keys, values and a mask, for two sequences of three tokens."""
    normal = np.random.default_rng(0).standard_normal
    queries = normal((2, heads, 3, key_width), np.float32).swapaxes(1, 2)
    keys, values = (normal((2, cells, cached_heads, width)) for width in (key_width, value_width))
    mask = np.zeros((2, 3, cells), np.float16)
    mask[0, 0, 1:] = mask[0, 1, 19:] = mask[1, 0, :17] = mask[1, 1, 3:30] = -np.inf
    return queries, keys.astype(np.float16), values.astype(np.float16), mask


def attended(queries, keys, values, mask, scale=0.3):
    """Every back end gives the same bits."""
    results = []
    for backend in _kernels.backends():
        results.append(outputs := np.full((*queries.shape[:3], values.shape[3]), 7, np.float32))
        halves = (array.view(np.uint16) for array in (keys, values, mask))
        _kernels.attend(backend, queries, *halves, scale, outputs)
        np.testing.assert_array_equal(outputs, results[0])
    return outputs


@pytest.mark.parametrize("shape", [{}, {"cached_heads": 6}, {"cached_heads": 1, "key_width": 8}])
@pytest.mark.parametrize("scale", [0.3, 30])
def test_it_agrees_with_numpy(shape, scale):
    queries, keys, values, mask = arrays(**shape)
    k, v = (np.repeat(x.astype(np.float64), 6 // keys.shape[2], axis=2) for x in (keys, values))
    scores = scale * np.einsum("sthw,schw->sthc", queries, k) + mask[:, :, None]
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    exact = np.einsum("sthc,schw->sthw", weights / weights.sum(axis=3, keepdims=True), v)
    assert attended(queries, keys, values, mask, scale) == pytest.approx(exact, abs=1e-5 * scale)


def test_a_nan_shows_and_a_token_that_sees_nothing_gets_zeros():
    queries, keys, values, mask = arrays()
    expected = attended(queries, keys, values, mask)
    queries[1, 2, 4, 0] = expected[1, 2, 4] = np.nan
    mask[0, 2], expected[0, 2] = -np.inf, 0
    np.testing.assert_array_equal(attended(queries, keys, values, mask), expected)


@pytest.mark.parametrize("shape", [{"cached_heads": 4}, {"key_width": 12}, {"cells": 36}])
def test_shapes_that_do_not_fit(shape):
    with pytest.raises(ValueError, match="do not fit"):
        attended(*arrays(**shape))
