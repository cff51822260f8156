"""The one place where the core names a feature. Each entry is imported on first use.

To remove a feature, delete its folder and its lines here. `huggingface` needs `finetune`.
"""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xlm.errors import OptionError, did_you_mean

if TYPE_CHECKING:
    from xlm.tasks.base import Task

# Each entry: the task's class; its options, if any, which must import without torch for --help;
# and its data format, if every task should recognise that format in JSON files.
TASKS: dict[str, tuple[str, ...]] = {
    "causal": ("tasks.causal:CausalLM",),
    "masked": ("tasks.masked:MaskedLM",),
    "translation": ("tasks.translation:TranslationLM",),
    "backtranslation": (
        "backtranslation.task:BackTranslationLM",
        "backtranslation.options:BackTranslationOptions",
    ),
    "classify": ("classify.task:Classifier", "classify.options:ClassifyOptions"),
    "tag": ("tag.task:Tagger",),
    "prompted": ("prompted.task:PromptedLM", "prompted.options:PromptedOptions"),
    "table": ("tables.task:TableLM", "tables.options:TableOptions", "tables.data:TableFormat"),
}
# The tasks that `--preset auto` has rules for, each with the task whose rules it follows.
AUTO_TASKS = {name: name for name in ("causal", "masked", "translation")}
AUTO_TASKS["backtranslation"] = "translation"
# A command's module, and its summary.
COMMANDS = {
    "train": ("cli.train", "Pretrain a model on raw text, or resume a run."),
    "generate": ("cli.generate", "Continue text, fill masks, translate, label, tag or answer."),
    "evaluate": ("cli.evaluate", "Score a model: losses, translations, labels, alignment."),
    "embed": ("cli.embed", "Write an embedding for each line or word, or for a table's columns."),
    "score": ("cli.score", "Write the log-probability of each line."),
    "align": ("cli.align", "Link the words of sentence pairs, and score the links."),
    "mine": ("cli.mine", "Find the translations in two unaligned texts."),
    "vocab": ("cli.vocab", "Inspect a vocabulary, and how well it suits a text."),
    "check": ("cli.check", "Inspect a corpus before training on it."),
    "clean": ("cli.clean", "Write a corpus without its duplicates and bad rows."),
    "report": ("cli.report", "Write one page with the curves, scores and samples of runs."),
    "export": ("cli.export", "Write a model for transformers, or an adapter as a file."),
}
# What the core calls when an option or a file asks for a feature.
HOOKS = {
    "init": "finetune.init:init_from",
    "freeze": "finetune.init:freeze",
    "word_vectors": "finetune.word_vectors:VectorFile",
    "teacher": "finetune.distill:Teacher",
    "synthetic_sources": "backtranslation.synthetic:find_synthetic",
    "synthetic_feeds": "backtranslation.synthetic:synthetic_feeds",
    "stages": "training.stages:stage_trainers",
    "torchrun": "distributed.group:TorchrunGroup",
    "quick_check": "check.inspection:quick_check",
    "minimal_pairs": "evaluation.minimal_pairs",
    "aligner": "align.aligner",
}

_PAPERS_NAMES = {"clm": "causal", "mlm": "masked", "tlm": "translation", "mt": "translation"}
_passed_classes: dict[str, type["Task"]] = {}  # given as objects, and perhaps not importable


def load(target: str) -> Any:
    module, _, name = target.partition(":")
    imported = importlib.import_module(f"xlm.{module}")
    return getattr(imported, name) if name else imported


def hook(name: str) -> Any:
    if name not in HOOKS:
        raise OptionError(f"this copy of xlm lacks the feature `{name}`. Install it whole.")
    return load(HOOKS[name])


def task_options() -> list[Any]:
    return [load(entry[1]) for entry in TASKS.values() if entry[1:]]


def json_formats() -> list[Any]:
    return [load(entry[2]) for entry in TASKS.values() if entry[2:]]


def get_model(task: str) -> type["Task"]:
    """Return the class of a task, given a name such as `causal`, or `my_module:MyTask`."""
    if task in TASKS or task in _passed_classes:
        known: type[Task] = _passed_classes.get(task) or load(TASKS[task][0])
        return known
    module, _, name = task.partition(":")
    if module.endswith(".py"):
        raise OptionError(f"--task {task}: name the module, as in {Path(module).stem}:{name}.")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise OptionError(
            f"--task {task} is not one of {', '.join(TASKS)} or my_module:MyTask."
            + did_you_mean(_PAPERS_NAMES.get(task.lower(), task), TASKS)
        )
    # The `xlm` command, unlike `python`, does not look in the current folder by itself.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ImportError as error:
        raise OptionError(f"--task {task}: {error}. Run from the module's folder.") from error
    if not (isinstance(found, type) and issubclass(found, load("tasks.base:Task"))):
        raise OptionError(f"--task {task}: {module} has no subclass of xlm.Task called {name}.")
    return found


def task_classes(mixture: str) -> dict[str, type["Task"]]:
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
        return "+".join(map(task_name, task))
    if not (isinstance(task, type) and issubclass(task, load("tasks.base:Task"))):
        raise OptionError(f"--task must be text, a subclass of xlm.Task or a list, not {task!r}.")
    module = task.__module__
    # A script goes by its file's name, under which other programs can import it.
    script = Path(getattr(sys.modules["__main__"], "__file__", "")).stem
    name = f"{script if module == '__main__' and script.isidentifier() else module}:{task.__name__}"
    for built_in, (target, *_) in TASKS.items():
        if name == f"xlm.{target}":
            return built_in
    _passed_classes[name] = task
    return name
