"""Inspecting a corpus in one pass and in bounded memory, with the checks that every run makes."""

import dataclasses
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xlm.data.cache import Cache
from xlm.data.reader import Block, Findings, read_source
from xlm.data.sources import Source, few_pairs

Place = tuple[int, int]  # a file's index and a line number
Rows = Block  # has one side or two, and its `file` is an index over all sources' files

_PLACES = 5
PADDING = 10  # characters added to each length, so that short lines may differ more
UNEQUAL = np.log(2)  # a length ratio this far from the corpus's median is reported
_MAX_SHIFT = 5
_SHIFTS = [shift for shift in range(-_MAX_SHIFT, _MAX_SHIFT + 1) if shift]
# The CUSUM drift that each row subtracts, and the detection threshold.
_SHIFT_DRIFT, _UNEQUAL_DRIFT, _OF_CHANCE, _THRESHOLD = 0.06, 0.03, 0.8, 10
# UTF-8's trailing bytes, as Windows-1252 or Latin-1 shows them.
_TRAIL = "[\x80-\xbf" + bytes(range(0x80, 0xA0)).decode("cp1252", "ignore") + "]"
DAMAGE = {
    "misdecoded": (
        "line(s) of UTF-8 that was once read in another encoding, as in Ã© for é",
        # These capitals also precede closing quotes and no-break spaces in correct text.
        rf"[ÃÂ](?![”“’»…\xa0](?:\W|$)){_TRAIL}|â€|ï»¿|[a-z][ÄÅ]{_TRAIL}"
        rf"|(?:[Î-ÑØÙ×]{_TRAIL}){{2}}|(?:[à-é]{_TRAIL}{{2}}){{2}}|ðŸ",
    ),
    "lost_characters": ("line(s) with \ufffd, which stands for a lost character", "\ufffd"),
    "control_characters": (
        "line(s) with control characters",
        "[\0-\x08\x0e-\x1f\x7f-\x84\x86-\x9f]",
    ),
}
# Each kind of damage has one of these characters. A lookup table is far faster than a regex.
_IS_SUSPECT = np.zeros(sys.maxunicode + 1, bool)
_IS_SUSPECT[[*range(0x09), *range(0x0E, 0x20), *range(0x7F, 0xC0)]] = True
_IS_SUSPECT[list(map(ord, "\ufffd€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ"))] = True
_MARKUP = {
    "markup": (
        "line(s) with tags or entities, which are read as text",
        r"</\w+>|<\w+ ?/>|<\w+ [\w:-]+=|<br>|&(amp|quot|apos|[lg]t|nbsp|#\d+);|\{\{|\[\[",
    ),
    "subwords": ("line(s) that are already split into subwords", "@@ |^▁"),
    "annotations": (
        "line(s) of a word and its tag, or of subtitles' times, which are read as text",
        r"^\S+( \S+){0,2}[ \t](O|[BI]-[A-Z]+)$|\d --> \d",
    ),
}
_MARKUP_LINES, _MARKUP_SHARE, _ONE_VALUE_SHARE = 100_000, 0.02, 0.1
MOST_REMEMBERED = 250_000  # distinct lines, for each check


@dataclass
class Problem:
    key: str
    description: str  # follows the count, as in "12 repeated lines"
    count: int = 0
    places: list[Place] = field(default_factory=list)  # the first few

    def add(self, rows: Rows, indices: Iterable[int]) -> None:
        for index in indices:
            self.count += 1
            if len(self.places) < _PLACES:
                self.places.append((rows.file, rows.lines[index]))

    def describe(self, files: Sequence[str]) -> str:
        by_file: dict[int, list[str]] = {}
        for file, line in self.places:
            by_file.setdefault(file, []).append(str(line))
        places = [
            f"{files[file]}, line{'s' * (len(lines) > 1)} {', '.join(lines)}"
            for file, lines in by_file.items()
        ]
        more = " …" if self.count > len(self.places) else ""
        return f"{self.count:,} {self.description}: {'; '.join(places)}{more}"


class Check:
    def add(self, rows: Rows) -> None:
        raise NotImplementedError

    def figures(self) -> dict[str, Any]:
        return {}

    def problems(self) -> list[Problem]:
        return []


class Alignment(Check):
    """Detects misaligned parallel text from sentence lengths alone.

    A translation's length follows its source's. Where a line has gone missing on one side, lengths
    fit a neighbouring row better than their own from there on. A running sum of that evidence
    (Page's CUSUM) tells a shift from noise, and its last zero is where the shift begins.
    """

    def __init__(self) -> None:
        self._pairs = 0
        self._median_log_ratio: float | None = None  # the median log ratio of lengths
        self._blank = Problem("blank_sides", "pair(s) with a blank side")
        self._identical = Problem("identical_sides", "pair(s) with identical sides")
        self._unequal = Problem("unequal_sides", "pair(s) with wildly unequal sides")
        self._slip = Problem("slipped_alignment", "place from which the sides seem out of step")
        # One sum for each shift, and one for a run of unequal pairs, the sign of a larger shift.
        self._evidence = np.zeros(len(_SHIFTS) + 1)
        self._since: list[Place | None] = [None] * len(self._evidence)

    def add(self, rows: Rows) -> None:
        first, second = (np.fromiter(map(len, side), int) for side in rows.sides)
        whole = (first > 0) & (second > 0)
        self._pairs += int(whole.sum())
        self._blank.add(rows, np.flatnonzero(~whole & (first + second > 0)))
        pairs = enumerate(zip(*rows.sides, strict=True))
        self._identical.add(rows, (index for index, (a, b) in pairs if a and a == b))
        if not whole.any():
            return
        sizes, other_sizes = np.log(first + PADDING), np.log(second + PADDING)
        if self._median_log_ratio is None:
            self._median_log_ratio = float(np.median((sizes - other_sizes)[whole]))
        sizes -= self._median_log_ratio
        misfit = np.abs(sizes - other_sizes)
        unequal = whole & (misfit > UNEQUAL)
        self._unequal.add(rows, np.flatnonzero(unequal))
        if not self._slip.count:
            shifted = np.abs(sizes - np.stack([np.roll(other_sizes, -shift) for shift in _SHIFTS]))
            gains = np.minimum(misfit, 1) - np.minimum(shifted, 1) - _SHIFT_DRIFT
            # Loose translations are often unequal, but far less often than unrelated lines.
            chance = np.convolve((shifted > UNEQUAL).mean(0), np.full(41, 1 / 41))[20:-20]
            drift = np.maximum(_UNEQUAL_DRIFT, _OF_CHANCE * (chance - 2 * _UNEQUAL_DRIFT))
            self._update_cusum(rows, np.vstack([gains, unequal - drift]) * whole)

    def _update_cusum(self, rows: Rows, gains: np.ndarray) -> None:
        """Update the CUSUM with `gains` [kinds of evidence, rows], and record a detection."""
        sums = np.cumsum(np.hstack([self._evidence[:, None], gains]), axis=1)
        evidence = sums - np.minimum.accumulate(np.minimum(sums, 0), axis=1)  # never below zero
        enough = np.flatnonzero(evidence.max(0) > _THRESHOLD)
        end = enough[0] if len(enough) else len(rows)
        for kind, history in enumerate(evidence[:, : end + 1]):
            if len(zeros := np.flatnonzero(history == 0)):
                self._since[kind] = (rows.file, rows.lines[min(zeros[-1], len(rows) - 1)])
        self._evidence = evidence[:, end]
        if len(enough) and (since := self._since[int(self._evidence.argmax())]):
            self._slip.count, self._slip.places = 1, [since]

    def figures(self) -> dict[str, Any]:
        return {"pairs": self._pairs}

    def problems(self) -> list[Problem]:
        return [self._slip, self._blank, self._identical, self._unequal]


def code_points(texts: Sequence[str]) -> np.ndarray:
    return np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")


class Damage(Check):
    def __init__(self) -> None:
        self._kinds = [
            (re.compile(pattern), Problem(key, description))
            for key, (description, pattern) in DAMAGE.items()
        ]

    def add(self, rows: Rows) -> None:
        (texts,) = rows.sides
        ends = np.cumsum(list(map(len, texts)))
        places = _IS_SUSPECT.take(code_points(texts)).nonzero()[0]
        suspects = np.unique(ends.searchsorted(places, "right")).tolist()
        for pattern, problem in self._kinds:
            problem.add(rows, (index for index in suspects if pattern.search(texts[index])))

    def problems(self) -> list[Problem]:
        return [problem for _, problem in self._kinds]


class Markup(Check):
    """Finds text that is still in some format. A few such lines are normal on the web."""

    def __init__(self) -> None:
        self._lines = 0
        self._problems = [Problem(key, about) for key, (about, _) in _MARKUP.items()]

    def add(self, rows: Rows) -> None:
        texts = rows.sides[0][: max(0, _MARKUP_LINES - self._lines)]
        self._lines += len(texts)
        for problem, (_, pattern) in zip(self._problems, _MARKUP.values(), strict=True):
            matches = map(re.compile(pattern).search, texts)
            problem.add(rows, (index for index, match in enumerate(matches) if match))

    def problems(self) -> list[Problem]:
        return [each for each in self._problems if each.count > _MARKUP_SHARE * self._lines]


class OneValue(Check):
    """Finds a text that fills a side, as a mark for a missing translation does."""

    def __init__(self) -> None:
        self._lines, self._found = 0, dict[str, Problem]()

    def add(self, rows: Rows) -> None:
        (texts,) = rows.sides
        self._lines += len(texts)
        for text, count in Counter(filter(None, texts)).most_common(1):
            if count > max(1, _ONE_VALUE_SHARE * len(texts)):
                problem = Problem("one_value", f"line(s) that are just {text[:40]!r}")
                indices = (index for index, each in enumerate(texts) if each == text)
                self._found.setdefault(text, problem).add(rows, indices)

    def problems(self) -> list[Problem]:
        least = max(_PLACES, _ONE_VALUE_SHARE * self._lines)
        return [problem for problem in self._found.values() if problem.count > least][:1]


class Overlap(Check):
    """Finds validation lines in the training data. Call `add` first, then `add_training`."""

    def __init__(self) -> None:
        self._unmatched: dict[str, Place] = {}
        self._matched: list[Place] = []

    def add(self, rows: Rows) -> None:
        for text, line in zip(rows.sides[0], rows.lines, strict=True):
            if text.strip() and len(self._unmatched) < MOST_REMEMBERED:
                self._unmatched.setdefault(text, (rows.file, line))

    def add_training(self, rows: Rows) -> None:
        self._matched += map(self._unmatched.pop, self._unmatched.keys() & rows.sides[0])

    def problems(self) -> list[Problem]:
        description = "validation line(s) that are also in the training data"
        return [Problem("overlap", description, len(self._matched), sorted(self._matched)[:5])]


class Inspection:
    """Runs the checks on a corpus. `slow` returns more checks for 1 side or for 2 (a pair)."""

    def __init__(self, slow: Callable[[int], list[Check]] = lambda sides: []) -> None:
        self._slow = slow
        self._checks: dict[str, list[Check]] = {}  # by [valid/]check/LANG
        self._overlaps: dict[str, Overlap] = {}
        self._texts_read: set[object] = set()
        self.files: list[str] = []  # what a Place's file index refers to
        self.notes: list[str] = []

    def read(self, train: Sequence[Source], valid: Sequence[Source]) -> None:
        for source in valid:  # first, so that only the small part is held in memory
            self._read(source, "valid/")
        for source in train:
            self._read(source, "")

    def _read(self, source: Source, part: str) -> None:
        first_file, findings = len(self.files), Findings()
        self.files += map(str, source.paths)
        sides = range(len(source.languages))
        new = [side for side in sides if (part, source.text_key(side)) not in self._texts_read]
        self._texts_read.update((part, source.text_key(side)) for side in sides)
        groups: list[tuple[int, ...]] = [*zip(new), *few_pairs(source.parallel_sides)]
        consumers = {group: self._consumers(source, part, group) for group in groups}
        try:
            for block in read_source(source, findings):
                for group, adds in consumers.items():
                    rows = _rows(block, group, first_file, source.layout == "aligned")
                    for add in adds:
                        add(rows)
        finally:
            self.notes += findings.describe(source.name, source.paths)

    def _consumers(
        self, source: Source, part: str, group: tuple[int, ...]
    ) -> list[Callable[[Rows], None]]:
        language = "-".join(source.languages[side] for side in group)
        name = f"{part}check/{language}"
        if name not in self._checks:
            quick: list[Check] = (
                [Alignment()] if len(group) > 1 else [Damage(), Markup(), OneValue()]
            )
            if part and len(group) == 1:
                quick.append(self._overlaps.setdefault(language, Overlap()))
            self._checks[name] = self._slow(len(group)) + quick
        adds: list[Callable[[Rows], None]] = [check.add for check in self._checks[name]]
        if not part and language in self._overlaps:
            adds.append(self._overlaps[language].add_training)
        return adds

    def figures(self) -> dict[str, dict[str, Any]]:
        return {
            name: {key: value for check in checks for key, value in check.figures().items()}
            for name, checks in sorted(self._checks.items(), key=lambda item: "valid/" in item[0])
        }

    def problems(self) -> dict[str, list[Problem]]:
        """Return the problems by check name, including those with a count of 0."""
        return {
            name: [problem for check in self._checks[name] for problem in check.problems()]
            for name in self.figures()
        }


def _rows(block: Block, group: tuple[int, ...], first_file: int, aligned: bool) -> Rows:
    file = first_file + block.file + (group[0] if aligned else 0)
    sides = [block.sides[side] for side in group]
    return Rows(file, block.lines, sides, block.starts, block.ends)


def quick_check(train: Sequence[Source], valid: Sequence[Source], cache: Cache) -> list[str]:
    """Run the quick checks, cached, and return the warnings to show before training."""

    def inspect() -> list[Any]:
        inspection = Inspection()
        inspection.read(train, valid)
        return [
            [name.rpartition("/")[2], dataclasses.asdict(problem)]
            for name, problems in inspection.problems().items()
            for problem in problems
            if problem.count and problem.key != "blank_sides"  # the run's data summary has those
        ]

    digests = [[source.cache_key for source in sources] for sources in (train, valid)]
    files = [str(path) for source in (*valid, *train) for path in source.paths]
    return [
        f"{language}: {Problem(**problem).describe(files)}"
        for language, problem in cache.json("checks", digests, inspect)
    ]
