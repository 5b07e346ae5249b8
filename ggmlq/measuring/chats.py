"""Chats: finding them in JSON as data sets store it, and rendering them with a model's template."""

import json
import re
from collections.abc import Callable, Iterator
from datetime import date
from functools import cache
from typing import Any, NamedTuple, NoReturn

from ..errors import BadValueError, printable

_CHAT_KEYS = (["messages"], ["conversations"], ["conversation"], ["prompt", "completion"])
_REQUEST_KEYS = ("prompt", "instruction", "question", "input")
_ANSWER_KEYS = ("completion", "response", "answer", "output")
_ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT names them
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
# This tag only marks the tokens that transformers trains on.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")
_TODAY = date(2026, 1, 1)  # fixed, so that a calibration can be repeated


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: Any = None

    def as_plain_text(self) -> str:
        return "".join(f"{m['role'].capitalize()}: {m['content']}\n" for m in self.messages)


def parse_records(content: str, path: str, *, is_whole: bool) -> list[str | Chat]:
    """Return the texts and chats in JSON Lines or a JSON list, of which this may be the start."""
    records: list[Any] = []
    for value in _json_values(content, path, is_whole):
        records += value if isinstance(value, list) and not _is_chat(value) else [value]
    if _is_chat(records):
        records = [records]
    parts = []
    for number, record in enumerate(records, 1):
        if (part := _text_or_chat(record)) is None:
            raise BadValueError(
                f"{printable(path)}: record {number} is neither a chat nor a text. Give each one "
                '"messages" with "role" and "content", or "text". To run the model on the JSON '
                "itself, end the file's name in .txt."
            )
        parts.append(part)
    return parts


def _json_values(content: str, path: str, is_whole: bool) -> Iterator[Any]:
    decoder, place = json.JSONDecoder(), 0
    start = len(content) - len(content.lstrip())
    while (gap := _BETWEEN_RECORDS.match(content, place)) and gap.end() < len(content):
        try:
            value, place = decoder.raw_decode(content, gap.end())
        except RecursionError:
            raise BadValueError(f"{printable(path)} is nested too deeply to hold chats.") from None
        except json.JSONDecodeError as error:
            # No token of JSON spans lines, so a fault in the last line may be the cut itself.
            if is_whole or "\n" in content[error.pos :]:
                raise BadValueError(f"{printable(path)} is not valid JSON: {error}.") from None
            if place:
                return
            if content[start] != "[":
                raise BadValueError(
                    f"{printable(path)} is one huge record; give a list of them, or one a line."
                ) from None
            place = start + 1
        else:
            yield value


def _is_chat(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(map(_message, value))


def _message(value: Any) -> dict[str, Any] | None:
    match value:
        case {"from": str(role), "value": str(content)}:
            return {"role": _ROLES.get(role, role), "content": content}
        case {"role": str(), "content": list(parts)}:
            texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
            return {**value, "content": "\n".join(t for t in texts if isinstance(t, str))}
        case {"role": str(), "content": str()}:
            return dict(value)
        case {"role": str(), "tool_calls": list()}:
            return {**value, "content": ""}
    return None


def _text_or_chat(record: Any) -> str | Chat | None:
    fields = record if isinstance(record, dict) else {"text": record, "messages": record}
    for keys in _CHAT_KEYS:
        if all(_is_chat(fields.get(key)) for key in keys):
            messages = (_message(message) for key in keys for message in fields[key])
            return Chat(list(filter(None, messages)), fields.get("tools"))
    request, answer = (
        "\n\n".join(fields[key] for key in keys if isinstance(fields.get(key), str)).strip()
        for keys in (_REQUEST_KEYS, _ANSWER_KEYS)
    )
    if request and answer:
        turns = ("user", request), ("assistant", answer)
        return Chat([{"role": role, "content": content} for role, content in turns])
    return next((fields[k] for k in ("text", "content") if isinstance(fields.get(k), str)), None)


def render(template: str, chat: Chat, **variables: object) -> str:
    """Render as transformers does. A template is a stranger's program, so it runs in a sandbox."""
    try:
        return _compiled(template)(messages=chat.messages, tools=chat.tools, **variables)
    except Exception as error:  # a template may raise anything
        raise BadValueError(printable(str(error)[:300].rstrip("."))) from None


@cache
def _compiled(template: str) -> Callable[..., str]:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's escapes HTML

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=raise_exception, strftime_now=_TODAY.strftime)
    untagged = _GENERATION_TAG.sub(r"\1with", template)
    return environment.from_string(untagged).render
