"""Any value in any JSON file that a conversion reads gives a result or a refusal."""

import copy
import json
import random

import pytest

import ggmlq
from ggmlq.checkpoints.families.llama import Llama
from testkit.checkpoints import adapter, checkpoint, shard, write_json
from testkit.support import float_tensors

from .test_training_configs import REDUCTION, deepspeed

ODD_VALUES = [
    None, True, 0, -1, 1, 0.5, 1e300, 1e-300, 10**30, float("nan"), "", "x", "*", "\ud800", "0 / 0",
    [], [0], [[]], ["x", "x"], [{}], [None], {}, {"x": {}}, {"float": "x"},
]  # fmt: skip
ROPE = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
MUTATIONS = 60


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], (dict, list)):
            yield from places(node[key])


def complete_set(root):
    folder = root / "model"
    rope = ROPE | {"original_max_position_embeddings": 32, "rope_theta": 100}
    extras = {"rope_scaling": rope, "eos_token_id": [4], "sliding_window": 8, "rms_norm_eps": 1e-5}
    shard(folder, checkpoint(folder, **extras))
    spec = json.loads((folder / "tokenizer.json").read_text())
    single = [{"SpecialToken": {"id": "<end>"}}, {"Sequence": {"id": "A"}}]
    spec["post_processor"] = {"type": "TemplateProcessing", "single": single}
    write_json(folder / "tokenizer.json", spec | {"normalizer": {"type": "NFC"}})
    options = {"added_tokens_decoder": {"5": {"content": "<x>", "special": True}}}
    options |= {"chat_template": [{"name": "a", "template": "b"}], "eos_token": {"content": "<x>"}}
    write_json(folder / "tokenizer_config.json", options | {"additional_special_tokens": ["a"]})
    shapes = {"lm_head.lora_A.weight": (4, 64), "lm_head.lora_B.weight": (300, 4)}
    shapes["model.embed_tokens.token_adapter.trainable_tokens_delta"] = (1, 64)
    patterns = {"rank_pattern": {"lm_head": 4}, "alpha_pattern": {"lm_head": 2}}
    tokens = {"trainable_token_indices": {"embed_tokens": [3]}, "init_lora_weights": True}
    adapter(root / "adapter", shapes, use_rslora=True, **patterns, **tokens)
    write_json(root / "mapping.json", {"version": 1, "architecture": "llama", **Llama().table})
    write_json(root / "target.json", deepspeed((8, ["mlp"]), layer_reduction=REDUCTION))


@pytest.mark.parametrize(
    "name",
    [
        "model/config.json", "model/tokenizer.json", "model/tokenizer_config.json",
        "model/model.safetensors.index.json", "adapter/adapter_config.json", "mapping.json",
        "target.json",
    ],
)  # fmt: skip
def test_no_value_causes_a_traceback(name, tmp_path, out):
    def convert():
        options = {"lora": tmp_path / "adapter", "mapping": tmp_path / "mapping.json"}
        ggmlq.quantize_file(tmp_path / "model", out, tmp_path / "target.json", threads=1, **options)

    complete_set(tmp_path)
    convert()
    original, chance = json.loads((tmp_path / name).read_text()), random.Random(0)
    for _ in range(MUTATIONS):
        document = copy.deepcopy(original)
        holder, key = chance.choice(list(places(document)))
        holder[key] = chance.choice(ODD_VALUES)
        write_json(tmp_path / name, document)
        out.unlink(missing_ok=True)
        try:
            convert()
        except ggmlq.GgmlqError as refusal:
            assert str(refusal).isprintable() and not out.exists()
        else:
            assert float_tensors(out)
