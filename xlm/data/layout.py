"""How a file is to be read. Sniffing returns this, the reader follows it, a checkpoint stores it.

A field that is added or renamed here needs a step in xlm/upgrade.py.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Dialect:
    """How lines are split into cells."""

    delimiter: str = "\t"
    quoted: bool = False  # whether quotation marks are CSV's syntax, and not part of the text


@dataclass(frozen=True)
class FileLayout:
    """All that was guessed about one file. Plain text needs only the first three fields."""

    encoding: str = "utf-8"
    newline: str = "\n"
    converter: str = ""  # for a publisher's format, its key in `converters.CONVERTERS`

    # JSON Lines
    is_json: bool = False
    fields: tuple[str, ...] = ()  # the names of those that are read, in the order of the sides
    numbers_as_text: bool = False  # a label may be a number, but a sentence may not

    # Delimited tables
    dialect: Dialect = Dialect()
    header: tuple[str, ...] = ()
    header_line: int = 0  # the data begins below it. Without a header, it is the last title's
    columns: tuple[int, ...] = ()  # the indices of those that are read, in the order of the sides
    width: int = 0  # the cells of a regular row
    filled_width: int = 0  # those, less the blank ones at its end
    used_width: int = 0  # text beyond this many cells has spilt over from a cell with a delimiter
    labels: tuple[str, ...] = ()  # those that were seen, which tell a further label from spilt text

    # What only one data format needs, as values that JSON can hold.
    extras: Mapping[str, Any] = field(default_factory=dict)
    # What to tell the user about the guesses.
    notes: tuple[str, ...] = ()

    @property
    def column_names(self) -> list[str]:
        """The names of the columns that are read, or "" for one that has none."""
        if self.fields:
            return list(self.fields)
        # R leaves the name of its row numbers out of the header.
        unnamed = [""] if self.header and len(self.header) == self.width - 1 else []
        names = dict(enumerate([*unnamed, *self.header]))
        return [names.get(column, "") for column in self.columns]

    def with_notes(self, notes: Iterable[str]) -> "FileLayout":
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def without_notes(self) -> "FileLayout":
        return dataclasses.replace(self, notes=())

    def to_state(self) -> dict[str, Any]:
        """Return plain dicts and lists, which `torch.load` accepts with `weights_only`."""
        state = dataclasses.asdict(self)
        for name, value in state.items():
            if isinstance(value, tuple):
                state[name] = list(value)
        return state

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "FileLayout":
        values = dict(state)
        values["dialect"] = Dialect(**state["dialect"])
        for name, value in state.items():
            if isinstance(value, list):
                values[name] = tuple(value)
        return cls(**values)


@dataclass(frozen=True)
class StoredFile:
    """How a run has read one file, so that it reads it alike when it is resumed."""

    languages: tuple[str, ...]  # of its source
    kind: str  # of its source
    layout: FileLayout

    @property
    def text_names(self) -> list[str]:
        """The names of its columns of text. Each has a language, which a label has not."""
        return self.layout.column_names[: len(self.languages)]

    def to_state(self) -> dict[str, Any]:
        return {
            "languages": list(self.languages),
            "kind": self.kind,
            # Notes quote the text, and a checkpoint may be passed on without it.
            "layout": self.layout.without_notes().to_state(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "StoredFile":
        return cls(tuple(state["languages"]), state["kind"], FileLayout.from_state(state["layout"]))
