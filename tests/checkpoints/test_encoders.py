"""Embedders, rerankers and T5: what is written, what is said, and what is refused."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import ggmlq
from testkit.checkpoints import adapter, assert_close, edit_json
from testkit.encoders import bert_checkpoint, t5_checkpoint
from testkit.support import float_tensors, metadata_of

BUILDERS = {
    "bert": bert_checkpoint,
    "roberta": lambda folder: bert_checkpoint(folder, "roberta", classifier=True),
    "t5": t5_checkpoint,
    "t5-encoder": lambda folder: t5_checkpoint(folder, architectures=["T5EncoderModel"]),
}


def test_the_first_berts_names_and_heads(folder, convert, out):
    tensors = bert_checkpoint(folder)
    expected = convert(folder)
    assert not [name for name in expected if name.startswith("cls")]
    older = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in tensors.items()
    }
    older["cls.predictions.bias"] = np.ones(300, np.float32)
    older["bert.embeddings.position_ids"] = np.arange(32)[None]
    save_file(older, folder / "model.safetensors")
    assert_close(convert(folder), expected)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("bert", {"position_embedding_type": "alibi"}),
        ("bert", {"is_decoder": True}),
        ("bert", {"hidden_act": "relu"}),
        ("t5", {"feed_forward_proj": "gated-silu"}),
        ("t5", {"relative_attention_max_distance": 256}),
    ],
)
def test_settings_that_llama_cpp_cannot_follow(name, setting, folder, refused):
    BUILDERS[name](folder)
    edit_json(folder / "config.json", **setting)
    refused(next(iter(setting)), folder)


def test_t5s_embedding_under_any_of_its_names(folder, convert, refused):
    tensors = t5_checkpoint(folder)
    expected, embedding = convert(folder), tensors.pop("shared.weight")
    tensors |= {f"{side}.embed_tokens.weight": embedding.copy() for side in ("encoder", "decoder")}
    save_file(tensors, folder / "model.safetensors")
    assert_close(convert(folder), expected)
    tensors["decoder.embed_tokens.weight"] += 1
    save_file(tensors, folder / "model.safetensors")
    refused("decoder.embed_tokens.weight", folder)


def test_t5s_stacks_lose_layers_together_and_keep_their_position_biases(
    folder, convert, out, refused
):
    t5_checkpoint(folder)  # three layers in the encoder, and two in the decoder
    whole, pruned = convert(folder), convert(folder, prune_layers=[0])
    assert [metadata_of(out)[f"t5.{key}block_count"] for key in ("", "decoder_")] == [2, 1]
    for new, old in (("enc.blk.1", "enc.blk.2"), ("dec.blk.0", "dec.blk.1")):
        assert np.array_equal(pruned[f"{new}.ffn_up.weight"], whole[f"{old}.ffn_up.weight"])
    biases = {name: values for name, values in whole.items() if "attn_rel_b" in name}
    assert_close({name: values for name, values in pruned.items() if "rel_b" in name}, biases)
    refused("No layer would be left of the 2 that are dec.blk", folder, prune_layers=[0, 1])


@pytest.mark.parametrize(
    ("name", "norm", "matrix"),
    [
        ("bert", "bert.embeddings.LayerNorm", "blk.0.attn_q"),
        ("bert", "bert.encoder.layer.1.output.LayerNorm", "blk.2.attn_v"),
        ("bert", "bert.encoder.layer.1.attention.output.LayerNorm", "blk.1.ffn_down"),
        ("roberta", "roberta.encoder.layer.1.attention.output.LayerNorm", "blk.1.ffn_up"),
        ("t5", "encoder.final_layer_norm", "dec.blk.1.cross_attn_k"),
        ("t5", "decoder.block.1.layer.1.layer_norm", "dec.blk.1.cross_attn_q"),
        ("t5", "decoder.final_layer_norm", "token_embd"),
        ("t5-encoder", "encoder.block.2.layer.0.layer_norm", "enc.blk.2.attn_k"),
    ],
)
def test_importance_is_estimated_from_the_norm_before(name, norm, matrix, folder, convert):
    tensors = BUILDERS[name](folder)
    before = convert(folder, "iq4_nl", pure=True)
    tensors[f"{norm}.weight"][::4] = 30
    save_file(tensors, folder / "model.safetensors")
    after = convert(folder, "iq4_nl", pure=True)
    changed = [key for key in before if not np.array_equal(before[key], after[key])]
    matrices = [key for key in changed if before[key].ndim == 2]
    assert f"{matrix}.weight" in matrices and len(matrices) <= 4


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("target", ["q4_k_m", "8bpw"])
def test_one_step_equals_two(name, target, folder, tmp_path, out):
    BUILDERS[name](folder)
    floats, second = tmp_path / "floats.gguf", tmp_path / "second.gguf"
    ggmlq.quantize_file(folder, floats, "f32")
    ggmlq.quantize_file(floats, second, target, threads=1, prune_layers=[1])
    report = ggmlq.quantize_file(folder, out, target, threads=1, prune_layers=[1])
    assert out.read_bytes() == second.read_bytes()
    as_floats = ("position_embd", "token_types", "attn_rel_b")
    kept = [t for t in report.tensors if any(part in t.name for part in as_floats)]
    assert kept and {tensor.qtype.name for tensor in kept} == {"F32"}


@pytest.mark.parametrize(
    ("name", "module", "target"),
    [
        ("bert", "encoder.layer.1.attention.self.query", "blk.1.attn_q"),
        ("roberta", "roberta.encoder.layer.2.attention.self.value", "blk.2.attn_v"),
        ("t5", "decoder.block.1.layer.1.EncDecAttention.v", "dec.blk.1.cross_attn_v"),
        ("t5-encoder", "encoder.block.1.layer.0.SelfAttention.o", "enc.blk.1.attn_o"),
    ],
)
def test_lora_on_the_checkpoint_and_on_its_gguf(name, module, target, folder, tmp_path, convert):
    BUILDERS[name](folder)
    shapes = {f"{module}.lora_A.weight": (4, 64), f"{module}.lora_B.weight": (64, 4)}
    a, b = adapter(tmp_path / "adapter", shapes).values()
    ggmlq.quantize_file(folder, tmp_path / "base.gguf", "f32")
    expected = float_tensors(tmp_path / "base.gguf")
    expected[f"{target}.weight"] += 2 * b @ a
    for base in (folder, tmp_path / "base.gguf"):
        assert_close(convert(base, lora=tmp_path / "adapter"), expected, 1e-6)
