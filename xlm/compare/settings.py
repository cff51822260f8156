"""Which runs are seeds of one setting, and what to call it."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xlm.checkpoint import BEST, lineage
from xlm.config.train import DATA_OPTIONS
from xlm.errors import OptionError
from xlm.paths import user_path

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
    seeds: list[int | None] = field(default_factory=list)  # None for a published model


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
    path = _checkpoint_of(run)
    facts: list[Any] = [path.name if path.name.startswith("checkpoint_") else ""]
    seeds = []
    origin = run
    for state in lineage(path):
        options = {name: value for name, value in state["args"].items() if name not in _IGNORED}
        facts.append([options, state.get("data"), state.get("code_fingerprint")])
        seeds.append(state["args"]["seed"])
        origin = state["args"].get("init")
    # This is a published model, or a checkpoint that is gone.
    facts.append(origin)
    return json.dumps(facts, sort_keys=True, default=str), seeds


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
