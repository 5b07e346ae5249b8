"""Finding a GGUF file's projector. One folder may hold those of many models, in many types."""

import os
import posixpath
import re
from contextlib import closing

from ..errors import printable
from ..files.hub import HUB, folder_at, parse_address, split_location
from ..files.input_file import InputFiles
from ..model.model import LazyModel
from ..model.naming import MMPROJ, NAME, is_hash, text_in, words_of
from ..plan.presets import find_preset
from ..remarks import collecting, warn
from ..runtimes.architectures import PROJECTOR
from ..source import SourceSpec
from .projector import USUAL_TYPE, projector_path

SENSES = ("vision", "audio")


def projector_beside(source: SourceSpec, model: LazyModel) -> SourceSpec | None:
    """Take the one that is named after the file, or else the F16 or the largest one that fits."""
    commits, (place, own_name) = source.pinned(model).commits, split_location(source.path)
    with closing(InputFiles()) as files:
        files.commits.update(commits)
        names = [name for name in folder_at(place, files).names() if name != own_name]
    specs = {
        name: SourceSpec(_sibling(source.path, name), stream=source.stream, commits=commits)
        for name in names
        if MMPROJ in name.lower() and name.endswith(".gguf") and "/" not in name
    }
    expected = projector_path(re.sub(r"-00001-of-[0-9]{5}(?=\.gguf$)", "", own_name))
    if expected in specs:
        return specs[expected]
    ranks = {}
    for spec in specs.values():
        with collecting(), closing(spec.open(headers_only=True)) as other:
            if _fits(other, model):
                ranks[spec] = stored_type(other) == USUAL_TYPE, other.files.nbytes
    if specs and not ranks:
        warn(
            f"{printable(next(iter(specs)))} has another model's name or width, so it is not taken "
            f"as the projector. If it is this model's, call it {printable(expected)}."
        )
    return max(ranks, key=ranks.__getitem__, default=None)


def stored_type(projector: LazyModel) -> str:
    preset = find_preset(str(projector.setting("general.file_type")))
    return preset.name if preset else USUAL_TYPE


def _sibling(location: str, name: str) -> str:
    if not location.startswith(HUB):
        return os.path.join(os.path.dirname(location), name)
    address = parse_address(location)
    return str(address._replace(inside=posixpath.join(posixpath.dirname(address.inside), name)))


def _fits(projector: LazyModel, model: LazyModel) -> bool:
    widths = {projector.count_setting(f"{sense}.projection_dim") for sense in SENSES} - {0}
    fits = widths <= {model.count_setting("embedding_length")}
    names = {_name(projector), _name(model)} - {()}
    return fits and len(names) < 2 and projector.architecture == PROJECTOR


def _name(model: LazyModel) -> tuple[str, ...]:
    name = text_in(model.metadata, NAME)
    return () if is_hash(name) else tuple(words_of(name.lower()))
