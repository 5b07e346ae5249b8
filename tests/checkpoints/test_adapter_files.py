"""A PEFT folder as the source gives an adapter that llama.cpp applies itself."""

import shutil

import numpy as np
import pytest

import ggmlq
from ggmlq.checkpoints.parts.tables import PLUS_ONE, regrouped
from testkit import decoders
from testkit.checkpoints import adapter, checkpoint, edit_json
from testkit.oracles import logit_error, random_model
from testkit.support import metadata_of, types_in

from .test_peft import CONV1D, PATTERNS, trained


def factors(rank=4, **modules):
    shapes = {}
    for module, (outputs, inputs) in modules.items():
        shapes[f"{module}.lora_A.weight"] = (rank, inputs)
        shapes[f"{module}.lora_B.weight"] = (outputs, rank)
    return shapes


ATTENTION = "model.layers.1.self_attn"
QUERY = factors(**{f"{ATTENTION}.q_proj": (64, 64)})
LOOKUP = {"model.embed_tokens.lora_embedding_A": (4, 300)}
LOOKUP |= {"model.embed_tokens.lora_embedding_B": (64, 4)}
OPT_LAYER = "model.decoder.layers.0"
CASES = {
    "llama": (
        QUERY | factors(2, **{f"{ATTENTION}.k_proj": (32, 64)}),
        {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"q_proj": 3}},
    ),
    "gpt2": (factors(**{"transformer.h.2.attn.c_attn": (192, 64)}), {"fan_in_fan_out": True}),
    "opt": (
        factors(**{f"{OPT_LAYER}.self_attn.{x}_proj": (64, 64) for x in "vq"})
        | factors(**{f"{OPT_LAYER}.fc1": (96, 64), f"{OPT_LAYER}.fc2": (64, 96)}),
        {},
    ),
}


@pytest.fixture
def peft(tmp_path):
    return tmp_path / "pirate-voice"


@pytest.mark.parametrize("model_type", CASES)
def test_the_factors_make_the_change_that_merging_makes(model_type, folder, peft, convert, out):
    shapes, settings = CASES[model_type]
    checkpoint(folder, model_type)
    adapter(peft, shapes, base_model_name_or_path=str(folder), **settings)
    assert_same_change(folder, peft, convert, out)


@pytest.mark.parametrize("case", decoders.CONFIGS)
def test_every_decoder(case, folder, peft, convert, out):
    config, tensors = decoders.build(case)
    decoders.save(folder, config, tensors)
    matrices = {
        name.removesuffix(".weight"): values.shape
        for name, values in tensors.items()
        if ".layers." in name and name.endswith(".weight") and values.ndim == 2
    }
    adapter(peft, factors(**matrices), base_model_name_or_path=str(folder))
    assert_same_change(folder, peft, convert, out)


def assert_same_change(folder, peft, convert, out):
    base, merged, found = convert(folder), convert(folder, lora=peft), convert(peft)
    changed = {name for name in base if not np.array_equal(base[name], merged[name])}
    assert set(found) == {f"{name}.lora_{x}" for name in changed for x in "ab"}
    for name in changed:
        a, b = found[f"{name}.lora_a"], found[f"{name}.lora_b"]
        change = metadata_of(out)["adapter.lora.alpha"] / len(a) * b @ a
        np.testing.assert_allclose(change, merged[name] - base[name], atol=1e-5)


def test_it_says_what_it_is_and_takes_a_type(llama, peft, out, tmp_path):
    adapter(peft, QUERY, base_model_name_or_path=str(llama))
    (llama / "model.safetensors").unlink()  # only config.json is needed
    assert set(types_in(ggmlq.quantize_file(peft, out, "f16")).values()) == {"F16"}
    keys = metadata_of(out)
    assert [keys[f"general.{key}"] for key in ("type", "architecture", "name")] == [
        "adapter", "llama", "Pirate Voice"
    ]  # fmt: skip
    assert (keys["adapter.type"], keys["adapter.lora.alpha"]) == ("lora", 8)
    assert tmp_path.name.encode() not in out.read_bytes()


@pytest.mark.parametrize("card", ["", "base_model: {0}\ntags:\n- base_model:adapter:{0}\n"])
def test_a_base_that_was_not_read_from_the_hub_gets_no_address(llama, peft, out, card):
    adapter(peft, QUERY, base_model_name_or_path="hospitals/acme")
    shutil.copy(llama / "config.json", peft)
    (peft / "README.md").write_text(f"---\n{card.format('hospitals/acme')}license: mit\n---\n")
    ggmlq.quantize_file(peft, out, "f16")
    assert b"hospitals" not in out.read_bytes().lower()
    assert metadata_of(out)["general.base_model.0.name"] == "Acme"


def test_finding_the_base(llama, peft, refused, convert):
    adapter(peft, QUERY, base_model_name_or_path="./model")  # from where it was trained
    assert len(convert(peft)) == 2
    edit_json(peft / "adapter_config.json", base_model_name_or_path="/elsewhere/model")
    refused("adapter for '/elsewhere/model'.*Copy the base model's config.json", peft)
    shutil.copy(llama / "config.json", peft)
    assert len(convert(peft)) == 2
    refused("lora= does not apply", peft, lora=peft)


@pytest.mark.parametrize(
    ("shapes", "settings", "words"),
    [
        (QUERY | {"model.norm.weight": (64,)}, {}, "no LoRA factor.*Merge it instead"),
        (QUERY, {"use_dora": True}, "DoRA"),
        (LOOKUP, {}, "tied embeddings"),
        (factors(lm_head=(300, 64)), {}, "tied embeddings"),
        (factors(**{"model.layers.0.mlp.experts.0.up": (8, 64)}), {}, "no plain matrix"),
        (factors(**{f"{ATTENTION}.q_proj": (64, 32)}), {}, "another model"),
        (factors(**{"model.layers.7.mlp.up_proj": (96, 64)}), {}, "past the last layer"),
        (QUERY, {"r": 2}, "says r = 2"),
    ],
)
def test_what_llama_cpp_would_apply_wrongly(shapes, settings, words, llama, peft, refused):
    adapter(peft, shapes, base_model_name_or_path=str(llama), **settings)
    refused(words, peft)


def test_a_familys_own_steps_go_to_the_right_factor(llama, peft, convert, refused, monkeypatch):
    from ggmlq.checkpoints.mapping import mapping_of
    from ggmlq.checkpoints.registry import FAMILIES

    rules = mapping_of(FAMILIES["llama"]).rules
    [rule] = [rule for rule in rules if rule.targets == ("blk.{n}.attn_q.weight",)]
    adapter(peft, QUERY, base_model_name_or_path=str(llama))
    monkeypatch.setitem(vars(rule), "steps", [regrouped(2, 4), regrouped(4, 2, columns=True)])
    name, found = "blk.1.attn_q.weight", convert(peft)
    change = convert(llama, lora=peft)[name] - convert(llama)[name]
    product = 2 * found[f"{name}.lora_b"] @ found[f"{name}.lora_a"]
    np.testing.assert_allclose(product, change, atol=1e-6)
    monkeypatch.setitem(vars(rule), "steps", [PLUS_ONE])
    refused("another form", peft)


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"use_rslora": True, **PATTERNS}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
        ("gpt2", CONV1D),
        ("opt", {"target_modules": ["q_proj", "v_proj", "fc1", "fc2", "out_proj"]}),
        ("gpt_neox", {}),
    ],
)
def test_llama_cpp_gives_the_merged_models_logits(model_type, settings, folder, peft, out):
    adapted = trained(random_model(folder, model_type), peft, **settings)
    edit_json(peft / "adapter_config.json", base_model_name_or_path=str(folder))
    ggmlq.quantize_file(folder, out, "f32")
    file = ggmlq.quantize_file(peft, out.with_name("lora.gguf"), "f32").destinations[0]
    merged = adapted.merge_and_unload()
    assert logit_error(out, merged, "--lora", file) < 2e-3 < 0.05 < logit_error(out, merged)
