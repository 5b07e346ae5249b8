"""The tags by which a downloader asks for a file, as in llama.cpp's `-hf owner/name:Q4_K_M`.

llama.cpp takes the first file whose name has the tag between hyphens or full stops. Ollama and the
Hub's pages go by the last type in a name. So no two files may share a type in their names.
"""

import re
from collections.abc import Sequence

from ..planning.presets.table import PRESETS, WIDE_PRESETS
from .record import Product

SHARD = re.compile(r"-[0-9]{5}-of-[0-9]{5}(?=\.gguf$)")
# It matches a type's name where llama.cpp would find it.
TYPE_WORD = re.compile(
    rf"(?<![^-.])(?:{'|'.join([*PRESETS.keys() - {'COPY'}, *WIDE_PRESETS, 'MXFP4'])})(?![^-.])",
    re.I,
)

# The bits per weight that a downloader expects of each tag.
_USUAL_BITS = {
    "IQ1_S": 1.6, "IQ1_M": 1.8, "IQ2_XXS": 2.1, "IQ2_XS": 2.3, "IQ2_S": 2.5, "IQ2_M": 2.7,
    "Q2_K": 2.9, "IQ3_XXS": 3.1, "IQ3_XS": 3.3, "Q3_K_S": 3.5, "IQ3_S": 3.5, "IQ3_M": 3.7,
    "Q3_K_M": 3.9, "IQ4_XS": 4.3, "Q4_K_S": 4.5, "IQ4_NL": 4.5, "Q4_0": 4.5, "Q4_K_M": 4.85,
    "Q4_1": 5, "Q5_K_S": 5.5, "Q5_0": 5.5, "Q5_K_M": 5.7, "Q5_1": 6, "Q6_K": 6.6, "Q8_0": 8.5,
    "F16": 16, "BF16": 16, "F32": 32,
}  # fmt: skip
_NEAR_BITS, _MOST_BITS_OFF = 0.25, 1


def label_in_name(label: str) -> str:
    """A recipe that is called `my-q4_0` must not answer to that tag."""
    return TYPE_WORD.sub(r"\g<0>_recipe", label)


def give_tags(files: Sequence[Product]) -> None:
    """A preset's tag is its name. Other files keep theirs if it is still free, or get the nearest.

    One that no free type is near gets none, and is asked for by its target, as in `:12bpw`.
    """
    taken = {str(file.facts["target"]) for file in files if "type" not in file.facts}
    others = [file for file in files if "type" in file.facts]
    for file in sorted(others, key=lambda file: not file.facts.get("tag")):
        if not file.facts.get("tag") or file.facts["tag"] in taken:
            bits = float(file.facts["bits_per_weight"])
            off = {tag: abs(usual - bits) for tag, usual in _USUAL_BITS.items() if tag not in taken}
            tag = min(off, key=off.__getitem__, default="")
            if off.get(main_type := str(file.facts["type"]), _NEAR_BITS) < _NEAR_BITS:
                tag = main_type
            file.facts["tag"] = tag if off.get(tag, 0) <= _MOST_BITS_OFF else ""
        taken.add(str(file.facts["tag"]))
