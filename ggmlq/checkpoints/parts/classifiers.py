"""What rerankers and other classifiers of whole texts share.

Refusing a BERT that scores pairs of texts, since llama.cpp gives every token the first type.

No file states how many texts a classifier takes, so this goes by the signs that training leaves.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from ...errors import quoted
from ...files.folder import Folder
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor, Tags, TensorInfo
from ...model.views import sliced, stacked
from ...remarks import note
from ...runtimes.tags import ggml_tags
from ...settings import Settings
from ..family import Checkpoint, Step
from .sentence_transformers import POOLING_KEY, SETTINGS_FILE, modules_of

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


_ONE_TEXT = "single-text"
_LABELS = re.compile(r"entail|contradict|relevan|duplicate|equivalent|paraphrase|similar", re.I)
_TASKS = re.compile(
    r"(?<![a-z])(cross.?encoder|(re|text.)rank(er|ing)?|zero.shot.classification|ms.?marco"
    r"|([amqswx]|all|multi)?nli|mrpc|qqp|rte|sts.?b|paws|boolq|(sentence|text).similarity)(?![a-z])",
    re.I,
)
# A card's lines on what the model was made from say nothing about its own task.
_BASE_MODEL = re.compile(r"^base_model:.*(\n[ -].*)*|base_model:\S+", re.M)


def check_single_texts(checkpoint: Checkpoint) -> None:
    if checkpoint.config.get("finetuning_task") == _ONE_TEXT:
        return
    if gives_token_types(checkpoint) and (sign := _sign_of_pairs(checkpoint)):
        raise checkpoint.config.error(
            f"this BERT scores pairs of texts, to judge by {sign}. llama.cpp cannot give the "
            "second text its own token type, so the scores would be wrong. Take a RoBERTa, XLM-R "
            f'or Qwen3 model. If this one scores single texts, set "finetuning_task": "{_ONE_TEXT}"'
        )


def gives_token_types(checkpoint: Checkpoint) -> bool:
    """Some multilingual BERTs have XLM-R's tokenizer, which gives both texts the first type."""
    folder, config = checkpoint
    if config.get("model_type") != "bert" or config.get("type_vocab_size") == 1:
        return False
    options = folder.settings("tokenizer_config.json")
    if "Roberta" in str(options.get("tokenizer_class", config.get("tokenizer_class"))):
        return False
    return "token_type_ids" in options.strings("model_input_names", ["token_type_ids"])


def _sign_of_pairs(checkpoint: Checkpoint) -> str | None:
    folder, config = checkpoint
    labels = labels_of(config)
    if len(labels) == 1:
        return "its single label"
    if label := next(filter(_LABELS.search, labels), None):
        return f"its label {quoted(label)}"
    if _is_cross_encoder(config, folder.settings(SETTINGS_FILE)):
        return "its settings as a CrossEncoder"
    if task := _TASKS.search(str(config.get("finetuning_task"))):
        return f"its finetuning_task {quoted(task[0])}"
    if word := _TASKS.search(_BASE_MODEL.sub("", card_parts(folder)[0])):
        return f"{quoted(word[0])} in the front matter of README.md"
    return None


def _is_cross_encoder(config: Settings, settings: Settings) -> bool:
    keys = ("sbert_ce_default_activation_function", "sentence_transformers")
    return any(map(config.get, keys)) or settings.get("model_type") == "CrossEncoder"
