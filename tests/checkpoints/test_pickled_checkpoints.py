"""Checkpoints and adapters that torch.save wrote give what their safetensors twins give."""

import tracemalloc

import numpy as np
import pytest

import ggmlq
from testkit.checkpoints import adapter, assert_close, checkpoint, write_json
from testkit.oracles import logit_error, random_model
from testkit.support import float_tensors, raw_tensors, warned
from testkit.torch_files import Called, torch_save


@pytest.fixture
def pickled(folder, convert):
    """The tensors of a folder that has lost its weights, and what it converted to."""
    tensors = checkpoint(folder, "opt")
    expected = convert(folder)
    (folder / "model.safetensors").unlink()
    for name in ("optimizer.pt", "training_args.bin", "rng_state_0.pth", "scheduler.pt"):
        (folder / name).write_bytes(b"not for reading")
    return tensors, expected


@pytest.mark.parametrize("old_form", [False, True])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "last.ckpt"])
def test_one_file(folder, pickled, convert, name, old_form):
    tensors, expected = pickled
    stored = {name: np.asfortranarray(values) for name, values in tensors.items()}
    stored["lm_head.weight"] = stored["model.decoder.embed_tokens.weight"]
    torch_save({"state_dict": stored, "epoch": 1}, folder / name, old_form)
    assert_close(convert(folder), expected)


def test_shards(folder, pickled, convert, refused):
    tensors, expected = pickled
    names = [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]
    weight_map = {tensor: names[n % 2] for n, tensor in enumerate(tensors)}
    for name in names:
        torch_save({t: tensors[t] for t in tensors if weight_map[t] == name}, folder / name)
    refused("has shards but no pytorch_model.bin.index.json", folder)
    index = write_json(folder / "pytorch_model.bin.index.json", {"weight_map": weight_map})
    assert_close(convert(folder), expected)
    assert_close(convert(index), expected)
    assert_close(float_tensors(index), tensors)
    (folder / names[1]).unlink()
    refused(f"{names[1]} is missing", folder)


def test_safetensors_wins(llama, convert):
    expected = convert(llama)
    (llama / "pytorch_model.bin").write_bytes(b"not for reading")
    assert_close(convert(llama), expected)
    (llama / "model.safetensors").rename(llama / "model.fp16.safetensors")
    assert_close(convert(llama), expected)


def test_a_bad_file_is_named(folder, pickled, refused):
    refused("has no model.safetensors, no pytorch_model.bin", folder)
    path = folder / "pytorch_model.bin"
    for data, words in [(b"PK\x03\x04" + bytes(60), "cut off"), (b"text", "not a file of torch")]:
        path.write_bytes(data)
        refused(f"pytorch_model.bin is {words}", folder)
    torch_save(pickled[0] | {"hook": Called("posix.getpid", ())}, path)
    refused("pytorch_model.bin is a pickle that names 'posix.getpid'", folder)


def test_a_bare_file_says_what_it_left_out(tmp_path, out):
    weight = np.ones((4, 32), np.float32)
    path = torch_save({"model": {"w": weight}, "ema": {"w": weight}}, tmp_path / "model.pt")
    assert warned(ggmlq.quantize_file(path, out, "q8_0", arch="mine"), "left out", "'ema'")
    with ggmlq.open_model(path) as model:
        assert (model.format, [tensor.name for tensor in model.tensors]) == ("pytorch", ["w"])


def test_an_adapter(llama, tmp_path, convert):
    lora = tmp_path / "lora"
    factors = adapter(lora, {"lm_head.lora_A.weight": (4, 64), "lm_head.lora_B.weight": (300, 4)})
    expected = convert(llama, lora=lora)
    (lora / "adapter_model.safetensors").unlink()
    stored = {f"base_model.model.{name}": values for name, values in factors.items()}
    torch_save(stored, lora / "adapter_model.bin")
    assert_close(convert(llama, lora=lora), expected)


def test_a_strided_tensor_is_not_held_whole(tmp_path, out):
    whole = np.random.default_rng(0).random((4, 1024, 2048), np.float32)
    view = whole.transpose(1, 0, 2)[..., ::2]
    path = torch_save({"w": view}, tmp_path / "model.pt")
    tracemalloc.start()
    try:
        ggmlq.quantize_file(path, out, "q8_0", threads=1, arch="mine")
        assert tracemalloc.get_traced_memory()[1] < view.nbytes
    finally:
        tracemalloc.stop()
    assert raw_tensors(out)["w"] == ggmlq.quantize_array(view, "q8_0").tobytes()


@pytest.mark.peer
def test_opt_in_the_older_form_runs_in_llama_cpp(folder, out):
    import torch

    model = random_model(folder, "opt")
    (folder / "model.safetensors").unlink()
    path = folder / "pytorch_model.bin"
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)
    ggmlq.quantize_file(folder, out, "f32", threads=1)
    assert logit_error(out, model) < 1e-3
