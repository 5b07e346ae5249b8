"""Fetching any bytes of one file on the Hub, through huggingface_hub's session and login."""

import re
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ..encoding.threads import stop_if_abandoned
from .hub_retries import LastingError, fetch_failure, response_of, retried

_TIMEOUT = 30
_REFUSALS = (400, 401, 403, 404, 410)
_CHUNK = 256 << 10


class Ranges:
    """Safe to use from any thread."""

    def __init__(self, path: str, url: str, hub: Any, waits: tuple[float, ...]) -> None:
        self._path, self._url, self._hub, self._waits = path, url, hub, waits
        # The Hub limits requests, and the storage that it redirects to does not.
        self._storage_url: str | None = None
        self.size: int | None = None  # known after the first reply

    def fill(self, offset: int, out: memoryview) -> int:
        """Returns the count, which is less than asked for only at the file's end."""
        done = 0
        while done < out.nbytes and (self.size is None or offset + done < self.size):
            try:
                done += retried(partial(self._fill_some, offset + done, out[done:]), self._waits)
            except Exception as error:  # the HTTP client's errors share no base with the Hub's
                raise fetch_failure(self._path, error) from None
        return done

    def _fill_some(self, offset: int, out: memoryview) -> int:
        if storage_url := self._storage_url:
            try:
                return self._fill_from(storage_url, offset, out)
            except Exception as error:
                if getattr(response_of(error), "status_code", None) not in _REFUSALS:
                    raise
                self._storage_url = None  # its signature has expired
        return self._fill_from(self._url, offset, out)

    def _fill_from(self, url: str, offset: int, out: memoryview) -> int:
        """What arrived before a connection broke is kept."""
        with self._request(url, offset, offset + out.nbytes - 1) as response:
            self._hub.utils.hf_raise_for_status(response)
            self._check_range(response.headers.get("Content-Range", ""), offset)
            if str(response.url) != url:
                self._storage_url = str(response.url)
            done = 0
            try:
                for chunk in _chunks(response):
                    stop_if_abandoned()
                    count = min(len(chunk), out.nbytes - done)
                    out[done : done + count] = chunk[:count]
                    done += count
                    if count < len(chunk):
                        break
            except Exception:
                if not done:
                    raise
        if not done:
            raise ConnectionError("the reply was cut off")
        return done

    def _check_range(self, stated: str, offset: int) -> None:
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", stated)
        if span is None or int(span[1]) != offset:
            raise LastingError("the server does not send parts of files")
        if self.size not in (None, int(span[2])):
            raise LastingError("its size changed while it was being read")
        self.size = int(span[2])

    def _request(self, url: str, first: int, last: int) -> Any:
        """The body is not read yet, since a server may send all of the file."""
        headers = {"Range": f"bytes={first}-{last}", "Accept-Encoding": "identity"}
        if urlsplit(url)[:2] == urlsplit(self._url)[:2]:  # the login is for the Hub alone
            headers |= self._hub.utils.build_hf_headers()
        session = self._hub.utils.get_session()
        if callable(session.stream):  # httpx; older versions use requests
            return session.stream("GET", url, headers=headers, timeout=_TIMEOUT)
        return session.get(url, headers=headers, timeout=_TIMEOUT, stream=True)


def _chunks(response: Any) -> Any:
    if hasattr(response, "iter_bytes"):
        return response.iter_bytes()
    return response.iter_content(_CHUNK)
