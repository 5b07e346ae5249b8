"""Tiny BERT and T5 checkpoints and sentence-transformers' files, written without torch."""

from safetensors.numpy import save_file

from .checkpoints import HEADS, INNER, LAYERS, TOKENS, WIDTH, checkpoint, random_tensors, write_json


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
    square = (WIDTH, WIDTH)
    layer = {f"attention.self.{name}": square for name in ("query", "key", "value")}
    layer |= {"attention.output.dense": square, "attention.output.LayerNorm": (WIDTH,)}
    layer |= {"intermediate.dense": (INNER, WIDTH), "output.dense": (WIDTH, INNER)}
    layer |= {"output.LayerNorm": (WIDTH,)}
    inner = {f"encoder.layer.{n}.{name}": s for n in range(LAYERS) for name, s in layer.items()}
    inner |= {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": square}
    modules = {f"{model_type}.{name}": shape for name, shape in inner.items()}
    if classifier and model_type == "bert":
        modules["classifier"] = (2, WIDTH)
    elif classifier:
        modules |= {"classifier.dense": square, "classifier.out_proj": (2, WIDTH)}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    for name, rows in (("word", TOKENS), ("position", 8), ("token_type", 2)):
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
