"""The 16-bit matrix product that calibration runs a model with."""

import numpy as np
import pytest

from ggmlq import QType, dequantize_array, quantize_array
from ggmlq.kernels import _kernels
from ggmlq.measuring.own_kernels import unknown_steps

from .samples import bell

every_backend = pytest.mark.parametrize("backend", _kernels.backends(), ids=lambda b: b.name)


def applied(backend, weights, inputs, qtype=QType.F32):
    outputs = np.full((len(inputs), len(weights)), 7, np.float32)
    stored = quantize_array(weights, qtype) if qtype != QType.F32 else weights
    steps, again = unknown_steps(*weights.shape), np.empty_like(outputs)
    for out in (outputs, again):
        _kernels.apply_linear(backend, stored.view(np.uint8), qtype, steps, inputs, out)
    assert steps.all() and np.array_equal(outputs, again, equal_nan=True)
    return outputs


@every_backend
@pytest.mark.parametrize("qtype", [QType.F32, QType.F16, QType.BF16])
@pytest.mark.parametrize("shape", [(3, 9, 32), (37, 67, 576), (8, 33, 4192)])
@pytest.mark.parametrize(("outlier", "ceiling"), [(1, 1e-3), (1000, 1.5e-3)])
def test_the_error(backend, qtype, shape, outlier, ceiling):
    """Rounding the inputs to BF16, as llama.cpp does, gives 1.7e-3."""
    tokens, rows, columns = shape
    weights = dequantize_array(quantize_array(bell(rows, columns), qtype), qtype)
    inputs = bell(tokens, columns, 1) * np.geomspace(1e-8, 1e8, tokens, dtype=np.float32)[:, None]
    inputs[:, 5] *= outlier  # as real models' inputs have
    exact = inputs.astype(np.float64) @ weights.T
    errors = applied(backend, weights, inputs, qtype) - exact
    assert (np.linalg.norm(errors, axis=1) < ceiling * np.linalg.norm(exact, axis=1)).all()


@every_backend
def test_the_largest_sums_do_not_overflow(backend):
    flat, peaked = np.ones(2048, np.float32), np.eye(1, 2048, dtype=np.float32)[0]
    rows = np.stack([flat, -flat, peaked, -peaked, 0 * flat])
    assert applied(backend, rows, rows) == pytest.approx(rows @ rows.T, rel=1e-3)


@every_backend
@pytest.mark.parametrize("bad", [np.nan, np.inf, -3e38])
def test_a_bad_value_spoils_only_its_own_outputs(backend, bad):
    weights, inputs = bell(5, 64), bell(6, 64, 1)
    expected = applied(backend, weights, inputs)
    weights[2, 9] = inputs[4, 60] = bad
    expected[:, 2] = expected[4] = np.nan
    np.testing.assert_array_equal(applied(backend, weights, inputs), expected)


def test_threads_can_share_the_rows():
    backend, weights, inputs = _kernels.backends()[0], bell(41, 64), bell(6, 64, 1)
    outputs = np.empty((6, 41), np.float32)
    for share in (slice(40, 41), slice(17, 40), slice(17, 17), slice(17)):
        stored, steps = weights.view(np.uint8)[share], unknown_steps(41, 64)[share]
        _kernels.apply_linear(backend, stored, QType.F32, steps, inputs, outputs[:, share])
    assert np.array_equal(outputs, applied(backend, weights, inputs))


@pytest.mark.parametrize("columns", [(48, 48), (32, 64), (0, 0)])
def test_shapes_that_do_not_fit(columns):
    weights, inputs = (np.ones((4, count), np.float32) for count in columns)
    with pytest.raises(ValueError, match="do not fit"):
        applied(_kernels.backends()[0], weights, inputs)
