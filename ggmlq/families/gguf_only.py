"""Architectures that ggmlq does not convert, but whose GGUF files need some care."""

from collections.abc import Callable

from .family import Family, LayerPattern
from .layer_metadata import LINEAR_ATTENTION, sliding_window

# The periods of sliding-window attention that llama.cpp assumes.
_FULL_ATTENTION_LAST = {
    "afmoe": 4, "cohere2": 4, "exaone-moe": 4, "exaone4": 4, "gemma-embedding": 6, "gemma2": 2,
    "gemma3": 6, "gemma3n": 5, "llama4": 4, "olmo2": 4, "plamo3": 8,
}  # fmt: skip
_FULL_ATTENTION_FIRST = {"cohere2moe": 4, "modern-bert": 3, "smallthinker": 4}
_LAYERS_OF_70B = {"olmo": 80, "deci": 80, "jais2": 68}


def _has_layers(count: int) -> Callable[[int, bool], bool]:
    return lambda layers, shared_keys: layers == count


FAMILIES = [
    Family(architecture="falcon", is_falcon=True),
    Family(architecture="t5encoder", predicts_tokens=False),
    Family(architecture="smollm3", layer_patterns=(LayerPattern("no rotary positions", 4),)),
    *(Family(architecture=name, is_70b=_has_layers(n)) for name, n in _LAYERS_OF_70B.items()),
    *(
        Family(architecture=name, layer_patterns=(sliding_window(period),))
        for name, period in _FULL_ATTENTION_LAST.items()
    ),
    *(
        Family(architecture=name, layer_patterns=(sliding_window(period, first=True),))
        for name, period in _FULL_ATTENTION_FIRST.items()
    ),
    *(
        Family(architecture=name, layer_patterns=(LINEAR_ATTENTION,))
        for name in ("qwen3next", "qwen35", "qwen35moe")
    ),
]
