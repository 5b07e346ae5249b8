"""The part of a model card that says how to run the files."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Literal

from ..checkpoints.description import as_text
from ..errors import BadValueError
from ..measuring.chats import Chat, render
from ..model import naming as keys
from ..model.metadata import Kind
from ..runtimes.architectures import predicts_tokens
from ..runtimes.runtime import ImageLoaders, LlamaCpp
from .identity import Identity, is_type
from .markdown import as_markdown, code_block, file_link
from .report import ReleasedFile

Use = Literal["chat", "completion", "embedding", "ranking", "adapter", "speech", "images", "other"]
TEXT_USES = ("chat", "completion", "embedding", "ranking")

# Each use's program, and its command, in which the file's flag is filled in.
_COMMANDS = {
    "chat": ("llama.cpp, to chat in a browser", "llama-server {}"),
    "completion": ("llama.cpp", 'llama-completion {} -p "Once upon a time"'),
    "embedding": ("llama.cpp", "llama-server {} --embeddings"),
    "ranking": ("llama.cpp", "llama-server {} --reranking"),
    "adapter": ("llama.cpp and the base model", "llama-cli -m BASE.gguf {}"),
    "speech": ("whisper.cpp", "whisper-cli {} -f speech.wav"),
    "images": ("ComfyUI-GGUF, stable-diffusion.cpp or diffusers", ""),
    "other": ("a program that reads this model in GGML's formats", ""),
}
_OLLAMA_PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}
_MEDIA = {
    "vision": ("pictures", '--image picture.jpg -p "Describe this picture."'),
    "audio": ("sound", '--audio speech.wav -p "Transcribe this."'),
}
_RANKING = 4  # as a pooling_type
_TEMPLATE, _PROMPTS = "tokenizer.chat_template", "ggmlq.prompts."
_LONGEST_FORMAT = 2000  # characters


def use_of(identity: Identity) -> Use:
    runtime, model = identity.runtime, identity.runtime.model
    if identity.is_adapter:
        return "adapter"
    if runtime.format == "whisper":
        return "speech"
    if isinstance(runtime, ImageLoaders):
        return "images"
    if not isinstance(runtime, LlamaCpp) or "tokenizer.ggml.model" not in model.metadata:
        return "other"
    if model.count_setting("pooling_type") == _RANKING:
        return "ranking"
    if not predicts_tokens(model):
        return "embedding"
    return "chat" if _TEMPLATE in identity.keys else "completion"


def how_to_run(
    identity: Identity, file: ReleasedFile, projector: str | None, senses: Sequence[str]
) -> Iterator[str]:
    """Yield the section's paragraphs for the file that is recommended."""
    use, name = use_of(identity), os.path.basename(file.paths[0])  # which needs no quoting
    program, command = _COMMANDS[use]
    if not command:
        yield f"Load the file with {program}, in place of the original's weights."
        return
    download = "download all parts of the file" if len(file.paths) > 1 else "download the file"
    local = command.format(f"--lora {name}" if use == "adapter" else f"-m {name}")
    if use not in TEXT_USES:
        yield f"{download.capitalize()}. Then, with {program}:"
        yield code_block("sh", local)
        return
    yield from _by_tag(identity, name, is_split=len(file.paths) > 1)
    if projector and local.startswith("llama-server"):
        download, local = f"{download} and the projector", f"{local} --mmproj {projector}"
    yield f"Or {download} yourself:"
    yield code_block("sh", local)
    if use == "chat" and len(file.paths) == 1:
        yield from _modelfile(identity, name, has_projector=bool(projector))
    if projector:
        media = [_MEDIA[sense] for sense in senses]
        kinds = " and ".join(kind for kind, _ in media)
        yield f"For {kinds}, any file needs the projector, {file_link(projector)}."
        start = f"llama-mtmd-cli -m {name} --mmproj {projector}"
        if use == "chat":
            yield code_block("sh", *(f"{start} {flags} --jinja" for _, flags in media))
    if context := identity.runtime.model.count_setting("context_length"):
        yield f"The model's context is {context:,} tokens. llama.cpp's `-c` sets a shorter one."
    if use == "chat":
        yield _prompt_format(identity)


def _by_tag(identity: Identity, name: str, *, is_split: bool) -> Iterator[str]:
    """Give the commands that fetch the file. Without a tag, they would take Q4_K_M."""
    use, tag = use_of(identity), identity.tag_in(name)
    program, command = _COMMANDS[use]
    repository = identity.published_as or f"OWNER/{identity.repository_name}"
    yield f"With {program}:"
    yield code_block("sh", command.format(f"-hf {repository}:{tag}"))
    if use == "chat" and not is_split:  # Ollama fetches no shards, and its tags are types or names
        yield "With Ollama:"
        yield code_block("sh", f"ollama run hf.co/{repository}:{tag if is_type(tag) else name}")
    owner = "" if identity.published_as else "`OWNER` is the account that this page is under. "
    yield f"{owner}For another file, put the tag that ends its name in place of `{tag}`."


def _modelfile(identity: Identity, name: str, *, has_projector: bool) -> Iterator[str]:
    """Say how to give Ollama the model's sampling settings, if it has any."""
    parameters = [
        f"PARAMETER {parameter} {value.decode():g}"
        for key, parameter in _OLLAMA_PARAMETERS.items()
        if (value := identity.keys.get(keys.SAMPLING + key))
        and value.kind in (Kind.F32, Kind.I32, Kind.U32)
    ]
    if parameters:
        model = re.sub("[^a-z0-9.]+", "-", identity.stem.lower())[:60].strip("-.") or "model"
        scope = ", for text alone," if has_projector else ""
        yield f"Ollama takes the model's own sampling settings{scope} from this `Modelfile`:"
        yield code_block("text", f"FROM ./{name}", *parameters)
        yield code_block("sh", f"ollama create {model}", f"ollama run {model}")


def _prompt_format(identity: Identity) -> str:
    text = "The files hold the chat template, which llama.cpp applies by itself."
    if prompt := _example_prompt(identity):
        text += f" It makes this prompt:\n\n{code_block('text', prompt)}"
    return text


def _example_prompt(identity: Identity) -> str:
    """Return what the template makes of a first question, or nothing if that cannot be shown."""
    if find_spec("jinja2") is None:
        return ""
    model, names = identity.runtime.model, {}
    vocabulary = model.setting("tokenizer.ggml.tokens")
    for role in ("bos", "eos"):
        token = model.setting(f"tokenizer.ggml.{role}_token_id")
        if isinstance(vocabulary, list) and token in range(len(vocabulary)):
            names[f"{role}_token"] = vocabulary[token]
    template = keys.text_in(identity.keys, _TEMPLATE)
    question = {"role": "user", "content": "{prompt}"}
    for messages in ([{"role": "system", "content": "{system_prompt}"}, question], [question]):
        with suppress(BadValueError):  # some templates refuse a system prompt
            prompt = render(template, Chat(messages), add_generation_prompt=True, **names)
            is_fit = len(prompt) <= _LONGEST_FORMAT and re.sub("[\n\t]", "", prompt).isprintable()
            return prompt if is_fit and "{prompt}" in prompt else ""
    return ""


def embedders_prompts(identity: Identity) -> str:
    """Show an embedder's prompts as JSON, since they may be empty and their spaces matter."""
    names, texts = (identity.keys.get(_PROMPTS + key) for key in ("names", "texts"))
    lists = [value.decode() for value in (names, texts) if value]
    if len(lists) < 2 or not all(isinstance(items, list) and items for items in lists):
        return ""
    prompts = {str(name): str(text) for name, text in zip(*lists, strict=False)}
    text = "The model expects a prompt before each text, and llama.cpp adds none: add it yourself."
    if default := keys.text_in(identity.keys, _PROMPTS + "default"):
        text += f" The original uses {as_markdown(default)} unless another is asked for."
    shown = as_text(json.dumps(prompts, indent=2, ensure_ascii=False))
    return f"{text}\n\n{code_block('json', shown)}"
