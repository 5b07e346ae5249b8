"""Files on the Hub that are read by range and never stored.

huggingface_hub does the retrying and the logging in.
"""

import math
import re
import threading
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ..errors import MissingPathError, printable
from ..kernels.threads import call_abandonably, shared_recent, stop_if_abandoned
from .input_file import InputFile

_TIMEOUT = 30
_ROUNDS = 3  # of huggingface_hub's retries, each with a newly signed address
_HEADER_BLOCK, _MOST_HEADER_BLOCKS = 256 << 10, 128
_STREAM_BLOCK, _MOST_STREAM_BLOCKS = 64 << 10, 256


class _Ranges:
    """The byte ranges of one file on the Hub, which any thread may fetch."""

    def __init__(self, path: str, url: str, hub: Any) -> None:
        self._path, self._url, self._hub = path, url, hub
        self._lock = threading.Lock()
        self._location: str | None = None
        self.size: int | None = None  # known after the first reply

    def read(self, offset: int, count: int) -> memoryview:
        data = memoryview(bytearray(count))
        return data[: self.fill(offset, data)]

    def fill(self, offset: int, out: memoryview) -> int:
        """Fill `out` and return the count of bytes, which is short only at the file's end."""
        return call_abandonably(partial(self._fill, offset, out))  # a retry may wait for minutes

    def _fill(self, offset: int, out: memoryview) -> int:
        done = failures = 0
        while done < out.nbytes and (self.size is None or offset + done < self.size):
            stop_if_abandoned()
            location = None
            try:
                location = self._resolved()
                done, failures = done + self._fill_from(location, offset + done, out[done:]), 0
            except Exception as error:  # the HTTP client's errors share no base with the Hub's
                failures += 1
                if failures == _ROUNDS:
                    raise fetch_failure(self._path, error) from None
                with self._lock:
                    if self._location == location:  # its signature may have expired
                        self._location = None
        return done

    def _resolved(self) -> str:
        """Ask the Hub where the file is stored, which it does only so often in five minutes.

        The request has no range, or the address might be signed for that range alone.
        """
        with self._lock:
            if self._location is None:
                self._location = self._hub.get_hf_file_metadata(
                    self._url, headers={"Accept": "*/*"}, timeout=_TIMEOUT, retry_on_errors=True
                ).location
            return str(self._location)

    def _fill_from(self, url: str, offset: int, out: memoryview) -> int:
        """Make one request. Its body is read last, since a server may send all of the file."""
        utils, done = self._hub.utils, 0
        headers = {"Range": f"bytes={offset}-{offset + out.nbytes - 1}"}
        headers["Accept-Encoding"] = "identity"
        if urlsplit(url)[:2] == urlsplit(self._url)[:2]:  # the login is for the Hub alone
            headers |= utils.build_hf_headers()
        with utils.http_stream_backoff("GET", url, headers=headers, timeout=_TIMEOUT) as response:
            utils.hf_raise_for_status(response)
            self._check_range(response.headers.get("Content-Range", ""), offset)
            with suppress(Exception):  # what arrived before a connection broke is kept
                for chunk in response.iter_bytes():
                    stop_if_abandoned()
                    count = min(len(chunk), out.nbytes - done)
                    out[done : done + count] = chunk[:count]
                    done += count
                    if count < len(chunk):
                        break
        if not done:
            raise ConnectionError("the reply was cut off")
        return done

    def _check_range(self, stated: str, offset: int) -> None:
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", stated)
        if span is None or int(span[1]) != offset:
            raise ValueError("the server does not send parts of files")
        if self.size not in (None, int(span[2])):
            raise ValueError("its size changed while it was being read")
        self.size = int(span[2])


def fetch_failure(what: str, error: BaseException, remedy: str = "") -> MissingPathError:
    """Explain a failed request, in the Hub's own words where it gave any."""
    stated = getattr(getattr(error, "response", None), "headers", {}).get("X-Error-Message")
    cause = " ".join(str(stated or getattr(error, "server_message", None) or error).split())
    return MissingPathError(
        f"{printable(what)} could not be fetched ({printable(cause[:400].rstrip('.'))}). Check the "
        "name, the revision and the connection; a gated or private model needs `hf auth login`."
        + remedy
    )


class HeaderFile(InputFile):
    """A file whose header is read in many small steps, so whole blocks are fetched and kept."""

    is_local = False

    def __init__(self, path: str, url: str, hub: Any) -> None:
        self.path, self._ranges = path, _Ranges(path, url, hub)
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
        data = self._ranges.read(first * _HEADER_BLOCK, count * _HEADER_BLOCK)
        if len(self._blocks) + count > _MOST_HEADER_BLOCKS:
            self._blocks.clear()
        for number in range(count):
            self._blocks[first + number] = data[number * _HEADER_BLOCK :][:_HEADER_BLOCK]


class StreamedFile(InputFile):
    """A file whose large reads are each a request, while small ones share cached blocks."""

    is_local = False

    def __init__(self, path: str, url: str, hub: Any) -> None:
        self.path, self._ranges = path, _Ranges(path, url, hub)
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
        fetch = partial(self._ranges.read, number * _STREAM_BLOCK, _STREAM_BLOCK)
        return self._blocks.get((self._ranges, number), fetch)
