"""`bert-jax predict` gives a table back whole, with its predictions."""

import csv
import datetime
import json

import openpyxl
import pyarrow.parquet
import pytest
from support import REFERENCE, json_lines, write_table

import bert_jax
from bert_jax.cli import main

CLASSIFIER = REFERENCE / "distilled_classifier"
KNOWN = json.loads((REFERENCE / "queries.json").read_text())
TABLE = [
    ["id", "Body", "score", "note"],
    ["007", "the cat,\r\nsat", "-5", " =1+1"],
    ["008", "", "1.50", "_x0041_"],
    ["1e3", '=HYPERLINK("x")', "", " @a"],
]


def read_back(file):
    if file.suffix == ".xlsx":
        cells = list(openpyxl.load_workbook(file).active.iter_rows())
        assert all(cell.data_type != "f" for row in cells for cell in row)
        rows = [[cell.value for cell in row] for row in cells]
        return [
            [openpyxl.utils.escape.unescape(x) if isinstance(x, str) else x for x in row]
            for row in rows
        ]
    if file.suffix in (".parquet", ".jsonl"):
        found = (
            json_lines(file)
            if file.suffix == ".jsonl"
            else pyarrow.parquet.read_table(file).to_pylist()
        )
        return [list(found[0]), *(list(row.values()) for row in found)]
    with open(file, newline="", encoding="utf-8-sig") as stream:
        return list(csv.reader(stream, delimiter="\t" if file.suffix == ".tsv" else ","))


def predict(model, file, output, *flags):
    assert main(["predict", str(model), str(file), f"--output={output}", *flags]) == 0
    return read_back(output)


@pytest.mark.parametrize(
    "kinds", ["csv csv", "csv xlsx", "tsv parquet", "parquet tsv", "jsonl jsonl"]
)
def test_every_cell_comes_back_in_order_and_none_is_a_formula(tmp_path, kinds, messages):
    given, wanted = kinds.split()
    file = write_table(tmp_path / f"in.{given}", TABLE)
    header, *rows = predict(
        CLASSIFIER, file, tmp_path / f"out.{wanted}", "--text=body", "--top-k=2"
    )
    assert header == [
        *TABLE[0],
        "model_prediction",
        "model_score",
        "model_prediction_2",
        "model_score_2",
    ]
    mark = "'" * (wanted in ("csv", "tsv"))
    kept = [[mark * x.lstrip().startswith(("=", "@")) + x for x in row] for row in TABLE[1:]]
    if wanted == "xlsx":
        kept[0][2], kept[1][2] = -5, 1.5
        assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["C3"].number_format == "0.00"
    assert [[x or "" for x in row[:4]] for row in rows] == kept
    assert not any(rows[1][4:]) and "1 row(s) have an empty text" in messages.text
    for row, found in zip(
        rows[::2], bert_jax.load(CLASSIFIER).classify(r[1] for r in TABLE[1::2]), strict=True
    ):
        first, second = sorted(found.scores, key=found.scores.get, reverse=True)[:2]
        assert row[4::2] == [first, second]
        assert list(map(float, row[5::2])) == pytest.approx(
            [found.score, found.scores[second]], abs=1e-5
        )


def test_a_workbook_and_a_parquet_file_keep_their_types_and_empty_rows(tmp_path):
    day = datetime.datetime(2020, 5, 1)
    rows = [["text", "n", "day"], ["a", 7, day], [None] * 3, ["b", 2**40, day]]
    file = write_table(tmp_path / "in.xlsx", [["Tickets"], [], *rows, [], [None]])
    back = predict(CLASSIFIER, file, tmp_path / "out.xlsx")
    assert [row[:3] for row in back[2:6]] == rows and back[0][0] == "Tickets"
    types = [pyarrow.large_string(), pyarrow.duration("ns"), pyarrow.timestamp("ns", "Europe/Oslo")]
    file = write_table(
        tmp_path / "in.parquet", rows, schema=pyarrow.schema(zip(rows[0], types, strict=True))
    )
    assert main(["predict", str(CLASSIFIER), str(file), f"--output={tmp_path}/out.parquet"]) == 0
    back = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert back.select(rows[0]) == pyarrow.parquet.read_table(file)


def test_a_single_column_keeps_its_empty_rows_and_a_data_row_is_never_the_header(tmp_path):
    (file := tmp_path / "in.csv").write_text('text\na\n\nb\n""\n\n')
    assert [row[0] for row in predict(CLASSIFIER, file, tmp_path / "out.csv")] == [
        "text",
        "a",
        "",
        "b",
        "",
    ]
    file.write_text("Comments,type\nhello,bug\nhi,comment\nyo,bug\n")
    assert main(["predict", str(CLASSIFIER), str(file), "--text=comment"]) == 1


def test_each_head_has_its_columns(tmp_path):
    a, b = KNOWN["pair"]
    file = write_table(
        tmp_path / "in.csv",
        [["question", "context", "s", "m"], [a, b, f"  {KNOWN['sentence']}", "a [MASK]"]],
    )

    def added(model, *flags):
        header, row = predict(
            REFERENCE / model, file, tmp_path / f"{model}{len(flags)}.jsonl", *flags
        )
        return dict(zip(header[4:], row[4:], strict=True))

    answer = dict(KNOWN["answer"])
    assert added("distilled_span") == pytest.approx(
        {"prediction": answer.pop("text")} | answer, abs=1e-5
    )
    spans = added("tagger", "--text=s")["prediction"]
    assert [[s["start"] - 2, s["end"] - 2, s["label"]] for s in spans] == KNOWN["entities"]
    bert = bert_jax.load(REFERENCE / "pretraining")
    assert added("pretraining", "--text=m")["prediction"] == bert.fill_mask("a [MASK]")[0][0].token
    follows = bert.next_sentence(a, b)
    assert added("pretraining", "--text=question", "--pair=context")["score"] == pytest.approx(
        max(follows, 1 - follows)
    )


def test_json_lines_with_text_pair_give_the_pair(tmp_path, capsys):
    a, b = KNOWN["pair"]
    (tmp_path / "in").write_text(json.dumps({"text": a, "text_pair": b}))
    assert main(["predict", str(CLASSIFIER), str(tmp_path / "in")]) == 0
    assert json.loads(capsys.readouterr().out)["scores"] == pytest.approx(
        KNOWN["classes"], abs=1e-5
    )


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("distilled_classifier", ["--text=Subject"], "no header with the columns 'Subject'"),
        ("distilled_classifier", ["--output=a.txt"], "must end in one of: .csv"),
        ("distilled_span", [], "reads 2 text.*--pair"),
        ("tagger", ["--top-k=2"], "--top-k is for labels"),
        ("pretraining", [], "line 2: this model needs a [MASK]"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_output(tmp_path, capsys, model, flags, message):
    file, output = write_table(tmp_path / "in.csv", TABLE), tmp_path / "out.xlsx"
    assert main(["predict", str(REFERENCE / model), str(file), f"--output={output}", *flags]) == 1
    said = capsys.readouterr().err
    assert all(part in said for part in message.split(".*")) and list(tmp_path.iterdir()) == [file]
