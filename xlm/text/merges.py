"""Byte-pair merges on sequences of pieces: learning more, and retracing those of a token."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

Pair = tuple[str, str]


def learn_merges(
    runs: Mapping[tuple[str, ...], int], join: Callable[[str, str], str]
) -> Iterator[Pair]:
    """The commonest two neighbours in the counted `runs`, again and again, while any recur."""
    current, weights = [list(run) for run in runs], list(runs.values())
    counts: Counter[Pair] = Counter()
    places: defaultdict[Pair, set[int]] = defaultdict(set)
    for index, run in enumerate(current):
        for pair in itertools.pairwise(run):
            counts[pair] += weights[index]
            places[pair].add(index)
    queue = sorted((-count, pair) for pair, count in counts.items())
    while queue and queue[0][0] < -1:
        negated, best = heapq.heappop(queue)
        if counts[best] != -negated:  # outdated; its present count has an entry too
            continue
        yield best
        changes: Counter[Pair] = Counter()
        for index in places.pop(best):
            for pair in itertools.pairwise(current[index]):
                changes[pair] -= weights[index]
            current[index] = _merged(current[index], best, join(*best))
            for pair in itertools.pairwise(current[index]):
                changes[pair] += weights[index]
                places[pair].add(index)
        for pair, change in changes.items():
            if change:
                counts[pair] += change
                heapq.heappush(queue, (-counts[pair], pair))


def _merged(run: Sequence[str], pair: Pair, joined: str) -> list[str]:
    result: list[str] = []
    for piece in run:
        if result and (result[-1], piece) == pair:
            result[-1] = joined
        else:
            result.append(piece)
    return result


def merge_steps(token: str, rank: Callable[[Pair], float | None]) -> set[str]:
    """The pieces that BPE makes on its way from characters to `token`. Low ranks merge first."""
    pieces, made = list(token), set(token)
    while ranked := [
        (found, index)
        for index, pair in enumerate(itertools.pairwise(pieces))
        if (found := rank(pair)) is not None
    ]:
        _, index = min(ranked)
        pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]
        made.add(pieces[index])
    return made
