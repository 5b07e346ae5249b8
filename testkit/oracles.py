"""Random transformers models, trained toy tokenizers, and llama.cpp's view of a file."""

import json
from functools import cache
from pydoc_data.topics import topics

import numpy as np

from .peers import run

MIXED_TEXT = (
    "Hello, world! It's 2024: we've 1234567 items,  two  spaces\tand a tab. DON'T McDonald\n\n"
    "Привет, мир! Ελληνικά, 中文分词测试。日本語のテキスト, 한국어, العربية ١٢٣, हिन्दी, ไทย.\n"
    "naïve café 🙂👍🏽 x=f(a[0])+=1e-5; a/b//c\n    indented\r\n end"
)
PROMPT = "The value of an assignment is bound to the name in the current block of code, " * 3


def corpus():
    return [*topics["assignment"].splitlines(), *MIXED_TEXT.splitlines() * 5]


@cache
def _trained_bpe(pattern):
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    return tokenizer.to_str()


def bpe_tokenizer(pattern=None):
    from tokenizers import Tokenizer

    return Tokenizer.from_str(_trained_bpe(pattern))


def random_model(folder, model_type, width=64, **settings):
    """Saved with a tokenizer. Norms and biases are random too, so that a mix-up shows."""
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": 720, "max_position_embeddings": 256}
    sizes |= {"bos_token_id": 0, "eos_token_id": 1}
    if model_type == "opt":
        sizes |= {"ffn_dim": 2 * width}
    elif model_type != "gpt2":
        sizes |= {"intermediate_size": 2 * width, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, values in model.named_parameters():
            is_gain = values.ndim == 1 and name.endswith("weight")
            values.normal_(float(is_gain), 0.2 if values.ndim == 1 else width**-0.5)
    model.save_pretrained(folder)
    bpe_tokenizer().save(str(folder / "tokenizer.json"))
    return model


def llama_cpp_tokens(path, text):
    prompt = path.with_suffix(".txt")
    prompt.write_bytes(text.encode())
    done = run("llama-tokenize", "-m", path, "-f", prompt, "--ids", "--no-escape", "--log-disable")
    return json.loads(done.stdout)


def logit_error(path, model, *flags):
    """The RMS difference of the last token's logits, relative to their spread."""
    import torch

    folder = path.parent / "logits"
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-ngl", 0, "-t", 1, "-c", 256)
    saving = ("--save-logits", "--logits-output-dir", folder, "--no-warmup")
    run("llama-debug", "-m", path, "-p", PROMPT, *exact, *saving, *flags)
    tokens = np.fromfile(folder / f"llamacpp-{path.stem}-tokens.bin", np.int32)
    logits = np.fromfile(folder / f"llamacpp-{path.stem}.bin", np.float32)
    with torch.no_grad():
        expected = model(torch.tensor([tokens.tolist()])).logits[0, -1].numpy()
    assert len(tokens) > 30
    error = float(np.sqrt(np.mean((logits - expected) ** 2)) / expected.std())
    print(f"logit error: {error:.2e}")
    return error
