"""A file on the Hub that is read by range, for its header."""

import math
import re
import threading
from typing import Any

from ..containers.input_file import InputFile
from ..errors import MissingPathError, printable

_BLOCK = 256 << 10
_MOST_BLOCKS = 128
_TIMEOUT = 60


class HubFile(InputFile):
    """A header is read in many small steps, so whole blocks are fetched and kept."""

    is_local = False

    def __init__(self, path: str, url: str, hub: Any) -> None:
        self.path, self._url, self._hub = path, url, hub
        self._lock = threading.Lock()
        self._blocks: dict[int, bytes] = {}
        self._fetch(0, 1)

    def close(self) -> None:
        self._blocks.clear()

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + out.nbytes, "the data")
        with self._lock:
            while out.nbytes:
                number, skipped = divmod(offset, _BLOCK)
                if number not in self._blocks:
                    self._fetch(
                        number, min(math.ceil((skipped + out.nbytes) / _BLOCK), _MOST_BLOCKS)
                    )
                data = self._blocks[number][skipped : skipped + out.nbytes]
                out[: len(data)] = data
                offset, out = offset + len(data), out[len(data) :]

    def _fetch(self, first: int, count: int) -> None:
        start, stop = first * _BLOCK, (first + count) * _BLOCK
        try:
            self.size, data = self._download(start, stop)
        except Exception as error:  # the HTTP client's errors share no base with the Hub's
            raise fetch_failure(self.path, error) from None
        if len(self._blocks) + count > _MOST_BLOCKS:
            self._blocks.clear()
        for number in range(count):
            self._blocks[first + number] = data[number * _BLOCK : (number + 1) * _BLOCK]

    def _download(self, start: int, stop: int) -> tuple[int, bytes]:
        """The file's size, and those of these bytes that it has."""
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with self._request(self._hub.utils.build_hf_headers() | headers) as response:
            self._hub.utils.hf_raise_for_status(response)
            span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
            if span is None or int(span[1]) != start:
                raise ValueError("the server does not send parts of files")
            size = int(span[2])
            data = response.read() if hasattr(response, "read") else response.content
        if len(data) != min(stop, size) - start:
            raise ValueError("the reply was cut off")
        return size, data

    def _request(self, headers: dict[str, str]) -> Any:
        """The body is not read yet, since a server may send all of the file."""
        session = self._hub.utils.get_session()
        if callable(session.stream):  # httpx; older versions use requests
            return session.stream("GET", self._url, headers=headers, timeout=_TIMEOUT)
        return session.get(self._url, headers=headers, timeout=_TIMEOUT, stream=True)


def fetch_failure(what: str, error: BaseException) -> MissingPathError:
    """In the Hub's own words, where it gave any."""
    response = getattr(error, "response", None)
    stated = getattr(response, "headers", {}).get("X-Error-Message")
    cause = " ".join(str(stated or getattr(error, "server_message", None) or error).split())
    return MissingPathError(
        f"{printable(what)} could not be fetched ({printable(cause[:400].rstrip('.'))}). Check the "
        "name, the revision and the connection; a gated or private model needs `hf auth login`."
    )
