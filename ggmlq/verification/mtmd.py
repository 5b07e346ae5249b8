"""What verifying asks of libmtmd, llama.cpp's part for pictures and sound, in a child process."""

import ctypes
import os
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import MissingExtraError
from ..kernels.array_checks import Floats
from ..measuring.library import Library

Medium = NDArray[Any]  # a picture's rows of RGB bytes, or a sound's samples as float32
_TEXT_CHUNK = 0


def embed(
    paths: list[str], name: str, vocabulary: str, media: list[Medium], width: int, threads: int
) -> list[list[Floats]]:
    """Return each file's rows for each medium. `vocabulary` is a file with the text model's."""
    library = Library(name)
    try:
        mtmd: Any = import_module("llama_cpp.mtmd_cpp")
    except (OSError, RuntimeError):
        raise MissingExtraError("This llama-cpp-python was built without libmtmd.") from None
    mtmd.mtmd_log_set(library.log_callback, None)
    of_text = library.llama.llama_model_default_params()
    of_text.vocab_only = True
    text_model = library.llama.llama_model_load_from_file(os.fsencode(vocabulary), of_text)
    parameters = mtmd.mtmd_context_params_default()
    parameters.use_gpu = parameters.warmup = parameters.print_timings = False
    parameters.flash_attn_type = library.llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    parameters.image_min_tokens, parameters.image_max_tokens = 1, 4096  # so that none is resized
    parameters.n_threads = threads

    def rows(context: Any, medium: Medium) -> Floats:
        data = np.ctypeslib.as_ctypes(medium.reshape(-1))
        if medium.ndim == 1:
            bitmap = mtmd.mtmd_bitmap_init_from_audio(len(medium), data)
        else:
            bitmap = mtmd.mtmd_bitmap_init(medium.shape[1], medium.shape[0], data)
        marker, chunks = mtmd.mtmd_default_marker(), mtmd.mtmd_input_chunks_init()
        prompt = ctypes.pointer(mtmd.mtmd_input_text(marker, len(marker), False, True))
        if mtmd.mtmd_tokenize(context, chunks, prompt, (ctypes.c_void_p * 1)(bitmap), 1):
            raise library.error("run")
        count = mtmd.mtmd_input_chunks_size(chunks)
        parts = (mtmd.mtmd_input_chunks_get(chunks, number) for number in range(count))
        # Where a picture is cut into tiles, the whole of it comes last.
        *_, whole = (x for x in parts if mtmd.mtmd_input_chunk_get_type(x) != _TEXT_CHUNK)
        if mtmd.mtmd_encode_chunk(context, whole):
            raise library.error("run")
        shape = mtmd.mtmd_input_chunk_get_n_tokens(whole), width
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), shape).copy()

    results = []
    for path in paths:
        context = text_model and mtmd.mtmd_init_from_file(os.fsencode(path), text_model, parameters)
        if not context:
            raise library.error("load")
        results.append([rows(context, medium) for medium in media])
        mtmd.mtmd_free(context)
    return results
