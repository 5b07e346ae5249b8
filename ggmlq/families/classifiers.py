"""What rerankers and other classifiers of whole texts share."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..containers.folder import Folder
from ..errors import quoted
from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..model.tags import Tags
from ..model.tensor import LazyTensor, TensorInfo
from ..model.views import sliced, stacked
from ..parsing.settings import Settings
from ..remarks import note
from .family import Checkpoint, Step
from .naming import ggml_tags
from .sentence_transformers import POOLING_KEY, modules_of

SCORES = "cls.output.weight"
_RANK_POOLING = 4
# llama-server ranks by the first label. Where the checkpoint has the positive one of two second,
# they change places, and this key is 2, so that adapters and exports can follow.
_PLACE_KEY = "ggmlq.positive_label_place"
LABEL_METADATA = {_PLACE_KEY: "positive_label_place"}
_POSITIVE = re.compile(r"(label_)?1|yes|true|good|pos(itive)?|relevant|match|entailment", re.I)
_NEGATIVE = re.compile(r"(label_)?0|no|false|bad|neg(ative)?|(no[tn_ -]|un|irr|dis|mis).+", re.I)


def model_class(config: Settings) -> str:
    return next(iter(config.strings("architectures", [])), "")


def is_classifier(checkpoint: Checkpoint) -> bool:
    """An embedder's modules pass over whatever head its model was saved with."""
    has_head = model_class(checkpoint.config).endswith("ForSequenceClassification")
    return has_head and not modules_of(checkpoint.folder, "Pooling")


def card_parts(folder: Folder) -> tuple[str, str]:
    """Gives the front matter of README.md and the start of its prose, to search for words."""
    if not folder.find("README.md"):
        return "", ""
    readme = folder.open("README.md")
    text = readme.head(min(readme.size, 1 << 16)).decode("utf-8-sig", "replace")
    front = re.match(r"\s*---\s.*?^---", text, re.S | re.M)
    return (front[0], text[front.end() :]) if front else ("", text)


def tags_with_float_scores(tensor: TensorInfo) -> Tags:
    """Quantizing a classifier's few rows would save nothing, and every score depends on them."""
    tags = ggml_tags(tensor)
    return tags._replace(kept="a classifier's scores") if tensor.name == SCORES else tags


def labels_of(config: Settings) -> list[str]:
    named = config.section("id2label")
    count = config.count("num_labels", most=1 << 20)
    return [named.typed(str(number), str, f"LABEL_{number}") for number in range(count)]


def with_labels(config: Settings) -> Settings:
    """Adds the number of labels, and the place of the one to rank by."""
    count = len(config.section("id2label").values) or config.get("num_labels", 2)
    config = config.changed(num_labels=count)
    labels = labels_of(config)
    leanings = [bool(_POSITIVE.fullmatch(x)) - bool(_NEGATIVE.fullmatch(x)) for x in labels]
    is_second = len(labels) == 2 and leanings[1] > leanings[0]
    return config.changed(positive_label_place=2 if is_second else 1)


def _positive_first(tensor: LazyTensor, config: Settings) -> LazyTensor:
    if config.get("positive_label_place") != 2 or tensor.shape[:1] != (2,):
        return tensor
    return stacked([sliced(tensor, 1, 2), sliced(tensor, 0, 1)])


POSITIVE_FIRST = Step(_positive_first, _positive_first)


def without_label_place(model: LazyModel) -> LazyModel:
    return replace(model, metadata={k: v for k, v in model.metadata.items() if k != _PLACE_KEY})


def as_classifier(model: LazyModel, config: Settings) -> LazyModel:
    labels = labels_of(config)
    if config.get("positive_label_place") == 2:
        labels.reverse()
    else:
        model = without_label_place(model)
    if labels[1:]:
        note(f"llama-server ranks by the first of the {len(labels)} labels, {quoted(labels[0])}.")
    return with_rank_pooling(model, labels)


def with_rank_pooling(model: LazyModel, labels: Sequence[str]) -> LazyModel:
    keys = {
        f"{model.architecture}.{POOLING_KEY}": Value.of(Kind.U32, _RANK_POOLING),
        f"{model.architecture}.classifier.output_labels": Value.array(Kind.STRING, labels),
    }
    return replace(model, metadata=model.metadata | keys)
