"""A file without a name, for what one pass hands to the next. Not even a kill leaves it behind."""

import tempfile
import threading

import numpy as np

from ..encoding.array_checks import Bytes
from .destinations import check_folder
from .layout import FileLayout


class ScratchFile:
    """It lies beside `layout.path`. Safe to use from any thread."""

    def __init__(self, layout: FileLayout) -> None:
        self.layout, self._lock = layout, threading.Lock()
        self._file = tempfile.TemporaryFile(dir=check_folder(layout.path))  # noqa: SIM115

    def write(self, offset: int, data: bytes | Bytes) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.write(data if isinstance(data, bytes) else data.data)

    def read(self, offset: int, count: int) -> Bytes:
        with self._lock:
            self._file.seek(offset)
            return np.frombuffer(self._file.read(count), np.uint8).copy()

    def close(self) -> None:
        self._file.close()
