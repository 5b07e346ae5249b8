"""The installed peers of `quantize_array`, behind one signature."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from ggmlq import QType, reference
from ggmlq.qtype import ALWAYS_SEARCHED
from testkit.peers import Ggml, UnavailableError, ggml
from testkit.weights import Floats

Encoder = Callable[[Floats, Floats | None, Any], Any]  # weights, importance, a buffer it may use
_GGUF_ENCODES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4")
_NOT_IN_LIBGGUF = ("Q8_1", "Q8_K", "Q2_0")


@cache
def ggml_if_installed() -> Ggml | None:
    try:
        return ggml()
    except UnavailableError as reason:
        print(f"Without ggml: {reason}")
        return None


def peer_encoders(qtype: QType, weighted: bool) -> dict[str, Encoder]:
    found: dict[str, Encoder] = {}
    if (library := ggml_if_installed()) and library.encodes(qtype):
        found["ggml"] = lambda x, importance, out: library.quantize(x, qtype, importance, out)
    with suppress(ImportError):
        import libgguf

        if qtype.name not in _NOT_IN_LIBGGUF:
            found["libgguf"] = lambda x, importance, _: libgguf.quantize_rows(
                x, int(qtype), importance
            )
    with suppress(ImportError):
        import gguf

        if qtype.name in _GGUF_ENCODES and not weighted and qtype not in ALWAYS_SEARCHED:
            found["gguf"] = lambda x, *_: gguf.quants.quantize(x, gguf.GGMLQuantizationType(qtype))
    found["reference"] = lambda x, importance, _: reference.quantize_array(
        x, qtype, importance=importance
    )
    return found
