"""BERT, RoBERTa and XLM-R, as embedders and as rerankers. llama.cpp runs them all as BERT."""

import re
from dataclasses import dataclass, replace
from typing import ClassVar

from ...errors import BadValueError, printable, quoted
from ...model.model import LazyModel
from ...model.tensor import LazyTensor, listed
from ...remarks import note
from ...runtimes.architecture import SCORES
from ...settings import Settings
from ..description import card_parts
from ..family import MODEL_TYPE_KEY, Checkpoint, Family, Table
from ..parts.classifiers import (
    LABEL_PLACE_KEY,
    as_classifier,
    is_classifier,
    is_positive_second,
    labels_of,
    model_class,
    with_label_count,
    with_scores,
    without_label_place,
)
from ..parts.sentence_transformers import POOLING_KEY, SETTINGS_FILE, modules_of
from ..parts.tables import module, varied
from ..tokenizers.vocabulary import Framing, TokenizerQuirks

_TASK_HEAD = re.compile(r"(classifier|qa_outputs)\.")
_OTHER_TASKS = ("TokenClassification", "QuestionAnswering", "MultipleChoice", "SentencePrediction")
_ONE_TEXT = "single-text"
_LABELS = re.compile(r"entail|contradict|relevan|duplicate|equivalent|paraphrase|similar", re.I)
_TASKS = re.compile(
    r"(?<![a-z])(cross.?encoder|(re|text.)rank(er|ing)?|zero.shot.classification|ms.?marco"
    r"|([amqswx]|all|multi)?nli|mrpc|qqp|rte|sts.?b|paws|boolq|(sentence|text).similarity)(?![a-z])",
    re.I,
)
# A card's lines on what the model was made from say nothing about its own task.
_BASE_MODEL = re.compile(r"^base_model:.*(\n[ -].*)*|base_model:\S+", re.M)


@dataclass(frozen=True)
class Bert(Family):
    positive_second: bool = False  # Of two labels, the one to rank by is the second.

    architecture = "bert"
    # A classifier needs these tensors.
    head: ClassVar[tuple[str, ...]] = ("cls.weight", "cls.bias", SCORES, "cls.output.bias")
    never_used: ClassVar[re.Pattern[str]] = re.compile(r"(cls|lm_head)\.")
    before_scores: ClassVar[re.Pattern[str]] = re.compile(r"(bert\.)?pooler\.")  # Only they use it.

    @property
    def table(self) -> Table:
        table = _encoder_table("bert", "bert.pooler.dense", "max_position_embeddings")
        return with_scores(table, scores_rule("classifier"), self.positive_second)

    def for_checkpoint(self, checkpoint: Checkpoint) -> Family:
        return replace(self, positive_second=is_positive_second(checkpoint.config))

    def configure(self, checkpoint: Checkpoint) -> Settings:
        return with_label_count(checkpoint.config)

    def check_runnable(self, checkpoint: Checkpoint) -> None:
        folder, config = checkpoint
        if model_class(config).endswith(_OTHER_TASKS) and not modules_of(folder, "Pooling"):
            raise head_refusal(config)
        if is_classifier(checkpoint):
            self.check_classifier(checkpoint)

    def check_classifier(self, checkpoint: Checkpoint) -> None:
        _check_single_texts(checkpoint)

    def rename(self, name: str) -> str:
        # The first checkpoints have TensorFlow's names for a norm's parts.
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        """Leaves out the heads that the result does not use."""
        folder, config = checkpoint
        classifies = is_classifier(checkpoint)
        is_known = modules_of(folder, "Pooling") or model_class(config).endswith(_OTHER_TASKS)
        if not (classifies or is_known) and any(_TASK_HEAD.match(t.name) for t in stored):
            if model_class(config):
                raise head_refusal(config)
            self.check_classifier(checkpoint)
            classifies = True
        unused = [
            tensor
            for tensor in stored
            if self.never_used.match(tensor.name)
            or (self.before_scores.match(tensor.name) and not classifies)
            or (_TASK_HEAD.match(tensor.name) and not classifies)
        ]
        if unused:
            note(f"Left out, since the embeddings do not depend on them: {listed(unused)}.")
        return [tensor for tensor in stored if tensor not in unused]

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        config, names = checkpoint.config, {tensor.name for tensor in model.tensors}
        if SCORES not in names and not is_classifier(checkpoint):
            if not model.count_setting(POOLING_KEY):
                note("The checkpoint names no pooling; choose one with llama.cpp's --pooling.")
            return without_label_place(model)
        if missing := [name for name in self.head if name not in names]:
            raise BadValueError(
                f"{printable(model.path)} is a classifier, but has no tensor to make "
                f"{quoted(missing[0])} from. Is the checkpoint complete, and config.json its own?"
            )
        if _gives_token_types(checkpoint):
            note(
                "This classifier is taken to score single texts: llama.cpp has no types for a pair."
            )
        return as_classifier(model, config)

    def for_file(self, model: LazyModel) -> Family | None:
        has_one_type = model.setting("tokenizer.ggml.token_type_count") == 1
        is_roberta = model.setting(MODEL_TYPE_KEY, "roberta" if has_one_type else "") == "roberta"
        return (Roberta if is_roberta else Bert)(model.setting(LABEL_PLACE_KEY) == 2)


@dataclass(frozen=True)
class Roberta(Bert):
    """RoBERTa numbers its positions from just after the padding token's number."""

    usable_positions: int = 512

    never_used = re.compile(r"(cls|lm_head|(roberta\.)?pooler)\.")
    tokenizer = TokenizerQuirks(
        own_class=("RobertaTokenizer", "gpt-2"),
        framing=Framing("<s>", "</s>", doubles_last=True),
        renames={"gpt-2": "roberta-bpe"},
        special_tokens={"unk": "<unk>", "pad": "<pad>", "mask": "<mask>"},
    )

    @property
    def table(self) -> Table:
        table = _encoder_table("roberta", "classifier.dense", self.usable_positions)
        table = varied(table, changes={"position_embd": {"rows": ["pad_token_id + 1"]}})
        return with_scores(table, scores_rule("classifier.out_proj"), self.positive_second)

    def for_checkpoint(self, checkpoint: Checkpoint) -> Family:
        config = checkpoint.config
        padding = 1 if config.get("pad_token_id") is None else config.count("pad_token_id", least=0)
        usable = config.count("max_position_embeddings", least=padding + 2) - padding - 1
        return Roberta(is_positive_second(config), usable)


def _encoder_table(prefix: str, dense: str, positions: str | int) -> Table:
    """Returns the table up to `dense`, which a classifier follows with tanh and its scores."""
    layer, width, inner = f"{prefix}.encoder.layer.{{n}}", "hidden_size", "intermediate_size"
    embeddings, attention = f"{prefix}.embeddings", f"{layer}.attention"
    return {
        "optional_prefix": f"{prefix}.",
        "layers": "num_hidden_layers",
        "defaults": {"layer_norm_eps": 1e-12, "type_vocab_size": 2, "pad_token_id": 1},
        "requires": {
            "hidden_act": ["gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
            "position_embedding_type": ["absolute"],
            "is_decoder": [False],
        },
        "metadata": {
            MODEL_TYPE_KEY: {"string": prefix},
            "block_count": "num_hidden_layers",
            "context_length": positions,
            "embedding_length": width,
            "feed_forward_length": inner,
            "attention.head_count": "num_attention_heads",
            "attention.layer_norm_epsilon": {"float": "layer_norm_eps"},
            "attention.causal": False,
            "tokenizer.ggml.token_type_count": "type_vocab_size",
        },
        "tensors": [
            module(f"{embeddings}.word_embeddings", "token_embd", "vocab_size", width),
            module(f"{embeddings}.position_embeddings", "position_embd", positions, width,
                    float32=True),
            module(f"{embeddings}.token_type_embeddings", "token_types", "type_vocab_size", width,
                    float32=True),
            module(f"{embeddings}.LayerNorm", "token_embd_norm", width, bias=True),
            *(module(f"{attention}.self.{name}", f"blk.{{n}}.attn_{name[0]}", width, width,
                     bias=True) for name in ("query", "key", "value")),
            module(f"{attention}.output.dense", "blk.{n}.attn_output", width, width, bias=True),
            module(f"{attention}.output.LayerNorm", "blk.{n}.attn_output_norm", width, bias=True),
            module(f"{layer}.intermediate.dense", "blk.{n}.ffn_up", inner, width, bias=True),
            module(f"{layer}.output.dense", "blk.{n}.ffn_down", width, inner, bias=True),
            module(f"{layer}.output.LayerNorm", "blk.{n}.layer_output_norm", width, bias=True),
            module(dense, "cls", width, width, bias=True, optional=True),
            {"from": f"{embeddings}.position_ids", "drop": True},
            {"from": f"{embeddings}.token_type_ids", "drop": True},
        ],
    }  # fmt: skip


def scores_rule(source: str) -> Table:
    return module(source, "cls.output", "num_labels", "hidden_size", bias=True, optional=True)


def head_refusal(config: Settings) -> BadValueError:
    return config.error(
        f"llama.cpp cannot run the head of {printable(model_class(config))}: it only embeds or "
        "classifies whole texts. For embeddings alone, save the model again from AutoModel"
    )


def _check_single_texts(checkpoint: Checkpoint) -> None:
    """Refuses a BERT that scores pairs of texts, since llama.cpp gives all tokens the first type.

    No file states how many texts a classifier takes, so this goes by the signs of its training.
    """
    if checkpoint.config.get("finetuning_task") == _ONE_TEXT:
        return
    if _gives_token_types(checkpoint) and (sign := _sign_of_pairs(checkpoint)):
        raise checkpoint.config.error(
            f"this BERT scores pairs of texts, to judge by {sign}. llama.cpp cannot give the "
            "second text its own token type, so the scores would be wrong. Take a RoBERTa, XLM-R "
            f'or Qwen3 model. If this one scores single texts, set "finetuning_task": "{_ONE_TEXT}"'
        )


def _gives_token_types(checkpoint: Checkpoint) -> bool:
    """Says whether a second text gets its own type. With XLM-R's tokenizer, it does not."""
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
