"""A flag that sets some tensors' types applies to them, and to no others."""

import numpy as np
import pytest

from testkit.builders import transformer, write_gguf
from testkit.support import plan, refused, types_in


@pytest.mark.parametrize("options", [{"target": "q4_0", "pure": True}, {"target": "f32"}], ids=str)
def test_a_tensor_type_applies_without_a_mixture(model, options):
    report = plan(model, tensor_type={"attn_q": "q6_k"}, **options)
    assert report.tensors["blk.2.attn_q.weight"].qtype.name == "Q6_K" and not report.warnings


@pytest.mark.parametrize("preset", ["q4_k_m", "q4_k_s", "q3_k_m"])
@pytest.mark.parametrize(
    "options",
    [{"exclude": r"blk\.[01]\."}, {"tensor_type": {r"blk\.[01]\.": "q8_0"}}, {"keep_split": True}],
    ids=str,
)
def test_no_other_tensor_changes_its_type(preset, options):
    tensors, metadata = transformer(layers=16, hollow=True)
    write_gguf("in.gguf", dict(sorted(tensors.items())), metadata)  # blk.10 before blk.2
    plain, changed = types_in(plan("in.gguf", preset)), types_in(plan("in.gguf", preset, **options))
    others = [name for name in plain if not name.startswith(("blk.0.", "blk.1."))]
    assert [changed[name] for name in others] == [plain[name] for name in others]


def test_include_is_not_suggested_for_integers():
    write_gguf("in.gguf", {"ids": np.zeros((1, 32), np.int32)}, {"general.architecture": "mine"})
    with refused("integers", "Leave it out"):
        plan("in.gguf", "q4_0", tensor_type="ids=q8_0")
