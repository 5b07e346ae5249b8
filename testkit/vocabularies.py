"""Tokenizer files for tests, and GGUF files that hold nothing but a vocabulary."""

import base64
import shutil
import struct

import numpy as np
from safetensors.numpy import save_file

import ggmlq

from .checkpoints import write_json
from .support import metadata_of

_EMBEDDING_ONLY = {
    "version": 1,
    "architecture": "llama",
    "tensors": [{"from": "embedding", "to": "token_embd.weight"}],
}
BYTE_PIECES = [(f"<0x{byte:02X}>", 6) for byte in range(256)]


def vocabulary_file(folder, rows, **config):
    """Converts the tokenizer in `folder`. Returns the file, its tokenizer's keys, and warnings."""
    save_file({"embedding": np.ones((rows, 2), np.float16)}, folder / "model.safetensors")
    write_json(folder / "config.json", config)
    path = folder.with_suffix(".gguf")
    path.unlink(missing_ok=True)
    report = ggmlq.quantize_file(folder, path, "f16", mapping=_EMBEDDING_ONLY, threads=1)
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata_of(path).items()}
    return path, keys, report.warnings


def copy_files(source, folder, *names):
    """Those of `names` that there are."""
    folder.mkdir(exist_ok=True)
    for name in names:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)
    return folder


def added_token(number, text, special=True, **flags):
    plain = dict.fromkeys(("normalized", "lstrip", "rstrip", "single_word"), False)
    return {"id": number, "content": text, "special": special} | plain | flags


def template(*items):
    """A post-processor; "$A" stands for the text."""
    single = [{"Sequence" if item == "$A" else "SpecialToken": {"id": item}} for item in items]
    return {"type": "TemplateProcessing", "single": single}


def sentencepiece_model(pieces, unigram=False, adds_space=True):
    """The bytes of a model with these (text, type) pieces, whose scores fall."""

    def nested(field, data):
        size = [len(data)] if len(data) < 128 else [len(data) & 127 | 128, len(data) >> 7]
        return bytes([field << 3 | 2, *size]) + data

    model = b""
    for number, (text, kind) in enumerate(pieces):
        piece = nested(1, text.encode()) + b"\x15" + struct.pack("<f", -number)
        model += nested(1, piece if kind == 1 else piece + bytes([24, kind]))
    algorithm, spaces = bytes([24, 1 if unigram else 2]), bytes([24, adds_space, 32, 0])
    return model + nested(2, algorithm) + nested(3, spaces)


def tekken(tokens, pattern, special_count=24, **members):
    """A tekken.json with these bytes as its ranked tokens."""
    config = {"pattern": pattern, "default_num_special_tokens": special_count, "version": "v3"}
    config["default_vocab_size"] = special_count + len(tokens)
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(data).decode(), "token_str": None}
        for rank, data in enumerate(tokens)
    ]
    return {"config": config, "vocab": vocab, **members}
