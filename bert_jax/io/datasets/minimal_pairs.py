"""Reads minimal pairs: BLiMP's own files, or any table with their columns."""

from etils import epath

from bert_jax.io.rows import Row
from bert_jax.io.tables import File, open_table

_SENTENCES = ("sentence_good", "sentence_bad")
COLUMNS = (*_SENTENCES, "UID")


def read_pairs(path: epath.Path, encoding: str) -> list[Row]:
    """Rows of the good sentence, the bad one and the paradigm: `UID`, or else the file's name."""
    table = open_table(File(path, encoding), lambda table: table.has(*_SENTENCES))
    if not table.has(*_SENTENCES):
        raise table.lacks(" and ".join(_SENTENCES), "Give its columns those names.")
    rows = table.read(COLUMNS if table.has(*COLUMNS) else _SENTENCES)
    for row in rows:
        row.fields[2:] = ["".join(row.fields[2:]) or path.name.partition(".")[0]]
    return rows
