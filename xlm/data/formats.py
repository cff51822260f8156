"""A source of data, and the format by which a task's own data gets from files into a `Corpus`."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from xlm.config import TrainOptions
from xlm.data.blocks import Block, Findings
from xlm.data.cache import Cache
from xlm.data.code_pages import require_right_code_page
from xlm.data.columns import ColumnChoice
from xlm.data.files import LONGEST_LINE
from xlm.data.layout import FileLayout, StoredFile
from xlm.data.sniff import sniff_text
from xlm.data.sniff_table import is_table, sniff_table
from xlm.sample import sample_files
from xlm.text.tokenizer import Tokenizer
from xlm.textfile import content_digest

if TYPE_CHECKING:  # commands that only read files start without torch
    from xlm.data.arrays import Side

# The kinds of source that every task reads. Checkpoints hash these names.
TEXT = "text"
TABLE = "table"
ALIGNED = "aligned"


@dataclass(frozen=True)
class ReadOptions:
    """What the user said about reading files."""

    lines: str = "sentences"
    columns: tuple[str, ...] = ()
    encoding: str | None = None
    # For a resumed run: how it has read its files, by the digest of their content.
    stored_files: Mapping[str, Sequence[StoredFile]] = field(
        default_factory=dict, compare=False, repr=False
    )
    # For a resumed run: the digests of the sources that it was trained and validated on.
    trained_digests: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    @property
    def column_names(self) -> list[str]:
        """--columns takes `a b` and `a,b` alike."""
        names: list[str] = []
        for written in self.columns:
            names += [name.strip() for name in written.split(",")]
        return names

    def is_table(self, path: Path) -> bool:
        is_document = self.lines == "document"
        return is_table(
            path, self.encoding, has_columns=bool(self.columns), is_document=is_document
        )

    def stored_readings(self, path: Path, kinds: Sequence[str]) -> list[StoredFile]:
        """Return each way in which a resumed run has read this content as one of `kinds`."""
        if not self.stored_files:
            return []
        readings = self.stored_files.get(content_digest(path), ())
        return [stored for stored in readings if stored.kind in kinds]


class Claim(IntEnum):
    """How sure a data format is that a file is its own. The highest claim gets the file."""

    NONE = 0
    BY_NAME = 1
    BY_SHAPE = 2
    BY_CONTENT = 3


class DataFormat:
    """The base class of data formats. By itself it means plain text, one stream per language.

    A subclass with a `layout` claims files and reads them as blocks of text plus a payload, such
    as labels. The text feeds the tokenizer, the checks and other tasks; `encode` gets the payload.
    """

    # The format's name, and so the `kind` of its sources. Checkpoints hash it: never rename one.
    layout: ClassVar[str] = ""
    aligned: ClassVar[bool] = False  # whether files that share a stem are read as pairs
    parallel: ClassVar[bool] = False  # whether the task cannot train without sentence pairs
    # Whether a row's sides are fields, such as a text and its label, and not languages.
    has_fields: ClassVar[bool] = False
    marks_tokens: ClassVar[bool] = False  # whether a feed's second side has the first's targets
    labels_rows: ClassVar[bool] = False  # whether a feed's last side has each row's label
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
        pairs = []
        for source in sources:
            for first, second in source.parallel_sides:
                pairs.append((source.languages[first], source.languages[second]))
        return pairs

    def reads(self, source: Source) -> bool:
        """Return whether a task with this format trains on `source`."""
        if source.kind == self.layout:
            return True
        if self.parallel:
            return bool(source.parallel_sides)
        # Every source has text, which is all that a format without a name needs.
        return not self.layout

    def sample(self) -> dict[str, str]:
        """Return the sample data for a run without --train: file contents, by LANG=NAME."""
        return sample_files()

    # Reading

    def sniff(self, source: Source, path: Path) -> FileLayout:
        """Guess all that `read` needs to know about a file. Checkpoints store the result."""
        options = source.options
        if source.kind == TABLE:
            choice = ColumnChoice(source.languages, options.column_names)
            return sniff_table(path, options.encoding, choice)
        return sniff_text(path, options.encoding)

    def digest(self, source: Source) -> list[object]:
        """Return what else the cache key needs, beside file contents and `ReadOptions`."""
        return []

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        """Yield the blocks of the part that starts at path number `file`, by its `file_layout`."""
        raise NotImplementedError

    def edit(self, source: Source, block: Block, findings: Findings) -> Block:
        """Return a block that was just read, as every reader of `source` is to see it."""
        return block

    def count_rows(self, block: Block) -> int:
        """Count rows, to size the validation split. Rows that share a key count once."""
        if block.keys:
            return len(set(block.keys))
        return len(block)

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

    aligned = True
    parallel = True


@dataclass(frozen=True)
class Source:
    """Files that are read as one dataset, whose rows have a side (a text) for each language."""

    languages: tuple[str, ...]
    kind: str  # TEXT, TABLE, ALIGNED, or the name of its `format`
    parts: tuple[tuple[Path, ...], ...]  # read in turn; an aligned part has a file for each side
    options: ReadOptions
    format: DataFormat = field(default=DataFormat(), compare=False)
    role: str = ""  # marks an aid to training, such as a dictionary, of which nothing is held out
    pairs: Source | None = None  # the parallel text that a format makes its rows from, if any

    @cached_property
    def paths(self) -> list[Path]:
        return list(itertools.chain.from_iterable(self.parts))

    @property
    def name(self) -> str:
        """Its first few files, for messages."""
        first_part = self.parts[0]
        name = ",".join(str(path) for path in first_part[:3])
        if len(first_part) > 3:
            name += ",…"
        if len(self.parts) > 1:
            name += f" and {len(self.parts) - 1} more"
        return name

    @property
    def parallel_sides(self) -> list[tuple[int, int]]:
        """The index pairs of the sides that are translations of each other."""
        sides = range(len(set(self.languages)))
        return list(itertools.combinations(sides, 2))

    @property
    def is_resumed(self) -> bool:
        """Whether the run was already using this very data, which it is then not asked about."""
        return bool(self.options.trained_digests) and self.digest in self.options.trained_digests

    def text_key(self, side: int) -> object:
        """Return a key that deduplicates sides, as when one file is aligned with several."""
        files = tuple(part[side % len(part)] for part in self.parts)
        # Fields share their language and their file, so only their place tells them apart.
        place = side if self.format.has_fields else 0
        return self.languages[side], files, place

    def file_layout(self, file: int) -> FileLayout:
        """Return how path number `file` is read: as a resumed run has read it, or by a guess."""
        if file not in self._file_layouts:
            self._file_layouts[file] = self._stored_layout(file) or self._guess_layout(file)
        return self._file_layouts[file]

    def _guess_layout(self, file: int) -> FileLayout:
        path = self.paths[file]
        layout = self.format.sniff(self, path)
        # A format's own digest may need this very layout, so any resumed run counts for those.
        is_resumed = bool(self.options.trained_digests) if self.format.layout else self.is_resumed
        if not self.options.encoding and not is_resumed:
            languages = self.languages
            if self.kind == ALIGNED:
                languages = (languages[file % len(languages)],)
            require_right_code_page(path, layout, languages)
        return layout

    def load_file_layouts(self, cache: Cache) -> None:
        """Take the guesses from the cache, which saves a new run a pass over a known corpus."""
        # A format's own guesses may depend on more than is in this key.
        if self.format.layout or self.options.stored_files or self.is_resumed:
            return
        key = [self.digest, [path.name for path in self.paths]]
        for file, state in enumerate(cache.json("layouts", key, self._layout_states)):
            self._file_layouts[file] = FileLayout.from_state(state)

    def _layout_states(self) -> list[dict[str, Any]]:
        return [self.file_layout(file).to_state() for file in range(len(self.paths))]

    @cached_property
    def _file_layouts(self) -> dict[int, FileLayout]:
        """Those that were asked for so far. Guessing takes a pass over the file."""
        return {}

    def _stored_layout(self, file: int) -> FileLayout | None:
        if not self.options.stored_files:
            return None
        for stored in self.options.stored_files.get(self.content_digests[file], ()):
            # One table may be read twice, with other columns for other languages.
            if stored.languages == self.languages and stored.kind == self.kind:
                return stored.layout
        return None

    @cached_property
    def content_digests(self) -> list[str]:
        return [content_digest(path) for path in self.paths]

    @cached_property
    def digest(self) -> str:
        """A hash of the contents and read options, but not the paths. Checkpoints store it."""
        options = [self.options.lines, self.options.columns, self.options.encoding]
        described: list[object] = [self.languages, self.kind, self.content_digests, options]
        if self.role:
            described.append(self.role)
        described += self.format.digest(self)
        return _hash(described)

    @cached_property
    def cache_key(self) -> str:
        """A hash of all that decides the rows: the digest, and how each file is read."""
        layouts = [self.file_layout(file).without_notes() for file in range(len(self.paths))]
        return _hash([self.digest, [layout.to_state() for layout in layouts]])


def stored_files_state(sources: Iterable[Source]) -> dict[str, list[dict[str, Any]]]:
    """Describe how each file is read, for a checkpoint. It goes by content, as files may move."""
    state: dict[str, list[dict[str, Any]]] = {}
    for source in sources:
        for file, content in enumerate(source.content_digests):
            reading = StoredFile(source.languages, source.kind, source.file_layout(file)).to_state()
            readings = state.setdefault(content, [])
            if reading not in readings:
                readings.append(reading)
    return state


def stored_files_from(state: Mapping[str, Any]) -> dict[str, list[StoredFile]]:
    """Return `ReadOptions.stored_files`, given what `stored_files_state` returned."""
    stored_files = {}
    for content, readings in state.items():
        stored_files[content] = [StoredFile.from_state(reading) for reading in readings]
    return stored_files


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
