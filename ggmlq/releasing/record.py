"""What a release's folder holds, so that a second run keeps what is finished.

The record is a hidden file in the folder. It has digests of the inputs, and no paths.
"""

import hashlib
import json
import os
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from ..containers.output_file import save_bytes
from ..errors import BadValueError, printable
from ..model.naming import last_name
from ..parsing.settings import Settings
from ..parsing.text_files import parse_json, read_text

NAME = ".ggmlq-release.json"
_VERSION = 1


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def stamp(path: str) -> list[int]:
    """What changes when a file does. Reading a whole model to tell would take minutes."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return []
    return [status.st_size, status.st_mtime_ns]


@dataclass(eq=False)
class Product:
    """One target's file or shards, the calibration, or the chart."""

    inputs: str  # a digest of what all of a run's products are made from
    own_inputs: str  # and of what only this one is
    stamps: dict[str, list[int]]  # by name
    facts: dict[str, float | str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """Of its first file."""
        return next(iter(self.stamps))

    @property
    def nbytes(self) -> int:
        return sum(size for size, _ in self.stamps.values())


class Record:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.products: dict[str, Product] = {}
        self.claimed: set[str] = set()  # names that were about to be written
        with suppress(FileNotFoundError):
            self._read(os.path.join(folder, NAME))

    def _read(self, path: str) -> None:
        try:
            document = Settings(parse_json(read_text(path), path), path)
            if document.get("version") != _VERSION:
                raise document.wrong("version", f"{_VERSION}, the one that this ggmlq reads")
            self.claimed = set(document.strings("claimed"))
            if not all(map(_is_plain_name, self.claimed)):
                raise document.wrong("claimed", "names of files in its own folder")
            products = document.section("products")
            for key in products.values:
                self.products[key] = _product(products.section(key))
        except BadValueError as error:
            raise BadValueError(
                f"{error} Delete it, and the files that it lists, to start afresh."
            ) from None

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def is_intact(self, product: Product) -> bool:
        return all(stamp(self.path(name)) == known for name, known in product.stamps.items())

    def finished(self, key: str, inputs: str, own_inputs: str = "") -> Product | None:
        product = self.products.get(key)
        if product is None or (product.inputs, product.own_inputs) != (inputs, own_inputs):
            return None
        return product if self.is_intact(product) else None

    def refuse_foreign(self, names: Iterable[str]) -> None:
        own = self.claimed.union(*(product.stamps for product in self.products.values()))
        for name in names:
            if name not in own and os.path.lexists(self.path(name)):
                raise BadValueError(
                    f"{printable(self.path(name))} is in the way, and no release wrote it; move "
                    "it, or choose another folder."
                )

    def claim(self, names: list[str]) -> None:
        """Before they are written, so that a run that is killed just after still knows them."""
        self.refuse_foreign(names)
        self.claimed.update(names)
        self.save()

    def add(self, key: str, inputs: str, own_inputs: str, names: list[str]) -> Product:
        self.remove(key, but=names)
        self.claimed.difference_update(names)
        stamps = {name: stamp(self.path(name)) for name in names}
        self.products[key] = Product(inputs, own_inputs, stamps)
        return self.products[key]

    def rename(self, key: str, name: str) -> None:
        """For a product of one file."""
        product = self.products[key]
        if product.name != name:
            self.claim([name])
            os.replace(self.path(product.name), self.path(name))
            self.claimed.remove(name)
            product.stamps = {name: stamp(self.path(name))}
            self.save()

    def remove(self, key: str, but: Container[str] = ()) -> None:
        """A file that somebody has changed stays, and is theirs from now on."""
        older = self.products.pop(key, None)
        for name, known in older.stamps.items() if older else ():
            if name not in but and stamp(self.path(name)) == known:
                os.unlink(self.path(name))

    def forget_missing(self) -> None:
        """So that a file which later takes such a name is not mistaken for a release's."""
        self.claimed = {name for name in self.claimed if stamp(self.path(name))}
        for key, product in list(self.products.items()):
            if not any(stamp(self.path(name)) for name in product.stamps):
                del self.products[key]

    def close(self) -> None:
        self.forget_missing()
        if self.products or self.claimed:
            self.save()
        else:
            with suppress(FileNotFoundError):
                os.unlink(self.path(NAME))

    def save(self) -> None:
        products = {key: asdict(product) for key, product in self.products.items()}
        document = {"version": _VERSION, "claimed": sorted(self.claimed), "products": products}
        save_bytes(self.path(NAME), json.dumps(document, indent=1).encode())


def _is_plain_name(name: str) -> bool:
    return name == last_name(name) and name.isprintable()


def _product(entry: Settings) -> Product:
    stamps, facts = entry.section("stamps"), entry.typed("facts", dict)
    if not stamps.values or not all(map(_is_plain_name, stamps.values)):
        raise entry.wrong("stamps", "names of files in its own folder")
    if not all(isinstance(fact, (int, float, str)) for fact in facts.values()):
        raise entry.wrong("facts", "numbers and strings")
    by_name = {name: stamps.typed(name, list) for name in stamps.values}
    if any(list(map(type, known)) != [int, int] for known in by_name.values()):
        raise entry.wrong("stamps", "pairs of a size and a time")
    return Product(entry.typed("inputs", str), entry.typed("own_inputs", str), by_name, facts)
