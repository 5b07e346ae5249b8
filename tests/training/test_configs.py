"""Schedules, masks and quantized inputs, against what DeepSpeed and Paddle recorded."""

import json
from pathlib import Path

import numpy as np
import pytest

import ggmlq

pytestmark = pytest.mark.peer
ORACLES = dict(np.load(Path(__file__).with_name("oracles.npz")))
CONFIGS = json.loads(str(ORACLES["configs"]))


@pytest.fixture(autouse=True)
def _imports():
    global torch, prepare
    import torch

    from ggmlq.training import prepare


def linear(repeats=1):
    model = torch.nn.Sequential(torch.nn.Linear(20 * repeats, 12, bias=False))
    model[0].weight.data = torch.tensor(np.tile(ORACLES["weights"], repeats))
    return model


def weight_seen(model):
    return model(torch.eye(20, model[0].in_features)).detach().numpy().T


@pytest.mark.parametrize("name", CONFIGS["outputs"])
def test_deepspeeds_activations_and_masks(name):
    model = linear()
    quantization = prepare(model, CONFIGS["outputs"][name])
    for batch, expected in zip(ORACLES["batches"], ORACLES[f"outputs {name}"], strict=True):
        np.testing.assert_allclose(model(torch.tensor(batch)).detach(), expected, atol=2e-5)
        quantization.steps += 1


@pytest.mark.parametrize("name", CONFIGS["schedules"])
def test_deepspeeds_schedules(name):
    """At the target bits the file's type takes over. Rows are repeated to fit its blocks."""
    floats, model = np.tile(ORACLES["weights"], 64), linear(64)
    quantization = prepare(model, CONFIGS["schedules"][name])
    shipped = ggmlq.fake_quantize_array(floats, "tq2_0")
    assert set(ORACLES[f"stages {name}"][:, 0]) >= {4, 3, 2}
    for step, (bits, share) in enumerate(ORACLES[f"stages {name}"]):
        quantization.steps, expected = step, ORACLES[f"scheduled {name}"][step]
        if bits == 2:
            expected = (share * floats + (1 - share) * shipped)[:2, :20]
        np.testing.assert_allclose(weight_seen(model)[:2], expected, atol=1e-6, err_msg=str(step))


def test_paddles_moving_average():
    model, seen = linear(), []
    prepare(model, {"qat": {"enable": True, "activation_bits": 4}})
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(inputs[0]))
    for batch in ORACLES["batches"]:
        model(torch.tensor(batch))
    np.testing.assert_allclose(torch.stack(seen), ORACLES["paddle inputs"], rtol=1e-6)
    before = model[0].ggmlq_input_range.clone()
    model.eval()(torch.ones(20))
    assert torch.equal(model[0].ggmlq_input_range, before)


def pruning(kind, shared, **group):
    groups = {"a": {"modules": ["0"], "params": {"dense_ratio": 0.5}, **group}}
    shared = {"enabled": True, "schedule_offset": 0, **shared}
    return {
        "compression_training": {kind: {"shared_parameters": shared, "different_groups": groups}}
    }


def test_topk_learns_which_rows_matter():
    model, x = linear(), torch.eye(20)
    weakest = np.argsort(np.abs(ORACLES["weights"]).sum(1))[:6]
    wanted = torch.zeros(20, 12)
    wanted[:, weakest] = model(x).detach()[:, weakest]
    quantization = prepare(model.requires_grad_(False), pruning("row_pruning", {"method": "topk"}))
    optimizer = torch.optim.SGD([model[0].ggmlq_row_scores], 0.01)
    for _ in range(10):
        optimizer.zero_grad()
        (model(x) - wanted).square().sum().backward()
        optimizer.step()
    quantization.remove()
    assert torch.equal(model(x), wanted)


@pytest.mark.parametrize("pattern", ["4x1", "2:4"])
def test_snip_momentum_prunes_what_the_loss_does_not_need(pattern):
    shared = {"method": "snip_momentum", "dense_ratio": 0.5, "schedule_offset_end": 4}
    model, dense = linear(), []
    prepare(model, pruning("sparse_pruning", {**shared, "block_pattern": pattern}))
    optimizer, x = torch.optim.SGD(model.parameters(), 0), torch.arange(20.0) % 2
    for _ in range(5):
        model(x).sum().backward()
        optimizer.step()
        dense.append((weight_seen(model) != 0).mean())
    assert dense == sorted(dense, reverse=True) and dense[0] > 0.6 and dense[-1] == 0.5
    assert not weight_seen(model)[:, ::2].any()


def test_a_pruned_channel_is_silent_after_its_norm():
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 3))
    nn.init.ones_(model[1].bias)
    weakest = model[0].weight.abs().sum((1, 2, 3)).argsort()[:4]
    prepare(model, pruning("channel_pruning", {}, related_modules=[["1", "2"]])).remove()
    outputs = model[:2](torch.randn(2, 3, 6, 6))
    assert (outputs != 0).any(0).flatten(1).any(1).sum() == 4 and not outputs[:, weakest].any()


def test_a_tensor_gives_a_tensor():
    x = torch.tensor(ORACLES["weights"]).bfloat16().T
    y = ggmlq.fake_quantize_array(x, ggmlq.Uniform(4))
    assert torch.equal(y, ggmlq.fake_quantize_array(x.float(), ggmlq.Uniform(4)).bfloat16())
