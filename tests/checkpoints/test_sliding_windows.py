"""Where llama.cpp ignores a sliding window, the context ends at it."""

import pytest

import ggmlq
from testkit.checkpoints import checkpoint, edit_json
from testkit.decoders import FULL, SLIDING, build, save
from testkit.encoders import qwen3_checkpoint
from testkit.support import metadata_of

LONG = {"max_position_embeddings": 8192}
WINDOW = {"sliding_window": 16}
SWITCHED_ON = WINDOW | {"use_sliding_window": True}


def context_of(path):
    keys = metadata_of(path)
    return keys[f"{keys['general.architecture']}.context_length"]


@pytest.mark.parametrize(
    ("model_type", "settings", "context"),
    [
        ("mistral", WINDOW, 16),
        ("mistral", {}, 4096),
        ("mistral", {"sliding_window": None}, 8192),
        ("mistral", {"sliding_window": 9000}, 8192),
        ("ministral", WINDOW | {"layer_types": [FULL, SLIDING, FULL]}, 16),
        ("ministral", WINDOW | {"layer_types": [FULL] * 3}, 8192),
        ("llama", WINDOW, 8192),
        ("qwen3", WINDOW | {"max_window_layers": 2}, 8192),
        ("qwen3", SWITCHED_ON | {"max_window_layers": 2}, 16),
        ("qwen3", SWITCHED_ON | {"max_window_layers": 3}, 8192),
    ],
)
def test_the_window_that_transformers_applies(model_type, settings, context, folder):
    (qwen3_checkpoint if model_type == "qwen3" else checkpoint)(folder, **LONG, **settings)
    edit_json(folder / "config.json", model_type=model_type)
    assert context_of(folder) == context


def test_a_longer_context_must_be_asked_for(folder, out, tmp_path):
    report = ggmlq.quantize_file(save(folder, *build("phi3", **WINDOW)), out, "q8_0")
    assert context_of(out) == 16 and "phi3.context_length" in " ".join(report.notices)
    longer = tmp_path / "longer.gguf"
    ggmlq.quantize_file(folder, longer, "q8_0", override_kv=["phi3.context_length=int:2048"])
    assert context_of(longer) == 2048
