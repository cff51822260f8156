"""Which scripts a text is written in, and the marks that a wrong encoding leaves."""

import functools
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from xlm.inspection.check import Check, Problem, Rows

_STRAY_SHARE = 0.05  # a script with fewer of the letters than this is reported with its lines

# UTF-8's trailing bytes, as Windows-1252 or Latin-1 shows them.
_TRAIL = "[\x80-\xbf" + bytes(range(0x80, 0xA0)).decode("cp1252", "ignore") + "]"
_DAMAGE = {
    "misdecoded": (
        "line(s) of UTF-8 that was once read in another encoding, as in Ã© for é",
        # Capitals also stand before closing quotes and no-break spaces in sound text.
        rf"[ÃÂ](?![”“’»…\xa0](?:\W|$)){_TRAIL}|â€|ï»¿|[a-z][ÄÅ]{_TRAIL}"
        rf"|(?:[Î-ÑØÙ×]{_TRAIL}){{2}}|(?:[à-é]{_TRAIL}{{2}}){{2}}|ðŸ",
    ),
    "lost_characters": ("line(s) with \ufffd, which stands for a lost character", "\ufffd"),
    "control_characters": (
        "line(s) with control characters",
        "[\0-\x08\x0e-\x1f\x7f-\x84\x86-\x9f]",
    ),
}
# A character that each kind has. Looking codes up in a table is far quicker than searching lines.
_IS_SUSPECT = np.zeros(sys.maxunicode + 1, bool)
_IS_SUSPECT[[*range(0x09), *range(0x0E, 0x20), *range(0x7F, 0xC0)]] = True
_IS_SUSPECT[list(map(ord, "\ufffd€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ"))] = True


def _codes(texts: Sequence[str]) -> np.ndarray:
    return np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")


class Damage(Check):
    def __init__(self) -> None:
        self._kinds = [
            (re.compile(pattern), Problem(key, description))
            for key, (description, pattern) in _DAMAGE.items()
        ]

    def add(self, rows: Rows) -> None:
        (texts,) = rows.sides
        ends, places = (
            np.cumsum(list(map(len, texts))),
            _IS_SUSPECT.take(_codes(texts)).nonzero()[0],
        )
        suspects = np.unique(ends.searchsorted(places, "right")).tolist()
        for pattern, problem in self._kinds:
            problem.add(rows, (index for index in suspects if pattern.search(texts[index])))

    def problems(self) -> list[Problem]:
        return [problem for _, problem in self._kinds]


@functools.cache
def _script(character: str) -> str | None:
    """Unicode names begin with their script, but for a few that belong to none."""
    if unicodedata.category(character) not in ("Lu", "Ll", "Lo"):
        return None
    words = unicodedata.name(unicodedata.normalize("NFKC", character)[0], "UNKNOWN").split()
    return "Han" if words[0] == "CJK" else words[0].title()


class Scripts(Check):
    def __init__(self) -> None:
        self._letters: Counter[str] = Counter()
        self._lines: dict[str, Problem] = {}

    def add(self, rows: Rows) -> None:
        (texts,) = rows.sides
        counts = np.bincount(_codes(texts))
        present: dict[str, str] = {}
        for code in counts.nonzero()[0].tolist():
            if script := _script(chr(code)):
                self._letters[script] += int(counts[code])
                present[script] = present.get(script, "") + chr(code)
        for script, letters in present.items():
            blank = Problem(f"stray_{script.lower()}", f"line(s) with {script} letters")
            found = map(re.compile(f"[{letters}]").search, texts)
            self._lines.setdefault(script, blank).add(rows, (i for i, m in enumerate(found) if m))

    def figures(self) -> dict[str, Any]:
        total = self._letters.total()
        return {f"script_{name}": count / total for name, count in self._letters.most_common()}

    def problems(self) -> list[Problem]:
        rare = _STRAY_SHARE * self._letters.total()
        return [self._lines[name] for name, count in self._letters.most_common() if count < rare]
