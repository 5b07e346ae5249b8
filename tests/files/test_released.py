"""What release 0.1.0 wrote or read, kept in released/, means the same today."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from ggmlq import quantize_file
from testkit import builders, checkpoints
from testkit.support import metadata_of, raw_tensors

RELEASED = Path(__file__).parent / "released"


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def test_a_saved_recipe_gives_the_same_file_and_report():
    builders.write_gguf("in.gguf", *builders.transformer(layers=3, width=32, rows=2))
    shutil.copy(RELEASED / "recipe.toml", ".")
    report = quantize_file("in.gguf", "out.gguf", "recipe.toml").to_dict()
    assert Path("out.gguf").read_bytes() == (RELEASED / "model.gguf").read_bytes()
    released = json.loads((RELEASED / "report.json").read_text())
    tensors = zip(released.pop("tensors"), report["tensors"], strict=True)
    for then, now in [(released, report), *tensors]:
        for key in then.keys() - {"seconds", "reason"}:
            expected = pytest.approx(then[key], rel=1e-5) if type(then[key]) is float else then[key]
            assert now[key] == expected, key


def test_a_mapping_gives_the_same_tensors_and_metadata():
    checkpoints.checkpoint(Path("model"), "gpt2")
    quantize_file("model", "out.gguf", "q8_0", mapping=RELEASED / "mapping.toml")
    assert digest(repr(raw_tensors("out.gguf")).encode()) == "3551567f952dfa67"
    keys = {"general.name": "Mapped", "gpt2.block_count": 3, "gpt2.feed_forward_length": 256}
    assert keys.items() <= metadata_of("out.gguf").items()


def test_its_files_open_whole():
    quantize_file(RELEASED / "model.gguf", "copy.gguf", "copy")
    assert raw_tensors("copy.gguf") == raw_tensors(RELEASED / "model.gguf") != {}
    Path("in.bin").write_bytes(builders.legacy_bytes("bark"))
    quantize_file("in.bin", "once.bin", "q4_0")
    quantize_file("once.bin", "twice.bin", "q4_0")
    assert digest(Path("twice.bin").read_bytes()) == "b081e3b577d3828e"
