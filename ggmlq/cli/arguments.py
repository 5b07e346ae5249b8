"""The command line's grammar and help. It imports nothing heavy, so help is instant."""

import argparse
from collections.abc import Sequence
from typing import Any

import ggmlq

_QUANTIZE_USAGE = "ggmlq quantize SOURCE [DESTINATION] TARGET [THREADS] [options]"
_QUANTIZE_DESCRIPTION = """\
Quantize a model. The destination ends up complete or untouched.

  SOURCE       a Hugging Face folder; hf://owner/name, a file in it or its page
               a GGUF file (or its first shard); a safetensors or PyTorch file
               a legacy GGML file of Whisper, Bark, GPT-2 or GPT-J
  DESTINATION  by default ggml-model-TARGET.gguf, beside the source
  TARGET       a preset or type: q4_k_m, q8_0, or its number (see `ggmlq types`)
               a size: 4.5bpw, 3.8GB, 3.5GiB
               a file: a TOML recipe, or a DeepSpeed or Paddle JSON config
  THREADS      the same as --threads"""
_QUANTIZE_EXAMPLES = """\
examples:
  ggmlq quantize model-f16.gguf model.gguf q4_k_m
  ggmlq quantize ggml-base.bin ggml-base-q5_0.bin q5_0
  ggmlq quantize hf://HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf 6bpw
  ggmlq quantize model-f16.gguf iq3_m --imatrix model.imatrix --dry-run

PATTERN is a regular expression that may match anywhere in a tensor's name."""

_RELEASE_USAGE = "ggmlq release SOURCE FOLDER [TARGET...] [options]"
_RELEASE_DESCRIPTION = """\
Calibrate a model, write every target, evaluate them, and write a model card.

  SOURCE  as for quantize
  FOLDER  is made if need be; a second run keeps what is finished there
  TARGET  presets, sizes or recipes; by default a ladder that suits the model

examples:
  ggmlq release hf://HuggingFaceTB/SmolLM2-135M-Instruct smol
  ggmlq release model-f16.gguf out q8_0 q4_k_m 3.5bpw --text my-data.txt"""

# group: flag, the name of its value (with ... if it may be repeated), help
_QUANTIZE_FLAGS = {
    "output": [
        ("--dry-run", "", "show the plan, and write no model"),
        ("--verbose", "", "show each tensor too"),
        ("--json", "", "print the report as JSON"),
        ("--quiet", "", "print no report and no progress, only warnings and errors"),
        ("--save-recipe", "FILE", "write a recipe that reproduces this plan"),
        ("--strict", "", "refuse type fallbacks"),
    ],
    "importance": [
        ("--imatrix", "FILE", "a file from `ggmlq calibrate` or llama-imatrix"),
        ("--no-feedback", "", "do not use the correlations that `ggmlq calibrate` measured"),
        ("--include-weights", "TEXT...", "use only imatrix entries whose name contains TEXT"),
        ("--exclude-weights", "TEXT...", "drop imatrix entries whose name contains TEXT"),
        ("--no-estimate-importance", "", "do not estimate importance from the weights"),
        ("--allow-estimated-importance", "", "write types that need an imatrix without one"),
    ],
    "choosing types": [
        ("--include", "PATTERN...", "convert these tensors too"),
        ("--exclude", "PATTERN...", "keep these tensors as they are"),
        ("--tensor-type", "PATTERN=TYPE...", "give these tensors this type; the first match wins"),
        ("--tensor-type-file", "FILE", "more PATTERN=TYPE items, separated by white space"),
        ("--output-tensor-type", "TYPE", "the type of output.weight"),
        ("--token-embedding-type", "TYPE", "the type of the token embedding"),
        ("--leave-output-tensor", "", "keep output.weight as it is"),
        ("--pure", "", "use the preset's base type throughout, not its mixture"),
        ("--allow-requantize", "", "convert tensors that are already quantized"),
    ],
    "checkpoints": [
        ("--lora", "ADAPTER[:SCALE]...", "merge this PEFT adapter before quantizing"),
        ("--arch", "NAME", "general.architecture for bare weights"),
        ("--pre-tokenizer", "NAME", "llama.cpp's name for a pre-tokenizer that is not recognised"),
        ("--mapping", "FILE", "a tensor mapping of your own, for another architecture"),
    ],
    "GGUF output": [
        ("--prune-layers", "LIST...", "drop these layers, such as 20,22-24"),
        ("--override-kv", "KEY=TYPE:VALUE...", "set metadata; TYPE is int, float, bool or str"),
        ("--metadata", "FILE", "set or remove any keys, from JSON or TOML"),
        ("--keep-split", "", "write one shard for each shard of the source"),
        ("--split-max-size", "SIZE", "write shards of at most SIZE, such as 500M or 2G"),
    ],
}


def _add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", "-t", type=int, metavar="N", help="default, or 0: all usable CPUs"
    )


def _add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", "-f", action="store_true", help="replace files that exist")
    parser.add_argument(
        "--no-clobber",
        action="store_false",
        dest="force",
        default=False,
        help="refuse to replace them (the default)",
    )


def _add_effort(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--effort",
        choices=("fast", "normal", "best"),
        default="normal",
        type=str.lower,
        help="how hard to search for low error (default: normal)",
    )


def _add_large_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("large models")
    group.add_argument(
        "--resume", action="store_true", help="keep finished work if stopped, and go on from it"
    )
    group.add_argument(
        "--stream", action="store_true", help="read weights from the Hub, and keep no copy"
    )
    group.add_argument("--ray", metavar="ADDRESS", help="run on a Ray cluster: HOST:PORT or auto")
    group.add_argument(
        "--placement",
        choices=("pack", "spread"),
        type=str.lower,
        help="prefer few nodes, or use all alike (default: spread)",
    )


def _define_quantize(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.description = _QUANTIZE_USAGE, _QUANTIZE_DESCRIPTION
    parser.epilog, parser.formatter_class = _QUANTIZE_EXAMPLES, argparse.RawDescriptionHelpFormatter
    parser.add_argument("positionals", nargs="*", help=argparse.SUPPRESS)
    _add_force(parser)
    _add_effort(parser)
    _add_threads(parser)
    parser.add_argument(
        "--max-buffer-size", type=int, metavar="MIB", help="as in llama-quantize, but never needed"
    )
    for title, flags in _QUANTIZE_FLAGS.items():
        _add_flags(parser, title, flags)
    _add_large_model_flags(parser)


def _add_flags(
    parser: argparse.ArgumentParser, title: str, flags: Sequence[tuple[str, str, str]]
) -> None:
    group = parser.add_argument_group(title)
    if title == "checkpoints":
        group.add_argument(
            "--no-lora",
            action="store_true",
            help="leave out an adapter that lies beside the weights",
        )
    for flag, value, text in flags:
        if value.endswith("..."):
            group.add_argument(
                flag, metavar=value[:-3], action="append", help=f"{text} (repeatable)"
            )
        elif value:
            group.add_argument(flag, metavar=value, help=text)
        else:
            group.add_argument(flag, action="store_true", help=text)


def _add_running_flags(parser: argparse.ArgumentParser, default_tokens: int) -> None:
    parser.add_argument(
        "--tokens", type=int, metavar="N", help=f"how many to run (default: {default_tokens})"
    )
    _add_force(parser)
    _add_threads(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--quiet", action="store_true", help="print no progress and no notes")
    _add_flags(parser, "checkpoints", _QUANTIZE_FLAGS["checkpoints"])


def running_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that `calibrate_model` and `evaluate_models` share."""
    names = ("text", "tokens", "lora", "arch", "pre_tokenizer", "mapping")
    keywords = {name: getattr(arguments, name) for name in names}
    return keywords | {"threads": thread_count(arguments.threads)}


def _define_calibrate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a text model, as for quantize")
    parser.add_argument("destination", metavar="DESTINATION", help="for quantize --imatrix")
    parser.add_argument(
        "--text",
        metavar="FILE",
        action="append",
        help="a text, or chats as .json or .jsonl (repeatable); by default the model's own",
    )
    _add_running_flags(parser, 32768)


def _define_evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("original", metavar="ORIGINAL", help="a text model, as for quantize")
    parser.add_argument("quantized", metavar="QUANTIZED", nargs="+", help="files made from it")
    parser.add_argument(
        "--text", metavar="FILE", help="a text, or chats as .json or .jsonl; by default ggmlq's own"
    )
    parser.add_argument("--plot", metavar="FILE", help="draw KLD against size (PNG, SVG or PDF)")
    _add_running_flags(parser, 8192)


def _define_release(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.description = _RELEASE_USAGE, _RELEASE_DESCRIPTION
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("source", metavar="SOURCE", help=argparse.SUPPRESS)
    parser.add_argument("folder", metavar="FOLDER", help=argparse.SUPPRESS)
    parser.add_argument("targets", nargs="*", default=[], help=argparse.SUPPRESS)
    parser.add_argument("--imatrix", metavar="FILE", help="use this, instead of calibrating")
    parser.add_argument(
        "--text",
        metavar="FILE",
        action="append",
        help="calibrate and evaluate on this (repeatable); by default the model writes its own",
    )
    _add_running_flags(parser, 32768)
    _add_effort(parser)
    parser.add_argument("--metadata", metavar="FILE", help="set any keys, from JSON or TOML")
    _add_large_model_flags(parser)


def _define_inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--verbose", action="store_true", help="show each layer's tensors apart")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _define_compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("original", metavar="ORIGINAL")
    parser.add_argument("quantized", metavar="QUANTIZED")
    parser.add_argument("--verbose", action="store_true", help="show each layer's tensors apart")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--plot", metavar="FILE", help="draw error by layer and role (PNG, SVG or PDF)"
    )
    _add_force(parser)
    _add_threads(parser)


_COMMANDS = {
    "quantize": ("quantize a model", _define_quantize),
    "calibrate": ("run a model, and write an imatrix for quantize", _define_calibrate),
    "evaluate": ("run quantized files, and show what each has lost", _define_evaluate),
    "release": ("make a folder of quantized files, with a model card", _define_release),
    "inspect": ("show a model's metadata and tensors", _define_inspect),
    "compare": ("show the error of each tensor between two models, worst first", _define_compare),
    "types": ("list the tensor types and presets", lambda parser: None),
}


def _version(argv: Sequence[str]) -> str:
    """In a clone it takes a checksum of the code, which no other command should wait for."""
    return f"ggmlq {ggmlq.__version__}" if "--version" in argv else ""


def parse_arguments(argv: Sequence[str]) -> tuple[str, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        prog="ggmlq",
        description="Quantize model weights for llama.cpp, whisper.cpp and bark.cpp.",
        epilog="For example: ggmlq quantize model-f16.gguf model.gguf q4_k_m",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=_version(argv))
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (summary, define) in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if name in argv:  # defining the others would only delay the start
            define(added)
    if not argv:
        parser.exit(2, parser.format_help())
    if argv[0] not in _COMMANDS:
        parser.parse_args(argv)
        parser.error("the command must come first")
    command = commands.choices[argv[0]]
    arguments = command.parse_intermixed_args(argv[1:])  # flags may stand between positionals
    arguments.usage_error = command.error
    if vars(arguments).pop("no_lora", False):
        if arguments.lora:
            command.error("give --lora or --no-lora, not both")
        arguments.lora = False
    return argv[0], arguments


def as_flag(keyword: str, value: str | bool) -> str:
    flag = ("--no-" if value is False else "--") + keyword.replace("_", "-")
    return f"{flag} {value}" if value and value is not True else flag


def thread_count(number: int | None) -> int | None:
    return number if number is not None and number > 0 else None
