"""The mmproj file that `quantize` writes beside a multimodal model."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ggmlq
from ggmlq.checkpoints.projectors.opening import _channels_first
from ggmlq.cli import main
from ggmlq.model import views
from testkit.checkpoints import WIDTH, adapter, checkpoint, edit_json, random_tensors, write_json
from testkit.models import read_json
from testkit.seeing import PROCESSING, TOWER, smolvlm
from testkit.support import contents, float_tensors, metadata_of, types_in, warned

QUERIES = "model.vision_model.encoder.layers.0.self_attn.q_proj"
LAST = "model.connector.modality_projection.proj.weight"
QWEN_PATCHES = "patch_embed.proj.weight"


@pytest.fixture
def tensors(folder):
    return smolvlm(folder)


@pytest.fixture
def mmproj(out):
    return out.with_name("mmproj-out.gguf")


def test_it_is_written_by_default(folder, tensors, out, mmproj):
    report = ggmlq.quantize_file(folder, out, "q8_0")
    assert report.destinations == (str(out),) and report.projector.destinations == (str(mmproj),)
    assert report.projector.nbytes == mmproj.stat().st_size and not report.warnings
    assert np.array_equal(float_tensors(mmproj)["mm.model.fc.weight"], np.float16(tensors[LAST]))
    types, keys = types_in(report.projector), metadata_of(mmproj)
    assert types["v.patch_embd.weight"] == "F16" and types["v.position_embd.weight"] == "F32"
    assert (keys["general.architecture"], keys["general.type"]) == ("clip", "mmproj")
    assert keys["clip.vision.projection_dim"] == WIDTH
    np.testing.assert_allclose(keys["clip.vision.image_std"], PROCESSING["image_std"])


def test_another_type_or_none_leaves_the_text_model_as_it_is(folder, tensors, out, mmproj):
    report = ggmlq.quantize_file(folder, out, "q8_0", mmproj="none")
    assert report.projector is None and not mmproj.exists() and "blind" in report.notices[0]
    alone = out.read_bytes()
    types = types_in(ggmlq.quantize_file(folder, out, "q8_0", mmproj="Q8_0", force=True).projector)
    assert out.read_bytes() == alone
    names = "v.blk.0.ffn_up", "v.blk.0.ffn_down", "v.patch_embd"
    assert [types[f"{name}.weight"] for name in names] == ["Q8_0", "F16", "F32"]


def test_the_command_and_its_dry_run(folder, tensors, out, mmproj, capsys):
    assert not main(["quantize", str(folder), str(out), "q8_0", "--dry-run", "--json"])
    planned = json.loads(capsys.readouterr().out)["projector"]
    assert planned["dry_run"] and not mmproj.exists()
    assert not main(["quantize", str(folder), str(out), "q8_0"])
    assert f"{mmproj}(F16" in "".join(capsys.readouterr().out.split())
    assert planned["nbytes"] == mmproj.stat().st_size


def test_one_that_exists_is_replaced_only_by_force(folder, tensors, out, mmproj):
    mmproj.write_text("mine")
    with pytest.raises(ggmlq.GgmlqError, match=r"mmproj-out\.gguf exists"):
        ggmlq.quantize_file(folder, out, "q8_0", progress=lambda *_: pytest.fail("too late"))
    assert mmproj.read_text() == "mine" and not out.exists()
    notices = ggmlq.quantize_file(folder, out, "q8_0", dry_run=True).notices
    assert [text for text in notices if "would be refused" in text and "mmproj-out" in text]
    ggmlq.quantize_file(folder, out, "q8_0", force=True)
    assert "mm.model.fc.weight" in float_tensors(mmproj)


@pytest.mark.parametrize("damaged", [LAST, "model.text_model.layers.2.mlp.up_proj.weight"])
def test_both_files_are_replaced_or_neither(damaged, folder, out, mmproj):
    smolvlm(folder, lambda tensors: tensors[damaged].fill(np.nan))
    for path in (out, mmproj):
        path.write_text("older")
    before = contents(out.parent)
    with pytest.raises(ggmlq.GgmlqError, match="NaN"):
        ggmlq.quantize_file(folder, out, "q8_0", force=True)
    assert contents(out.parent) == before


def test_a_stopped_run_resumes_with_it(folder, tensors, out, mmproj, tmp_path):
    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ggmlq.quantize_file(folder, out, "q8_0", resume=True, progress=stop, threads=1)
    assert not mmproj.exists()
    report = ggmlq.quantize_file(folder, out, "q8_0", resume=True)
    assert [notice for notice in report.notices if notice.startswith("Resumed")]
    ggmlq.quantize_file(folder, tmp_path / "whole.gguf", "q8_0")
    assert mmproj.read_bytes() == (tmp_path / "mmproj-whole.gguf").read_bytes()
    assert out.read_bytes() == (tmp_path / "whole.gguf").read_bytes()


def test_of_the_options_only_the_description_reaches_it(folder, tensors, out, mmproj):
    keys = {"general.author": "Me", "llama.context_length": 64}
    options = {"split_max_size": "60K", "prune_layers": [0], "tensor_type": {"attn_v": "q4_0"}}
    report = ggmlq.quantize_file(folder, out, "q8_0", override_kv=keys, **options)
    assert len(report.destinations) > 1 and report.projector.destinations == (str(mmproj),)
    assert types_in(report.projector)["v.blk.0.attn_v.weight"] == "F16"
    assert keys.keys() & metadata_of(mmproj).keys() == {"general.author"}


def test_an_adapter_for_the_tower_is_merged(folder, tensors, out, mmproj, tmp_path):
    shapes = {f"{QUERIES}.lora_A.weight": (4, TOWER), f"{QUERIES}.lora_B.weight": (TOWER, 4)}
    shapes[LAST] = tensors[LAST].shape
    a, b, last = adapter(tmp_path / "a", shapes, alpha_pattern={QUERIES: 20}).values()
    expected = tensors[f"{QUERIES}.weight"] + 5 * b @ a
    ggmlq.quantize_file(folder, out, "f32", lora=tmp_path / "a", mmproj="f32")
    np.testing.assert_allclose(float_tensors(mmproj)["v.blk.0.attn_q.weight"], expected, atol=1e-6)
    assert np.array_equal(float_tensors(mmproj)["mm.model.fc.weight"], last)

    whole = tmp_path / "whole.safetensors"
    assert ggmlq.quantize_file(folder, whole, "f32", lora=tmp_path / "a").projector is None
    assert load_file(whole).keys() == tensors.keys()
    np.testing.assert_allclose(load_file(whole)[f"{QUERIES}.weight"], expected, atol=1e-6)


def test_a_checkpoint_whose_tower_was_stripped(folder, out, mmproj, refused):
    smolvlm(folder, lambda tensors: [tensors.pop(n) for n in list(tensors) if "text" not in n])
    assert warned(ggmlq.quantize_file(folder, out, "q8_0"), "blind") and not mmproj.exists()
    refused("gives no projector", folder, mmproj="f16")


def test_a_family_without_a_projector(folder, tensors, out, mmproj):
    edit_json(folder / "config.json", model_type="llava")
    assert warned(ggmlq.quantize_file(folder, out, "q8_0"), "blind", "convert_hf_to_gguf.py")
    assert not mmproj.exists()
    assert not ggmlq.quantize_file(folder, out, "q8_0", mmproj="none", force=True).warnings


def test_the_image_processors_settings_wherever_they_are(folder, tensors, out, mmproj):
    def converted():
        report = ggmlq.quantize_file(folder, out, "q8_0", force=True)
        keys = [f"clip.vision.{key}" for key in ("image_mean", "image_std", "preproc_image_size")]
        return [np.max(metadata_of(mmproj)[key]) for key in keys], report

    (folder / "preprocessor_config.json").unlink()
    values, report = converted()
    assert values == [0.5, 0.5, 128] and warned(report, "no preprocessor_config.json")
    stated = {"do_normalize": False, "size": {"longest_edge": 96}}
    write_json(folder / "processor_config.json", {"image_processor": stated})
    values, report = converted()
    assert values == [0, 1, 96] and not report.warnings


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: smolvlm(folder, lambda tensors: tensors.pop(LAST)), "is missing"),
        (lambda folder: smolvlm(folder, hidden_act="relu"), r"vision_config\.hidden_act"),
        (lambda folder: smolvlm(folder, image_size=64), "config.json implies"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), "preprocessor_"),
        (lambda folder: edit_json(folder / "preprocessor_config.json", image_std=0), "image_std"),
    ],
)
def test_what_would_see_wrongly_is_refused(damage, words, folder, tensors, out, refused):
    damage(folder)
    refused(f"{words}.* for the text model alone, pass mmproj", folder)
    assert ggmlq.quantize_file(folder, out, "q8_0", mmproj="none").projector is None


def test_a_type_that_cannot_be_obeyed(llama, refused):
    refused("gives no projector", llama, mmproj="q8_0")
    for wrong in ("iq2_xxs", "copy", "4bpw", "other.gguf"):
        refused("four bits or more", llama, mmproj=wrong)


def test_a_bias_of_zeros_is_kept(folder, out):
    smolvlm(folder, lambda tensors: tensors["model.vision_model.post_layernorm.bias"].fill(0))
    report = ggmlq.quantize_file(folder, out, "f16", dry_run=True, force=True)
    assert "v.post_ln.bias" in report.projector.tensors


def test_an_earlier_one_that_stays_is_pointed_out(folder, tensors, out, mmproj):
    ggmlq.quantize_file(folder, out, "q8_0")
    before = mmproj.read_bytes()
    checkpoint(folder)
    assert warned(ggmlq.quantize_file(folder, out, "q8_0", force=True), mmproj.name, "left as")
    assert mmproj.read_bytes() == before


def qwen2_vl(folder):
    """Writes the settings, and returns the weights of the text model and of the tower."""
    text = {name.removeprefix("model."): t for name, t in checkpoint(folder).items()}
    for name in list(text):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            text[name.replace("weight", "bias")] = text[name][:, 0].copy()
    modules = {
        "blocks.0.norm1": (8,), "blocks.0.norm2": (8,), "blocks.0.attn.qkv": (24, 8),
        "blocks.0.attn.proj": (8, 8), "blocks.0.mlp.fc1": (32, 8), "blocks.0.mlp.fc2": (8, 32),
        "merger.ln_q": (8,), "merger.mlp.0": (32, 32), "merger.mlp.2": (WIDTH, 32),
    }  # fmt: skip
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    pairs = WIDTH // read_json(folder / "config.json")["num_attention_heads"] // 2
    edit_json(
        folder / "config.json",
        model_type="qwen2_vl",
        vision_config={"depth": 1, "num_heads": 2, "embed_dim": 8},
        rope_scaling={"type": "mrope", "mrope_section": [pairs - 2, 1, 1]},
    )
    return text, random_tensors(shapes | {QWEN_PATCHES: (8, 3, 2, 14, 14)})


def save_under(folder, *parts):
    tensors = {prefix + name: t for prefix, part in parts for name, t in part.items()}
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("text_prefix", "tower_prefix"),
    [
        ("model.language_model.", "model.visual."),
        ("model.language_model.", "model.language_model.visual."),
        ("model.language_model.language_model.", "model.language_model.visual."),
        ("model.language_model.language_model.language_model.", "model.language_model.visual."),
        ("language_model.model.", "vision_tower."),  # MLX
    ],
)
def test_each_layout_gives_the_same_files(text_prefix, tower_prefix, folder, out, mmproj):
    text, tower = qwen2_vl(folder)
    save_under(folder, ("model.", text), ("visual.", tower))
    ggmlq.quantize_file(folder, out, "q8_0")
    expected = out.read_bytes(), mmproj.read_bytes()
    mmproj.unlink()
    if tower_prefix == "vision_tower.":
        tower[QWEN_PATCHES] = np.moveaxis(tower[QWEN_PATCHES], 1, -1).copy()
    save_under(folder, (text_prefix, text), (tower_prefix, tower))
    ggmlq.quantize_file(folder, out, "q8_0", force=True)
    assert (out.read_bytes(), mmproj.read_bytes()) == expected


def test_a_tower_that_is_stored_twice_is_refused(folder, refused):
    text, tower = qwen2_vl(folder)
    save_under(folder, ("model.", text), ("visual.", tower), ("vision_tower.", tower))
    refused("has both", folder)


@pytest.mark.parametrize("shape", [(4, 3, 8, 8), (4, 1, 3, 3), (4, 16, 3, 3), (4, 1, 5)])
def test_mlxs_convolutions_are_turned_back_and_torchs_are_not(shape):
    [(name, values)] = random_tensors({"conv1d.weight": shape}).items()
    for stored in (values, np.moveaxis(values, 1, -1).copy()):
        tensor = _channels_first(views.constant(name, stored))
        assert tensor.shape == shape and np.array_equal(tensor.read_floats(), values.ravel())
