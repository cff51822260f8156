"""A tagger on a CPU updates only the embeddings that it has used."""

import pytest
import torch

import xlm
from tests.support import state_of
from tests.tag.test_task import FLAGS, SENTENCES, conll
from xlm.distributed.single import Strategy


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def train(**flags):
    """Return whether the run's embeddings had sparse gradients."""
    trainer = xlm.Trainer(**flags)
    trainer.fit()
    return trainer.network.transformer.embedding.sparse


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("optimizer", ["muon", "adamw", "adam"])
def test_sparse_updates_of_the_embeddings_equal_dense_ones(optimizer, monkeypatch):
    # Two sentences an update leave most rows unused, and many with only their momentum.
    flags = FLAGS | {"optimizer": optimizer, "batch_size": 2, "max_update": 12}
    flags["train"] = "en=" + conll("train.txt", SENTENCES)
    assert train(**flags, stop_after=5, savedir="sparse")
    assert train(re_training="sparse", device="cpu")
    monkeypatch.setattr(Strategy, "allows_sparse_gradients", False)
    assert not train(**flags, savedir="dense")

    sparse = state_of("sparse")
    dense = state_of("dense")
    assert sparse["weights"]["transformer.embedding.weight"].dtype == torch.float64
    # The runs add up gradients in different orders, and Adam magnifies that rounding to 1e-5 in
    # float32. float64 has nine more digits, while a wrong step is off by part of a learning rate.
    for part in ("weights", "optimizer"):
        torch.testing.assert_close(sparse[part], dense[part], atol=1e-9, rtol=1e-9)
