"""What a converted file says about itself."""

import json
import shutil

import pytest
from safetensors.numpy import save_file

import ggmlq
from ggmlq.model.naming import name_for_tokenizer, parts_of, text_values, without_local_paths
from testkit.cache import download
from testkit.checkpoints import adapter, checkpoint, edit_json, random_tensors, write_json
from testkit.oracles import random_model
from testkit.peers import complete
from testkit.support import metadata_of, warned

CARD = """\
---
license: other
license_name: "pirate's code"
license_link: https://example.org/code#terms
language: [en, no]
pipeline_tag: text-generation
tags:
- sea  # and ships
- text-generation
base_model:
- some-org/tiny-sailor-v2
- /home/anne/runs/parrot
datasets: some-org/shanties
model-index:
- name: unrelated
  results: [{a: 1}]
---
# Ahoy
"""
SAMPLING = {"temperature": 0.25, "top_k": 20, "top_p": 0.5, "repetition_penalty": 1.5}
FACTORS = {"lm_head.lora_A.weight": (4, 64), "lm_head.lora_B.weight": (300, 4)}


@pytest.fixture
def published(tmp_path):
    folder = tmp_path / "Pirate-2-110K-chat-v1.1"
    checkpoint(folder, _name_or_path="some-org/tiny-sailor-v2")
    (folder / "README.md").write_text(CARD)
    write_json(folder / "generation_config.json", SAMPLING)
    return folder


def general(path):
    keys = metadata_of(path).items()
    return {key.removeprefix("general."): value for key, value in keys if "general." in key}


def test_the_card_the_name_and_the_sampling_defaults(published, out):
    report = ggmlq.quantize_file(published, out, "f16")
    assert not warned(report, "README") and not warned(report, "generation_config")
    assert general(out) == {
        "architecture": "llama", "type": "model", "file_type": 1, "quantization_version": 2,
        "name": "Pirate 2 110K Chat v1.1", "basename": "Pirate-2", "size_label": "110K",
        "finetune": "chat", "version": "v1.1",
        "license": "other", "license.name": "pirate's code",
        "license.link": "https://example.org/code#terms",
        "languages": ["en", "no"], "tags": ["sea", "text-generation"],
        "base_model.count": 2, "base_model.0.name": "Tiny Sailor v2", "base_model.0.version": "v2",
        "base_model.0.organization": "Some Org", "base_model.1.name": "Parrot",
        "base_model.0.repo_url": "https://huggingface.co/some-org/tiny-sailor-v2",
        "dataset.count": 1, "dataset.0.name": "Shanties", "dataset.0.organization": "Some Org",
        "dataset.0.repo_url": "https://huggingface.co/datasets/some-org/shanties",
        "sampling.temp": 0.25, "sampling.top_k": 20, "sampling.top_p": 0.5,
        "sampling.penalty_repeat": 1.5,
    }  # fmt: skip


def test_the_bytes_do_not_depend_on_where_it_lies(published, tmp_path, out, monkeypatch):
    ggmlq.quantize_file(published, out, "f16")
    expected = out.read_bytes()
    cached = tmp_path / f"models--anne--{published.name}" / "snapshots" / ("5e" * 20)
    shutil.copytree(published, cached)
    monkeypatch.chdir(published)
    for source in (cached, ".", f"{published}/"):
        ggmlq.quantize_file(source, out, "f16", force=True)
        assert out.read_bytes() == expected
    assert tmp_path.name.encode() not in expected and b"anne" not in expected


@pytest.mark.parametrize(
    ("folder_name", "stated", "name"),
    [
        ("pirate-bot", "org/base-model", "Pirate Bot"),
        ("checkpoint-500", "/data/models/base-7", "Base 7"),
        ("final_model", "C:\\models\\base-7\\", "Base 7"),
        ("5e" * 20, "", "Llama"),
        ("scratch", None, "Llama"),
    ],
)
def test_a_working_folder_gives_no_name(folder_name, stated, name, tmp_path):
    checkpoint(tmp_path / folder_name, _name_or_path=stated)
    keys = general(tmp_path / folder_name)
    assert (keys["name"], keys["size_label"]) == (name, "112K")


@pytest.mark.parametrize(
    ("name", "weights", "parts"),
    [
        ("Qwen3-30B-A3B-Instruct-2507", 30e9, ("Qwen3", "30B-A3B", "Instruct-2507", "")),
        ("Mixtral-8x7B-v0.1", 47e9, ("Mixtral", "8x7B", "", "v0.1")),
        ("Phi-3-mini-128k-instruct", 4e9, ("", "", "", "")),
        ("all-MiniLM-L6-v2", 23e6, ("all-MiniLM-L6", "", "", "v2")),
    ],
)
def test_the_parts_of_a_name(name, weights, parts):
    assert parts_of(name, weights) == parts


def test_only_phi_3s_tokenizer_gets_its_name():
    assert name_for_tokenizer("Phi 3.5 Mini", True) == "Phi-3.5 Mini"
    assert name_for_tokenizer("Pirate", True) == "Pirate (Phi-3)"
    assert name_for_tokenizer("Phi3 Distilled Qwen", False) == "Phi 3 Distilled Qwen"


def test_a_lone_file_is_not_described_by_its_neighbours(published, out):
    save_file(random_tensors({"w": (64, 32)}), published / "painter-v2.safetensors")
    keys = general(published / "painter-v2.safetensors")
    assert (keys["name"], keys["size_label"], keys.get("license")) == ("Painter v2", "2.0K", None)


@pytest.mark.parametrize(
    ("card", "words", "license"),
    [
        (b"---\nlicense: mit\ntags: [a, {b: c}]\n---\n", "tags is left out", "mit"),
        (b"---\nlicense: mit\n# Title\n", "no closing", None),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS", None),
        (b"---\nlicense: mit\n---\ncaf\xe9", None, "mit"),
        (b"<html>a card may start so</html>", None, None),
        ("---\r\nlicense: mit\r\n---\r\n".encode("utf-16"), None, "mit"),
        (b"", None, None),
    ],
)
def test_a_card_never_stops_a_conversion(card, words, license, published, out):
    (published / "README.md").write_bytes(card)
    report = ggmlq.quantize_file(published, out, "f16")
    assert general(out).get("license") == license
    assert warned(report, "README.md", words or "") == bool(words)


def test_sampling_settings_that_are_lost_are_named_and_damaged_ones_refused(published, out):
    edit_json(published / "generation_config.json", typical_p=0.9, num_beams=1)
    report = ggmlq.quantize_file(published, out, "f16", dry_run=True)
    assert warned(report, "cannot hold typical_p = 0.9;")
    edit_json(published / "generation_config.json", top_k="many")
    with pytest.raises(ggmlq.GgmlqError, match='top_k must be an integer, not "many"'):
        ggmlq.quantize_file(published, out, "f16")
    assert general(published)["license"] == "other"  # it can still be inspected


@pytest.mark.parametrize(
    "path",
    [
        "/home/anne/base", "/home/anne lee/base", "C:\\Users\\anne\\base", "~anne/base",
        "./anne/base", "../anne/base", "runs/anne/base", "file:///home/anne/base", "anne/base",
        "anne/base.jsonl", "anne/checkpoint-500", "outputs/base", "data/base",
    ],
)  # fmt: skip
def test_a_cards_local_path_is_neither_stored_nor_made_an_address(path, published, out):
    (published / "anne" / "base").mkdir(parents=True)
    (published / "README.md").write_text(
        f"---\nbase_model: {path}\ndatasets: [{path}]\nmodel_name: {path}\n"
        "description: Tuned from /home/anne/base, see https://example.org/a/b\n"
        f"tags:\n- base_model:adapter:{path}\n- {path}\n"
        "- base_model:org/name\n- doi:10.1/hf/2\n---\n"
    )
    ggmlq.quantize_file(published, out, "f16")
    keys = general(out)
    assert keys["tags"] == ["base_model:org/name", "doi:10.1/hf/2"]
    assert keys["description"] == "Tuned from base, see https://example.org/a/b"
    assert "anne" not in str(keys).lower() and "huggingface" not in str(keys)


def test_a_cards_repository_does_not_depend_on_the_folders_around(published, out, monkeypatch):
    (published / "README.md").write_text("---\nbase_model: org/base\ntags: [org/base]\n---\n")
    ggmlq.quantize_file(published, out, "f16")
    expected = out.read_bytes()
    assert general(out)["base_model.0.repo_url"] == "https://huggingface.co/org/base"
    (published.parent / "org" / "base").mkdir(parents=True)
    monkeypatch.chdir(published.parent)
    ggmlq.quantize_file(published, out, "f16", force=True)
    assert out.read_bytes() == expected


def test_a_text_model_is_not_tagged_with_what_it_lost(published):
    card = "---\ntags: [vision, audio, chat, revision]\npipeline_tag: image-text-to-text\n---\n"
    (published / "README.md").write_text(card)
    assert "image-text-to-text" in general(published)["tags"]
    text_config = json.loads((published / "config.json").read_text())
    write_json(published / "config.json", {"model_type": "llava", "text_config": text_config})
    assert general(published)["tags"] == ["chat", "revision", "text-generation"]


def test_a_thumbnail_is_not_taken_for_a_path():
    keys = text_values({"safetensors.modelspec.thumbnail": "data:image/jpeg;base64,/9j/4A/Q"})
    assert without_local_paths(keys) == keys


def test_merged_adapters_are_listed_in_order(llama, tmp_path, out):
    for name in ("parrot", "rum"):
        adapter(tmp_path / name, FACTORS)
    ggmlq.quantize_file(llama, tmp_path / "first.gguf", "f32", lora=tmp_path / "parrot")
    ggmlq.quantize_file(tmp_path / "first.gguf", out, "f32", lora=(tmp_path / "rum", 0.5))
    keys = metadata_of(out)
    assert keys["ggmlq.merged_adapters.names"] == ["parrot", "rum"]
    assert keys["ggmlq.merged_adapters.scales"] == [1, 0.5]


@pytest.mark.peer
def test_the_keys_are_those_of_llama_cpps_converter(tmp_path):
    import gguf

    name = "SmolLM2-135M-Instruct"
    download(f"HuggingFaceTB/{name}")
    source = f"hf://HuggingFaceTB/{name}"
    with ggmlq.open_model(source) as model:  # which fetches the card
        ours = {key: model.metadata[key] for key in model.metadata if "general." in key}
    clone = shutil.copytree(download(f"HuggingFaceTB/{name}"), tmp_path / name, symlinks=False,
                            ignore=shutil.ignore_patterns("*.safetensors"))  # fmt: skip
    writer = gguf.GGUFWriter(None, "llama")
    gguf.Metadata.load(model_path=clone, total_params=134_515_008).set_gguf_meta_model(writer)
    theirs = {key: field.value for key, field in writer.kv_data[0].items()}
    assert theirs["general.license"] == "apache-2.0"
    assert {key: ours.get(key) for key in theirs} == theirs


@pytest.mark.peer
def test_llama_cpp_starts_from_the_sampling_defaults(folder, out):
    random_model(folder, "llama")
    write_json(folder / "generation_config.json", SAMPLING)
    ggmlq.quantize_file(folder, out, "f32")
    log = complete(out, "a", "-n", 1, "-t", 1, "-c", 64, "-v").stderr
    for setting in ("temp = 0.250", "top_k = 20", "top_p = 0.500", "repeat_penalty = 1.500"):
        assert setting in log
