import pytest
import torch

import xlm
from tests.huggingface.published import TEXT, open_folder
from tests.support import SPECK, randomised, state_of
from xlm.tasks.masked import Masker


@pytest.fixture
def model(corpus):
    small = SPECK | {"hidden_dim": 64, "layers": 2, "bptt_len": None}
    return xlm.train(preset="xlm-paper", train=corpus, max_update=2, **small)


def test_the_preset_is_the_papers(model):
    state = state_of("checkpoints")
    expected = {"mask_rate": 0.15, "mask_alpha": 0.5, "translate_share": 0, "bptt_len": 256}
    expected |= {"optimizer": "adam", "schedule": "inverse-sqrt", "task": "masked+translation"}
    assert expected.items() <= state["args"].items()
    assert set(state["progress"]["scores"]) >= {"valid/masked/en/loss", "valid/tlm/en-de/loss"}


@torch.no_grad()
def test_logits_are_those_of_transformers_xlm_on_streams_and_on_pairs(model):
    masked, tlm = model.tasks.values()
    randomised(masked.transformer)
    theirs, tokenizer = open_folder(model.export("out"))
    assert type(theirs).__name__ == "XLMWithLMHeadModel"
    assert theirs.config.lang2id == {"en": 0, "de": 1}
    rows = [tokenizer(TEXT[side:8:2], add_special_tokens=False, padding=True) for side in (0, 1)]
    sides = [torch.tensor(each.input_ids) for each in rows]
    (pairs,) = tlm.batches(sides, ["en", "de"], None)
    assert (pairs.positions == 0).sum(1).tolist() == [2] * 4
    for batch in (pairs, *masked.batches(sides[1:], ["de"], None)):
        real = batch.tokens != model.tokenizer.pad_id
        expected = theirs(
            batch.tokens, real.long(), langs=batch.segments, position_ids=batch.positions
        ).logits
        torch.testing.assert_close(
            masked.transformer.logits(masked.hidden(batch, real)), expected[real]
        )
    english = sides[0][:1]
    real = english != model.tokenizer.pad_id
    torch.testing.assert_close(masked(english)[real], theirs(english).logits[real])
    assert xlm.load("out").languages == ("en", "de")


def test_rare_tokens_are_masked_by_the_root_of_their_count(tokenizer):
    counts = torch.ones(len(tokenizer))
    counts[300], counts[301] = 1600, 100
    tokens = torch.tensor([[300] * 16 + [301, tokenizer.eos_id]] * 20_000)
    _, targets = Masker(tokenizer)(tokens, 0.02, torch.Generator().manual_seed(0), counts**-0.5)
    rates = (targets >= 0).float().mean(0)
    assert rates[:17].mean() == pytest.approx(0.02, rel=0.01) and rates[17] == 0
    assert rates[16] / rates[:16].mean() == pytest.approx(4, rel=0.1)


def test_training_favours_rare_tokens_and_validation_does_not(model):
    task, counts = model.tasks["masked"], model.tasks["masked"].languages.counts.sum(0)
    tokens = torch.tensor([model.tokenizer.encode(" ".join(TEXT))])

    def mean_count(targets):
        return counts[targets[targets >= 0]].float().mean()

    rng = torch.Generator().manual_seed(0)
    assert mean_count(task.train().mask(tokens, rng)[1]) < 0.8 * mean_count(tokens)
    assert mean_count(task.eval().mask(tokens, rng)[1]) > 0.9 * mean_count(tokens)
