"""The memory that llama.cpp takes to run a file: weights, cache and buffers.

This is for one sequence on an x86 CPU, with the defaults of llama.cpp's programs. Its builds plan
their buffers differently, so each term is the largest that was found in any.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ..errors import BadValueError, option, printable
from ..model.model import Container, LazyModel
from ..model.naming import TYPE, text_in
from ..model.tensor import Role, TensorInfo
from ..qtype import QType, nbytes
from .architecture import EMBEDDINGS
from .architectures import predicts_tokens
from .cache import BATCH, Cache, layer_setting
from .layer_rules import DEEPSTACK_KEY

USUAL_CONTEXT = 8192

# Their caches are of the kinds that `Cache` knows.
_KNOWN = frozenset(
    """
    apertus cohere2 command-r deepseek2 ernie4_5 ernie4_5-moe exaone falcon gemma gemma2 gemma3
    gemma4 glm4 glm4moe gpt-oss gpt2 gptneox granite granitehybrid granitemoe hunyuan-dense
    internlm2 lfm2 lfm2moe llama llama4 mamba mamba2 minimax-m2 mistral3 nemotron_h nemotron_h_moe
    olmo olmo2 olmoe phi2 phi3 qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next
    qwen3vl qwen3vlmoe seed_oss smollm3 stablelm starcoder2
    """.split()
)
_REPACKED = frozenset((QType.Q4_0, QType.Q4_K, QType.IQ4_NL, QType.MXFP4, QType.Q2_K))
_SLACK = 100  # one part in so many covers padding, and the holes in a buffer
_ROWS_OF_WIDTH = 6  # that are alive beside a batch's largest tensors


def usual_context(model: LazyModel) -> int:
    return min(model.count_setting("context_length") or USUAL_CONTEXT, USUAL_CONTEXT)


def why_unknown(model: LazyModel) -> str | None:
    """Return why this model's memory cannot be told, if it cannot."""
    has_layers = model.blocks and model.layer_count > 0
    is_model = text_in(model.metadata, TYPE) in ("", "model") and has_layers
    if model.bare or model.container is Container.LEGACY or not is_model:
        return "it is not a model that llama.cpp generates text with"
    if not predicts_tokens(model):
        return "it generates no text, and so its buffers depend on the batch and not on a context"
    if model.architecture not in _KNOWN:
        return f"ggmlq does not know the cache of the architecture {printable(model.architecture)}"
    return None


class Memory:
    """A model's memory at one context, whatever the types of its tensors."""

    def __init__(self, model: LazyModel, context: int, projector: int = 0) -> None:
        if reason := why_unknown(model):
            raise BadValueError(
                f"The memory of {printable(model.path)} cannot be told, since {reason}. Leave out "
                f"{option('context')}; a size is then the file's."
            )
        cache = Cache.of(model)
        self.context, self._tied = context, model.tied
        self.beside_weights = cache.size(context) + _buffers(model, cache, context) + projector

    def weights(self, tensor: TensorInfo, qtype: QType) -> int:
        """Return a tensor's bytes. The CPU multiplies some types from a rearranged copy."""
        is_also_looked_up = self._tied and tensor.name == EMBEDDINGS[0]
        return nbytes(qtype, tensor.size) * (2 if is_also_looked_up and qtype in _REPACKED else 1)

    def total(self, tensors: Iterable[tuple[TensorInfo, QType]]) -> int:
        size = self.beside_weights + sum(self.weights(*each) for each in tensors)
        return size + size // _SLACK


def memory_of_file(model: LazyModel, context: int, projector: int = 0) -> int:
    return Memory(model, context, projector).total((t, t.qtype) for t in model.tensors)


def _buffers(model: LazyModel, cache: Cache, context: int) -> int:
    """Return the bytes of the output, and of the buffer that holds a batch's largest step."""
    width, masks = model.count_setting("embedding_length"), cache.mask_size(context)
    head = (t for t in model.tensors if t.tags.role is Role.OUTPUT or t.name == EMBEDDINGS[0])
    logits = max((tensor.size // tensor.columns for tensor in head), default=0)
    layers = range(model.layer_count)

    def largest(key: str) -> int:
        return max(layer_setting(model, key, layer) for layer in layers)

    used, hidden = largest("expert_used_count"), largest("feed_forward_length")
    steps = (
        logits,
        3 * hidden,
        used * (3 * (largest("expert_feed_forward_length") or hidden) + width),
        4 * largest("attention.head_count") * largest("attention.key_length"),
        12 * largest("ssm.inner_size"),
    )
    beside = _ROWS_OF_WIDTH * width + len(layers) * largest("embedding_length_per_layer_input")
    if deepstack := model.count_setting(DEEPSTACK_KEY):  # its inputs are so many times wider
        beside += 4 * (deepstack + 1) * width
    held = 2 * masks if model.architecture == "gemma4" else masks
    # Older builds make each mask as F32 first.
    return max(4 * BATCH * max(steps) + held, 3 * masks) + 4 * (BATCH * beside + logits)


class _Encoder(NamedTuple):
    """What an encoder's buffer holds for each patch of the picture that llama.cpp warms up with."""

    hidden: float  # rows of the feed-forward length
    width: float
    side: int = 0  # of the picture, in patches; by default the file's image size says
    masks: float = 0  # rows of one float for each patch


_ENCODERS = {
    "idefics3": _Encoder(1, 3),
    "gemma3": _Encoder(1, 3),
    "gemma4v": _Encoder(3, 2.1, side=48),
    "pixtral": _Encoder(3, 4.2, side=32),
    "qwen2vl_merger": _Encoder(1, 2.5, side=92),
    "qwen2.5vl_merger": _Encoder(2, 2, side=92, masks=1.5),
    "qwen3vl_merger": _Encoder(1, 3, side=92),
}
# These come in one size. The last two have no layers, and take less.
_FIXED_BUFFERS = {"gemma4a": 154 << 20, "gemma4uv": 64 << 20, "gemma4ua": 64 << 20}


def projector_memory(projector: LazyModel, weights: int) -> int:
    """Return the bytes of an mmproj file's weights, which are given, and of its buffers."""
    senses = (x for x in ("vision", "audio") if projector.setting(f"clip.has_{x}_encoder"))
    kind = text_in(projector.metadata, "clip.projector_type")
    kinds = (text_in(projector.metadata, f"clip.{x}.projector_type") or kind for x in senses)
    return weights + sum(_encoder_buffer(projector, each) for each in kinds)


def _encoder_buffer(projector: LazyModel, kind: str) -> int:
    if kind in _FIXED_BUFFERS:
        return _FIXED_BUFFERS[kind]
    if (rows := _ENCODERS.get(kind)) is None:
        raise BadValueError(
            f"The memory of {printable(projector.path)} cannot be told, since ggmlq does not know "
            f"the buffers of the encoder {printable(kind)}. Leave out {option('context')}."
        )
    keys = "image_size patch_size feed_forward_length embedding_length projection_dim".split()
    image, patch, hidden, width, output = (projector.count_setting(f"vision.{x}") for x in keys)
    patches = (rows.side or image // (patch or 1)) ** 2
    early = sum(projector.setting("clip.vision.is_deepstack_layers", []))  # outputs that are held
    floats = rows.hidden * hidden + rows.width * width + rows.masks * patches + early * output / 2
    return int(4 * patches * floats)
