"""The commands' pages: their examples run as written, and they name every flag and JSON field."""

import json
import os
import re
from pathlib import Path

import pytest

from ggmlq import open_model
from testkit.builders import transformer, write_gguf
from testkit.checkpoints import checkpoint
from testkit.runnable import write_decoder
from testkit.support import types_in

DOCS = Path(__file__).parents[2] / "docs"
REFERENCE, RECIPES, CONFIGS, CALIBRATION, RELEASING = (
    (DOCS / f"{name}.md").read_text("utf-8")
    for name in ("command-line", "recipes", "training-configs", "calibration", "releasing")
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


def test_deepspeed_config_on_a_gguf_source(follow):
    types = follow(CONFIGS.split("\n## ")[0].replace("my-model", "model-f16.gguf"))
    names = ("blk.1.attn_q", "blk.1.attn_output", "blk.1.ffn_down", "token_embd")
    assert [types[f"{name}.weight"] for name in names] == ["Q8_0", "Q8_0", "Q4_0", "F16"]


def undocumented(words, page):
    return [word for word in words if not re.search(f"`{word}[` ]", page)]


def flags_of(cli, command):
    flags = set(re.findall(r"^  (--[a-z-]+)", cli(command, "--help").out, re.M))
    assert flags
    return flags


def test_every_flag_is_documented(cli):
    for command in ("quantize", "inspect", "compare"):
        assert undocumented(flags_of(cli, command), REFERENCE) == []
    for command in ("calibrate", "evaluate"):
        assert undocumented(flags_of(cli, command), CALIBRATION) == []
    # The page on releasing says which of quantize's flags it lacks, and names only its own.
    release, quantize = flags_of(cli, "release"), flags_of(cli, "quantize")
    assert undocumented(release ^ quantize, RELEASING) == []


def test_the_page_on_verifying_names_every_flag_and_field(cli, monkeypatch):
    page = (DOCS / "verifying.md").read_text("utf-8")
    monkeypatch.setattr("ggmlq.verification.original.find_spec", lambda name: None)
    checkpoint(Path("my-model"))
    cli("quantize my-model model.gguf q8_0")
    result = json.loads(cli(blocks(page)[0][2].removeprefix("ggmlq "), "--json").out)
    assert undocumented([*flags_of(cli, "verify"), *result, *result["findings"][0]], page) == []


def test_every_json_field_is_documented(cli, model):
    for command in ("quantize in.gguf q4_0", "inspect in.gguf", "compare in.gguf in.gguf"):
        result = json.loads(cli(command, "--json").out)
        assert undocumented([*result, *result["tensors"][0]], REFERENCE) == []


@pytest.mark.peer
def test_calibrating_and_evaluating(cli):
    write_decoder("model-f16.gguf")
    calibrate, quantize, evaluate = blocks(CALIBRATION)[0][2].replace("ggmlq ", "").splitlines()
    calibrated = json.loads(cli(calibrate, "--tokens 64 --threads 1 --json").out)
    assert cli(quantize).status == 0
    evaluated = json.loads(cli(evaluate, "--tokens 64 --threads 1 --json").out)
    assert undocumented([*calibrated, *evaluated, *evaluated["models"][0]], CALIBRATION) == []
