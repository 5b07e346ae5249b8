"""llama.cpp's library, which is loaded only in a child process."""

import re
from importlib import import_module
from typing import Any

from ..errors import (
    GgmlqError,
    MissingExtraError,
    RuntimeFailedError,
    UnknownArchitectureError,
    printable,
)

_LOG_ERROR = 4
_LACKS_ARCHITECTURE = re.compile("(unknown|unsupported) model architecture")


class Library:
    """The bindings, with the errors that llama.cpp logs while it works on one model."""

    def __init__(self, model_name: str) -> None:
        try:
            self.llama: Any = import_module("llama_cpp.llama_cpp")
        except (ImportError, OSError, RuntimeError) as error:
            raise MissingExtraError(
                f"llama-cpp-python does not load ({printable(error)}); reinstall it."
            ) from None
        self._model_name = model_name
        self.complaints: list[str] = []
        # ctypes frees a callback that nothing refers to.
        self.log_callback = self.llama.llama_log_callback(self._log)
        self.llama.llama_log_set(self.log_callback, None)
        self.llama.llama_backend_init()

    def _log(self, level: int, text: bytes, _: object) -> None:
        if level == _LOG_ERROR:
            self.complaints.append(text.decode(errors="replace").strip())

    def error(self, action: str) -> GgmlqError:
        """Return the error for an action that failed, with llama.cpp's first complaint."""
        reason = self.complaints[0][:300] if self.complaints else "it gave no reason"
        message = f"llama.cpp cannot {action} {printable(self._model_name)}: {printable(reason)}."
        if _LACKS_ARCHITECTURE.search(reason):
            return UnknownArchitectureError(f"{message} A newer llama-cpp-python may have it.")
        return RuntimeFailedError(message)
