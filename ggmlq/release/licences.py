"""A model's licence: its files, and its name as the Hub takes it."""

import os
import re
from collections.abc import Container, Iterable
from pathlib import Path

from ..adapters.reading import is_lone_file
from ..checkpoints.description import folder_name
from ..files.hub import folder_at, is_folder, split_location
from ..files.input_file import InputFiles
from .identity import Identity, as_file_name
from .record import Record

# These are uploaded, so `notice_to_staff.txt`, `LICENSE.key` and `LICENSE.bak` must not match.
_FILE = re.compile(
    r"(?!.*(?i:key|\.(bak|orig|old)))([A-Z0-9]+[-_])?(LICEN[CS]E|NOTICE|USE_POLICY)[\w.-]{0,40}"
    r"|(?i:(model[-_])?(licen[cs]e|notice|use_policy)([-_](model|code))?(\.(md|txt|pdf))?)"
)
_MOST_LICENCE_BYTES = 1 << 20

# The Hub refuses a card that names any other.
_HUB_NAMES = frozenset(
    """afl-3.0 agpl-3.0 apache-2.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m
    bigscience-bloom-rail-1.0 bigscience-openrail-m bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear
    bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0
    cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0
    cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0 cdla-permissive-2.0 cdla-sharing-1.0
    creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0 eupl-1.1 eupl-1.2
    fair-noncommercial-research-license gemma gfdl gpl gpl-2.0 gpl-3.0 grok2-community h-research
    intel-research isc lgpl lgpl-2.1 lgpl-3.0 lgpl-lr llama2 llama3 llama3.1 llama3.2 llama3.3
    llama4 lppl-1.3c mit mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1 openmdw-1.0 openrail openrail++
    osl-3.0 other pddl postgresql unknown unlicense wtfpl zlib""".split()
)


def _hub_spelling(text: str) -> str:
    return re.sub(r"[^a-z0-9.+]+", "-", text.lower()).strip("-")


def _hub_name(text: str) -> str:
    """Return `apache-2.0` for `Apache License 2.0`, and `other` for what the Hub does not know."""
    spellings = map(_hub_spelling, (text, re.sub(r"\blicen[cs]e\b", "", text, flags=re.I)))
    return next((name for name in spellings if name in _HUB_NAMES), "other")


def licence_fields(identity: Identity, files: Container[str]) -> dict[str, str | list[str]]:
    """Return the keys for a card's front matter. A link is a URL, or one of the given files."""
    stated = [text for text in identity.text("license").split(",") if text.strip()]
    own_name, link = identity.text("license.name"), identity.text("license.link")
    names = list(dict.fromkeys(map(_hub_name, stated))) or ["other"] * bool(own_name)
    if "other" in names and not own_name:
        own_name = " ".join(text for text in stated if _hub_name(text) == "other")
    own_name = _hub_spelling(own_name.replace("+", "-plus")) or "other" * ("other" in names)
    link = link.removeprefix("./")
    return {
        "license": names[0] if len(names) == 1 else names,
        "license_name": own_name,
        "license_link": link if link in files or re.fullmatch(r"https?://\S+", link) else "",
    }


def read_licences(source: str, adapters: Iterable[str]) -> dict[str, bytes]:
    """Return the licence files of all that is in the model, since many ask to go with every copy.

    A merged adapter's get its name in front, unless they say what another file does already.
    """
    licences = _licences_in(source)
    for path in adapters:
        if is_lone_file(path):  # so the folder may be anybody's
            continue
        place = path if is_folder(path) else split_location(path)[0] or os.curdir
        for name, terms in _licences_in(place).items():
            if terms not in licences.values():
                own = f"{as_file_name(folder_name(place)) or 'adapter'}-{name}"
                licences[f"{len(licences)}-{own}" if own in licences else own] = terms
    return licences


def _licences_in(source: str) -> dict[str, bytes]:
    if not is_folder(source):
        return {}
    folder = folder_at(source, InputFiles())
    paths = {name: folder.find(name) for name in sorted(filter(_FILE.fullmatch, folder.names()))}
    return {
        name: Path(path).read_bytes()
        for name, path in paths.items()
        if path and os.path.isfile(path) and os.path.getsize(path) <= _MOST_LICENCE_BYTES
    }


def not_yet_copied(record: Record, licences: dict[str, bytes]) -> list[str]:
    paths = {name: Path(record.path(name)) for name in licences}
    return [
        n for n, path in paths.items() if not path.is_file() or path.read_bytes() != licences[n]
    ]
