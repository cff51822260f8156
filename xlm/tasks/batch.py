"""What passes between a task and the trainer, and between a task and `generate`."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor

from xlm.data.iterators import Batches

NO_TARGET = -100


@dataclass(frozen=True)
class Batch:
    """One transformer call's arguments and targets. Every tensor's first axis is rows."""

    name: str  # OBJECTIVE/LANG, as in masked/en
    tokens: Tensor  # [rows, time]
    targets: Tensor  # [rows, time]; -100 where there is nothing to predict
    prefix: Tensor | None = None  # [rows]; this many tokens attend both ways. None is causal
    positions: Tensor | None = None
    segments: Tensor | None = None
    label_smoothing: float = 0.0
    parts: Tensor | None = None  # [rows, time]; a token sees only its own part
    divisible: bool = True  # false if the loss compares rows
    added: Tensor | None = None  # [rows, time, n]; tokens whose embeddings are added, or -1

    def split(self, rows: int | None) -> list[Self]:
        """Micro-batches of at most `rows` rows."""
        if rows is None or rows >= len(self.tokens) or not self.divisible:
            return [self]
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        parts: list[dict[str, Any]] = [
            {name: tensor[start : start + rows] for name, tensor in tensors.items()}
            for start in range(0, len(self.tokens), rows)
        ]
        return [dataclasses.replace(self, **part) for part in parts]


@dataclass(frozen=True)
class Feed:
    """One language's or one language pair's batches."""

    languages: tuple[str, ...]
    batches: Batches[Tensor] | Batches[tuple[Tensor, ...]]
    summary: str = ""  # for the run's header
    dropped: Counter[str] = field(default_factory=Counter)
    bytes_per_token: float | None = None
    samples: Sequence["Example"] = ()  # where the ids of a row do not make a prompt

    @property
    def name(self) -> str:
        return "-".join(self.languages)

    def sides(self, index: int) -> tuple[Tensor, ...]:
        batch = self.batches.batch(index)
        return batch if isinstance(batch, tuple) else (batch,)


@dataclass(frozen=True)
class Request:
    text: str
    seed: int


@dataclass(frozen=True)
class Output:
    text: str
    details: dict[str, Any] = field(default_factory=dict)  # the rest of a jsonl row
    kind: str = "text"  # what that row calls `text`


@dataclass(frozen=True)
class Example:
    """A prompt made of validation text, to show how a run is doing."""

    prompt: str
    expected: str
    to: str | None = None
    template: str | None = None
