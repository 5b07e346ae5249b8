"""Files on the Hub that are read by range, and never stored."""

import math
import threading
from functools import partial
from typing import Any

from ..containers.input_file import InputFile
from ..encoding.sharing import shared_recent
from .hub_ranges import Ranges

_HEADER_BLOCK, _MOST_HEADER_BLOCKS = 256 << 10, 128
_STREAM_BLOCK, _MOST_STREAM_BLOCKS = 64 << 10, 256


def _fetched(ranges: Ranges, offset: int, count: int) -> memoryview:
    data = memoryview(bytearray(count))
    return data[: ranges.fill(offset, data)]


class HeaderFile(InputFile):
    """A header is read in many small steps, so whole blocks are fetched and kept."""

    is_local = False

    def __init__(self, path: str, url: str, hub: Any) -> None:
        self.path, self._ranges = path, Ranges(path, url, hub)
        self._lock = threading.Lock()
        self._blocks: dict[int, memoryview] = {}
        self._fetch(0, 1)
        self.size = self._ranges.size or 0

    def close(self) -> None:
        self._blocks.clear()

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + out.nbytes, "the data")
        with self._lock:
            while out.nbytes:
                number, skipped = divmod(offset, _HEADER_BLOCK)
                if number not in self._blocks:
                    wanted = math.ceil((skipped + out.nbytes) / _HEADER_BLOCK)
                    self._fetch(number, min(wanted, _MOST_HEADER_BLOCKS))
                data = self._blocks[number][skipped : skipped + out.nbytes]
                out[: len(data)] = data
                offset, out = offset + len(data), out[len(data) :]

    def _fetch(self, first: int, count: int) -> None:
        data = _fetched(self._ranges, first * _HEADER_BLOCK, count * _HEADER_BLOCK)
        if len(self._blocks) + count > _MOST_HEADER_BLOCKS:
            self._blocks.clear()
        for number in range(count):
            self._blocks[first + number] = data[number * _HEADER_BLOCK :][:_HEADER_BLOCK]


class StreamedFile(InputFile):
    """A large read is a request of its own. Small ones share a few blocks, among all files."""

    is_local = False

    def __init__(self, path: str, url: str, hub: Any) -> None:
        self.path, self._ranges = path, Ranges(path, url, hub)
        self._blocks = shared_recent("blocks from the Hub", _MOST_STREAM_BLOCKS)
        self._block(0)
        self.size = self._ranges.size or 0

    def close(self) -> None:
        pass

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + out.nbytes, "the data")
        if out.nbytes > _STREAM_BLOCK:
            self._ranges.fill(offset, out)
            return
        while out.nbytes:
            number, skipped = divmod(offset, _STREAM_BLOCK)
            data = self._block(number)[skipped : skipped + out.nbytes]
            out[: len(data)] = data
            offset, out = offset + len(data), out[len(data) :]

    def _block(self, number: int) -> memoryview:
        fetch = partial(_fetched, self._ranges, number * _STREAM_BLOCK, _STREAM_BLOCK)
        return self._blocks.get((self._ranges, number), fetch)
