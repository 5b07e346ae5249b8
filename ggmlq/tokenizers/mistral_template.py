"""The chat template for a tekken.json, which names only the version of Mistral's chat format."""

from string import Template

from ..parsing.settings import Settings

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


def mistral_template(config: Settings) -> str:
    """Return the template for the `config` section of a tekken.json."""
    parts = _VERSIONS.get(str(config.get("version")))
    if parts is None:
        raise config.error(
            f"the chat format is known only where {config.name('version')} is one of "
            f"{', '.join(_VERSIONS)}. Put the model's chat_template.jinja beside this file"
        )
    return _FRAME.substitute(parts).strip()
