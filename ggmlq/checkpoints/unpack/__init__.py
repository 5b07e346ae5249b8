"""The stage that turns a file's entries into tensors, before any family sees them.

Each scheme of packing has a file here, with a function that returns the entries that it takes, by
name. Weights of any other scheme are refused. The tensors decide that, and not config.json.
"""

import re
from collections.abc import Iterable, Sequence

from ...errors import BadValueError, printable, quoted
from ...files.safetensors import Entry
from ...model.tensor import LazyTensor
from ...remarks import warn
from ...settings import Settings, shown
from .plain import ALREADY_QUANTIZED, USE_FLOATS, plain_tensor
from .scaled_fp8 import unpack_scaled_fp8

_PACKED = re.compile(
    r"(.*\.)?(qweight|qzeros|weight_packed|weight_zero_point|SCB|weight\.absmax|pre_quant_scale)"
)
_INTEGER_BUFFERS = ("_ids", "bias", "mask", "_index")
# These keep float weights, and the model works only if they are quantized in its own way.
_QUANTIZED_ON_LOADING = ("bitnet",)


def unpacked(entries: Sequence[Entry], config: Settings) -> list[LazyTensor]:
    """Return the entries as tensors of GGML's types, in the same order."""
    _refuse_packed(entries, config)
    _refuse_placeholders(entries)
    taken = unpack_scaled_fp8(entries, config)
    tensors = (taken[e.name] if e.name in taken else plain_tensor(e) for e in entries)
    return [tensor for tensor in tensors if tensor is not None]


def refuse_packed_names(names: Iterable[str], origin: str) -> None:
    for name in names:
        if _PACKED.fullmatch(name):
            raise BadValueError(f"{printable(origin)}: tensor {quoted(name)} {ALREADY_QUANTIZED}.")


def _refuse_packed(entries: Sequence[Entry], config: Settings) -> None:
    quantization = config.section("quantization_config")
    method = quantization.get("quant_method")
    if method == "mxfp4" and config.get("model_type") == "gpt_oss":  # its family repacks them
        return
    integers = [entry for entry in entries if _is_integer_matrix(entry)]
    if quantization.values and (integers or method in _QUANTIZED_ON_LOADING):
        raise config.error(f"the weights are already quantized, by {shown(method)}; {USE_FLOATS}")
    for entry in entries:
        refuse_packed_names([entry.name], entry.file.path)
    if quantization.values and not any(entry.dtype.startswith("F8") for entry in entries):
        warn(
            f"{printable(config.origin)}: quantization_config is ignored, since the weights are "
            "plain floats."
        )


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
