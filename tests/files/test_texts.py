"""The texts and chats that models are calibrated and evaluated on."""

import gzip
import json
import os
from pathlib import Path

import pytest

from ggmlq.calibration.generation import BEGINNINGS, REQUESTS
from ggmlq.measuring import texts
from ggmlq.measuring.chats import Chat, render
from ggmlq.measuring.texts import Text, evaluation_text, python_manual, read_text_file
from testkit.support import refused

PROSE = "Café au lait, s'il vous plaît, said the waiter to nobody in particular.\nAnd so on.\n" * 9
ASKED, ANSWERED = "Как дела?\n<b>", "Хорошо."
MESSAGES = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWERED}]


def parts_of(name, data):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_text_file(name, 32).parts


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
def test_unicode_in_any_form(encoding, newline):
    assert parts_of("a.txt", PROSE.replace("\n", newline).encode(encoding)) == (PROSE,)


def test_a_text_that_was_cut_within_a_character_is_still_unicode():
    assert parts_of("a.txt", ANSWERED.encode()[:-2]) == (ANSWERED[:-2],)


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.txt", b"", "too short"),
        ("a.txt", b"\xef\xbb\xbf \n", "too short"),
        ("a.txt", PROSE.encode("cp1252"), "byte 3 is"),
        ("a.txt", b"\xef\xbb\xbf" + PROSE.encode("cp1252"), "byte 6 is"),
        ("a.txt", PROSE.encode() + b"\xff.", f"byte {len(PROSE.encode())} is"),
        ("a.txt", bytes(range(128)) * 9, "not text"),
        ("a.parquet", b"PAR1\x15\0" + PROSE.encode(), "Parquet"),
        ("a.jsonl", gzip.compress(PROSE.encode(), mtime=0), "compressed"),
        ("a.pdf", b"%PDF-1.4\n" + PROSE.encode(), "PDF"),
        ("a.jsonl", b'{"text": "a"}\n{"text" "b"}\n', "line 2"),
        ("a.json", b'[{"text": "a"}, {"te', "not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"messages": [{"role": 1}]}', "record 2"),
        pytest.param("a.json", b"[" * 1_000_000, "nested", id="deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_text(name, data, words):
    Path(name).write_bytes(data)
    with refused(name, words):
        read_text_file(name, 32)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES, "prompt": ASKED},
        MESSAGES,
        {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWERED}]},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]},
        {"messages": [m | {"role": m["role"].title() + " "} for m in MESSAGES], "tools": ""},
        {"messages": [m | {"tool_calls": None, "name": None} for m in MESSAGES], "system": None},
        [{"role": "human", "content": ASKED}, {"role": "model", "content": ANSWERED}],
        {"instruction": ASKED, "input": "", "output": ANSWERED},
        {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
    ],
)
def test_chats_as_data_sets_store_them(record):
    chat = Chat(MESSAGES)
    lines = json.dumps(record) + "\n\n" + json.dumps(record, ensure_ascii=False)
    assert parts_of("a.JSONL", lines.encode("utf-16")) == (chat, chat)
    assert parts_of("a.json", json.dumps([record, record], indent=2)) == (chat, chat)
    assert parts_of("a.json", json.dumps(record, indent=2)) == (chat,)


def test_what_stands_beside_a_chat_is_part_of_it():
    system, tools = {"role": "system", "content": "Be brief."}, [{"name": "add"}]
    records = [
        {"messages": MESSAGES, "system": "Be brief.", "tools": json.dumps(tools)},
        {"system_prompt": "Be brief.", "question": ASKED, "response": ANSWERED},
        {"instruction": "Sum up.", "context": "A tale.", "response": ANSWERED},
    ]
    assert parts_of("a.json", json.dumps(records)) == (
        Chat([system, *MESSAGES], tools),
        Chat([system, *MESSAGES]),
        Chat([{"role": "user", "content": "Sum up.\n\nA tale."}, MESSAGES[1]]),
    )


@pytest.mark.peer
def test_a_turn_that_the_template_would_drop_is_refused():
    template = (
        "{% for m in messages if m.role in ('user', 'narrator') %}{{ m.content }}{% endfor %}"
    )
    assert render(template, Chat([{"role": "narrator", "content": ASKED}])) == ASKED
    with refused("no role 'customer'"):
        render(template, Chat([{"role": "customer", "content": ASKED}]))


def test_texts_in_json():
    assert parts_of("a.jsonl", '{"id": 1, "text": "a\\nb"}\n"c"\n') == ("a\nb", "c")


@pytest.mark.parametrize("least", range(100, 400, 7))
def test_only_the_start_of_a_long_file_is_read(monkeypatch, least):
    monkeypatch.setattr(texts, "_LEAST_READ", least)
    (start,) = parts_of("a.txt", (99 * PROSE).encode() + b"\xff.")
    assert (2 * PROSE).startswith(start) and len(start) > 512
    records = [{"messages": MESSAGES, "score": 1.5e-3, "kept": True}] * 99
    for name, content in {
        "a.jsonl": "\n".join(map(json.dumps, records)),
        "a.json": json.dumps(records),
        "b.json": json.dumps(records, indent=1),
    }.items():
        parts = parts_of(name, content)
        assert 0 < len(parts) < 9 and all(part == Chat(MESSAGES) for part in parts)


def test_a_huge_file_of_zeros_is_refused_unread():
    Path("a.txt").touch()
    os.truncate("a.txt", 64 << 20)
    with pytest.raises(ValueError, match="not text"):
        read_text_file("a.txt", 32)


def test_the_last_fifth_is_held_out():
    assert Text("a", (PROSE,)).hold_out() == (Text("a", (PROSE,)), None)
    start, end = Text("a", (100 * PROSE,)).hold_out()
    assert (start.parts, end.parts) == ((80 * PROSE,), (20 * PROSE,))
    chats = tuple(Chat([{"role": "user", "content": f"{n:03} {PROSE}"}]) for n in range(100))
    assert Text("a", chats).hold_out() == (Text("a", chats[:80]), Text("a", chats[80:]))


def test_calibration_never_sees_the_text_of_evaluation():
    (text,), (manual,) = evaluation_text().parts, python_manual().parts
    assert len(text) > 20_000 and len(manual) > 100_000
    assert not [
        prompt for prompt in (*BEGINNINGS, *REQUESTS) if len(prompt) > 16 and prompt in text
    ]
    assert not [part for part in text.split("\n\n") if " ".join(part.split()) in manual]


TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {%- generation %}
{{ message.role }} {{ message.content | tojson }}
    {% endgeneration -%}
{% endfor %}
{% if add_generation_prompt %}{{ strftime_now('%Y') | length }}{% endif %}
"""


@pytest.mark.peer
def test_templates_render_as_in_transformers():
    from transformers.utils.chat_template_utils import render_jinja_template

    variables = {"bos_token": "<s>", "add_generation_prompt": True}
    (theirs,), _ = render_jinja_template([MESSAGES * 2], chat_template=TEMPLATE, **variables)
    assert render(TEMPLATE, Chat(MESSAGES * 2), **variables) == theirs
    with refused("No system role"):
        render(TEMPLATE, Chat([{"role": "system", "content": ""}]))
    with refused("unsafe"):
        render("{{ messages.clear() }}", Chat(MESSAGES))
