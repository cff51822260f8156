"""Training and scoring through the commands that a user types."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.command import as_words

Scores = dict[str, Any]
Row = TypeVar("Row")


def run_xlm(*arguments: object, **flags: Any) -> str:
    words = [str(argument) for argument in arguments] + as_words(flags)
    command = [sys.executable, "-m", "xlm", *words]
    finished = subprocess.run(command, capture_output=True, encoding="utf-8")
    if finished.returncode:
        sys.exit(finished.stderr)
    return finished.stdout


@dataclass(frozen=True)
class Lab:
    data: Path
    runs: Path
    seeds: Sequence[int] = (1,)

    def multi30k(self, split: str, *languages: str, lines: int | None = None) -> str:
        paths = [self.data / "multi30k" / f"{split}.{language}" for language in languages]
        if lines:
            paths = [self.head(path, lines) for path in paths]
        return f"{','.join(languages)}={','.join(map(str, paths))}"

    def pair(self, folder: str, split: str, *languages: str) -> str:
        paths = (str(self.data / folder / f"{split}.{language}") for language in languages)
        return f"{','.join(languages)}={','.join(paths)}"

    def head(self, path: Path, lines: int) -> Path:
        return self.part(path, 0, lines)

    def part(self, path: Path, start: int, end: int) -> Path:
        cut = self.runs / f"{path.parent.name}-{start}-{end}-{path.name}"
        if not cut.exists():
            cut.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[start:end]))
        return cut

    def train(self, name: str, **flags: Any) -> Path:
        done = self.runs / f"{name}.done"
        if not done.exists():
            run_xlm("train", **flags, savedir=self.runs / name, re_training="auto")
            done.touch()
        return self.runs / name

    def evaluate(self, run: Path, **flags: Any) -> Scores:
        return json.loads(run_xlm("evaluate", run, **flags, json=True))

    def compare(
        self, conditions: Sequence[str], measure: Callable[[str, int], Scores]
    ) -> dict[str, list[Scores]]:
        """Each condition's scores by seed. Two runs go side by side, so give each one thread."""
        with ThreadPoolExecutor(2) as pool:
            jobs = {condition: [] for condition in conditions}
            for seed in self.seeds:
                for condition in conditions:
                    jobs[condition].append(pool.submit(measure, condition, seed))
            scores = {}
            for condition in conditions:
                scores[condition] = [job.result() for job in jobs[condition]]
            return scores


def choose_rows(
    parser: argparse.ArgumentParser, rows_of: Callable[[Lab], Mapping[str, Row]]
) -> tuple[argparse.Namespace, Lab, dict[str, Row]]:
    """Add --runs and --only to a parser that has `data`, and read the command line."""
    parser.add_argument("--runs", type=Path, required=True, help="folder for the runs")
    parser.add_argument("--only", nargs="+", metavar="ROW")
    options = parser.parse_args()
    options.runs.mkdir(parents=True, exist_ok=True)
    lab = Lab(options.data, options.runs)
    rows = rows_of(lab)
    names = options.only or list(rows)
    if not set(names) <= rows.keys():
        parser.error(f"--only takes {', '.join(rows)}")
    return options, lab, {name: rows[name] for name in names}


def run_rows(measure: Callable[[str], None], names: Iterable[str], side_by_side: bool) -> None:
    if side_by_side:
        os.environ["OMP_NUM_THREADS"] = "1"
    with ThreadPoolExecutor(2 if side_by_side else 1) as pool:
        list(pool.map(measure, names))


def by_seed(runs: Sequence[Scores], name: str, style: str) -> str:
    return ", ".join(f"{scores[name]:{style}}" for scores in runs)


def logged_rows(run: Path) -> list[Scores]:
    """The rows of metrics.jsonl. Each gets the `duration` of the training that it covers."""
    rows = []
    start = 0.0
    for line in (run / "metrics.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        row["duration"] = row["seconds"] - start
        start = row["seconds"]
        rows.append(row)
    return rows


def effort(run: Path) -> Scores:
    rows = logged_rows(run)
    tokens = sum(row["train/tokens_per_second"] * row["duration"] for row in rows)
    last = rows[-1]
    return {"millions": tokens / 1e6, "minutes": last["seconds"] / 60, "updates": last["update"]}
