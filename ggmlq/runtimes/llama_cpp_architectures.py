"""The architectures that llama.cpp knows, for catching a wrong or misspelled name.

Architectures that ggmlq does not convert, but whose GGUF files need some care.
"""

import re
from collections.abc import Callable, Collection
from functools import partial

from ..checkpoints.family import Family
from ..errors import BadValueError, quoted
from .layers import LINEAR_ATTENTION, sliding_window
from .tags import ggml_tags

LLAMA_CPP_ARCHITECTURES = frozenset(
    """
    afmoe apertus arcee arctic arwkv7 baichuan bailingmoe bailingmoe2 bailingmoe3 beam bert bitnet
    bloom chameleon chatglm clef clip clover_moe codeshell cogvlm cohere2 cohere2moe command-r dbrx
    deci deepseek deepseek2 deepseek2-ocr deepseek32 deepseek4 deepseek41 dflash domynedge dots1
    dots3note dream eagle3 ernie4_5 ernie4_5-moe eurobert exaone exaone-moe exaone4 falcon falcon-h1
    flint gemma gemma-embedding gemma-embedding2 gemma2 gemma3 gemma3n gemma4 gemma4-assistant
    glm-dsa glm4 glm4moe glm5-next gpt-oss gpt2 gptj gptneox granite granite_swa granitehybrid
    granitemoe graniteswitch grok grovemoe hrm_text hunyuan-dense hunyuan-moe hunyuan_vl hy_v3 hy_v4
    inkling2 inkling2_loop internlm2 jais jais2 jamba jina-bert-v2 jina-bert-v3 k2-horizon kimi-k3
    kimi-k31 kimi-linear kokoro kolibri1 laguna lfm2 lfm2moe lfm3 limite llada llada-moe llama
    llama-embed llama4 maincoder maion-coder mamba mamba2 maple mellum metis16 mimo2 minicpm
    minicpm3 minimax-01 minimax-m2 minimax-m3 mistral-large4 mistral3 mistral4 modern-bert moshi mpt
    muse-glimmer muse-spark nanbeige nemotron nemotron_h nemotron_h_moe neo-bert nomic-bert
    nomic-bert-moe olmo olmo2 olmoe openelm orion paddleocr pangu-embedded phi2 phi3 phimoe plamo
    plamo2 plamo3 plm pockettts qwen qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe
    qwen3next qwen3tts qwen3vl qwen3vlmoe qwen4exp refact ricursive rnd1 rwkv6 rwkv6qwen2 rwkv7
    seed_oss sensenova_u1 smallthinker smollm3 spark2_5 stablelm starcoder starcoder2 step35 t5
    t5encoder talkie tiny-voca vllm-decision2 wavtokenizer-dec xing4_0 xverse zaya1 zonos3
    """.split()
)


def refuse_misspelling(name: str, known: Collection[str]) -> None:
    """A name that is like none of these may be another runtime's, or a newer one."""
    if name in known:
        return
    from difflib import get_close_matches

    def digits(text: str) -> str:
        return re.sub(r"[^0-9]", "", text)

    same_version = {
        re.sub(r"[^a-z0-9]", "", other): other
        for other in sorted(known)
        if digits(other) == digits(name)
    }
    plain = re.sub(r"[^a-z0-9]", "", name.lower())
    for near in get_close_matches(plain, same_version, n=1, cutoff=0.85):
        if abs(len(near) - len(plain)) < 2:  # a longer ending marks a variant
            raise BadValueError(
                f"The runtimes know no architecture {quoted(name)} and would not load this file; "
                f"{quoted(same_version[near])} may be meant. For a runtime of your own, choose a "
                "name that is less like it."
            )


# The periods of sliding-window attention that llama.cpp assumes.
_FULL_ATTENTION_LAST = {
    "afmoe": 4, "cohere2": 4, "exaone-moe": 4, "exaone4": 4, "gemma3n": 5,
    "llama4": 4, "olmo2": 4, "plamo3": 8,
}  # fmt: skip
_FULL_ATTENTION_FIRST = {"cohere2moe": 4, "modern-bert": 3, "smallthinker": 4}
_LAYERS_OF_70B = {"olmo": 80, "deci": 80, "jais2": 68}
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING = r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_"
# Small matrices that steer these architectures, and that llama-quantize leaves alone.
_ALSO_UNQUANTIZED = {
    "glm5-next": rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)"
    r"|(ssm_[fg]_[ab]|ssm_beta|attn_kv_a_mqa|attn_[kv]_b)\.weight",
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": r"^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": r"hc_",
    "zaya1": r"ffn_router_|cca_conv_grp",
}


def _has_layers(count: int) -> Callable[[int, bool], bool]:
    return lambda layers, shared_keys: layers == count


FAMILIES = [
    Family(architecture="falcon", is_falcon=True),
    *(
        Family(architecture=name, tag=partial(ggml_tags, also_kept=pattern))
        for name, pattern in _ALSO_UNQUANTIZED.items()
    ),
    *(Family(architecture=name, is_70b=_has_layers(n)) for name, n in _LAYERS_OF_70B.items()),
    *(
        Family(architecture=name, layer_patterns=(sliding_window(period),))
        for name, period in _FULL_ATTENTION_LAST.items()
    ),
    *(
        Family(architecture=name, layer_patterns=(sliding_window(period, first=True),))
        for name, period in _FULL_ATTENTION_FIRST.items()
    ),
    Family(architecture="qwen3next", layer_patterns=(LINEAR_ATTENTION,)),
]
