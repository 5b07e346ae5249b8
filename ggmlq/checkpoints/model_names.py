"""What a model is called, going by where it came from. Only a path's last name is ever used."""

import os
import re

from ..files.hub import HUB, parse_address
from ..model.local_paths import is_repository
from ..model.naming import (
    HUB_PAGES,
    REPOSITORY,
    as_title,
    is_hash,
    is_working_name,
    last_name,
    parts_of,
)

_IN_HUB_CACHE = re.compile(r"[/\\]models--([^/\\]+)[/\\]snapshots[/\\][^/\\]+(?:[/\\](.+))?$")


def _hub_place(path: str) -> tuple[str, str] | None:
    """Return the repository and the path within it, for an address or a path in the cache."""
    if path.startswith(HUB):
        return parse_address(path)[:2]
    for spelling in (os.path.abspath(path), os.path.realpath(path)):  # files there link to blobs
        if cached := _IN_HUB_CACHE.search(spelling):
            return cached[1].replace("--", "/", 1), cached[2] or ""
    return None


def repository_of(path: str) -> str | None:
    """Return `owner/name` for an address on the Hub or a path in its cache."""
    place = _hub_place(path)
    return place[0] if place and REPOSITORY.fullmatch(place[0]) else None


def folder_name(path: str) -> str:
    """Return a name that is the same for an address, its folder in the cache, and a clone."""
    place = _hub_place(path)
    name = last_name(place[1] or place[0]) if place else last_name(os.path.realpath(path))
    return as_text(name)


def as_text(name: str) -> str:
    """A path may hold bytes that are not UTF-8, and GGUF's strings may not."""
    return name.encode(errors="replace").decode()


def is_telling(name: str, *, published: bool = False) -> bool:
    """Say whether a name is the model's, and not a hash, `checkpoint-500` or a plain word.

    A model that is published, and so has a card, may well be called by one word.
    """
    if not name or is_hash(name) or is_working_name(name):
        return False
    return published or not re.fullmatch("[a-z]+", name)


def reference_to(mention: str, section: str = "", folder: str | None = None) -> dict[str, str]:
    """Return the fields for a base model or a dataset, given its id, its URL or a local path.

    `folder` is that of the model whose card mentions it.
    """
    pages = HUB_PAGES + section
    repository = mention.removeprefix(pages).rstrip("/")
    is_page = mention.startswith(pages) and REPOSITORY.fullmatch(repository)
    if is_page or is_repository(mention, folder):
        owner, name = repository.split("/")
        return {
            "name": as_title(name),
            "version": parts_of(name, 0).version,
            "organization": as_title(owner),
            "repo_url": pages + repository,
        }
    if mention.startswith(("https://", "http://")):
        return {"repo_url": re.sub(r"(?<=://)[^/]*@", "", mention)}  # without a login
    if cached := _IN_HUB_CACHE.search(mention):
        return {"name": as_title(last_name(cached[1].replace("--", "/", 1)))}
    return {"name": as_title(last_name(mention))}
