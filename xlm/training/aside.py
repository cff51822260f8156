"""Moving an earlier run's files out of the way, as one step that a kill cannot leave half done."""

import itertools
import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from xlm.atomic import replacing, write_text, writing_to

PLAN = ".moving.json"


def set_aside(
    folder: Path, *, move: Sequence[Path], copy: Sequence[Path], drop: Sequence[Path]
) -> Path | None:
    """Return the dated subfolder, if anything goes into one."""
    stamp = time.strftime("earlier-%Y-%m-%d-%H%M%S")
    names = (stamp if n == 1 else f"{stamp}-{n}" for n in itertools.count(1))
    target = next(name for name in names if not (folder / name).exists())
    steps = {"move": move, "copy": copy, "drop": drop}
    plan = {"target": target} | {key: [path.name for path in steps[key]] for key in steps}
    write_text(folder / PLAN, json.dumps(plan))
    finish_setting_aside(folder)
    return folder / target if move or copy else None


def finish_setting_aside(folder: Path) -> None:
    """Carry out a written plan. Each step may have been done already."""
    if not (folder / PLAN).is_file():
        return
    plan = json.loads((folder / PLAN).read_bytes())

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
        (folder / PLAN).unlink()
