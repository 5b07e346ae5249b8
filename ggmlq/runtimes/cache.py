"""What llama.cpp keeps of one sequence: keys and values as F16, and recurrent states as F32."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from ..model.model import LazyModel
from .architectures import architecture_of
from .layer_rules import RECURRENT_PARTS, SHARED_KEYS_KEY, WINDOW_PATTERN_KEY

BATCH = 512  # tokens that it runs at once

_STEP = 256  # it rounds a cache's tokens up to this
_WINDOW_KEY = "attention.sliding_window"
_ASSUMED_WINDOWS = {"gemma2": 4096, "llama4": 8192}  # where the file states none


class CachedLayer(NamedTuple):
    token: int  # the bytes of each
    window: int  # or 0, if it attends to all tokens


@dataclass(frozen=True)
class Cache:
    """It is exact for the architectures of `memory.py`, and a guess for others."""

    layers: tuple[CachedLayer, ...] = ()
    states: int = 0  # the bytes of all recurrent layers

    @classmethod
    def of(cls, model: LazyModel) -> Self:
        count = model.layer_count - model.count_setting("nextn_predict_layers")
        parts: list[list[str]] = [[] for _ in range(count)]
        for tensor in model.tensors:
            if tensor.tags.block is not None and tensor.tags.block < count:
                parts[tensor.tags.block].append(tensor.tags.part)

        def have(*starts: str) -> list[bool]:
            return [any(part.startswith(starts) for part in layer) for layer in parts]

        attends, windows = have("attn_output."), _windows(model, count)
        own = range(count - model.count_setting(SHARED_KEYS_KEY))  # the others read earlier keys
        layers = (
            CachedLayer(_token_size(model, layer, bool(windows[layer])), windows[layer])
            for layer in own
            if attends[layer]
        )
        return cls(tuple(layers), sum(have(*RECURRENT_PARTS, "time_mix")) * _state_size(model))

    def size(self, context: int, *, trims_windows: bool = True) -> int:
        """Return its bytes. llama.cpp's programs trim the windows' caches; its library does not."""
        return self.states + sum(
            token * _cells(context, window * trims_windows) for token, window in self.layers
        )

    def mask_size(self, context: int) -> int:
        """Return the bytes of a batch's masks, of which each kind of layer has one."""
        windows = {layer.window for layer in self.layers}
        return sum(2 * BATCH * _cells(context, window) for window in windows)


def _cells(context: int, window: int) -> int:
    tokens = min(context, window + BATCH) if window else context
    return tokens + -tokens % _STEP


def layer_setting(model: LazyModel, key: str, layer: int, default: int = 0) -> int:
    """Return a layer's value of a key that has one number for all layers, or one for each."""
    value = model.setting(f"{model.architecture}.{key}")
    if isinstance(value, list):
        value = value[layer] if layer < len(value) else None
    return value if isinstance(value, int) and value >= 0 else default


def _token_size(model: LazyModel, layer: int, slides: bool) -> int:
    heads = layer_setting(model, "attention.head_count", layer)
    usual = model.count_setting("embedding_length") // (heads or 1)
    key, value = (model.count_setting(f"attention.{x}_length", usual) for x in ("key", "value"))
    if slides:
        key = model.count_setting("attention.key_length_swa", key)
        value = model.count_setting("attention.value_length_swa", value)
    if model.count_setting("attention.key_length_mla"):  # the latent keys are the values too
        value = 0
    return 2 * layer_setting(model, "attention.head_count_kv", layer, heads) * (key + value)


def _windows(model: LazyModel, count: int) -> list[int]:
    """Return each layer's window. For many architectures llama.cpp ignores the one stated."""
    window = model.count_setting(_WINDOW_KEY, _ASSUMED_WINDOWS.get(model.architecture, 0))
    if window and model.architecture == "llama4":  # its key only turns the windows on or off
        window = _ASSUMED_WINDOWS["llama4"]
    stated = model.setting(f"{model.architecture}.{WINDOW_PATTERN_KEY}")
    patterns = [p for p in architecture_of(model).layer_patterns if p.key == WINDOW_PATTERN_KEY]
    if isinstance(stated, list) and (patterns or model.architecture == "gemma4"):
        return [window * bool(layer_setting(model, WINDOW_PATTERN_KEY, n)) for n in range(count)]
    if not patterns:
        return [0] * count
    period = model.count_setting(WINDOW_PATTERN_KEY, patterns[0].period)
    full = 0 if patterns[0].first else period - 1
    return [0 if period and layer % period == full else window for layer in range(count)]


def _state_size(model: LazyModel) -> int:
    """Return the bytes of one recurrent layer: its state, and the inputs that it convolves."""
    width = model.count_setting("embedding_length")
    if head := model.count_setting("wkv.head_size"):
        return 4 * width * (head + 2)
    if taps := model.count_setting("shortconv.l_cache"):
        return 4 * width * (taps - 1)
    inner, state, groups, taps = (
        model.count_setting(f"ssm.{key}")
        for key in ("inner_size", "state_size", "group_count", "conv_kernel")
    )
    return 4 * (inner * state + max(taps - 1, 0) * (inner + 2 * groups * state))
