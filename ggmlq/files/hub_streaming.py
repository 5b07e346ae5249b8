"""Files on the Hub that are read by range and never stored.

huggingface_hub does the retrying and the logging in.
"""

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
_UNKNOWN = -1
_ROUNDS = 3  # of huggingface_hub's retries, each with a newly signed address
_BLOCK_BYTES, _BLOCKS_KEPT = 64 << 10, 256


class StreamedFile(InputFile):
    """A file on the Hub. Each large read is a request, while small ones share cached blocks."""

    is_local = False

    def __init__(self, path: str, url: str, hub: Any) -> None:
        self.path, self._url, self._hub = path, url, hub
        self._lock = threading.Lock()
        self._location: str | None = None
        self._blocks, self._key = shared_recent("blocks from the Hub", _BLOCKS_KEPT), object()
        self.size = _UNKNOWN
        self._block(0)  # whose reply gives the size

    def close(self) -> None:
        pass

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + out.nbytes, "the data")
        if out.nbytes > _BLOCK_BYTES:
            self._fetch(offset, out)
            return
        while out.nbytes:
            number, skipped = divmod(offset, _BLOCK_BYTES)
            data = self._block(number)[skipped : skipped + out.nbytes]
            out[: len(data)] = data
            offset, out = offset + len(data), out[len(data) :]

    def _block(self, number: int) -> memoryview:
        def fetch() -> memoryview:
            data = memoryview(bytearray(_BLOCK_BYTES))
            return data[: self._fetch(number * _BLOCK_BYTES, data)]

        return self._blocks.get((self._key, number), fetch)

    def _fetch(self, offset: int, out: memoryview) -> int:
        """Fill `out` and return the count of bytes, which is short only at the file's end."""
        return call_abandonably(partial(self._fill, offset, out))  # a retry may wait for minutes

    def _fill(self, offset: int, out: memoryview) -> int:
        done = failures = 0
        while done < out.nbytes and offset + done != self.size:
            stop_if_abandoned()
            location = None
            try:
                location = self._resolved()
                done, failures = done + self._fill_from(location, offset + done, out[done:]), 0
            except Exception as error:  # the HTTP client's errors share no base with the Hub's
                failures += 1
                if failures == _ROUNDS:
                    raise fetch_failure(self.path, error) from None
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
        if self.size not in (_UNKNOWN, int(span[2])):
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
