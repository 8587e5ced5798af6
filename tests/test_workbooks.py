"""Workbooks as Excel shows them, and as `predict` gives them back."""

import datetime
import json
import math
import zipfile

import openpyxl
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.comments import Comment
from support import REFERENCE, write_table

import bert_jax
from bert_jax import UserError, paths
from bert_jax.cli import main
from bert_jax.io.tables import File, open_table

CLASSIFIER = REFERENCE / "distilled_classifier"
SHEET = "xl/worksheets/sheet1.xml"


def members(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(file, change):
    parts = members(file)
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, change(content))
    return file


def read(file):
    table = open_table(File(paths.absolute(file)), lambda table: table.has("text"))
    return [row.fields for row in table.read(table.header)]


def test_a_merged_cell_has_its_value_in_every_row(tmp_path):
    file = write_table(
        tmp_path / "a.xlsx", [["text", "label"], *map(list, ["ax", "b", "c", "dy", "e"])]
    )
    book = openpyxl.load_workbook(file)
    book.active.merge_cells("B2:B4")
    book.save(file)
    assert [label for _, label in read(file)] == ["x", "x", "x", "y", ""]


def test_workbooks_that_other_programs_write(tmp_path):
    file = write_table(tmp_path / "a.xlsx", [["text", "n"], ["a_x005F_x000D_b_x000A_c", 7]])
    rewrite(file, lambda xml: xml.replace(b'<c r="B2"', b'<c r="B2" s="99"'))
    assert read(file) == [["a_x000D_b\nc", "7"]]
    strict = b"http://purl.oclc.org/ooxml/officeDocument/relationships"
    rewrite(
        file,
        lambda xml: xml.replace(
            b"http://schemas.openxmlformats.org/officeDocument/2006/relationships", strict
        ),
    )
    with pytest.raises(UserError, match="Strict Open XML"):
        read(file)


def test_predict_gives_the_users_workbook_back(tmp_path):
    book, texts = openpyxl.Workbook(), ["the cat", "a <dog> & log"]
    sheet = book.active
    for row in (
        ["Report"],
        ["text", "share", "day", "twice"],
        [texts[0], 0.45, datetime.date(2024, 3, 4), "=2*B3"],
        [],
        [texts[1]],
    ):
        sheet.append(row)
    sheet["B3"].number_format, sheet["C3"].number_format = "0.0%", "dd/mm/yyyy"
    sheet["A3"].comment, sheet["A5"].hyperlink = Comment("Look", "A"), "https://example.com"
    sheet["E3"].number_format = sheet["H3"].number_format = "0.00"  # They are empty.
    sheet["D2"].font = openpyxl.styles.Font(bold=True)
    (chart := BarChart()).add_data(Reference(sheet, 2, 3))
    book.create_sheet("Charts").add_chart(chart)
    book.save(file := tmp_path / "in.xlsx")
    rewrite(
        file,
        lambda xml: xml.replace(b"</f><v />", b"</f><v>0.9</v>").replace(
            b"</f><v></v>", b"</f><v>0.9</v>"
        ),
    )

    assert main(["predict", str(CLASSIFIER), str(file), f"--output={tmp_path}/out.xlsx"]) == 0
    before, after = members(file), members(tmp_path / "out.xlsx")
    assert after | {SHEET: b""} == before | {SHEET: b""}
    back = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    for row in openpyxl.load_workbook(file).active["A1:D5"]:
        for old, new in ((cell, back[cell.coordinate]) for cell in row):
            assert (new.value, new.number_format, new.comment) == (
                old.value,
                old.number_format,
                old.comment,
            )
    assert back["A5"].hyperlink.target == "https://example.com" and back["F2"].font.bold
    values = openpyxl.load_workbook(tmp_path / "out.xlsx", read_only=True, data_only=True).active
    rows = [row[3:6] for row in values.iter_rows(values_only=True)]
    first, second = bert_jax.load(CLASSIFIER).classify(texts)
    assert rows[1] == ("twice", "prediction", "score") and not any(rows[3])
    assert rows[2] == (0.9, first.label, pytest.approx(first.score))
    assert rows[4] == (None, second.label, pytest.approx(second.score))


def test_a_german_csv_keeps_its_numbers(tmp_path):
    (file := tmp_path / "in.csv").write_text("text;Preis;Menge\nthe cat;-3,20 €;1,50\n")
    for name in "out.csv", "out.xlsx":
        assert main(["predict", str(CLASSIFIER), str(file), f"--output={tmp_path / name}"]) == 0
    cells = (tmp_path / "out.csv").read_text().splitlines()[1].split(";")
    assert cells[1:3] == ["-3,20 €", "1,50"] and cells[4].startswith("0,")
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["C2"].value == 1.5


def test_json_lines_have_no_infinity(tmp_path):
    file = write_table(tmp_path / "in.parquet", [["text", "n", "all"], ["a", math.inf, [math.nan]]])
    assert main(["predict", str(CLASSIFIER), str(file), f"--output={tmp_path}/out.jsonl"]) == 0
    line = json.loads((tmp_path / "out.jsonl").read_text(), parse_constant=pytest.fail)
    assert (line["n"], line["all"]) == ("inf", [None])


def test_the_predictions_are_shown_and_sort_with_their_rows(tmp_path):
    book = openpyxl.Workbook()
    table, filtered = book.active, book.create_sheet("Filtered")
    for sheet in table, filtered:
        for row in ["id", "text"], [1, "the cat"], ["id", "text"], [2, "a dog"]:
            sheet.append(row)
    table.add_table(openpyxl.worksheet.table.Table(displayName="Tickets", ref="A1:B4"))
    filtered.auto_filter.ref = "A1:B4"
    filtered.column_dimensions.group("B", "XFD", hidden=True)
    book.save(file := tmp_path / "in.xlsx")

    def predicted(title):
        flags = [f"--output={tmp_path}/{title}.xlsx", f"--sheet={title}"]
        assert main(["predict", str(CLASSIFIER), str(file), *flags]) == 0
        return openpyxl.load_workbook(tmp_path / f"{title}.xlsx")[title]

    wider = predicted(table.title).tables["Tickets"]
    assert wider.ref == wider.autoFilter.ref == "A1:D4"
    columns = [(column.id, column.name) for column in wider.tableColumns]
    assert columns == list(enumerate(["id", "text", "prediction", "score"], 1))
    sheet = predicted("Filtered")
    assert sheet.auto_filter.ref == "A1:D4" and sheet.parent.active.tables["Tickets"].ref == "A1:B4"
    hidden = [(x.min, x.max) for x in sheet.column_dimensions.values() if x.hidden]
    assert hidden == [(2, 2), (5, 16384)]
    assert sheet["C2"].value and sheet["C3"].value is None  # That row repeats the header.
