"""A corpus as tasks see it: text, pairs, labelled rows, records and sheets, by language."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

import numpy as np

from xlm.data.blocks import Block
from xlm.data.encoded import Side
from xlm.data.holdout import split_block
from xlm.data.reader import read_source
from xlm.data.records import Case
from xlm.data.sheet_cache import CachedSheets
from xlm.data.sources import Source
from xlm.data.spans import Ids, Spans, Stream
from xlm.data.templated import Templated


@dataclass(frozen=True)
class Pairs:
    first: Spans  # without <eos>
    second: Spans
    dropped: Counter[str]


@dataclass(frozen=True)
class Labelled:
    source: Source
    texts: list[Spans]  # one or two, without <eos>
    names: list[str]
    ids: Ids  # each row's place in `names`


class Corpus:
    def __init__(
        self, parts: Sequence[tuple[Source, Sequence[Side]]], held: Set[str] | None = None
    ) -> None:
        """With `held`, the sides are only those rows of their sources that it holds out."""
        self._parts, self._held = parts, held
        texts: dict[str, dict[object, Side]] = {}
        for source, sides in parts:
            for index, (language, side) in enumerate(zip(source.languages, sides, strict=True)):
                if len(side.tokens):
                    texts.setdefault(language, {}).setdefault(source.text_key(index), side)
        self._texts = {language: list(sides.values()) for language, sides in texts.items()}

    @property
    def languages(self) -> list[str]:
        return list(self._texts)

    @property
    def language_pairs(self) -> list[tuple[str, str]]:
        """Each in the order in which it is first named."""
        return pairs_of([source for source, sides in self._parts if len(sides[0].lengths)])

    def counts(self, language: str) -> np.ndarray:
        total: np.ndarray = np.sum([side.counts for side in self._texts[language]], axis=0)
        return total

    def rows(self, language: str) -> int:
        """An example's prompt and target are one. Sheets do not count."""
        sides = [side for side in self._texts[language] if side.sheets is None]
        return round(sum(np.count_nonzero(s.lengths) / (2 if s.templated else 1) for s in sides))

    def bytes_per_token(self, language: str) -> float:
        return sum(side.size for side in self._texts[language]) / len(self.stream(language))

    def stream(self, language: str) -> Stream:
        return Stream([side.tokens for side in self._texts[language]])

    def records(self, language: str, longest: int) -> Spans:
        """Each line alone, led by the token before it: the <eos> that a prompt starts with."""
        spans = _end_to_end(self._texts[language]).cut(longest)
        return Spans(spans.stream, spans.starts - 1, spans.lengths + 1)

    def pairs(self, first: str, second: str, limits: Sequence[tuple[int, int]]) -> Pairs:
        """The pairs whose sides have between `limits[side]` tokens."""
        having = [
            (sides[source.languages.index(first)], sides[source.languages.index(second)])
            for source, sides in self._parts
            if {first, second} <= set(source.languages)
        ]
        halves = [_end_to_end(half) for half in zip(*having, strict=True)]
        lengths = np.stack([half.lengths - 1 for half in halves])
        bounds = np.array(limits)
        kept = np.ones(lengths.shape[1], bool)
        dropped: Counter[str] = Counter()
        for reason, failing in (
            ("with a blank side", lengths <= 0),
            ("under --src-minlen or --tgt-minlen", lengths < bounds[:, :1]),
            ("over --src-maxlen or --tgt-maxlen", lengths > bounds[:, 1:]),
        ):
            dropped[reason] = int((kept & failing.any(0)).sum())
            kept &= ~failing.any(0)
        spans = [Spans(half.stream, half.starts[kept], half.lengths[kept] - 1) for half in halves]
        return Pairs(spans[0], spans[1], +dropped)

    def pair_texts(self, first: str, second: str) -> Iterator[tuple[str, str]]:
        """From the files, since ids may have lost something. No side is blank."""
        for source, _ in self._parts:
            if {first, second} <= set(source.languages):
                a, b = map(source.languages.index, (first, second))
                for rows in self._blocks(source):
                    yield from filter(all, zip(rows.sides[a], rows.sides[b], strict=True))

    def _blocks(self, source: Source) -> Iterator[Block]:
        for block in read_source(source):
            yield block if self._held is None else split_block(block, self._held)[1]

    def templated(self) -> Iterator[tuple[str, Templated]]:
        for source, sides in self._parts:
            if (records := sides[0].templated) and len(records.prompts):
                yield source.languages[0], records

    def sheets(self) -> Iterator[tuple[str, CachedSheets]]:
        for source, sides in self._parts:
            if sheets := sides[0].sheets:
                yield source.languages[0], sheets

    def cases(self, name: str) -> list[Case]:
        """From the files. Records that ask the same have their references put together."""
        alike: dict[str, Case] = {}
        for source, _ in self._parts:
            if source.template and source.languages[0] == name:
                for case, reference in (
                    e for block in self._blocks(source) for e in block.examples
                ):
                    known = alike.get(key := case.question.to_json(), Case(case.question, []))
                    alike[key] = Case(known.question, [*known.references, reference])
        return list(alike.values())

    def labelled(self) -> Iterator[Labelled]:
        for source, sides in self._parts:
            if (labels := sides[0].labels) and len(labels.ids):
                lines = (_end_to_end([side]) for side in sides)
                texts = [Spans(s.stream, s.starts, np.maximum(s.lengths - 1, 0)) for s in lines]
                yield Labelled(source, texts, labels.names, labels.ids)


def pairs_of(sources: Sequence[Source]) -> list[tuple[str, str]]:
    found: dict[frozenset[str], tuple[str, str]] = {}
    for source in sources:
        for a, b in source.parallel_sides:
            pair = source.languages[a], source.languages[b]
            found.setdefault(frozenset(pair), pair)
    return list(found.values())


def _end_to_end(sides: Sequence[Side]) -> Spans:
    lengths = np.concatenate([side.lengths for side in sides])
    return Spans.tiling([side.tokens for side in sides], lengths)
