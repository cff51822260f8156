"""Which columns of a table hold the text: one rule for every reader.

It takes what --columns names, then exact names, then the columns whose content is sentences.
Where a real choice remains, it asks.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import regex

from xlm.data.languages import UNDETERMINED, UNNAMED_PAIR, UNSPACED, identify, is_major, likeness
from xlm.errors import DataError, listed

_SOURCE_WORDS = {"src", "source", "input", "original", "quelle"}
_TARGET_WORDS = {"tgt", "trg", "target", "output", "translation", "reference", "übersetzung"}
_PARTNERS = (
    ({"source", "src"}, {"target", "tgt", "trg"}),
    ({"input"}, {"output"}),
    ({"original"}, {"translation"}),
)
TEXT_WORDS = {"text", "sentence", "sentences", "content", "phrase", "segment", "body"}
_SPOKEN_WORDS = {"transcript", "transcription", "utterance"}
_FILLERS = _SOURCE_WORDS | _TARGET_WORDS | TEXT_WORDS | _SPOKEN_WORDS
_FILLERS |= {"word", "words", "raw", "cleaned", "full"}
_HEADER_WORDS = _FILLERS | {
    "id", "index", "lang", "language", "label", "score", "credit", "col", "column", "title", "url",
    "question", "answer", "premise", "hypothesis", "speaker",
}  # fmt: skip
_NUMBER = r"[-+#]?\d[\d.,:/ -]*"
# Numbers and dates; ids, addresses and file names; Tatoeba's credits; and verses, as in Ruth 1:2.
_IDENTIFIER = re.compile(
    rf"{_NUMBER}|https?://\S+|(?=.*([\d_/@\\]|\w\.[a-z]{{2}}))[!-~]*[\w/>=]|CC(-BY| BY|0 ).*"
    r"|(\S+ ){1,3}\d+:\d+(-\d+)?",
    re.ASCII,
)
_CLOSED = regex.compile(r"\p{Sentence_Terminal}\W*$")
_THREE_WORDS = regex.compile(rf"\S\s+\S+\s+\S|{UNSPACED}{{6}}")
_MOST_CATEGORIES = 50


class Kind(IntEnum):
    """What a column holds, from the least like text to the most."""

    IDENTIFIERS, CATEGORIES, PHRASES, SENTENCES = range(4)


def kind_of(cells: Sequence[str]) -> Kind:
    texts = [cell for cell in cells if not _IDENTIFIER.fullmatch(cell[:300])]
    if len(texts) <= len(cells) / 10:
        return Kind.IDENTIFIERS
    closed = sum(bool(_CLOSED.search(text[-9:])) for text in texts)
    prose = sum(bool(_CLOSED.search(text[-9:]) or _THREE_WORDS.search(text)) for text in texts)
    if (distinct := len({*texts})) > min(len(texts) / 2, _MOST_CATEGORIES):
        return Kind.SENTENCES if 2 * prose >= len(texts) else Kind.PHRASES
    if 2 * prose < len(texts):
        return Kind.IDENTIFIERS if all(map(_names_language, {*texts})) else Kind.CATEGORIES
    return Kind.SENTENCES if 2 * closed >= len(texts) and distinct > 1 else Kind.PHRASES


def words_in(cell: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", cell)


def _names_language(name: str) -> bool:
    """Whether this surely is a language, as `de` and `bzd_Latn` are, and `No` and `bar` are not."""
    if not (found := identify(name)) or (len(name) <= 3 and name.istitle()):
        return False
    return is_major(found) or (len(name) > 3 and name.casefold() not in _HEADER_WORDS)


def _is_known(name: str) -> bool:
    """Whether this is surely a column's name. In `snake_case`, one known word is enough."""
    known = [word.casefold() in _HEADER_WORDS or _names_language(word) for word in words_in(name)]
    return any(known) if "_" in name and name.isidentifier() else all(known)


def _language_part(name: str) -> str:
    """Strip a column's name to what may be its language: `sentence_pt_BR` gives `pt_BR`."""
    return "_".join(word for word in words_in(name) if word.casefold() not in _FILLERS)


def _fit(name: str, language: str) -> int:
    return max(likeness(name, language), likeness(_language_part(name), language))


@dataclass(frozen=True)
class Sample:
    """A table's first rows."""

    path: Path
    header: Sequence[str] | None
    rows: Sequence[Sequence[str]]
    width: int

    @cached_property
    def names(self) -> list[str]:
        return [*(self.header or ()), *[""] * self.width][: self.width]

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows if column < len(row) and row[column]]

    @cached_property
    def kinds(self) -> list[Kind]:
        """A column that is nearly empty holds remarks or spilt text, and is read only by name."""
        kinds = [
            kind_of(cells)
            if 10 * len(cells) > len(self.rows)
            else min(kind_of(cells), Kind.CATEGORIES)
            for cells in map(self.cells, range(self.width))
        ]
        is_word_list = self.width == 2 and Kind.SENTENCES not in kinds
        named = [*self.partners, *self.called(TEXT_WORDS, range(self.width))]
        for column, kind in enumerate(kinds):
            is_text = column in named or (is_word_list and self.names[column].casefold() != "id")
            if kind == Kind.IDENTIFIERS and is_text and self.varies(column):
                kinds[column] = Kind.PHRASES
        return kinds

    def repeats(self, column: int) -> bool:
        return 2 * len({*self.cells(column)}) <= len(self.cells(column))

    def varies(self, column: int) -> bool:
        """Whether its cells differ in more than numbers, as /kat/ and ma1 do, unlike clip_17."""
        cells = self.cells(column)
        forms = {re.sub(r"https?://.*|\d", "", cell) for cell in cells}
        return len(forms) > max(1, len(cells) / 5) and any(map(words_in, forms))

    @cached_property
    def partners(self) -> list[int]:
        """The two columns with names that go together, such as `source` and `target`, if any."""
        found = ([self.called(side, range(self.width)) for side in pair] for pair in _PARTNERS)
        return next((a + b for a, b in found if len(a) == len(b) == 1 and a != b), [])

    @cached_property
    def codes(self) -> list[int]:
        """The columns that may hold language codes."""
        short = (c for c in range(self.width) if self.kinds[c] < Kind.SENTENCES and self.cells(c))
        return [column for column in short if all(map(identify, {*self.cells(column)}))]

    def at_least(self, kind: Kind) -> list[int]:
        return [column for column in range(self.width) if self.kinds[column] >= kind]

    def called(self, words: Collection[str], among: Sequence[int]) -> list[int]:
        """Return the columns whose name is one of `words`, perhaps with `text` or a language."""

        def fits(name: str) -> bool:
            own, rest = {*words_in(name.casefold())}, _language_part(name)
            return bool(own & {*words}) and (not rest or _names_language(rest))

        return [column for column in among if fits(self.names[column])]

    def best(self, among: Sequence[int], count: int, phrases_too: bool = False) -> list[int]:
        """Return the `count` columns most like sentences, and any that tie with them."""
        kinds = sorted((self.kinds[column] for column in among), reverse=True)[:count]
        least = min([*kinds, Kind.PHRASES if phrases_too else Kind.SENTENCES])
        return [column for column in among if self.kinds[column] >= least]

    def label(self, column: int) -> str:
        return self.names[column] or str(column + 1)

    def asked(self, name: str) -> int:
        folded = [each.casefold() for each in self.names]
        if name.isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        if folded.count(name.casefold()) == 1:
            return folded.index(name.casefold())
        raise self.question(f"has no single column for --columns {name}", "Name one of these.")

    def question(self, doubt: str, advice: str) -> DataError:
        """Return an error that shows the columns, each with its first cell."""
        shown = (
            f"\n  {n + 1} {self.names[n][:40]}".rstrip() + f": {''.join(self.cells(n)[:1])[:60]!r}"
            for n in range(self.width)
        )
        columns = listed(shown).replace(", \n", "\n")
        return DataError(f"{self.path} {doubt}. {advice} Its columns are:{columns}")


@dataclass(frozen=True)
class ColumnChoice:
    """Picks the columns to read: one for each language. A data format may pick others."""

    languages: Sequence[str] = ()
    asked: Sequence[str] = ()  # by --columns
    settled: bool = False  # for a run of the first release: of equal columns, take the first
    needs_pairs: bool = False
    labelled: ClassVar[bool] = False  # whether a label is wanted, which may be a number in JSON

    @property
    def needs_several(self) -> bool:
        return self.labelled or max(len(self.languages), len(self.asked)) > 1

    def is_header(self, cells: list[str], below: Sample) -> bool:
        wanted = {name.casefold() for name in self.asked if not name.isdecimal()}
        if wanted and wanted <= {cell.casefold() for cell in cells}:
            return True
        if list(filter(None, cells)) == list(map(str, range(max(2, len(cells) - (not cells[0]))))):
            return True  # pandas numbers the columns that have no names
        if sum(cell.endswith(".") and len(words_in(cell)) > 1 for cell in cells) > 1:
            return False
        filled = {n: cell for n, cell in enumerate(cells) if cell}
        # What recurs below it is a value, such as a language's code.
        names = [c for n, c in filled.items() if 2 * below.cells(n).count(c) <= len(below.rows)]
        names = [name for name in names if 0 < len(words_in(name)) <= 3 and name[-1] not in ".!?"]
        ours = [name for name in names if any(_fit(name, each) for each in self.languages)]
        known = [name for name in names if name in ours or _is_known(name)]
        # `Text<TAB>Text` and `English<TAB>Englisch` are pairs.
        if len({str(identify(name) or name) for name in known}) >= min(2, len(filled)):
            return True
        # Above whole sentences, one known language will do, as in `Spanish<TAB>Rarámuri`.
        sure = (name for name in names if len(name) > 2 or name in ours or not self.languages)
        is_named = len(names) == len(filled) and any(map(_names_language, sure))
        return (
            (is_named or ours == names != []) and len(below.at_least(Kind.SENTENCES)) > 1
        ) or any(
            not re.fullmatch(_NUMBER, cell)
            and all(n < len(row) and re.fullmatch(_NUMBER, row[n]) for row in below.rows)
            for n, cell in enumerate(cells * (len(below.rows) > 2))
        )

    def choose(self, table: Sample) -> list[int]:
        """Return a column for each language; without languages, one column or a pair."""
        languages = self.languages
        if self.asked:
            if languages and len(self.asked) != len(languages):
                raise DataError(
                    f"--columns names {len(self.asked)} of {table.path}, but it is given "
                    f"{len(languages)} language(s): {','.join(languages)}. Name a column for each."
                )
            return list(map(table.asked, self.asked))
        texts = table.at_least(Kind.PHRASES)
        named = [c for c in texts if _names_language(_language_part(table.names[c]))]
        if tuple(languages) in ((), (UNDETERMINED,), UNNAMED_PAIR):
            count = len(languages) or (2 if len(named) > 1 else self._count(table))
            return named if len(named) == count else self._sides(table, [UNDETERMINED] * count)
        chosen = self._sides(table, languages)
        for language, column in zip(languages, chosen * (not self.settled), strict=False):
            is_labelled = named and identify(_language_part(table.names[column]))
            if is_labelled and identify(language) and not _fit(table.names[column], language):
                advice = "Name the languages as it does, or pick with --columns."
                raise table.question(f"has no column for {language}", advice)
        return _by_language_codes(table, languages, chosen)

    def _count(self, table: Sample) -> int:
        """Return whether a table without named languages holds a text or a pair."""
        texts, others = table.at_least(Kind.PHRASES), table.at_least(Kind.CATEGORIES)
        # Answers such as yes and no can be the targets of a task that needs pairs.
        answers = [c for c in others[1:] if table.names[c].casefold() in ("", "answer")]
        if table.called(_TARGET_WORDS, others if self.needs_pairs else texts):
            texts = others
        elif len(table.called(TEXT_WORDS, texts)) == 1:
            return 1
        elif self.settled or (self.needs_pairs and answers):
            texts = others
        elif len(table.codes) == len(table.at_least(Kind.SENTENCES)) == 1:
            return 1  # one language a row, as in Tatoeba's sentences with their authors
        return 2 if len(texts) > 1 else 1

    def _sides(self, table: Sample, languages: Sequence[str]) -> list[int]:
        chosen: dict[int, int] = {}
        empty = [column for column in range(table.width) if not table.cells(column)]
        free, names = table.at_least(Kind.CATEGORIES), table.names

        def assign(among: list[int], fits: Callable[[int, int], object]) -> None:
            """Give each open side the column that fits it, if there is just one."""
            for side in (side for side in range(len(languages)) if side not in chosen):
                found = [c for c in among if c not in chosen.values() and fits(c, side)]
                if len(found := table.best(found, 1)) == 1:
                    chosen[side] = found[0]

        # `id` is Indonesian only over the table's best text.
        titled = [c for c in range(table.width) if c in free + empty or table.varies(c)]
        titled = [c for c in titled if names[c].casefold() != "id" or c in table.best(free, 1)]
        for least in (3, 2, 1):
            assign(titled, lambda c, side: _fit(names[c], languages[side]) >= least)  # noqa: B023
        texts, targets = table.at_least(Kind.PHRASES), table.called(_TARGET_WORDS, free)
        plain = [c for c in table.called(TEXT_WORDS, texts) if c not in targets]
        # `source` may also say where a row is from, so it competes with the other texts.
        rivals = plain + [c for c in texts if _names_language(names[c])] + targets * (1 in chosen)
        rivals += table.called(_SPOKEN_WORDS, texts)
        sources = sorted({*table.called(_SOURCE_WORDS, texts), *rivals * bool(targets)})
        if (pair := table.partners) and not chosen and not table.repeats(pair[0]):
            is_best = pair[0] in table.best(sources, 1)
            sources, targets = pair[:1] if is_best else sources, pair[1:]
        if roles := {1: [plain], 2: [sources, targets]}.get(len(languages)):
            assign(free, lambda c, side: c in roles[side])

        free, lacking = [c for c in free if c not in chosen.values()], len(languages) - len(chosen)
        named = [column for column in plain if column in free]
        free = named if len(named) == lacking else table.best(free, lacking, self.settled)
        # A name such as `de_caption` or `target_line` still tells which sentences are whose.
        assign(free, lambda c, side: any(likeness(w, languages[side]) for w in words_in(names[c])))
        rest = [column for column in free if column not in chosen.values()]
        lacking = len(languages) - len(chosen)
        if len(rest) < lacking or (len(rest) > lacking > 0 and not self.settled):
            raise _question(table, len(chosen) + len(rest), len(languages))
        rest = sorted(rest[:lacking], key=lambda column: _place(names[column]))
        return [chosen[side] if side in chosen else rest.pop(0) for side in range(len(languages))]


def _question(table: Sample, found: int, wanted: int) -> DataError:
    advice = f"name a language for each, as in en,de={table.path}"
    if found < wanted:
        advice = "separate the sides by a tab, or name two aligned files: en,de=train.en,train.de"
    doubt = f"has {found} column(s) of text, but {wanted} {'is' if wanted == 1 else 'are'} wanted"
    return table.question(doubt, f"Pick with --columns, or {advice}.")


def _place(name: str) -> tuple[int, list[str]]:
    """Return a key that sorts a source before a target, and `sentence1` before `sentence2`."""
    words = {*words_in(name.casefold())}
    return bool(words & _TARGET_WORDS) - bool(words & _SOURCE_WORDS), re.findall(r"\d$", name)


def _by_language_codes(table: Sample, languages: Sequence[str], columns: list[int]) -> list[int]:
    """Turn a pair around if two columns of codes, such as `src_lang`, say that it is backwards."""
    codes = [column for column in table.codes if column not in columns]
    is_named = any(map(_fit, [table.names[column] for column in columns], languages))
    if is_named or not len(codes) == len(columns) == 2:
        return columns
    codes.sort(key=lambda column: _place(table.names[column]))
    backwards = [
        sum(map(likeness, row, languages)) < sum(map(likeness, row[::-1], languages))
        for row in zip(*map(table.cells, codes), strict=False)
    ]
    if 0.1 < (share := sum(backwards) / len(backwards)) < 0.9:  # a language detector errs a little
        advice = "Give each direction a file of its own, or keep the order with --columns."
        raise table.question("has pairs in several directions", advice)
    return columns[::-1] if share > 0.5 else columns


def choice_notes(table: Sample, columns: list[int], wanted: ColumnChoice) -> list[str]:
    """Say which columns are read, if others hold words too, and if a pair may be backwards."""
    notes, ours = [], wanted.languages
    if unread := [column for column in table.at_least(Kind.CATEGORIES) if column not in columns]:
        read, others = (listed(map(table.label, some), 6) for some in (columns, unread))
        notes.append(f"reading the column(s) {read}, and not {others}; --columns picks others")
    is_named = any(map(_fit, [table.names[column] for column in columns], ours))
    if len(ours) == 2 and not is_named and len(table.codes) < 2:
        clues = [table.path.name, *(cell for cell in table.rows[0] if len(cell) < 8)]
        for pair in re.findall(r"(?<![a-z])(?=([a-z]{2,3})[-_2]([a-z]{2,3})\b)", " ".join(clues)):
            if all(map(likeness, pair, ours[::-1])) and not likeness(*ours):
                notes.append(f"marked {'-'.join(pair)}, but read as {','.join(ours)}. Swap them?")
    return [] if wanted.asked else notes
