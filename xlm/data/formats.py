"""Data formats: what a task reads, and how that gets from files into a `Corpus`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from xlm import registry
from xlm.data.files import LONGEST_LINE

if TYPE_CHECKING:
    from xlm.config import TrainOptions
    from xlm.data.dataset import Side
    from xlm.data.reader import Block, Findings
    from xlm.data.sources import Source
    from xlm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ReadOptions:
    lines: str = "sentences"
    columns: tuple[str, ...] = ()
    encoding: str | None = None

    @property
    def column_names(self) -> list[str]:
        return [name.strip() for written in self.columns for name in written.split(",")]


class Claim(IntEnum):
    """Why a format takes a file to be its own. Among a run's formats, the highest gets it."""

    NONE, BY_NAME, BY_SHAPE, BY_CONTENT = range(4)


class DataFormat:
    """Plain text, as a stream for each language; the core reads that and sentence pairs itself.

    A subclass with a `layout` claims files, and reads them as blocks of text with a payload. The
    text feeds the vocabulary, the checks and other tasks. The payload is for `encode`.
    """

    layout: ClassVar[str] = ""  # of its sources. Checkpoints hold its hash, so never rename one
    aligned: ClassVar[bool] = False  # whether files that share a stem are read as pairs
    parallel: ClassVar[bool] = False  # whether the task cannot train without sentence pairs
    # Whether a row's sides are fields, such as a text and its label, and not languages.
    has_fields: ClassVar[bool] = False
    longest_line: ClassVar[int] = LONGEST_LINE  # of `generate --input`

    def __init__(self, options: TrainOptions | None = None) -> None:
        """`options` are those of the run, if there is one."""

    # Finding

    def claim(self, path: Path, language: str, options: ReadOptions) -> Claim:
        return Claim.NONE

    def source(self, path: Path, language: str, options: ReadOptions) -> Source:
        """For a file that it has claimed."""
        raise NotImplementedError

    def arrange(self, sources: list[Source]) -> list[Source]:
        """The last word on all the sources that have been found."""
        return sources

    def options_from_files(self, find: Callable[[], list[Source]]) -> dict[str, Any]:
        """Options of a new run that the training files decide before there is a vocabulary."""
        return {}

    def sample(self) -> dict[str, str]:
        """For a run without --train: the content of each file, by LANG=NAME."""
        files: dict[str, str] = registry.hook("sample")()
        return files

    # Reading

    def digest(self, source: Source) -> list[object]:
        """Whatever changes its rows, beside the files' content and the `ReadOptions`."""
        return []

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        """The part of `source` that starts with this file."""
        raise NotImplementedError

    def count_rows(self, block: Block) -> int:
        """For the size of the held-out slice. Rows with one key are one."""
        return len(set(block.keys)) or len(block)

    def distill(self, source: Source, block: Block, write: Callable[..., Any]) -> Block:
        """For --teacher: with the targets that `write` gives for its prompts."""
        return block

    # Encoding

    def encode(
        self, source: Source, blocks: Iterable[tuple[str, Block]], tokenizer: Tokenizer, to: Path
    ) -> None:
        """Write the payloads into a cache folder. Each block comes with its split's name."""
        raise NotImplementedError

    def load(self, source: Source, sides: Sequence[Side], folder: Path, split: str) -> Any:
        """What `Corpus.encoded` gives for that split; None if it has no rows."""
        raise NotImplementedError

    def size(self, source: Source, side: Side, encoded: Any) -> tuple[str, float]:
        """For the run's header: a unit, and how many of it a side has."""
        unit = "passages" if source.options.lines == "document" else "lines"
        return unit, int((side.lengths > 0).sum())


class ParallelText(DataFormat):
    """Sentence pairs, in tables or in line-aligned files."""

    aligned = parallel = True
