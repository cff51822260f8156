"""Multi-stage recipes: a sequence of runs, each initialized from the previous best checkpoint.

The last stage is the run in --savedir itself, and the others lie in its subfolders.
"""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xlm.atomic import write_text, writing_to
from xlm.checkpoint import LAST
from xlm.config import TrainOptions
from xlm.config.resolve import UserOptions, for_new_run, laid_over, refuse_unnamed_code
from xlm.config.train import BUDGETS, VOCABULARY_CHANGES
from xlm.data.cache import Cache
from xlm.distributed.single import Launch
from xlm.errors import CheckpointError, OptionError, XLMError
from xlm.loading import load_checkpoint
from xlm.paths import user_path
from xlm.training.loader import check_data, find_data, pin_paths, with_options_from_files
from xlm.training.run_dir import STAGES, summary_of
from xlm.training.setup import check_tasks
from xlm.training.trainer import Trainer

log = logging.getLogger(__name__)

# Options that later stages inherit through the first stage's checkpoint.
_FIRST_ONLY = {"init", "tokenizer", "vocab_size", "min_freq", "embed_path", *VOCABULARY_CHANGES}
# A stage that names no data takes these options from the previous stage.
_DATA_OPTIONS = {"train", "valid", "synthetic", "columns", "directions"}
_DATA_OPTIONS |= {"task", "template", "template_text"}
# A run pins these, so a plan does too.
_PATHS = ("train", "valid", "synthetic", "teacher", "template_text")

Flags = dict[str, Any]


@dataclass
class _Plan:
    folder: Path
    stages: list[Flags]
    earlier: list[str | None]  # ids of the runs in the stages' folders before this recipe began
    done: int = 0

    def folder_of(self, number: int) -> Path:
        is_last = number == len(self.stages) - 1
        return self.folder if is_last else self.folder / f"stage-{number + 1}"

    def run_in(self, number: int) -> str | None:
        return summary_of(self.folder_of(number) / LAST).get("run")

    def has_begun(self, number: int) -> bool:
        return self.run_in(number) not in (None, self.earlier[number])

    def write(self) -> None:
        if not Launch.read().rank:
            with writing_to(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
            state = {"stages": self.stages, "earlier": self.earlier, "done": self.done}
            write_text(self.folder / STAGES, json.dumps(state, indent=1))

    @classmethod
    def read(cls, folder: Path, user: UserOptions) -> "_Plan":
        try:
            plan = cls(folder, **json.loads((folder / STAGES).read_bytes()))
            for stage in plan.stages if "task" not in user.flags else ():
                refuse_unnamed_code(stage.get("task", ""), str(folder / STAGES))
            plan.stages = [user.kind.convert(stage) for stage in plan.stages]
            if len(plan.earlier) == len(plan.stages) >= plan.done >= 0 < len(plan.stages):
                return plan
        except (OSError, ValueError, TypeError, AttributeError):
            pass
        raise CheckpointError(f"{folder / STAGES} is damaged. Resume a stage by its own folder.")


def stage_trainers(user: UserOptions, folder: Path) -> Iterator[tuple[Trainer, Path | None]]:
    """Yield a trainer for each remaining stage of a preset, or of the recipe in `folder`."""
    flags, resume = user.flags, user.values.get("re_training")
    plan = _Plan.read(folder, user) if resume and (folder / STAGES).is_file() else None
    if plan and not user.stages and plan.has_begun(len(plan.stages) - 1):
        yield Trainer(**flags), None  # the folder is now a run like any other
        return
    if plan and user_path(flags.get("savedir", folder)) != folder:
        raise OptionError("a recipe resumes in its own folder. Leave out --savedir.")
    if not plan and resume not in (None, "auto"):
        raise OptionError(f"{resume} holds no recipe. Name its --savedir, or leave out --preset.")
    yield from _remaining(plan or _new_plan(folder, user), user)


def _remaining(plan: _Plan, user: UserOptions) -> Iterator[tuple[Trainer, Path]]:
    flags, declared = user.flags, user.kind.declared()
    shared = {k: v for k, v in flags.items() if k not in {"preset", "re_training", *_FIRST_ONLY}}
    origin = user_path(plan.stages[0].get("init", "/")).resolve()
    if origin.is_relative_to(plan.folder.resolve()):
        shared["overwrite"] = False  # a later stage would delete the first stage's --init
    for number in range(min(plan.done, len(plan.stages) - 1), len(plan.stages)):
        own = str(plan.folder_of(number))
        if plan.has_begun(number):
            stage = shared | {"re_training": own}
        else:
            stage = laid_over(plan.stages[number], shared)
            stage |= {"init": str(plan.folder_of(number - 1))} if number else {}
            if "init" not in stage:  # naming the shape keeps `auto` from fitting it to one stage
                stage.setdefault("architecture", user.kind.architecture)
        log.info("Stage %d of %d", number + 1, len(plan.stages))
        trainer = Trainer(**stage | {"savedir": own})
        # A flag holds for the stages to come too, also if they begin after another pause.
        lasting = {k: v for k, v in shared.items() if not declared[k].once}
        lasting |= {k: getattr(trainer._options, k) for k in lasting.keys() & _PATHS}
        plan.stages[number:] = [laid_over(later, lasting) for later in plan.stages[number:]]
        plan.write()
        yield trainer, plan.folder
        if not trainer.finished:
            return
        plan.done = number + 1
        plan.write()
        del trainer


def _new_plan(folder: Path, user: UserOptions) -> _Plan:
    """Plan the stages and check them all now, so that a mistake in a late one fails early."""
    lasting = {k: v for k, v in user.flags.items() if not user.kind.declared()[k].once}
    preset = lasting.pop("preset")
    common = {k: v for k, v in user.preset.items() if k not in ("re_training", "savedir")}
    plan, before, imported = _Plan(folder, [], []), None, False
    for number, stage in enumerate(user.stages):
        lower = {k: v for k, v in common.items() if k not in BUDGETS or not stage.keys() & BUDGETS}
        values = laid_over(laid_over(lower, stage), lasting)
        try:
            if number:
                values = _following(plan.stages[-1], values, stage)
            elif "init" in values:
                init = load_checkpoint(values["init"])
                before, imported = init.options_as(user.kind), bool(init.imported)
            where = {"savedir": str(folder)} | ({"init": "the stage before"} if number else {})
            before = _checked(UserOptions(user.kind, values | where, {}, []), before, imported)
        except XLMError as error:
            raise type(error)(f"stage {number + 1} of {preset}: {error}") from None
        pinned = {n: vars(before).get(n) for n in _PATHS}
        plan.stages.append(values | {name: value for name, value in pinned.items() if value})
    plan.earlier = [plan.run_in(number) for number in range(len(user.stages))]
    return plan


def _following(before: Flags, values: Flags, own: Flags) -> Flags:
    if "init" in own:
        raise OptionError("it starts from the stage before, so it takes no init.")
    values = {k: v for k, v in values.items() if k not in _FIRST_ONLY or k in own}
    carried = {name: before[name] for name in before if name in _DATA_OPTIONS}
    if values.keys() & {"task", "template"}:
        carried = {k: v for k, v in carried.items() if k in ("train", "valid")}
    return values if "train" in values else carried | values


def _checked(user: UserOptions, init: TrainOptions | None, imported: bool) -> TrainOptions:
    options = for_new_run(user, init, imported)
    check_tasks(options)
    options = with_options_from_files(pin_paths(options))
    check_data(*find_data(options), Cache(options.cache_dir))  # reads it all, once
    return options
