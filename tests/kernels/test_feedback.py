"""Error feedback: less error in the outputs, the same bytes however it is run, and bad input."""

import hashlib
import json
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ggmlq
from ggmlq import QType, dequantize_array, quantize_array, reference
from ggmlq.kernels import pieces
from ggmlq.kernels.array_checks import as_importance
from ggmlq.kernels.codec import Conversion
from ggmlq.kernels.feedback import (
    DAMPING,
    THOROUGH_TYPES,
    Feedback,
    SharedFeedback,
    damping_floor,
    trusted_correlations,
)
from ggmlq.qtype import CODEBOOKS
from testkit import weights
from testkit.peers import ggml
from testkit.weights import output_error, synthetic_correlations, synthetic_importance

from .samples import SEARCHES, bell, corner_cases, name_of, skewed_importance

EACH_TYPE = pytest.mark.parametrize("qtype", SEARCHES, ids=name_of)
EACH_KIND = pytest.mark.parametrize(
    "qtype", [QType.Q4_0, QType.Q4_K, QType.IQ4_XS, QType.IQ2_XS], ids=name_of
)
BOTH = pytest.mark.parametrize("module", [ggmlq, reference], ids=["kernels", "reference"])


def error(x, qtype, importance, correlations, module=ggmlq, feedback=True):
    given = correlations if feedback else None
    blocks = module.quantize_array(x, qtype, importance=importance, correlations=given)
    return output_error(x, dequantize_array(blocks, qtype), importance, correlations)


def share_left(x, qtype, importance, correlations):
    """Of the squared error."""
    without = error(x, qtype, importance, correlations, feedback=False)
    return (error(x, qtype, importance, correlations) / without) ** 2


def local_correlations(columns):
    """Each 16 columns have an input of their own, so no other tile can make up for them."""
    signs = np.sign(bell(columns, 1))  # or an offset alone would cancel the errors
    return np.repeat(np.eye(columns // 16), 16, axis=0) * 0.97 * signs


@EACH_TYPE
def test_outputs_have_less_error(qtype):
    for kind in ("normal", "heavy-tailed"):
        x, importance = weights.synthetic(kind, 32), synthetic_importance()
        assert share_left(x, qtype, importance, synthetic_correlations(1024, 32)) < 0.5, kind


@EACH_TYPE
def test_columns_of_one_tile_make_up_for_each_other(qtype):
    ceiling = 0.7 if qtype in CODEBOOKS else 0.4  # a codebook rounds 8 of the 16 at once
    assert share_left(bell(64, 256), qtype, np.ones(256), local_correlations(256)) < ceiling


@pytest.mark.parametrize("qtype", sorted(THOROUGH_TYPES), ids=name_of)
def test_k_quants_search_harder_with_feedback(qtype):
    """With no correlations and equal importance, nothing but the search differs."""
    for kind in ("normal", "heavy-tailed"):
        x = weights.synthetic(kind, 32)
        assert share_left(x, qtype, np.ones(1024), np.zeros((1024, 1))) < 0.999, kind


@EACH_TYPE
def test_reference_has_the_same_error(qtype):
    """Of these tiles, the last has feedback within it and the first has not."""
    case = bell(128, 768), qtype, synthetic_importance(768), synthetic_correlations(768, 8)
    assert error(*case) == pytest.approx(error(*case, reference), rel=0.01)


@BOTH
@pytest.mark.parametrize("columns", [32, 288, 576])
@pytest.mark.parametrize("qtype", ["q4_0", "q5_1", "iq4_nl"])
def test_rows_that_end_within_a_tile(module, qtype, columns):
    case = bell(32, columns), qtype, np.ones(columns), synthetic_correlations(columns, 2)
    assert error(*case, module) < 0.65 * error(*case, feedback=False)


@pytest.mark.parametrize("rank", [1, 2, 15, 17, 128, 300])
def test_any_rank(rank):
    case = bell(64, 256), "q4_k", synthetic_importance(256), synthetic_correlations(256, rank)
    assert share_left(*case) < 0.9
    assert error(*case) == pytest.approx(error(*case, reference), rel=0.02)


def spectrum(energies, columns=2048):
    """Correlations whose directions hold these shares of an input."""
    signs = np.sign(bell(columns, len(energies)))
    return (signs * np.sqrt(energies)).astype(np.float32)


@pytest.mark.parametrize(
    ("energies", "rank"),
    [
        ([0.0003] * 100 + [0.01] * 20, 32),  # the strong ones, wherever they stand
        ([0.003] * 256, 256),
        ([0.0] * 64, 16),
        ([0.1] * 3, 3),
    ],
)
def test_only_weak_directions_are_left_out(energies, rank):
    correlations = spectrum(energies)
    kept = trusted_correlations(np.ones(2048, np.float32), correlations)
    assert kept.shape == (2048, rank)
    assert np.sort(kept[0] ** 2) * (2.5 - 1.5 * sum(energies)) == pytest.approx(
        np.sort(energies)[-rank:], 1e-5
    )


def test_many_weak_directions_that_gain_much_together_are_kept():
    assert share_left(bell(32, 2048), "q4_k", np.ones(2048), spectrum([0.001] * 512)) < 0.9


def test_weak_correlations_cost_unusual_inputs_little():
    """Inputs unlike the calibration's meet the weights' plain error, which feedback raises."""
    x, correlations = bell(32, 2048), spectrum(0.06 / np.arange(2, 258))
    plain, fed_back = (
        weights.relative_rmse(x, ggmlq.fake_quantize_array(x, "q4_k", correlations=given))
        for given in (None, correlations)
    )
    assert fed_back < 1.005 * plain


@EACH_KIND
def test_rows_are_independent_of_pieces_threads_and_neighbours(qtype, monkeypatch):
    x = bell(77)
    options = {
        "importance": synthetic_importance(512),
        "correlations": synthetic_correlations(512, 4),
    }
    whole = quantize_array(x, qtype, **options)
    assert (quantize_array(x[40], qtype, **options) == whole[40]).all()
    assert (quantize_array(x[3:8], qtype, **options) == whole[3:8]).all()
    for piece_weights in (256, 4096):  # rows that are longer than a piece, and shorter
        monkeypatch.setattr(pieces, "PIECE_WEIGHTS", piece_weights)
        assert (quantize_array(x, qtype, threads=3, **options) == whole).all()


@EACH_TYPE
def test_rows_that_are_rounded_together_do_not_affect_each_other(qtype):
    x, options = bell(1024, 256), {"correlations": local_correlations(256), "effort": "fast"}
    order = np.random.default_rng(0).permutation(len(x))
    shuffled = quantize_array(x[order], qtype, **options)
    assert (shuffled == quantize_array(x, qtype, **options)[order]).all()


def feedback_digest(qtype):
    options = {"importance": skewed_importance(), "correlations": bell(512, 16) * 8}
    return hashlib.sha256(quantize_array(corner_cases(), qtype, **options)).hexdigest()[:32]


@EACH_TYPE
def test_bytes_are_the_same_on_every_platform(qtype):
    """After changing a search or the feedback on purpose, renew its digest."""
    expected = json.loads(Path(__file__).with_name("feedback-digests.json").read_text())
    assert feedback_digest(qtype) == expected[qtype.name]


@BOTH
def test_experts_share_correlations_but_not_importance(module):
    x, correlations = bell(15).reshape(3, 5, 512), synthetic_correlations(512, 4)
    importance = np.stack([synthetic_importance(512), np.zeros(512), skewed_importance()])
    stacked = module.quantize_array(x, "q4_k", importance=importance, correlations=correlations)
    for matrix, weighting, expected in zip(x, importance, stacked, strict=True):
        alone = module.quantize_array(
            matrix, "q4_k", importance=weighting, correlations=correlations
        )
        assert (alone == expected).all()


def test_only_the_experts_in_use_stay_prepared():
    feedback = Feedback(np.ones((40, 256), np.float32), synthetic_correlations(256, 4))
    for expert in range(40):
        assert feedback.plan_for(QType.Q4_K, expert) is feedback.plan_for(QType.Q6_K, expert)
    assert len(feedback._plans._slots) == 2


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ">f8"])
def test_any_floats_and_layout(dtype):
    x, correlations = bell(5).astype(dtype), synthetic_correlations(512, 3).astype(dtype)
    expected = quantize_array(x.astype("f4"), "q4_k", correlations=correlations.astype("f4"))
    found = quantize_array(
        np.asfortranarray(x), "q4_k", correlations=np.asfortranarray(correlations)
    )
    assert (found == expected).all()


def test_a_source_that_is_already_quantized():
    blocks, importance = quantize_array(bell(5, 576), "q8_0"), np.ones((1, 576), np.float32)
    correlations = synthetic_correlations(576, 4)
    feedback = Feedback(importance, correlations)
    conversion = Conversion((5, 576), QType.Q8_0, QType.Q4_0, importance, feedback=feedback)
    (piece,) = conversion.pieces()
    expected = quantize_array(dequantize_array(blocks, "q8_0"), "q4_0", correlations=correlations)
    assert (conversion.convert(blocks.ravel(), piece) == expected.ravel()).all()


@BOTH
def test_formulas_and_empty_arrays_ignore_correlations(module):
    x, correlations = bell(2), synthetic_correlations(512, 2)
    for qtype in ("q8_0", "f16"):
        found = module.quantize_array(x, qtype, correlations=correlations)
        assert (found == quantize_array(x, qtype)).all()
    assert module.quantize_array(x[:0], "q4_k", correlations=correlations).shape == (0, 288)
    assert module.quantize_array(x[:, :0], "q4_k", correlations=correlations[:0]).shape == (2, 0)


DEGENERATE = {
    "none": np.zeros((512, 3)),
    "one input": np.ones((512, 1)),
    "repeated": np.full((512, 16), 0.25),
    "one column": np.eye(512, 1),
    "subnormal": np.full((512, 2), 1e-42),
}


@EACH_KIND
@pytest.mark.parametrize("name", DEGENERATE)
def test_degenerate_correlations_do_no_harm(qtype, name):
    assert share_left(bell(32), qtype, np.ones(512), DEGENERATE[name]) < 1.01


def with_massive_columns(count):
    importance = synthetic_importance()
    importance[np.arange(count) * 101 + 7] = 1e8 * np.median(importance)
    return importance


SPANNING_1E8 = {
    "one massive column": with_massive_columns(1),
    "eight massive columns": with_massive_columns(8),
    "evenly spread": np.random.default_rng(0).permutation(np.geomspace(1, 1e8, 1024)),
}


@EACH_TYPE
@pytest.mark.parametrize("name", SPANNING_1E8)
def test_massive_importance_wrecks_neither_the_weights_nor_the_outputs(qtype, name):
    x, importance = weights.synthetic("normal", 64), SPANNING_1E8[name]
    correlations = synthetic_correlations(1024, 32)
    without, with_feedback = (
        dequantize_array(quantize_array(x, qtype, importance=importance, correlations=given), qtype)
        for given in (None, correlations)
    )
    assert weights.relative_rmse(x, with_feedback) < 2.5 * weights.relative_rmse(x, without)
    errors = [output_error(x, y, importance, correlations) for y in (with_feedback, without)]
    assert errors[0] < 1.05 * errors[1]


def test_a_very_long_row_with_one_input():
    """Here float32 runs out of digits for what remains of the cost."""
    columns = pieces.PIECE_WEIGHTS + 256
    correlations = np.tile(np.float32([0.6, -0.64, 0.48]), (columns, 1))
    x = bell(1, columns)
    y = dequantize_array(quantize_array(x, "q4_k", correlations=correlations), "q4_k")
    assert weights.relative_rmse(x, y) < 0.075
    assert abs((x - y).sum(dtype=np.float64)) < 0.02 * np.linalg.norm(x - y)


@EACH_KIND
@pytest.mark.parametrize("unseen", [slice(0, 32), slice(0, 256), slice(0, 512, 2), slice(512)])
def test_unseen_columns_are_still_encoded(qtype, unseen):
    x, importance = bell(32), np.ones(512)
    importance[unseen] = 0
    blocks = quantize_array(
        x, qtype, importance=importance, correlations=synthetic_correlations(512, 8)
    )
    plain = weights.relative_rmse(x, dequantize_array(quantize_array(x, qtype), qtype))
    y = dequantize_array(blocks, qtype)
    assert weights.relative_rmse(x[:, unseen], y[:, unseen]) < 2.2 * plain


def encoded_corner_cases(qtype):
    x = corner_cases()
    correlations = synthetic_correlations(512, 8)
    return x, quantize_array(x, qtype, importance=skewed_importance(), correlations=correlations)


@EACH_TYPE
def test_corner_cases_stay_finite_and_zeros_stay_zero(qtype):
    x, blocks = encoded_corner_cases(qtype)
    y = dequantize_array(blocks, qtype)
    assert np.isfinite(y).all()
    assert not y[~x.any(axis=1)].any()


@pytest.mark.peer
@EACH_TYPE
def test_ggml_accepts_the_blocks(qtype):
    assert ggml().accepts(encoded_corner_cases(qtype)[1], qtype)


@BOTH
@pytest.mark.parametrize("rank", [1, 64])
def test_a_shift_beyond_the_formats_reach_is_no_refusal(module, rank):
    x = np.clip(bell(32, 1024) * 5e6, -65500, 65500)
    case = x, "q4_k", np.ones(1024), synthetic_correlations(1024, rank)
    assert error(*case, module) < error(*case, feedback=False)


@BOTH
@EACH_KIND
@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinity"), (3e30, "large")]
)
def test_the_first_refused_weight_is_named(module, qtype, value, cause):
    x, importance = bell(40), np.linspace(1, 9, 512)  # the second tile is encoded first
    x[35, 7] = x[35, 300] = x[36, 400] = value
    with pytest.raises(ggmlq.GgmlqError, match=r"index \(35, 7\)") as refusal:
        module.quantize_array(
            x, qtype, importance=importance, correlations=synthetic_correlations(512, 4)
        )
    assert cause in str(refusal.value)


@BOTH
@pytest.mark.parametrize(
    ("correlations", "message"),
    [
        (np.zeros((4, 512)), r"shape \(4, 512\).*need \(512, rank\)"),
        (np.zeros(512), r"shape \(512,\)"),
        (np.zeros((512, 0)), "rank of at least 1"),
        (np.zeros((512, 2), int), "must hold floats"),
        (np.ones((512, 4)), "Row 0 of correlations has norm 2;"),
        (np.where(np.arange(512)[:, None] == 9, np.nan, 0.0), "Row 9 .* nan"),
        (np.full((512, 1), 1e300), "Row 0 .* inf"),
    ],
)
def test_bad_correlations(module, correlations, message):
    with pytest.raises(ggmlq.GgmlqError, match=message):
        module.quantize_array(bell(1), "q4_k", correlations=correlations)


def test_the_kernel_refuses_what_its_plan_is_not_for():
    plan = Feedback(np.ones((1, 512), np.float32), np.zeros((512, 1))).plan_for(QType.Q4_K)
    for qtype, count in ((QType.Q4_K, 256), (QType.IQ2_XS, 512), (QType.Q8_0, 512)):
        out = np.empty(count // qtype.block_size * qtype.block_bytes, np.uint8)
        with pytest.raises(ValueError):
            plan.convert(np.zeros(4 * count, np.uint8), QType.F32, out, qtype)


def test_the_planners_estimates():
    x, importance = bell(64, 1024), as_importance(synthetic_importance(), (1024,))
    related = Feedback(importance, synthetic_correlations(1024, 32))
    unrelated = Feedback(importance, np.zeros((1024, 1), np.float16))
    without = unrelated.remaining_error(x, QType.Q4_0, 1)
    y = dequantize_array(quantize_array(x, "q4_0", importance=importance), "q4_0")
    assert without == pytest.approx(weights.relative_rmse(x, y, importance) ** 2, rel=0.03)
    blocks = quantize_array(x, "q4_0", importance=importance, correlations=related.correlations)
    errors = (x - dequantize_array(blocks, "q4_0")).astype(np.float64)
    factors = np.sqrt(importance.T) * related.correlations
    moments = factors @ factors.T
    diagonal = (1 + DAMPING) * importance[0] + damping_floor(importance[0])
    np.fill_diagonal(moments, diagonal)
    expected = ((errors @ moments) * errors).sum() / (x**2 @ diagonal).sum()
    assert related.remaining_error(x, QType.Q4_0, 1) == pytest.approx(expected, rel=1e-4)
    assert related.remaining_error(x, QType.Q8_0, 1) < without / 100


def test_only_equal_inputs_share_their_preparation_and_only_while_in_use():
    shared = SharedFeedback()
    importance, correlations = synthetic_importance(256)[None], synthetic_correlations(256, 16)
    first = shared.get(importance, correlations)
    assert shared.get(importance.copy(), correlations.copy()) is first
    assert shared.get(importance[:, ::-1], correlations) is not first
    assert shared.get(importance, correlations[::-1]) is not first
    assert shared.get(importance, correlations[:, :8]) is not first
    watched = weakref.ref(first)
    del first
    assert watched() is None
