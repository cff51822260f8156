"""From the value of --task to the classes that it names."""

import importlib
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path

from xlm.config import TrainOptions, options_class
from xlm.errors import OptionError, did_you_mean
from xlm.metrics.base import Metrics
from xlm.registry import TASKS
from xlm.tasks.base import Task, declared_metrics, option_classes

# What the XLM paper calls the objectives.
_PAPERS_NAMES = {"clm": "causal", "mlm": "masked", "tlm": "translation", "mt": "translation"}
# Classes that a program has passed as objects. They may not be importable by their names.
_passed_classes: dict[str, type[Task]] = {}


def get_model(task: str) -> type[Task]:
    """Return the class of a task, given a name such as `causal`, or `my_module:MyTask`."""
    if task in TASKS:
        built_in: type[Task] = pkgutil.resolve_name(TASKS[task].task)
        return built_in
    if task in _passed_classes:
        return _passed_classes[task]
    return _import_task(task)


def _import_task(task: str) -> type[Task]:
    module_name, _, class_name = task.partition(":")
    if module_name.endswith(".py"):
        example = f"{Path(module_name).stem}:{class_name}"
        raise OptionError(f"--task {task}: name the module, as in {example}.")
    if not all(part.isidentifier() for part in [*module_name.split("."), class_name]):
        raise OptionError(
            f"--task {task} is not one of {', '.join(TASKS)} or my_module:MyTask."
            + did_you_mean(_PAPERS_NAMES.get(task.lower(), task), TASKS)
        )
    # The `xlm` command, unlike `python`, does not look in the current folder by itself.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise OptionError(f"--task {task}: {error}. Run from the module's folder.") from error
    task_class = getattr(module, class_name, None)
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        raise OptionError(
            f"--task {task}: {module_name} has no subclass of xlm.Task called {class_name}."
        )
    return task_class


def task_classes(mixture: str) -> dict[str, type[Task]]:
    """Return the task classes of a mixture such as `masked+translation`, by name."""
    names = mixture.split("+")
    if len(set(names)) < len(names):
        raise OptionError(f"--task {mixture} names a task twice.")
    return {name: get_model(name) for name in names}


def task_name(task: object) -> str:
    """Return the --task string for a name, a subclass of Task, or a list of those to mix."""
    if isinstance(task, str):
        return task
    if isinstance(task, list | tuple):
        return "+".join(task_name(part) for part in task)
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise OptionError(f"--task must be text, a subclass of xlm.Task or a list, not {task!r}.")

    module_name = task.__module__
    if module_name == "__main__":
        # A script goes by its file's name, under which other programs can import it.
        script = Path(getattr(sys.modules["__main__"], "__file__", "")).stem
        if script.isidentifier():
            module_name = script
    name = f"{module_name}:{task.__name__}"
    for built_in, entry in TASKS.items():
        if name == entry.task:
            return built_in
    _passed_classes[name] = task
    return name


def options_for(mixture: str) -> type[TrainOptions]:
    """Return the options class for a value of --task. Only custom tasks are imported."""
    custom_options: list[type[TrainOptions]] = []
    for name in mixture.split("+"):
        if ":" in name:
            custom_options += option_classes(get_model(name))
    return options_class(custom_options)


def metrics_of(tasks: Iterable[type[Task]]) -> Metrics:
    """Return all the metrics of a model with these tasks."""
    metrics = []
    for task in tasks:
        metrics += declared_metrics(task)
    return Metrics(metrics)
