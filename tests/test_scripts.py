"""Corpora and vocabularies in other languages."""

import collections

import pytest

from bert_jax import paths
from bert_jax.cli import main
from bert_jax.corpus.cleaning import clean_text, pieces
from bert_jax.corpus.documents import read_documents
from bert_jax.corpus.prepare import prepare
from bert_jax.corpus.recipe import Recipe
from bert_jax.corpus.text_layouts import RawDocument, Reading
from bert_jax.data.masking import Masking
from bert_jax.storage.locations import open_tokenizer
from bert_jax.text import writing_systems
from bert_jax.text.learn import learn_wordpiece
from bert_jax.text.wordpiece import SPECIAL_TOKENS, WordPiece


@pytest.mark.parametrize(
    ("language", "markup", "shown"),
    [
        ("zh", "这是-{zh-hans:软件;zh-hant:軟體;}-和-{Green River}-。", "这是软件和Green River。"),
        (
            "zh-hant",
            "-{H|zh-cn:甲;zh-tw:乙}-这是-{A|zh-hans:软件; zh-hant:[[軟體]]}-。",
            "这是軟體。",
        ),
        ("sr", "Град -{New York: [[NY]]}- је велики.", "Град New York: NY је велики."),
        (
            "ja",
            "<ruby>東京<rt>とうきょう</rt></ruby>（{{IPA|x}}、）は{{仮リンク|都|en|X}}だ。__目次__",
            "東京は都だ。",
        ),
        (
            "fr",
            "Né le {{date|2|mai|1900}}, il a {{formatnum:1200}} vaches.",
            "Né le 2 mai 1900, il a 1200 vaches.",
        ),
        ("de", "Das ist so. __KEIN_INHALTSVERZEICHNIS__", "Das ist so."),
        ("hi", "यह " * 100 + "है।\nयह नदी है।", "यह " * 100 + "है।यह नदी है।"),
    ],
    ids=lambda value: value[:7],
)
def test_a_wikis_own_markup_gives_what_its_reader_sees(language, markup, shown):
    text = clean_text(RawDocument("markup", markup), language, collections.Counter())
    assert "".join(piece.text for piece in pieces(text, "markup", language)) == shown


def test_a_dump_names_its_own_namespaces(tmp_path):
    spaces = '<namespace key="14">Kategorie</namespace><namespace key="6">Datei</namespace>'
    text = "Ein [[Fluss|Bach]] fließt.[[kategorie:Fluss|Aach]][[Datei:A.xcf|mini|Bild]]"
    page = f"<page><ns>0</ns><revision><text>{text}</text></revision></page>"
    dump = f"<mediawiki><siteinfo><namespaces>{spaces}</namespaces></siteinfo>{page}</mediawiki>"
    (tmp_path / "dump.xml").write_text(dump)
    assert list(read_documents([tmp_path / "dump.xml"])) == [["Ein Bach fließt."]]


def test_wrapped_chinese_in_a_named_encoding_gains_no_spaces(tmp_path):
    text = "图书馆在河边的花园里" * 12 + "。"
    (tmp_path / "a").write_text("\n".join(text[i : i + 27] for i in range(0, len(text), 27)), "gbk")
    assert list(read_documents([tmp_path / "a"], None, Reading(encoding="gbk"))) == [[text]]


@pytest.mark.parametrize("text", ["कल कुल फल फूल पल पुल", "ไม่ ไม้ ไม", "かき がき かぎ", "ma mà mả mạ"])
def test_marks_that_spell_a_word_stay_in_a_learnt_vocabulary(tmp_path, text):
    (tmp_path / "a").write_text(f"{text}\n" * 5)
    size = 5 + 2 * len(set(text) - {" "})
    assert main(["vocab", str(tmp_path / "a"), f"--size={size}", f"--output={tmp_path}/v"]) == 0
    ids = open_tokenizer(tmp_path / "v").piece_ids(text.split())
    assert len(set(map(tuple, ids))) == len(ids)


def test_accents_still_go_and_a_long_phrase_counts_whole():
    assert learn_wordpiece(["Café cafe"], 13).tokenize("É").tokens[1] == "e"
    assert "##ข" in learn_wordpiece(["ก" * 60 + "ข"], 9).vocab


@pytest.mark.parametrize(
    ("text", "whole_word", "warning"),
    [
        ("图书馆 朋友 。", True, "take single Chinese characters for a word"),
        ("कुल फूल ।", False, "strips accents"),
        ("กข" * 150 + " ก", False, "without a space became [UNK]"),
    ],
    ids=["words", "marks", "runs"],
)
def test_prepare_says_what_the_vocabulary_cannot_do(tmp_path, messages, text, whole_word, warning):
    tokenizer = WordPiece([*SPECIAL_TOKENS, *sorted(set(text) - {" "})], True)
    (tmp_path / "a").write_text("\n\n".join(f"{text} {i}" for i in range(5)))
    recipe = Recipe((16,), 1, 0, nsp=False, masking=Masking(whole_word=whole_word))
    summary = prepare([tmp_path / "a"], tokenizer, paths.absolute(tmp_path / "out"), recipe)
    assert warning in messages.text
    assert summary.get(writing_systems.STRIPPED, 0) == 10 * ("accents" in warning)
