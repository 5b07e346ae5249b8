"""ggml's tensor types."""

import re
from enum import Enum, IntEnum
from numbers import Integral
from typing import Self

from .errors import BadTypeError, BadValueError, quoted, suggestion


class QType(IntEnum):
    """A tensor type, numbered as in ggml. `QType("q4_k")` takes a name too."""

    block_size: int
    block_bytes: int

    def __new__(cls, number: int, block_size: int = 0, block_bytes: int = 0) -> Self:
        member = int.__new__(cls, number)
        member._value_ = number
        member.block_size = block_size
        member.block_bytes = block_bytes
        return member

    F32 = 0, 1, 4
    F16 = 1, 1, 2
    Q4_0 = 2, 32, 18
    Q4_1 = 3, 32, 20
    Q5_0 = 6, 32, 22
    Q5_1 = 7, 32, 24
    Q8_0 = 8, 32, 34
    Q8_1 = 9, 32, 36
    Q2_K = 10, 256, 84
    Q3_K = 11, 256, 110
    Q4_K = 12, 256, 144
    Q5_K = 13, 256, 176
    Q6_K = 14, 256, 210
    Q8_K = 15, 256, 292
    IQ2_XXS = 16, 256, 66
    IQ2_XS = 17, 256, 74
    IQ3_XXS = 18, 256, 98
    IQ1_S = 19, 256, 50
    IQ4_NL = 20, 32, 18
    IQ3_S = 21, 256, 110
    IQ2_S = 22, 256, 82
    IQ4_XS = 23, 256, 136
    I8 = 24, 1, 1
    I16 = 25, 1, 2
    I32 = 26, 1, 4
    I64 = 27, 1, 8
    F64 = 28, 1, 8
    IQ1_M = 29, 256, 56
    BF16 = 30, 1, 2
    TQ1_0 = 34, 256, 54
    TQ2_0 = 35, 256, 66
    MXFP4 = 39, 32, 17
    NVFP4 = 40, 64, 36
    Q1_0 = 41, 128, 18
    Q2_0 = 42, 64, 18

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size

    def for_rows_of(self, length: int) -> "QType":
        """Return this type, or the one that it falls back to if its blocks do not divide a row."""
        if not isinstance(length, Integral) or isinstance(length, bool):
            raise BadTypeError(f"A row's length is an integer, not {type(length).__name__}.")
        if length < 0:
            raise BadValueError(f"A row's length cannot be {length}.")
        if length % self.block_size == 0:
            return self
        return QType.F16 if length % 32 else _FALLBACKS.get(self, QType.Q4_0)

    @classmethod
    def _missing_(cls, value: object) -> "QType":
        return as_qtype(value)


def _types(names: str) -> frozenset[QType]:
    return frozenset(QType[name] for name in names.split())


INTEGERS = _types("I8 I16 I32 I64")
FLOATS = _types("F32 F16 BF16")
COPY_ONLY = INTEGERS | {QType.F64}
ACTIVATIONS = _types("Q8_1 Q8_K")
CODEBOOKS = _types("IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S")
ALWAYS_SEARCHED = CODEBOOKS | _types("Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS")
SEARCHED_ON_REQUEST = _types("Q4_0 Q4_1 Q5_0 Q5_1")
SEARCHED = ALWAYS_SEARCHED | SEARCHED_ON_REQUEST
BY_NUMBER = {qtype.value: qtype for qtype in QType}
_FALLBACKS = {QType.Q4_K: QType.Q5_0, QType.Q5_K: QType.Q5_1, QType.Q6_K: QType.Q8_0}
_FALLBACKS |= {qtype: QType.IQ4_NL for qtype in QType if qtype.name.startswith("IQ")}
_FLOAT_NAMES = {
    "FP32": "F32",
    "FLOAT32": "F32",
    "FP16": "F16",
    "FLOAT16": "F16",
    "BFLOAT16": "BF16",
}


def spelling_key(name: str) -> str:
    """Return a key that is the same for Q4_K_M, Q4KM and q4-k-m, and for fp16 and F16."""
    key = re.sub(r"[-_\s]", "", name).upper()
    return _FLOAT_NAMES.get(key, key)


_BY_KEY = {spelling_key(qtype.name): qtype for qtype in QType}


def as_qtype(value: object) -> QType:
    if isinstance(value, QType):
        return value
    if isinstance(value, Enum):  # by name, since file types are numbered differently
        value = value.name
    if isinstance(value, str):
        if (found := _BY_KEY.get(spelling_key(value))) is None:
            near = suggestion(value, (qtype.name for qtype in QType))
            raise BadValueError(f"{quoted(value)} is not a tensor type.{near}")
        return found
    if isinstance(value, Integral) and not isinstance(value, bool):
        if int(value) not in BY_NUMBER:
            raise BadValueError(f"{value} is not a tensor type's number; `ggmlq types` lists them.")
        return BY_NUMBER[int(value)]
    raise BadTypeError(f"A tensor type is a name or a QType, not {type(value).__name__}.")


def as_encodable(value: object) -> QType:
    qtype = as_qtype(value)
    if qtype in COPY_ONLY:
        raise BadValueError(f"{qtype.name} is no format for weights; choose F32, F16 or a Q type.")
    return qtype


def is_quantized(qtype: QType) -> bool:
    return qtype.block_size > 1


def nbytes(qtype: QType, weights: int) -> int:
    return weights // qtype.block_size * qtype.block_bytes


def types_that_fit(columns: int) -> str:
    fitting = [t for t in QType if columns % t.block_size == 0 and t not in COPY_ONLY | ACTIVATIONS]
    return ", ".join(t.name for t in sorted(fitting, key=lambda t: t.bits_per_weight))
