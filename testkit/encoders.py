"""Tiny BERT, T5 and Qwen3 checkpoints and sentence-transformers' files, written without torch."""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file

from .checkpoints import (
    HEADS,
    INNER,
    LAYERS,
    TOKENS,
    WIDTH,
    checkpoint,
    edit_json,
    random_tensors,
    write_json,
)


def _save(folder, config, shapes):
    checkpoint(folder)  # for its tokenizer
    tensors = random_tensors(shapes)
    save_file(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", config)
    return tensors


def bert_checkpoint(folder, model_type="bert", classifier=False, **settings):
    config = {
        "model_type": model_type, "hidden_size": WIDTH, "intermediate_size": INNER,
        "num_attention_heads": HEADS, "num_hidden_layers": LAYERS, "vocab_size": TOKENS,
        "max_position_embeddings": 8,
    }  # fmt: skip
    square, labels = (WIDTH, WIDTH), len(settings.get("id2label", ())) or 2
    layer = {f"attention.self.{name}": square for name in ("query", "key", "value")}
    layer |= {"attention.output.dense": square, "attention.output.LayerNorm": (WIDTH,)}
    layer |= {"intermediate.dense": (INNER, WIDTH), "output.dense": (WIDTH, INNER)}
    layer |= {"output.LayerNorm": (WIDTH,)}
    inner = {f"encoder.layer.{n}.{name}": s for n in range(LAYERS) for name, s in layer.items()}
    inner |= {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": square}
    modules = {f"{model_type}.{name}": shape for name, shape in inner.items()}
    if classifier and model_type == "bert":
        modules["classifier"] = (labels, WIDTH)
    elif classifier:
        modules |= {"classifier.dense": square, "classifier.out_proj": (labels, WIDTH)}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    for name, rows in (
        ("word", TOKENS),
        ("position", 8),
        ("token_type", settings.get("type_vocab_size", 2)),
    ):
        shapes[f"{model_type}.embeddings.{name}_embeddings.weight"] = (rows, WIDTH)
    return _save(folder, config | settings, shapes)


def t5_checkpoint(folder, **settings):
    config = {
        "model_type": "t5", "d_model": WIDTH, "d_ff": INNER, "d_kv": WIDTH // HEADS,
        "num_heads": HEADS, "num_layers": LAYERS, "num_decoder_layers": 2, "vocab_size": TOKENS,
        "feed_forward_proj": "gated-gelu",
    }  # fmt: skip
    dense = {f"DenseReluDense.wi_{n}": (INNER, WIDTH) for n in (0, 1)}
    dense["DenseReluDense.wo"] = (WIDTH, INNER)
    own, cross = (
        {f"{kind}Attention.{x}": (WIDTH, WIDTH) for x in "qkvo"} for kind in ("Self", "EncDec")
    )
    modules = {"shared": (TOKENS, WIDTH)}
    for side, count, parts in (("en", LAYERS, [own, dense]), ("de", 2, [own, cross, dense])):
        modules[f"{side}coder.final_layer_norm"] = (WIDTH,)
        modules[f"{side}coder.block.0.layer.0.SelfAttention.relative_attention_bias"] = (32, HEADS)
        for n in range(count):
            for place, part in enumerate(parts):
                for name, shape in (part | {"layer_norm": (WIDTH,)}).items():
                    modules[f"{side}coder.block.{n}.layer.{place}.{name}"] = shape
    return _save(folder, config | settings, {f"{name}.weight": s for name, s in modules.items()})


def qwen3_checkpoint(folder, labels=0, **settings):
    def change(tensors):
        for name in [name for name in tensors if name.endswith(("q_proj.weight", "k_proj.weight"))]:
            tensors[name.replace("_proj", "_norm")] = np.ones(16, np.float32)
        if labels:
            tensors |= random_tensors({"score.weight": (labels, WIDTH)})

    tensors = checkpoint(folder, change=change, head_dim=16, **settings)
    edit_json(folder / "config.json", model_type="qwen3")
    return tensors


def add_dense_modules(folder, *widths, pooling="mean", **settings):
    """Adds the pooling, and a Dense module from each width to the next. Returns their tensors."""
    add_modules(folder, Pooling={"pooling_mode": pooling})
    modules, written = json.loads((folder / "modules.json").read_text()), []
    for inputs, outputs in pairwise(widths):
        path = folder / f"{len(modules)}_Dense"
        path.mkdir(exist_ok=True)
        config = {"in_features": inputs, "out_features": outputs, "bias": False}
        config |= {"activation_function": "torch.nn.modules.linear.Identity"} | settings
        write_json(path / "config.json", config)
        shapes = {"linear.weight": (outputs, inputs)}
        shapes |= {"linear.bias": (outputs,)} if config["bias"] else {}
        written.append(random_tensors(shapes, seed=len(modules)))
        save_file(written[-1], path / "model.safetensors")
        modules.append({"path": path.name, "type": "sentence_transformers.models.Dense"})
    write_json(folder / "modules.json", modules)
    return written


def add_modules(folder, **settings):
    """sentence-transformers' modules after the model, by class; None if it has no settings."""
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in settings.items():
        path = f"{len(modules)}_{kind}"
        modules.append({"path": path, "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            (folder / path).mkdir(exist_ok=True)
            write_json(folder / path / "config.json", config)
    write_json(folder / "modules.json", modules)
