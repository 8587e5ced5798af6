"""A tagger's data as the words that the model sees, each with its tag in the BIO scheme."""

import bisect
import collections
import dataclasses
import logging
from collections.abc import Iterable, Sequence

from bert_jax.io.datasets import conll
from bert_jax.io.datasets.spans import Annotated
from bert_jax.io.rows import Row
from bert_jax.scoring.entities import Entity, as_bio, entities, standard_tags
from bert_jax.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Sentence:
    # Each has the word and, if there are labels, its tag.
    words: list[Row]
    pieces: list[list[int]]
    # The tags as the file spells them.
    written: list[str]
    # A text with character spans is one sentence. Then these say where each word lies in it.
    annotated: Annotated | None = None
    offsets: Sequence[tuple[int, int]] = ()

    def in_characters(self, found: Iterable[Entity]) -> list[Entity]:
        return [(kind, self.offsets[a][0], self.offsets[b - 1][1]) for kind, a, b in found]


Document = list[Sentence]


def sentences_of(documents: Sequence[Document]) -> list[Sentence]:
    return [sentence for document in documents for sentence in document]


def from_words(documents: Sequence[conll.Document], tokenizer: Tokenizer) -> list[Document]:
    spellings = list({word.fields[0] for d in documents for sentence in d for word in sentence})
    pieces = dict(zip(spellings, tokenizer.word_ids(spellings), strict=True))
    return [
        [Sentence(s, [pieces[w.fields[0]] for w in s], [w.fields[-1] for w in s]) for s in document]
        for document in documents
    ]


def from_spans(texts: Sequence[Annotated], tokenizer: Tokenizer, labelled: bool) -> list[Document]:
    """A word has one tag. So a span grows to whole words, and of two that overlap the longer stays.

    Scores are still those of the spans as they were given.
    """
    documents, odd = [], collections.defaultdict(list)
    for text in texts:
        row, content = text.row, text.row.fields[0]
        if not (words := tokenizer.words_to_tag(content, pieces=True)):
            raise row.error("the text has no printable character. Correct or remove the line.")
        starts, ends = [word.start for word in words], [word.end for word in words]
        taken: set[int] = set()
        kept = []
        for kind, start, end in sorted(text.spans, key=lambda span: span[1] - span[2]):
            own = range(bisect.bisect_right(ends, start), bisect.bisect_left(starts, end))
            if not taken.isdisjoint(own):
                odd["overlap a longer span, and are not trained on"].append(row.line)
                continue
            if not own or starts[own[0]] < start or end < ends[own[-1]]:
                odd["cut a word, and are trained on as whole words"].append(row.line)
            taken.update(own)
            kept += [(kind, own.start, own.stop)] * bool(own)
        tags = as_bio(kept, len(words))
        rows = [
            Row(row.origin, row.line, [content[word.start : word.end], *[tag] * labelled])
            for word, tag in zip(words, tags, strict=True)
        ]
        offsets = list(zip(starts, ends, strict=True))
        documents.append([Sentence(rows, [word.ids for word in words], tags, text, offsets)])
    for problem, lines in odd.items():
        count, first = sum(len(text.spans) for text in texts), sorted(set(lines))[:5]
        _log.warning(
            f"{texts[0].row.origin}: {len(lines):,} of the {count:,} spans {problem}. "
            f"See line {', '.join(map(str, first))}."
        )
    return documents


def to_bio(sentences: Sequence[Sentence], known: Iterable[str] = ()) -> None:
    """Rewrites the tags of entities, in any scheme. `known` tags of that scheme help to tell it."""
    tags = collections.Counter(tag for sentence in sentences for tag in sentence.written)
    mostly_outside = tags["O"] + tags["o"] > tags.total() / 2
    standard = standard_tags(tags, mostly_outside)
    if (wider := standard_tags({*tags, *known}, mostly_outside)).keys() == {*tags, *known}:
        standard = wider
    for sentence in sentences if standard else ():
        for word, tag in zip(sentence.words, sentence.written, strict=True):
            if tag not in standard:
                like = next(other for other in standard if other.upper() != "O")
                raise word.error(f"the tag {tag!r} is neither O nor like {like}. Correct it.")
        found = entities([standard[tag] for tag in sentence.written])
        for word, tag in zip(sentence.words, as_bio(found, len(sentence.words)), strict=True):
            word.fields[-1] = tag
