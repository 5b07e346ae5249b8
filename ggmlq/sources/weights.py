"""Finding a checkpoint's weights: one safetensors file, or shards and their index."""

import os
import re

from ..containers.folder import Folder
from ..containers.input_file import InputFile
from ..containers.recognise import refuse_impostors
from ..containers.safetensors import INDEX_ENDING, Entry, read_header, starts_like_safetensors
from ..errors import BadValueError, MissingPathError, option, printable, quoted

_USUAL_STEMS = ("model", "diffusion_pytorch_model")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
SHARD_NAME = re.compile(r".*-[0-9]{5}-of-[0-9]{5,6}\.safetensors", re.S)


def read_file(file: InputFile) -> tuple[dict[str, str], list[Entry]]:
    if not starts_like_safetensors(file):
        refuse_impostors(file)
    return read_header(file)


def weights_name(folder: Folder) -> str:
    """The name of the one file, or of the index."""
    for stem in _USUAL_STEMS:
        for name in (f"{stem}.safetensors", stem + INDEX_ENDING):
            if folder.find(name):
                return name
    where, names = printable(folder.path), folder.names()
    if "adapter_config.json" in names:
        raise BadValueError(
            f"{where} is an adapter; give its base model, and this as {option('lora')}."
        )
    files = [name for name in names if name.endswith(".safetensors")]
    found = [name for name in names if name.endswith(INDEX_ENDING)] or files
    if found and SHARD_NAME.fullmatch(found[0]):
        raise MissingPathError(f"{where} has shards but no model{INDEX_ENDING}; download it too.")
    if len(found) == 1:
        return found[0]
    if found:
        raise BadValueError(f"{where} holds several models; name one, such as {quoted(found[0])}.")
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        raise BadValueError(
            f"{where} has no safetensors file. {quoted(pickles[0])} is a pickle, and loading one "
            "can run its code; use the model's safetensors version."
        )
    raise MissingPathError(
        f"{where} has no model.safetensors or model{INDEX_ENDING}. Pickles are never loaded; "
        "use a checkpoint with safetensors weights."
    )


def read_weights(folder: Folder, name: str) -> tuple[dict[str, str], list[Entry]]:
    if not name.endswith(INDEX_ENDING):
        return read_file(folder.open(name))
    index = folder.settings(name, required=True)
    weight_map = index.section("weight_map")
    shard_of = {tensor: weight_map.typed(tensor, str) for tensor in weight_map.values}
    if not shard_of:
        raise index.wrong("weight_map", "an object that gives each tensor's shard")
    shards = sorted(set(shard_of.values()))
    for shard in shards:
        parts = re.split(r"[/\\]", shard)
        if ".." in parts or "" in parts or ":" in shard or not shard.isprintable():
            raise index.error(f"the shard {quoted(shard)} is not a file inside the folder")
    entries: dict[str, Entry] = {}
    for shard in shards:
        for entry in read_file(folder.open(shard))[1]:
            if entry.name in entries:
                other = os.path.basename(entries[entry.name].file.path)
                raise entry.error(f"is also in {printable(other)}; download the model again")
            entries[entry.name] = entry
    for tensor, shard in shard_of.items():
        if tensor not in entries:
            raise index.error(
                f"tensor {quoted(tensor)} is not in {printable(shard)}; download the model again"
            )
    return {}, list(entries.values())
