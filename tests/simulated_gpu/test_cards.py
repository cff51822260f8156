"""Runs the other files of this folder on simulated GPUs, each card in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import ROOT

FOLDER = Path(__file__).parent
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++"),
    pytest.mark.skipif(bool(torch.version.cuda or torch.version.hip), reason="needs a CPU's torch"),
]

# Each card trains every task and runs every command. In float32, an H100 does just what a T4 does.
_QUICK = "waits_once and (causal or masked or classify) or planted or cudnn"
_CASES = {
    "H100": f"not in_float32 and not ({_QUICK})",
    "T4": "same_as_cpu or waits_once",
    "MPS": "not in_16_bits",
}


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    built = tmp_path_factory.mktemp("shim") / "shim.so"
    package = Path(torch.__file__).parent
    command = ["g++", "-std=c++20", "-shared", "-fPIC", FOLDER / "shim.cpp", "-o", built]
    command += [f"-I{package}/include", f"-L{package}/lib", "-lc10", f"-Wl,-rpath,{package}/lib"]
    subprocess.run(command, check=True)
    return built


def assert_passes(shim, card, cases):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-p", "tests.simulated_gpu.cards", "--card", card, "-k", cases]
    command += ["--basetemp", Path.cwd() / "inner", FOLDER / "same_as_cpu.py", FOLDER / "costs.py"]
    environment = os.environ | {"LD_PRELOAD": str(shim)}
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if finished.returncode:
        pytest.fail(finished.stdout + finished.stderr, pytrace=False)
    assert " passed" in finished.stdout


def test_updates_wait_once_on_an_h100_and_planted_bugs_are_found(shim):
    assert_passes(shim, "H100", _QUICK)


@pytest.mark.slow
@pytest.mark.parametrize("card", _CASES)
def test_every_task_and_command(shim, card):
    assert_passes(shim, card, _CASES[card])
