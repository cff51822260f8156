"""What a model knows of its languages: their names, their pairs and their token counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xlm.data.language_names import UNDETERMINED
from xlm.errors import OptionError


@dataclass(frozen=True)
class Languages:
    names: tuple[str, ...] = (UNDETERMINED,)  # in the order of the language embeddings
    pairs: tuple[tuple[str, str], ...] = ()
    counts: Tensor | None = None  # [languages, vocabulary], in the training text

    def find(self, written: str, flag: str) -> str:
        name = written.replace("-", "_")
        if name not in self.names:
            raise OptionError(f"{flag} {written}: this model knows {', '.join(self.names)}.")
        return name

    def guess(self, ids: Sequence[int], among: Sequence[str] = ()) -> str:
        """The language in whose training text these tokens are likeliest."""
        among = among or self.names
        if self.counts is None or len(among) == 1:
            return among[0]
        counts = self.counts[[self.names.index(name) for name in among]]
        shares = counts[:, list(ids)] / counts.sum(1, keepdim=True).clamp(min=1)
        return among[int(torch.log(shares + 1e-7).sum(1).argmax())]

    def to_state(self) -> dict[str, Any]:
        return {"names": list(self.names), "pairs": [*map(list, self.pairs)], "counts": self.counts}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Languages":
        counts = None if state["counts"] is None else state["counts"].clone()  # off the file
        return cls(tuple(state["names"]), tuple((a, b) for a, b in state["pairs"]), counts)
