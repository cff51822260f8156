"""The data format of labelled rows: a table with one or two texts and a label."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xlm.data.dataset import Side, array_writer, mapped, spans_of
from xlm.data.formats import Claim, DataFormat, ReadOptions
from xlm.data.iterators import Ids, Spans
from xlm.data.reader import Block, Findings, TextRow, blocks_of, table_rows
from xlm.data.sources import Source
from xlm.data.tabular import (
    TEXT_WORDS,
    ColumnChoice,
    asked_column,
    holds_text,
    is_table,
    open_table,
    words_in,
)
from xlm.errors import DataError
from xlm.text.tokenizer import Tokenizer

# In order of preference: a table of pairs may have a topic column beside its label.
_LABEL_NAMES = (
    "gold label", "label", "labels", "class", "sentiment", "polarity", "intent", "emotion",
    "category", "topic", "target",
)  # fmt: skip
_TEXT_WORDS = TEXT_WORDS | {"premise", "hypothesis", "question", "answer", "passage", "review"}


@dataclass(frozen=True)
class Labelled:
    source: Source
    texts: list[Spans]  # one or two, without <eos>
    names: list[str]  # the source's label names, in order of first occurrence
    ids: Ids  # each row's index into `names`


class LabelFormat(DataFormat):
    """Reads labelled examples for classification. A row's payload is its label."""

    layout = "labelled"
    has_fields = True

    def claim(self, path: Path, language: str, options: ReadOptions) -> Claim:
        return Claim.BY_SHAPE if is_table(path, options) else Claim.NONE

    def source(self, path: Path, language: str, options: ReadOptions) -> Source:
        table = open_table(path, options.encoding, _LabelColumns(asked=options.column_names))
        return Source(
            (language,) * (len(table.columns) - 1), self.layout, ((path,),), options, self
        )

    def sample(self) -> dict[str, str]:
        from xlm.sample import PAIRS, PAIRS_EACH, sample_labelled

        rows = [("text", "label"), *sample_labelled("en", PAIRS_EACH, len(PAIRS))]
        return {"en=synthetic.tenses.tsv": "".join(f"{text}\t{label}\n" for text, label in rows)}

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        def whole_rows() -> Iterator[TextRow]:
            choice = _LabelColumns(asked=source.options.column_names)
            for row in table_rows(source, file, findings, choice):
                if all(cells := row[1]) and cells[-1] != "-":  # SNLI's mark for no label
                    yield row
                else:
                    findings.drop_row("with a blank text or label", file, row[0], " | ".join(cells))

        for block in blocks_of(whole_rows(), file):
            # A pair is held out by its first text: many may share a second, such as a question.
            *texts, labels = block.sides
            yield dataclasses.replace(block, sides=texts, payload=labels, keys=texts[0])

    def count_rows(self, block: Block) -> int:
        return len(block)

    def encode(
        self, source: Source, blocks: Iterable[tuple[str, Block]], tokenizer: Tokenizer, to: Path
    ) -> None:
        id_of: dict[str, int] = {}
        with array_writer(to) as append:
            for split, block in blocks:
                append(split, [id_of.setdefault(label, len(id_of)) for label in block.payload])
        (to / "labels.json").write_bytes(json.dumps(list(id_of)).encode())

    def load(
        self, source: Source, sides: Sequence[Side], folder: Path, split: str
    ) -> Labelled | None:
        lines, ids = (spans_of([side]) for side in sides), mapped(folder / split)
        texts = [Spans(each.stream, each.starts, np.maximum(each.lengths - 1, 0)) for each in lines]
        names = json.loads((folder / "labels.json").read_bytes())
        return Labelled(source, texts, names, ids) if len(ids) else None


class _LabelColumns(ColumnChoice):
    takes_numbers = True

    def is_header(self, cells: list[str], below: Sequence[list[str]]) -> bool:
        """Also accept a row whose cell looks like a column name and stands over labels."""
        below = [row for row in below if row != cells]
        are_names = all(re.fullmatch(r"[\w.-]*( [\w-]+)?", cell) for cell in cells)
        over_labels = any(
            all(row[column : column + 1] != [cell] for row in below)
            and (_name(cell) in _LABEL_NAMES or (are_names and cell and _repeats(below, column)))
            for column, cell in enumerate(cells)
        )
        return over_labels or super().is_header(cells, below)

    def choose(
        self, path: Path, header: list[str] | None, rows: Sequence[list[str]], width: int
    ) -> tuple[list[int], bool]:
        """Return the indices of the text columns, then the label's, and whether that is a guess."""
        listing = ", ".join(filter(None, header)) if header else f"1 to {width}"
        hint = "Name them, the label last: --columns TEXT LABEL, or --columns FIRST SECOND LABEL."
        if self.asked:
            columns = [
                asked_column(path, name, header or [], width, listing) for name in self.asked
            ]
            if len(columns) not in (2, 3) or len(set(columns)) < len(columns):
                raise DataError(f"classifying needs one or two texts and a label. {hint}")
            return columns, False
        names = list(map(_name, header or []))
        repeating = [column for column in range(width) if _repeats(rows, column)]
        label = next((names.index(name) for name in _LABEL_NAMES if names.count(name) == 1), None)
        guessed = label is None
        if guessed and len(repeating) == 1:
            label = repeating[0]
        texts = [column for column in range(width) if column != label and holds_text(rows, column)]
        named = [c for c in texts if c < len(names) and _is_text_name(names[c])]
        named.sort(key=lambda column: names[column] == "hypothesis")
        # Any other column with repeated values is metadata: a label name, a split or a source.
        varied = [column for column in texts if column not in repeating] or texts
        chosen = named or varied
        if label is None or len(chosen) not in (1, 2):
            raise DataError(f"cannot tell the text and the label in {path} ({listing}). {hint}")
        return [*chosen, label], guessed or len(varied) > max(1, len(named))


def _name(cell: str) -> str:
    return " ".join(words_in(cell.casefold()))


def _is_text_name(name: str) -> bool:
    """Match names such as `text`, `sentence1` and `text_b`, but not `sentence1_parse`."""
    first, *rest = name.split() or [""]
    return first in _TEXT_WORDS and all(len(word) == 1 for word in rest)


def _repeats(rows: Sequence[list[str]], column: int) -> bool:
    cells = [row[column] for row in rows if column < len(row) and row[column]]
    is_short = sum(map(len, cells)) <= 30 * len(cells)
    return bool(cells) and is_short and 2 * len(set(cells)) <= len(cells)
