"""The stage that turns a file's entries into tensors, before any family sees them.

Each scheme of packing has a file here, with a function that returns the entries that it takes, by
name. A packed weight becomes its exact values, as F32, and `own_codes.py` has its other form.
Weights of any other scheme are refused. The tensors decide that, and not config.json.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from ...errors import printable
from ...files.folder import Folder
from ...files.safetensors import Entry
from ...model.tensor import LazyTensor, Packing
from ...model.views import transposed
from ...remarks import note, warn
from ...settings import Settings
from .awq import unpack_awq
from .bitsandbytes import unpack_bitsandbytes
from .compressed_tensors import unpack_compressed_tensors
from .fp4 import unpack_fp4, unpack_gpt_oss
from .gptq import unpack_gptq
from .method import PACKED_NAME, quantization_of, unknown_method
from .mlx import as_in_transformers, unpack_mlx, with_single_experts
from .packed import Entries, Taken
from .plain import ALREADY_QUANTIZED, plain_tensor
from .scaled_fp8 import unpack_scaled_fp8

_CONV1D = re.compile(r".*\.c_(attn|proj|fc)\.weight")
_INTEGER_BUFFERS = ("_ids", "bias", "mask", "_index")
_OF_ACTIVATIONS = re.compile(
    r".*\.((input|output|activation|k|v|kv|q|prob)_(scale|zero_point)|input_global_scale"
    r"|input_scale_ub|scale_input)"
)
# These may quantize a model's cache, and none of its weights.
_WITH_CACHE_SCALES = ("compressed-tensors", "modelopt", "fp8")
# These keep float weights, and the model works only if they are quantized in its own way.
_QUANTIZED_ON_LOADING = ("bitnet",)


def unpacked(
    entries: Sequence[Entry], config: Settings, folder: Folder | None = None
) -> list[LazyTensor]:
    """Return the entries as tensors of GGML's types, in the same order."""
    _refuse_placeholders(entries)
    settings = quantization_of((entry.name for entry in entries), config, folder)
    method = settings.get("quant_method")
    is_mlx = method == "mlx" and any(e.dtype == "U32" for e in entries)
    entries = with_single_experts(entries) if is_mlx else entries
    taken = _unpack({entry.name: entry for entry in entries}, settings)
    rest = [entry for entry in entries if entry.name not in taken]
    _refuse_unread(rest, taken, settings)
    is_packed = any(tensor and tensor.packing for tensor in taken.values())
    for name, tensor in unpack_scaled_fp8(rest, settings).items():
        # FP8 alone counts as floats. Among packed weights, it is one more that has no grid.
        packing = Packing("FP8", (name,)) if is_packed else None
        taken[name] = replace(tensor, packing=packing) if tensor and packing else tensor
    if taken or method in _WITH_CACHE_SCALES:
        of_activations = [entry.name for entry in rest if _OF_ACTIVATIONS.fullmatch(entry.name)]
        taken |= dict.fromkeys(of_activations)
        if of_activations:
            note("The scales of activations and caches are left out; llama.cpp finds its own.")
    if settings.values and not (taken or any(entry.dtype.startswith("F8") for entry in entries)):
        warn(
            f"{printable(settings.origin)}: quantization_config is ignored, since the weights are "
            "plain floats."
        )
    found = (taken[e.name] if e.name in taken else plain_tensor(e) for e in entries)
    tensors = [tensor for tensor in found if tensor is not None]
    if config.get("model_type") == "gpt2" and method not in ("compressed-tensors", "modelopt"):
        # Its layers have their inputs first, but these libraries put linear ones in their place.
        tensors = [transposed(t) if t.packing and _CONV1D.fullmatch(t.name) else t for t in tensors]
    return as_in_transformers(tensors, config) if is_mlx else tensors


def _unpack(entries: Entries, settings: Settings) -> Taken:
    """The first two schemes are known by their names. The others share names, but not meanings."""
    method = settings.get("quant_method")
    taken = unpack_bitsandbytes(entries) | unpack_gpt_oss(entries)
    if method in ("gptq", "awq", "auto-round"):
        is_awq = method == "awq" or "awq" in str(settings.get("packing_format"))
        taken |= (unpack_awq if is_awq else unpack_gptq)(entries, settings)
    if method in ("compressed-tensors", "auto-round", "modelopt"):
        taken |= unpack_fp4(entries)
    if method == "compressed-tensors":
        taken |= unpack_compressed_tensors(entries, settings)
    if method == "mlx":
        taken |= unpack_mlx(entries, settings)
    return taken


def _refuse_unread(entries: Sequence[Entry], taken: Taken, settings: Settings) -> None:
    made = {tensor.name for tensor in taken.values() if tensor}
    for entry in entries:
        if entry.name in made:
            raise entry.error("is there as floats, and already quantized too; keep only one")
        if PACKED_NAME.fullmatch(entry.name) and (settings.values or _is_only_packed(entry)):
            raise entry.error(ALREADY_QUANTIZED)
    integers = settings.values and any(map(_is_integer_matrix, _but_for_scales(entries)))
    if integers or settings.get("quant_method") in _QUANTIZED_ON_LOADING:
        raise unknown_method(settings)


def _is_only_packed(entry: Entry) -> bool:
    """Say whether no float model has a tensor of this name."""
    return entry.name.rpartition(".")[2] not in ("biases", "global_scale")


def _but_for_scales(entries: Sequence[Entry]) -> list[Entry]:
    """MXFP8's scales are bytes."""
    return [entry for entry in entries if not entry.name.endswith(("_scale", "_scale_inv"))]


def _is_integer_matrix(entry: Entry) -> bool:
    is_integer = entry.dtype.startswith(("I", "U"))
    return is_integer and len(entry.shape) > 1 and not entry.name.endswith(_INTEGER_BUFFERS)


def _refuse_placeholders(entries: Sequence[Entry]) -> None:
    for entry in entries:
        if (entry.shape == (0,) and entry.name.endswith("weight")) or "_flat_param" in entry.name:
            raise entry.error(
                "is a placeholder, as DeepSpeed ZeRO-3 and FSDP save for weights that are spread "
                "over GPUs; gather them first, for ZeRO with zero_to_fp32.py"
            )
