"""The searched encoders: error ceilings, their references, importance and extreme input."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggmlq
from ggmlq import QType, reference
from ggmlq.qtype import CODEBOOKS, SEARCHED_ON_REQUEST
from ggmlq.reference import _layouts
from testkit import weights
from testkit.peers import ggml

from .samples import EFFORTS, SEARCHES, bell, corner_cases, name_of, skewed_importance, weight_rows

# ggml's relative RMSE (llama.cpp build 9222) on the synthetic weights, by "type kind importance".
CEILINGS = json.loads(Path(__file__).with_name("ggml-errors.json").read_text())
ALLOWANCE = {"fast": 1.03, "normal": 1.0, "best": 1.0}
NEED_IMPORTANCE_IN_GGML = (QType.IQ1_S, QType.IQ2_XXS, QType.IQ2_XS)
LEVEL_SEARCHES = [qtype for qtype in SEARCHES if qtype not in CODEBOOKS]
EACH_TYPE = pytest.mark.parametrize("qtype", SEARCHES, ids=name_of)


def error(x, qtype, importance=None, effort="normal", module=ggmlq):
    blocks = module.quantize_array(x, qtype, importance=importance, effort=effort)
    return weights.relative_rmse(x, ggmlq.dequantize_array(blocks, qtype), importance)


def ggml_error(x, qtype, importance):
    return weights.relative_rmse(
        x, ggml().dequantize(ggml().quantize(x, qtype, importance), qtype), importance
    )


def synthetic_cases(qtype):
    for kind in weights.SYNTHETIC:
        x = weights.synthetic(kind, 64)
        yield f"{qtype.name} {kind} importance", x, weights.synthetic_importance()
        if qtype not in NEED_IMPORTANCE_IN_GGML:
            yield f"{qtype.name} {kind} plain", x, None


@EACH_TYPE
@pytest.mark.parametrize("effort", EFFORTS)
def test_error_is_at_most_ggmls(qtype, effort):
    for key, x, importance in synthetic_cases(qtype):
        assert error(x, qtype, importance, effort) <= ALLOWANCE[effort] * CEILINGS[key], key


@pytest.mark.peer
@EACH_TYPE
def test_ceilings_are_ggmls(qtype):
    for key, x, importance in synthetic_cases(qtype):
        assert ggml_error(x, qtype, importance) == pytest.approx(CEILINGS[key], rel=2e-6), key


@pytest.fixture(scope="module")
def real_samples():
    names = [
        ("GPT-2", f"blk.{part}")
        for part in ("0.attn_qkv", "4.attn_output", "7.ffn_up", "11.ffn_down")
    ]
    names += [
        ("SmolLM2", f"blk.{part}")
        for part in ("3.attn_v", "9.ffn_gate", "16.ffn_down", "29.ffn_down")
    ]
    return [
        (
            name,
            weights.real_matrices(model, name)[f"{name}.weight"],
            weights.real_importance(model, f"{name}.weight"),
        )
        for model, name in names
    ]


@pytest.mark.peer
@EACH_TYPE
def test_error_on_real_weights_is_at_most_ggmls(qtype, real_samples):
    for name, matrix, measured in real_samples:
        if matrix.shape[1] % qtype.block_size == 0:
            x = matrix[:: max(matrix.size // 60_000, 1)]
            for importance in [measured] if qtype in NEED_IMPORTANCE_IN_GGML else [measured, None]:
                theirs = ggml_error(x, qtype, importance)
                for effort in EFFORTS:
                    assert error(x, qtype, importance, effort) <= ALLOWANCE[effort] * theirs, (
                        name,
                        effort,
                    )


@pytest.mark.peer
@EACH_TYPE
def test_ggml_accepts_the_blocks(qtype):
    for effort in EFFORTS:
        blocks = ggmlq.quantize_array(
            corner_cases(), qtype, importance=skewed_importance(), effort=effort
        )
        assert ggml().accepts(blocks, qtype)


@EACH_TYPE
def test_more_effort_gives_less_error(qtype):
    x, importance = weights.synthetic("normal", 32), weights.synthetic_importance()
    fast, normal, best = (error(x, qtype, importance, effort) for effort in EFFORTS)
    assert best < normal < fast


@EACH_TYPE
@pytest.mark.parametrize("effort", EFFORTS)
def test_reference_has_the_same_error(qtype, effort):
    x = np.concatenate([weights.synthetic(kind, 2) for kind in weights.SYNTHETIC])
    for importance in (None, weights.synthetic_importance()):
        expected = error(x, qtype, importance, effort, reference)
        assert error(x, qtype, importance, effort) == pytest.approx(expected, rel=0.01)


def search_digest(qtype):
    digest = hashlib.sha256()
    for effort in EFFORTS:
        for importance in (None, skewed_importance()):
            digest.update(
                ggmlq.quantize_array(corner_cases(), qtype, importance=importance, effort=effort)
            )
    return digest.hexdigest()[:32]


@EACH_TYPE
def test_bytes_are_the_same_on_every_platform(qtype):
    """After changing a search on purpose, renew its digest."""
    expected = json.loads(Path(__file__).with_name("search-digests.json").read_text())
    assert search_digest(qtype) == expected[qtype.name]


@EACH_TYPE
@given(x=weight_rows(), effort=st.sampled_from(EFFORTS), weighted=st.booleans())
def test_any_finite_row_encodes_or_is_too_large(qtype, x, effort, weighted):
    importance = skewed_importance(256) if weighted else None
    try:
        blocks = ggmlq.quantize_array(x, qtype, importance=importance, effort=effort)
    except ggmlq.GgmlqError as refusal:
        assert "too large" in str(refusal) and np.abs(x).max() > 50_000
        with pytest.raises(ggmlq.GgmlqError, match="too large"):
            reference.quantize_array(x, qtype, importance=importance, effort=effort)
        return
    y = ggmlq.dequantize_array(blocks, qtype)
    assert np.isfinite(y).all()
    if not weighted and np.abs(x).max() > 1e-3:
        assert weights.relative_rmse(x, y) < (0.9 if qtype.bits_per_weight < 3.2 else 0.4)


@pytest.mark.parametrize("qtype", [QType.Q2_K, QType.Q4_K, QType.Q5_K], ids=name_of)
@pytest.mark.parametrize("effort", EFFORTS)
def test_sub_scales_stay_within_fp16_for_gpu_kernels(qtype, effort):
    x = np.concatenate(
        [
            np.clip(bell(8) * 2e6, -65519, 65519),
            np.sign(bell(2)) * 65519,
            -np.abs(np.sign(bell(1))) * 65519,
        ]
    )
    fields = _layouts.unpack(
        ggmlq.quantize_array(x, qtype, effort=effort).reshape(-1, qtype.block_bytes), qtype
    )
    for products in (fields["d"] * fields["c"], fields["m"] * fields["n"]):
        assert products.min() >= 0 and products.max() <= 65504


@EACH_TYPE
def test_importance_moves_error_away_from_important_columns(qtype):
    x, importance = bell(32), np.where(np.arange(512) % 8 == 0, 30.0, 1.0).astype(np.float32)
    plain = ggmlq.dequantize_array(ggmlq.quantize_array(x, qtype), qtype)
    assert error(x, qtype, importance) < 0.95 * weights.relative_rmse(x, plain, importance)


def wide_importances():
    """Each spans twelve orders of magnitude."""
    random = np.random.default_rng(12)
    yield 10 ** random.uniform(-6, 6, 1024)
    for count in (1, 8, 64):
        yield np.where(random.permutation(1024) < count, 1e12, 1)


@pytest.mark.parametrize("qtype", LEVEL_SEARCHES, ids=name_of)
def test_reference_agrees_when_importance_spans_many_orders(qtype):
    """So few weights count that luck is a few percent, and all of an fp16 scale's rounding."""
    x = weights.synthetic("normal", 64)
    for importance in wide_importances():
        expected = error(x, qtype, importance, module=reference)
        assert error(x, qtype, importance) == pytest.approx(expected, rel=0.04, abs=1e-4)


@pytest.mark.peer
@pytest.mark.parametrize("qtype", LEVEL_SEARCHES, ids=name_of)
def test_error_is_at_most_ggmls_when_importance_spans_many_orders(qtype):
    x = weights.synthetic("normal", 64)
    for importance in wide_importances():
        assert error(x, qtype, importance) <= 1.001 * ggml_error(x, qtype, importance)


@pytest.mark.parametrize("qtype", LEVEL_SEARCHES, ids=name_of)
def test_a_block_does_not_depend_on_those_fitted_beside_it(qtype):
    x, importance = corner_cases()[:37].reshape(-1, 256), skewed_importance(256)
    together = ggmlq.quantize_array(x, qtype, importance=importance)
    for at in range(0, 256, qtype.block_size):
        columns = slice(at, at + qtype.block_size)
        for row, blocks in zip(x, together, strict=True):
            alone = ggmlq.quantize_array(row[columns], qtype, importance=importance[columns])
            assert (alone == blocks.reshape(-1, qtype.block_bytes)[at // qtype.block_size]).all()


@pytest.mark.parametrize("qtype", LEVEL_SEARCHES, ids=name_of)
@pytest.mark.parametrize("tiles", [1, 3, 67])
def test_later_rows_get_the_same_importance_as_the_first(qtype, tiles):
    x, importance = bell(5, 256 * tiles), np.abs(bell(1, 256 * tiles, 1)[0])
    alone = [ggmlq.quantize_array(row, qtype, importance=importance) for row in x]
    assert np.array_equal(ggmlq.quantize_array(x, qtype, importance=importance), alone)


@EACH_TYPE
def test_only_ratios_of_importance_matter(qtype):
    x, importance = bell(4), skewed_importance().astype(np.float64)
    expected = ggmlq.quantize_array(x, qtype, importance=importance)
    for factor in (1e-300, 3.7, 1e290):
        assert (ggmlq.quantize_array(x, qtype, importance=importance * factor) == expected).all()


@EACH_TYPE
@pytest.mark.parametrize(
    "unseen", [slice(0, 32), slice(0, 256), slice(0, 512, 2), slice(1, 512), slice(512)]
)
def test_unseen_columns_are_still_encoded(qtype, unseen):
    x, importance = bell(32), np.ones(512)
    importance[unseen] = 0
    y = ggmlq.dequantize_array(ggmlq.quantize_array(x, qtype, importance=importance), qtype)
    assert weights.relative_rmse(x[:, unseen], y[:, unseen]) < 2.2 * error(x, qtype)
    assert weights.relative_rmse(x[:, unseen], y[:, unseen]) < 0.85


@pytest.mark.parametrize("qtype", sorted(SEARCHED_ON_REQUEST), ids=name_of)
def test_classic_types_search_only_on_request(qtype):
    x = bell(16)
    assert (ggmlq.quantize_array(x, qtype, effort="fast") == ggmlq.quantize_array(x, qtype)).all()
    assert error(x, qtype, effort="best") < 0.97 * error(x, qtype)
