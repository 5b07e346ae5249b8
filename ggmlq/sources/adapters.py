"""Reading PEFT adapters, and refusing those that are no plain merge."""

import re

from ..containers.input_file import InputFiles
from ..errors import printable
from ..parsing.settings import Settings, shown
from ..transforms.adapter import Adapter
from .dtypes import as_tensors
from .hub import folder_at
from .hub_address import is_folder, split_location
from .leftovers import without_wrappers
from .model_names import folder_name
from .weights import read_file

_WEIGHTS = "adapter_model.safetensors"
_PICKLED_WEIGHTS = "adapter_model.bin"
_PREFIX = "base_model.model."
_KEY = re.compile(
    r"(.+?)\.(?:(lora_A|lora_B)\.weight|(lora_B\.bias|lora_embedding_[AB])"
    r"|(lora_magnitude_vector)(?:\.weight)?|(?:token_adapter\.)?(trainable_tokens_delta)"
    r"|(?:token_adapter\.)?(?:base_layer\.|modules_to_save\.)?([^.]+))",
    re.S,
)
# The others change the base model's weights as training starts.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_PLAIN_KEYS = frozenset(
    """alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config
    ensure_weight_tying eva_config exclude_modules fan_in_fan_out inference_mode init_lora_weights
    layers_pattern layers_to_transform loftq_config lora_alpha lora_bias lora_dropout lora_ga_config
    megatron_config megatron_core merge_weights modules_to_save modules_to_tie peft_type
    peft_version qalora_group_size r rank_pattern revision runtime_config target_modules
    target_modules_to_tie target_parameters task_type trainable_token_indices use_dora
    use_rslora loraplus_lr_ratio loraplus_lr_embedding lorap_lr_ratio lorap_emb_lr lora_dtype
    transformers_version unsloth_version _commit_hash""".split()
)


def read_adapter(path: str, strength: float, files: InputFiles) -> Adapter:
    place, name = (path, _WEIGHTS) if is_folder(path) else split_location(path)
    name = _WEIGHTS if name == "adapter_config.json" else name
    folder = folder_at(place, files)
    config = folder.settings("adapter_config.json", required=True)
    refuse_variants(config)
    if not folder.find(name) and folder.find(_PICKLED_WEIGHTS):
        name = _PICKLED_WEIGHTS
    file = folder.open(name)
    adapter = Adapter(folder, file.path, folder_name(folder.path), config, strength, {})
    for tensor in without_wrappers(as_tensors(read_file(file).entries, config)):
        key = _KEY.fullmatch(tensor.name.removeprefix(_PREFIX))
        if key is None:
            raise adapter.error(tensor, "is not named as PEFT names its tensors.")
        parts = adapter.modules.setdefault(key[1], {})
        if parts.setdefault(key[key.lastindex or 0], tensor) is not tensor:
            raise adapter.error(tensor, "is stored twice, under two spellings.")
    if not adapter.modules:
        raise file.error("holds no tensors; save the adapter again")
    return adapter


def refuse_variants(config: Settings) -> None:
    remedy = "merge it with PEFT's merge_and_unload, and quantize the result"
    if config.get("peft_type", "LORA") != "LORA":
        raise config.error(f"peft_type is {shown(config.get('peft_type'))}, not LORA; {remedy}")
    start = config.get("init_lora_weights", True)
    if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
        raise config.error(
            f"init_lora_weights is {shown(start)}, which changed the base model before training; "
            f"convert the adapter to plain LoRA, or {remedy}"
        )
    for key, value in config.values.items():
        if value and key not in _PLAIN_KEYS:
            raise config.error(
                f"{printable(key)} is set, and is not known to leave a plain merge; {remedy}, or "
                "remove the key if it served only in training"
            )
