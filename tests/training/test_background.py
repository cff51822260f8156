"""Saving as on a GPU."""

import errno
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import xlm
from tests.support import SPECK, metrics_of, same_weights, slow, state_of
from xlm.distributed.single import Strategy
from xlm.training.optim import Optimizer
from xlm.training.run_dir import BackgroundWriter
from xlm.training.validation import Validation


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(Strategy, "saves_in_background", True)


def same(a, b):
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same, a, b))
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


@pytest.mark.parametrize("optimizer", ["muon", *slow("adagrad")])
def test_training_goes_on_during_a_save_which_holds_its_own_update(
    train, as_on_a_gpu, monkeypatch, optimizer
):
    flags = {"max_epoch": 3, "save_epoch": 1, "optimizer": optimizer, "save_minutes": 1e-9}
    train(**flags, savedir="plain")
    first = state_of("plain/checkpoint_1.pt")["iteration"]
    steps, has_gone_on, waited = [], threading.Event(), []

    def step(self, factor, step=Optimizer.step):
        steps.append(step(self, factor))
        if len(steps) == first + 2:
            has_gone_on.set()

    def slow(state, file, save=torch.save):
        waited.append(has_gone_on.wait(60))
        save(state, file)

    as_on_a_gpu()
    monkeypatch.setattr(Optimizer, "step", step)
    monkeypatch.setattr(torch, "save", slow)
    train(**flags)
    assert waited and all(waited)
    for name in ("1", "2", "3", "best", "last"):
        plain, ours = (state_of(f"{run}/checkpoint_{name}.pt") for run in ("plain", "checkpoints"))
        assert all(same(plain[key], ours[key]) for key in ("iteration", "weights", "optimizer"))


def test_a_pause_is_on_disk_and_resumes_exactly(train, as_on_a_gpu):
    train(max_epoch=2, savedir="whole")
    as_on_a_gpu()
    train(max_epoch=2, stop_after=3)
    assert state_of("checkpoints")["iteration"] == 3
    xlm.train(re_training="checkpoints", device="cpu")
    assert same_weights("whole", "checkpoints") and metrics_of("whole") == metrics_of("checkpoints")


def test_a_failed_save_stops_the_run_and_the_trainer_can_go_on(corpus, as_on_a_gpu, monkeypatch):
    def full(state, file, save=torch.save):
        if state["iteration"]:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(state, file)

    flags = SPECK | {"train": corpus, "max_epoch": 4}
    xlm.train(**flags, savedir="whole")
    as_on_a_gpu()
    trainer = xlm.Trainer(**flags)
    with monkeypatch.context() as patch, pytest.raises(xlm.StorageError, match="No space left"):
        patch.setattr(torch, "save", full)
        trainer.run()
    assert not list(Path("checkpoints").glob(".*partial"))
    trainer.run()
    assert same_weights("whole", "checkpoints")
    assert same_weights("whole/checkpoint_best.pt", "checkpoints/checkpoint_best.pt")


def test_a_save_that_waits_yields_to_a_newer_one_and_last_stays_last():
    written, is_free = [], threading.Event()
    writer = BackgroundWriter(lambda files: is_free.wait(60) and written.append([*files.items()]))
    writer.add({"last": 1})
    writer.add({"best": 2, "last": 2})
    writer.add({"periodic": 3, "last": 3})
    writer.add({"last": 4})
    is_free.set()
    writer.poll(wait=True)
    assert written == [[("last", 1)], [("best", 2), ("periodic", 3), ("last", 4)]]


def test_waiting_saves_do_not_pile_up():
    written, is_free = [], threading.Event()
    writer = BackgroundWriter(lambda files: is_free.wait(60) and written.extend(files))
    for name in "abcd":
        writer.add({name: 0})
    threading.Timer(0.05, is_free.set).start()
    writer.add({"e": 0})
    assert written == [*"abcde"]


def test_on_a_gpu_short_epochs_share_a_validation(corpus):
    trainer = xlm.Trainer(**SPECK, train=corpus)
    trainer.close()
    validation = Validation(trainer.network, trainer.data.valid, trainer.loader.valid, nullcontext)
    on_cpu, on_gpu = (validation.epochs_between(10, torch.device(d)) for d in ("cpu", "cuda"))
    assert on_cpu < 5 and 200 <= 10 * on_gpu <= 300
    assert validation.epochs_between(1000, torch.device("cuda")) == 1
