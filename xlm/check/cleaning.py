"""Why `xlm clean` drops a row. The limits are those of `xlm check`."""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import regex

from xlm.check.alignment import MAX_LOG_RATIO, Alignment, FalsePairs
from xlm.check.base import Rows
from xlm.check.questions import are_many_unrelated
from xlm.check.quick import DAMAGE
from xlm.check.slips import LENGTH_PADDING
from xlm.check.slow import digest_of, script_of
from xlm.data.blocks import Findings
from xlm.data.files import LONGEST_LINE, line_too_long
from xlm.data.formats import Source
from xlm.data.reader import read_source
from xlm.data.sources import few_pairs

_SAMPLE_ROWS = 20_000  # The first rows show a source's scripts and its ratios of lengths.
# A script is a language's own if it has this share of the letters, and a line is foreign if such
# scripts have less of its letters. The share is low because names keep their Latin letters.
_SCRIPT_SHARE = 0.2
_JAPANESE = {"Hiragana": "Han", "Katakana": "Han"}  # A Japanese line may use any one of the three.
# Lengths place a slip only roughly, so this many lines on either side of it are dropped too.
_SLIP_MARGIN = 15
# A slip is not likely to have mended itself this close to the end of its file.
_SLIP_REACH = 100
_DAMAGED = regex.compile("|".join(symptom.pattern for symptom in DAMAGE))
_SPACE_AND_PUNCTUATION = regex.compile(r"[\s\p{P}]+")


class WholeRow(NamedTuple):
    path: Path
    line: int
    texts: Sequence[str]  # one for each side


def whole_rows(source: Source, findings: Findings | None = None) -> Iterator[WholeRow]:
    """Yield each row of a source. The reader cuts a long line into pieces, which are joined.

    A line of over `LONGEST_LINE` characters is no sentence, and is refused.
    """
    paths = source.paths
    first_side = ""  # Only text that has a single side is ever cut.
    for block in read_source(source, findings):
        rows = zip(*block.sides, strict=True)
        for line, ends_line, texts in zip(block.lines, block.ends, rows, strict=True):
            first_side += texts[0]
            if len(first_side) > LONGEST_LINE:
                raise line_too_long(paths[block.file], line)
            if ends_line:
                yield WholeRow(paths[block.file], line, (first_side, *texts[1:]))
                first_side = ""


def misaligned_lines(source: Source) -> dict[Path, set[int]]:
    """Return the lines at which any two sides are out of step or unrelated, by `WholeRow.path`."""
    checks = {sides: Alignment() for sides in few_pairs(source.parallel_sides)}
    if not checks:
        return {}
    last_line_of_file = {}
    for block in read_source(source):
        last_line_of_file[block.file] = block.lines[-1]
        for (first, second), check in checks.items():
            sides = [block.sides[first], block.sides[second]]
            check.add(Rows(block.file, block.lines, sides, block.ends))

    stretches_by_file: defaultdict[int, list[FalsePairs]] = defaultdict(list)
    for check in checks.values():
        for stretch in check.false_pairs():
            stretches_by_file[stretch.file].append(stretch)
    lines_by_path = {}
    for file, stretches in stretches_by_file.items():
        last_line = last_line_of_file[file]
        unrelated = [stretch for stretch in stretches if not stretch.is_shifted]
        unrelated_lines = sum(stretch.last_line - stretch.first_line + 1 for stretch in unrelated)
        if not are_many_unrelated(source, unrelated_lines, last_line):
            stretches = [stretch for stretch in stretches if stretch.is_shifted]
        lines_by_path[source.paths[file]] = _lines_around(stretches, last_line)
    return lines_by_path


def _lines_around(stretches: Sequence[FalsePairs], last_line: int) -> set[int]:
    lines: set[int] = set()
    for stretch in stretches:
        first = stretch.first_line - _SLIP_MARGIN
        last = stretch.last_line + _SLIP_MARGIN
        if last_line - last < _SLIP_REACH:
            last = last_line
        # Files that are unrelated from near their start are so from their very start.
        if first < _SLIP_REACH and not stretch.is_shifted:
            first = 1
        lines.update(range(first, last + 1))
    return lines


def _wording(text: str) -> str:
    """Return what two copies of a sentence share, whatever their case, spacing and punctuation."""
    return _SPACE_AND_PUNCTUATION.sub("", text.casefold()) or text


def _letters_by_script(texts: Iterable[str]) -> Counter[str]:
    letters: Counter[str] = Counter()
    for character, count in Counter("".join(texts)).items():
        script = script_of(character)
        if script:
            letters[_JAPANESE.get(script, script)] += count
    return letters


def _log_ratio(first: str, second: str) -> float:
    return math.log((len(first) + LENGTH_PADDING) / (len(second) + LENGTH_PADDING))


class Profile:
    """What a source's rows are normally like: each side's scripts, and their ratios of lengths."""

    def __init__(self, source: Source) -> None:
        self.languages = source.languages
        sample = [row.texts for row in itertools.islice(whole_rows(source), _SAMPLE_ROWS)]

        self._scripts: list[set[str]] = []  # for each side
        for side in zip(*sample, strict=True):
            letters = _letters_by_script(side)
            least = _SCRIPT_SHARE * letters.total()
            self._scripts.append({script for script, count in letters.items() if count >= least})

        self._median_log_ratios: dict[tuple[int, int], float] = {}  # for each pair of sides
        for first, second in few_pairs(source.parallel_sides):
            ratios = []
            for texts in sample:
                if texts[first] and texts[second]:
                    ratios.append(_log_ratio(texts[first], texts[second]))
            self._median_log_ratios[first, second] = statistics.median(ratios) if ratios else 0

    def has_wrong_script(self, texts: Sequence[str]) -> bool:
        for text, scripts in zip(texts, self._scripts, strict=True):
            letters = _letters_by_script([text])
            in_own_scripts = sum(letters[script] for script in scripts)
            if in_own_scripts < _SCRIPT_SHARE * letters.total():
                return True
        return False

    def has_unequal_sides(self, texts: Sequence[str]) -> bool:
        for (first, second), median in self._median_log_ratios.items():
            if not texts[first] or not texts[second]:
                continue
            if abs(_log_ratio(texts[first], texts[second]) - median) > MAX_LOG_RATIO:
                return True
        return False


class Cleaner:
    """Judges rows. It remembers a digest of each excluded text and each kept row, and no text."""

    def __init__(self, excluded: Sequence[Source]) -> None:
        self._kept: set[int] = set()
        self._excluded: set[int] = set()
        for source in excluded:
            for row in whole_rows(source):
                self._excluded.update(digest_of(_wording(text)) for text in row.texts if text)

    def judge(self, texts: Sequence[str], profile: Profile) -> str | None:
        """Return the reason for dropping a row. If there is none, remember the row as kept."""
        wordings = [_wording(text) for text in texts if text]
        # Parallel text needs two sides, however many languages it has.
        if len(wordings) < min(2, len(texts)):
            return "blank_side"
        if any(digest_of(wording) in self._excluded for wording in wordings):
            return "excluded"
        if any(_DAMAGED.search(text) for text in texts):
            return "damaged"
        if len(wordings) > 1 and len(set(wordings)) == 1:
            return "copy"
        if profile.has_wrong_script(texts):
            return "wrong_script"
        if profile.has_unequal_sides(texts):
            return "unequal"
        # Sorting makes a row of en,de equal to the same row of de,en.
        digest = digest_of(repr(sorted(zip(profile.languages, texts, strict=True))))
        if digest in self._kept:
            return "duplicate"
        self._kept.add(digest)
        return None
