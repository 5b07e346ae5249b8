"""Getting a local GGUF file that llama.cpp can run from any open source."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import BadValueError, printable
from ..files.hub import HUB
from ..files.in_use import remove_file
from ..inputs import check_whole_number
from ..job import Job
from ..kernels.cpu import usable_cpus
from ..model.model import LazyModel
from ..plan.options import Options
from ..plan.recipes import Recipe
from ..qtype import QType, nbytes
from ..runtimes.runtime import runtime_of
from .gpu import place
from .loaded_model import ModelFile
from .memory import Footprint, Placement, free_memory

FEWEST_TOKENS, _MOST_TOKENS = 32, 1 << 24  # an imatrix counts them in float32
_RANK_POOLING = 4


def check_tokens(tokens: int | None) -> None:
    if tokens is not None:
        check_whole_number(tokens, "The number of tokens", FEWEST_TOKENS, _MOST_TOKENS)


def check_runnable(model: LazyModel) -> None:
    if runtime_of(model).format != "gguf" or "tokenizer.ggml.model" not in model.metadata:
        raise BadValueError(
            f"{printable(model.path)} is not a text model that llama.cpp runs: give a GGUF file "
            "with a tokenizer, or a checkpoint's folder. `ggmlq compare` works on any model."
        )


def usual_type(model: LazyModel) -> QType:
    """Return the type that most of the weights have."""
    weights = Counter[QType]()
    for tensor in model.tensors:
        weights[tensor.qtype] += tensor.size
    return max(weights, key=weights.__getitem__, default=QType.F32)


def is_streamed(job: Job) -> bool:
    return job.source.stream and job.source.path.startswith(HUB)


def threads_of(job: Job) -> int:
    return job.options.threads or usable_cpus()


def _copy_type(job: Job, keep_f32: bool) -> QType | None:
    """Return the float type that the source is converted to, or None if it is GGUF already."""
    if job.model.format == "gguf" and not job.source.conversion.given():
        return None
    usual = usual_type(job.model)
    return usual if usual is QType.F16 or (keep_f32 and usual is QType.F32) else QType.BF16


def copy_size(job: Job, *, keep_f32: bool = False) -> int:
    """Return about the bytes that `runnable_file` writes, which is 0 for a local GGUF file."""
    if (qtype := _copy_type(job, keep_f32)) is not None:
        return nbytes(qtype, job.model.size)
    return job.model.files.nbytes if is_streamed(job) else 0


def placement_of(job: Job, *, keep_f32: bool = False, beside: int = 0) -> Placement:
    """Return where `runnable_file`'s weights go, if the caller holds so many bytes `beside`."""
    footprint, options = Footprint.of(job.model, _copy_type(job, keep_f32)), job.options
    return place(footprint, options.memory or free_memory(), options.gpu_layers, beside)


@contextmanager
def runnable_file(
    job: Job, scratch: str, *, keep_f32: bool = False, placement: Placement | None = None
) -> Iterator[ModelFile]:
    """Yield the job's source as a local GGUF file, which is written in `scratch` if need be.

    Unless `keep_f32`, a conversion has 16 bits a weight. It is removed when the block ends, but
    the copy of a streamed model stays for the next call, so that it is fetched only once.
    """
    model, qtype = job.model, _copy_type(job, keep_f32)
    has_scores = model.count_setting("pooling_type") == _RANK_POOLING or any(
        tensor.name == "cls.output.weight" for tensor in model.tensors
    )

    def file_at(path: str) -> ModelFile:
        placed = placement or placement_of(job, keep_f32=keep_f32)
        return ModelFile(path, job.source.path, threads_of(job), has_scores, placed, scratch)

    if is_streamed(job):
        path = os.path.join(scratch, "fetched.gguf")
        if not os.path.exists(path):
            _write_copy(job, qtype, path, "fetching")
        yield file_at(path)
    elif qtype is None:
        yield file_at(model.files.paths[0])
    else:
        path = os.path.join(scratch, "converted.gguf")
        _write_copy(job, qtype, path, "converting")
        try:
            yield file_at(path)
        finally:
            remove_file(path)


def _write_copy(job: Job, qtype: QType | None, path: str, stage: str) -> None:
    """Write the source itself, whatever types, layers or metadata the job gives its own files."""
    plain = job.with_options(Options(threads=job.options.threads, allow_requantize=True))
    plain.run([plain.plan(Recipe("COPY" if qtype is None else qtype), path)], stage=stage)
