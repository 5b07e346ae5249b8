"""What rerankers and other classifiers of whole texts share."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ...errors import quoted
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...model.views import sliced, stacked
from ...remarks import note
from ...settings import Settings
from ..family import Checkpoint, Step, Table
from .sentence_transformers import POOLING_KEY, modules_of
from .tables import varied

_RANK_POOLING = 4
# llama-server ranks by the first label. Where the checkpoint has the positive one of two second,
# they change places, and this key is 2, so that adapters and exports can follow.
LABEL_PLACE_KEY = "ggmlq.positive_label_place"
_POSITIVE = re.compile(r"(label_)?1|yes|true|good|pos(itive)?|relevant|match|entailment", re.I)
_NEGATIVE = re.compile(r"(label_)?0|no|false|bad|neg(ative)?|(no[tn_ -]|un|irr|dis|mis).+", re.I)


def model_class(config: Settings) -> str:
    return next(iter(config.strings("architectures", [])), "")


def is_classifier(checkpoint: Checkpoint) -> bool:
    """Says whether the model has a classifier's head, which no pooling module passes over."""
    has_head = model_class(checkpoint.config).endswith("ForSequenceClassification")
    return has_head and not modules_of(checkpoint.folder, "Pooling")


def with_label_count(config: Settings) -> Settings:
    """Returns the config with num_labels, which transformers saves as the length of id2label."""
    count = len(config.section("id2label").values) or config.get("num_labels", 2)
    return config.changed(num_labels=count)


def labels_of(config: Settings) -> list[str]:
    named = config.section("id2label")
    count = with_label_count(config).count("num_labels", most=1 << 20)
    return [str(named.get(str(number), f"LABEL_{number}")) for number in range(count)]


def is_positive_second(config: Settings) -> bool:
    """Says whether there are two labels, of which the second is the one to rank by."""
    labels = labels_of(config)
    leanings = [bool(_POSITIVE.fullmatch(x)) - bool(_NEGATIVE.fullmatch(x)) for x in labels]
    return len(labels) == 2 and leanings[1] > leanings[0]


def with_scores(table: Table, rule: Table, positive_second: bool) -> Table:
    """Adds the rule for a classifier's scores, so that the positive label comes first."""
    if not positive_second:
        return varied(table, rules=[rule])
    swapping = rule | {"steps": [Step(_swapped, _swapped)]}
    return varied(table, rules=[swapping], metadata={LABEL_PLACE_KEY: 2})


def _swapped(tensor: LazyTensor, config: Settings) -> LazyTensor:
    if tensor.shape[:1] != (2,):
        return tensor
    return stacked([sliced(tensor, 1, 2), sliced(tensor, 0, 1)])


def without_label_place(model: LazyModel) -> LazyModel:
    metadata = {key: value for key, value in model.metadata.items() if key != LABEL_PLACE_KEY}
    return replace(model, metadata=metadata)


def as_classifier(model: LazyModel, config: Settings) -> LazyModel:
    labels = labels_of(config)
    if is_positive_second(config):
        labels.reverse()
    if labels[1:]:
        note(f"llama-server ranks by the first of the {len(labels)} labels, {quoted(labels[0])}.")
    return with_rank_pooling(model, labels)


def with_rank_pooling(model: LazyModel, labels: Sequence[str]) -> LazyModel:
    named = {f"{model.architecture}.classifier.output_labels": Value.array(Kind.STRING, labels)}
    return model.with_counts({POOLING_KEY: _RANK_POOLING}).with_metadata(named)
