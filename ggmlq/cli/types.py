"""`ggmlq types`."""

import argparse

from ..files.legacy import FTYPES
from ..kernels.cpu import backend
from ..plan.presets import ALIASES, PRESETS, WIDE_PRESETS
from ..plan.weighting import needs_imatrix
from ..qtype import ACTIVATIONS, ALWAYS_SEARCHED, COPY_ONLY, SEARCHED_ON_REQUEST, QType
from .terminal import print_table

_ENCODERS = (
    (COPY_ONLY, "none: only copied"),
    (ACTIVATIONS, "ggml's bytes; for arrays only"),
    (ALWAYS_SEARCHED, "searched"),
    (SEARCHED_ON_REQUEST, "ggml's bytes, or searched"),
    (frozenset(QType), "ggml's bytes"),
)


def run(arguments: argparse.Namespace) -> None:
    rows = [
        [
            qtype.name,
            *(str(number) for number in (qtype.value, FTYPES.get(qtype, ""), qtype.block_size)),
            f"{qtype.bits_per_weight:.4f}",
            next(text for types, text in _ENCODERS if qtype in types),
        ]
        for qtype in sorted(QType, key=lambda t: (t in COPY_ONLY, t.bits_per_weight))
    ]
    heads = ["type", "id", "ftype", "block", "bits", "encoder"]
    print_table(heads, rows, right="id,ftype,block,bits")
    print()
    alias_of = {name: alias for alias, name in ALIASES.items()}
    presets = sorted(
        (PRESETS | WIDE_PRESETS).values(),
        key=lambda p: 99 if p.base is None else p.base.bits_per_weight,
    )
    rows = [
        [
            preset.name,
            "" if preset.number is None or preset.widens else str(preset.number),
            "" if preset.base is None else preset.base.name,
            alias_of.get(preset.name, ""),
            "yes" if preset.name == "IQ3_XS" or needs_imatrix(preset.base, preset.name) else "",
        ]
        for preset in presets
    ]
    print_table(
        ["GGUF preset", "number", "base type", "alias", "needs an imatrix"], rows, right="number"
    )
    print(f"\nIf in doubt: q4_k_m for GGUF, q5_0 for a legacy file. Kernels: {backend().name}.")
