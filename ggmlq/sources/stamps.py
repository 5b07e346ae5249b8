"""Telling whether a source is the same one, without reading all of it."""

import hashlib
import os
from contextlib import closing
from typing import NamedTuple

from ..containers.input_file import InputFile, InputFiles
from ..model.model import LazyModel

_SAMPLES, _SAMPLE_BYTES = 16, 4096


class Stamp(NamedTuple):
    name: str
    size: int
    version: str  # the Hub's commit, or the time of the last change
    sample: str = ""  # a digest of some bytes, since tools may set that time


def _stamp(file: InputFile) -> Stamp:
    if file.commit is not None:
        return Stamp(os.path.basename(file.path).partition("@")[0], file.size, file.commit)
    digest = hashlib.sha256()
    with closing(InputFile(file.path)) as reader:  # `file` may be closed
        count = min(reader.size, _SAMPLE_BYTES)
        for number in range(_SAMPLES + 1):
            digest.update(reader.read((reader.size - count) * number // _SAMPLES, count).data)
    return Stamp(os.path.basename(file.path), file.size, str(file.modified), digest.hexdigest())


def file_stamp(path: str) -> Stamp:
    with closing(InputFile(path)) as file:
        return _stamp(file)


def source_stamps(source: LazyModel) -> list[Stamp]:
    assert isinstance(source.files, InputFiles)
    return sorted({_stamp(file) for file in source.files})
