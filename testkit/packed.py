"""Checkpoints whose matrices are random codes, laid out as each library would, with NumPy alone."""

import json
import re

import ml_dtypes
import numpy as np

from .checkpoints import edit_json, raw_safetensors
from .experts import FP4

_DTYPES = {
    "float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3",
    "int64": "I64", "int32": "I32", "uint32": "U32", "int8": "I8", "uint8": "U8",
}  # fmt: skip
_GROUP = 32


def save(folder, tensors, name="model.safetensors"):
    stored = {k: (_DTYPES[v.dtype.name], v.shape, v.tobytes()) for k, v in tensors.items()}
    return raw_safetensors(folder / name, stored)


def nibbles(codes, dtype=np.uint8):
    """Packs along the rows, lowest bits first."""
    return np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4).view(dtype)


def _grid(rng, shape, size):
    """Returns codes, scales and zeros."""
    groups = (*shape[:-1], shape[-1] // size)
    scales = rng.uniform(0.01, 0.03, groups).astype(np.float16)
    return rng.integers(0, 16, shape, np.uint8), scales, rng.integers(5, 11, groups, np.uint8)


def _values(codes, scales, zeros):
    size = codes.shape[-1] // scales.shape[-1]
    return (codes - np.float32(zeros).repeat(size, -1)) * np.float32(scales).repeat(size, -1)


def gptq(rng, shape, size=_GROUP):
    codes, scales, zeros = _grid(rng, shape, size)
    zeros[:] = 8
    stored = {
        "qweight": nibbles(codes, np.int32).T,
        "qzeros": nibbles(zeros.T - 1, np.int32),
        "scales": scales.T,
        "g_idx": np.arange(shape[1], dtype=np.int32) // size,
    }
    return stored, _values(codes, scales, zeros)


def awq(rng, shape, size=_GROUP):
    def words(rows):
        dealt = rows.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]]
        return nibbles(dealt.reshape(rows.shape[::-1]), np.int32)

    codes, scales, zeros = _grid(rng, shape, size)
    stored = {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}
    return stored, _values(codes, scales, zeros)


def compressed_tensors(rng, shape, size=_GROUP):
    codes, scales, zeros = _grid(rng, shape, size)
    stored = {"weight_packed": nibbles(codes, np.int32), "weight_scale": scales}
    return stored | {"weight_shape": np.array(shape)}, _values(codes, scales, 0 * zeros + 8)


def mlx(rng, shape, size=_GROUP):
    codes, scales, zeros = _grid(rng, shape, size)
    stored = {"weight": nibbles(codes, np.uint32), "scales": scales, "biases": -8 * scales}
    return stored, _values(codes, scales, 0 * zeros + 8)


def nvfp4(rng, shape, size=None):
    codes, scales, _ = _grid(rng, shape, 16)
    scales, second = (scales * 8000).astype(ml_dtypes.float8_e4m3fn), rng.uniform(1e-4, 4e-4)
    stored = {"weight": nibbles(codes), "weight_scale": scales}
    stored |= {name: np.array(second, np.float32) for name in ("weight_scale_2", "input_scale")}
    return stored, FP4[codes] * (np.float32(scales) * np.float32(second)).repeat(16, -1)


def nf4(rng, shape, size=None):
    codes, scales, _ = _grid(rng, (1, shape[0] * shape[1]), 64)
    levels, scales = np.sin(np.linspace(-1, 1, 16, dtype=np.float32)), np.float32(scales[0]) * 8
    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": shape}).encode()
    stored = {
        "weight": (codes[:, ::2] << 4 | codes[:, 1::2]).T,
        "weight.absmax": scales,
        "weight.quant_map": levels,
        "weight.quant_state.bitsandbytes__nf4": np.frombuffer(state, np.uint8),
    }
    return stored, (levels[codes] * scales.repeat(64)).reshape(shape)


def config_of(scheme, size=_GROUP):
    """Returns what the scheme adds to config.json."""
    if scheme is mlx:
        return {"quantization": {"bits": 4, "group_size": size}}
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    settings = {
        gptq: {"quant_method": "gptq", "bits": 4, "group_size": size, "sym": True},
        awq: {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm"},
        compressed_tensors: {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": {"weights": weights | {"group_size": size}}},
        },
        nvfp4: {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        nf4: {"quant_method": "bitsandbytes"},
    }
    return {"quantization_config": settings[scheme]}


def packed(tensors, scheme, pattern=r"_proj\w*\.weight", size=_GROUP):
    """Returns the entries with random codes for the matching tensors, and the same as floats."""
    rng, stored, floats = np.random.default_rng(0), {}, dict(tensors)
    for name, values in tensors.items():
        if re.search(pattern, name) and values.ndim > 1 and values.shape[-2] % 8 == 0:
            parts, floats[name] = scheme(rng, values.shape, size)
            stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
        else:
            stored[name] = values
    return stored, floats


def pack_checkpoint(folder, tensors, scheme, **options):
    """Replaces a checkpoint's weights. Returns the entries, and the same as floats."""
    stored, floats = packed(tensors, scheme, **options)
    save(folder, stored)
    edit_json(folder / "config.json", **config_of(scheme))
    return stored, floats
