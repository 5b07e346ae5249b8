"""Records what DeepSpeed and Paddle compute, so that the tests need neither.

pip install torch deepspeed==0.18.9 paddlepaddle==3.3.1
python tests/training/make_fixtures.py
"""

import copy
import json
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).parent
rng = np.random.default_rng(0)
weights = rng.standard_t(5, (12, 20)).astype(np.float32)
batches = (rng.normal(0.3, 1, (4, 2, 3, 20)) * [[[[1]]], [[[3]]], [[[0.5]]], [[[2]]]]).astype("f4")
ties = np.array([[7, 0.5, 1.5, 2.5, -0.5, -2.5, -3.5, 0]], np.float32)
found = {"weights": weights, "batches": batches, "ties": ties}


def one_group(shared, **params):
    groups = {"all": {"params": params, "modules": ["0"]}}
    return {"shared_parameters": {"enabled": True, **shared}, "different_groups": groups}


def deepspeed_model(**sections):
    from deepspeed.compression.compress import init_compression
    from deepspeed.compression.config import get_compression_config
    from deepspeed.compression.scheduler import compression_scheduler

    config = {"compression_training": sections}
    model = torch.nn.Sequential(torch.nn.Linear(20, 12, bias=False))
    model[0].weight.data = torch.tensor(weights)
    model = init_compression(model, copy.deepcopy(config))
    parsed = get_compression_config(copy.deepcopy(config))
    # Its scheduler needs this key, which its parser fills only for snip_momentum.
    parsed["sparse_pruning"]["shared_parameters"].setdefault("schedule_offset_end", 1000)
    scheduler = compression_scheduler(model, parsed)
    scheduler.step(step_zero_check=True)
    return config, model, scheduler


def deepspeed_grids():
    from deepspeed.compression import utils

    grids = {"full": utils.SymQuantizer, "asymmetric": utils.AsymQuantizer}
    cases = [(name, function, bits) for name, function in grids.items() for bits in (3, 4, 8)]
    cases += [("ternary", utils.TernaryQuantizer, 2), ("full", utils.BinaryQuantizer, 1)]
    for name, function, bits in cases:
        for groups in (1, 5):
            result = function.apply(torch.tensor(weights), bits, None, None, groups)
            found[f"grid {name} {bits} {groups}"] = result.numpy()


def deepspeed_outputs():
    """Of one linear layer in training, for each batch, with a step after each."""
    cases = {
        f"{kind} {calibration}": {
            "activation_quantization": one_group(
                {"schedule_offset": 1, "quantization_type": kind, "range_calibration": calibration},
                bits=4,
            )
        }
        for kind in ("symmetric", "asymmetric")
        for calibration in ("dynamic", "static")
    }
    for section in ("sparse_pruning", "row_pruning"):
        cases[section] = {
            section: one_group({"schedule_offset": 2, "method": "l1"}, dense_ratio=0.3)
        }
    configs = {}
    for name, sections in cases.items():
        configs[name], model, scheduler = deepspeed_model(**sections)
        outputs = []
        for batch in batches:
            outputs.append(model(torch.tensor(batch)).detach().numpy())
            scheduler.step()
        found[f"outputs {name}"] = np.stack(outputs)
    return configs


def deepspeed_schedules():
    """The calls are in the order of its engine, whose own optimizer needs float16."""
    from deepspeed.runtime.quantize import Quantizer

    configs = {}
    for offset, period in ((0, 3), (2, 2), (1, 0)):
        mixing = {"enabled": True, "quantize_change_ratio": 0.25}
        shared = {"schedule_offset": offset, "quantize_groups": 4, "fp16_mixed_quantize": mixing}
        section = one_group(shared, start_bits=5, target_bits=2, quantization_period=period)
        name = f"{offset} {period}"
        configs[name], model, scheduler = deepspeed_model(weight_quantization=section)
        quantizer = Quantizer(4, True, 0.25, "symmetric", "nearest")
        weight, stages, values = model[0].weight, [], []
        for step in range(18):
            weight.data = torch.tensor(weights)
            if scheduler.weight_quantization_enabled:
                quantizer.quantize([[weight]], False, False)
            ratio = max(quantizer.quantize_real_ratio, 0)
            stages.append((weight.start_bits if quantizer.qsteps else 0, ratio))
            values.append(weight.data.numpy()[:2].copy())
            if step:
                scheduler.step()
        found[f"stages {name}"], found[f"scheduled {name}"] = np.array(stages), np.stack(values)
    return configs


def paddle_grids():
    import paddle
    from paddle.nn.quant import quant_layers as layers

    for bits in (2, 4, 8):
        by_row = layers.FakeQuantChannelWiseAbsMax("w", 12, bits, 0, quant_on_weight=True)
        whole = layers.FakeQuantAbsMax("w", bits, quant_on_weight=True)
        found[f"paddle rows {bits}"] = by_row(paddle.to_tensor(weights)).numpy()
        found[f"paddle tensor {bits}"] = whole(paddle.to_tensor(weights)).numpy()
    found["paddle ties"] = layers.FakeQuantAbsMax("w", 4, quant_on_weight=True)(
        paddle.to_tensor(ties)
    ).numpy()
    average = layers.FakeQuantMovingAverageAbsMax("x", 0.9, 4)
    found["paddle inputs"] = np.stack([average(paddle.to_tensor(x)).numpy() for x in batches])


deepspeed_grids()
configs = {"outputs": deepspeed_outputs(), "schedules": deepspeed_schedules()}
paddle_grids()
np.savez_compressed(FOLDER / "oracles.npz", configs=json.dumps(configs), **found)
