"""Byte-pair encoding (BPE) on top of existing pieces: learning merges, and replaying them."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

Pair = tuple[str, str]

_MIN_PAIR_COUNT = 2  # a piece that occurs only once cannot be learnt, and saves one token


def learn_merges(
    runs: Mapping[tuple[str, ...], int], join: Callable[[str, str], str]
) -> Iterator[Pair]:
    """Yield BPE merges: each time the most frequent adjacent pair in `runs`, while any recurs.

    `runs` counts sequences of pieces, and `join` spells the piece that two pieces merge into.
    """
    run_pieces = [list(run) for run in runs]
    run_counts = list(runs.values())
    pair_counts: Counter[Pair] = Counter()
    # With this index, a merge visits only the runs that it changes.
    runs_with_pair: defaultdict[Pair, set[int]] = defaultdict(set)
    for index, pieces in enumerate(run_pieces):
        for pair in itertools.pairwise(pieces):
            pair_counts[pair] += run_counts[index]
            runs_with_pair[pair].add(index)

    # heapq pops the smallest entry, so the counts are negated. A sorted list is a valid heap.
    heap = sorted((-count, pair) for pair, count in pair_counts.items())
    while heap:
        negated_count, best = heapq.heappop(heap)
        if -negated_count < _MIN_PAIR_COUNT:
            return
        if -negated_count != pair_counts[best]:
            continue  # This entry is stale, and the current count is in the heap too.
        yield best

        changes: Counter[Pair] = Counter()
        for index in runs_with_pair.pop(best):
            for pair in itertools.pairwise(run_pieces[index]):
                changes[pair] -= run_counts[index]
            run_pieces[index] = _apply_merge(run_pieces[index], best, join(*best))
            for pair in itertools.pairwise(run_pieces[index]):
                changes[pair] += run_counts[index]
                runs_with_pair[pair].add(index)
        for pair, change in changes.items():
            if change:
                pair_counts[pair] += change
                heapq.heappush(heap, (-pair_counts[pair], pair))


def _apply_merge(pieces: Sequence[str], pair: Pair, joined: str) -> list[str]:
    merged: list[str] = []
    for piece in pieces:
        if merged and (merged[-1], piece) == pair:
            merged[-1] = joined
        else:
            merged.append(piece)
    return merged


def pieces_on_the_way(token: str, rank_of: Callable[[Pair], float | None]) -> set[str]:
    """Return every piece that BPE makes as it builds `token`, its characters included.

    `rank_of` gives a pair's rank, of which the lowest merges first, or None if it never merges.
    """
    pieces = list(token)
    made = set(token)
    while True:
        candidates = []
        for index, pair in enumerate(itertools.pairwise(pieces)):
            rank = rank_of(pair)
            if rank is not None:
                candidates.append((rank, index))
        if not candidates:
            return made
        _, index = min(candidates)
        pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]
        made.add(pieces[index])
