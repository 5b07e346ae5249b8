"""Each kind of tokenizer file: what is written, and what is refused."""

import copy
import json
import random

import pytest

import ggmlq
from ggmlq.checkpoints.tokenizers.bpe import SPLIT_PATTERNS
from testkit.checkpoints import write_json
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
    write_json(folder / "tokenizer.json", UNIGRAM | {"normalizer": {"type": "NFC"}})
    assert vocabulary_file(folder, 4)[1]["normalizer.nfc"] and "normalizer.nfc" not in keys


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


def test_any_encoding_gives_the_same_file_and_a_cut_one_is_refused(folder):
    text = json.dumps(WORDPIECE, ensure_ascii=False)
    files = set()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (folder / "tokenizer.json").write_text(text, encoding)
        files.add(vocabulary_file(folder, 11)[0].read_bytes())
    assert len(files) == 1
    (folder / "tokenizer.json").write_text(text[:-5], "utf-8")
    with pytest.raises(ggmlq.GgmlqError, match="not valid JSON"):
        vocabulary_file(folder, 11)


@pytest.mark.parametrize(
    ("document", "normalizer"),
    [
        (UNIGRAM, {"type": "NFKC"}),
        (UNIGRAM, {"type": "Lowercase"}),
        (UNIGRAM, {"type": "Replace", "pattern": {"String": "-"}, "content": "▁"}),
        (WORDPIECE, {"type": "NFD"}),
    ],
)
def test_a_normalizer_that_llama_cpp_lacks_is_refused(document, normalizer, folder):
    write_json(folder / "tokenizer.json", document | {"normalizer": normalizer})
    with pytest.raises(ggmlq.GgmlqError, match=f"{normalizer['type']}.*apply it to each text"):
        vocabulary_file(folder, 11)


def test_a_sentencepiece_model_that_normalizes_needs_a_tokenizer_json_that_does_not(folder):
    model = sentencepiece_model([("<unk>", 2), ("<s>", 3), ("</s>", 3), *BYTE_PIECES])
    (folder / "tokenizer.model").write_bytes(model[:-1] + b"\1")  # it trims spaces
    with pytest.raises(ggmlq.GgmlqError, match="normalizes text"):
        vocabulary_file(folder, 259)
    write_json(folder / "tokenizer.json", {"normalizer": {"type": "Prepend", "prepend": "▁"}})
    assert vocabulary_file(folder, 259)[1]["add_space_prefix"]
    write_json(folder / "tokenizer.json", {"normalizer": {"type": "NFKC"}})
    with pytest.raises(ggmlq.GgmlqError, match="NFKC"):
        vocabulary_file(folder, 259)


def test_whole_chinese_words_are_refused_where_the_model_knows_any(folder):
    write_json(folder / "tokenizer_config.json", {"tokenize_chinese_chars": False})
    (folder / "vocab.txt").write_text("\n".join(WORDS[:6]), "utf-8")
    assert not vocabulary_file(folder, 7)[2]
    (folder / "vocab.txt").write_text("\n".join([*WORDS[:6], "日本"]), "utf-8")
    with pytest.raises(ggmlq.GgmlqError, match="tokenize_chinese_chars is false"):
        vocabulary_file(folder, 7)


CALL = {"id": "abcdefghi", "function": {"name": "f", "arguments": {"x": 1}}}
CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "A"},
    {"role": "assistant", "content": "B"},
    {"role": "user", "content": [{"type": "text", "text": "C"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "R", "tool_call_id": "abcdefghi"},
]
SYSTEM, TOOLS = "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]", "[AVAILABLE_TOOLS][1][/AVAILABLE_TOOLS]"
FIRST, LAST = "[INST]A[/INST]B</s>", "[INST]C[/INST][TOOL_CALLS]"
LISTED = '[{"name": "f", "arguments": {"x": 1}, "id": "abcdefghi"}]</s>[TOOL_RESULTS]'
RENDERED = {
    "v3": f"{FIRST}{TOOLS}[INST]S\n\nC[/INST][TOOL_CALLS]{LISTED}"
    '{"content": "R", "call_id": "abcdefghi"}',
    "v7": f"{SYSTEM}{FIRST}{TOOLS}{LAST}{LISTED}abcdefghi[TOOL_CONTENT]R",
    "v11": f"{SYSTEM}{FIRST}{TOOLS}{LAST}"
    'f[CALL_ID]abcdefghi[ARGS]{"x": 1}</s>[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]R',
    "v13": SYSTEM + TOOLS + FIRST + LAST + 'f[ARGS]{"x": 1}</s>[TOOL_RESULTS]R',
}


@pytest.mark.peer
@pytest.mark.parametrize("version", RENDERED)
def test_tekken_gets_the_chat_template_of_its_version(version, folder):
    import jinja2

    write_json(folder / "tekken.json", TEKKEN | {"config": TEKKEN["config"] | {"version": version}})
    source = vocabulary_file(folder, 30)[1]["tokenizer.chat_template"]
    text = jinja2.Template(source).render(
        messages=CHAT, tools=[1], bos_token="<s>", eos_token="</s>"
    )
    assert text == f"<s>{RENDERED[version]}[/TOOL_RESULTS]"


def test_a_later_tekken_needs_its_own_template(folder):
    config = TEKKEN["config"] | {"version": "v99", "pattern": SPLIT_PATTERNS["tekken-num3"]}
    write_json(folder / "tekken.json", TEKKEN | {"config": config})
    with pytest.raises(ggmlq.GgmlqError, match=r"chat_template\.jinja"):
        vocabulary_file(folder, 30)
    (folder / "chat_template.jinja").write_text("own")
    keys = vocabulary_file(folder, 30)[1]
    assert (keys["pre"], keys["tokenizer.chat_template"]) == ("tekken-num3", "own")


def as_transformers_restates_sentencepiece(model, kept_whole, *normalizers):
    def replace(pattern, content):
        return {"type": "Replace", "pattern": pattern, "content": content}

    steps = [replace({"Regex": pattern}, content) for pattern, content in normalizers]
    steps += [replace({"String": " "}, "\u2581"), replace({"Regex": "\\A\u2581"}, "\u2581\u2581")]
    split = {"type": "Split", "pattern": {"Regex": kept_whole}, "behavior": "Isolated"}
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Metaspace"}, split]},
        "model": model,
    }


@pytest.mark.parametrize("unigram", [False, True])
def test_steps_that_restate_sentencepiece_are_followed(unigram, folder):
    texts = ["<unk>", "<s>", "</s>", "a", "[DOC]", "x|y"]
    if unigram:
        model = {"unk_id": 0, "vocab": [[text, 0] for text in texts]}
        trims = [(r"\A +| +\z", ""), (" {2,}", " ")]
    else:
        vocab = {text: n for n, text in enumerate(texts + [text for text, _ in BYTE_PIECES])}
        model, trims = {"vocab": vocab, "merges": [], "byte_fallback": True}, []
    path = folder / "tokenizer.json"
    write_json(path, as_transformers_restates_sentencepiece(model, r"\[DOC\]|x\|y", *trims))
    keys = vocabulary_file(folder, 300)[1]
    assert (keys["token_type"][3:6], keys["add_space_prefix"]) == ([1, 4, 4], True)
    write_json(path, as_transformers_restates_sentencepiece(model, r"\[DOC\]|\d", *trims))
    with pytest.raises(ggmlq.GgmlqError, match="nothing like the step"):
        vocabulary_file(folder, 300)
