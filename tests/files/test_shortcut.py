"""Rows that the extension reads by itself give what plain reads give."""

from pathlib import Path

import numpy as np
import pytest

from ggmlq import quantize_file
from ggmlq.encoding import file_rows, pieces
from testkit import builders, checkpoints
from testkit.support import needs_posix, refused

pytestmark = needs_posix


@pytest.fixture
def same_both_ways(monkeypatch):
    def check(source, target, **options):
        used, encode = [], file_rows.FileRows.encode
        with monkeypatch.context() as patch:
            patch.setattr(file_rows, "_STEP_WEIGHTS", 700)
            patch.setattr(pieces, "PIECE_WEIGHTS", 256)
            patch.setattr(
                file_rows.FileRows, "encode", lambda *a: used.append(encode(*a)) or used[-1]
            )
            quick = quantize_file(source, "quick.gguf", target, **options)
        with monkeypatch.context() as patch:
            patch.setattr(file_rows.FileRows, "encode", lambda *arguments: None)
            patch.setattr(file_rows.FileRows, "row_energies", lambda *arguments: False)
            plain = quantize_file(source, "plain.gguf", target, **options)
        assert Path("quick.gguf").read_bytes() == Path("plain.gguf").read_bytes()
        for ours, theirs in zip(quick.tensors, plain.tensors, strict=True):
            assert (ours.histogram, ours.max_error) == (theirs.histogram, theirs.max_error)
            assert ours.relative_rmse == pytest.approx(theirs.relative_rmse, rel=1e-4)
        converted = sum(t.nbytes for t in quick.tensors if t.qtype is not t.source_qtype)
        assert sum(found[0].size for found in used) == converted > 0

    return check


@pytest.mark.parametrize("target", ["q4_k_m", "iq3_s", "q8_0", "bf16"])
def test_a_gguf_with_experts(same_both_ways, target):
    tensors, metadata = builders.transformer(rows=37, experts=2)
    builders.write_gguf("in.gguf", tensors, metadata)
    imatrix = builders.write_imatrix("in.imatrix", builders.importances(tensors))
    same_both_ways("in.gguf", target, imatrix=imatrix)


@pytest.mark.parametrize("stored", ["f32", "f16", "bf16", "q8_0"])
def test_estimates_from_any_source_type(same_both_ways, stored):
    builders.write_gguf("built.gguf", *builders.transformer(layers=1, rows=256))
    quantize_file("built.gguf", "in.gguf", stored)
    same_both_ways("in.gguf", "q4_k_m", allow_requantize=True)


@pytest.mark.parametrize("converted", [False, True])
def test_an_adapter_on_reordered_rows(same_both_ways, converted):
    checkpoints.checkpoint(Path("model"))
    shapes = {}
    for module, rows in (("self_attn.k_proj", 32), ("mlp.up_proj", 96)):
        shapes[f"model.layers.1.{module}.lora_A.weight"] = (4, 64)
        shapes[f"model.layers.1.{module}.lora_B.weight"] = (rows, 4)
    checkpoints.adapter(Path("adapter"), shapes)
    quantize_file("model", "model.gguf", "f16")
    same_both_ways("model.gguf" if converted else "model", "iq4_nl", lora=("adapter", 0.3))


def test_a_refusal_still_gives_its_index():
    values = builders.weights(600, 256)
    values[555, 7] = np.nan
    builders.write_gguf("in.gguf", {"a.weight": values})
    with refused("a.weight", "(555, 7)"):
        quantize_file("in.gguf", "out.gguf", "q4_0")
