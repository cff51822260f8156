"""Training as one run, or as a recipe: stages that each start from the best of the one before.

The last stage is the run in --savedir itself, and the others lie in its subfolders.
"""

import dataclasses
import json
import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xlm.atomic import write_text, writing_to
from xlm.checkpoint import LAST, peek
from xlm.config import TrainOptions
from xlm.config.train import BUDGETS, DATA_OPTIONS, VOCABULARY_CHANGES, refuse_unnamed_code
from xlm.distributed.single import Launch, refuse_blind_restart
from xlm.errors import CheckpointError, OptionError, XLMError
from xlm.loading import load_checkpoint
from xlm.model import Model, load
from xlm.paths import user_path
from xlm.training.data import find_data, require_sound_data
from xlm.training.resolve import InitModel, UserOptions, draft_options, laid_over
from xlm.training.run_dir import STAGES, summary_of
from xlm.training.setup import check_and_pin
from xlm.training.trainer import Trainer
from xlm.training.unused import Run, refuse_unused
from xlm.upgrade import FORMAT, upgrade_plan, upgrade_stage

log = logging.getLogger(__name__)

# Options that later stages inherit through the first stage's checkpoint.
_FIRST_ONLY = {"init", "tokenizer", "vocab_size", "min_freq", "embed_path", *VOCABULARY_CHANGES}
# A stage that names no data takes these options from the previous stage.
_CARRIED_WITH_DATA = {*DATA_OPTIONS, "columns", "directions"}
_TASK_OPTIONS = {"task", "template", "template_text"}
_FITTED_SHAPE = {"embed_dim", "hidden_dim", "layers", "heads"}
# A run pins these, so a plan does too.
_PINNED = (*DATA_OPTIONS, "teacher", "template_text")

Flags = dict[str, Any]


def train(**flags: Any) -> Model:
    """Train with the flags of `xlm train` as keywords, and return the best model.

    `task` may also be a subclass of `Task`, or a list of classes and names to mix.
    """
    for trainer, _ in trainers(flags):
        folder = trainer.fit()
        device = str(trainer.device)
        task = trainer.options.task
        del trainer  # so that two stages are never in memory at once
    return load(folder, device=device, task=task)


def trainers(
    flags: Mapping[str, Any], *, dry_run: bool = False
) -> Iterator[tuple[Trainer, Path | None]]:
    """Yield the trainer, or one for each remaining stage with its recipe's folder.

    Each must be run before the next is asked for. With `dry_run`, no plan is written.
    """
    user = UserOptions.read(flags)
    resume = user.values.get("re_training")
    savedir = user.values.get("savedir")
    refuse_blind_restart(resume, savedir)
    if resume in (None, "auto"):
        folder = user_path(savedir or TrainOptions.savedir)
    else:
        folder = user_path(resume)

    plan = _Plan.read(folder, user) if resume and (folder / STAGES).is_file() else None
    # Once its last stage has begun, a recipe's folder is a run like any other.
    if not user.stages and (plan is None or plan.has_begun(len(plan.stages) - 1)):
        yield Trainer(**user.flags), None
        return
    if plan and user_path(user.flags.get("savedir", folder)) != folder:
        raise OptionError("a recipe resumes in its own folder. Leave out --savedir.")
    if not plan and resume not in (None, "auto"):
        raise OptionError(f"{resume} holds no recipe. Name its --savedir, or leave out --preset.")
    yield from _remaining_stages(plan or _new_plan(folder, user), user, dry_run)


@dataclass
class _Plan:
    folder: Path
    stages: list[Flags]
    earlier: list[str | None]  # ids of the runs in the stages' folders before this recipe began
    done: int = 0
    format: int = FORMAT  # of the version that planned it

    def folder_of(self, number: int) -> Path:
        is_last = number == len(self.stages) - 1
        return self.folder if is_last else self.folder / f"stage-{number + 1}"

    def run_in(self, number: int) -> str | None:
        return summary_of(self.folder_of(number) / LAST).get("run")

    def has_begun(self, number: int) -> bool:
        return self.run_in(number) not in (None, self.earlier[number])

    def write(self) -> None:
        if Launch.read().rank != 0:
            return
        with writing_to(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        state = {"stages": self.stages, "earlier": self.earlier, "done": self.done}
        write_text(self.folder / STAGES, json.dumps({"format": self.format} | state, indent=1))

    @classmethod
    def read(cls, folder: Path, user: UserOptions) -> "_Plan":
        path = folder / STAGES
        damaged = CheckpointError(f"{path} is damaged. Resume a stage by its own folder.")
        try:
            state = upgrade_plan(json.loads(path.read_bytes()))
            if "task" not in user.flags:
                for stage in state["stages"]:
                    refuse_unnamed_code(stage.get("task", ""), str(path))
            stages = [user.kind.convert(stage) for stage in state["stages"]]
            plan = cls(folder, stages, state["earlier"], state["done"], int(state["format"]))
            is_whole = len(plan.earlier) == len(stages) > 0 and 0 <= plan.done <= len(stages)
        except (OSError, ValueError, TypeError, LookupError, AttributeError):
            raise damaged from None
        if not is_whole:
            raise damaged
        return plan


def _remaining_stages(
    plan: _Plan, user: UserOptions, dry_run: bool
) -> Iterator[tuple[Trainer, Path]]:
    shared = _without(user.flags, {"preset", "re_training", *_FIRST_ONLY})
    init = plan.stages[0].get("init")
    if init and user_path(init).resolve().is_relative_to(plan.folder.resolve()):
        shared["overwrite"] = False  # a later stage would delete the first stage's --init

    last = len(plan.stages) - 1
    for number in range(min(plan.done, last), last + 1):
        savedir = str(plan.folder_of(number))
        if plan.has_begun(number):
            flags = shared | {"re_training": savedir}
        else:
            flags = laid_over(plan.stages[number], shared)
            if number > 0:
                before = plan.folder_of(number - 1)
                flags = upgrade_stage(flags, plan.format, peek(before / LAST))
                flags["init"] = str(before)
        log.info("Stage %d of %d", number + 1, len(plan.stages))
        trainer = Trainer(**flags | {"savedir": savedir, "is_stage": True})

        # A flag holds for the stages to come too, also if they begin after another pause.
        lasting = _lasting(shared, user)
        for name in lasting.keys() & _PINNED:
            lasting[name] = getattr(trainer.options, name)
        plan.stages[number:] = [laid_over(stage, lasting) for stage in plan.stages[number:]]
        if not dry_run:
            plan.write()
        yield trainer, plan.folder
        if not trainer.finished:
            return
        plan.done = number + 1
        plan.write()
        del trainer


def _new_plan(folder: Path, user: UserOptions) -> _Plan:
    """Plan the stages and check them all now, so that a mistake in a late one fails early."""
    flags = _without(_lasting(user.flags, user), {"preset"})
    common = _without(user.preset, {"re_training", "savedir"})
    stages: list[Flags] = []
    runs: list[Run] = []
    init: InitModel | None = None
    for number, stage in enumerate(user.stages, start=1):
        # A stage's own budget replaces the recipe's, of whichever kind.
        lower = _without(common, BUDGETS) if stage.keys() & BUDGETS else common
        values = laid_over(laid_over(lower, stage), flags)
        placement = {"savedir": str(folder)}
        unchecked: set[str] = set()
        try:
            if stages:
                values = _following(stages[-1], values, stage)
                placement["init"] = "the stage before"
                if "init" not in stages[0]:
                    # What the first stage leaves to be fitted is not known yet.
                    unchecked = _FITTED_SHAPE - stages[0].keys()
            elif "init" in values:
                init = InitModel.of(load_checkpoint(values["init"]), user.kind)
            run = _checked(UserOptions(user.kind, _without(values, unchecked) | placement), init)
        except XLMError as error:
            raise type(error)(f"stage {number} of {user.flags['preset']}: {error}") from None
        runs.append(run)
        options = run.options
        for name in _PINNED:
            if getattr(options, name):
                values[name] = getattr(options, name)
        stages.append(values)
        if init:
            init = dataclasses.replace(init, options=options)
        else:
            init = InitModel(options, imported=False)
    refuse_unused(runs)

    plan = _Plan(folder, stages, earlier=[])
    plan.earlier = [plan.run_in(number) for number in range(len(stages))]
    return plan


def _following(before: Flags, values: Flags, stage: Flags) -> Flags:
    """Return a later stage's options. `stage` has those that its own table names."""
    if "init" in stage:
        raise OptionError("it starts from the stage before, so it takes no init.")
    values = _without(values, _FIRST_ONLY - stage.keys())
    if "train" in values:
        return values
    if values.keys() & {"task", "template"}:  # another task may read the same files otherwise
        carried = {"train", "valid"}
    else:
        carried = _CARRIED_WITH_DATA | _TASK_OPTIONS
    return {name: value for name, value in before.items() if name in carried} | values


def _checked(user: UserOptions, init: InitModel | None) -> Run:
    user = check_and_pin(user.with_sample_sizes(), init)
    options = draft_options(user, init)
    sources = find_data(options)
    require_sound_data(options, sources)
    sources.check()
    return Run(options, sources)


def _lasting(flags: Flags, user: UserOptions) -> Flags:
    """Return the flags that are not just for this invocation."""
    declared = user.kind.declared()
    return {name: value for name, value in flags.items() if not declared[name].once}


def _without(flags: Flags, names: Collection[str]) -> Flags:
    return {name: value for name, value in flags.items() if name not in names}
