"""What a model is called, going by where it came from. No more of a path than its last name."""

import os
import re

from ..model.naming import HUB_PAGES, REPOSITORY, as_title, is_hash, last_name, parts_of
from .hub_address import HUB, parse_address

_IN_HUB_CACHE = re.compile(r"[/\\]models--([^/\\]+)[/\\]snapshots[/\\][^/\\]+(?:[/\\](.+))?$")
_WORKING_WORD = (
    r"model|weights|checkpoint|ckpt|output|out|merged|final|best|last|latest|saved|export|hf"
    r"|pytorch|diffusion|consolidated|global|step|epoch|iter|tmp|[0-9]+"
)
_WORKING_NAME = re.compile(rf"(?>(?:(?:{_WORKING_WORD})(?![a-z])[-_ .]?+)+)", re.I)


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
    if not name or is_hash(name) or _WORKING_NAME.fullmatch(name):
        return False
    return published or not re.fullmatch("[a-z]+", name)


def reference_to(mention: str, section: str = "") -> dict[str, str]:
    """The fields for a base model or a dataset that is given by its id, its URL or a local path."""
    pages = HUB_PAGES + section
    repository = mention.removeprefix(pages).rstrip("/")
    if REPOSITORY.fullmatch(repository):
        owner, name = repository.split("/")
        return {
            "name": as_title(name),
            "version": parts_of(name, 0).version,
            "organization": as_title(owner),
            "repo_url": pages + repository,
        }
    if mention.startswith(("https://", "http://")):
        return {"repo_url": mention}
    if cached := _IN_HUB_CACHE.search(mention):
        return {"name": as_title(last_name(cached[1].replace("--", "/", 1)))}
    return {"name": as_title(last_name(mention))}
