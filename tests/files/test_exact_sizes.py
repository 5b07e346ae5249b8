"""A size target gives weights on a grid the smallest type that holds them exactly."""

import numpy as np
import pytest

from ggmlq import QType, dequantize_array, quantize_array, quantize_file
from testkit import builders
from testkit.support import float_tensors, raw_tensors, relative_rmse, types_in
from testkit.weights import on_grid


def write_model(change):
    """The layers' matrices are changed. The embedding and the output stay ordinary."""
    tensors, metadata = builders.transformer(rows=32)
    changed = [name for name, x in tensors.items() if name.startswith("blk.") and x.ndim == 2]
    for name in changed:
        tensors[name] = change(tensors[name].astype(np.float32)).astype(np.float16)
    builders.write_gguf("in.gguf", tensors, metadata)
    return changed


def decoded_from(qtype):
    return lambda x: dequantize_array(quantize_array(x, qtype), qtype)


@pytest.mark.parametrize(
    "change, expected",
    [
        (lambda x: on_grid(x, "ternary", x.size), "TQ1_0"),
        (lambda x: on_grid(x, "minimum", 256), "Q4_K"),
        (decoded_from(QType.Q4_0), "Q4_0"),
        (decoded_from(QType.Q3_K), "Q3_K"),
        (decoded_from(QType.Q6_K), "Q6_K"),
    ],
)
@pytest.mark.parametrize("target", ["10bpw", "16bpw"])
def test_spare_bytes_are_not_spent_on_exact_tensors(change, expected, target):
    changed = write_model(change)
    report = quantize_file("in.gguf", "out.gguf", target)
    types, before, after = types_in(report), float_tensors("in.gguf"), float_tensors("out.gguf")
    assert {types[name] for name in changed} == {expected}
    assert max(relative_rmse(before[name], after[name]) for name in changed) < 2**-11
    assert types["output.weight"] == "F16"
    assert any(f"{len(changed)} tensors already lie on a grid" in text for text in report.notices)


def test_a_tight_target_still_takes_smaller_types():
    changed = write_model(decoded_from(QType.Q6_K))
    report = quantize_file("in.gguf", "out.gguf", "4.5bpw")
    assert {types_in(report)[name] for name in changed} - {"Q6_K"}


def test_a_target_beyond_the_float_type_loses_nothing():
    write_model(lambda x: on_grid(x, "ternary", x.size))
    quantize_file("in.gguf", "out.gguf", "20bpw")
    assert raw_tensors("out.gguf") == raw_tensors("in.gguf")
