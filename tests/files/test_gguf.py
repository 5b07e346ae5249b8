"""The GGUF container: reading it, writing it, and its shards."""

import struct
from pathlib import Path

import numpy as np
import pytest

import ggmlq
from ggmlq import QType, open_model, quantize_file
from testkit import builders
from testkit.builders import (
    Stored,
    Typed,
    gguf_entry,
    gguf_head,
    string,
    transformer,
    weights,
    write_gguf,
    write_shards,
)
from testkit.support import encoded, metadata_of, raw_tensors, refused, warned

MATRIX = {"a.weight": weights(3, 32)}
EVERY_KIND = {f"one.{kind}": Typed(kind, 1) for kind in range(13) if kind not in (8, 9)}
EVERY_KIND |= {f"many.{kind}": Typed(kind, [0, 1]) for kind, _ in EVERY_KIND.values()}
EVERY_KIND |= {"empty": Typed(builders.I16, []), "tokens": [b"", b"\xff\xfe", "犬"], "text": "été"}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [8, 32, 64, 4096])
def test_output_is_the_source_with_new_data_and_two_keys(version, alignment):
    metadata = {"general.architecture": "llama", "general.alignment": alignment} | EVERY_KIND
    rest = {"b.bias": weights(5), "c.weight": weights(1, 1, 32)}
    write_gguf("in.gguf", MATRIX | rest, {"general.file_type": 1} | metadata, version)
    quantize_file("in.gguf", "out.gguf", "q4_1")
    blocks = {"a.weight": Stored((3, 32), QType.Q4_1, encoded(MATRIX["a.weight"], "q4_1"))}
    added = {"general.quantization_version": 2, "general.file_type": 3}
    expected = write_gguf("expected.gguf", blocks | rest, metadata | added)
    assert Path("out.gguf").read_bytes() == expected.read_bytes()


def test_open_model_gives_metadata_and_lazy_tensors():
    x = weights(2, 3, 256)
    blocks = ggmlq.quantize_array(x, "q4_k")
    tensors = {"x": x, "q": Stored(x.shape, QType.Q4_K, blocks.tobytes()), "n": np.array(7, "i4")}
    with open_model(write_gguf("in.gguf", tensors, EVERY_KIND)) as model:
        assert (model.format, len(model.metadata)) == ("gguf", len(EVERY_KIND))
        assert model.metadata["tokens"] == ["", "\udcff\udcfe", "犬"]
        assert (model.metadata["many.7"], model.metadata["empty"]) == ([False, True], [])
        assert "text" in model.metadata and "other" not in model.metadata
        half, quantized, scalar = model.tensors
        assert (quantized.shape, quantized.qtype, quantized.nbytes) == (x.shape, QType.Q4_K, 864)
        assert (half.read().dtype, half.read_raw().dtype) == (np.float32, np.float16)
        assert np.array_equal(half.read(), x) and np.array_equal(half.read_raw(), x)
        assert np.array_equal(quantized.read_raw(), blocks)
        assert np.array_equal(quantized.read(), ggmlq.dequantize_array(blocks, "q4_k"))
        assert (scalar.shape, scalar.read(), scalar.read_raw().dtype) == ((), 7, np.int32)
    with refused("is closed"):
        half.read()


def test_last_padding_may_be_missing_and_extra_bytes_are_ignored():
    data = write_gguf("in.gguf", {"x": weights(3)}).read_bytes()
    for variant in (data[:-26], data + b"extra"):
        Path("in.gguf").write_bytes(variant)
        assert raw_tensors("in.gguf") == {"x": weights(3).tobytes()}


def test_model_without_tensors():
    assert quantize_file(write_gguf("in.gguf", {}), "out.gguf", "q4_0").tensors == ()
    assert metadata_of("out.gguf")["general.file_type"] == 2


def test_every_cut_is_refused_with_both_lengths():
    data = write_gguf("in.gguf", MATRIX, {"tokens": ["ab", "c"], "n": [1, 2]}).read_bytes()
    for size in range(1, len(data)):
        Path("in.gguf").write_bytes(data[:size])
        with refused("in.gguf", "needs at least", f"the file has {size}."):
            open_model("in.gguf")


def key(name, kind, data):
    return string(name) + struct.pack("<I", kind) + data


def entries(*rows):
    return gguf_head(len(rows), 0) + b"".join(gguf_entry(*row) for row in rows)


CORRUPT = {
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1": gguf_head(0, 0, 1),
    "version 4": gguf_head(0, 0, 4),
    "nested arrays": gguf_head(0, 1) + key("k", 9, struct.pack("<IQ", 9, 1)),
    "type of the key 'k'": gguf_head(0, 1) + key("k", 13, b""),
    "key 'k' is empty or appears twice": gguf_head(0, 2) + 2 * key("k", 0, b"\0"),
    "power of two": gguf_head(0, 1) + key("general.alignment", 4, struct.pack("<I", 24)),
    "stored as U32": gguf_head(0, 1) + key("general.alignment", 10, struct.pack("<Q", 32)),
    "not integers": gguf_head(0, 1) + key("split.count", 8, string("2")),
    "retired": entries(("x", (32,), 4, 0)),
    "not whole Q4_0 blocks": entries(("x", (2, 16), 2, 0)),
    "misaligned": entries(("x", (1,), 0, 4)),
    "overlaps": entries(("x", (16,), 0, 0), ("y", (1,), 0, 32)),
    "tensor 'x' appears twice": entries(("x", (1,), 0, 0), ("x", (1,), 0, 32)),
}


@pytest.mark.parametrize("words", CORRUPT)
def test_corrupt_headers_are_named(words):
    Path("in.gguf").write_bytes(CORRUPT[words] + bytes(256))
    with refused("in.gguf", words):
        quantize_file("in.gguf", "out.gguf", "q8_0")


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [("n" * 57 + ".weight", (2, 32), "63 bytes"), ("a.weight", (2, 1, 1, 2, 32), "rank above 4")],
)
def test_what_ggml_cannot_load_is_only_for_other_runtimes(name, shape, words):
    write_gguf("llama.gguf", {name: weights(*shape)})
    with refused("llama.gguf", words, name):
        quantize_file("llama.gguf", "out.gguf", "q8_0")
    write_gguf("in.gguf", {name: weights(*shape)}, {"general.architecture": "my-runtime"})
    with refused("in.gguf", words, name):
        quantize_file("in.gguf", "out.gguf", "q8_0", strict=True)
    assert warned(quantize_file("in.gguf", "out.gguf", "q8_0"), "loader refuses", words)
    with open_model("out.gguf") as model:
        assert [(t.name, t.shape) for t in model.tensors] == [(name, shape)]


@pytest.fixture
def shards():
    return write_shards("in", *transformer(layers=4), counts=[0, 20])


def test_merging_equals_the_unsplit_model(model, shards):
    quantize_file(model, "whole.gguf", "q4_k_m")
    report = quantize_file(shards[0], "merged.gguf", "q4_k_m")
    assert Path("merged.gguf").read_bytes() == Path("whole.gguf").read_bytes()
    assert report.source_nbytes == sum(path.stat().st_size for path in shards)
    assert b"split." not in Path("merged.gguf").read_bytes()


def test_keep_split_keeps_each_tensor_in_its_shard(tensors, shards):
    report = quantize_file(shards[0], "out.gguf", "q8_0", keep_split=True)
    assert report.destinations == tuple(f"out-0000{n}-of-00003.gguf" for n in (1, 2, 3))
    counts = [
        struct.unpack_from("<Q", Path(path).read_bytes(), 8)[0] for path in report.destinations
    ]
    assert counts == [0, 20, 19]
    assert list(raw_tensors(report.destinations[0])) == list(tensors)


@pytest.mark.parametrize("limit", [9000, "20K", "16KiB"])
def test_split_max_size(limit):
    tensors, metadata = transformer()
    write_gguf("in.gguf", tensors, metadata | {"general.alignment": 128})
    quantize_file("in.gguf", "whole.gguf", "q8_0")
    report = quantize_file("in.gguf", "out.gguf", "q8_0", split_max_size=limit)
    sizes = [Path(path).stat().st_size for path in report.destinations]
    assert len(sizes) > 2 and sum(sizes) == report.nbytes
    assert max(sizes) <= {"20K": 20_000, "16KiB": 16_384}.get(limit, limit)
    assert raw_tensors(report.destinations[0]) == raw_tensors("whole.gguf")


def test_bad_split_options(model):
    with refused("not both"):
        quantize_file(model, "out.gguf", "q8_0", keep_split=True, split_max_size="1G")
    for size in ("big", 0, -5):
        with refused("split_max_size=", "500M"):
            quantize_file(model, "out.gguf", "q8_0", split_max_size=size)


def test_wrong_shards_are_named(shards):
    with refused("not the first shard", shards[0]):
        open_model(shards[1])
    with refused("same file as a source"):
        quantize_file(shards[0], "in.gguf", "q8_0", keep_split=True)
    with refused(shards[2], "same file as a source"):
        quantize_file(shards[0], shards[2], "q8_0", force=True)
    Path("renamed.gguf").write_bytes(shards[0].read_bytes())
    with refused("renamed.gguf", "must end in -00001-of-00003.gguf"):
        open_model("renamed.gguf")
    shards[2].write_bytes(shards[2].read_bytes().replace(gguf_head(19, 3), gguf_head(0, 3)))
    with refused(shards[0], "promises 39 tensors"):
        open_model(shards[0])
    shards[1].replace(shards[2])
    with refused(shards[1], "missing"):
        open_model(shards[0])
    shards[1].write_bytes(shards[2].read_bytes())
    with refused(shards[2], "is not shard 3 of 3"):
        open_model(shards[0])
