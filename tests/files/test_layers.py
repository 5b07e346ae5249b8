"""Dropping and reordering layers that the runtime knows by their number."""

import pytest

import ggmlq
from ggmlq import Recipe, quantize_file
from testkit.builders import transformer, write_gguf
from testkit.support import plan, refused


def with_keys(architecture, **keys):
    tensors, metadata = transformer(architecture, layers=12, width=32, rows=2)
    keys = {f"{architecture}.{key.replace('__', '.')}": value for key, value in keys.items()}
    return write_gguf("in.gguf", tensors, metadata | keys)


@pytest.mark.parametrize(
    "architecture, keys, fine, wrong",
    [
        ("gemma2", {}, "0-3,6-10", "0,2-11"),
        ("gemma3", {}, "6-11,0-4", "0-3,5-11"),
        ("gemma3", {}, "0-3,6-11", "5,0-4"),
        ("gemma3", {"attention__sliding_window_pattern": 3}, "0-2,6-11", "1-11"),
        ("modern-bert", {}, "0,2,1,3-11", "1-11"),
        ("qwen35", {}, "0-3,8-11", "0-1,3-11"),
        ("smollm3", {}, "4-11", "3-11"),
        ("new", {"full_attention_interval": 2}, "2-11", "1-11"),
        ("deepseek2", {"leading_dense_block_count": 2}, "1-11", "2,0-1"),
        ("glm4moe", {"nextn_predict_layers": 1}, "1-11", "11,0-10"),
        ("gemma4", {"attention__shared_kv_layers": 4}, "0-11", "0-10"),
    ],
)
def test_layers_that_the_runtime_knows_by_number(architecture, keys, fine, wrong):
    source = with_keys(architecture, **keys)
    assert plan(source, Recipe("copy", keep_layers=fine)).tensors
    with refused("in.gguf", "cannot take these layers"):
        plan(source, Recipe("copy", keep_layers=wrong))


def test_counts_and_flags_follow_the_layers():
    flags = [n % 3 == 0 for n in range(12)]
    counts = {"leading_dense_block_count": 3, "nextn_predict_layers": 1}
    source = with_keys("gemma3", attention__sliding_window_pattern=flags, **counts)
    quantize_file(source, "out.gguf", "copy", prune_layers="1,11")
    with ggmlq.open_model("out.gguf") as model:
        assert [model.metadata[f"gemma3.{key}"] for key in counts] == [2, 0]
        assert model.metadata["gemma3.attention.sliding_window_pattern"] == flags[:1] + flags[2:11]
