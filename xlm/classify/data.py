"""The data format of labelled rows: a table with one or two texts and a label."""

import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xlm.classify.columns import LabelColumns
from xlm.classify.labels import classes_among, may_mean_no_label, plain_label
from xlm.config import TrainOptions
from xlm.data.arrays import Side, array_writer, mapped, spans_of
from xlm.data.blocks import Block, Findings, TextRow, blocks_of
from xlm.data.converters import for_known_labels
from xlm.data.dataset import Corpus
from xlm.data.formats import Claim, DataFormat, ReadOptions, Source
from xlm.data.iterators import Ids, Spans
from xlm.data.layout import FileLayout
from xlm.data.reader import table_rows
from xlm.data.sniff import SAMPLE_ROWS
from xlm.data.sniff_table import count_columns, sniff_table
from xlm.data.tabular import read_cells
from xlm.errors import DataError, listed
from xlm.sample import PAIRS, PAIRS_EACH, sample_labelled
from xlm.text.tokenizer import Tokenizer

_NO_LABEL = "-"  # SNLI's mark for a row on which its annotators disagreed
_HAS_PLUS = "has_plus"  # a layout's extra: the file has the label +, so its - is a label too
_LABEL_NAMES_FILE = "labels.json"


@dataclass(frozen=True)
class Labelled:
    """One split of a source, as the cache has it."""

    source: Source
    texts: list[Spans]  # one or two, without <eos>
    names: list[str]  # the labels of all splits, in order of first occurrence
    ids: Ids  # each row's index into `names`

    def counts(self) -> Counter[str]:
        """Return how many rows have each of the labels that this split uses."""
        counts: Counter[str] = Counter()
        for label_id, rows in zip(*np.unique(self.ids, return_counts=True), strict=True):
            counts[self.names[label_id]] += int(rows)
        return counts

    def labelled_as(self, labels: Sequence[str]) -> "Labelled":
        """Spell the names as a model's `labels` do, and leave out the rows that have no label."""
        names = [_spelt_as(labels, name) for name in self.names]
        is_mark = np.array([_marks_no_label(labels, name) for name in names])
        kept = np.flatnonzero(~is_mark[self.ids])
        if len(kept) == 0:
            raise _unlabelled(self.source.name, self.counts())
        texts = [Spans(side.stream, side.starts[kept], side.lengths[kept]) for side in self.texts]
        return Labelled(self.source, texts, names, self.ids[kept])


class Row(NamedTuple):
    """A row as its file has it."""

    texts: tuple[str, ...]
    label: str


def rows_by_language(corpus: Corpus, labels: Sequence[str]) -> dict[str, list[Row]]:
    """Return the rows that have a label, spelt as a model's `labels` are."""
    rows: dict[str, list[Row]] = {}
    for source, block in corpus.blocks(lambda source: source.kind == LabelFormat.layout):
        for *texts, name in zip(*block.sides, block.payload, strict=True):
            label = _spelt_as(labels, name)
            if not _marks_no_label(labels, label):
                rows.setdefault(source.languages[0], []).append(Row(tuple(texts), label))
    return rows


def _spelt_as(labels: Sequence[str], name: str) -> str:
    if name in labels:
        return name
    return next((label for label in labels if plain_label(label) == plain_label(name)), name)


def _marks_no_label(labels: Sequence[str], name: str) -> bool:
    return name not in labels and may_mean_no_label(name)


def classes_of(tables: Iterable[Labelled]) -> set[str]:
    """Return the labels of the training data, less those that only mark a row without one."""
    counts: Counter[str] = Counter()
    for table in tables:
        counts.update(dict.fromkeys(table.names, 0))  # some may be only in the held-out rows
        counts.update(table.counts())
    return classes_among(counts)


class LabelFormat(DataFormat):
    """Reads labelled examples for classification. A row's payload is its label."""

    layout = "labelled"
    has_fields = True
    labels_rows = True

    def __init__(self, options: TrainOptions | None = None) -> None:
        self._labels = options.labels if options else ()

    def claim(self, path: Path, language: str, options: ReadOptions) -> Claim:
        return Claim.BY_SHAPE if options.is_table(path) else Claim.NONE

    def source(self, path: Path, language: str, options: ReadOptions) -> Source:
        stored = options.stored_readings(path, [self.layout])
        if stored:
            text_count = len(stored[0].languages)
        else:
            choice = LabelColumns(asked=options.column_names)
            text_count = count_columns(path, options.encoding, choice) - 1  # less the label's
        # Each text is a side, and all are in the file's language.
        return Source((language,) * text_count, self.layout, ((path,),), options, self)

    def sniff(self, source: Source, path: Path) -> FileLayout:
        choice = LabelColumns(asked=source.options.column_names)
        layout = sniff_table(path, source.options.encoding, choice)
        layout = for_known_labels(path, layout, self._labels)
        for _, cells in itertools.islice(read_cells(path, layout), SAMPLE_ROWS):
            if cells[-1].strip() == "+":
                return dataclasses.replace(layout, extras={_HAS_PLUS: True})
        return layout

    def sample(self) -> dict[str, str]:
        lines = ["text\tlabel\n"]
        for text, label in sample_labelled("en", PAIRS_EACH, seed=len(PAIRS)):
            lines.append(f"{text}\t{label}\n")
        return {"en=synthetic.tenses.tsv": "".join(lines)}

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        for block in blocks_of(_complete_rows(source, file, findings), file):
            texts = block.sides[:-1]
            labels = block.sides[-1]
            # A pair is held out by its first text: many may share a second, such as a question.
            yield dataclasses.replace(block, sides=texts, payload=labels, keys=texts[0])

    def count_rows(self, block: Block) -> int:
        return len(block)

    def encode(
        self, source: Source, blocks: Iterable[tuple[str, Block]], tokenizer: Tokenizer, to: Path
    ) -> None:
        ids: dict[str, int] = {}
        with array_writer(to) as append:
            for split, block in blocks:
                append(split, [ids.setdefault(label, len(ids)) for label in block.payload])
        (to / _LABEL_NAMES_FILE).write_bytes(json.dumps(list(ids)).encode())

    def load(
        self, source: Source, sides: Sequence[Side], folder: Path, split: str
    ) -> Labelled | None:
        ids = mapped(folder / split)
        if len(ids) == 0:
            return None
        texts = [_without_eos(spans_of([side])) for side in sides]
        names = json.loads((folder / _LABEL_NAMES_FILE).read_bytes())
        return Labelled(source, texts, names, ids)


def _complete_rows(source: Source, file: int, findings: Findings) -> Iterator[TextRow]:
    has_plus = source.file_layout(file).extras.get(_HAS_PLUS, False)
    has_labels = False
    for row in table_rows(source, file, findings):
        line_number, cells, _, _ = row
        if all(cells) and (has_plus or cells[-1] != _NO_LABEL):
            has_labels = True
            yield row
        else:
            findings.drop_row("with a blank text or label", file, line_number, " | ".join(cells))
    if not has_labels and len(source.paths) == 1:
        raise _unlabelled(source.name, ["blanks"])


def _unlabelled(name: str, marks: Iterable[str]) -> DataError:
    return DataError(
        f"{name} has no labels, but only {listed(marks)}, so it can be neither trained on nor "
        "scored. Name a file with labels. `xlm generate --input` labels this one."
    )


def _without_eos(lines: Spans) -> Spans:
    return Spans(lines.stream, lines.starts, np.maximum(lines.lengths - 1, 0))
