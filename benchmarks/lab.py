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

from xlm.config import flag

Scores = dict[str, Any]
Row = TypeVar("Row")


def run_xlm(*arguments: object, **flags: Any) -> str:
    words = list(arguments)
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [flag(name), *(value if isinstance(value, list) else [value])]
    command = [sys.executable, "-m", "xlm", *map(str, words)]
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
        paths = [self.head(path, lines) if lines else path for path in paths]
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
        if not (done := self.runs / f"{name}.done").exists():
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
            jobs = {(c, s): pool.submit(measure, c, s) for s in self.seeds for c in conditions}
            return {c: [jobs[c, s].result() for s in self.seeds] for c in conditions}


def choose_rows(
    parser: argparse.ArgumentParser, rows_of: Callable[[Lab], Mapping[str, Row]]
) -> tuple[argparse.Namespace, Lab, dict[str, Row]]:
    """Add --runs and --only to a parser that has `data`, and read the command line."""
    parser.add_argument("--runs", type=Path, required=True, help="folder for the runs")
    parser.add_argument("--only", nargs="+", metavar="ROW")
    options = parser.parse_args()
    options.runs.mkdir(parents=True, exist_ok=True)
    rows = rows_of(lab := Lab(options.data, options.runs))
    if not {*(options.only or ())} <= rows.keys():
        parser.error(f"--only takes {', '.join(rows)}")
    return options, lab, {name: rows[name] for name in options.only or rows}


def run_rows(measure: Callable[[str], None], names: Iterable[str], side_by_side: bool) -> None:
    if side_by_side:
        os.environ["OMP_NUM_THREADS"] = "1"
    with ThreadPoolExecutor(1 + side_by_side) as pool:
        list(pool.map(measure, names))


def by_seed(runs: Sequence[Scores], name: str, style: str) -> str:
    return ", ".join(f"{scores[name]:{style}}" for scores in runs)


def effort(run: Path) -> Scores:
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]
    starts = [0, *(row["seconds"] for row in rows)]
    tokens = sum(
        row["train/tokens_per_second"] * (row["seconds"] - start)
        for row, start in zip(rows, starts, strict=False)
    )
    return {"millions": tokens / 1e6, "minutes": starts[-1] / 60, "updates": rows[-1]["update"]}
