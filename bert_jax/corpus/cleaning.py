"""From a document as it was found to clean text, and from that to sentences.

The kinds of `RawDocument`:
  sentences  a sentence on each line
  prose      a paragraph on each line
  wrapped    hard-wrapped paragraphs with blank lines between them
  text       a record's field, which is prose or wrapped
  book       wrapped, from Project Gutenberg
  markup     an article in MediaWiki's markup
  article    an article from WikiExtractor, which leaves some markup in
  wikitext   an article of the WikiText sets
  wiki40b    an article of Wiki-40B
  dropped    no text, but the name of what was left out
"""

import collections
import html
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import sentencex

from bert_jax.corpus.text_layouts import SENTENCE_END, RawDocument, blocks, is_hard_wrapped
from bert_jax.corpus.wiki_markup import shown_text
from bert_jax.text.tokenizer import UNSPACED

MAX_SENTENCE_CHARACTERS = 50_000

_HEADINGS = "dropped: headings, list items and lines of markup"
_MARKUP = re.compile(r'\{\{|\}\}|\[\[|\]\]|\{\||\|\}|\|\||^[|!*#:;=]|thumb\||\w="')
# What is left of a bracket once the templates in it are gone.
_HOLES = re.compile(
    r" ?\([ ,;:\"]{0,20}\)|(?<=\()[ ,;:]{1,20}|[ ,;]{1,20}(?=\))"
    r"|（[ ，、；：,;:]{0,20}）|(?<=（)[ ，、；：]{1,20}|[ ，、；]{1,20}(?=）)"
)
# Chinese and Japanese, with their punctuation. A line's end inside them is no space.
_IDEOGRAPHIC = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uff9f]")


class Piece(NamedTuple):
    """A sentence, or a whole line."""

    # What parts it from the piece before: a space, one or two newlines, or nothing.
    separator: str
    text: str
    # The line that it is in.
    line: str


def clean_text(raw: RawDocument, language: str, counts: collections.Counter[str]) -> str:
    """A paragraph on each line. `counts` is told what was left out."""
    if raw.kind == "dropped":
        counts[f"dropped: {raw.text}"] += 1
        return ""
    text = re.sub(r"\n\n\n+", "\n\n", "\n".join(_paragraphs(raw, language, counts))).strip()
    counts["dropped: empty or title-only documents"] += not text
    return text


def pieces(text: str, kind: str, language: str, by_sentence: bool = True) -> Iterator[Piece]:
    """Where a file has a sentence on each line, the end of one stands for a space."""
    before, breaks = "", 0
    for line in map(str.strip, text.split("\n")):
        breaks += 1
        is_split = by_sentence and kind != "sentences"
        for each in split_sentences([line], language) if is_split else filter(None, _chunks(line)):
            if breaks == 1 and kind == "sentences" and SENTENCE_END.search(before[-10:]):
                breaks = 0
            space = " " * (needs_space(before, each) and not each.startswith(" "))
            yield Piece(("\n" * min(breaks, 2) or space) * bool(before), each, line)
            before, breaks = each, 0


def split_sentences(paragraphs: Iterable[str], language: str = "en") -> Iterator[str]:
    for paragraph in paragraphs:
        for chunk in _chunks(paragraph):
            yield from filter(None, map(str.strip, sentencex.segment(language, chunk)))


def needs_space(before: str, after: str) -> bool:
    return not (_IDEOGRAPHIC.match(before[-1:]) and _IDEOGRAPHIC.match(after))


def joined(lines: Iterable[str]) -> str:
    pairs = itertools.pairwise(["", *lines])
    return "".join(
        " " * bool(before and needs_space(before, line)) + line for before, line in pairs
    )


def _paragraphs(raw: RawDocument, language: str, counts: collections.Counter[str]) -> Iterable[str]:
    kind, text = raw.kind, raw.text
    if kind == "markup":
        return _prose_lines(shown_text(text, language, counts), counts)
    if kind == "article":
        text = html.unescape(html.unescape(text))  # Some versions escape twice.
        return _prose_lines(
            "\n".join(shown_text(x, language, counts) for x in text.split("\n")), counts
        )
    if kind == "wiki40b":
        kept = re.findall(r"_START_PARAGRAPH_\s*(.*?)\s*(?=_START_|$)", text, re.S)
        return "_NEWLINE_".join(kept).split("_NEWLINE_")
    if kind == "wikitext":
        counts["dropped: WikiText's <unk>"] += text.count("<unk>")
        text = re.sub(r"^= .* =$| ?<unk>", "", re.sub(r" @([-.,])@ ", r"\1", text), flags=re.M)
    if kind == "book":
        text = re.sub(r"\[Illustration[^\]]{0,2000}\]", "", text).replace("_", "")
        text = re.sub(r"\A\s*(Produced|Transcribed|E-text prepared) (by|from) (.+\n)+", "", text)
    lines = [line.strip() for line in text.split("\n")]
    if kind in ("wrapped", "book") or (kind == "text" and is_hard_wrapped(lines[:2000])):
        return (f"{joined(block)}\n" for block in blocks(lines))
    return lines


def _prose_lines(text: str, counts: collections.Counter[str]) -> list[str]:
    """As in the paper: Wikipedia's passages, without lists, tables and headings."""
    lines = [" ".join(line.split()) for line in text.split("\n") if line.strip()]
    # WikiExtractor writes a heading as a few words with a full stop, between long paragraphs.
    has_paragraphs = any(len(line) > 200 for line in lines)

    def is_heading(line: str) -> bool:
        # A script without spaces has a whole sentence where another has a few words.
        is_unspaced = _IDEOGRAPHIC.search(line) or UNSPACED.search(line)
        is_short = len(line) < (20 if is_unspaced else 60) and line.count(" ") < 5
        return has_paragraphs and is_short and line[-1] not in "。！？」』।؟۔።။។"

    kept = [_HOLES.sub("", x) for x in lines if not (is_heading(x) or _MARKUP.search(x))]
    counts[_HEADINGS] += len(lines) - len(kept)
    return kept


def _chunks(text: str) -> Iterator[str]:
    """Cuts an oversize line, at spaces where it has them."""
    start = 0
    while len(text) - start > MAX_SENTENCE_CHARACTERS:
        limit = start + MAX_SENTENCE_CHARACTERS
        stop = text.rfind(". ", limit - 1000, limit) + 1 or text.rfind(" ", limit - 1000, limit) + 1
        yield text[start : stop or limit]
        start = stop or limit
    yield text[start:]
