"""Mixtures of experts: how they may be stored, and all that works on them."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest

import ggmlq
from ggmlq.kernels.pieces import Piece
from ggmlq.model import views
from testkit.checkpoints import (
    adapter,
    assert_close,
    edit_json,
    random_tensors,
    raw_safetensors,
    write_json,
)
from testkit.experts import (
    EXPERTS,
    HEAD_SIZE,
    HEADS,
    INNER,
    RANK,
    SETTINGS,
    WIDTH,
    as_mxfp4,
    fused,
    mixtral_name,
    mixture,
    save,
    shapes_of,
    sparse_safetensors,
    stack,
    write_settings,
)
from testkit.support import (
    encoded,
    entry,
    float_tensors,
    metadata_of,
    raw_tensors,
    types_in,
)

ONE_BY_ONE = [name for name in SETTINGS if name != "gpt_oss"]
PROJECTIONS = ("gate", "up", "down")
INNER_OF_PIECES = 2080  # a stack then takes two pieces, which meet inside an expert
DOWN = "blk.1.ffn_down_exps.weight"


def planned(source, target, **options):
    return ggmlq.quantize_file(source, source.parent / "x.gguf", target, dry_run=True, **options)


@pytest.mark.parametrize("model_type", ONE_BY_ONE)
def test_experts_one_by_one_or_fused(model_type, folder, convert):
    tensors = mixture(folder, model_type)
    converted = convert(folder)
    for x in PROJECTIONS:
        assert np.array_equal(converted[f"blk.2.ffn_{x}_exps.weight"], stack(tensors, 2, x))
    save(folder, fused(tensors))
    assert_close(convert(folder), converted)


@pytest.mark.parametrize("form", [dict, fused])
def test_stacks_of_several_pieces(form, folder, convert):
    write_settings(folder, "mixtral", num_hidden_layers=1, intermediate_size=INNER_OF_PIECES)
    tensors = random_tensors(shapes_of("mixtral", layers=1, inner=INNER_OF_PIECES))
    save(folder, form(tensors))
    converted = convert(folder)
    for x in PROJECTIONS:
        assert np.array_equal(converted[f"blk.0.ffn_{x}_exps.weight"], stack(tensors, 0, x))


@pytest.mark.parametrize("width", [3, 2000])
def test_any_piece_of_runs_of_rows(width):
    values = np.arange(2 * 10 * width, dtype=np.float32).reshape(2, 10, width)
    runs = views.runs_in_each(views.constant("x", values), period=5, first=1, count=3)
    expected = values.reshape(4, 5, width)[:, 1:4].ravel()
    assert runs.shape == (2, 6, width)
    for start, stop in np.sort(
        np.random.default_rng(0).integers(0, runs.size + 1, (40, 2))
    ).tolist():
        assert np.array_equal(runs.read_floats(Piece(start, stop - start)), expected[start:stop])


def test_experts_go_by_their_numbers_and_may_differ_in_type(folder, convert):
    write_settings(folder, "qwen3_moe", num_experts=12, num_hidden_layers=1)
    tensors = random_tensors(shapes_of("qwen3_moe", layers=1, experts=12))
    odd = "model.layers.0.mlp.experts.10.up_proj.weight"
    tensors[odd] = tensors[odd].astype(np.float16)
    save(folder, {name.removeprefix("model."): values for name, values in tensors.items()})
    assert np.array_equal(convert(folder)["blk.0.ffn_up_exps.weight"], stack(tensors, 0, "up"))


def test_qwen3_5_as_published(folder, out):
    """With a vision model, fused experts, and a predictor whose own are stored one by one."""
    tensors = mixture(folder, "qwen3_5_moe_text", layers=2)
    stored = {n.replace("model.", "model.language_model."): x for n, x in fused(tensors).items()}
    last = "model.layers.1."
    stored |= {n.replace(last, "mtp.layers.0."): x for n, x in tensors.items() if last in n}
    shapes = dict.fromkeys(["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"], WIDTH)
    shapes["fc"] = (WIDTH, 2 * WIDTH)
    stored |= random_tensors({f"mtp.{name}.weight": shape for name, shape in shapes.items()})
    save(folder, stored | random_tensors({"model.visual.pos_embed.weight": (4, WIDTH)}))
    text = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", {"model_type": "qwen3_5_moe", "text_config": text})
    report = ggmlq.quantize_file(folder, out, "f32", mmproj="none")
    assert report.projector is None and metadata_of(out)["ggmlq.text_only"]
    assert raw_tensors(out)[DOWN] == raw_tensors(out)["blk.2.ffn_down_exps.weight"]
    assert metadata_of(out)["qwen35moe.nextn_predict_layers"] == 1


def test_deepseeks_keys_and_values_are_split_by_head(folder, convert):
    joined = mixture(folder, "deepseek_v3")["model.layers.0.self_attn.kv_b_proj.weight"]
    converted, heads = convert(folder), joined.reshape(HEADS, -1, RANK)
    assert np.array_equal(converted["blk.0.attn_k_b.weight"], heads[:, :HEAD_SIZE].swapaxes(1, 2))
    assert np.array_equal(converted["blk.0.attn_v_b.weight"], heads[:, HEAD_SIZE:])


def test_large_fp8_matrices_decode_as_small_ones_do(tmp_path):
    codes = np.resize(np.arange(0x7F, dtype=np.uint8), (300, 254))
    tensors = {"large": codes, "small": codes[:1]}
    path = raw_safetensors(
        tmp_path / "x.safetensors",
        {n: ("F8_E4M3", x.shape, x.tobytes()) for n, x in tensors.items()},
    )
    values = float_tensors(path)
    assert np.array_equal(values["large"], values["small"].repeat(300, axis=0))


@pytest.mark.parametrize("form", [dict, fused])
def test_fp8_experts_get_their_blocks_scales(form, folder, convert):
    quantization = {"quant_method": "fp8", "weight_block_size": [32, 48]}
    tensors = mixture(folder, "deepseek_v3", quantization_config=quantization)
    rng, stored = np.random.default_rng(0), dict(tensors)
    for name, values in tensors.items():
        if ".experts." in name:
            (rows, columns), exponents = values.shape, rng.integers(1, 15, values.shape, np.uint8)
            scales = rng.random((rows // 32, -(-columns // 48)), np.float32)
            stored[name], stored[f"{name}_scale_inv"] = exponents << 3, scales
            spread = scales.repeat(32, axis=0).repeat(48, axis=1)[:, :columns]
            tensors[name] = np.ldexp(spread, exponents.astype(np.int32) - 7)
    entries = {
        name: ("F8_E4M3" if x.dtype == np.uint8 else "F32", x.shape, x.tobytes())
        for name, x in form(stored).items()
    }
    raw_safetensors(folder / "model.safetensors", entries)
    converted = convert(folder)
    for x in PROJECTIONS:
        assert np.array_equal(converted[f"blk.3.ffn_{x}_exps.weight"], stack(tensors, 3, x))


@pytest.fixture
def gpt_oss(folder):
    tensors = mixture(folder, "gpt_oss", quantization_config={"quant_method": "mxfp4"})
    save(folder, as_mxfp4(tensors)[0])


def test_mxfp4_is_repacked_without_loss(folder, convert):
    write_settings(folder, "gpt_oss", num_hidden_layers=2, intermediate_size=INNER_OF_PIECES)
    published, floats = as_mxfp4(random_tensors(shapes_of("gpt_oss", 2, inner=INNER_OF_PIECES)))
    save(folder, published)
    converted, experts = convert(folder), "model.layers.1.mlp.experts"
    both, biases = floats[f"{experts}.gate_up_proj"], floats[f"{experts}.gate_up_proj_bias"]
    for first, x in enumerate(("gate", "up")):
        weights = both[..., first::2].swapaxes(1, 2)
        assert np.array_equal(converted[f"blk.1.ffn_{x}_exps.weight"], weights)
        assert np.array_equal(converted[f"blk.1.ffn_{x}_exps.bias"], biases[:, first::2])
    assert np.array_equal(converted[DOWN], floats[f"{experts}.down_proj"].swapaxes(1, 2))
    save(folder, floats)
    assert_close(convert(folder), converted)


@pytest.mark.parametrize("target", ["mxfp4_moe", "q8_0", "q4_k_m", "bf16", "7bpw"])
def test_usual_targets_copy_mxfp4(target, gpt_oss, folder, out, tmp_path):
    copy = tmp_path / "copy.gguf"
    ggmlq.quantize_file(folder, copy, "copy")
    for source in (folder, copy):
        report = ggmlq.quantize_file(source, out, target, force=True)
        assert raw_tensors(out)[DOWN] == raw_tensors(copy)[DOWN]
        assert types_in(report)["blk.1.attn_q.weight"] != "F32"
        assert types_in(report)["blk.1.ffn_down_exps.bias"] == "F32"
        assert any("trained as MXFP4" in notice for notice in report.notices)


def test_mxfp4_is_converted_only_on_request(gpt_oss, folder, refused):
    assert types_in(planned(folder, "q8_0", allow_requantize=True))[DOWN] == "Q8_0"
    refused("already quantized", folder, tensor_type={"ffn_down_exps": "q4_0"})


def with_predictor(folder, model_type):
    tensors = mixture(folder, model_type, num_hidden_layers=3, num_nextn_predict_layers=1)
    shapes = {"eh_proj": (WIDTH, 2 * WIDTH), "enorm": (WIDTH,), "hnorm": (WIDTH,)}
    extra = random_tensors({f"model.layers.3.{x}.weight": shape for x, shape in shapes.items()})
    save(folder, tensors | extra)


def test_deepseeks_predictor_is_left_out_with_a_notice(folder, out):
    with_predictor(folder, "deepseek_v3")
    report = ggmlq.quantize_file(folder, out, "q8_0")
    assert not any(name.startswith("blk.3.") for name in types_in(report))
    assert any("multi-token prediction" in notice for notice in report.notices)
    assert metadata_of(out)["deepseek2.block_count"] == 3


def test_glms_predictor_is_kept_if_it_is_there(folder, out, refused):
    def counts(**options):
        ggmlq.quantize_file(folder, out, "q8_0", **options, force=True)
        return [
            metadata_of(out).get(f"glm4moe.{x}") for x in ("block_count", "nextn_predict_layers")
        ]

    with_predictor(folder, "glm4_moe")
    assert counts() == [4, 1]
    assert "blk.3.nextn.eh_proj.weight" in raw_tensors(out)
    assert counts(prune_layers=[3]) == [3, 0]
    refused("only draft", folder, prune_layers=[0, 1, 2])
    mixture(folder, "glm4_moe", num_nextn_predict_layers=1)
    assert counts() == [4, None]


def test_glm_without_a_layer_has_one_less_in_its_config(folder, tmp_path):
    with_predictor(folder, "glm4_moe")
    ggmlq.quantize_file(folder, tmp_path / "model.safetensors", "f32", prune_layers=[1])
    assert json.loads((tmp_path / "config.json").read_text())["num_hidden_layers"] == 2


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("mixtral", "num_experts_per_tok", EXPERTS + 1),
        ("mixtral", "num_local_experts", EXPERTS + 1),
        ("qwen2_moe", "norm_topk_prob", True),
        ("qwen2_moe", "head_dim", 16),
        ("qwen2_moe", "decoder_sparse_step", 2),
        ("qwen3_moe", "norm_topk_prob", None),
        ("qwen3_moe", "mlp_only_layers", [1]),
        ("deepseek_v2", "norm_topk_prob", True),
        ("deepseek_v2", "moe_layer_freq", 2),
        ("deepseek_v3", "rope_interleave", False),
        ("deepseek_v3", "n_group", 3),
        ("deepseek_v3", "n_group", EXPERTS),
        ("deepseek_v3", "scoring_func", "tanh"),
        ("deepseek_v3", "routed_scaling_factor", 0),
        ("glm4_moe", "n_shared_experts", 0),
        ("gpt_oss", "swiglu_limit", 10.0),
        ("gpt_oss", "layer_types", ["full_attention"] * 4),
    ],
)
def test_what_llama_cpp_cannot_follow_is_refused_by_name(model_type, key, value, folder, refused):
    mixture(folder, model_type, layers=2, **{key: value})
    refused(key, folder)


def test_deepseek_v2s_groups_are_refused_unless_they_limit_nothing(folder, refused):
    settings = {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1}
    mixture(folder, "deepseek_v2", **settings)
    refused("group_limited_greedy", folder)
    edit_json(folder / "config.json", num_experts_per_tok=1)
    assert metadata_of(folder)["deepseek2.expert_group_count"] == 1


def test_more_experts_than_llama_cpp_takes(folder, refused):
    mixture(folder, "qwen3_moe")
    edit_json(folder / "config.json", num_experts=1025)
    refused("more than 1024 experts", folder)


def test_damaged_experts(folder, refused):
    tensors, name = mixture(folder, "qwen3_moe"), "model.layers.1.mlp.experts.2.up_proj.weight"
    both = "model.layers.1.mlp.experts.gate_up_proj"
    for words, damaged in {
        "expert 2 is missing": {key: x for key, x in tensors.items() if key != name},
        "another expert's": tensors | {name: tensors[name][1:]},
        "also stored one by one": tensors | {both: fused(tensors)[both]},
        "does not halve": fused(tensors) | {both: fused(tensors)[both][:, 1:].copy()},
        "no stack": fused(tensors) | {both: tensors[name]},
    }.items():
        save(folder, damaged)
        refused(words, folder)


def test_damaged_mxfp4(folder, refused):
    published, _ = as_mxfp4(mixture(folder, "gpt_oss"))
    name = "model.layers.1.mlp.experts.down_proj_scales"
    for words, damaged in {
        "scales' is missing": {key: x for key, x in published.items() if key != name},
        "16 bytes for each": published | {name: published[name][1:]},
        "NaN": published | {name: published[name] | 255},
    }.items():
        save(folder, damaged)
        refused(words, folder)


@pytest.mark.parametrize("model_type", SETTINGS)
def test_estimates_sizes_and_layer_edits(model_type, folder, out, convert):
    mixture(folder, model_type)
    report = ggmlq.quantize_file(folder, out, "iq4_nl")
    plain = {
        t.name.split(".")[-2]
        for t in report.tensors
        if t.qtype.name == "IQ4_NL" and not t.importance
    }
    assert plain <= {"token_embd", "attn_output", "attn_k_b", "ssm_out"} | (
        {"ffn_down_exps"} if model_type == "gpt_oss" else set()
    )

    report = ggmlq.quantize_file(folder, out, "350000B", force=True)
    assert 0.95 * 350000 < out.stat().st_size <= 350000

    whole, shorter = convert(folder), convert(folder, prune_layers=[0, 1])
    assert np.array_equal(shorter[DOWN], whole["blk.3.ffn_down_exps.weight"])
    metadata = metadata_of(out)
    assert metadata.get(f"{metadata['general.architecture']}.leading_dense_block_count", 0) == 0


def test_each_expert_gets_its_own_estimate(folder, out):
    tensors = mixture(folder, "qwen3_moe")
    gains = np.square(tensors["model.layers.1.post_attention_layernorm.weight"], dtype=np.float64)
    gate, up, down = (stack(tensors, 1, x) for x in PROJECTIONS)
    importance = (np.square(gate) @ gains) * (np.square(up) @ gains)
    ggmlq.quantize_file(folder, out, "iq4_nl", pure=True)
    actual = np.frombuffer(raw_tensors(out)[DOWN], np.uint8)

    def share_equal(importance):
        return np.mean(
            actual == np.frombuffer(encoded(down, "iq4_nl", importance=importance), np.uint8)
        )

    assert share_equal(importance) > 0.99
    assert share_equal(importance[::-1]) < 0.9


def test_a_size_target_favours_deepseeks_attention(folder):
    write_settings(folder, "deepseek_v3", n_routed_experts=32)
    save(folder, random_tensors(shapes_of("deepseek_v3", experts=32)))
    report = planned(folder, "5bpw")
    attention, experts = (entry(report, x).qtype for x in ("blk.1.attn_q_b.weight", DOWN))
    assert attention.bits_per_weight > experts.bits_per_weight + 1


def test_layer_edits_that_llama_cpp_would_misread(folder, tmp_path, out, refused):
    as_27_layers = ggmlq.Recipe("q8_0", keep_layers=[0] + [1] * 26)
    mixture(folder, "deepseek_v3")
    refused("Lite", folder, as_27_layers)
    refused("dense layers first", folder, ggmlq.Recipe("q8_0", keep_layers=[1, 0]))
    edit_json(folder / "config.json", num_hidden_layers=27)
    refused("Lite", folder)
    mixture(folder, "gpt_oss")
    refused("runs of 2", folder, prune_layers=[0])


def on_both_bases(folder, tmp_path, convert):
    """The weights with the adapter, which must be the same from a checkpoint and from its GGUF."""
    ggmlq.quantize_file(folder, tmp_path / "base.gguf", "f32")
    merged = convert(folder, lora=[tmp_path / "adapter"])
    assert_close(convert(tmp_path / "base.gguf", lora=[tmp_path / "adapter"]), merged, 1e-6)
    return merged


@pytest.mark.parametrize("model_type", SETTINGS)
def test_adapters_on_modules(model_type, folder, tmp_path, convert):
    tensors = mixture(folder, model_type, layers=2)
    rename = mixtral_name if model_type == "mixtral" else str
    modules = {
        name: rename(name).removesuffix(".weight")
        for name, values in tensors.items()
        if name.endswith("_proj.weight") and ".experts.2." not in name
    }
    shapes = {}
    for name, module in modules.items():
        rows, columns = tensors[name].shape
        shapes |= {f"{module}.lora_A.weight": (4, columns), f"{module}.lora_B.weight": (rows, 4)}
    factors = adapter(tmp_path / "adapter", shapes)
    merged = on_both_bases(folder, tmp_path, convert)
    for name, module in modules.items():
        tensors[name] += 2 * factors[f"{module}.lora_B.weight"] @ factors[f"{module}.lora_A.weight"]
    save(folder, tensors)
    assert_close(merged, convert(folder), 1e-6)


@pytest.mark.parametrize(
    ("model_type", "version"), [("qwen3_moe", "0.19.0"), ("mixtral", "0.18.1"), ("gpt_oss", "0.17")]
)
def test_adapters_on_fused_parameters(model_type, version, folder, tmp_path, convert, monkeypatch):
    monkeypatch.setattr("ggmlq.adapters.experts._BAND_WEIGHTS", 3 * 4 * WIDTH)  # 3 experts
    tensors = mixture(folder, model_type, layers=2)
    tensors = tensors if model_type == "gpt_oss" else fused(tensors)
    experts, is_new = "model.layers.1.mlp.experts", version == "0.19.0"
    modules = {f"{experts}.gate_up_proj": f"{experts}.base_layer", f"{experts}.down_proj": experts}
    shapes = {}
    for name, module in modules.items():
        rows, columns = tensors[name].shape[1:] if is_new else tensors[name].shape[:0:-1]
        shapes[f"{module}.lora_A.weight"] = (4 * EXPERTS, columns)
        shapes[f"{module}.lora_B.weight"] = (rows, 4 * EXPERTS)
    settings = {"target_parameters": ["gate_up_proj", "down_proj"], "peft_version": version}
    factors = adapter(tmp_path / "adapter", shapes, **settings)
    merged = on_both_bases(folder, tmp_path, convert)
    for name, module in modules.items():
        a = factors[f"{module}.lora_A.weight"].reshape(EXPERTS, 4, -1)
        b = factors[f"{module}.lora_B.weight"].reshape(-1, 4, EXPERTS)
        tensors[name] += 2 * np.einsum("ore,eri->eoi" if is_new else "ore,eri->eio", b, a)
    save(folder, tensors)
    assert_close(merged, convert(folder), 1e-6)


def test_adapters_and_mxfp4(gpt_oss, folder, tmp_path):
    def with_adapter(module, rank, rows, columns):
        shutil.rmtree(tmp_path / "adapter", ignore_errors=True)
        name = f"model.layers.1.{module}.lora"
        adapter(
            tmp_path / "adapter",
            {f"{name}_A.weight": (rank, columns), f"{name}_B.weight": (rows, rank)},
        )
        return planned(folder, "q4_0", lora=[tmp_path / "adapter"])

    assert types_in(with_adapter("self_attn.q_proj", 4, WIDTH, WIDTH))[DOWN] == "MXFP4"
    report = with_adapter("mlp.experts", 4 * EXPERTS, WIDTH, INNER)
    assert types_in(report)[DOWN] == "Q8_0"
    ggmlq.quantize_file(folder, tmp_path / "base.gguf", "f16")
    report = planned(tmp_path / "base.gguf", "q4_0", lora=tmp_path / "adapter")
    assert types_in(report)[DOWN] == "Q8_0" and "MXFP4" in types_in(report).values()


@pytest.mark.parametrize(
    ("module", "words"), [("experts", "fit neither"), ("experts.9.up_proj", "the model has no")]
)
def test_adapters_for_other_experts(module, words, folder, tmp_path, refused):
    mixture(folder, "qwen3_moe", layers=1)
    name = f"model.layers.0.mlp.{module}.lora"
    adapter(tmp_path / "a", {f"{name}_A.weight": (4, WIDTH), f"{name}_B.weight": (INNER, 4)})
    refused(words, folder, lora=[tmp_path / "a"])


def peak_memory(form, folder, out, experts):
    inner = 4096  # so each expert adds 1 MiB of floats to a stack, or 136 KiB of MXFP4
    model_type = "gpt_oss" if form == "mxfp4" else "mixtral"
    sizes = {"num_local_experts": experts, "intermediate_size": inner, "num_hidden_layers": 1}
    write_settings(folder, model_type, **sizes)
    shapes = shapes_of(model_type, 1, experts, inner)
    dtypes = dict.fromkeys(shapes, "BF16")
    owner = "model.layers.0.mlp.experts"
    if form != "one by one":
        shapes = {name: x for name, x in shapes.items() if owner not in name or "bias" in name}
        for x, rows, columns in (("gate_up", 2 * inner, WIDTH), ("down", WIDTH, inner)):
            name, blocks = f"{owner}.{x}_proj", (experts, rows, columns // 32)
            packed = {f"{name}_blocks": (*blocks, 16), f"{name}_scales": blocks}
            shapes |= packed if form == "mxfp4" else {name: (experts, rows, columns)}
            dtypes |= dict.fromkeys(packed, "U8") | {name: "BF16"}
    sparse_safetensors(folder / "model.safetensors", {n: (dtypes[n], x) for n, x in shapes.items()})
    tracemalloc.start()
    ggmlq.quantize_file(folder, out, "q8_0", threads=1, force=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("form", ["one by one", "fused", "mxfp4"])
def test_no_stack_is_held_in_memory(form, folder, out):
    # The first run imports, and 32 experts fill the largest piece that a task takes.
    _, few, many = (peak_memory(form, folder, out, n) for n in (2, 32, 64))
    assert many < few + (2 << 20)
