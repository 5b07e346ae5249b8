"""The reader of model cards, against PyYAML."""

import random

import pytest

from ggmlq.parsing.front_matter import FrontMatter, UnreadableError

CASES = {
    "k: no": ["no"],
    "k : 1.10 # a version": ["1.10"],
    '"k": C#, F# and a:b': ["C#, F# and a:b"],
    "k:\n  goes on\n  here\n\n  too": ["goes on here\ntoo"],
    "k: 'it''s # no comment'": ["it's # no comment"],
    'k: "caf\\xe9 \\"x\\" \\\n  \\ y\n  z"': ['café "x"  y z'],
    "k: >-\n  one\n  two\n\n  # three\nother: x": ["one two\n# three"],
    "k: |\n  one\n    two\n# comment": ["one\n  two"],
    "k: [a, 'b, c',\n  https://d/e , ] # f": ["a", "b, c", "https://d/e"],
    "k: &id001\n- a\n# b\n-   'c'\n-\n- >-\n  d\n  e\n- null": ["a", "c", "d e"],
    "k:\n    - a - b\n    - -1": ["a - b", "-1"],
    "  k: a\n  other: b": ["a"],
    "k: a\nk: b": ["b"],
    "k: ~": [],
    "k: []": [],
    "other:\n  k: a": [],
}
UNREADABLE = [
    "k: [a", "k: 'a", "k: a: b", "k:\n- a: b", "k:\n- - a", "k: *other", "k: {a: b}", "k: 'a' b",
    'k: "\\q"', "k: !!str a", "k: [a]\nb", "k:\n  a: b", "k: [a,,b]",
]  # fmt: skip


def read(text, key="k"):
    return FrontMatter(f"---\n{text}\n---\nk: body\n---\n").texts(key)


def by_pyyaml(value):
    """None where it is more than texts."""
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        return None
    return [item.strip() for item in items if item.strip() not in ("", "~", "null")]


@pytest.mark.parametrize("text", CASES)
def test_texts_and_lists(text):
    assert read(text) == CASES[text]


@pytest.mark.parametrize("text", UNREADABLE)
def test_anything_else_spoils_only_its_own_key(text):
    with pytest.raises(UnreadableError):
        read(text)
    assert read(f"{text}\nlicense: mit", "license") == ["mit"]


def test_tabs_and_no_front_matter():
    assert read("k:\n\t- a\n\t- b") == ["a", "b"]
    assert FrontMatter("# Title\n---\nk: a\n---\n").texts("k") == []


@pytest.mark.peer
def test_whatever_pyyaml_writes_is_read_back():
    import yaml

    for text, expected in CASES.items():
        assert by_pyyaml(yaml.load(text, yaml.BaseLoader).get("k", [])) == expected
    rng, parts = random.Random(0), [*"ab -:#'\"[],\n\\é😀&*|>", "word ", "word ", ": ", " #"]
    for _ in range(1000):
        texts = ["x" + "".join(rng.choices(parts, k=rng.randrange(30))) for _ in range(3)]
        value = rng.choice([texts, texts[0][1:]])
        style = {"default_flow_style": False, "allow_unicode": rng.random() < 0.5, "width": 30}
        text = yaml.safe_dump({"k": value}, **style)
        if rng.random() < 0.3:
            text = yaml.safe_dump({"k": value}, **style | {"default_flow_style": None})
        if not text.startswith("{"):
            assert read(text) == by_pyyaml(value), text


@pytest.mark.peer
@pytest.mark.parametrize(
    "repository",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny", "google/flan-t5-small"],
)
def test_real_cards(repository):
    import huggingface_hub
    import yaml

    with open(huggingface_hub.hf_hub_download(repository, "README.md"), encoding="utf-8") as file:
        card = file.read()
    keys = yaml.load(card.split("\n---")[0], yaml.BaseLoader)
    expected = {key: texts for key, value in keys.items() if (texts := by_pyyaml(value))}
    assert "license" in expected
    assert {key: FrontMatter(card).texts(key) for key in expected} == expected
