"""Mixtures of experts against transformers, PEFT and llama.cpp's own converter."""

import copy
import shutil
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import load_file

import ggmlq
from ggmlq.checkpoints.tokenizers.bpe import SPLIT_PATTERNS
from testkit import converter, libllama
from testkit.checkpoints import assert_close, edit_json
from testkit.experts import as_mxfp4, save
from testkit.oracles import PROMPT, bpe_tokenizer, logit_error, random_model
from testkit.support import float_tensors, metadata_of, raw_tensors, types_in
from testkit.verifying import assert_verified

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore::UserWarning")]

ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 96}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
DEEPSEEK = ROUTED | {
    "num_hidden_layers": 3, "first_k_dense_replace": 1, "n_routed_experts": 8,
    "n_shared_experts": 2, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64,
    "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24, "routed_scaling_factor": 1.5,
}  # fmt: skip
GROUPS = {"n_group": 4, "topk_group": 2}
GLM = ROUTED | {"num_hidden_layers": 3, "n_routed_experts": 8, "head_dim": 32}
QWEN3_5 = ROUTED | {
    "num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_experts": 8, "shared_expert_intermediate_size": 32, "head_dim": 32,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
}  # fmt: skip
GPT_OSS = {"num_local_experts": 8, "num_experts_per_tok": 3, "head_dim": 32, "sliding_window": 8}
GPT_OSS |= {"num_hidden_layers": 4}


def yarn(**settings):
    return {"rope_parameters": YARN | {"rope_theta": 10000.0} | settings}


MODELS = {
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2_moe": ("qwen2_moe", ROUTED | {"num_experts": 8, "shared_expert_intermediate_size": 32}),
    "qwen3_moe": ("qwen3_moe", ROUTED | {"num_experts": 8, "norm_topk_prob": True, "head_dim": 32}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5),
    "deepseek_v2": ("deepseek_v2", DEEPSEEK),
    "lite": (
        "deepseek_v2", DEEPSEEK | {"q_lora_rank": None} | yarn(mscale=0.707, mscale_all_dim=0.707)
    ),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK | GROUPS | yarn(mscale=1.0, mscale_all_dim=1.0)),
    "glm4_moe": ("glm4_moe", GLM | {"attention_bias": True}),
    "gpt_oss": ("gpt_oss", GPT_OSS | yarn(truncate=True)),
}  # fmt: skip
VARIANTS = {
    "tied-qwen2_moe": ("qwen2_moe", MODELS["qwen2_moe"][1] | {"tie_word_embeddings": True}),
    "plain-yarn": ("deepseek_v3", DEEPSEEK | {"n_group": 2, "topk_group": 2} | yarn()),
    "unequal-yarn": ("deepseek_v3", DEEPSEEK | GROUPS | yarn(mscale=1.3, mscale_all_dim=0.6)),
    "one-sided-yarn": ("deepseek_v2", DEEPSEEK | yarn(mscale_all_dim=1.0)),
    "idle-groups": (
        "deepseek_v2",
        DEEPSEEK | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 3},
    ),
    "glm-with-norms": (
        "glm4_moe", GLM | GROUPS | {"use_qk_norm": True, "routed_scaling_factor": 2.5}
    ),
    "untruncated-yarn": ("gpt_oss", GPT_OSS),
}  # fmt: skip
# llama.cpp rounds the ends of gpt-oss's YaRN ramp.
CEILINGS = {"untruncated-yarn": 0.02}
TARGETS = ("q8_0", "mxfp4_moe", "7bpw")
LENGTH = 48  # tokens


class Built(NamedTuple):
    folder: object
    model: object
    path: object


def built_in(folder, name):
    import torch

    model_type, settings = (MODELS | VARIANTS)[name]
    model = random_model(folder, model_type, **settings)
    for buffer_name, values in model.named_buffers():
        if buffer_name.endswith("e_score_correction_bias"):
            torch.nn.init.normal_(values, 0, 0.1)
    for part in model.modules():
        if type(part).__name__ == "Qwen3_5MoeRMSNorm":  # which adds 1 to its gains
            part.weight.data -= 1
        if hasattr(part, "A_log"):  # so that the state lasts, as in a trained model
            part.A_log.data -= 3
    model.save_pretrained(folder)
    ggmlq.quantize_file(folder, folder / "model.gguf", "f32", threads=1)
    return Built(folder, model, folder / "model.gguf")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return {name: built_in(tmp_path_factory.mktemp(name), name) for name in MODELS | VARIANTS}


def typical_error(actual, expected):
    """Not swayed by the few tokens that rounding sends to other experts."""
    return np.median(list(map(libllama.relative_error, actual, expected)))


@pytest.mark.parametrize("name", MODELS | VARIANTS)
def test_logits(built, name):
    (folder, model, path), ceiling = built[name], CEILINGS.get(name, 1e-4)
    assert logit_error(path, model) < ceiling
    report = assert_verified(folder, path, ceiling, tokens=256 if name in CEILINGS else LENGTH)
    assert report.subjects("unavoidable") == ["computation"] * (name in CEILINGS)


@pytest.mark.parametrize(
    ("name", "pattern", "written"),
    [
        ("qwen3_moe", "qwen2", "qwen2"),
        ("glm4_moe", "llama-bpe", "glm4"),
        ("gpt_oss", "gpt-4o", "gpt-4o"),
    ],
)
def test_token_ids(built, name, pattern, written, folder, out):
    shutil.copytree(built[name].folder, folder)
    tokenizer = bpe_tokenizer(SPLIT_PATTERNS[pattern])
    tokenizer.add_special_tokens(["[gMASK]", "<|user|>", "<|observation|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    ggmlq.quantize_file(folder, out, "q8_0")
    metadata, text = metadata_of(out), f"{PROMPT}It's 2024:  two spaces\n\nПривет<|user|>中文"
    assert metadata["tokenizer.ggml.pre"] == written
    assert libllama.token_ids(out, text) == tokenizer.encode(text).ids
    if name == "glm4_moe":
        assert metadata["tokenizer.ggml.eot_token_id"] == tokenizer.token_to_id("<|user|>")


@pytest.mark.parametrize("name", MODELS)
def test_experts_saved_fused(built, name, folder, convert):
    built[name].model.save_pretrained(folder, save_original_format=False)
    bpe_tokenizer().save(str(folder / "tokenizer.json"))
    assert any(key.endswith("gate_up_proj") for key in load_file(folder / "model.safetensors"))
    assert_close(convert(folder), float_tensors(built[name].path))


def published_gpt_oss(folder):
    """Gives the model with the same weights as floats."""
    import torch

    model = built_in(folder, "gpt_oss").model
    published, floats = as_mxfp4(load_file(folder / "model.safetensors"))
    model.load_state_dict({name: torch.from_numpy(values) for name, values in floats.items()})
    save(folder, published)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return model


def test_mxfp4_runs_as_published(folder, out):
    model = published_gpt_oss(folder)
    assert "MXFP4" in types_in(ggmlq.quantize_file(folder, out, "f32")).values()
    assert logit_error(out, model) < 0.05  # llama.cpp rounds their inputs to 8 bits
    assert_verified(folder, out, tokens=LENGTH)


def with_last_layer_as_predictor(name, folder):
    model = built_in(folder, name).model
    del model.model.layers[2]
    tensors, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    shapes = {"eh_proj": (64, 128), "enorm": 64, "hnorm": 64, "shared_head.norm": 64}
    shapes |= {"embed_tokens": (720, 64), "shared_head.head": (720, 64)}
    for part, shape in shapes.items():
        tensors[f"model.layers.2.{part}.weight"] = rng.standard_normal(shape, np.float32)
    save(folder, tensors)
    edit_json(folder / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    return model


def qwen3_5_with_predictor(folder):
    model = built_in(folder, "qwen3_5_moe").model
    tensors, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    last = {key.partition(".layers.3.")[2]: x for key, x in tensors.items() if ".layers.3." in key}
    head = {f"mtp.layers.0.{part}": values + 1 for part, values in last.items()}
    shapes = {"fc": (64, 128), "norm": 64, "pre_fc_norm_embedding": 64, "pre_fc_norm_hidden": 64}
    head |= {f"mtp.{x}.weight": rng.standard_normal(n, np.float32) for x, n in shapes.items()}
    save(folder, tensors | head)
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return model


WITH_PREDICTOR = {
    "glm4_moe": partial(with_last_layer_as_predictor, "glm4_moe"),
    "deepseek_v3": partial(with_last_layer_as_predictor, "deepseek_v3"),
    "qwen3_5_moe": qwen3_5_with_predictor,
}


@pytest.mark.parametrize("name", WITH_PREDICTOR)
def test_a_predictor_layer_changes_no_result(name, folder, out):
    model = WITH_PREDICTOR[name](folder)
    ggmlq.quantize_file(folder, out, "f32")
    assert logit_error(out, model) < 1e-4
    assert_verified(folder, out, tokens=LENGTH)


# The converter leaves these to llama.cpp's defaults, which for V3's gating is wrong.
ONLY_OURS = (
    "attention.key_length", "attention.value_length", "attention.q_lora_rank", "vocab_size",
    "rope.dimension_count", "expert_gating_func", "expert_group_count", "expert_group_used_count",
    "expert_weights_norm",
)  # fmt: skip
# Its values for these change nothing: they are unused, overridden or the default.
IDLE_KEYS = ("feed_forward_length", "full_attention_interval", "rope.scaling.yarn_truncate")


def test_against_the_converter(built, tmp_path):
    folders = {name: built[name].folder for name in MODELS}
    for name, build in (WITH_PREDICTOR | {"mxfp4": published_gpt_oss}).items():
        folders[name] = tmp_path / name
        build(folders[name])
    converter.convert_all(
        [converter.job(f, tmp_path / f"{n}.theirs", vocabulary=False) for n, f in folders.items()]
    )
    for name, folder in folders.items():
        ours, theirs = tmp_path / f"{name}.gguf", tmp_path / f"{name}.theirs"
        ggmlq.quantize_file(folder, ours, "f32")
        for key, (_, their_value) in converter.differences(ours, theirs).items():
            excused = ONLY_OURS if their_value is None else IDLE_KEYS
            assert key.partition(".")[2] in excused, (name, key)
    assert raw_tensors(tmp_path / "mxfp4.gguf") == raw_tensors(tmp_path / "mxfp4.theirs")


def test_quantized_and_edited_models_run(built, tmp_path):
    import torch

    tokens, errors = np.random.default_rng(0).integers(2, 700, LENGTH).tolist(), []
    for name in MODELS:
        folder, model, _ = built[name]
        paths = [tmp_path / f"{name}-{kind}.gguf" for kind in (*TARGETS, "shorter")]
        for target, path in zip(TARGETS, paths, strict=False):
            ggmlq.quantize_file(folder, path, target, threads=1)
        shorter = copy.deepcopy(model)
        dropped = [0, 1] if name in ("gpt_oss", "qwen3_5_moe") else [0]
        del shorter.model.layers[: len(dropped)]
        ggmlq.quantize_file(folder, paths[-1], "f32", prune_layers=dropped)
        with torch.no_grad():
            expected = [
                m(torch.tensor([tokens])).logits[0].numpy() for m in (*[model] * 3, shorter)
            ]
        errors.append(list(map(typical_error, libllama.outputs(paths, tokens), expected)))
    # Random models magnify rounding, Qwen3.5 most. An unrelated model's error would be 1.4.
    assert (np.array(errors) < [0.2, 0.5, 0.5, 1e-4]).all()


FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ADAPTERS = {
    "all": {"target_modules": "all-linear", "target_parameters": FUSED},
    "down": {"target_modules": [], "target_parameters": FUSED[1:], "use_rslora": True},
    "patterns": {
        "target_modules": ["o_proj"],
        "target_parameters": [*FUSED, "gate.weight", "router.weight"],
        "rank_pattern": {"experts.gate_up_proj": 2},
        "alpha_pattern": {r"layers\.1\.mlp\.experts\.down_proj": 11, "gate.weight": 3},
    },
}


@pytest.mark.parametrize(
    ("name", "adapter"),
    [*((name, "all") for name in MODELS), ("gpt_oss", "down"), ("qwen3_moe", "patterns")],
)
def test_adapters(name, adapter, folder, tmp_path, convert):
    import peft
    import torch

    _, model, path = built_in(folder, name)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **ADAPTERS[adapter]))
    with torch.no_grad():
        for values in adapted.parameters():
            if values.requires_grad:
                values += 0.05 * torch.randn_like(values)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    bpe_tokenizer().save(str(tmp_path / "merged" / "tokenizer.json"))
    expected, down = convert(tmp_path / "merged"), "blk.1.ffn_down_exps.weight"
    assert np.abs(expected[down] - float_tensors(path)[down]).max() > 0.01
    for base in (folder, path):
        assert_close(convert(base, lora=[tmp_path / "adapter"]), expected, 2e-6)
