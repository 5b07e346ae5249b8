"""Legacy GGML files.

All share a magic and a tensor record, and carry no version or tag. So each dialect whose signs
fit is walked to the end of the file, and the first walk that ends exactly there wins.
"""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..errors import BadValueError, quoted
from ..model.metadata import Kind, Value, encode_name
from ..model.model import Container, LazyModel, Section
from ..model.tensor import LazyTensor
from ..qtype import BY_NUMBER, QType, is_quantized
from .input_file import MAX_TENSORS, Cursor, InputFile, InputFiles
from .output_file import FileLayout, OutputTensor

MAGIC = b"lmgg"
_QUANTIZATION_VERSION = 2
_FTYPE_ORDER = (
    "F32 F16 Q4_0 Q4_1 - - - Q8_0 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ2_XXS IQ2_XS IQ3_XXS "
    "IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS IQ1_M BF16 MXFP4 NVFP4 Q1_0 Q2_0"
)
FTYPES = {QType[name]: number for number, name in enumerate(_FTYPE_ORDER.split()) if name != "-"}


class Walk:
    """One attempt to read a file as a certain dialect, and what it has found so far."""

    def __init__(self, file: InputFile) -> None:
        self.file, self.cursor = file, Cursor(file)
        self.sections: list[Section] = []
        self.tensors: list[LazyTensor] = []
        self.metadata: dict[str, Value] = {}
        self._header = self.cursor.take(4)
        self._ftype_at = 0

    @property
    def finished(self) -> bool:
        return self.cursor.position == self.file.size

    def take(self, count: int, what: str = "the header") -> bytes:
        data = self.cursor.take(count, what)
        self._header += data
        return data

    def fields(self, names: str, section: str | None = None) -> dict[str, int]:
        """Read the header's int32 fields of these names, of which one is the ftype."""
        keys = names.split()
        self._ftype_at = len(self._header) + 4 * keys.index("ftype")
        fields = dict(
            zip(keys, struct.unpack(f"<{len(keys)}i", self.take(4 * len(keys))), strict=True)
        )
        version, ftype = divmod(fields["ftype"], 1000)
        if not is_ftype_word(fields["ftype"]):
            raise self.file.error(f"is corrupt: {fields['ftype']} is not an ftype")
        if version < _QUANTIZATION_VERSION and ftype not in (0, 1, FTYPES[QType.BF16]):
            raise self.file.error(
                f"has quantization version {version}, from before 20 May 2023, whose blocks "
                "differ; start from the model's float weights"
            )
        prefix = f"{section}." if section else ""
        self.metadata |= {prefix + key: Value.of(Kind.I32, value) for key, value in fields.items()}
        return fields

    def vocabulary(self) -> None:
        (count,) = struct.unpack("<i", self.take(4))
        self._header += self.cursor.take_strings(count, 4, "the vocabulary")

    def records(
        self, section: str | None = None, count: int | None = None, *, copied: bool = False
    ) -> None:
        """Read `count` tensors, or all that are left. A `copied` section keeps its ftype."""
        ftype_at = None if copied else self._ftype_at
        self.sections.append(Section(section, self._header, ftype_at))
        self._header = b""
        last = None if count is None else len(self.tensors) + count
        while not self.finished if last is None else len(self.tensors) < last:
            self.cursor.bounded(len(self.tensors), MAX_TENSORS - 1, "the tensor count")
            self.tensors.append(self._record(section))

    def _record(self, section: str | None) -> LazyTensor:
        cursor = self.cursor
        rank, name_length, number = cursor.unpack("3i", "a tensor's header")
        if not (0 <= rank <= 4 and name_length > 0 and number in BY_NUMBER):
            raise self.file.error(f"is corrupt: no tensor starts at byte {cursor.position - 12}")
        shape = tuple(reversed(cursor.unpack(f"{rank}i", "a tensor's header")))
        name, qtype = cursor.name(name_length), BY_NUMBER[number]
        label = f"tensor {quoted(name)}"
        offset = cursor.skip(cursor.check_shape(shape, qtype, label), label)
        return LazyTensor(
            name, shape, qtype, self.file.tensor_reader(offset, qtype), section=section
        )


def is_ftype_word(word: int) -> bool:
    return 0 <= word < 3000 and word % 1000 in FTYPES.values()


def _one_section(
    fields: Mapping[str, Value], rest: bytes, tensors: Sequence[LazyTensor]
) -> list[Section]:
    """Return a header made of the magic, the fields, a place for the ftype, and the rest."""
    start = MAGIC + b"".join(value.raw for value in fields.values())
    return [Section(None, start + bytes(4) + rest, ftype_at=len(start))]


class Dialect(NamedTuple):
    name: str
    has_signs: Callable[[Sequence[int]], bool]  # in the first int32 words; the magic is word 0
    walk: Callable[[Walk], None]
    weak_signs: bool = False  # so it is tried last, whatever they say; its tensors are the proof
    # This makes a new file's headers from their fields, their other bytes, and the tensors.
    compose: Callable[[Mapping[str, Value], bytes, Sequence[LazyTensor]], list[Section]] = (
        _one_section
    )


def new_legacy_model(
    path: str,
    files: InputFiles,
    dialect: Dialect,
    fields: dict[str, Value],
    rest: bytes,
    tensors: Iterable[LazyTensor],
) -> LazyModel:
    """Return a converted checkpoint. A tensor named `section:name` goes into that section."""
    placed = []
    for tensor in tensors:
        section, _, name = tensor.name.rpartition(":")
        placed.append(replace(tensor, name=name, section=section or None))
    sections = dialect.compose(fields, rest, placed)
    return LazyModel(path, dialect.name, placed, files, fields, Container.LEGACY, sections)


def read_legacy(file: InputFile, files: InputFiles, dialects: Iterable[Dialect]) -> LazyModel:
    file.require(4 * 14, "the header")
    words = struct.unpack("<14i", file.head(4 * 14))
    failures: dict[int, BadValueError] = {}
    for dialect in sorted(dialects, key=lambda dialect: dialect.weak_signs):
        likely = dialect.has_signs(words)
        if not (likely or dialect.weak_signs):
            continue
        walk = Walk(file)
        try:
            dialect.walk(walk)
        except BadValueError as failure:
            if likely or walk.tensors:
                failures.setdefault(len(walk.tensors), failure)
            continue
        return LazyModel(
            file.path, dialect.name, walk.tensors, files, walk.metadata, Container.LEGACY,
            walk.sections,
        )  # fmt: skip
    if failures:
        raise failures[max(failures)]  # the walk that found most tensors had the right dialect
    raise file.error(
        "is an unrecognised legacy GGML file: not Bark, Whisper, GPT-2 or GPT-J. Companions such "
        "as a codec or a voice detector are used as they are"
    )


def vocabulary_bytes(tokens: Sequence[bytes]) -> bytes:
    stored = (struct.pack("<I", len(token)) + token for token in tokens)
    return struct.pack("<i", len(tokens)) + b"".join(stored)


def lay_out_legacy(
    path: str, sections: Sequence[Section], tensors: Sequence[OutputTensor], weight_type: QType
) -> FileLayout:
    version = _QUANTIZATION_VERSION if is_quantized(weight_type) else 0
    ftype = struct.pack("<i", 1000 * version + FTYPES[weight_type])
    layout = FileLayout(path)
    for section in sections:
        header, at = section.header, section.ftype_at
        layout.add_bytes(header if at is None else header[:at] + ftype + header[at + 4 :])
        for output in tensors:
            tensor = output.tensor
            if tensor.section == section.name:
                name, rank = encode_name(tensor.name), len(tensor.shape)
                numbers = (rank, len(name), output.qtype, *reversed(tensor.shape))
                layout.add_bytes(struct.pack(f"<{len(numbers)}i", *numbers) + name)
                layout.add_tensor(output)
    return layout
