"""The built-in tasks and commands, by name. Each is imported when it is first used."""

import pkgutil
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TaskEntry:
    """Where a task's classes are, each as MODULE:NAME."""

    task: str
    # Its flags. The module must import without torch, so that --help is quick.
    options: str | None = None
    # Its data format, if every task should recognise that format in JSON files.
    json_format: str | None = None


TASKS = {
    "causal": TaskEntry("xlm.tasks.causal:CausalLM"),
    "masked": TaskEntry("xlm.tasks.masked:MaskedLM"),
    "translation": TaskEntry("xlm.tasks.translation:TranslationLM"),
    "backtranslation": TaskEntry(
        "xlm.backtranslation.task:BackTranslationLM",
        options="xlm.backtranslation.options:BackTranslationOptions",
    ),
    "classify": TaskEntry(
        "xlm.classify.task:Classifier",
        options="xlm.classify.options:ClassifyOptions",
    ),
    "tag": TaskEntry("xlm.tag.task:Tagger"),
    "prompted": TaskEntry(
        "xlm.prompted.task:PromptedLM",
        options="xlm.prompted.options:PromptedOptions",
    ),
    "table": TaskEntry(
        "xlm.tables.task:TableLM",
        options="xlm.tables.options:TableOptions",
        json_format="xlm.tables.data:TableFormat",
    ),
}

# Each command is the module of its name in xlm.cli. This is its summary in --help.
COMMANDS = {
    "train": "Pretrain a model on raw text, or resume a run.",
    "generate": "Continue text, fill masks, translate, label, tag or answer.",
    "evaluate": "Score a model: losses, translations, labels, alignment.",
    "compare": "Set runs' scores side by side, with confidence intervals and paired tests.",
    "embed": "Write an embedding for each line or word, or for a table's columns.",
    "score": "Write the log-probability of each line.",
    "align": "Link the words of sentence pairs, and score the links.",
    "mine": "Find the translations in two unaligned texts.",
    "lexicon": "Write a translator's word list.",
    "vocab": "Inspect a vocabulary, and how well it suits a text.",
    "check": "Inspect a corpus before training on it.",
    "clean": "Write a corpus without its duplicates and bad rows.",
    "report": "Write one page with the curves, scores and samples of runs.",
    "export": "Write a model as one small file or for transformers, or an adapter.",
    "serve": "Serve a model over HTTP, with a page to try it on.",
}


def task_options() -> list[Any]:
    """Return the options classes of the built-in tasks that have flags of their own."""
    return [pkgutil.resolve_name(entry.options) for entry in TASKS.values() if entry.options]


def json_formats() -> list[Any]:
    names = [entry.json_format for entry in TASKS.values()]
    return [pkgutil.resolve_name(name) for name in names if name]
