"""`--context`, with which a size is the memory that llama.cpp takes."""

import json
from pathlib import Path

import pytest

from ggmlq import quantize_file, release_model
from testkit import seeing
from testkit.builders import I32, Typed, transformer, write_gguf
from testkit.support import plan, refused, types_in

TOKEN = 2 * 2 * 256  # the bytes of its key and value in one layer


def memory(cli, path, context):
    return json.loads(cli("inspect --json --context", context, path).out)["memory"]


@pytest.mark.parametrize("tied", [False, True])
def test_the_size_is_filled_and_never_passed(cli, tied):
    write_gguf("in.gguf", *transformer(rows=64, tied=tied))
    least, most = (plan("in.gguf", x, context=300, pure=True).memory for x in ("iq4_xs", "q8_0"))
    for size in range(least, most, (most - least) // 3):
        report = quantize_file("in.gguf", "out.gguf", f"{size}B", context=300, force=True)
        assert size - (most - least) / 8 < report.memory <= size
        assert memory(cli, "out.gguf", 300) == report.memory > 10 * report.nbytes


def test_other_targets_only_report_it(model, cli):
    for target in ("q4_0", "6bpw"):
        plain, told = plan(model, target), plan(model, target, context=4096)
        assert types_in(plain) == types_in(told) and plain.memory is None
        assert told.memory > 4 * 4096 * TOKEN
    assert "MiB in llama.cpp" in cli("quantize in.gguf q4_0 --context 4096").out
    assert "in llama.cpp, at 64 tokens" in cli("inspect in.gguf").out


def test_dropped_layers_keep_no_cache(model):
    whole, half = (plan(model, "f16", context=4096, prune_layers=x) for x in ([], [2, 3]))
    saved = whole.nbytes - half.nbytes + 2 * 4096 * TOKEN
    assert whole.memory - half.memory == pytest.approx(saved, rel=0.011)


def test_a_tied_embedding_that_the_cpu_rearranges_counts_twice():
    write_gguf("in.gguf", *transformer(rows=64, tied=True))
    q4_k, q5_k = (
        plan("in.gguf", "q8_0", context=9, token_embedding_type=x) for x in ("q4_k", "q5_k")
    )
    assert q4_k.nbytes < q5_k.nbytes and q4_k.memory > q5_k.memory


def test_a_projector_shares_the_size():
    seeing.smolvlm(Path("seer"))
    blind, both = (plan("seer", "q8_0", context=256, mmproj=x) for x in ("none", "f16"))
    assert both.memory - blind.memory > sum(t.nbytes for t in both.projector.tensors)
    assert both.memory >= plan("seer", f"{both.memory}B", context=256).memory > blind.memory
    assert plan("seer", f"{both.memory}B", context=256, mmproj="none").nbytes > both.nbytes


def test_what_cannot_fit_or_be_told_is_refused(model, cli):
    with refused("cannot run in 8MiB at 4,096 tokens", "smaller context"):
        quantize_file(model, "out.gguf", "8MiB", context=4096)
    with refused("context"):
        quantize_file(model, "out.gguf", "8GiB", context=0)
    for architecture, reason in [("deepseek32", "cache"), ("bert", "generates no text")]:
        write_gguf("odd.gguf", *transformer(architecture))
        with refused(reason, "Leave out context"):
            quantize_file("odd.gguf", "out.gguf", "8GiB", context=4096)
        assert reason in cli("inspect odd.gguf --context 4096").err
        assert json.loads(cli("inspect odd.gguf --json").out)["memory"] is None


def test_llama_4_has_one_window_whatever_it_states(cli):
    tensors, metadata = transformer("llama4", layers=4)

    def with_window(window):
        write_gguf("in.gguf", tensors, metadata | {"llama4.attention.sliding_window": window})
        return memory(cli, "in.gguf", 32768)

    assert with_window(1024) == with_window(8192) < with_window(0)


def test_a_negative_layer_count_does_not_stop_inspect(cli):
    tensors, metadata = transformer()
    write_gguf("in.gguf", tensors, metadata | {"llama.block_count": Typed(I32, -1)})
    assert json.loads(cli("inspect in.gguf --json").out)["memory"] is None


def test_a_release_takes_it_and_the_card_shows_it(model, cli):
    size = plan(model, "q5_0", context=512).memory
    first = release_model(model, "out", ["q8_0", f"{size}B"], context=512)
    assert first.files[1].memory == memory(cli, first.files[1].paths[0], 512) <= size
    assert "| Memory |" in Path(first.card).read_text() and "-c 512" in Path(first.card).read_text()
    second = release_model(model, "out", ["q8_0", f"{size}B"], context=256)
    assert {file.target: file.kept for file in second.files} == {"Q8_0": True, f"{size}B": False}
