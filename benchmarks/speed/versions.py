"""This checkout beside another version of xlm, on the same commands with their defaults."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.command import as_words, ratios, row, spread, table
from benchmarks.speed.bench import CHECKOUT, Bench, Flags
from benchmarks.speed.training import multi30k_pairs

_UPDATES = 150
_TAGGER_UPDATES = 16
_TRANSLATOR_UPDATES = 700  # enough for translations of the right length
_SENTENCES = 1000

# Each version times its own `translate`, without starting Python or loading the model.
_TRANSLATING = """
import json, sys, time, xlm
model = xlm.load(sys.argv[1], device="cpu")
sentences = open(sys.argv[2], encoding="utf-8").read().splitlines()
model.translate(sentences[:8], to="de", beam=5)
began = time.perf_counter()
translations = model.translate(sentences, to="de", beam=5)
print(json.dumps([time.perf_counter() - began, translations]))
"""


def compare(bench: Bench) -> None:
    if bench.baseline is None:
        print("\n`versions` is left out, as there is no --baseline.", file=sys.stderr)
        return
    baseline = bench.baseline.absolute()
    table(f"This version against {baseline.name}", ["Work", "This", "The other", "Ratio"])
    pairs = bench.flags("multi30k", task="translation") | {"train": multi30k_pairs(bench)}
    del pairs["valid"]
    runs = {
        "causal": bench.flags("wikitext-2", task="causal", stop_after=_UPDATES),
        "masked": bench.flags("wikitext-2", task="masked", stop_after=_UPDATES),
        "translation": pairs | {"stop_after": _UPDATES},
        "xlm-roberta-base as a tagger": _tagger_flags(bench),
    }
    for name, flags in runs.items():
        _in_turn(bench, f"{name}, updates/s", partial(_updates_per_second, bench, flags), baseline)
    _compare_translating(bench, pairs, baseline)


def _tagger_flags(bench: Bench) -> Flags:
    names = bench.data / "masakhaner" / "hau"
    flags = bench.flags("multi30k", task="tag", init="FacebookAI/xlm-roberta-base", trim_vocab=True)
    data = {"train": f"ha={names / 'train.txt'}", "valid": f"ha={names / 'dev.txt'}"}
    return flags | data | {"stop_after": _TAGGER_UPDATES}


def _in_turn(bench: Bench, name: str, speed_of: Callable[[Path], float], baseline: Path) -> None:
    ours = []
    theirs = []
    for _ in range(bench.rounds):
        ours.append(speed_of(CHECKOUT))
        theirs.append(speed_of(baseline))
    row(name, spread(ours, ".2f"), spread(theirs, ".2f"), ratios(ours, theirs))


def _updates_per_second(bench: Bench, flags: Flags, checkout: Path) -> float:
    """By the run's own clock, which counts making the batches, and leaves out validation."""
    bench.run_module(["xlm", "train", "--overwrite", *as_words(flags)], checkout)
    state = torch.load(Path(flags["savedir"]) / "checkpoint_last.pt", mmap=True, weights_only=True)
    return state["progress"]["update"] / state["progress"]["seconds"]


def _compare_translating(bench: Bench, pairs: Flags, baseline: Path) -> None:
    # The other version trains the model, as it may not be able to open this one's checkpoints.
    training = pairs | {"max_update": _TRANSLATOR_UPDATES}
    bench.run_module(["xlm", "train", "--overwrite", *as_words(training)], baseline)
    lines = (bench.data / "multi30k" / "val.en").read_bytes().splitlines(keepends=True)
    sentences = bench.scratch / "sentences.en"
    sentences.write_bytes(b"".join(lines[:_SENTENCES]))
    program = bench.scratch / "translating.py"
    program.write_text(_TRANSLATING, "utf-8")
    translations = {}

    def sentences_per_second(checkout: Path) -> float:
        module = [program.stem, pairs["savedir"], str(sentences)]
        output, _, _ = bench.run_module(module, checkout)
        seconds, translations[checkout] = json.loads(output)
        return _SENTENCES / seconds

    _in_turn(bench, "translating with beam 5, sentences/s", sentences_per_second, baseline)
    both = zip(translations[CHECKOUT], translations[baseline], strict=True)
    print(f"\n{sum(ours == theirs for ours, theirs in both):,} of the translations are the same.")
