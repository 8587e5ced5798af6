"""Numbers as people write them: with a decimal comma, thousands marks, a currency or a percent."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from bert_jax.errors import UserError
from bert_jax.io.rows import Number, Row

_MOST_WHOLE_NUMBER_CLASSES = 20
_MEASURE = re.compile(r"(?<![a-z])(score|rating|stars|similarity|price)$", re.IGNORECASE)
_UNIT = r"[A-Z]{0,2}\$|[€£¥₹₩₽₺¢%]|USD|EUR|GBP|CHF|JPY|INR|kr|zł"
_NUMBER = re.compile(
    rf"(?P<before>[(+-]?) ?(?P<unit>{_UNIT})? ?(?P<sign>[+-]?)(?P<digits>[.,]?\d[\d.,'’ ]*?)"
    rf"(?P<exponent>[eE][+-]?\d+)? ?(?P<after>{_UNIT})?(?P<closed>\)?)"
)
# Its mark may be a decimal one, or may part thousands.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_TOTAL = re.compile(
    r"((grand|sub) ?)?(totals?|sum|average|mean|summe|gesamt|totale|totaal|итого|合計|合计|总计):?",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class _Written:
    sign: str
    digits: str
    exponent: str
    unit: str

    @property
    def mark(self) -> str:
        """Its decimal mark, if it shows which that is."""
        marks = re.findall("[.,]", self.digits)
        if not marks or _AMBIGUOUS.fullmatch(self.digits) and not self.exponent:
            return ""
        return marks[-1] if marks.count(marks[-1]) == 1 else ".,".replace(marks[-1], "")

    def value(self, mark: str) -> float:
        whole, _, fraction = self.digits.partition(mark)
        if not re.fullmatch(r"(\d*|[1-9]\d{0,2}(\D\d{2,3})*\D\d{3}):\d*", f"{whole}:{fraction}"):
            return math.nan
        whole = re.sub(r"\D", "", whole)
        return float(f"{self.sign}{whole}.{fraction}{self.exponent}")


def _written(text: str) -> _Written | None:
    found = len(text) < 60 and _NUMBER.fullmatch(
        unicodedata.normalize("NFKC", text).replace("−", "-")
    )
    if not found or (found["before"] == "(") != bool(found["closed"]):
        return None
    sign = "-" if (found["before"] or found["sign"]) in ("-", "(") else ""
    unit = found["unit"] or found["after"] or ""
    return _Written(sign, found["digits"], found["exponent"] or "", unit)


def loose_value(text: str) -> float:
    """Without the rest of its column, so a lone mark is a decimal one. NaN if it is no number."""
    if not (written := _written(text)):
        return math.nan
    return written.value(written.mark or ("," if "," in written.digits else "."))


def looks_numeric(rows: Sequence[Row], column: str) -> bool:
    """Whether the labels measure something. It refuses numbers that may be codes of classes."""
    by_text = {text: loose_value(text) for text in {row.fields[-1] for row in rows}}
    distinct = set(filter(math.isfinite, by_text.values()))
    if sum(math.isfinite(by_text[row.fields[-1]]) for row in rows) <= len(rows) / 2:
        measures = sum(bool(re.fullmatch(r"\D{0,3}\d[\d.,:/ -]*\D{0,12}", x)) for x in by_text)
        if measures > max(_MOST_WHOLE_NUMBER_CLASSES, len(rows) / 2):
            raise rows[0].error(
                f"{rows[0].fields[-1]!r} is not a plain number, and most rows have such a label of "
                "their own. Write numbers without their unit, or set data.target=class."
            )
        return False
    is_whole, is_few = (
        all(x.is_integer() for x in distinct),
        len(distinct) <= _MOST_WHOLE_NUMBER_CLASSES,
    )
    if is_whole and is_few:
        return False
    has_unit = any((written := _written(text)) and written.unit for text in by_text)
    # A class has several rows, and a code with a point in it is at least 1.
    is_scale = not is_whole and (len(distinct) > len(rows) / 2 or min(distinct) < 1)
    is_a_run = is_whole and len(distinct) > 0.9 * (max(distinct) - min(distinct))
    never_repeats = len(distinct) > 0.9 * len(rows) and not is_a_run
    if has_unit or is_scale or never_repeats or _MEASURE.search(column):
        return True
    some = ", ".join(sorted(by_text, key=by_text.__getitem__)[:3])
    raise UserError(
        f"{rows[0].origin} has {len(distinct):,} numbers as labels ({some}, ...), which may be "
        "classes or measures. Set data.target to class or number."
    )


def decimal_mark(rows: Sequence[Row], delimiter: str = "", usual: str = "") -> str:
    """The one that the column shows, or else the `usual` one. It refuses to guess.

    `delimiter` is that of a text file.
    """
    typed_in = (row for row in rows if not isinstance(row.fields[-1], Number))
    found = [(row, w) for row in typed_in if (w := _written(row.fields[-1]))]
    if shown := next((w.mark for _, w in found if w.mark), usual):
        return shown
    marked = [(row, w.digits) for row, w in found if _AMBIGUOUS.fullmatch(w.digits)]
    plain = [w.digits for _, w in found if w.digits.isdecimal() and not w.exponent]
    # Whatever writes 950 without decimals would not write 1.25 as 1.250.
    mixed = plain and (max(map(len, plain)) > 2 or any(digits[-1] == "0" for _, digits in marked))
    for row, digits in marked:
        if "," in digits or delimiter == ";" or (delimiter and mixed):
            raise row.error(
                f"the {'comma' if ',' in digits else 'point'} in {row.fields[-1]!r} may mark "
                "decimals or thousands. Set data.decimal to point or comma."
            )
    return "."


def numbers(rows: Sequence[Row], mark: str = "") -> np.ndarray:
    """45% is 45. All that have a unit must have the same one."""
    mark, values, unit = mark or decimal_mark(rows), np.empty(len(rows)), ""
    for i, row in enumerate(rows):
        written = _written(text := row.fields[-1])
        values[i] = (
            written.value("." if isinstance(text, Number) else mark) if written else math.nan
        )
        if not (written and abs(values[i]) < 1e30):
            raise row.error(
                f"{text!r} is not a number{f' with the decimal mark {mark!r}' * bool(written)}. "
                "Correct or remove the line. If it lists labels, set data.target=labels."
            )
        if written.unit not in ("", unit := unit or written.unit):
            raise row.error(f"{text!r} has another unit than the {unit} above it. Convert it.")
    return values


def refuse_total(rows: Sequence[Row]) -> None:
    """A spreadsheet may have a sum or a mean below its last row."""
    *above, last = rows
    name, label = " ".join(last.fields[:-1]).strip(), last.fields[-1]
    value = loose_value(label)
    if not above or len(name.split()) > 3 or (label and math.isnan(value)):
        return
    others = np.array([loose_value(row.fields[-1]) for row in above])
    is_sum = len(above) > 2 and value and math.isclose(value, others.sum(), rel_tol=1e-6)
    is_named = _TOTAL.fullmatch(name)
    if not (
        is_named and (is_sum or value not in others) or is_sum and (not name or len(above) > 9)
    ):
        return
    if not is_named and value in others:
        return
    raise last.error(f"{name!r} with {label!r} looks like a total of the rows above. Remove it.")
