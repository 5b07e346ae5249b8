"""A mapping of the user's own."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from testkit.checkpoints import assert_close, random_tensors, write_json
from testkit.support import metadata_of

SHAPES = {"emb.weight": (6, 32), "l.0.kv.weight": (8, 32), "l.1.kv.weight": (8, 32), "step": (1,)}
RULES = [
    {"from": "emb.*", "to": ["in.*", "out.*"], "scale": "width / 16"},
    {"from": "l.{n}.kv.weight", "to": "blk.{n}.k.weight", "rows": [0, "width / 8"]},
    {"from": "l.{n}.kv.weight", "to": "blk.{n}.v.weight", "rows": [4]},
    {"from": "step", "drop": True},
]
MAPPING = {
    "version": 1, "architecture": "toy", "layers": "depth", "vocabulary": False, "tensors": RULES,
    "metadata": {"block_count": "depth", "a": {"b": {"float": "width"}}, "c": 0.5, "d": True,
                 "general.name": {"string": "Toy"}},
}  # fmt: skip


@pytest.fixture
def toy(folder):
    folder.mkdir()
    save_file(random_tensors(SHAPES), folder / "model.safetensors")
    write_json(folder / "config.json", {"depth": 2, "width": 32})
    return folder


def test_as_data_and_as_a_file(toy, convert, out, tmp_path):
    source = random_tensors(SHAPES)
    expected = dict.fromkeys(("in.weight", "out.weight"), 2 * source["emb.weight"])
    for n in range(2):
        halves = np.split(source[f"l.{n}.kv.weight"], 2)
        expected[f"blk.{n}.k.weight"], expected[f"blk.{n}.v.weight"] = halves
    assert_close(convert(toy, mapping=MAPPING), expected)
    path = write_json(tmp_path / "toy.json", MAPPING)
    assert_close(convert(toy / "model.safetensors", mapping=path), expected)
    keys = {"toy.block_count": 2, "toy.a.b": 32.0, "toy.c": 0.5, "toy.d": True}
    assert metadata_of(out).items() >= (keys | {"general.name": "Toy"}).items()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tensors": RULES[:3]}, "'step' matches no rule"),
        ({"tensors": [*RULES, {"from": "s*", "drop": True}]}, "'step' matches twice"),
        ({"tensors": [*RULES, {"from": "x", "to": "y"}]}, "'x' is missing.* 'y' unfilled"),
        ({"tensors": [*RULES[:3], {"from": "step", "to": "in.weight"}]}, "both become 'in.weight'"),
        ({"tensors": [*RULES[:3], {"from": "step", "to": "s", "transpose": True}]}, "transposed"),
        ({"tensors": [*RULES[:3], {"from": "step", "to": "s", "rotary": 3}]}, "not 3 heads"),
        ({"tensors": [*RULES[:3], {"from": "step", "to": "s", "rows": [5]}]}, "no rows from 5"),
        ({"tensors": [{"from": "a.{n}", "to": "b"}]}, "same wildcards"),
        ({"tensors": [{"from": "a", "to": "b", "transposed": True}]}, "Closest: transpose"),
        ({"tensors": [{"from": "a"}]}, r"tensors\[0\].to is missing"),
        ({"layers": None}, "`layers` must give"),
        ({"layers": "depth ** 2"}, "a formula"),
        ({"layers": "deep"}, "deep is missing"),
        ({"version": 2}, "version must be 1"),
    ],
)
def test_mistakes_are_named(change, words, toy, refused):
    refused(words, toy, mapping=MAPPING | change)
