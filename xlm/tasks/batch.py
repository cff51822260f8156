"""The data classes that a task exchanges with the trainer and with `generate`."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Generator, Tensor

from xlm.data.iterators import Batches

NO_TARGET = -100  # as torch's cross-entropy ignores it
_LONGEST_EXAMPLE = 200  # characters, so that a sample fits the log


@dataclass(frozen=True)
class Batch:
    """One transformer call's arguments and targets. Every tensor's first axis is rows."""

    name: str  # OBJECTIVE/LANG, as in masked/en
    tokens: Tensor  # [rows, time]
    targets: Tensor  # [rows, time]; -100 where there is nothing to predict
    prefix: Tensor | None = None  # [rows]; length of the bidirectional prefix. None is causal
    positions: Tensor | None = None
    segments: Tensor | None = None
    label_smoothing: float = 0.0
    parts: Tensor | None = None  # [rows, time]; packed texts: attention stays within each part
    divisible: bool = True  # into micro-batches; false if the loss compares rows
    added: Tensor | None = None  # [rows, time, n]; tokens whose embeddings are added, or -1
    adapter: str = ""  # which one to run, if the task has several
    rows_at_once: int | None = None  # for `Task.hidden`, if a batch that is not divisible is large
    rdrop_weight: float = 0.0  # above 0, each row is read twice, and the two predictions must agree

    def split(self, rows: int | None) -> list[Self]:
        """Split into micro-batches of at most `rows` rows."""
        if rows is None or rows >= len(self.tokens) or not self.divisible:
            return [self]
        micro_batches = []
        for start in range(0, len(self.tokens), rows):
            slices: dict[str, Any] = {}
            for name, value in vars(self).items():
                if isinstance(value, Tensor):
                    slices[name] = value[start : start + rows]
            micro_batches.append(dataclasses.replace(self, **slices))
        return micro_batches

    def twice(self) -> Self:
        """Return the rows, and then the same rows again."""
        doubled: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                doubled[name] = torch.cat([value, value])
        return dataclasses.replace(self, **doubled)


@dataclass(frozen=True)
class Feed:
    """A source of batches, like a data loader, for one language or one language pair."""

    languages: tuple[str, ...]
    batches: Batches[Tensor] | Batches[tuple[Tensor, ...]]
    summary: str = ""  # for the run's header
    dropped: Counter[str] = field(default_factory=Counter)
    bytes_per_token: float | None = None
    samples: Sequence["Example"] = ()  # sample prompts, if a row's ids do not make one
    synthetic: bool = False  # whether --synthetic-share bounds its updates
    build: Callable[[Sequence[Tensor]], list[Batch]] | None = None  # in place of `Task.batches`
    # It changes the sides before the task sees them, using only the generator for randomness.
    augment: Callable[[Sequence[Tensor], Generator], tuple[Tensor, ...]] | None = None

    @property
    def name(self) -> str:
        return "-".join(self.languages)

    def sides(self, index: int) -> tuple[Tensor, ...]:
        """Return a batch's padded ids: one tensor for plain text, two for sentence pairs."""
        batch = self.batches.batch(index)
        return batch if isinstance(batch, tuple) else (batch,)


@dataclass(frozen=True)
class Request:
    """A prompt, with a seed of its own so that its samples do not depend on its batch."""

    text: str
    seed: int


@dataclass(frozen=True)
class Output:
    """One answer to a request."""

    text: str
    details: dict[str, Any] = field(default_factory=dict)  # the rest of a jsonl row
    kind: str = "text"  # the key of `text` in that row

    def row(self) -> dict[str, Any]:
        return {self.kind: self.text, **self.details}


@dataclass(frozen=True)
class Example:
    """A prompt made of validation text, to show how a run is doing."""

    prompt: str
    expected: str
    to: str | None = None
    template: str | None = None


def example_line(window: str) -> str:
    """Return the longest line that starts within a window of text, or else its first."""
    first, *others = window.split("\n")
    line = max(others, key=len, default="").strip() or first.strip()
    return line[:_LONGEST_EXAMPLE]
