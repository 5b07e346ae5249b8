"""One seeded layer, packed by each library itself, with the outputs that the library gives for it.

`python -m testkit.packed_samples` writes the file that the tests read. Only that needs the
libraries:

    pip install auto-round autoawq bitsandbytes compressed-tensors "mlx[cpu]" nvidia-modelopt
"""

import json
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

SAMPLES = Path(__file__).with_suffix(".safetensors")
OUTPUTS, COLUMNS = 64, 192
_LIBRARIES = (
    "auto-round",
    "autoawq",
    "bitsandbytes",
    "compressed-tensors",
    "mlx",
    "nvidia-modelopt",
)


def inputs():
    return np.random.RandomState(1).normal(size=(4, COLUMNS)).astype(np.float32)


def _linear():
    import torch

    weights = np.random.RandomState(0).normal(0.01, 0.05, (OUTPUTS, COLUMNS))
    layer = torch.nn.Linear(COLUMNS, OUTPUTS, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.from_numpy(weights))
    return layer


def _grid(weights, bits, size, symmetric):
    """Returns scales and zeros for rounding to the nearest, which these libraries only pack."""
    import torch

    groups = weights.split(size if size > 0 else COLUMNS, dim=1)
    low, high = (torch.stack([f(x, 1) for x in groups], 1) for f in (torch.amin, torch.amax))
    most = 2**bits - 1
    if symmetric:
        scales = 2 * torch.maximum(high, -low) / most
        return scales.half().float(), torch.full_like(scales, 2 ** (bits - 1))
    scales = ((high - low) / most).half().float()
    return scales, (-low / scales).round().clamp(1, most)


def _gptq(x, bits, size, *, symmetric=False, second=False, reordered=False):
    import torch
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    linear, library = _linear(), qlinear_torch if second else qlinear_torch_zp
    layer = library.QuantLinear(bits, size, COLUMNS, OUTPUTS, False, g_idx=True)
    layer.device = "cpu"
    layer.pack(linear, *_grid(linear.weight, bits, size, symmetric), device="cpu")
    if reordered:
        layer.g_idx = layer.g_idx[torch.from_numpy(np.random.RandomState(2).permutation(COLUMNS))]
    stored = dict(layer.state_dict())
    layer.scales = layer.scales.float()  # so that its outputs are not rounded
    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": symmetric}
    settings |= {"desc_act": reordered, "checkpoint_format": "gptq_v2" if second else "gptq"}
    return {"quantization_config": settings}, stored, layer(x)


def _awq(x, size):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear = _linear()
    scales, zeros = (part.T.contiguous() for part in _grid(linear.weight, 4, size, False))
    layer = WQLinear_GEMM.from_linear(linear, 4, size, scales=scales, zeros=zeros)
    weights = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size)
    settings = {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}
    return {"quantization_config": settings}, layer.state_dict(), x @ weights


def _compressed(x, form, **weights):
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    state = {"weight": _linear().weight.bfloat16()}
    groups = state["weight"].reshape(OUTPUTS, -1, arguments.group_size or COLUMNS)
    low, high = groups.amin(2), groups.amax(2)
    if arguments.strategy == "tensor":
        low, high = low.min().reshape(1), high.max().reshape(1)
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    found = calculate_qparams(low, high, arguments, state.get("weight_global_scale"))
    state["weight_scale"], state["weight_zero_point"] = found
    compressor = BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(state, scheme)
    wide = {k: v.float() if v.dtype is torch.bfloat16 else v for k, v in stored.items()}
    decoded = compressor.decompress(wide, scheme)["weight"].float()
    settings = {"quant_method": "compressed-tensors", "format": form, "transform_config": {}}
    settings["config_groups"] = {"group_0": json.loads(scheme.model_dump_json())}
    return {"quantization_config": settings}, stored, x @ decoded.T


def _modelopt(x):
    import torch
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, second = NVFP4QTensor.quantize(_linear().weight, 16)
    decoded = packed.dequantize(
        torch.float32, scale=scales, double_scale=second, block_sizes={-1: 16}
    )
    stored = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": second}
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return {"quantization_config": settings}, stored, x @ decoded.T


def _modelopt_mxfp4(x):
    import torch
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    packed, scales = MXFP4QTensor.quantize(_linear().weight, 32)
    decoded = packed.dequantize(torch.float32, scale=scales, block_sizes={-1: 32})
    stored = {"weight": packed._quantized_data, "weight_scale": scales.reshape(OUTPUTS, -1)}
    return {"quantization_config": {"quant_algo": "MXFP4"}}, stored, x @ decoded.T


def _bitsandbytes(x, kind, **options):
    import bitsandbytes as bnb

    if kind == "int8":
        layer = bnb.nn.Linear8bitLt(COLUMNS, OUTPUTS, False, has_fp16_weights=False)
    else:
        layer = bnb.nn.Linear4bit(COLUMNS, OUTPUTS, False, quant_type=kind, **options)
    layer.load_state_dict(_linear().state_dict())
    weight = layer.to("cpu").weight
    if kind == "int8":
        decoded = bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    else:
        decoded = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    config = {"quantization_config": {"quant_method": "bitsandbytes"}}
    return config, layer.state_dict(), x @ decoded.T


def _mlx(x, bits, size, mode="affine"):
    import mlx.core as mx
    import torch

    settings = {"bits": bits, "group_size": size, "mode": mode}
    parts = mx.quantize(mx.array(_linear().weight.numpy()).astype(mx.float16), **settings)
    wide = [part.astype(mx.float32) if part.dtype == mx.float16 else part for part in parts]
    decoded = mx.dequantize(*wide, **settings, dtype=mx.float32)
    names = ("weight", "scales", "biases")
    stored = {n: torch.from_numpy(np.array(part)) for n, part in zip(names, parts, strict=False)}
    return {"quantization": settings}, stored, x @ torch.from_numpy(np.array(decoded)).T


def _cases():
    import torch

    words = partial(_compressed, form="pack-quantized", strategy="group")
    floats = partial(_compressed, type="float", strategy="group", scale_dtype=torch.uint8)
    return {
        "gptq 4": partial(_gptq, bits=4, size=128, symmetric=True),
        "gptq 4 asymmetric": partial(_gptq, bits=4, size=64),
        "gptq 4 v2": partial(_gptq, bits=4, size=-1, second=True),
        "gptq 4 reordered": partial(_gptq, bits=4, size=32, reordered=True),
        "gptq 4 by 16": partial(_gptq, bits=4, size=16, symmetric=True),
        "gptq 2": partial(_gptq, bits=2, size=32),
        "gptq 3": partial(_gptq, bits=3, size=64),
        "gptq 3 symmetric": partial(_gptq, bits=3, size=64, symmetric=True, second=True),
        "gptq 8": partial(_gptq, bits=8, size=64, symmetric=True),
        "gptq 8 asymmetric": partial(_gptq, bits=8, size=64),
        "awq": partial(_awq, size=64),
        "compressed 4": partial(words, num_bits=4, group_size=32),
        "compressed 4 asymmetric": partial(words, num_bits=4, group_size=64, symmetric=False),
        "compressed 5": partial(words, num_bits=5, strategy="channel"),
        "compressed 6": partial(words, num_bits=6, group_size=64),
        "compressed 8": partial(words, num_bits=8, group_size=96),
        "compressed int8": partial(_compressed, form="int-quantized", strategy="channel"),
        "compressed int8 asymmetric": partial(
            _compressed, form="int-quantized", strategy="tensor", symmetric=False
        ),
        "compressed nvfp4": partial(
            floats,
            form="nvfp4-pack-quantized",
            num_bits=4,
            group_size=16,
            strategy="tensor_group",
            scale_dtype=torch.float8_e4m3fn,
        ),
        "compressed mxfp4": partial(floats, form="mxfp4-pack-quantized", num_bits=4, group_size=32),
        "compressed mxfp8": partial(floats, form="mxfp8-quantized", num_bits=8, group_size=32),
        "modelopt nvfp4": _modelopt,
        "modelopt mxfp4": _modelopt_mxfp4,
        "bitsandbytes nf4": partial(_bitsandbytes, kind="nf4", compress_statistics=True),
        "bitsandbytes fp4": partial(
            _bitsandbytes, kind="fp4", compress_statistics=False, quant_storage=torch.bfloat16
        ),
        "bitsandbytes int8": partial(_bitsandbytes, kind="int8"),
        **{f"mlx {bits}": partial(_mlx, bits=bits, size=64) for bits in (2, 3, 4, 5, 6, 8)},
        "mlx mxfp4": partial(_mlx, bits=4, size=32, mode="mxfp4"),
        "mlx nvfp4": partial(_mlx, bits=4, size=16, mode="nvfp4"),
        "mlx mxfp8": partial(_mlx, bits=8, size=32, mode="mxfp8"),
    }


def main():
    import torch
    from safetensors.torch import save_file

    tensors, configs = {}, {}
    for name, pack in _cases().items():
        configs[name], stored, outputs = pack(torch.from_numpy(inputs()))
        for key, tensor in (stored | {"outputs": outputs}).items():
            tensors[f"{name}/{key}"] = tensor.detach().contiguous().clone()
    made = {"configs": configs, "versions": {name: version(name) for name in _LIBRARIES}}
    save_file(tensors, SAMPLES, {"made": json.dumps(made)})


if __name__ == "__main__":
    main()
