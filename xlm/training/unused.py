"""Refusing data that a run would not use as the user must have meant it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from xlm.config import TrainOptions
from xlm.data.formats import ALIGNED, TEXT, Source
from xlm.data.sources import repeated_files
from xlm.errors import DataError, listed
from xlm.tasks.multitask import data_formats
from xlm.training.data import Sources


class Run(NamedTuple):
    options: TrainOptions
    sources: Sources


def refuse_unused(runs: Sequence[Run]) -> None:
    """`runs` are one run, or the stages of a recipe, of which any one may use a file."""
    used_paths: set[Path] = set()
    has_tables = False
    for options, sources in runs:
        for source in sources.train + sources.valid:
            is_training = source in sources.train
            if source.is_resumed or _is_used(source, options, is_training):
                used_paths.update(source.paths)
            if source.kind not in (TEXT, ALIGNED):
                has_tables = True

    for options, sources in runs:
        if options.trust_data or not options.train:
            continue
        _refuse_repeats(options)
        if all(used_paths.isdisjoint(source.paths) for source in sources.train):
            continue  # The task has no data at all, and will say what kind it needs.
        for flag, group in (("--train", sources.train), ("--valid", sources.valid)):
            unused = [source for source in group if used_paths.isdisjoint(source.paths)]
            if unused:
                raise _unused_error(options.task, flag, unused)
        if options.columns and not has_tables:
            raise DataError(
                "--columns would have no effect, since no file is read as a table, and whole lines "
                "would be trained on. If they are the text, leave out --columns. If not, save the "
                "table as TSV or CSV."
            )


def _is_used(source: Source, options: TrainOptions, is_training: bool) -> bool:
    # Plain text tells a trimmed or extended vocabulary which tokens the model will meet.
    if is_training and (options.trim_vocab or options.extend_vocab):
        return True
    return any(data_format.reads(source) for data_format in data_formats(options))


def _unused_error(task: str, flag: str, unused: Sequence[Source]) -> DataError:
    names = listed((source.name for source in unused), 3)
    ways = [f"Leave it out of {flag}", f"learn from its text too with --task {task}+masked"]
    if task == "translation":
        ways.append("--task translation+backtranslation")
    message = f"--task {task} does not read {names}. {', or '.join(ways)}."
    if flag == "--train":
        message += " With --trust-data, it serves only the vocabulary."
    return DataError(message)


def _refuse_repeats(options: TrainOptions) -> None:
    repeated = repeated_files(options.train) + repeated_files(options.valid)
    if repeated:
        raise DataError(
            f"a file is read only once, but some are named more often: {listed(repeated, 3)}. Name "
            "each once. --lang-alpha sets how often a language's text is trained on."
        )
