"""Qwen2 and Qwen3, and the Qwen3 models that rerank or classify texts."""

import re
from dataclasses import dataclass, replace
from typing import Any

from ...errors import BadValueError, printable, quoted
from ...files.folder import Folder
from ...model import views
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...remarks import note
from ...runtimes.architecture import EMBEDDINGS, OUTPUT, SCORES
from ...settings import Settings
from ..description import card_parts
from ..family import Checkpoint, Family, Table
from ..parts.classifiers import (
    as_classifier,
    is_classifier,
    is_positive_second,
    with_label_count,
    with_rank_pooling,
    with_scores,
    without_label_place,
)
from ..parts.sentence_transformers import SETTINGS_FILE, module_settings, modules_of, stated_prompts
from ..parts.tables import varied
from ..tokenizers.vocabulary import TokenizerQuirks
from .llama import llama_table

_ANSWERS = ["yes", "no"]
_HEADING = re.compile(r"^#+ (.*)", re.M)
_TITLE = re.compile(r"Qwen3-Reranker-[0-9.]+B\s*")
_QUESTION = "Judge whether the Document meets the requirements"
_USUAL_TASK = "Given a web search query, retrieve relevant passages that answer the query"
# The rerankers were trained with this prompt, in which llama-server fills in the two texts.
_PROMPT = (
    f"<|im_start|>system\n{_QUESTION} based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {task}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class Qwen2(Family):
    architecture = "qwen2"
    lacks_window = True
    tokenizer = TokenizerQuirks(own_class=("Qwen2Tokenizer", "qwen2"))

    @property
    def table(self) -> Table:
        return llama_table(reorder=False, qkv_bias=True, use_sliding_window=False)


class Qwen3(Qwen2):
    architecture = "qwen3"

    @property
    def table(self) -> Table:
        return qwen3_table(head_dim=128)

    def for_checkpoint(self, checkpoint: Checkpoint) -> Family:
        if is_classifier(checkpoint):
            return Qwen3Classifier(is_positive_second(checkpoint.config))
        return Qwen3Reranker() if _ranks_by_answers(checkpoint.folder) else self


class Qwen3Reranker(Qwen3):
    """A language model that ranks a pair of texts by answering yes or no."""

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        """Makes a classifier of the output's rows for the two answers, and drops the rest."""
        if model.refusal:
            return model
        tensors = {tensor.name: tensor for tensor in model.tensors}
        output = tensors.pop(OUTPUT, tensors[EMBEDDINGS[0]])
        rows = [views.sliced(output, n, n + 1) for n in _answer_tokens(model, checkpoint, output)]
        template = model.setting("tokenizer.chat_template", "")
        if re.search("[\"']document[\"']", template) and _QUESTION not in template:
            raise BadValueError(
                f"{printable(model.path)} ranks with a prompt other than Qwen3-Reranker's, the "
                "only one that ggmlq writes. Remove modules.json to convert it as a language model."
            )
        note("This is a reranker, so the file scores pairs of texts and cannot generate text.")
        return _as_reranker(replace(model, tensors=list(tensors.values())), rows, checkpoint.folder)


@dataclass(frozen=True)
class Qwen3Classifier(Qwen3):
    positive_second: bool = False  # Of two labels, the one to rank by is the second.

    @property
    def table(self) -> Table:
        table = varied(super().table, changes={"output": {"optional": True}})
        return with_scores(table, {"from": "score.weight", "to": SCORES}, self.positive_second)

    def configure(self, checkpoint: Checkpoint) -> Settings:
        return with_label_count(checkpoint.config)

    def check_runnable(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        are_apart = config.get("problem_type") in ("multi_label_classification", "regression")
        if are_apart and config.count("num_labels") > 1:
            raise config.error(
                f"problem_type is {quoted(config.get('problem_type'))}, but llama.cpp gives only "
                "the softmax of a Qwen3's scores. To apply the head yourself, save the model as a "
                "SentenceTransformer"
            )

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        [head] = (tensor for tensor in model.tensors if tensor.name == SCORES)
        config = checkpoint.config
        if head.shape[1:] != (config.count("hidden_size"),):
            raise config.error(f"hidden_size does not fit score.weight of {head.shape}")
        if head.shape[0] > 1:
            if head.shape[0] != config.count("num_labels"):
                raise config.error(f"id2label does not fit score.weight of {head.shape}")
            return as_classifier(model, config)
        rest = [tensor for tensor in model.tensors if tensor is not head]
        return _as_reranker(replace(model, tensors=rest), [head], checkpoint.folder)


def qwen3_table(**defaults: Any) -> Table:
    return llama_table(
        reorder=False,
        head_norms=True,
        requires={"attention_bias": [False]},
        use_sliding_window=False,
        **defaults,
    )


def _ranks_by_answers(folder: Folder) -> bool:
    """Tells a reranker by its modules, or by its card's title, since the first had none."""
    if modules_of(folder, "LogitScore") or modules_of(folder, "Pooling"):
        return bool(modules_of(folder, "LogitScore"))
    title = _HEADING.search(card_parts(folder)[1])
    return bool(title and _TITLE.fullmatch(title[1]))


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
                f"{printable(model.path)} is a Qwen3 reranker by its README.md, but has no token "
                f"{quoted(answer)}. Use the model's own tokenizer."
            )
    return [tokens.index(answer) for answer in _ANSWERS]


def _as_reranker(model: LazyModel, rows: list[LazyTensor], folder: Folder) -> LazyModel:
    """Adds the scores and the prompt. A lone score gets a zero, so that softmax is a sigmoid."""
    if len(rows) == 1:
        rows = [*rows, views.zeros(SCORES, rows[0].shape)]
    scores = replace(views.stacked(list(map(views.as_float32, rows))), name=SCORES)
    names = dict.fromkeys([*model.setting("tokenizer.chat_templates", []), "rerank"])
    tasks, default = stated_prompts(folder.settings(SETTINGS_FILE))
    template = _PROMPT.replace("{task}", tasks.get(default, _USUAL_TASK))
    prompt = {
        "tokenizer.chat_templates": Value.array(Kind.STRING, list(names)),
        "tokenizer.chat_template.rerank": Value.of(Kind.STRING, template),
    }
    model = replace(model, tensors=[*model.tensors, scores]).with_metadata(prompt)
    return with_rank_pooling(without_label_place(model), _ANSWERS)
