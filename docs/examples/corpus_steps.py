"""Steps for `bert-jax prepare --step`. Each gives a document, or None to drop it."""

from bert_jax import core

FEWEST_WORDS = 16


def long_enough(document):
    return document if len(document.text.split()) >= FEWEST_WORDS else None


def without_links(document):
    lines = [line for line in document.text.split("\n") if "://" not in line]
    return core.Document("\n".join(lines), document.columns)
