"""What a reader of a MediaWiki page sees of its prose. List items and headings keep their marks."""

import collections
import html
import re

import mwparserfromhell
from mwparserfromhell import nodes

_NOT_PROSE_TAGS = {"ref", "table", "gallery", "math", "timeline", "imagemap", "source", "score"}
_NOT_PROSE_TAGS |= {"syntaxhighlight", "references", "pre", "chem", "ce", "mapframe", "hiero"}
# The readings that stand above Japanese and Chinese characters.
_NOT_PROSE_TAGS |= {"rt", "rp"}
# A dump lists its own names for these two, but not their older ones. There the extension tells.
_NOT_PROSE_LINK = re.compile(
    r"^\s*(file|image|category):|\.(jpe?g|png|svg|gif|tiff?|ogg|ogv|webm|pdf)\s*$", re.I
)
# Templates that are a part of the sentence, in the larger wikis, by the arguments that they show.
_LAST, _FIRST, _ALL = slice(-1, None), slice(1), slice(None)
_INLINE = {
    **dict.fromkeys(("lang", "langue", "transl", "nowrap", "nobr", "small", "sic"), _LAST),
    **dict.fromkeys(("smallcaps", "polytonisch", "llengua", "lingua"), _LAST),
    **dict.fromkeys(("ill", "interlanguage link", "lien", "nihongo", "ruby", "abbr"), _FIRST),
    **dict.fromkeys(("仮リンク", "読み仮名", "ルビ", "le", "ilh", "не переведено", "нп5"), _FIRST),
    **dict.fromkeys(
        ("date", "date-", "unité", "nombre", "nb", "fecha", "citation étrangère"), _ALL
    ),
}
_INLINE_BY_START = {"lang-": _LAST, "link-": _FIRST, "date de ": slice(3)}
_LEFT_OVER = re.compile(
    r"</?[a-z]+(\s[^<>]{0,300})?/?>|\b(formula|codice)_\d+|__[^\W\d_a-z]+(_[^\W\d_a-z]+)*__"
)
# The wikis with several scripts or standards mark what their converter must leave, or choose among.
_CONVERTED = re.compile(r"-\{((?:(?!-\{).){0,2000}?)\}-", re.S)
_VARIANT = re.compile(
    r"(?:^|;)\s*(?:[^;:]*=>)?\s*((?:zh|sr|kk|uz|ku|tg|iu|gan|shi|crh|ban|sh|wuu)(?:-[a-z]+)*)\s*:",
    re.I,
)


def shown_text(text: str, language: str, counts: collections.Counter[str]) -> str:
    """`language` chooses among variants, as zh-hant does. Otherwise the first is taken."""
    while (
        "-{" in text and (plain := _CONVERTED.sub(lambda m: _variant(m[1], language), text)) != text
    ):
        text = plain
    if not re.search(r"[<\[{]|''|__", text):
        return text
    # An unbalanced '' would keep the parser from seeing the tag or the table around it.
    code = mwparserfromhell.parse(re.sub("'{2,}", "", text), skip_style_tags=True)
    return _LEFT_OVER.sub(" ", _shown(code, counts))


def _variant(rule: str, language: str) -> str:
    if flags := re.match(r"\s*([-A-Z;\s]+|zh[-a-z;\s]*)\|", rule):
        if set(flags[1]) & set("HTDN") or flags[1].strip() == "-":  # A rule for the page.
            return ""
        rule = rule[flags.end() :]
    before, *named = _VARIANT.split(rule)
    variants = {
        code.lower(): text.strip("; \n") for code, text in zip(named[::2], named[1::2], strict=True)
    }
    return (
        rule
        if before.strip() or not variants
        else variants.get(language.lower(), named[1].strip("; \n"))
    )


def _shown(code: mwparserfromhell.wikicode.Wikicode, counts: collections.Counter[str]) -> str:
    shown = []
    for node in code.nodes:
        if isinstance(node, nodes.Template):
            shown.append(_template(node, counts))
        elif isinstance(node, nodes.Wikilink):
            title = str(node.title)
            # A file, a category or another language's page. [[Alien: Covenant]] has a space.
            elsewhere = not node.text and re.match(r"[\w-]+:\S", title)
            if not (elsewhere or _NOT_PROSE_LINK.search(title)):
                shown.append(_shown(node.text or node.title, counts).removeprefix(":"))
        elif isinstance(node, nodes.Tag):
            if str(node.tag).lower() not in _NOT_PROSE_TAGS:
                inner = _shown(node.contents, counts) if node.contents else " "
                shown.append(node.wiki_markup or inner)
        elif isinstance(node, nodes.ExternalLink):
            shown.append(_shown(node.title, counts) if node.title else "")
        elif isinstance(node, nodes.HTMLEntity):
            shown.append(html.unescape(str(node)))
        elif isinstance(node, nodes.Text | nodes.Heading):
            shown.append(str(node))
    return "".join(shown)


def _template(node: nodes.Template, counts: collections.Counter[str]) -> str:
    name = str(node.name).strip().lower()
    if name.startswith("formatnum:"):
        return name.partition(":")[2].strip()
    by_start = (part for start, part in _INLINE_BY_START.items() if name.startswith(start))
    if not (part := _INLINE.get(name) or next(by_start, None)) and name not in ("convert", "cvt"):
        counts["dropped: templates of the wiki"] += 1
        return ""
    given = [_shown(p.value, counts).strip() for p in node.params if not p.showkey]
    is_range = len(given) > 3 and given[2][:1].isdigit()
    return " ".join(filter(None, given[part or slice(4 if is_range else 2)]))
