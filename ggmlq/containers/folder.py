"""A checkpoint's or an adapter's files."""

import os

from ..containers.input_file import InputFile
from ..containers.recognise import refuse_impostors
from ..errors import MissingPathError, printable
from ..parsing.settings import Settings
from ..parsing.text_files import parse_json, read_text
from .input_file import InputFiles

_MAX_TEXT_BYTES = 256 << 20


class Folder:
    """Every file that is read is added to `files`, whose owner closes them."""

    def __init__(self, path: str, files: InputFiles) -> None:
        self.path, self.files = path, files

    def find(self, name: str) -> str | None:
        path = os.path.join(self.path, name)
        return path if os.path.exists(path) else None

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path or os.curdir))

    def open(self, name: str) -> InputFile:
        path = self.find(name)
        if path is None:
            raise MissingPathError(
                f"{printable(os.path.join(self.path, name))} is missing; download it too."
            )
        return self.files.open(path)

    def text(self, name: str) -> str:
        file = self.open(name)
        refuse_impostors(file)
        file.close()
        return read_text(file.path, _MAX_TEXT_BYTES)

    def settings(self, name: str, *, required: bool = False) -> Settings:
        origin = os.path.join(self.path, name)
        present = required or self.find(name)
        return Settings(parse_json(self.text(name), origin) if present else {}, origin)
