"""Tags that mark spans. B- begins one, I- continues it, and O is outside all."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# E and L end a span, S and U are a whole one, and M is its middle. Only B and I may lack a type.
_IN_SPAN = re.compile(r"[BIESLUM]-.+|[BI]")


@dataclass(frozen=True)
class Span:
    type: str
    start: int  # the first word's index
    end: int  # the index after the last word's


def in_span(tag: str) -> bool:
    return bool(_IN_SPAN.fullmatch(tag))


def mark_spans(tags: Collection[str]) -> bool:
    """Whether this set of tags is BIO or a relative of it, such as IOB1 or BIOES."""
    return any(map(in_span, tags)) and all(tag == "O" or in_span(tag) for tag in tags)


def to_bio(tags: Sequence[str]) -> list[str]:
    """Rewrite IOB1, BIOES or BILOU as BIO. An I- that continues nothing begins a span."""
    written, open_type = [], None
    for tag in tags:
        if not in_span(tag):
            written.append(tag)
            open_type = None
            continue
        written.append(("I" if tag[0] in "IELM" and tag[1:] == open_type else "B") + tag[1:])
        open_type = None if tag[0] in "ESLU" else tag[1:]
    return written


def spans_in(tags: Sequence[str]) -> list[Span]:
    spans: list[Span] = []
    for index, tag in enumerate(to_bio(tags)):
        if in_span(tag):
            start = spans.pop().start if tag[0] == "I" else index
            spans.append(Span(tag[2:], start, index + 1))
    return spans


class Viterbi:
    """Finds the likeliest sequence of tags in which every I- continues a span of its type."""

    def __init__(self, tags: Sequence[str]) -> None:
        def may_follow(before: str, tag: str) -> bool:
            return tag[0] != "I" or (before[0] in "BI" and before[1:] == tag[1:])

        allowed = [[may_follow(before, tag) for tag in tags] for before in (*tags, "O")]
        costs = np.where(allowed, 0, -np.inf)
        self._tags, self._transitions, self._start = list(tags), costs[:-1], costs[-1]

    def __call__(self, logits: NDArray[np.float32]) -> list[int]:
        """`logits` is [words, tags]."""
        best, pointers = self._start + logits[0], []
        for row in logits[1:]:
            paths = best[:, None] + self._transitions
            pointers.append(paths.argmax(0))
            best = paths.max(0) + row
        path = [int(best.argmax())]
        for before in reversed(pointers):
            path.append(int(before[path[-1]]))
        return path[::-1]

    def confident(self, logits: NDArray[np.float32]) -> list[int]:
        """Return the likeliest sequence, without the spans that are less likely than not.

        Those are mostly fragments and guesses, and cost more precision than they add recall.
        """
        path = self(logits)
        if "O" not in self._tags or not (spans := spans_in([self._tags[i] for i in path])):
            return path
        outside, total = self._tags.index("O"), np.logaddexp.reduce
        # Forward-backward: the log-weights of all valid paths up to each word's tag, and after it.
        forward, backward = [self._start + logits[0]], [np.zeros(len(self._tags))]
        for row, mirrored in zip(logits[1:], logits[:0:-1], strict=True):
            forward.append(total(forward[-1][:, None] + self._transitions, 0) + row)
            backward.append(total(self._transitions + mirrored + backward[-1], 1))
        for span in spans:
            inside = sum(float(logits[n, path[n]]) for n in range(span.start + 1, span.end))
            after = backward[len(path) - span.end][outside]  # what may follow O ends a span
            weight = forward[span.start][path[span.start]] + inside + after
            if weight - total(forward[-1]) < math.log(0.5):
                path[span.start : span.end] = [outside] * (span.end - span.start)
        return path
