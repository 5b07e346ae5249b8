"""Added tokens, roles, stop tokens and chat templates, as fine-tunes leave them."""

import pytest

import ggmlq
from testkit.checkpoints import BYTE_LEVEL, edit_json, write_json
from testkit.vocabularies import (
    BYTE_PIECES,
    added_token,
    sentencepiece_model,
    template,
    vocabulary_file,
)

LETTERS = "abcdefghijklmnopqrst"  # numbered from 0, so the added tokens start at 20
LLAMA_PIECES = [("<unk>", 2), ("<s>", 3), ("</s>", 3), *BYTE_PIECES]


def bpe(folder, *added, post_processor=BYTE_LEVEL, special=True, **options):
    tokenizer = {
        "added_tokens": [added_token(20 + n, text, special) for n, text in enumerate(added)],
        "pre_tokenizer": BYTE_LEVEL,
        "post_processor": post_processor,
        "model": {"vocab": {text: n for n, text in enumerate(LETTERS)}, "merges": []},
    }
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", {"eos_token": "<end>"} | options)
    return folder


def test_added_tokens_without_a_row_go_with_their_roles(folder):
    bpe(folder, "<end>", "<pad>", "<new>", pad_token="<pad>")
    _, keys, [warning] = vocabulary_file(folder, 21)
    assert keys["tokens"][-2:] == ["t", "<end>"] and not keys["add_bos_token"]
    assert [key for key in keys if key.endswith("_id")] == ["eos_token_id"]
    assert "'<pad>' (21), '<new>' (22)" in warning


@pytest.mark.parametrize(
    ("options", "config"),
    [
        ({"eos_token": "<new>"}, {}),
        ({"post_processor": template("<new>", "$A")}, {}),
        ({}, {"eos_token_id": [20, 21]}),
    ],
)
def test_a_token_without_a_row_cannot_begin_or_end_a_text(options, config, folder):
    with pytest.raises(ggmlq.GgmlqError, match=r"'<new>' begins or ends.*resize_token"):
        vocabulary_file(bpe(folder, "<end>", "<new>", **options), 21, **config)


def test_a_sentencepiece_models_added_token_without_a_row(folder):
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(LLAMA_PIECES))
    write_json(folder / "added_tokens.json", {"[PAD]": 259})
    _, keys, [warning] = vocabulary_file(folder, 259, pad_token_id=259)
    assert len(keys["tokens"]) == len(keys["scores"]) == 259 and "padding_token_id" not in keys
    assert "'[PAD]'" in warning


def test_ordinary_tokens_without_a_row_are_refused(folder):
    with pytest.raises(ggmlq.GgmlqError, match="up to number 20, and the embedding has 19 rows"):
        vocabulary_file(bpe(folder, "<end>"), 19)


def test_tokens_that_look_like_control_tokens_are_such(folder):
    control = ["<|x|>", "<\uff5cUser\uff5c>", "<unused7>", "<mask>", "<end>"]
    ordinary = ["<think>", "<|open", "  "]
    bpe(folder, *control, *ordinary, special=False, eos_token="<|x|>")
    assert vocabulary_file(folder, 28)[1]["token_type"][20:] == [3, 3, 3, 3, 4, 4, 4, 4]


@pytest.mark.parametrize(
    ("role", "post_processor", "is_added"),
    [
        ("eos", BYTE_LEVEL, False),
        ("eos", None, False),
        ("eos", template("<s>", "$A"), False),
        ("eos", template("$A", "<end>"), True),
        ("bos", BYTE_LEVEL, False),
        ("bos", {"type": "Sequence", "processors": [BYTE_LEVEL, template("<s>", "$A")]}, True),
    ],
)
def test_tokenizer_json_decides_what_is_added(role, post_processor, is_added, folder):
    key = f"add_{role}_token"
    for said in (True, False):
        bpe(folder, "<end>", "<s>", post_processor=post_processor, bos_token="<s>", **{key: said})
        _, keys, warnings = vocabulary_file(folder, 22)
        assert keys[key] == is_added
        assert [key in warning for warning in warnings] == [True] * (said != is_added)


@pytest.mark.parametrize("said", [True, False])
def test_deepseeks_bos_comes_from_its_tokenizers_class(said, folder):
    options = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": said}
    bpe(folder, "<end>", "<s>", bos_token="<s>", **options)
    _, keys, warnings = vocabulary_file(folder, 22)
    assert (keys["add_bos_token"], keys["add_eos_token"], warnings) == (said, False, ())


def test_a_token_that_has_no_name_is_not_added(folder):
    bpe(folder, "<end>", post_processor=None, add_bos_token=True)
    _, keys, [warning] = vocabulary_file(folder, 21)
    assert not keys["add_bos_token"] and "add_bos_token" in warning


def stops_of(keys):
    return [keys.get(f"{role}_token_id") for role in ("eos", "eot", "eom")]


def test_every_stop_token_is_kept_or_refused(folder):
    bpe(folder, "<end>", "<|im_end|>", "<turn>", "<tool>", "<extra>")
    _, keys, warnings = vocabulary_file(folder, 25, eos_token_id=[22, 20])
    assert stops_of(keys) == [20, 22, None] and not warnings
    generation = {"eos_token_id": [20, 21, 23, 5, 24, 99, 6], "stop_strings": ["<turn>"]}
    write_json(folder / "generation_config.json", generation)
    _, keys, warnings = vocabulary_file(folder, 25, eos_token_id=[22, 20])
    assert stops_of(keys) == [20, 23, 5] and not warnings  # llama.cpp knows <|im_end|> by its text
    assert [keys[f"fim_{role}_token_id"] for role in ("pad", "rep", "sep")] == [24, 6, 22]
    for change, words in (
        ({"eos_token_id": list(range(6))}, "no place left for the stop token 'f'"),
        ({"eos_token_id": "<end>"}, "eos_token_id must be"),
        ({"stop_strings": ["User:"]}, "would not stop at 'User:'"),
    ):
        write_json(folder / "generation_config.json", change)
        with pytest.raises(ggmlq.GgmlqError, match=words):
            vocabulary_file(folder, 25)


def test_stop_tokens_leave_the_roles_for_filling_in_code_alone(folder):
    bpe(folder, "<end>", "<|fim_prefix|>", "<|file_sep|>")
    keys = vocabulary_file(folder, 23, eos_token_id=[1, 2, 3, 22])[1]
    assert (keys["fim_sep_token_id"], keys["fim_pad_token_id"]) == (22, 3)
    with pytest.raises(ggmlq.GgmlqError, match="no place left"):
        vocabulary_file(folder, 23, eos_token_id=[1, 2, 3, 4])


@pytest.mark.parametrize("said", [True, False, None])
def test_spaces_before_punctuation_stay_unless_the_tokenizer_cleans_them(said, folder):
    bpe(folder, "<end>", clean_up_tokenization_spaces=said)
    assert vocabulary_file(folder, 21)[1]["clean_spaces"] is bool(said)


def test_suppressed_tokens(folder):
    bpe(folder, "<end>")
    write_json(folder / "generation_config.json", {"suppress_tokens": [3, 20, 21]})
    assert vocabulary_file(folder, 21)[1]["suppress_tokens"] == [3, 20]


@pytest.mark.parametrize("text", ["", "{", "[]", "version https://git-lfs.github.com/spec/v1"])
def test_a_damaged_generation_config_is_refused(text, folder):
    bpe(folder, "<end>")
    (folder / "generation_config.json").write_text(text)
    with pytest.raises(ggmlq.GgmlqError, match=r"generation_config\.json"):
        vocabulary_file(folder, 21)


def test_a_classs_default_eos_does_not_stop_at_a_letter(folder):
    bpe(folder, "<end>")
    write_json(folder / "generation_config.json", {"eos_token_id": 2, "_from_model_config": True})
    assert stops_of(vocabulary_file(folder, 21, eos_token_id=2)[1]) == [20, None, None]


def test_an_eos_that_the_template_displaces_still_stops(folder):
    bpe(folder, "<end>", "<sum>", post_processor=template("$A", "<sum>"))
    assert stops_of(vocabulary_file(folder, 22)[1]) == [21, 20, None]


def test_a_missing_eos_gets_a_stand_in_that_cuts_no_text_short(folder):
    bpe(folder, "<user>", "</s>", eos_token=None)
    assert vocabulary_file(folder, 23)[1]["eos_token_id"] == 21
    bpe(folder, "<user>", eos_token=None)
    keys = vocabulary_file(folder, 22)[1]
    assert keys["tokens"][keys["eos_token_id"]] == "[PAD21]" and not keys["add_eos_token"]
    with pytest.raises(ggmlq.GgmlqError, match=r"no eos_token.*token 11, 'l'"):
        vocabulary_file(folder, 21)
    write_json(folder / "generation_config.json", {"eos_token_id": 3})
    assert vocabulary_file(folder, 21)[1]["eos_token_id"] == 3


def test_sentencepieces_tokens_are_named_where_llama_cpp_would_guess_wrongly(folder):
    pieces = [("<pad>", 3), ("</s>", 3), ("<s>", 3), ("<unk>", 2), *BYTE_PIECES]
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(pieces))
    _, keys, warnings = vocabulary_file(folder, 260)
    assert [keys[f"{role}_token_id"] for role in ("eos", "bos", "unknown")] == [1, 2, 3]
    assert not warnings


def test_tokens_that_are_equal_up_to_a_nul_are_refused(folder):
    with pytest.raises(ggmlq.GgmlqError, match="'a' has two numbers"):
        vocabulary_file(bpe(folder, "<end>", "a\0b"), 22)


def test_named_templates_in_their_own_files(folder):
    listed = [{"name": "tool use", "template": "A"}, {"name": "rag", "template": "old"}]
    bpe(folder, "<end>", chat_template=listed)
    (folder / "chat_template.jinja").write_text("B")
    (folder / "additional_chat_templates").mkdir()
    for name, text in (("tool_use.jinja", "C"), ("rag.jinja", "D"), ("notes.txt", "E")):
        (folder / "additional_chat_templates" / name).write_text(text)
    keys = vocabulary_file(folder, 21)[1]
    names = keys["tokenizer.chat_templates"]
    kept = {name: keys[f"tokenizer.chat_template.{name}"] for name in names}
    assert kept == {"tool_use": "A", "rag": "D", "tool_use_": "C"}
    assert keys["tokenizer.chat_template"] == "B"


def test_a_post_processor_that_llama_cpp_cannot_follow(folder):
    bpe(folder, "<end>")
    for step in (template("<end>", "<end>", "$A"), {"type": "BertProcessing", "cls": ["x", 0]}):
        edit_json(folder / "tokenizer.json", post_processor=step)
        with pytest.raises(ggmlq.GgmlqError, match="known token"):
            vocabulary_file(folder, 21)
