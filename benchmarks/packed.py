"""Packed checkpoints beside a float one, and beside llama.cpp's converter."""

import shutil
import sys
from pathlib import Path

from safetensors.numpy import load_file

from testkit import packed
from testkit.cache import download
from testkit.checkpoints import edit_json
from testkit.converter import llama_cpp_source

from .files import ours, scratch, usages
from .tables import print_table

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GROUP = 64  # 128 does not divide this model's rows
# Each scheme's exact target, and whether the converter reads it.
_SCHEMES = {
    "GPTQ": (packed.gptq, "q4_0", True),
    "AWQ": (packed.awq, "q4_1", False),
    "compressed-tensors": (packed.compressed_tensors, "q4_0", True),
    "MLX": (packed.mlx, "q4_1", False),
    "NVFP4": (packed.nvfp4, "nvfp4", True),
    "NF4": (packed.nf4, "f16", False),
}


def beside_the_converter() -> None:
    """SmolLM2 with random codes, since the time does not depend on them."""
    floats, script = Path(download(_MODEL)), llama_cpp_source() / "convert_hf_to_gguf.py"
    tensors = load_file(floats / "model.safetensors")
    with scratch() as folder:
        source, out = folder / "source", folder / "out.gguf"
        [plain] = usages(ours(floats, out, "q4_0", "--pure"))
        rows = [["BF16", "q4_0", *plain.cells, "", "", ""]]
        for name, (scheme, target, is_read) in _SCHEMES.items():
            shutil.copytree(
                floats, source, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
            )
            packed.save(source, packed.packed(tensors, scheme, size=_GROUP)[0])
            edit_json(source / "config.json", **packed.config_of(scheme, _GROUP))
            exact, again = usages(
                ours(source, out, target), ours(source, out, "q4_0", "--pure", "--allow-requantize")
            )
            theirs = ["", ""]
            if is_read:
                command = [sys.executable, script, source, "--outfile", out, "--outtype", "q8_0"]
                theirs = usages(command, rounds=1)[0].cells
            rows.append([name, target, *exact.cells, f"{again.seconds:.2f}", *theirs])
            shutil.rmtree(source)
    heads = ["source", "target", "CPU s", "MiB", "requantized, CPU s", "converter, CPU s", "MiB"]
    print_table("SmolLM2-135M, packed, one thread", heads, rows)
