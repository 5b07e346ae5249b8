"""What `calibrate_model` and `evaluate_models` share: checks, and files that llama.cpp can run."""

import errno
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from numbers import Integral
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from filelock import FileLock

from ..errors import BadTypeError, BadValueError, NoSpaceError, printable, quoted
from ..files.output_file import writing
from ..inputs import StrPath, as_path
from ..kernels.cpu import usable_cpus
from ..kernels.threads import check_threads
from ..model.model import Container, LazyModel
from ..qtype import QType
from ..quantizing.quantize_file import quantize_file
from ..source import SourceSpec
from .runner import ModelFile
from .texts import Text, read_text_file

Paths = StrPath | Iterable[StrPath]

_SCRATCH = ".ggmlq-scratch-"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_RANK_POOLING = 4
FEWEST_TOKENS, MOST_TOKENS = 32, 1 << 24  # an imatrix counts them in float32


def as_list(value: object) -> list[Any]:
    """One path or text stands for a list of one."""
    if isinstance(value, Iterable) and not isinstance(value, (str, bytes)):
        return list(value)
    return [value]


def as_paths(value: Paths, what: str) -> list[str]:
    return [as_path(item, what) for item in as_list(value)]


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


def as_text(text: StrPath | Text, tokens: int) -> Text:
    return text if isinstance(text, Text) else read_text_file(as_path(text, "text"), tokens)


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
    """Make a hidden folder, by default in TMPDIR, and remove those that killed runs left there."""
    place = Path(parent or gettempdir())
    for leftover in place.glob(_SCRATCH + "[0-9a-f]" * 12):
        with suppress(OSError, NotImplementedError), FileLock(f"{leftover}.lock", timeout=0):
            _remove_scratch(leftover)
    folder = place / f"{_SCRATCH}{os.urandom(6).hex()}"
    try:
        with writing([]), ExitStack() as stack:  # `writing` makes SIGTERM unwind
            stack.callback(_remove_scratch, folder)
            # The lock comes first, so a folder without one is never a live run's.
            with suppress(OSError, NotImplementedError):  # some file systems have no locks
                stack.enter_context(FileLock(f"{folder}.lock", timeout=0))
            folder.mkdir(0o700)
            yield str(folder)
    except OSError as error:
        if parent or not (isinstance(error, NoSpaceError) or error.errno in _NO_ROOM):
            raise
        raise NoSpaceError(
            f"The temporary folder {printable(place)} lacks the space; make room, or name another "
            f"in TMPDIR. {printable(error.strerror or error)}"
        ) from None


def _remove_scratch(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        os.unlink(f"{folder}.lock")


def is_runnable_as_stored(spec: SourceSpec, model: LazyModel) -> bool:
    return model.format == "gguf" and not spec.conversion.given()


def usual_type(model: LazyModel) -> QType:
    """Return the type that most of the weights have."""
    weights = Counter[QType]()
    for tensor in model.tensors:
        weights[tensor.qtype] += tensor.size
    return max(weights, key=weights.__getitem__, default=QType.F32)


def runnable_file(
    spec: SourceSpec, model: LazyModel, float_type: QType, scratch: str, threads: int | None
) -> ModelFile:
    """A GGUF file runs as it is stored. Any other source is first converted to `float_type`."""
    if is_runnable_as_stored(spec, model):
        path = model.files.paths[0]
    else:
        path = os.path.join(scratch, "converted.gguf")
        Path(path).unlink(missing_ok=True)  # first, so that one model's room is enough
        conversion = spec.conversion._asdict()
        quantize_file(
            spec.path, path, float_type, threads=threads, allow_requantize=True, **conversion
        )
    has_scores = model.count_setting("pooling_type") == _RANK_POOLING or any(
        tensor.name == "cls.output.weight" for tensor in model.tensors
    )
    return ModelFile(path, spec.path, int(threads or usable_cpus()), has_scores)
