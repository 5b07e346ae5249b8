"""Mistral's tekken.json: byte-level BPE that ranks its tokens and lists no merges.

It names only the version of its chat format, so the chat templates are here too.
"""

from base64 import b64decode
from collections.abc import Iterator
from string import Template

from ...files.folder import Folder
from ...settings import Settings, shown
from .bpe import SPLIT_PATTERNS, byte_letters, override_hint
from .vocabulary import MAX_TOKENS, Algorithm, Framing, TokenType, Vocabulary, string_array

# Without Jinja, llama.cpp tells the format by the markers in the text, and by "[INST]" in quotes.
_FRAME = Template(r"""
{%- macro text(message) -%}
{%- if message.content is string %}{{ message.content }}
{%- elif message.content %}{{ message.content | map(attribute="text") | join("\n\n") }}
{%- endif -%}
{%- endmacro -%}
{%- macro arguments(function) -%}
{{- function.arguments if function.arguments is string else function.arguments | tojson -}}
{%- endmacro -%}
{%- set users = namespace(first=-1, last=-1) -%}
{%- for message in messages -%}
{%- if message.role == "user" -%}
{%- set users.first = loop.index0 if users.first < 0 else users.first -%}
{%- set users.last = loop.index0 -%}
{%- endif -%}
{%- endfor -%}
{{- bos_token -}}
{%- for message in messages -%}
{%- if message.role == "user" -%}
{%- if tools and loop.index0 == users.$tools_at -%}
[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]
{%- endif -%}
{{- "[INST]" }}$system_in_turn{{ text(message) }}[/INST]
{%- elif message.role == "assistant" -%}
{{- text(message).rstrip(" ") -}}
{%- for call in message.tool_calls or [] %}$call{% endfor -%}
{{- eos_token -}}
{%- elif message.role == "tool" -%}
[TOOL_RESULTS]$result[/TOOL_RESULTS]
{%- else %}$system{% endif -%}
{%- endfor -%}
""")
_V3 = {
    "tools_at": "last",
    "system": "",
    "system_in_turn": r"""{% if loop.index0 == users.last %}{% for other in messages %}"""
    r"""{% if other.role == "system" %}{{ text(other) + "\n\n" }}{% endif %}"""
    r"""{% endfor %}{% endif %}""",
    "call": """{{ "[TOOL_CALLS][" if loop.first else ", " }}{"name": """
    """{{ call.function.name | tojson }}, "arguments": {{ arguments(call.function) }}"""
    """{% if call.id %}, "id": {{ call.id | tojson }}{% endif %}{{ "}]" if loop.last else "}" }}""",
    "result": """{"content": {{ text(message) if text(message)[:1] in ["{", "["] """
    """else text(message) | tojson }}, "call_id": {{ message.tool_call_id | tojson }}}""",
}
_V7 = _V3 | {
    "system": "[SYSTEM_PROMPT]{{ text(message) }}[/SYSTEM_PROMPT]",
    "system_in_turn": "",
    "result": "{{ message.tool_call_id }}[TOOL_CONTENT]{{ text(message) }}",
}
_V11 = _V7 | {
    "call": "[TOOL_CALLS]{{ call.function.name }}{% if call.id %}[CALL_ID]{{ call.id }}{% endif %}"
    "[ARGS]{{ arguments(call.function) }}"
}
_V13 = _V7 | {
    "tools_at": "first",
    "call": "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ arguments(call.function) }}",
    "result": "{{ text(message) }}",
}
_VERSIONS = {"v3": _V3, "v7": _V7, "v11": _V11, "v13": _V13}


# Files up to version 7 do not list their special tokens, which are these.
_EARLY_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
).split()
_MAX_TOKEN_BYTES = 1024  # finding a token's merges takes time with the square of its length


def mistral_template(config: Settings) -> str:
    """Return the template for the `config` section of a tekken.json."""
    parts = _VERSIONS.get(str(config.get("version")))
    if parts is None:
        raise config.error(
            f"the chat format is known only where {config.name('version')} is one of "
            f"{', '.join(_VERSIONS)}. Put the model's chat_template.jinja beside this file"
        )
    return _FRAME.substitute(parts).strip()


def read_tekken(folder: Folder, override: str | None) -> Vocabulary:
    """Read the special tokens, and after them as many ranked ones as the size allows."""
    tekken = folder.settings("tekken.json")
    config = tekken.section("config")
    special = _special_tokens(tekken, config)
    size = config.count("default_vocab_size", least=len(special), most=MAX_TOKENS)
    ranked = _ranked_tokens(tekken, size - len(special))
    return Vocabulary(
        tekken.origin,
        Algorithm.BYTE_LEVEL,
        texts=[*special, *ranked],
        types=dict.fromkeys(range(len(special)), TokenType.CONTROL),
        pre_tokenizer=override or _pre_tokenizer(config),
        merges=string_array(_merges(ranked)),
        special_tokens={"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>"},
        framing=Framing(first="<s>"),
    )


def _pre_tokenizer(config: Settings) -> str:
    pattern = config.typed("pattern", str)
    for name, known in SPLIT_PATTERNS.items():
        if pattern == known:
            return name
    raise config.error(f"the pattern {shown(pattern)} is unknown; {override_hint()}")


def _special_tokens(tekken: Settings, config: Settings) -> list[str]:
    count = config.count("default_num_special_tokens", least=0, most=MAX_TOKENS)
    listed = {
        token.count("rank", least=0, most=count - 1): token.typed("token_str", str)
        for token in tekken.sections("special_tokens")
    }
    listed = listed or dict(enumerate(_EARLY_SPECIAL_TOKENS))
    return [listed.get(number, f"<SPECIAL_{number}>") for number in range(count)]


def _ranked_tokens(tekken: Settings, count: int) -> list[str]:
    letters = byte_letters()
    tokens: list[str] = []
    for entry in tekken.typed("vocab", list)[:count]:
        try:
            data = b64decode(entry["token_bytes"], validate=True)
            valid = entry["rank"] == len(tokens) and len(data) <= _MAX_TOKEN_BYTES
        except (TypeError, KeyError, ValueError):
            valid = False
        if not valid:
            raise tekken.error(
                f"vocab[{len(tokens)}] must have that rank, and token_bytes of at most "
                f"{_MAX_TOKEN_BYTES} bytes in base64, not {shown(entry)}"
            )
        tokens.append(data.decode("latin-1").translate(letters))
    return tokens


def _merges(tokens: list[str]) -> Iterator[str]:
    """Any two tokens merge if together they are a third, and its rank says how early."""
    ranks = {text: rank for rank, text in enumerate(tokens)}
    for text in tokens:
        cuts = [cut for cut in range(1, len(text)) if text[:cut] in ranks and text[cut:] in ranks]
        for _, cut in sorted((ranks[text[:cut]], cut) for cut in cuts):
            yield f"{text[:cut]} {text[cut:]}"
