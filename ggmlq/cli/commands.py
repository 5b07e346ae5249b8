"""The command line's grammar and help, and running one command."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

import ggmlq

from ..errors import GgmlqError, option_spelling
from ..plan.options import (
    FLAGS,
    QUANTIZING_OPTIONS,
    RELEASE_OPTIONS,
    RUNNING_OPTIONS,
    VERIFYING_OPTIONS,
    Options,
)
from .terminal import give_up_on, is_closed_pipe, prepare_streams, say

_QUANTIZE_USAGE = "ggmlq quantize SOURCE [DESTINATION] TARGET [THREADS] [options]"
_QUANTIZE_DESCRIPTION = """\
Quantize a model. The destination ends up complete or untouched.

  SOURCE       a Hugging Face folder; hf://owner/name, a file in it or its page
               a GGUF file (or its first shard); a safetensors or PyTorch file
               a legacy GGML file of Whisper, Bark, GPT-2 or GPT-J
  DESTINATION  by default ggml-model-TARGET.gguf, beside the source
  TARGET       a preset or type: q4_k_m, q8_0, or its number (see `ggmlq types`)
               a size: 4.5bpw, 3.8GB, 3.5GiB; with --context, of memory
               a file: a TOML recipe, or a DeepSpeed or Paddle JSON config
               a GGUF file, here or on the Hub, whose types each tensor gets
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

_TEXT = "a text, or chats as .json or .jsonl"
_CHUNK_SIZE = "tokens that the model sees at once while calibrating (default: 512)"
# What some of the options' flags need beyond their declarations.
_SPECIAL: dict[str, dict[str, Any]] = {
    "effort": {"choices": ("fast", "normal", "best"), "type": str.lower},
    "placement": {"choices": ("pack", "spread"), "type": str.lower},
    "threads": {"type": int},
    "gpu_layers": {"type": int},
    "context": {"type": int},
    "no_clobber": {"dest": "force", "const": False},
}
_SHORT = {"threads": ["-t"], "force": ["-f"]}


class _OneFile(argparse.Action):
    """Takes a flag's file, and refuses a second one, which would silently displace it."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            parser.error(f"{flag} takes one file, and is given twice")
        setattr(namespace, self.dest, value)


def _add_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Add these options' flags. One that is not given stays None, and so at its default."""
    groups: dict[str, Any] = {}
    for name in names:
        title, value, text = FLAGS[name]
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        group, is_default = groups[title], getattr(Options, name) is True
        how: dict[str, Any] = {"dest": name, "help": text, "metavar": value}
        if value.endswith("..."):
            how |= {"action": "append", "metavar": value[:-3], "help": f"{text} (repeatable)"}
        elif value == "FILE":
            how["action"] = _OneFile
        elif not value:
            how |= {"action": "store_const", "const": not is_default, "metavar": None}
        if name == "lora":
            group = group.add_mutually_exclusive_group()
        flags = [_as_flag(name, not is_default), *_SHORT.get(name, ())]
        group.add_argument(*flags, **how | _SPECIAL.get(name, {}))
        if name == "lora":
            text = "leave out an adapter that lies beside the weights"
            group.add_argument("--no-lora", dest="no_lora", action="store_true", help=text)


def _add_printing(parser: argparse.ArgumentParser, verbose: str = "", quiet: str = "") -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    if verbose:
        parser.add_argument("--verbose", action="store_true", help=verbose)
    if quiet:
        parser.add_argument("--quiet", action="store_true", help=quiet)


def _add_running(parser: argparse.ArgumentParser, tokens: int, names: Iterable[str]) -> None:
    parser.add_argument("--tokens", type=int, metavar="N", help=f"how many (default: {tokens})")
    _add_printing(parser, quiet="print no progress and no notes")
    _add_options(parser, names)


def _define_quantize(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.description = _QUANTIZE_USAGE, _QUANTIZE_DESCRIPTION
    parser.epilog, parser.formatter_class = _QUANTIZE_EXAMPLES, argparse.RawDescriptionHelpFormatter
    parser.add_argument("positionals", nargs="*", help=argparse.SUPPRESS)
    _add_printing(parser, "show each tensor too", "print only warnings and errors")
    parser.add_argument(
        "--max-buffer-size", type=int, metavar="MIB", help="as in llama-quantize, but never needed"
    )
    _add_options(parser, QUANTIZING_OPTIONS)


def _define_calibrate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a text model, as for quantize")
    parser.add_argument("destination", metavar="DESTINATION", help="for quantize --imatrix")
    text = f"{_TEXT} (repeatable); by default the model writes its own"
    parser.add_argument("--text", metavar="FILE", action="append", help=text)
    parser.add_argument("--chunk-size", type=int, metavar="N", help=_CHUNK_SIZE)
    _add_running(parser, 32768, ("force", "no_clobber", "resume", *RUNNING_OPTIONS))


def _define_evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("original", metavar="ORIGINAL", help="a text model, as for quantize")
    parser.add_argument("quantized", metavar="QUANTIZED", nargs="+", help="files made from it")
    text = f"{_TEXT}; by default ggmlq's own"
    parser.add_argument("--text", metavar="FILE", action=_OneFile, help=text)
    parser.add_argument("--plot", metavar="FILE", help="draw KLD against size (PNG, SVG or PDF)")
    _add_running(parser, 8192, ("force", "no_clobber", *RUNNING_OPTIONS))


def _define_verify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a checkpoint's folder, or hf://owner/name"
    )
    parser.add_argument("file", metavar="FILE", help="a GGUF file of any tool's, quantized or not")
    text = "the length of the longer text that is run (default: about 1024)"
    parser.add_argument("--tokens", type=int, metavar="N", help=text)
    _add_printing(parser, quiet="print no progress")
    _add_options(parser, VERIFYING_OPTIONS)


def _define_release(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.description = _RELEASE_USAGE, _RELEASE_DESCRIPTION
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("source", metavar="SOURCE", help=argparse.SUPPRESS)
    parser.add_argument("folder", metavar="FOLDER", help=argparse.SUPPRESS)
    parser.add_argument("targets", nargs="*", default=[], help=argparse.SUPPRESS)
    text = f"{_TEXT}, to calibrate and evaluate on (repeatable); nothing of it is published"
    parser.add_argument("--text", metavar="FILE", action="append", help=text)
    parser.add_argument("--chunk-size", type=int, metavar="N", help=_CHUNK_SIZE)
    _add_running(parser, 32768, RELEASE_OPTIONS)


def _define_inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    text = "show llama.cpp's memory at N tokens (default: 8192, or the model's own if fewer)"
    parser.add_argument("--context", type=int, metavar="N", help=text)
    _add_printing(parser, "show each layer's tensors apart")


def _define_compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("original", metavar="ORIGINAL")
    parser.add_argument("quantized", metavar="QUANTIZED")
    _add_printing(parser, "show each layer's tensors apart")
    parser.add_argument(
        "--plot", metavar="FILE", help="draw error by layer and role (PNG, SVG or PDF)"
    )
    _add_options(parser, ("threads", "force", "no_clobber"))


def _define_bench(parser: argparse.ArgumentParser) -> None:
    _add_printing(parser, quiet="print no progress")


_COMMANDS = {
    "quantize": ("quantize a model", _define_quantize),
    "calibrate": ("run a model, and write an imatrix for quantize", _define_calibrate),
    "evaluate": ("run quantized files, and show what each has lost", _define_evaluate),
    "verify": ("check that a file is the model of a checkpoint", _define_verify),
    "release": ("make a folder of quantized files, with a model card", _define_release),
    "inspect": ("show a model's metadata and tensors", _define_inspect),
    "compare": ("show the error of each tensor between two models, worst first", _define_compare),
    "bench": ("time the kernels on this machine, for about a minute", _define_bench),
    "types": ("list the tensor types and presets", lambda parser: None),
}


def run_command(argv: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    prepare_streams()
    spelling = option_spelling.set(_as_flag)
    try:
        command, arguments = _parse(argv)
        # Loading only this command's module spares a small job the code of all the features.
        import_module(f".{command}", __package__).run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        say("interrupted")
        return 130
    except (GgmlqError, OSError, MemoryError) as error:
        if is_closed_pipe(error):  # as in `ggmlq inspect model | head`
            give_up_on(sys.stdout)
            return 1
        say("error", _describe(error))
        try:
            sys.stdout.flush()
        except OSError:  # which may be the error itself, as on a full disk
            give_up_on(sys.stdout)
        return 1
    finally:
        option_spelling.reset(spelling)
    return 0


def _parse(argv: Sequence[str]) -> tuple[str, argparse.Namespace]:
    """Return the command and its arguments, whose `options` are keywords for its function."""
    parser = argparse.ArgumentParser(
        prog="ggmlq",
        description="Quantize model weights for llama.cpp, whisper.cpp and bark.cpp.",
        epilog="For example: ggmlq quantize model-f16.gguf model.gguf q4_k_m",
        allow_abbrev=False,
    )
    # In a clone the version takes a checksum of the code, which no other command should wait for.
    version = f"ggmlq {ggmlq.__version__}" if "--version" in argv else ""
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (summary, define) in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        define(commands.add_parser(name, help=summary, description=description, allow_abbrev=False))
    if not argv:
        parser.exit(2, parser.format_help())
    if argv[0] not in _COMMANDS:
        parser.parse_args(argv)
        parser.error("the command must come first")
    command = commands.choices[argv[0]]
    arguments = command.parse_intermixed_args(argv[1:])  # flags may stand between positionals
    options = {k: v for k, v in vars(arguments).items() if k in FLAGS and v is not None}
    if options.get("threads", 1) < 1:
        del options["threads"]
    if "prune_layers" in options:
        options["prune_layers"] = ",".join(options["prune_layers"])
    if getattr(arguments, "no_lora", False):
        options["lora"] = False
    arguments.options, arguments.usage_error = options, command.error
    return argv[0], arguments


def _as_flag(keyword: str, value: str | bool) -> str:
    flag = ("--no-" if value is False else "--") + keyword.replace("_", "-")
    return f"{flag} {value}" if value and value is not True else flag


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error) or "out of memory."
