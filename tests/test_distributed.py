import re
import shutil
from pathlib import Path

import pytest
import torch

import xlm
from tests.launching import ALONE, finish, launch, on_two_nodes, train_together
from tests.records import RECORDS, jsonl
from tests.sheets import sample
from tests.support import ROOT, SPECK, as_flags, metrics_of, same_weights, state_of, write
from xlm.training.distributed import Launch, _own_device

EXACT = SPECK | {"dropout": 0, "layers": 2, "max_update": 8}
SABOTAGED = "tests.launching:Sabotaged"


def assert_same_but_for_rounding(ours, theirs, run):
    """The optimiser magnifies the rounding of a gradient near zero, but few weights have one."""
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3, msg=lambda t: f"{run}: {t}")
    assert torch.cat([(ours[n] - theirs[n]).flatten() for n in ours]).abs().mean() < 1e-5, run


def assert_alike(first, second):
    ours, theirs = state_of(first), state_of(second)
    assert ours.keys() == theirs.keys()
    assert_same_but_for_rounding(ours["weights"], theirs["weights"], first)
    torch.testing.assert_close(
        ours["optimizer"], theirs["optimizer"], atol=2e-4, rtol=1e-3, msg=lambda t: f"{first}: {t}"
    )
    for row, expected in zip(metrics_of(first), metrics_of(second), strict=True):
        assert row == pytest.approx(expected, rel=1e-4, abs=1e-5), first


@pytest.fixture
def cases(corpus, labelled, models):
    three_lines = {
        "train": write("three.txt", "a b c d e\nb c\na\n"), "valid": write("one.txt", "a c\n"),
        "lines": "records", "tokenizer": "word",
    }  # fmt: skip
    by_rows = {"batch_tokens": None, "batch_size": 5}
    by_chrf = {"best_metric": "translation/en-de/chrf"}
    mixed = {"task": "masked+classify", "train": labelled, "tied_embed": False, "max_update": 14}
    new_tokens = {"init": str(models["masked"].path), "task": "translation"}
    adapted = {"init": str(models["causal"].path), "optimizer": "muon"}
    adapted |= dict.fromkeys(["template", "adapter"], ("qa", "summary"))
    adapted["train"] = [f"{name}={jsonl(name, RECORDS[name])}" for name in adapted["adapter"]]
    cases = {
        "causal": {"task": "causal"},
        "masked": {"task": "masked", "optimizer": "adamw"},
        "translation": by_chrf | {"task": "translation", "max_update": 14},
        "classify": {"task": "classify", "train": labelled},
        "some weights rest at each update": mixed | {"checkpoint_activations": True},
        "bert": {"task": "classify", "train": labelled, "architecture": "bert", "optimizer": "sgd"},
        "frozen rows": new_tokens | {"freeze": ["embeddings", "1"], "optimizer": "adagrad"},
        "adapters": adapted,
        "tables": {"task": "table", "train": sample("tables.jsonl", 30), "table_rows": 2},
        "fewer rows than processes": three_lines | by_rows | {"batch_size": 1, "task": "masked"},
        "uneven micro-batches": by_rows | {"micro_batch_size": 1},
    }  # fmt: skip
    return {name: EXACT | {"train": corpus} | flags for name, flags in cases.items()}


@pytest.mark.parametrize("shard", [False, True], ids=["replicated", "sharded"])
def test_processes_train_as_one_does_and_resume_in_any_number(cases, shard):
    noisy, paused = cases["translation"] | {"dropout": 0.2}, {"stop_after": 5}
    runs = {f"two/{name}": flags for name, flags in cases.items()} | {
        "two/float16": cases["causal"] | {"precision": "float16"},
        "two/bfloat16": cases["bert"] | {"precision": "bfloat16"},
        "noisy": noisy,
        "noisy, paused": noisy | paused,
        "paused/causal": cases["causal"] | paused,
        "paused/masked": cases["masked"] | paused,
    }
    runs = [flags | {"savedir": name, "shard": shard} for name, flags in runs.items()]
    runs.append({"re_training": "noisy, paused", "device": "cpu"})
    train_together(2, [*runs, cases["uneven micro-batches"] | {"count_syncs": True}])
    for name, flags in cases.items():
        xlm.train(**flags, savedir=f"one/{name}")
        assert_alike(f"two/{name}", f"one/{name}")
    for rounded, exact in (("two/float16", "one/causal"), ("two/bfloat16", "one/bert")):
        assert state_of(rounded)["best_loss"] == pytest.approx(
            state_of(exact)["best_loss"], abs=0.02
        )
    assert same_weights("noisy", "noisy, paused")
    assert Path("syncs.txt").read_text() == "x" * EXACT["max_update"]

    resume = {"device": "cpu", "re_training": "auto"}
    for copy in ("on one", "on three"):
        shutil.copytree("paused", copy)
    xlm.train(**resume, savedir="on one/causal")
    other_way = {"savedir": "on three/masked", "shard": not shard}
    train_together(3, [resume | {"savedir": "on three/causal"}, resume | other_way])
    for folder in ("on one/causal", "on three/causal", "on three/masked"):
        assert_alike(folder, f"one/{Path(folder).name}")


@pytest.fixture
def command(corpus):
    flags = EXACT | {"train": corpus, "max_update": 14, "valid_updates": 4}
    xlm.train(**flags, savedir="one")
    return [ROOT / "train.py", *as_flags(**flags, task=SABOTAGED, re_training="auto")]


def assert_as_one_process():
    ours, theirs = state_of("checkpoints"), state_of("one")
    assert_same_but_for_rounding(ours["weights"], theirs["weights"], "checkpoints")
    assert [row["update"] for row in metrics_of("checkpoints")] == [
        row["update"] for row in metrics_of("one")
    ]


def test_a_killed_worker_recovers(command):
    options = [*ALONE, "--nproc-per-node", 2, "--max-restarts", 1]
    ((status, errors),) = finish(launch(options, *command, SABOTAGE="SIGKILL"))
    assert status == 0, errors
    assert "resuming checkpoints/checkpoint_last.pt at update 8" in errors
    assert_as_one_process()


def test_a_signal_to_one_worker_saves_once_and_stops_all(command):
    options = [*ALONE, "--nproc-per-node", 2, "--max-restarts", 1]
    ((status, errors),) = finish(launch(options, *command, SABOTAGE="SIGTERM"))
    assert status == 0, errors
    assert errors.count("Paused after update 10;") == errors.count("Vocabulary ") == 1
    assert f"Resume with: torchrun --nproc-per-node 2 {ROOT / 'train.py'} --re-training" in errors
    assert re.findall(r"process (\d) saves update (\d+)", errors) == [
        ("0", update) for update in ("0", "4", "8", "10")
    ]
    assert state_of("checkpoints")["iteration"] == 10


def test_an_error_on_one_node_ends_both_and_they_then_resume(command):
    def program(node):
        return [*command, "--cache-dir", f"cache{node}"]

    (first, bystander), (second, culprit) = on_two_nodes(program, SABOTAGE="error")
    assert first and second
    assert "xlm: error: out of memory" in culprit
    assert "xlm: error: another process of this run has failed" in bystander
    assert state_of("checkpoints")["iteration"] == 8
    for status, errors in on_two_nodes(program, SABOTAGE="SIGCONT"):
        assert status == 0, errors
    assert_as_one_process()


def test_nodes_that_differ_are_refused(corpus):
    flags = as_flags(**EXACT, train=corpus)
    (status, errors), (_, others) = on_two_nodes(lambda n: [ROOT / "train.py", *flags, "--seed", n])
    assert status
    assert "processes 0 and 1 differ in --seed" in errors
    assert "differ in" not in others
    assert not Path("checkpoints").exists()


def test_a_restart_never_begins_a_run_anew(train, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    train(re_training="auto", stop_after=1)
    train(re_training="checkpoints", stop_after=2)
    for flags in ({"overwrite": True}, {"re_training": "checkpoints", "savedir": "branch"}):
        with pytest.raises(xlm.OptionError, match="Use --re-training auto"):
            train(**flags)


def test_without_torchrun_there_is_one_process(train, monkeypatch, caplog):
    monkeypatch.setenv("WORLD_SIZE", "8")
    train(shard=True, max_update=1)
    assert "--shard does nothing in one process" in caplog.text


def test_each_process_takes_a_card_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert _own_device("auto", False, Launch(3, 4, 1, 2, 0, 0)) == torch.device("cuda:1")
    with pytest.raises(xlm.OptionError, match="4 processes need a GPU each"):
        _own_device("auto", False, Launch(3, 4, 3, 4, 0, 0))
    with pytest.raises(xlm.OptionError, match="each process needs its own"):
        _own_device("cuda:0", False, Launch(1, 2, 1, 2, 0, 0))
