"""Models of published widths whose weights are a sparse file's zeros, and llama.cpp's memory."""

import os
import re
import subprocess
from functools import partial

from ggmlq import QType
from ggmlq.measuring.child import run_in_child
from ggmlq.plan.options import Options
from ggmlq.plan.recipes import Recipe
from ggmlq.quantizing import new_job, source_at
from ggmlq.quantizing.projector import checkpoint_projector, projector_path
from ggmlq.remarks import collecting

from .builders import Stored, write_gguf
from .checkpoints import write_json
from .experts import sparse_safetensors
from .oracles import bpe_tokenizer
from .peers import program, run
from .runnable import WIDTH, decoder
from .seeing import PROCESSING


def _sizes(layers, width, inner, heads, shared, tokens, **others):
    return {
        "num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner,
        "num_attention_heads": heads, "num_key_value_heads": shared, "vocab_size": tokens,
        "max_position_embeddings": 131072, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1,
        **others,
    }  # fmt: skip


def _rope(sections, **others):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections, **others}
    return {"rope_parameters": rope}


def _seeing(text, **tower):
    return {"text_config": text, "vision_config": tower}


_TIED = {"tie_word_embeddings": True}
_SMOL = _sizes(30, 576, 1536, 9, 3, 49152, **_TIED)
_GEMMA3 = _sizes(34, 2560, 10240, 8, 4, 262208, sliding_window=1024)
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
_SIGLIP |= {"num_attention_heads": 16, "patch_size": 14, "vision_use_head": False}
_DEEPSEEK = {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6}
_DEEPSEEK |= {"first_k_dense_replace": 1, "q_lora_rank": None, "moe_intermediate_size": 1408}
_MAMBA = {"mamba_n_heads": 48, "mamba_d_head": 32, "mamba_d_state": 128, "num_local_experts": 0}
_MAMBA |= {"layer_types": ["attention" if n in (10, 13, 17, 27) else "mamba" for n in range(32)]}
# By name: the model type, and what differs from its defaults in transformers.
MODELS = {
    "smollm2": ("llama", _SMOL),
    "tinyllama": ("llama", _sizes(22, 2048, 5632, 32, 4, 32000)),
    "mistral": ("mistral", _sizes(32, 4096, 14336, 32, 8, 32768, sliding_window=None)),
    "phi3": ("phi3", _sizes(32, 3072, 8192, 32, 32, 32064)),
    "qwen3": ("qwen3", _sizes(28, 1024, 3072, 16, 8, 151936, head_dim=128, **_TIED)),
    "qwen3_moe": ("qwen3_moe", _sizes(
        12, 2048, 6144, 32, 4, 151936, head_dim=128, norm_topk_prob=True)),
    "granitemoe": ("granitemoe", _sizes(
        24, 1024, 512, 16, 8, 49155, num_local_experts=32, num_experts_per_tok=8, **_TIED)),
    "gpt2": ("gpt2", {}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3_text", _sizes(18, 640, 2048, 4, 1, 262144, sliding_window=512)),
    "gemma4": ("gemma4_text", _sizes(
        35, 1536, 6144, 8, 1, 262144, num_kv_shared_layers=20, use_double_wide_mlp=True,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7)),
    "olmo3": ("olmo3", {}),
    "gpt_oss": ("gpt_oss", {"num_hidden_layers": 12, "num_local_experts": 32}),
    "deepseek": ("deepseek_v2", _sizes(27, 2048, 10944, 16, 16, 102400, **_DEEPSEEK)),
    "qwen3_5": ("qwen3_5_text", _sizes(
        24, 1024, 3584, 8, 2, 248320, linear_num_value_heads=16, **_TIED)),
    "lfm2": ("lfm2", _sizes(16, 1024, 6656, 16, 8, 65536, full_attn_idxs=[2, 5, 8, 10, 12, 14])),
    "granite4": ("granitemoehybrid", _sizes(
        32, 768, 2048, 12, 4, 100352, shared_intermediate_size=2048, **_MAMBA, **_TIED)),
    "nemotron_h": ("nemotron_h", _sizes(
        12, 4096, 21504, 32, 8, 131072,
        layers_block_type=["mamba", "mlp", "mamba", "mlp", "attention", "mlp"] * 2)),
    "smolvlm": ("idefics3", _seeing(
        _SMOL | {"model_type": "llama"}, hidden_size=768, num_attention_heads=12, image_size=512,
        patch_size=16) | {"scale_factor": 4}),
    "gemma3_seeing": ("gemma3", _seeing(_GEMMA3, **_SIGLIP, image_size=896)),
    "gemma4_seeing": ("gemma4", _seeing({}) | {"audio_config": {}}),
    "mistral3": ("mistral3", {"text_config": _sizes(
        26, 3072, 9216, 32, 8, 131072, head_dim=128, model_type="mistral", sliding_window=None)}),
    "qwen2_vl": ("qwen2_vl", _seeing(
        _sizes(28, 1536, 8960, 12, 2, 151936, **_rope([16, 24, 24])), hidden_size=1536)),
    "qwen2_5_vl": ("qwen2_5_vl", _seeing(
        _sizes(36, 2048, 11008, 16, 2, 151936, **_rope([16, 24, 24])), hidden_size=1280,
        out_hidden_size=2048)),
    "qwen3_vl": ("qwen3_vl", _seeing(
        _sizes(28, 2048, 6144, 16, 8, 151936, **_rope([24, 20, 20], mrope_interleaved=True)),
        depth=24, hidden_size=1024, intermediate_size=4096, out_hidden_size=2048,
        deepstack_visual_indexes=[5, 11, 17])),
}  # fmt: skip


def checkpoint(folder, name):
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **settings)
    sees = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(config)
    tied = getattr(model, "all_tied_weights_keys", {})
    state = {key: values for key, values in model.state_dict().items() if key not in tied}
    shapes = {k: ("BF16", list(v.shape)) for k, v in revert_weight_conversion(model, state).items()}
    config.save_pretrained(folder)
    sparse_safetensors(folder / "model.safetensors", shapes)
    tokenizer = bpe_tokenizer()
    tokenizer.add_special_tokens(["[IMG_BREAK]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    if sees:
        own = {"do_normalize": True, "patch_size": config.vision_config.patch_size}
        write_json(folder / "preprocessor_config.json", PROCESSING | own)
    return folder


def write_headers(source, path, target):
    """Writes the files that quantize would, but for their weights."""
    options = Options.of({})
    with collecting(), new_job(source_at(source, options), options) as job:
        plans = [job.plan(Recipe(target), str(path))]
        if projector := checkpoint_projector(job.model, options):
            second = job.with_options(Options(pure=True), projector)
            plans.append(second.plan(Recipe("f16"), projector_path(str(path))))
    for [layout] in (plan.layouts for plan in plans):
        with open(layout.path, "wb") as file:
            file.write(layout.fixed[0][1])
        os.truncate(layout.path, layout.size)
    return path


def _mib(pattern, log):
    return [float(size) * 2**20 for size in re.findall(rf"{pattern} *= *([0-9.]+) MiB", log)]


def _cache_and_buffers(log):
    """The first of each counts, since a trial run may follow. Nothing need be allocated."""
    log = log[: log.index("reserve took")]
    caches = _mib(r"llama_(?:kv_cache|memory_recurrent): size", log)
    return sum(caches), _mib("output buffer size", log)[0] + _mib("compute buffer size", log)[0]


def in_programs(path, context):
    """The bytes of weights, cache and buffers, from llama-fit-params. It rounds weights down."""
    flags = "-m", path, "-c", context, "-fitp", "on", "-v", "-t", 1
    done = run("llama-fit-params", *flags, last_words="reserve took")
    [weights] = re.findall(r"^Host ([0-9]+)", done.stdout, re.M)
    return int(weights) << 20, *_cache_and_buffers(done.stderr)


def projector_buffers(path, width):
    """From llama-mtmd-cli, beside a small text model of that width."""
    tensors, metadata = decoder(**{f"attention.{x}_length": WIDTH // 2 for x in ("key", "value")})
    for name, values in tensors.items():
        shape = list(values.shape)
        shape[0 if name.endswith(("attn_output.weight", "ffn_down.weight")) else -1] = width
        tensors[name] = Stored(tuple(shape), QType.F32)
    small = write_gguf(f"{path}.text", tensors, metadata | {"llama.embedding_length": width})
    flags = "-m", small, "--mmproj", path, "-c", 256, "-t", 1, "--chat-template", "chatml", "-v"
    command = [program("llama-mtmd-cli"), *map(str, flags)]
    done = subprocess.run(command, input=b"/exit\n", capture_output=True, check=True)
    return sum(_mib("compute_meta: +CPU compute buffer size", done.stderr.decode("latin-1")))


def _library_logs(cases):
    from llama_cpp import llama_cpp as llama

    lines, logs = [], []
    callback = llama.llama_log_callback(lambda _, text, __: lines.append(text.decode("latin-1")))
    llama.llama_log_set(callback, None)
    llama.llama_backend_init()
    for path, contexts in cases.items():
        loading = llama.llama_model_default_params()
        loading.no_alloc, loading.load_mode = True, 0
        model = llama.llama_model_load_from_file(os.fsencode(path), loading)
        assert model, "".join(lines[-5:])
        for context in contexts:
            lines.clear()
            running = llama.llama_context_default_params()
            running.n_ctx, running.swa_full = context, False  # as llama.cpp's programs have it
            llama.llama_free(llama.llama_init_from_model(model, running))
            logs.append("".join(lines))
        llama.llama_model_free(model)
    return logs


def in_library(cases):
    """The bytes of cache and buffers in llama-cpp-python, for each file at each of its contexts."""
    return list(map(_cache_and_buffers, run_in_child(partial(_library_logs, cases), "a file")))
