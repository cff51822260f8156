"""The checks of one language's text that are quick enough to make before every run."""

import re
import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np

from xlm.check.base import SHOWN_PLACES, Check, Problem, Rows, code_points


@dataclass(frozen=True)
class Symptom:
    """A problem that a regular expression finds in a line."""

    key: str
    description: str
    pattern: str


# What Windows-1252 shows for the bytes 0x80 to 0x9f, which are control characters in Latin-1.
_WINDOWS_CHARACTERS = bytes(range(0x80, 0xA0)).decode("cp1252", "ignore")
# One of UTF-8's trailing bytes, as either of those encodings shows it.
_TRAIL = f"[\x80-\xbf{_WINDOWS_CHARACTERS}]"
_MISDECODED = (
    # A Latin-1 letter. But these capitals also precede closing quotes and spaces in correct text.
    rf"[ÃÂ](?![”“’»…\xa0](?:\W|$)){_TRAIL}",
    "â€",  # curly quotes and dashes
    "ï»¿",  # a byte-order mark
    f"[a-z][ÄÅ]{_TRAIL}",  # a letter such as č or ş, inside a word
    f"(?:[Î-ÑØÙ×]{_TRAIL}){{2}}",  # two letters of Greek, Cyrillic, Arabic or Hebrew
    f"(?:[à-é]{_TRAIL}{{2}}){{2}}",  # two characters of three bytes, as in Hindi or Chinese
    "ðŸ",  # an emoji
)
DAMAGE = (
    Symptom(
        key="misdecoded",
        description="line(s) of UTF-8 that was once read in another encoding, as in Ã© for é",
        pattern="|".join(_MISDECODED),
    ),
    Symptom(
        key="lost_characters",
        description="line(s) with \ufffd, which stands for a lost character",
        pattern="\ufffd",
    ),
    Symptom(
        key="control_characters",
        description="line(s) with control characters",
        pattern="[\0-\x08\x0e-\x1f\x7f-\x84\x86-\x9f]",  # but not tabs and line breaks
    ),
)

_MARKUP = (
    Symptom(
        key="markup",
        description="line(s) with tags or entities",
        # HTML's tags and entities, and a wiki's templates and links.
        pattern=r"</\w+>|<\w+ ?/>|<\w+ [\w:-]+=|<br>|&(amp|quot|apos|[lg]t|nbsp|#\d+);|\{\{|\[\[",
    ),
    Symptom(
        key="subwords",
        description="line(s) that are already split into subwords",
        pattern="@@ |^▁",
    ),
    Symptom(
        key="annotations",
        description="line(s) of a word and its tag, or of subtitles' times",
        pattern=r"^\S+( \S+){0,2}[ \t](O|[BI]-[A-Z]+)$|\d --> \d",
    ),
)
_MARKUP_LINES = 100_000  # Only a file's first lines are searched: a format shows from the start.
_MARKUP_SHARE = 0.02  # of the lines; a few such lines are normal in text from the web
_ONE_VALUE_SHARE = 0.1  # of the lines; no real sentence is so common
_SHOWN_CHARACTERS = 40  # of a text that is quoted in a problem's description


def _suspect_characters() -> np.ndarray:
    """Return a table by code point. Each line with `DAMAGE` has a character that is true in it."""
    table = np.zeros(sys.maxunicode + 1, bool)
    table[:0x09] = True
    table[0x0E:0x20] = True
    table[0x7F:0xC0] = True
    for character in _WINDOWS_CHARACTERS + "\ufffd":
        table[ord(character)] = True
    return table


_IS_SUSPECT = _suspect_characters()


class Damage(Check):
    """Finds text that has been through a wrong encoding, and control characters."""

    def __init__(self) -> None:
        self._problems = [Problem(symptom.key, symptom.description) for symptom in DAMAGE]

    def add(self, rows: Rows) -> None:
        # A lookup table is far faster than the patterns, so they see only the rows that it picks.
        texts = rows.texts
        positions = np.flatnonzero(_IS_SUSPECT.take(code_points(texts)))
        row_ends = np.cumsum(list(map(len, texts)))
        suspects = np.unique(row_ends.searchsorted(positions, "right")).tolist()
        for symptom, problem in zip(DAMAGE, self._problems, strict=True):
            search = re.compile(symptom.pattern).search
            problem.add(rows, [index for index in suspects if search(texts[index])])

    def problems(self) -> list[Problem]:
        return self._problems


class Markup(Check):
    """Finds text that is still in some format, such as HTML or CoNLL."""

    def __init__(self) -> None:
        self._searched_lines: Counter[int] = Counter()  # by file
        self._problems = []
        for symptom in _MARKUP:
            problem = Problem(symptom.key, symptom.description, lines_searched=_MARKUP_LINES)
            self._problems.append(problem)

    def add(self, rows: Rows) -> None:
        texts = rows.texts[: _MARKUP_LINES - self._searched_lines[rows.file]]
        self._searched_lines[rows.file] += len(texts)
        for symptom, problem in zip(_MARKUP, self._problems, strict=True):
            search = re.compile(symptom.pattern).search
            problem.add(rows, [index for index, text in enumerate(texts) if search(text)])

    def problems(self) -> list[Problem]:
        tolerated = _MARKUP_SHARE * self._searched_lines.total()
        return [problem for problem in self._problems if problem.count > tolerated]


class OneValue(Check):
    """Finds a text that fills a side, as a mark for a missing translation does."""

    def __init__(self) -> None:
        self._lines = 0
        self._problem_of_text: dict[str, Problem] = {}

    def add(self, rows: Rows) -> None:
        texts = rows.texts
        self._lines += len(texts)
        counts = Counter(texts)
        del counts[""]  # Blank sides are a problem of their own.
        if not counts:
            return
        # Only a text that fills this block is remembered, which bounds the memory.
        commonest, count = counts.most_common(1)[0]
        if count > max(1, _ONE_VALUE_SHARE * len(texts)):
            description = f"line(s) that are just {commonest[:_SHOWN_CHARACTERS]!r}"
            problem = self._problem_of_text.setdefault(commonest, Problem("one_value", description))
            problem.add(rows, [index for index, text in enumerate(texts) if text == commonest])

    def problems(self) -> list[Problem]:
        # In a tiny corpus, a few repeats are a large share and still mean nothing.
        tolerated = max(SHOWN_PLACES, _ONE_VALUE_SHARE * self._lines)
        for problem in self._problem_of_text.values():
            if problem.count > tolerated:
                return [problem]
        return []
