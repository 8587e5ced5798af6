"""Tables as people save them give the right examples, or a message that names the cause."""

import json
import zipfile

import numpy as np
import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DISTINCT, SMALL, build_task, configure, losses, write_table

import bert_jax
from bert_jax import UserError, paths
from bert_jax.config import Draft
from bert_jax.io import label_sets, numbers
from bert_jax.io.columns import ColumnSpec, read_labelled_table
from bert_jax.io.datasets.squad import read_questions
from bert_jax.io.rows import Row
from bert_jax.io.tables import File
from bert_jax.runner import earlier_settings
from bert_jax.storage.source import TrainingData

pytestmark = pytest.mark.usefixtures("one_device")


def saved(folder, content, name="data.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return File(paths.absolute(folder / name), **options)


def read(file, *wanted):
    return [row.fields for row in read_labelled_table(file, ColumnSpec(*wanted))[0]]


def labelled(*values):
    return [Row("file", line, ["text", value]) for line, value in enumerate(values, 2)]


def targets(folder, content, **data):
    """What training would learn from the file, in the target's own units."""
    file = saved(folder, content).path
    keys = {f"data.{key}": value for key, value in (data | {"train": file, "dev": file}).items()}
    task = build_task("classify", keys, folder)
    batch = next(task.evaluations["dev"].batches())
    filled = batch["example_weights"] > 0
    found = batch["labels"][filled][np.argsort(batch["example_ids"][filled])]
    if task.head.target == "number":
        return pytest.approx(
            found * task.head.target_spread + task.head.target_mean, rel=1e-4, abs=1e-3
        )
    if task.head.target == "labels":
        return [[x for x, flag in zip(task.head.labels, row, strict=True) if flag] for row in found]
    return [task.head.labels[i] for i in found]


def column(*values, separator=","):
    return f"text{separator}y\n" + "".join(f'a{i}{separator}"{x}"\n' for i, x in enumerate(values))


@pytest.mark.parametrize(
    ("content", "data", "right"),
    [
        (column("$0.50", "-$3.50", "($6)"), {}, [0.5, -3.5, -6]),
        (column("1,100.50", "2,107", "950"), {}, [1100.5, 2107, 950]),
        (column("1.100,50 €", "2.107 €"), {}, [1100.5, 2107]),
        (column("45%", "2.5 %"), {}, [45, 2.5]),
        (column("1 100,5", "12\u00a0000", "1'200"), {}, [1100.5, 12000, 1200]),
        (
            column("1.250", "950", separator=";"),
            {"decimal": "comma", "target": "number"},
            [1250, 950],
        ),
        (column("1.250", "3.125", "1e-2"), {}, [1.25, 3.125, 0.01]),
        (column("1", "1.00", "0", "0.00", "+1"), {}, ["1", "1", "0", "0", "1"]),
        (column("NA", "EU", "1.1", "1.10", "x"), {}, ["NA", "EU", "1.1", "1.10", "x"]),
        (column(1, 0, 1), {"label_names": "no,yes"}, ["yes", "no", "yes"]),
        (column("[a]", "[b]"), {}, ["[a]", "[b]"]),
        (column("[0, 10]", "[10, 20]"), {}, ["[0, 10]", "[10, 20]"]),
        (
            column("[0, 1, 0]", "[1, 1, 1]", "[0, 0, 0]"),
            {"label_names": "z,y,x"},
            [["y"], ["z", "y", "x"], []],
        ),
        (column("{a,b}", "('a',)", "set()"), {"target": "labels"}, [["a", "b"], ["a"], []]),
        ('text,label,"Notes\n(ours)"\na,x,\nb,y,\n', {}, ["x", "y"]),
        ("text,label\na,good\n\ufefftext,label\nc,bad\n", {}, ["good", "bad"]),
        (column("US", "us", "x"), {"label_names": "US,us,x"}, ["US", "us", "x"]),
        (column("007", "7", "x"), {"label_names": "7,x"}, ["7", "7", "x"]),
        (column("Good", "good", "good", "bad"), {}, ["good", "good", "good", "bad"]),
        (column(*[101, 125] * 2), {}, ["101", "125"] * 2),
        (column("a", "b", "a;b"), {"target": "class"}, ["a", "b", "a;b"]),
        (
            column("[np.float64(0.0), np.float64(1.0)]", "[np.True_, np.True_]"),
            {},
            [["1"], ["0", "1"]],
        ),
        (column("[np.str_('a')]", "[np.str_('b, c'), np.str_('a')]"), {}, [["a"], ["a", "b, c"]]),
        (column("array([0, 1], dtype=int32)", "[1. 0.]"), {}, [["1"], ["0"]]),
        (column("a", '{""choices"": [""a"", ""b""]}'), {}, [["a"], ["a", "b"]]),
        ("text,p,q,r\na,1,0,0\nb,0,1,0\n", {"target": "labels"}, [["p"], ["q"]]),
        ("text,label\na,1\nb,0\ntotal,1\n", {}, ["1", "0", "1"]),
        (column("['a', 'b, c']", "[]", "['a']"), {}, [["a", "b, c"], [], ["a"]]),
        (column("[ 4 27]", "[4]"), {}, [["4", "27"], ["4"]]),
        (column("a; b, c", "", "a"), {"target": "labels"}, [["a", "b, c"], [], ["a"]]),
        (column("a;b", "b, a", "a"), {"target": "labels"}, [["a", "b"], ["a", "b"], ["a"]]),
        (column("a#b", "b"), {"target": "labels", "separator": "#"}, [["a", "b"], ["b"]]),
        (
            "id,text,Joy,who,fear\n1,a,1,Al,0\n0,b,TRUE,Bo,x\n2,c,0,Cy,0\n",
            {"target": "labels"},
            [["Joy"], ["Joy", "fear"], []],
        ),
        ("text,p,q,r\na,1,,1\nb,0,1,1\n", {"label": "p,q"}, [["p"], ["q"]]),
    ],
)
def test_labels_as_people_write_them(tmp_path, content, data, right):
    assert targets(tmp_path, content, **data) == right


@pytest.mark.parametrize(
    ("content", "data", "message"),
    [
        (column("1.250", "950", "12.000"), {}, "line 2: the point in '1.250'.*data.decimal"),
        (column("1.250", "3.125", separator=";"), {}, "line 2: the point"),
        (column("1.5", "2,5", "3.5"), {}, "line 3: '2,5' is not a number with"),
        (column("$1.5", "€2.5"), {}, "line 3: .*another unit"),
        (column(*(f"{i} kg" for i in range(30))), {}, "'0 kg' is not a plain number"),
        (column(1, 0, "NA", 1), {}, r"line 4: the label is missing \('NA'\)"),
        ("text,score\na,4.5\nb,1.25\nc,-0.5\nTotal,5.25\n", {}, "line 5: .* looks like a total"),
        ("text,score\na,4.5\nb,1\nAverage,2.75\n", {}, "line 4: .* looks like a total"),
        (column("a", "b", "c", "a,b"), {}, "'a,b', which looks like a list.*data.target=labels"),
        (column("a#b", "b#a", "c"), {}, "data.separator='#'"),
        (column("joy", "joy;anger"), {}, "'joy;anger', which looks like a list"),
        (column("a", "b", "a#b"), {"target": "labels"}, "data.separator='#'"),
        (column(*[*range(101, 126)] * 3), {}, "25 numbers as labels .101, 102.*data.target"),
        (column(*[1.1, 1.2, 2.1] * 3), {}, "classes or measures"),
        (column("US", "us", "x"), {}, r"\['US', 'us'\].*data.label_names"),
        (column("007", "7", "1"), {}, r"\['007', '7'\]"),
        (column("a", '{""name"": ""b""}'), {}, "line 3: the label is .*no name"),
        ("text,p,q,r\na,1,0,ja\nb,0,1,nein\n", {"target": "labels"}, "r holds only"),
        ("a,x\nb,y\ntext,label\nc,x\nd,y\n", {}, "line 3: looks like the header"),
        (column("a", "b", "#N/A"), {}, "line 4: the label is missing"),
        ("text,text,label\na,b,x\n", {}, "two columns named text"),
        ('{"text":"a","label":1}\n{"text":"c","pair":"d","label":0}', {}, "line 1: has no .* pair"),
        ("text,p,q\na,1,0\nb,0,1\nc,2,1\n", {"target": "labels"}, "line 4: p is '2', not 0 or 1"),
        ("text,tags,p,q\na,x|y,1,0\nb,x,0,1\n", {"target": "labels"}, "no one clear place"),
        ("about,question,p,q\na,1,1,0\nb,0,0,1\n", {"target": "labels"}, "question holds 0 and 1"),
        (column("a", "#N/A"), {"target": "labels"}, "line 3: the labels are missing"),
        ("text,p,q\na,1,0\n", {}, "set data.target=labels"),
        (column("a", "b"), {"separator": "#"}, "data.separator goes with data.target=labels"),
        (column("a", "b"), {"encoding": "rot13"}, "'rot13', which Python does not know"),
        (b"\xd0\xcf\x11\xe0", {}, r"\.xls file"),
        (b"PK\x03\x04", {}, "no .xlsx workbook"),
        (b"PAR1", {}, "data.csv cannot be read"),
    ],
)
def test_what_is_ambiguous_or_missing_is_refused_by_name(tmp_path, content, data, message):
    with pytest.raises(UserError, match=message):
        targets(tmp_path, content, **data)


def test_spellings_that_are_merged_are_named(tmp_path, messages):
    targets(tmp_path, column("Good", "good", "bad"))
    assert "spellings of one label: 'Good', 'good'" in messages.text


@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([",.", ".,", " ,", "'."])
)
def test_numbers_come_back_with_any_marks(cents, marks):
    written = [f"{n / 100:,.2f}".translate(str.maketrans(",.", marks)) for n in cents]
    assert numbers.numbers(labelled(*written)) == pytest.approx(np.array(cents) / 100)


@given(
    st.lists(st.sets(st.sampled_from(["a", "b c", "d-e"])), min_size=1),
    st.sampled_from([",", "; ", "|", str, json.dumps]),
)
def test_label_sets_come_back_however_they_are_listed(sets, how):
    sets = [sorted(own) for own in [*sets, {"a", "b c", "d-e"}]]
    rows = labelled(*(how(own) if callable(how) else how.join(own) for own in sets))
    names = label_sets.find_labels(rows, "")
    matrix = label_sets.label_matrix(rows, {name: i for i, name in enumerate(names)}, "")
    assert [list(np.array(names)[flags]) for flags in matrix] == sets


@pytest.mark.parametrize(
    "content",
    [
        '"text"\t"label"\n"he said \\"no\\""\t"good"\n',
        '"text"\t"label"\n"1"\t"he said \\"no\\""\t"good"\n',
        '"text","label"\n"he said \\"no\\"","good"\n',
        'label, text\ngood, "he said ""no"""\n',
        '[\n {"text": "he said \\"no\\"",\n  "label": "good"}\n]',
    ],
)
def test_quotation_marks_as_r_and_others_write_them(tmp_path, content):
    assert read(saved(tmp_path, content, "data")) == [['he said "no"', "good"]]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Świetny, gorąco", "cp1250"),
        ("Отличный фильм", "cp1251"),
        ("とても良い映画", "shift_jis"),
        ("Déçu", "cp1252"),
    ],
)
def test_a_legacy_encoding_is_read_if_named_and_otherwise_refused(tmp_path, text, encoding):
    content = f"text;label\n{text};good\n".encode(encoding)
    assert read(saved(tmp_path, content, encoding=encoding)) == [[text, "good"]]
    with pytest.raises(UserError, match="line 2: cannot be read as utf-8.*data.encoding"):
        read(saved(tmp_path, content))


@given(
    st.text("aéßÿÞñ", min_size=1, max_size=12),
    st.sampled_from([0, 65_520, 70_000]),
    st.sampled_from(["utf-8-sig", "utf-16"]),
    st.sampled_from(["", "cp1251"]),
)
def test_a_byte_order_mark_decides_whatever_encoding_is_named(
    tmp_path_factory, text, before, encoding, named
):
    content = f"text,label\r\n{'a' * before} {text},x\r\n".encode(encoding)
    file = saved(tmp_path_factory.getbasetemp(), content, encoding=named)
    assert read(file) == [[f"{'a' * before} {text}".strip(), "x"]]


@pytest.mark.slow
def test_one_table_gives_the_same_losses_in_every_format(tmp_path):
    rows = [["id", "text", "label"], *([i, f"{x} ž", i % 3] for i, x in enumerate(DISTINCT))]
    files = {
        write_table(tmp_path / "a.csv", rows): "",
        write_table(tmp_path / "a.parquet", rows): "",
        write_table(tmp_path / "a.xlsx", [["Tickets of May"], [], *rows, [], [None]]): "",
        write_table(tmp_path / "old.csv", rows, encoding="cp1250"): "cp1250",
    }
    found = []
    for file, encoding in files.items():
        keys = {"data.train": file, "data.encoding": encoding, "train.steps": 3, "log.every": 1}
        bert_jax.run(configure("classify", SMALL | keys), tmp_path / f"{file.name}_run")
        found.append(losses(tmp_path / f"{file.name}_run"))
    assert len(found[0]) == 3 and found[1:] == found[:1] * 3


def test_a_workbooks_numbers_have_no_decimal_comma_and_an_empty_formula_is_named(tmp_path):
    rows = [["text", "score", "sum"], ["a", 1.125, "=1+1"], ["b", "2,5", ""]]
    file = write_table(tmp_path / "a.xlsx", rows)
    keys = {"data.train": file, "data.dev": file, "data.decimal": "comma"}
    assert build_task("classify", keys, tmp_path).head.target_mean == (1.125 + 2.5) / 2
    with pytest.raises(UserError, match="line 2: has a formula with no saved value"):
        build_task("classify", keys | {"data.label": "sum"}, tmp_path)


@pytest.mark.parametrize(("keys", "encoding"), [({}, "cp1251"), ({"data.dev": "new.csv"}, "")])
def test_the_encoding_of_training_is_for_the_files_of_training_alone(keys, encoding):
    draft = Draft(configure("classify", {"mode": "eval"} | keys))
    earlier_settings.data_settings(draft, TrainingData("classify", {"encoding": "cp1251"}))
    assert draft["data.encoding"] == encoding


def test_the_sheet_with_the_columns_is_read_and_two_are_asked_about(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    book.create_sheet("Blank").append([" "])
    for name in "May", "June":
        for row in ["text", "label"], [name, 7]:
            (book[name] if name in book else book.create_sheet(name)).append(row)
        book[name]["B2"].number_format = "000"
        book.save(path := paths.absolute(tmp_path / f"{name}.xlsx"))
    assert read(File(path.parent / "May.xlsx")) == [["May", "007"]]
    assert read(File(path, sheet="june")) == [["June", "007"]]
    with pytest.raises(UserError, match=r"\['May', 'June'\].*data.sheet"):
        read(File(path))


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path):
    with (
        zipfile.ZipFile(
            write_table(tmp_path / "a.xlsx", [["text"]]), "a", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as archive,
        archive.open("xl/sharedStrings2.xml", "w") as member,
    ):
        for _ in range(260):
            member.write(b" " * 2**20)
    texts = pyarrow.DictionaryArray.from_arrays(np.zeros(5000, np.int32), ["a" * 2**20])
    table = pyarrow.table({"text": texts, "label": np.zeros(5000)})
    pyarrow.parquet.write_table(
        table, tmp_path / "a.parquet", store_schema=False, dictionary_pagesize_limit=2**22
    )
    for name in "a.xlsx", "a.parquet":
        with pytest.raises(UserError, match="unpacks to more than its limit of 256 MiB"):
            read(File(paths.absolute(tmp_path / name)))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_squad_with_a_question_in_each_row(tmp_path, name):
    row = ["1", "a b", "q", {"text": ["b"], "answer_start": [2]}]
    file = write_table(tmp_path / name, [["id", "context", "question", "answers"], row, row])
    found = read_questions([File(paths.absolute(file))])
    assert [(q.id, q.context, q.answers) for q in found] == [
        (i, "a b", ((2, "b"),)) for i in ("1", "1#2")
    ]
