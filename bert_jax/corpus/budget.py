"""How much of a corpus to read for a number of tokens, and how much disk that will take."""

import dataclasses
import logging
import pathlib
import re
import shutil
from collections.abc import Sequence

from etils import epath

from bert_jax import paths
from bert_jax.corpus.counts import by_name
from bert_jax.corpus.inputs import Unit
from bert_jax.corpus.recipe import Recipe
from bert_jax.corpus.tokenized import read_chunks, tokenize_chunk
from bert_jax.errors import UserError
from bert_jax.text.tokenizer import Tokenizer

# About that of English, for a vocabulary that is yet to be learnt.
CHARACTERS_OF_TOKEN = 4
_SAMPLED_FILES, _SAMPLED_CHARACTERS = 8, 250_000
# The bytes of text in one that is compressed, and those of the scratch folder and of one pass's
# records for each byte of text.
_UNPACKED, _SCRATCH, _RECORDS = 3, 2.2, 1.6
_PACKED = re.compile(r"\.(parquet|gz|bz2|xz|zst|zip|tgz)$", re.IGNORECASE)

_log = logging.getLogger(__name__)


def spread(units: Sequence[Unit], characters: float) -> list[Unit]:
    """The start of each file, in proportion to its size."""
    sizes = (
        [_text_bytes(unit) for unit in units] if all(x.size for x in units) else [1] * len(units)
    )
    of_byte = characters / sum(sizes)
    return [
        dataclasses.replace(unit, characters=max(1, round(of_byte * size)))
        for unit, size in zip(units, sizes, strict=True)
    ]


def for_tokens(units: Sequence[Unit], tokenizer: Tokenizer, recipe: Recipe) -> list[Unit]:
    """What gives about `recipe.tokens` after the steps, as a sample of the files shows."""
    sample = units[:: -(-len(units) // _SAMPLED_FILES)]
    characters = tokens = 0
    share = _SAMPLED_CHARACTERS * _SAMPLED_FILES // len(sample)
    for unit in (dataclasses.replace(unit, characters=share) for unit in sample):
        for chunk in read_chunks([unit], recipe):
            characters += sum(len(raw.text) for _, raw in chunk)
            tokens += by_name(tokenize_chunk(chunk, tokenizer, recipe)[1].sizes).get(
                "tokens read", 0
            )
    if not tokens:
        raise UserError(
            f"The steps keep nothing of a sample of {characters:,} characters, so it is not known "
            "how much to read. Loosen them, or leave out --tokens."
        )
    return spread(units, recipe.tokens * characters / tokens)


def check_space(
    units: Sequence[Unit], recipe: Recipe, scratch: pathlib.Path, output: epath.Path
) -> None:
    """The estimate is rough, so only a third of it is a reason to refuse."""
    text = sum(min(_text_bytes(unit), unit.characters or _text_bytes(unit)) for unit in units)
    lengths = 1 if recipe.length_shares else len(set(recipe.max_lengths))
    working, records = _SCRATCH * text, _RECORDS * text * lengths * recipe.dupe_factor
    # The tokenized text is deleted before the records are written.
    needed = working if paths.is_remote(output) else max(working, working / 2 + records)
    place = next(folder for folder in scratch.parents if folder.exists())
    free = shutil.disk_usage(place).free
    about = f"about {working / 1e9:,.1f} GB of scratch space and {records / 1e9:,.1f} GB of records"
    lack = f"This will take {about}, and {place} has {free / 1e9:,.1f} GB free."
    if free < needed / 3:
        raise UserError(
            f"{lack} Make room, take less with --tokens, or write to a bucket, with TMPDIR on a "
            "large disk."
        )
    if free < needed:
        _log.warning(f"{lack} If it fills up, make room and run the command again.")
    elif needed > 1e9:
        _log.info(f"This will take {about}.")


def _text_bytes(unit: Unit) -> int:
    return unit.size * (_UNPACKED if _PACKED.search(unit.name) else 1)
