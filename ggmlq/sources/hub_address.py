"""The ways of naming a model, a folder or a file on the Hugging Face Hub."""

import os
import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from ..errors import BadValueError, MissingPathError, printable, quoted

HUB = "hf://"
_NAME = r"[A-Za-z0-9_.-]+"
_REPOSITORY = re.compile(rf"{_NAME}(/{_NAME})?")
_REVISION = re.compile(r"[A-Za-z0-9_./-]+")
_PAGE = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/.*", re.I | re.S)
WEIGHT_ENDINGS = (".gguf", ".safetensors", ".sft", ".bin", ".pt", ".pth", ".ckpt")
_FILE_ENDINGS = (*WEIGHT_ENDINGS, ".json")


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
    """A page's URL as an hf:// address; anything else as it is."""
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
    """A file's folder, and its name there."""
    if not location.startswith(HUB):
        return os.path.split(location)
    address = parse_address(location)
    folder, _, name = address.inside.rpartition("/")
    return str(address._replace(inside=folder)), name


def refuse_mistaken_path(path: str) -> None:
    """What is no local path, but looks like an address."""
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
