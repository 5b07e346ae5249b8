"""Bark's checkpoints become bark.cpp's bundle."""

import hashlib
import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import ggmlq
from testkit.checkpoints import edit_json, write_json
from testkit.torch_files import torch_save

# This is `digest` of what convert.py --use-f16 of bark.cpp 5d5be84 writes for `as_published`.
CONVERTERS_DIGEST = "ab5e5f53c091ad418d013b0360b4b487"
TOKENS = ["[PAD]", "[UNK]", "a", "##é", "\u2028", "\x85", "語"]
GPTS = {
    "semantic": {"num_layers": 2, "hidden_size": 32, "input_vocab_size": 40},
    "coarse_acoustics": {"num_layers": 1, "hidden_size": 64, "input_vocab_size": 30},
    "fine_acoustics": {"num_layers": 1, "hidden_size": 32, "input_vocab_size": 20},
}
CONFIG = {
    f"{module}_config": sizes | {"num_heads": 2, "block_size": 6, "output_vocab_size": 20}
    | {"bias": False}
    for module, sizes in GPTS.items()
} | {
    "model_type": "bark",
    "codec_config": {"audio_channels": 1, "hidden_size": 12, "num_filters": 4, "kernel_size": 7,
                     "residual_kernel_size": 3, "codebook_size": 1024, "sampling_rate": 24000,
                     "model_type": "encodec", "target_bandwidths": [6.0]},
}  # fmt: skip
CONFIG["fine_acoustics_config"] |= {"n_codes_total": 8, "n_codes_given": 1}
HEAD = "fine_acoustics.lm_heads.{}.weight"
EMBEDDING = "fine_acoustics.input_embeds_layers.{}.weight"
CONVOLUTION = "codec_model.decoder.layers.3.conv"


def gpt_shapes(module):
    width, is_fine = GPTS[module]["hidden_size"], module == "fine_acoustics"
    embedding = (GPTS[module]["input_vocab_size"], width)
    shapes = {"position_embeds_layer.weight": (6, width)}
    if is_fine:
        shapes |= {f"input_embeds_layers.{n}.weight": embedding for n in range(8)}
    else:
        shapes |= {"input_embeds_layer.weight": embedding, "lm_head.weight": (20, width)}
    norms = ["layernorm_final"]
    matrices = {"attn.att": (3, 1), "attn.out": (1, 1), "mlp.in": (4, 1), "mlp.out": (1, 4)}
    for n in range(GPTS[module]["num_layers"]):
        norms += [f"layers.{n}.layernorm_1", f"layers.{n}.layernorm_2"]
        for part, (rows, columns) in matrices.items():
            shapes[f"layers.{n}.{part}_proj.weight"] = (rows * width, columns * width)
        if not is_fine:
            shapes[f"layers.{n}.attn.bias"] = (1, 1, 6, 6)
    kinds = ("weight", "bias") if is_fine else ("weight",)
    shapes |= {f"{norm}.{kind}": (width,) for norm in norms for kind in kinds}
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def codec_shapes():
    encoder = {0: (4, 1, 7), 3: (8, 4, 4), 6: (16, 8, 8), 9: (32, 16, 10), 12: (64, 32, 16)}
    decoder = {3: (64, 32, 16), 6: (32, 16, 10), 9: (16, 8, 8), 12: (8, 4, 4)}
    shapes = {}
    for side, lstm, convolutions, blocks in (
        ("encoder", 13, encoder | {15: (12, 64, 7)}, {1: 4, 4: 8, 7: 16, 10: 32}),
        ("decoder", 1, decoder | {0: (64, 12, 7), 15: (1, 4, 7)}, {4: 32, 7: 16, 10: 8, 13: 4}),
    ):
        for n, width in blocks.items():
            convolutions[f"{n}.block.1"] = (width // 2, width, 3)
            convolutions[f"{n}.block.3"] = (width, width // 2, 1)
            convolutions[f"{n}.shortcut"] = (width, width, 1)
        for n, shape in convolutions.items():
            outputs = shape[side == "decoder" and n in decoder]
            parts = {"bias": (outputs,), "weight_g": (shape[0], 1, 1), "weight_v": shape}
            shapes |= {f"{side}.layers.{n}.conv.{part}": size for part, size in parts.items()}
        for part in ("ih_l0", "hh_l0", "ih_l1", "hh_l1"):
            shapes[f"{side}.layers.{lstm}.lstm.weight_{part}"] = (256, 64)
            shapes[f"{side}.layers.{lstm}.lstm.bias_{part}"] = (256,)
    table = (1024, 12)
    codebook = {"inited": (1,), "cluster_size": (1024,), "embed": table, "embed_avg": table}
    for n in range(8):
        shapes |= {f"quantizer.layers.{n}.codebook.{part}": size for part, size in codebook.items()}
    return {f"codec_model.{name}": shape for name, shape in shapes.items()}


def bark_tensors():
    """Returns weights that are exact in bfloat16, under the names that suno/bark has."""
    shapes = {name: shape for module in GPTS for name, shape in gpt_shapes(module).items()}
    tensors = {}
    for name, shape in (shapes | codec_shapes()).items():
        codes = np.frombuffer(hashlib.shake_128(name.encode()).digest(int(np.prod(shape))), "i1")
        values = (codes | 1).astype("f4").reshape(shape) / 256
        tensors[name] = np.tril(np.ones(shape, bool)) if name.endswith("attn.bias") else values
    return tensors | {HEAD.format(n): tensors[EMBEDDING.format(n + 1)] for n in range(7)}


def as_published(folder, tensors=None):
    """Writes a folder like suno/bark, which also has Suno's own checkpoints and some voices."""
    (folder / "speaker_embeddings").mkdir(parents=True, exist_ok=True)
    np.save(folder / "speaker_embeddings" / "en_speaker_0_fine_prompt.npy", np.zeros((8, 3)))
    write_json(folder / "speaker_embeddings_path.json", {"repo_or_path": "suno/bark"})
    for name in ("text.pt", "text_2.pt", "coarse.pt", "fine.pt"):
        torch_save({"model": {"lm_head.weight": np.ones((2, 32), "f4")}}, folder / name)
    torch_save(tensors or bark_tensors(), folder / "pytorch_model.bin")
    write_json(folder / "config.json", CONFIG)
    (folder / "vocab.txt").write_bytes("".join(f"{token}\n" for token in TOKENS).encode())
    return folder


def write_tokenizer(folder, added=("[PAD]",), **changes):
    model = {"type": "WordPiece", "vocab": {token: TOKENS.index(token) for token in sorted(TOKENS)}}
    document = {"model": model | changes, "added_tokens": [{"content": text} for text in added]}
    write_json(folder / "tokenizer.json", document)


def digest(path):
    """Covers all of a bundle but the order of its tensors, which bark.cpp ignores."""
    data = path.read_bytes()
    summed = hashlib.sha256(data[: 8 + sum(4 + len(token.encode()) for token in TOKENS)])
    with ggmlq.open_model(path) as model:
        summed.update(json.dumps(dict(model.metadata)).encode())
        for t in sorted(model.tensors, key=lambda t: (t.section, t.name)):
            summed.update(f"{t.section} {t.name} {t.shape or (1,)} {t.qtype.name}".encode())
            summed.update(t.read_raw().tobytes())
    return summed.hexdigest()[:32]


@pytest.fixture
def bark(folder):
    return as_published(folder)


@pytest.fixture
def bundle(tmp_path):
    def run(source, target="f16", name="bark.bin"):
        ggmlq.quantize_file(source, tmp_path / name, target, threads=1, force=True, strict=True)
        return tmp_path / name

    return run


@pytest.fixture
def refused(tmp_path, bundle):
    """Checks that a conversion is refused in these words, and that it writes nothing."""

    def run(words, source):
        with pytest.raises(ggmlq.GgmlqError, match=words):
            bundle(source, "q8_0")
        assert list(tmp_path.iterdir()) == [source]

    return run


def test_the_bundle_is_that_of_bark_cpps_converter(bark, bundle):
    assert digest(bundle(bark)) == CONVERTERS_DIGEST


@pytest.mark.parametrize(
    ("dtype", "left_out"),
    [("f4", map(HEAD.format, range(7))), (ml_dtypes.bfloat16, map(EMBEDDING.format, range(1, 8)))],
)
def test_a_checkpoint_that_was_saved_again_gives_the_same(folder, bundle, dtype, left_out):
    tensors = bark_tensors()
    for name in left_out:
        del tensors[name]
    for old, new in (("weight_g", "original0"), ("weight_v", "original1")):
        tensors = {k.replace(old, f"parametrizations.weight.{new}"): v for k, v in tensors.items()}
    folder.mkdir()
    save_file({name: x.astype(dtype) for name, x in tensors.items()}, folder / "model.safetensors")
    write_json(folder / "config.json", CONFIG)
    write_tokenizer(folder)
    assert digest(bundle(folder)) == CONVERTERS_DIGEST


def test_one_command_gives_what_two_do(bark, bundle):
    direct = bundle(bark, "q4_0")
    assert direct.read_bytes() == bundle(bundle(bark, name="f16.bin"), "q4_0", "2.bin").read_bytes()


def test_verifying_tells_the_three_models_apart(bark, bundle):
    def weights_outcomes(path):
        findings = ggmlq.verify_model(bark, path, threads=1).findings
        return [finding.outcome for finding in findings if finding.subject == "weights"]

    path, tensors, name = bundle(bark, "q8_0"), bark_tensors(), "coarse_acoustics.lm_head.weight"
    assert weights_outcomes(path) == ["same"]
    as_published(bark, tensors | {name: -tensors[name]})
    assert weights_outcomes(path) == ["different"]


@pytest.mark.parametrize("target", ["f32", "bf16", "q8_0"])
def test_the_codec_is_always_f16(bark, bundle, target):
    with ggmlq.open_model(bundle(bark, target)) as model:
        assert model.metadata["codec.ftype"] == 1
        for tensor in model.tensors:
            if tensor.section == "codec":
                assert tensor.qtype.name == ("F16" if "weight" in tensor.name else "F32")
        assert model.tensors["fine:model/lm_head/6"].qtype.name == target.upper()


def test_biases_and_untied_heads_are_kept(folder, bundle):
    tensors = bark_tensors()
    for name, values in list(tensors.items()):
        if name.startswith("coarse") and ("layernorm" in name or "_proj" in name):
            tensors[name.replace("weight", "bias")] = np.arange(len(values), dtype="f4")
    tensors[HEAD.format(0)] = -tensors[HEAD.format(0)]
    edit_config(as_published(folder, tensors), "coarse_acoustics", bias=None)
    with ggmlq.open_model(bundle(folder)) as model:
        assert [model.metadata[f"{gpt}.bias"] for gpt in ("text", "coarse", "fine")] == [0, 1, 1]
        assert model.tensors["coarse:model/h0/mlp/c_fc/b"].read().tolist() == list(range(256))
        assert np.array_equal(model.tensors["fine:model/lm_head/0"].read(), tensors[HEAD.format(0)])


def edit_config(folder, part, **changes):
    edit_json(folder / "config.json", **{f"{part}_config": CONFIG[f"{part}_config"] | changes})


@pytest.mark.parametrize(
    ("part", "changes", "words"),
    [
        ("fine_acoustics", {"bias": None}, "fine_acoustics_config.bias is true.*needs false"),
        ("codec", {"upsampling_ratios": [8, 5, 4, 4]}, "codec_config.upsampling_ratios"),
        ("codec", {"use_causal_conv": False}, "codec_config.use_causal_conv"),
        ("codec", {"num_filters": 8}, "gives shape.*codec_config.num_filters"),
        ("semantic", {"num_layers": 1}, "past the last layer: semantic_config.num_layers is 1"),
        ("semantic", {"bias": True}, "semantic.*bias' is missing"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(bark, refused, part, changes, words):
    edit_config(bark, part, **changes)
    refused(words, bark)


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        (f"{CONVOLUTION}.weight_g", None, "needs a weight_g"),
        (f"{CONVOLUTION}.weight_g", np.ones((1, 1, 16), "f4"), "does not fit"),
        (f"{CONVOLUTION}.weight_g", np.full((64, 1, 1), 1e9, "f4"), "layers.3.*too large"),
        (f"{CONVOLUTION}.weight_v", np.zeros((64, 32, 16), "f4"), "convtr.*is NaN"),
        ("codec_model.quantizer.layers.7.codebook.embed", None, "lacks the tensor.*layers.7"),
    ],
)
def test_a_damaged_codec_is_refused(folder, refused, name, values, words):
    tensors = {key: x for key, x in (bark_tensors() | {name: values}).items() if x is not None}
    refused(words, as_published(folder, tensors))


def test_a_tokenizer_that_bark_cpp_lacks_is_refused(bark, refused):
    write_json(bark / "added_tokens.json", {"[sneezes]": 7})
    refused("added token '.sneezes.'", bark)
    (bark / "vocab.txt").unlink()
    refused("vocab.txt is missing", bark)
    write_tokenizer(bark, added=["[sneezes]"])
    refused("added token '.sneezes.'", bark)
    write_tokenizer(bark, type="BPE")
    refused("WordPiece", bark)
    write_tokenizer(bark, vocab={"[PAD]": 0, "a": 2})
    refused("without gaps", bark)


@pytest.mark.peer
def test_what_transformers_saves_gives_the_same(bark, bundle, tmp_path):
    import transformers

    model, problems = transformers.BarkModel.from_pretrained(bark, output_loading_info=True)
    assert not any(problems.values())
    model.save_pretrained(tmp_path / "saved")
    write_tokenizer(tmp_path / "saved")
    assert digest(bundle(tmp_path / "saved")) == CONVERTERS_DIGEST


@pytest.mark.peer
def test_a_live_model_is_prepared_for_training(bark):
    import torch
    import transformers

    from ggmlq.training import prepare

    model, tokens = transformers.BarkModel.from_pretrained(bark), torch.arange(5)[None]
    before = model.semantic(tokens).logits
    prepare(model, "q8_0")
    assert 0 < (model.semantic(tokens).logits - before).norm() < before.norm() / 10
