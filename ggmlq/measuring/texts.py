"""The texts that a model is run on."""

import codecs
import json
import re
from dataclasses import dataclass
from importlib.resources import files

from ..errors import BadValueError, printable
from .chats import Chat, parse_records

EVALUATION_TEXT = "ggmlq's evaluation text"

_LEAST_READ, _BYTES_PER_TOKEN = 4 << 20, 16  # far more than any usual text takes
_LEAST_TO_SPLIT = 20_000  # characters, so that the part held out fills a chunk
_MOST_HELD_OUT = 200_000
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_OTHER_FORMATS = {
    rb"PAR1.*\0": "a Parquet file; save its rows as .jsonl",
    rb"ARROW1\0|\xff\xff\xff\xff": "an Arrow file; save its rows as .jsonl",
    rb"SQLite format 3\0": "a database; save its rows as .jsonl",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": "compressed; unpack it first",
    rb"PK\x03\x04": "a zip archive or an office document; unpack it, or save it as plain text",
    rb"%PDF-": "a PDF file; save it as plain text",
    rb"\{\\rtf1": "an RTF file; save it as plain text",
    rb"GGUF.?\0": "a GGUF file; give plain text",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
}


@dataclass(frozen=True)
class Text:
    name: str
    parts: tuple[str | Chat, ...]

    @property
    def length(self) -> int:
        return sum(map(_length, self.parts))

    def hold_out(self) -> tuple["Text", "Text | None"]:
        """Split off the last fifth, to evaluate on. A short text is left whole."""
        missing = min(self.length // 5, _MOST_HELD_OUT) if self.length >= _LEAST_TO_SPLIT else 0
        start, end = list(self.parts), list[str | Chat]()
        while missing > 0:
            last = start.pop()
            if isinstance(last, str) and len(last) > missing:
                start.append(last[:-missing])
                end.append(last[-missing:])
                break
            end.append(last)
            missing -= _length(last)
        if not (start and end):
            return self, None
        return Text(self.name, tuple(start)), Text(self.name, tuple(reversed(end)))


def _length(part: str | Chat) -> int:
    return len(part if isinstance(part, str) else part.as_plain_text())


def read_text_file(path: str, tokens: int) -> Text:
    """Read plain text, or chats and texts in JSON, as far as so many tokens may need."""
    with open(path, "rb") as file:
        data = file.read(_LEAST_READ + _BYTES_PER_TOKEN * tokens)
        is_whole = not file.read(1)
    content = _decode(data, path).replace("\r\n", "\n").replace("\r", "\n")
    if not content.strip():
        raise BadValueError(f"{printable(path)} is too short: it has no text.")
    if path.lower().endswith((".json", ".jsonl", ".ndjson")):
        return Text(path, tuple(parse_records(content, path, is_whole=is_whole)))
    return Text(path, (content,))


def _decode(data: bytes, path: str) -> str:
    for signature, kind in _OTHER_FORMATS.items():
        if re.match(signature, data, re.S):
            raise BadValueError(f"{printable(path)} is not text but {kind}.")
    try:  # An incremental decoder leaves out a last character that was cut.
        content = codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data)
    except UnicodeDecodeError as error:
        place = len(data) - len(error.object) + error.start
        raise BadValueError(
            f"{printable(path)} is not text in Unicode: the byte at offset {place}, "
            f"0x{data[place]:02X}, is not valid {error.encoding.upper()}. Save it as UTF-8."
        ) from None
    start = content[: 1 << 16]
    if len(_CONTROLS.findall(start)) > len(start) // 100:
        raise BadValueError(f"{printable(path)} is not text; give plain text in UTF-8.")
    return content.replace("\ufeff", "")  # files that were joined have several marks


def evaluation_text() -> Text:
    """Return the fixed, model-written text that no calibration reads."""
    resource = files(__package__) / "evaluation_text.txt"
    return Text(EVALUATION_TEXT, (resource.read_text("utf-8"),))


def python_manual() -> Text:
    """Return the manual that Python comes with, to calibrate models that cannot write."""
    from pydoc_data.topics import topics

    blocks = (block for topic in topics.values() for block in re.split(r"\n\s*\n", topic))
    paragraphs = dict.fromkeys(" ".join(block.split()) for block in blocks if len(block) > 150)
    return Text("the Python manual", ("\n\n".join(list(paragraphs)[::2]),))
