"""What `calibrate_model` and `evaluate_models` share: checks, and files that llama.cpp can run."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from tempfile import TemporaryDirectory

from ..containers.output_file import writing
from ..encoding.cpus import usable_cpus
from ..encoding.threads import check_threads
from ..errors import BadTypeError, BadValueError, printable, quoted
from ..measuring.runner import ModelFile
from ..measuring.texts import Text, read_text_file
from ..model.model import Container, LazyModel
from ..parsing.paths import StrPath, as_path
from ..qtype import QType
from ..remarks import note
from ..sources.spec import SourceSpec
from ..stages import advance
from .quantize_file import quantize_file

Paths = StrPath | Iterable[StrPath]

FEWEST_TOKENS, MOST_TOKENS = 32, 1 << 24  # an imatrix counts them in float32


def as_paths(value: Paths, what: str) -> list[str]:
    """One path stands for a list of one."""
    if isinstance(value, Iterable) and not isinstance(value, (str, bytes)):
        return [as_path(item, what) for item in value]
    return [as_path(value, what)]


def check_running(tokens: object, threads: object, progress: object) -> None:
    check_threads(threads)
    if progress is not None and not callable(progress):
        raise BadTypeError("progress must be a function of the tokens run and their total.")
    if tokens is None:
        return
    if not isinstance(tokens, Integral) or isinstance(tokens, bool):
        raise BadTypeError(f"tokens must be an integer or None, not {quoted(tokens)}.")
    if not FEWEST_TOKENS <= int(tokens) <= MOST_TOKENS:
        raise BadValueError(
            f"The number of tokens must be from {FEWEST_TOKENS} to {MOST_TOKENS}, not {tokens}."
        )


def read_text(path: str) -> Text:
    text = read_text_file(path)
    if text.guessed_encoding:
        note(f"{printable(path)} is not Unicode, and was read as {text.guessed_encoding}.")
    return text


def check_runnable(model: LazyModel) -> None:
    if model.refusal is not None:
        raise model.refusal
    if model.container is not Container.GGUF or "tokenizer.ggml.model" not in model.metadata:
        raise BadValueError(
            f"{printable(model.path)} is not a text model that llama.cpp runs: give a GGUF file "
            "with a tokenizer, or a checkpoint's folder. `ggmlq compare` works on any model."
        )


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[str]:
    """`writing` is there to make SIGTERM unwind, so that the folder is removed then too."""
    with writing([]), TemporaryDirectory(prefix=".ggmlq-", dir=parent) as folder:
        yield folder


def model_file(spec: SourceSpec, model: LazyModel, scratch: str, threads: int | None) -> ModelFile:
    """A GGUF file as it is; anything else converted, in the float type of most of its weights."""
    if model.format == "gguf" and not spec.conversion.given():
        path = model.files.paths[0]
    else:
        weights = Counter[QType]()
        for tensor in model.tensors:
            weights[tensor.qtype] += tensor.size
        usual = weights.most_common(1)[0][0]
        path = os.path.join(scratch, f"{len(os.listdir(scratch))}.gguf")
        quantize_file(
            spec.path,
            path,
            usual if usual in (QType.F16, QType.F32) else QType.BF16,
            threads=threads,
            allow_requantize=True,
            progress=lambda done, total: advance("converting", done, total),
            **spec.conversion._asdict(),
        )
    return ModelFile(path, spec.path, int(threads or usable_cpus()))
