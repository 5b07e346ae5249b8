"""Refusing a BERT that scores pairs of texts, since llama.cpp gives every token the first type.

No file states how many texts a classifier takes, so this goes by the signs that training leaves.
"""

import re

from ..errors import quoted
from ..parsing.settings import Settings
from .classifiers import card_parts, labels_of
from .family import Checkpoint
from .sentence_transformers import SETTINGS_FILE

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
