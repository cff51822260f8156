"""Tasks: each owns its batches, its losses and what `generate` does with it."""

import importlib
import sys
from pathlib import Path

from xlm.config.fields import did_you_mean
from xlm.errors import OptionError
from xlm.tasks.base import Task
from xlm.tasks.causal import CausalLM
from xlm.tasks.classify import Classifier
from xlm.tasks.masked import MaskedLM
from xlm.tasks.prompted import PromptedLM
from xlm.tasks.table import TableLM
from xlm.tasks.translation import TranslationLM

BUILT_IN: dict[str, type[Task]] = {
    "causal": CausalLM,
    "masked": MaskedLM,
    "translation": TranslationLM,
    "classify": Classifier,
    "prompted": PromptedLM,
    "table": TableLM,
}
_PAPERS_NAMES = {"clm": "causal", "mlm": "masked", "tlm": "translation", "mt": "translation"}


def get_model(task: str) -> type[Task]:
    """The class of a task: a name such as `causal`, or `my_module:MyTask`."""
    if task in BUILT_IN:
        return BUILT_IN[task]
    module, _, name = task.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise OptionError(
            f"--task {task} is not one of {', '.join(BUILT_IN)} or my_module:MyTask."
            + did_you_mean(_PAPERS_NAMES.get(task.lower(), task), BUILT_IN)
        )
    # The `xlm` command, unlike `python`, does not look in the current folder by itself.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ImportError as error:
        raise OptionError(f"--task {task}: {error}. Run from the module's folder.") from error
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise OptionError(f"--task {task}: {module} has no subclass of xlm.Task called {name}.")
    return found


def task_classes(mixture: str) -> dict[str, type[Task]]:
    """The classes of tasks joined with `+`, by name."""
    names = mixture.split("+")
    if len(set(names)) < len(names):
        raise OptionError(f"--task {mixture} names a task twice.")
    return {name: get_model(name) for name in names}
