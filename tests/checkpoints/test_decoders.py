"""The decoder families without any peer: adapters, layer edits, importance and refusals."""

import re
import tracemalloc

import numpy as np
import pytest

import ggmlq
from ggmlq.checkpoints.parts.tables import regrouped
from ggmlq.kernels.pieces import Piece
from ggmlq.model.views import zeros
from ggmlq.plan.estimate import Estimator
from ggmlq.runtimes.layer_rules import picked_runs
from ggmlq.settings import Settings
from ggmlq.source import SourceSpec
from testkit.builders import write_gguf
from testkit.checkpoints import adapter, assert_close
from testkit.decoders import (
    CONFIGS,
    FULL,
    INNER,
    LINEAR,
    SLIDING,
    TOKENS,
    WIDTH,
    build,
    save,
    with_layers,
    with_prediction_head,
)
from testkit.support import float_tensors, metadata_of, types_in, warned


def settings_of(path):
    metadata, descriptions = metadata_of(path), ("general.", "ggmlq.merged_adapters.")
    return {key: value for key, value in metadata.items() if not key.startswith(descriptions)}


def lora_for_every_matrix(folder, tensors, prefix="model."):
    """Gives the tensors with it merged."""
    names = [n for n, t in tensors.items() if t.ndim == 2 and re.search(r"\.[03]\..*weight", n)]
    modules = {name: re.sub(r"^model\.", prefix, name).removesuffix(".weight") for name in names}
    shapes = {}
    for name, module in modules.items():
        rows, columns = tensors[name].shape
        shapes |= {f"{module}.lora_A.weight": (4, columns), f"{module}.lora_B.weight": (rows, 4)}
    factors = adapter(folder, shapes)
    return tensors | {
        name: tensors[name] + 2 * factors[f"{m}.lora_B.weight"] @ factors[f"{m}.lora_A.weight"]
        for name, m in modules.items()
    }


@pytest.mark.parametrize("case", CONFIGS)
def test_an_adapter_merges_into_the_checkpoint_and_into_its_gguf(case, folder, tmp_path, convert):
    config, tensors = build(case, query_pre_attn_scalar=7)  # so that Gemma's queries are scaled
    merged = lora_for_every_matrix(tmp_path / "lora", tensors)
    expected = convert(save(tmp_path / "merged", config, merged))
    ggmlq.quantize_file(save(folder, config, tensors), tmp_path / "base.gguf", "f32", threads=1)
    for base in (folder, tmp_path / "base.gguf"):
        assert_close(convert(base, lora=[tmp_path / "lora"]), expected, 2e-6)


EDITS = [
    *(
        (case, {}, [0, 3])
        for case in ("gpt_neox", "granite", "granite4", "ministral3", "phi4-long")
    ),
    ("gemma2", {}, [0, 2, 3]),
    ("gemma2", {"num_hidden_layers": 46, "query_pre_attn_scalar": 16}, [0, 1, 44, 45]),
    ("gemma3", {}, [1, 5, 4, 5]),
    ("gemma3", {"layer_types": [FULL] * 6}, [5, 0, 2]),
    ("gemma3", {"num_hidden_layers": 62, "query_pre_attn_scalar": 16}, [0, 1, 2, 3, 4, 59]),
    ("gemma4", {}, [1, 0, 2, 5]),
    ("gemma4-e", {}, [1, 2, 3, 5]),
    ("gemma4-moe", {}, [0, 3]),
    ("qwen3_5", {}, [0, 2, 3]),
    ("smollm3", {}, [4, 1, 0, 3]),
]


@pytest.mark.parametrize(("case", "changes", "layers"), EDITS)
def test_keeping_layers_equals_converting_a_model_of_those(case, changes, layers, folder, out):
    config, tensors = build(case, **changes)
    recipe = ggmlq.Recipe("f32", keep_layers=layers)
    ggmlq.quantize_file(save(folder, config, tensors), out, recipe, threads=1)
    actual = settings_of(out), float_tensors(out)
    ggmlq.quantize_file(
        save(folder, *with_layers(config, tensors, layers)), out, "f32", threads=1, force=True
    )
    assert actual[0] == settings_of(out)
    assert_close(actual[1], float_tensors(out), 1e-6)


def test_quantized_inputs_of_each_layer_are_picked_without_decoding(folder, tmp_path, convert):
    ggmlq.quantize_file(save(folder, *build("gemma4-e")), tmp_path / "q8.gguf", "q8_0", threads=1)
    name = "per_layer_token_embd.weight"
    whole = float_tensors(tmp_path / "q8.gguf")[name]
    assert np.array_equal(
        convert(tmp_path / "q8.gguf", "copy", prune_layers=[0])[name], whole[:, 32:]
    )


@pytest.mark.parametrize(
    ("case", "layers", "words"),
    [
        ("gemma2", [1, 0, 2, 3], "layer 1 would run wrongly as layer 0"),
        ("gemma2", [1, 3], "would run wrongly"),
        ("gemma4", [1, 3], "one with a sliding window"),
        ("gemma4-e", [0, 1, 4, 5], "use the keys of layers 2 and 3"),
        ("qwen3_5", [0, 1, 2], "needs one with full attention"),
        ("smollm3", [0, 3], "no rotary positions"),
    ],
)
def test_layers_that_llama_cpp_cannot_follow(case, layers, words, folder, refused):
    refused(words, save(folder, *build(case)), ggmlq.Recipe("f32", keep_layers=layers))


@pytest.mark.parametrize("case", ["gemma3", "gemma4"])
def test_only_sliding_layers_are_objected_to(case, folder, out, refused):
    recipe = ggmlq.Recipe("f32", keep_layers=[0, 2])
    report = ggmlq.quantize_file(save(folder, *build(case)), out, recipe)
    assert warned(report, "No layer has full attention")
    assert "rope_freqs.weight" not in float_tensors(out)
    refused("No layer has full attention", folder, recipe, strict=True)


def test_qwens_prediction_head_is_a_last_layer_that_may_be_dropped(folder, out, convert):
    config, tensors = with_prediction_head(*build("qwen3_5"))
    written = convert(save(folder, config, tensors))
    assert np.array_equal(
        written["blk.4.nextn.hnorm.weight"], tensors["mtp.pre_fc_norm_hidden.weight"] + 1
    )
    for pruned, counts in (([], (5, 1, 4)), ([0], (4, 1, 3)), ([4], (4, 0, 4))):
        convert(folder, prune_layers=pruned)
        keys = ("block_count", "nextn_predict_layers", "full_attention_interval")
        assert tuple(metadata_of(out)[f"qwen35.{key}"] for key in keys) == counts


@pytest.mark.parametrize(
    ("case", "norm", "added"),
    [
        ("gemma2", "pre_feedforward_layernorm", 1),
        ("gemma3", "pre_feedforward_layernorm", 1),
        ("gemma4", "pre_feedforward_layernorm", 0),
        ("qwen3_5", "post_attention_layernorm", 1),
        *(
            (case, "post_attention_layernorm", 0)
            for case in ("granite4", "ministral3", "phi3", "smollm3")
        ),
    ],
)
def test_estimated_importance(case, norm, added, folder):
    config, tensors = build(case)
    model = SourceSpec(str(save(folder, config, tensors))).open()
    written, estimator = {tensor.name: tensor for tensor in model.tensors}, Estimator(model)
    inputs = (tensors[f"model.layers.0.{norm}.weight"] + added) ** 2
    np.testing.assert_allclose(estimator.inputs(written["blk.0.ffn_up.weight"]), inputs, 1e-6)
    before = [t for n, t in tensors.items() if re.search(r"\.0\..*(gate_|up_proj|input_linear)", n)]
    energies = (np.concatenate(before) ** 2 @ inputs).reshape(2, INNER).prod(axis=0)
    np.testing.assert_allclose(estimator.inputs(written["blk.0.ffn_down.weight"]), energies, 1e-4)
    assert estimator.covers(written.get("blk.0.attn_qkv.weight") or written["blk.0.attn_q.weight"])
    model.close()


@pytest.mark.parametrize("case", CONFIGS)
def test_a_size_target_is_met_and_steering_tensors_stay_floats(case, folder, out):
    report = ggmlq.quantize_file(save(folder, *build(case)), out, "9bpw", threads=1)
    weights = sum(values.size for values in float_tensors(out).values())
    assert 7 < 8 * out.stat().st_size / weights <= 9
    for tensor in report.tensors:
        if re.search("norm|conv1d|gate_inp|rope|ssm_a$|scale", tensor.name):
            assert tensor.qtype is ggmlq.QType.F32


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping is null"),
        ("gemma2", {"tie_word_embeddings": False}, "always ties"),
        ("gemma2", {"layer_types": [FULL] * 4}, "layer_types must be partly"),
        ("gemma2", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma3", {"layer_types": [FULL] + [SLIDING] * 5}, "layer_types is irregular"),
        ("gemma3", {"layer_types": [FULL]}, "each of 6 layers"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma3", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, '"yarn"'),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers is 1"),
        ("gemma4", {"per_layer_config": {"5": {"head_dim": 32}}}, "per_layer_config"),
        ("gemma4", {"rope_parameters": {FULL: {"rope_type": "yarn"}}}, "rope_type"),
        ("gpt_neox", {"rotary_pct": 0.2}, "even number"),
        ("gpt_neox", {"attention_bias": False}, "attention_bias"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier"),
        ("granite4", {"layer_types": ["mamba"] * 4}, "with some attention"),
        ("granite4", {"num_local_experts": 8, "position_embedding_type": "nope"}, '"rope"'),
        (
            "ministral3",
            {"rope_parameters": CONFIGS["ministral3"]["rope_parameters"] | {"mscale": 2}},
            "mscale",
        ),
        ("phi3", {"head_dim": 32}, "head_dim must be 16"),
        ("phi4-long", {"partial_rotary_factor": 1}, "list of 8 positive"),
        ("qwen3_5", {"layer_types": [LINEAR] * 4}, "needs both"),
        ("qwen3_5", {"full_attention_interval": 1}, "needs both"),
        ("qwen3_5", {"layer_types": [LINEAR, FULL] * 2}, "does not belong"),
        ("qwen3_5", {"linear_value_head_dim": 32}, "linear_value_head_dim"),
        ("smollm3", {"no_rope_layers": [1] * 5}, "no_rope_layers"),
        ("smollm3", {"rope_scaling": {"rope_type": "llama3"}}, '"llama3"'),
    ],
)
def test_settings_that_llama_cpp_cannot_follow(case, changes, words, folder, refused):
    refused(words, save(folder, *build(case, **changes)))


def test_an_adapter_may_not_untie_gemma_2(folder, tmp_path, out, convert, refused):
    adapter(tmp_path / "lora", {"lm_head.weight": (TOKENS, WIDTH)})
    convert(save(folder, *build("gemma2")))
    for base in (folder, out):
        refused("always ties", base, lora=[tmp_path / "lora"])


def test_rearranging_reads_only_what_a_piece_needs():
    huge, config = zeros("huge", (3 << 20, 3 << 10)), Settings({}, "config.json")
    for tensor in (
        regrouped(1024, 3).apply(huge, config),
        regrouped(16, 3, columns=True).apply(huge, config),
        picked_runs(huge, 3, [2, 0]),
        picked_runs(huge, 3, [2, 0], columns=True),
    ):
        tracemalloc.start()
        values = tensor.read_floats(Piece(1020 * tensor.columns, 1 << 16))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert values.size == 1 << 16
        assert peak < 8 * values.nbytes


def test_arch_still_keeps_a_folders_names(folder, convert):
    config, tensors = build("phi3")
    assert_close(convert(save(folder, config, tensors), arch="mine"), tensors)


LAYOUTS = {
    "older": ("language_model.model.", "language_model.lm_head.", "vision_tower.patch.weight"),
    "newer": ("model.language_model.", "lm_head.", "model.vision_tower.patch.weight"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("wrapper", "case"),
    [
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4-e"),
        ("mistral3", "ministral3"),
        ("qwen3_5", "qwen3_5"),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint(wrapper, case, layout, folder, out, convert):
    (body, head, vision), lora = LAYOUTS[layout], folder.with_name("lora")
    config, tensors = build(case)
    expected = convert(save(folder, config, lora_for_every_matrix(lora, tensors, body)))
    settings = settings_of(out)
    nested = {vision: np.ones((4, 4), np.float32)}
    for name, values in tensors.items():
        nested[re.sub(r"^model\.", body, name.replace("lm_head.", head))] = values
    save(folder, {"model_type": wrapper, "text_config": config, "vision_config": {}}, nested)
    report = ggmlq.quantize_file(folder, out, "f32", lora=[lora], force=True, mmproj="none")
    assert_close(float_tensors(out), expected, 2e-6)
    assert settings_of(out) == settings | {"ggmlq.text_only": True}
    assert [notice for notice in report.notices if "Only the text model" in notice]
    assert not warned(report, "tied")


def test_an_adapters_vision_part_is_left_out_and_its_patterns_still_apply(folder, out, convert):
    module, lora = "model.language_model.layers.0.mlp.up_proj", folder.with_name("lora")
    shapes = {f"{module}.lora_A.weight": (4, WIDTH), f"{module}.lora_B.weight": (INNER, 4)}
    shapes |= {f"model.visual.qkv.lora_{factor}.weight": (4, 4) for factor in "AB"}
    a, b, *_ = adapter(lora, shapes, alpha_pattern={module: 20}).values()
    base = convert(save(folder, *build("qwen3_5")))["blk.0.ffn_up.weight"]
    report = ggmlq.quantize_file(folder, out, "f32", lora=[lora], force=True)
    np.testing.assert_allclose(
        float_tensors(out)["blk.0.ffn_up.weight"], base + 5 * b @ a, atol=1e-6
    )
    assert [notice for notice in report.notices if "Left out: visual." in notice]


def test_a_text_config_that_leaves_out_transformers_defaults(folder, out, convert):
    """As that of gemma-3-4b-it, which does not even give the heads."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 6}
    tensors = build("gemma3")[1]
    for name, values in tensors.items():
        if match := re.search(r"self_attn\.(\w+)", name):
            rows = {"q_proj": (2048, WIDTH), "o_proj": (WIDTH, 2048)}.get(match[1], (1024, WIDTH))
            tensors[name] = np.zeros(rows if values.ndim == 2 else 256, np.float16)
    config = {"model_type": "gemma3", "text_config": sizes | {"vocab_size": TOKENS}}
    convert(save(folder, config, {f"language_model.{n}": t for n, t in tensors.items()}), "f16")
    expected = {
        "context_length": 131072, "attention.head_count": 8, "attention.head_count_kv": 4,
        "attention.sliding_window": 4096, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4,
    }  # fmt: skip
    assert {key: metadata_of(out)[f"gemma3.{key}"] for key in expected} == expected


@pytest.mark.parametrize("key", ["steps", "when", "in_layers"])
def test_users_mappings_have_no_keys_of_the_built_in_ones(key, llama, refused):
    mapping = {"version": 1, "architecture": "x", "tensors": [{"from": "*", "to": "*", key: "a"}]}
    refused(f"unknown key tensors\\[0\\].{key}", llama, mapping=mapping)


@pytest.mark.parametrize(
    ("architecture", "part", "kept"),
    [
        ("novel", "engram_gate", True),
        ("novel", "indexer.k_proj", True),
        ("novel", "conv_dw", True),
        ("glm5-next", "ssm_beta", True),
        ("qwen35", "ssm_beta", False),
        ("limite", "attn_gate", True),
        ("qwen35", "attn_gate", False),
    ],
)
def test_what_llama_quantize_leaves_alone(architecture, part, kept, tmp_path, out):
    tensors = {f"blk.0.{name}.weight": np.ones((8, 32), np.float32) for name in (part, "ffn_up")}
    source = write_gguf(tmp_path / "in.gguf", tensors, {"general.architecture": architecture})
    report = ggmlq.quantize_file(source, out, "q8_0", dry_run=True)
    assert types_in(report)[f"blk.0.{part}.weight"] == ("F32" if kept else "Q8_0")
