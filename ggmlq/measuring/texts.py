"""The texts that a model is run on: reading them, and cutting them into chunks of tokens."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files

import numpy as np

from ..errors import BadValueError, printable
from ..inputs import decode_text
from ..remarks import note
from .chats import Chat, parse_records
from .loaded_model import LoadedModel, Tokens

EVALUATION_TEXT = "ggmlq's evaluation text"
PYTHON_MANUAL = "the Python manual"

_LEAST_READ = 4 << 20  # bytes
_MOST_PER_TOKEN = 16  # bytes or characters, and more than any usual text takes
_QUERY_SHARE = 8  # a query has an eighth of its passage's tokens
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
    """A named run of plain texts and chats."""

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
        data = file.read(_LEAST_READ + _MOST_PER_TOKEN * tokens)
        is_whole = not file.read(1)
    content = _decode(data, path)
    if not content.strip():
        raise BadValueError(f"{printable(path)} is too short: it has no text.")
    if path.lower().endswith((".json", ".jsonl", ".ndjson")):
        return Text(path, tuple(parse_records(content, path, is_whole=is_whole)))
    return Text(path, (content,))


def _decode(data: bytes, path: str) -> str:
    for signature, kind in _OTHER_FORMATS.items():
        if re.match(signature, data, re.S):
            raise BadValueError(f"{printable(path)} is not text but {kind}.")
    content = decode_text(data, path, may_be_cut=True)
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
    return Text(PYTHON_MANUAL, ("\n\n".join(list(paragraphs)[::2]),))


def cut_into_chunks(
    loaded: LoadedModel, texts: Sequence[Text], tokens: int, size: int
) -> list[Tokens]:
    """Cut at most so many tokens from the texts' starts, which take turns while they last."""
    size = min(size, tokens)
    by_text = [_chunks_of(loaded, text, size, tokens // size) for text in texts]
    longest = max(map(len, by_text))
    in_turns = [chunks[k] for k in range(longest) for chunks in by_text if k < len(chunks)]
    return in_turns[: tokens // size]


def _chunks_of(loaded: LoadedModel, text: Text, size: int, most: int) -> list[Tokens]:
    # An embedding model reads each chunk as a whole text, between its opening and closing tokens.
    ends = loaded.tokenize("", ends=True) if loaded.embeds else np.empty(0, np.int32)
    opening = 1 if len(ends) > 1 or loaded.first_token in ends.tolist() else 0
    chunks = [
        np.concatenate([ends[:opening], passage, ends[opening:]])
        for passage in _passages(loaded, text, size - len(ends), most)
    ]
    if loaded.first_token is not None:
        for chunk in chunks:
            chunk[0] = loaded.first_token
    return chunks


def cut_into_pairs(loaded: LoadedModel, text: Text, tokens: int, size: int) -> list[Tokens]:
    """Pair each passage with a query, as llama-server does for a reranker.

    A query is a phrase of one passage. It goes with that and the next, so both ends of the scale
    are scored.
    """
    frame = _pair_frame(loaded)
    fixed = sum(len(piece) for piece in frame if not isinstance(piece, str))
    inner = min(size, tokens // 2, loaded.chunk_size - fixed)
    asked = max(inner // _QUERY_SHARE, 1)
    passages = _passages(loaded, text, inner - asked, max(tokens // (fixed + inner), 2))
    pairs = []
    for number, passage in enumerate(passages):
        query = passages[number - number % 2][len(passage) // 2 :][:asked]
        slots = {"{query}": query, "{document}": passage}
        pairs.append(np.concatenate([slots[x] if isinstance(x, str) else x for x in frame]))
    return pairs


def _pair_frame(loaded: LoadedModel) -> list[Tokens | str]:
    """Return the tokens around a query and a document, with the names of those two in place."""
    if template := loaded.template("rerank"):
        pieces = re.split(r"(\{query\}|\{document\})", template)
        return [piece if n % 2 else loaded.tokenize(piece) for n, piece in enumerate(pieces)]
    bos, eos, sep = map(loaded.added_token, ("bos", "eos", "sep"))
    return [bos, "{query}", eos, sep, "{document}", eos]


def _passages(loaded: LoadedModel, text: Text, size: int, most: int) -> Tokens:
    """Return the text's first tokens, in at most so many rows."""
    found, count = [np.empty(0, np.int32)], 0
    for content in _rendered(loaded, text):
        start = content[: (most + 1) * size * _MOST_PER_TOKEN]
        tokens = loaded.tokenize(start)
        if len(tokens) <= most * size and len(start) < len(content):
            tokens = loaded.tokenize(content)
        found.append(tokens if loaded.embeds else loaded.opened(tokens))
        if (count := count + len(found[-1])) >= most * size:
            break
    if count < size:
        raise BadValueError(
            f"{printable(text.name)} is too short: it has {count} tokens, and one chunk "
            f"takes {size}. Give a longer text, or none."
        )
    rows = min(count // size, most)
    return np.concatenate(found)[: rows * size].reshape(rows, size)


def _rendered(loaded: LoadedModel, text: Text) -> Iterator[str]:
    chats = loaded.can_write and loaded.template()
    if not chats and not all(isinstance(part, str) for part in text.parts):
        note(f"This model has no chat template, so it read {printable(text.name)} as plain turns.")
    for number, part in enumerate(text.parts, 1):
        if isinstance(part, str):
            yield part if number == len(text.parts) else part + "\n\n"
        elif not chats:
            yield part.as_plain_text() + "\n"
        else:
            try:
                yield loaded.render(part)
            except BadValueError as error:
                raise BadValueError(
                    f"{printable(text.name)}: the model's chat template refuses record {number}: "
                    f"{error}. Mend that record, or leave it out."
                ) from None
