"""The YAML at the top of a model card."""

import pytest

from ggmlq.checkpoints.description import FrontMatter, UnreadableError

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
CASES['k: "\\ud83d\\ude00"'] = ["😀"]
CASES['k: a\nterms: "You agree\nk: b\nand more"\nModel Type: c'] = ["a"]


def read(text, key="k"):
    return FrontMatter(f"---\n{text}\n---\nk: body\n---\n").texts(key)


@pytest.mark.parametrize("text", CASES)
def test_texts_and_lists(text):
    assert read(text) == CASES[text]


@pytest.mark.parametrize("text", ["k:\n- a: b", "k:\n- - a", "k: {a: b}"])
def test_more_than_texts_spoils_only_its_own_key(text):
    with pytest.raises(UnreadableError):
        read(text)
    assert read(f"{text}\nlicense: mit", "license") == ["mit"]


@pytest.mark.parametrize(
    "text", ["k: [a", "k: a: b", "k: *other", 'k: "\\UFFFFFFFF"', "k: \0", "- a", "k:\n\t- a"]
)
def test_what_is_no_yaml_is_unreadable(text):
    with pytest.raises(UnreadableError):
        read(text)


def test_no_front_matter():
    assert FrontMatter("# Title\n---\nk: a\n---\n").texts("k") == []
