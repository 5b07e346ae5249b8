"""Addresses on the Hugging Face Hub, and the folders that they name."""

import json
import os
import posixpath
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from ..errors import (
    BadValueError,
    MissingExtraError,
    MissingPathError,
    printable,
    quoted,
    suggestion,
)
from .folder import Folder
from .hub_streaming import StreamedFile, fetch_failure
from .input_file import InputFile, InputFiles

HUB = "hf://"
_NAME = r"[A-Za-z0-9_.-]+"
_REPOSITORY = re.compile(rf"{_NAME}(/{_NAME})?")
_REVISION = re.compile(r"[A-Za-z0-9_./-]+")
_PAGE = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/.*", re.I | re.S)
_WEIGHT_ENDINGS = (".gguf", ".safetensors", ".sft", ".bin", ".pt", ".pth", ".ckpt")
_FILE_ENDINGS = (*_WEIGHT_ENDINGS, ".json")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NO_LISTING = (403, 404, 405, 501)  # how a mirror that only serves files answers


class HubAddress(NamedTuple):
    repository: str
    inside: str = ""  # a folder or a file
    revision: str | None = None

    def __str__(self) -> str:
        path = f"{self.repository}/{self.inside}" if self.inside else self.repository
        return HUB + (f"{path}@{self.revision}" if self.revision else path)

    @property
    def is_file(self) -> bool:
        return self.inside.lower().endswith(_FILE_ENDINGS)


def parse_address(text: str) -> HubAddress:
    path, at, after = text.removeprefix(HUB).partition("@")
    parts, revision = path.removesuffix("/").split("/"), after or None
    if after.lower().endswith(_FILE_ENDINGS) and "/" in after:  # as in name@revision/file.gguf
        revision, rest = _split_revision(after.split("/"))
        parts += rest
    address = HubAddress("/".join(parts[:2]), "/".join(parts[2:]), revision)
    well_formed = _REPOSITORY.fullmatch(address.repository) and {"", ".", ".."}.isdisjoint(parts)
    if not well_formed or (at and not _REVISION.fullmatch(revision or "")):
        raise BadValueError(f"{quoted(text)} is not of the form hf://owner/name[/file][@revision].")
    return address


def _split_revision(parts: list[str]) -> tuple[str, list[str]]:
    length = 3 if parts[0] == "refs" else 1
    return unquote("/".join(parts[:length])), parts[length:]


def as_location(text: str) -> str:
    """Turn the URL of a page on the Hub into an hf:// address, and leave anything else."""
    if not _PAGE.fullmatch(text) or os.path.exists(text):
        return text
    url = urlsplit(text if "://" in text else f"https://{text}")
    parts = url.path.strip("/").split("/")
    views = [n for n in (2, 1) if parts[n + 1 :] and parts[n] in ("tree", "blob", "resolve", "raw")]
    if parts[0] in ("datasets", "spaces", "collections", "models"):
        raise BadValueError(f"{quoted(text)} is not the page of a model.")
    repository, revision, rest = parts[:2], None, list[str]()
    if views:
        repository = parts[: views[0]]
        revision, rest = _split_revision(parts[views[0] + 1 :])
    inside = parse_qs(url.query).get("show_file_info", [unquote("/".join(rest))])[0]
    return str(HubAddress("/".join(repository), inside, None if revision == "main" else revision))


def is_folder(location: str) -> bool:
    if location.startswith(HUB):
        return not parse_address(location).is_file
    return os.path.isdir(location)


def split_location(location: str) -> tuple[str, str]:
    """Return a file's folder, and its name there."""
    if not location.startswith(HUB):
        return os.path.split(location)
    address = parse_address(location)
    folder, _, name = address.inside.rpartition("/")
    return str(address._replace(inside=folder)), name


def refuse_mistaken_path(path: str) -> None:
    """Explain a path that does not exist and looks like a URL or a repository's name."""
    if os.path.lexists(path):
        return
    if re.match(r"https?://", path, re.I):
        raise MissingPathError(
            f"{printable(path)} is not on the Hugging Face Hub; download it, and give its path."
        )
    owner = path.partition("/")[0]
    looks_local = os.path.exists(owner) or owner.startswith(".") or path.endswith(_FILE_ENDINGS)
    if re.fullmatch(rf"{_NAME}/{_NAME}", path) and not looks_local:
        raise MissingPathError(f"{path} does not exist here. For the Hub, write {HUB}{path}.")


class HubFolder(Folder):
    """A folder on the Hub. A file is fetched when it is first asked for, so nothing else is.

    A file counts as absent only if the Hub says so, or said so earlier for the same commit.
    """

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
        self._snapshot: Path | None = None  # the commit's folder in the cache
        self._cached: Path | None = None  # this folder there, if the Hub gives no listing
        self._list_error: Exception | None = None
        try:
            self._listing: list[str] | None = self._list_pinned() if files.stream else self._list()
        except Exception as error:
            if files.stream:
                raise fetch_failure(path, error) from None
            # The cache may do without the Hub; if not, the first download says why.
            self._listing, self._list_error = self._recalled_listing(), error
        if self._listing is not None and not self.names():
            raise MissingPathError(f"{printable(path)} holds no files; check the folder's name.")

    def _list(self) -> list[str]:
        return list(self._hub.list_repo_files(self._repository, revision=self._revision))

    def _list_pinned(self) -> list[str]:
        """List the files at one commit, since the branch may move during a stream of days."""
        names = self._list()
        if self._branch in self.files.commits or not names:
            return names
        url = self._url(names[0])
        commit = self._hub.get_hf_file_metadata(url, retry_on_errors=True).commit_hash
        if not _COMMIT.fullmatch(commit or ""):
            raise ValueError("the server does not say which commit it serves")
        self._pin(commit)
        return self._list()

    def _pin(self, commit: str) -> None:
        self._revision = self.files.commits[self._branch] = commit

    def _url(self, inside: str) -> str:
        return str(self._hub.hf_hub_url(self._repository, inside, revision=self._revision))

    def names(self) -> list[str]:
        if self._listing is not None:
            prefix = f"{self._folder}/" if self._folder else ""
            return sorted(x.removeprefix(prefix) for x in self._listing if x.startswith(prefix))
        status = getattr(getattr(self._list_error, "response", None), "status_code", None)
        if self._list_error and status not in _NO_LISTING:
            what = f"The list of files in {self.path}"
            raise fetch_failure(what, self._list_error, self._cached_instead())
        return sorted(os.listdir(self._snapshot / self._folder)) if self._snapshot else []

    def _is_not_listed(self, name: str) -> bool:
        return self._listing is not None and self._inside(name) not in self._listing

    def find(self, name: str) -> str | None:
        if self._is_not_listed(name):
            return None
        if self._reads_by_range(name):
            return self._address_of(name)
        if name not in self._found:
            path = self._found[name] = self._fetch(name)
            if path and self._snapshot is None:
                self._stay_in_snapshot(Path(path).parents[self._inside(name).count("/")])
        return self._found[name]

    def open(self, name: str) -> InputFile:
        if self._is_not_listed(name):
            raise MissingPathError(
                f"{printable(self.path)} has no {quoted(name)}.{suggestion(name, self.names())}"
            )
        if self._reads_by_range(name):
            url = self._url(self._inside(name))
            file = self.files.add(StreamedFile(self._address_of(name), url, self._hub))
        else:
            file = super().open(name)
        file.commit = self.files.commits.get(self._branch)
        return file

    def _reads_by_range(self, name: str) -> bool:
        wanted = self.files.headers_only or self.files.stream
        return wanted and not self._list_error and name.lower().endswith(_WEIGHT_ENDINGS)

    def _inside(self, name: str) -> str:
        return posixpath.join(self._folder, name)

    def _address_of(self, name: str) -> str:
        return str(parse_address(self.path)._replace(inside=self._inside(name)))

    def _stay_in_snapshot(self, snapshot: Path) -> None:
        """Pin the commit, since the branch may move, and keep its listing for runs offline."""
        self._snapshot = snapshot
        if not _COMMIT.fullmatch(snapshot.name):
            return
        self._pin(snapshot.name)
        if not self._list_error:
            with suppress(OSError):  # the cache may be read-only
                _listing_path(snapshot.parents[1], snapshot.name).write_text(
                    json.dumps(self._listing), "utf-8"
                )

    def _recalled_listing(self) -> list[str] | None:
        """Return the cached commit's listing, if an earlier run or `hf download` kept it."""
        cache = Path(
            self._hub.constants.HF_HUB_CACHE, f"models/{self._repository}".replace("/", "--")
        )
        commit = self._revision or "main"
        try:
            if not _COMMIT.fullmatch(commit):
                commit = (cache / "refs" / commit).read_text("utf-8")
            if (snapshot := cache / "snapshots" / commit / self._folder).is_dir():
                self._cached = snapshot
            if (path := _listing_path(cache, commit)).exists():
                names = list(json.loads(path.read_bytes()))
            else:
                tree = self._hub.get_cached_repo_tree(self._repository, revision=commit)
                names = [file.path for file in tree]
        except Exception:  # older versions of huggingface_hub keep none
            return None
        self._pin(commit)
        return names

    def _cached_instead(self) -> str:
        """Name the cached folder, which only the user can know to be complete without a listing."""
        if self._cached is None:
            return ""
        folder = printable(str(self._cached))
        return f" Run once online; or, if {folder} has all of the model's files, give its path."

    def _fetch(self, name: str) -> str | None:
        hub, place = self._hub, (self._repository, self._inside(name))
        if self._listing is None:
            cached = hub.try_to_load_from_cache(*place, revision=self._revision)
            if cached is hub._CACHED_NO_EXIST and self._snapshot:
                return None
        try:
            return str(hub.hf_hub_download(*place, revision=self._revision))
        except hub.utils.LocalEntryNotFoundError as error:
            remedy = self._cached_instead() if self._listing is None else ""
            raise fetch_failure(self._address_of(name), error.__cause__ or error, remedy) from None
        except Exception as error:  # its HTTP client's errors share no base with its own
            if isinstance(error, hub.utils.EntryNotFoundError) and self._listing is None:
                return None
            if isinstance(error, OSError) and error.errno:
                raise
            raise fetch_failure(self._address_of(name), error) from None


def _listing_path(cache: Path, commit: str) -> Path:
    return cache / f".ggmlq-files-{commit}.json"


def folder_at(path: str, files: InputFiles) -> Folder:
    return (HubFolder if path.startswith(HUB) else Folder)(path, files)
