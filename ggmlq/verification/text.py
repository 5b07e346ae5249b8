"""Comparing how a file reads text with how the checkpoint's own tokenizer does."""

import json
import os
import shutil
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..checkpoints.tokenizers.sentencepiece import read_sentencepiece
from ..checkpoints.tokenizers.tokenizer import TOKENIZER_FILES
from ..errors import GgmlqError, quoted
from ..files.folder import Folder
from ..measuring.child import run_in_child
from ..model.model import LazyModel
from . import llama_cpp
from .llama_cpp import Tokenization
from .original import Original
from .report import Finding, shared_start, some_of
from .vocabulary import FRAMING, tokenizer_key

_SETTINGS_FILES = (
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt",
    "chat_template.jinja",
)  # fmt: skip
# The first names code. The second is the caller's choice in llama.cpp, and no key of a file.
_IGNORED_OPTIONS = ("auto_map", "split_special_tokens")
_NAMED_TEMPLATES = "additional_chat_templates"
# Pre-tokenizers differ in exactly these things.
SAMPLES = {
    "plain words": "The quick brown fox jumps over the lazy dog.",
    "contractions": "It's what we've said: DON'T, I'M sure they'd SHE'LL o'clock 'quoted' l'été",
    "capitals": "McDonald iPhone XMLHttpRequest camelCase snake_case ALLCAPS NaN",
    "numbers": "1 12 123 1234 1234567890 3.14159 1,000,000 2024-02-29 v1.2.3",
    "digits among letters": "x86_64 a  1 in 2000s",
    "spaces": "a  b   c    d\te\t\tf \t g" + " " * 17 + "h\u00a0i",
    "line ends": "one\ntwo\n\nthree \n four.\n\n\nfive:\r\nsix;\r\n\r\n\n    seven)\n/eight",
    "code": 'def f(a, *b):\n    return {"k": a[0]+=1e-5}  # a/b//c\n\tif (x->y!=z) {i++;}\n</p>',
    "punctuation": "Wait... what?! (really) [yes] -- «non» “so” — a.b.c $5 #tag @me 100% _x -y",
    "accents": "naïve café Ärger straße İstanbul Tiếng Việt żółć señor",
    "Cyrillic and Greek": "Привет, мир! Съешь ещё булок. Ελληνικά κείμενα",
    "Chinese and Japanese": "中文分词测试，第123个。日本語のテキストです。",  # noqa: RUF001
    "Arabic and Hebrew": "مرحبا بالعالم ١٢٣ שלום עולם",
    "Korean": "한국어 문장을 나눕니다",
    "Hindi and Thai": "हिन्दी भाषा में किताबें ภาษาไทยที่นี่",
    "emoji": "ok 🙂👍🏽 🇩🇪 ∑ → ½ ™",
    "decomposed accents": "cafe\u0301 A\u030angstro\u0308m",
    "spaces at the ends": "  indented, and trailing  ",
}
_AROUND_ADDED = "text around an added token"
_WORDPIECE_DIFFERS = ("Korean", "Hindi and Thai")


def load_tokenizer(transformers: Any, original: Original, scratch: str) -> Any:
    """Load the source's tokenizer from copies of its data files, so that no code is at hand."""
    folders = (*reversed(original.adapter_folders), original.folder)
    folder = next((f for f in folders if any(map(f.find, TOKENIZER_FILES))), original.folder)
    place = os.path.join(scratch, "tokenizer")
    os.makedirs(os.path.join(place, _NAMED_TEMPLATES))
    for name in (*TOKENIZER_FILES, *_SETTINGS_FILES, f"{_NAMED_TEMPLATES}/tool_use.jinja"):
        if folder.find(name):
            _copy(folder, name, os.path.join(place, name))
    # A class of transformers' may replace parts of tokenizer.json with its own idea of them.
    if folder.find("tokenizer.json") and not _overrules_first_space(folder):
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(place)
    else:
        tokenizer = _load_by_class(transformers, original.config.get("model_type"), folder, place)
    tokenizer.encode("".join(SAMPLES.values()))  # Some load, and fail only on an unknown word.
    if not tokenizer.chat_template:  # a multimodal model's processor may hold it
        tokenizer.chat_template = folder.settings("chat_template.json").get("chat_template")
    return tokenizer


def _load_by_class(transformers: Any, model_type: Any, folder: Folder, place: str) -> Any:
    known = model_type in transformers.CONFIG_MAPPING
    config = transformers.AutoConfig.for_model(model_type) if known else None
    load = partial(
        transformers.AutoTokenizer.from_pretrained, place, config=config, trust_remote_code=False
    )
    if folder.find("tokenizer.json") or not folder.find("tokenizer.model"):
        return load()
    model = read_sentencepiece(folder.open("tokenizer.model"))
    if model.is_unigram:
        return load()
    # Llama's class overlooks the model's first space and scores, and so splits indents otherwise.
    options = folder.settings("tokenizer_config.json")
    tokenizer = load(add_prefix_space=options.flag("add_prefix_space", model.adds_space))
    scores, backend = dict(zip(model.texts, model.scores, strict=True)), tokenizer.backend_tokenizer
    definition = json.loads(backend.to_str())
    definition["model"]["merges"].sort(key=lambda pair: -scores.get("".join(pair), 0))
    backend.model = backend.from_str(json.dumps(definition)).model
    return tokenizer


def _overrules_first_space(folder: Folder) -> bool:
    """Say whether Llama's class is told to add a space, or none, whatever tokenizer.json does."""
    options = folder.settings("tokenizer_config.json")
    return (
        str(options.get("tokenizer_class")).startswith("LlamaTokenizer")
        and options.get("add_prefix_space") is not None
        and folder.settings("tokenizer.json").section("model").flag("byte_fallback")
    )


def _copy(folder: Folder, name: str, path: str) -> None:
    if name.endswith(".model"):
        shutil.copyfile(str(folder.find(name)), path)
        return
    text = folder.text(name)
    if name == "tokenizer_config.json":
        options = folder.settings(name).values
        text = json.dumps({k: v for k, v in options.items() if k not in _IGNORED_OPTIONS})
    with open(path, "w", encoding="utf-8", newline="") as file:
        file.write(text)


def compare_tokens(
    tokenizer: Any, original: Original, file: LazyModel, path: str, *, generates: bool
) -> list[Finding]:
    """Compare token ids, start tokens and stop tokens with llama.cpp's for the file at `path`."""
    count = file.metadata["tokenizer.ggml.tokens"].array_head[1]
    # The embedding may end before the last added token.
    rows = max(count, len(tokenizer_key(original.model, "tokens", ())))
    added = {n: token for n, token in tokenizer.added_tokens_decoder.items() if n < rows}
    # Gemma lists its runs of spaces among these, spelled with a letter that no text uses for them.
    added = {n: token for n, token in added.items() if token.content.strip("\u2581")}
    samples = dict(SAMPLES)
    if added:
        samples[_AROUND_ADDED] = "one{0}two {0} three{0}\nfour".format(added[max(added)].content)
    eased = [unicodedata.normalize("NFC", text).strip() for text in samples.values()]
    texts = [*samples.values(), *eased, *(token.content for token in added.values())]
    lowercases = original.folder.settings("sentence_bert_config.json").flag("do_lower_case")

    def encode(text: str, framed: bool = False) -> list[int]:
        is_lowered = lowercases and text not in tokenizer.all_special_tokens
        return list(
            tokenizer.encode(text.lower() if is_lowered else text, add_special_tokens=framed)
        )

    got = run_in_child(partial(llama_cpp.tokenize, path, file.path, texts), file.path)
    ids = dict(zip(texts, got.plain, strict=True))
    wrong, excused, is_unigram = {}, [], tokenizer_key(file, "model") == "t5"
    for (name, text), easier in zip(samples.items(), eased, strict=True):
        if ids[text] == encode(text):
            continue
        # llama.cpp's Unigram has no byte tokens for unknown letters.
        pieces = tokenizer.convert_ids_to_tokens(encode(text)) if is_unigram else ()
        needs_bytes = any(piece.startswith("<0x") for piece in pieces)
        if needs_bytes or _is_llama_cpps_own(name, file, ids[easier] == encode(easier), added):
            excused.append(name)
        else:
            wrong[name] = ids[text], encode(text)
    findings = [_token_finding(wrong, len(samples) - len(excused), original, file)]
    if excused:
        detail = f"llama.cpp's kind of tokenizer has its own way with {', '.join(excused)}."
        findings.append(Finding("tokens", "unavoidable", detail))
    split = [t.content for n, t in added.items() if ids[t.content] not in ([n], encode(t.content))]
    if split:
        detail = (
            f"The added tokens {some_of(list(map(quoted, split)))} are not read as those tokens. "
            "The file lacks them, or types them as ordinary."
        )
        findings.append(Finding("tokens", "different", detail))
    findings.append(_compare_framing(got, encode(texts[0]), encode(texts[0], True), original, file))
    return [*findings, _compare_stops(got, tokenizer, original, file)] if generates else findings


def _is_llama_cpps_own(
    sample: str, file: LazyModel, is_right_if_eased: bool, added: dict[int, Any]
) -> bool:
    """Say whether every file would differ on this sample. docs/tokenizers.md lists these."""
    model = tokenizer_key(file, "model")
    is_sentencepiece = model in ("llama", "t5")
    if sample == "decomposed accents":
        return is_right_if_eased
    if sample == "spaces at the ends":
        return is_sentencepiece and is_right_if_eased
    if sample in ("numbers", "digits among letters"):
        return bool(tokenizer_key(file, "pre") == "tiny_aya")
    if sample == _AROUND_ADDED:
        return is_sentencepiece or added[max(added)].lstrip or added[max(added)].rstrip
    return model == "bert" and sample in _WORDPIECE_DIFFERS


def _spelled(numbers: Sequence[int], file: LazyModel) -> str:
    tokens = tokenizer_key(file, "tokens")
    names = (quoted(tokens[n]) if 0 <= n < len(tokens) else f"token {n}" for n in numbers)
    return " ".join(names) or "nothing"


def _first_difference(actual: list[int], expected: list[int], file: LazyModel) -> str:
    place = shared_start(actual, expected)
    ours, theirs = (_spelled(ids[place : place + 3], file) for ids in (actual, expected))
    return f"llama.cpp reads {ours} where the source reads {theirs}"


def _token_finding(
    wrong: dict[str, tuple[list[int], list[int]]], count: int, original: Original, file: LazyModel
) -> Finding:
    if not wrong:
        return Finding(
            "tokens", "same", f"{count} hard texts get the ids of the source's tokenizer."
        )
    cause = "The file's vocabulary, or a setting of its tokenizer, is wrong"
    if tokenizer_key(file, "model") == "gpt2":
        theirs, ours = (tokenizer_key(model, "pre") for model in (file, original.model))
        cause = f"The likely cause is its pre-tokenizer, {quoted(theirs or 'default')}"
        cause += f"; ggmlq writes {quoted(ours)}" if ours and ours != theirs else ""
    example = _first_difference(*next(iter(wrong.values())), file)
    detail = f"The ids differ for {some_of(list(wrong))}: {example}. {cause}."
    return Finding("tokens", "different", detail)


def _around(framed: list[int], plain: list[int]) -> tuple[list[int], list[int]]:
    """Return the tokens that were put before a text, and after it."""
    start = next((n for n in range(len(framed)) if framed[n : n + len(plain)] == plain), 0)
    return framed[:start], framed[start + len(plain) :]


def _compare_framing(
    got: Tokenization, plain: list[int], framed: list[int], original: Original, file: LazyModel
) -> Finding:
    def said(frame: tuple[list[int], list[int]]) -> str:
        return f"{_spelled(frame[0], file)} before a text and {_spelled(frame[1], file)} after it"

    actual, expected = _around(got.framed, got.plain[0]), _around(framed, plain)
    if actual == expected:
        return Finding("start tokens", "same", f"Both put {said(actual)}.")
    # DeepSeek's were trained with a BOS token that only tokenizer_config.json asks for.
    options = original.folder.settings("tokenizer_config.json")
    first = options.get("bos_token")
    first = first.get("content") if isinstance(first, dict) else first
    is_asked = options.get("add_bos_token") is True and _spelled(actual[0], file) == quoted(first)
    if is_asked and expected == ([], actual[1]):
        detail = f"The file puts {said(actual)}, as tokenizer_config.json asks."
        return Finding("start tokens", "same", detail)
    if tokenizer_key(file, "model") == "gemma4" and expected == ([], actual[1]):
        return Finding("start tokens", "unavoidable", "llama.cpp always adds Gemma 4's BOS token.")
    detail = (
        f"The file puts {said(actual)}, but the source {said(expected)}. See "
        f"tokenizer.ggml.{FRAMING[actual[0] == expected[0]]}, and that token's id."
    )
    return Finding("start tokens", "different", detail)


def _compare_stops(
    got: Tokenization, tokenizer: Any, original: Original, file: LazyModel
) -> Finding:
    try:
        stated = original.folder.settings("generation_config.json").get("eos_token_id")
    except GgmlqError as error:
        return Finding("stop tokens", "unchecked", str(error))
    for config in (original.config, original.config.section("text_config")):
        stated = config.get("eos_token_id") if stated is None else stated
    # A lone ordinary token is the default of the model's class, left from another vocabulary.
    if not isinstance(stated, list):
        stated = [stated] if stated in tokenizer.added_tokens_decoder else []
    stops = {n for n in (*stated, tokenizer.eos_token_id) if n is not None and n < len(tokenizer)}
    if missed := sorted(stops - got.stops):
        detail = (
            f"llama.cpp would not stop at {_spelled(missed, file)}, so answers would run on. See "
            "tokenizer.ggml.eos_token_id and eot_token_id."
        )
        return Finding("stop tokens", "different", detail)
    last = tokenizer_key(file, "eos_token_id")
    if (
        stops
        and last is not None
        and last not in stops
        and last != tokenizer_key(original.model, "eos_token_id")
    ):
        detail = f"The file ends a text at {_spelled([last], file)}, which the source does not."
        return Finding("stop tokens", "different", detail)
    detail = f"llama.cpp stops at {_spelled(sorted(stops), file)}, as the source does."
    return Finding("stop tokens", "same", detail if stops else "The source names none.")
