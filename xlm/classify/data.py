"""The data format of labelled rows: a table with one or two texts and a label."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xlm.data.arrays import Side, array_writer, mapped, spans_of
from xlm.data.blocks import Block, Findings, TextRow, blocks_of
from xlm.data.columns import ColumnChoice
from xlm.data.formats import Claim, DataFormat, ReadOptions, Source
from xlm.data.iterators import Ids, Spans
from xlm.data.layout import FileLayout
from xlm.data.reader import table_rows
from xlm.data.sniff_table import count_columns, sniff_table
from xlm.data.table_sample import TEXT_WORDS, Kind, Sample, words_in
from xlm.errors import DataError
from xlm.sample import PAIRS, PAIRS_EACH, sample_labelled
from xlm.text.tokenizer import Tokenizer

# In order of preference: a table of pairs may have a topic column beside its label.
_LABEL_NAMES = (
    "gold label", "label", "labels", "class", "sentiment", "polarity", "intent", "emotion",
    "stance", "category", "topic", "target",
)  # fmt: skip
_HALVES = {"premise", "hypothesis"}  # never stand alone
_TEXT_WORDS = TEXT_WORDS | _HALVES | {"review", "question", "answer", "passage"}
_PARTNER_NAMES = {"query", "reply", "response", "text pair"}  # beside one named text
_LESSER_TEXT_WORDS = {"tweet", "comment", "message", "headline", "post"}  # may also be remarks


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
        return Claim.BY_SHAPE if options.is_table(path) else Claim.NONE

    def source(self, path: Path, language: str, options: ReadOptions) -> Source:
        stored = options.stored_readings(path, [self.layout])
        if stored:
            texts = len(stored[0].languages)
        else:
            texts = count_columns(path, options.encoding, _choice(options)) - 1
        return Source((language,) * texts, self.layout, ((path,),), options, self)

    def sniff(self, source: Source, path: Path) -> FileLayout:
        return sniff_table(path, source.options.encoding, _choice(source.options))

    def sample(self) -> dict[str, str]:
        rows = [("text", "label"), *sample_labelled("en", PAIRS_EACH, len(PAIRS))]
        return {"en=synthetic.tenses.tsv": "".join(f"{text}\t{label}\n" for text, label in rows)}

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        def whole_rows() -> Iterator[TextRow]:
            for row in table_rows(source, file, findings):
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
    labelled = True

    def is_header(self, cells: list[str], below: Sample) -> bool:
        """Also accept a row with a cell that stands over labels, and is not like them."""
        are_names = all(re.fullmatch(r"[\w.-]*( [\w-]+)?", cell) for cell in cells)
        others = dataclasses.replace(below, rows=[row for row in below.rows if row != cells])

        def names_labels(column: int, cell: str) -> bool:
            labels = others.cells(column)
            is_longer = all(len(cell.split()) > len(label.split()) + 1 for label in labels)
            is_name = (are_names or is_longer or cell.endswith("?")) and _repeats(labels)
            return bool(cell) and cell not in labels and (_name(cell) in _LABEL_NAMES or is_name)

        is_prose = any(cell.endswith((".", "!")) and " " in cell for cell in cells)
        is_header = not is_prose and any(map(names_labels, range(len(cells)), cells))
        return is_header or super().is_header(cells, below)

    def choose(self, table: Sample) -> list[int]:
        """Return the indices of the text columns, then the label's."""
        hint = "Name them, the label last: --columns TEXT LABEL, or --columns FIRST SECOND LABEL."
        if self.asked:
            columns = list(map(table.asked, self.asked))
            if len(columns) not in (2, 3) or len(set(columns)) < len(columns):
                raise DataError(f"classifying needs one or two texts and a label. {hint}")
            return columns
        names = list(map(_name, table.names))
        labels = [names.index(name) for name in _LABEL_NAMES if names.count(name) == 1][:1]
        if not labels:
            labels = [c for c in range(table.width) if _repeats(table.cells(c))]
            labels = [c for c in labels if table.kinds[c] < Kind.SENTENCES] or labels
        texts = [column for column in table.at_least(Kind.CATEGORIES) if column not in labels]
        # COPA's `question` is only ever "cause" or "effect".
        prose = [column for column in texts if table.kinds[column] >= Kind.PHRASES]
        chosen = [column for column in prose or texts if _is_text_name(names[column])]
        if len(chosen) < 2:
            more = _PARTNER_NAMES if chosen else _LESSER_TEXT_WORDS
            chosen = sorted(chosen + [column for column in prose if names[column] in more])
        # Without names, or with that of half a pair, the content decides.
        if not chosen or (len(chosen) == 1 and _is_half(table.names[chosen[0]])):
            # sentence1_parse is another form of sentence1.
            prefixes = tuple(table.names[column] for column in chosen)
            others = [c for c in texts if not table.names[c].startswith(prefixes)]
            halves = table.best([column for column in others if column in prose], 1)
            chosen = sorted(chosen + halves) if chosen else table.best(texts, 1, phrases_too=True)
        if all(_number(table.names[column]) for column in chosen):
            chosen.sort(key=lambda column: _number(table.names[column]))
        chosen.sort(key=lambda column: (names[column] != "premise", names[column] == "hypothesis"))
        if len(labels) != 1 or len(chosen) not in (1, 2):
            raise table.question("does not show which columns are the text and the label", hint)
        return chosen + labels


def _choice(options: ReadOptions) -> ColumnChoice:
    return _LabelColumns(asked=options.column_names)


def _name(cell: str) -> str:
    return " ".join(words_in(cell.casefold()))


def _is_text_name(name: str) -> bool:
    """Match names such as `text`, `sentence1` and `text_b`, but not `sentence1_parse`."""
    first, *rest = name.split() or [""]
    return first in _TEXT_WORDS and all(len(word) == 1 for word in rest)


def _is_half(name: str) -> bool:
    return _name(name) in _HALVES or bool(_number(name))


def _number(name: str) -> str:
    """Return the 1 of `sentence1`, or the a of `text_a`."""
    return "".join(re.findall(r"\d$|(?<=[_ ])[ab]$", name.casefold()))


def _repeats(cells: Sequence[str]) -> bool:
    is_short = sum(map(len, cells)) <= 30 * len(cells)
    return bool(cells) and is_short and 2 * len(set(cells)) <= len(cells)
