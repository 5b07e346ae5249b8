"""BERT, RoBERTa and XLM-R, as embedders and as rerankers. llama.cpp runs them all as BERT."""

import re
from dataclasses import replace

from ...errors import BadValueError, printable, quoted
from ...model.model import LazyModel
from ...model.tensor import LazyTensor, Tags, listed
from ...remarks import note
from ...settings import Settings
from ..family import MODEL_TYPE_KEY, Checkpoint, Family, Table
from ..parts.classifiers import (
    LABEL_METADATA,
    POSITIVE_FIRST,
    SCORES,
    as_classifier,
    check_single_texts,
    gives_token_types,
    is_classifier,
    model_class,
    tags_with_float_scores,
    with_labels,
    without_label_place,
)
from ..parts.sentence_transformers import POOLING_KEY, modules_of
from ..parts.tables import FEED_FORWARD, module, same_input
from ..tokenizers.vocabulary import Framing, TokenizerQuirks

_HEAD = ("cls.weight", "cls.bias", SCORES, "cls.output.bias")
_PRETRAINING_HEAD = re.compile(r"(cls|lm_head)\.")
_POOLER = re.compile(r"(bert\.|roberta\.)?pooler\.")
_TASK_HEAD = re.compile(r"(classifier|qa_outputs)\.")
_OTHER_TASKS = ("TokenClassification", "QuestionAnswering", "MultipleChoice", "SentencePrediction")


def _table(prefix: str, dense: str, scores: str, **position_rows: list[str]) -> Table:
    """A classifier is `dense`, tanh and `scores`."""
    layer, width, inner = f"{prefix}.encoder.layer.{{n}}", "hidden_size", "intermediate_size"
    embeddings, attention = f"{prefix}.embeddings", f"{layer}.attention"
    return {
        "optional_prefix": f"{prefix}.",
        "layers": "num_hidden_layers",
        "defaults": {"layer_norm_eps": 1e-12, "type_vocab_size": 2, "pad_token_id": 1,
                     "usable_positions": "max_position_embeddings", "positive_label_place": 1},
        "requires": {
            "hidden_act": ["gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
            "position_embedding_type": ["absolute"],
            "is_decoder": [False],
        },
        "metadata": {
            MODEL_TYPE_KEY: {"string": prefix},
            "block_count": "num_hidden_layers",
            "context_length": "usable_positions",
            "embedding_length": width,
            "feed_forward_length": inner,
            "attention.head_count": "num_attention_heads",
            "attention.layer_norm_epsilon": {"float": "layer_norm_eps"},
            "attention.causal": False,
            "tokenizer.ggml.token_type_count": "type_vocab_size",
            **LABEL_METADATA,
        },
        "tensors": [
            module(f"{embeddings}.word_embeddings", "token_embd", "vocab_size", width),
            module(f"{embeddings}.position_embeddings", "position_embd", "usable_positions", width,
                    float32=True, **position_rows),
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
            module(scores, "cls.output", "num_labels", width, bias=True, optional=True,
                   steps=[POSITIVE_FIRST]),
            {"from": f"{embeddings}.position_ids", "drop": True},
            {"from": f"{embeddings}.token_type_ids", "drop": True},
        ],
    }  # fmt: skip


def _check_task(checkpoint: Checkpoint) -> None:
    folder, config = checkpoint
    if model_class(config).endswith(_OTHER_TASKS) and not modules_of(folder, "Pooling"):
        raise _head_refusal(config)
    if is_classifier(checkpoint):
        check_single_texts(checkpoint)


def _head_refusal(config: Settings) -> BadValueError:
    return config.error(
        f"llama.cpp cannot run the head of {printable(model_class(config))}: it only embeds or "
        "classifies whole texts. For embeddings alone, save the model again from AutoModel"
    )


def _without_padding_positions(checkpoint: Checkpoint) -> Settings:
    """RoBERTa numbers its positions from just after the padding token's number."""
    config = with_labels(checkpoint.config)
    padding = 1 if config.get("pad_token_id") is None else config.count("pad_token_id", least=0)
    usable = config.count("max_position_embeddings", least=padding + 2) - padding - 1
    return config.changed(usable_positions=usable)


def _in_pytorchs_terms(name: str) -> str:
    """The first checkpoints have TensorFlow's names for a norm's parts."""
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _without_unused_heads(stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
    folder, config = checkpoint
    classifies = is_classifier(checkpoint)
    is_known = modules_of(folder, "Pooling") or model_class(config).endswith(_OTHER_TASKS)
    if not (classifies or is_known) and any(_TASK_HEAD.match(t.name) for t in stored):
        if model_class(config):
            raise _head_refusal(config)
        check_single_texts(checkpoint)
        classifies = True
    uses_pooler = classifies and config.get("model_type") == "bert"
    unused = [
        tensor
        for tensor in stored
        if _PRETRAINING_HEAD.match(tensor.name)
        or (_POOLER.match(tensor.name) and not uses_pooler)
        or (_TASK_HEAD.match(tensor.name) and not classifies)
    ]
    if unused:
        note(f"Left out, since the embeddings do not depend on them: {listed(unused)}.")
    return [tensor for tensor in stored if tensor not in unused]


def _as_embedder_or_reranker(model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
    config, names = checkpoint.config, {tensor.name for tensor in model.tensors}
    if SCORES not in names and not is_classifier(checkpoint):
        if not model.count_setting(POOLING_KEY):
            note("The checkpoint names no pooling; choose one with llama.cpp's --pooling.")
        return without_label_place(model)
    if missing := [name for name in _HEAD if name not in names]:
        raise BadValueError(
            f"{printable(model.path)} is a classifier, but has no tensor to make "
            f"{quoted(missing[0])} from. Is the checkpoint complete, and config.json its own?"
        )
    if gives_token_types(checkpoint):
        note("This classifier is taken to score single texts: llama.cpp has no types for a pair.")
    return as_classifier(model, config)


def _norm_before_attention(tags: Tags) -> str | None:
    """BERT normalises after each block, so attention reads the layer before's last norm."""
    if tags.layer is None or tags.part not in ("attn_q.weight", "attn_k.weight", "attn_v.weight"):
        return None
    if tags.layer == 0:
        return "token_embd_norm.weight"
    return f"blk.{tags.layer - 1}.layer_output_norm.weight"


def _has_one_token_type(model: LazyModel) -> bool:
    is_unstated = MODEL_TYPE_KEY not in model.metadata
    return is_unstated and model.setting("tokenizer.ggml.token_type_count") == 1


BERT = Family(
    architecture="bert",
    tag=tags_with_float_scores,
    model_types=("bert",),
    configure=lambda checkpoint: with_labels(checkpoint.config),
    check_runnable=_check_task,
    rename=_in_pytorchs_terms,
    prepare=_without_unused_heads,
    table=_table("bert", "bert.pooler.dense", "classifier"),
    finish=_as_embedder_or_reranker,
    norm_before=same_input("attn_output_norm", "ffn_up"),
    norm_elsewhere=_norm_before_attention,
    matrices_before=FEED_FORWARD,
    predicts_tokens=False,
)
ROBERTA = replace(
    BERT,
    recognises=_has_one_token_type,
    model_types=("roberta", "xlm-roberta"),
    configure=_without_padding_positions,
    tokenizer=TokenizerQuirks(
        own_class=("RobertaTokenizer", "gpt-2"),
        framing=Framing("<s>", "</s>", doubles_last=True),
        renames={"gpt-2": "roberta-bpe"},
        special_tokens={"unk": "<unk>", "pad": "<pad>", "mask": "<mask>"},
    ),
    table=_table("roberta", "classifier.dense", "classifier.out_proj", rows=["pad_token_id + 1"]),
)
FAMILIES = [ROBERTA, BERT]
