"""From a document as it was found to clean sentences.

The kinds of `Raw`:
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
import re
from collections.abc import Iterable, Iterator

import mwparserfromhell
import sentencex
from mwparserfromhell import nodes

from bert_jax.corpus.layouts import Raw, blocks, is_hard_wrapped

MAX_SENTENCE_CHARACTERS = 50_000

_HEADINGS = "dropped: headings, list items and lines of markup"
_NOT_PROSE_TAGS = {"ref", "table", "gallery", "math", "timeline", "imagemap", "source", "score"}
_NOT_PROSE_TAGS |= {"syntaxhighlight", "references", "pre", "chem", "ce"}
# Other languages have their own word for "File", so the extension tells.
_NOT_PROSE_LINK = re.compile(
    r"^\s*(file|image|category):|\.(jpe?g|png|svg|gif|tiff?|ogg|ogv|webm|pdf)\s*$", re.I
)
# Templates whose last unnamed argument is a part of the sentence.
_INLINE_TEMPLATES = {"lang", "nowrap", "transl", "small", "nobr", "sic", "smallcaps"}
_MARKUP = re.compile(r'\{\{|\}\}|\[\[|\]\]|\{\||\|\}|\|\||^[|!*#:;=]|thumb\||\w="')
_TAG = re.compile(r"</?[a-z]+(\s[^<>]{0,300})?/?>|\b(formula|codice)_\d+|__[A-Z]+__")
# What is left of a bracket once the templates in it are gone.
_HOLES = re.compile(r" ?\([ ,;:\"]{0,20}\)|(?<=\()[ ,;:]{1,20}|[ ,;]{1,20}(?=\))")


def sentences(raw: Raw, language: str, counts: collections.Counter[str]) -> list[str]:
    """`counts` is told what was read and left out."""
    if raw.kind == "dropped":
        counts[f"dropped: {raw.text}"] += 1
        return []
    if raw.kind == "sentences":
        found = [chunk for line in raw.text.split("\n") if line for chunk in _chunks(line)]
    else:
        found = list(split_sentences(_paragraphs(raw, counts), language))
    counts["documents" if found else "dropped: empty or title-only documents"] += 1
    return found


def split_sentences(paragraphs: Iterable[str], language: str = "en") -> Iterator[str]:
    for paragraph in paragraphs:
        for chunk in _chunks(paragraph):
            yield from filter(None, map(str.strip, sentencex.segment(language, chunk)))


def _paragraphs(raw: Raw, counts: collections.Counter[str]) -> Iterable[str]:
    kind, text = raw.kind, raw.text
    if kind == "markup":
        return _prose_lines(_without_markup(text), counts)
    if kind == "article":
        text = html.unescape(html.unescape(text))  # Some versions escape twice.
        return _prose_lines("\n".join(map(_without_markup, text.split("\n"))), counts)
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
        return map(" ".join, blocks(lines))
    return lines


def _without_markup(text: str) -> str:
    if not re.search(r"[<\[{]|''", text):
        return text
    # An unbalanced '' would keep the parser from seeing the tag or the table around it.
    code = mwparserfromhell.parse(re.sub("'{2,}", "", text), skip_style_tags=True)
    return _TAG.sub(" ", _shown(code))


def _shown(code: mwparserfromhell.wikicode.Wikicode) -> str:
    """What a reader of the page sees of its prose. List items and headings keep their marks."""
    shown = []
    for node in code.nodes:
        if isinstance(node, nodes.Template):
            name = str(node.name).strip().lower()
            is_measure = name in ("convert", "cvt")
            if is_measure or name in _INLINE_TEMPLATES or name.startswith("lang-"):
                given = [_shown(p.value).strip() for p in node.params if not p.showkey]
                is_range = len(given) > 3 and given[2][:1].isdigit()
                shown.append(" ".join(given[: 4 if is_range else 2] if is_measure else given[-1:]))
        elif isinstance(node, nodes.Wikilink):
            title = str(node.title)
            # A file, a category or another language's page. [[Alien: Covenant]] has a space.
            elsewhere = not node.text and re.match(r"[\w-]+:\S", title)
            if not (elsewhere or _NOT_PROSE_LINK.search(title)):
                shown.append(_shown(node.text or node.title))
        elif isinstance(node, nodes.Tag):
            if str(node.tag).lower() not in _NOT_PROSE_TAGS:
                shown.append(node.wiki_markup or (_shown(node.contents) if node.contents else " "))
        elif isinstance(node, nodes.ExternalLink):
            shown.append(_shown(node.title) if node.title else "")
        elif isinstance(node, nodes.HTMLEntity):
            shown.append(html.unescape(str(node)))
        elif isinstance(node, nodes.Text | nodes.Heading):
            shown.append(str(node))
    return "".join(shown)


def _prose_lines(text: str, counts: collections.Counter[str]) -> list[str]:
    """As in the paper: Wikipedia's passages, without lists, tables and headings."""
    lines = [" ".join(line.split()) for line in text.split("\n") if line.strip()]
    # WikiExtractor writes a heading as a few words with a full stop, between long paragraphs.
    has_paragraphs = any(len(line) > 200 for line in lines)

    def is_heading(line: str) -> bool:
        return (
            has_paragraphs and len(line) < 60 and line.count(" ") < 5 and line[-1] not in "。！？"
        )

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
