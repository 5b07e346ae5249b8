"""An image model's LoRA as one file."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import ggmlq
from testkit.checkpoints import assert_close, random_tensors
from testkit.image_models import diffusers_model
from testkit.support import float_tensors, metadata_of

LAYER, KOHYA = "double_blocks.0.img_attn.proj", "lora_unet_double_blocks_0_img_attn_proj"
BASE = random_tensors({f"{LAYER}.weight": (32, 64), "txt_in.weight": (32, 64)})
DOWN, UP = random_tensors({"down": (4, 64), "up": (32, 4)}, 1).values()


def in_pefts_names(module):
    return {f"{module}.lora_A.weight": DOWN, f"{module}.lora_B.weight": UP}


def in_kohyas_names(alpha):
    factors = {f"{KOHYA}.lora_down.weight": DOWN, f"{KOHYA}.lora_up.weight": UP}
    return factors | {f"{KOHYA}.alpha": np.array(alpha)}


@pytest.fixture
def flux(tmp_path):
    save_file(BASE, tmp_path / "flux.safetensors")
    return tmp_path / "flux.safetensors"


@pytest.fixture
def lora(tmp_path):
    return tmp_path / "style.safetensors"


@pytest.mark.parametrize(
    ("tensors", "settings", "scale"),
    [
        (in_pefts_names(f"diffusion_model.{LAYER}"), {}, 1),
        (in_pefts_names(f"base_model.model.{LAYER}"), {}, 1),
        (in_pefts_names(f"transformer.{LAYER}"), {"r": 4, "lora_alpha": 12}, 3),
        (in_kohyas_names(np.float16(2)), {}, 0.5),
        (in_kohyas_names(np.int64(8)), {}, 2),
    ],
)
def test_it_is_merged_at_its_own_scale(flux, lora, convert, out, tensors, settings, scale):
    stated = json.dumps({f"transformer.{key}": value for key, value in settings.items()})
    save_file(tensors, lora, {"lora_adapter_metadata": stated})
    merged = BASE[f"{LAYER}.weight"] + 0.5 * scale * UP @ DOWN
    assert_close(convert(flux, lora=(lora, 0.5)), BASE | {f"{LAYER}.weight": merged}, 1e-6)
    assert list(metadata_of(out)["ggmlq.merged_adapters.names"]) == ["style"]


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"lora_te1_text_model_fc1.lora_up.weight": UP}, "for a text encoder"),
        ({f"{KOHYA}.dora_scale": UP}, "no factor of a plain LoRA"),
        (in_pefts_names("transformer.transformer_blocks.0.attn.to_q"), "fits no layer"),
        (in_pefts_names(LAYER), "stored twice"),
        ({"txt_in.lora_A.weight": DOWN}, "left unused"),
        ({"txt_in.lora_A.weight": UP.T.copy(), "txt_in.lora_B.weight": DOWN.T.copy()}, "not fit"),
    ],
)
def test_no_part_of_it_is_lost(flux, lora, refused, more, words):
    save_file(in_kohyas_names(4.0) | more, lora)
    refused(words, flux, lora=lora)


def test_a_text_models_adapter_needs_its_settings(llama, lora, refused):
    save_file(in_pefts_names("model.layers.0.self_attn.k_proj"), lora)
    refused("adapter_config.json is missing", llama, lora=lora)


@pytest.mark.peer
def test_it_equals_what_diffusers_merges(folder, out, tmp_path):
    import diffusers
    import peft

    model, _ = diffusers_model("flux")
    model.save_pretrained(folder)
    settings = {"r": 4, "lora_alpha": 12, "alpha_pattern": {"to_k": 2}, "init_lora_weights": False}
    config = peft.LoraConfig(target_modules=["to_q", "to_k"], **settings)
    model.add_adapter(config)
    diffusers.FluxPipeline.save_lora_weights(
        tmp_path,
        peft.get_peft_model_state_dict(model),
        transformer_lora_adapter_metadata=config.to_dict(),
    )
    model.fuse_lora()
    model.unload_lora()
    ggmlq.quantize_file(folder, out, "f32", lora=tmp_path / "pytorch_lora_weights.safetensors")
    assert_close(float_tensors(out), {k: v.numpy() for k, v in model.state_dict().items()}, 1e-6)
