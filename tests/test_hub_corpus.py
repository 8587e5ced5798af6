"""`hf://datasets/` through the real client, against a stand-in for the Hub on the loopback."""

import collections
import gzip
import http.server
import io
import json
import random
import re
import threading
import types
import urllib.parse

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from support import WORDS, configure

import bert_jax
from bert_jax import UserError
from bert_jax.cli import main
from bert_jax.corpus import hub_files
from bert_jax.corpus.prepare import prepare
from bert_jax.corpus.recipe import Recipe

COMMIT = "c" * 40
NAME = "hf://datasets/org/web"
RECIPE = Recipe((64,), 1, 0, nsp=False)
ROUTE = re.compile(r"(/api)?/datasets/org/(\w+)(?:/(\w[\w-]*)/([^/]+)/?(.*))?")


def rows(seed):
    rng = random.Random(seed)
    return [{"text": " ".join(rng.choices(WORDS, k=100)), "score": i % 2} for i in range(400)]


def as_parquet(seed):
    table = pyarrow.Table.from_pylist(rows(seed))
    pyarrow.parquet.write_table(
        table, stream := io.BytesIO(), row_group_size=20, compression="none"
    )
    return stream.getvalue()


FILES = {f"data/de/train/{i}.parquet": as_parquet(i) for i in range(3)}
FILES["data/de/test/0.jsonl.gz"] = gzip.compress("\n".join(map(json.dumps, rows(9))).encode())
FILES |= {"data/de_removed/train/0.parquet": b"other", "README.md": b"A card."}


class Hub(http.server.BaseHTTPRequestHandler):
    """It pages its lists, and serves ranges. `server.faults` has statuses to give first."""

    def log_message(self, *_):
        pass

    def answer(self, status, content=b"", **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        _, name, action, revision, path = ROUTE.fullmatch(url.path).groups()
        path = urllib.parse.unquote(path or "")
        if faults := self.server.faults[path or action]:
            limit = {"RateLimit": '"resolvers";r=0;t=7'} if faults[0] == 429 else {}
            return self.answer(faults.pop(0), **limit)
        if name == "private":
            return self.answer(401, X_Error_Code="RepoNotFound")
        if revision not in (None, "main", "v1", COMMIT):
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if action in (None, "revision"):
            return self.answer(200, {"id": f"org/{name}", "sha": COMMIT})
        assert revision == COMMIT
        if action == "tree":
            below = [x for x in FILES if x.startswith(f"{path}/".lstrip("/"))]
            if not below:
                return self.answer(404, X_Error_Code="EntryNotFound")
            at = int(urllib.parse.parse_qs(url.query).get("cursor", [0])[0])
            link = f'<{constants.ENDPOINT}{url.path}?cursor={at + 2}>; rel="next"'
            return self.answer(
                200, listed(below[at : at + 2]), **{"Link": link} if below[at + 2 :] else {}
            )
        if name == "gated":
            return self.answer(401, X_Error_Code="GatedRepo")
        first, last = map(int, re.findall(r"\d+", self.headers["range"]))
        self.server.sent[path] += len(content := FILES[path][first : last + 1])
        return self.answer(206, content)

    def do_POST(self):
        form = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.answer(200, listed(x for x in form["paths"] if x in FILES))


def listed(names):
    return [{"type": "file", "path": x, "size": len(FILES[x]), "oid": "0"} for x in names]


@pytest.fixture
def hub(monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.faults, server.sent, server.waits = (
        collections.defaultdict(list),
        collections.Counter(),
        [],
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    clock = types.SimpleNamespace(**vars(_http.time) | {"sleep": server.waits.append})
    monkeypatch.setattr(_http, "time", clock)
    monkeypatch.setattr(hub_files, "time", clock)
    huggingface_hub.close_session()
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


@pytest.mark.parametrize(
    ("path", "count"),
    [
        ("/data/de/train", 3),
        ("@v1/data/de/", 4),
        ("/data/de/*/[01].parquet", 2),
        ("/**/*.gz", 1),
        ("/data/de/train/1.parquet", 1),
        ("", 5),
    ],
)
def test_a_folder_a_glob_or_a_file_at_a_revision(hub, path, count):
    found = hub_files.find(NAME + path)
    assert len(found) == count and all(x.startswith(f"{NAME}@{COMMIT}/data/") for x in found)


def test_it_waits_out_a_rate_limit_and_gives_the_records_of_local_files(hub, tokenizer, tmp_path):
    for name, content in list(FILES.items())[:4]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    hub.faults |= {"revision": [429], "data/de": [429], "data/de/train/1.parquet": [503, 429]}
    prepare([f"{NAME}@v1/data/de"], tokenizer, tmp_path / "hub", RECIPE)
    prepare([tmp_path / "data"], tokenizer, tmp_path / "local", RECIPE)
    theirs, ours = (
        list(map(type(tmp_path).read_bytes, sorted((tmp_path / x).glob("*.tfrecord"))))
        for x in ("hub", "local")
    )
    assert theirs == ours != [] and hub.waits.count(8) == 2 and not any(hub.faults.values())
    assert manifest_of(tmp_path / "hub")["revisions"] == [f"org/web@{COMMIT}"]


def test_after_an_outage_it_does_not_download_the_finished_files_again(hub, tokenizer, tmp_path):
    hub.faults["data/de/train/2.parquet"] = [500] * 6
    with pytest.raises(UserError, match="2.parquet could not be read from the Hub.*500"):
        prepare([f"{NAME}/data/de/train"], tokenizer, tmp_path, RECIPE)
    hub.sent.clear()
    assert prepare([f"{NAME}/data/de/train"], tokenizer, tmp_path, RECIPE)["documents"] == 1200
    assert "data/de/train/0.parquet" not in hub.sent


def test_tokens_takes_so_many_after_the_steps_from_every_file(hub, records, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_files, "_BLOCK_BYTES", 2**12)
    monkeypatch.setattr("bert_jax.corpus.budget._SAMPLED_CHARACTERS", 2000)
    flags = ["--tokens=1e4", "--keep=score==1", "--no-nsp", "--held-out=0", f"--vocab={records}"]
    assert main(["prepare", f"{NAME}/data/de/train", *flags, f"--output={tmp_path}"]) == 0
    assert manifest_of(tmp_path)["summary"]["training tokens"] == pytest.approx(1e4, rel=0.1)
    assert len(hub.sent) == 3 and all(
        size < len(FILES[name]) * 1.5 for name, size in hub.sent.items()
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://org/web", "not of the form"),
        ("hf://datasets/org/private/data", "private.*HF_TOKEN"),
        ("hf://datasets/org/gated/data/de/train", "gated.*HF_TOKEN"),
        (f"{NAME}@v9/data", "no such revision"),
        (f"{NAME}/data/fr", "no such folder"),
        (f"{NAME}/data/*.csv", "matches no file"),
    ],
)
def test_what_cannot_be_read_says_why(hub, name, message, tokenizer, tmp_path):
    with pytest.raises(UserError, match=message):
        prepare([name], tokenizer, tmp_path, RECIPE)


@pytest.mark.slow
def test_a_run_reads_its_text_from_the_hub(hub, tmp_path):
    keys = {"data.train": f"{NAME}/data/de/test", "data.vocab_size": 280, "train.steps": 1}
    keys |= {"model.width": 16, "model.layers": 1, "checkpoint.export": False}
    assert bert_jax.run(configure("modern:small", keys), tmp_path)["dev"]["mask_loss"] > 0
    (made,) = tmp_path.glob("records/*/manifest.json")
    assert manifest_of(made.parent)["revisions"] == [f"org/web@{COMMIT}"]
