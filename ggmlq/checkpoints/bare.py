"""Models whose tensors keep their names: image and video models, and those of no known family."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from ..errors import BadValueError, GgmlqError, option, printable, quoted
from ..files.folder import Folder
from ..files.safetensors import Entry
from ..inputs import parse_json
from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..remarks import note, warn
from ..runtimes.architectures import ARCHITECTURES, LLAMA_CPP_ARCHITECTURES, refuse_misspelling
from ..runtimes.image_architectures import ANY_TYPE_LOADER, PREFIX, ImageArchitecture
from ..settings import Settings, shown
from .conversion import OpenCheckpoint
from .description import described
from .family import Checkpoint
from .leftovers import LORA_FACTOR, renamed, unmerged_lora
from .mapping import checked_name
from .weights import weights_name, weights_name_in

_IMAGE_ARCHITECTURES = {
    name: row for name, row in ARCHITECTURES.items() if isinstance(row, ImageArchitecture)
}
_PIPELINE_PARTS = ("transformer", "unet")
_PREFIXES = (
    "",
    PREFIX,
    "diffusion_model.",
    "transformer.",
    "unet.",
    "model.",
    "model.model.",
    "net.",
)
# Under these, ComfyUI finds a model among other tensors. The second is AuraFlow's.
_PREFIXES_AMONG_OTHERS = (PREFIX, "model.")
# Other keys of a header hold trainers' folders and captions, and ComfyUI's prompts.
_PUBLIC_NOTE = re.compile(
    r"format|modelspec\.(sai_model_spec|architecture|implementation|title|description|author|date"
    r"|license|usage_hint|tags|trigger_phrase|resolution|prediction_type|timestep_range"
    r"|encoder_layer)"
)
_OPENAI_WHISPER = {"encoder.conv1.weight", "decoder.blocks.0.cross_attn.key.weight"}


def bare_model(
    conversion: OpenCheckpoint, checkpoint: Checkpoint, name: str | None = None
) -> LazyModel:
    """Take the weights in the file `name`, or else the folder's, under their own names."""
    conversion.refuse(["pre_tokenizer"], "is taken as bare tensors, without a vocabulary")
    arch = conversion.arch
    if arch is not None:
        _check_architecture(checked_name(arch, option("arch")))
    weights = conversion.stored(checkpoint, name)
    stored = weights.tensors
    unmerged = unmerged_lora(conversion.path, stored)
    refusal = conversion.deferred(unmerged) if unmerged else None
    settings = {}
    if found := recognise_image_model(stored):
        row = _IMAGE_ARCHITECTURES[found[0]]
        if row.from_training and not conversion.file_alone:
            stored = _without_training_state(stored, row.from_training)
        if row.has_config and "config" in weights.notes:
            settings["config"] = _transformer_config(weights.notes["config"], conversion.path)
        stored = _as_loaders_name_them(stored, *found, arch)
        arch = arch or found[0]
    tensors = {tensor.name: tensor for tensor in stored}
    if conversion.lora:
        tensors = conversion.lora.into_bare(tensors, is_image_model=arch in _IMAGE_ARCHITECTURES)
    texts = {"general.architecture": arch or "unknown"} | settings
    for key, text in sorted(weights.notes.items()):
        if conversion.file_alone or _is_public(key, text):
            texts[f"safetensors.{key}"] = text
    metadata = {key: Value.of(Kind.STRING, text) for key, text in texts.items()}
    model = LazyModel(
        conversion.path, weights.format, list(tensors.values()), conversion.files, metadata,
        bare=True, refusal=refusal,
    )  # fmt: skip
    if arch in (None, "whisper"):
        model = replace(model, gguf_refusal=_no_runtime(model, checkpoint.config))
    return described(model, checkpoint)


def for_reading_only(
    conversion: OpenCheckpoint, refusal: GgmlqError, checkpoint: Checkpoint, name: str | None = None
) -> LazyModel:
    """Return a model that cannot be converted as bare weights, which can still be looked at."""
    conversion.deferred(refusal)
    return replace(bare_model(conversion, checkpoint, name), refusal=refusal)


def _is_public(key: str, text: str) -> bool:
    """Say whether a header's key is a known one, whose value has no slash outside a web address."""
    has_path = re.search(r"[/\\]", re.sub(r"https?://\S+", "", text))
    return bool(_PUBLIC_NOTE.fullmatch(key)) and not has_path


def _no_runtime(model: LazyModel, config: Settings) -> GgmlqError:
    """Return the refusal for weights of no known family, and say what they are if names tell."""
    names = {tensor.name for tensor in model.tensors}
    if names >= _OPENAI_WHISPER:
        problem = (
            "is Whisper in OpenAI's own format, which lacks the vocabulary that whisper.cpp needs. "
            "Give its Hugging Face checkpoint, such as hf://openai/whisper-small, or a ggml file "
            "of whisper.cpp's"
        )
    elif any(map(LORA_FACTOR.fullmatch, names)):
        problem = f"is a LoRA, not a model. Give its base model, and this as {option('lora')}"
    else:
        advice = "A model for llama.cpp needs its config.json and tokenizer beside it"
        if model_type := config.get("model_type"):
            advice = (
                f"For the model_type {shown(model_type)}, run llama.cpp's convert_hf_to_gguf.py, "
                "and give ggmlq its GGUF file"
            )
        problem = (
            "holds weights of no family that ggmlq knows, so no runtime would load the file. "
            f"{advice}. To keep the tensors' names, pass {option('arch', 'NAME')}: one of your "
            f"own, or for an image model one of {', '.join(sorted(_IMAGE_ARCHITECTURES))}"
        )
    return BadValueError(f"{printable(model.path)} {problem}.")


def _names_under(prefix: str, tensors: Sequence[LazyTensor | Entry]) -> set[str]:
    return {t.name.removeprefix(prefix) for t in tensors if t.name.startswith(prefix)}


def recognise_image_model(tensors: Sequence[LazyTensor | Entry]) -> tuple[str, str] | None:
    """Returns an image model's architecture and the prefix of its tensors' names, if it is one."""
    for prefix in _PREFIXES:
        names = _names_under(prefix, tensors)
        if prefix not in _PREFIXES_AMONG_OTHERS and len(names) < len(tensors):
            continue
        for architecture, row in _IMAGE_ARCHITECTURES.items():
            if row.has_signs(names):
                return architecture, prefix
    return None


def image_weights_name(folder: Folder, config: Settings) -> str | None:
    """Find the weights of a folder that names an image model, or a pipeline around one."""
    classes = [name for row in _IMAGE_ARCHITECTURES.values() for name in row.classes]
    if config.get("_class_name") in classes:
        return weights_name(folder)
    if "model_index.json" not in folder.names():
        return None
    for part in _PIPELINE_PARTS:
        if folder.settings(f"{part}/config.json").get("_class_name") in classes:
            where = printable(folder.path)
            second = folder.settings("model_index.json").get("transformer_2")
            if second and second != [None, None]:  # which is how a pipeline says it has none
                raise BadValueError(
                    f"The pipeline {where} needs two models, and a file holds one. Convert "
                    f"{part}/ and transformer_2/ in it, each to a file of its own."
                )
            note(f"Of the pipeline {where}, only {part}/ is converted.")
            return weights_name_in(folder, part)
    return None


def _without_training_state(tensors: list[LazyTensor], pattern: str) -> list[LazyTensor]:
    kept = [tensor for tensor in tensors if not re.search(pattern, tensor.name)]
    if len(kept) < len(tensors):
        note(f"{len(tensors) - len(kept)} tensors served only in training and are left out.")
    return kept


def _transformer_config(text: str, path: str) -> str:
    """Return the part of a header's config that ComfyUI reads, without the trainer's folder."""
    origin = f"the config in the header of {path}"
    values = Settings(parse_json(text, origin), origin).typed("transformer", dict, {})
    values.pop("_name_or_path", None)
    return json.dumps({"transformer": values})


def _as_loaders_name_them(
    tensors: list[LazyTensor], architecture: str, prefix: str, arch: str | None
) -> list[LazyTensor]:
    """An image model's tensors lose their prefix, unless a loader needs it."""
    row, names = _IMAGE_ARCHITECTURES[architecture], _names_under(prefix, tensors)
    if arch not in (None, architecture, ANY_TYPE_LOADER):
        raise BadValueError(
            f"The tensors are those of {row.title}, whose architecture is "
            f"{quoted(architecture)}, not {quoted(arch)}; leave out {option('arch')}."
        )
    if row.has_diffusers_signs(names) and not row.keeps_prefix:
        note(
            "The tensors have diffusers' names, so the file is for diffusers. For ComfyUI-GGUF and "
            "stable-diffusion.cpp, start from the model's single file with its authors' names."
        )
    if len(names) < len(tensors):
        warn(
            f"{len(tensors) - len(names)} tensors beside {row.title}'s, such as a VAE's or a "
            "text encoder's, are kept for stable-diffusion.cpp. ComfyUI-GGUF ignores them."
        )
        return tensors
    if prefix == PREFIX and row.keeps_prefix:
        return tensors
    return renamed(tensors, (tensor.name.removeprefix(prefix) for tensor in tensors))


def _check_architecture(arch: str) -> None:
    if arch in LLAMA_CPP_ARCHITECTURES:
        raise BadValueError(
            f"llama.cpp would not load this file: {option('arch', arch)} only sets the "
            "architecture's name, and adds none of its settings, vocabulary or tensor names. Give "
            f"the model's folder without it, or with {option('mapping', 'FILE')}. For another "
            "runtime, choose a name of your own."
        )
    refuse_misspelling(arch, LLAMA_CPP_ARCHITECTURES.union(_IMAGE_ARCHITECTURES))
