"""Small, real, unquantized models and three texts, built without ggmlq.

Weights come from huggingface.co (about 1.3 GB). The texts come from the running Python, and are the
same on every run of one release: calibration.txt from docstrings, evaluation.txt from the language
reference, and code.txt from the source of a few modules.
"""

import ast
import hashlib
import json
import re
import struct
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import ml_dtypes  # importing it also lets safetensors load bfloat16 into numpy
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from .cache import download

Array = NDArray[Any]
MIN_TEXT_BYTES = 150_000
GGML_MAGIC = 0x67676D6C

# Hugging Face name fragment -> whisper.cpp name fragment; applied in this order.
WHISPER_RENAMES = (
    (r"^model\.", ""),
    (r"\.layers\.", ".blocks."),
    (r"embed_positions\.weight", "positional_embedding"),
    (r"embed_tokens", "token_embedding"),
    (r"^encoder\.layer_norm", "encoder.ln_post"),
    (r"^decoder\.layer_norm", "decoder.ln"),
    (r"final_layer_norm", "mlp_ln"),
    (r"_layer_norm", "_ln"),
    (r"self_attn", "attn"),
    (r"encoder_attn", "cross_attn"),
    (r"q_proj", "query"),
    (r"k_proj", "key"),
    (r"v_proj", "value"),
    (r"out_proj", "out"),
    (r"fc1", "mlp.0"),
    (r"fc2", "mlp.2"),
)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_tensors(folder: Path) -> list[tuple[str, Array]]:
    return sorted(load_file(folder / "model.safetensors").items())


def add_bpe_tokenizer(writer: gguf.GGUFWriter, folder: Path, pre: str) -> None:
    """Store a byte-level BPE vocabulary; `pre` names llama.cpp's splitting rules."""
    spec = read_json(folder / "tokenizer.json")
    entries = {i: (text, gguf.TokenType.NORMAL) for text, i in spec["model"]["vocab"].items()}
    for added in spec["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([entries[i][0] for i in range(len(entries))])
    writer.add_token_types([entries[i][1] for i in range(len(entries))])
    special = gguf.SpecialVocab(folder, load_merges=True)  # merges, ids, chat template
    special.add_special_token["bos"] = False  # neither model's tokenizer prepends one
    special.add_to_gguf(writer, quiet=True)


def finish_gguf(writer: gguf.GGUFWriter) -> None:
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def build_gpt2(path: Path) -> None:
    folder = download("openai-community/gpt2")
    config = read_json(folder / "config.json")
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_name("GPT-2")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    add_bpe_tokenizer(writer, folder, "gpt-2")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    for source, data in read_tensors(folder):
        stem, _, suffix = source.rpartition(".")
        if stem.endswith(".attn"):  # the causal mask, not a weight
            continue
        if data.ndim == 2 and stem.startswith("h."):  # Conv1D layers are stored (in, out)
            data = data.T
        dtype = np.float16 if data.ndim == 2 and stem != "wpe" else np.float32
        writer.add_tensor(f"{names[stem]}.{suffix}", np.ascontiguousarray(data, dtype))
    finish_gguf(writer)


def interleave_rotary_rows(weight: Array, head_size: int) -> Array:
    """Hugging Face rotates rows (i, i + head_size/2) of a head; GGML rotates (2i, 2i + 1)."""
    within_head = np.arange(head_size) // 2 + np.arange(head_size) % 2 * (head_size // 2)
    rows: NDArray[np.intp] = np.add.outer(np.arange(0, len(weight), head_size), within_head)
    return weight[rows.ravel()]


def build_smollm2(path: Path) -> None:
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = read_json(folder / "config.json")
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("SmolLM2 135M Instruct")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head_size)
    writer.add_vocab_size(config["vocab_size"])
    add_bpe_tokenizer(writer, folder, "smollm")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for source, data in read_tensors(folder):
        stem, _, suffix = source.rpartition(".")
        name = f"{names[stem]}.{suffix}"
        if stem.endswith(("q_proj", "k_proj")):
            data = interleave_rotary_rows(data, head_size)
        if data.ndim == 1:
            writer.add_tensor(name, data.astype(np.float32))
        else:
            bits = data.astype(ml_dtypes.bfloat16).view(np.uint16)
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    finish_gguf(writer)


def int32s(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def byte_level_alphabet() -> dict[str, int]:
    """Map BPE characters to bytes: unprintable bytes are numbered from U+0100 upwards."""
    hidden = [b for b in range(256) if b == 0x20 or not chr(b).isprintable()]
    return {chr(256 + hidden.index(b) if b in hidden else b): b for b in range(256)}


def build_whisper(size: str, path: Path) -> None:
    folder = download(f"openai/whisper-{size}")
    config = read_json(folder / "config.json")
    vocab = read_json(folder / "vocab.json")
    mel = np.array(read_json(folder / "preprocessor_config.json")["mel_filters"], "<f4")
    alphabet = byte_level_alphabet()
    with path.open("wb") as out:
        out.write(int32s(GGML_MAGIC, config["vocab_size"]))
        for stack, side in (("encoder", "source"), ("decoder", "target")):
            out.write(int32s(config[f"max_{side}_positions"], config["d_model"]))
            out.write(int32s(config[f"{stack}_attention_heads"], config[f"{stack}_layers"]))
        out.write(int32s(config["num_mel_bins"], gguf.LlamaFileType.MOSTLY_F16))
        out.write(int32s(*mel.shape) + mel.tobytes())
        out.write(int32s(len(vocab)))
        for token in sorted(vocab, key=vocab.get):
            out.write(int32s(len(token)) + bytes(alphabet[char] for char in token))
        for name, data in read_tensors(folder):
            for pattern, replacement in WHISPER_RENAMES:
                name = re.sub(pattern, replacement, name)
            half = data.ndim > 1 and "positional" not in name
            if "conv" in name and data.ndim == 1:  # the loader wants these biases as columns
                data = data[:, None]
            out.write(int32s(data.ndim, len(name), half, *reversed(data.shape)) + name.encode())
            out.write(data.astype("<f2" if half else "<f4").tobytes())


def prose(documents: Iterable[str]) -> set[str]:
    """Return the distinct paragraphs that read as English rather than as code or tables."""
    found = set()
    for document in documents:
        for block in re.split(r"\n\s*\n", document):
            text = " ".join(block.split())
            plain = sum(char.isalpha() or char in " ,." for char in text)
            if len(text) >= 80 and plain >= 0.9 * len(text) and text[-1] in ".:":
                found.add(text)
    return found


def stdlib_docstrings() -> Iterator[str]:
    for source in Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"):
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)):
                yield ast.get_docstring(node) or ""


def write_text(path: Path, paragraphs: set[str]) -> None:
    """Write in hash order, so that the first few chunks are a fair sample of the whole."""
    ordered = sorted((p.encode() for p in paragraphs), key=lambda p: hashlib.sha256(p).digest())
    content = b"\n\n".join(ordered) + b"\n"
    if len(content) < MIN_TEXT_BYTES:
        raise SystemExit(f"this Python ships only {len(content)} bytes of suitable text")
    path.write_bytes(content)


def build_calibration(path: Path) -> None:
    write_text(path, prose(stdlib_docstrings()) - prose(topics.values()))


def build_evaluation(path: Path) -> None:
    write_text(path, prose(topics.values()))


def build_code(path: Path) -> None:
    modules = ("textwrap", "shlex", "fractions", "calendar", "sched", "queue", "bisect", "heapq")
    sources = (Path(sysconfig.get_path("stdlib"), f"{name}.py").read_bytes() for name in modules)
    path.write_bytes(b"\n".join(source[-4000:] for source in sources))


BUILDERS: dict[str, Callable[[Path], None]] = {
    "gpt2-f16.gguf": build_gpt2,
    "smollm2-bf16.gguf": build_smollm2,
    "whisper-tiny-f16.bin": partial(build_whisper, "tiny"),
    "whisper-base-f16.bin": partial(build_whisper, "base"),
    "calibration.txt": build_calibration,
    "evaluation.txt": build_evaluation,
    "code.txt": build_code,
}
