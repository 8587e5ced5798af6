"""Hub sources, through the real client, whose requests a stand-in answers."""

import hashlib
import json
import pathlib
import re
import shutil
import urllib.parse

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from support import REFERENCE, WORDS, configure

import bert_jax
from bert_jax import UserError
from bert_jax.storage.locations import open_tokenizer, settled
from bert_jax.storage.lookup import open_source

TAGGER = {file.name: file.read_bytes() for file in (REFERENCE / "tagger").iterdir()}
PICKLED = {name: content for name, content in TAGGER.items() if name != "model.safetensors"}
PICKLED["pytorch_model.bin"] = b"pickle"
MAIN_COMMIT, OTHER_COMMIT = "a" * 40, "1" * 40
FILES = {MAIN_COMMIT: PICKLED, OTHER_COMMIT: PICKLED | TAGGER}
REVISIONS = ["v1.0", "fix/casing", "refs/pr/3", "2024", OTHER_COMMIT]
COMMITS = {"main": MAIN_COMMIT, MAIN_COMMIT: MAIN_COMMIT} | dict.fromkeys(REVISIONS, OTHER_COMMIT)
ROUTE = re.compile(r"(?:/api/models)?/org/(\w+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


def answer(request):
    """org/mirror lists its files by branch only. org/scoped refuses the user's token."""
    path = request.url.raw_path.decode().partition("?")[0]
    name, action, revision, file = ROUTE.fullmatch(path).groups()
    revision = urllib.parse.unquote(revision or "main")
    if name == "private":
        return httpx2.Response(401, headers={"X-Error-Code": "RepoNotFound"})
    if revision not in COMMITS:
        return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
    if (name, action) == ("gated", "resolve"):
        return httpx2.Response(401, headers={"X-Error-Code": "GatedRepo"})
    if (name, action) == ("scoped", "resolve") or name == "mirror" and revision in FILES:
        return httpx2.Response(403)
    files = FILES[commit := COMMITS[revision]]
    digests = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
    if action == "tree":
        listed = [
            {"type": "file", "path": f, "size": len(files[f]), "oid": digests[f]} for f in files
        ]
        return httpx2.Response(200, json=listed)
    if action == "resolve":
        headers = {"X-Repo-Commit": commit, "ETag": digests[file]}
        return httpx2.Response(200, headers=headers, content=files[file])
    return httpx2.Response(200, json={"id": f"org/{name}", "sha": commit})


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    huggingface_hub.set_client_factory(
        lambda: httpx2.Client(transport=httpx2.MockTransport(answer))
    )
    yield
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize("name", [*(f"org/model@{r}" for r in REVISIONS), "org/mirror@refs/pr/3"])
def test_a_revision_names_a_model_and_its_vocabulary(name):
    local = open_source(REFERENCE / "tagger")
    assert open_tokenizer(name).vocab == local.tokenizer.vocab
    assert open_source(name).head.labels == local.head.labels
    assert settled(name) == name
    assert not list(pathlib.Path("cache").rglob("*.bin"))  # It has safetensors too.


@pytest.mark.slow
def test_a_run_stores_its_commit_and_starts_again_from_that_one(monkeypatch):
    keys = {"init": "org/model@v1.0", "train.steps": 1, "data.max_length": 16}
    examples = [(word, word < "m") for word in WORDS]

    def run():
        bert_jax.run(configure("classify", keys), "run", train=examples, dev=examples)
        return json.loads(pathlib.Path("run/config.json").read_text())

    assert run()["revision"] == f"org/model@{OTHER_COMMIT}"
    monkeypatch.setitem(COMMITS, "v1.0", MAIN_COMMIT)  # Its weights cannot be read.
    keys["train.steps"] = 2
    assert run()["revision"] == f"org/model@{OTHER_COMMIT}"
    shutil.rmtree("run/checkpoints")
    stored = run()
    assert (stored["revision"], stored["config"]["init"]) == (
        f"org/model@{OTHER_COMMIT}",
        keys["init"],
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/model", "pytorch_model.bin is damaged"),
        ("org/mirror@main", "pytorch_model.bin is damaged"),
        ("org/model@v9", "org/model has no revision v9"),
        ("org/gated", "is gated.*HF_TOKEN.*hf auth login"),
        ("org/private", "private.*HF_TOKEN.*hf auth login"),
        ("org/scoped", "403.*HF_TOKEN.*hf auth login"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(name, message):
    with pytest.raises(UserError, match=message):
        open_source(name)


def test_a_folder_comes_before_a_hub_id_also_with_an_at_sign(tmp_path, trained):
    (tmp_path / "org").mkdir()
    (tmp_path / "org" / "model").symlink_to(trained)
    with pytest.raises(UserError, match="no checkpoint of step 2024"):
        open_source("org/model@2024")
    with pytest.raises(UserError, match="must be the number of a step"):
        open_source("org/model@v1.0")
