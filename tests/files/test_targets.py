"""A TARGET in the spellings and places that people give it."""

import os
from pathlib import Path

import pytest

from ggmlq import quantize_file
from testkit.builders import (
    legacy_bytes,
    legacy_tensors,
    transformer,
    write_gguf,
)
from testkit.support import contents, plan, refused, types_in, warned


@pytest.fixture
def whisper():
    converted, copied = legacy_tensors("whisper", width=256)
    Path("in.bin").write_bytes(legacy_bytes("whisper", converted | copied))
    return "in.bin"


def test_a_target_in_the_destinations_place(cli, model):
    Path("old.gguf").write_text("older")
    for name in ("out.gguf", "old.gguf", "out"):
        status, _, err = cli("quantize in.gguf q4_k_m", name)
        assert status == 1 and "order is swapped" in err
    assert "order is swapped" in cli("quantize in.gguf recipe.toml old.gguf").err
    status, _, err = cli("quantize in.gguf q4_k_m q8_0")
    assert status == 1 and "both targets" in err and "release" in err
    assert not os.path.exists("q4_k_m") and cli("quantize in.gguf ./q4_k_m q8_0").status == 0
    status, _, err = cli("quantize in.gguf q4_k_m q5_k_m q8_0")
    assert status == 2 and "release" in err


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("fp16", "f16"), ("float32", "f32"), ("bfloat16", "bf16"), ("60k", "60KB"), (".06M", "60KB")],
)
def test_other_spellings(model, typed, meant):
    assert types_in(plan(model, typed)) == types_in(plan(model, meant))


@pytest.mark.parametrize(("wide", "plain"), [("Q4_K_L", "q4_k_m"), ("q3_k_xl", "q3_k_l")])
def test_presets_with_a_wide_embedding_and_output(model, wide, plain):
    ends = {"output_tensor_type": "q8_0", "token_embedding_type": "q8_0"}
    assert quantize_file(model, "a.gguf", wide).target == wide.upper()
    quantize_file(model, "b.gguf", plain, **ends)
    assert contents(".")["a.gguf"] == contents(".")["b.gguf"]


def test_llama_quantizes_other_flags(cli, model):
    assert cli("quantize -t 4 --max-buffer-size 512 in.gguf out.gguf q4_0")[::2] == (0, "")


@pytest.mark.parametrize(("target", "words"), [("4,5bpw", "comma"), ("4.5", "no unit")])
def test_mistyped_sizes(model, whisper, target, words):
    for source in (model, whisper):
        with refused(words, "4.5bpw"):
            plan(source, target)


def test_a_size_for_a_legacy_file_gives_the_best_type_that_fits(whisper):
    sizes = {name: plan(whisper, name).nbytes for name in ("F16", "Q6_K", "Q5_K", "Q5_1", "Q2_K")}
    assert plan(whisper, f"{sizes['F16']}B").target == "F16"
    assert plan(whisper, f"{sizes['Q6_K']}B").target == "Q6_K"
    assert plan(whisper, f"{sizes['Q5_1']}B").target == "Q5_K"
    with refused("smallest is Q2_K", sizes["Q2_K"]):
        plan(whisper, f"{sizes['Q2_K'] - 1}B")


def test_a_legacy_file_that_is_named_as_a_gguf(whisper):
    with refused("out.gguf", "legacy", ".bin"):
        quantize_file(whisper, "out.gguf", "q8_0")
    assert not warned(quantize_file(whisper, "out.bin", "q8_0"), "legacy")


def test_hints_that_would_not_help_are_left_out(cli, model):
    assert "--imatrix" in cli("quantize in.gguf 1bpw").err
    write_gguf("odd.gguf", *transformer(width=96))
    assert "--imatrix" not in cli("quantize odd.gguf 1bpw").err
    assert "Closest" not in cli("quantize in.gguf out.gguf model-f32.txt").err


def test_a_model_in_the_targets_place(cli, model):
    assert cli("quantize in.gguf out.safetensors").status == 2
    assert "does not exist" in cli("quantize in.gguf out.gguf no.gguf").err
