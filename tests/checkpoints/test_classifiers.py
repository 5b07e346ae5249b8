"""Rerankers and other models with a head: which are converted, and in what order of labels."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import ggmlq
from testkit.checkpoints import WIDTH, adapter, assert_close, edit_json, write_json
from testkit.encoders import add_modules, bert_checkpoint, qwen3_checkpoint
from testkit.support import entry, float_tensors, metadata_of, warned

BERT = {"architectures": ["BertForSequenceClassification"]}
QWEN3 = {"architectures": ["Qwen3ForSequenceClassification"]}
SCORES = "cls.output.weight"


def labelled(*labels):
    return {"id2label": dict(enumerate(labels))}


@pytest.mark.parametrize(
    ("settings", "card"),
    [
        (BERT | labelled("LABEL_0"), ""),
        (labelled("LABEL_0"), ""),
        (BERT | labelled("entailment", "neutral", "contradiction"), ""),
        (BERT | labelled("irrelevant", "relevant"), ""),
        (BERT | {"sbert_ce_default_activation_function": "torch.nn.Sigmoid"}, ""),
        (BERT | {"finetuning_task": "glue:mrpc"}, ""),
        (BERT, "pipeline_tag: text-ranking"),
        (BERT, "base_model: some/bert\r\ndatasets:\r\n- msmarco"),
    ],
)
def test_a_bert_that_scores_pairs_is_refused(settings, card, folder, out, refused):
    bert_checkpoint(folder, classifier=True, **settings)
    (folder / "README.md").write_text(f"---\n{card}\n---\n")
    refused("scores pairs of texts", folder)
    edit_json(folder / "config.json", finetuning_task="single-text")
    assert not ggmlq.quantize_file(folder, out, "q8_0").warnings


@pytest.mark.parametrize(
    "settings", [{"type_vocab_size": 1}, {"tokenizer_class": "XLMRobertaTokenizer"}]
)
def test_a_bert_that_gets_no_token_types_may_score_pairs(settings, folder, convert):
    bert_checkpoint(folder, classifier=True, **BERT, **labelled("LABEL_0"), **settings)
    assert convert(folder)[SCORES].shape == (1, WIDTH)


def test_a_bert_for_single_texts_keeps_its_pooler_and_its_floats(folder, out, refused):
    tensors = bert_checkpoint(folder, classifier=True, **BERT, **labelled("ham", "spam"))
    card = "---\nbase_model:\n- cross-encoder/nli\ntags: [online]\n---\nNo reranker."
    (folder / "README.md").write_text(card)
    report = ggmlq.quantize_file(folder, out, "q4_0")
    assert not warned(report, "pair") and entry(report, "cls.weight").qtype.name == "Q4_0"
    assert np.array_equal(float_tensors(out)[SCORES], tensors["classifier.weight"])
    assert metadata_of(out)["bert.classifier.output_labels"] == ["ham", "spam"]
    bert_checkpoint(folder, **BERT)
    refused("no tensor to make 'cls.output.weight'", folder)


@pytest.mark.parametrize(
    "name", ["BertForTokenClassification", "BertForQuestionAnswering", "BertWithCRF"]
)
def test_other_heads_are_refused_unless_an_embedder_passes_over_them(name, folder, refused):
    bert_checkpoint(folder, classifier=True, architectures=[name])
    refused(f"cannot run the head of {name}", folder)
    add_modules(folder, Pooling={})
    assert metadata_of(folder)["bert.pooling_type"] == 1


@pytest.mark.parametrize(
    ("labels", "order"),
    [
        (["LABEL_0", "LABEL_1"], [1, 0]),
        (["irrelevant", "relevant"], [1, 0]),
        (["unrelated", "related"], [1, 0]),
        (["relevant", "not_relevant"], [0, 1]),
        (["yes", "no"], [0, 1]),
        (["no", "maybe", "yes"], [0, 1, 2]),
    ],
)
def test_the_positive_one_of_two_labels_comes_first(labels, order, folder, tmp_path, out, convert):
    tensors = bert_checkpoint(folder, "roberta", classifier=True, **labelled(*labels))
    written = convert(folder)
    for part in ("weight", "bias"):
        expected = tensors[f"classifier.out_proj.{part}"][order]
        assert np.array_equal(written[f"cls.output.{part}"], expected)
    assert metadata_of(out)["bert.classifier.output_labels"] == [labels[n] for n in order]
    tensors = qwen3_checkpoint(tmp_path / "qwen3", len(labels), **QWEN3, **labelled(*labels))
    assert np.array_equal(float_tensors(tmp_path / "qwen3")[SCORES], tensors["score.weight"][order])


def test_adapters_and_exports_keep_the_checkpoints_order_of_labels(folder, tmp_path, convert):
    name, base = "classifier.out_proj.weight", tmp_path / "base.gguf"
    stored = bert_checkpoint(folder, "roberta", classifier=True)[name]
    saved = adapter(tmp_path / "adapter", {name: (2, WIDTH)})[name]
    ggmlq.quantize_file(folder, base, "f32")
    for source in (folder, base):
        assert np.array_equal(convert(source, lora=tmp_path / "adapter")[SCORES], saved[::-1])
        exported = tmp_path / f"from-{source.stem}" / "model.safetensors"
        exported.parent.mkdir()
        ggmlq.quantize_file(source, exported, "f32")
        assert np.array_equal(load_file(exported)[name], stored)


def test_qwen3s_independent_labels_are_refused(folder, refused):
    qwen3_checkpoint(folder, 2, **QWEN3, problem_type="multi_label_classification")
    refused("only the softmax", folder)


@pytest.mark.parametrize(("labels", "stored"), [((0, 1), "1 0"), ((False, True), "True False")])
def test_labels_may_be_numbers_or_flags(labels, stored, folder):
    bert_checkpoint(folder, "roberta", classifier=True, **labelled(*labels))
    assert metadata_of(folder)["bert.classifier.output_labels"] == stored.split()


def test_a_name_does_not_make_a_qwen3_reranker(tmp_path):
    folder = tmp_path / "Qwen3-Reranker-4B"
    qwen3_checkpoint(folder, _name_or_path="runs/qwen3-reranker-distillation")
    for card in (b"# Chat\n# Qwen3-Reranker-4B\n\xff", b"# qwen3-reranker-notes\n"):
        (folder / "README.md").write_bytes(card)
        assert metadata_of(folder).get("qwen3.pooling_type") is None


def test_a_qwen3_reranker_is_known_by_its_files(folder, refused):
    embedding = qwen3_checkpoint(folder)["model.embed_tokens.weight"]
    (folder / "README.md").write_bytes(b"---\r\n# A\r\n---\r\n# Qwen3-Reranker-0.6B\r\n")
    refused("has no token 'yes'", folder)
    edit_json(folder / "tokenizer.json", model={"vocab": {"no": 1, "yes": 3}, "merges": []})
    assert np.array_equal(float_tensors(folder)[SCORES], embedding[[3, 1]])
    assert metadata_of(folder)["qwen3.pooling_type"] == 4
    (folder / "README.md").write_text("# Qwen3-Reranker-0.6B\n", encoding="utf-16")
    assert metadata_of(folder)["qwen3.pooling_type"] == 4
    (folder / "README.md").unlink()
    add_modules(folder, LogitScore={"true_token_id": 7, "false_token_id": 9})
    assert np.array_equal(float_tensors(folder)[SCORES], embedding[[7, 9]])
    prompts = {"prompts": {"code": "Find code"}, "default_prompt_name": "code"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    assert "Find code\n<Query>: {query}" in metadata_of(folder)["tokenizer.chat_template.rerank"]
    (folder / "chat_template.jinja").write_text('{{ messages | selectattr("role", "document") }}')
    refused("a prompt other than", folder)


@pytest.mark.parametrize(
    "settings", [BERT | labelled("LABEL_0"), {"architectures": ["BertForTokenClassification"]}]
)
def test_what_llama_cpp_cannot_run_may_still_become_safetensors(settings, folder, tmp_path):
    tensors = bert_checkpoint(folder, classifier=True, **settings)
    ggmlq.quantize_file(folder, tmp_path / "model.safetensors", "f32")
    assert_close(load_file(tmp_path / "model.safetensors"), tensors)
