"""Adding tokens to a tokenizer and removing them, with the BPE merges that this needs."""

import heapq
import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from xlm import registry
from xlm.errors import OptionError
from xlm.text.splitters import Characters, Splitter, Subwords, Words

Pair = tuple[str, str]
UNLIKELY = -1e4  # the score of a unigram piece that text should never be split into
# The diacritics of the Latin, Greek and Cyrillic scripts. Other scripts' marks are often vowels.
ACCENTS = "[\u0300-\u036f]"
_ASCII = [chr(code) for code in range(0x21, 0x7F)]


def learn_merges(
    runs: Mapping[tuple[str, ...], int], join: Callable[[str, str], str]
) -> Iterator[Pair]:
    """Yield BPE merges: each time the most frequent adjacent pair in `runs`, while any recurs."""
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
        if counts[best] != -negated:  # a stale entry; the current count is in the heap too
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
    """Return the pieces that BPE makes between characters and `token`. Low ranks merge first."""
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


def merge_bonuses() -> Iterator[float]:
    """Yield the small, decreasing amounts by which a new unigram piece outscores its two parts.

    The piece then replaces its parts, and the earlier of two overlapping merges wins.
    """
    return (0.1 / math.log2(n) for n in itertools.count(2))


class Editor(ABC):
    """Edits a copy of a splitter's vocabulary. `add` appends, so that no id changes."""

    joins_pieces = True  # whether longer pieces can be made of shorter ones
    spells_bytes = False  # whether a piece's characters stand for bytes

    @abstractmethod
    def symbols(self, word: str) -> list[str]:
        """Split `word` into its smallest possible tokens, whether in the vocabulary or not."""

    def joined(self, left: str, right: str) -> str:
        return left + right

    def strip_accents(self) -> None:
        """Drop the `ACCENTS` from all text, before it is split."""
        raise OptionError(
            "--strip-accents is for a published model's vocabulary. Leave it out, since one that "
            "xlm learnt has tokens for its own text's accents."
        )

    @abstractmethod
    def add(self, token: str, parts: Pair | None = None) -> None: ...

    @abstractmethod
    def add_control(self, name: str) -> None: ...

    @abstractmethod
    def keep(self, used: set[str]) -> None:
        """Keep only `used`, their intermediate merges, and the alphabet to encode any text."""

    @abstractmethod
    def result(self) -> Splitter: ...


def editor_for(splitter: Splitter) -> Editor:
    if isinstance(splitter, Subwords):
        return _SentencePieceEditor(splitter)
    if isinstance(splitter, Words | Characters):
        return _ListEditor(splitter)
    imported: Editor = registry.hook("imported_editor")(splitter)
    return imported


class _ListEditor(Editor):
    joins_pieces = False

    def __init__(self, splitter: Splitter) -> None:
        self._tokens = list(splitter.tokens)
        self._words = splitter if isinstance(splitter, Words) else None

    def symbols(self, word: str) -> list[str]:
        return [self._words.folded(word)] if self._words else list(word)

    def add(self, token: str, parts: Pair | None = None) -> None:
        self._tokens.append(token)

    add_control = add  # type: ignore[assignment]

    def keep(self, used: set[str]) -> None:
        self._tokens = [token for token in self._tokens if token in used]

    def result(self) -> Splitter:
        words = self._words
        return (
            Words(self._tokens, words.lower, words.capitals) if words else Characters(self._tokens)
        )


class _SentencePieceEditor(Editor):
    def __init__(self, splitter: Subwords) -> None:
        self._splitter, self._model = splitter, splitter.description()
        self._types = self._model.SentencePiece
        self._is_bpe = splitter.is_bpe
        self._scores = {p.piece: p.score for p in self._model.pieces if p.type == p.NORMAL}
        self._lowest, self._bonuses = min(self._scores.values()), merge_bonuses()

    def symbols(self, word: str) -> list[str]:
        return list(self._splitter.processor.normalize(word))

    def add(self, token: str, parts: Pair | None = None) -> None:
        if self._is_bpe:
            self._lowest -= 1  # it merges after all others
        score = self._lowest
        if parts and not self._is_bpe:
            score = sum(self._scores.get(part, self._lowest) for part in parts)
            score += next(self._bonuses)
        self._scores[token] = score
        self._model.pieces.add(piece=token, score=score, type=self._types.NORMAL)

    def add_control(self, name: str) -> None:
        self._model.pieces.add(piece=name, score=0, type=self._types.CONTROL)

    def keep(self, used: set[str]) -> None:
        def rank(pair: Pair) -> float | None:
            score = self._scores.get("".join(pair))
            return None if score is None else -score

        kept = used | kept_alphabet(used, self._scores, bool(self._splitter.byte_ids))
        if self._is_bpe:
            kept.update(*(merge_steps(token, rank) for token in used))
        pieces = [p for p in self._model.pieces if p.type != p.NORMAL or p.piece in kept]
        self._model.ClearField("pieces")
        self._model.pieces.extend(pieces)

    def result(self) -> Splitter:
        if hasattr(self._model, "self_test_data"):  # older releases would check it, and fail
            self._model.ClearField("self_test_data")
        return Subwords(self._model.SerializeToString())


def kept_alphabet(used: set[str], known: Iterable[str], has_bytes: bool) -> set[str]:
    """Return the characters to keep: all, or with byte fallback only ASCII and those in use."""
    if has_bytes:
        return {*_ASCII, *"".join(used)}
    return {token for token in known if len(token) == 1}
