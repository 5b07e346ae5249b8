"""The YAML at the top of a model card."""

from contextlib import closing

import pytest

from ggmlq.checkpoints.description import Card
from ggmlq.files.hub import folder_at
from ggmlq.files.input_file import InputFiles
from ggmlq.remarks import collecting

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


def read(folder, text, key="k", frame="---\n{}\n---\nk: body\n---\n"):
    """Returns a key's texts, and the warnings."""
    (folder / "README.md").write_text(frame.format(text), encoding="utf-8")
    with closing(InputFiles()) as files, collecting() as remarks:
        return Card(folder_at(str(folder), files)).texts(key), remarks.warnings


@pytest.mark.parametrize("text", CASES)
def test_texts_and_lists(text, tmp_path):
    assert read(tmp_path, text) == (CASES[text], [])


@pytest.mark.parametrize("text", ["k:\n- a: b", "k:\n- - a", "k: {a: b}"])
def test_more_than_texts_spoils_only_its_own_key(text, tmp_path):
    texts, [warning] = read(tmp_path, text)
    assert not texts
    assert "k is left out" in warning
    assert read(tmp_path, f"{text}\nlicense: mit", "license") == (["mit"], [])


@pytest.mark.parametrize(
    "text", ["k: [a", "k: a: b", "k: *other", 'k: "\\UFFFFFFFF"', "k: \0", "- a", "k:\n\t- a"]
)
def test_what_is_no_yaml_is_left_out(text, tmp_path):
    texts, [warning] = read(tmp_path, text)
    assert not texts
    assert "the front matter is left out" in warning


def test_no_front_matter(tmp_path):
    assert read(tmp_path, "k: a", frame="# Title\n---\n{}\n---\n") == ([], [])
