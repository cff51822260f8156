import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import xlm
from tests.distributed.launching import ALONE, finish, launch, on_two_nodes, train_together
from tests.records import RECORDS
from tests.support import (
    ROOT,
    SPECK,
    as_flags,
    jsonl,
    metrics_of,
    same_weights,
    state_of,
    write,
)
from tests.training.mixed_precision import edit_progress
from xlm.distributed.group import TorchrunGroup
from xlm.distributed.single import Launch

EXACT = SPECK | {"dropout": 0, "layers": 2, "max_update": 8}
STRATEGIES = {"replicated": False, "sharded": True}
CASES = [
    "causal", "masked", "translation", "classify", "some weights rest at each update", "bert",
    "frozen rows", "adapters", "tables", "fewer rows than processes", "uneven micro-batches",
]  # fmt: skip
SABOTAGED = "tests.distributed.launching:Sabotaged"
OVERFLOWING = "tests.training.mixed_precision:Overflowing"
TOO_LARGE_A_SCALE = 2.0**30


def assert_same_but_for_rounding(ours, theirs, run):
    """The optimizer magnifies the rounding of a gradient near zero, but few weights have one."""
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3, msg=lambda t: f"{run}: {t}")
    gaps = {name: (ours[name] - theirs[name]).abs().flatten() for name in ours}
    assert torch.cat([*gaps.values()]).mean() < 1e-5, run
    assert not [name for name, gap in gaps.items() if gap.median() > 3e-5], run


def tolerance(score_name):
    """Losses move with the weights. Scores that count choices jump if rounding flips a near tie."""
    if "retrieval" in score_name or "accuracy" in score_name or "f1" in score_name:
        return {"abs": 0.25}  # one of the few held-out rows
    if "chrf" in score_name or "bleu" in score_name:
        return {"abs": 1}
    return {"rel": 1e-4, "abs": 1e-5}


def assert_alike(first, second):
    ours, theirs = state_of(first), state_of(second)
    assert ours.keys() == theirs.keys()
    assert_same_but_for_rounding(ours["weights"], theirs["weights"], first)
    torch.testing.assert_close(
        ours["optimizer"], theirs["optimizer"], atol=2e-4, rtol=1e-3, msg=lambda t: f"{first}: {t}"
    )
    for row, expected in zip(metrics_of(first), metrics_of(second), strict=True):
        assert row.keys() == expected.keys(), first
        for name, value in row.items():
            assert value == pytest.approx(expected[name], **tolerance(name)), (first, name)


def test_the_bound_notices_one_small_tensor_that_is_slightly_off():
    theirs = {"large": torch.zeros(10_000), "small": torch.zeros(16)}
    with pytest.raises(AssertionError, match="small"):
        assert_same_but_for_rounding(theirs | {"small": torch.full([16], 2e-4)}, theirs, "run")


def flags_of(case, corpus, labelled, models):
    by_rows = {"batch_tokens": None, "batch_size": 5}
    match case:
        case "causal":
            flags = {}
        case "masked":
            flags = {"task": "masked", "optimizer": "adamw"}
        case "translation":
            flags = {"task": case, "max_update": 14, "best_metric": "translation/en-de/chrf"}
        case "classify":
            flags = {"task": "classify", "train": labelled}
        case "some weights rest at each update":
            flags = {"task": "masked+classify", "train": labelled, "max_update": 14}
            flags |= {"tied_embed": False, "checkpoint_activations": True}
        case "bert":
            flags = {
                "task": "classify",
                "train": labelled,
                "architecture": case,
                "optimizer": "sgd",
            }
        case "frozen rows":
            flags = {"init": str(models["masked"].path), "task": "translation"}
            flags |= {"freeze": ["embeddings", "1"], "optimizer": "adagrad"}
        case "adapters":
            flags = {"init": str(models["causal"].path), "optimizer": "muon"}
            flags |= dict.fromkeys(["template", "adapter"], ("qa", "summary"))
            flags["train"] = [f"{name}={jsonl(name, RECORDS[name])}" for name in flags["adapter"]]
        case "tables":
            from tests.tables.examples import sample

            flags = {"task": "table", "train": sample("tables.jsonl", 30), "table_rows": 2}
        case "fewer rows than processes":
            flags = by_rows | {"batch_size": 1, "task": "masked", "lines": "records"}
            flags |= {"train": write("three.txt", "a b c d e\nb c\na\n"), "tokenizer": "word"}
            flags |= {"valid": write("one.txt", "a c\n")}
        case "uneven micro-batches":
            flags = by_rows | {"micro_batch_size": 1}
    return EXACT | {"train": corpus} | flags


def float16_runs(flags, strategy):
    """Runs that begin with too large a loss scale, and one that no scale can help."""
    flags = flags | {"precision": "float16", "max_update": 24, "batch_tokens": 128}
    whole = f"{strategy}/scaled"
    paused = f"{strategy}/scaled, paused"
    xlm.train(**flags, savedir=whole, stop_after=1)
    edit_progress(whole, loss_scale=TOO_LARGE_A_SCALE)
    shutil.copytree(whole, paused)
    shutil.copytree(whole, f"{strategy}/scaled, at the start")

    resume = {"device": "cpu", "re_training": "auto", "shard": STRATEGIES[strategy]}
    hopeless = {"task": OVERFLOWING, "max_update": 100, "should_fail": True}
    return [
        resume | {"savedir": whole, "count_reads": True},
        resume | {"savedir": paused, "stop_after": 3},  # while the scale is still falling
        resume | {"savedir": paused},
        flags | resume | hopeless | {"savedir": f"{strategy}/overflowing"},
    ]


def train_all(cases):
    """Each case alone and in both strategies, with as few launches as can be: they are slow."""
    noisy, paused = cases["translation"] | {"dropout": 0.2}, {"stop_after": 5}
    runs = cases | {
        "float16": cases["causal"] | {"precision": "float16"},
        "bfloat16": cases["bert"] | {"precision": "bfloat16"},
        "noisy": noisy,
        "noisy, paused": noisy | paused,
        "paused causal": cases["causal"] | paused,
        "paused masked": cases["masked"] | paused,
    }
    resume = {"device": "cpu", "re_training": "auto"}
    on_two = []
    on_three = []
    for strategy, shard in STRATEGIES.items():
        on_two += [runs[name] | {"savedir": f"{strategy}/{name}", "shard": shard} for name in runs]
        on_two.append(resume | {"savedir": f"{strategy}/noisy, paused"})
        on_two += float16_runs(cases["causal"], strategy)
        on_three.append(resume | {"savedir": f"{strategy}/paused causal"})
        on_three.append(resume | {"savedir": f"{strategy}/paused masked", "shard": not shard})
    train_together(2, [*on_two, cases["uneven micro-batches"] | {"count_syncs": True}])
    for strategy in STRATEGIES:
        alone = f"{strategy}/resumed alone"
        shutil.copytree(f"{strategy}/paused causal", alone)
        xlm.train(**resume, savedir=alone)
    train_together(3, on_three)
    for name, flags in cases.items():
        xlm.train(**flags, savedir=f"one/{name}")


@pytest.fixture
def trained(tmp_path_factory, worker_id, corpus, labelled, models, monkeypatch):
    """Enter the folder of those runs, which pytest's workers share."""
    root = tmp_path_factory.getbasetemp()
    if worker_id != "master":
        root = root.parent
    folder = root / "together"
    folder.mkdir(exist_ok=True)
    monkeypatch.chdir(folder)
    with FileLock("lock"):
        if not Path("tried").exists():
            Path("tried").touch()
            train_all({case: flags_of(case, corpus, labelled, models) for case in CASES})


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.usefixtures("trained")
class TestTwoProcesses:
    @pytest.mark.parametrize("case", CASES)
    def test_they_train_as_one_does(self, strategy, case):
        assert_alike(f"{strategy}/{case}", f"one/{case}")

    @pytest.mark.parametrize(("precision", "exact"), [("float16", "causal"), ("bfloat16", "bert")])
    def test_mixed_precision_learns_alike(self, strategy, precision, exact):
        expected = pytest.approx(state_of(f"one/{exact}")["best_loss"], abs=0.02)
        assert state_of(f"{strategy}/{precision}")["best_loss"] == expected

    def test_float16_finds_its_scale_and_resumes_with_it(self, strategy):
        progress = state_of(f"{strategy}/scaled")["progress"]
        assert 2**10 < progress["loss_scale"] < TOO_LARGE_A_SCALE / 4
        assert progress["skipped_updates"] == 0
        assert not same_weights(f"{strategy}/scaled", f"{strategy}/scaled, at the start")
        assert same_weights(f"{strategy}/scaled", f"{strategy}/scaled, paused")

    def test_each_reads_an_updates_results_once(self, strategy):
        for rank in (0, 1):
            reads = json.loads(Path(f"{strategy}/scaled/reads-{rank}.json").read_text())
            assert set(reads) == {1}

    def test_overflowing_at_any_scale_ends_both(self, strategy):
        folder = Path(strategy, "overflowing")
        assert "diverged" in (folder / "error-0.txt").read_text()
        assert "another process of this run has failed" in (folder / "error-1.txt").read_text()

    def test_they_resume_exactly_with_dropout(self, strategy):
        assert same_weights(f"{strategy}/noisy", f"{strategy}/noisy, paused")

    def test_one_process_resumes_their_run(self, strategy):
        assert_alike(f"{strategy}/resumed alone", "one/causal")

    @pytest.mark.parametrize("case", ["causal", "masked"], ids=["same strategy", "other strategy"])
    def test_three_resume_their_run(self, strategy, case):
        assert_alike(f"{strategy}/paused {case}", f"one/{case}")


@pytest.mark.slow
def test_gradients_travel_once_an_update(trained):
    assert Path("syncs.txt").read_text() == "x" * EXACT["max_update"]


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


@pytest.mark.slow
def test_a_killed_worker_recovers(command):
    options = [*ALONE, "--nproc-per-node", 2, "--max-restarts", 1]
    ((status, errors),) = finish(launch(options, *command, SABOTAGE="SIGKILL"))
    assert status == 0, errors
    assert "resuming checkpoints/checkpoint_last.pt at update 8" in errors
    assert_as_one_process()


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.fixture
def connected(monkeypatch):
    """As if the processes had met already."""
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "new_group", lambda **_: object())


def test_each_process_takes_a_card_of_its_own(connected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    cuda = torch.device("cuda")
    on_second_node = Launch(rank=3, world_size=4, local_rank=1, local_size=2)
    assert TorchrunGroup(cuda, on_second_node).device == torch.device("cuda:1")
    with pytest.raises(xlm.OptionError, match="4 processes need a GPU each"):
        TorchrunGroup(cuda, Launch(rank=3, world_size=4, local_rank=3, local_size=4))
    with pytest.raises(xlm.OptionError, match="each process needs its own"):
        TorchrunGroup(torch.device("cuda:0"), on_second_node)


def test_a_failure_to_connect_names_gloos_interface(connected, monkeypatch):
    def refuse(**_):
        raise RuntimeError("Gloo connectFullMesh failed with connection refused")

    monkeypatch.setattr(torch.distributed, "new_group", refuse)
    with pytest.raises(xlm.XLMError, match="GLOO_SOCKET_IFNAME"):
        TorchrunGroup(torch.device("cpu"), Launch(world_size=2))
