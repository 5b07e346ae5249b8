"""DeepSpeed and Paddle configs as targets."""

import numpy as np
import pytest

import ggmlq
from testkit.checkpoints import checkpoint, write_json
from testkit.real import real_file
from testkit.support import float_tensors


def deepspeed(*groups, shared=None, **sections):
    """A group is its bits and its patterns."""
    named = {
        f"g{n}": {"params": {"start_bits": 8, "target_bits": bits}, "modules": modules}
        for n, (bits, modules) in enumerate(groups)
    }
    switch = {"enabled": True, **(shared or {})}
    quantization = {"shared_parameters": switch, "different_groups": named}
    return {"compression_training": {"weight_quantization": quantization, **sections}}


@pytest.fixture
def run(out):
    def quantized_types_and_notices(source, config, **options):
        report = ggmlq.quantize_file(source, out, config, **options, force=True)
        types = {t.name.removesuffix(".weight"): t.qtype.name for t in report.tensors}
        return {name: t for name, t in types.items() if t != "F32"}, "\n".join(report.notices)

    return quantized_types_and_notices


def in_layers(layers, **types):
    return {f"blk.{n}.{name}": qtype for n in layers for name, qtype in types.items()}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "opt"])
def test_patterns_mean_the_same_for_a_gguf_source(model_type, folder, run, tmp_path):
    checkpoint(folder, model_type)
    config = deepspeed((8, [r"\.1\.(mlp.(up_proj|c_fc)|fc1)$"]), (4, [r"attn\.(o|out|c)_proj"]))
    ggmlq.quantize_file(folder, tmp_path / "floats.gguf", "f32")
    expected = in_layers(range(3), attn_output="Q4_0") | in_layers([1], ffn_up="Q8_0")
    for source in (folder, tmp_path / "floats.gguf"):
        assert run(source, write_json(tmp_path / "ds.json", config))[0] == expected


@pytest.mark.parametrize(
    ("bits", "kind", "qtype", "verdict"),
    [
        (4, "symmetric", "Q4_0", "applied"),
        (5, "symmetric", "Q5_0", "applied"),
        (7, "symmetric", "Q8_0", "approximated"),
        (16, "symmetric", "F16", "approximated"),
        (4, "asymmetric", "Q4_1", "applied"),
        (5, "asymmetric", "Q5_1", "applied"),
        (8, "asymmetric", "Q8_0", "approximated"),
    ],
)
def test_bits_become_types(bits, kind, qtype, verdict, llama, run):
    types, notices = run(llama, deepspeed((bits, "q_proj"), shared={"quantization_type": kind}))
    assert types == in_layers(range(3), attn_q=qtype)
    assert f"target_bits = {bits}: {verdict}" in notices


def test_every_setting_gets_a_verdict(llama, run):
    shared = {"quantize_groups": 32, "rounding": "stochastic", "schedule_offset": 9, "rouding": 1}
    off = {"shared_parameters": {"enabled": False}, "different_groups": {}}
    on = {"shared_parameters": {"enabled": True}, "different_groups": {}}
    config = deepspeed(
        (8, ["mlp", "lm_head"]), shared=shared, row_pruning=off, activation_quantization=on
    )
    notices = run(llama, config | {"train_batch_size": 8})[1]
    for expected in (
        "quantize_groups = 32: approximated",
        'rounding = "stochastic": approximated',
        "schedule_offset = 9: acts in ggmlq.training",
        "start_bits = 8: acts in ggmlq.training",
        "rouding = 1: ignored, no such setting is read here. Closest: rounding",
        "row_pruning: ignored",
        "activation_quantization: acts in ggmlq.training",
        "train_batch_size: ignored",
        "applied, to 9 modules",
        "the output is tied",
    ):
        assert expected in notices


def test_fused_modules(folder, run):
    checkpoint(folder, "opt")
    types, notices = run(folder, deepspeed((4, ["[qk]_proj"]), (8, [r"0\.self_attn.v_proj"])))
    assert types == {"blk.0.attn_qkv": "Q8_0"}
    assert "share the widest" in notices and "fused with a module that is to stay" in notices


def test_layer_reduction_renumbers_before_patterns_match(folder, run, out):
    source = checkpoint(folder, "gpt2")
    reduction = {"enabled": True, "module_name_prefix": "transformer.h", "teacher_layer": [2, 0]}
    types, _ = run(folder, deepspeed((8, [r"^h\.1\.mlp.c_fc", "wpe"]), layer_reduction=reduction))
    assert types == {"blk.1.ffn_up": "Q8_0"}
    written = float_tensors(out)
    assert np.array_equal(written["blk.0.ffn_up.weight"], source["h.2.mlp.c_fc.weight"].T)
    assert "blk.2.ffn_up.weight" not in written


def test_flags_come_first(llama, run):
    types, _ = run(llama, deepspeed((4, ["[qk]_proj"])), exclude="attn_k", prune_layers=[0])
    assert types == in_layers(range(2), attn_q="Q4_0")


def test_paddle(llama, run):
    qat = {"weight_bits": 4, "activation_bits": 8, "not_quant_pattern": ["skip_quant", "self_attn"]}
    expected = in_layers(range(3), ffn_up="Q4_0", ffn_gate="Q4_0", ffn_down="Q4_0")
    for config in ({"qat": qat | {"enable": True}}, {"qat": True, "qat_configs": qat}):
        types, notices = run(llama, config)
        assert types == expected
        assert "activation_bits = 8: acts in ggmlq.training" in notices


def test_a_bare_file_is_matched_by_its_own_names(llama, run):
    types, _ = run(llama / "model.safetensors", deepspeed((8, [r"0\.mlp\.up_proj$"])), arch="mine")
    assert types == {"model.layers.0.mlp.up_proj": "Q8_0"}


@pytest.mark.peer
def test_a_legacy_file_takes_one_type(tmp_path):
    out = tmp_path / "out.bin"
    whisper = real_file("whisper-tiny-f16.bin")
    report = ggmlq.quantize_file(whisper, out, deepspeed((5, ["fc1", "q_proj"])), dry_run=True)
    assert report.target == "Q5_0"
    with pytest.raises(ggmlq.GgmlqError, match="one type for all weights"):
        ggmlq.quantize_file(whisper, out, deepspeed((8, ["fc1"]), (4, ["fc2"])))


REDUCTION = {"enabled": True, "module_name_prefix": "model.layers", "teacher_layer": [0]}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        *(
            (deepspeed((8, "mlp"), **{name: {"shared_parameters": {"enabled": True}}}), name)
            for name in ("sparse_pruning", "row_pruning", "head_pruning", "channel_pruning")
        ),
        (deepspeed((8, ["mlp"]), (4, ["up_proj"])), "matched by both 'mlp' and 'up_proj'"),
        (deepspeed((8, ["mlp.upp_proj"])), "matches no module.*Closest: .*up_proj"),
        (deepspeed((8, ["(mlp"])), "not a regular expression"),
        (deepspeed((0, ["mlp"])), "target_bits must be a whole number"),
        (deepspeed((2, ["mlp"]), shared={"quantization_type": "asymmetric"}), "at least 3"),
        (deepspeed((8, ["mlp"]), shared={"quantization_type": "both"}), "symmetric or asymmetric"),
        (deepspeed((8, ["mlp"]), shared={"enabled": "yes"}), "true or false"),
        (deepspeed((8, ["mlp"]), shared={"enabled": False}), "nothing would change"),
        (deepspeed((8, "mlp"), layer_reduction=REDUCTION | {"teacher_layer": [3]}), "has 3 layers"),
        (
            deepspeed((8, "mlp"), layer_reduction=REDUCTION | {"module_name_prefix": "h"}),
            "no module",
        ),
        ({"qat": {"weight_bits": 8}}, "qat.enable is missing"),
        ({"qat": {"enable": True, "not_quant_pattern": ["m.p"]}}, "matches no module"),
        ({"train_batch_size": 8}, "neither DeepSpeed's"),
    ],
)
def test_refusals(config, words, llama, refused, tmp_path):
    refused(words, llama, write_json(tmp_path / "config.json", config))


def test_slips_that_would_change_which_weights_are_quantized(llama, refused):
    refused("g0.modules must be a list of patterns", llama, deepspeed((4, [])))
    config = deepspeed((4, ["mlp"]))
    section = config["compression_training"]["weight_quantization"]
    group = section["different_groups"]["g0"]
    group["module"] = group.pop("modules")
    refused("g0.modules is missing", llama, config)
    section["enabled"] = section["shared_parameters"].pop("enabled")
    refused("weight_quantization.enabled belongs in shared_parameters", llama, config)
