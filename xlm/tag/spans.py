"""Tags that mark spans. B- begins one, I- continues it, and O is outside all."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

OUTSIDE = "O"
# E and L end a span, S and U are a whole one, and M is its middle. Only B and I may lack a type.
_IN_SPAN = re.compile(r"[BIESLUM]-.+|[BI]")
_CONTINUING_LETTERS = "IELM"
_ENDING_LETTERS = "ESLU"


@dataclass(frozen=True)
class Span:
    type: str
    start: int  # the first word's index
    end: int  # the index after the last word's


def in_span(tag: str) -> bool:
    return bool(_IN_SPAN.fullmatch(tag))


def is_span_tag(tag: str) -> bool:
    """Whether BIO or a relative of it, such as IOB1 or BIOES, may have this tag."""
    return tag == OUTSIDE or in_span(tag)


def mark_spans(tags: Collection[str]) -> bool:
    """Whether these tags mark spans. Parts of speech do not, even if one is spelt I or O."""
    return any(map(in_span, tags)) and all(map(is_span_tag, tags))


def to_bio(tags: Sequence[str]) -> list[str]:
    """Rewrite IOB1, BIOES or BILOU as BIO. An I- that continues nothing begins a span."""
    bio_tags = []
    open_suffix = None  # such as "-PER", while the next word may continue that span
    for tag in tags:
        if not in_span(tag):
            bio_tags.append(tag)
            open_suffix = None
            continue
        letter = tag[0]
        suffix = tag[1:]
        if letter in _CONTINUING_LETTERS and suffix == open_suffix:
            bio_tags.append("I" + suffix)
        else:
            bio_tags.append("B" + suffix)
        open_suffix = None if letter in _ENDING_LETTERS else suffix
    return bio_tags


def spans_in(tags: Sequence[str]) -> list[Span]:
    spans: list[Span] = []
    for index, tag in enumerate(to_bio(tags)):
        if not in_span(tag):
            continue
        start = index
        if tag[0] == "I":
            start = spans.pop().start  # the last span grows by this word
        spans.append(Span(tag[2:], start, index + 1))
    return spans


class Viterbi:
    """Finds the likeliest sequence of tags in which every I- continues a span of its type.

    A path has a tag's index for each word. Its score is the sum of those tags' logits.
    """

    def __init__(self, tags: Sequence[str]) -> None:
        self._tags = list(tags)
        # [previous tag, tag]
        self._transitions = np.stack([self._transitions_from(previous) for previous in tags])
        # A sentence may begin with whatever may follow O.
        self._start = self._transitions_from(OUTSIDE)

    def _transitions_from(self, previous: str) -> NDArray[np.float64]:
        """Return 0 for each tag that may follow `previous`, and minus infinity for the others."""
        is_allowed = [_may_follow(previous, tag) for tag in self._tags]
        return np.where(is_allowed, 0.0, -np.inf)

    def best_path(self, logits: NDArray[np.float32]) -> list[int]:
        """Return the likeliest valid path. `logits` is [words, tags]."""
        best_scores = self._start + logits[0]  # of the best path that ends in each tag
        backpointers = []
        for word_logits in logits[1:]:
            scores = best_scores[:, None] + self._transitions
            backpointers.append(scores.argmax(0))
            best_scores = scores.max(0) + word_logits

        path = [int(best_scores.argmax())]
        for best_previous in reversed(backpointers):
            path.append(int(best_previous[path[-1]]))
        path.reverse()
        return path

    def confident(self, logits: NDArray[np.float32]) -> list[int]:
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
        forward = self._forward(logits)
        backward = self._backward(logits)
        log_total = np.logaddexp.reduce(forward[-1])
        for span in spans:
            # Add up all the paths that have just this span.
            up_to_first_word = forward[span.start][path[span.start]]
            other_words = 0.0
            for word in range(span.start + 1, span.end):
                other_words += float(logits[word, path[word]])
            # The tags that may follow O are those that do not continue the span.
            after_span = backward[span.end - 1][outside]
            log_probability = up_to_first_word + other_words + after_span - log_total
            if log_probability < math.log(0.5):
                path[span.start : span.end] = [outside] * (span.end - span.start)
        return path

    def _forward(self, logits: NDArray[np.float32]) -> list[NDArray[np.float64]]:
        """For each word and tag, return the log-sum-exp of the scores of the paths up to there."""
        forward = [self._start + logits[0]]
        for word_logits in logits[1:]:
            scores = forward[-1][:, None] + self._transitions
            forward.append(np.logaddexp.reduce(scores, axis=0) + word_logits)
        return forward

    def _backward(self, logits: NDArray[np.float32]) -> list[NDArray[np.float64]]:
        """For each word and tag, return the log-sum-exp of the scores of the paths after it."""
        backward = [np.zeros(len(self._tags))]
        for next_logits in logits[1:][::-1]:
            scores = self._transitions + next_logits + backward[-1]
            backward.append(np.logaddexp.reduce(scores, axis=1))
        backward.reverse()
        return backward


def _may_follow(previous: str, tag: str) -> bool:
    if tag[0] != "I":
        return True
    return previous[0] in "BI" and previous[1:] == tag[1:]
