"""How many of a model's layers go to the GPU, if llama.cpp was built for one."""

import ctypes
import sys
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

from ..errors import KilledError, RuntimeFailedError, option
from ..remarks import warn
from .child import run_in_child
from .graph import open_library
from .library import Library
from .memory import Footprint, Placement

_DEDICATED, _INTEGRATED = 1, 2  # ggml's types of device


class Gpu(NamedTuple):
    """The free memory of all the GPUs that llama.cpp will use."""

    memory: int
    is_shared: bool = False  # with the CPU, so it makes no room there


def place(footprint: Footprint, memory: int, asked: int | None, beside: int = 0) -> Placement:
    """Put the layers that were `asked` for on the GPU, or else as many as fit.

    A GPU runs no stages, so it is left out if the other layers and `beside` exceed the memory.
    """
    gpu = None if asked == 0 else find_gpu()
    if gpu is None:
        if asked:
            warn(f"{option('gpu_layers', str(asked))} does nothing, since llama.cpp found no GPU.")
        return Placement(footprint, memory)
    if asked:
        return Placement(footprint, memory, asked)
    placement = Placement(footprint, memory, footprint.layers_within(gpu.memory))
    spare = memory - footprint.weights if gpu.is_shared else placement.spare
    return placement if spare >= footprint.reading() + beside else Placement(footprint, memory)


@cache
def find_gpu() -> Gpu | None:
    try:
        return run_in_child(_ask_devices, "the GPU") if find_spec("llama_cpp") else None
    except KilledError:
        raise
    except RuntimeFailedError:  # a broken driver
        return None


def _ask_devices() -> Gpu | None:
    Library("the GPU")  # which finds the devices
    registry, base = open_library("ggml"), open_library("ggml-base")
    registry.ggml_backend_dev_get.restype = ctypes.c_void_p
    free_by_type: dict[int, int] = {}
    for number in range(registry.ggml_backend_dev_count()):
        device = ctypes.c_void_p(registry.ggml_backend_dev_get(ctypes.c_size_t(number)))
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        base.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
        kind = base.ggml_backend_dev_type(device)
        free_by_type[kind] = free_by_type.get(kind, 0) + free.value
    if _DEDICATED in free_by_type:  # llama.cpp then leaves an integrated one out
        return Gpu(free_by_type[_DEDICATED], is_shared=sys.platform == "darwin")
    return Gpu(free_by_type[_INTEGRATED], True) if _INTEGRATED in free_by_type else None
