"""What all formats share: text with inline markup, and a document as a list of such texts."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple


class Kind(Enum):
    TEXT = "text"
    OPENING = "opening"  # a tag
    CLOSING = "closing"
    EMPTY = "empty"  # a tag without a partner, such as a line break
    OBJECT = "object"  # stands for a word, as an image or a piece of code does


class Piece(NamedTuple):
    kind: Kind
    content: Any  # text without escapes, or else whatever the format needs to write it again


@dataclass
class InlineText:
    """The translator sees numbered tags and placeholders, which it carries over."""

    pieces: list[Piece] = field(default_factory=list)

    def add(self, kind: Kind, content: Any) -> None:
        self.pieces.append(Piece(kind, content))

    @property
    def has_words(self) -> bool:
        return any(character.isalpha() for character in self._plain)

    @property
    def _plain(self) -> str:
        return "".join(piece.content for piece in self.pieces if piece.kind is Kind.TEXT)

    def _codes(self) -> list[str]:
        """Return each piece as the translator sees it."""
        name = "x"
        while re.search(rf"[</{{]{name}\d", self._plain):  # The text may have such tags of its own.
            name += "x"
        codes = []
        open_tags = []
        for number, (kind, content) in enumerate(self.pieces):
            if kind is Kind.TEXT:
                codes.append(content)
            elif kind is Kind.OBJECT:
                codes.append(f"{{{name}{number}}}")
            elif kind is Kind.OPENING:
                open_tags.append(number)
                codes.append(f"<{name}{number}>")
            elif kind is Kind.CLOSING and open_tags:
                codes.append(f"</{name}{open_tags.pop()}>")
            else:
                codes.append(f"<{name}{number}/>")
        return codes

    @property
    def source(self) -> str:
        return "".join(self._codes())

    def translated(self, translation: str) -> list[Piece]:
        """Return the pieces of a translation of `source`."""
        markup = {}
        for code, piece in zip(self._codes(), self.pieces, strict=True):
            if piece.kind is not Kind.TEXT:
                markup[code] = piece
        if not markup:
            return [Piece(Kind.TEXT, translation)]
        pieces = []
        for part in re.split(f"({'|'.join(map(re.escape, markup))})", translation):
            if part:
                pieces.append(markup.get(part) or Piece(Kind.TEXT, part))
        return pieces

    def written(self, translation: str, escape: Callable[[str], str]) -> str:
        """Return a translation in a format whose markup is kept as it was read."""
        parts = []
        for kind, content in self.translated(translation):
            parts.append(escape(content) if kind is Kind.TEXT else content)
        return "".join(parts)


class Document:
    """`sources` are its texts to translate."""

    sources: list[str]
    languages: tuple[str, str] = ("", "")  # from which and into which, as far as it says

    def translated(self, translations: Sequence[str], direction: tuple[str, str]) -> bytes:
        raise NotImplementedError
