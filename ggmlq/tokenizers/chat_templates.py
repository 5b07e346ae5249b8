"""A checkpoint's chat templates, wherever transformers has saved them."""

import os
import re

from ..containers.folder import Folder
from ..model.metadata import Kind, Value
from ..parsing.settings import Settings

_NAMED_FOLDER = "additional_chat_templates"


def read_chat_templates(folder: Folder, options: Settings) -> dict[str, str]:
    """By name. A file of its own overrules what tokenizer_config.json says."""
    if options.get("chat_template") is None and folder.find("chat_template.json"):
        options = folder.settings("chat_template.json")
    if isinstance(options.get("chat_template"), list):
        rows = options.sections("chat_template")
        templates = {row.typed("name", str): row.typed("template", str) for row in rows}
    elif isinstance(options.get("chat_template"), dict):
        named = options.section("chat_template")
        templates = {name: named.typed(name, str) for name in named.values}
    else:
        templates = {"default": options.typed("chat_template", str, "")}
    if folder.find("chat_template.jinja"):
        templates["default"] = folder.text("chat_template.jinja")
    for name in _named_files(folder):
        templates[name.removesuffix(".jinja")] = folder.text(f"{_NAMED_FOLDER}/{name}")
    return templates


def _named_files(folder: Folder) -> list[str]:
    """A local folder lists the subfolder, and a repository lists the files in it."""
    prefix, listing = f"{_NAMED_FOLDER}/", folder.names()
    names = [name.removeprefix(prefix) for name in listing if name.startswith(prefix)]
    if _NAMED_FOLDER in listing and os.path.isdir(path := str(folder.find(_NAMED_FOLDER))):
        names = sorted(os.listdir(path))
    return [name for name in names if name.endswith(".jinja") and not name.startswith(".")]


def template_keys(templates: dict[str, str]) -> dict[str, Value]:
    keys, names = {}, []
    if default := templates.get("default"):
        keys["tokenizer.chat_template"] = Value.of(Kind.STRING, default)
    for given, text in templates.items():
        if given != "default":
            name = re.sub(r"[^A-Za-z0-9]", "_", given)
            while name in names:
                name += "_"
            names.append(name)
            keys[f"tokenizer.chat_template.{name}"] = Value.of(Kind.STRING, text)
    if names:
        keys["tokenizer.chat_templates"] = Value.array(Kind.STRING, names)
    return keys
