"""The time-to-quality benchmark's logic, with contenders whose losses follow a formula."""

import math
from pathlib import Path

import pytest
import torch

from benchmarks.speed import quality
from benchmarks.speed.bench import Bench, Run
from benchmarks.speed.switches import Switches

FASTEST = Switches("oneDNN", "eager", compile=True)
BEST_RATE, BEST_MUON_RATE = 0.012, 0.005


def after(seconds, loss):
    return Run(loss, 0, seconds, 0, 0, 0)


@pytest.fixture
def peer_runs(monkeypatch):
    """xlm is 6 times as fast as the best AdamW peer, and twice as fast as the Muon one."""
    runs = []

    def peer(_, name, batches, lr, seconds, muon_lr, switches):
        assert switches == FASTEST
        runs.append(name)
        mistuned = abs(math.log(lr / BEST_RATE))
        if muon_lr:
            mistuned += abs(math.log(muon_lr / BEST_MUON_RATE))
        elif name == "Llama":  # so that GPT-2 is the best on AdamW
            mistuned += 1
        return after(seconds, mistuned - math.log(seconds / (2 if muon_lr else 6)))

    def ours(_, flags):
        seconds = 60 * flags["max_minutes"]
        return after(seconds, -math.log(seconds))

    monkeypatch.setattr(Bench, "peer", peer)
    monkeypatch.setattr(Bench, "ours", ours)
    monkeypatch.setattr(Bench, "fastest_switches", lambda *_: FASTEST)
    monkeypatch.setattr(Bench, "record_batches", lambda *_, **__: None)
    monkeypatch.setattr(quality, "counting_seconds", lambda _: 0)
    return runs


def race(capsys, **settings):
    quality.time_to_quality(Bench(Path(), Path(), 1, ["multi30k"], ["causal"], **settings))
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    return [(row[2], float(row[6].split()[0])) for row in rows]


def test_it_tunes_the_peers_once_and_finds_the_crossings(peer_runs, capsys):
    expected = [("GPT-2 (AdamW 0.012)", 6), ("Llama (AdamW 0.012, Muon 0.005)", 2)]
    assert race(capsys, rates=Path("rates.json")) == expected
    peer_runs.clear()
    assert race(capsys, rates=Path("rates.json"), peer_seconds=600) == expected
    assert peer_runs == ["GPT-2", "Llama"]


def test_counting_is_charged_to_xlm(peer_runs, capsys, monkeypatch):
    monkeypatch.setattr(quality, "counting_seconds", lambda _: 4)
    assert race(capsys)[0][1] == pytest.approx(120 / (20 + 4), abs=0.1)


def test_the_first_lead_changes_no_result_and_peers_mask_plainly(peer_runs, capsys, monkeypatch):
    recorded = []
    monkeypatch.setattr(Bench, "record_batches", lambda _, flags, tokens: recorded.append(flags))
    assert race(capsys, first_lead=1.2) == race(capsys, first_lead=10)
    assert [flags["spread_masks"] for flags in recorded] == [False, False]


def test_only_the_peers_in_the_rates_file_race(peer_runs, capsys):
    Path("rates.json").write_text('{"multi30k causal": [["GPT-2", [0.012]]]}')
    bench = Bench(Path(), Path(), 1, ["multi30k"], ["causal"], rates=Path("rates.json"))
    quality.time_to_quality(bench)
    assert (
        "| GPT-2 (AdamW 0.012) | oneDNN, eager attention, compiled | -2.996"
        in capsys.readouterr().out.splitlines()[-1]
    )
    assert peer_runs == ["GPT-2"]


def test_a_peer_gets_the_switches_that_are_fastest_for_it(monkeypatch):
    tried = []

    def peer(_, name, batches, lr, switches, **__):
        tried.append(switches)
        return Run(0, sum(a == b for a, b in zip(switches, FASTEST, strict=True)), 0, 0, 0, 0)

    monkeypatch.setattr(Bench, "peer", peer)
    torch.save({"config": {}, "train": [torch.zeros(2, 3)]}, "batches")
    bench = Bench(Path(), Path(), 1)
    assert bench.fastest_switches("Llama", Path("batches")) == FASTEST
    assert bench.fastest_switches("Llama", Path("batches")) == FASTEST
    assert len(tried) == len(set(tried))
