"""Running the checks over a corpus, in one pass and in bounded memory."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xlm.check.alignment import Alignment
from xlm.check.base import Check, Problem, Rows
from xlm.check.quick import Damage, Markup, OneValue
from xlm.check.slow import Duplicates, Overlap, Scripts, Sizes
from xlm.check.swaps import find_swap
from xlm.data.blocks import Block, Findings
from xlm.data.cache import Cache
from xlm.data.formats import Source
from xlm.data.reader import read_source
from xlm.data.sources import few_pairs

Sides = tuple[int, ...]  # the index of one of a source's languages, or the two of a pair


class Tally(NamedTuple):
    """How common one problem is in one file."""

    section: str  # its name
    key: str
    description: str
    file: int
    first_line: int
    rows_affected: int
    rows_searched: int
    rows_of_language: int  # or of the pair, in all its files


@dataclass(frozen=True)
class Section:
    """The checks of one language or one pair, in either the training or the validation data."""

    name: str  # such as en, or en-de
    is_validation: bool
    checks: list[Check]
    rows_by_file: Counter[int] = field(default_factory=Counter)

    def add(self, rows: Rows) -> None:
        # A blank side, as of a verse that one translation lacks, can have no problem.
        self.rows_by_file[rows.file] += sum(map(all, zip(*rows.sides, strict=True)))
        for check in self.checks:
            check.add(rows)

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        for check in self.checks:
            figures |= check.figures()
        return figures

    def problems(self) -> list[Problem]:
        """Return the problems, including those with a count of 0."""
        problems = []
        for check in self.checks:
            problems += check.problems()
        return problems

    def tallies(self) -> list[Tally]:
        all_rows = self.rows_by_file.total()
        tallies = []
        for problem in self.problems():
            for file, count in problem.count_by_file.items():
                tally = Tally(
                    section=self.name,
                    key=problem.key,
                    description=problem.description,
                    file=file,
                    first_line=problem.first_line_by_file[file],
                    rows_affected=count,
                    rows_searched=min(self.rows_by_file[file], problem.lines_searched),
                    rows_of_language=all_rows,
                )
                tallies.append(tally)
        return tallies


class Inspection:
    """Runs the quick checks on a corpus, and the slow ones too if it is `thorough`."""

    def __init__(self, *, thorough: bool) -> None:
        self._thorough = thorough
        self._sections: dict[tuple[str, bool], Section] = {}  # by name and is_validation
        self._overlaps: dict[str, Overlap] = {}  # by language
        self._texts_read: set[object] = set()
        self.files: list[str] = []  # what a Place's file index refers to
        self.notes: list[str] = []  # the reader's remarks on the files
        self.swap = ""  # if it is `thorough`: which sides seem swapped, and why

    def read(self, train: Sequence[Source], valid: Sequence[Source]) -> None:
        """Feed all rows to the checks. If this raises, `sections` tells of the rows read so far."""
        # Validation goes first, so that only the small part is held in memory to find overlap.
        for source in valid:
            self._read_source(source, is_validation=True)
        for source in train:
            self._read_source(source, is_validation=False)
        if self._thorough:
            self.swap = find_swap([*train, *valid])

    def sections(self) -> list[Section]:
        """Return a section for each language and pair, with those of the training data first."""
        return sorted(self._sections.values(), key=lambda section: section.is_validation)

    def _read_source(self, source: Source, is_validation: bool) -> None:
        first_file = len(self.files)
        self.files += [str(path) for path in source.paths]
        consumers = {}
        for sides in self._sides_to_check(source, is_validation):
            languages = [source.languages[side] for side in sides]
            consumers[sides] = self._consumers_of(languages, is_validation)

        findings = Findings()
        try:
            for block in read_source(source, findings):
                for sides, consumers_of_sides in consumers.items():
                    rows = _select_rows(source, block, sides, first_file)
                    for consume in consumers_of_sides:
                        consume(rows)
        finally:
            self.notes += findings.describe(source.name, source.paths)

    def _sides_to_check(self, source: Source, is_validation: bool) -> list[Sides]:
        """Return each language whose text has not been checked yet, and then the pairs."""
        # One file may be aligned with several others, and its lines must count only once.
        keys = [(is_validation, source.text_key(side)) for side in range(len(source.languages))]
        singles = [(side,) for side, key in enumerate(keys) if key not in self._texts_read]
        self._texts_read.update(keys)
        return [*singles, *few_pairs(source.parallel_sides)]

    def _consumers_of(
        self, languages: Sequence[str], is_validation: bool
    ) -> list[Callable[[Rows], None]]:
        """Return the functions that must see the rows of this language or pair."""
        name = "-".join(languages)
        if (name, is_validation) not in self._sections:
            is_pair = len(languages) > 1
            checks = self._new_checks(is_pair)
            # A run leaves such lines out of its training, so only `xlm check` reports them.
            if self._thorough and is_validation and not is_pair:
                self._overlaps[name] = Overlap()
                checks.append(self._overlaps[name])
            self._sections[name, is_validation] = Section(name, is_validation, checks)

        consumers: list[Callable[[Rows], None]] = [self._sections[name, is_validation].add]
        if not is_validation and name in self._overlaps:
            consumers.append(self._overlaps[name].add_training)
        return consumers

    def _new_checks(self, is_pair: bool) -> list[Check]:
        slow: list[Check]
        quick: list[Check]
        if is_pair:
            slow = [Duplicates()]
            quick = [Alignment()]
        else:
            slow = [Sizes(), Scripts(), Duplicates()]
            quick = [Damage(), Markup(), OneValue()]
        return slow + quick if self._thorough else quick


def _select_rows(source: Source, block: Block, sides: Sides, first_file: int) -> Rows:
    file = first_file + block.file
    # Aligned text has a file for each side. A pair's lines are named after the first one's.
    if source.kind == "aligned":
        file += sides[0]
    texts = [block.sides[side] for side in sides]
    return Rows(file=file, lines=block.lines, sides=texts, ends=block.ends)


def quick_check(train: Sequence[Source], valid: Sequence[Source], cache: Cache) -> list[str]:
    """Run the quick checks, cached, and return the warnings to show before training."""
    # The cache has no paths, since a file may have moved. This is the order of `Inspection.files`.
    files = []
    for source in [*valid, *train]:
        files += [str(path) for path in source.paths]
    problems = _cached_findings(train, valid, cache)["problems"]
    return [f"{name}: {Problem(**fields).describe(files)}" for name, fields in problems]


def quick_tallies(train: Sequence[Source], valid: Sequence[Source], cache: Cache) -> list[Tally]:
    """Run the quick checks, cached. The files are numbered from the first of `valid`."""
    return [Tally(*fields) for fields in _cached_findings(train, valid, cache)["tallies"]]


def _cached_findings(train: Sequence[Source], valid: Sequence[Source], cache: Cache) -> Any:
    contents = [[source.cache_key for source in train], [source.cache_key for source in valid]]
    return cache.json("tallies", contents, lambda: _quick_findings(train, valid))


def _quick_findings(train: Sequence[Source], valid: Sequence[Source]) -> dict[str, list[Any]]:
    """Return the problems with their sections' names, and the tallies, as JSON can hold them."""
    inspection = Inspection(thorough=False)
    inspection.read(train, valid)
    problems = []
    tallies = []
    for section in inspection.sections():
        tallies += section.tallies()
        for problem in section.problems():
            # The run's summary of its data already counts the blank sides.
            if problem.count and problem.key != "blank_sides":
                fields = {
                    "key": problem.key,
                    "description": problem.description,
                    "count": problem.count,
                    "places": problem.places,
                }
                problems.append((section.name, fields))
    return {"problems": problems, "tallies": tallies}
