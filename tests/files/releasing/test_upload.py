"""What a release uploads, and the licences that go with it."""

import os
import shlex
from pathlib import Path
from unittest.mock import Mock

import pytest

from ggmlq import release_model
from testkit.builders import importances, write_imatrix
from testkit.checkpoints import adapter, checkpoint
from testkit.support import metadata_of, refused

from .folders import FACTORS, card, front, models, uploaded


def test_the_upload_names_only_the_releases_files(named, tensors):
    os.makedirs("out/keys")
    for name in ("keys/.env", "customers.txt", "LICENSE", "Tiny-1M-Q5_0.gguf"):
        Path("out", name).write_text("private")
    assert uploaded(release_model(named, "out", "q8_0")) == ["README.md", "Tiny-1M-Q8_0.gguf"]

    imatrix = write_imatrix("in.imatrix", importances(tensors))
    Path("notes.txt").write_text("Private words.")
    report = release_model(named, "out", "q8_0", imatrix=imatrix, text="notes.txt")
    assert "quantize.imatrix.dataset" not in metadata_of(report.files[0].paths[0])


@pytest.mark.peer
def test_hf_takes_the_upload_command(named, monkeypatch):
    from huggingface_hub.cli import hf, upload
    from huggingface_hub.utils import filter_repo_objects

    report = release_model(named, "out", ["q8_0", "q4_0"])
    Path("out/customers.txt").write_text("private")
    api = Mock(**{"upload_folder.return_value": "done"})
    monkeypatch.setattr(upload, "get_hf_api", lambda token: api)
    hf.app(shlex.split(report.upload_command)[1:], standalone_mode=False)
    patterns = api.upload_folder.call_args.kwargs["allow_patterns"]
    sent = filter_repo_objects(os.listdir("out"), allow_patterns=patterns)
    assert sorted(sent) == ["README.md", *models()]


def test_only_licences_are_taken_from_the_sources_folder():
    licences = ["LICENSE-MODEL", "License.txt", "MODEL_LICENSE", "NOTICE", "USE_POLICY.md"]
    others = ["LICENSE.bak", "LICENSE_KEY", "license.key", "licenses.csv", "notice_to_staff.txt"]
    checkpoint(Path("model"))
    for name in licences + others:
        Path("model", name).write_text("Terms.")
    for number, source in enumerate(["model", "model/model.safetensors"]):
        names = uploaded(release_model(source, f"out{number}", "q8_0"))
        assert [name for name in names if name in licences + others] == licences


def test_a_merged_adapters_licence_goes_with_the_bases():
    checkpoint(Path("model"))
    adapters = {"rum": "Rum's.", "gin": "Base's.", "old/rum": "Old rum's."}
    for folder in adapters:
        os.makedirs(Path(folder).parent, exist_ok=True)
        adapter(Path(folder), FACTORS)
    for folder, terms in {"model": "Base's.", **adapters}.items():
        Path(folder, "LICENSE").write_text(terms)
    lora = ["rum/adapter_model.safetensors", "gin", "old/rum"]
    names = [
        n for n in uploaded(release_model("model", "out", "q8_0", lora=lora)) if "LICENSE" in n
    ]
    assert {name: Path("out", name).read_text() for name in names} == {
        "LICENSE": "Base's.", "rum-LICENSE": "Rum's.", "2-rum-LICENSE": "Old rum's."
    }  # fmt: skip
    assert all(f"]({name})" in card() for name in names)


def test_a_licence_is_never_mistaken_for_the_users():
    checkpoint(Path("model"))
    Path("model/LICENSE").write_text("Terms.")
    release_model("model", "out", "q8_0")
    Path("model/LICENSE").write_text("New terms.")
    assert "LICENSE" in uploaded(release_model("model", "out", "q8_0"))
    assert Path("out/LICENSE").read_text() == "New terms."
    Path("out/LICENSE").write_text("Mine.")
    with refused("LICENSE", "in the way"):
        release_model("model", "out", "q4_0")
    assert len(models()) == 1


@pytest.mark.parametrize(
    ("stated", "fields"),
    [
        ({"": "Apache-2.0"}, {"": "apache-2.0"}),
        ({"": "MIT License,CC BY 4.0", ".link": "gone.txt"}, {"": ["mit", "cc-by-4.0"]}),
        ({"": "Acme Terms v2"}, {"": "other", "_name": "acme-terms-v2"}),
        (
            {"": "other", ".name": "Qwen Research", ".link": "https://example.com/terms"},
            {"": "other", "_name": "qwen-research", "_link": "https://example.com/terms"},
        ),
    ],
)
def test_licences_are_named_as_the_hub_takes_them(stated, fields, named):
    metadata = {f"general.license{key}": text for key, text in stated.items()}
    release_model(named, "out", "q8_0", metadata=metadata)
    assert {key[7:]: x for key, x in front().items() if key.startswith("license")} == fields
