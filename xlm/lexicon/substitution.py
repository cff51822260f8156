"""--substitution-share: new pairs from old ones, by replacing linked words on both sides.

A network that sees its few pairs many times learns them by heart. If any word may have been
replaced, it has to read the source, and it meets each rare word in many sentences (Fadaee et al.,
2017).
"""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xlm.lexicon.alignment import Links
from xlm.lexicon.learning import AlignedPairs, Pair
from xlm.lexicon.words import Word
from xlm.text.tokenizer import Tokenizer

_SURE_LINK = 0.5
# A word in more than this share of the pairs does grammatical work, and stays.
_FUNCTION_WORD_SHARE = 0.036
_RATES = (0.1, 0.6)  # The share of a pair's linked words that are replaced is drawn from these.
_ENDING_LETTERS = 2
_FEWEST_ALTERNATIVES = 5


class _Slot(NamedTuple):
    """A source word and its one target word, by position, and what may stand in their place."""

    source: int
    target: int
    alternatives: Sequence[Pair]


class _Row(NamedTuple):
    source: Sequence[Word]
    target: Sequence[Word]
    slots: Sequence[_Slot]


class Substitution:
    def __init__(
        self, pairs: AlignedPairs, tokenizer: Tokenizer, share: float, longest: Sequence[int]
    ) -> None:
        """`share` of the rows are changed. `longest` has the most tokens of each side."""
        self._tokenizer = tokenizer
        self.share = share
        self._longest = longest
        self._rows = _rows(pairs)

    def __call__(self, sides: Sequence[Tensor], rng: torch.Generator) -> tuple[Tensor, ...]:
        """Return a batch's two sides, padded ids, with some rows changed."""
        # Python's generator is quicker for single draws. Its seed makes it follow `rng`.
        python_rng = random.Random(int(torch.randint(2**62, (), generator=rng)))
        sources, targets = (side.tolist() for side in sides)
        numbers = []
        texts: list[str] = []
        for number, pair in enumerate(zip(sources, targets, strict=True)):
            if python_rng.random() < self.share:
                source, target = self._tokenizer.decode_rows(pair)
                if (source, target) in self._rows:
                    numbers.append(number)
                    texts += _substituted(self._rows[source, target], python_rng)
        if not numbers:
            return tuple(sides)

        ids, lengths = self._tokenizer.splitter.encode_lines(texts)
        encoded = np.split(ids, lengths.cumsum()[:-1])
        new_sources = {}
        new_targets = {}
        for number, source_ids, target_ids in zip(
            numbers, encoded[::2], encoded[1::2], strict=True
        ):
            if len(source_ids) <= self._longest[0] and len(target_ids) <= self._longest[1]:
                new_sources[number] = source_ids
                new_targets[number] = target_ids
        return self._with_rows(sides[0], new_sources), self._with_rows(sides[1], new_targets)

    def _with_rows(self, side: Tensor, rows: Mapping[int, np.ndarray]) -> Tensor:
        pad_id = self._tokenizer.pad_id
        width = max([side.size(1), *map(len, rows.values())])
        ids = np.full((len(side), width), pad_id, np.int64)
        ids[:, : side.size(1)] = side.numpy()
        for number, row in rows.items():
            ids[number] = pad_id
            ids[number, : len(row)] = row
        return torch.from_numpy(ids)


def _substituted(row: _Row, rng: random.Random) -> Pair:
    source = [word.text for word in row.source]
    target = [word.text for word in row.target]
    rate = rng.uniform(*_RATES)
    for slot in row.slots:
        if rng.random() < rate:
            source[slot.source], target[slot.target] = rng.choice(slot.alternatives)
    return _joined(row.source, source), _joined(row.target, target)


def _joined(words: Sequence[Word], texts: Sequence[str]) -> str:
    spaced = [
        " " + text if word.is_spaced else text for word, text in zip(words, texts, strict=True)
    ]
    return "".join(spaced).lstrip()


def _rows(pairs: AlignedPairs) -> dict[Pair, _Row]:
    """Return the pairs that have a word to replace, by their texts."""
    occurrences = Counter(word.key for source in pairs.sources for word in source)
    most_occurrences = _FUNCTION_WORD_SHARE * len(pairs.sources)
    # Each distinct entry is listed once, so that a rare one is drawn as often as a common one.
    entries: dict[tuple[str, ...], dict[Pair, None]] = defaultdict(dict)
    positions_by_pair = []
    for source, target, links in zip(pairs.sources, pairs.targets, pairs.links, strict=True):
        positions = []
        for first, second in _one_to_one(links):
            # A sentence's first word would take its capital elsewhere.
            is_fixed = any(
                w.is_punctuation or w.is_initial for w in (source[first], target[second])
            )
            if not is_fixed and occurrences[source[first].key] < most_occurrences:
                positions.append((first, second))
                for kind in _kinds(target, second):
                    entries[kind][source[first].text, target[second].text] = None
        positions_by_pair.append(positions)

    alternatives = {kind: list(pairs_of_kind) for kind, pairs_of_kind in entries.items()}
    rows = {}
    for number, positions in enumerate(positions_by_pair):
        target = pairs.targets[number]
        slots = []
        for first, second in positions:
            for kind in _kinds(target, second):
                if len(alternatives[kind]) >= _FEWEST_ALTERNATIVES:
                    slots.append(_Slot(first, second, alternatives[kind]))
                    break
        if slots:
            rows[pairs.texts[number]] = _Row(pairs.sources[number], target, slots)
    return rows


def _one_to_one(links: Links) -> list[tuple[int, int]]:
    """Return the positions of the source and target words that are linked to each other alone."""
    is_forward = links.forward > _SURE_LINK
    is_backward = links.backward > _SURE_LINK
    is_alone = (is_forward.sum(0) == 1) & (is_backward.sum(1, keepdims=True) == 1)
    targets, sources = np.nonzero(is_alone & (links.forward * links.backward > _SURE_LINK))
    return list(zip(sources.tolist(), targets.tolist(), strict=True))


def _kinds(target: Sequence[Word], position: int) -> list[tuple[str, ...]]:
    """Return the classes of a target word, the narrowest first.

    Words that follow the same word, or end alike, mostly agree with the same neighbours.
    """
    before = target[position - 1].key
    ending = target[position].key[-_ENDING_LETTERS:]
    return [(before, ending), (before, ""), ("", ending), ("", "")]
