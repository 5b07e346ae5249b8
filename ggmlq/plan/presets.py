"""The targets that have a name: llama-quantize's presets, and sizes."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from ..errors import BadValueError, printable, quoted, suggestion
from ..inputs import parse_byte_size
from ..qtype import QType, spelling_key

_BITS_PER_WEIGHT = re.compile(r"([0-9]{1,9}(?:\.[0-9]{0,18})?|\.[0-9]{1,18}) *bpw", re.I)


class Preset(NamedTuple):
    name: str
    number: int | None  # the value of general.file_type
    base: QType | None  # None converts nothing
    widens: str | None = None  # it is this preset, but with the embedding and the output as Q8_0


# name, number, and the base type if it is not the name
_TABLE = """
    F32 0; F16 1; BF16 32
    Q4_0 2; Q4_1 3; Q5_0 8; Q5_1 9; Q8_0 7
    Q2_K 10; Q2_K_S 21 Q2_K; Q3_K_S 11 Q3_K; Q3_K_M 12 Q3_K; Q3_K_L 13 Q3_K
    Q4_K_S 14 Q4_K; Q4_K_M 15 Q4_K; Q5_K_S 16 Q5_K; Q5_K_M 17 Q5_K; Q6_K 18
    IQ1_S 24; IQ1_M 31; IQ2_XXS 19; IQ2_XS 20; IQ2_S 28 IQ2_XS; IQ2_M 29 IQ2_S
    IQ3_XXS 23; IQ3_XS 22 IQ3_S; IQ3_S 26; IQ3_M 27 IQ3_S; IQ4_NL 25; IQ4_XS 30
    TQ1_0 36; TQ2_0 37; MXFP4_MOE 38 MXFP4; NVFP4 39; Q1_0 40; Q2_0 41
"""
_ROWS = [row.split() for line in _TABLE.strip().splitlines() for row in line.split(";")]
PRESETS = {
    name: Preset(name, int(number), QType[base[0] if base else name])
    for name, number, *base in _ROWS
}
PRESETS["COPY"] = Preset("COPY", None, None)
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

# llama-quantize keeps MXFP4 for experts; by its own name it is a base type like any other.
_PLAIN = {"MXFP4": Preset("MXFP4", PRESETS["MXFP4_MOE"].number, QType.MXFP4)}
# Names that publishers gave to these, and that llama-quantize does not know.
_WIDENED = {
    "Q2_K_L": "Q2_K", "Q3_K_XL": "Q3_K_L", "Q4_K_L": "Q4_K_M", "Q5_K_L": "Q5_K_M", "Q6_K_L": "Q6_K"
}  # fmt: skip
WIDE_PRESETS = {
    name: PRESETS[plain]._replace(name=name, widens=plain) for name, plain in _WIDENED.items()
}
_BY_NAME = _PLAIN | PRESETS | WIDE_PRESETS
_BY_NAME |= {alias: PRESETS[name] for alias, name in ALIASES.items()}
_BY_KEY = {spelling_key(name): preset for name, preset in _BY_NAME.items()}
_BY_KEY |= {str(p.number): p for p in PRESETS.values() if p.number is not None}


def find_preset(text: str) -> Preset | None:
    return None if text.startswith("-") else _BY_KEY.get(spelling_key(text))


def as_preset(text: str) -> Preset:
    if preset := find_preset(text):
        return preset
    is_word = re.fullmatch(r"[\w -]+", text) and not text.isdigit()  # and so no file's name
    raise BadValueError(
        f"{quoted(text)} is not a preset, a size such as 4.5bpw or 3.8GB, or a recipe file."
        f"{suggestion(text, _BY_NAME) if is_word else ''} `ggmlq types` lists the presets."
    )


def usual_name(text: str) -> str | None:
    """Return a preset's name for a default file name: as typed, or for a number its shortest."""
    preset = find_preset(text)
    if preset is None:
        return None
    for alias, name in ALIASES.items():
        if name == preset.name and spelling_key(text) != spelling_key(name):
            return alias
    return preset.name


@dataclass(frozen=True)
class SizeTarget:
    """A size in bytes or in bits per weight, and the text that it was given as."""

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
