"""What the tests read from a release's folder and report."""

import os
import shlex
from pathlib import Path

import yaml

NAMED = {"general.name": "Tiny 1M"}
FACTORS = {"model.layers.0.mlp.up_proj.lora_A.weight": (4, 64)}
FACTORS |= {"model.layers.0.mlp.up_proj.lora_B.weight": (96, 4)}


def models(folder="out"):
    return sorted(name for name in os.listdir(folder) if name.endswith((".gguf", ".bin")))


def kept(report):
    return {file.target: file.kept for file in report.files}


def card(folder="out"):
    return Path(folder, "README.md").read_text("utf-8")


def front(folder="out"):
    return yaml.safe_load(card(folder).split("---")[1])


def uploaded(report):
    words = shlex.split(report.upload_command)
    assert set(words[5::2]) == {"--include"}
    return sorted(words[6::2])
