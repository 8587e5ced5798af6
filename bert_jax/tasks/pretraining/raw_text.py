"""Records and a vocabulary, made in the workdir from the text that the config names."""

import dataclasses
import hashlib
import itertools
import logging
import math
import os
import re

from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import Draft, rules
from bert_jax.corpus.documents import as_text, read_documents, read_pieces
from bert_jax.corpus.inputs import find_units
from bert_jax.corpus.prepare import prepare, signature
from bert_jax.corpus.recipe import Recipe
from bert_jax.corpus.shuffle import NoPairs
from bert_jax.corpus.text_layouts import Reading
from bert_jax.data import manifest
from bert_jax.data.manifest import Records
from bert_jax.data.masking import Masking
from bert_jax.errors import UserError
from bert_jax.families import family_of
from bert_jax.runtime import hosts
from bert_jax.storage.source import Source
from bert_jax.tasks.pretraining import made_folders
from bert_jax.tasks.pretraining.pretrain_records import (
    NoRecords,
    named_vocabulary,
    phase_sizes,
    wanted_masking,
)
from bert_jax.text.files import read_tokenizer
from bert_jax.text.learn_bytes import learn_byte_bpe
from bert_jax.text.tokenizer import Tokenizer

_SAMPLED = 200  # Documents.
# A worker takes about as long to start as to prepare so much.
_BYTES_FOR_WORKER, _MOST_WORKERS = 2**22, 32

_log = logging.getLogger(__name__)


def names_text(config: ConfigDict) -> bool:
    """With `data.raw_text`, all data is text but that which is named like records."""
    if not config.data.raw_text:
        return False
    units = find_units([config.data.train or config.data.dir or config.data.dev])
    return not any(re.search(r"\.tf_?record[^/]*$", unit.name) for unit in units)


def learnt_vocabulary(config: ConfigDict, workdir: epath.Path) -> Tokenizer | None:
    """For `data.vocab_size`, unless the config leads to another tokenizer."""
    data = config.data
    if not data.vocab_size or config.mode != "train":
        return None
    named = named_vocabulary(config)
    if not (data.raw_text or named):
        raise UserError("data.vocab_size goes with data.raw_text. Use bert-jax vocab instead.")
    if named or not ((text := data.train or data.dir) and names_text(config)):
        return None
    _check_apart(config, workdir)
    settings = find_units([text]), _reading(config), data.vocab_size, config.lowercase
    name = f"vocab-{hashlib.sha256(repr(settings).encode()).hexdigest()[:24]}"
    with hosts.first_then_others():
        folder = made_folders.folder_for(workdir, name, "vocabulary", settings[0], settings[1:])
        if not (done := folder / "FINISHED").exists():
            _log.info(f"Learning a vocabulary of {data.vocab_size:,} tokens from {text}")
            texts = map(as_text, read_pieces(settings[0], _reading(config)))
            try:
                learnt = learn_byte_bpe(
                    [texts], lambda *_: 1, data.vocab_size, bool(config.lowercase)
                )
            except UserError as error:
                raise UserError(str(error).replace("--size", "data.vocab_size")) from None
            folder.mkdir(parents=True, exist_ok=True)
            learnt.save(folder)
            paths.write_text(done, "")
    return read_tokenizer(folder, config.lowercase)


def choose_length(draft: Draft, source: Source) -> None:
    """A trained model goes on with rows that are as long as the first documents need."""
    if draft["model.lengthen"] and draft["mode"] != "train":
        draft.choose("data.max_length", source.config.max_positions)
    config, shortest = draft.locked(), draft["data.max_length"]
    text = config.data.train or config.data.dir
    is_open = draft.is_unset("data.max_length") and shortest and not config.model.lengthen
    if is_open and config.init and text and config.mode == "train" and names_text(config):
        documents = itertools.islice(read_documents([text], None, _reading(config)), _SAMPLED)
        starts = [" ".join(document)[: 16 * rules.USUAL_LENGTH] for document in documents]
        lengths = list(map(len, source.tokenizer.piece_ids(starts))) or [0]
        length = rules.length_for(lengths, shortest, min(source.limit, rules.USUAL_LENGTH))
        draft.choose("data.max_length", length, "for the lengths of the documents")


def row_lengths(config: ConfigDict) -> tuple[int, ...]:
    """Of the records that raw text gives."""
    data = config.data
    if not data.row_lengths:
        return (data.max_length,)
    if (lengths := tuple(sorted(set(map(int, data.row_lengths))))) != tuple(data.row_lengths):
        raise UserError(f"data.row_lengths is {data.row_lengths}. Give whole numbers that rise.")
    return lengths


def prepared(config: ConfigDict, source: Source, workdir: epath.Path, make: bool) -> Records:
    """Unless the config decides, there are pairs if both the model and the text allow them."""
    data, lengths = config.data, row_lengths(config)
    if not 8 <= lengths[0] <= lengths[-1] <= source.config.max_positions:
        key = "max_length" if lengths == (data.max_length,) else "row_lengths"
        raise UserError(
            f"data.{key} is {data[key]}. Set it from 8 to the model's "
            f"{source.config.max_positions} positions, or use the longer config."
        )
    _check_apart(config, workdir)
    if stored := made_folders.stored_records(config, workdir, source.tokenizer):
        return stored
    # Each phase gets its share of the run's tokens, so that all text is read equally often.
    sizes = zip(lengths, phase_sizes(config, lengths), strict=True)
    tokens = [length * share * rows for length, (share, rows) in sizes]
    if len(lengths) > 1 and not all(tokens):
        raise UserError(
            f"The phase with rows of {lengths[tokens.index(0)]} has no steps or no rows. Raise its "
            "share in train.phases or train.batch_size, or remove it from data.row_lengths."
        )
    shares = tuple(round(count / sum(tokens), 9) for count in tokens) if len(tokens) > 1 else ()
    asked = None if data.pairs == "any" else data.pairs != "none"
    pairs = "nsp" in source.read_params() if asked is None else asked
    # What ALBERT's head for pairs knows is their order.
    by_order = data.pairs == "sop" or (
        data.pairs == "any" and family_of(source.config).pairs == "sop"
    )
    recipe = Recipe(
        max_lengths=lengths,
        length_shares=shares,
        dupe_factor=1,
        held_out=0 if data.dev else data.dev_share,
        nsp=pairs,
        sentence_order=pairs and by_order,
        masking=Masking() if data.row_lengths else wanted_masking(config, Masking()),
        reading=_reading(config),
        dedup=data.dedup,
    )
    try:
        return _with_dev(config, source, workdir, recipe, make)
    except NoRecords:
        if asked or not pairs:
            raise
    except NoPairs as error:
        cause = str(error).partition(". ")[0]
        if asked:
            raise UserError(f"{cause}. Set data.pairs=none.") from None
        _log.info("%s. Training without next-sentence prediction.", cause)
    without_pairs = dataclasses.replace(recipe, nsp=False, sentence_order=False)
    return _with_dev(config, source, workdir, without_pairs, make)


def _reading(config: ConfigDict) -> Reading:
    data = config.data
    return Reading(data.text_field, data.language, data.document, data.encoding)


def _check_apart(config: ConfigDict, workdir: epath.Path) -> None:
    data = config.data
    if any(f"{workdir}/".startswith(f"{data[key]}/") for key in ("dir", "train") if data[key]):
        raise UserError(f"The workdir {workdir} lies in the folder of the text. Name another.")


def _with_dev(
    config: ConfigDict, source: Source, workdir: epath.Path, recipe: Recipe, make: bool
) -> Records:
    def records_of(key: str, text: str, recipe: Recipe) -> Records:
        units, settings = find_units([text]), signature([], source.tokenizer, recipe)
        name = signature(units, source.tokenizer, recipe)
        folder = made_folders.folder_for(workdir, name, key, units, settings, make)
        if not (folder / manifest.MANIFEST_FILE).exists():
            if not make:
                raise NoRecords(f"{workdir} has no records of {text} yet.")
            _log.info("Preparing records of %s", text)
            size = sum(unit.size or math.inf for unit in units)
            workers = min(os.cpu_count() or 1, _MOST_WORKERS, 1 + size / _BYTES_FOR_WORKER)
            summary = prepare([text], source.tokenizer, folder, recipe, int(workers))
            _log.info("; ".join(f"{round(value, 2):,} {name}" for name, value in summary.items()))
        return manifest.read_manifest(folder, source.tokenizer)

    data = config.data
    found = (
        records_of("data.train", text, recipe) if (text := data.train or data.dir) else Records()
    )
    whole = dataclasses.replace(recipe, length_shares=(), dedup=False)
    dev = records_of("data.dev", data.dev, whole).train if data.dev else found.dev
    return dataclasses.replace(found, dev=dev, pairs=recipe.pairs)
