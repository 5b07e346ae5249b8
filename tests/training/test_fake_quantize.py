"""`fake_quantize_array` against DeepSpeed, Paddle, the reference and its own definition."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ggmlq import (
    GgmlqError,
    QType,
    Uniform,
    dequantize_array,
    fake_quantize_array,
    quantize_array,
    reference,
)
from ggmlq.kernels import _kernels, uniform
from ggmlq.reference._uniform import _noise

ORACLES = dict(np.load(Path(__file__).with_name("oracles.npz")))
ROUNDED = [
    {"bits": bits, "grid": grid, "rounding": rounding}
    for bits, grid in ((2, "symmetric"), (8, "symmetric"), (4, "full"), (16, "asymmetric"))
    for rounding in ("nearest", "nearest_away", "stochastic")
]
BY_MEAN = [{"bits": 1}, {"bits": 2, "grid": "ternary"}]


def weights(*shape):
    return np.random.default_rng(0).standard_t(5, shape).astype(np.float32)


def test_deepspeeds_grids():
    cases = [name for name in ORACLES if name.startswith("grid ")]
    assert len(cases) == 16
    for name in cases:
        _, grid, bits, groups = name.split()
        ours = fake_quantize_array(
            ORACLES["weights"], Uniform(int(bits), grid=grid, groups=int(groups))
        )
        np.testing.assert_allclose(ours, ORACLES[name], rtol=1e-6 * (int(bits) < 3), err_msg=name)


def test_paddles_grids():
    for bits in (2, 4, 8):
        for name, groups in (("rows", None), ("tensor", 1)):
            ours = fake_quantize_array(ORACLES["weights"], Uniform(bits, groups=groups))
            np.testing.assert_array_equal(ours, ORACLES[f"paddle {name} {bits}"])
    away = fake_quantize_array(ORACLES["ties"], Uniform(4, rounding="nearest_away"))
    np.testing.assert_array_equal(away, ORACLES["paddle ties"])
    assert fake_quantize_array(ORACLES["ties"], Uniform(4)).tolist() == [[7, 0, 2, 2, 0, -2, -4, 0]]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("shape", [(), (0, 5), (19, 3), (11, 32), (2, 3, 1101)])
def test_every_back_end_gives_the_references_bits(shape, dtype, monkeypatch):
    x = weights(*shape)
    if shape == (11, 32):
        x[0], x[1], x[2], x[3] = 0, -0.0, 3, x[3] * 1e-41
        x[4], x[5] = 1000 + x[4] / 1000, np.clip(x[5] * 3e4, -65504, 6e4)
    x = np.asarray(x.astype(dtype))
    for settings in ROUNDED + BY_MEAN:
        scheme, results = Uniform(**settings), []
        for backend in _kernels.backends():
            monkeypatch.setattr(uniform, "backend", lambda backend=backend: backend)
            results.append(fake_quantize_array(x, scheme, seed=2**40 + 7))
        expected = reference.fake_quantize_array(x, scheme, seed=2**40 + 7)
        assert {(each.shape, each.dtype) for each in results} == {(x.shape, x.dtype)}
        assert results[0].tobytes() == results[-1].tobytes()
        if settings in ROUNDED:
            assert results[0].tobytes() == expected.tobytes(), settings
        else:
            close = max(1e-6, float(ml_dtypes.finfo(dtype).eps))
            np.testing.assert_allclose(results[0].astype("f8"), expected.astype("f8"), close, 2e-45)


@pytest.mark.parametrize("groups", [2, 3001])
@pytest.mark.parametrize("settings", [ROUNDED[5], ROUNDED[9], *BY_MEAN])
def test_pieces_and_threads_change_nothing(settings, groups, monkeypatch):
    monkeypatch.setattr(uniform, "_PART", 1000)
    monkeypatch.setattr(uniform, "_PIECE", 1234)
    x, scheme = weights(6, 3001).T, Uniform(**settings, groups=groups)
    alone = fake_quantize_array(x, scheme, seed=1, threads=1)
    out = np.empty(x.shape, np.float32)
    assert fake_quantize_array(x.astype(">f4"), scheme, seed=1, threads=3, out=out) is out
    assert out.tobytes() == alone.tobytes()
    np.testing.assert_allclose(alone, reference.fake_quantize_array(x, scheme, seed=1), rtol=1e-6)


def test_stochastic_rounding_is_unbiased_and_keeps_what_is_on_the_grid():
    x = np.tile(np.float32([7, 0.25, -2.9, 3, 0.5]), (20000, 1))
    scheme = Uniform(4, rounding="stochastic")
    y = fake_quantize_array(x, scheme, seed=0)
    assert (y[:, [0, 3]] == [7, 3]).all() and (np.abs(y - x) < 1).all()
    assert y.mean(0, np.float64) == pytest.approx(x[0], abs=0.012)
    assert abs(np.corrcoef(y[:, 1], y[:, 4])[0, 1]) < 0.03
    assert not np.array_equal(y, fake_quantize_array(x, scheme, seed=1))
    assert not np.array_equal(fake_quantize_array(x, scheme), fake_quantize_array(x, scheme))


def test_the_noise_is_even_and_unrelated_to_its_neighbours_and_other_seeds():
    count = 1 << 18
    noise, limit = _noise(0, count).astype(np.float64), 4.5 / 12 / count**0.5
    assert np.histogram(noise, 16, (-0.5, 0.5))[0] == pytest.approx(count / 16, rel=0.03)
    others = [np.roll(noise, lag) for lag in (1, 2, 8, 16, 32, 256, 4096)]
    others += [_noise(seed, count) for seed in (1, 2, 1 << 32)]
    assert max(abs((noise * other).mean()) for other in others) < limit


@pytest.mark.parametrize("qtype", [qtype for qtype in QType if qtype.block_size > 1])
def test_a_block_type_gives_what_it_stores(qtype):
    x, importance = weights(2, 3, 256), np.abs(weights(2, 256))
    for given in (x, x.astype(np.float16), x.astype(ml_dtypes.bfloat16), x.astype(np.float64)):
        stored = dequantize_array(quantize_array(given, qtype, importance=importance), qtype)
        ours = fake_quantize_array(given, qtype, importance=importance)
        assert ours.dtype == given.dtype and ours.tobytes() == stored.astype(given.dtype).tobytes()


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
@pytest.mark.parametrize("settings", [ROUNDED[0], ROUNDED[9], *BY_MEAN])
def test_unusable_values_are_refused(value, settings, monkeypatch):
    monkeypatch.setattr(uniform, "_PART", 100)
    x = weights(9, 37)
    x[8, 36] = value
    for function in (fake_quantize_array, reference.fake_quantize_array):
        for groups in (None, 1):
            with pytest.raises(GgmlqError, match=r"at index \(8, 36\)"):
                function(x, Uniform(**settings, groups=groups))


@pytest.mark.parametrize(
    ("settings", "keywords", "message"),
    [
        ({"bits": 0}, {}, "from 1 to 16"),
        ({"bits": 4.0}, {}, "whole number"),
        ({"bits": 4, "grid": "ternary"}, {}, "2 bits"),
        ({"bits": 4, "rounding": "up"}, {}, "'stochastic'"),
        ({"bits": 1, "rounding": "stochastic"}, {}, "no rounding"),
        ({"bits": 4, "groups": 2, "group_size": 2}, {}, "not both"),
        ({"bits": 4, "groups": 5}, {}, "5 equal groups"),
        ({"bits": 4, "group_size": 4}, {}, "groups of 4"),
        ({"bits": 4}, {"importance": np.ones(6)}, "for block types"),
        ({"bits": 4}, {"seed": -1}, "seed must be"),
        ({"bits": 4}, {"out": np.empty((4, 6))}, "float32"),
    ],
)
def test_bad_arguments(settings, keywords, message):
    with pytest.raises(GgmlqError, match=message):
        fake_quantize_array(weights(4, 6), Uniform(**settings), **keywords)
