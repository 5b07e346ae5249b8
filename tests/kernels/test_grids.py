"""Weights that already lie on a grid come back exactly, but for the rounding of fp16 scales."""

import numpy as np
import pytest

import ggmlq
from ggmlq import QType, reference
from ggmlq.qtype import CODEBOOKS, SEARCHED_ON_REQUEST
from testkit import weights
from testkit.peers import ggml

from .samples import EFFORTS, SEARCHES, name_of

LEVEL_SEARCHES = [qtype for qtype in SEARCHES if qtype not in CODEBOOKS]
FP16 = 2**-11
BLOCKS_OF_32 = "Q4_0 Q5_0 Q4_1 Q5_1"
# The types that hold each grid, if their blocks lie within its groups.
HOLDERS = {
    "ternary": f"Q2_K Q3_K Q4_K Q5_K Q6_K {BLOCKS_OF_32}",
    "symmetric": f"Q4_K Q5_K Q6_K {BLOCKS_OF_32}",
    "zero point": "Q4_K Q5_K Q6_K Q5_0 Q4_1 Q5_1",
    "minimum": "Q4_K Q5_K Q4_1 Q5_1",
}
TRAINED = [(grid, QType[name]) for grid, names in HOLDERS.items() for name in names.split()]


def mixed(rows):
    return np.concatenate([weights.synthetic(kind, rows) for kind in weights.SYNTHETIC])


def importances(qtype):
    """Without importance, only the best effort searches the classic types."""
    lopsided = np.where(np.arange(1024) % 100 == 7, 1e12, 1)
    yield None, "best" if qtype in SEARCHED_ON_REQUEST else "normal"
    yield from zip((weights.synthetic_importance(), lopsided, lopsided), EFFORTS, strict=True)


def round_trip(x, qtype, module=ggmlq, **options):
    return ggmlq.dequantize_array(module.quantize_array(x, qtype, **options), qtype)


def worst_error(x, y):
    """Of any 256 weights."""
    x, y = (values.astype(np.float64).reshape(-1, 256) for values in (x, y))
    return np.sqrt(((x - y) ** 2).sum(axis=1) / np.maximum((x**2).sum(axis=1), 1e-300)).max()


@pytest.mark.parametrize(
    "first, second",
    [(qtype, qtype) for qtype in LEVEL_SEARCHES]
    + [
        (QType.Q3_K, QType.Q6_K),
        (QType.Q4_K, QType.Q5_K),
        (QType.IQ4_XS, QType.IQ4_NL),
        (QType.Q4_0, QType.Q5_1),
    ],
    ids=name_of,
)
def test_decoded_blocks(first, second):
    x = round_trip(mixed(4), first, importance=weights.synthetic_importance())
    for importance, effort in importances(second):
        assert worst_error(x, round_trip(x, second, importance=importance, effort=effort)) < FP16
    assert worst_error(x[::4], round_trip(x[::4], second, reference, effort="best")) < FP16


@pytest.mark.peer
@pytest.mark.parametrize("qtype", LEVEL_SEARCHES, ids=name_of)
def test_blocks_that_ggml_encoded(qtype):
    for theirs in (None, weights.synthetic_importance()):
        x = ggml().dequantize(ggml().quantize(mixed(8), qtype, theirs), qtype)
        for importance, effort in importances(qtype):
            assert worst_error(x, round_trip(x, qtype, importance=importance, effort=effort)) < FP16


@pytest.mark.parametrize("qtype", LEVEL_SEARCHES, ids=name_of)
def test_decoded_blocks_stored_as_float16(qtype):
    exact = round_trip(weights.synthetic("normal", 8), qtype)
    x = exact.astype(np.float16)
    error = weights.relative_rmse(x, round_trip(x, qtype, effort="best"))
    assert error < 1.5 * weights.relative_rmse(x, exact)


@pytest.mark.parametrize("grid, qtype", TRAINED, ids=name_of)
def test_trained_weights(grid, qtype):
    x = np.concatenate([weights.synthetic(kind, 2) for kind in ("normal", "heavy-tailed")])
    roundings = 2 if qtype in (QType.Q4_1, QType.Q5_1) else 1  # a block's offset has its own
    for group in (x.size, 1024, qtype.block_size):
        exact = weights.on_grid(x, grid, group)
        for stored in (exact, round_trip(exact, QType.F16), round_trip(exact, QType.BF16)):
            allowed = roundings * FP16 + 1.5 * weights.relative_rmse(exact, stored)
            for importance, effort in importances(qtype):
                y = round_trip(stored, qtype, importance=importance, effort=effort)
                assert weights.relative_rmse(stored, y) < allowed, (group, effort)
    y = round_trip(stored[:1], qtype, reference, effort="best")
    assert weights.relative_rmse(stored[:1], y) < allowed


@pytest.mark.parametrize("qtype", [QType.Q2_K, QType.Q3_K, QType.Q4_K, QType.Q6_K], ids=name_of)
def test_a_scale_that_fp16_holds_gives_the_same_bits(qtype):
    x = round_trip(weights.on_grid(weights.synthetic("normal", 4), "ternary", 1024), QType.BF16)
    x[0, :16], x[0, 32:64], x[0, 64:96] = 0, x[0].max(), x[0].min()
    x[0, 96:128] = np.maximum(x[0, 96:128], 0)
    assert (round_trip(x, qtype) == x).all()


def test_groups_smaller_than_a_block_lose_only_the_rounding_of_their_scales():
    x = weights.on_grid(weights.synthetic("normal", 8), "ternary", 32)
    assert weights.relative_rmse(x, round_trip(x, QType.Q2_K)) < 0.025


@pytest.mark.parametrize("qtype", sorted(SEARCHED_ON_REQUEST | {QType.IQ4_NL}), ids=name_of)
def test_a_small_block_on_a_grid_among_ordinary_ones(qtype):
    ordinary = weights.synthetic("normal", 2)
    usual = round_trip(ordinary, qtype, effort="best")
    chosen = np.arange(1024) // 32 % 3 == 0
    x = np.where(chosen, usual, ordinary)
    assert worst_error(usual, round_trip(x, qtype, effort="best")) < 1e-6


@pytest.mark.parametrize("qtype", [q for grid, q in TRAINED if grid == "symmetric"], ids=name_of)
@pytest.mark.parametrize("module", [ggmlq, reference], ids=["kernels", "reference"])
def test_error_feedback_leaves_them_alone(qtype, module):
    exact = weights.on_grid(weights.synthetic("normal", 2), "symmetric", 1024)
    correlations = weights.synthetic_correlations(1024, 16)
    importance = weights.synthetic_importance() ** 2
    for x in (exact, round_trip(exact, QType.BF16)):
        y = round_trip(x, qtype, module, importance=importance, correlations=correlations)
        assert weights.relative_rmse(x, y) < FP16 + 1.5 * weights.relative_rmse(exact, x)
