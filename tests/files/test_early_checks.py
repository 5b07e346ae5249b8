"""What the headers and the arguments rule out is refused before any work."""

import os
from pathlib import Path

import pytest

from ggmlq import quantize_file
from ggmlq.files.input_file import InputFile
from ggmlq.source import SourceSpec
from testkit.support import needs_linux, refused


@pytest.mark.parametrize(
    "options",
    [{"target": "iq2_xs"}, {"tensor_type": "nothing=q8_0"}, {"override_kv": "a=b"},
     {"imatrix": "in.gguf"}, {"target": "0.1bpw"}, {"prune_layers": "0-3"}],
    ids=str,
)  # fmt: skip
def test_nothing_is_created_for_what_the_headers_rule_out(model, monkeypatch, options):
    monkeypatch.setattr(os, "open", lambda *arguments: pytest.fail("a file was created"))
    with refused():
        quantize_file(model, "out.gguf", **{"target": "q4_0"} | options)


@pytest.fixture
def no_weights_read(monkeypatch):
    def reader(*arguments):
        return lambda piece: pytest.fail("weights were read")

    monkeypatch.setattr(InputFile, "tensor_reader", reader)


@pytest.mark.parametrize("dry_run", [False, True])
def test_an_unreachable_size_or_a_missing_folder_is_refused_unread(model, no_weights_read, dry_run):
    for target in ("45bpw", "0.5bpw"):
        with refused("reachable range"):
            quantize_file(model, "out.gguf", target, dry_run=dry_run)
    for target in ("6bpw", "q8_0"):
        with refused("does not exist"):
            quantize_file(model, "missing/out.gguf", target, dry_run=dry_run)


@needs_linux
@pytest.mark.parametrize("target, dry_run", [("6bpw", False), ("q8_0", True)])
def test_a_read_only_folder_is_refused_unread(model, no_weights_read, target, dry_run):
    with refused("read-only"):
        quantize_file(model, "/proc/out.gguf", target, dry_run=dry_run)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("q4_0 --tensor-type attn_q=q4_k_m", "not a tensor type"),
        ("q4_0 --tensor-type-file types.txt", "not a regular expression"),
        ("q4_0 --exclude *.bias", "not a regular expression"),
        ("q4_0 --override-kv general.name=Mine", "KEY=TYPE:VALUE"),
        ("q4_0 --imatrix absent.imatrix", "absent.imatrix"),
        ("broken.toml", "not valid TOML"),
    ],
)
def test_mistyped_options_are_refused_before_any_download(cli, monkeypatch, arguments, words):
    monkeypatch.setattr(SourceSpec, "open", lambda *_, **__: pytest.fail("the source was opened"))
    Path("types.txt").write_text("*attn=q8_0")
    Path("broken.toml").write_text("base = q4_0")
    status, _, err = cli("quantize hf://owner/name out.gguf", arguments)
    assert status == 1 and words in err


@pytest.mark.parametrize("flag", ["--imatrix", "--metadata", "--tensor-type-file", "--mapping"])
def test_a_second_file_does_not_displace_the_first(cli, model, flag):
    status, _, err = cli("quantize in.gguf out.gguf q4_0", flag, "a", flag, "b")
    assert status == 2 and f"{flag} takes one file" in err


def test_an_imatrix_is_no_source(imatrix):
    with refused(imatrix, "not a model", "imatrix="):
        quantize_file(imatrix, "out.gguf", "q4_0")
