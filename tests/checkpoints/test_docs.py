"""The examples of the pages on checkpoints, training configs and pruning, run as written."""

import re
from pathlib import Path

import ml_dtypes  # noqa: F401  (safetensors needs it to load BF16)
import pytest
from safetensors.numpy import load_file, save_file

import ggmlq
from ggmlq.cli import main
from testkit.builders import write_gguf
from testkit.cache import download
from testkit.calibrations import calibration
from testkit.checkpoints import adapter, checkpoint, random_tensors
from testkit.encoders import qwen3_checkpoint
from testkit.image_models import flux_tensors
from testkit.oracles import logit_error, random_model
from testkit.support import float_tensors, metadata_of

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Saves a page's files, and runs those of its commands that have these words."""
    monkeypatch.chdir(tmp_path)

    def run(page, words):
        text = (DOCS / page).read_text("utf-8")
        for name, content in re.findall(r"^```\w+ file=(\S+)\n(.*?)^```", text, re.M | re.S):
            Path(name).write_text(content)
        commands = [line.split()[1:] for line in re.findall("^ggmlq (?:q|c)\\w+ .*", text, re.M)]
        chosen = [command for command in commands if words in " ".join(command)]
        assert chosen and [main([*command, "--force"]) for command in chosen] == [0] * len(chosen)

    return run


def types_in(path):
    with ggmlq.open_model(path) as model:
        return {tensor.name: tensor.qtype.name for tensor in model.tensors}


def test_a_folder_with_and_without_adapters(follow, capsys):
    checkpoint(Path("my-model"))
    for name in ("my-adapter", "my-other-adapter"):
        adapter(Path(name), {"lm_head.lora_A.weight": (4, 64), "lm_head.lora_B.weight": (300, 4)})
    follow("checkpoints.md", "my-model model.gguf")
    assert ", 0 were not compared" in capsys.readouterr().out
    follow("lora.md", "--lora")
    assert "output.weight" in types_in("model.gguf")


def test_an_adapter_as_a_file(follow):
    checkpoint(Path("my-model"), tie_word_embeddings=False)
    shapes = {"lm_head.lora_A.weight": (4, 64), "lm_head.lora_B.weight": (300, 4)}
    adapter(Path("my-adapter"), shapes, base_model_name_or_path="my-model")
    follow("lora.md", "adapter.gguf")
    assert types_in("adapter.gguf") == {f"output.weight.lora_{x}": "F16" for x in "ab"}


def test_metadata(follow):
    checkpoint(Path("my-model"))
    follow("metadata.md", "--metadata")
    assert metadata_of("pirate.gguf")["general.base_model.0.name"] == "SmolLM2 135M"


def test_a_bare_file(follow):
    save_file(random_tensors({"w": (4, 32)}), Path("weights.safetensors"))
    follow("checkpoints.md", "--arch")
    assert types_in("weights.gguf") == {"w": "Q8_0"}


def test_a_reranker(follow):
    qwen3_checkpoint(Path("my-reranker"), 1, architectures=["Qwen3ForSequenceClassification"])
    follow("embedders.md", "my-reranker")
    assert "cls.output.weight" in types_in("reranker.gguf")


def test_an_image_model(follow):
    save_file(flux_tensors(), Path("flux1-dev.safetensors"))
    follow("image-models.md", "flux")
    assert set(types_in("flux.gguf").values()) == {"Q4_K", "F32"}


@pytest.mark.peer
def test_the_hub(follow):
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    follow("checkpoints.md", "hf://")
    assert metadata_of("smol.gguf")["tokenizer.ggml.pre"] == "smollm"
    download("sentence-transformers/all-MiniLM-L6-v2")
    follow("embedders.md", "hf://")
    assert metadata_of("minilm.gguf")["bert.pooling_type"] == 1


@pytest.mark.peer
def test_the_mapping_gives_a_working_model(follow, out):
    model = random_model(Path("my-phi3"), "phi3", pad_token_id=1)
    follow("mappings.md", "--mapping")
    assert types_in("phi3.gguf")["blk.1.attn_qkv.weight"] == "Q8_0"
    ggmlq.quantize_file("my-phi3", out, "f32", mapping="phi3.toml")
    assert logit_error(out, model) < 1e-3


def test_training_configs(follow):
    checkpoint(Path("my-model"))
    names = ("blk.1.attn_q.weight", "blk.1.ffn_down.weight", "blk.2.ffn_up.weight")
    follow("training-configs.md", "deepspeed.json")
    assert list(map(types_in("model.gguf").get, names)) == ["Q8_0", "Q4_0", None]
    follow("training-configs.md", "paddle.json")
    assert list(map(types_in("model.gguf").get, names)) == ["Q8_0", "F32", "Q8_0"]


def test_pruning(follow):
    checkpoint(Path("my-model"))
    write_gguf("calibration.gguf", *calibration(float_tensors("my-model")))
    Path("start").mkdir()
    follow("pruning.md", "quantize")
    follow("training-configs.md", "ds_pruning.json")
    for name in ("pruned.gguf", "model.gguf"):
        assert metadata_of(name)["llama.feed_forward_length"] == 80
    for name in ("start/model.safetensors", "decoded.safetensors"):
        assert load_file(name)["model.layers.2.mlp.down_proj.weight"].shape == (64, 80)
