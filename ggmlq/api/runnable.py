"""What `calibrate_model` and `evaluate_models` share: checks, and files that llama.cpp can run."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory

from ..containers.output_file import writing
from ..containers.temporary_files import marked_as_live, remove_leftovers, temporary_names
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
def scratch_folder() -> Iterator[str]:
    """`writing` is there to make SIGTERM unwind, so that the folder is removed then too."""
    with writing([]), TemporaryDirectory(prefix="ggmlq-") as folder:
        yield folder


@contextmanager
def scratch_file(destination: str) -> Iterator[str]:
    """Named like the destination's temporary file, so the next run removes a killed one's."""
    remove_leftovers(destination)
    marker, path = temporary_names([os.path.realpath(destination)] * 2)
    with writing([]), ExitStack() as stack:
        for name in (marker, path):
            stack.callback(Path(name).unlink, missing_ok=True)
        Path(marker).touch()
        stack.enter_context(marked_as_live(marker))
        yield path


def is_runnable_as_stored(spec: SourceSpec, model: LazyModel) -> bool:
    return model.format == "gguf" and not spec.conversion.given()


def usual_type(model: LazyModel) -> QType:
    """That of most of its weights."""
    weights = Counter[QType]()
    for tensor in model.tensors:
        weights[tensor.qtype] += tensor.size
    return max(weights, key=weights.__getitem__, default=QType.F32)


def stored_file(spec: SourceSpec, model: LazyModel, threads: int | None) -> ModelFile:
    return ModelFile(model.files.paths[0], spec.path, int(threads or usable_cpus()))


def converted_file(spec: SourceSpec, qtype: QType, path: str, threads: int | None) -> ModelFile:
    Path(path).unlink(missing_ok=True)  # first, so that one model's room is enough
    quantize_file(
        spec.path, path, qtype, threads=threads, allow_requantize=True, **spec.conversion._asdict()
    )
    return ModelFile(path, spec.path, int(threads or usable_cpus()))
