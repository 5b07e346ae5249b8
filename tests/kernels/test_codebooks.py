"""The codebook types: their search, its tables, and weights that they can hold exactly."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ggmlq
from ggmlq import QType, reference
from ggmlq.qtype import CODEBOOKS
from ggmlq.reference import _layouts
from ggmlq.reference._decoding import entries_of
from testkit import weights

from .samples import EFFORTS, bell, hashed, name_of, random_blocks, skewed_importance

ROOT = Path(__file__).parents[2]
EACH_TYPE = pytest.mark.parametrize("qtype", sorted(CODEBOOKS), ids=name_of)


def round_trip(x, qtype, module=ggmlq, **options):
    return ggmlq.dequantize_array(module.quantize_array(x, qtype, **options), qtype)


def blocks_of_every_entry(qtype):
    """Decoded, with random signs, shifts and multipliers, and a d from subnormal to large."""
    blocks = random_blocks(qtype, 64).reshape(-1, qtype.block_bytes)
    fields = _layouts.unpack(blocks, qtype)
    order = np.argsort(hashed(fields["entry"].size)).reshape(fields["entry"].shape)
    fields["entry"] = order % len(entries_of(qtype))
    fields["d"] = np.geomspace(1e-7, 1000, len(blocks)).astype(np.float16).astype("f4")[:, None]
    return ggmlq.dequantize_array(_layouts.pack(fields, qtype).reshape(64, -1), qtype)


@EACH_TYPE
@pytest.mark.parametrize("effort", EFFORTS)
def test_every_entry_comes_back_exactly(qtype, effort):
    x = blocks_of_every_entry(qtype)
    for importance in (None, skewed_importance()):
        assert (round_trip(x, qtype, importance=importance, effort=effort) == x).all()


@EACH_TYPE
@pytest.mark.parametrize("module", [ggmlq, reference])
def test_own_output_comes_back_exactly(qtype, module):
    kinds = np.concatenate([weights.synthetic(kind, 2, 512) for kind in weights.SYNTHETIC])
    x = round_trip(kinds, qtype, importance=skewed_importance())
    for importance in (None, weights.synthetic_importance(512)):
        assert (round_trip(x, qtype, module, importance=importance) == x).all()


@EACH_TYPE
def test_own_output_comes_back_exactly_with_error_feedback(qtype):
    x = round_trip(bell(32), qtype)
    inputs = {
        "importance": weights.synthetic_importance(512),
        "correlations": weights.synthetic_correlations(512, 8),
    }
    assert (round_trip(x, qtype, **inputs) == x).all()


@EACH_TYPE
@pytest.mark.parametrize("bits", [8, 11], ids=["bfloat16", "float16"])
def test_own_output_is_recognised_after_rounding_to_16_bits(qtype, bits):
    fractions, exponents = np.frexp(round_trip(bell(16), qtype))
    x = np.ldexp(np.round(fractions * 2**bits), exponents - bits)
    assert weights.relative_rmse(x, round_trip(x, qtype)) < 2.0**-bits


def test_iq1_m_holds_what_iq1_s_does():
    x = round_trip(bell(16), QType.IQ1_S)
    assert (round_trip(x, QType.IQ1_M) == x).all()


@pytest.mark.parametrize("qtype", [QType.IQ2_S, QType.IQ3_S], ids=name_of)
def test_binary_weights_come_back_but_for_the_rounding_of_d(qtype):
    x = np.copysign(np.abs(bell(16)[:, :1]) + np.float32(0.01), bell(16, seed=1))
    assert round_trip(x, qtype, importance=skewed_importance()) == pytest.approx(x, rel=2**-11)


@EACH_TYPE
def test_groups_far_from_every_entry_are_searched_as_well_as_by_the_reference(qtype):
    """One group to a sub-block is loud and unimportant, so its errors overflow the keys."""
    loud = np.arange(512) % 32 < 8
    x, importance = bell(16) * np.where(loud, 30, 1).astype("f4"), np.where(loud, 1e-6, 1)
    ours, expected = (round_trip(x, qtype, m, importance=importance) for m in (ggmlq, reference))
    for columns in (loud, ~loud):
        assert weights.relative_rmse(x[:, columns], ours[:, columns]) == pytest.approx(
            weights.relative_rmse(x[:, columns], expected[:, columns]), rel=0.02
        )


def test_the_tables_are_what_their_script_writes():
    command = [sys.executable, "-m", "benchmarks.codebook_tables"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout == (ROOT / "csrc/formats/codebook_tables.h").read_text()
