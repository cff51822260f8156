"""A checkpoint is used only as the model that was trained."""

import pytest
import torch
import torch.nn.functional as F

import xlm
from tests.support import state_of
from xlm.nn.stock import FINGERPRINT_TOLERANCE
from xlm.nn.transformer import FeedForward, Transformer


class OwnTransformer(xlm.CausalLM):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.transformer = Transformer(self.transformer.config)


def test_a_task_that_replaces_the_whole_transformer_is_refused(train):
    with pytest.raises(xlm.OptionError, match=r"OwnTransformer replaces self\.transformer"):
        train(task=OwnTransformer, max_update=1)


def edit_activation(monkeypatch, activation):
    """An edit of the source that changes no weight."""

    def forward(self, x):
        return self.down(activation(self.gate(x)) * self.up(x))

    monkeypatch.setattr(FeedForward, "forward", forward)


def uses_of(run, corpus):
    return [
        lambda: xlm.load(run, device="cpu"),
        lambda: xlm.train(init=run, train=corpus, max_update=1, savedir="tuned", device="cpu"),
        lambda: xlm.train(re_training=run, device="cpu"),
    ]


def assert_refused(run, corpus, message):
    for use in uses_of(run, corpus):
        with pytest.raises(xlm.CheckpointError, match=message):
            use()


def test_edited_code_refuses_a_stock_checkpoint(train, corpus, monkeypatch):
    train(max_update=2, stop_after=1, savedir="stock")
    assert state_of("stock")["code_fingerprint"] is None
    edit_activation(monkeypatch, F.relu)
    assert_refused("stock", corpus, "trained with the stock model")


def test_a_checkpoint_of_edited_code_needs_the_same_edit(train, corpus):
    with pytest.MonkeyPatch.context() as patch:
        edit_activation(patch, F.relu)
        train(max_update=2, stop_after=1, savedir="relu")
    assert_refused("relu", corpus, "this is the stock code")

    with pytest.MonkeyPatch.context() as patch:
        edit_activation(patch, F.gelu)
        assert_refused("relu", corpus, "other edits")
        edit_activation(patch, lambda x: x.clamp(min=0))  # ReLU, in other words
        for use in uses_of("relu", corpus):
            assert use().generate("The", max_new_tokens=1).startswith("The")


def test_another_cpus_rounding_is_no_edit(train, monkeypatch):
    edit_activation(monkeypatch, F.relu)
    state = state_of(train(max_update=1).path)
    state["code_fingerprint"] = [x + FINGERPRINT_TOLERANCE / 10 for x in state["code_fingerprint"]]
    torch.save(state, "elsewhere.pt")
    assert xlm.load("elsewhere.pt").score("The dog.") == xlm.load("checkpoints").score("The dog.")
