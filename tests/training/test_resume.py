import logging
import os
import shutil
import sys
from pathlib import Path

import dill
import pytest
import torch

import xlm
from tests.support import (
    TASKS,
    metrics_of,
    run_script,
    same_weights,
    slow,
    snapshot,
    state_of,
    write,
)
from xlm.training.run_dir import RunDirectory


def resume(checkpoint="checkpoints", **flags):
    return xlm.train(re_training=checkpoint, device="cpu", **flags)


def subfolders(folder="checkpoints"):
    return [path for path in Path(folder).iterdir() if path.is_dir()]


@pytest.mark.parametrize("task", [*TASKS, *slow("+".join(TASKS))])
def test_a_run_resumes_bit_for_bit(train, task):
    settings = {"task": task, "max_epoch": 3, "dropout": 0.2, "attention_dropout": 0.1}
    train(**settings, savedir="whole")
    length = state_of("whole")["iteration"] // 3
    train(**settings, stop_after=length + length // 2)
    assert state_of("checkpoints")["epoch"] == 1
    resume("checkpoints", stop_after=2 * length)  # on an epoch's end
    if "+" in task:  # a new process has none of this one's random state
        result = run_script("train.py", "--re-training", "checkpoints", "--device", "cpu")
        assert result.returncode == 0, result.stderr
    else:
        resume("checkpoints")
    assert same_weights("whole", "checkpoints")
    assert same_weights("whole/checkpoint_best.pt", "checkpoints/checkpoint_best.pt")
    assert metrics_of("whole") == metrics_of("checkpoints")
    assert not subfolders()


def test_every_checkpoint_file_resumes(train):
    train(max_epoch=3, save_epoch=1, savedir="whole")
    train(max_epoch=3, save_epoch=1, stop_after=2 * state_of("whole")["iteration"] // 3 + 1)
    for name in ("1", "2", "best", "last"):
        resume(f"checkpoints/checkpoint_{name}.pt", savedir=name)
        assert same_weights("whole", name)
        assert metrics_of("whole") == metrics_of(name)


def test_auto_starts_then_resumes_with_the_flags_repeated(train, caplog):
    settings = {"re_training": "auto", "preset": "tiny", "max_update": 8}
    train(**settings, savedir="whole")
    for expected in (3, 8, 8):
        train(**settings, stop_after=3)
        assert state_of("checkpoints")["iteration"] == expected
    assert "This run has finished" in caplog.text
    assert same_weights("whole", "checkpoints")


def test_raising_the_budget_warms_up_again(train, caplog):
    caplog.set_level(logging.INFO, "xlm")
    train(max_epoch=2, valid_updates=1, warmup=4, batch_tokens=1024, show_samples=0)
    done = len(metrics_of("checkpoints"))
    resume(max_epoch=4)
    rows = metrics_of("checkpoints")[done:]
    rates = [row["train/lr"] for row in rows]
    assert "warms up again" in caplog.text
    assert {row["epoch"] for row in rows} == {3, 4}
    assert rates[:4] == pytest.approx([0.0025, 0.005, 0.0075, 0.01])
    assert rates[-1] < 0.001


def test_a_new_kind_of_budget_lifts_the_spent_one(train):
    train(max_update=3)
    resume(max_epoch=1)
    assert state_of("checkpoints")["epoch"] == 1


@pytest.mark.parametrize(
    "change",
    [
        {"layers": 3},
        {"task": "masked"},
        {"tokenizer": "word"},
        {"batch_size": 4},
        {"preset": "base"},
    ],
)
def test_what_cannot_change_is_refused_by_name(models, change):
    folder = models["causal"].path.parent
    before = snapshot(folder)
    name = next(iter(change)).replace("_", "-").replace("preset", "embed-dim")
    with pytest.raises(xlm.OptionError, match=f"--{name} .*cannot change"):
        resume(folder, max_epoch=9, **change)
    assert snapshot(folder) == before


def test_a_checkpoint_alone_generates(train, pairs):
    data = write("data/a.txt", "".join(en + "\n" for en, _ in pairs))
    expected = train(train=data, cache_dir="data/cache").generate("The", seed=1)
    shutil.move("checkpoints/checkpoint_best.pt", "alone.pt")
    shutil.rmtree("checkpoints")
    shutil.rmtree("data")
    assert xlm.load("alone.pt", device="cpu").generate("The", seed=1) == expected


def test_a_permuted_vocabulary_is_refused(train):
    train(tokenizer="word")
    field = dill.loads(Path("checkpoints/text.field").read_bytes())
    field.vocab.itos[6:8] = field.vocab.itos[7:5:-1]
    write("permuted.field", dill.dumps(field))
    resume(tokenizer="checkpoints/text.field")
    with pytest.raises(xlm.CheckpointError, match="another vocabulary"):
        resume(tokenizer="permuted.field")
    with pytest.raises(xlm.CheckpointError, match="another vocabulary"):
        train(init="checkpoints", tokenizer="permuted.field")
    state = state_of("checkpoints")
    state["tokenizer"]["tokens"] = field.vocab.itos
    torch.save(state, "tampered.pt")
    with pytest.raises(xlm.CheckpointError, match="not the one that its weights"):
        xlm.load("tampered.pt")


def test_moved_data_can_be_named_again(train, pairs, caplog):
    text = "".join(en + "\n" for en, _ in pairs)
    train(train=write("a.txt", text), max_update=9, savedir="whole")
    train(train="a.txt", max_update=9, stop_after=2)
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    resume("../checkpoints", stop_after=4)  # another working folder is no move
    os.chdir("..")
    Path("a.txt").rename("b.txt")
    with pytest.raises(xlm.DataError, match="name it again with --train"):
        resume()
    resume(train="b.txt")
    assert same_weights("whole", "checkpoints")
    assert "changed" not in caplog.text


def test_changed_data_goes_on_with_a_notice(train, pairs, caplog):
    lines = [en + "\n" for en, _ in pairs]
    train(train=write("a.txt", "".join(lines)), max_epoch=2, stop_after=10)
    earlier = Path("checkpoints/checkpoint_best.pt").read_bytes()
    write("a.txt", "".join(lines[:20]))
    resume()
    assert "training data has changed" in caplog.text
    assert state_of("checkpoints")["epoch"] == 2
    assert (subfolders()[0] / "checkpoint_best.pt").read_bytes() == earlier


def test_a_new_run_moves_the_old_one_aside(train, caplog):
    train(max_epoch=2, save_epoch=1)
    write("checkpoints/notes.txt", "mine")
    before = {path.name: content for path, content in snapshot("checkpoints").items()}
    train(task="masked")
    (aside,) = subfolders()
    assert str(aside) in caplog.text
    assert {path.name: content for path, content in snapshot(aside).items()} == {
        name: content for name, content in before.items() if name not in ("notes.txt", ".lock")
    }
    assert not Path("checkpoints/checkpoint_2.pt").exists()


def test_resuming_from_an_earlier_checkpoint_keeps_the_later_ones(train):
    train(max_epoch=3, save_epoch=1)
    rows = metrics_of("checkpoints")
    resume("checkpoints/checkpoint_1.pt")
    (aside,) = subfolders()
    assert {p.stem[11:] for p in aside.glob("*.pt")} == {"2", "3", "best", "last"}
    assert metrics_of(aside) == metrics_of("checkpoints") == rows
    assert same_weights(aside, "checkpoints")


def test_overwrite_drops_all_but_the_file_that_the_run_starts_from(train):
    train()
    train(overwrite=True)
    assert not subfolders()
    start = Path("checkpoints/checkpoint_best.pt").read_bytes()
    train(overwrite=True, init="checkpoints")
    assert list(snapshot(subfolders()[0]).values()) == [start]


def test_keep_last_rotates_only_periodic_files(train):
    train(max_epoch=11, save_epoch=1, keep_last=2, batch_tokens=8192)
    assert {p.stem[11:] for p in Path("checkpoints").glob("*.pt")} == {"10", "11", "best", "last"}


def test_resuming_into_another_branchs_folder_keeps_that_branch(train):
    train(max_epoch=2, save_epoch=1, savedir="trunk")
    resume("trunk/checkpoint_1.pt", savedir="branch", lr=0.02)
    branch = {path.name: path.read_bytes() for path in Path("branch").glob("*.pt")}
    resume("trunk", savedir="branch")
    (aside,) = subfolders("branch")
    assert {path.name: path.read_bytes() for path in aside.glob("*.pt")} == branch
    assert same_weights("branch/checkpoint_best.pt", "trunk/checkpoint_best.pt")


@pytest.mark.parametrize("name", ["last", "best"])
def test_new_validation_data_never_leaves_the_folder_without_a_checkpoint(train, monkeypatch, name):
    train(max_epoch=3, save_epoch=1, stop_after=30)
    path, valid = f"checkpoints/checkpoint_{name}.pt", "en=" + write("v.txt", "Zzz qqq xxx.\n")
    update = state_of(path)["iteration"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(RunDirectory, "save", lambda *_: sys.exit())
        resume(path, valid=valid)
    assert state_of(path)["iteration"] == update
    assert resume("auto", valid=valid).path.name == "checkpoint_best.pt"
    assert state_of("checkpoints/checkpoint_best.pt")["run"] == state_of("checkpoints")["run"]


def test_changed_data_leaves_a_finished_run_as_it_is(train, pairs, caplog):
    text = "".join(en + "\n" for en, _ in pairs)
    train(train=write("a.txt", text))
    write("a.txt", text + "More.\n")
    assert resume().path.name == "checkpoint_best.pt"
    assert not subfolders()
    resume(max_epoch=2)
    assert "training data has changed" in caplog.text


def test_a_resume_does_not_depend_on_the_files_and_presets_that_began_it(train):
    train(savedir="other")
    train(tokenizer="other/text.field", preset="tiny", dropout=0.2, stop_after=2)
    train(savedir="other", tokenizer="word")
    resume(preset="tiny")
    assert state_of("checkpoints")["args"]["dropout"] == 0.2


def test_data_that_the_run_would_overwrite_is_refused(train):
    with pytest.raises(xlm.DataError, match="the run would write it"):
        train(train=write("checkpoints/vocab.txt", "My own words.\n"), overwrite=True)
