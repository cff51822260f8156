"""--subword-dropout."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import xlm
from tests.support import TASKS, same_weights
from xlm.training.subword_dropout import SubwordDropout


@pytest.fixture
def side(tokenizer, pairs):
    texts = [de for _, de in pairs[:50]] + ["<mask> <0x41> 日本"]
    rows = [torch.tensor([*tokenizer.encode(text), tokenizer.eos_id]) for text in texts]
    return pad_sequence(rows, True, tokenizer.pad_id)


def split(tokenizer, side, rate, longest=999, is_stream=False, seed=0):
    rng = torch.Generator().manual_seed(seed)
    return SubwordDropout(tokenizer, rate)(side, longest, is_stream, rng)


def test_the_text_stays_the_same_in_more_pieces(tokenizer, side):
    sizes = []
    for rate in (0, 0.2, 1):
        found = split(tokenizer, side, rate)
        assert [*map(tokenizer.decode, found.tolist())] == [*map(tokenizer.decode, side.tolist())]
        sizes.append(int((found != tokenizer.pad_id).sum()))
    assert (side != tokenizer.pad_id).sum() == sizes[0] < sizes[1] < sizes[2]
    assert split(tokenizer, side, 0.2, seed=1).tolist() != split(tokenizer, side, 0.2).tolist()


def test_no_row_outgrows_its_limit(tokenizer, side):
    assert torch.equal(split(tokenizer, side, 1, longest=3), side)
    assert split(tokenizer, side[:, :5], 1, is_stream=True).shape == (len(side), 5)


@pytest.mark.parametrize("task", TASKS)
def test_it_changes_training_and_resumes_exactly(train, task):
    flags = {"task": task, "max_update": 4, "valid_pairs": 0, "show_samples": 0}
    train(**flags, savedir="plain")
    train(**flags, subword_dropout=0.2, savedir="whole")
    train(**flags, subword_dropout=0.2, stop_after=2)
    xlm.train(re_training="checkpoints", device="cpu")
    assert same_weights("whole", "checkpoints") and not same_weights("whole", "plain")


def test_words_cannot_be_split(train):
    with pytest.raises(xlm.OptionError, match="needs a bpe or unigram"):
        train(tokenizer="word", subword_dropout=0.1)


def test_a_target_stays_at_the_start_of_its_token(tokenizer, side):
    numbers = torch.arange(side.numel()).view_as(side) + 10
    rng = torch.Generator().manual_seed(0)
    ids, targets = SubwordDropout(tokenizer, 0.5, True).with_targets([side, numbers], rng)
    real, spelt = ids != tokenizer.pad_id, {}
    for i, target in zip(ids[real].tolist(), targets[real].tolist(), strict=True):
        spelt.setdefault(target if target >= 0 else max(spelt), []).append(tokenizer.tokens[i])
    old = [tokenizer.tokens[i] for i in side[side != tokenizer.pad_id]]
    assert [*spelt] == numbers[side != tokenizer.pad_id].tolist()
    assert ["".join(pieces) for pieces in spelt.values()] == old and real.sum() > len(old)
    assert all(pieces[0] != "▁" for pieces in spelt.values() if pieces[1:])
