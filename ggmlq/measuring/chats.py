"""Chats: finding them in JSON as data sets store it, and rendering them with a model's template."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date
from functools import cache
from typing import Any, NamedTuple, NoReturn

from ..errors import BadValueError, printable, quoted

_CHAT_KEYS = (["messages"], ["conversations"], ["conversation"], ["prompt", "completion"])
_REQUEST_KEYS = ("prompt", "instruction", "question", "input", "context")
_ANSWER_KEYS = ("completion", "response", "answer", "output")
_SYSTEM_KEYS = ("system", "system_prompt")
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLES = {"human": "user", "observation": "tool"}  # as ShareGPT and its like name them
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant")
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
            value = {}
        case {"role": str(role), "content": list(parts)}:
            texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
            content = "\n".join(text for text in texts if isinstance(text, str))
        case {"role": str(role), "content": str(content)}:
            pass
        case {"role": str(role), "tool_calls": list()}:
            content = ""
        case _:
            return None
    # A table's export gives every message every key, and templates ask only whether it is there.
    given = {key: item for key, item in value.items() if item not in (None, [])}
    role = role.strip().lower()
    return given | {"role": _ROLES.get(role, role), "content": content}


def _text_or_chat(record: Any) -> str | Chat | None:
    fields = record if isinstance(record, dict) else {"text": record, "messages": record}
    if not (messages := _turns(fields)):
        texts = map(fields.get, ("text", "content"))
        return next((text for text in texts if isinstance(text, str)), None)
    if (system := _joined(fields, _SYSTEM_KEYS)) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = fields.get("tools")
    if isinstance(tools, str):  # as data sets store them, since their schemas differ
        with suppress(ValueError, RecursionError):
            tools = json.loads(tools)
    return Chat(messages, tools or None)


def _turns(fields: dict[str, Any]) -> list[dict[str, Any]]:
    for keys in _CHAT_KEYS:
        if all(_is_chat(fields.get(key)) for key in keys):
            return list(filter(None, (_message(turn) for key in keys for turn in fields[key])))
    turns = {"user": _joined(fields, _REQUEST_KEYS), "assistant": _joined(fields, _ANSWER_KEYS)}
    pair = [{"role": role, "content": content} for role, content in turns.items()]
    return pair if all(turns.values()) else []


def _joined(fields: dict[str, Any], keys: tuple[str, ...]) -> str:
    return "\n\n".join(fields[key] for key in keys if isinstance(fields.get(key), str)).strip()


def render(template: str, chat: Chat, **variables: object) -> str:
    """Render as transformers does. A template is a stranger's program, so it runs in a sandbox."""
    try:
        text = _compiled(template)(messages=chat.messages, tools=chat.tools, **variables)
    except Exception as error:  # a template may raise anything
        raise BadValueError(printable(str(error)[:300].rstrip("."))) from None
    for message in chat.messages:  # many templates pass over a role that they do not know
        if message["role"] not in _USUAL_ROLES and message["content"].strip() not in text:
            raise BadValueError(f"it has no role {quoted(message['role'])}")
    return text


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
