"""A checkpoint's or an adapter's files on the Hugging Face Hub."""

import os
import posixpath
import re
from functools import partial
from typing import Any

from ..containers.folder import Folder
from ..containers.input_file import InputFile, InputFiles
from ..errors import MissingExtraError, MissingPathError, printable, quoted, suggestion
from ..remarks import warn
from .hub_address import HUB, WEIGHT_ENDINGS, HubAddress, parse_address
from .hub_file import HeaderFile, StreamedFile
from .hub_retries import BRIEFLY, PATIENTLY, fetch_failure, retried

_COMMIT = re.compile(r"[0-9a-f]{40}")


class HubFolder(Folder):
    """A file is fetched when it is first asked for, so nothing else is."""

    def __init__(self, path: str, files: InputFiles) -> None:
        super().__init__(path, files)
        self._repository, self._folder, revision = parse_address(path)
        self._branch = str(HubAddress(self._repository, revision=revision))
        self._revision = files.commits.get(self._branch, revision)
        try:
            import huggingface_hub
            import huggingface_hub.utils
        except ImportError:
            raise MissingExtraError(
                f"{printable(path)} needs ggmlq's `hub` extra: pip install huggingface_hub"
            ) from None
        self._hub: Any = huggingface_hub
        self._found: dict[str, str | None] = {}
        self._names: list[str] = []
        self._listed = False
        try:
            names = self._list_pinned() if files.stream else self._list()
        except Exception as error:
            if files.stream:
                raise fetch_failure(path, error) from None
            return  # the cache may do without the Hub; if not, the first download says why
        prefix = f"{self._folder}/" if self._folder else ""
        self._names = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        self._listed = True
        if not self._names:
            raise MissingPathError(f"{printable(path)} holds no files; check the folder's name.")

    def _list(self) -> list[str]:
        return list(self._hub.list_repo_files(self._repository, revision=self._revision))

    def _list_pinned(self) -> list[str]:
        """A stream may take days, and the branch may move meanwhile."""
        names = retried(self._list, BRIEFLY)
        if self._branch in self.files.commits or not names:
            return names
        ask = partial(self._hub.get_hf_file_metadata, self._url(names[0]))
        commit = retried(ask, PATIENTLY).commit_hash
        if not _COMMIT.fullmatch(commit or ""):
            raise ValueError("the server does not say which commit it serves")
        self._pin(commit)
        return retried(self._list, PATIENTLY)

    def _pin(self, commit: str) -> None:
        self._revision = self.files.commits[self._branch] = commit

    def _url(self, inside: str) -> str:
        return str(self._hub.hf_hub_url(self._repository, inside, revision=self._revision))

    def names(self) -> list[str]:
        return sorted(self._names)

    def find(self, name: str) -> str | None:
        if self._listed and name not in self._names:
            return None
        if self._reads_by_range(name):
            return self._address_of(name)
        if name not in self._found:
            first = not any(self._found.values())
            path = self._found[name] = self._fetch(name, first)
            if first and path:
                self._stay_in_snapshot(path, name)
        return self._found[name]

    def open(self, name: str) -> InputFile:
        if self._listed and name not in self._names:
            raise MissingPathError(
                f"{printable(self.path)} has no {quoted(name)}.{suggestion(name, self._names)}"
            )
        if self._reads_by_range(name):
            kind = HeaderFile if self.files.headers_only else StreamedFile
            url = self._url(self._inside(name))
            file = self.files.add(kind(self._address_of(name), url, self._hub))
        else:
            file = super().open(name)
        file.commit = self.files.commits.get(self._branch)
        return file

    def _reads_by_range(self, name: str) -> bool:
        wanted = self.files.headers_only or self.files.stream
        return wanted and self._listed and name.lower().endswith(WEIGHT_ENDINGS)

    def _inside(self, name: str) -> str:
        return posixpath.join(self._folder, name)

    def _address_of(self, name: str) -> str:
        return str(parse_address(self.path)._replace(inside=self._inside(name)))

    def _stay_in_snapshot(self, path: str, name: str) -> None:
        """The branch may move between two files."""
        snapshot = path
        for _ in self._inside(name).split("/"):
            snapshot = os.path.dirname(snapshot)
        if _COMMIT.fullmatch(os.path.basename(snapshot)):
            self._pin(os.path.basename(snapshot))
        if not self._listed:
            self._names = os.listdir(os.path.join(snapshot, self._folder))

    def _fetch(self, name: str, first: bool) -> str | None:
        download = partial(
            self._hub.hf_hub_download, self._repository, self._inside(name), revision=self._revision
        )
        try:
            return str(retried(download, PATIENTLY if self.files.stream else ()))
        except self._hub.utils.LocalEntryNotFoundError as error:
            if first or self._listed:
                raise fetch_failure(self._address_of(name), error.__cause__ or error) from None
            if not self._hub.constants.HF_HUB_OFFLINE:  # which asks for just this
                warn(
                    f"{printable(self.path)}: the Hub did not answer and {printable(name)} is not "
                    "in the cache, so it is taken not to exist."
                )
            return None
        except self._hub.utils.EntryNotFoundError:
            return None
        except Exception as error:  # its HTTP client's errors share no base with its own
            if isinstance(error, OSError) and error.errno:
                raise
            raise fetch_failure(self._address_of(name), error) from None


def folder_at(path: str, files: InputFiles) -> Folder:
    return (HubFolder if path.startswith(HUB) else Folder)(path, files)
