"""An image model's LoRA as one file, in PEFT's or kohya's names, with no adapter_config.json."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace

from ..containers.input_file import InputFiles
from ..families.image import PREFIX
from ..parsing.settings import Settings
from ..parsing.text_files import parse_json
from ..transforms.adapter import Adapter
from .adapters import refuse_variants
from .dtypes import as_tensors
from .hub import folder_at
from .hub_address import is_folder, split_location
from .model_names import as_text
from .weights import read_file

_KEY = re.compile(
    r"(?:base_model\.model\.)?"
    r"(?:(?:model\.)?diffusion_model\.|transformer\.|unet\.|lora_unet_+|lora_transformer_)?"
    r"(.+)\.(?:lora[._](A|B|down|up)(?:\.default)?\.weight|(alpha))",
    re.S,
)
_ROLES = {"A": "lora_A", "down": "lora_A", "B": "lora_B", "up": "lora_B", "alpha": "alpha"}
_TEXT_ENCODER = ("lora_te", "text_encoder")
_DIFFUSERS_CONFIG = "lora_adapter_metadata"  # PEFT's settings, each after its model's name
_REMEDY = "Quantize the model alone, and apply this LoRA in the loader."


def is_lone_file(path: str) -> bool:
    return not is_folder(path) and not split_location(path)[1].startswith(
        ("adapter_model.", "adapter_config.")
    )


def read_lone_adapter(
    path: str, strength: float, files: InputFiles, base: Iterable[str]
) -> Adapter:
    """`base` has the model's tensor names, since kohya's do not say where the dots were."""
    place, name = split_location(path)
    folder = folder_at(place, files)
    file = folder.open(name)
    weights = read_file(file)
    stated = parse_json(weights.notes.get(_DIFFUSERS_CONFIG, "{}"), f"The header of {file.path}")
    values = {
        key.partition(".")[2]: value
        for key, value in stated.items()
        if not key.startswith(_TEXT_ENCODER)
    }
    config = Settings(values, file.path) if values else folder.settings("adapter_config.json")
    refuse_variants(config)
    adapter = Adapter(folder, file.path, as_text(os.path.splitext(name)[0]), config, strength, {})
    modules = {
        _joined(weight.removeprefix(PREFIX).removesuffix(".weight")): weight.removesuffix(".weight")
        for weight in base
        if weight.endswith(".weight")
    }
    for tensor in as_tensors(weights.entries, config):
        key = _KEY.fullmatch(tensor.name)
        if tensor.name.startswith(_TEXT_ENCODER):
            raise adapter.error(
                tensor, f"is for a text encoder, which ggmlq cannot adapt. {_REMEDY}"
            )
        if key is None:
            raise adapter.error(tensor, f"is no factor of a plain LoRA. {_REMEDY}")
        if _joined(key[1]) not in modules:
            raise adapter.error(
                tensor,
                "fits no layer of the model. Give the model that it was made for, under the same "
                "kind of names: diffusers' or the authors'.",
            )
        parts = adapter.modules.setdefault(modules[_joined(key[1])], {})
        if parts.setdefault(_ROLES[key[2] or key[3]], tensor) is not tensor:
            raise adapter.error(tensor, "is stored twice, under two spellings.")
    if not adapter.modules:
        raise file.error("holds no tensors; save the adapter again")
    return replace(adapter, stated=_ranks_and_alphas(adapter))


def _joined(module: str) -> str:
    return module.replace(".", "_")


def _ranks_and_alphas(adapter: Adapter) -> dict[str, tuple[float, float]]:
    """Takes the alphas out of the modules. With none stated, the loaders apply no scale."""
    found: dict[str, tuple[float, float]] = {}
    for module, parts in adapter.modules.items():
        down = parts.get("lora_A")
        if down is None or not down.shape:
            continue  # merging refuses it
        if alpha := parts.pop("alpha", None):
            if alpha.size != 1:
                raise adapter.error(alpha, "is not one number.")
            found[module] = down.shape[0], float(alpha.read_floats()[0])
        elif not adapter.config.values:
            found[module] = down.shape[0], down.shape[0]
    return found
