"""What the runtimes do with each architecture."""

from ..checkpoints.registry import family_of as architecture_of
from ..checkpoints.registry import legacy_dialects, predicts_tokens, tagged

__all__ = ["architecture_of", "legacy_dialects", "predicts_tokens", "tagged"]
