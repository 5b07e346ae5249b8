"""The texts that a model is run on: reading them, and cutting them into chunks of tokens."""

import codecs
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import BadValueError, printable
from .runner import Runner, Tokens

MOST_BYTES = 1 << 30
_CHARACTERS_PER_TOKEN = 16  # more than any usual text takes
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


@dataclass(frozen=True)
class Text:
    name: str
    content: str
    guessed_encoding: str | None = None


def read_text_file(path: str) -> Text:
    """Unicode in any form, or an older encoding; with any line endings."""
    with open(path, "rb") as file:
        data = file.read(min(os.fstat(file.fileno()).st_size or MOST_BYTES, MOST_BYTES) + 1)
    if len(data) > MOST_BYTES:
        raise BadValueError(f"{printable(path)} is over 1 GiB; give a part of it.")
    content, guess = _decode(data)
    start = content[: 1 << 16] if content else ""
    if content is None or len(_CONTROLS.findall(start)) > len(start) // 100:
        raise BadValueError(f"{printable(path)} is not text; give plain text, best in UTF-8.")
    if not content.strip("\ufeff \t\r\n"):
        raise BadValueError(f"{printable(path)} is too short: it has no text.")
    return Text(path, content.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), guess)


def _decode(data: bytes) -> tuple[str | None, str | None]:
    """The text, and the encoding if that had to be guessed."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace"), None
    if wide := _wide_encoding(data[: 1 << 16]):
        return data.decode(wide, "replace"), None
    content = data.decode("utf-8", "replace")
    # A few broken characters, as where a file was cut, do not make it another encoding.
    broken = content.count("\ufffd") - data.count("\ufffd".encode())
    beyond_ascii = len(content) - len(content.encode("ascii", "ignore"))
    if broken <= beyond_ascii // 20:
        return content, None
    guess = _older_encoding(data[: 1 << 20], mostly_ascii=beyond_ascii < len(content) // 10)
    return (data.decode(guess, "replace"), guess) if guess else (None, None)


def _wide_encoding(start: bytes) -> str | None:
    """Without a mark, UTF-16 and UTF-32 show in how their spaces and newlines are stored."""
    if b"\0" not in start:
        return None
    for encoding, dtype in (
        ("utf-32-le", "<u4"),
        ("utf-32-be", ">u4"),
        ("utf-16-le", "<u2"),
        ("utf-16-be", ">u2"),
    ):
        units = np.frombuffer(start, dtype, len(start) // np.dtype(dtype).itemsize)
        blanks = np.count_nonzero((units == 32) | (units == 10))
        # In a narrow text with stray NULs, most spaces lie outside such units.
        enough = blanks > max(len(units) // 200, start.count(b" ") // 4)
        if enough and units.all() and units.max(initial=0) < 0x110000:
            return encoding
    return None


def _older_encoding(start: bytes, mostly_ascii: bool) -> str | None:
    """Detectors often mistake Western text with a few accents, so that is not left to one."""
    if mostly_ascii:
        return "cp1252"
    try:
        from charset_normalizer import from_bytes
    except ImportError:
        return None
    best = from_bytes(start).best()
    return best.encoding if best else None


def python_manual(half: int) -> Text:
    """For models that cannot write: one of two halves of the manual that Python comes with."""
    from pydoc_data.topics import topics

    blocks = (block for topic in topics.values() for block in re.split(r"\n\s*\n", topic))
    paragraphs = dict.fromkeys(" ".join(block.split()) for block in blocks if len(block) > 150)
    return Text("the Python manual", "\n\n".join(list(paragraphs)[half::2]))


def cut_into_chunks(runner: Runner, texts: Sequence[Text], tokens: int, size: int) -> list[Tokens]:
    """At most so many tokens, from the texts' starts. The texts take turns while they last."""
    size = min(size, tokens)
    by_text = [_chunks_of(runner, text, size, tokens // size) for text in texts]
    longest = max(map(len, by_text))
    in_turns = [chunks[k] for k in range(longest) for chunks in by_text if k < len(chunks)]
    return in_turns[: tokens // size]


def _chunks_of(runner: Runner, text: Text, size: int, most: int) -> list[Tokens]:
    start = text.content[: (most + 1) * size * _CHARACTERS_PER_TOKEN]
    tokens = runner.tokenize(start, ends=not runner.embeds)
    if len(tokens) <= most * size and len(start) < len(text.content):
        tokens = runner.tokenize(text.content, ends=not runner.embeds)
    # An embedding model reads each chunk as a whole text, between its opening and closing tokens.
    ends = runner.tokenize("") if runner.embeds else tokens[:0]
    opening = 1 if len(ends) > 1 or runner.first_token in ends.tolist() else 0
    inner = size - len(ends)
    if len(tokens) < inner:
        raise BadValueError(
            f"{printable(text.name)} is too short: it has {len(tokens)} tokens, and one chunk "
            f"takes {inner}. Give a longer text, or none."
        )
    count = min(len(tokens) // inner, most)
    chunks = [
        np.concatenate([ends[:opening], part, ends[opening:]])
        for part in tokens[: count * inner].reshape(count, inner)
    ]
    if runner.first_token is not None:
        for chunk in chunks:
            chunk[0] = runner.first_token
    return chunks
