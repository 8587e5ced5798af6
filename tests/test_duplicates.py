"""Near-duplicates, repeated lines and the built-in corpus steps, against exact computations."""

import gzip
import itertools
import json
import random
import re
import shutil
import unicodedata

import numpy as np
import pytest
from support import WORDS, all_rows

from bert_jax import UserError, paths
from bert_jax.cli import main
from bert_jax.corpus import budget, duplicates, filters, sifting
from bert_jax.corpus.prepare import prepare
from bert_jax.corpus.recipe import Recipe
from bert_jax.corpus.steps import Document, through
from bert_jax.corpus.text_layouts import Reading
from bert_jax.data import manifest, masking
from bert_jax.text.learn_bytes import learn_byte_bpe

PLAIN = {"max_lengths": (64,), "dupe_factor": 1, "nsp": False, "held_out": 0}
LETTERS = {
    "Chinese": [chr(x) for x in range(0x4E00, 0x4E00 + 300)],
    "Thai": [chr(x) for x in (*range(0x0E01, 0x0E2F), 0x0E34, 0x0E35, 0x0E48, 0x0E49)],
    "Hindi": [chr(0x0915 + i) + sign + " " * (i % 2) for i in range(6) for sign in "ािीुूेो"],
    "English": [f"{word} " for word in WORDS],
}


def text(rng, words=200):
    return " ".join(rng.choices(WORDS, k=words))


def edited(original, rng, changes=2):
    words = original.split(" ")
    for _ in range(changes):
        words[rng.randrange(len(words))] = rng.choice(WORDS)
    return " ".join(words)


def write(file, texts, **columns):
    rows = ({"text": x, **{k: v[i] for k, v in columns.items()}} for i, x in enumerate(texts))
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return file


def examples(folder, tokenizer, split="train"):
    records = manifest.read_manifest(paths.absolute(folder), tokenizer)
    rows = masking.unmask(all_rows(getattr(records, split)[0]))
    return [
        ids[segments == slot][1:-1].tolist()
        for ids, segments in zip(rows["token_ids"], rows["segment_ids"], strict=True)
        for slot in range(1, segments.max() + 1)
    ]


def copies(texts):
    signatures = duplicates.signatures(texts)
    keys = duplicates.bands(signatures)
    owners = np.repeat(np.arange(len(texts)), keys.shape[1])
    found = duplicates.later_copies(keys.ravel(), owners, lambda at: signatures[owners[at]])
    return set(owners[found].tolist())


def five_grams(text):
    words = re.findall(r"\w+", text.lower())
    return {tuple(words[i : i + 5]) for i in range(max(len(words) - 4, 1))}


@pytest.mark.parametrize("script", LETTERS)
def test_a_copy_with_small_changes_is_found_in_any_script_and_no_other_text(script):
    rng = random.Random(0)
    originals = [rng.choices(LETTERS[script], k=1200) for _ in range(40)]
    changed = [[*x[7:600], *rng.choices(LETTERS[script], k=9), "!\n", *x[600:]] for x in originals]
    halves = [x[:450] + rng.choices(LETTERS[script], k=750) for x in originals]
    texts = ["".join(x) for x in (*originals, *halves)]
    texts += [unicodedata.normalize("NFD", "".join(x)).upper() for x in changed]
    assert copies(texts) == set(range(80, 120))


def test_texts_that_differ_only_in_vowel_signs_or_have_no_word_are_not_copies():
    hindi = "".join(random.Random(0).choices(LETTERS["Hindi"], k=500))
    other = hindi.translate(str.maketrans("ािीुूेो", "िीुूेोा"))
    assert copies([hindi, other, "!!!", "???", "a b", "b a", "A, b."]) == {6}


def test_three_extractors_of_the_same_articles(real_data):
    with gzip.open(real_data / "web/articles_three_ways.jsonl.gz", "rt") as file:
        texts = [json.loads(line)["text"] for line in file]
    grams, lost = list(map(five_grams, texts)), copies(texts)
    alike, nearest = [], dict.fromkeys(lost, 0.0)
    for a, b in itertools.combinations(range(len(texts)), 2):
        shared = len(grams[a] & grams[b])
        similarity = shared / (len(grams[a]) + len(grams[b]) - shared)
        alike += [b in lost or a in lost] * (similarity >= 0.9)
        if b in lost:
            nearest[b] = max(nearest[b], similarity)
    print(f"{sum(alike)} of {len(alike)} pairs; the least alike: {min(nearest.values()):.2f}")
    assert len(alike) > 380 and np.mean(alike) >= 0.98 and min(nearest.values()) >= 0.4


@pytest.mark.parametrize("dedup", [True, False])
def test_training_has_nothing_of_a_held_out_document(dedup, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(sifting, "_ENTRIES_IN_MEMORY", 500)
    rng = random.Random(0)
    originals = [text(rng) for _ in range(60)]
    inputs = [write(tmp_path / "a.jsonl", originals)]
    inputs += [write(tmp_path / "b.jsonl", [edited(x, rng) for x in originals] + originals[:3])]
    recipe = Recipe(**PLAIN | {"held_out": 0.1, "dedup": dedup})
    summary = prepare(inputs, tokenizer, tmp_path / "out", recipe)
    held, trained = (
        {
            tuple(ids[i : i + 30])
            for ids in examples(tmp_path / "out", tokenizer, split)
            for i in range(len(ids) - 29)
        }
        for split in ("dev", "train")
    )
    assert held and not held & trained
    first, second = json.loads((tmp_path / "out/manifest.json").read_text())["report"]
    assert summary["dropped: duplicate documents or parts"] == 3
    assert (first["documents"], second["documents"]) == (60, 0 if dedup else 60)
    assert bool(summary.get("dropped: documents that are like a held-out one")) != dedup


@pytest.mark.slow
def test_beam_drops_the_same(tokenizer, tmp_path):
    beam = pytest.importorskip("bert_jax.corpus.beam")
    rng = random.Random(0)
    originals = [f"{text(rng)}\nhome and log" for _ in range(40)]
    far = [" ".join(x.split(" ")[:145]) + " " + text(rng, 55) for x in originals]
    inputs = [write(tmp_path / "a.jsonl", originals + [edited(x, rng) for x in originals[:9]])]
    inputs += [write(tmp_path / "b.jsonl", originals[:3] + far)]
    recipe = Recipe(**PLAIN | {"held_out": 0.1})
    summary = prepare(inputs, tokenizer, tmp_path / "here", recipe)
    assert sum(name.startswith("dropped") for name in summary) == 4
    beam.prepare(inputs, tokenizer, tmp_path / "there", recipe, ["--runner=FnApiRunner"])
    here, there = (
        {x.name: x.read_bytes() for x in (tmp_path / n).glob("*")} for n in ("here", "there")
    )
    assert here == there


def test_a_menu_goes_and_newlines_are_trained(tmp_path, capsys):
    rng = random.Random(0)
    bodies = [f'{text(rng, 9)}. {text(rng, 5)}\n"Yes."\n\n{text(rng, 6)}' for _ in range(25)]
    file = write(tmp_path / "a.jsonl", [f"{x}\nHome | Log in" for x in bodies] + [bodies[0]] * 30)
    tokenizer = learn_byte_bpe([bodies], lambda *_: 1, 280, lowercase=False)
    assert tokenizer.has_newlines
    prepare([file], tokenizer, tmp_path / "out", Recipe(**PLAIN | {"max_lengths": (128,)}))
    assert sorted(examples(tmp_path / "out", tokenizer)) == sorted(tokenizer.piece_ids(bodies))
    assert main(["show", str(tmp_path / "out"), "--budget=1e6"]) == 0
    shown = capsys.readouterr().out
    assert "dropped: lines that many documents have\n      'Home | Log in'" in shown
    assert "tokens for each word" in shown and "A budget of 1,000,000 tokens reads" in shown


def test_short_lines_without_a_blank_one_are_not_taken_for_one_document(tokenizer, tmp_path):
    rng = random.Random(0)
    (file := tmp_path / "a.txt").write_text(
        "".join(f"{text(rng, rng.randint(3, 30))}\n" for _ in range(200))
    )
    with pytest.raises(UserError, match="one document or many.*--document line"):
        prepare([file], tokenizer, tmp_path / "out", Recipe(**PLAIN))
    recipe = Recipe(**PLAIN, reading=Reading(document="line"))
    assert prepare([file], tokenizer, tmp_path / "out", recipe)["documents"] == 200


@pytest.mark.parametrize(
    ("condition", "columns", "is_kept"),
    [
        ("score>=0.9", {"Score": 0.9}, True),
        ("score > 9", {"score": "10"}, True),
        ("score>=0.9", {"metadata": {"score": 0.5}}, False),
        ("score<1", {"score": None}, False),
        ("about.language==de", {"about": {"language": "de"}}, True),
        ("language!='de'", {"language": "de"}, False),
        ("date>=2020-01-01", {"date": "2021-05-01T00:00"}, True),
        ("good=true", {"good": False}, False),
        ("score>=0.9", {"other": 1}, "needs the column score.*has the columns other"),
        ("score>=0,9", {"score": 1.0}, "cannot compare"),
        ("score>=1", {"score": "high"}, "cannot compare"),
        ("score", {}, "quotation marks"),
    ],
)
def test_keep(condition, columns, is_kept):
    if isinstance(is_kept, str):
        with pytest.raises(UserError, match=is_kept):
            through([filters.keep(condition)], Document("a", columns))
    else:
        assert bool(through([filters.keep(condition)], Document("a", columns))[0]) == is_kept


def test_block_urls(tmp_path):
    lines = "\ufeffBad.com # Why.\r\n\r\nhttps://www.big.org/forum/\r\n*.spam.net\r\nbücher.example"
    (file := tmp_path / "sites.txt").write_text(lines, newline="")
    step = filters.block_urls(str(file))
    blocked = ["http://bad.com", "https://a.b.BAD.com:8080/x?y", "big.org/forum/1", "//x.spam.net"]
    blocked += ["http://xn--bcher-kva.example/"]
    kept = [
        "http://notbad.com",
        "http://bad.com.org",
        "http://big.org/forums",
        "http://a.org/bad.com",
        None,
    ]
    found = [bool(through([step], Document("a", {"url": url}))[0]) for url in blocked + kept]
    assert found == [False] * len(blocked) + [True] * len(kept)
    file.write_text("0.0.0.0 bad.com")
    with pytest.raises(UserError, match="line 1"):
        filters.block_urls(str(file))


def test_the_command_drops_by_column_site_and_benchmark(records, tmp_path, capsys):
    rng = random.Random(0)
    texts = [text(rng, 60) for _ in range(12)]
    columns = {"score": range(12), "url": [f"http://site{i}.org/a" for i in range(12)]}
    (tmp_path / "sites").write_text("site2.org")
    runs = [" ".join(texts[i].split()[20 : 20 + n]) for i, n in [(3, 13), (4, 9), (5, 7), (6, 13)]]
    (tmp_path / "dev.tsv").write_text(f'a\tb\nZ {runs[0].upper()}, z\t"{runs[1]}\n{runs[2]}\tc\n')
    (tmp_path / "dev.json").write_text(json.dumps({"data": [{"qas": [{"question": runs[3]}]}]}))
    flags = ["--keep=score>=2", f"--block-urls={tmp_path}/sites", f"--exclude={tmp_path}/dev.*"]
    flags += ["--no-nsp", f"--vocab={records}", f"--output={tmp_path}/out"]
    assert main(["prepare", str(write(tmp_path / "a.jsonl", texts, **columns)), *flags]) == 0
    (report,) = json.loads((tmp_path / "out/manifest.json").read_text())["report"]
    counts = {
        why.removeprefix("documents, by "): x["count"] for why, x in report["dropped"].items()
    }
    assert counts == {"--keep score>=2": 2, "--block-urls": 1, "--exclude": 3}
    assert repr(texts[2][:80]) in capsys.readouterr().out


def test_too_little_disk_is_said_before_any_work(corpus, tokenizer, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(budget.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="GB of scratch space.*--tokens"):
        prepare([corpus], tokenizer, tmp_path / "out")


@pytest.mark.parametrize("long_documents", [0, 6])
def test_long_rows_get_the_long_documents_or_a_warning(
    long_documents, tokenizer, tmp_path, messages
):
    rng = random.Random(0)
    texts = [text(rng, 60) for _ in range(600)] + [text(rng, 2500) for _ in range(long_documents)]
    recipe = Recipe(**PLAIN | {"max_lengths": (64, 2048), "length_shares": (5, 1)})
    prepare([write(tmp_path / "a.jsonl", texts)], tokenizer, tmp_path / "out", recipe)
    split = manifest.read_manifest(paths.absolute(tmp_path / "out"), tokenizer).train[1]
    rows = all_rows(split)
    assert (np.mean(rows["positions"][rows["segment_ids"] > 0] >= 1024) > 0.3) == bool(
        long_documents
    )
    assert split.reach == (2048 if long_documents else 512)
    assert ("only the first 512 positions" in messages.text) != bool(long_documents)
