"""A size as a target."""

import re
from dataclasses import dataclass
from fractions import Fraction

from ...errors import BadValueError, printable, quoted
from ...parsing.byte_sizes import parse_byte_size

_BITS_PER_WEIGHT = re.compile(r"([0-9]{1,9}(?:\.[0-9]{0,18})?|\.[0-9]{1,18}) *bpw", re.I)


@dataclass(frozen=True)
class SizeTarget:
    text: str
    bytes: int = 0
    bits_per_weight: Fraction = Fraction(0)

    def budget(self, weights: int) -> int:
        return self.bytes or int(self.bits_per_weight * weights / 8)


def parse_size(text: str) -> SizeTarget | None:
    if match := _BITS_PER_WEIGHT.fullmatch(text.strip()):
        return SizeTarget(text, bits_per_weight=Fraction(match[1]))
    size = parse_byte_size(text)
    return None if size is None else SizeTarget(text, size)


def refuse_mistyped_size(text: str) -> None:
    if "," in text and parse_size(text.replace(",", ".", 1)):
        raise BadValueError(
            f"{quoted(text)} has a comma, which may mark decimals or thousands; write a size with "
            f"a point or with neither, such as {printable(text.replace(',', '.'))}."
        )
    if re.fullmatch(r"[0-9]*\.[0-9]+", text):
        raise BadValueError(f"{quoted(text)} has no unit; write {text}bpw or {text}GB.")
