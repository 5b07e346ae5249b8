"""The `metadata` option, and the paths that a file must not give away."""

from pathlib import Path

import pytest

import ggmlq
from ggmlq.cli import main
from ggmlq.model.metadata import Kind
from ggmlq.source import SourceSpec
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
        ({"llama.rope.freq_base": [1.0]}, "one value"),
        ({"llama.context_length": [4096]}, "one value"),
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


@pytest.mark.parametrize("keyword", ["metadata", "override_kv"])
@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("general.sampling.temperature", "general.sampling.temp"),
        ("general.licence", "general.license"),
        ("genral.name", "general.name"),
        ("context_length", "llama.context_length"),
        ("llama.context_lenght", "llama.context_length"),
        ("qwen2.rope.freq_base", "llama.rope.freq_base"),
        ("tokenizer.ggml.pad_token_id", "tokenizer.ggml.padding_token_id"),
        ("tokenizer.ggml.chat_template", "tokenizer.chat_template"),
    ],
)
def test_a_misspelt_key_is_refused(key, meant, keyword):
    with refused(keyword, key, meant):
        ggmlq.quantize_file("in.gguf", "out.gguf", "q8_0", **{keyword: {key: 1}})


def test_keys_that_only_resemble_known_ones_are_set():
    edits = {"llama.rope.freq_base_swa": 0.5, "tokenizer.chat_template.rag": "a", "general.x": 1}
    edits["llama.attention.head_count_kv"] = [1, 2]
    ggmlq.quantize_file("in.gguf", "out.gguf", "q8_0", metadata=edits)
    assert edits.items() <= metadata_of("out.gguf").items()


def test_an_override_of_a_type_that_llama_cpp_refuses():
    with refused("llama.context_length", "whole number"):
        ggmlq.quantize_file("in.gguf", "out.gguf", "q8_0", override_kv="llama.context_length=str:4")


def test_more_keys_than_can_be_read_are_refused(monkeypatch):
    monkeypatch.setattr("ggmlq.plan.metadata.MAX_KEYS", 20)
    with refused("metadata keys", "limit"):
        ggmlq.quantize_file(
            "in.gguf", "out.gguf", "q8_0", metadata={f"x.k{n}": n for n in range(20)}
        )


@pytest.mark.parametrize(
    ("old", "options", "written"),
    [
        ("Old", {"metadata": {"general.name": "My Phi-3"}}, "My Phi 3"),
        ("Phi3", {"metadata": {"general.name": "Mine"}}, "Mine (Phi-3)"),
        ("Phi3", {"metadata": {"general.name": None}}, "Phi-3"),
        ("Phi3", {"override_kv": "general.name=str:Mine"}, "Mine (Phi-3)"),
    ],
)
def test_a_new_name_leaves_the_tokens_as_they_are(old, options, written):
    write_gguf("in.gguf", {"a.weight": weights(2, 32)}, KEYS | {"general.name": old})
    assert warned(ggmlq.quantize_file("in.gguf", "out.gguf", "q8_0", **options), "tokenizes")
    assert metadata_of("out.gguf")["general.name"] == written


@pytest.mark.parametrize(
    ("name", "written"),
    [("/home/anne/base", "base"), ("D:\\anne\\phi3\\out", "out (Phi-3)"), ("org/base", "org/base")],
)
def test_a_gguf_sources_own_paths_are_cut(name, written):
    keys = {"general.name": name, "general.tags": ["base_model:adapter:/home/anne/base", "lora"]}
    write_gguf("in.gguf", {"a.weight": weights(2, 32)}, KEYS | keys)
    ggmlq.quantize_file("in.gguf", "out.gguf", "q8_0")
    stored = metadata_of("out.gguf")
    assert (stored["general.name"], stored["general.tags"]) == (written, ["lora"])


def test_slips():
    edits = {"general.name": "Mine"}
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


def test_an_override_wins_over_the_imatrixs_keys(model, imatrix):
    given = {"quantize.imatrix.dataset": "withheld", "quantize.imatrix.file": "withheld"}
    ggmlq.quantize_file(model, "out.gguf", "q4_0", imatrix=imatrix, override_kv=given)
    assert given.items() <= metadata_of("out.gguf").items()
