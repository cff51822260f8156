"""`python -m benchmarks.gpu`, with parts that stand in for a GPU's troubles."""

import getpass
import json
import socket
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from benchmarks import gpu
from tests.support import ROOT

FACTS = {"xlm": "0.2.0", "torch": "2.13.0", "device": "cuda", "card": "Tesla T4", "driver": "550.5"}
PRINTS_FACTS = f"print({json.dumps(FACTS)!r})"


def script(name, code, **more):
    return gpu.Part(name, ["-c", code], **more)


@pytest.fixture
def report_of(monkeypatch):
    """Run the command with other parts. Return its status and its report."""
    run_part = gpu.run_part

    def run(parts, *arguments, machine=PRINTS_FACTS):
        def with_other_machine(part, *rest):
            return run_part(script("machine", machine) if part.name == "machine" else part, *rest)

        monkeypatch.setattr(gpu, "run_part", with_other_machine)
        monkeypatch.setattr(gpu, "parts_for", lambda *_: parts)
        status = gpu.main(list(arguments))
        return status, Path("gpu-report.md").read_text("utf-8")

    return run


@pytest.mark.skipif(sys.platform == "win32", reason="a crash is an exit status there")
def test_every_part_runs_after_others_fail_crash_or_hang(report_of):
    parts = [
        script("fails", "raise ValueError('no ' + 'kernel')"),
        script("crashes", "import os; os.kill(os.getpid(), 9)"),
        script("hangs", "import time; print('wait' + 'ing'); time.sleep(1e4)", weight=0.003),
        script("works", "print('noi' + 'se'); print(6 * 7, 'tokens/s')", figures="tokens/s"),
    ]
    status, report = report_of(parts)
    assert status == 1
    assert "- card: Tesla T4" in report and "- driver: 550.5" in report
    assert "| fails | failed (status 1) |" in report and "ValueError: no kernel" in report
    assert "| crashes | crashed (Killed" in report
    assert "| hangs | ran out of time |" in report and "waiting" in report
    assert "| works | passed |" in report and "42 tokens/s" in report and "noise" not in report


def test_the_parts_run_although_asking_for_the_card_fails(report_of):
    status, report = report_of([script("works", "")], machine="raise SystemExit('bad ' + 'driver')")
    assert status == 1
    assert "bad driver" in report and "| works | passed |" in report


def test_without_a_gpu_it_says_so(report_of, capsys):
    with pytest.raises(SystemExit):
        report_of([], machine="""print('{"xlm": "0.2.0", "torch": "2.13.0+cpu"}')""")
    assert "finds no GPU. --device cpu" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="it has no process groups")
def test_what_a_part_has_started_ends_with_it(tmp_path):
    lock = tmp_path / "lock"
    child = f"import fcntl, time; f = open({str(lock)!r}, 'w'); fcntl.flock(f, fcntl.LOCK_EX)"
    child += "; print(flush=True); time.sleep(1e4)"
    parent = "import subprocess, sys; "
    parent += f"subprocess.Popen([sys.executable, '-c', {child!r}], stdout=-1).stdout.readline()"
    assert gpu.run_part(script("leaves a child", parent), 60, tmp_path).outcome == gpu.PASSED
    with FileLock(lock, timeout=60) as held:
        assert held.is_locked


def test_the_limits_add_up_to_the_time_and_pass_on_what_is_left(monkeypatch):
    clock = [0.0]
    limits = []

    def run_part(part, limit, scratch):
        limits.append(limit)
        clock[0] += 0 if part.name == "quick" else limit

    monkeypatch.setattr(gpu, "run_part", run_part)
    monkeypatch.setattr(gpu.time, "monotonic", lambda: clock[0])
    parts = [script("hangs", ""), script("quick", ""), script("hangs", "", weight=2)]
    list(gpu.run_parts(parts, 600, Path()))
    assert limits == pytest.approx([150, 150, 450])


def test_the_report_has_no_private_path_or_name(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "amara")
    monkeypatch.setattr(socket, "gethostname", lambda: "lab-7")
    monkeypatch.setattr(Path, "home", lambda: Path("/home/amara"))
    text = (
        f'File "{ROOT}/xlm/nn/loss.py", {sys.prefix}/lib/torch/cuda.py, /home/amara/.triton/a.so, '
        "'/mnt/secret-project/corpora/wikitext-2/train.txt', /opt/secret-project/cuda.h:3, "
        r"C:\Users\amara\secret-project\b.py, torchinductor_amara on lab-7: 9 tokens/s, valid/loss"
    )
    cleaned = gpu.without_private_names(text, {"DATA": Path("/mnt/secret-project/corpora")})
    for private in ("amara", "lab-7", "secret-project", str(ROOT), sys.prefix):
        assert private not in cleaned
    for useful in ("<XLM>/xlm/nn/loss.py", "torch/cuda.py", "cuda.h:3", "tokens/s, valid/loss"):
        assert useful in cleaned


@pytest.mark.parametrize("device", ["cuda", "mps", "cpu"])
def test_the_parts_name_files_that_exist(device, tmp_path):
    parts = gpu.parts_for(device, FACTS, None, tmp_path)
    files = [word for part in parts for word in part.arguments if word.endswith(".py")]
    assert files and all((ROOT / file).exists() for file in files)


@pytest.mark.slow
def test_a_real_part_reports_its_figures(monkeypatch):
    monkeypatch.setattr(gpu, "_RUN_UPDATES", 2)
    assert gpu.main(["--device", "cpu", "--only", "run-causal"]) == 0
    report = Path("gpu-report.md").read_text("utf-8")
    assert "- torch: " in report and "update: 2\nvalid/loss: " in report
    assert tempfile.gettempdir() not in report
