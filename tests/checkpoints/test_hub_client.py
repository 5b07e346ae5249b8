"""huggingface_hub itself, against a server on this machine."""

import json
import os
import subprocess

import pytest

import ggmlq
from testkit.builders import transformer, write_shards
from testkit.checkpoints import checkpoint, edit_json
from testkit.hub_server import serving
from testkit.seeing import smolvlm
from testkit.support import COMMAND, raw_tensors

pytestmark = pytest.mark.peer
FIRST_SHARD = "gguf/m-00001-of-00002.gguf"


@pytest.fixture
def hub(folder):
    def tie(tensors):
        large = tensors["model.embed_tokens.weight"].repeat(40, axis=0)
        tensors |= {"model.embed_tokens.weight": large, "lm_head.weight": large}

    checkpoint(folder, change=tie, vocab_size=12000)
    (folder / "gguf").mkdir()
    write_shards(folder / "gguf" / "m", *transformer(rows=512), [9])
    with serving(folder) as server:
        yield server


@pytest.fixture
def command(hub, tmp_path):
    def run(*words, **variables):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), **variables}
        environment |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "NO_PROXY": "127.0.0.1"}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        return subprocess.run([*COMMAND, *words], env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("inside", ["", FIRST_SHARD, "model.safetensors"])
def test_inspecting_and_a_dry_run_fetch_headers_only(hub, command, folder, out, inside):
    expected = ggmlq.quantize_file(folder / inside, out, "q8_0", dry_run=True)
    shown = json.loads(command("inspect", f"hf://o/n/{inside}", "--json").stdout)
    local = json.loads(command("inspect", folder / inside, "--json").stdout)
    assert (shown["tensors"], shown["nbytes"]) == (local["tensors"], local["nbytes"])
    done = command("quantize", f"hf://o/n/{inside}", out, "q8_0", "--dry-run", "--json")
    planned = [tensor["nbytes"] for tensor in json.loads(done.stdout)["tensors"]]
    assert planned == [tensor.nbytes for tensor in expected.tensors]
    assert sum(hub.sent.values()) < expected.source_nbytes / 2


def test_a_split_file_by_its_page(command, folder, out):
    done = command("quantize", f"https://huggingface.co/o/n/blob/main/{FIRST_SHARD}", out, "q8_0")
    fetched = out.read_bytes()
    ggmlq.quantize_file(folder / FIRST_SHARD, out, "q8_0", force=True)
    assert done.returncode == 0 and fetched == out.read_bytes()


def test_offline_with_a_full_cache_is_quiet(command, out):
    assert command("quantize", "hf://o/n", out, "q8_0").returncode == 0
    online = out.read_bytes()
    out.unlink()
    done = command("quantize", "hf://o/n", out, "q8_0", HF_HUB_OFFLINE="1")
    assert (done.returncode, done.stderr) == (0, "") and out.read_bytes() == online


def test_a_gated_model_gives_the_hubs_reason(hub, command, out):
    hub.gate = "Your request to access this model is awaiting a review."
    for words in (("quantize", "hf://o/n", out, "q8_0"), ("inspect", f"hf://o/n/{FIRST_SHARD}")):
        done = command(*words)
        assert done.returncode == 1 and "awaiting a review" in done.stderr


def test_a_model_that_cannot_be_converted_is_still_shown(command, folder):
    edit_json(folder / "config.json", model_type="unheard-of")
    assert "model.norm.weight" in command("inspect", "hf://o/n").stdout


def test_a_server_without_ranges_is_not_downloaded_from(hub, command):
    hub.takes_ranges = False
    assert "does not send parts" in command("inspect", f"hf://o/n/{FIRST_SHARD}").stderr


def test_a_projector_from_the_hub(hub, command, folder, out, tmp_path):
    smolvlm(folder)
    projector = out.with_name("mmproj-out.gguf")
    projector.write_text("mine")
    done = command("quantize", "hf://o/n", out, "q8_0")
    assert done.returncode == 1 and "mmproj-out.gguf exists" in done.stderr
    assert not list((tmp_path / "home").rglob("*.safetensors"))
    done = command("quantize", "hf://o/n", out, "q8_0", "--stream", "--force")
    assert done.returncode == 0, done.stderr
    ggmlq.quantize_file(folder, tmp_path / "local.gguf", "q8_0")
    assert raw_tensors(projector) == raw_tensors(tmp_path / "mmproj-local.gguf")

    for name, made in (("m.gguf", out), ("mmproj-F16.gguf", projector)):
        made.rename(folder / "gguf" / name)
    spec = "hf://o/n/gguf/m.gguf"
    done = command("verify", "hf://o/n", spec, "--json", "--threads", "1")
    assert [f for f in json.loads(done.stdout)["findings"] if "mmproj-F16.gguf" in f["detail"]]
