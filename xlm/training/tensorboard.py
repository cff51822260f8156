"""--tensorboard: a mirror of metrics.jsonl."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from xlm.atomic import writing_to
from xlm.errors import require
from xlm.privacy import Readers
from xlm.training.run_dir import METRICS

log = logging.getLogger(__name__)

_SUFFIX = ".xlm"  # marks the event files that are ours to replace
_EVENT_FILES = f"events.out.tfevents.*{_SUFFIX}"


class TensorBoardLog:
    """The event files are rewritten at each start, so that they agree with metrics.jsonl."""

    def __init__(self, run: Path, wanted: bool) -> None:
        self._run = run
        self._folder = run / "tensorboard"
        self._wanted = wanted
        self._writer: Any = None
        if wanted:
            require("tensorboard", "--tensorboard", "tensorboard")

    def begin(self) -> None:
        with writing_to(self._folder):
            # Those of an earlier run go too, if this one has no --tensorboard.
            for outdated in self._folder.glob(_EVENT_FILES):
                outdated.unlink()
            if not self._wanted:
                return
            from torch.utils.tensorboard import SummaryWriter

            # The scores' names hold labels, so the mirror is as private as its original.
            readers = Readers.of([self._run / METRICS], self._run)
            self._folder.mkdir(exist_ok=True)
            readers.restrict(self._folder)
            self._writer = SummaryWriter(self._folder, flush_secs=10, filename_suffix=_SUFFIX)
            for events in self._folder.glob(_EVENT_FILES):
                readers.restrict(events)
        for line in (self._run / METRICS).read_bytes().splitlines():
            self.add(json.loads(line))

    def add(self, row: Mapping[str, float]) -> None:
        if self._writer is None:
            return
        try:
            for name, score in row.items():
                if "/" in name:  # a score, and not the epoch, the update or the time
                    self._writer.add_scalar(name, score, row["update"])
        except OSError as error:  # a failed mirror must not stop training
            log.warning("Cannot write %s (%s); training goes on without it.", self._folder, error)
            self._writer = None

    def close(self) -> None:
        if self._writer:
            with suppress(OSError):  # the run is saved, and the next start writes this again
                self._writer.close()
            self._writer = None
