"""Small model files of every container, written without ggmlq's own writers."""

import json
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ggmlq import QType

U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64 = range(13)
_CODES = dict(enumerate("BbHhIif?  Qqd"))
_KINDS = {bool: BOOL, int: U32, float: F32, str: STRING, bytes: STRING}
_QTYPES = {"f4": "F32", "f2": "F16", "f8": "F64", "i1": "I8", "i2": "I16", "i4": "I32", "i8": "I64"}


class Typed(NamedTuple):
    """A metadata value, or a list of them, of a stated kind."""

    kind: int
    value: object


class Stored(NamedTuple):
    """A tensor as its bytes. Without them it is a hole in the file, which reads as zeros."""

    shape: tuple
    qtype: QType
    data: bytes = b""

    @property
    def nbytes(self):
        return math.prod(self.shape) // self.qtype.block_size * self.qtype.block_bytes


def stored(tensor):
    if isinstance(tensor, Stored):
        return tensor
    return Stored(tensor.shape, QType[_QTYPES[tensor.dtype.str[1:]]], tensor.tobytes())


def weights(*shape, seed=0, dtype=np.float16):
    return (0.05 * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def ints(*values):
    return struct.pack(f"<{len(values)}i", *values)


def _encoded(text):
    return text if isinstance(text, bytes) else text.encode()


def string(text):
    return struct.pack("<Q", len(_encoded(text))) + _encoded(text)


def _value(value):
    if not isinstance(value, Typed):
        value = Typed(_KINDS[type(value[0] if isinstance(value, list) else value)], value)
    kind, items = value
    pack = string if kind == STRING else struct.Struct("<" + _CODES[kind]).pack
    if isinstance(items, list):
        return struct.pack("<IIQ", ARRAY, kind, len(items)) + b"".join(map(pack, items))
    return struct.pack("<I", kind) + pack(items)


def gguf_head(tensors, keys, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def gguf_entry(name, shape, qtype, offset):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], qtype, offset)


def write_gguf(path, tensors, metadata=None, version=3):
    metadata = {"general.architecture": "llama"} if metadata is None else metadata
    alignment = metadata.get("general.alignment", 32)
    header = [gguf_head(len(tensors), len(metadata), version)]
    header += [string(key) + _value(value) for key, value in metadata.items()]
    end, placed = 0, []
    for name, tensor in tensors.items():
        tensor = stored(tensor)
        header.append(gguf_entry(name, tensor.shape, tensor.qtype, end))
        placed.append((end, tensor.data))
        end += tensor.nbytes + -tensor.nbytes % alignment
    with open(path, "wb") as file:
        start = file.write(b"".join(header))
        start += -start % alignment
        for offset, data in placed:
            file.seek(start + offset)
            file.write(data)
        file.truncate(start + end)
    return Path(path)


def write_shards(prefix, tensors, metadata, counts):
    """`counts` says how many tensors each shard holds."""
    rest, paths = list(tensors.items()), []
    for index, count in enumerate([*counts, len(rest) - sum(counts)]):
        keys = {
            "split.no": Typed(U16, index),
            "split.count": Typed(U16, len(counts) + 1),
            "split.tensors.count": Typed(I32, len(tensors)),
        }
        path = f"{prefix}-{index + 1:05}-of-{len(counts) + 1:05}.gguf"
        paths.append(write_gguf(path, dict(rest[:count]), ({} if index else metadata) | keys))
        rest = rest[count:]
    return paths


def transformer(
    arch="llama", *, layers=2, width=256, rows=8, heads=8, key_heads=8, experts=0, tied=False,
    hidden=None, hollow=False,
):  # fmt: skip
    """Tensors and metadata. Matrices have only `rows` rows, which no quantizer minds."""
    hidden, stack = hidden or width, (experts,) if experts else ()
    shapes = {"token_embd": (2 * rows, width), "output_norm": (width,)}
    shapes |= {} if tied else {"output": (2 * rows, width)}
    for n in range(layers):
        attention = ("qkv", "output") if arch == "falcon" else ("q", "k", "v", "output")
        shapes |= {f"blk.{n}.{part}_norm": (width,) for part in ("attn", "ffn")}
        shapes |= {f"blk.{n}.attn_{part}": (rows, width) for part in attention}
        shapes |= {f"blk.{n}.ffn_gate_inp": (experts, width)} if experts else {}
        for part, columns in (("gate", width), ("up", width), ("down", hidden)):
            shapes[f"blk.{n}.ffn_{part}{'_exps' * bool(experts)}"] = (*stack, rows, columns)

    def tensor(name, shape):
        seed = zlib.crc32(name.encode())
        if hollow:
            return Stored(shape, QType.F16 if len(shape) > 1 else QType.F32)
        if len(shape) > 1:
            return weights(*shape, seed=seed)
        return np.exp(20 * weights(*shape, seed=seed, dtype=np.float32))

    settings = {
        "block_count": layers,
        "context_length": 64,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": key_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.layer_norm_epsilon": 1e-5,
    } | ({"expert_count": experts, "expert_used_count": 2} if experts else {})
    metadata = {"general.architecture": arch, "general.file_type": 1}
    metadata |= {f"{arch}.{key}": value for key, value in settings.items()}
    return {f"{name}.weight": tensor(name, shape) for name, shape in shapes.items()}, metadata


def importances(tensors):
    """What llama-imatrix records: the layers' matrices, with one row per expert."""
    rng = np.random.default_rng(1)
    return {
        name: rng.lognormal(0, 1, (*tensor.shape[:-2], tensor.shape[-1])).astype(np.float32)
        for name, tensor in tensors.items()
        if name.startswith("blk.") and len(tensor.shape) > 1
    }


def write_imatrix(path, entries, form="gguf", trailer=True):
    """A row of zeros stands for an expert that was never used."""
    if form == "gguf":
        tensors = {}
        for name, means in entries.items():
            counts = np.where(means.any(axis=-1, keepdims=True), 4, 0).astype(np.float32)
            tensors |= {f"{name}.in_sum2": 4 * means, f"{name}.counts": counts}
        metadata = {"general.type": "imatrix", "imatrix.datasets": ["text.txt"]}
        return write_gguf(
            path, tensors, metadata | {"imatrix.chunk_count": 3, "imatrix.chunk_size": 8}
        )
    parts = [ints(len(entries))]
    for name, means in entries.items():
        means = np.where(means.any(axis=-1, keepdims=True), means, np.float32(1))
        parts += [ints(len(name)), name.encode(), ints(4, means.size), (4 * means).tobytes()]
    Path(path).write_bytes(b"".join(parts) + (ints(3, 8) + b"text.txt") * trailer)
    return Path(path)


def record(name, tensor):
    shape, qtype, data = stored(tensor)
    return ints(len(shape), len(_encoded(name)), qtype, *shape[::-1]) + _encoded(name) + data


def vocabulary(*tokens):
    return ints(len(tokens)) + b"".join(ints(len(token)) + token for token in tokens)


_TOKENS = vocabulary(b"[PAD]", b"", b"\xff\xfe", "犬".encode())
LEGACY_DIALECTS = ("whisper", "gpt2", "gptj", "bark-early", "bark-ten-field", "bark")


def legacy_tensors(dialect, width=64, dtype=np.float16):
    """Those that the dialect's own quantizer converts, and those that it copies."""
    vector, square, words = (width,), (width, width), (4, width)
    up, down = (4 * width, width), (width, 4 * width)
    parts = {"attn/c_attn": (3 * width, width), "attn/c_proj": square}
    parts |= {"mlp/c_fc": up, "mlp/c_proj": down}
    layer = {f"model/h0/{part}/w": shape for part, shape in parts.items()}
    norms = ["model/h0/ln_1", "model/h0/ln_2", "model/ln_f"]
    copied = {"model/wpe": (8, width)} | {f"{norm}/g": vector for norm in norms}
    converted = {"model/wte/0": words, "model/lm_head/0": words, **layer}
    if dialect == "gpt2":
        converted = {"model/wte": words, "model/lm_head": words, **layer}
        copied |= {f"{norm}/b": vector for norm in norms}
        copied |= {f"model/h0/{part}/b": shape[:1] for part, shape in parts.items()}
    elif dialect == "gptj":
        block = "transformer.h.0"
        biased = {f"{block}.mlp.fc_in": up, f"{block}.mlp.fc_out": down, "lm_head": words}
        plain = {f"{block}.attn.{x}_proj": square for x in (*"qkv", "out")}
        matrices = {"transformer.wte": words} | plain | biased
        converted = {f"{name}.weight": shape for name, shape in matrices.items()}
        norms = dict.fromkeys([f"{block}.ln_1", "transformer.ln_f"], vector)
        copied = {f"{name}.weight": vector for name in norms}
        copied |= {f"{name}.bias": shape[:1] for name, shape in (norms | biased).items()}
    elif dialect == "whisper":
        converted = {"decoder.token_embedding.weight": (9, width)}
        converted["encoder.blocks.0.attn.key.weight"] = square
        copied = {f"{side}coder.positional_embedding": (3, width) for side in ("en", "de")}
        copied |= {"encoder.conv1.weight": (width, 2, 3), "encoder.conv2.weight": (*square, 3)}
        copied |= {f"encoder.conv{n}.bias": (width, 1) for n in (1, 2)}
        copied |= {
            f"{name}.{part}": vector
            for name in ("encoder.ln_post", "decoder.ln")
            for part in ("weight", "bias")
        }
    return (
        {k: weights(*shape, seed=n, dtype=dtype) for n, (k, shape) in enumerate(converted.items())},
        {k: weights(*shape, dtype=dtype if shape[2:] else "f4") for k, shape in copied.items()},
    )


def _bark_codec():
    """Has the names that Bark needs, which are all that ggmlq asks of a codec."""
    convolutions = ["0.conv.conv", "15.conv.conv"]
    for at in (3, 6, 9, 12):
        convolutions.append(f"{at}.convtr.convtr")
        convolutions += [f"{at + 1}.{x}.conv.conv" for x in ("block.1", "block.3", "shortcut")]
    names = []
    for part in ("weight", "bias"):
        names += [f"decoder.model.{name}.{part}" for name in convolutions]
        names += [f"decoder.model.1.lstm.{part}_{x}h_l{n}" for x in "ih" for n in (0, 1)]
    names += [f"quantizer.vq.layers.{n}._codebook.embed" for n in range(8)]
    header = b"lmgg" + ints(1, 32, 2, 7, 3, 8, 24, 24000, 1)
    return header + b"".join(record(name, weights(2, 32)) for name in names)


def legacy_bytes(dialect, tensors=None, ftype=1):
    """The header takes its width from the first tensor."""
    if tensors is None:
        converted, copied = legacy_tensors(dialect)
        tensors = converted | copied
    width = next(iter(tensors.values())).shape[-1]
    records = b"".join(record(name, tensor) for name, tensor in tensors.items())
    ten_fields = ints(1, 2, width, 8, 0, 4, 4, 1, 1, ftype)
    if dialect == "bark":
        return b"lmgg" + _TOKENS + 3 * (ten_fields + ints(len(tensors)) + records) + _bark_codec()
    filters = ints(2, 3) + bytes(range(24))
    header = {
        "whisper": ints(9, 3, width, 2, 0, 3, width, 2, 0, 2, ftype) + filters + _TOKENS,
        "gpt2": ints(4, 8, width, 2, 1, ftype) + _TOKENS,
        "gptj": ints(4, 8, width, 2, 1, 16, ftype) + _TOKENS,
        "bark-early": ints(1, 2, width, 8, 4, 4, 1, 1, ftype),
        "bark-ten-field": ten_fields,
    }[dialect]
    return b"lmgg" + header + records


def small_whisper(width=256, words=64, context=16):
    """Complete, with one layer on each side, so that whisper-cli loads and runs it."""
    floats = {f"{side}coder.positional_embedding": (context, width) for side in ("en", "de")}
    floats |= {f"encoder.conv{n}.bias": (width, 1) for n in (1, 2)}
    halves = {"encoder.conv1.weight": (width, 80, 3), "encoder.conv2.weight": (width, width, 3)}
    halves["decoder.token_embedding.weight"] = (words, width)
    norms = ["encoder.ln_post", "decoder.ln"]
    for block in ("encoder.blocks.0", "decoder.blocks.0"):
        norms.append(f"{block}.mlp_ln")
        linear = {"mlp.0": (4 * width, width), "mlp.2": (width, 4 * width)}
        for attention in ("attn", "cross_attn")[: 1 + block.startswith("de")]:
            norms.append(f"{block}.{attention}_ln")
            linear |= {f"{attention}.{p}": (width, width) for p in ("query", "key", "value", "out")}
        halves |= {f"{block}.{name}.weight": shape for name, shape in linear.items()}
        floats |= {f"{block}.{n}.bias": shape[:1] for n, shape in linear.items() if "key" not in n}
    floats |= {f"{norm}.{part}": (width,) for norm in norms for part in ("weight", "bias")}
    header = ints(words, context, width, 4, 1, context, width, 4, 1, 80, 1, 80, 201)
    return b"".join(
        [b"lmgg", header, bytes(4 * 80 * 201), vocabulary(b" ")]
        + [record(name, weights(*shape, dtype="f4")) for name, shape in floats.items()]
        + [record(name, weights(*shape)) for name, shape in halves.items()]
    )


def safetensors_bytes(tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, tensor in tensors.items():
        shape, qtype, content = stored(tensor)
        span = [len(data), len(data) + len(content)]
        header[name] = {"dtype": qtype.name, "shape": shape, "data_offsets": span}
        data += content
    return string(json.dumps(header, separators=(",", ":"))) + data
