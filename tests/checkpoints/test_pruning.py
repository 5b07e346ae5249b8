"""Pruning, from recipes and from DeepSpeed's configs."""

import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import ggmlq
from ggmlq import Recipe
from ggmlq.job import Job
from ggmlq.plan.options import Options
from ggmlq.pruning.planning import pruning_edits
from ggmlq.source import SourceSpec
from testkit import builders, calibrations, decoders, encoders, experts, libllama
from testkit.checkpoints import INNER, checkpoint, edit_json, random_tensors
from testkit.support import float_tensors, metadata_of, raw_tensors

MLP = "model.layers.1.mlp"


def pruned(unit, keep, base="f32", **keys):
    return Recipe(base, prune=[{"unit": unit, "keep": keep, "score": "l1", **keys}])


def deepspeed(kind, ratio, modules, related=None, **shared):
    group = {"params": {"dense_ratio": ratio}, "modules": modules}
    if related:
        group["related_modules"] = [related]
    section = {"shared_parameters": {"enabled": True, **shared}, "different_groups": {"g": group}}
    return {"compression_training": {f"{kind}_pruning": section}}


def best(scores, share):
    order = np.argsort(-scores.ravel(), kind="stable")
    return np.sort(order[: math.ceil(share * scores.size)])


def only(values, kept, axis=0):
    shape = [-1 if n == axis else 1 for n in range(values.ndim)]
    return values * np.isin(np.arange(values.shape[axis]), kept).reshape(shape)


def calibration_of(source, path):
    stored, metadata = calibrations.calibration(float_tensors(source))
    builders.write_gguf(path, stored, metadata)
    return stored, metadata


@pytest.mark.parametrize("named", [["up_proj"], ["gate_proj", "up_proj"]])
def test_neurons_leave_gate_up_and_down(named, folder, convert, out):
    source = checkpoint(folder)
    written = convert(folder, deepspeed("row", 2 / 3, named, ["down_proj"], method="l1"))
    kept = best(sum(np.abs(source[f"{MLP}.{name}.weight"]).sum(1) for name in named), 2 / 3)
    for part, axis in (("gate", 0), ("up", 0), ("down", 1)):
        expected = source[f"{MLP}.{part}_proj.weight"].take(kept, axis)
        assert np.array_equal(written[f"blk.1.ffn_{part}.weight"], expected)
    assert metadata_of(out)["llama.feed_forward_length"] == 64


def test_rows_without_related_modules_are_zeroed_with_their_biases(folder, convert):
    source = checkpoint(folder, "gpt2")
    written = convert(folder, deepspeed("row", 0.3, [r"1\.mlp.c_fc", r"1\.attn.c_proj"]))
    for name, part in (("mlp.c_fc", "ffn_up"), ("attn.c_proj", "attn_output")):
        weight, bias = source[f"h.1.{name}.weight"].T, source[f"h.1.{name}.bias"]
        kept = best(np.abs(weight).sum(1), 0.3)
        assert np.array_equal(written[f"blk.1.{part}.weight"], only(weight, kept))
        assert np.array_equal(written[f"blk.1.{part}.bias"], only(bias, kept))
    assert written["blk.0.ffn_up.weight"].all()


@pytest.mark.parametrize("section", ["sparse_pruning", "row_pruning"])
def test_masks_are_deepspeeds(section, tmp_path, convert):
    with np.load(Path(__file__).parents[1] / "training" / "oracles.npz") as recorded:
        config = json.loads(str(recorded["configs"]))["outputs"][section]
        save_file({"0.weight": recorded["weights"]}, tmp_path / "in.safetensors")
        written = convert(tmp_path / "in.safetensors", config, arch="mine")
        outputs = recorded["batches"][-1] @ written["0.weight"].T
        np.testing.assert_allclose(outputs, recorded[f"outputs {section}"][-1], atol=1e-4)


def test_topk_takes_importance_and_the_imatrix_follows(llama, tmp_path, out):
    imatrix, floats, cut = (tmp_path / f"{name}.gguf" for name in ("imatrix", "floats", "cut"))
    stored, metadata = calibration_of(llama, imatrix)
    config = deepspeed("row", 2 / 3, ["up_proj"], ["down_proj"], method="topk")
    report = ggmlq.quantize_file(llama, floats, config, imatrix=imatrix)
    assert "96 of 288 neurons, chosen by importance from the imatrix" in "".join(report.notices)
    source, written = float_tensors(llama), float_tensors(floats)
    for layer in range(3):
        name = f"blk.{layer}.ffn_down.weight"
        kept = best(stored[f"{name}.in_sum2"] * np.square(source[name]).sum(0), 2 / 3)
        assert np.array_equal(written[name], source[name][:, kept])
        stored[f"{name}.in_sum2"] = stored[f"{name}.in_sum2"][..., kept]
        stored[f"correlations.{layer}"] = stored[f"correlations.{INNER}"][kept]
        number = metadata["ggmlq.correlations.matrices"][1].index(name)
        metadata["ggmlq.correlations.values"][1][number] = layer
    builders.write_gguf(cut, stored, metadata)

    recipe = Recipe("q4_0", prune=[{"unit": "neurons", "keep": 2 / 3}])
    report = ggmlq.quantize_file(llama, out, recipe, imatrix=imatrix, pure=True)
    assert "21 tensors are rounded with error feedback." in report.notices
    ggmlq.quantize_file(floats, tmp_path / "later.gguf", "q4_0", imatrix=cut, pure=True)
    assert raw_tensors(out) == raw_tensors(tmp_path / "later.gguf")


def test_importance_needs_an_imatrix_unless_training_left_zeros(llama, tmp_path, out, refused):
    recipe = pruned("neurons", 2 / 3, score="importance")
    refused("was not measured.*imatrix=.*allow_estimated_importance=True", llama, recipe)
    refused("was not measured", llama, deepspeed("row", 0.5, ["up_proj"], method="topk"))
    trained, direct = tmp_path / "trained.gguf", tmp_path / "direct.gguf"
    ggmlq.quantize_file(llama, trained, pruned("neurons", 2 / 3, shrink=False))
    assert "were zero already" in ggmlq.quantize_file(trained, out, recipe, strict=True).notices[0]
    ggmlq.quantize_file(llama, direct, pruned("neurons", 2 / 3))
    assert raw_tensors(out) == raw_tensors(direct)


def test_heads_leave_in_key_value_groups(llama, convert, out):
    source = float_tensors(llama)
    related = ["q_proj", "k_proj", "v_proj"]
    written = convert(llama, deepspeed("head", 0.5, ["o_proj"], related, num_heads=4, method="l1"))
    for layer in range(3):
        name = f"blk.{layer}.attn_%s.weight"
        group = np.abs(source[name % "output"]).sum(0).reshape(2, -1).sum(1).argmax()
        for part, axis in (("q", 0), ("k", 0), ("v", 0), ("output", 1)):
            expected = np.split(source[name % part], 2, axis)[group]
            assert np.array_equal(written[name % part], expected)
    keys = ("head_count", "head_count_kv", "key_length")
    assert [metadata_of(out)[f"llama.attention.{key}"] for key in keys] == [2, 1, 16]


def test_single_heads_are_zeroed_in_any_family(folder, convert):
    weight = checkpoint(folder, "gpt2")["h.2.attn.c_proj.weight"].T
    written = convert(folder, deepspeed("head", 0.75, ["attn.c_proj"], num_heads=4, method="l1"))
    heads = weight.reshape(64, 4, 16)
    expected = only(heads, best(np.abs(heads).sum((0, 2)), 0.75), axis=1)
    assert np.array_equal(written["blk.2.attn_output.weight"], expected.reshape(64, 64))


@pytest.mark.parametrize(
    "target",
    [pruned("heads", 0.5),
     deepspeed("head", 0.5, ["attn.c_proj"], ["attn.c_attn"], num_heads=4, method="l1")],
)  # fmt: skip
def test_heads_that_the_runtime_cannot_lose_are_zeroed(target, folder, out):
    checkpoint(folder, "gpt2")
    report = ggmlq.quantize_file(folder, out, target)
    assert np.count_nonzero(float_tensors(out)["blk.2.attn_output.weight"].any(axis=0)) == 32
    assert metadata_of(out)["gpt2.attention.head_count"] == 4
    assert "Pruning zeroes 6 of 12 heads" in "".join(report.notices)


@pytest.mark.parametrize("share", [1e-9, 0.37, 0.5])
def test_sparse_weights_over_many_pieces_with_ties(share, tmp_path, out):
    values = np.random.default_rng(0).integers(-40, 40, (1100, 1000)).astype(np.float16) / 8
    save_file({"fc.weight": values}, tmp_path / "in.safetensors")
    ggmlq.quantize_file(
        tmp_path / "in.safetensors", out, deepspeed("sparse", share, ["fc"]), arch="mine"
    )
    expected = only(values.ravel(), best(np.abs(values).astype(np.float32), share))
    assert np.array_equal(float_tensors(out)["fc.weight"].ravel(), expected)


def test_sparse_weights_by_importance(llama, tmp_path, convert):
    stored, _ = calibration_of(llama, tmp_path / "imatrix.gguf")
    config = deepspeed("sparse", 0.25, ["down_proj"], method="topk")
    name = "blk.1.ffn_down.weight"
    written, source = (
        convert(llama, config, imatrix=tmp_path / "imatrix.gguf"),
        float_tensors(llama),
    )
    kept = best(np.square(source[name]) * stored[f"{name}.in_sum2"], 0.25)
    assert np.array_equal(np.flatnonzero(written[name]), kept)


def test_fused_modules_and_experts_are_each_pruned_alone(folder, convert, tmp_path):
    checkpoint(folder, "opt")
    fused = convert(folder, deepspeed("sparse", 0.25, ["[qv]_proj"]))["blk.0.attn_qkv.weight"]
    assert [np.count_nonzero(part) / part.size for part in np.split(fused, 3)] == [0.25, 1, 0.25]
    experts.mixture(tmp_path / "mixtral", "mixtral")
    stack = convert(tmp_path / "mixtral", pruned("weights", 0.5))["blk.0.ffn_up_exps.weight"]
    assert {np.count_nonzero(expert) / expert.size for expert in stack} == {0.5}


def test_channels_and_what_is_related(tmp_path, convert):
    shapes = {"conv1.weight": (8, 3, 3, 3), "conv2.weight": (4, 8, 3, 3)}
    source = random_tensors(shapes | dict.fromkeys(["conv1.bias", "bn.weight", "bn.bias"], (8,)))
    save_file(source, tmp_path / "in.safetensors")
    written = convert(
        tmp_path / "in.safetensors",
        deepspeed("channel", 0.5, "conv1", ["conv2", "bn"]),
        arch="mine",
    )
    kept = best(np.abs(source["conv1.weight"]).sum((1, 2, 3)), 0.5)
    for name, values in source.items():
        assert np.array_equal(written[name], only(values, kept, axis=int(name == "conv2.weight")))


def test_a_saved_recipe_and_any_threads_give_the_same_bytes(llama, tmp_path, out):
    config = deepspeed("row", 2 / 3, ["up_proj"], ["down_proj"])
    config["compression_training"] |= deepspeed("sparse", 0.9, [r"[01]\.mlp"])[
        "compression_training"
    ]
    saved, again = tmp_path / "saved.toml", tmp_path / "again.gguf"
    ggmlq.quantize_file(llama, out, config, save_recipe=saved, threads=1, prune_layers=[0])
    ggmlq.quantize_file(llama, again, saved, threads=4)
    assert saved.read_text().count("[[prune]]") == 2
    assert out.read_bytes() == again.read_bytes()


def test_bert_follows_deepspeeds_examples_without_an_imatrix(folder, out):
    encoders.bert_checkpoint(folder, "bert")
    heads = json.loads((folder / "config.json").read_text())["num_attention_heads"]
    config = deepspeed("head", 0.5, ["attention.output.dense"], ["self.query"], num_heads=heads)
    report = ggmlq.quantize_file(folder, out, config)
    assert float_tensors(out)["blk.0.attn_output.weight"].any(axis=0).mean() == 0.5
    assert "without measured importance" in report.warnings[0]


def test_the_edits_pickle(llama, convert):
    recipe = Recipe("f32", prune=[{"unit": u, "keep": 0.5} for u in ("neurons", "rows", "weights")])
    options = Options(allow_estimated_importance=True)
    with Job(SourceSpec(str(llama)), options, pruning_edits) as job:
        inputs = pickle.loads(pickle.dumps(job.plan(recipe, "").inputs))
    written = convert(llama, recipe, allow_estimated_importance=True)
    with inputs.open() as opened:
        for tensor in opened.model.tensors:
            assert np.array_equal(tensor.read_floats(), written[tensor.name].ravel())


def test_what_only_training_can_do_is_no_refusal(llama, out):
    config = deepspeed("sparse", 0.5, ["mlp"], method="snip_momentum", block_pattern="2:4")
    report = ggmlq.quantize_file(llama, out, config)
    assert 'block_pattern = "2:4": acts in ggmlq.training' in "".join(report.notices)
    assert "weights are copied" in "".join(report.warnings)


def test_rows_that_no_longer_fit_blocks_are_warned_of(llama, out):
    report = ggmlq.quantize_file(llama, out, pruned("neurons", 0.7, "q8_0"))
    assert "68 neurons are no multiple of 32" in report.warnings[0]
    assert "0.66 keeps 64" in report.warnings[0]


@pytest.mark.parametrize(
    ("model_type", "target", "words"),
    [
        ("llama", pruned("heads", 0.75), r"nearest that loads is 2 heads \(a share of 0.5\) or 4"),
        ("llama", pruned("neurons", 0.5, layers=0), "one number for all layers.*share of 0.83"),
        ("gpt2", pruned("heads", 0.5, shrink=True), "cannot lose heads.*zeroes the pruned ones"),
        ("llama", pruned("channels", 0.5), "has no convolution"),
        ("llama", pruned("weights", 0.5, pattern="ffn_upp"), "has no matrix.*Closest"),
        ("llama", deepspeed("head", 0.5, ["o_proj"], num_heads=8), "counts 8 heads"),
        ("llama", deepspeed("row", 0.5, ["v_proj"], ["o_proj"]), "leave out related_modules"),
        ("llama", deepspeed("row", 0, ["up_proj"]), "above 0"),
        ("llama", deepspeed("sparse", 0.5, ["mlp", "up_proj"]), "matched by both"),
        ("mixtral", pruned("neurons", 0.5), "its experts"),
    ],
)
def test_refusals(model_type, target, words, folder, refused):
    (experts.mixture if model_type == "mixtral" else checkpoint)(folder, model_type)
    refused(words, folder, target)


def test_damaged_or_quantized_weights_are_refused(folder, refused, out):
    checkpoint(folder)
    ggmlq.quantize_file(folder, out, "q8_0")
    refused("already quantized", out, pruned("neurons", 2 / 3, "copy"))
    checkpoint(folder, change=lambda tensors: tensors[f"{MLP}.up_proj.weight"].put(70, np.nan))
    refused("NaN or an infinity in row 1", folder, pruned("neurons", 2 / 3))


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"unit": "neuron", "keep": 0.5}, "unit is one of neurons"),
        ({"unit": "rows", "keep": 50}, "share that stays"),
        ({"unit": "rows"}, "'keep' is missing"),
        ({"unit": "rows", "keep": 0.5, "shrink": True}, "shrink is for neurons and heads"),
        ({"unit": "rows", "keep": 0.5, "patern": "a"}, "Closest: pattern"),
    ],
)
def test_bad_tables(table, words):
    with pytest.raises(ggmlq.GgmlqError, match=f"pruning 1: .*{words}"):
        Recipe("f16", prune=[table])


MIXTURES = ("mixtral", "qwen3_5_moe_text")
LOSE_HEADS = ("gemma2", "gemma3", "granite", "granite4", "ministral", "ministral3", "qwen3_5")


@pytest.mark.peer
def test_llama_cpp_runs_a_smaller_model_as_it_runs_the_zeroed_one(tmp_path):
    for case in decoders.CONFIGS.keys() - {"gemma4-moe"}:
        decoders.save(tmp_path / case, *decoders.build(case))
    for case in ("llama", "gpt2", "opt"):
        checkpoint(tmp_path / case, case)
    qwen3 = {"model_type": "qwen3", "head_dim": 16}
    norms = {f"model.layers.{n}.self_attn.{x}_norm.weight": (16,) for n in range(3) for x in "qk"}
    checkpoint(tmp_path / "qwen3", change=lambda tensors: tensors.update(random_tensors(norms)))
    edit_json(tmp_path / "qwen3" / "config.json", **qwen3)
    encoders.bert_checkpoint(tmp_path / "bert")
    encoders.t5_checkpoint(tmp_path / "t5")
    for case in MIXTURES:
        experts.mixture(tmp_path / case, case)
    for case in sorted(path.name for path in tmp_path.iterdir()):
        units = [] if case in MIXTURES else ["neurons"]
        if case in (*LOSE_HEADS, *MIXTURES, "llama", "qwen3", "smollm3"):
            units.append("heads")
        small, zeroed = tmp_path / f"{case}-small.gguf", tmp_path / f"{case}-zeroed.gguf"
        prunings = [{"unit": unit, "keep": 0.5, "score": "l1"} for unit in units]
        ggmlq.quantize_file(tmp_path / case, small, Recipe("f32", prune=prunings))
        zero_as_in(small, tmp_path / case, zeroed)
        how = {"bert": {"output": "states"}, "t5": {"decoder_tokens": [0, 2]}}.get(case, {})
        results = libllama.outputs([small, zeroed], [1, 2, 3, 0, 2], **how)
        assert libllama.relative_error(*results) < 2e-3, case


def zero_as_in(small, source, path):
    """The source, with zeros in the columns that `small` lacks."""
    ggmlq.quantize_file(source, path, "f32")
    data, whole, shrunk = path.read_bytes(), float_tensors(path), 0
    for name, values in float_tensors(small).items():
        if values.shape[-1] != whole[name].shape[-1] and values.ndim == 2:
            zeroed = whole[name] * np.isin(whole[name][0], values[0])
            data, shrunk = data.replace(whole[name].tobytes(), zeroed.tobytes()), shrunk + 1
    assert shrunk
    path.write_bytes(data)
