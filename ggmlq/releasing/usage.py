"""The commands that a card gives for running a file."""

import os
import re
from enum import Enum, auto

from ..families.registry import family_of, predicts_tokens
from ..model import general_keys as keys
from ..model.metadata import Kind
from ..model.model import Container, LazyModel
from ..planning.image_loaders import is_image_model
from .files import ReleasedFile
from .identity import Identity

_RANKING = 4  # as a pooling_type
_OLLAMA_PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}


class Use(Enum):
    CHAT = auto()
    COMPLETION = auto()
    EMBEDDING = auto()
    RANKING = auto()
    ADAPTER = auto()
    SPEECH = auto()
    IMAGES = auto()
    UNKNOWN = auto()


def use_of(model: LazyModel, identity: Identity) -> Use:
    if identity.is_adapter:
        return Use.ADAPTER
    if model.container is Container.LEGACY:
        return Use.SPEECH if model.format == "whisper" else Use.UNKNOWN
    if is_image_model(model):
        return Use.IMAGES
    if not family_of(model).for_llama_cpp or "tokenizer.ggml.model" not in model.metadata:
        return Use.UNKNOWN
    if model.count_setting("pooling_type") == _RANKING:
        return Use.RANKING
    if not predicts_tokens(model):
        return Use.EMBEDDING
    return Use.CHAT if "tokenizer.chat_template" in identity.keys else Use.COMPLETION


def how_to_run(use: Use, identity: Identity, file: ReleasedFile) -> str:
    """Markdown. A file's name needs no quoting."""
    name = os.path.basename(file.paths[0])
    program, command = {
        Use.CHAT: ("llama.cpp, to chat in a browser", f"llama-server -m {name}"),
        Use.COMPLETION: ("llama.cpp", f'llama-completion -m {name} -p "Once upon a time"'),
        Use.EMBEDDING: ("llama.cpp", f"llama-server -m {name} --embeddings"),
        Use.RANKING: ("llama.cpp", f"llama-server -m {name} --reranking"),
        Use.ADAPTER: ("llama.cpp and the base model", f"llama-cli -m BASE.gguf --lora {name}"),
        Use.SPEECH: ("whisper.cpp", f"whisper-cli -m {name} -f speech.wav"),
        Use.IMAGES: ("ComfyUI-GGUF, stable-diffusion.cpp or diffusers", ""),
        Use.UNKNOWN: ("a program that reads this model in GGML's formats", ""),
    }[use]
    if not command:
        return f"Load the file with {program}, in place of the original's weights."
    download = "Download all parts of the file" if len(file.paths) > 1 else "Download the file"
    text = f"{download}. Then, with {program}:\n\n```sh\n{command}\n```"
    if use is Use.CHAT and len(file.paths) == 1:
        text += f"\n\n{_with_ollama(identity, name)}"
    return text


def _with_ollama(identity: Identity, name: str) -> str:
    lines = [f"FROM ./{name}"]
    for key, parameter in _OLLAMA_PARAMETERS.items():
        value = identity.keys.get(keys.SAMPLING + key)
        if value and value.kind in (Kind.F32, Kind.I32, Kind.U32):
            lines.append(f"PARAMETER {parameter} {value.decode():g}")
    model = re.sub("[^a-z0-9.]+", "-", identity.stem.lower())[:60].strip("-.") or "model"
    modelfile = "\n".join(lines)
    return (
        f"Or with Ollama, from this `Modelfile`:\n\n```text\n{modelfile}\n```\n\n"
        f"```sh\nollama create {model}\nollama run {model}\n```"
    )
