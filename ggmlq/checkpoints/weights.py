"""Finding a checkpoint's weights: one file, or shards and their index; safetensors or torch's."""

import os
import posixpath
import re
from contextlib import closing
from typing import NamedTuple

from ..errors import BadValueError, GgmlqError, MissingPathError, option, printable, quoted
from ..files.folder import Folder, refuse_impostors, starts_like_torch
from ..files.hub import folder_at, is_folder, split_location
from ..files.input_file import InputFile, InputFiles
from ..files.safetensors import INDEX_ENDING, Entry, read_header, starts_like_safetensors
from ..files.torch_file import read_torch
from ..remarks import warn
from ..settings import Settings
from .unpack.method import quantization_of

_SHARD_NAME = re.compile(r".*-[0-9]+-of-(?!0*1\.)[0-9]+(\.\w+)*\.(safetensors|bin)", re.S)
# Meta's and DeepSpeed's files for each GPU, of which each has a slice of every tensor.
_SLICE_NAME = re.compile(r"(consolidated\.|mp_rank_)[0-9]{2}(\.pth|_model_states\.pt)")

_USUAL_SAFETENSORS = ("model.safetensors", "diffusion_pytorch_model.safetensors")
_USUAL_PICKLES = ("pytorch_model.bin", "diffusion_pytorch_model.bin")
_PICKLE_ENDINGS = (".bin", ".pt", ".pth", ".ckpt")
# What training and exporting leave beside the weights.
_NOT_THE_MODEL = re.compile(
    r"(adapter_model|optimizer|scheduler|scaler|training_args|rng_state|random_states|sampler"
    r"|value_head|openvino|ggml)\b|(optimizer|rng_state|random_states|openvino)_"
)


class Weights(NamedTuple):
    format: str
    notes: dict[str, str]  # a safetensors header's metadata
    entries: list[Entry]


def read_file(file: InputFile) -> Weights:
    """Read the header of a file of weights, whose format is told by its bytes."""
    if starts_like_safetensors(file):
        return Weights("safetensors", *read_header(file))
    if not starts_like_torch(file):
        refuse_impostors(file)
        if file.path.endswith(_PICKLE_ENDINGS):
            raise file.error("is not a file of torch.save's; download or copy it again")
        return Weights("safetensors", *read_header(file))
    entries, left_out = read_torch(file)
    if left_out:
        keys = ", ".join(map(quoted, left_out[:5]))
        warn(f"{printable(file.path)}: the tensors beside the model's are left out, under {keys}.")
    return Weights("pytorch", {}, entries)


def _usual_name(folder: Folder, usual: tuple[str, ...]) -> str | None:
    names = (name + ending for name in usual for ending in ("", INDEX_ENDING))
    return next((name for name in names if folder.find(name)), None)


def _only_name(folder: Folder, names: list[str], endings: tuple[str, ...]) -> str | None:
    indices = tuple(ending + INDEX_ENDING for ending in endings)
    found = [name for name in names if name.endswith(indices)]
    found = found or [name for name in names if name.endswith(endings)]
    where = printable(folder.path)
    if found and _SHARD_NAME.fullmatch(found[0]):
        index = re.sub(r"-[0-9]+-of-[0-9]+(?=\.\w+$)", "", found[0]) + INDEX_ENDING
        raise MissingPathError(f"{where} has shards but no {printable(index)}; download it too.")
    if len(found) > 1:
        raise BadValueError(f"{where} holds several models; name one, such as {quoted(found[0])}.")
    return found[0] if found else None


def weights_name(folder: Folder) -> str:
    """Return the name of the one file, or of the index. Safetensors wins where there are both."""
    if usual := _usual_name(folder, _USUAL_SAFETENSORS):
        return usual
    names = [name for name in folder.names() if "/" not in name and not _NOT_THE_MODEL.match(name)]
    if any(name.startswith(_USUAL_PICKLES) for name in names):
        # Mistral's own format has other names for its tensors.
        names = [name for name in names if not name.startswith("consolidated")]
    found = (
        _only_name(folder, names, (".safetensors",))
        or _usual_name(folder, _USUAL_PICKLES)
        or _only_name(folder, names, _PICKLE_ENDINGS)
    )
    if found:
        return found
    where = printable(folder.path)
    if "adapter_config.json" in names:
        raise BadValueError(
            f"{where} is an adapter; give its base model, and this as {option('lora')}."
        )
    if last_resort := _only_name(folder, folder.names(), (".safetensors",)):
        return last_resort
    if "zero_to_fp32.py" in names:
        raise BadValueError(
            f"{where} has DeepSpeed ZeRO's partitions, and no whole weights; gather them with its "
            "zero_to_fp32.py."
        )
    raise MissingPathError(
        f"{where} has no model.safetensors, no pytorch_model.bin and no index of their shards; "
        "download the weights too."
    )


def is_usual_name(name: str) -> bool:
    return name.removesuffix(INDEX_ENDING) in (*_USUAL_SAFETENSORS, *_USUAL_PICKLES)


def index_of(folder: Folder, name: str) -> str | None:
    """Return the name of the index that lists this file as one of its shards."""
    ending = os.path.splitext(name)[1] + INDEX_ENDING
    for index in (x for x in folder.names() if x.endswith(ending) and "/" not in x):
        if name in folder.settings(index).section("weight_map").values.values():
            return index
    return None


def part_of_a_model(folder: Folder, name: str) -> GgmlqError | None:
    """Return the refusal for a file that no index lists, if its name says it is only a part."""
    where = printable(os.path.join(folder.path, name))
    if _SHARD_NAME.fullmatch(name):
        return MissingPathError(
            f"{where} is one shard of a model, and no *{INDEX_ENDING} beside it lists it; "
            "download the index and the other shards too."
        )
    if _SLICE_NAME.fullmatch(name) and len(list(filter(_SLICE_NAME.fullmatch, folder.names()))) > 1:
        return BadValueError(
            f"{where} is one GPU's slice of a model; join the slices, or start from the model's "
            "Hugging Face checkpoint."
        )
    return None


def names_weights(folder: Folder) -> bool:
    """Say whether any file is named like a model's weights, usable or not. None is fetched."""
    names = (name for name in folder.names() if "/" not in name and not _NOT_THE_MODEL.match(name))
    return any(name.endswith((".safetensors", *_PICKLE_ENDINGS)) for name in names)


def has_weights(folder: Folder) -> bool:
    try:
        return bool(weights_name(folder))
    except GgmlqError:
        return False


def weights_name_in(folder: Folder, subfolder: str) -> str:
    usual = tuple(f"{subfolder}/{name}" for name in (*_USUAL_SAFETENSORS, *_USUAL_PICKLES))
    half = f"{subfolder}/diffusion_pytorch_model.fp16.safetensors"
    return _usual_name(folder, (*usual, half)) or f"{subfolder}/{_USUAL_SAFETENSORS[1]}"


def read_weights(folder: Folder, name: str, config: Settings | None = None) -> Weights:
    """Read the headers. With a `config`, an index of weights that cannot be unpacked is refused."""
    if not name.endswith(INDEX_ENDING):
        return read_file(folder.open(name))
    index = folder.settings(name, required=True)
    weight_map = index.section("weight_map")
    shard_of = {tensor: weight_map.typed(tensor, str) for tensor in weight_map.values}
    if not shard_of:
        raise index.wrong("weight_map", "an object that gives each tensor's shard")
    if config is not None:
        quantization_of(shard_of, config, folder)  # which refuses before the shards are downloaded
    shards = sorted(set(shard_of.values()))
    for shard in shards:
        parts = re.split(r"[/\\]", shard)
        if ".." in parts or "" in parts or ":" in shard or not shard.isprintable():
            raise index.error(f"the shard {quoted(shard)} is not a file inside the folder")
    entries: dict[str, Entry] = {}
    for shard in shards:
        weights = read_file(folder.open(posixpath.join(posixpath.dirname(name), shard)))
        for entry in weights.entries:
            if entry.name in entries:
                other = os.path.basename(entries[entry.name].file.path)
                raise entry.error(f"is also in {printable(other)}; download the model again")
            entries[entry.name] = entry
    for tensor, shard in shard_of.items():
        if tensor not in entries:
            raise index.error(
                f"tensor {quoted(tensor)} is not in {printable(shard)}; download the model again"
            )
    return Weights(weights.format, {}, list(entries.values()))


def stored_view(location: str) -> tuple[Weights, int]:
    """Return the entries and the files' size from the headers, however the weights are packed."""
    with closing(InputFiles(headers_only=True)) as files:
        place, name = (location, None) if is_folder(location) else split_location(location)
        folder = folder_at(place, files)
        weights = read_weights(folder, name or weights_name(folder))
        return weights, files.nbytes
