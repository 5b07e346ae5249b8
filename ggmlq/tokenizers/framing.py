"""Which tokens go around a text."""

from collections.abc import Container

from ..parsing.settings import Settings
from .quirks import Framing
from .tokenizer_json import steps
from .vocabulary import token_text


def read_framing(tokenizer: Settings, known: Container[str | None]) -> Framing | None:
    """What tokenizer.json's post-processor adds; None if there is no post-processor to ask."""
    processors = steps(tokenizer, "post_processor")
    framing = Framing() if processors else None
    for step in processors:
        kind = step.get("type")
        if kind == "TemplateProcessing":
            framing = _from_template(step, known)
        elif kind in ("BertProcessing", "RobertaProcessing"):
            first, last = _named_token(step, "cls", known), _named_token(step, "sep", known)
            framing = Framing(first, last, doubles_last=kind == "RobertaProcessing")
    return framing


def _named_token(step: Settings, key: str, known: Container[str | None]) -> str:
    text = token_text(next(iter(step.typed(key, list)), None))
    if text is None or text not in known:
        raise step.wrong(key, "a known token and its number")
    return text


def _from_template(step: Settings, known: Container[str | None]) -> Framing:
    def items(key: str) -> list[str | None]:
        """None stands for a text."""
        return [token_text(item.section("SpecialToken").get("id")) for item in step.sections(key)]

    single = items("single")
    middle = single.index(None) if None in single else len(single)
    before, after = single[:middle], single[middle + 1 :]
    for added in (before, after):
        if len(added) > 1 or any(text is None or text not in known for text in added):
            raise step.wrong("single", "at most one known token on each side, for llama.cpp")
    doubles_last = bool(after) and items("pair") == [*before, None, *after, *after, None, *after]
    return Framing(next(iter(before), None), next(iter(after), None), doubles_last)
