"""The data format of labelled rows: a table with one or two texts and a label."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xlm.classify.columns import LabelColumns
from xlm.data.arrays import Side, array_writer, mapped, spans_of
from xlm.data.blocks import Block, Findings, TextRow, blocks_of
from xlm.data.formats import Claim, DataFormat, ReadOptions, Source
from xlm.data.iterators import Ids, Spans
from xlm.data.layout import FileLayout
from xlm.data.reader import table_rows
from xlm.data.sniff_table import count_columns, sniff_table
from xlm.sample import PAIRS, PAIRS_EACH, sample_labelled
from xlm.text.tokenizer import Tokenizer

_NO_LABEL = "-"  # SNLI's mark for a row on which its annotators disagreed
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
        ids, row_counts = np.unique(self.ids, return_counts=True)
        labels = [self.names[label_id] for label_id in ids]
        return Counter(dict(zip(labels, row_counts.tolist(), strict=True)))


class LabelFormat(DataFormat):
    """Reads labelled examples for classification. A row's payload is its label."""

    layout = "labelled"
    has_fields = True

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
        return sniff_table(path, source.options.encoding, choice)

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
    for row in table_rows(source, file, findings):
        line_number, cells, _, _ = row
        if all(cells) and cells[-1] != _NO_LABEL:
            yield row
        else:
            findings.drop_row("with a blank text or label", file, line_number, " | ".join(cells))


def _without_eos(lines: Spans) -> Spans:
    return Spans(lines.stream, lines.starts, np.maximum(lines.lengths - 1, 0))
