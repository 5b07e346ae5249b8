"""The options, each declared once: as a field, as a function's keyword, and as a flag."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple, Self, TypeVar, cast

from ..errors import BadTypeError, BadValueError, option, quoted
from ..inputs import (
    as_pairs,
    as_path,
    as_strings,
    check_whole_number,
    compile_pattern,
    parse_byte_size,
    parse_layers,
    read_words,
)
from ..kernels.array_checks import Effort, effort_number
from ..kernels.threads import check_threads
from ..qtype import QType, nbytes
from ..remarks import warn
from .metadata_edits import MetadataEdits, read_metadata_edits, read_overrides
from .presets import find_preset
from .recipes import rule_type, storable_type

Function = TypeVar("Function", bound=Callable[..., Any])
Pairs = Sequence[tuple[str, Any]]
NO_PROJECTOR = "none"


class Flag(NamedTuple):
    """How the command line shows an option. An option that is true by default gets --no-NAME."""

    group: str
    value: str  # the name of its value, with ... if it may be repeated; empty for a switch
    help: str


def _declare(
    group: str, default: Any, value: str, text: str, parse: Callable[[Any, str], Any] | None = None
) -> Any:
    """Declare an option. `parse` gets what the caller gave, unless that is None, and its name.

    It refuses all that is wrong for any model, since opening the source may download it.
    """
    parse = parse or (_as_given if value else _switch)
    return field(default=default, metadata={"flag": Flag(group, value, text), "parse": parse})


def _as_given(value: Any, keyword: str) -> Any:
    return value


def _switch(value: object, keyword: str) -> bool:
    if value not in (True, False):  # or force="no" would replace a file
        raise BadTypeError(f"{keyword} must be True or False, not {quoted(value)}.")
    return bool(value)


def _effort(value: Effort, keyword: str) -> Effort:
    effort_number(value)
    return value


def _threads(value: int, keyword: str) -> int:
    check_threads(value)
    return int(value)


def _gpu_layers(value: int, keyword: str) -> int:
    check_whole_number(value, option(keyword), 0, 1 << 20)
    return int(value)


def _context(value: int, keyword: str) -> int:
    check_whole_number(value, option(keyword), 1, 1 << 30)
    return int(value)


def _existing_path(value: object, keyword: str) -> str:
    os.stat(path := as_path(value, keyword))
    return path


def _type(value: object, keyword: str) -> QType:
    return storable_type(value)


def _projector_type(value: object, keyword: str) -> str:
    """Fewer than four bits need an imatrix, and none is made for an encoder."""
    text = value.name if isinstance(value, QType) else str(value)
    if value is False or text.lower() == NO_PROJECTOR:
        return NO_PROJECTOR
    preset = find_preset(text)
    if preset is None or preset.base is None or nbytes(preset.base, 256) < 128:
        raise BadValueError(
            f"{option(keyword)} takes a type of four bits or more, such as f16, bf16 or q8_0, or "
            f"{NO_PROJECTOR}; not {quoted(text)}."
        )
    return preset.name


def _layers(value: object, keyword: str) -> list[int]:
    return parse_layers(value, option(keyword))


def _placement(value: object, keyword: str) -> object:
    if value not in ("pack", "spread"):
        raise BadValueError(f"placement must be 'pack' or 'spread', not {quoted(value)}.")
    return value


def _size(value: object, keyword: str) -> int:
    size = parse_byte_size(f"{value}B" if str(value).isdecimal() else str(value))
    if not size:
        raise BadValueError(
            f"{option(keyword)} takes a size such as 500M or 2G, not {quoted(value)}."
        )
    return size


def _patterns(value: Any, keyword: str) -> list[str]:
    return [compile_pattern(text, option(keyword)).pattern for text in as_strings(value, keyword)]


def _tensor_types(value: Any, keyword: str, path: str = "") -> Pairs:
    pairs = as_pairs(value, option(keyword, path), "PATTERN=TYPE, such as attn_v=q6_k")
    for pattern, qtype in pairs:
        compile_pattern(pattern, option(keyword, path))
        rule_type(qtype)
    return pairs


_general, _importance, _types, _checkpoints, _gguf, _large, _running = (
    functools.partial(_declare, group)
    for group in (
        "general", "importance", "choosing types", "checkpoints", "GGUF output", "large models",
        "running the model",
    )
)  # fmt: skip


@dataclass(frozen=True)
class Options:
    """The parsed options of one call. `Options.of` makes them from a caller's keywords."""

    effort: Effort = _general(
        "normal", "EFFORT", "how hard to search: fast, normal (the default) or best", _effort
    )
    threads: int | None = _general(None, "N", "default, or 0: all usable CPUs", _threads)
    force: bool = _general(False, "", "replace files that exist, and unfinished work")
    no_clobber: bool | None = _general(None, "", "refuse to replace them (the default)")
    strict: bool = _general(False, "", "refuse type fallbacks and the like")
    dry_run: bool = _general(False, "", "show the plan, and write no model")
    save_recipe: str | None = _general(
        None, "FILE", "write a recipe that reproduces this plan", as_path
    )

    imatrix: str | None = _importance(
        None, "FILE", "a file from `ggmlq calibrate` or llama-imatrix", _existing_path
    )
    feedback: bool = _importance(True, "", "do not use the correlations that were measured")
    include_weights: Sequence[str] = _importance(
        (), "TEXT...", "use only imatrix entries whose name contains TEXT", as_strings
    )
    exclude_weights: Sequence[str] = _importance(
        (), "TEXT...", "drop imatrix entries whose name contains TEXT", as_strings
    )
    estimate_importance: bool = _importance(True, "", "do not estimate it from the weights")
    allow_estimated_importance: bool = _importance(
        False, "", "write types that need an imatrix without one"
    )

    context: int | None = _types(
        None, "N", "a size in bytes is llama.cpp's memory at N tokens, not the file's", _context
    )
    include: Sequence[str] = _types((), "PATTERN...", "convert these tensors too", _patterns)
    exclude: Sequence[str] = _types((), "PATTERN...", "keep these as they are", _patterns)
    tensor_type: Pairs = _types(
        (), "PATTERN=TYPE...", "give these tensors this type; the first match wins", _tensor_types
    )
    tensor_type_file: str | None = _types(
        None, "FILE", "more PATTERN=TYPE items, separated by white space", as_path
    )
    output_tensor_type: QType | None = _types(None, "TYPE", "the type of output.weight", _type)
    token_embedding_type: QType | None = _types(None, "TYPE", "the embedding's type", _type)
    leave_output_tensor: bool = _types(False, "", "keep output.weight as it is")
    pure: bool = _types(False, "", "use the preset's base type throughout, not its mixture")
    allow_requantize: bool = _types(False, "", "convert tensors that are already quantized")

    # These four say how the source is opened, and are parsed there.
    lora: Any = _checkpoints(None, "ADAPTER[:SCALE]...", "merge this adapter first")
    arch: str | None = _checkpoints(None, "NAME", "general.architecture for bare weights")
    pre_tokenizer: str | None = _checkpoints(
        None, "NAME", "llama.cpp's name for a pre-tokenizer that is not recognised"
    )
    mapping: Any = _checkpoints(None, "FILE", "a tensor mapping of your own")
    mmproj: str | None = _checkpoints(
        None, "TYPE", "a multimodal model's projector file: f16 (the default), q8_0, ..., or none",
        _projector_type,
    )  # fmt: skip

    prune_layers: Sequence[int] = _gguf((), "LIST...", "drop layers, such as 20,22-24", _layers)
    override_kv: Pairs = _gguf(
        (), "KEY=TYPE:VALUE...", "set metadata; TYPE is int, float, bool or str", read_overrides
    )
    metadata: MetadataEdits = _gguf(
        MetadataEdits(), "FILE", "set or remove any keys, from JSON or TOML", read_metadata_edits
    )
    keep_split: bool = _gguf(False, "", "write one shard for each shard of the source")
    split_max_size: int | None = _gguf(
        None, "SIZE", "write shards of at most SIZE, such as 500M or 2G", _size
    )

    resume: bool = _large(False, "", "keep finished work if stopped, and go on from it")
    stream: bool = _large(False, "", "read weights from the Hub, and keep no copy")
    ray: str | None = _large(None, "ADDRESS", "run on a Ray cluster: HOST:PORT or auto")
    placement: Literal["pack", "spread"] | None = _large(
        None, "HOW", "pack: prefer few nodes; spread (the default): use all alike", _placement
    )

    memory: int | None = _running(
        None, "SIZE", "plan for SIZE, with the weights (default: what is free)", _size
    )
    gpu_layers: int | None = _running(
        None, "N", "put N layers on the GPU, or 0 for none (default: all that fit)", _gpu_layers
    )

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Parse and check a caller's keywords. None stands for an option's default."""
        parsers = {known.name: known.metadata["parse"] for known in fields(cls)}
        options = cls(**{k: parsers[k](v, k) for k, v in keywords.items() if v is not None})
        if options.no_clobber is not None and options.no_clobber == keywords.get("force"):
            raise BadValueError("force and no_clobber are opposites; give only one of them.")
        for first, second in _EXCLUSIVE:
            if getattr(options, first) and getattr(options, second):
                raise BadValueError(f"Give {option(first)} or {option(second)}, not both.")
        if (options.include_weights or options.exclude_weights) and options.imatrix is None:
            flag = option("include_weights" if options.include_weights else "exclude_weights")
            raise BadValueError(
                f"{flag} chooses among an imatrix's entries, so it needs {option('imatrix')}. To "
                f"choose which tensors are quantized, use {option('exclude')}."
            )
        if options.placement and options.ray is None:
            warn(f"{option('placement')} does nothing without {option('ray')}.")
        return replace(
            options,
            force=options.force or options.no_clobber is False,
            no_clobber=None,
            tensor_type=(*options.tensor_type, *_types_in_file(options.tensor_type_file)),
        )

    @property
    def input_paths(self) -> list[str]:
        """The files that these options name to be read."""
        return [path for path in (self.imatrix, self.tensor_type_file, self.metadata.path) if path]

    def shaping(self) -> dict[str, object]:
        """Return the options that shape a file, and are not at their defaults.

        The imatrix and the way of opening the source are left out, since their files count too.
        """
        values = vars(self) | {"metadata": self.metadata.items}
        given = (name for name in SHAPING if values[name] not in (getattr(Options, name), (), []))
        return {name: values[name] for name in given}


_EXCLUSIVE = (("include_weights", "exclude_weights"), ("keep_split", "split_max_size"))
FLAGS: dict[str, Flag] = {known.name: known.metadata["flag"] for known in fields(Options)}
RELEASE_OPTIONS = [name for name in FLAGS if name not in ("dry_run", "save_recipe")]
QUANTIZING_OPTIONS = [name for name, flag in FLAGS.items() if flag.group != "running the model"]
VERIFYING_OPTIONS = ["threads", "lora", "pre_tokenizer", "mapping"]
# `calibrate` and `evaluate` take these.
RUNNING_OPTIONS = [*VERIFYING_OPTIONS, "memory", "gpu_layers"]
# Resuming and releases notice a change of these, which a new option joins by its group.
SHAPING = ["effort"] + [
    name
    for name, flag in FLAGS.items()
    if flag.group in ("importance", "choosing types", "GGUF output")
    and name not in ("imatrix", "tensor_type_file")  # whose contents count, not their names
    and not name.startswith("allow_")
]


def _types_in_file(path: str | None) -> Pairs:
    if path is None:
        return ()
    if not (items := read_words(path)):
        warn(f"{option('tensor_type_file', path)} is empty.")
    return _tensor_types(items, "tensor_type_file", path)


def takes_options(names: Iterable[str]) -> Callable[[Function], Function]:
    """Let a function's `**keywords` be these options only, and show them in its signature."""

    def decorate(function: Function) -> Function:
        own = inspect.signature(function)
        parameters = [p for p in own.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for name in names:
            default = getattr(Options, name)
            default = default if isinstance(default, (bool, str)) else None
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            )
        signature = own.replace(parameters=parameters)

        @functools.wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            signature.bind(*arguments, **keywords)
            if (progress := keywords.get("progress")) is not None and not callable(progress):
                raise BadTypeError("progress must be a function of the work done and its total.")
            return function(*arguments, **keywords)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return cast(Function, checked)

    return decorate
