import itertools

import numpy as np
import pytest

from xlm.tag.spans import Span, Viterbi, spans_in

WORDS = 4  # few enough to list every path


def is_valid(tags):
    """Whether every I- continues a span of its type."""
    for previous, tag in itertools.pairwise(["O", *tags]):
        if tag.startswith("I") and previous[1:] != tag[1:]:
            return False
    return True


def valid_paths(tags):
    paths = []
    for path in itertools.product(range(len(tags)), repeat=WORDS):
        if is_valid([tags[index] for index in path]):
            paths.append(list(path))
    return paths


def path_scores(paths, logits):
    return logits[np.arange(WORDS), np.array(paths)].sum(1)


def spans_of(path, tags):
    return spans_in([tags[index] for index in path])


def test_viterbi_finds_the_best_valid_sequence():
    tags = ["O", "B-A", "I-A", "B-C", "I-C"]
    paths = valid_paths(tags)
    for logits in np.random.default_rng(0).normal(size=(20, WORDS, len(tags))):
        assert Viterbi(tags).best_path(logits) == paths[path_scores(paths, logits).argmax()]


def test_only_spans_that_are_likelier_than_not_stay():
    tags = ["B-A", "I-A", "O", "B-C", "I-C"]
    viterbi = Viterbi(tags)
    paths = valid_paths(tags)
    spans_by_path = [spans_of(path, tags) for path in paths]
    kept = 0
    dropped = 0
    for logits in 2 * np.random.default_rng(0).normal(size=(40, WORDS, len(tags))):
        weights = np.exp(path_scores(paths, logits))
        likely_spans = []
        for span in spans_of(viterbi.best_path(logits), tags):
            has_span = [span in spans for spans in spans_by_path]
            if weights[has_span].sum() > weights.sum() / 2:
                likely_spans.append(span)
                kept += 1
            else:
                dropped += 1
        assert spans_of(viterbi.confident(logits), tags) == likely_spans
    assert kept > 10
    assert dropped > 10


def test_without_an_outside_tag_every_word_stays_in_a_span():
    logits = np.array([[0, 0], [0, 0.1], [0.1, 0]])
    assert Viterbi(["B", "I"]).confident(logits) == [0, 1, 0]


@pytest.mark.parametrize(
    ("tags", "spans"),
    [
        ("I-A I-A I-B O", [Span("A", 0, 2), Span("B", 2, 3)]),
        ("O S-A B-A E-A E-A", [Span("A", 1, 2), Span("A", 2, 4), Span("A", 4, 5)]),
    ],
)
def test_spans_end_before_their_end(tags, spans):
    assert spans_in(tags.split()) == spans
