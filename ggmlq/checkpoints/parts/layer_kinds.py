"""Which layers have full attention, in models that alternate it with a cheaper kind."""

from collections.abc import Sequence

from ...inputs import MAX_LAYERS
from ...remarks import warn_unless_strict
from ...settings import Settings

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def layer_count(config: Settings) -> int:
    return config.count("num_hidden_layers", most=MAX_LAYERS)


def with_period(period: int, count: int) -> list[bool]:
    return [(layer + 1) % period == 0 for layer in range(count)]


def period_of(flags: Sequence[bool], usual: int) -> int | None:
    """That of which `flags` marks the last layer of each; `usual` if that fits."""
    count = len(flags)
    first = flags.index(True) + 1 if any(flags) else count + 1
    return next((p for p in (usual, first) if with_period(p, count) == list(flags)), None)


def object_if_all_sliding(full: Sequence[bool]) -> None:
    if not any(full):
        warn_unless_strict(
            "No layer has full attention, and older builds of llama.cpp abort on that."
        )


def full_attention(config: Settings, other_kind: str, usual_period: int) -> list[bool]:
    count = layer_count(config)
    if config.get("layer_types") is None:
        return with_period(usual_period, count)
    kinds = config.strings("layer_types")
    if len(kinds) != count or not set(kinds) <= {FULL, other_kind}:
        raise config.wrong("layer_types", f"{FULL} or {other_kind} for each of {count} layers")
    return [kind == FULL for kind in kinds]


def full_attention_period(config: Settings, other_kind: str, usual_period: int) -> int:
    """For architectures of which not every llama.cpp takes a flag for each layer."""
    period = period_of(full_attention(config, other_kind, usual_period), usual_period)
    if period is None:
        raise config.error(
            f"{config.name('layer_types')} is irregular, but llama.cpp needs {FULL} in the last "
            "layer of every so many"
        )
    return period
