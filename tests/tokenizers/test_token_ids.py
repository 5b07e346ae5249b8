"""llama.cpp's token ids against each tokenizer's own."""

import json

import pytest

from ggmlq.checkpoints.tokenizers.bpe import SPLIT_PATTERNS, byte_letters
from testkit.cache import download
from testkit.checkpoints import write_json
from testkit.libllama import token_ids
from testkit.oracles import MIXED_TEXT, bpe_tokenizer, corpus, llama_cpp_tokens
from testkit.vocabularies import copy_files, tekken, vocabulary_file

pytestmark = pytest.mark.peer

# Some of llama.cpp's patterns split words at combining marks, and its WordPiece neither drops
# those nor takes Hangul apart.
WITHOUT_MARKS = MIXED_TEXT.replace("हिन्दी", "")
FOR_BERT = WITHOUT_MARKS.replace("한국어", "")
DEEPSEEK_CJK = "[一-龥ࠀ-一가-퟿]+"
SPLITS = {
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[一-龥぀-ゟ゠-ヿ]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?"
        "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
    "deepseek-coder": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, None],
    "deepseek-llm": [
        "[\r\n]",
        r"\s?[A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿǄ-ʓʕ-ʯΆΈ-ΊΌΎ-ΡΣ-ϵϷ-ҁ]+",  # as far as the text needs
        "\\s?[!-/:-~！-／：-～‘-‟　-。]+",
        r"\s+$",
        DEEPSEEK_CJK,
        None,
    ],
    "dbrx": [SPLIT_PATTERNS["llama-bpe"]],
    "qwen2": [SPLIT_PATTERNS["qwen2"]],
    "llama-bpe": [  # as LFM2.5 has it
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]|\s+(?!\S)|\s"
    ],
    "tiny_aya": [r"\d{1,3}(?=(?:\d{3})*\b)", SPLIT_PATTERNS["gpt-4o"]],
}


def own_ids(folder, text):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer.encode(text).ids


@pytest.mark.parametrize("name", SPLITS)
def test_pre_tokenizers_of_several_steps(name, folder):
    from tokenizers import Regex
    from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

    how = ("removed", True) if name in ("dbrx", "qwen2") else ("isolated", False)
    steps = [Split(Regex(pattern), *how) if pattern else Digits(True) for pattern in SPLITS[name]]
    tokenizer = bpe_tokenizer(r"[^\n]+")  # its merges span words, so a wrong split shows
    tokenizer.pre_tokenizer = Sequence([*steps, ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    path, keys, _ = vocabulary_file(folder, 700, eos_token_id=1)
    # llama.cpp's deepseek-llm keeps digits together, which the real vocabulary never merges.
    text = "".join(c for c in MIXED_TEXT if name != "deepseek-llm" or not c.isdigit())
    assert (keys["pre"], llama_cpp_tokens(path, text)) == (name, tokenizer.encode(text).ids)


def test_tekken_with_groups_of_three_digits(folder):
    """Build 9222 does not know this one."""
    tokenizer = bpe_tokenizer(SPLIT_PATTERNS["tekken-num3"])
    tokenizer.save(str(folder / "tokenizer.json"))
    path, keys, _ = vocabulary_file(folder, 700, eos_token_id=1)
    text = f"{WITHOUT_MARKS} 1234567 and 12345"
    assert (keys["pre"], token_ids(path, text)) == ("tekken-num3", tokenizer.encode(text).ids)


def test_tekken(folder):
    tokenizer = bpe_tokenizer(SPLIT_PATTERNS["tekken"])
    byte_of = {letter: byte for byte, letter in byte_letters().items()}
    ranked = [bytes(map(byte_of.get, tokenizer.id_to_token(n))) for n in range(2, 700)]
    write_json(folder / "tekken.json", tekken(ranked, SPLIT_PATTERNS["tekken"], special_count=22))
    tokens = llama_cpp_tokens(vocabulary_file(folder, 720)[0], f"[INST]{WITHOUT_MARKS}")
    assert tokens == [1, 3, *(number + 20 for number in tokenizer.encode(WITHOUT_MARKS).ids)]


def _sentencepiece_bpe(normalizer, pre_tokenizer, special_tokens):
    from tokenizers import Tokenizer, models, processors, trainers

    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=special_tokens + byte_tokens, show_progress=False
    )
    tokenizer.train_from_iterator(corpus()[:-5], trainer)
    first = special_tokens[1]
    tokenizer.post_processor = processors.TemplateProcessing(f"{first} $A", None, [(first, 1)])
    document = json.loads(tokenizer.to_str())
    del document["added_tokens"][len(special_tokens) :]
    return document


@pytest.mark.parametrize("keeps_merges", [False, True])
def test_gemma_from_tokenizer_json_alone(keeps_merges, folder, monkeypatch):
    from tokenizers import normalizers, pre_tokenizers

    from ggmlq.checkpoints.family import Family
    from ggmlq.checkpoints.registry import FAMILIES
    from ggmlq.checkpoints.tokenizers.vocabulary import TokenizerQuirks

    class Tested(Family):
        tokenizer = TokenizerQuirks(keeps_merges=keeps_merges)

    monkeypatch.setitem(FAMILIES, "test", Tested())
    steps = normalizers.Replace(" ", "▁"), pre_tokenizers.Split(" ", "merged_with_previous")
    document = _sentencepiece_bpe(*steps, ["<unk>", "<bos>", "<eos>", "<|channel>"])
    write_json(folder / "tokenizer.json", document)
    path, keys, _ = vocabulary_file(folder, 700, model_type="test", eos_token_id=2)
    assert (keys["model"], keys["token_type"][3]) == (("llama", 3), ("gemma4", 4))[keeps_merges]
    text = f"{MIXED_TEXT}<|channel> more Ω"
    assert llama_cpp_tokens(path, text) == own_ids(folder, text)


def test_phi_3_strips_the_space_after_its_control_tokens(folder):
    from tokenizers import normalizers

    marking = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    special = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|user|>", "<|end|>"]
    document = _sentencepiece_bpe(marking, None, special)
    for token in document["added_tokens"][4:]:
        token["rstrip"] = True
    write_json(folder / "tokenizer.json", document)
    text = "<|user|>\nThe value<|end|>\n<|user|> of"
    assert llama_cpp_tokens(vocabulary_file(folder, 700)[0], text) == own_ids(folder, text)


@pytest.mark.parametrize(
    ("repository", "older_file", "rows", "text"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "vocab.txt", 30522, f"{FOR_BERT} [MASK] x"),
        ("google/flan-t5-small", "spiece.model", 32128, f"{MIXED_TEXT}<extra_id_0> x"),
        ("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model", 250002, f"{MIXED_TEXT} ﬁ①"),
    ],
    ids=["bert", "t5", "xlm-roberta"],
)
def test_real_vocabularies_from_either_file(repository, older_file, rows, text, tmp_path):
    source = download(repository, ["*.json", older_file])
    newer = copy_files(source, tmp_path / "newer", "tokenizer.json", "tokenizer_config.json")
    older = copy_files(source, tmp_path / "older", older_file, "tokenizer_config.json")
    path, keys, warnings = vocabulary_file(newer, rows)
    assert vocabulary_file(older, rows)[1:] == (keys, warnings) and not warnings
    assert token_ids(path, text) == own_ids(source, text)  # llama-tokenize adds no lone EOS
