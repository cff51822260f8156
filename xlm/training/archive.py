"""Moving an earlier run out of a run directory, in a way that a kill cannot lose any of it."""

import itertools
import json
import logging
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from xlm.atomic import replacing, write_text, writing_to
from xlm.checkpoint import LAST, Checkpoint, checkpoints_in
from xlm.training.run_dir import MOVING, OUTPUTS, precedes, summary_of

log = logging.getLogger(__name__)


def make_room(
    folder: Path, run_id: str, resumed: Checkpoint | None, origins: Sequence[Path], overwrite: bool
) -> None:
    """Move aside what in `folder` is not of this run's past. `origins` are never deleted."""
    outputs = [folder / name for name in OUTPUTS if (folder / name).is_file()]
    displaced, staying = checkpoints_in(folder), []
    # Only checkpoints of the same folder share a history; another folder's may have diverged.
    if resumed and resumed.path.parent.samefile(folder):
        update = resumed.state["iteration"]
        last = summary_of(folder / LAST)
        if (last.get("run"), last.get("update")) == (run_id, update):
            return
        displaced = [path for path in displaced if not precedes(path, run_id, update)]
        staying = [path for path in displaced if path.name == resumed.path.name]
    if not displaced and (resumed or not outputs):
        return
    # The resumed checkpoint must stay in place in case of a kill, so the archive gets a copy.
    copy = staying + outputs if resumed else []
    move = [path for path in displaced + outputs if path not in copy]
    drop = []
    if overwrite:
        spared = [path.resolve() for path in origins]
        drop = [path for path in move if path.resolve() not in spared]
        move, copy = [path for path in move if path not in drop], staying
    if target := _archive(folder, move=move, copy=copy, drop=drop):
        log.warning("Moved earlier files of %s to %s.", folder, target)


def _archive(
    folder: Path, *, move: Sequence[Path], copy: Sequence[Path], drop: Sequence[Path]
) -> Path | None:
    """Archive an earlier run's files. The plan is journaled first, so a restart can finish it.

    Return the dated subfolder, if anything goes into one.
    """
    stamp = time.strftime("earlier-%Y-%m-%d-%H%M%S")
    names = (stamp if n == 1 else f"{stamp}-{n}" for n in itertools.count(1))
    target = next(name for name in names if not (folder / name).exists())
    steps = {"move": move, "copy": copy, "drop": drop}
    plan = {"target": target} | {key: [path.name for path in steps[key]] for key in steps}
    write_text(folder / MOVING, json.dumps(plan))
    finish_archiving(folder)
    return folder / target if move or copy else None


def finish_archiving(folder: Path) -> None:
    """Carry out the journaled plan, if there is one. Each step is idempotent."""
    if not (folder / MOVING).is_file():
        return
    plan = json.loads((folder / MOVING).read_bytes())

    def present(step: str) -> list[Path]:
        return [path for path in folder.iterdir() if path.name in plan[step]]

    target = folder / Path(plan["target"]).name
    with writing_to(folder):
        if plan["move"] or plan["copy"]:
            target.mkdir(exist_ok=True)
        for path in present("copy"):
            with path.open("rb") as original, replacing(target / path.name) as duplicate:
                shutil.copyfileobj(original, duplicate)
        for path in present("move"):
            path.replace(target / path.name)
        for path in present("drop"):
            path.unlink()
        (folder / MOVING).unlink()
