"""HTML, whole or a fragment. Each block's text is translated, and every other byte stays."""

import html
import itertools
import re
from collections.abc import Sequence
from html.parser import HTMLParser
from typing import NamedTuple

from xlm.documents.inline import Document, InlineText, Kind

# A sentence runs on through these, and ends at any other element.
_INLINE = {
    "a", "abbr", "b", "bdi", "bdo", "big", "cite", "data", "del", "dfn", "em", "font", "i", "ins",
    "mark", "q", "s", "small", "span", "strike", "strong", "time", "u", "wbr",
}  # fmt: skip
# These are left as they are, with all that they hold. The first two kinds stand within a sentence:
# beside its words, or in place of one.
_ORNAMENTS = {"img", "sub", "sup", "svg"}
_OBJECTS = {"code", "kbd", "math", "samp", "tt", "var", *_ORNAMENTS}
_UNTRANSLATED = {"pre", "script", "style", "template", "textarea", *_OBJECTS}
_VOID = {
    "area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source", "track",
    "wbr",
}  # fmt: skip
_BETWEEN_MENU_ITEMS = re.compile(r"[\s|·•/>»]*")
_SPACES = re.compile(r"[ \t\r\n\f]+")


class _Token(NamedTuple):
    start: int
    kind: Kind | None  # None ends a block


class _Tokenizer(HTMLParser):
    """Finds where each token starts. It ends where the next one does."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.tokens: list[_Token] = []
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self._open: list[str] = []
        self._skipped_depth: int | None = None  # of the element that is left as it is
        self._follows_link = False
        self.feed(text)
        self.close()

    def _add(self, kind: Kind | None) -> None:
        if self._skipped_depth is None:
            line, column = self.getpos()
            self.tokens.append(_Token(self._line_starts[line - 1] + column, kind))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        values = {name: (value or "").lower() for name, value in attrs}
        is_exempt = values.get("translate") == "no" or "notranslate" in values.get("class", "")
        is_skipped = tag in _UNTRANSLATED or is_exempt
        if tag == "a" and self._follows_link:  # Links in a row are a menu, and no sentence.
            self._add(None)
        if tag in _OBJECTS or (tag in _INLINE and is_exempt):
            self._add(Kind.EMPTY if tag in _ORNAMENTS else Kind.OBJECT)
        elif tag in _INLINE:
            self._add(Kind.EMPTY if tag in _VOID else Kind.OPENING)
        else:
            self._add(None)
        if tag in _VOID:
            return
        if is_skipped and self._skipped_depth is None:
            self._skipped_depth = len(self._open)
        self._open.append(tag)

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._add(Kind.EMPTY if tag in _INLINE | _OBJECTS else None)

    def handle_endtag(self, tag: str) -> None:
        self._follows_link = tag == "a"
        if tag in self._open:
            depth = len(self._open) - 1 - self._open[::-1].index(tag)
            del self._open[depth:]
            if self._skipped_depth is not None and depth <= self._skipped_depth:
                is_its_own = depth == self._skipped_depth
                self._skipped_depth = None
                if is_its_own:
                    return
        self._add(Kind.CLOSING if tag in _INLINE else None)

    def handle_data(self, data: str) -> None:
        if not _BETWEEN_MENU_ITEMS.fullmatch(data):
            self._follows_link = False
        self._add(Kind.TEXT)

    def handle_comment(self, data: str) -> None:
        self._add(Kind.EMPTY)

    def handle_decl(self, decl: str) -> None:
        self._add(None)

    def handle_pi(self, data: str) -> None:
        self._add(None)

    def unknown_decl(self, data: str) -> None:
        self._add(None)


class HtmlPage(Document):
    def __init__(self, text: str, encoding: str = "utf-8") -> None:
        """It is written in the same `encoding`, which the page may declare."""
        self._text = text
        self._encoding = encoding
        self._blocks: list[tuple[int, int, InlineText]] = []  # with their start and end
        tokens = [*_Tokenizer(text).tokens, _Token(len(text), None)]
        inline = InlineText()
        start = 0
        for token, following in itertools.pairwise([*tokens, tokens[-1]]):
            if token.kind is None:
                self._add_block(start, token.start, inline)
                inline = InlineText()
                continue
            if not inline.pieces:
                start = token.start
            content = text[token.start : following.start]
            if token.kind is Kind.TEXT:
                content = html.unescape(_SPACES.sub(" ", content))
            inline.add(token.kind, content)
        self.sources = [inline.source.strip(" ") for _, _, inline in self._blocks]

    def _add_block(self, start: int, end: int, inline: InlineText) -> None:
        """The spaces around a block's text are its indentation, and stay."""
        if inline.has_words:
            block = self._text[start:end]
            start += len(block) - len(block.lstrip(" \t\r\n\f"))
            end -= len(block) - len(block.rstrip(" \t\r\n\f"))
            self._blocks.append((start, end, inline))

    def translated(self, translations: Sequence[str], direction: tuple[str, str]) -> bytes:
        parts = []
        position = 0
        for (start, end, inline), translation in zip(self._blocks, translations, strict=True):
            parts += [self._text[position:start], inline.written(translation, _escaped)]
            position = end
        parts.append(self._text[position:])
        return "".join(parts).encode(self._encoding, "xmlcharrefreplace")


def _escaped(text: str) -> str:
    return html.escape(text, quote=False).replace("\xa0", "&nbsp;")
