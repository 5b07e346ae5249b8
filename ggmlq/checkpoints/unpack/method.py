"""Finding the settings that a checkpoint was quantized with, and refusing what no file can do."""

import re
from collections.abc import Iterable

from ...errors import BadValueError, printable, quoted
from ...files.folder import Folder
from ...settings import Settings, shown
from .plain import USE_FLOATS

PACKED_NAME = re.compile(
    r"(.*\.)?(qweight|qzeros|weight_packed|weight_zero_point|weight_scale_2|SCB|weight\.absmax"
    r"|weight_global_scale|biases|global_scale)"
)
_SCALES_INPUTS = re.compile(r"(.*\.)?(pre_quant_scale|act\.scales)")
# Where older libraries keep the settings, and the method that they leave unsaid.
_OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
# The layouts that are read, for the keys that may name another.
_GPTQ_LAYOUTS = ("gptq", "gptq_v2")
_LAYOUTS: dict[str, dict[str, tuple[object, ...]]] = {
    "gptq": {
        "checkpoint_format": _GPTQ_LAYOUTS,
        "format": _GPTQ_LAYOUTS,
        "is_marlin_format": (False,),
    },
    "awq": dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",)),
    "compressed-tensors": {
        "format": (
            *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "dense"),
            *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
        )
    },
    "auto-round": {},
    "bitsandbytes": {},
    "modelopt": {},
    "mlx": {},
}
_AUTO_ROUNDS_TYPES = re.compile(r"int(_a?sym)?|(mx_|nv_)?fp[48]?(_\w+)?|b?float[0-9]*")
_ROTATIONS = ("rotation", "rotation_config", "spinquant_config", "hadamard_config")
_FOLDED = ("weight_input", "weight_output")  # These transforms are in the weights already.


def quantization_of(names: Iterable[str], config: Settings, folder: Folder | None) -> Settings:
    """Return the settings, with `quant_method` in one spelling. They are empty if there are none.

    It needs only the tensors' names, so that a refusal can come before their download.
    """
    packed = None
    for name in names:
        if _SCALES_INPUTS.fullmatch(name):
            raise BadValueError(
                f"{printable(config.origin)}: the model is already quantized, and scales its "
                f"activations by {quoted(name)} as it runs, which llama.cpp cannot; {USE_FLOATS}."
            )
        packed = packed or PACKED_NAME.fullmatch(name)
    settings = _in_config(config)
    if packed and folder and not settings.values:
        settings = _in_folder(folder)
    _refuse_rotation(settings)
    if packed and settings.values:
        _refuse_layout(settings)
    return settings


def _in_config(config: Settings) -> Settings:
    mlx = config.get("quantization")
    if isinstance(mlx, dict) and "group_size" in mlx and "bits" in mlx:
        return config.section("quantization").changed(quant_method="mlx")
    text = config.section("text_config") if type(config.get("text_config")) is dict else config
    for owner in (config, text):
        for key in ("quantization_config", "compression_config"):
            if owner.get(key):
                return _with_method(owner.section(key))
    return config.section("quantization_config")


def _in_folder(folder: Folder) -> Settings:
    settings = _in_config(folder.settings("config.json"))
    for name, method in _OWN_FILES.items():
        if not settings.values and (found := folder.settings(name)).values:
            settings = _with_method(found, method)
    return settings


def _with_method(settings: Settings, usual: str | None = None) -> Settings:
    method = settings.get("quant_method", usual)
    if method is None and (settings.get("quant_algo") or settings.get("quantization")):
        method = "modelopt"
    if method is None and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        method = "bitsandbytes"
    if isinstance(method, str):
        method = method.lower().removeprefix("intel/").replace("_", "-")
    if method == "auto-round":  # whose older versions have another key for it
        layout = settings.get("packing_format", settings.get("backend"))
        settings = settings.changed(packing_format=layout)
    return settings.changed(quant_method=method)


def _refuse_rotation(settings: Settings) -> None:
    keys = [key for key in _ROTATIONS if settings.get(key)]
    transforms = settings.section("transform_config")
    groups = transforms.section("config_groups")
    applied = [groups.section(name).sections("apply") for name in groups.values]
    is_folded = all(steps and all(x.get("location") in _FOLDED for x in steps) for steps in applied)
    if not is_folded or (transforms.values and "config_groups" not in transforms.values):
        keys.append("transform_config")
    if keys:
        raise settings.error(
            f"{settings.name(keys[0])} asks for a rotation as the model runs, which llama.cpp "
            "would leave out; start from the model as it was before quantizing"
        )


def _refuse_layout(settings: Settings) -> None:
    method = settings.get("quant_method")
    if not isinstance(method, str) or method not in _LAYOUTS:
        raise unknown_method(settings)
    for key, known in _LAYOUTS[method].items():
        value = settings.get(key, known[0])
        if (value.lower() if isinstance(value, str) else value) not in known:
            raise settings.error(
                f"{settings.name(key)} is {shown(value)}, a layout of {method} that ggmlq does not "
                f"read; start from one with {shown(known[0])}, or from float weights"
            )
    for kind in stated(settings, "data_type") if method == "auto-round" else ():
        if not _AUTO_ROUNDS_TYPES.fullmatch(str(kind)):  # MXINT4 looks just like MXFP4
            raise settings.error(f"ggmlq does not read auto-round's {shown(kind)}; {USE_FLOATS}")
    if settings.get("backend") == "llm-awq":
        raise settings.error(f"ggmlq reads AWQ's gemm layout, and not llm-awq's; {USE_FLOATS}")
    if settings.get("adapter"):
        raise settings.error(
            f"{settings.name('adapter')} corrects the quantized weights as the model runs, and "
            f"would be lost; {USE_FLOATS}"
        )


def stated(settings: Settings, key: str) -> list[object]:
    """Return a setting's value, and the others that GPTQModel or auto-round gives some modules."""
    owners = [settings.values]
    for overrides in map(settings.get, ("dynamic", "extra_config")):
        if isinstance(overrides, dict):
            owners += [own for own in overrides.values() if isinstance(own, dict)]
    return list({repr(own[key]): own[key] for own in owners if own.get(key) is not None}.values())


def unknown_method(settings: Settings) -> BadValueError:
    method = settings.get("quant_method")
    return settings.error(
        f"the weights are already quantized, by {shown(method)}, in a form that ggmlq does not "
        f"read; {USE_FLOATS}"
    )
