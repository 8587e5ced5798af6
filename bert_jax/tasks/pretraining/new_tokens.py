"""Adds to a model's vocabulary, or replaces it. A token starts from the pieces that spelt it."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.families import family_of
from bert_jax.model.encoder import Params
from bert_jax.storage.source import HfExtras, Source
from bert_jax.text.subwords import SPECIAL, Subwords
from bert_jax.text.tokenizer import Tokenizer
from bert_jax.text.wordpiece import WordPiece
from bert_jax.textfiles import read_lines

_log = logging.getLogger(__name__)


def with_tokens(source: Source, tokens: str, encoding: str = "") -> Source:
    """`tokens` is a file with a word on each line, or words with commas between them."""
    old = source.tokenizer
    if not tokens:
        return source
    if not (isinstance(old, WordPiece) or isinstance(old, Subwords) and old.is_wordpiece):
        raise UserError(f"model.add_tokens needs WordPiece, which {source.name} lacks. Remove it.")
    if not (words := _new_words(tokens, encoding, old)):
        return source
    _log.info("Added %d tokens to the vocabulary.", len(words))
    pieces = [[i] for i in range(len(old))] + old.piece_ids(words)
    # The rows of a padded table, past the old vocabulary, are used first.
    pieces += [[i] for i in range(len(pieces), source.config.vocab_size)]
    return _respelt(source, old.with_words(words), pieces)


def with_vocabulary(source: Source, new: Tokenizer) -> Source:
    """The model with another tokenizer, of any kind."""
    old = source.tokenizer
    known = {_meaning(old, i): i for i in reversed(range(len(old)))}
    # It tells a full stop from one after a space, and one part of a character from another.
    same = {(token, old.continues_word[i]): i for i, token in enumerate(old.vocab)}
    meanings = [_meaning(new, i) for i in range(len(new))]
    pieces = [ids or [old.unk_id] for ids in old.word_ids([text for text, _ in meanings])]
    for i, (text, continues) in enumerate(meanings):
        if (own := same.get((new.vocab[i], continues), known.get((text, continues)))) is not None:
            pieces[i] = [own]
        elif continues:  # It was spelt as a word of its own.
            pieces[i][0] = known.get((_meaning(old, pieces[i][0])[0], True), pieces[i][0])
    for role in SPECIAL:
        pieces[getattr(new, f"{role}_id")] = [getattr(old, f"{role}_id")]
    whole = sum(len(ids) == 1 and ids != [old.unk_id] for ids in pieces)
    _log.info(
        f"Of the {len(new):,} new tokens, {whole:,} keep their embeddings, "
        f"{sum(len(ids) > 1 for ids in pieces):,} start from their pieces, and "
        f"{pieces.count([old.unk_id]):,} from [UNK]."
    )
    source = _respelt(dataclasses.replace(source, given=HfExtras()), new, pieces)
    return _with_position_offset(source, family_of(source.config).position_offset(new.pad_id))


def _meaning(tokenizer: Tokenizer, token_id: int) -> tuple[str, bool]:
    """A token's text, and whether it continues a word."""
    text, continues = tokenizer.spelling(token_id), bool(tokenizer.continues_word[token_id])
    return text.removeprefix("##") if continues else text, continues


def _respelt(source: Source, tokenizer: Tokenizer, pieces: Sequence[list[int]]) -> Source:
    """`pieces` has the old ids for each row of the new table."""

    def means(table: np.ndarray) -> np.ndarray:
        return np.stack([table[ids].mean(0) for ids in pieces])

    def read_params() -> Params:
        params = source.read_params()
        if embed := params.get("encoder", {}).get("tokens"):
            embed["embedding"] = means(embed["embedding"])
        if (table := params.get("mlm", {}).get("decoder")) is not None:
            params["mlm"]["decoder"] = means(table)
        if (bias := params.get("mlm", {}).get("bias")) is not None:
            # A word is no commoner than its rarest piece.
            params["mlm"]["bias"] = np.stack([bias[ids].min() for ids in pieces])
        return params

    config = dataclasses.replace(source.config, vocab_size=len(pieces))
    return dataclasses.replace(source, config=config, tokenizer=tokenizer, read_params=read_params)


def _with_position_offset(source: Source, offset: int) -> Source:
    """Where RoBERTa's positions start in their table follows from the id of padding."""
    if offset == (before := source.config.position_offset):
        return source

    def read_params() -> Params:
        params = source.read_params()
        table = params["encoder"]["positions"]
        table["embedding"] = np.pad(table["embedding"][before:], [(offset, 0), (0, 0)])
        return params

    config = dataclasses.replace(source.config, position_offset=offset)
    return dataclasses.replace(source, config=config, read_params=read_params)


def _new_words(tokens: str, encoding: str, tokenizer: Tokenizer) -> list[str]:
    is_file = (
        "/" in tokens or "." in tokens or (len(tokens) < 200 and paths.absolute(tokens).exists())
    )
    entries = read_lines(paths.absolute(tokens), encoding) if is_file else tokens.split(",")
    words = []
    for number, entry in enumerate(entries, 1):
        words += (found := tokenizer.words(entry))
        if len(found) > 1:
            where = f"{tokens}, line {number}" if is_file else "model.add_tokens"
            raise UserError(
                f"{where}: BERT cuts {entry!r} into {found} before it looks anything up, so that "
                "token could never occur. Give single words without punctuation."
            )
    known = set(tokenizer.vocab)
    if repeated := [word for word in words if word in known]:
        _log.info("Already in the vocabulary: %s", ", ".join(repeated[:20]))
    return [word for word in dict.fromkeys(words) if word not in known]
