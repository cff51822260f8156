"""Data formats: which one a file is in, and how a task's own gets from files into a `Corpus`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from xlm import registry
from xlm.data.files import LONGEST_LINE, converter_of, head_lines, unpacked_name

if TYPE_CHECKING:
    from xlm.config import TrainOptions
    from xlm.data.dataset import Side
    from xlm.data.reader import Block, Findings
    from xlm.data.sources import Source
    from xlm.text.tokenizer import Tokenizer

# How programs write a missing value. `None`, `nan` and `Null` are words in some language.
MISSING = frozenset(("__NULL__", "NULL", "NaN", "\\N", "#N/A", "<NA>"))
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".tsv", ".tab", ".csv", *JSON_SUFFIXES)


@dataclass(frozen=True)
class ReadOptions:
    lines: str = "sentences"
    columns: tuple[str, ...] = ()
    encoding: str | None = None
    # The languages of a resumed run of the first release, whose files keep their old meaning.
    settled: tuple[str, ...] = ()

    @property
    def column_names(self) -> list[str]:
        return [name.strip() for written in self.columns for name in written.split(",")]


class Claim(IntEnum):
    """How sure a data format is that a file is its own. The highest claim gets the file."""

    NONE, BY_NAME, BY_SHAPE, BY_CONTENT = range(4)


class DataFormat:
    """The base class of data formats. By itself it means plain text, one stream per language.

    A subclass with a `layout` claims files and reads them as blocks of text plus a payload, such
    as labels. The text feeds the tokenizer, the checks and other tasks; `encode` gets the payload.
    """

    layout: ClassVar[str] = ""  # the format's name. Checkpoints hash it, so never rename one
    aligned: ClassVar[bool] = False  # whether files that share a stem are read as pairs
    parallel: ClassVar[bool] = False  # whether the task cannot train without sentence pairs
    # Whether a row's sides are fields, such as a text and its label, and not languages.
    has_fields: ClassVar[bool] = False
    marks_tokens: ClassVar[bool] = False  # whether a feed's second side has the first's targets
    longest_line: ClassVar[int] = LONGEST_LINE  # of `generate --input`

    def __init__(self, options: TrainOptions | None = None) -> None:
        """`options` are the run's training options, or None outside a run."""

    # Finding files

    def claim(self, path: Path, language: str, options: ReadOptions) -> Claim:
        return Claim.NONE

    def source(self, path: Path, language: str, options: ReadOptions) -> Source:
        """Return the `Source` for a file that this format has claimed."""
        raise NotImplementedError

    def arrange(self, sources: list[Source]) -> list[Source]:
        """Return the final list of sources, after any changes that this format needs."""
        return sources

    def for_training(self, sources: list[Source]) -> list[Source]:
        """Return the sources of --train, after any changes that scored data must not get."""
        return sources

    def options_from_files(self, find: Callable[[], list[Source]]) -> dict[str, Any]:
        """Return options derived from the training files, before the tokenizer is learnt."""
        return {}

    def language_pairs(self, sources: Sequence[Source]) -> list[tuple[str, str]]:
        """Return the pairs of languages that the task relates, given the training sources."""
        return [(s.languages[a], s.languages[b]) for s in sources for a, b in s.parallel_sides]

    def reads(self, source: Source) -> bool:
        """Return whether a task with this format trains on `source`."""
        if self.parallel and self.layout != source.layout:
            return bool(source.parallel_sides)
        return self.layout in ("", source.layout)

    def sample(self) -> dict[str, str]:
        """Return the sample data for a run without --train: file contents, by LANG=NAME."""
        files: dict[str, str] = registry.hook("sample")()
        return files

    # Reading

    def digest(self, source: Source) -> list[object]:
        """Return what else the cache key needs, beside file contents and `ReadOptions`."""
        return []

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        """Yield the blocks of the part of `source` that starts at path number `file`."""
        raise NotImplementedError

    def edit(self, source: Source, block: Block, findings: Findings) -> Block:
        """Return a block that was just read, as every reader of `source` is to see it."""
        return block

    def count_rows(self, block: Block) -> int:
        """Count rows, to size the validation split. Rows that share a key count once."""
        return len(set(block.keys)) or len(block)

    def distill(self, source: Source, block: Block, write: Callable[..., Any]) -> Block:
        """Return the block with its targets replaced by the teacher's, which `write` gives."""
        return block

    # Encoding

    def encode(
        self, source: Source, blocks: Iterable[tuple[str, Block]], tokenizer: Tokenizer, to: Path
    ) -> None:
        """Write the payloads into a cache folder. Each block comes with its split's name."""
        raise NotImplementedError

    def load(self, source: Source, sides: Sequence[Side], folder: Path, split: str) -> Any:
        """Load a split from the cache folder, for `Corpus.encoded`; None if it has no rows."""
        raise NotImplementedError

    def size(self, source: Source, side: Side, encoded: Any) -> tuple[str, float]:
        """Return a unit, such as lines, and the size of a side in it, for the training log."""
        unit = "passages" if source.options.lines == "document" else "lines"
        return unit, int((side.lengths > 0).sum())


class ParallelText(DataFormat):
    """Sentence pairs, in tables or in line-aligned files."""

    aligned = parallel = True


def start_of(path: Path, encoding: str | None) -> str:
    """Return the start of a file, without its leading whitespace."""
    return "\n".join(head_lines(path, encoding)).lstrip()


def is_json(path: Path, encoding: str | None) -> bool:
    """Detect JSON by the file's suffix or its first line, which may be broken or cut short."""
    if unpacked_name(path).suffix.lower() in JSON_SUFFIXES:
        return True
    first = (start := start_of(path, encoding)).partition("\n")[0]
    return _is_json_row(first) or (bool(re.match(r'\{\s*"', start)) and "\t" not in first)


def _is_json_row(line: str) -> bool:
    return line.startswith(("{", "[")) and bool(parse_json(line))


def parse_json(line: str) -> Any:
    """Return the parsed value, or None if the line is not JSON."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def parse_record(line: str) -> dict[str, Any] | None:
    return record if isinstance(record := parse_json(line), dict) else None


def is_table(path: Path, options: ReadOptions) -> bool:
    if converter := converter_of(path, options.encoding):
        return converter.is_table
    if unpacked_name(path).suffix.lower() in TABLE_SUFFIXES:
        return True
    may_be_one = options.columns or options.lines != "document"
    return bool(may_be_one) and _looks_like_table(path, options.encoding, bool(options.columns))


def _looks_like_table(path: Path, encoding: str | None, any_delimiter: bool) -> bool:
    """Detect a table by its content. Prose has commas, so they count only with `any_delimiter`."""
    sample = list(filter(None, map(str.strip, head_lines(path, encoding))))[:200]
    fitting = sum("\t" in line or " ||| " in line or _is_json_row(line) for line in sample)
    if fitting >= 0.9 * len(sample) or not any_delimiter:
        return fitting >= 0.9 * len(sample) > 0
    from xlm.data.tabular import find_delimiter

    return bool(find_delimiter(sample, False))
