"""Comparing the chats that a file's template renders with those of the checkpoint's own."""

from datetime import datetime
from typing import Any

from ..errors import GgmlqError, quoted
from ..measuring.chats import Chat, render
from ..model.model import LazyModel
from .report import Finding, reason_of, shared_start

_TEMPLATE = "tokenizer.chat_template"
SUBJECT = "chat template"
_QUESTION = {"role": "user", "content": "What's the weather in Zürich?"}
_TURNS = [
    {"role": "user", "content": " Hello!\n"},
    {"role": "assistant", "content": "Hi. How can I help?"},
    _QUESTION,
]
_SYSTEM = {"role": "system", "content": "You are brief."}
_CITY = {"city": {"type": "string", "description": "The city's name"}}
_TOOL = {
    "name": "get_weather",
    "description": "Gives the weather in a city.",
    "parameters": {"type": "object", "properties": _CITY, "required": ["city"]},
}
_CALL = {"name": "get_weather", "arguments": {"city": "Zürich"}}
_TOOL_TURNS: list[dict[str, Any]] = [
    _QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call00001", "type": "function", "function": _CALL}],
    },
    {"role": "tool", "tool_call_id": "call00001", "name": "get_weather", "content": "12 °C"},
]
_CHATS = {
    "a question": Chat([_QUESTION]),
    "several turns": Chat(_TURNS),
    "a system message": Chat([_SYSTEM, *_TURNS]),
    "a tool call": Chat([_SYSTEM, *_TOOL_TURNS], [{"type": "function", "function": _TOOL}]),
}


def compare_template_texts(converted: LazyModel, file: LazyModel) -> list[Finding]:
    """Compare the templates' texts, where they cannot be rendered."""
    ours = converted.setting(_TEMPLATE)
    if ours is None:
        return []
    if ours == file.setting(_TEMPLATE):
        return [Finding(SUBJECT, "same", "It is the source's, letter for letter.")]
    return [Finding(SUBJECT, "different", "It is missing, or its text is not the source's.")]


def compare_chats(tokenizer: Any, file: LazyModel) -> list[Finding]:
    template = file.setting(_TEMPLATE)
    if not tokenizer.chat_template:
        detail = "The file has one, but the source has none to compare it with."
        return [Finding(SUBJECT, "unchecked", detail)] if template else []
    if not template:
        return [Finding(SUBJECT, "different", "The source has one, and the file has none.")]
    tokens = file.setting("tokenizer.ggml.tokens")
    numbers = {role: file.setting(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")}
    names = {f"{role}_token": tokens[n] for role, n in numbers.items() if n in range(len(tokens))}
    rendered = []
    for name, chat in _CHATS.items():
        started = datetime.now()
        try:
            expected = tokenizer.apply_chat_template(
                chat.messages, tools=chat.tools, tokenize=False, add_generation_prompt=True
            )
        except Exception:  # many templates refuse a system message or a tool
            continue
        try:
            own = (chat.tools and file.setting(f"{_TEMPLATE}.tool_use")) or template
            # transformers reads the clock itself, and that may have ticked meanwhile.
            earlier, actual = (
                render(own, chat, add_generation_prompt=True, strftime_now=now.strftime, **names)
                for now in (started, datetime.now())
            )
        except GgmlqError as error:
            return [Finding(SUBJECT, "different", f"It fails on {name}: {reason_of(error)}.")]
        if expected not in (earlier, actual):
            start = max(shared_start(actual, expected) - 15, 0)
            ours, theirs = (quoted(text[start : start + 60]) for text in (actual, expected))
            detail = f"For {name} it writes {ours}, where the source's writes {theirs}."
            return [Finding(SUBJECT, "different", detail)]
        rendered.append(name)
    if not rendered:
        return [Finding(SUBJECT, "unchecked", "The source's own renders none of the chats.")]
    return [Finding(SUBJECT, "same", f"It renders {', '.join(rendered)} as the source's does.")]
