"""Rows that the extension reads by itself give what the usual way gives."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

from ggmlq import quantize_array, quantize_file
from ggmlq.files import descriptors
from ggmlq.kernels import file_rows, pieces
from testkit import builders, checkpoints
from testkit.support import refused

pytestmark = pytest.mark.skipif(not hasattr(os, "preadv"), reason="the extension needs pread")


def outputs(folder):
    return [path.read_bytes() for path in sorted(Path(folder).iterdir())]


@pytest.fixture
def same_every_way(monkeypatch):
    def check(source, target, **options):
        used, encode = [], file_rows.FileRows.encode

        def run(folder):
            Path(folder).mkdir()
            return quantize_file(source, f"{folder}/out.gguf", target, threads=2, **options)

        with monkeypatch.context() as patch:
            patch.setattr(file_rows, "_STEP_WEIGHTS", 700)
            patch.setattr(pieces, "PIECE_WEIGHTS", 256)
            patch.setattr(
                file_rows.FileRows, "encode", lambda *a: used.append(encode(*a)) or used[-1]
            )
            reports = [run("read")]
        monkeypatch.setattr(file_rows.FileRows, "encode", lambda *arguments: None)
        monkeypatch.setattr(file_rows.FileRows, "row_energies", lambda *arguments: False)
        plain = run("plain")
        assert outputs("read") == outputs("plain")
        for report in reports:
            for ours, theirs in zip(report.tensors, plain.tensors, strict=True):
                assert (ours.histogram, ours.max_error) == (theirs.histogram, theirs.max_error)
                assert ours.relative_rmse == pytest.approx(theirs.relative_rmse, rel=1e-4)
        converted = sum(t.nbytes for t in plain.tensors if t.qtype is not t.source_qtype)
        assert sum(found[0].size for found in used) == converted > 0

    return check


@pytest.mark.parametrize("target", ["q4_k_m", "iq3_s", "q8_0", "bf16"])
def test_a_gguf_with_experts(same_every_way, target):
    tensors, metadata = builders.transformer(rows=37, experts=2)
    builders.write_gguf("in.gguf", tensors, metadata)
    imatrix = builders.write_imatrix("in.imatrix", builders.importances(tensors))
    same_every_way("in.gguf", target, imatrix=imatrix)


@pytest.mark.parametrize("stored", ["f32", "f16", "bf16", "q8_0"])
def test_estimates_from_any_source_type(same_every_way, stored):
    builders.write_gguf("built.gguf", *builders.transformer(layers=1, rows=256))
    quantize_file("built.gguf", "in.gguf", stored)
    same_every_way("in.gguf", "q4_k_m", allow_requantize=True)


@pytest.mark.parametrize("converted", [False, True])
def test_an_adapter_on_reordered_rows(same_every_way, converted):
    checkpoints.checkpoint(Path("model"))
    shapes = {}
    for module, rows in (("self_attn.k_proj", 32), ("mlp.up_proj", 96)):
        shapes[f"model.layers.1.{module}.lora_A.weight"] = (4, 64)
        shapes[f"model.layers.1.{module}.lora_B.weight"] = (rows, 4)
    checkpoints.adapter(Path("adapter"), shapes)
    quantize_file("model", "model.gguf", "f16")
    same_every_way("model.gguf" if converted else "model", "iq4_nl", lora=("adapter", 0.3))


def test_shards_on_both_sides_with_no_file_held_open(same_every_way, monkeypatch):
    builders.write_gguf("whole.gguf", *builders.transformer(layers=4, rows=32))
    quantize_file("whole.gguf", "in.gguf", "f16", split_max_size="70K")
    monkeypatch.setattr(descriptors, "_share_of_limit", lambda: 1)
    [first] = Path().glob("in-00001-*")
    same_every_way(first, "q8_0", split_max_size="50K")


def test_a_tensor_of_several_pieces():
    values = builders.weights(1100, 2048)
    builders.write_gguf("in.gguf", {"a.weight": values})
    quantize_file("in.gguf", "out.gguf", "q8_0")
    assert quantize_array(values, "q8_0").tobytes() in Path("out.gguf").read_bytes()


def test_a_failed_write_is_reported():
    import resource

    builders.write_gguf("in.gguf", {"a.weight": builders.weights(64, 256)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(OSError) as raised:
            quantize_file(
                "in.gguf",
                "out.gguf",
                "q8_0",
                progress=lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1])),
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, "out.gguf")
    assert [path.name for path in Path().iterdir()] == ["in.gguf"]


def test_the_first_refusal_is_the_one_reported():
    tensors = {f"{name}.weight": builders.weights(8, 256) for name in "abc"}
    tensors["b.weight"][3, 4] = tensors["c.weight"][0, 0] = np.nan
    builders.write_gguf("in.gguf", tensors)
    with refused("b.weight", "(3, 4)"):
        quantize_file("in.gguf", "out.gguf", "q4_0", threads=1)


def test_a_refusal_still_gives_its_index():
    values = builders.weights(600, 256)
    values[555, 7] = np.nan
    builders.write_gguf("in.gguf", {"a.weight": values})
    with refused("a.weight", "(555, 7)"):
        quantize_file("in.gguf", "out.gguf", "q4_0")
