"""Reading a run folder's metrics, checkpoints and samples for the report."""

import json
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xlm.checkpoint import BEST, Checkpoint, checkpoints_in
from xlm.errors import CheckpointError
from xlm.paths import user_path
from xlm.training.run_dir import METRICS, SAMPLES

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Map:
    """A two-dimensional projection of the embeddings of parallel sentences."""

    languages: list[str]
    texts: list[list[str]]  # [side][pair]
    points: list[list[tuple[float, float]]]


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    rows: list[dict[str, float]]
    checkpoint: Checkpoint  # the last
    best: Checkpoint | None
    samples: list[tuple[str, ...]]  # a prompt, the output, and what was expected
    maps: list[Map]

    def curve(self, score: str) -> tuple[list[float], list[float]]:
        rows = [row for row in self.rows if score in row]
        return [row["update"] for row in rows], [row[score] for row in rows]

    @property
    def last_validation(self) -> dict[str, float]:
        return next((row for row in reversed(self.rows) if "valid/loss" in row), {})


def read_runs(names: Sequence[str]) -> list[Run]:
    """Read run folders, and name each by its path below their common parent."""
    paths = (user_path(name).absolute() for name in names)
    folders = list(dict.fromkeys(path.parent if path.is_file() else path for path in paths))
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [_read(str(folder.relative_to(shared)), folder) for folder in folders]


def _read(name: str, folder: Path) -> Run:
    checkpoint = Checkpoint(checkpoints_in(folder)[-1]) if checkpoints_in(folder) else None
    if checkpoint is None or not (folder / METRICS).is_file():
        raise CheckpointError(
            f"{folder} is no run folder: it needs a checkpoint and {METRICS}. Name a --savedir."
        )
    best = Checkpoint(folder / BEST) if (folder / BEST).is_file() else None
    return Run(name, folder, _rows(folder / METRICS), checkpoint, best, *_samples(folder / SAMPLES))


def _rows(path: Path) -> list[dict[str, float]]:
    try:
        lines = list(filter(str.strip, path.read_text("utf-8-sig", "replace").split("\n")))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}.") from None
    rows = [row for row in map(_numbers, lines) if "update" in row]
    if len(rows) < len(lines):
        log.warning("%s: skipped %d line(s) that are no scores.", path, len(lines) - len(rows))
    return rows


def _numbers(line: str) -> dict[str, float]:
    try:
        row = json.loads(line)
        return {n: v for n, v in row.items() if isinstance(v, int | float) and math.isfinite(v)}
    except (ValueError, AttributeError):
        return {}


def _samples(path: Path) -> tuple[list[tuple[str, ...]], list[Map]]:
    if not path.exists():
        return [], []
    try:
        kept = json.loads(path.read_bytes())
        keys = ("prompt", "output", "expected")
        samples = [tuple(str(sample[key]) for key in keys) for sample in kept["samples"]]
        return samples, list(map(_map, kept["maps"]))
    except (OSError, ValueError, KeyError, TypeError):
        log.warning("%s is damaged, so the page has no samples of that run.", path)
        return [], []


def _map(kept: dict[str, Any]) -> Map:
    languages, texts = [*map(str, kept["languages"])], [[*map(str, s)] for s in kept["texts"]]
    points = [[(float(x), float(y)) for x, y in side] for side in kept["points"]]
    sizes = {*map(len, texts), *map(len, points)}
    if {len(languages), len(texts), len(points)} != {2} or len(sizes) > 1:
        raise ValueError("its sides do not match")
    return Map(languages, texts, points)
