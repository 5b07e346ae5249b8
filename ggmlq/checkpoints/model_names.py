"""What a model is called, going by where it came from. No more of a path than its last name."""

import os
import re
from collections.abc import Sequence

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
    """The repository, and the path within it."""
    if path.startswith(HUB):
        return parse_address(path)[:2]
    for spelling in (os.path.abspath(path), os.path.realpath(path)):  # files there link to blobs
        if cached := _IN_HUB_CACHE.search(spelling):
            return cached[1].replace("--", "/", 1), cached[2] or ""
    return None


def repository_of(path: str) -> str | None:
    """`owner/name`, for an address on the Hub or a path in its cache."""
    place = _hub_place(path)
    return place[0] if place and REPOSITORY.fullmatch(place[0]) else None


def folder_name(path: str) -> str:
    """The same for an address, its folder in the Hub's cache, and a clone of it."""
    place = _hub_place(path)
    name = last_name(place[1] or place[0]) if place else last_name(os.path.realpath(path))
    return as_text(name)


def as_text(name: str) -> str:
    """A path may hold bytes that are not UTF-8, and GGUF's strings may not."""
    return name.encode(errors="replace").decode()


def is_telling(name: str, *, published: bool = False) -> bool:
    """People keep a model under a hash, `checkpoint-500` or a plain word without meaning its name.

    One that is published, and so has a card, may well be called by one word.
    """
    if not name or is_hash(name) or is_working_name(name):
        return False
    return published or not re.fullmatch("[a-z]+", name)


def reference_to(mention: str, section: str = "", near: Sequence[str] = ()) -> dict[str, str]:
    """The fields for a base model or a dataset that is given by its id, its URL or a local path.

    `near` has the folders that a relative path may start from.
    """
    pages = HUB_PAGES + section
    repository = mention.removeprefix(pages).rstrip("/")
    is_page = mention.startswith(pages) and REPOSITORY.fullmatch(repository)
    if is_page or is_repository(mention, near):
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
