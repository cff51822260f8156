"""What several test files share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import xlm
from xlm.config import flag
from xlm.data.blocks import Findings
from xlm.data.formats import ReadOptions
from xlm.data.reader import read_source
from xlm.data.sources import find_sources

ROOT = Path(__file__).parent.parent
TASKS = ["causal", "masked", "translation"]
# A model that makes an update in a few milliseconds. All else is fitted, as in a user's run.
SPECK = {
    "embed_dim": 16,
    "hidden_dim": 24,
    "layers": 1,
    "heads": 2,
    "vocab_size": 400,
    "bptt_len": 32,
    "batch_tokens": 512,
    "device": "cpu",
    "threads": 1,
    "precision": "float32",  # `auto` depends on the CPU
}


class Trap:
    """Unpickling this makes a folder called sprung."""

    def __reduce__(self):
        return os.mkdir, ("sprung",)


def slow(*values):
    """Cases of `parametrize` that only `make test-slow` runs."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def as_flags(**options):
    words = []
    for name, value in options.items():
        words.append(flag(name))
        if isinstance(value, list):
            words += [str(item) for item in value]
        elif value is not True:
            words.append(str(value))
    return words


def options_of(**flags):
    """The options that a run with these flags would have."""
    trainer = xlm.Trainer(**{"device": "cpu", "threads": 1} | flags)
    trainer.close()
    return trainer.options


def run_script(script, *arguments, **settings):
    """Run train.py or generate.py in a new process."""
    command = [sys.executable, str(ROOT / script), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=120, encoding="utf-8", **settings)


def state_of(path):
    path = Path(path)
    return torch.load(path / "checkpoint_last.pt" if path.is_dir() else path, weights_only=True)


def same_weights(first, second):
    a, b = state_of(first)["weights"], state_of(second)["weights"]
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def assert_same_sgd_steps(first, second):
    """For two short runs of SGD that add up the same gradients in different orders.

    Weights are about 1 at most, and float32 rounds them by 1e-7 a step. SGD passes a gradient's
    rounding on in proportion, whereas Adam and Muon would magnify that of a small one.
    """
    ours, theirs = state_of(first)["weights"], state_of(second)["weights"]
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def metrics_of(folder):
    """The rows of metrics.jsonl, without what depends on the clock."""
    rows = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [{name: row[name] for name in row if "second" not in name} for row in rows]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def read_rows(*specs, pairs=True, findings=None, **options):
    """Every row that the reader gives, as a tuple of sides."""
    sources = find_sources(list(map(str, specs)), ReadOptions(**options), pairs=pairs)
    blocks = (block for source in sources for block in read_source(source, findings or Findings()))
    return [row for block in blocks for row in zip(*block.sides, strict=True)]


def randomised(module):
    """Blocks start as the identity, which would hide whatever attention gets wrong."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 2:
                parameter.normal_(0, 0.25, generator=generator)
            else:
                parameter.uniform_(0.5, 1.5, generator=generator)
    return module


def jsonl(path, records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records))
