"""Refusing weights that another tool has quantized. The tensors decide, not config.json."""

import re
from collections.abc import Iterable, Sequence

from ...errors import BadValueError, printable, quoted
from ...files.safetensors import Entry
from ...remarks import warn
from ...settings import Settings, shown

USE_FLOATS = "start from the model's float or FP8 weights"
ALREADY_QUANTIZED = (
    f"belongs to weights that are already quantized (GPTQ, AWQ or the like); {USE_FLOATS}"
)

_PACKED = re.compile(
    r"(.*\.)?(qweight|qzeros|weight_packed|weight_zero_point|SCB|weight\.absmax|pre_quant_scale)"
)
_INTEGER_BUFFERS = ("_ids", "bias", "mask", "_index")
# These keep float weights, and the model works only if they are quantized in its own way.
_QUANTIZED_ON_LOADING = ("bitnet",)


def refuse_packed_names(names: Iterable[str], origin: str) -> None:
    for name in names:
        if _PACKED.fullmatch(name):
            raise BadValueError(f"{printable(origin)}: tensor {quoted(name)} {ALREADY_QUANTIZED}.")


def refuse_packed(entries: Sequence[Entry], config: Settings) -> None:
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
