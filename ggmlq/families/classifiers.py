"""What rerankers and other classifiers of whole texts share."""

from collections.abc import Sequence
from dataclasses import replace

from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..model.tags import Tags
from ..model.tensor import TensorInfo
from ..parsing.settings import Settings
from ..remarks import note
from .naming import ggml_tags
from .sentence_transformers import POOLING_KEY

SCORES = "cls.output.weight"
_RANK_POOLING = 4


def model_class(config: Settings) -> str:
    return next(iter(config.strings("architectures", [])), "")


def is_classifier(config: Settings) -> bool:
    return model_class(config).endswith("ForSequenceClassification")


def tags_with_float_scores(tensor: TensorInfo) -> Tags:
    """Quantizing a classifier's few rows would save nothing, and every score depends on them."""
    tags = ggml_tags(tensor)
    return tags._replace(kept="a classifier's scores") if tensor.name == SCORES else tags


def labels_of(config: Settings, count: int) -> list[str]:
    named = config.section("id2label")
    labels = [named.typed(str(number), str, f"LABEL_{number}") for number in range(count)]
    if count > 1:
        note(f"Of the classifier's {count} labels, llama-server ranks by the first.")
    return labels


def with_rank_pooling(model: LazyModel, labels: Sequence[str]) -> LazyModel:
    keys = {
        f"{model.architecture}.{POOLING_KEY}": Value.of(Kind.U32, _RANK_POOLING),
        f"{model.architecture}.classifier.output_labels": Value.array(Kind.STRING, labels),
    }
    return replace(model, metadata=model.metadata | keys)
