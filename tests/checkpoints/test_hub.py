"""Which files hf:// fetches, with a folder standing in for the Hub."""

import sys
from types import SimpleNamespace

import pytest

import ggmlq
from ggmlq.files.hub import as_location, parse_address
from testkit.checkpoints import assert_close, checkpoint, edit_json, shard
from testkit.support import float_tensors


class EntryNotFoundError(Exception):
    pass


class LocalEntryNotFoundError(EntryNotFoundError):
    pass


@pytest.fixture
def hub(folder, monkeypatch):
    def download(repository, name, revision):
        client.asked.append((repository, name, revision))
        if not (folder / name).exists():
            raise EntryNotFoundError
        if name in client.unreachable:
            raise LocalEntryNotFoundError("no connection")
        return folder / name

    errors = SimpleNamespace(
        EntryNotFoundError=EntryNotFoundError, LocalEntryNotFoundError=LocalEntryNotFoundError
    )
    client = SimpleNamespace(hf_hub_download=download, utils=errors, asked=[], unreachable=[])
    client.list_repo_files = lambda repository, revision: [path.name for path in folder.iterdir()]
    monkeypatch.setitem(sys.modules, "huggingface_hub", client)
    monkeypatch.setitem(sys.modules, "huggingface_hub.utils", errors)
    return client


def test_only_the_needed_files_are_fetched(hub, folder, convert):
    shard(folder, checkpoint(folder))
    needed = sorted(path.name for path in folder.iterdir())
    for name in ("consolidated.safetensors", "pytorch_model.bin", "vocab.json", "figure.png"):
        (folder / name).touch()
    assert_close(convert("hf://owner/name@refs/pr/1"), float_tensors(folder))
    assert sorted(hub.asked) == [("owner/name", name, "refs/pr/1") for name in needed]


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("config.json", {"model_type": "mamba"}, "mamba"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("tokenizer.json", {"pre_tokenizer": None}, "pre_tokenizer=NAME"),
    ],
)
def test_refusals_come_before_the_weights(name, change, words, hub, llama, refused):
    edit_json(llama / name, **change)
    refused(words, "hf://owner/name")
    assert {name for _, name, _ in hub.asked} <= {"config.json", "tokenizer.json"}


def test_failures_are_explained(hub, llama, refused, monkeypatch):
    refused("not of the form", "hf://owner/name/../file.safetensors")
    refused(
        "has no .model.safetensor.bin.*Closest: model.safetensors", "hf://o/n/model.safetensor.bin"
    )
    refused("write hf://owner/name", "owner/name")
    refused("not on the Hugging Face Hub", "https://example.org/model.gguf")
    hub.unreachable.append("tokenizer.json")
    refused(r"tokenizer.json could not be fetched \(no connection\)", "hf://owner/name")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    refused("`hub` extra", "hf://owner/name")


def test_slips_in_the_command_come_before_any_download(hub, llama, tmp_path):
    with pytest.raises(ggmlq.GgmlqError, match="Closest: Q4_"):
        ggmlq.quantize_file("hf://owner/name", tmp_path / "out.gguf", "q4_9")
    with pytest.raises(ggmlq.GgmlqError, match="does not exist"):
        ggmlq.quantize_file("hf://owner/name", tmp_path / "absent" / "out.gguf", "q4_0")
    assert hub.asked == []


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("hf://gpt2", ("gpt2", "", None)),
        ("hf://o/n.gguf/", ("o/n.gguf", "", None)),
        ("hf://o/n@my/branch", ("o/n", "", "my/branch")),
        ("hf://o/n/unet", ("o/n", "unet", None)),
        ("hf://o/n/a/f.gguf@v1", ("o/n", "a/f.gguf", "v1")),
        ("hf://o/n@refs/pr/2/f.gguf", ("o/n", "f.gguf", "refs/pr/2")),
        ("https://huggingface.co/o/n?library=x", ("o/n", "", None)),
        ("huggingface.co/o/n/discussions", ("o/n", "", None)),
        ("https://hf.co/gpt2/tree/main", ("gpt2", "", None)),
        ("https://huggingface.co/o/n/tree/refs%2Fpr%2F2/unet", ("o/n", "unet", "refs/pr/2")),
        ("https://huggingface.co/o/n/blob/v1/a%20b.gguf", ("o/n", "a b.gguf", "v1")),
        ("https://huggingface.co/o/n/resolve/main/f.bin?download=true", ("o/n", "f.bin", None)),
        ("https://huggingface.co/o/n?show_file_info=f.gguf", ("o/n", "f.gguf", None)),
    ],
)
def test_addresses(text, parts):
    assert parse_address(as_location(text)) == parts
