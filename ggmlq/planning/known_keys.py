"""The metadata keys that people set by hand: their types, and their misspellings."""

import re
from collections.abc import Mapping
from difflib import get_close_matches

from ..model import general_keys as keys
from ..model.metadata import Kind, Value

# llama.cpp takes one value for these, or one for each layer.
PER_LAYER = (".feed_forward_length", ".head_count", ".head_count_kv", ".sliding_window_pattern")

_OF_ARCHITECTURE = {
    Kind.U32: """context_length embedding_length block_count feed_forward_length vocab_size
        pooling_type expert_count expert_used_count expert_shared_count expert_group_count
        expert_group_used_count attention.head_count attention.head_count_kv attention.key_length
        attention.value_length attention.sliding_window rope.dimension_count
        rope.scaling.original_context_length""",
    Kind.F32: """logit_scale attention.scale attention.layer_norm_epsilon
        attention.layer_norm_rms_epsilon rope.freq_base rope.scaling.factor rope.scaling.attn_factor
        rope.scaling.yarn_attn_factor rope.scaling.yarn_ext_factor expert_weights_scale""",
    Kind.BOOL: "attention.causal rope.scaling.finetuned expert_weights_norm",
    Kind.STRING: "rope.scaling.type",
}
_TOKEN_ROLES = """bos eos eot eom unknown seperator padding cls mask prefix suffix middle fim_pre
    fim_suf fim_mid fim_pad fim_rep fim_sep"""
_OF_TOKENIZER = {
    Kind.U32: " ".join(f"{role}_token_id" for role in _TOKEN_ROLES.split()) + " token_type_count",
    Kind.BOOL: """add_bos_token add_eos_token add_sep_token add_space_prefix clean_spaces
        remove_extra_whitespaces normalizer.nfc normalizer.lowercase normalizer.strip_accents""",
    Kind.STRING: "model pre",
}
_TOKENIZER_LISTS = "tokens token_type scores merges suppress_tokens precompiled_charsmap"
_LISTS = [f"tokenizer.ggml.{name}" for name in _TOKENIZER_LISTS.split()]
_LISTS += ["tokenizer.chat_templates", "general.base_models", "general.datasets"]


def usual_kinds(architecture: str) -> dict[str, Kind]:
    """Return the type that llama.cpp needs for each key; it refuses a file that has another."""
    texts = (*keys.TEXT_KEYS, *keys.TEXT_LIST_KEYS, "tokenizer.chat_template")
    kinds = dict.fromkeys(texts, Kind.STRING)
    kinds |= {keys.SAMPLING + name: kind for name, kind in keys.SAMPLING_KINDS.items()}
    for prefix, table in ((architecture, _OF_ARCHITECTURE), ("tokenizer.ggml", _OF_TOKENIZER)):
        kinds |= {f"{prefix}.{x}": kind for kind, names in table.items() for x in names.split()}
    return kinds


class KnownKeys:
    """Any key may be set, unless it is all but one that llama.cpp or the source has."""

    def __init__(self, source: Mapping[str, Value], architecture: str) -> None:
        self.kinds, self._architecture = usual_kinds(architecture), architecture
        self.all = {*self.kinds, *_LISTS, *source}

    def is_misspelt(self, key: str) -> bool:
        if key in self.all or re.match(r"general\.(base_model|dataset)\.(count|[0-9]+\.)", key):
            return False
        group, _, name = key.partition(".")
        if key.startswith(keys.SAMPLING):
            return True
        if not name:
            return bool(get_close_matches(key, [x.partition(".")[2] for x in self.all], cutoff=0.7))
        if group not in ("general", "tokenizer", self._architecture):
            meant = get_close_matches(group, ["general", "tokenizer"], cutoff=0.8)
            return any(f"{other}.{name}" in self.all for other in (*meant, self._architecture))
        names = [known.partition(".")[2] for known in self.all if known.startswith(f"{group}.")]
        if any(name.startswith((f"{known}.", f"{known}_")) for known in names):
            return False  # such as rope.freq_base_swa, or a named chat template
        # An architecture may have many more keys than are listed here, with similar names.
        cutoff = 0.9 if group == self._architecture else 0.75
        return bool(get_close_matches(name.lower(), names, cutoff=cutoff))
