"""Every task and command gives on a GPU what it gives on the CPU.

test_cards.py runs this file on simulated cards, and `python -m benchmarks.gpu` on a real one.
"""

import re
from pathlib import Path

import numpy as np
import pytest

import xlm
from tests.simulated_gpu.runs import RUNS, UPDATES, gpu_name, train_on_cpu
from tests.support import metrics_of, state_of
from xlm import registry

pytestmark = pytest.mark.usefixtures("in_data_folder")

_FEW_TOKENS = "--max-new-tokens 12 --format jsonl"
# Each command follows the name of the run whose model it uses.
COMMANDS = [
    f"causal: generate --input few.en --temperature 0 --repetition-penalty 1.2 {_FEW_TOKENS}",
    f"causal: generate --input few.en --top-k 9 --top-p 0.9 --num-samples 2 --seed 1 {_FEW_TOKENS}",
    f"causal: generate --prompt The --beam 30 {_FEW_TOKENS}",
    "causal: generate --prompt The --temperature 0 --min-new-tokens 40 --max-new-tokens 40",
    "causal: score --input few.en --format jsonl",
    "causal: evaluate --data few.en --json",
    "masked: generate --input masks.en --lang en --format jsonl",
    "masked: score --input few.en --lang en --format jsonl",
    "masked: embed --input few.en --lang en --center --output vectors.npy",
    "masked: embed --input few.en --lang en --words --layer 1 --output vectors.npz",
    "masked: align --data en,de=few.tsv",
    "masked: mine --data en=few.en de=few.de --threshold 0",
    f"translation: generate --input few.en --to de --no-repeat-ngram 2 {_FEW_TOKENS}",
    f"translation: generate --input few.en --to de --ensemble cpu/translation {_FEW_TOKENS}",
    "translation: score --input few.tsv --to de --format jsonl",
    "translation: align --data en,de=few.tsv",
    "translation: evaluate --data en,de=few.tsv --beam 1 --json",
    f"backtranslation: generate --input few.de --to en --beam 2 {_FEW_TOKENS}",
    "classify: generate --input few.en --format jsonl",
    "classify: evaluate --data en=labelled.tsv --json",
    "classify: compare --data en=labelled.tsv --format json",
    "tag: generate --input few.en --format jsonl",
    "tag: evaluate --data en=tagged.conll --json",
    f"prompted: generate --input few.jsonl {_FEW_TOKENS}",
    "prompted: score --input few.jsonl --format jsonl",
    "table: generate --input table.jsonl --format jsonl",
    "table: embed --input table.jsonl --output vectors.npz",
    "bert: generate --input masks.en --format jsonl",
    f"gpt2: generate --input few.en --temperature 0 {_FEW_TOKENS}",
    f"adapter: generate --input few.de --beam 2 {_FEW_TOKENS}",
]
_NUMBER = re.compile(r"-?\d+\.\d+(?:e-?\d+)?")


def test_every_task_and_every_command_that_runs_a_model_is_here():
    assert registry.TASKS.keys() <= RUNS.keys()
    without_device = {"train", "vocab", "check", "clean", "report", "export", "lexicon"}
    without_device.add("serve")  # It does what `generate` does, and never ends.
    assert {line.split()[1] for line in COMMANDS} == registry.COMMANDS.keys() - without_device


def losses_of(folder):
    last_row = metrics_of(folder)[-1]
    return {name: last_row[name] for name in last_row if re.fullmatch("valid/.*loss", name)}


def assert_trains_as_on_cpu(name, folder, precision, tolerance):
    """Train on the GPU, with a pause, and compare the last validation."""
    on_cpu = train_on_cpu(name)
    flags = RUNS[name] | {"device": gpu_name(), "precision": precision}
    xlm.train(**flags, savedir=folder, stop_after=UPDATES // 2)
    xlm.train(re_training=folder, device=gpu_name())

    assert losses_of(folder) == pytest.approx(losses_of(on_cpu), abs=tolerance)
    best = state_of(folder / "checkpoint_best.pt")
    assert all(weight.is_cpu for weight in best["weights"].values())
    if name == "translation":
        assert best["calibration"]["translation"].keys() == {"en-de"}


@pytest.mark.parametrize("name", RUNS)
def test_training_in_float32(name, tmp_path):
    # A real card multiplies in TF32, which has three digits. The losses fall by far more.
    assert_trains_as_on_cpu(name, tmp_path, "float32", tolerance=0.01)


@pytest.mark.parametrize("name", RUNS)
def test_training_in_16_bits(name, tmp_path):
    if gpu_name() == "mps":
        pytest.skip("MPS trains in float32")
    # bfloat16 rounds a loss of about 6 by up to 0.02.
    assert_trains_as_on_cpu(name, tmp_path, "auto", tolerance=0.05)


def output_of(cli, line, *flags):
    """Run one of the COMMANDS. Return its output without the decimal numbers, and those."""
    name, command, *arguments = line.replace(":", "", 1).split()
    checkpoint = ["--checkpoint"] if command == "generate" else []
    status, output, notes = cli(command, *checkpoint, train_on_cpu(name), *arguments, *flags)
    assert status == 0, notes
    if command == "embed":
        return "", _vectors_in(Path(arguments[-1]))
    assert output.strip()
    return _NUMBER.sub("#", output), np.array(_NUMBER.findall(output), dtype=float)


def _vectors_in(path):
    if path.suffix == ".npy":
        arrays = [np.load(path)]
    else:
        with np.load(path) as archive:
            arrays = [array for array in archive.values() if array.dtype.kind == "f"]
    path.unlink()
    return np.concatenate([array.ravel() for array in arrays])


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_in_float32(cli, line):
    text, numbers = output_of(cli, line, "--device", gpu_name())
    cpu_text, cpu_numbers = output_of(cli, line, "--device", "cpu")
    assert text == cpu_text
    assert numbers == pytest.approx(cpu_numbers, abs=2e-3, rel=1e-3)


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_in_16_bits(cli, line):
    """Rounding may choose other tokens, so only the scores of given texts are compared."""
    precision = "auto" if gpu_name() == "cuda" else "float16"
    _, numbers = output_of(cli, line, "--device", gpu_name(), "--precision", precision)
    if line.split()[1] in ("score", "embed"):
        _, cpu_numbers = output_of(cli, line, "--device", "cpu")
        assert numbers == pytest.approx(cpu_numbers, abs=0.05, rel=0.02)
