"""Kill training runs at random moments, resume each, and compare with an unbroken run.

    python benchmarks/soak.py --kills 50

Each round starts a run in a folder that holds an earlier one, with an empty cache. The run is
forked from this process, so that no kill is wasted on importing torch, and it pauses briefly
before each change to the disk, so that kills also land between the steps of a save or a move.
"""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # these are imported on first use, which each fork would repeat
import torchtext.data  # noqa: F401

import xlm.check.inspection
import xlm.cli.train
import xlm.data.tabular
import xlm.tasks.translation
import xlm.training.trainer  # noqa: F401
from xlm.cli import build_parser, main
from xlm.data.languages import identify
from xlm.sample import sample_pairs

FLAGS = """--task masked+translation --train en,de=pairs.tsv --embed-dim 16 --hidden-dim 24
    --layers 1 --heads 2 --vocab-size 400 --bptt-len 32 --batch-tokens 1024 --dropout 0.1
    --max-epoch 3 --save-epoch 1 --keep-last 2 --device cpu --threads 1 --cache-dir cache"""


def train(folder: Path, flags: list[str], on_change: Callable[[], object] | None = None) -> int:
    """Fork `xlm train` in `folder`; `on_change` is called before each change to the disk."""
    child = os.fork()
    if child:
        return child

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if on_change and (writes or event in ("os.rename", "os.remove", "os.mkdir")):
            on_change()

    status = 1
    try:
        os.chdir(folder)
        sys.stderr = Path("log.txt").open("a", buffering=1)  # noqa: SIM115
        sys.addaudithook(audit)
        status = main(["train", *FLAGS.split(), *flags])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def wait(child: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def prepare(root: Path, size: int = 100) -> Path:
    """A folder with data, and with an earlier run that has another seed."""
    # These load what each fork would otherwise load again.
    build_parser(["train"])
    identify("German")
    start = root / "start"
    start.mkdir()
    pairs = sample_pairs(("en", "de"), size, seed=0)
    (start / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs), "utf-8")
    if wait(train(start, ["--seed", "2"])):
        raise RuntimeError((start / "log.txt").read_text("utf-8"))
    shutil.rmtree(start / "cache")
    (start / "log.txt").unlink()
    return start


def outcome(folder: Path) -> dict[str, Any]:
    """All that must not depend on kills. Fails if a checkpoint or a row of metrics is torn."""
    results: dict[str, Any] = {}
    for path in (folder / "checkpoints").rglob("*.pt"):
        state = torch.load(path, weights_only=True)
        name = f"earlier/{path.name}" if path.parent.name.startswith("earlier") else path.name
        results[name] = [weight.numpy().tobytes() for weight in state["weights"].values()]
    for path in folder.glob("checkpoints/metrics.jsonl"):
        results["metrics"] = []
        for line in path.read_text("utf-8").splitlines():
            row = json.loads(line)
            results["metrics"].append({name: row[name] for name in row if "second" not in name})
    temporary = [*folder.rglob("*.partial"), *folder.rglob(".moving*")]
    results["temporary"] = [path.name for path in temporary]
    return results


def moment(folder: Path) -> str:
    """What the killed run was doing, from what it left."""
    log = folder / "log.txt"
    if list(folder.glob("checkpoints/.moving*")):
        return "moving the earlier run aside"
    if list(folder.glob("checkpoints/.*.partial")):
        return "saving"
    if len(list(folder.glob("checkpoints/checkpoint_[0-9].pt"))) > 2:
        return "saving or rotating"
    return "training" if log.exists() and "Device" in log.read_text("utf-8") else "preparing data"


def recover(folder: Path, expected: dict[str, Any], flags: list[str]) -> list[str]:
    """Resume a killed run, and name whatever then differs from `expected`."""
    outcome(folder)
    status = wait(train(folder, [*flags, "--seed", "1", "--re-training", "auto"]))
    if status == 2 and "--seed (2 in the checkpoint" in (folder / "log.txt").read_text("utf-8"):
        # Killed before it touched the folder, which still holds the earlier run: start again.
        status = wait(train(folder, flags))
    results = outcome(folder)
    differing = [name for name in {*results, *expected} if results.get(name) != expected.get(name)]
    if status:
        differing.append(f"exit status {status}")
    return differing


def soak(kills: int, seed: int, root: Path) -> int:
    def pause() -> None:
        time.sleep(0.01)

    start = prepare(root)
    rng = random.Random(seed)
    flags = ["--save-minutes", "0.0005"]
    began = time.monotonic()
    wait(train(shutil.copytree(start, root / "unbroken"), flags, pause))
    duration = time.monotonic() - began
    expected = outcome(root / "unbroken")
    moments: Counter[str] = Counter()
    failures = 0
    while moments.total() < kills:
        folder = Path(shutil.copytree(start, root / "round"))
        child = train(folder, flags, pause)
        time.sleep(duration * rng.random() ** 1.5)  # the start has the most different steps
        os.kill(child, signal.SIGKILL)
        if wait(child) == -signal.SIGKILL:
            when = moment(folder)
            moments[when] += 1
            differing = recover(folder, expected, flags)
            if differing:
                failures += 1
                print(f"kill {moments.total()}, while {when}: wrong {', '.join(differing)}")
        shutil.rmtree(folder)
    print(f"{kills - failures} of {kills} killed runs ended exactly as the unbroken one.")
    print("Killed while " + ", ".join(f"{when}: {n}" for when, n in moments.most_common()))
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)  # threads do not survive a fork
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(bool(soak(options.kills, options.seed, Path(scratch))))
