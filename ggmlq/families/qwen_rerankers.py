"""Qwen3's rerankers: a language model that answers yes or no, or one with a classifier's head."""

import re
from dataclasses import replace

from ..errors import BadValueError, printable, quoted
from ..model import views
from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..remarks import note
from .classifiers import SCORES, is_classifier, labels_of, tags_with_float_scores, with_rank_pooling
from .family import Checkpoint, Family
from .naming import EMBEDDINGS, OUTPUT
from .sentence_transformers import module_settings, without_need_of_output

_ANSWERS = ["yes", "no"]
_TITLE = re.compile("qwen3-reranker", re.I)
_HEADING = re.compile("^# qwen3-reranker", re.I | re.M)
# The prompt that they were trained with, in which llama-server fills in the two texts.
_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def with_rerankers(plain: Family) -> Family:
    table = plain.table or {}
    head = {"from": "score.weight", "to": SCORES}
    answering = replace(plain, finish=_scoring_by_answers)
    classifying = replace(
        plain,
        reconfigure=without_need_of_output,
        table=table | {"tensors": [*table["tensors"], head]},
        finish=_scoring_by_head,
    )

    def variant(checkpoint: Checkpoint) -> Family | None:
        if is_classifier(checkpoint.config):
            return classifying
        answers = module_settings(checkpoint.folder, "LogitScore") or _is_named_so(checkpoint)
        return answering if answers else None

    return replace(plain, variant=variant, tag=tags_with_float_scores)


def _is_named_so(checkpoint: Checkpoint) -> bool:
    """Nothing in the official rerankers' weights or settings tells them from a language model."""
    folder, config = checkpoint
    parts = re.split(r"[/\\]", folder.path.rstrip("/\\"))
    name = parts[-3] if parts[-2:-1] == ["snapshots"] else parts[-1]  # in the Hub's cache
    if _TITLE.search(name) or _TITLE.search(str(config.get("_name_or_path"))):
        return True
    if not folder.find("README.md"):
        return False
    readme = folder.open("README.md")
    return bool(_HEADING.search(readme.head(min(readme.size, 1 << 16)).decode(errors="replace")))


def _scoring_by_answers(model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
    """The output's rows for the two answers become a classifier, and the rest is not needed."""
    if model.refusal:
        return model
    tensors = {tensor.name: tensor for tensor in model.tensors}
    output = tensors.pop(OUTPUT, tensors[EMBEDDINGS[0]])
    rows = [views.sliced(output, n, n + 1) for n in _answer_tokens(model, checkpoint, output)]
    note("This is a reranker, so the file scores pairs of texts and cannot generate text.")
    return _as_reranker(replace(model, tensors=list(tensors.values())), rows)


def _answer_tokens(model: LazyModel, checkpoint: Checkpoint, output: LazyTensor) -> list[int]:
    if stated := module_settings(checkpoint.folder, "LogitScore"):
        keys = ["true_token_id"]
        if stated.get("false_token_id") is not None:
            keys.append("false_token_id")
        return [stated.count(key, 0, output.shape[0] - 1) for key in keys]
    tokens = model.setting("tokenizer.ggml.tokens")
    for answer in _ANSWERS:
        if answer not in tokens:
            raise BadValueError(
                f"{printable(model.path)} is named as a Qwen3 reranker, but has no token "
                f"{quoted(answer)}. Use the model's own tokenizer."
            )
    return [tokens.index(answer) for answer in _ANSWERS]


def _scoring_by_head(model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
    [head] = (tensor for tensor in model.tensors if tensor.name == SCORES)
    if head.shape[1:] != (checkpoint.config.count("hidden_size"),):
        raise checkpoint.config.error(f"hidden_size does not fit score.weight of {head.shape}")
    if head.shape[0] > 1:
        return with_rank_pooling(model, labels_of(checkpoint.config, head.shape[0]))
    rest = [tensor for tensor in model.tensors if tensor is not head]
    return _as_reranker(replace(model, tensors=rest), [head])


def _as_reranker(model: LazyModel, rows: list[LazyTensor]) -> LazyModel:
    """llama.cpp takes the softmax of the scores. Beside a zero, that is one score's sigmoid."""
    if len(rows) == 1:
        rows = [*rows, views.zeros(SCORES, rows[0].shape)]
    scores = replace(views.stacked(list(map(views.as_float32, rows))), name=SCORES)
    names = dict.fromkeys([*model.setting("tokenizer.chat_templates", []), "rerank"])
    prompt = {
        "tokenizer.chat_templates": Value.array(Kind.STRING, list(names)),
        "tokenizer.chat_template.rerank": Value.of(Kind.STRING, _PROMPT),
    }
    model = replace(model, tensors=[*model.tensors, scores], metadata=model.metadata | prompt)
    return with_rank_pooling(model, _ANSWERS)
