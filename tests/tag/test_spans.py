import itertools
import tracemalloc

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


def dense_decoding(tags, logits):
    """The textbook algorithms, with a matrix of transitions: the best path and its likely spans."""

    def transitions_from(previous):
        return [0 if tag[0] != "I" or previous[1:] == tag[1:] else -np.inf for tag in tags]

    transitions = np.array([transitions_from(previous) for previous in tags])
    best = [transitions_from("O") + logits[0]]
    forward = [best[0]]
    for word_logits in logits[1:]:
        best.append((best[-1][:, None] + transitions).max(0) + word_logits)
        forward.append(np.logaddexp.reduce(forward[-1][:, None] + transitions) + word_logits)
    path = [best[-1].argmax()]
    backward = [np.zeros(len(tags))]
    for word in reversed(range(1, len(logits))):
        path.insert(0, (best[word - 1] + transitions[:, path[0]]).argmax())
        backward.insert(0, np.logaddexp.reduce(transitions + logits[word] + backward[0], axis=1))

    likely_spans = []
    for span in spans_of(path, tags):
        score = forward[span.start][path[span.start]] + backward[span.end - 1][tags.index("O")]
        score += sum(logits[word, path[word]] for word in range(span.start + 1, span.end))
        if np.exp(score - np.logaddexp.reduce(forward[-1])) >= 0.5:
            likely_spans.append(span)
    return path, likely_spans


def many_tags(types):
    tags = ["O"]
    for number in range(types):
        tags += [f"B-T{number}", f"I-T{number}"]
    return tags


@pytest.mark.parametrize("types", [1, 5, 60])
def test_decoding_equals_the_dense_reference(types):
    rng = np.random.default_rng(types)
    # One type is never continued, and one never begun.
    tags = rng.permutation([*many_tags(types), "B-X", "I-Y"]).tolist()
    viterbi = Viterbi(tags)
    for logits in 4 * rng.normal(size=(10, 25, len(tags))):
        path, likely_spans = dense_decoding(tags, logits)
        assert viterbi.best_path(logits) == path
        assert spans_of(viterbi.confident(logits), tags) == likely_spans
        tied = logits.round()
        assert viterbi.best_path(tied) == dense_decoding(tags, tied)[0]


def test_decoding_needs_no_matrix_of_transitions():
    tags = many_tags(500)
    logits = 4 * np.random.default_rng(0).normal(size=(10, len(tags)))
    tracemalloc.start()
    Viterbi(tags).confident(logits)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < len(tags) ** 2
