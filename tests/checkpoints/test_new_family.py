"""A new family is one file and one line of the registry, as docs/architecture.md shows."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import ggmlq
from ggmlq.checkpoints.families.llama import llama_table
from ggmlq.checkpoints.family import Family
from ggmlq.checkpoints.registry import FAMILIES
from ggmlq.runtimes.architectures import ARCHITECTURES, DECODER, LLAMA_CPP_ARCHITECTURES
from ggmlq.runtimes.image_architectures import ImageArchitecture
from testkit.checkpoints import adapter, checkpoint
from testkit.oracles import logit_error, random_model
from testkit.support import metadata_of, refused

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text("utf-8")


@pytest.fixture
def ernie(monkeypatch):
    [code] = re.findall(r"^```python file=ernie.py\n(.*?)^```", PAGE, re.M | re.S)
    module = {"__package__": "ggmlq.checkpoints.families"}
    exec(code, module)
    monkeypatch.setitem(FAMILIES, "ernie4_5", module["Ernie"]())


def _add_fourth_layer(tensors):
    tensors |= {name.replace(".0.", ".3."): x.copy() for name, x in tensors.items()}


def _llama_as(model_type, folder):
    checkpoint(folder, change=_add_fourth_layer, head_dim=16, num_hidden_layers=4)
    path = folder / "config.json"
    path.write_text(path.read_text().replace('"llama"', f'"{model_type}"'))


def test_it_gets_size_targets_adapters_and_layer_edits(ernie, folder, out, tmp_path):
    _llama_as("ernie4_5", folder)
    module = "model.layers.2.mlp.up_proj"
    factors = {f"{module}.lora_A.weight": (4, 64), f"{module}.lora_B.weight": (96, 4)}
    adapter(tmp_path / "a", factors)
    report = ggmlq.quantize_file(folder, out, "6bpw", lora=tmp_path / "a", prune_layers=[0])
    assert (report.warnings, metadata_of(out)["ernie4_5.block_count"]) == ((), 3)


def test_one_row_gives_it_estimated_importance(ernie, folder, out, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "ernie4_5", DECODER)
    _llama_as("ernie4_5", folder)
    report = ggmlq.quantize_file(folder, out, "q4_0", effort="best")
    assert report.tensors["blk.1.ffn_down.weight"].importance == "estimated"


@pytest.mark.parametrize("name", ["olmo2", "cohere2"])
def test_a_family_and_the_row_of_its_architecture_hide_nothing(name, folder, out, monkeypatch):
    """These have rows already, since llama.cpp gives every fourth layer full attention."""

    class New(Family):
        architecture = name
        table = llama_table()

    monkeypatch.setitem(FAMILIES, name, New())
    _llama_as(name, folder)
    with refused("layer 3 would run wrongly as layer 2"):
        ggmlq.quantize_file(folder, out, "q4_0", prune_layers=[0])

    row = replace(DECODER, layer_patterns=ARCHITECTURES[name].layer_patterns)
    monkeypatch.setitem(ARCHITECTURES, name, row)
    with refused("layer 3 would run wrongly as layer 2"):
        ggmlq.quantize_file(folder, out, "q4_0", prune_layers=[0])
    report = ggmlq.quantize_file(folder, out, "q4_0", prune_layers=[3], effort="best")
    assert report.tensors["blk.1.ffn_down.weight"].importance == "estimated"


def test_no_row_or_family_misspells_its_architecture():
    rows = {name for name, row in ARCHITECTURES.items() if not isinstance(row, ImageArchitecture)}
    assert rows <= LLAMA_CPP_ARCHITECTURES
    assert {family.architecture for family in FAMILIES.values() if not family.loader} <= rows


@pytest.mark.peer
def test_it_runs_in_llama_cpp(ernie, folder, out):
    model = random_model(folder, "ernie4_5", head_dim=16)
    ggmlq.quantize_file(folder, out, "f32")
    assert logit_error(out, model) < 1e-5
