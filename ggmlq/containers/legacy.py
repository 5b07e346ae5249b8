"""Legacy GGML files: Bark, Whisper, GPT-2 and GPT-J.

They share a magic and a tensor record, and carry no version or tag. So each dialect whose signs
fit is walked to the end of the file, and the first walk that ends exactly there wins.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..errors import BadValueError, quoted
from ..model.metadata import Kind, Value, encode_name
from ..model.model import LazyModel, LazyTensor
from ..qtype import BY_NUMBER, QType, is_quantized, nbytes
from .input_file import MAX_TENSORS, Cursor, InputFile
from .layout import FileLayout, Typed

MAGIC = b"lmgg"
QUANTIZATION_VERSION = 2
_FTYPE_ORDER = (
    "F32 F16 Q4_0 Q4_1 - - - Q8_0 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ2_XXS IQ2_XS IQ3_XXS "
    "IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS IQ1_M BF16 MXFP4 NVFP4 Q1_0 Q2_0"
)
FTYPES = {QType[name]: number for number, name in enumerate(_FTYPE_ORDER.split()) if name != "-"}

_BARK_EARLY = "n_layer n_head n_embd block_size n_in_vocab n_out_vocab n_lm_heads n_wtes ftype"
_BARK_TEN = _BARK_EARLY.replace("block_size", "block_size bias")
_CODEC = (
    "in_channels hidden_dim n_filters kernel_size residual_kernel_size n_bins bandwidth "
    "sample_rate ftype"
)
_WHISPER = (
    "n_vocab n_audio_ctx n_audio_state n_audio_head n_audio_layer n_text_ctx n_text_state "
    "n_text_head n_text_layer n_mels ftype"
)
_GPT2 = "n_vocab n_ctx n_embd n_head n_layer ftype"
_GPTJ = _GPT2.replace("ftype", "n_rot ftype")


@dataclass(frozen=True)
class Section:
    """The bytes before a run of tensor records; its tensors have its name as their `section`."""

    name: str | None
    header: bytes
    ftype_at: int | None  # None for Bark's codec, which is copied as it is


class _Walk:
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
        keys = names.split()
        self._ftype_at = len(self._header) + 4 * keys.index("ftype")
        fields = dict(
            zip(keys, struct.unpack(f"<{len(keys)}i", self.take(4 * len(keys))), strict=True)
        )
        version, ftype = divmod(fields["ftype"], 1000)
        if not _is_ftype_word(fields["ftype"]):
            raise self.file.error(f"is corrupt: {fields['ftype']} is not an ftype")
        if version < QUANTIZATION_VERSION and ftype not in (0, 1, FTYPES[QType.BF16]):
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

    def records(self, section: str | None = None, count: int | None = None) -> None:
        """`count` of them, or all to the end of the file."""
        ftype_at = None if section == "codec" else self._ftype_at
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
        return LazyTensor(name, shape, qtype, self.file.tensor_reader(offset, qtype), section)


def _walk_whisper(walk: _Walk) -> None:
    walk.fields(_WHISPER)
    mels, bins = struct.unpack("<2I", walk.take(8))
    walk.take(4 * mels * bins, "the mel filters")
    walk.vocabulary()
    walk.records()


def _one_gpt(fields: str, *, vocabulary: bool) -> Callable[[_Walk], None]:
    def walk_it(walk: _Walk) -> None:
        walk.fields(fields)
        if vocabulary:
            walk.vocabulary()
        walk.records()

    return walk_it


def _walk_bark_bundle(walk: _Walk) -> None:
    walk.vocabulary()
    if walk.finished:
        raise walk.file.error(
            "ends after its vocabulary: it is cut off, or is Bark's ggml_vocab.bin, which has no "
            "weights and needs no quantizing"
        )
    for section in ("text", "coarse", "fine"):
        count = walk.fields(_BARK_TEN + " n_tensors", section)["n_tensors"]
        walk.records(section, walk.cursor.bounded(count, MAX_TENSORS, "the tensor count"))
    if not walk.finished:
        if walk.take(4) != MAGIC:
            raise walk.file.error("is corrupt: what follows the third model is not a codec")
        walk.fields(_CODEC, "codec")
        walk.records("codec")


def _is_ftype_word(word: int) -> bool:
    return 0 <= word < 3000 and word % 1000 in FTYPES.values()


def _is_bark_gpt(w: Sequence[int], ftype_at: int) -> bool:
    sane = min(w[1:5]) > 0 and w[3] % w[2] == 0
    return (
        sane and _is_ftype_word(w[ftype_at]) and w[ftype_at + 1] in (1, 2) and w[ftype_at + 2] > 0
    )


# name, signs in the int32 words (the magic is w[0]), the walk; the most telling signs first
_DIALECTS: list[tuple[str, Callable[[Sequence[int]], bool], Callable[[_Walk], None]]] = [
    (
        "bark-ten-field",
        lambda w: w[5] in (0, 1) and _is_bark_gpt(w, 10),
        _one_gpt(_BARK_TEN, vocabulary=False),
    ),
    ("bark-early", lambda w: _is_bark_gpt(w, 9), _one_gpt(_BARK_EARLY, vocabulary=False)),
    ("whisper", lambda w: _is_ftype_word(w[11]) and w[12] == w[10] > 0, _walk_whisper),
    ("gpt2", lambda w: _is_ftype_word(w[6]) and w[7] == w[1] > 0, _one_gpt(_GPT2, vocabulary=True)),
    ("gptj", lambda w: _is_ftype_word(w[7]) and w[8] == w[1] > 0, _one_gpt(_GPTJ, vocabulary=True)),
    # A count, then the first token's length and text, which is no small number as other fields are.
    ("bark", lambda w: w[1] > 0 and 0 <= w[2] < 256 and not 0 <= w[3] < 1 << 16, _walk_bark_bundle),
]


def read_legacy(file: InputFile) -> LazyModel:
    file.require(4 * 14, "the header")
    words = struct.unpack("<14i", file.head(4 * 14))
    failures: dict[int, BadValueError] = {}
    for dialect, has_signs, walk_it in _DIALECTS:
        # A bundle's signs are weak, since it starts with a vocabulary; its tensors are the proof.
        if not ((likely := has_signs(words)) or dialect == "bark"):
            continue
        walk = _Walk(file)
        try:
            walk_it(walk)
        except BadValueError as failure:
            if likely or walk.tensors:
                failures.setdefault(len(walk.tensors), failure)
            continue
        warnings = _missing_tensors(walk) if dialect == "whisper" else []
        return LazyModel(
            file.path, dialect, walk.tensors, [file], walk.metadata, walk.sections,
            warnings=warnings,
        )  # fmt: skip
    if failures:
        raise failures[max(failures)]  # the walk that found most tensors had the right dialect
    raise file.error(
        "is an unrecognised legacy GGML file: not Bark, Whisper, GPT-2 or GPT-J. Companions such "
        "as a codec or a voice detector are used as they are"
    )


def _missing_tensors(walk: _Walk) -> list[str]:
    encoder, decoder = (walk.metadata[f"n_{side}_layer"].decode() for side in ("audio", "text"))
    expected, found = 11 + 15 * encoder + 24 * decoder, len(walk.tensors)
    if found >= expected:
        return []
    return [
        f"Whisper's loader expects {expected} tensors, and the source has {found}: is it cut off?"
    ]


def lay_out_legacy(
    path: str, sections: Sequence[Section], tensors: Sequence[Typed], weight_type: QType
) -> FileLayout:
    version = QUANTIZATION_VERSION if is_quantized(weight_type) else 0
    ftype = struct.pack("<i", 1000 * version + FTYPES[weight_type])
    layout = FileLayout(path)
    for section in sections:
        header, at = section.header, section.ftype_at
        layout.add_bytes(header if at is None else header[:at] + ftype + header[at + 4 :])
        for tensor, qtype in tensors:
            if tensor.section == section.name:
                name, rank = encode_name(tensor.name), len(tensor.shape)
                numbers = (rank, len(name), qtype, *reversed(tensor.shape))
                layout.add_bytes(struct.pack(f"<{len(numbers)}i", *numbers) + name)
                layout.add_tensor(tensor, nbytes(qtype, tensor.size))
    return layout
