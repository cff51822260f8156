"""Aligning the words of sentence pairs by counting, with no network.

IBM model 1 with a diagonal prior comes first, then an HMM (Vogel et al., 1996). Three things suit
them to a few thousand pairs:

- The two directions share one table, which counts the links that both agree on (Liang et al.,
  2006).
- A link is judged by the other links' counts and not by its own (Wang et al., 2015). Otherwise a
  word that occurs once would claim every word of its sentence.
- A rare word's counts are backed off to those of its stem, and those to likeness in spelling.

A *cell* is one target word beside one source word of its pair.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlm.lexicon.words import without_marks

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
Sentences = Sequence[Sequence[str]]

_MODEL_1_ROUNDS = 4
_HMM_ROUNDS = 4
_PAIRS_AT_ONCE = 256
_CELLS_AT_ONCE = 4_000_000  # with padding, which a few long pairs would multiply

_STEM_LETTERS = 4
# How many occurrences the level below is worth: spelling for a stem, and the stem for a word.
_SPELLING_PRIOR = 0.5
_STEM_PRIOR = 4.0
_UNLINKED = 0.15  # the prior probability that a word has no link
_LEAST_ODDS = 0.01  # keeps the HMM's every step possible
# A link's odds fall by e to these powers from the diagonal to a corner. The HMM has its jumps too.
_MODEL_1_TENSION = 4.0
_HMM_TENSION = 2.0
_LONGEST_JUMP = 8  # All longer ones are as likely as this.

# Spelling is compared by the share of letter pairs that two words have in common.
_BIGRAM_HASHES = 256
_CHANCE_LIKENESS = 0.35  # Unrelated words reach this,
_LIKENESS_SLOPE = 10  # and from there the odds rise, to 670 for the same word.


class Links(NamedTuple):
    """The probabilities of a pair's links. Both are [target words, source words]."""

    forward: Floats  # each target word chooses a source word, or none
    backward: Floats  # each source word chooses a target word, or none


def align(sources: Sentences, targets: Sentences) -> list[Links]:
    """Return the links of each pair. No sentence may be empty."""
    source_side = _Side(sources)
    target_side = _Side(targets)
    lengths = [max(map(len, pair)) for pair in zip(sources, targets, strict=True)]
    buckets = [_Bucket(pairs, source_side, target_side) for pairs in _by_length(lengths)]
    tables = [
        _Table(buckets, source_side.stems, target_side.stems, _SPELLING_PRIOR),
        _Table(buckets, source_side.words, target_side.words, _STEM_PRIOR),
    ]

    jumps = [_Jumps(), _Jumps()]
    links: dict[int, Links] = {}
    rounds = _MODEL_1_ROUNDS + _HMM_ROUNDS
    for number in range(1, rounds + 1):
        for bucket in buckets:
            forward_odds, backward_odds = bucket.odds(tables)
            if number <= _MODEL_1_ROUNDS:
                forward, backward = bucket.model_1(forward_odds, backward_odds)
            else:
                forward, backward = bucket.hmm(forward_odds, backward_odds, jumps)
            bucket.agreed = np.sqrt((forward * backward)[bucket.is_cell])
            if number == rounds:
                for row, pair in enumerate(bucket.pairs):
                    cells = np.s_[row, : len(targets[pair]), : len(sources[pair])]
                    links[pair] = Links(forward[cells], backward[cells])
        for table in tables:
            table.recount(buckets)
        for direction in jumps:
            direction.reestimate()
    return [links[pair] for pair in range(len(sources))]


def _by_length(lengths: Sequence[int]) -> list[list[int]]:
    """Return the pairs' numbers, in groups of like length."""
    groups: list[list[int]] = [[]]
    for pair in sorted(range(len(lengths)), key=lengths.__getitem__):
        size = len(groups[-1])
        if size == _PAIRS_AT_ONCE or size * lengths[pair] ** 2 > _CELLS_AT_ONCE:
            groups.append([])
        groups[-1].append(pair)
    return groups


@dataclass(frozen=True)
class _Types:
    """A grouping of one side's words: each by itself, or by stem."""

    ids: Ids  # [words]: the type of each
    counts: Floats  # [words]: the occurrences of its type
    total: float


class _Side:
    def __init__(self, sentences: Sentences) -> None:
        ids: dict[str, int] = {}
        self.rows = []
        for words in sentences:
            self.rows.append([ids.setdefault(word, len(ids)) for word in words])
        counts = np.bincount(np.concatenate(self.rows))
        spellings = [without_marks(word) for word in ids]
        self.words = _types(list(ids), counts)
        self.stems = _types([spelling[:_STEM_LETTERS] for spelling in spellings], counts)

        self.bigrams = np.zeros((len(ids), _BIGRAM_HASHES), bool)
        for word, spelling in enumerate(spellings):
            padded = f"^{spelling}$"
            for start in range(len(padded) - 1):
                bigram = padded[start : start + 2].encode()
                self.bigrams[word, zlib.crc32(bigram) % _BIGRAM_HASHES] = True

    def padded(self, pairs: Sequence[int]) -> Ids:
        """Return the words of these pairs, [pairs, words], padded with -1."""
        words = np.full((len(pairs), max(len(self.rows[pair]) for pair in pairs)), -1)
        for row, pair in enumerate(pairs):
            words[row, : len(self.rows[pair])] = self.rows[pair]
        return words


def _types(names: Sequence[str], word_counts: Ids) -> _Types:
    numbers: dict[str, int] = {}
    ids = np.array([numbers.setdefault(name, len(numbers)) for name in names])
    counts = np.bincount(ids, word_counts).astype(np.float32)
    return _Types(ids, counts[ids], float(word_counts.sum()))


class _Bucket:
    """Pairs of like length. Its padded arrays are [pairs, target words, source words]."""

    def __init__(self, pairs: Sequence[int], sources: _Side, targets: _Side) -> None:
        self.pairs = pairs
        self._sources = sources.padded(pairs)
        self._targets = targets.padded(pairs)
        self._is_source = (self._sources >= 0).astype(np.float32)
        self._is_target = (self._targets >= 0).astype(np.float32)
        self.is_cell = (self._targets >= 0)[:, :, None] & (self._sources >= 0)[:, None, :]
        self.agreed: Floats | None = None  # [cells]: the last round's links
        self.table_rows: list[NDArray[np.int32]] = []  # [cells], for each table

        source_bigrams = sources.bigrams[self._sources].astype(np.float32).transpose(0, 2, 1)
        target_bigrams = targets.bigrams[self._targets].astype(np.float32)
        both = target_bigrams.sum(2, keepdims=True) + source_bigrams.sum(1, keepdims=True)
        likeness = (2 * (target_bigrams @ source_bigrams) / both)[self.is_cell] - _CHANCE_LIKENESS
        self._spelling_odds = 1 + np.exp(_LIKENESS_SLOPE * likeness) * (likeness > 0)

    def by_cell(self, of_sources: np.ndarray, of_targets: np.ndarray) -> tuple[np.ndarray, ...]:
        """Look up each cell's source word in one array [words], and its target word in another."""
        shape = self.is_cell.shape
        sources = np.broadcast_to(of_sources[self._sources][:, None, :], shape)
        targets = np.broadcast_to(of_targets[self._targets][:, :, None], shape)
        return sources[self.is_cell], targets[self.is_cell]

    def odds(self, tables: Sequence["_Table"]) -> tuple[Floats, Floats]:
        """Return how much likelier each cell's words make each other than chance does."""
        forward = self._spelling_odds
        backward = self._spelling_odds
        if self.agreed is not None:
            for table, rows in zip(tables, self.table_rows, strict=True):
                other_links = np.maximum(table.counts[rows] - self.agreed, 0)
                sources, targets = self.by_cell(table.sources.counts - 1, table.targets.counts - 1)
                forward_links = other_links * table.targets.total / np.maximum(targets, 1)
                forward = (forward_links + table.prior * forward) / (sources + table.prior)
                backward_links = other_links * table.sources.total / np.maximum(sources, 1)
                backward = (backward_links + table.prior * backward) / (targets + table.prior)
        return self._padded(forward + _LEAST_ODDS), self._padded(backward + _LEAST_ODDS)

    def _padded(self, cells: Floats) -> Floats:
        padded = np.zeros(self.is_cell.shape, np.float32)
        padded[self.is_cell] = cells
        return padded

    def _diagonal(self, tension: float) -> Floats:
        """Return the prior that words at the same share of their sentences are linked."""
        places = []
        for is_word in (self._is_target, self._is_source):
            places.append((is_word.cumsum(1) - 0.5) / is_word.sum(1, keepdims=True))
        prior: Floats = np.exp(-tension * np.abs(places[0][:, :, None] - places[1][:, None, :]))
        prior /= prior[self.is_cell].mean()
        return prior

    def model_1(self, forward_odds: Floats, backward_odds: Floats) -> Links:
        diagonal = self._diagonal(_MODEL_1_TENSION)
        forward = forward_odds * diagonal
        backward = backward_odds * diagonal
        forward /= forward.sum(2, keepdims=True) + _UNLINKED * self._is_source.sum(1)[:, None, None]
        backward /= backward.sum(1, keepdims=True) + (
            _UNLINKED * self._is_target.sum(1)[:, None, None]
        )
        return Links(forward, backward)

    def hmm(self, forward_odds: Floats, backward_odds: Floats, jumps: Sequence["_Jumps"]) -> Links:
        diagonal = self._diagonal(_HMM_TENSION)
        forward = jumps[0].posteriors(forward_odds * diagonal, self._is_source)
        transposed = np.ascontiguousarray((backward_odds * diagonal).transpose(0, 2, 1))
        backward = jumps[1].posteriors(transposed, self._is_target)
        return Links(forward, backward.transpose(0, 2, 1))


class _Table:
    """How often a source type is linked with a target type, for all that meet in some pair."""

    def __init__(
        self, buckets: Sequence[_Bucket], sources: _Types, targets: _Types, prior: float
    ) -> None:
        self.sources = sources
        self.targets = targets
        self.prior = prior
        self._number = len(buckets[0].table_rows)

        # Each bucket finds its own distinct pairs of types first, which takes less memory.
        by_bucket = []
        for bucket in buckets:
            source_ids, target_ids = bucket.by_cell(sources.ids, targets.ids)
            keys, cells = np.unique(source_ids * len(targets.ids) + target_ids, return_inverse=True)
            by_bucket.append((keys, cells))
        all_keys = np.concatenate([keys for keys, _ in by_bucket])
        all_keys.sort()
        all_keys = all_keys[np.diff(all_keys, prepend=-1) > 0]
        for bucket, (keys, cells) in zip(buckets, by_bucket, strict=True):
            bucket.table_rows.append(np.searchsorted(all_keys, keys).astype(np.int32)[cells])
        self.counts = np.zeros(len(all_keys), np.float32)

    def recount(self, buckets: Sequence[_Bucket]) -> None:
        self.counts[:] = 0
        for bucket in buckets:
            assert bucket.agreed is not None
            np.add.at(self.counts, bucket.table_rows[self._number], bucket.agreed)


class _Jumps:
    """One direction's HMM: how far a word's link tends to be from that of the word before it.

    Its state is the position that was linked last: state 0 is before the first, and state i + 1 is
    at position i. An unlinked word leaves the state as it was.
    """

    def __init__(self) -> None:
        distances = np.arange(-_LONGEST_JUMP, _LONGEST_JUMP + 1)
        self._weights = 0.5 ** np.abs(distances - 1) + 0.02
        self._counts = np.zeros(len(distances))

    def posteriors(self, odds: Floats, is_position: Floats) -> Floats:
        """Run forward-backward on `odds` [pairs, words, positions], and count the jumps."""
        pairs, words, positions = odds.shape
        distances = np.arange(positions) - np.arange(-1, positions)[:, None]  # [states, positions]
        kinds = distances.clip(-_LONGEST_JUMP, _LONGEST_JUMP) + _LONGEST_JUMP
        jumps = self._weights[kinds].astype(np.float32)
        scale = (1 - _UNLINKED) / (is_position @ jumps.T)  # [pairs, states]

        links = np.zeros_like(odds)
        states = np.zeros((words, pairs, 1 + positions), np.float32)
        state = np.zeros((pairs, 1 + positions), np.float32)
        state[:, 0] = 1
        for word in range(words):
            linked = ((state * scale) @ jumps) * odds[:, word]
            state = _UNLINKED * state
            state[:, 1:] += linked
            # Rescaling at each word keeps a long sentence from overflowing.
            total = state.sum(1, keepdims=True)
            state /= total
            links[:, word] = linked / total
            states[word] = state

        future = np.ones_like(state)
        for word in reversed(range(words)):
            links[:, word] *= future[:, 1:] / (states[word] * future).sum(1, keepdims=True)
            future = _UNLINKED * future + ((odds[:, word] * future[:, 1:]) @ jumps.T) * scale
            future /= future.sum(1, keepdims=True)

        successions = links[:, :-1].reshape(-1, positions).T @ links[:, 1:].reshape(-1, positions)
        self._counts += np.bincount(kinds[1:].ravel(), successions.ravel(), len(self._counts))
        return links

    def reestimate(self) -> None:
        if not self._counts.any():
            return
        # The two ends have counted all the longer jumps, and each of those is rarer than the last.
        self._counts[0] = self._counts[1] / 2
        self._counts[-1] = self._counts[-2] / 2
        self._weights = (self._counts + 0.1) / (self._counts + 0.1).sum() + 1e-3
        self._counts[:] = 0
