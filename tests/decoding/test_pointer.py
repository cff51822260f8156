"""The pointer, beside a network that has fixed opinions."""

import pytest
import torch

from xlm.decoding.pointer import Choice, DraftWord, Pointer

EOS = 3
VOCABULARY = 50


def word(*choices, need=1.0, swap=0.0, trust=0.0):
    """`choices` are lists of ids, and equally likely."""
    forms = [Choice(ids, 1 / len(choices), opens) for ids in choices for opens in (False, True)]
    return DraftWord(forms, need, swap, trust)


def greedy(draft, network=lambda written: {}, weight=0.5, coverage_penalty=1.0):
    """`network` gives some tokens' logits, after the tokens so far. The others have 0."""
    pointer = Pointer([draft], weight, coverage_penalty, EOS, torch.device("cpu"))
    written = []
    while len(written) < 30:
        logits = torch.zeros(1, 1, VOCABULARY)
        for token, logit in network(written).items():
            logits[..., token] = logit
        scores = logits.log_softmax(-1)
        pointer.mix(scores)
        token = scores.argmax(-1)
        if token == EOS:
            break
        written.append(int(token))
        pointer.advance(token, None)
    return written


def reciting(*tokens, logit=7):
    return lambda written: {tokens[len(written)] if len(written) < len(tokens) else EOS: logit}


def test_a_network_without_an_opinion_follows_the_draft_and_ends_with_it():
    assert greedy([word([10, 11]), word([12]), word([10, 11]), word([12])]) == [10, 11, 12] * 2


def test_the_network_chooses_among_translations_and_adds_and_inflects():
    draft = [word([10], [20]), word([11, 12]), word([13])]
    assert greedy(draft, reciting(20, 40, 11, 41, 13), weight=0.2) == [20, 40, 11, 41, 13]


def test_a_word_that_is_usually_left_out_is_written_only_under_a_high_penalty():
    draft = [word([10]), word([11], need=0.2), word([12])]
    assert greedy(draft) == [10, 12]
    assert greedy(draft, coverage_penalty=6) == [10, 11, 12]


def test_neighbours_change_places_if_they_tend_to():
    assert greedy([word([10], swap=0.9), word([11]), word([12])]) == [11, 10, 12]


def test_a_network_that_ends_early_is_made_to_cover_the_source():
    draft = [word([token]) for token in range(10, 20)]
    assert greedy(draft, reciting(10, 11), weight=0.15, coverage_penalty=0) == [10, 11]
    assert greedy(draft, reciting(10, 11), weight=0.15, coverage_penalty=4) == list(range(10, 20))


def test_a_network_that_loops_is_brought_back():
    written = greedy([word([10]), word([11])], lambda written: {40: 8}, weight=0.1)
    assert [token for token in written if token != 40] == [10, 11]
    assert len(written) < 20


def test_a_trusted_word_wins_against_the_network():
    assert greedy([word([10])], reciting(40), weight=0.2, coverage_penalty=0) == [40]
    assert greedy([word([10], trust=3)], reciting(40), weight=0.2, coverage_penalty=0) == [10]


def test_the_scores_are_the_power_mean_of_the_two_distributions():
    pointer = Pointer([[word([10], [20])]], 0.3, 0, EOS, torch.device("cpu"))
    network = torch.randn(1, 1, VOCABULARY, generator=torch.Generator().manual_seed(0)).softmax(-1)
    scores = network.log()
    pointer.mix(scores)
    draft = torch.zeros_like(network)
    draft[..., [10, 20]] = 0.95 / 2
    draft[..., EOS] = 0.05
    assert torch.allclose(scores.exp(), (0.7 * network.sqrt() + 0.3 * draft.sqrt()) ** 2, atol=1e-6)


@pytest.mark.parametrize("words", [0, 2000])
def test_a_draft_of_any_length_gives_finite_scores(words):
    pointer = Pointer([[word([10])] * words], 1.0, 2.0, EOS, torch.device("cpu"))
    for _ in range(3):
        scores = torch.zeros(1, 1, VOCABULARY).log_softmax(-1)
        pointer.mix(scores)
        assert scores.isfinite().all()
        assert scores.argmax() == (10 if words else EOS)
        pointer.advance(torch.tensor([[10]]), None)
