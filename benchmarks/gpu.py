"""Try xlm on this machine's GPU within ten minutes, and write a report to attach to a bug.

    pip install -e '.[dev]'
    python -m benchmarks.gpu [DATA]

It runs the GPU's tests, a short default run of each core task on the built-in sample, and a brief
form of `benchmarks.speed.card`, which reads DATA if it is given. Each part is a process with a time
limit, so the others go on if it fails, hangs or crashes. --device cpu tries the command itself.
"""

# This file imports no torch, so that nothing that is wrong with a GPU can stop it.

import argparse
import contextlib
import getpass
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).parents[1]
GPU_TESTS = "tests/training/test_gpu.py"
TASK_TESTS = "tests/simulated_gpu/same_as_cpu.py"
PASSED = "passed"

_CORE_TASKS = ("causal", "masked", "translation")
_TIMED_TASKS = ("causal", "masked")  # those that have peers
_FACTS_SECONDS = 60
_SPARE_SECONDS = 5  # for ending the last part, and writing the report
_TAIL_LINES = 60
_RUN_UPDATES = 200
_RUN_FIGURES = (
    "update", "valid/loss", "train/tokens_per_second", "train/peak_gigabytes",
    "train/flop_utilisation",
)  # fmt: skip
_LEAST_GIGABYTES = 40  # for `base` and its peers, with its own batch


@dataclass(frozen=True)
class Part:
    name: str
    arguments: Sequence[str]  # of `python`
    weight: float = 1  # its share of the time, against the other parts'
    figures: str = ""  # a pattern for the lines of its output that the report always shows
    metrics: Path | None = None  # a run's metrics.jsonl


@dataclass(frozen=True)
class Result:
    part: Part
    outcome: str
    seconds: float
    output: str


# Running the parts


def run_part(part: Part, limit: float, scratch: Path) -> Result:
    environment = os.environ | {
        "PYTHONFAULTHANDLER": "1",  # A crash then says where it happened.
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "TMPDIR": str(scratch),  # A part that is killed leaves its files behind.
        "XLM_CACHE": str(scratch / "cache"),
    }
    began = time.monotonic()
    # A file and not a pipe, which a surviving grandchild would hold open.
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            cwd=CHECKOUT,
            env=environment,
            start_new_session=True,
        )
        try:
            outcome = _outcome_of(process.wait(limit))
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            _end(process)
        log.seek(0)
        output = log.read().decode("utf-8", "replace")
    return Result(part, outcome, time.monotonic() - began, output)


def _outcome_of(status: int) -> str:
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return f"failed (status {status})" if status else PASSED


def _end(process: subprocess.Popen[bytes]) -> None:
    """End a part and all that it has started, which would otherwise keep the GPU's memory."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the driver.
        process.wait(1)


def run_parts(parts: Sequence[Part], seconds: float, scratch: Path) -> Iterator[Result]:
    """Run each part for at most its share of the time that is left."""
    deadline = time.monotonic() + seconds
    for index, part in enumerate(parts):
        share = part.weight / sum(later.weight for later in parts[index:])
        yield run_part(part, share * max(0, deadline - time.monotonic()), scratch)


# What they are


def pytest_parts(device: str) -> list[Part]:
    pytest = ["-m", "pytest", "-v", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    summary = r"^=+ .* in [\d.]+s|::.* (FAILED|ERROR)"
    parts = []
    if device != "cpu":
        parts.append(Part("tasks-and-commands", [*pytest, TASK_TESTS], 3, summary))
    if device != "mps":
        marks = "gpu" if device == "cuda" else "not gpu and not slow"
        parts.append(Part("tests", [*pytest, "-m", marks, GPU_TESTS], 4, summary))
    return parts


def default_run(task: str, device: str, scratch: Path) -> Part:
    folder = scratch / task
    arguments = ["-m", "xlm", "train", "--task", task, "--device", device, "--savedir", str(folder)]
    arguments += ["--max-update", str(_RUN_UPDATES)]
    return Part(f"run-{task}", arguments, metrics=folder / "metrics.jsonl")


def speed_trial(task: str, device: str, facts: Mapping[str, Any], data: Path | None) -> Part:
    arguments = ["-m", "benchmarks.speed.card", *([str(data.absolute())] if data else [])]
    arguments += ["--only", task, "--device", device, "--rounds", "1", "--contenders", "1"]
    arguments.append("--no-compile")  # Compiling a peer can take longer than this part has.
    if device != "cuda":
        arguments += ["--preset", "tiny", "--updates", "30"]
    elif facts.get("bfloat16") and facts.get("gigabytes", 0) >= _LEAST_GIGABYTES:
        arguments += ["--updates", "90"]
    else:
        arguments += ["--preset", "small", "--batch-tokens", "4096", "--updates", "60"]
    return Part(f"speed-{task}", arguments, 4, figures=r"^\||tokens/s")


def parts_for(
    device: str, facts: Mapping[str, Any], data: Path | None, scratch: Path
) -> list[Part]:
    """The quick parts come first, so that the others get the time that they leave."""
    parts = [default_run(task, device, scratch) for task in _CORE_TASKS]
    parts += pytest_parts(device)
    parts += [speed_trial(task, device, facts, data) for task in _TIMED_TASKS]
    return parts


def _facts_in(result: Result) -> dict[str, Any]:
    for line in result.output.splitlines():
        if line.startswith('{"xlm"'):
            return json.loads(line)
    return {}


# The report


def report(facts: Mapping[str, Any], results: Sequence[Result]) -> str:
    lines = ["# xlm on a GPU", ""]
    lines += [f"- {name}: {value}" for name, value in facts.items()]
    lines += ["", "| Part | Outcome | Seconds |", "|---|---|---|"]
    for result in results:
        lines.append(f"| {result.part.name} | {result.outcome} | {result.seconds:.0f} |")
    for result in results:
        details = _figures(result)
        if result.outcome != PASSED:
            details += ["The end of its output:", *result.output.splitlines()[-_TAIL_LINES:]]
        if details:
            command = " ".join(["$ python", *result.part.arguments])
            lines += ["", f"## {result.part.name}", "", "```", command, *details, "```"]
    return "\n".join(lines) + "\n"


def _figures(result: Result) -> list[str]:
    part = result.part
    if part.figures:
        return [line for line in result.output.splitlines() if re.search(part.figures, line)]
    if part.metrics is None or not part.metrics.exists():
        return []
    rows = part.metrics.read_text("utf-8").split("\n")[:-1]  # A killed run may leave half a line.
    last_row = json.loads(rows[-1]) if rows else {}
    return [f"{name}: {last_row[name]:g}" for name in _RUN_FIGURES if name in last_row]


def without_private_names(text: str, folders: Mapping[str, Path]) -> str:
    """Replace `folders` by their keys, other paths by their last part, and the user's names."""
    folders = {"PYTHON": Path(sys.prefix), "XLM": CHECKOUT, "HOME": Path.home(), **folders}
    for name, folder in sorted(folders.items(), key=lambda item: -len(str(item[1]))):
        if folder != folder.parent:
            text = re.sub(rf"(?<![\w/]){re.escape(str(folder))}(?![\w-])", f"<{name}>", text)
    text = re.sub(r"(?<![\w>./:])(?:[A-Z]:)?(?:[/\\][\w.@~+-]+)+(?=[/\\]\w)", "…", text)

    private_names = {"HOST": socket.gethostname()}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        private_names["USER"] = getpass.getuser()
    for name, value in private_names.items():
        text = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", f"<{name}>", text)
    return text


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA")
    parser.add_argument("--device", choices=("cuda", "mps", "cpu"), help="(default: the GPU)")
    parser.add_argument("--minutes", type=float, default=10, help="in all (default: 10)")
    parser.add_argument("--only", nargs="+", default=[""], metavar="PART", help="or a name's start")
    parser.add_argument(
        "--output", type=Path, default=Path("gpu-report.md"), help="(default: gpu-report.md)"
    )
    options = parser.parse_args(argv)
    deadline = time.monotonic() + 60 * options.minutes - _SPARE_SECONDS

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        machine = Part("machine", ["-m", "benchmarks.gpu_facts"])
        results = [run_part(machine, _FACTS_SECONDS, scratch)]
        facts = _facts_in(results[0])
        if facts and not (options.device or "device" in facts):
            parser.error(f"torch {facts['torch']} finds no GPU. --device cpu tries this command.")
        device = options.device or facts.get("device", "cuda")
        all_parts = parts_for(device, facts, options.data, scratch)
        parts = [part for part in all_parts if part.name.startswith(tuple(options.only))]
        if not parts:
            parser.error(f"--only takes {', '.join(part.name for part in all_parts)}.")

        private = {"SCRATCH": scratch}
        if options.data:
            private["DATA"] = options.data.absolute()
        for result in run_parts(parts, deadline - time.monotonic(), scratch):
            print(f"{result.part.name}: {result.outcome}, {result.seconds:.0f} s", flush=True)
            results.append(result)
            # It is written after each part, so that it outlives a machine that goes down.
            text = report(facts | {"device": device}, results)
            options.output.write_text(without_private_names(text, private), "utf-8")
    print(f"The report is {options.output}.")
    return 0 if all(result.outcome == PASSED for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
