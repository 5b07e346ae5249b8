"""How a size target judges tensors, and when it is suggested."""

import numpy as np
import pytest

from testkit.builders import transformer, weights, write_gguf
from testkit.support import plan, refused


def test_odd_rows_are_mentioned_once_with_a_size_that_works():
    write_gguf("in.gguf", *transformer(layers=8, width=576, rows=32))
    [warning] = plan("in.gguf", "q4_k_m").warnings
    size = next(word for word in warning.split() if word.endswith("bpw"))
    assert "576" in warning and not plan("in.gguf", size).warnings


def test_planning_a_size_reports_progress_and_can_be_stopped(model):
    calls = []
    plan(model, "6bpw", progress=lambda done, total: calls.append(done))
    assert len(calls) > 20 and set(calls) == {0}
    with refused(error=ZeroDivisionError):
        plan(model, "6bpw", progress=lambda done, total: 1 / done)


def bits_by_name(tensors, target, metadata=None):
    report = plan(write_gguf("in.gguf", tensors, metadata), target)
    return {tensor.name: tensor.qtype.bits_per_weight for tensor in report.tensors}


@pytest.mark.parametrize("empty", [np.s_[::2], np.s_[1::2], np.s_[8:]], ids=str)
def test_a_size_target_looks_past_rows_of_zeros(empty):
    tensors = {f"t{n}.weight": weights(512, 256, seed=n) for n in range(4)}
    tensors["t0.weight"][empty] = 0
    assert bits_by_name(tensors, "5.6bpw")["t0.weight"] >= 4.5


@pytest.mark.parametrize("key", [{"new.attention.causal": False}, {"new.pooling_type": 1}])
def test_an_encoders_embedding_is_no_output_matrix(key):
    tensors, metadata = transformer("new", layers=4, rows=64, tied=True)
    as_output = bits_by_name(tensors, "6bpw", metadata)["token_embd.weight"]
    assert bits_by_name(tensors, "6bpw", metadata | key)["token_embd.weight"] < as_output


def test_other_stacks_are_judged_as_the_main_one_is():
    tensors, metadata = transformer("t5", layers=6, rows=64)
    renamed = {name.replace("blk.", "enc.blk."): values for name, values in tensors.items()}
    main, other = bits_by_name(tensors, "900KB", metadata), bits_by_name(renamed, "900KB", metadata)
    same = [other[name.replace("blk.", "enc.blk.")] == bits for name, bits in main.items()]
    assert sum(same) >= len(same) - 2  # the longer names take a few bytes
