"""Embedders, rerankers and T5 in llama.cpp, against transformers and llama.cpp's own converter."""

import numpy as np
import pytest

import ggmlq
from testkit import converter
from testkit.cache import download
from testkit.encoders import add_dense_modules, add_modules
from testkit.libllama import outputs, token_ids
from testkit.oracles import MIXED_TEXT, bpe_tokenizer
from testkit.peers import complete
from testkit.support import entry, metadata_of
from testkit.verifying import assert_verified
from testkit.vocabularies import copy_files, vocabulary_file

pytestmark = pytest.mark.peer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER, FLAN_T5 = "cross-encoder/ms-marco-MiniLM-L6-v2", "google/flan-t5-small"
NAMES = "dslim/bert-base-NER"
LENGTH = 150  # tokens, which is past T5's last bucket

BERT = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
BERT |= {"num_hidden_layers": 2, "max_position_embeddings": 160}
ROBERTA = BERT | {"type_vocab_size": 1}
QWEN3 = BERT | {"num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}
EMBEDDING_GEMMA = QWEN3 | {"num_hidden_layers": 6, "query_pre_attn_scalar": 20}
EMBEDDING_GEMMA |= {"use_bidirectional_attention": True, "sliding_window": 12}
T5 = {"d_model": 64, "d_ff": 96, "d_kv": 8, "num_heads": 4, "num_layers": 3}
T5 |= {"num_decoder_layers": 2, "decoder_start_token_id": 0}
FLAN = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
# transformers' class, its settings, and sentence-transformers' pooling
CASES = {
    "bert": ("BertModel", BERT, "mean"),
    "bert-unpooled": ("BertForMaskedLM", BERT, None),
    "bert-reranker": ("BertForSequenceClassification", BERT | {"num_labels": 3}, None),
    "roberta": ("RobertaModel", ROBERTA, "cls"),
    "roberta-reranker": ("RobertaForSequenceClassification", ROBERTA | {"num_labels": 3}, None),
    "xlm-roberta": ("XLMRobertaModel", ROBERTA, "mean"),
    "xlm-roberta-reranker": ("XLMRobertaForSequenceClassification", ROBERTA, None),
    "qwen3-embedder": ("Qwen3Model", QWEN3, "lasttoken"),
    "qwen3-reranker": ("Qwen3ForCausalLM", QWEN3, None),
    "qwen3-classifier": ("Qwen3ForSequenceClassification", QWEN3 | {"num_labels": 1}, None),
    "qwen3-two-labels": ("Qwen3ForSequenceClassification", QWEN3, None),
    "qwen3-dense": ("Qwen3Model", QWEN3, "lasttoken"),
    "narrowed-gemma": ("Gemma3TextModel", EMBEDDING_GEMMA, "lasttoken"),
    "embedding-gemma": ("Gemma3TextModel", EMBEDDING_GEMMA, "mean"),
    "t5": ("T5ForConditionalGeneration", T5, None),
    "flan-t5": ("T5ForConditionalGeneration", FLAN, None),
    "t5-encoder": ("T5EncoderModel", FLAN, "mean"),
}
# The widths that their Dense modules go through, and whether those have a bias.
DENSE = {
    "qwen3-dense": ([64, 32], True),
    "narrowed-gemma": ([64, 32], False),
    "embedding-gemma": ([64, 128, 64], False),
}


def random_model(folder, class_name, settings, pooling):
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(vocab_size=720, **settings)).eval()
    with torch.no_grad():
        if class_name == "T5ForConditionalGeneration" and "tie_word_embeddings" in settings:
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        for name, values in model.named_parameters():
            is_gain = values.ndim == 1 and name.endswith("weight")
            spread = 1 if "relative" in name else 0.2 if values.ndim == 1 else 0.125
            values.normal_(float(is_gain), spread)
    model.save_pretrained(folder)
    tokenizer = bpe_tokenizer()
    tokenizer.add_tokens(["yes", "no", "|"])
    tokenizer.save(str(folder / "tokenizer.json"))
    if class_name == "Qwen3ForCausalLM":
        (folder / "README.md").write_text("# Qwen3-Reranker-0.6B\n")
    if pooling:
        add_modules(folder, Pooling={"pooling_mode": pooling})
    return model


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """By case, its folder and its F32 file."""
    root, made = tmp_path_factory.mktemp("encoders"), {}
    for case, arguments in CASES.items():
        random_model(root / case, *arguments)
        if case in DENSE:
            widths, bias = DENSE[case]
            add_dense_modules(root / case, *widths, pooling=arguments[2], bias=bias)
        ggmlq.quantize_file(root / case, root / f"{case}.gguf", "f32", threads=1)
        made[case] = root / case, root / f"{case}.gguf"
    return made


@pytest.mark.parametrize("case", CASES)
def test_outputs_agree_with_transformers(case, converted):
    assert_verified(*converted[case], 3e-3, tokens=LENGTH)


@pytest.mark.parametrize("case", ["xlm-roberta-reranker", "qwen3-two-labels"])
def test_the_positive_one_of_two_labels_comes_first(case, converted):
    """Verifying follows the file's own order of labels."""
    keys = metadata_of(converted[case][1])
    labels = keys[f"{keys['general.architecture']}.classifier.output_labels"]
    assert labels == ["LABEL_1", "LABEL_0"]


@pytest.mark.parametrize(
    "case", ["bert", "xlm-roberta-reranker", "qwen3-reranker", "flan-t5", "t5-encoder"]
)
def test_a_file_with_a_size_and_fewer_layers(case, converted, folder, out):
    """It is transformers' model without that layer, which for T5 held the position bias."""
    import torch

    model = random_model(folder, *CASES[case])
    for layers in [m for m in model.modules() if isinstance(m, torch.nn.ModuleList)]:
        if type(layers[0]).__name__ == "T5Block":
            first, second = (block.layer[0].SelfAttention for block in layers[:2])
            second.relative_attention_bias = first.relative_attention_bias
        if not type(layers[0]).__name__.startswith("T5Layer"):
            del layers[0]
    model.config.num_hidden_layers -= 1
    if "t5" in case:
        model.config.num_decoder_layers -= 1
    if "qwen3" in case:
        del model.config.layer_types[0]
    model.save_pretrained(folder)
    ggmlq.quantize_file(converted[case][0], out, "17bpw", prune_layers=[0], threads=1)
    assert assert_verified(folder, out, 3e-3, tokens=LENGTH).stored_error < 0.05


# The converter's files lack these, and so run wrongly or need a flag.
BEYOND_THE_CONVERTER = {
    "bert-reranker": {"bert.pooling_type", "cls.weight", "cls.bias"},
    "roberta-reranker": {"bert.pooling_type"},
    "xlm-roberta-reranker": {  # whose two labels change places
        "bert.pooling_type", "bert.classifier.output_labels", "cls.output.weight", "cls.output.bias"
    },
    "qwen3-reranker": {"qwen3.rope.dimension_count", "qwen3.vocab_size"},  # or are just implied
    "t5": {"dec.output_norm.weight"},  # which holds the output's scale
    "t5-encoder": {"t5encoder.pooling_type"},
}  # fmt: skip
PREFIXES = ("general.", "tokenizer.", "ggmlq.")


def real(repository):
    return download(repository, ["*.json", "*.model", "model.safetensors"])


def test_files_agree_with_the_converters(converted, tmp_path):
    others = ("qwen3-embedder", "qwen3-classifier", "qwen3-two-labels", *DENSE)
    cases = [case for case in CASES if case not in others]
    jobs = [converter.job(converted[c][0], tmp_path / c, vocabulary=False) for c in cases]
    jobs.append(converter.job(real(MINILM), tmp_path / "theirs.gguf"))
    converter.convert_all(jobs)
    for case in cases:
        found = converter.differences(converted[case][1], tmp_path / case, ignored=PREFIXES)
        assert found.keys() == BEYOND_THE_CONVERTER.get(case, set()), case
    ggmlq.quantize_file(real(MINILM), tmp_path / "ours.gguf", "f32", threads=1)
    ignored = ("general.", "ggmlq.", "tokenizer.ggml.pre")  # which WordPiece does not use
    found = converter.differences(tmp_path / "ours.gguf", tmp_path / "theirs.gguf", ignored=ignored)
    assert found == {"tokenizer.ggml.normalizer.strip_accents": (True, None)}


SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Quantizing a model trades a little accuracy for a lot of memory.",
    "¿Dónde está la estación de tren más cercana?",
    "Сегодня в Москве холодно, и идёт снег.",
    "今天天气很好。",
]
WORD = "ok"


@pytest.mark.parametrize("repository", [MINILM, MULTILINGUAL])
def test_real_embedders_at_q8_0(repository, out):
    import torch
    import transformers
    from tokenizers import Tokenizer

    folder = real(repository)
    assert not ggmlq.quantize_file(folder, out, "q8_0", threads=1).warnings
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    model = transformers.AutoModel.from_pretrained(folder)
    cosines = []
    for text in (*SENTENCES, WORD):
        [[vector]] = outputs([out], token_ids(out, text), "embedding")
        with torch.no_grad():
            states = model(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state
        expected = states[0].mean(0).numpy()
        cosines.append(vector @ expected / np.linalg.norm(vector) / np.linalg.norm(expected))
    print("cosines:", np.round(cosines, 5))
    assert min(cosines[:-1]) >= 0.999
    assert cosines[-1] >= 0.997  # llama.cpp rounds activations too, and no mean evens that out here
    out.unlink()


@pytest.mark.parametrize(
    ("repository", "words"), [(RERANKER, "pairs of texts"), (NAMES, "BertForTokenClassification")]
)
def test_real_berts_that_llama_cpp_would_run_wrongly(repository, words, refused):
    refused(words, f"hf://{repository}")


def test_the_real_flan_t5_translates(out):
    ggmlq.quantize_file(real(FLAN_T5), out, "q8_0", threads=1)
    prompt = "translate English to German: How old are you?"
    options = ("-n", 12, "--temp", 0, "-no-cnv", "-t", 1, "-c", 64)
    assert "Wie " in complete(out, prompt, *options).stdout


def test_a_size_target_does_not_starve_t5s_embedding():
    """At three bits it doubles the whole model's KL divergence."""
    report = ggmlq.quantize_file(real(FLAN_T5), None, "5bpw", dry_run=True, threads=1)
    qtype = entry(report, "token_embd.weight").qtype
    assert 8 * qtype.block_bytes / qtype.block_size > 4


def test_robertas_and_the_cased_berts_own_tokens(tmp_path):
    from tokenizers import Tokenizer

    roberta = download("FacebookAI/roberta-base", ["*.json", "merges.txt"])
    files = []
    for age, names in (("newer", ["tokenizer.json"]), ("older", ["vocab.json", "merges.txt"])):
        folder = copy_files(roberta, tmp_path / age, *names)
        files.append(vocabulary_file(folder, 50265, model_type="roberta"))
    (path, keys, _), (_, from_older_files, _) = files
    assert keys == from_older_files and keys["add_sep_token"]
    own = Tokenizer.from_file(str(roberta / "tokenizer.json"))
    assert token_ids(path, MIXED_TEXT) == own.encode(MIXED_TEXT).ids

    cased = download("google-bert/bert-base-cased", ["*.json"])
    path = vocabulary_file(copy_files(cased, tmp_path / "cased", "tokenizer.json"), 28996)[0]
    own = Tokenizer.from_file(str(cased / "tokenizer.json"))
    assert token_ids(path, MIXED_TEXT) == own.encode(MIXED_TEXT).ids
