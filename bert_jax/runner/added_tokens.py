"""Adds whole words to a model's vocabulary, starting each from the pieces that spelt it before."""

import dataclasses
import logging

import numpy as np

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.model.encoder import Params
from bert_jax.storage.source import Source
from bert_jax.text.subwords import Subwords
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
    tokenizer = old.with_words(words)
    size, pieces = max(source.config.vocab_size, len(tokenizer)), old.piece_ids(words)
    _log.info("Added %d tokens to the vocabulary.", len(words))

    def grown(table: np.ndarray, rows: list[np.ndarray]) -> np.ndarray:
        # The rows of a padded table, past the old vocabulary, are used first.
        return np.concatenate([table[: len(old)], np.stack(rows), table[len(tokenizer) :]])

    def read_params() -> Params:
        params = source.read_params()
        if embed := params.get("encoder", {}).get("tokens"):
            table = embed["embedding"]
            embed["embedding"] = grown(table, [table[ids].mean(0) for ids in pieces])
        if (table := params.get("mlm", {}).get("decoder")) is not None:
            params["mlm"]["decoder"] = grown(table, [table[ids].mean(0) for ids in pieces])
        if (bias := params.get("mlm", {}).get("bias")) is not None:
            # A word is no commoner than its rarest piece.
            params["mlm"]["bias"] = grown(bias, [bias[ids].min() for ids in pieces])
        return params

    config = dataclasses.replace(source.config, vocab_size=size)
    return dataclasses.replace(source, config=config, tokenizer=tokenizer, read_params=read_params)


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
