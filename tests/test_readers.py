import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import configure

from bert_jax import UserError, paths
from bert_jax.config import checked
from bert_jax.io import labels, numbers
from bert_jax.io.columns import ColumnSpec, read_labelled_table
from bert_jax.io.datasets.choices import read_choices
from bert_jax.io.datasets.conll import read_conll
from bert_jax.io.datasets.squad import read_questions
from bert_jax.io.rows import Row
from bert_jax.io.tables import File
from bert_jax.tasks import glue

ROWS = [['He said "no", twice', "bad"], ["Très bien; merci", "good"], ['"Fine', "good"]]


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def save(content, name="data"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return File(paths.absolute(folder / name))

    return save


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def fields(rows):
    return [row.fields for row in rows]


def read_table(file, *wanted):
    return read_labelled_table(file, ColumnSpec(*wanted))[0]


def labelled(*values):
    return [Row("file", line, ["text", value]) for line, value in enumerate(values, 2)]


TABLE = [["text", "label"], *ROWS]


@pytest.mark.parametrize(
    "content",
    [
        written(TABLE),
        written(TABLE, delimiter=";").encode("utf-8-sig"),
        written(TABLE, delimiter="\t").encode("utf-16"),
        written(TABLE, delimiter="|", quoting=csv.QUOTE_ALL),
        "\ufeff" + "\r\n".join(map("\t".join, TABLE)) + "\r\n\t\r\n\r\n",
        written([["text", "label", ""], *([*row, i] for i, row in enumerate(ROWS))]),
        written([["Sentiment", ""], [], [" Text ", "LABEL", ""], ["", ""], *ROWS]),
        written(
            [["", "sentiment", "what they wrote"], *([i, y, x] for i, (x, y) in enumerate(ROWS))]
        ),
        "".join(json.dumps({"Label": y, "text": x, "more": None}) + "\n\n" for x, y in ROWS),
    ],
    ids=[
        "csv",
        "semicolons",
        "tsv",
        "bars",
        "bare quotes",
        "unnamed last",
        "title",
        "other names",
        "jsonl",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(save, content):
    assert fields(read_table(save(content), "", "", "")) == ROWS


CELL = st.text(st.sampled_from('ab",;| \né'), min_size=1, max_size=8).map(str.strip).filter(bool)


@given(
    st.lists(st.lists(CELL, min_size=2, max_size=2), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_wrote_comes_back(save, rows, delimiter):
    file = save(written([["text", "label"], *rows], delimiter=delimiter))
    assert fields(read_table(file, "", "", "")) == rows


def test_columns_by_name_by_number_and_in_pairs(save):
    file = save("id,premise,hypothesis,note,label\n1,a,b,c,d\n")
    assert fields(read_table(file, "", "", "")) == [["a", "b", "d"]]
    assert fields(read_table(file, "", "", None)) == [["a", "b"]]
    assert fields(read_table(file, "Note", "", "id")) == [["c", "1"]]
    assert fields(read_table(save("x,a\ny,b\n"), "2", "", "1")) == [["a", "x"], ["b", "y"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,b\nc\n", "line 3: has 1 fields"),
        ('text,label\n"a\nb",c\nd,e,f\n', "line 4: has 3 fields"),
        ('text,label\na,b\n"c,d\ne,f\n', "line 3: .*quotation marks"),
        ('text\tlabel\n"a\tb\nshort\nc"\td\n', "line 3: has 1 fields"),
        ("text,label\n", "no rows"),
        ("\n", "is empty"),
        ("nice film,good\ndull film,bad\n", "no header.*data.text"),
        ("msg,kind\nhello,greeting\nwhy,question\nbye,end\n", "no header"),
        ("nice,n\nfine,y\ndull,n\n", "no header"),
        ("text,score,rating\na,1,2\n", "no header with one clear"),
        ('{"text": "a", "label": 1}\n{"text": "b"}\n', "line 2: has no text or number for label"),
        ('{"text": "a", "label": 1}\n' + "[" * 100_000, "line 2: is not a JSON object"),
    ],
    ids=lambda value: value[:25],
)
def test_a_bad_table_is_refused_by_line(save, content, message):
    with pytest.raises(UserError, match=message):
        read_table(save(content), "", "", "")


def test_labels_are_classes_or_numbers():
    rows = labelled("Ｇood.", "good", "good", "10", "2.0", "2", "2")
    assert labels.find_classes(rows) == ("2", "10", "good")
    assert labels.class_ids(rows, {"2": 0, "10": 1, "GOOD": 2}).tolist() == [2, 2, 2, 1, 0, 0, 0]
    assert not numbers.looks_numeric(labelled("1.0", "5", "3"), "y")
    assert numbers.looks_numeric(labelled("1,5", "2", "n/a"), "y")
    assert numbers.numbers(labelled("1,5", "-2", "3,125")).tolist() == [1.5, -2, 3.125]
    for values, message in (("7", "1,200"), "line 3: the comma"), (("1.5", "nan"), "line 3: 'nan'"):
        with pytest.raises(UserError, match=message):
            numbers.numbers(labelled(*values))
    with pytest.raises(UserError, match="line 3: the label 'b' is unknown"):
        labels.class_ids(labelled("a", "b"), {"a": 0})


def test_glue_files_with_bare_quotes_or_no_header(save):
    def dev(task, content):
        return fields(
            glue.read_splits(
                configure(f"glue:{task}", {"mode": "eval", "data.dev": save(content)})
            )["dev"]
        )

    mrpc = '\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t1\t2\ta\t" b\n0\t3\t4\tc "\td\n\n'
    assert dev("mrpc", mrpc) == [["a", '" b', "1"], ['c "', "d", "0"]]
    assert dev("cola", "x\t1\t\tFine.\nx\t0\t*\tFine not.\n") == [
        ["Fine.", "1"],
        ["Fine not.", "0"],
    ]
    with pytest.raises(UserError, match="no header with 'sentence', 'label'"):
        dev("sst2", mrpc)


@pytest.mark.parametrize(
    ("task", "folder", "counts"),
    [
        ("cola", "glue", {"train": 8551, "dev": 1043, "test": 1063}),
        ("sst2", "glue", {"train": 67349, "dev": 872, "test": 1821}),
        ("mrpc", "glue", {"train": 3668, "dev": 408, "test": 1725}),
        ("stsb", "glue", {"train": 5749, "dev": 1500, "test": 1379}),
        ("rte", "glue", {"train": 2490, "dev": 277, "test": 3000}),
        ("wnli", "glue", {"train": 635, "dev": 71, "test": 146}),
        ("qnli", "glue", {"dev": 5463, "test": 5463}),
        ("mnli", "glue_rebuilt", {"train": 9999, "dev": 9815}),
        ("qqp", "glue_rebuilt", {"train": 8999, "dev": 1000}),
    ],
)
def test_glue_has_the_official_row_counts_and_its_texts_whole(real_data, task, folder, counts):
    for split, count in counts.items():
        mode = {"train": "train", "dev": "eval", "test": "predict"}[split]
        rows = glue.read_splits(
            configure(f"glue:{task}", {"mode": mode, "data.dir": real_data / folder})
        )[split]
        assert len(rows) == count
        # QQP alone was written with CSV's quoting.
        with open(rows[0].origin, encoding="utf-8-sig", newline="") as file:
            quoting = csv.QUOTE_MINIMAL if task == "qqp" else csv.QUOTE_NONE
            lines = list(csv.reader(file, delimiter="\t", quoting=quoting))
        assert all(set(r.fields) <= set(map(str.strip, lines[r.line - 1])) for r in rows)


def test_the_other_real_files_have_their_row_counts(real_data):
    def files(name):
        return list(map(File, paths.find_files(real_data / name)))

    for name, count in ("dev-v1.1", 10570), ("dev-v2.0-rebuilt", 11873), ("train-v1.1-part", 11877):
        assert len(read_questions(files(f"squad/{name}.json"))) == count
    for name, count in ("val-head.csv", 11), ("val-500.jsonl", 500), ("codah_full_data.tsv", 2776):
        assert len(read_choices(files(f"swag/{name}")[0], labelled=True)) == count
    for name, counts in (
        ("wikigold/*.txt", (145, 1696)),
        ("*/*train*", (3394, 3394)),
        ("*/*dev*", (1009, 1009)),
    ):
        documents = read_conll(*files(f"ner/{name}"), 0)
        assert (len(documents), sum(map(len, documents))) == counts
    for task, name, count in ("mnli", "MNLI_train_48rows", 48), ("qqp", "QQP_train_32rows", 32):
        config = configure(f"glue:{task}", {"data.train": real_data / f"formats/glue/{name}.tsv"})
        assert len(glue.read_splits(checked(config))["train"]) == count


def test_four_way_choices_in_three_layouts(save):
    official = (
        ",startphrase,sent1,sent2,ending0,ending1,ending2,ending3,label\n0,S. He,S.,He,a,b,c,d,2\n"
    )
    assert fields(read_choices(save(official), True)) == [
        ["S.", "He a", "He b", "He c", "He d", "2"]
    ]
    for other in (
        '{"startphrase": "S", "answer": 2, "choices": ["a", "b", "c", "d"]}',
        "o\tS\ta\tb\tc\td\t2",
    ):
        assert fields(read_choices(save(other), True)) == [["S", "a", "b", "c", "d", "2"]]
    five = '{"startphrase": "S", "answer": 2, "choices": ["a", "b", "c", "d", "e"]}'
    with pytest.raises(UserError, match="line 2: has 5 choices"):
        read_choices(save(five.replace(', "e"', "") + "\n" + five), True)


def test_conll_documents_sentences_and_columns(save):
    def read(content, column=0):
        return [[fields(sentence) for sentence in d] for d in read_conll(save(content), column)]

    marked = "-DOCSTART- -X- O\n\nAl NNP I-PER\n# SYM O\n\nran VBD O\n-DOCSTART- -X- O\n\nUp RB O"
    assert read(marked) == [[[["Al", "I-PER"], ["#", "O"]], [["ran", "O"]]], [[["Up", "O"]]]]
    assert read(marked, 2)[1] == [[["Up", "RB"]]]
    assert read("New York\tB-LOC\r\n\t\r\n#\tO\r\n") == [[[["New York", "B-LOC"]]], [[["#", "O"]]]]
    assert read("just\nwords\n", None) == [[[["just"], ["words"]]]]
    rest = "\t_" * 6
    universal = f"# text = du\n1-2\tdu\t_\t_{rest}\n1\tde\tde\tADP{rest}\n2\tle\tle\tDET{rest}\n"
    assert read(universal) == [[[["de", "ADP"], ["le", "DET"]]]]
    with pytest.raises(UserError, match="line 2: has 1 column"):
        read("a O\nb\nc O\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"data": [,]}', "line 2: is not JSON"),
        (
            '{"data": [{"paragraphs": [{"qas": [{"id": 1}]}]}]}',
            "article 1, paragraph 1 lacks 'context'",
        ),
        (
            '{"data": [{"paragraphs": [{"context": "c", "qas": [{"id": 7, "question": " "}]}]}]}',
            "question 7",
        ),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_squad_file_is_refused_by_place(save, content, message):
    with pytest.raises(UserError, match=message):
        read_questions([save(content)])


def test_a_header_is_never_an_example(save):
    with pytest.raises(UserError, match="line 1: is a header"):
        read_table(save("Text,Label\na,b\n"), "1", "", "2")
    with pytest.raises(UserError, match="no header with startphrase"):
        read_choices(save("q,w,x,y,z,answer\nS,a,b,c,d,2\n"), labelled=False)


def test_a_quoted_line_end_in_a_single_column(save):
    assert fields(read_table(save('text\n"a\nb"\nc\n'), "", "", None)) == [["a\nb"], ["c"]]


def test_many_consecutive_whole_numbers_are_ambiguous():
    with pytest.raises(UserError, match="Set data.target"):
        numbers.looks_numeric(labelled(*map(str, range(77))), "y")


def test_a_choice_keeps_its_passage_and_its_question(save):
    file = save("context,question,A,B,C,D,answer\nP,Q,a,b,c,d,C\n")
    assert fields(read_choices(file, True)) == [["P", "Q a", "Q b", "Q c", "Q d", "C"]]


@pytest.mark.parametrize(
    ("content", "column"),
    [("#\turl\n1\tAl\tB-PER\tO\n2\tran\tO\tO\n", 3), ("B-PER Al\nO ran\n", 0)],
)
def test_conll_words_that_are_not_in_the_first_column(save, content, column):
    [[sentence]] = read_conll(save(content), column)
    assert fields(sentence) == [["Al", "B-PER"], ["ran", "O"]]
