"""Each kind of tokenizer file: what is written, what is refused, and what memory it takes."""

import copy
import json
import random
import tracemalloc

import pytest

import ggmlq
from ggmlq.containers.folder import Folder
from ggmlq.containers.input_file import InputFiles
from ggmlq.tokenizers import large_json
from ggmlq.tokenizers.pre_tokenizers import SPLIT_PATTERNS
from testkit.checkpoints import BYTE_LEVEL, write_json
from testkit.vocabularies import (
    BYTE_PIECES,
    added_token,
    sentencepiece_model,
    tekken,
    template,
    vocabulary_file,
)

from ..checkpoints.test_damaged_settings import ODD_VALUES, places

TEKKEN = tekken([b"a", b"b", b" ", b"ab", b" a", b" ab"], SPLIT_PATTERNS["tekken"])
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "play", "##ing", "##", "##\u2581play"]
WORDPIECE = {
    "added_tokens": [added_token(8, "Covid", False), added_token(9, "<e1>", False)],
    "normalizer": {"type": "BertNormalizer", "lowercase": True},
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
    "model": {"type": "WordPiece", "vocab": {text: n for n, text in enumerate(WORDS)}},
}
UNIGRAM = {
    "normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAAAAA="},
    "pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "always"},
    "post_processor": template("$A", "</s>"),
    "model": {"unk_id": 1, "vocab": [["</s>", 0], ["[?]", 0], ["\u2581a", -1.5]]},
}
UNIGRAM_PIECES = [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("a", 1), ("b" * 200, 1), ("<x>", 4)]


def test_tekken_gets_merges_and_its_special_tokens(folder):
    document = copy.deepcopy(TEKKEN)
    document["vocab"].append({"rank": 6, "token_bytes": "YmE="})  # past the vocabulary's size
    write_json(folder / "tekken.json", document)
    _, keys, warnings = vocabulary_file(folder, 30)
    assert keys["tokens"][2:4] + keys["tokens"][23:] == [
        "</s>", "[INST]", "<SPECIAL_23>", "a", "b", "Ġ", "ab", "Ġa", "Ġab",
    ]  # fmt: skip
    assert keys["merges"] == ["a b", "Ġ a", "Ġ ab", "Ġa b"]
    assert (keys["pre"], keys["add_bos_token"], keys["padding_token_id"]) == ("tekken", True, 11)
    assert keys["token_type"] == [3] * 24 + [1] * 6 and not warnings
    listed = [{"rank": n, "token_str": text} for n, text in enumerate(["</s>", "<s>"])]
    write_json(folder / "tekken.json", TEKKEN | {"special_tokens": listed})
    keys = vocabulary_file(folder, 30)[1]
    assert (keys["eos_token_id"], keys["tokens"][2]) == (0, "<SPECIAL_2>")


def test_wordpiece_marks_the_starts_of_words(folder):
    write_json(folder / "tokenizer.json", WORDPIECE)
    _, keys, warnings = vocabulary_file(folder, 11)
    marked = ["▁play", "ing", "▁##", "▁play ", "▁covid", "<e1>", "[PAD10]"]
    assert keys["tokens"] == WORDS[:4] + marked and not warnings
    roles = ("padding", "unknown", "bos", "eos", "seperator")
    assert [keys[f"{role}_token_id"] for role in roles] == [0, 1, 2, 3, 3]


def test_vocab_txt(folder):
    (folder / "vocab.txt").write_text("\n".join([*WORDS[:6], "\u2028", "play", ""]), "utf-8")
    write_json(folder / "tokenizer_config.json", {"do_lower_case": False})
    _, keys, [warning] = vocabulary_file(folder, 8)
    assert keys["tokens"][3:] == ["[SEP]", "[PAD4]", "ing", "▁\u2028", "▁play"]
    assert not keys["normalizer.lowercase"] and "keeps capitals" in warning
    (folder / "vocab.txt").write_text("[UNK]\n[SEP]\na\n")
    with pytest.raises(ggmlq.GgmlqError, match=r"no token like '\[CLS\]'"):
        vocabulary_file(folder, 8)


def test_unigram_from_tokenizer_json(folder):
    write_json(folder / "tokenizer.json", UNIGRAM)
    keys = vocabulary_file(folder, 4)[1]
    assert (keys["model"], keys["scores"]) == ("t5", [0, 0, -1.5, 0])
    assert (keys["token_type"], keys["unknown_token_id"]) == ([3, 2, 1, 5], 1)
    assert keys["precompiled_charsmap"] == [0] * 5 and keys["add_eos_token"]
    write_json(folder / "tokenizer.json", UNIGRAM | {"normalizer": {"type": "NFKC"}})
    assert "does not apply the normalizer" in vocabulary_file(folder, 4)[2][0]


def test_xlm_roberta_moves_every_piece_up(folder):
    (folder / "sentencepiece.bpe.model").write_bytes(sentencepiece_model(UNIGRAM_PIECES, True))
    keys = vocabulary_file(folder, 8)[1]
    assert keys["tokens"] == ["<s>", "<pad>", "</s>", "<unk>", "a", "b" * 200, "<x>", "<mask>"]
    assert (keys["scores"][3:6], keys["token_type"]) == ([0, -3, -4], [3, 3, 3, 2, 1, 1, 4, 3])
    assert keys["add_bos_token"] and keys["add_eos_token"] and keys["add_sep_token"]
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "CamembertTokenizer"})
    with pytest.raises(ggmlq.GgmlqError, match=r"add tokenizer\.json"):
        vocabulary_file(folder, 8)


def test_t5_counts_its_extra_tokens_down(folder):
    (folder / "spiece.model").write_bytes(sentencepiece_model(UNIGRAM_PIECES, True))
    write_json(folder / "tokenizer_config.json", {"extra_ids": 2})
    assert vocabulary_file(folder, 8)[1]["tokens"][6:] == ["<extra_id_1>", "<extra_id_0>"]


def test_gemmas_runs_of_spaces_are_written_as_spaces(folder):
    pieces = [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("▁▁", 4), ("▁a", 1), *BYTE_PIECES]
    for adds_space, expected in ((False, "  "), (True, "▁▁")):
        (folder / "tokenizer.model").write_bytes(sentencepiece_model(pieces, False, adds_space))
        assert vocabulary_file(folder, 261)[1]["tokens"][3:5] == [expected, "▁a"]


@pytest.mark.parametrize(
    ("name", "document"),
    [("tekken.json", TEKKEN), ("tokenizer.json", WORDPIECE), ("tokenizer.json", UNIGRAM)],
)
def test_no_value_causes_a_traceback(name, document, folder):
    chance = random.Random(0)
    for _ in range(80):
        damaged = copy.deepcopy(document)
        holder, key = chance.choice(list(places(damaged)))
        holder[key] = chance.choice(ODD_VALUES)
        write_json(folder / name, damaged)
        try:
            tokens = vocabulary_file(folder, 32)[1]["tokens"]
        except ggmlq.GgmlqError as refusal:
            assert str(refusal).isprintable()
        else:
            assert len(set(tokens)) == 32


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("part", [50, 333, 4000])
def test_a_file_read_in_parts_equals_the_whole(indent, part, folder, monkeypatch):
    monkeypatch.setattr(large_json, "_PART_CHARACTERS", part)
    monkeypatch.setattr(large_json, "_STREAMED_SIZES", range(1 << 30))
    chance = random.Random(part)
    words = ["".join(chance.choices('ab],}"\\: 🙂', k=chance.randrange(5))) for _ in range(900)]
    vocab = {word: number for number, word in enumerate(words)}
    merges = [chance.sample(words, 2) for _ in range(900)]
    document = {"n": 123456, "model": {"vocab": vocab, "merges": merges, "last": 1.5}, "z": [1]}
    (folder / "t.json").write_text(json.dumps(document, indent=indent, ensure_ascii=False), "utf-8")
    read = large_json.read_large_json(Folder(str(folder), InputFiles()), "t.json")
    model = read.section("model")
    merge_parts = list(large_json.batches(model, "merges", list))
    assert len(merge_parts) > 1 and [pair for part in merge_parts for pair in part] == merges
    vocab_parts = large_json.batches(model, "vocab", dict)
    assert {word: n for part in vocab_parts for word, n in part.items()} == vocab
    assert (read.get("n"), model.get("last"), read.get("z")) == (123456, 1.5, [1])


def test_a_large_file_takes_little_memory_and_its_faults_are_explained(folder):
    vocab = {f"🙂{number}": number for number in range(2000)}
    merges = [[f"a{number}", "b"] for number in range(60_000)]
    document = {"pre_tokenizer": BYTE_LEVEL, "model": {"vocab": vocab, "merges": merges}}
    text = json.dumps(document, indent=2, ensure_ascii=False)
    (folder / "tokenizer.json").write_text(text, "utf-8")
    expected = vocabulary_file(folder, 2000)[0].read_bytes()
    tracemalloc.start()
    try:
        large_json.read_large_json(Folder(str(folder), InputFiles()), "tokenizer.json")
        assert tracemalloc.get_traced_memory()[1] < len(text)
    finally:
        tracemalloc.stop()
    (folder / "tokenizer.json").write_text(text, "utf-16")
    assert vocabulary_file(folder, 2000)[0].read_bytes() == expected
    (folder / "tokenizer.json").write_text(text[:-50], "utf-8")
    with pytest.raises(ggmlq.GgmlqError, match="not valid JSON"):
        vocabulary_file(folder, 2000)
