"""What the reader dropped or assumed, kept with the cache so that every run can say it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

_EXAMPLES = 3


@dataclass
class Findings:
    """Files are named by their index in the source, since the cache outlives their paths."""

    dropped: dict[str, int] = field(default_factory=dict)  # reason: rows
    examples: dict[str, list[tuple[int, int, str]]] = field(default_factory=dict)
    notes: list[tuple[int, str]] = field(default_factory=list)

    def drop(self, reason: str, rows: int = 1) -> None:
        if rows:
            self.dropped[reason] = self.dropped.get(reason, 0) + rows

    def drop_row(self, reason: str, file: int, line: int, text: str) -> None:
        self.drop(reason)
        shown = self.examples.setdefault(reason, [])
        if len(shown) < _EXAMPLES:
            shown.append((file, line, text if len(text) <= 80 else text[:79] + "…"))

    def describe(self, name: str, paths: Sequence[Path]) -> list[str]:
        lines = [f"{paths[file]}: {note}" for file, note in self.notes]
        for reason, rows in self.dropped.items():
            lines.append(f"{name}: dropped {rows:,} ({reason})")
            for file, line, text in self.examples.get(reason, []):
                lines.append(f"  {paths[file]}, line {line}: {text!r}")
        return lines
