"""Tiny random models that llama.cpp runs. Each byte of a text is a token."""

import zlib

import numpy as np

from .builders import I32, Typed, weights, write_gguf

WIDTH, HIDDEN, LAYERS = 64, 128, 2

_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
_TOKENIZER = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": _TOKENS,
    "tokenizer.ggml.token_type": Typed(I32, [2, 3, 3] + [6] * 256),
    "tokenizer.ggml.add_space_prefix": False,
}
_SQUARE, _VECTOR, _EMBEDDING = (WIDTH, WIDTH), (WIDTH,), (len(_TOKENS), WIDTH)


def _layer(experts=0):
    stack, ending = ((experts,), "_exps") if experts else ((), "")
    return {
        **{f"attn_{part}": _SQUARE for part in ("q", "k", "v", "output")},
        **{f"{part}_norm": _VECTOR for part in ("attn", "ffn")},
        **{f"ffn_{part}{ending}": (*stack, HIDDEN, WIDTH) for part in ("gate", "up")},
        f"ffn_down{ending}": (*stack, WIDTH, HIDDEN),
        **({"ffn_gate_inp": (experts, WIDTH)} if experts else {}),
    }


def _stack(prefix, layer):
    return {f"{prefix}.{n}.{part}": shape for n in range(LAYERS) for part, shape in layer.items()}


def _model(arch, shapes, **settings):
    tensors = {
        f"{name}.weight": np.ones(shape, np.float32)
        if len(shape) == 1
        else 2 * weights(*shape, seed=zlib.crc32(name.encode()), dtype=np.float32)
        for name, shape in shapes.items()
    }
    settings = {
        "block_count": LAYERS,
        "context_length": 512,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "attention.head_count": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    } | settings
    metadata = {"general.architecture": arch, **_TOKENIZER}
    return tensors, metadata | {f"{arch}.{key}": value for key, value in settings.items()}


def decoder(*, experts=0, tied=False, **settings):
    """Tensors and metadata."""
    shapes = {"token_embd": _EMBEDDING, "output_norm": _VECTOR, **_stack("blk", _layer(experts))}
    if not tied:
        shapes["output"] = _EMBEDDING
    if experts:
        settings |= {"expert_count": experts, "expert_used_count": 2}
    return _model("llama", shapes, **settings)


def encoder_and_decoder():
    layer = _layer()
    layer["attn_o"] = layer.pop("attn_output")
    layer["attn_rel_b"] = (8, 2)
    cross = {f"cross_attn_{part}": _SQUARE for part in "qkvo"} | {"cross_attn_norm": _VECTOR}
    shapes = {"token_embd": _EMBEDDING, "enc.output_norm": _VECTOR, "dec.output_norm": _VECTOR}
    shapes |= _stack("enc.blk", layer) | _stack("dec.blk", layer | cross)
    settings = {"attention.relative_buckets_count": 8, "decoder_start_token_id": 0}
    return _model("t5", shapes, **settings)


def write_decoder(path, **options):
    return write_gguf(path, *decoder(**options))
