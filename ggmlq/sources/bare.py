"""Models whose tensors keep their names: image and video models, and those of no known family."""

from collections.abc import Sequence
from dataclasses import replace

from ..containers.folder import Folder
from ..errors import GgmlqError, option, printable, quoted
from ..families.architecture_names import LLAMA_CPP_ARCHITECTURES, object_to_misspelling
from ..families.family import Checkpoint
from ..families.image import PREFIX, ImageFamily, has_all
from ..families.mapping import checked_name
from ..families.registry import all_families
from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..parsing.settings import Settings
from ..remarks import note, object_to, warn
from ..transforms.lora import BaseLayout, merge
from .description import described
from .leftovers import (
    renamed,
    unmerged_lora,
)
from .opened_source import OpenedSource
from .weights import weights_name, weights_name_in

UNKNOWN_ARCHITECTURE = "unknown"
_PIPELINE_PARTS = ("transformer", "unet")
_PREFIXES = ("", PREFIX, "diffusion_model.", "transformer.", "unet.", "model.", "net.")


def bare_model(source: OpenedSource, checkpoint: Checkpoint, name: str | None = None) -> LazyModel:
    source.refuse(["pre_tokenizer"], "is taken as bare tensors, without a vocabulary")
    arch = source.options.arch
    if arch is not None:
        _object_to_architecture(checked_name(arch, option("arch")))
    adapters = source.adapters()
    weights, stored = source.stored(checkpoint, name)
    if unmerged := unmerged_lora(stored):
        object_to(unmerged)
    if found := recognise_image_model(stored):
        stored = _as_loaders_name_them(stored, *found, arch)
        arch = arch or found[0].architecture
    tensors = {tensor.name: tensor for tensor in stored}
    for adapter in adapters:
        tensors |= merge(tensors, adapter, BaseLayout())
    texts = {"general.architecture": arch or UNKNOWN_ARCHITECTURE}
    texts |= {f"safetensors.{key}": text for key, text in sorted(weights.notes.items())}
    metadata = {key: Value.of(Kind.STRING, text) for key, text in texts.items()}
    model = LazyModel(
        source.path, weights.format, list(tensors.values()), source.files, metadata, bare=True
    )
    return described(model, checkpoint, adapters)


def for_reading_only(
    source: OpenedSource, refusal: GgmlqError, checkpoint: Checkpoint
) -> LazyModel:
    source.deferred(refusal)
    return replace(bare_model(source, checkpoint), refusal=refusal)


def _image_families() -> list[ImageFamily]:
    return [family for family in all_families() if isinstance(family, ImageFamily)]


def _names_under(prefix: str, tensors: Sequence[LazyTensor]) -> set[str]:
    return {t.name.removeprefix(prefix) for t in tensors if t.name.startswith(prefix)}


def recognise_image_model(tensors: Sequence[LazyTensor]) -> tuple[ImageFamily, str] | None:
    """Its family, and the prefix of its tensors' names."""
    for prefix in _PREFIXES:
        names = _names_under(prefix, tensors)
        if prefix != PREFIX and len(names) < len(tensors):
            continue
        for family in _image_families():
            if family.has_signs(names):
                return family, prefix
    return None


def image_weights_name(folder: Folder, config: Settings) -> str | None:
    """Where a folder that names an image model, or a pipeline around one, has its weights."""
    classes = [name for family in _image_families() for name in family.classes]
    if config.get("_class_name") in classes:
        return weights_name(folder)
    if "model_index.json" not in folder.names():
        return None
    for part in _PIPELINE_PARTS:
        if folder.settings(f"{part}/config.json").get("_class_name") in classes:
            where = printable(folder.path)
            note(f"Of the pipeline {where}, only {part}/ is converted.")
            if "transformer_2" in folder.settings("model_index.json").values:
                warn(f"If {where} has a second model in transformer_2/, convert that folder too.")
            return weights_name_in(folder, part)
    return None


def _as_loaders_name_them(
    tensors: list[LazyTensor], family: ImageFamily, prefix: str, arch: str | None
) -> list[LazyTensor]:
    """An image model's tensors lose their prefix, unless a loader needs it."""
    names = _names_under(prefix, tensors)
    if arch not in (None, family.architecture):
        object_to(
            f"The tensors are those of {family.title}, whose architecture is "
            f"{quoted(family.architecture)}, not {quoted(arch)}; leave out {option('arch')}."
        )
    if has_all(names, family.diffusers_signs) and not family.keeps_prefix:
        note(
            "The tensors have diffusers' names, so the file is for diffusers. For ComfyUI-GGUF and "
            "stable-diffusion.cpp, start from the model's single file with its authors' names."
        )
    if len(names) < len(tensors):
        warn(
            f"{len(tensors) - len(names)} tensors beside {family.title}'s, such as a VAE's or a "
            "text encoder's, are kept for stable-diffusion.cpp. ComfyUI-GGUF ignores them."
        )
        return tensors
    if prefix == PREFIX and family.keeps_prefix:
        return tensors
    return renamed(tensors, (tensor.name.removeprefix(prefix) for tensor in tensors))


def _object_to_architecture(arch: str) -> None:
    if arch in LLAMA_CPP_ARCHITECTURES:
        object_to(
            f"llama.cpp will not load this file: {option('arch', arch)} only sets the "
            "architecture's name, and adds none of its settings, vocabulary or tensor names. Give "
            f"the model's folder without it, or with a {option('mapping')}."
        )
    else:
        images = {family.architecture for family in _image_families()}
        object_to_misspelling(arch, LLAMA_CPP_ARCHITECTURES | images)
