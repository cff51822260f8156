"""The prompts in a command's --input: what each kind of model reads of a table.

This needs torch, so the commands import it only once they run.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from xlm.classify.columns import ClassifierColumns
from xlm.classify.data import LabelFormat
from xlm.classify.task import Classifier
from xlm.config import EmbedOptions, GenerateOptions
from xlm.data.blocks import Findings
from xlm.data.files import LONGEST_LINE
from xlm.data.formats import TABLE, ReadOptions, stored_files_from
from xlm.data.input_columns import InputColumns, RecordColumns, TranslatorColumns
from xlm.data.inputs import read_as_records, read_prompts, sniff_input
from xlm.data.languages import UNDETERMINED
from xlm.data.layout import FileLayout, StoredFile
from xlm.data.sniff import head_lines, is_json, sniff_text
from xlm.data.sniff_table import tables_without
from xlm.data.tagged.text import sentences_of
from xlm.errors import DataError, XLMError
from xlm.model import Model
from xlm.prompted.task import PromptedLM
from xlm.tables.task import TableLM, looks_like_table
from xlm.tag.task import Tagger
from xlm.tasks.base import Task
from xlm.tasks.causal import CausalLM
from xlm.tasks.masked import MaskedLM
from xlm.tasks.translation import TranslationLM
from xlm.text.tokenizer import MASK

log = logging.getLogger(__name__)

# Any other task is a user's own, whose prompts may have tabs or be JSON for reasons of its own.
_TASKS_OF_TEXT = (CausalLM, MaskedLM, TranslationLM, Classifier, Tagger)


class Prompts:
    """The prompts of some files, which can be read several times. A blank one keeps its place."""

    def __init__(
        self,
        paths: Sequence[Path],
        encoding: str | None,
        choice: InputColumns | None,
        longest: int = LONGEST_LINE,
    ) -> None:
        """Without a `choice` of columns, each whole line is a prompt."""
        self._encoding = encoding
        self._choice = choice
        self._longest = longest
        lacking = tables_without(choice.asked, paths, encoding) if choice else set()
        self._layouts: dict[Path, FileLayout | None] = {}  # None stands for a tagged file
        for path in paths:
            if choice is None:
                self._layouts[path] = sniff_text(path, encoding)
            elif 1 in choice.counts and sentences_of(path, encoding, choice.asked):
                self._layouts[path] = None
            elif path in lacking:
                self._layouts[path] = _sniff(path, encoding, dataclasses.replace(choice, asked=()))
            else:
                self._layouts[path] = _sniff(path, encoding, choice)

    def __iter__(self) -> Iterator[str]:
        for path in self._layouts:
            for _, prompt in self._read(path, Findings()):
                yield prompt

    def check(self, check_prompt: Callable[[str], object] | None = None) -> int:
        """Refuse a bad prompt before any time is spent on the others. Return their number."""
        count = 0
        for path in self._layouts:
            findings = Findings()
            for line, prompt in self._read(path, findings):
                count += 1
                try:
                    if check_prompt and prompt.strip():
                        check_prompt(prompt.strip())
                except XLMError as error:
                    place = f" of {path}" if len(self._layouts) > 1 else ""
                    raise DataError(f"input line {line}{place}: {error}") from None
            for reason, rows in findings.dropped.items():
                _, line, _ = findings.examples[reason][0]
                message = "%s: %s row(s) get a blank output (%s), the first on line %s"
                log.warning(message, path.name, f"{rows:,}", reason, line)
        return count

    def _read(self, path: Path, findings: Findings) -> Iterator[tuple[int, str]]:
        layout = self._layouts[path]
        if layout is None:
            return enumerate(sentences_of(path, self._encoding) or (), start=1)
        if isinstance(self._choice, RecordColumns):
            names = self._choice.field_names(layout)
            if names:
                return read_as_records(path, layout, names, findings)
        return read_prompts(path, layout, findings, self._longest)


def _sniff(path: Path, encoding: str | None, choice: InputColumns) -> FileLayout:
    """Guess a file's layout, and say which rows and columns are read."""
    layout = sniff_input(path, encoding, choice)
    told_notes = sniff_text(path, encoding).notes  # by `input_files`
    for note in layout.notes:
        if note not in told_notes:
            log.info("%s: %s", path.name, note)
    return layout


# For each command


def prompts_to_answer(
    model: Model, options: GenerateOptions, paths: Sequence[Path], flags: dict[str, Any]
) -> Prompts:
    """Return what `xlm generate` reads, which depends on the task that will answer."""
    tasks = list(model.network(options.adapter).by_name.values())
    start = "\n".join(head_lines(paths[0], flags["encoding"]))
    # The tasks are asked what they would do with a text or, if it has masks, with a pair too.
    probes = [MASK, f"{MASK}\t{MASK}"] if MASK in start else ["text"]
    answering = []
    counts = set()
    for task in tasks:
        for probe in probes:
            if isinstance(task, _TASKS_OF_TEXT) and task.job(probe, options):
                answering.append(task)
                counts.add(len(probe.split("\t")))

    choice = None
    if not _are_own_records(tasks, paths, flags):
        if answering:
            choice = _choice_for(answering[0], tuple(sorted(counts)), options)
        else:
            choice = _record_columns(tasks)
    longest = max(task.data.longest_line for task in tasks)
    return Prompts(paths, flags["encoding"], _completed(choice, model, tasks, flags), longest)


def prompts_to_score(
    model: Model, options: GenerateOptions, paths: Sequence[Path], flags: dict[str, Any]
) -> Prompts:
    tasks = list(model.network(options.adapter).by_name.values())
    translators = [task for task in tasks if isinstance(task, TranslationLM) and task.directions]
    scores_texts = any(isinstance(task, CausalLM | MaskedLM) for task in tasks)
    choice: InputColumns | None
    if _are_own_records(tasks, paths, flags):
        choice = None
    elif translators:
        counts = (1, 2) if scores_texts and not options.to else (2,)
        choice = _choice_for(translators[0], counts, options)
    elif scores_texts:
        choice = _text_columns(tasks[0], options.lang)
    else:
        choice = _record_columns(tasks)
    return Prompts(paths, flags["encoding"], _completed(choice, model, tasks, flags))


def prompts_to_embed(
    model: Model, options: EmbedOptions, paths: Sequence[Path], flags: dict[str, Any]
) -> Prompts:
    tasks = list(model.network(options.adapter).by_name.values())
    choice = _text_columns(tasks[0], options.lang)
    return Prompts(paths, flags["encoding"], _completed(choice, model, tasks, flags))


# For each task


def _are_own_records(tasks: Sequence[Task], paths: Sequence[Path], flags: dict[str, Any]) -> bool:
    """Whether the input is JSON that a task parses itself."""
    if not is_json(paths[0], flags["encoding"]):
        return False
    holds_tables = any(map(looks_like_table, head_lines(paths[0], flags["encoding"])))
    for task in tasks:
        if isinstance(task, TableLM) and not holds_tables:
            continue
        if task.data.layout and not isinstance(task, Classifier | Tagger):
            return True
    return False


def _choice_for(task: Task, counts: tuple[int, ...], options: GenerateOptions) -> InputColumns:
    if isinstance(task, Classifier):
        counts = {None: (1, 2), False: (1,), True: (2,)}[task.options.paired]
        return ClassifierColumns(counts=counts, labels=task.labels)
    if not isinstance(task, TranslationLM) or not task.directions:
        return dataclasses.replace(_text_columns(task, options.lang), counts=counts)

    languages = task.languages
    origin = languages.find(options.lang, "--lang") if options.lang else None
    target = languages.find(options.to, "--to") if options.to else None
    directions = []
    for direction in task.directions:
        if origin in (None, direction[0]) and target in (None, direction[1]):
            directions.append(direction)
    return TranslatorColumns(
        languages=languages.names,
        counts=counts,
        # If none is left, the translator says so.
        directions=directions or task.directions,
        language_of=lambda text: languages.guess(task.tokenizer.encode(text)),
    )


def _text_columns(task: Task, language: str | None) -> InputColumns:
    return InputColumns(languages=[language] if language else task.languages.names)


def _record_columns(tasks: Sequence[Task]) -> RecordColumns | None:
    for task in tasks:
        if isinstance(task, PromptedLM):
            names = list(ReadOptions(columns=task.options.columns).column_names)
            counts = set()
            for encoder in task.encoders.values():
                names += encoder.template.all_names
                counts.add(max(1, len(encoder.template.required_inputs)))
            return RecordColumns(counts=tuple(sorted(counts)), names=names)
    return None


def _completed(
    choice: InputColumns | None, model: Model, tasks: Sequence[Task], flags: dict[str, Any]
) -> InputColumns | None:
    """Add --columns, and the columns that the run was trained on."""
    asked = ReadOptions(columns=tuple(flags.get("columns", ()))).column_names
    if choice is None:
        return InputColumns(asked=asked) if asked else None
    trained = _trained_tables(model, tasks)
    is_document = tasks[0].options.lines == "document"
    return dataclasses.replace(choice, asked=asked, trained=trained, is_document=is_document)


def _trained_tables(model: Model, tasks: Sequence[Task]) -> list[StoredFile]:
    tables = []
    # An adapter's file, and a checkpoint that has no layouts, still have the run's --columns.
    names = ReadOptions(columns=tasks[0].options.columns).column_names
    if any(task.data.has_fields for task in tasks):
        names = names[:-1]  # the label's or the target's
    if names:
        layout = FileLayout(fields=tuple(names))
        tables.append(StoredFile((UNDETERMINED,) * len(names), TABLE, layout))
    for readings in stored_files_from(model.file_layouts).values():
        tables += [stored for stored in readings if stored.kind in (TABLE, LabelFormat.layout)]
    return tables
