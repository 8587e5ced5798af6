"""Search over files: passages and their offsets, BM25's words, prompts and saved vectors."""

import csv
import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from support import REFERENCE, phrases

import bert_jax
from bert_jax import UserError, cli
from bert_jax.inference import hidden_states, vectors
from bert_jax.inference.passages import Sizes, spans_of
from bert_jax.io.datasets.documents import Document
from bert_jax.scoring.bm25 import BM25

MODEL = REFERENCE / "pretraining"


@pytest.fixture(scope="module")
def bert():
    return bert_jax.load(MODEL)


@pytest.fixture
def search(tmp_path, monkeypatch, capsys):
    """Gives each query's results."""
    monkeypatch.chdir(tmp_path)

    def search(source, place, queries, *flags):
        (tmp_path / "q.txt").write_text("\n".join(queries))
        assert cli.main(["search", str(source), place, "q.txt", *flags]) == 0
        return [json.loads(line)["results"] for line in capsys.readouterr().out.splitlines()]

    return search


def write_files(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


@pytest.fixture
def embedded(monkeypatch):
    """The documents' texts that have been embedded."""
    texts, embed = [], hidden_states.embed

    def counting(engine, some, *more):
        texts.extend(some if "document" in more else ())
        return embed(engine, some, *more)

    monkeypatch.setattr(hidden_states, "embed", counting)
    return texts


PIECES = ["cat", "dog.", "a", "é", "e\u0301", "東京。", "🦜", " ", " ", "\n", "\r\n\r\n", "x" * 40]


@given(st.lists(st.sampled_from(PIECES), max_size=300).map("".join), st.integers(16, 80))
def test_passages_fit_cover_the_text_and_move_on(text, length):
    def count(texts):
        return [len("".join(each.split())) for each in texts]

    spans = spans_of(Document("", text), count, Sizes(length, length))
    covered = {i for start, end in spans for i in range(start, end)}
    assert all(i in covered or letter.isspace() for i, letter in enumerate(text))
    assert max(count([text[start:end] for start, end in spans])) <= length
    assert all(a[0] <= b[0] and a[1] < b[1] for a, b in zip(spans, spans[1:], strict=False))
    assert not any(unicodedata.combining(text[start]) for start, _ in spans[1:])


def test_passages_overlap_and_end_with_sentences():
    text = " ".join(f"Sentence {i} is here." for i in range(30))
    spans = spans_of(
        Document("", text), lambda texts: [len(x.split()) for x in texts], Sizes(99, 20)
    )
    assert all(text[end - 1] == "." and text[start] == "S" for start, end in spans)
    assert len(spans) > 5 and all(b[0] < a[1] for a, b in zip(spans, spans[1:], strict=False))


def test_a_hit_gives_its_file_its_offsets_and_the_passage(search, bert, tmp_path):
    long = "Ünder it.\r\n\r\n".join(f"{text}." for text in phrases(40))
    write_files(tmp_path / "docs", {"a/1.txt": long, "b/1.txt": "the cat", ".git/x": "cat"})
    (hits,) = search(MODEL, "docs", ["a dog sat"], "--all-passages", "--top-k=999")
    for hit in hits:
        assert (tmp_path / hit["file"]).read_bytes().decode()[hit["start"] : hit["end"]] == hit[
            "text"
        ]
    cosines = 1 - cdist(bert.embed(["a dog sat"]), bert.embed(x["text"] for x in hits), "cosine")
    assert len(hits) > 9 and [x["score"] for x in hits] == pytest.approx(cosines[0], abs=1e-5)
    firsts = list({hit["id"]: hit for hit in reversed(hits)}.values())
    assert sorted(search(MODEL, "docs", ["a dog sat"])[0], key=str) == sorted(firsts, key=str)
    assert {hit["id"] for hit in firsts} == {"a/1.txt", "b/1.txt"}
    assert [x["id"] for x in search("bm25", "docs/*/*.txt", ["ünder"])[0]] == ["docs/a/1.txt"]


def test_a_folder_is_searched_without_its_vectors_and_the_files_of_windows(search, tmp_path):
    hidden = dict.fromkeys(["d/desktop.ini", "d/Thumbs.db", "d/~$notes.docx"], "cat")
    write_files(tmp_path, {"d/a.txt": "cat", "d/b.txt": "dog", **hidden})
    for place in ("d", "d", "d/*"):
        (found,) = search(MODEL, place, ["cat"], "--vectors", "d/vectors")
        assert sorted(hit["file"] for hit in found) == ["d/a.txt", "d/b.txt"]


def test_a_folder_with_a_file_that_is_no_text_is_refused(tmp_path, capsys):
    write_files(tmp_path, {"docs/a.txt": "a", "docs/b.pdf": "%PDF", "q.txt": "a"})
    assert cli.main(["search", "bm25", f"{tmp_path}/docs", f"{tmp_path}/q.txt"]) == 1
    assert "b.pdf is no text file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("query", "document", "other"),
    [
        ("a dog runs", "Running dogs", "the cat"),
        ("大学", "北京大学", "今天"),
        ("किताब", "किताब पढ़ो", "कातिब"),
        ("รถไฟ", "รถไฟออกจากสถานี", "แมวชอบกินปลา"),
        ("부산", "부산에서 기차를", "산이 부른다"),
        ("café", "Le cafe\u0301 ferme", "Le thé"),
        ("서울", unicodedata.normalize("NFD", "서울은"), "부산"),
        ("office", "the ofﬁce", "of ice"),
        ("カタカナ", "ｶﾀｶﾅです", "カメラ"),
        ("STRASSE", "Straße", "Strand"),
        ("كتب", "كَتَبَ الولد", "قرأ"),
        ("istanbul", "İstanbul", "Ankara"),
        ("cooperate", "co\u00adoperate", "operate"),
        ("vitamin C", "C", "the cat's"),
        ("cat's", "a cat", "the dog's"),
        ("retries", "set max_retries", "a _very_ big dog"),
    ],
)
def test_bm25_finds_a_word_in_any_script_and_form_and_nothing_else(query, document, other):
    indices, scores = BM25([other, document], "en").search([query], 2)
    assert indices[0, 0] == 1 and scores[0, 0] > 0 and scores[0, 1] == -np.inf


def test_bm25_gives_no_result_for_a_query_that_matches_nothing(search, tmp_path):
    write_files(tmp_path, {"d.txt": "cat\ndog"})
    assert [len(own) for own in search("bm25", "d.txt", ["zebra", "cat"])] == [0, 1]
    with pytest.raises(UserError, match="no stemmer for the language 'xx'"):
        BM25(["a"], "xx")


def test_hybrid_scores_are_the_mean_of_both_scaled_scores(search, tmp_path):
    write_files(tmp_path, {"d.txt": "\n".join(phrases(9))})
    queries, wanted = ["cat mat", "zebra"], [dict.fromkeys(map(str, range(1, 10)), 0) for _ in "ab"]
    for source in MODEL, "bm25":
        for total, hits in zip(wanted, search(source, "d.txt", queries), strict=True):
            scores = np.array([hit["score"] for hit in hits])
            for hit in hits:
                total[hit["id"]] += (hit["score"] - scores.min()) / np.ptp(scores) / 2
    for total, hits in zip(wanted, search(MODEL, "d.txt", queries, "--hybrid"), strict=True):
        assert {hit["id"]: hit["score"] for hit in hits} == pytest.approx(total, abs=1e-3)


def test_an_outputs_format_follows_its_name(search, tmp_path):
    write_files(tmp_path, {"d.txt": "cat\ndog"})
    (wanted, _) = search("bm25", "d.txt", ["dog", "zebra"])
    for name in "out.csv", "out.json":
        search("bm25", "d.txt", ["dog", "zebra"], f"--output={name}")
    assert json.loads((tmp_path / "out.json").read_text())[0]["results"] == wanted
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [(x["query"], x["rank"], x["text"]) for x in rows] == [
        ("dog", "1", "dog"),
        ("zebra", "", ""),
    ]
    assert cli.main(["search", "bm25", "d.txt", "q.txt", "--output=out.xml"]) == 1


def test_embed_writes_an_array_and_takes_a_prompt(bert, tmp_path):
    write_files(tmp_path, {"t.txt": "\ncat\n\ndog\n\n"})
    arguments = [
        "embed",
        str(MODEL),
        f"{tmp_path}/t.txt",
        "--prompt=the ",
        f"--output={tmp_path}/e.npy",
    ]
    assert cli.main(arguments) == 0
    found = np.load(tmp_path / "e.npy")
    np.testing.assert_allclose(found[1::2], bert.embed(["the cat", "the dog"]), atol=1e-5)
    assert found.shape == (5, 16) and not found[::2].any()


def test_a_well_known_model_gets_its_prompts_and_a_flag_replaces_them(
    search, bert, tmp_path, messages
):
    e5 = shutil.copytree(MODEL, tmp_path / "e5-small-v2")
    write_files(tmp_path, {"d.txt": "dog"})
    for flags, texts in (
        ([], ["query: cat", "passage: dog"]),
        (["--query-prompt="], ["cat", "passage: dog"]),
    ):
        (hit,) = search(e5, "d.txt", ["cat"], *flags)[0]
        assert hit["score"] == pytest.approx(
            1 - cdist(*bert.embed(texts)[:, None], "cosine").item(), abs=1e-5
        )
    assert "stores no prompts" in messages.text
    bert_jax.export(e5, tmp_path / "other")
    np.testing.assert_allclose(
        bert_jax.load(tmp_path / "other").embed(["cat"], prompt="query"),
        bert.embed(["query: cat"]),
        atol=1e-5,
    )
    np.testing.assert_allclose(bert_jax.load(e5).embed(["cat"]), bert.embed(["cat"]), atol=1e-5)


def test_only_new_and_changed_documents_are_embedded_again(bert, embedded, tmp_path):
    queries, documents, saved = phrases(3, 1), [*phrases(8), ". ".join(phrases(30))], tmp_path / "v"
    assert bert.search(queries, documents, vectors=saved) == bert.search(queries, documents)
    documents = ["a new one", *documents[:1:-1], "a changed one"]
    del embedded[:]
    found = bert.search(queries, documents, 3, vectors=saved)
    assert embedded == ["a new one", "a changed one"]
    wanted = bert.search(queries, documents, 3)
    assert [[x.text for x in own] for own in found] == [[x.text for x in own] for own in wanted]
    del embedded[:]
    before = os.stat(saved / "vectors.npy").st_ino
    assert bert.search(queries, documents, 3, vectors=saved) == found
    assert not embedded and os.stat(saved / "vectors.npy").st_ino == before
    assert (bert.search([], documents), bert.search(queries, [])) == ([], [[], [], []])


@pytest.mark.parametrize("damage", ["zeros", "order", "short", "passages.npy", "vectors.json"])
def test_damaged_vectors_are_made_again(damage, bert, tmp_path):
    wanted = bert.search(["a cat"], phrases(9), vectors=tmp_path)
    file = tmp_path / "vectors.npy"
    if damage == "order":
        np.save(file, np.load(file)[::-1])
    elif damage in ("zeros", "short"):
        file.write_bytes(file.read_bytes()[:-99] + bytes(99 * (damage == "zeros")))
    else:
        (tmp_path / damage).unlink()
    (found,) = bert.search(["a cat"], phrases(9), vectors=tmp_path)
    assert [x.index for x in found] == [x.index for x in wanted[0]]
    np.testing.assert_allclose(np.load(file), bert.embed(phrases(9)), atol=1e-5)


def test_saved_vectors_belong_to_one_model_and_are_not_thrown_away(bert, tmp_path, monkeypatch):
    saved, model = tmp_path / "v", shutil.copytree(MODEL, tmp_path / "model")
    bert.search(["a"], phrases(9), vectors=saved)
    with pytest.raises(UserError, match="saved by another model, .*pretraining"):
        bert_jax.load(REFERENCE / "tagger").search(["a"], phrases(9), vectors=saved)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_attention_heads": 1}))
    with pytest.raises(UserError, match="had another config"):
        bert_jax.load(model).search(["a"], phrases(9), vectors=saved)
    monkeypatch.setattr(vectors, "_MOST_TO_LOSE", 3)
    with pytest.raises(UserError, match="8 of the 9 vectors .* would be lost"):
        bert.search(["a"], phrases(1), vectors=saved)


def test_a_huge_line_is_not_tokenized_whole(bert, monkeypatch):
    text, sizes = "the cat sat " * 10**5 + "a dog", []
    wanted = bert.tokenizer.piece_ids([text])[0]
    piece_ids = bert.tokenizer.piece_ids
    monkeypatch.setattr(
        bert.tokenizer, "piece_ids", lambda x: sizes.extend(map(len, x)) or piece_ids(x)
    )
    (found,) = bert.tokenizer.outer_ids([text], 500)
    assert (found[:500], found[-500:]) == (wanted[:500], wanted[-500:]) and sum(sizes) < len(
        text
    ) / 5
