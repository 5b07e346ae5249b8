"""A release's card and its chart."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from ggmlq import release_model
from ggmlq.evaluation.chart import divergence_chart
from ggmlq.evaluation.evaluate_models import ModelEvaluation
from ggmlq.measuring import child
from ggmlq.model.naming import HUB_PAGES
from ggmlq.release.report import ReleasedFile, recommended
from testkit.builders import transformer, write_gguf
from testkit.runnable import decoder, write_decoder

from .folders import NAMED, card, front


def test_the_card_marks_the_recommended_file_and_fetches_it_by_its_tag():
    tensors, metadata = decoder()
    keys = {"tokenizer.chat_template": "{{ messages }}", "general.repo_url": f"{HUB_PAGES}bob/old"}
    write_gguf("in.gguf", tensors, metadata | NAMED | keys)
    report = release_model("in.gguf", "out", ["7bpw", "q8_0"], effort="fast")
    name = Path(report.files[1].paths[0]).name
    assert (report.recommended, name) == ("7bpw", "Tiny-1M-7bpw-Q6_K.gguf")
    assert re.findall(r"\((\S+)\)\*\* \(recommended\)", card()) == [name]
    assert "llama-server -hf OWNER/Tiny-1M-GGUF:Q6_K\n" in card() and "`OWNER` is" in card()
    assert "ollama run hf.co/OWNER/Tiny-1M-GGUF:Q6_K\n" in card() and "Modelfile" not in card()
    assert f"context is {metadata['llama.context_length']:,} tokens" in card()

    own = {"general.repo_url": f"{HUB_PAGES}anne/tiny"}
    report = release_model("in.gguf", "other", "12bpw", effort="fast", metadata=own)
    assert report.upload_command.startswith("hf upload anne/tiny other ")
    assert "-hf anne/tiny:12bpw\n" in card("other") and "OWNER" not in card("other")
    assert "hf.co/anne/tiny:Tiny-1M-12bpw.gguf\n" in card("other")


TURNS = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"


@pytest.mark.peer
@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (
            TURNS + "{{ '[bot]' * add_generation_prompt }}",
            "[system]{system_prompt}[user]{prompt}[bot]",
        ),
        (NO_SYSTEM + TURNS + "\n\n```\n# Hi", "[user]{prompt}\n```\n# Hi"),
        (TURNS + "\x1b", None),
        ("{% broken", None),
    ],
)
def test_the_prompt_format_is_what_the_template_makes(template, shown, monkeypatch):
    from markdown_it import MarkdownIt

    tensors, metadata = decoder()
    keys = {"tokenizer.chat_template": template, "tokenizer.ggml.bos_token_id": 1}
    write_gguf("in.gguf", tensors, metadata | keys)
    monkeypatch.setattr(child, "find_spec", lambda name: None)
    release_model("in.gguf", "out", "q8_0")
    blocks = [token.content for token in MarkdownIt().parse(card()) if token.info == "text"]
    assert blocks == ([f"<s>{shown}\n"] if shown else []) and "hold the chat template" in card()


def test_the_card_claims_no_more_than_the_files_do(tensors):
    keys = {
        "general.tags": ["vision", "chat", "base_model:adapter:/home/anne/x", "image-text-to-text"],
        "ggmlq.text_only": True,
        "ggmlq.prompts.names": ["document", "query"],
        "ggmlq.prompts.texts": ["", "Ask: ```\n"],
        "ggmlq.prompts.default": "query",
    }
    write_gguf("in.gguf", tensors, transformer(layers=4)[1] | keys)
    release_model("in.gguf", "out", "q8_0")
    assert front() == {"tags": ["gguf", "ggmlq", "chat"]} and "text only" in card()
    prompts = json.loads(re.search("```json\n(.*?)\n```", card(), re.S)[1])
    assert prompts == {"document": "", "query": "Ask: ```\n"} and "uses query unless" in card()


def test_the_advice():
    def advice(**measures):
        [(name, values)] = measures.items()
        files = [
            ReleasedFile(
                target=str(n), paths=(), nbytes=n, bits_per_weight=n, kept=False, **{name: x}
            )
            for n, x in zip((8, 5, 3), values, strict=True)
        ]
        return recommended(files)[0].target

    assert advice(mean_kld=[0.001, 0.02, 0.2]) == advice(mean_kld=[None] * 3) == "5"
    assert advice(mean_kld=[0.1, 0.2, 0.3]) == advice(mean_cosine=[0.999, 0.99, 0.9]) == "8"


@pytest.mark.peer
def test_text_from_the_source_stays_text(named):
    from markdown_it import MarkdownIt

    hostile = 'no\n---\n# x: "y" <img src=a> [l](e.f) **b** `c` _i_ | &amp; \x1b\u2028'
    keys = {f"general.{key}": hostile for key in ("name", "license", "license.link", "tags")}
    release_model(named, "out", "q8_0", metadata=keys)
    found, body = front(), card().split("---", 2)[2]
    assert found["license"] == "other" and re.fullmatch("[a-z0-9.-]+", found["license_name"])
    assert found.keys() == {"license", "license_name", "tags"}
    assert found["tags"] == [
        "gguf",
        "ggmlq",
        'no -- # x: "y" <img src=a> [l](e.f) **b** `c` _i_ | &amp;',
    ]
    tokens = MarkdownIt().parse(body)
    for line in (tokens[1], tokens[4]):  # the title and the introduction
        assert {part.type for part in line.children} == {"text"}
        assert " ".join(hostile[:-2].split()) in "".join(part.content for part in line.children)


@pytest.mark.peer
@pytest.mark.parametrize("least", [0.1, 0.001])
def test_the_charts_axis_has_plain_numbers(least):
    file = ModelEvaluation(path="", nbytes=1, bits_per_weight=1, mean_kld=0.3)
    chart = divergence_chart([("$a$", file), ("b", replace(file, mean_kld=least))], "", "svg", "b")
    assert b"<!-- b (recommended) -->" in chart
    assert b"<!-- 0.1 -->" in chart and b"<!-- $a$ -->" in chart and b"mathdefault" not in chart


@pytest.mark.peer
def test_the_card_claims_no_more_than_was_measured(monkeypatch):
    write_decoder("in.gguf")
    Path("odd.toml").write_text(
        'version = 1\nbase = "f32"\n[[rules]]\npattern = "output|ffn"\ntype = "q4_0"\n'
    )
    release = partial(release_model, "in.gguf", "out", tokens=64, threads=1)
    larger, smaller = release(["odd.toml", "q8_0"]).files
    assert larger.mean_kld > smaller.mean_kld and "more faithful" not in card()
    assert "All were run" in card()
    monkeypatch.setattr(child, "find_spec", lambda name: None)
    assert release("q4_0").files[-1].mean_kld is None
    assert "Those with figures were run" in card()
