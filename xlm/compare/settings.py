"""Which runs are seeds of one setting, and what to call it."""

import json
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xlm.checkpoint import BEST, LAST, Checkpoint, lineage
from xlm.config.train import DATA_OPTIONS
from xlm.errors import OptionError
from xlm.paths import user_path
from xlm.training.state import Progress

log = logging.getLogger(__name__)

# These leave the model as it is. The data is known by its content, and --init by its own settings.
_IGNORED = {
    *DATA_OPTIONS, "seed", "init", "preset", "savedir", "re_training", "overwrite", "stop_after",
    "cache_dir", "device", "gpu", "threads", "verbose", "tensorboard", "show_samples",
    "show_updates", "save_epoch", "save_minutes", "keep_last",
}  # fmt: skip
_SEED_IN_NAME = re.compile(r"[-_./]*(?:seed|(?<![a-z])s)?[-_=]?\d+$")


@dataclass
class Setting:
    name: str = ""
    runs: list[str] = field(default_factory=list)  # as the user has named them
    seeds: list[int | None] = field(default_factory=list)  # None for a published or exported model


def settings_of(runs: Sequence[str]) -> list[Setting]:
    """Group the runs, in the order in which each setting first comes."""
    _refuse_repeats(runs)
    groups: list[tuple[str, list[list[int]], Setting]] = []
    for run in runs:
        key, seeds = _identity(run)
        # Two runs with equal seeds differ in something else, such as the code.
        matching = [group for group in groups if group[0] == key and seeds not in group[1]]
        if not matching:
            matching = [(key, [], Setting())]
            groups += matching
        _, known_seeds, setting = matching[0]
        known_seeds.append(seeds)
        setting.runs.append(run)
        setting.seeds.append(seeds[0] if seeds else None)

    settings = [setting for _, _, setting in groups]
    names = [_name(setting.runs) for setting in settings]
    for setting, name in zip(settings, names, strict=True):
        setting.name = name if name and names.count(name) == 1 else setting.runs[0]
    return settings


def _refuse_repeats(runs: Sequence[str]) -> None:
    first_names: dict[Path, str] = {}
    for run in runs:
        path = _checkpoint_of(run).resolve()
        if path in first_names:
            raise OptionError(f"{first_names[path]} and {run} are one model. Name it once.")
        first_names[path] = run


def _checkpoint_of(run: str) -> Path:
    path = user_path(run)
    return path / BEST if (path / BEST).is_file() else path


def _identity(run: str) -> tuple[str, list[int]]:
    """Return what a model and those that it started from have but their seeds, and those."""
    facts: list[Any] = []
    seeds = []
    origin = run
    for state in lineage(_checkpoint_of(run)):
        if "data" not in state:  # An exported file does not tell what it was trained on.
            break
        options = {name: value for name, value in state["args"].items() if name not in _IGNORED}
        facts.append(
            [_checkpoint_of(origin).name, options, state["data"], state["code_fingerprint"]]
        )
        seeds.append(state["args"]["seed"])
        origin = state["args"].get("init")
    # This is such a file, a published model, or a checkpoint that is gone.
    facts.append(origin)
    if _is_unfinished(_checkpoint_of(run)):
        log.warning("%s has not finished, so it has a row of its own.", run)
        facts.append(run)
    return json.dumps(facts, sort_keys=True, default=str), seeds


def _is_unfinished(checkpoint: Path) -> bool:
    if checkpoint.name not in (BEST, LAST) or not checkpoint.with_name(LAST).is_file():
        return False
    last = Checkpoint(checkpoint.with_name(LAST))
    with last.unpacking():
        progress = Progress(**last.state["progress"])
    has_lost_patience = 0 < last.options.patience <= progress.stalled
    return not (progress.spent_budgets(last.options) or has_lost_patience)


def _name(runs: Sequence[str]) -> str:
    """Return the folder's name, as in `plain` for runs/plain-1 and runs/plain-2."""
    paths = []
    for run in runs:
        path = Path(os.path.abspath(user_path(run)))  # noqa: PTH100 (this one removes `..`)
        paths.append(path.parent if path.name == BEST else path)
    if len(paths) == 1:
        return paths[0].name
    stems = {Path(_SEED_IN_NAME.sub("", path.as_posix())).name for path in paths}
    return stems.pop() if len(stems) == 1 else paths[0].name
