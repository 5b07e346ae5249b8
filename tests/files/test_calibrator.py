"""`Calibrator`: statistics from any model, for arrays and for `--imatrix`."""

import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import ggmlq
from ggmlq import Calibrator, fake_quantize_array, quantize_file
from testkit import decoders
from testkit.checkpoints import LAYERS, WIDTH, checkpoint
from testkit.image_models import flux_tensors
from testkit.support import encoded, entry, float_tensors, raw_tensors, refused, relative_rmse

IMATRIX = "model.imatrix"


def inputs(rows, columns=256, seed=0):
    """Columns of unequal size, which mostly move together in a few fixed directions."""
    fixed, random = np.random.default_rng(columns), np.random.default_rng(seed)
    shared = random.standard_normal((rows, 12)) @ fixed.standard_normal((12, columns))
    values = (shared + random.standard_normal((rows, columns))) * fixed.lognormal(0, 0.5, columns)
    return values.astype(np.float32)


def calibrated(**batches):
    calibrator = Calibrator()
    for name, batch in batches.items():
        calibrator.add(name, batch)
    return calibrator


def output_error(calibration, qtype="q4_k"):
    weights, held_out = np.random.default_rng(5).standard_normal((64, 256)), inputs(500, seed=9)
    rounded = fake_quantize_array(weights, qtype, **calibration)
    return relative_rmse(held_out @ weights.T, held_out @ rounded.T)


def test_feedback_halves_the_error_on_new_inputs():
    known = calibrated(w=inputs(2000).reshape(8, 250, 256))["w"]
    assert known["importance"] == pytest.approx(np.square(inputs(2000)).mean(axis=0), rel=1e-4)
    assert output_error(known) < 0.5 * output_error({"importance": known["importance"]})


def test_a_token_with_massive_activations_does_not_outweigh_the_rest():
    wild = inputs(2048)
    wild[::512] *= 30
    wild[::512, 7] = 1e6
    known = calibrated(w=wild)["w"]
    assert known["importance"].max() < 1e4 * np.median(known["importance"])
    assert output_error(known, "q6_k") < 2 * output_error(calibrated(w=inputs(2048))["w"], "q6_k")


def test_dead_columns_padding_and_a_single_token():
    sparse = inputs(900)
    sparse[:, ::5] = sparse[100:700] = 0
    for batch in (sparse, inputs(1)[0], np.zeros((3, 256))):
        assert output_error(calibrated(w=batch)["w"]) < 0.2


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, ">f8"])
def test_any_floats_in_a_buffer_that_is_reused(dtype):
    values, calibrator = inputs(300).astype(dtype), Calibrator()
    buffer = np.empty((10, 256), dtype, order="F")
    for batch in values.reshape(30, 10, 256):
        buffer[:] = batch
        calibrator.add("w", buffer)
    expected = np.square(values.astype(np.float64)).mean(axis=0)
    assert calibrator["w"]["importance"] == pytest.approx(expected, rel=1e-4)


def test_memory_does_not_grow_with_the_inputs():
    batch, calibrator = inputs(100), calibrated(w=inputs(512))
    tracemalloc.start()
    for _ in range(200):
        calibrator.add("w", batch)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * batch.nbytes / 5


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        (np.vstack([inputs(600), np.full((1, 256), np.nan)]), "NaN"),
        (np.full((2, 256), 1e300), "above"),
        (inputs(4, 128), "128 columns"),
        (np.ones((4, 256), int), "must be floats"),
        (1.0, "must be floats"),
    ],
)
def test_a_bad_batch_is_refused_whole(batch, cause):
    calibrator = calibrated(w=inputs(300))
    before = calibrator["w"]["importance"]
    with refused("'w'", cause):
        calibrator.add("w", batch)
    assert (calibrator["w"]["importance"] == before).all()


def test_it_is_a_mapping_of_what_was_seen():
    calibrator = calibrated(first=inputs(4), empty=inputs(0))
    assert list(calibrator) == ["first"] and calibrator.get("empty", {}) == {}
    with refused("'frist'", "first", error=KeyError):
        calibrator["frist"]
    with refused("torch.nn.Module"), calibrator.watch(inputs):
        pass


def test_saving_replaces_nothing_unless_forced():
    with refused("no inputs"):
        Calibrator().save(IMATRIX)
    calibrator = calibrated(w=inputs(4))
    Path(IMATRIX).write_text("mine")
    with refused(IMATRIX, "force", error=FileExistsError):
        calibrator.save(IMATRIX)
    calibrator.save(IMATRIX, force=True)
    assert Path(IMATRIX).read_bytes().startswith(b"GGUF")


def saved_for(tensors, rename=lambda name: name):
    """Each matrix gets inputs of its own."""
    shapes = {name: t.shape for name, t in tensors.items() if t.ndim == 2}
    batches = {rename(n): inputs(64, s[1], seed) for seed, (n, s) in enumerate(shapes.items())}
    calibrator = calibrated(**batches)
    calibrator.save(IMATRIX)
    return calibrator


@pytest.mark.parametrize(
    "rename",
    [
        lambda n: n,
        lambda n: f"_orig_mod.{n}",
        lambda n: n.removeprefix("model."),
        lambda n: n.replace("model.", "model.language_model."),
    ],
    ids=["as stored", "wrapped", "the base model", "as transformers loads a multimodal model"],
)
def test_the_file_serves_a_checkpoint_under_its_own_names(rename):
    tensors = checkpoint(Path("model"))
    tower = {f"tower.layers.{n}.mlp.down_proj.weight": inputs(1, 8) for n in range(LAYERS + 1)}
    calibrator = saved_for(tensors | tower, lambda name: name if name in tower else rename(name))
    report = quantize_file("model", "out.gguf", "q4_0", imatrix=IMATRIX, pure=True)
    assert not [warning for warning in report.warnings if "imatrix" in warning]
    for layer in range(LAYERS):
        name = f"model.layers.{layer}.mlp.down_proj.weight"
        expected = encoded(tensors[name], "q4_0", **calibrator[rename(name)])
        assert raw_tensors("out.gguf")[f"blk.{layer}.ffn_down.weight"] == expected


@pytest.mark.parametrize("arch", ["net", None], ids=["bare", "flux"])
def test_the_file_serves_bare_weights_and_image_models(arch):
    tensors = {"net.fc.weight": inputs(64)} if arch else flux_tensors()
    save_file(tensors, "model.safetensors")
    calibrator = saved_for({name: t for name, t in tensors.items() if t.shape[-1] == 256})
    report = quantize_file("model.safetensors", "out.gguf", "q4_0", imatrix=IMATRIX, arch=arch)
    names = [name for name in calibrator if entry(report, name).qtype is ggmlq.QType.Q4_0]
    found = raw_tensors("out.gguf")
    assert names and all(found[n] == encoded(tensors[n], "q4_0", **calibrator[n]) for n in names)


def test_statistics_follow_columns_that_a_family_moves():
    config, tensors = decoders.build("qwen3_5")
    decoders.save(Path("model"), config, tensors)
    calibrator = saved_for(tensors)
    quantize_file("model", "floats.gguf", "f32")
    quantize_file("model", "out.gguf", "q4_0", imatrix=IMATRIX, pure=True)
    name = "model.layers.0.linear_attn.out_proj.weight"
    moved = float_tensors("floats.gguf")["blk.0.ssm_out.weight"]
    order = [int(np.argmax((column == tensors[name].T).all(axis=1))) for column in moved.T]
    assert order != sorted(order)
    known = {key: values[order] for key, values in calibrator[name].items()}
    assert raw_tensors("out.gguf")["blk.0.ssm_out.weight"] == encoded(moved, "q4_0", **known)


def test_the_file_of_a_deeper_model_is_refused():
    tensors = checkpoint(Path("model"))
    saved_for(tensors | {f"model.layers.{LAYERS}.mlp.up_proj.weight": inputs(1, WIDTH)})
    with refused("more layers"):
        quantize_file("model", "out.gguf", "q4_0", imatrix=IMATRIX)


@pytest.mark.peer
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_watching_a_torch_model_covers_its_checkpoint(model_type):
    import torch
    from transformers import AutoModelForCausalLM

    checkpoint(Path("model"), model_type)
    model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16)
    tokens, calibrator = torch.arange(24).reshape(2, 12) % 5, Calibrator()
    with calibrator.watch(model):
        watched = model(tokens).logits
    assert torch.equal(watched, model(tokens).logits)
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert set(calibrator) <= set(model.state_dict())
    calibrator.save(IMATRIX)
    report = quantize_file("model", "out.gguf", "q4_0", imatrix=IMATRIX, pure=True)
    matrices = [t for t in report.tensors if t.qtype.block_size > 1]
    assert len(matrices) > 4 * LAYERS and {t.importance for t in matrices} == {"imatrix"}
