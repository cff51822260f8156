"""Why `xlm clean` drops a row. The limits are those of `xlm check`."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import regex

from xlm.check.inspection import DAMAGE, PADDING, UNEQUAL
from xlm.check.statistics import digest_of, script_of
from xlm.data.reader import Findings, read_source
from xlm.data.sources import Source, few_pairs

_SAMPLE = 20_000  # rows, from which the usual lengths and scripts are taken
_USUAL_SCRIPT = 0.2  # the least share of a language's letters, and of a line's in such scripts
_JAPANESE = {"Hiragana": "Han", "Katakana": "Han"}
_DAMAGED = regex.compile("|".join(pattern for _, pattern in DAMAGE.values()))
_NOT_WORDS = regex.compile(r"[\s\p{P}]+")


def whole_rows(
    source: Source, findings: Findings | None = None
) -> Iterator[tuple[Path, int, Sequence[str]]]:
    """Yield each row's file, line number and sides. A long line's pieces are joined again."""
    paths, start = source.paths, ""
    for block in read_source(source, findings):
        for line, ends, (first, *rest) in zip(
            block.lines, block.ends, zip(*block.sides, strict=True), strict=True
        ):
            start += first
            if ends:
                yield paths[block.file], line, (start, *rest)
                start = ""


def _wording(text: str) -> str:
    """Return what two copies of a sentence share, whatever their case, spacing and punctuation."""
    return _NOT_WORDS.sub("", text.casefold()) or text


def _scripts(texts: Iterable[str]) -> Counter[str]:
    scripts: Counter[str] = Counter()
    for character, count in Counter("".join(texts)).items():
        if script := script_of(character):
            scripts[_JAPANESE.get(script, script)] += count
    return scripts


def _log_ratio(first: str, second: str) -> float:
    return math.log((len(first) + PADDING) / (len(second) + PADDING))


class Cleaner:
    """Remembers a digest of each excluded text and each kept row, and no text."""

    def __init__(self, excluded: Sequence[Source]) -> None:
        rows = (texts for source in excluded for _, _, texts in whole_rows(source))
        self._excluded = {digest_of(_wording(text)) for texts in rows for text in texts if text}
        self._kept: set[int] = set()

    def judge_for(self, source: Source) -> Callable[[Sequence[str]], str | None]:
        """Return a function from a row's sides to the reason for dropping it, if there is one."""
        sample = [texts for _, _, texts in itertools.islice(whole_rows(source), _SAMPLE)]
        usual_scripts = [
            {name for name, count in found.items() if count >= _USUAL_SCRIPT * found.total()}
            for found in map(_scripts, zip(*sample, strict=True))
        ]
        usual_ratios = {
            (a, b): statistics.median(
                [_log_ratio(r[a], r[b]) for r in sample if r[a] and r[b]] or [0]
            )
            for a, b in few_pairs(source.parallel_sides)
        }

        def is_foreign(text: str, usual: set[str]) -> bool:
            found = _scripts([text])
            return sum(found[name] for name in usual) < _USUAL_SCRIPT * found.total()

        def judge(texts: Sequence[str]) -> str | None:
            wordings = [_wording(text) for text in texts if text]
            if len(wordings) < min(2, len(texts)):
                return "blank_side"
            if not self._excluded.isdisjoint(map(digest_of, wordings)):
                return "excluded"
            if any(map(_DAMAGED.search, texts)):
                return "damaged"
            if len(wordings) > len({*wordings}) == 1:
                return "copy"
            if any(map(is_foreign, texts, usual_scripts)):
                return "wrong_script"
            for (a, b), usual in usual_ratios.items():
                if texts[a] and texts[b] and abs(_log_ratio(texts[a], texts[b]) - usual) > UNEQUAL:
                    return "unequal"
            row = digest_of(repr(sorted(zip(source.languages, texts, strict=True))))
            if row in self._kept:
                return "duplicate"
            self._kept.add(row)
            return None

        return judge
