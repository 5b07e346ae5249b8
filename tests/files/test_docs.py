"""The examples of docs/command-line.md and docs/recipes.md, run as they are written."""

import json
import os
import re
from pathlib import Path

import pytest

from ggmlq import open_model
from testkit.builders import transformer, write_gguf
from testkit.support import types_in

DOCS = Path(__file__).parents[2] / "docs"
REFERENCE, RECIPES = (
    (DOCS / name).read_text("utf-8") for name in ("command-line.md", "recipes.md")
)
RESULT = Path("model.gguf")


def blocks(text):
    return re.findall(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```", text, re.M | re.S)


def section(title):
    return RECIPES.split(f"\n## {title}\n")[1].split("\n## ")[0]


@pytest.fixture
def follow(cli):
    """Saves the files and runs the commands of a piece of text. Returns the result's types."""
    write_gguf("model-f16.gguf", *transformer(layers=8, rows=16))

    def run(text):
        for language, name, code in blocks(text):
            if name:
                Path(name).write_text(code)
            for line in code.splitlines() if language == "sh" else ():
                status, _, err = cli(line.removeprefix("ggmlq "))
                assert status == 0 and "warning" not in err, err
        with open_model(RESULT) as model:
            return types_in(model)

    return run


def test_the_four_commands(follow):
    assert follow(REFERENCE)["output.weight"] == "Q6_K"


def test_size_target_and_its_saved_plan(follow):
    follow(section("Size targets"))
    limit = 5.5 / 8 * sum(tensor.size for tensor in transformer(layers=8, rows=16)[0].values())
    assert 0.99 * limit <= RESULT.stat().st_size <= limit
    direct = RESULT.read_bytes()
    os.unlink(RESULT)
    follow(section("Saving a plan"))
    assert RESULT.read_bytes() == direct


def test_recipe_as_a_file_and_in_python(follow):
    types = follow(section("Recipes"))
    assert [types[f"blk.{n}.attn_k.weight"] for n in (1, 2)] == ["Q8_0", "Q4_K"]
    assert types["token_embd.weight"] == "F16" and list(types)[-1].startswith("blk.6.")
    from_file = RESULT.read_bytes()
    os.unlink(RESULT)
    exec(blocks(section("Recipes"))[-1][2], {})
    assert RESULT.read_bytes() == from_file


def test_deepspeed_config(follow):
    types = follow(section("Training configs"))
    names = ("blk.3.attn_q", "blk.3.attn_output", "blk.3.ffn_down", "token_embd")
    assert [types[f"{name}.weight"] for name in names] == ["Q8_0", "Q8_0", "Q4_0", "F16"]


def test_every_flag_and_json_field_is_documented(cli, model):
    for command in ("quantize", "inspect", "compare"):
        flags = re.findall(r"^  (--[a-z-]+)", cli(command, "--help").out, re.M)
        assert [flag for flag in flags if flag not in REFERENCE] == []
    for command in ("quantize in.gguf q4_0", "inspect in.gguf", "compare in.gguf in.gguf"):
        result = json.loads(cli(command, "--json").out)
        assert [
            key for key in (*result, *result["tensors"][0]) if f"`{key}`" not in REFERENCE
        ] == []
