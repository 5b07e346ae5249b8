"""The keys that people set or remove by hand: reading them, their types, and misspellings."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, NamedTuple

from ..errors import BadTypeError, BadValueError, option, printable, quoted, suggestion
from ..files.gguf import SPLIT_KEYS
from ..inputs import StrPath, as_pairs, as_path, read_document
from ..model import naming as keys
from ..model.metadata import Kind, Value
from ..model.naming import PHI3, name_for_tokenizer, reads_as_phi3
from ..remarks import warn
from ..settings import shown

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

_KEY = re.compile(r"[^\s.]+(?:\.[^\s.]+)*")
_MOST_LEVELS = 8
# llama.cpp's converter takes these lists of objects, and writes numbered keys for them.
_NUMBERED = {"general.base_models": keys.BASE_MODEL, "general.datasets": keys.DATASET}
_FLOATS = (Kind.F32, Kind.F64)
_OVERRIDE_TYPES: dict[str, Any] = {"int": int, "float": float, "str": str}
_OVERRIDE_TYPES["bool"] = {"true": True, "false": False}.__getitem__
_WANTED = {Kind.STRING: "a string", Kind.BOOL: "true or false"} | dict.fromkeys(_FLOATS, "a number")


def usual_kinds(architecture: str) -> dict[str, Kind]:
    """Return the type that llama.cpp needs for each key; it refuses a file that has another."""
    texts = (*keys.TEXT_KEYS, *keys.TEXT_LIST_KEYS, "tokenizer.chat_template")
    kinds = dict.fromkeys(texts, Kind.STRING)
    kinds |= {keys.SAMPLING + name: kind for name, kind in keys.SAMPLING_KINDS.items()}
    for prefix, table in ((architecture, _OF_ARCHITECTURE), ("tokenizer.ggml", _OF_TOKENIZER)):
        kinds |= {f"{prefix}.{x}": kind for kind, names in table.items() for x in names.split()}
    return kinds


class KnownKeys:
    """The keys that llama.cpp or the source has. Any other may be set, unless it is nearly one."""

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


class MetadataEdits(NamedTuple):
    """Keys to set or remove. Their types are settled only against a model, which keeps its own."""

    items: tuple[tuple[str, Any], ...] = ()
    path: str | None = None
    keyword: str = "metadata"  # the option that gave them

    def resolved(self, source: Mapping[str, Value]) -> dict[str, Value | None]:
        """Return each key's typed value for this model, or None to remove it."""
        edits: dict[str, Value | None] = {}
        stated = dict(self.items).get("general.architecture")
        known = KnownKeys(source, str(stated or keys.text_in(source, "general.architecture")))
        for key, given in self.items:
            # A file's keys without a dot are those of some other kind of file, such as a config.
            is_foreign = self.path is not None and "." not in key and key not in source
            if is_foreign or known.is_misspelt(key):
                raise BadValueError(
                    f"{self._origin}: llama.cpp would not read the key {quoted(key)}."
                    f"{suggestion(key, sorted(known.all))} Start a key of your own with a word of "
                    "your own and a dot."
                )
            if key in _NUMBERED:
                edits |= dict.fromkeys(
                    old for old in source if old.startswith(f"{_NUMBERED[key]}.")
                )
                edits |= keys.numbered_keys(_NUMBERED[key], self._entries(key, given))
                continue
            if key == keys.NAME and (name := _fit_for_tokenizer(given, source)) != given:
                given = name
                warn(
                    f"{self._origin}: llama.cpp tokenizes by whether {key} holds 'phi-3' or "
                    f"'phi3', so it is written as {shown(name)}."
                )
            edits[key] = None if given is None else self._value(key, given, source, known)
        return edits

    @property
    def _origin(self) -> str:
        return printable(self.path) if self.path else option(self.keyword)

    def _wrong(self, key: str, given: Any, wanted: str) -> BadValueError:
        return BadValueError(
            f"{self._origin}: {printable(key)} takes {wanted}, not {shown(given)}."
        )

    def _entries(self, key: str, given: Any) -> list[Mapping[str, str]]:
        entries = [] if given is None else given
        if not isinstance(entries, (list, tuple)) or not all(map(_is_entry, entries)):
            raise self._wrong(key, given, 'a list such as [{"name": "...", "repo_url": "..."}]')
        return list(entries)

    def _value(self, key: str, given: Any, source: Mapping[str, Value], known: KnownKeys) -> Value:
        given = given.tolist() if hasattr(given, "tolist") else given
        is_list = isinstance(given, (list, tuple))
        items = list(given) if is_list else [given]
        kind, old = known.kinds.get(key), source.get(key)
        was_list = kind is None and old is not None and old.kind is Kind.ARRAY
        if kind is None and old is not None:  # llama.cpp refuses a key of another type
            kind = old.array_head[0] if was_list else old.kind
        if key.endswith(PER_LAYER):
            layers = source.get(key.partition(".")[0] + ".block_count")
            if is_list and layers and len(items) != layers.decode():
                raise self._wrong(key, given, "one value, or one for each layer")
        elif kind is not None and is_list != was_list and key not in keys.TEXT_LIST_KEYS:
            raise self._wrong(key, given, "a list" if was_list else "one value")
        if kind is None:
            kind = _kind_for(items, is_list)
            if not all(_fits(item, kind) for item in items):
                raise self._wrong(key, given, "a string, number or boolean, or a list of one kind")
        if not all(_fits(item, kind) for item in items):
            raise self._wrong(key, given, _WANTED.get(kind, "a whole number"))
        try:
            if is_list or key in keys.TEXT_LIST_KEYS:
                return Value.array(kind, items)
            return Value.of(kind, given)
        except BadValueError:
            raise self._wrong(key, given, f"what {kind.name} can hold") from None


def _fit_for_tokenizer(name: object, source: Mapping[str, Value]) -> object:
    is_phi3 = reads_as_phi3(keys.text_in(source, keys.NAME))
    if name is None and is_phi3:
        return PHI3
    return name_for_tokenizer(name, is_phi3) if isinstance(name, str) else name


def _is_entry(entry: object) -> bool:
    return isinstance(entry, Mapping) and all(isinstance(text, str) for text in entry.values())


def _fits(item: object, kind: Kind) -> bool:
    if kind is Kind.BOOL or isinstance(item, bool):
        return kind is Kind.BOOL and isinstance(item, bool)
    if kind is Kind.STRING:
        return isinstance(item, str)
    if kind in _FLOATS:
        return isinstance(item, Integral) or (isinstance(item, Real) and math.isfinite(item))
    return isinstance(item, Integral)


def _kind_for(items: list[Any], is_list: bool) -> Kind:
    """Choose a type. As in llama.cpp, whole numbers are unsigned alone and signed in a list."""
    if all(isinstance(item, str) for item in items):
        return Kind.STRING
    if all(isinstance(item, bool) for item in items):
        return Kind.BOOL
    if not all(isinstance(item, Integral) for item in items):
        return Kind.F32
    if is_list or items[0] < 0:
        return Kind.I32 if min(items) >= -(2**31) and max(items) < 2**31 else Kind.I64
    return Kind.U32 if items[0] < 2**32 else Kind.U64


def read_overrides(given: Any, keyword: str) -> list[tuple[str, Any]]:
    """Read `KEY=TYPE:VALUE` texts. In a mapping, a value needs no type before it."""
    values: dict[str, Any] = {}
    for key, value in as_pairs(given, option(keyword), "KEY=TYPE:VALUE"):
        value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's numbers
        if not key or key in SPLIT_KEYS:
            raise BadValueError(f"{option(keyword)} cannot set the key {quoted(key)}.")
        if isinstance(value, (list, tuple)):
            raise BadValueError(
                f"{option(keyword)} takes single values; give a list, as for {quoted(key)}, to "
                f"{option('metadata')}."
            )
        values.pop(key, None)  # a key that is set again moves to the end
        kind, colon, text = str(value).partition(":")
        with suppress(KeyError, ValueError):
            if colon and kind in _OVERRIDE_TYPES:
                values[key] = _OVERRIDE_TYPES[kind](text)
            elif isinstance(given, Mapping) and isinstance(value, (int, float, str)):
                values[key] = value
        if key not in values:
            raise BadValueError(
                f"{option(keyword)} takes KEY=TYPE:VALUE, where TYPE is int, float, bool (true or "
                f"false) or str; not {quoted(f'{key}={value}')}."
            )
    return list(values.items())


def read_metadata_edits(given: Mapping[str, Any] | StrPath, keyword: str) -> MetadataEdits:
    path = None if isinstance(given, Mapping) else as_path(given, keyword)
    document = given if isinstance(given, Mapping) else read_document(str(path))
    origin = printable(path) if path else option(keyword)
    items: dict[str, Any] = {}
    for key, value in _flattened(document, "", origin):
        removes_architecture = key == "general.architecture" and value is None
        if not _KEY.fullmatch(key) or key in SPLIT_KEYS or removes_architecture:
            raise BadValueError(f"{origin} cannot change the key {quoted(key)}.")
        if key in items:
            raise BadValueError(f"{origin} sets the key {quoted(key)} twice.")
        items[key] = value
    return MetadataEdits(tuple(items.items()), path)


def _flattened(table: Mapping[Any, Any], prefix: str, origin: str) -> Iterator[tuple[str, Any]]:
    """Turn tables within tables, which TOML makes of dotted keys, into dotted keys again."""
    for name, value in table.items():
        if not isinstance(name, str):
            raise BadTypeError(f"The keys of {origin} must be strings, not {quoted(name)}.")
        if isinstance(value, Mapping) and prefix.count(".") < _MOST_LEVELS:
            yield from _flattened(value, f"{prefix}{name}.", origin)
        else:
            yield prefix + name, value
