"""A tagger's training split with a teacher's probabilities. The two models share only the words."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
from etils import epath
from ml_collections import ConfigDict
from scipy.special import softmax

from bert_jax.data.packing import row_length
from bert_jax.errors import UserError
from bert_jax.heads import tagger
from bert_jax.inference.engine import Engine
from bert_jax.io.datasets.spans import Annotated
from bert_jax.io.tables import File
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning
from bert_jax.tasks.common import teacher as teaching
from bert_jax.tasks.tagging.tagged_split import laid_out
from bert_jax.tasks.tagging.tagged_words import Document

# A word alone, or a line that ends in the tag of an entity.
_CONLL_LINE = re.compile(r"\S+|.*\s(O|[BIESLU]-\S+)")


def raw_texts(file: File) -> list[Annotated] | None:
    """Those of a file with a text on each line. None for a table, or for one named as CoNLL."""
    if ".conll" in file.path.name.lower() or (rows := teaching.lines_of(file)) is None:
        return None
    like_conll = [bool(_CONLL_LINE.fullmatch(x := row.fields[0])) and x.isascii() for row in rows]
    if sum(like_conll) > 0.8 * len(rows):
        raise UserError(
            f"{file} seems to have a word on each line, and not a text. If it is a CoNLL file, "
            "give it a name that ends in .conll."
        )
    return [Annotated(row, ()) for row in rows]


def taught_split(
    config: ConfigDict,
    source: Source,
    teacher: Source,
    folder: epath.Path,
    split: finetuning.Split,
    documents: Sequence[Document],
) -> finetuning.Split:
    """`documents` begin with those of the labelled split."""
    words = [[[word.fields[0] for word in s.words] for s in document] for document in documents]
    logits = teaching.logits(config, teacher, folder, words, lambda x: _word_logits(x, words))
    gold = split.labels[split.labels >= 0][:, None] == np.arange(logits.shape[1])
    by_word = teaching.with_labels(softmax(logits / config.objective.temperature, axis=1), gold)

    pieces = [[sentence.pieces for sentence in document] for document in documents]
    windows, homes = laid_out(source.tokenizer, pieces, config.data.max_length, config.data.context)
    longest = row_length(max(len(example.ids) for example in windows))
    targets = np.zeros((len(windows), longest, logits.shape[1]), np.float16)
    targets[homes] = by_word
    return dataclasses.replace(split, examples=windows, labels=targets)


def _word_logits(engine: Engine, documents: Sequence[Sequence[list[str]]]) -> np.ndarray:
    head, length = engine.head(tagger.NAME), engine.length()
    spellings = list({word for document in documents for words in document for word in words})
    ids = dict(zip(spellings, engine.tokenizer.word_ids(spellings), strict=True))
    pieces = [[[ids[word] for word in words] for words in document] for document in documents]
    windows, homes = laid_out(engine.tokenizer, pieces, length, tagger.context_of(head, length))
    outputs = engine.in_order(tagger.TokenClassifier(engine.head_config, len(head.labels)), windows)
    return np.stack([outputs[window][place] for window, place in zip(*homes, strict=True)])
