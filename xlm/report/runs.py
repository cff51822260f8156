"""Reading a run folder's metrics, checkpoints and samples for the report.

The run may still be under way, or have been killed in a write. The page then shows what there is.
"""

import json
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from xlm.checkpoint import BEST, Checkpoint, checkpoints_in
from xlm.config.sharing import file_name
from xlm.data.text_files import text_files
from xlm.errors import CheckpointError
from xlm.paths import user_path
from xlm.training.run_dir import METRICS, SAMPLES

log = logging.getLogger(__name__)

_HOMES = ("home", "Users")  # the folders in which each user has one of their name


class Sample(NamedTuple):
    prompt: str
    output: str
    expected: str


class MappedSentence(NamedTuple):
    text: str
    x: float
    y: float


@dataclass(frozen=True)
class SentenceMap:
    """A two-dimensional projection of the embeddings of parallel sentences."""

    languages: tuple[str, str]
    pairs: list[tuple[MappedSentence, MappedSentence]]


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    rows: list[dict[str, float]]  # those of metrics.jsonl
    checkpoint: Checkpoint  # the last
    best: Checkpoint | None
    samples: list[Sample]
    maps: list[SentenceMap]

    @property
    def files(self) -> list[Path]:
        """Those whose text the page may quote."""
        data = text_files(self.checkpoint.state["args"])
        return [self.checkpoint.path, self.folder / SAMPLES, *data]

    @property
    def validates_on_training(self) -> bool:
        """Whether --valid names training data. Without it, the held-out slice has its digests."""
        digests = self.checkpoint.state.get("data")
        if not digests or not self.checkpoint.options.valid:
            return False
        return not set(digests["valid"]).isdisjoint(digests["train"])

    def curve(self, score: str) -> tuple[list[float], list[float]]:
        """Return the updates at which `score` was logged, and its values there."""
        updates = []
        values = []
        for row in self.rows:
            if score in row:
                updates.append(row["update"])
                values.append(row[score])
        return updates, values

    @property
    def last_validation(self) -> dict[str, float]:
        for row in reversed(self.rows):
            if "valid/loss" in row:
                return row
        return {}


def read_runs(names: Sequence[str]) -> list[Run]:
    folders = []
    for name in names:
        path = Path(os.path.abspath(user_path(name)))  # noqa: PTH100 (this one removes `..`)
        # A checkpoint stands for its run.
        folder = path.parent if path.is_file() else path
        if folder not in folders:
            folders.append(folder)
    run_names = _run_names(folders)
    return [_read_run(name, folder) for name, folder in zip(run_names, folders, strict=True)]


def _run_names(folders: Sequence[Path]) -> list[str]:
    """Tell the runs apart with as little of their paths as will do, since the page is shared."""
    names = [file_name(str(folder)) for folder in folders]
    if len(set(names)) == len(names):
        return names
    # In runs/big/seed1 and runs/small/seed1, the middle names an experiment. In /home, a person.
    grandparents = {folder.parent.parent for folder in folders}
    is_in_a_home = any(folder.parent == Path.home() for folder in folders)
    if len(grandparents) == 1 and grandparents.pop().name not in _HOMES and not is_in_a_home:
        return [f"{folder.parent.name}/{folder.name}" for folder in folders]
    return [f"{name} ({number})" for number, name in enumerate(names, start=1)]


def _read_run(name: str, folder: Path) -> Run:
    checkpoints = checkpoints_in(folder)
    if not checkpoints or not (folder / METRICS).is_file():
        raise CheckpointError(
            f"{folder} is no run folder: it needs a checkpoint and {METRICS}. Name a --savedir."
        )
    last = Checkpoint(checkpoints[-1])
    best = None
    if (folder / BEST).is_file():
        best = Checkpoint(folder / BEST)
    rows = _read_metrics(folder / METRICS)
    samples, maps = _read_samples(folder / SAMPLES)
    return Run(name, folder, rows=rows, checkpoint=last, best=best, samples=samples, maps=maps)


def _read_metrics(path: Path) -> list[dict[str, float]]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}.") from None
    rows = []
    skipped = 0
    for line in text.split("\n"):
        row = _finite_numbers(line)
        if "update" in row:
            rows.append(row)
        elif line.strip():
            skipped += 1
    if skipped:
        log.warning("%s: skipped %d line(s) that are no scores.", path, skipped)
    return rows


def _finite_numbers(line: str) -> dict[str, float]:
    """Return what can be drawn of a line of JSON. A damaged line has nothing."""
    try:
        row = json.loads(line)
    except ValueError:
        return {}
    if not isinstance(row, dict):
        return {}
    numbers = {}
    for name, value in row.items():
        if isinstance(value, int | float) and math.isfinite(value):
            numbers[name] = value
    return numbers


def _read_samples(path: Path) -> tuple[list[Sample], list[SentenceMap]]:
    if not path.exists():
        return [], []
    try:
        stored = json.loads(path.read_bytes())
        samples = [_sample(sample) for sample in stored["samples"]]
        maps = [_sentence_map(sentence_map) for sentence_map in stored["maps"]]
    except (OSError, ValueError, KeyError, TypeError):
        log.warning("%s is damaged, so the page has no samples of that run.", path)
        return [], []
    return samples, maps


def _sample(stored: dict[str, Any]) -> Sample:
    return Sample(str(stored["prompt"]), str(stored["output"]), str(stored["expected"]))


def _sentence_map(stored: dict[str, Any]) -> SentenceMap:
    """Raise ValueError unless there are two sides, with equally many texts and points."""
    first_language, second_language = stored["languages"]
    sides = []
    for texts, points in zip(stored["texts"], stored["points"], strict=True):
        side = []
        for text, (x, y) in zip(texts, points, strict=True):
            side.append(MappedSentence(str(text), float(x), float(y)))
        sides.append(side)
    first_side, second_side = sides
    return SentenceMap(
        languages=(str(first_language), str(second_language)),
        pairs=list(zip(first_side, second_side, strict=True)),
    )
