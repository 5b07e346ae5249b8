"""Image and video models, as their loaders need them."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import ggmlq
from testkit.checkpoints import assert_close, random_tensors, raw_safetensors, write_json
from testkit.image_models import DIFFUSERS_BUILDERS, diffusers_model, flux_tensors
from testkit.support import float_tensors, metadata_of, raw_tensors, types_in, warned

PREFIX = "model.diffusion_model."
MATRIX = (8, 256)
# Under their authors' names: each tensor's shape, and its type at Q4_K from BF16.
MODELS = {
    "flux": {
        "double_blocks.0.img_attn.proj.weight": (MATRIX, "Q4_K"),
        "double_blocks.0.img_attn.norm.key_norm.scale": ((128,), "F32"),
        "txt_in.weight": (MATRIX, "F32"),
        "final_layer.adaLN_modulation.1.weight": (MATRIX, "F32"),
    },
    "sd3": {
        "joint_blocks.0.x_block.attn.qkv.weight": (MATRIX, "Q4_K"),
        "pos_embed": ((1, 4, 256), "F32"),
        "x_embedder.proj.weight": ((8, 16, 2, 2), "F32"),
        "t_embedder.mlp.0.weight": (MATRIX, "F32"),
    },
    "sdxl": {
        "label_emb.0.0.weight": (MATRIX, "F32"),
        "input_blocks.0.0.weight": ((8, 4, 3, 3), "F16"),
        "out.2.weight": ((4, 8, 3, 3), "F16"),
        "input_blocks.1.0.emb_layers.1.weight": (MATRIX, "Q4_K"),
        f"output_blocks.0.1.transformer_blocks.0.{'attn1.' * 10}weight": (MATRIX, "Q4_K"),
    },
    "wan": {
        "blocks.0.self_attn.norm_q.weight": ((256,), "F32"),
        "blocks.0.self_attn.q.weight": (MATRIX, "Q4_K"),
        "blocks.0.modulation": ((1, 6, 256), "F32"),
        "head.modulation": ((1, 2, 256), "F32"),
        "patch_embedding.weight": ((8, 16, 1, 2, 2), "F32"),
        "text_embedding.2.weight": (MATRIX, "F32"),
    },
    "lumina2": {
        "cap_embedder.1.weight": (MATRIX, "F32"),
        "context_refiner.0.attention.qkv.weight": (MATRIX, "BF16"),
        "noise_refiner.0.feed_forward.w1.weight": (MATRIX, "BF16"),
        "layers.0.attention.qkv.weight": (MATRIX, "Q4_K"),
        "x_pad_token": ((1, 256), "F32"),
        "final_layer.linear.weight": (MATRIX, "F32"),
    },
    "qwen_image": {
        "transformer_blocks.0.img_mod.1.weight": (MATRIX, "Q4_K"),
        "txt_norm.weight": ((256,), "F32"),
        "norm_out.linear.weight": (MATRIX, "F32"),
        "proj_out.weight": (MATRIX, "F32"),
    },
    "sd1": {
        "input_blocks.9.0.op.weight": ((8, 8, 3, 3), "F16"),
        "output_blocks.8.2.conv.weight": ((8, 8, 3, 3), "F16"),
        "input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight": (MATRIX, "Q4_K"),
        "time_embed.2.weight": (MATRIX, "F32"),
    },
    "ltxv": {
        "adaln_single.emb.timestep_embedder.linear_2.weight": (MATRIX, "F32"),
        "adaln_single.linear.weight": (MATRIX, "F32"),
        "av_ca_a2v_gate_adaln_single.linear.weight": (MATRIX, "F32"),
        "patchify_proj.weight": (MATRIX, "F32"),
        "caption_projection.linear_2.weight": (MATRIX, "F32"),
        "video_embeddings_connector.transformer_1d_blocks.0.attn1.to_q.weight": (MATRIX, "BF16"),
        "transformer_blocks.0.scale_shift_table": ((6, 256), "F32"),
        "transformer_blocks.0.attn1.to_q.weight": (MATRIX, "Q4_K"),
        "audio_proj_out.weight": (MATRIX, "F32"),
    },
    "hyvid": {
        "double_blocks.0.img_attn_proj.weight": (MATRIX, "Q4_K"),
        "txt_in.individual_token_refiner.blocks.1.self_attn_qkv.weight": (MATRIX, "BF16"),
        "time_in.mlp.0.weight": (MATRIX, "F32"),
        "vector_in.in_layer.weight": (MATRIX, "F32"),
        "img_in.proj.weight": ((8, 16, 1, 2, 2), "F32"),
    },
    "hidream": {
        "caption_projection.0.linear.weight": (MATRIX, "BF16"),
        "double_stream_blocks.0.block.ff_i.shared_experts.w3.weight": (MATRIX, "Q4_K"),
        "double_stream_blocks.0.block.ff_i.gate.weight": (MATRIX, "F32"),
        "p_embedder.pooled_embedder.linear_1.weight": (MATRIX, "F32"),
    },
    "cosmos": {
        "blocks.0.mlp.layer1.weight": (MATRIX, "Q4_K"),
        "blocks.0.adaln_modulation_cross_attn.1.weight": (MATRIX, "Q4_K"),
        "pos_embedder.seq": ((256,), "F32"),
        "x_embedder.proj.1.weight": (MATRIX, "F32"),
        "final_layer.linear.weight": (MATRIX, "F32"),
    },
    "aura": {
        "double_layers.0.modX.1.weight": (MATRIX, "Q4_K"),
        "cond_seq_linear.weight": (MATRIX, "F32"),
        "modF.1.weight": (MATRIX, "F32"),
        "register_tokens": ((1, 8, 256), "F32"),
    },
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def save(path, family, prefix="", **others):
    tensors = random_tensors({prefix + name: shape for name, (shape, _) in MODELS[family].items()})
    save_file({name: x.astype(ml_dtypes.bfloat16) for name, x in (tensors | others).items()}, path)
    return path


@pytest.mark.parametrize("family", MODELS)
def test_each_family_is_recognised_and_keeps_its_floats(path, out, family):
    report = ggmlq.quantize_file(save(path, family), out, "q4_k_m", strict=True)
    assert not report.warnings
    reader = gguf.GGUFReader(out)
    assert reader.fields["general.architecture"].contents() == family
    written = {t.name: (tuple(t.shape[::-1]), t.tensor_type.name) for t in reader.tensors}
    assert written == MODELS[family]
    original, converted = float_tensors(path), float_tensors(out)
    for name, (_, qtype) in written.items():
        assert qtype not in ("F32", "BF16") or np.array_equal(original[name], converted[name])


@pytest.mark.parametrize("family", ["flux", "wan", "lumina2"])
def test_a_float_gguf_gives_the_same(path, out, tmp_path, family):
    ggmlq.quantize_file(save(path, family), out, "q4_k")
    ggmlq.quantize_file(path, tmp_path / "float.gguf", "bf16", strict=True)
    ggmlq.quantize_file(tmp_path / "float.gguf", tmp_path / "second.gguf", "q4_k", strict=True)
    assert raw_tensors(tmp_path / "second.gguf") == raw_tensors(out)


@pytest.mark.parametrize(
    ("family", "prefix", "kept"),
    [
        ("flux", PREFIX, ""),
        ("qwen_image", "module.transformer.", ""),
        ("sdxl", PREFIX, PREFIX),
        ("sd1", PREFIX, PREFIX),
        ("hyvid", "model.model.", ""),
    ],
)
def test_prefixes(path, convert, family, prefix, kept):
    assert convert(save(path, family, prefix)).keys() == {kept + name for name in MODELS[family]}


def test_a_file_with_a_vae_and_text_encoders_stays_whole(path, out):
    encoder = "conditioner.embedders.0.model."
    others = {f"{encoder}token_embedding.weight": MATRIX, f"{encoder}0.fc1.weight": MATRIX}
    report = ggmlq.quantize_file(save(path, "sdxl", PREFIX, **random_tensors(others)), out, "q8_0")
    assert warned(report, "2 tensors beside", "are kept")
    types = types_in(report)
    assert [types[name] for name in others] == ["F32", "Q8_0"]
    assert types[f"{PREFIX}label_emb.0.0.weight"] == "F32"


def test_aura_flows_whole_checkpoint_keeps_its_prefix(path, out):
    others = random_tensors({"vae.decoder.conv_in.bias": (8,)})
    types = types_in(ggmlq.quantize_file(save(path, "aura", "model.", **others), out, "q4_k"))
    expected = {f"model.{name}": qtype for name, (_, qtype) in MODELS["aura"].items()}
    assert types == expected | dict.fromkeys(others, "F32")


def test_comfyuis_names_for_hunyuan_video_are_not_taken_for_fluxs(path, out, convert):
    shapes = {name.replace("attn_", "attn."): shape for name, (shape, _) in MODELS["hyvid"].items()}
    save_file(random_tensors(shapes), path)
    assert convert(path).keys() == shapes.keys()
    assert metadata_of(out)["general.architecture"] == "hyvid"


def test_the_counters_of_cosmoss_training_are_left_out(path, convert):
    state = {"net.accum_train_in_hours": np.ones(()), "net.blocks.0.mlp._extra_state": np.ones(4)}
    assert convert(save(path, "cosmos", "net.", **state)).keys() == MODELS["cosmos"].keys()


def test_ltxs_settings_reach_comfyui(path, out, convert, refused):
    tensors = random_tensors({name: shape for name, (shape, _) in MODELS["ltxv"].items()})
    config = {"transformer": {"rope_type": "split", "_name_or_path": "/home/me/run"}, "vae": {}}
    save_file(tensors, path, {"config": json.dumps(config)})
    convert(path)
    assert json.loads(metadata_of(out)["config"]) == {"transformer": {"rope_type": "split"}}
    save_file(tensors, path, {"config": "{"})
    refused("the config in the header of", path)


def test_folders_and_pipelines(folder, out, convert):
    part = folder / "transformer"
    part.mkdir(parents=True)
    expected = convert(save(part / "diffusion_pytorch_model.safetensors", "qwen_image")).keys()
    assert convert(part).keys() == expected
    write_json(part / "config.json", {"_class_name": "QwenImageTransformer2DModel"})
    write_json(folder / "model_index.json", {})
    assert convert(folder).keys() == expected
    assert metadata_of(out)["general.architecture"] == "qwen_image"
    save(folder / "single.safetensors", "flux")
    assert convert(folder, arch="flux").keys() == MODELS["flux"].keys()


def test_a_pipeline_of_two_models_is_refused(folder, convert, refused):
    part = folder / "transformer"
    part.mkdir(parents=True)
    save(part / "diffusion_pytorch_model.safetensors", "wan")
    write_json(part / "config.json", {"_class_name": "WanTransformer3DModel"})
    write_json(folder / "model_index.json", {"transformer_2": [None, None]})
    assert convert(folder).keys() == MODELS["wan"].keys()
    write_json(folder / "model_index.json", {"transformer_2": ["diffusers", "Wan"]})
    refused("transformer/ and transformer_2/", folder)
    assert convert(part).keys() == MODELS["wan"].keys()


def test_moving_averages_are_left_out(path, convert):
    averages = random_tensors({"model_ema.diffusion_modeltxt_inweight": MATRIX})
    assert convert(save(path, "flux", PREFIX, **averages)).keys() == MODELS["flux"].keys()


@pytest.mark.parametrize("marker", ["scaled_fp8", "txt_in.comfy_quant"])
def test_comfyuis_scales_are_applied_and_its_markers_dropped(path, convert, refused, marker):
    codes = np.arange(64).reshape(2, 32).astype(ml_dtypes.float8_e4m3fn)
    half = ("F32", (), np.float32(0.5).tobytes())
    block, scale = "double_blocks.0.img_attn.proj.weight", f"{PREFIX}txt_in.scale_weight"
    tensors = {
        PREFIX + marker: ("F8_E4M3", (0,), b"") if "fp8" in marker else ("U8", (2,), b"{}"),
        f"{PREFIX}txt_in.weight": ("F8_E4M3", codes.shape, codes.tobytes()),
        f"{PREFIX}txt_in.scale_input": half,
        PREFIX + block: ("F16", codes.shape, codes.astype("f2").tobytes()),
        "text_encoders.t5.weight": ("F8_E4M3", codes.shape, codes.tobytes()),
    }
    plain = dict.fromkeys([PREFIX + block, "text_encoders.t5.weight"], codes.astype("f4"))
    scaled = {f"{PREFIX}txt_in.weight": codes.astype("f4") / 2}
    assert_close(convert(raw_safetensors(path, tensors | {scale: half})), plain | scaled)
    refused("its scale.* is missing", raw_safetensors(path, tensors))


def test_stable_diffusion_cpp_by_name_takes_any_type(path, out):
    report = ggmlq.quantize_file(save(path, "flux"), out, "iq3_s", arch="stable-diffusion.cpp")
    expected = {name: kind.replace("Q4_K", "IQ3_S") for name, (_, kind) in MODELS["flux"].items()}
    assert types_in(report) == expected


def test_what_a_loader_would_not_take_is_refused(path, refused):
    save(path, "wan")
    refused("those of Wan", path, arch="flux")
    refused("diffusers cannot load IQ3_S.*arch=stable-diffusion.cpp", path, "iq3_s")
    refused("need blocks.0.modulation as F32 or F16", path, include="0.modulation")
    save(path, "wan", **random_tensors({"x" * 128: (1,)}))
    refused("more than 127 bytes", path, strict=True)


def test_a_size_is_met_with_types_that_the_loaders_have(path):
    save_file(flux_tensors(dtype=np.float16), path)
    report = ggmlq.quantize_file(path, None, "6.3bpw", dry_run=True, strict=True, threads=1)
    assert 6.2 < report.bits_per_weight <= 6.3
    assert set(types_in(report).values()) <= {"F16", "Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K"}


@pytest.mark.peer
@pytest.mark.parametrize("family", DIFFUSERS_BUILDERS)
def test_diffusers_loads_it_and_comes_close(folder, out, family):
    import diffusers
    import torch

    model, inputs = diffusers_model(family)
    model.bfloat16().save_pretrained(folder)
    with torch.no_grad():
        expected = model.float()(**inputs)[0][0]
    for target, ceiling in (("q8_0", 0.02), ("q4_k", 0.15)):
        report = ggmlq.quantize_file(folder, out, target, threads=1, force=True)
        assert target.upper() in types_in(report).values()
        assert metadata_of(out)["general.architecture"] == family.partition("/")[0]
        config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
        loaded = type(model).from_single_file(
            str(out), config=str(folder), quantization_config=config, torch_dtype=torch.float32
        )
        with torch.no_grad():
            error = float((loaded(**inputs)[0][0] - expected).norm() / expected.norm())
        print(f"{family} at {target}: relative error {error:.4f}")
        assert error < ceiling
