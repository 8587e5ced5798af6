"""Reads the tables that search models learn from. Their columns say what kind each is."""

import dataclasses
import itertools
import logging
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from bert_jax import textfiles
from bert_jax.errors import UserError
from bert_jax.io import numbers
from bert_jax.io.columns import PAIRS, TEXTS, is_id
from bert_jax.io.datasets.pairs import MOST_NEGATIVES, Pairs
from bert_jax.io.rows import Number, Row, as_list, as_structure, as_text
from bert_jax.io.table_writers import with_formula
from bert_jax.io.tables import File, Table, format_of, open_table, plain

# The value of `data.label` by which no column judges the pairs.
NO_LABEL = "none"

_QUERIES = ("query", "question", "anchor")
_POSITIVES = ("positive", "pos", "positives", "positive_passages", "positive_ctxs")
_DOCUMENTS = (
    *("passage", "document", "context", "paragraph", "answer", "text", "sentence"),
    *("passages", "documents", "docs", "doc"),
)
_NEGATIVE = re.compile(r"(hard)?neg(ative)?(s|passages?|ctxs|docs?|documents?|texts?)?\d*")
_SCORES = (
    *("score", "scores", "label", "labels", "similarity", "relevance", "gold_label"),
    *("is_duplicate", "is_relevant", "relevant"),
)
# FlagEmbedding's.
_SPLIT_SCORES = ("pos_scores", "neg_scores")
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_JUDGING_NAME = re.compile(r"label|score|relev|judg|grade|rating|class|target|match|correct")
# A judgement has few values. These are as many as a scale from 0 to 10 has.
_MOST_GRADES = 11
_JUDGING_WORD = re.compile(
    r"(not?|non|ir|un|in)?(relevant|related|match|duplicate|correct|similar)"
)
_JUDGING_WORDS = {
    *_TRUTHS,
    "y",
    "n",
    "x",
    "good",
    "bad",
    "wrong",
    "negative",
    "neg",
    "contradiction",
}
_KINDS = (
    "query and positive, with any negative columns; those and a list of scores; two texts, such "
    "as sentence1 and sentence2, and a score; or one column named text. Or name the columns with "
    "data.text, data.pair and data.label"
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Named:
    """The columns that the user named. An empty name is looked for."""

    query: str = ""
    document: str = ""
    label: str = ""
    # It only keeps rows together.
    group: str = ""


@dataclasses.dataclass(frozen=True)
class _Columns:
    query: str
    document: str
    negatives: tuple[str, ...] = ()
    scores: tuple[str, ...] = ()


def read_pairs(files: Sequence[File], named: Named | None = None) -> Pairs:
    first, *rest = (_read(file, named or Named()) for file in files)
    for file, other in zip(files[1:], rest, strict=True):
        if other.kind != first.kind:
            raise UserError(f"{file} has another kind of columns than {files[0]}. Give one kind.")
        first.rows.extend(other.rows)
        first.scores.extend(other.scores)
    return first


def _read(file: File, named: Named) -> Pairs:
    if format_of(file) == "text" and file.path.suffix.lower() == ".txt" and not named.query:
        lines = enumerate(textfiles.read_lines(file.path, file.encoding), 1)
        rows = [Row(str(file), number, [line.strip()]) for number, line in lines if line.strip()]
        if rows and not all("\t" in row.fields[0] for row in rows):
            return Pairs("single", rows, [[] for _ in rows], symmetric=True)
    table = open_table(file, lambda table: not named.query.isdecimal() and _two_texts(table, named))
    if texts := _two_texts(table, named):
        columns = _columns(table, texts, named)
        _check_others(table, columns, named)
        symmetric = tuple(map(plain, texts)) in PAIRS and plain(texts[0]) not in _QUERIES
        return _pairs(table, columns, symmetric)
    table = open_table(file, lambda table: table.find(TEXTS, named.query))
    if (
        named.document
        or named.label not in ("", NO_LABEL)
        or (named.query and not table.has(named.query))
    ):
        given = [name for name in (named.query, named.document, named.label) if name]
        raise table.lacks(f"the columns {', '.join(given)}", "Check data.text and data.pair.")
    return _single(table, named) if table.find(TEXTS, named.query) else _headless(table)


def _two_texts(table: Table, named: Named) -> tuple[str, ...]:
    query = table.find(_QUERIES, named.query)
    others = (name for name in _POSITIVES + _DOCUMENTS if plain(name) != plain(query))
    if query and (document := table.find(others, named.document)):
        return query, document
    return next(
        (pair for pair in PAIRS if table.has(*pair) and not (named.query or named.document)), ()
    )


def _columns(table: Table, texts: Sequence[str], named: Named) -> _Columns:
    negatives = tuple(name for name in table.others(texts) if _NEGATIVE.fullmatch(plain(name)))
    score = "" if named.label == NO_LABEL else table.find(_SCORES, named.label)
    if named.label not in ("", NO_LABEL) and not score:
        raise table.lacks(f"the column {named.label}", "Check data.label.")
    if texts[0] == "premise" and score and not named.label:
        raise UserError(
            f"{table.path} has premises and hypotheses, whose {score} is a class. Use the "
            "classify config, or keep the entailments and set data.label=none. If higher "
            f"does mean more alike, set data.label={score}."
        )
    is_split = not (score or named.label) and table.has(*_SPLIT_SCORES)
    return _Columns(
        texts[0], texts[1], negatives, _SPLIT_SCORES if is_split else (score,) * bool(score)
    )


def _check_others(table: Table, columns: _Columns, named: Named) -> None:
    """Refuses a column that is not read, and may say that some of the pairs are no matches."""
    read = [columns.query, columns.document, *columns.negatives, *columns.scores]
    if not (others := table.others([*read, *filter(table.has, filter(None, [named.group]))])):
        return
    unclear = [] if named.label else [name for name in others if not is_id(name)]
    values: dict[str, set[str]] = {name: set() for name in unclear}
    for _, cells in table.cells(unclear) if unclear else ():
        for seen, cell in zip(values.values(), cells, strict=True):
            if len(seen) <= _MOST_GRADES:
                seen.add(as_text(cell).strip()[:80])
    for name, seen in values.items():
        if re.match(r"(hard)?neg", plain(name)) and not plain(name).endswith(("ids", "scores")):
            raise UserError(
                f"{table.path}: the column {name} may hold negatives, and is not read. Name it "
                "negative or negatives, or to leave it out set data.label=none."
            )
        if len(seen) > 1 and _may_judge(name, seen, has_score=bool(columns.scores)):
            raise UserError(
                f"{table.path}: the column {name} has values such as {sorted(seen)[:3]}, so it may "
                f"say which pairs match. If it does, and higher is better, set "
                f"data.label='{name}'. Otherwise set data.label={(*columns.scores, NO_LABEL)[0]}."
            )
    _log.info("%s: these columns are not used: %s.", table.path, ", ".join(others[:20]))


def _may_judge(name: str, values: set[str], has_score: bool) -> bool:
    if _JUDGING_NAME.search(plain(name)):
        return True
    if has_score:
        return False
    lists = [as_list(value) or [value] for value in values - {""}]
    items = {plain(item) if item[:1].isalpha() else item for own in lists for item in own}
    if any(item in _JUDGING_WORDS or _JUDGING_WORD.fullmatch(item) for item in items):
        return len(items) <= _MOST_GRADES
    found = [numbers.loose_value(item) for item in items]
    is_graded = len(items) <= _MOST_GRADES or not all(value.is_integer() for value in found)
    return is_graded and all(abs(value) <= 100 for value in found)


def _pairs(table: Table, columns: _Columns, symmetric: bool) -> Pairs:
    names = [columns.query, columns.document, *columns.negatives, *columns.scores]
    # `mine` writes this layout, and a ' before whatever a spreadsheet would run.
    is_mined = table.format == "text" and table.names[:3] == ("query", "positive", "negative1")
    lists: list[tuple[Row, list[str], list[str], list[Any]]] = []
    for row, cells in table.cells(names):
        texts = [_texts(row, names[i], cells[i]) for i in range(2 + len(columns.negatives))]
        if is_mined:
            texts = [list(map(with_formula, own)) for own in texts]
        query, documents, *negatives = texts
        if len(query) > 1 or isinstance(cells[0], list | dict):
            raise row.error(f"{columns.query} is {as_text(cells[0])!r:.60}. Give one text.")
        row.fields.extend(query or [""])
        if len(wrong := list(itertools.chain(*negatives))) > MOST_NEGATIVES:
            raise row.error(f"has over {MOST_NEGATIVES:,} negatives. Keep the hardest.")
        scores = cells[len(cells) - len(columns.scores) :]
        if isinstance(cells[1], dict) and "is_selected" in cells[1]:
            scores = [cells[1]["is_selected"]]  # MS MARCO's, from the datasets library.
        lists.append((row, documents, wrong, scores))

    if not any(scores for *_, scores in lists):
        # A list of positives makes an example of each.
        rows = [_row(row, text, *wrong) for row, own, wrong, _ in lists for text in own or [""]]
        pairs = Pairs("positives", rows, [[] for _ in rows], symmetric)
    elif columns.negatives:
        taught = [each for own in lists for each in _with_teacher(*own)]
        pairs = Pairs("teacher", [row for row, _ in taught], [own for _, own in taught], symmetric)
    else:
        pairs = _judged(table, [(row, own, score) for row, own, _, (score,) in lists], symmetric)
    if all(re.fullmatch(r"[A-Za-z]?\d+", text) for row in pairs.rows for text in row.fields[:2]):
        raise pairs.rows[0].error(
            f"has {pairs.rows[0].fields[:2]}, which are ids and no texts, as all lines have. Give "
            "the texts, or a BEIR folder as data.dir."
        )
    return pairs


def _texts(row: Row, column: str, cell: Any) -> list[str]:
    """Those of a cell, which may be a list. An object has a text and perhaps a title."""
    # `mine` writes one text in each of its numbered columns, whatever that looks like.
    if isinstance(cell, str) and cell.lstrip().startswith("[") and not column[-1].isdigit():
        cell = as_structure(cell)
        if isinstance(cell, str) and re.match(r"""\s*\[\s*(['"]).*\1,\s*\1""", cell):
            raise row.error(f"{column} is {cell!r:.60}, a list that cannot be read. Correct it.")
    if isinstance(cell, dict) and "is_selected" in cell:
        cell = cell.get("passage_text")
    texts = []
    for item in cell if isinstance(cell, list) else [cell]:
        if isinstance(item, dict) and isinstance(item.get("text"), str):
            item = f"{as_text(item.get('title')).strip()} {item['text'].strip()}"
        if isinstance(item, list | dict):
            raise row.error(
                f"{column} has {as_text(item)!r:.60}, which is no text. Give a text, a list of "
                'them, or objects with a "text".'
            )
        texts.append(as_text(item).strip().replace("\r\n", "\n"))
    return list(filter(None, texts))


def _row(row: Row, *documents: str) -> Row:
    """The query of `row` with these documents."""
    for text, what in (row.fields[0], "first text or query"), (documents[0], "document"):
        if not text:
            raise row.error(f"the {what} is empty. Correct or remove the line.")
    return Row(row.origin, row.line, [row.fields[0], *documents])


def _with_teacher(
    row: Row, positives: list[str], negatives: list[str], cells: list[Any]
) -> Iterator[tuple[Row, list[float]]]:
    scores = [
        numbers.loose_value(x) for cell in cells for x in as_list(as_text(cell).strip()) or []
    ]
    count = len(positives) or 1
    if len(scores) != count + len(negatives) or not all(map(math.isfinite, scores)):
        raise row.error(
            f"has {count + len(negatives)} documents, and its score is {as_text(cells[0])!r:.60}. "
            "Give a list with a number for the positive and for each negative, or set "
            "data.label=none."
        )
    for positive, score in zip(positives or [""], scores, strict=False):
        yield _row(row, positive, *negatives), [score, *scores[count:]]


def _judged(table: Table, lines: list[tuple[Row, list[str], Any]], symmetric: bool) -> Pairs:
    """Each line has a document and its score, or a list of each."""
    by_line, has_lists = [], False
    for row, documents, cell in lines:
        listed = as_list(as_text(cell).strip())
        has_lists |= listed is not None
        if len(documents or [""]) != len(scores := [cell] if listed is None else listed):
            raise row.error(
                f"has {len(documents)} document(s) and {len(scores)} score(s). Give one for each."
            )
        rows = [_row(row, document) for document in documents or [""]]
        for each, score in zip(rows, scores, strict=True):
            text = _TRUTHS.get(as_text(score).strip().lower(), as_text(score).strip())
            each.fields.append(Number(text) if listed or isinstance(score, float) else text)
            if math.isnan(numbers.loose_value(text)):
                raise row.error(
                    f"the score {text!r:.40} is not a number, so the columns fit no loss. Give a "
                    "number, or for classes use the classify config."
                )
        by_line.append(rows)
    rows = list(itertools.chain(*by_line))
    mark = numbers.decimal_mark(rows, usual="," if table.delimiter == ";" else ".")
    values = numbers.numbers(rows, mark).tolist()
    for row in rows:
        row.fields.pop()
    if not (has_lists and set(values) == {0, 1}):
        return Pairs("scored", rows, [[value] for value in values], symmetric)

    # Lists of 1 and 0 are positives and their negatives.
    labels, rows, unanswered = iter(values), [], 0
    for own in by_line:
        flags = list(itertools.islice(labels, len(own)))
        wrong = [row.fields[1] for row, flag in zip(own, flags, strict=True) if not flag]
        rows += [_row(row, row.fields[1], *wrong) for row in itertools.compress(own, flags)]
        unanswered += not any(flags)
    if unanswered:
        _log.warning(f"{table.path}: {unanswered:,} line(s) have no 1, and so teach nothing.")
    return Pairs("positives", rows, [[] for _ in rows], symmetric)


def _single(table: Table, named: Named) -> Pairs:
    text = table.find(TEXTS, named.query)
    if not (named.query or all(map(is_id, table.others([text])))):
        raise _fits_no_loss(table)
    rows = table.read([text])
    for row in (row for row in rows if not row.fields[0]):
        raise row.error("the text is empty. Correct or remove the line.")
    return Pairs("single", rows, [[] for _ in rows], symmetric=True)


def _headless(table: Table) -> Pairs:
    """Two texts and a number, as STS-B is often saved, or MS MARCO's triples."""
    if len(table.header) != 3 or table.format in ("json", "parquet"):
        raise _fits_no_loss(table)
    if not math.isnan(numbers.loose_value(as_text(next(table.cells(table.header))[1][-1]))):
        return _pairs(table, _Columns("1", "2", scores=("3",)), symmetric=True)
    if "triples" in table.path.name:
        return _pairs(table, _Columns("1", "2", negatives=("3",)), symmetric=False)
    raise _fits_no_loss(table)


def _fits_no_loss(table: Table) -> UserError:
    return UserError(
        f"{table.path} has columns that fit no loss. It starts {table.first_line[:200]!r}. "
        f"Give it {_KINDS}."
    )
