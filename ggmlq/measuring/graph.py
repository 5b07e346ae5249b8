"""The nodes of a ggml graph, as llama.cpp's callback shows them, and their watchers."""

import ctypes
import ctypes.util
import os
from abc import ABC, abstractmethod
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import MissingExtraError
from ..qtype import QType

_OUTPUT_FLAG, _COMPUTE_FLAG = 2, 16
_VIEWS = ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
_CACHE_USAGE, _WEIGHTS_USAGE = 0, 1
_LIBRARY_SUFFIXES = ([".so"], [".dylib"], [".dll"])
_DTYPES = {QType.F32.value: np.float32, QType.F16.value: np.float16, QType.I32.value: np.int32}


class _GgmlTensor(ctypes.Structure):
    """The layout of ggml_tensor, which the bindings do not declare."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", ctypes.c_void_p * 10),
        ("view_src", ctypes.c_void_p),
        ("view_offs", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("name", ctypes.c_char * 64),
    )


def _unknown_build(fault: str) -> MissingExtraError:
    return MissingExtraError(
        f"This llama-cpp-python {fault}; upgrade ggmlq, or: pip install llama-cpp-python==0.3.38"
    )


def open_library(name: str) -> Any:
    """Open a library of ggml's that the bindings loaded: theirs, or else the system's."""
    bundled = Path(str(import_module("llama_cpp").__file__)).parent / "lib"
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH", bundled))
    paths = (path for path in folder.glob(f"*{name}.*") if path.suffixes in _LIBRARY_SUFFIXES)
    found = next(map(str, paths), None) or ctypes.util.find_library(name)
    if found is None:
        raise _unknown_build("keeps ggml's library where ggmlq does not find it")
    return ctypes.CDLL(found)


@cache
def _ggml() -> Any:
    library = open_library("ggml-base")
    address, size = ctypes.c_void_p, ctypes.c_size_t
    for name, result, arguments in (
        ("ggml_op_name", ctypes.c_char_p, [ctypes.c_int]),
        ("ggml_get_name", address, [address]),
        ("ggml_nbytes", size, [address]),
        ("ggml_nelements", ctypes.c_int64, [address]),
        ("ggml_is_contiguous", ctypes.c_bool, [address]),
        ("ggml_backend_buffer_is_host", ctypes.c_bool, [address]),
        ("ggml_backend_buffer_get_usage", ctypes.c_int, [address]),
        ("ggml_backend_tensor_get", None, [address, address, size, size]),
        ("ggml_backend_tensor_set", None, [address, address, size, size]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@cache
def _operation_name(number: int) -> str:
    return str(_ggml().ggml_op_name(number).decode())


class Node:
    """A tensor of the graph, which is valid only during the callback that gave its address."""

    def __init__(self, address: int) -> None:
        self.address = address
        self._tensor = _GgmlTensor.from_address(address)

    def check_layout(self) -> None:
        """Refuse an unknown ggml. The name comes last and the shape early, and vouch for all."""
        name_agrees = _ggml().ggml_get_name(self.address) == self.address + _GgmlTensor.name.offset
        if not name_agrees or _ggml().ggml_nelements(self.address) != np.prod(self.shape):
            raise _unknown_build("lays out its tensors in a way that ggmlq does not know")

    @property
    def is_computed(self) -> bool:
        """Whether llama.cpp computes it. A graph also holds the branches that are not taken."""
        return bool(self._tensor.flags & _COMPUTE_FLAG)

    @is_computed.setter
    def is_computed(self, computed: bool) -> None:
        others = self._tensor.flags & ~_COMPUTE_FLAG
        self._tensor.flags = others | _COMPUTE_FLAG if computed else others

    @property
    def type(self) -> int:
        return int(self._tensor.type)

    @property
    def operation(self) -> str:
        return _operation_name(self._tensor.op)

    @property
    def name(self) -> str:
        name: str = self._tensor.name.decode(errors="replace")
        # A weight that was copied to another device is called DEVICE#NAME#NUMBER.
        return name.split("#")[1] if name.count("#") == 2 else name

    @property
    def shape(self) -> tuple[int, ...]:
        """The four extents, in NumPy's order."""
        return tuple(self._tensor.ne)[::-1]

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self._tensor.nb)[::-1]

    def source(self, index: int) -> "Node":
        return Node(self._tensor.src[index])

    @property
    def sources(self) -> list["Node"]:
        return [Node(address) for address in self._tensor.src if address]

    @property
    def storage(self) -> "Node":
        """The tensor whose memory it is in, which is another for a view or a write in place."""
        return Node(self._tensor.view_src) if self._tensor.view_src else self

    @property
    def is_view(self) -> bool:
        """Whether it only shows another tensor's values, and writes none."""
        return self.operation in _VIEWS

    @property
    def is_output(self) -> bool:
        return bool(self._tensor.flags & _OUTPUT_FLAG)

    @property
    def is_weight(self) -> bool:
        """Whether it is one of the model's own tensors, which neither change nor move."""
        return self._usage == _WEIGHTS_USAGE

    @property
    def is_cache(self) -> bool:
        """Whether it outlasts a run, as a layer's keys or its recurrent state do."""
        return self._usage == _CACHE_USAGE

    @property
    def _usage(self) -> int | None:
        buffer = self._tensor.buffer
        if not buffer or self.operation != "NONE":
            return None
        return int(_ggml().ggml_backend_buffer_get_usage(buffer))

    @property
    def is_plain_memory(self) -> bool:
        """Whether it is in one piece, on the CPU, and not repacked."""
        buffer = self._tensor.buffer
        on_host = buffer and _ggml().ggml_backend_buffer_is_host(buffer)
        return bool(on_host and _ggml().ggml_is_contiguous(self.address))

    def memory(self) -> NDArray[np.uint8]:
        """Return the bytes from the first value to the last, which must be on the CPU."""
        size = _ggml().ggml_nbytes(self.address)
        return np.frombuffer((ctypes.c_uint8 * size).from_address(self._tensor.data), np.uint8)

    def view(self) -> NDArray[Any]:
        """Return the values themselves, which must be on the CPU."""
        return np.ndarray(
            self.shape, _DTYPES[self._tensor.type], self.memory(), strides=self.strides
        )

    @property
    def parameters(self) -> NDArray[np.float32]:
        """The operation's own numbers."""
        return np.frombuffer(self._tensor.op_params, np.float32)

    def read(self) -> NDArray[Any]:
        """Return a copy of the values, from whichever device holds them."""
        data = np.empty(_ggml().ggml_nbytes(self.address), np.uint8)
        _ggml().ggml_backend_tensor_get(self.address, data.ctypes.data, 0, data.size)
        return np.ndarray(self.shape, _DTYPES[self._tensor.type], data, strides=self.strides)

    def overwrite(self, values: NDArray[Any]) -> None:
        """Replace the result of a product or a look-up, which is contiguous."""
        data = np.ascontiguousarray(values, _DTYPES[self._tensor.type])
        assert data.nbytes == _ggml().ggml_nbytes(self.address)
        _ggml().ggml_backend_tensor_set(self.address, data.ctypes.data, 0, data.nbytes)

    @property
    def is_product(self) -> bool:
        """Whether it multiplies a matrix (source 0) by inputs (1), for the experts chosen (2)."""
        return self.operation in ("MUL_MAT", "MUL_MAT_ID") and 0 not in self.shape


class NodeWatcher(ABC):
    """A hook that may read or change the nodes of a model while it runs."""

    has_seen_enough = False  # so the rest of this run is skipped

    def next_graph(self, first_tokens: int) -> None:  # noqa: B027
        """Begin a run, which reuses the nodes' addresses. So many leading rows start a text."""

    def end_graph(self) -> None:  # noqa: B027
        """End a run. Its nodes are still valid."""

    def skips(self, node: Node) -> bool:
        """Say whether to leave a node uncomputed. This is asked of each, in order."""
        return False

    @abstractmethod
    def wants(self, node: Node) -> bool:
        """Say whether to stop at a node that is about to be computed."""

    @abstractmethod
    def sees(self, node: Node) -> None:
        """Take a wanted node once it is computed, before any later node is."""
