"""Trying a request to the Hub again, after longer and longer waits."""

import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ..encoding.threads import stop_if_abandoned
from ..errors import MissingPathError, printable

Result = TypeVar("Result")

BRIEFLY = (0.25, 0.5, 1.0, 2.0)  # seconds; for a start, where the Hub may be out of reach
PATIENTLY = (*BRIEFLY, 4.0, 8.0, 16.0, 32.0)
_LONGEST_WAIT = 600
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)


class LastingError(Exception):
    """A fault of the server's that another try would not mend."""


def retried(request: Callable[[], Result], waits: tuple[float, ...]) -> Result:
    for wait in waits:
        try:
            return request()
        except Exception as error:  # the HTTP client's errors share no base with the Hub's
            response = response_of(error)
            if not _may_pass(error, response):
                raise
            _sleep(max(wait, _wait_asked_for(response)))
    return request()


def response_of(error: BaseException) -> Any:
    """huggingface_hub wraps a failed request in an error about its cache."""
    response = getattr(error, "response", None)
    return getattr(error.__cause__, "response", None) if response is None else response


def _may_pass(error: Exception, response: Any) -> bool:
    if response is not None:
        return response.status_code in _PASSING_STATUSES
    is_the_disks = isinstance(error, OSError) and error.filename is not None
    return not (is_the_disks or isinstance(error, LastingError))


def _wait_asked_for(response: Any) -> int:
    headers = getattr(response, "headers", {})
    seconds = re.fullmatch(r"([0-9]{1,9})", headers.get("Retry-After", ""))
    if seconds is None and getattr(response, "status_code", None) == 429:
        seconds = re.search(r"\bt=([0-9]{1,9})", headers.get("RateLimit", ""))
    return min(int(seconds[1]), _LONGEST_WAIT) if seconds else 0


def _sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        stop_if_abandoned()
        time.sleep(min(left, 0.1))


def fetch_failure(what: str, error: BaseException) -> MissingPathError:
    """In the Hub's own words, where it gave any."""
    stated = getattr(response_of(error), "headers", {}).get("X-Error-Message")
    cause = " ".join(str(stated or getattr(error, "server_message", None) or error).split())
    return MissingPathError(
        f"{printable(what)} could not be fetched ({printable(cause[:400].rstrip('.'))}). Check the "
        "name, the revision and the connection; a gated or private model needs `hf auth login`."
    )
