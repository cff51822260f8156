import errno
import io
import itertools
import logging
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch

import xlm
from benchmarks import soak
from tests.support import (
    ROOT,
    SPECK,
    Trap,
    as_flags,
    metrics_of,
    same_weights,
    snapshot,
    state_of,
    write,
)
from xlm.training.optim import Optimizer


@pytest.mark.slow
def test_a_kill_before_any_change_to_the_disk_loses_nothing(tmp_path):
    start, flags = soak.prepare(tmp_path, 30), ["--max-epoch", "2", "--keep-last", "1"]
    flags += ["--batch-tokens", "8192", "--show-samples", "1", "--valid-pairs", "0"]  # for speed
    soak.wait(soak.train(shutil.copytree(start, tmp_path / "unbroken"), flags))
    expected, moments = soak.outcome(tmp_path / "unbroken"), set()
    assert {"checkpoint_2.pt", "earlier/checkpoint_3.pt"} <= expected.keys()
    shutil.copytree(tmp_path / "unbroken/cache", start / "cache")
    shutil.rmtree(next(start.glob("cache/vocabulary-*/")))  # one entry stands for all
    for fatal in itertools.count():
        folder, changes = shutil.copytree(start, tmp_path / str(fatal)), itertools.count()

        def die(changes=changes, fatal=fatal):
            if next(changes) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)

        if soak.wait(soak.train(folder, flags, die)) == 0:
            break
        moments.add(soak.moment(folder))
        assert soak.recover(folder, expected, flags) == [], f"killed before change {fatal}"
    assert {"preparing data", "moving the earlier run aside", "saving", "training"} <= moments


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_resume_command(train, corpus, number):
    flags = as_flags(**SPECK, train=corpus, max_epoch=0, savedir="my run")
    command = [sys.executable, "-m", "xlm", "train", *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as child:
        try:
            next(line for line in child.stderr if line.startswith("epoch 1 |"))
            with pytest.raises(xlm.StorageError, match="another run is writing to my run"):
                train(savedir="my run")
            time.sleep(0.03)
            child.send_signal(number)
            ending = child.communicate(timeout=60)[1]
        finally:
            child.kill()
    assert child.returncode == 128 + number
    update = state_of("my run")["iteration"]
    assert f"Paused after update {update};" in ending
    assert ending.endswith("Resume with: python -m xlm train --re-training 'my run'\n")
    xlm.train(re_training="my run", stop_after=update + 3, device="cpu")
    train(max_epoch=0, stop_after=update + 3)
    assert same_weights("my run", "checkpoints")


def test_a_second_ctrl_c_stops_at_once_even_within_a_save(train, cli, monkeypatch):
    train(max_epoch=2, stop_after=3)

    def interrupted(state, file, save=torch.save):
        if state["iteration"] > 3:
            file.write(b"half a checkpoint")
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        save(state, file)

    monkeypatch.setattr(torch, "save", interrupted)
    assert cli("train", "--re-training", "checkpoints")[0] == 130
    assert state_of("checkpoints")["iteration"] == 3
    assert not list(Path("checkpoints").glob(".*partial"))


def test_last_is_also_written_within_an_epoch(train, monkeypatch):
    calls = itertools.count(1)
    monkeypatch.setattr(Optimizer, "step", lambda *_: 1 / (5 - next(calls)))
    with pytest.raises(ZeroDivisionError):
        train(save_minutes=1e-9)
    assert (state_of("checkpoints")["epoch"], state_of("checkpoints")["iteration"]) == (0, 4)


@pytest.fixture
def file_size_limit():
    """Writes beyond the limit fail part of the way through, as on a full disk."""
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or original[0], original[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, original)


def test_a_failed_write_leaves_earlier_files_whole(train, file_size_limit):
    train(max_epoch=2, savedir="whole")
    train(max_epoch=2, stop_after=3)
    trainer = xlm.Trainer(re_training="checkpoints", device="cpu")
    before = Path("checkpoints/checkpoint_last.pt").read_bytes()
    file_size_limit(len(before) // 2)
    try:
        with pytest.raises(xlm.StorageError, match=r"cannot write checkpoints/checkpoint_last\.pt"):
            trainer.run()
    finally:
        file_size_limit(None)
    assert Path("checkpoints/checkpoint_last.pt").read_bytes() == before
    assert not list(Path("checkpoints").glob(".*partial"))
    xlm.train(re_training="checkpoints", device="cpu")
    assert same_weights("whole", "checkpoints")


def test_a_full_disk_under_the_cache(train, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(xlm.StorageError, match=r"No space left.*Free some space.*--cache-dir"):
        train(cache_dir="cache")
    assert not Path("checkpoints").exists()
    assert not list(Path("cache").glob("*.partial"))


def test_a_read_only_folder_is_refused(train, monkeypatch):
    train()
    before = snapshot("checkpoints")
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions do not bind root
    with pytest.raises(xlm.StorageError, match="checkpoints is read-only"):
        train()
    assert snapshot("checkpoints") == before


def poison(monkeypatch, updates, damage):
    """Apply `damage` to the loss of the given training updates."""
    calls, losses = itertools.count(1), xlm.CausalLM.losses

    def poisoned(self, batch):
        found = losses(self, batch)
        if self.training and next(calls) in updates:
            return {name: xlm.Loss(damage(x.total), x.count) for name, x in found.items()}
        return found

    monkeypatch.setattr(xlm.CausalLM, "losses", poisoned)


@pytest.mark.parametrize(
    "damage",
    [lambda total: total + torch.inf, lambda total: total + (total - total.detach()).sqrt()],
    ids=["loss", "gradient"],
)
def test_a_non_finite_update_is_skipped(train, monkeypatch, caplog, damage):
    train(stop_after=2, savedir="before")
    poison(monkeypatch, {3}, damage)
    train(stop_after=3)
    assert "Skipped update 3" in caplog.text
    assert same_weights("before", "checkpoints")
    xlm.train(re_training="checkpoints", device="cpu")
    assert metrics_of("checkpoints")[-1]["valid/loss"] < 6


def test_repeated_skips_stop_with_advice(train, monkeypatch):
    poison(monkeypatch, range(20, 200, 2), lambda total: total * torch.nan)
    with pytest.raises(xlm.TrainingError, match=r"keep being skipped.*lower --lr"):
        train(max_update=200)
    assert state_of("checkpoints")["epoch"] >= 1


def test_an_absurd_rate_is_warned_of_and_never_reaches_a_checkpoint(train, caplog):
    with pytest.raises(xlm.TrainingError, match="diverged"):
        train(lr=1e30, save_minutes=1e-9)
    assert "--lr 1e+30 is far from muon's usual 0.01" in caplog.text
    assert all(weight.isfinite().all() for weight in state_of("checkpoints")["weights"].values())


def test_a_usual_rate_draws_no_warning(train, caplog):
    train(lr=0.02, max_update=1)
    assert not [r for r in caplog.records if r.levelno >= logging.WARNING]


def test_out_of_memory_names_the_flags(train, monkeypatch):
    poison(
        monkeypatch,
        range(2, 1000),
        lambda total: total + torch.empty(2**60, dtype=torch.uint8).sum(),
    )
    with pytest.raises(xlm.TrainingError, match=r"out of memory.*--micro-batch-size"):
        train()


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def flipped(data):
    middle = zipfile.ZipFile(io.BytesIO(data)).infolist()[0].compress_size // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data, state: data[: len(data) // 2], "cut short"),
        (lambda data, state: b"", "cut short"),
        (lambda data, state: flipped(data), "damaged"),
        (lambda data, state: saved(state["weights"]), "not an xlm checkpoint"),
        (lambda data, state: saved(state | {"trap": Trap()}), "not an xlm checkpoint"),
        (lambda data, state: pickle.dumps(Trap()), "not an xlm checkpoint"),
        (lambda data, state: saved(state | {"format": 99}), "newer format 99"),
        (lambda data, state: saved(state | {"weights": {}}), "do not fit the model"),
        (lambda data, state: saved(state | {"args": {"novelty": 1}}), "upgrading xlm"),
    ],
)
def test_a_bad_checkpoint_is_named_and_runs_nothing(models, spoil, message):
    path = models["causal"].path
    write("bad.pt", spoil(path.read_bytes(), state_of(path)))
    for attempt in (lambda: xlm.load("bad.pt"), lambda: xlm.train(re_training="bad.pt")):
        with pytest.raises(xlm.CheckpointError, match=rf"bad\.pt .*{message}"):
            attempt()
    assert os.listdir() == ["bad.pt"]  # noqa: PTH208
