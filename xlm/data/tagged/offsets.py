"""From a text with spans of characters, as annotation tools export it, to words with tags."""

import bisect
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import regex

from xlm.data.languages import UNSPACED
from xlm.data.tagged.schemes import OUTSIDE
from xlm.text.tokenizer import normalise

# What an offset counts. Tools that run in a browser count UTF-16, in which an emoji is two.
# With "nfc" and "lf", the tool has counted the characters after normalising the text or its CRLF.
UNITS = ("characters", "utf-16", "utf-8", "nfc", "lf")

# Letters and digits, with the marks of 1,000.5, or else one character as a reader sees it.
_WORD = regex.compile(
    rf"(?V1)(?:[[\w--[\p{{M}}\p{{Cf}}]]--{UNSPACED}][\p{{M}}\u200c\u200d]*|(?<=\d)[.,](?=\d))+"
    r"|(?=[^\s\u200b\ufeff])\X"
)


def find_words(text: str) -> list[tuple[int, int]]:
    """Return each word's start and end, in characters.

    A punctuation mark is a word, and so is each character of a script that has no spaces.
    """
    return [match.span() for match in _WORD.finditer(text)]


@dataclass(frozen=True)
class Annotation:
    start: int
    end: int
    type: str
    quote: str | None = None  # the span's text, which some tools export too


def locate(
    text: str, annotations: Sequence[Annotation], unit: str
) -> tuple[str, list[Annotation] | None]:
    """Return the text that was counted, and the spans in its characters, if all fit it."""
    if unit == "nfc":
        text = normalise(text)
    elif unit == "lf":
        text = text.replace("\r\n", "\n")
    offsets: Sequence[int] = range(len(text) + 1)  # of each character, and of the end
    if unit == "utf-16":
        offsets = [0, *itertools.accumulate(len(char.encode("utf-16-le")) // 2 for char in text)]
    elif unit == "utf-8":
        offsets = [0, *itertools.accumulate(len(char.encode()) for char in text)]

    located = []
    for annotation in annotations:
        if not 0 <= annotation.start < annotation.end <= offsets[-1]:
            return text, None
        start = bisect.bisect_left(offsets, annotation.start)
        end = bisect.bisect_left(offsets, annotation.end)
        if annotation.quote and _visible(annotation.quote) != _visible(text[start:end]):
            return text, None
        located.append(Annotation(start, end, annotation.type))
    return text, located


def _visible(text: str) -> str:
    # Label Studio writes a line break in a quote as a backslash and an n.
    return "".join(normalise(text).replace("\\n", " ").split())


def count_fitting_edges(text: str, annotations: Sequence[Annotation], unit: str) -> int:
    """Count the spans' starts and ends that are those of words. The right unit has the most."""
    text, located = locate(text, annotations, unit)
    if located is None:
        return -2 * len(annotations)
    words = find_words(text)
    starts = {start for start, _ in words}
    ends = {end for _, end in words}
    fitting = 0
    for annotation in located:
        if annotation.start in starts:
            fitting += 1
        if annotation.end in ends:
            fitting += 1
    return fitting


def tag_words(text: str, annotations: Sequence[Annotation]) -> tuple[list[str], list[str], int]:
    """Return the words, their BIO tags, and how many spans gave way to a longer one."""
    outermost = _outermost(annotations)
    edges: set[int] = set()
    for annotation in outermost:
        edges.update((annotation.start, annotation.end))
    places = _cut_at(text, find_words(text), edges)

    starts = [start for start, _ in places]
    tags = [OUTSIDE] * len(places)
    for annotation in outermost:
        first = bisect.bisect_left(starts, annotation.start)
        for index in range(first, bisect.bisect_left(starts, annotation.end)):
            letter = "B" if index == first else "I"
            tags[index] = f"{letter}-{annotation.type}"
    words = [normalise(text[start:end]) for start, end in places]
    return words, tags, len(set(annotations)) - len(outermost)


def _outermost(annotations: Sequence[Annotation]) -> list[Annotation]:
    """A word has one tag, so of spans that overlap the longest is kept, or else the first."""
    kept = []
    covered: set[int] = set()
    for annotation in sorted(annotations, key=lambda span: (span.start - span.end, span.start)):
        characters = range(annotation.start, annotation.end)
        if covered.isdisjoint(characters):
            covered.update(characters)
            kept.append(annotation)
    return kept


def _cut_at(
    text: str, places: Sequence[tuple[int, int]], edges: Collection[int]
) -> list[tuple[int, int]]:
    """Cut words where a span has its edge, as after a name with a suffix, but not at an accent."""
    pieces = []
    for start, end in places:
        for place in range(start + 1, end):
            if place in edges and not regex.match(r"\p{M}", text[place]):
                pieces.append((start, place))
                start = place
        pieces.append((start, end))
    return pieces
