"""Comparing a file's tokenizer with the one that ggmlq would write, key by key."""

from typing import Any

from ..checkpoints.tokenizers.vocabulary import TokenType
from ..errors import quoted
from ..model.model import LazyModel
from ..settings import shown
from .report import Finding

FRAMING = ("add_bos_token", "add_eos_token")


def tokenizer_key(model: LazyModel, name: str, default: Any = None) -> Any:
    return model.setting(f"tokenizer.ggml.{name}", default)


def compare_vocabulary(converted: LazyModel, file: LazyModel) -> list[Finding]:
    """Compare every ordinary token and merge, of which a text reaches only a few."""
    ours, theirs = tokenizer_key(converted, "tokens"), tokenizer_key(file, "tokens")
    kinds = tokenizer_key(converted, "token_type", [TokenType.NORMAL] * len(ours))
    ordinary = [number for number, kind in enumerate(kinds) if kind == TokenType.NORMAL]
    wrong = [number for number in ordinary if theirs[number : number + 1] != [ours[number]]]
    if wrong:
        number = wrong[0]
        found = quoted(theirs[number]) if number < len(theirs) else "missing"
        detail = (
            f"Token {number} is {found}, not {quoted(ours[number])}; {len(wrong)} of "
            f"{len(ordinary)} differ. The file was made with another tokenizer."
        )
        return [Finding("vocabulary", "different", detail)]
    merges = [model.metadata.get("tokenizer.ggml.merges") for model in (converted, file)]
    if all(merges) and merges[0] != merges[1]:
        return [Finding("vocabulary", "different", "The merges are not the source's.")]
    return [
        Finding("vocabulary", "same", f"All {len(ordinary):,} ordinary tokens are the source's.")
    ]


def compare_tokenizer_keys(converted: LazyModel, file: LazyModel) -> list[Finding]:
    """Compare the keys with those that ggmlq would write, where no tokenizer can be run."""
    keys = {"model": "tokens", "eos_token_id": "stop tokens"}
    keys |= {"pre": "tokens"} if tokenizer_key(converted, "model") == "gpt2" else {}
    keys |= dict.fromkeys(FRAMING, "start tokens")
    keys |= {"bos_token_id": "start tokens"} if tokenizer_key(converted, "add_bos_token") else {}
    findings = []
    for key, subject in keys.items():
        ours, theirs = tokenizer_key(converted, key), tokenizer_key(file, key)
        if None not in (ours, theirs) and ours != theirs:
            detail = f"tokenizer.ggml.{key} is {shown(theirs)}, where ggmlq writes {shown(ours)}."
            findings.append(Finding(subject, "different", detail))
    return findings
