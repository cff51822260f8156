"""The spans that BIO tags mark, and decoding the likeliest ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xlm.data.tagged.schemes import OUTSIDE, Spelling

Logits = NDArray[np.float32]  # [words, tags]
Scores = NDArray[np.float64]  # [tags]


@dataclass(frozen=True)
class Span:
    type: str
    start: int  # the first word's index
    end: int  # the index after the last word's


def to_bio(tags: Sequence[str]) -> list[str]:
    """Rewrite IOB1, BIOES or BILOU as BIO. An I- that continues nothing begins a span."""
    return Spelling().to_bio(tags)


def spans_in(tags: Sequence[str]) -> list[Span]:
    spans: list[Span] = []
    for index, tag in enumerate(to_bio(tags)):
        if tag == OUTSIDE:
            continue
        start = index
        if tag[0] == "I":
            start = spans.pop().start  # the last span grows by this word
        spans.append(Span(tag[2:], start, index + 1))
    return spans


class Viterbi:
    """Finds the likeliest sequence of tags in which every I- continues a span of its type.

    A path has a tag's index for each word. Its score is the sum of those tags' logits. I-X may
    follow only B-X and itself, and every other tag may follow any. So a word costs time in
    proportion to the tags, where a matrix of transitions would cost their square.
    """

    def __init__(self, tags: Sequence[str]) -> None:
        self._tags = list(tags)
        index_of = {tag: index for index, tag in enumerate(tags)}
        inside = []
        begins = []
        for index, tag in enumerate(tags):
            # Without its B-, an I- is never reached: its score starts at minus infinity.
            if tag[0] == "I":
                inside.append(index)
                begins.append(index_of.get("B" + tag[1:], index))
        self._inside = np.array(inside, int)  # [types]
        self._begins = np.array(begins, int)  # [types]
        # 0 for the tags that may follow O, and so begin a sentence.
        self._start = np.zeros(len(tags))
        self._start[self._inside] = -np.inf

    def best_path(self, logits: Logits) -> list[int]:
        """Return the likeliest valid path."""
        # Of two equal scores, the earlier tag wins, as in `argmax`.
        earlier = np.minimum(self._begins, self._inside)
        later = np.maximum(self._begins, self._inside)
        scores = self._start + logits[0]  # of the best path that ends in each tag
        backpointers = []
        for word_logits in logits[1:]:
            previous = np.full(len(self._tags), scores.argmax(), np.int32)
            previous[self._inside] = np.where(scores[later] > scores[earlier], later, earlier)
            backpointers.append(previous)
            scores = scores[previous] + word_logits

        path = [int(scores.argmax())]
        for previous in reversed(backpointers):
            path.append(int(previous[path[-1]]))
        path.reverse()
        return path

    def confident(self, logits: Logits) -> list[int]:
        """Return the likeliest valid path, without the spans that are less likely than not.

        Those are mostly fragments and guesses, and cost more precision than they add recall.
        """
        path = self.best_path(logits)
        if OUTSIDE not in self._tags:
            return path
        spans = spans_in([self._tags[index] for index in path])
        if not spans:
            return path

        outside = self._tags.index(OUTSIDE)
        before = self._forward(logits)
        after = self._backward(logits)
        log_total = before[-1]
        for span in spans:
            # Add up all the paths that have just this span.
            own_words = 0.0
            for word in range(span.start, span.end):
                own_words += float(logits[word, path[word]])
            log_probability = before[span.start] + own_words + after[span.end] - log_total
            if log_probability < math.log(0.5):
                path[span.start : span.end] = [outside] * (span.end - span.start)
        return path

    def _forward(self, logits: Logits) -> list[float]:
        """For each word, and the end, return the log-sum-exp of the paths that lead up to it."""
        scores = self._start + logits[0]  # of the paths that end in each tag
        totals = [0.0, _log_sum_exp(scores)]
        for word_logits in logits[1:]:
            arriving = np.full(len(self._tags), totals[-1])
            arriving[self._inside] = np.logaddexp(scores[self._begins], scores[self._inside])
            scores = arriving + word_logits
            totals.append(_log_sum_exp(scores))
        return totals

    def _backward(self, logits: Logits) -> list[float]:
        """For each word, and the end, return that of the paths from it on that continue no span."""
        leaving = np.zeros(len(self._tags))  # of the paths that follow each tag
        totals = [0.0]
        for word_logits in logits[::-1]:
            scores = word_logits + leaving
            totals.append(_log_sum_exp(self._start + scores))
            leaving = np.full(len(self._tags), totals[-1])
            continuing = np.logaddexp(totals[-1], scores[self._inside])
            leaving[self._begins] = continuing
            leaving[self._inside] = continuing
        totals.reverse()
        return totals


def _log_sum_exp(scores: Scores) -> float:
    return float(np.logaddexp.reduce(scores))
