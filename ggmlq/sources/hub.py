"""A checkpoint's or an adapter's files on the Hugging Face Hub."""

import os
import re
from typing import Any

from ..containers.folder import Folder
from ..containers.input_file import InputFiles
from ..errors import BadValueError, MissingExtraError, MissingPathError, printable, quoted
from ..remarks import warn

HUB = "hf://"
_REPOSITORY = re.compile(r"hf://([\w.-]+(?:/[\w.-]+)?)/?(?:@([\w./-]+))?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


class HubFolder(Folder):
    """A file is fetched when it is first asked for, so nothing else is."""

    def __init__(self, path: str, files: InputFiles) -> None:
        super().__init__(path, files)
        address = _REPOSITORY.fullmatch(path)
        if not address:
            raise BadValueError(f"{quoted(path)} is not of the form hf://owner/name[@revision].")
        self._repository, self._revision = address[1], address[2]
        try:
            import huggingface_hub
            import huggingface_hub.utils
        except ImportError:
            raise MissingExtraError(
                f"{printable(path)} needs ggmlq's `hub` extra: pip install huggingface_hub"
            ) from None
        self._hub: Any = huggingface_hub
        self._found: dict[str, str | None] = {}
        try:
            self._names = list(self._hub.list_repo_files(self._repository, revision=self._revision))
        except Exception:  # the cache may do without the Hub; if not, the first download says why
            self._names = []

    def names(self) -> list[str]:
        return sorted(self._names)

    def find(self, name: str) -> str | None:
        if self._names and name not in self._names:
            return None
        if name not in self._found:
            first = not any(self._found.values())
            path = self._found[name] = self._fetch(name, first)
            commit = os.path.basename(os.path.dirname(path or ""))
            if first and _COMMIT.fullmatch(commit):  # the branch may move between two files
                self._revision = commit
        return self._found[name]

    def _fetch(self, name: str, first: bool) -> str | None:
        try:
            return str(self._hub.hf_hub_download(self._repository, name, revision=self._revision))
        except self._hub.utils.LocalEntryNotFoundError as error:
            if first or self._names:
                raise self._failure(name, error.__cause__ or error) from None
            warn(
                f"{printable(self.path)}: the Hub did not answer and {printable(name)} is not in "
                "the cache, so it is taken not to exist."
            )
            return None
        except self._hub.utils.EntryNotFoundError:
            return None
        except Exception as error:  # its HTTP client's errors share no base with its own
            if isinstance(error, OSError) and error.errno:
                raise
            raise self._failure(name, error) from None

    def _failure(self, name: str, error: BaseException) -> MissingPathError:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        return MissingPathError(
            f"{printable(self.path)}: {printable(name)} could not be fetched ({printable(cause)}). "
            "Check the name, the revision and the connection; a gated model needs `hf auth login`."
        )


def folder_at(path: str, files: InputFiles) -> Folder:
    return (HubFolder if path.startswith(HUB) else Folder)(path, files)
