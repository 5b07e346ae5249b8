"""Reading an adapter's tensors and settings, and refusing one that is no plain merge.

An adapter is a folder of PEFT's, or for an image model one file in PEFT's or kohya's names.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from ..checkpoints.description import as_text, folder_name
from ..checkpoints.family import Family
from ..checkpoints.leftovers import without_wrappers
from ..checkpoints.multimodal import text_names
from ..checkpoints.unpack import unpacked
from ..checkpoints.weights import read_file
from ..errors import BadValueError, printable
from ..files.folder import Folder
from ..files.hub import folder_at, is_folder, split_location
from ..files.input_file import InputFiles
from ..inputs import compile_pattern, parse_json
from ..model.tensor import LazyTensor, Tensors
from ..qtype import INTEGERS
from ..runtimes.image_architectures import PREFIX
from ..settings import Settings, shown

# The roles of the factors A and B, for a linear layer and for an embedding.
LINEAR_FACTORS = ("lora_A", "lora_B")
EMBEDDING_FACTORS = ("lora_embedding_A", "lora_embedding_B")
_LONE_KEY = re.compile(
    r"(?:base_model\.model\.)?"
    r"(?:(?:model\.)?diffusion_model\.|transformer\.|unet\.|lora_unet_+|lora_transformer_)?"
    r"(.+)\.(?:lora[._](A|B|down|up)(?:\.default)?\.weight|(alpha))",
    re.S,
)
_ROLES = {"A": "lora_A", "down": "lora_A", "B": "lora_B", "up": "lora_B", "alpha": "alpha"}
_TEXT_ENCODER = ("lora_te", "text_encoder")
_DIFFUSERS_CONFIG = "lora_adapter_metadata"  # PEFT's settings, each after its model's name
_REMEDY = "Quantize the model alone, and apply this LoRA in the loader."
_WEIGHTS = "adapter_model.safetensors"
_PICKLED_WEIGHTS = "adapter_model.bin"
WEIGHTS_NAMES = (_WEIGHTS, _PICKLED_WEIGHTS)
_PEFT_PREFIX = "base_model.model."
_PEFT_KEY = re.compile(
    r"(.+?)\.(?:(lora_A|lora_B)\.weight|(lora_B\.bias|lora_embedding_[AB])"
    r"|(lora_magnitude_vector)(?:\.weight)?|(?:token_adapter\.)?(trainable_tokens_delta)"
    r"|(?:token_adapter\.)?(?:base_layer\.|modules_to_save\.)?([^.]+))",
    re.S,
)
# A model's own state_dict still has the adapter's name, which save_pretrained takes out.
_ADAPTER_NAME = re.compile(r"(\.lora_\w+|\.modules_to_save)\.default\b")
# VeLoRA and MonteCLoRA are plain LoRA once trained, and save what only their training reads.
_FOR_TRAINING = (".lora_velora_embed", ".lora_monteclora_sampler.")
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
    transformers_version unsloth_version _commit_hash _from_model_config velora_config
    monteclora_config""".split()
)


@dataclass(frozen=True)
class Adapter:
    folder: Folder
    path: str  # of the weights
    name: str  # its folder's, or a lone file's
    config: Settings
    strength: float
    modules: dict[str, Tensors]  # by module, then by role, such as lora_A or weight
    # A lone file's rank and alpha for each module, which win over the config.
    stated: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # The modules' names as they were saved, which the config's patterns mean.
    _saved_names: Mapping[str, str] = field(default_factory=dict)

    def for_family(self, family: Family) -> "Adapter":
        """Give the modules the names in the family's table, and keep only the text model's."""
        names = text_names(self.modules, self.path)
        return self.part(lambda module: family.rename(names[module]) if module in names else None)

    def part(self, name_of: Callable[[str], str | None]) -> "Adapter":
        """Keep only the modules for which the function has a name, and give them that."""
        saved = {new: old for old in self.modules if (new := name_of(old))}
        modules = {new: self.modules[old] for new, old in saved.items()}
        return replace(self, modules=modules, _saved_names=saved)

    def error(self, tensor: LazyTensor, problem: str) -> BadValueError:
        return BadValueError(f"{printable(self.path)}: {tensor.label} {problem}")

    def parts(self, module: str) -> Tensors:
        """Return a module's tensors by role, in a dict that the caller may change."""
        for part in self.modules[module].values():
            if part.qtype in INTEGERS or not part.size:
                raise self.error(part, "is empty or holds integers, not weights.")
        return dict(self.modules[module])

    def check_rank(self, module: str, a: LazyTensor, b: LazyTensor) -> None:
        rank = self.rank(module)
        for factor, axis in ((a, 0), (b, 1)):
            if len(factor.shape) < 2 or factor.shape[axis] != rank:
                raise self.error(
                    factor, f"has shape {factor.shape}, but adapter_config.json says r = {rank:g}."
                )

    def _target_name(self, module: str, parameter: str) -> str:
        """Return what the config's patterns are matched with: a module's or a parameter's name."""
        module = self._saved_names.get(module, module)
        name = f"{module.replace('.base_layer', '')}.{parameter}"
        targets = self.config.strings("target_parameters", [])
        is_target = any(f".{name}".endswith(f".{target}") for target in targets)
        return name if is_target or parameter != "weight" else module

    def _setting(self, name: str, table: str, key: str) -> tuple[Settings, str]:
        """Return the section and the key of a value that a table of patterns may override."""
        patterns = self.config.section(table)
        for pattern in patterns.values:
            where = f"{printable(self.config.origin)}: {table}"
            if compile_pattern(rf"(?:.*\.)?(?:{pattern})", where).fullmatch(name):
                return patterns, pattern
        return self.config, key

    def rank(self, module: str, parameter: str = "weight") -> float:
        if module in self.stated:
            return self.stated[module][0]
        holder, key = self._setting(self._target_name(module, parameter), "rank_pattern", "r")
        return holder.positive(key, 8)

    def scale(self, module: str, parameter: str = "weight") -> float:
        if module in self.stated:
            rank, alpha = self.stated[module]
            return self.strength * alpha / rank
        holder, key = self._setting(
            self._target_name(module, parameter), "alpha_pattern", "lora_alpha"
        )
        rank = self.rank(module, parameter)
        divisor = math.sqrt(rank) if self.config.flag("use_rslora") else rank
        return self.strength * holder.number(key, 8) / divisor


def read_adapter(path: str, strength: float, files: InputFiles) -> Adapter:
    """Read a PEFT adapter, given its folder or either of its files."""
    place, name = (path, _WEIGHTS) if is_folder(path) else split_location(path)
    name = _WEIGHTS if name == "adapter_config.json" else name
    folder = folder_at(place, files)
    config = folder.settings("adapter_config.json", required=True)
    _refuse_variants(config)
    if not folder.find(name) and folder.find(_PICKLED_WEIGHTS):
        name = _PICKLED_WEIGHTS
    file = folder.open(name)
    adapter = Adapter(folder, file.path, folder_name(folder.path), config, strength, {})
    for tensor in without_wrappers(unpacked(read_file(file).entries, config)):
        if any(part in tensor.name for part in _FOR_TRAINING):
            continue
        key = _PEFT_KEY.fullmatch(_ADAPTER_NAME.sub(r"\1", tensor.name.removeprefix(_PEFT_PREFIX)))
        if key is None:
            raise adapter.error(tensor, "is not named as PEFT names its tensors.")
        _add(adapter, key[1], key[key.lastindex or 0], tensor)
    if not adapter.modules:
        raise file.error("holds no tensors; save the adapter again")
    return adapter


def is_lone_file(path: str) -> bool:
    return not is_folder(path) and not split_location(path)[1].startswith(
        ("adapter_model.", "adapter_config.")
    )


def read_lone_adapter(
    path: str, strength: float, files: InputFiles, base: Iterable[str]
) -> Adapter:
    """Read an image model's LoRA from one file.

    `base` has the model's tensor names, since kohya's do not say where the dots were.
    """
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
    _refuse_variants(config)
    adapter = Adapter(folder, file.path, as_text(os.path.splitext(name)[0]), config, strength, {})
    modules = {
        _joined(weight.removeprefix(PREFIX).removesuffix(".weight")): weight.removesuffix(".weight")
        for weight in base
        if weight.endswith(".weight")
    }
    for tensor in unpacked(weights.entries, config):
        key = _LONE_KEY.fullmatch(tensor.name)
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
        _add(adapter, modules[_joined(key[1])], _ROLES[key[2] or key[3]], tensor)
    if not adapter.modules:
        raise file.error("holds no tensors; save the adapter again")
    return replace(adapter, stated=_ranks_and_alphas(adapter))


def _add(adapter: Adapter, module: str, role: str, tensor: LazyTensor) -> None:
    if adapter.modules.setdefault(module, {}).setdefault(role, tensor) is not tensor:
        raise adapter.error(tensor, "is stored twice, under two spellings.")


def _joined(module: str) -> str:
    return module.replace(".", "_")


def _ranks_and_alphas(adapter: Adapter) -> dict[str, tuple[float, float]]:
    """Take each module's alpha out of its tensors. With none stated, loaders apply no scale."""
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


def _refuse_variants(config: Settings) -> None:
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
