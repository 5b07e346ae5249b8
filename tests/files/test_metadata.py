"""The `metadata` option, and the paths that a file must not give away."""

from pathlib import Path

import pytest

import ggmlq
from ggmlq.cli import main
from ggmlq.model.metadata import Kind
from ggmlq.sources.spec import SourceSpec
from testkit.builders import legacy_bytes, weights, write_gguf
from testkit.support import metadata_of, refused, warned

KEYS = {
    "general.architecture": "llama",
    "general.name": "Old",
    "general.base_model.count": 2,
    "general.base_model.1.name": "Gone",
    "llama.rope.freq_base": 10000.0,
}
AS_JSON = """{
  "general.name": "Née", "general.tags": "one", "general.sampling.temp": 1,
  "llama.rope.freq_base": 500000, "my.list": [1, -2], "my.floats": [1, 0.5], "my.flag": true,
  "general.base_models": [{"name": "Base"}]
}"""
AS_TOML = """
general.name = "Née"
general.tags = "one"
general.sampling.temp = 1
"llama.rope.freq_base" = 500000
my = { list = [1, -2], floats = [1, 0.5], flag = true }
general.base_models = [{ name = "Base" }]
"""


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_gguf(Path("in.gguf"), {"blk.0.ffn_up.weight": weights(2, 256)}, KEYS)


@pytest.mark.parametrize(("name", "text"), [("keys.json", AS_JSON), ("keys.toml", AS_TOML)])
def test_a_file_sets_any_key_in_the_type_that_llama_cpp_needs(name, text):
    Path(name).write_text(text, "utf-8-sig", newline="\r\n")
    assert main(["quantize", "in.gguf", "out.gguf", "q8_0", "--metadata", name]) == 0
    assert metadata_of("out.gguf") == {
        "general.architecture": "llama", "general.name": "Née", "general.tags": ["one"],
        "general.base_model.count": 1, "general.base_model.0.name": "Base",
        "general.sampling.temp": 1, "llama.rope.freq_base": 500000,
        "my.list": [1, -2], "my.floats": [1, 0.5], "my.flag": True,
        "general.file_type": 7, "general.quantization_version": 2,
    }  # fmt: skip
    model = SourceSpec("out.gguf").open()
    model.close()
    for key in ("general.sampling.temp", "llama.rope.freq_base"):
        assert model.metadata[key].kind is Kind.F32


def test_plain_overrides_suit_their_keys():
    write_gguf("in.gguf", {"a.weight": weights(2, 32)}, {"x.rope.freq_base": 0.5})
    given = {"x.rope.freq_base": 500000, "general.sampling.temp": 1, "x.count": 3}
    ggmlq.quantize_file("in.gguf", "out.gguf", "q8_0", override_kv=given)
    stored = metadata_of("out.gguf")
    assert [type(stored[key]) for key in given] == [float, float, int]
    with refused("general.tags", "metadata="):
        ggmlq.quantize_file(
            "in.gguf", "out.gguf", "q8_0", override_kv={"general.tags": ["a"]}, force=True
        )


def test_null_removes_and_override_kv_wins():
    edits = {"general.name": None, "general.file_type": 15, "my.key": "a"}
    ggmlq.quantize_file("in.gguf", "out.gguf", "q8_0", metadata=edits, override_kv="my.key=str:b")
    keys = metadata_of("out.gguf")
    assert "general.name" not in keys and (keys["general.file_type"], keys["my.key"]) == (15, "b")


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"general.version": 2}, "takes a string"),
        ({"general.name": ["a"]}, "one value"),
        ({"general.sampling.top_k": 0.5}, "whole number"),
        ({"general.sampling.temp": float("nan")}, "takes a number"),
        ({"general.base_model.count": -1}, "U32"),
        ({"my.list": [1, "a"]}, "list of one kind"),
        ({"my.list": [[1]]}, "list of one kind"),
        ({"general.base_models": ["a/b"]}, "repo_url"),
        ({"split.count": 1}, "cannot change"),
        ({"my.key": 1, "my": {"key": 2}}, "twice"),
    ],
)
def test_bad_values_are_refused(edits, words):
    with refused(words):
        ggmlq.quantize_file("in.gguf", "out.gguf", "q8_0", metadata=edits)


def test_slips():
    edits = {"general.sampling.temperature": 0.5, "general.name": "My Phi-3"}
    report = ggmlq.quantize_file("in.gguf", "out.gguf", "q8_0", metadata=edits)
    assert warned(report, "Closest: general.sampling.temp") and warned(report, "tokenizes")
    Path("keys.json").write_text("{}")
    with refused("same file"):
        ggmlq.quantize_file("in.gguf", "keys.json", "q8_0", metadata="keys.json")
    Path("in.bin").write_bytes(legacy_bytes("whisper"))
    with refused("metadata", "GGUF only"):
        ggmlq.quantize_file("in.bin", "out.bin", "q8_0", metadata=edits)


def test_no_folder_is_recorded(tmp_path):
    tensors = {"blk.0.ffn_up.weight": weights(2, 256)}
    write_gguf(Path("in.gguf"), tensors, KEYS | {"quantize.imatrix.dataset": "C:\\anne\\old.txt"})
    ggmlq.quantize_file("in.gguf", "out.gguf", "q4_k")
    assert metadata_of("out.gguf")["quantize.imatrix.dataset"] == "old.txt"

    sums = {"blk.0.ffn_up.weight.in_sum2": weights(256, dtype="f4") ** 2}
    sums["blk.0.ffn_up.weight.counts"] = weights(1, dtype="f4") ** 2
    write_gguf(tmp_path / "own.imatrix", sums, {"imatrix.datasets": ["/home/anne/wiki.txt"]})
    ggmlq.quantize_file("in.gguf", "out.gguf", "q4_k", imatrix=tmp_path / "own.imatrix", force=True)
    keys = metadata_of("out.gguf")
    assert keys["quantize.imatrix.file"] == "own.imatrix"
    assert keys["quantize.imatrix.dataset"] == "wiki.txt"
