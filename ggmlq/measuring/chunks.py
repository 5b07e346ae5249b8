"""Cutting texts into the chunks of tokens that a model runs."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from ..errors import BadValueError, printable
from ..remarks import note
from .runner import Runner, Tokens
from .texts import Text

_CHARACTERS_PER_TOKEN = 16  # more than any usual text takes
_QUERY_SHARE = 8  # a query has an eighth of its passage's tokens


def cut_into_chunks(runner: Runner, texts: Sequence[Text], tokens: int, size: int) -> list[Tokens]:
    """At most so many tokens, from the texts' starts. The texts take turns while they last."""
    size = min(size, tokens)
    by_text = [_chunks_of(runner, text, size, tokens // size) for text in texts]
    longest = max(map(len, by_text))
    in_turns = [chunks[k] for k in range(longest) for chunks in by_text if k < len(chunks)]
    return in_turns[: tokens // size]


def _chunks_of(runner: Runner, text: Text, size: int, most: int) -> list[Tokens]:
    # An embedding model reads each chunk as a whole text, between its opening and closing tokens.
    ends = runner.tokenize("", ends=True) if runner.embeds else np.empty(0, np.int32)
    opening = 1 if len(ends) > 1 or runner.first_token in ends.tolist() else 0
    chunks = [
        np.concatenate([ends[:opening], passage, ends[opening:]])
        for passage in _passages(runner, text, size - len(ends), most)
    ]
    if runner.first_token is not None:
        for chunk in chunks:
            chunk[0] = runner.first_token
    return chunks


def cut_into_pairs(runner: Runner, text: Text, tokens: int, size: int) -> list[Tokens]:
    """Pair each passage with a query, as llama-server does for a reranker.

    A query is a phrase of one passage. It goes with that and the next, so both ends of the scale
    are scored.
    """
    frame = _pair_frame(runner)
    fixed = sum(len(piece) for piece in frame if not isinstance(piece, str))
    inner = min(size, tokens // 2, runner.chunk_size - fixed)
    asked = max(inner // _QUERY_SHARE, 1)
    passages = _passages(runner, text, inner - asked, max(tokens // (fixed + inner), 2))
    pairs = []
    for number, passage in enumerate(passages):
        query = passages[number - number % 2][len(passage) // 2 :][:asked]
        slots = {"{query}": query, "{document}": passage}
        pairs.append(np.concatenate([slots[x] if isinstance(x, str) else x for x in frame]))
    return pairs


def _pair_frame(runner: Runner) -> list[Tokens | str]:
    """Return the tokens around a query and a document, with the names of those two in place."""
    if template := runner.template("rerank"):
        pieces = re.split(r"(\{query\}|\{document\})", template)
        return [piece if n % 2 else runner.tokenize(piece) for n, piece in enumerate(pieces)]
    bos, eos, sep = map(runner.added_token, ("bos", "eos", "sep"))
    return [bos, "{query}", eos, sep, "{document}", eos]


def _passages(runner: Runner, text: Text, size: int, most: int) -> Tokens:
    """Return the text's first tokens, in at most so many rows."""
    found, count = [np.empty(0, np.int32)], 0
    for content in _rendered(runner, text):
        start = content[: (most + 1) * size * _CHARACTERS_PER_TOKEN]
        tokens = runner.tokenize(start)
        if len(tokens) <= most * size and len(start) < len(content):
            tokens = runner.tokenize(content)
        found.append(tokens if runner.embeds else runner.opened(tokens))
        if (count := count + len(found[-1])) >= most * size:
            break
    if count < size:
        raise BadValueError(
            f"{printable(text.name)} is too short: it has {count} tokens, and one chunk "
            f"takes {size}. Give a longer text, or none."
        )
    rows = min(count // size, most)
    return np.concatenate(found)[: rows * size].reshape(rows, size)


def _rendered(runner: Runner, text: Text) -> Iterator[str]:
    chats = runner.can_write and runner.template()
    if not chats and not all(isinstance(part, str) for part in text.parts):
        note(f"This model has no chat template, so it read {printable(text.name)} as plain turns.")
    for number, part in enumerate(text.parts, 1):
        if isinstance(part, str):
            yield part if number == len(text.parts) else part + "\n\n"
        elif not chats:
            yield part.as_plain_text() + "\n"
        else:
            try:
                yield runner.render(part)
            except BadValueError as error:
                raise BadValueError(
                    f"{printable(text.name)}: the model's chat template refuses record {number}: "
                    f"{error}. Mend that record, or leave it out."
                ) from None
