"""Tiny checkpoints and adapters, written with NumPy and the safetensors library alone."""

import json
import struct

import numpy as np
from safetensors.numpy import save_file

WIDTH, INNER, HEADS, KV_HEADS, LAYERS, TOKENS = 64, 96, 4, 2, 3, 300
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def write_json(path, document):
    path.write_text(json.dumps(document), encoding="utf-8")
    return path


def edit_json(path, **changes):
    return write_json(path, json.loads(path.read_text(encoding="utf-8")) | changes)


def random_tensors(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}


def raw_safetensors(path, tensors):
    """From (dtype, shape, bytes), for the types that NumPy lacks."""
    header, data = {}, bytearray()
    for name, (dtype, shape, raw) in tensors.items():
        span = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": span}
        data += raw
    return framed(path, json.dumps(header).encode(), data)


def framed(path, header, data=b""):
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    return path


def _llama():
    config = {
        "hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS, "num_hidden_layers": LAYERS, "vocab_size": TOKENS,
        "max_position_embeddings": 128, "tie_word_embeddings": True,
    }  # fmt: skip
    keys = WIDTH // HEADS * KV_HEADS
    layer = {
        "input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,),
        "self_attn.q_proj": (WIDTH, WIDTH), "self_attn.k_proj": (keys, WIDTH),
        "self_attn.v_proj": (keys, WIDTH), "self_attn.o_proj": (WIDTH, WIDTH),
        "mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH),
        "mlp.down_proj": (WIDTH, INNER),
    }  # fmt: skip
    shapes = {"model.embed_tokens.weight": (TOKENS, WIDTH), "model.norm.weight": (WIDTH,)}
    for n in range(LAYERS):
        shapes |= {f"model.layers.{n}.{name}.weight": shape for name, shape in layer.items()}
    return config, shapes


def _with_biases(modules, axis):
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    return weights | {f"{name}.bias": (shape[axis],) for name, shape in modules.items()}


def _gpt2():
    config = {
        "n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_positions": 32, "vocab_size": TOKENS
    }  # fmt: skip
    layer = {
        "ln_1": (WIDTH,), "ln_2": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH), "mlp.c_fc": (WIDTH, 4 * WIDTH),
        "mlp.c_proj": (4 * WIDTH, WIDTH),
    }  # fmt: skip
    modules = {f"h.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    shapes = _with_biases(modules | {"ln_f": (WIDTH,)}, axis=-1)
    return config, shapes | {"wte.weight": (TOKENS, WIDTH), "wpe.weight": (32, WIDTH)}


def _opt():
    config = {
        "hidden_size": WIDTH, "ffn_dim": INNER, "num_attention_heads": HEADS, "vocab_size": TOKENS,
        "num_hidden_layers": LAYERS, "max_position_embeddings": 32,
    }  # fmt: skip
    layer = {f"self_attn.{x}_proj": (WIDTH, WIDTH) for x in ("q", "k", "v", "out")}
    layer |= {"self_attn_layer_norm": (WIDTH,), "final_layer_norm": (WIDTH,)}
    layer |= {"fc1": (INNER, WIDTH), "fc2": (WIDTH, INNER)}
    modules = {f"layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    shapes = _with_biases(modules | {"final_layer_norm": (WIDTH,)}, axis=0)
    shapes |= {"embed_tokens.weight": (TOKENS, WIDTH), "embed_positions.weight": (34, WIDTH)}
    return config, {f"model.decoder.{name}": shape for name, shape in shapes.items()}


LAYOUTS = {"llama": _llama, "gpt2": _gpt2, "opt": _opt}


def checkpoint(folder, model_type="llama", change=None, **settings):
    """`change` may edit the tensors before they are saved. Returns them."""
    folder.mkdir(exist_ok=True)
    config, shapes = LAYOUTS[model_type]()
    tensors = random_tensors(shapes)
    if change:
        change(tensors)
    save_file(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", {"model_type": model_type, **config, **settings})
    vocab = {text: number for number, text in enumerate(["a", "b", "ab", "Ġ"])}
    tokenizer = {
        "added_tokens": [{"id": 4, "content": "<end>", "special": True}],
        "pre_tokenizer": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocab, "merges": [["a", "b"]]},
    }
    write_json(folder / "tokenizer.json", tokenizer)
    return tensors


def shard(folder, tensors, count=3):
    (folder / "model.safetensors").unlink()
    names = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    weight_map = {tensor: names[n % count] for n, tensor in enumerate(tensors)}
    for name in names:
        save_file({t: tensors[t] for t in tensors if weight_map[t] == name}, folder / name)
    return write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})


def adapter(folder, shapes, seed=1, **settings):
    folder.mkdir(exist_ok=True)
    tensors = random_tensors(shapes, seed)
    stored = {f"base_model.model.{name}": values for name, values in tensors.items()}
    save_file(stored, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, **settings}
    write_json(folder / "adapter_config.json", config)
    return tensors


def assert_close(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, tolerance, tolerance, err_msg=name)
