"""What the headers and the arguments rule out is refused before any work."""

import os

import pytest

from ggmlq import quantize_file
from ggmlq.files.input_file import InputFile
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
