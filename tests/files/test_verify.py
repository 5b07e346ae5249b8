"""`verify`: right files of any tool pass, and each kind of fault is found and explained."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import ggmlq
from ggmlq.checkpoints import registry
from ggmlq.checkpoints.families import gemma, llama
from ggmlq.checkpoints.tokenizers.bpe import SPLIT_PATTERNS
from ggmlq.measuring.child import run_in_child
from ggmlq.model import views
from ggmlq.source import SourceSpec
from ggmlq.verification import computation, oracle, original, probe
from ggmlq.verification.llama_cpp import tokenize
from ggmlq.verification.text import SAMPLES
from testkit import decoders, hybrids
from testkit.cache import download
from testkit.checkpoints import checkpoint, edit_json, write_json
from testkit.oracles import bpe_tokenizer, corpus, random_model
from testkit.peers import run
from testkit.real import real_file
from testkit.support import refused
from testkit.verifying import assert_converts, assert_verified
from testkit.vocabularies import vocabulary_file

MODEL, FILE = Path("model"), Path("file.gguf")
LAST = "blk.2.ffn_down.weight"
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "[{{ m.role }}] {{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
    "{{ eos_token }}{% endfor %}"
)


@pytest.fixture(autouse=True)
def _without_extras(request, monkeypatch):
    if not request.node.get_closest_marker("peer"):
        monkeypatch.setattr(original, "find_spec", lambda name: None)


def convert(target="f32", **options):
    ggmlq.quantize_file(MODEL, FILE, target, threads=1, force=True, **options)


def rewrite(change):
    """Lets `change` edit FILE's tensors, which it gets by name."""
    model = SourceSpec(str(FILE)).open()
    tensors = {tensor.name: tensor for tensor in model.tensors}
    change(tensors)
    named = [replace(tensor, name=name) for name, tensor in tensors.items()]
    probe.write_scratch_file(replace(model, tensors=named), "edited.gguf")
    model.close()
    shutil.move("edited.gguf", FILE)


def overwrite(name, data, at=0.5):
    with ggmlq.open_model(FILE) as model:
        stored = model.tensors[name].read_raw().tobytes()
    content = bytearray(FILE.read_bytes())
    start = content.index(stored) + int(at * len(stored))
    content[start : start + len(data)] = data
    FILE.write_bytes(content)


def faults(**options):
    """What differs, by subject."""
    report, found = ggmlq.verify_model(MODEL, FILE, threads=1, **options), {}
    for finding in report.findings:
        if finding.outcome == "different":
            found[finding.subject] = found.get(finding.subject, "") + finding.detail
    assert report.same == (not found)
    return found


def test_without_the_extras_it_says_what_was_not_checked(cli):
    checkpoint(MODEL)
    convert("q4_0")
    done = cli("verify model file.gguf")
    said = " ".join(done.out.split())
    assert done.status == 0 and "as far as could be checked" in said
    assert "pip install llama-cpp-python torch transformers" in said
    report = ggmlq.verify_model(MODEL, FILE)
    assert report.same and not report.complete and report.wiring_error is None
    assert report.subjects("same") == ["weights", "vocabulary", "settings"]
    assert report.subjects("unchecked") == ["tokens", "computation"]
    printed = json.loads(cli("verify model file.gguf --json").out)
    assert printed | {"seconds": 0} == report.to_dict() | {"seconds": 0}

    overwrite(LAST, bytes(200))
    done = cli("verify model file.gguf --json")
    assert done.status == 1 and not json.loads(done.out)["same"] and "weights" in done.err


def test_the_arguments_are_a_checkpoint_and_a_file():
    checkpoint(MODEL)
    convert()
    with refused("not a GGUF file", "checkpoint first"):
        ggmlq.verify_model(FILE, MODEL)
    with refused("already converted", "compare"):
        ggmlq.verify_model(FILE, FILE)
    with refused("tokens"):
        ggmlq.verify_model(MODEL, FILE, tokens=1)


def wide_checkpoint():
    """Its rows hold a block of any type, and have heavy tails, as trained ones do."""
    tensors, rng = checkpoint(MODEL, hidden_size=256, num_hidden_layers=1), np.random.default_rng(0)
    sizes = json.loads((MODEL / "config.json").read_text())
    keys = 256 * sizes.get("num_key_value_heads", 4) // sizes["num_attention_heads"]
    edit_json(MODEL / "config.json", intermediate_size=256)
    rows = {"k_proj": keys, "v_proj": keys, "embed_tokens": sizes["vocab_size"]}
    rows["lm_head"] = sizes["vocab_size"]
    wide = {}
    for name, values in tensors.items():
        if ".layers." not in name or ".0." in name:
            shape = (rows.get(name.split(".")[-2], 256), 256)[2 - values.ndim :]
            wide[name] = 0.02 * rng.standard_t(4, shape).astype(np.float32)
    save_file(wide, MODEL / "model.safetensors")


@pytest.mark.parametrize(
    "target", ["bf16", "f16", "q8_0", "q6_k", "q4_k_m", "mxfp4", "q2_k", "iq2_xxs", "iq1_s", "4bpw"]
)
def test_any_type_passes(target):
    wide_checkpoint()
    convert(target, allow_estimated_importance=True, effort="fast")
    assert not faults()


def test_a_file_may_have_gone_through_sixteen_bits():
    checkpoint(MODEL)
    ggmlq.quantize_file(MODEL, "half.gguf", "bf16")
    ggmlq.quantize_file("half.gguf", FILE, "f16")
    assert not faults()


@pytest.mark.parametrize("target", ["f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("data", [bytes(256), b"\xff" * 64, b"\x55" * 128])
def test_a_damaged_tensor_in_a_late_layer(target, data):
    checkpoint(MODEL)
    convert(target, pure=True)
    overwrite(LAST, data)
    found = faults()
    assert list(found) == ["weights"] and LAST in found["weights"] and "damaged" in found["weights"]


def test_rows_of_zeros_in_a_type_that_may_err_by_as_much():
    wide_checkpoint()
    convert("iq1_s", pure=True, allow_estimated_importance=True, effort="fast")
    overwrite("blk.0.ffn_up.weight", bytes(8 * 50))
    assert "from row 128 on. The file is damaged" in faults()["weights"]


def scaled(tensors):
    tensors[LAST] = views.scaled(tensors[LAST], 1.1)


def unpermuted(tensors):
    for name in [name for name in tensors if "attn_q" in name or "attn_k" in name]:
        heads = tensors[name].shape[0] // 16
        tensors[name] = views.rotary_order(tensors[name], heads, undo=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop(LAST), f"lacks {LAST}"),
        (
            lambda t: t.update({"blk.2.ffn_down.bias": t["output_norm.weight"]}),
            "has blk.2.ffn_down",
        ),
        (lambda t: t.update({LAST: t["blk.1.ffn_down.weight"]}), "another model"),
        (lambda t: t.update({LAST: views.sliced(t[LAST], 0, 8)}), "has shape (8,"),
        (scaled, "1.1 times"),
        (unpermuted, "rows of Q and K"),
    ],
)
def test_other_tensors(change, words):
    checkpoint(MODEL)
    convert("q8_0")
    rewrite(change)
    assert words in faults()["weights"]


def test_layouts_that_llama_cpp_takes_as_well():
    def change(tensors):
        tensors["output.weight"] = tensors["token_embd.weight"]
        parts = [tensors.pop(f"blk.1.attn_{x}.weight") for x in "qkv"]
        tensors["blk.1.attn_qkv.weight"] = views.stacked(parts)

    checkpoint(MODEL, change=lambda t: t.pop("lm_head.weight", None), tie_word_embeddings=True)
    convert("q8_0")
    rewrite(change)
    assert not faults()


@pytest.mark.parametrize(
    ("target", "part", "change"), [("q8_0", "_proj", 0.03), ("q4_0", "norm", 0.01)]
)
def test_a_fine_tune_is_another_model(target, part, change):
    tensors, rng = checkpoint(MODEL), np.random.default_rng(1)
    convert(target)
    for name in [name for name in tensors if part in name]:
        tensors[name] *= 1 + change * rng.standard_normal(tensors[name].shape, np.float32)
    save_file(tensors, MODEL / "model.safetensors")
    assert "fine-tune" in faults()["weights"]


def test_a_missing_norm_offset():
    def change(tensors):
        for name in [name for name in tensors if "norm" in name]:
            tensors[name] = views.constant(name, tensors[name].read_floats() - 1)

    decoders.save(MODEL, *decoders.build("gemma2"))
    convert("q8_0")
    rewrite(change)
    assert "shifted by -1" in faults()["weights"]


@pytest.mark.parametrize(
    ("options", "subject"),
    [
        ({"override_kv": {"llama.rope.freq_base": 500.0}}, "settings"),
        ({"override_kv": {"llama.rope.scaling.factor": 2.0}}, "settings"),
        ({"override_kv": {"tokenizer.ggml.pre": "qwen2"}}, "tokens"),
        ({"override_kv": {"tokenizer.chat_template": "other"}}, "chat template"),
        ({"prune_layers": [2]}, "settings"),
    ],
)
def test_wrong_keys_show_without_the_extras(options, subject):
    checkpoint(MODEL)
    write_json(MODEL / "tokenizer_config.json", {"chat_template": TEMPLATE})
    convert(**options)
    assert subject in faults()


def test_another_vocabulary():
    checkpoint(MODEL)
    convert()
    path = MODEL / "tokenizer.json"
    path.write_text(path.read_text().replace('"a": 0, "b": 1', '"a": 1, "b": 0'))
    assert "Token 0 is 'a', not 'b'" in faults()["vocabulary"]


def test_an_unknown_familys_tensors_are_paired_by_their_values():
    checkpoint(MODEL)
    convert("q8_0")
    edit_json(MODEL / "config.json", model_type="future")
    report = ggmlq.verify_model(MODEL, FILE)
    assert report.same and report.subjects("same") == ["weights"]
    assert report.subjects("unchecked") == ["conversion", "tokens", "computation"]
    rewrite(lambda tensors: tensors.update({LAST: tensors["blk.1.ffn_down.weight"]}))
    assert LAST in faults()["weights"]
    rewrite(lambda tensors: tensors.pop(LAST))
    assert f"lacks {LAST}" in faults()["weights"]


# The rest run llama.cpp and transformers.


def chat_model(model_type="llama", **settings):
    random_model(MODEL, model_type, **settings)
    options = {"chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": "</s>"}
    write_json(MODEL / "tokenizer_config.json", options)


@pytest.mark.peer
def test_wiring_is_told_from_quantization(capfd):
    chat_model()
    capfd.readouterr()
    convert("q4_0")
    report = ggmlq.verify_model(MODEL, FILE, threads=1)
    assert capfd.readouterr() == ("", "")
    assert report.same and report.complete and "chat template" in report.subjects("same")
    assert report.wiring_error < 1e-5 and report.stored_error > 0.05


@pytest.mark.peer
@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("llama.rope.freq_base", 11000.0, {"settings": "freq_base", "computation": "rotary"}),
        ("tokenizer.ggml.pre", "llama-bpe", {"tokens": "pre-tokenizer, 'llama-bpe'"}),
        ("tokenizer.ggml.add_bos_token", True, {"start tokens": "add_bos_token"}),
        ("tokenizer.ggml.eos_token_id", 0, {"stop tokens": "", "chat template": "'"}),
        ("tokenizer.chat_template", TEMPLATE.replace("m.tool_calls |", "m.role |"),
         {"chat template": "a tool call"}),
        ("tokenizer.chat_template", "{# the same #}" + TEMPLATE, {}),
    ],
)  # fmt: skip
def test_a_wrong_key(key, value, expected):
    chat_model()
    convert("q4_0", override_kv={key: value})
    found = faults()
    assert found.keys() == expected.keys()
    assert all(words in found[subject] for subject, words in expected.items()), found


@pytest.mark.peer
def test_a_template_that_writes_the_date():
    """Those of Llama 3.2 and gpt-oss do."""
    dated = "{{ strftime_now('%d %b %Y, %H:%M') }}" + TEMPLATE
    chat_model()
    edit_json(MODEL / "tokenizer_config.json", chat_template=dated)
    assert "chat template" in assert_converts(MODEL, tokens=64).subjects("same")
    convert(override_kv={"tokenizer.chat_template": dated.replace("[", "<")})
    assert list(faults(tokens=64)) == ["chat template"]


class Unpermuted(llama.Llama):
    @property
    def table(self):
        return llama.llama_table(reorder=False)


class WithoutOffset(gemma.Gemma2):
    def finish(self, model, checkpoint):
        def lowered(tensor):
            return views.constant(tensor.name, tensor.read_floats() - 1)

        tensors = [lowered(t) if "ffn_norm" in t.name else t for t in model.tensors]
        return super().finish(replace(model, tensors=tensors), checkpoint)


@pytest.mark.peer
@pytest.mark.parametrize(("name", "family"), [("llama", Unpermuted), ("gemma2", WithoutOffset)])
def test_a_mistake_of_ggmlqs_own_fails_verifying_and_stops_a_release(name, family, monkeypatch):
    chat_model(name, head_dim=16, query_pre_attn_scalar=16)
    monkeypatch.setitem(registry.FAMILIES, name, family())
    convert("q4_0")
    assert list(faults()) == ["computation"]
    monkeypatch.setattr("ggmlq.release.measurements.run_calibration", None)
    with refused("is not that model", "differ from transformers'"):
        ggmlq.release_model(MODEL, "out", "q8_0", threads=1)
    assert not list(Path("out").glob("*.gguf"))


@pytest.mark.peer
def test_the_card_says_what_was_verified(monkeypatch):
    def card(folder, source=MODEL, **options):
        ggmlq.release_model(source, folder, "q8_0", tokens=64, threads=1, **options)
        return Path(folder, "README.md").read_text()

    chat_model(num_hidden_layers=3)
    changed = {"prune_layers": [1], "override_kv": {"llama.rope.freq_base": 500.0}}
    text = card("out", **changed)
    assert "stop tokens, rendered chats and the results of the first layers." in text
    assert "set afterwards was not verified" in text
    with monkeypatch.context() as patch:
        patch.setattr("ggmlq.release.steps.verified", None)
        assert card("out", **changed) == text
    convert()
    assert "not verified against" in card("from-gguf", FILE)
    monkeypatch.setattr(original, "find_spec", lambda name: None if name == "torch" else name)
    assert "Not verified: the results of the first layers." in card("no-torch")


@pytest.mark.peer
@pytest.mark.parametrize(
    ("case", "changes", "layers"),
    [
        ("gemma3", {"num_hidden_layers": 8}, "6 of 8"),
        ("gemma4-e", {"num_hidden_layers": 8, "num_kv_shared_layers": 4,
                      "layer_types": [decoders.SLIDING, decoders.FULL] * 4}, "6 of 8"),
        ("qwen3_5", {"num_hidden_layers": 8}, "4 of 8"),
        ("smollm3", {}, "4 of 5"),
    ],
)  # fmt: skip
def test_a_large_model_runs_one_layer_of_each_kind(case, changes, layers, monkeypatch):
    monkeypatch.setattr(probe, "_FEW_WEIGHTS", 0)
    monkeypatch.setattr(probe, "_MOST_TOKENS", 100)
    decoders.save(MODEL, *decoders.build(case, **changes))
    bpe_tokenizer().save(str(MODEL / "tokenizer.json"))
    assert f"first {layers} layers" in assert_converts(MODEL, 5e-3, tokens=64).findings[-1].detail


@pytest.mark.peer
def test_a_huge_mixture_runs_some_of_its_experts_from_the_disk(monkeypatch):
    for name in ("_FEW_WEIGHTS", "_MANY_WEIGHTS"):
        monkeypatch.setattr(probe, name, 0)
    monkeypatch.setattr(oracle, "_MOST_IN_MEMORY", 0)
    sizes = {"num_hidden_layers": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 32}
    sizes |= {"n_routed_experts": 16, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2}
    chat_model("glm4_moe", head_dim=32, **sizes)
    detail = assert_converts(MODEL, tokens=64).findings[-1].detail
    assert "first 2 of 4 layers, with 8 experts in each" in detail
    monkeypatch.setattr(computation, "_MOST_BYTES", 1000)
    report = ggmlq.verify_model(MODEL, MODEL / "f32.gguf", threads=1)
    assert report.same and report.subjects("unchecked") == ["computation"]


@pytest.mark.peer
@pytest.mark.parametrize("case", ["granite-h-moe", "lfm2_moe", "nemotron_h-moe", "qwen3_next"])
def test_a_hybrid_runs_with_twice_the_experts_that_a_token_uses(case, monkeypatch):
    monkeypatch.setattr(probe, "_MANY_WEIGHTS", 0)
    hybrids.checkpoint(MODEL, case, num_experts_per_tok=1)
    bpe_tokenizer().save(str(MODEL / "tokenizer.json"))
    assert "with 2 experts in each" in assert_converts(MODEL, tokens=64).findings[-1].detail


@pytest.mark.peer
def test_a_family_that_ggmlq_does_not_convert(monkeypatch):
    chat_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32,
               norm_topk_prob=True)  # fmt: skip
    convert("q4_0")
    ggmlq.quantize_file(MODEL, "wrong.gguf", "q4_0", override_kv={"qwen3moe.rope.freq_base": 9e3})
    monkeypatch.delitem(registry.FAMILIES, "qwen3_moe")
    assert_verified(MODEL, FILE, unchecked=["conversion"])
    assert ggmlq.verify_model(MODEL, "wrong.gguf").subjects("different") == ["computation"]


@pytest.mark.peer
def test_a_repositorys_own_code_is_never_run():
    chat_model()
    convert()
    (MODEL / "own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    classes = {
        "AutoConfig": "own.A",
        "AutoModelForCausalLM": "own.B",
        "AutoTokenizer": ["own.C"] * 2,
    }
    edit_json(MODEL / "config.json", auto_map=classes, model_type="own")
    edit_json(MODEL / "tokenizer_config.json", auto_map=classes, tokenizer_class="C")
    report = ggmlq.verify_model(MODEL, FILE, threads=1)
    assert report.same and report.subjects("unchecked") == ["conversion", "computation"]
    assert not Path("ran").exists()


@pytest.mark.peer
def test_a_file_that_llama_cpp_does_not_load():
    chat_model()
    convert(override_kv={"llama.feed_forward_length": 7})
    assert "cannot load" in faults()["computation"]


@pytest.mark.peer
def test_the_hard_texts_tell_the_pre_tokenizers_apart():
    from tokenizers import Regex, pre_tokenizers

    def split(pattern):
        splitter = pre_tokenizers.Split(Regex(pattern), "isolated")
        return str([splitter.pre_tokenize_str(text) for text in SAMPLES.values()])

    patterns = set(SPLIT_PATTERNS.values())
    assert len(set(map(split, patterns))) == len(patterns)


@pytest.mark.peer
@pytest.mark.parametrize("name", SPLIT_PATTERNS)
def test_a_right_pre_tokenizer_gives_no_false_alarm(name):
    """The merges join all that the pre-tokenizer lets them, so any other split would show."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["</s>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(SAMPLES.values(), trainer)
    tokenizer.pre_tokenizer = bpe_tokenizer(SPLIT_PATTERNS[name]).pre_tokenizer
    MODEL.mkdir()
    tokenizer.save(str(MODEL / "tokenizer.json"))
    path = vocabulary_file(MODEL, tokenizer.get_vocab_size(), eos_token_id=0)[0]
    texts = list(SAMPLES.values())
    actual = run_in_child(partial(tokenize, str(path), name, texts), name).plain
    assert [x for x, ids in zip(texts, actual, strict=True) if ids != tokenizer.encode(x).ids] == []


@pytest.mark.peer
def test_a_difference_that_no_file_could_avoid_is_no_failure():
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

    chat_model()
    tokenizer = Tokenizer(models.BPE())
    patterns = r"\d{1,3}(?=(?:\d{3})*\b)", SPLIT_PATTERNS["gpt-4o"]  # Tiny Aya's
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=720, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet
    )
    tokenizer.train_from_iterator([SAMPLES["digits among letters"], *corpus()[:20]], trainer)
    tokenizer.save(str(MODEL / "tokenizer.json"))
    [own] = (f for f in assert_converts(MODEL, tokens=64).findings if f.outcome == "unavoidable")
    assert "digits among letters, decomposed accents" in own.detail


def sentencepiece_model():
    import sentencepiece

    chat_model()
    (MODEL / "tokenizer.json").unlink()
    edit_json(MODEL / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    for name in ("config.json", "generation_config.json"):
        edit_json(MODEL / name, bos_token_id=1, eos_token_id=2)
    with open(MODEL / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(corpus()), model_writer=file, model_type="bpe", vocab_size=700,
            byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False,
            num_threads=1, minloglevel=2,
        )  # fmt: skip


@pytest.mark.peer
def test_a_sentencepiece_model_alone():
    sentencepiece_model()
    assert_converts(MODEL, tokens=64)


@pytest.mark.peer
def test_a_sentencepiece_models_own_scores_and_first_space_hold():
    """Llama 2's scores are not in the order of its tokens, and Yi's model adds no space."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    sentencepiece_model()
    model = ModelProto.FromString((MODEL / "tokenizer.model").read_bytes())
    model.normalizer_spec.add_dummy_prefix = False
    for piece in model.pieces:
        piece.score = -piece.score
    (MODEL / "tokenizer.model").write_bytes(model.SerializeToString())
    assert_converts(MODEL, tokens=64)


@pytest.mark.peer
def test_the_tokenizers_config_may_turn_off_the_first_space():
    """Yi 1.5's does, while its tokenizer.json adds one."""
    import transformers

    sentencepiece_model()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL).backend_tokenizer
    tokenizer.save(str(MODEL / "tokenizer.json"))
    edit_json(MODEL / "tokenizer_config.json", add_prefix_space=False)
    assert_converts(MODEL, tokens=64)
    convert(override_kv={"tokenizer.ggml.add_space_prefix": True})
    assert list(faults(tokens=64)) == ["tokens"]


@pytest.mark.peer
def test_special_tokens_are_read_whole_whatever_the_tokenizers_default():
    chat_model()
    edit_json(MODEL / "tokenizer_config.json", split_special_tokens=True)
    assert_converts(MODEL, tokens=64)


@pytest.mark.peer
def test_smollm2_as_llama_quantize_makes_it():
    run("llama-quantize", real_file("smollm2-bf16.gguf"), FILE, "q4_k_m", 1)
    assert_verified(download("HuggingFaceTB/SmolLM2-135M-Instruct"), FILE, tokens=256)
    FILE.unlink()


@pytest.mark.peer
def test_a_real_embedder():
    folder = download("sentence-transformers/all-MiniLM-L6-v2", ["*.json", "model.safetensors"])
    ggmlq.quantize_file(folder, FILE, "q8_0", threads=1)
    assert_verified(folder, FILE, 1e-2, tokens=128)
