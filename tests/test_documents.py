"""From the files that people have to clean documents."""

import bz2
import collections
import gzip
import io
import json
import re
import tarfile
import textwrap
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from bert_jax import UserError, paths
from bert_jax.corpus.cleaning import MAX_SENTENCE_CHARACTERS
from bert_jax.corpus.documents import read_documents
from bert_jax.corpus.prepare import prepare
from bert_jax.corpus.text_layouts import Reading
from bert_jax.io.datasets.tfds import tensorflow_datasets
from bert_jax.runtime.process import tensorflow
from bert_jax.textfiles import zstd

DOCUMENTS = [
    [f"Mr. Müller wrote the note number {i} of book {d} on a long and rainy day." for i in range(6)]
    for d in range(3)
]
BY_LINE = "\n\n".join(map("\n".join, DOCUMENTS)) + "\n"
WRAPPED = "\n\n".join(textwrap.fill(" ".join(document), 62) for document in DOCUMENTS)
PROSE = [" ".join(document) for document in DOCUMENTS]
ONE_BOOK = [sum(DOCUMENTS, [])]


def tarred(contents):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for number, content in enumerate(contents):
            member = tarfile.TarInfo(f"./books/{number}.txt")
            member.size = len(content.encode())
            archive.addfile(member, io.BytesIO(content.encode()))
    return buffer.getvalue()


def zipped(contents):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("__MACOSX/._0.txt", b"\0")
        for number, content in enumerate(contents):
            archive.writestr(f"{number}.txt", content)
    return buffer.getvalue()


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def dump(*pages):
    space = "http://www.mediawiki.org/xml/export-0.11/"
    return f'<mediawiki xmlns="{space}">{"".join(pages)}</mediawiki>'


def page(text, ns=0, more=""):
    escaped = text.replace("&", "&amp;").replace("<", "&lt;")
    return f"<page><ns>{ns}</ns>{more}<revision><text>{escaped}</text></revision></page>"


def documents_of(tmp_path, content, counts=None, **reading):
    (tmp_path / "text").write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_documents(paths.find_files(tmp_path / "text"), counts, Reading(**reading)))


@pytest.mark.parametrize(
    ("content", "documents"),
    [
        (BY_LINE, DOCUMENTS),
        ("\ufeff\n" + BY_LINE.replace("\n", " \r\n"), DOCUMENTS),
        (BY_LINE.encode("utf-16"), DOCUMENTS),
        (gzip.compress(BY_LINE.encode()), DOCUMENTS),
        (bz2.compress(BY_LINE.encode()), DOCUMENTS),
        ("".join(json.dumps({"text": " ".join(d)}) + "\n" for d in DOCUMENTS), DOCUMENTS),
        ("".join(f'<doc id="1">\nTitle\n\n{" ".join(d)}\n</doc>\n' for d in DOCUMENTS), DOCUMENTS),
        ("\n\n".join(map(" ".join, DOCUMENTS)), ONE_BOOK),
        (WRAPPED, ONE_BOOK),
        (zstd.compress(BY_LINE.encode()), DOCUMENTS),
        (gzip.compress(tarred([*PROSE, ""])), DOCUMENTS),
        (zipped(PROSE), DOCUMENTS),
        (parquet(id=[1, 2, 3, 4], Text=[*PROSE, None]), DOCUMENTS),
        (bz2.compress(dump(*map(page, PROSE)).encode()), DOCUMENTS),
        (
            "".join(
                json.dumps({"url": "?curid=1", "title": "T", "text": f"T\n\n{p}"}) + "\n"
                for p in PROSE
            ),
            DOCUMENTS,
        ),
        (json.dumps({"text": WRAPPED}), ONE_BOOK),
        ("".join(f" \n = T = \n \n = = H = = \n {p} \n" for p in PROSE), DOCUMENTS),
    ],
    ids=lambda value: "",
)
def test_layouts_and_encodings(tmp_path, content, documents):
    assert documents_of(tmp_path, content) == documents


def test_licences_titles_and_entities_are_cleaned_and_counted(tmp_path):
    counts = collections.Counter()
    mark = "*** {} OF THIS PROJECT GUTENBERG EBOOK X ***"
    book = "\n".join(
        ["\ufeffA header.", mark.format("START"), WRAPPED, mark.format("END"), "Terms."]
    )
    assert documents_of(tmp_path, book.replace("\n", "\r\n"), counts) == ONE_BOOK
    wiki = '<doc id="1">\nOnly a title\n\n</doc>\n<doc id="2">\nT\n\nQ &amp; A.\n</doc>\n'
    assert documents_of(tmp_path, wiki, counts) == [["Q & A."]]
    assert sorted(v for k, v in counts.items() if v and k.startswith("dropped")) == [1, 4]


def test_markup_leaves_the_prose_of_articles(tmp_path):
    article = """{{Infobox x\n| a = {{b}}\n}}
'''Alder''' ({{IPA|x}}) is a [[tree|plant]] of [[Alien: Covenant]].<ref>A ''note.</ref>
[[Datei:A.jpg|thumb|A [[picture]].]]
== Height ==
It is {{convert|30|m|ft}} tall &amp; [http://a.b green].<!-- Is it? -->
* A list item.
{| class="t"\n| A cell.\n|}
[[Category:Trees|A]] [[de:Erle]]"""
    counts = collections.Counter()
    pages = page(article), page("#REDIRECT", more="<redirect/>"), page("Chat.", ns=1)
    assert documents_of(tmp_path, dump(*pages), counts) == [
        ["Alder is a plant of Alien: Covenant.", "It is 30 m tall & green."]
    ]
    assert counts["dropped: redirects"] == counts["dropped: pages that are not articles"] == 1


def test_text_that_is_no_wiki_keeps_its_marks(tmp_path):
    text = "Write {{a}} &amp; <b>b</b> in x_y."
    record = json.dumps({"title": "T", "Body": f"T\n# {text}"})
    assert documents_of(tmp_path, record, text_field="body") == [["T", f"# {text}"]]


def test_text_that_is_joined_to_a_book_is_no_licence(tmp_path):
    mark = "*** {} OF THIS PROJECT GUTENBERG EBOOK X ***"
    text = "\n\n".join([mark.format("START"), WRAPPED, mark.format("END"), *["My own."] * 300])
    assert documents_of(tmp_path, text)[1].count("My own.") == 300


@pytest.mark.parametrize(
    "sentences",
    [
        ["今天的天气很好。", "我们一起去公园散步吧！", "你觉得怎么样？"],
        ["यह पहला वाक्य है।", "यह दूसरा वाक्य है।"],
        ["Это первое предложение.", "Это второе предложение."],
    ],
)
def test_other_scripts_are_split(tmp_path, sentences):
    paragraph = ("" if "。" in sentences[0] else " ").join(sentences)
    assert documents_of(tmp_path, f"{paragraph}\n" * 2) == [sentences * 2]


def test_a_document_can_be_a_line_or_a_file(tmp_path):
    assert documents_of(tmp_path, "\n".join(PROSE), document="line") == DOCUMENTS
    assert documents_of(tmp_path, BY_LINE, document="file") == ONE_BOOK
    assert documents_of(tmp_path, parquet(text=ONE_BOOK[0]), document="file") == ONE_BOOK


@pytest.mark.parametrize("wrap", [str, lambda text: json.dumps({"text": text})])
def test_one_long_line_is_cut_and_loses_nothing(tmp_path, wrap):
    words = [f"w{i}" for i in range(400_000)]
    documents = documents_of(tmp_path, wrap(" ".join(words)))
    assert max(max(map(len, document)) for document in documents) <= MAX_SENTENCE_CHARACTERS
    assert [word for d in documents for sentence in d for word in sentence.split()] == words


@pytest.mark.parametrize(
    ("name", "example"),
    [
        ("wikipedia/20230601.en", lambda p: {"title": "T", "text": p}),
        ("c4/en", lambda p: {"text": p}),
        ("wiki40b/en", lambda p: {"text": f"\n_START_ARTICLE_\nT\n_START_PARAGRAPH_\n{p}"}),
    ],
)
def test_a_beam_corpus_of_tfds_is_read_only_once_it_is_prepared(name, example, monkeypatch):
    tfds = tensorflow_datasets()
    builder = tfds.builder(name)
    with monkeypatch.context() as online:
        online.setattr(type(builder), "download_and_prepare", lambda _: pytest.fail("Downloaded."))
        online.delenv("BERT_JAX_OFFLINE")
        with pytest.raises(UserError, match=f"^{name} is not prepared.*Beam.*Set TFDS_DATA_DIR"):
            list(read_documents([f"tfds:{name}"]))
    folder, features = paths.absolute(builder.data_dir), builder.info.features
    folder.mkdir(parents=True)
    for shard, some in enumerate([PROSE[:2], PROSE[2:]]):
        file = folder / f"{builder.name}-train.tfrecord-{shard:05d}-of-00002"
        with tensorflow().io.TFRecordWriter(str(file)) as writer:
            for text in some:
                writer.write(
                    features.serialize_example(dict.fromkeys(features, "") | example(text))
                )
    builder.info.set_file_format("tfrecord")
    builder.info.set_splits(tfds.core.SplitDict([tfds.core.SplitInfo("train", [2, 1], 1)]))
    builder.info.write_to_directory(folder)
    assert list(read_documents([f"tfds:{name}:train"])) == DOCUMENTS


@pytest.mark.parametrize(
    ("path", "documents", "sentence"),
    [
        ("pretrain/wikipedia_dump", 105, "Anarchism considers the state to be undesirable,"),
        ("pretrain/wikipedia_json", 35, "Animation is more pervasive than many people realize."),
        ("pretrain/wikipedia_newer", 620, "Harrow International School Shanghai is a British"),
        ("pretrain/wikitext-2", 60, "Freak accidents destroyed much of the wood intended"),
        ("pretrain/books/1342-0.txt", 1, "It is a truth universally acknowledged, that a single"),
        ("formats/gutenberg_latin1", 1, "To Sherlock Holmes she is always THE woman."),
    ],
)
def test_real_corpora_come_out_clean(real_data, path, documents, sentence):
    counts = collections.Counter()
    reading = Reading(encoding="latin-1" if "latin1" in path else "")
    found = [s for each in read_documents([real_data / path], counts, reading) for s in each]
    assert counts["documents"] == documents
    assert any(s.startswith(sentence) for s in found)
    left = re.compile(r"\{\{|\[\[|</?\w+>|&[a-z]+;|thumb\||@-@|Project Gutenberg|\ufffd|\r")
    assert [s for s in found if left.search(s)] == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "text has no text"),
        (b"PNG\0\0", "line 1: has a NUL"),
        (BY_LINE.encode("latin-1"), "cannot be read as utf-8.*--encoding"),
        (gzip.compress(BY_LINE.encode())[:-20], "text cannot be read"),
        (BY_LINE.encode() + "Мир".encode("cp1251"), "line 21: cannot be read as utf-8.*--encoding"),
        (b'{"text": "a"}\n{"text": \n', "line 2: is not a JSON object"),
        (b'<doc id="1">\nTitle\nText', "truncated"),
        (BY_LINE.replace("\n", "\n\n").encode(), "one sentence.*meaningless"),
        (BY_LINE.replace("\n\n", "\n").encode(), "one document.*meaningless"),
        (zstd.compress(BY_LINE.encode())[:-9], "text cannot be read"),
        (tarred(PROSE)[:1024], "text cannot be read"),
        (tarred(PROSE)[:1700], "cannot be read"),
        (zipped(PROSE)[:-30], "text cannot be read"),
        (parquet(text=PROSE)[:-30], "text cannot be read"),
        (parquet(body=PROSE), r"row 1: has no .text. string among \['body'\]"),
        (b'// exported\n{"text": "a"}', "line 1: is not a JSON object"),
        (b'[\n  {"text": "a"}]', "one JSON value"),
        (b'{"text": "a"}\n{"text": 5}', "line 2: has no .text. string"),
        (dump(page("Text."))[:-20].encode(), "truncated or damaged XML"),
        (b'<?xml version="1.0"?><html/>', "no MediaWiki dump"),
        (b'<doc id="1">\nTitle\n</doc>', "No text is left.*title-only"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_is_refused_with_its_cause(tmp_path, tokenizer, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(UserError, match=message):
        prepare([tmp_path / "text"], tokenizer, tmp_path / "out")
    assert not (tmp_path / "out" / "manifest.json").exists()
