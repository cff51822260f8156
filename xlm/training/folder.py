"""The run folder: who may write to it, what it keeps, and in what order it changes."""

import logging
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from xlm.atomic import PARTIAL_SUFFIX, replacing, write_text, writing_to
from xlm.checkpoint import (
    BEST,
    LAST,
    Checkpoint,
    checkpoints_in,
    is_hub_folder,
    periodic_checkpoints,
)
from xlm.config.presets import to_toml
from xlm.errors import CheckpointError, StorageError
from xlm.tasks.network import Network
from xlm.text.field import dump_field
from xlm.text.tokenizer import on_one_line
from xlm.training.aside import PLAN, finish_setting_aside, set_aside
from xlm.training.metrics import METRICS, MetricsFile

log = logging.getLogger(__name__)

_FIELD, _VOCAB, OPTIONS = "text.field", "vocab.txt", "options.toml"
SAMPLES = "samples.json"
OUTPUTS = (_FIELD, _VOCAB, OPTIONS, METRICS, SAMPLES)
_WAY_OUT = "choose another --savedir"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / ".lock", timeout=0, thread_local=False)
        self._best_score = math.inf  # of the file on disk, which a kill can leave ahead of the run

    def open(self) -> None:
        """Refuse a folder that is in use or cannot be written, and change nothing in it."""
        nearest = next(p for p in (self.path, *self.path.absolute().parents) if os.path.lexists(p))
        if not nearest.is_dir():
            raise StorageError(f"--savedir {self.path}: {nearest} is a file. Name a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise StorageError(f"{nearest} is read-only. Change that, or {_WAY_OUT}.")
        if is_hub_folder(self.path) and (self.path / "tokenizer.json").exists():
            raise StorageError(f"{self.path} holds a Hugging Face model: {_WAY_OUT}.")
        if (self.path / ".lock").exists() or (self.path / PLAN).exists():
            self._claim()

    def _claim(self) -> None:
        if self._lock.is_locked:
            return
        with writing_to(self.path, _WAY_OUT):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise StorageError(
                    f"another run is writing to {self.path}. Wait for it, stop it, or {_WAY_OUT}."
                ) from None
        finish_setting_aside(self.path)

    def close(self) -> None:
        self._lock.release(force=True)

    def begin(
        self, network: Network, run_id: str, resumed: Checkpoint | None, origins: Sequence[Path]
    ) -> MetricsFile:
        """Make room, and write the files that describe the run."""
        self._claim()
        history = b""
        if resumed:
            history = MetricsFile.history(resumed.path.parent, resumed.state["metrics"])
        self._make_room(run_id, resumed, origins, network.options.overwrite)
        with writing_to(self.path, _WAY_OUT):
            for leftover in self.path.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        if resumed and not (self.path / BEST).exists():
            self._inherit_best(run_id, resumed)
        best = summary_of(self.path / BEST)
        self._best_score = best["score"] if best.get("run") == run_id else math.inf

        tokenizer, counts = network.tokenizer, network.languages.counts
        assert counts is not None
        write_text(self.path / OPTIONS, to_toml(network.options))
        write_text(self.path / _VOCAB, "".join(f"{on_one_line(t)}\n" for t in tokenizer.tokens))
        with replacing(self.path / _FIELD) as file:
            file.write(dump_field(tokenizer, counts.sum(0).tolist()))
        return MetricsFile(self.path, history)

    def _make_room(
        self, run_id: str, resumed: Checkpoint | None, origins: Sequence[Path], overwrite: bool
    ) -> None:
        outputs = [self.path / name for name in OUTPUTS if (self.path / name).is_file()]
        displaced, staying = checkpoints_in(self.path), []
        # Only a folder's own checkpoints are one line: those of another may be another branch.
        if resumed and resumed.path.parent.samefile(self.path):
            update = resumed.state["iteration"]
            last = summary_of(self.path / LAST)
            if (last.get("run"), last.get("update")) == (run_id, update):
                return
            displaced = [path for path in displaced if not _precedes(path, run_id, update)]
            staying = [path for path in displaced if path.name == resumed.path.name]
        if not displaced and (resumed or not outputs):
            return
        # What a resumed run goes on from must stay, in case of a kill: the subfolder gets a copy.
        copy = staying + outputs if resumed else []
        move = [path for path in displaced + outputs if path not in copy]
        drop = []
        if overwrite:
            spared = [path.resolve() for path in origins]
            drop = [path for path in move if path.resolve() not in spared]
            move, copy = [path for path in move if path not in drop], staying
        if target := set_aside(self.path, move=move, copy=copy, drop=drop):
            log.warning("Moved earlier files of %s to %s.", self.path, target)

    def _inherit_best(self, run_id: str, resumed: Checkpoint) -> None:
        best = resumed.path.parent / BEST
        if _precedes(best, run_id, resumed.state["iteration"]):
            with best.open("rb") as original, replacing(self.path / BEST) as duplicate:
                shutil.copyfileobj(original, duplicate)

    def save(self, state: dict[str, Any], periodic: bool, keep_last: int) -> bool:
        """Return whether it is the best. `last` comes last, so a resume redoes what a kill cut."""
        score = state["progress"]["score"]
        is_best = bool(score is not None and score < self._best_score)
        if is_best:
            self._write(BEST, state)
            self._best_score = score
        if periodic:
            self._write(f"checkpoint_{state['epoch']}.pt", state)
        self._write(LAST, state)
        with writing_to(self.path):
            for old in periodic_checkpoints(self.path)[: -keep_last or 0]:
                old.unlink()
        return is_best

    def _write(self, name: str, state: dict[str, Any]) -> None:
        with replacing(self.path / name) as file:
            torch.save(state, file)


def summary_of(path: Path) -> dict[str, Any]:
    """A checkpoint's run and progress; nothing if it is absent or unreadable."""
    try:
        state = Checkpoint(path).state
        return {"run": state["run"], **state["progress"]}
    except (CheckpointError, KeyError):
        return {}


def _precedes(path: Path, run_id: str, update: int) -> bool:
    summary = summary_of(path)
    return summary.get("run") == run_id and summary["update"] <= update
