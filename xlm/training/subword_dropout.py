"""--subword-dropout: splitting cached tokens at random, in the manner of BPE-dropout.

A token falls into two pieces of the vocabulary that spell it, and those may fall apart in turn.
It works on ids, so the text is tokenized only once.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.errors import OptionError
from xlm.tasks.batch import NO_TARGET
from xlm.text.splitters import SPACE_MARK
from xlm.text.tokenizer import Tokenizer


class SubwordDropout:
    def __init__(self, tokenizer: Tokenizer, rate: float, marks_tokens: bool = False) -> None:
        """With `marks_tokens`, a word's first token bears its tag, and so is never a bare space."""
        if tokenizer.splitter.kind != "sentencepiece":
            raise OptionError("--subword-dropout needs a bpe or unigram vocabulary of xlm's own.")
        self._rate, self._pad_id = rate, tokenizer.pad_id
        special = {*tokenizer.controls.values(), *tokenizer.splitter.byte_ids}
        ids = {token: i for i, token in enumerate(tokenizer.tokens) if i not in special}
        ids.pop(SPACE_MARK if marks_tokens else "", None)
        halves = [
            [(ids[t[:n]], ids[t[n:]]) for n in range(1, len(t)) if t[:n] in ids and t[n:] in ids]
            for t in (token * (i not in special) for i, token in enumerate(tokenizer.tokens))
        ]
        self._counts = torch.tensor(list(map(len, halves)))  # [vocabulary]
        self._starts = self._counts.cumsum(0) - self._counts
        self._halves = torch.tensor([pair for some in halves for pair in some], dtype=torch.long)

    def _split(self, ids: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the new ids, and for each the index of the one in `ids` that it is part of."""
        origins, is_new = torch.arange(len(ids)), torch.ones_like(ids, dtype=torch.bool)
        while True:
            draws, picks = torch.rand(2, len(ids), generator=rng, dtype=torch.float64)
            if not (falls := is_new & (draws < self._rate) & (self._counts[ids] > 0)).any():
                return ids, origins
            chosen = self._starts[ids] + (picks * self._counts[ids]).long()
            ids, origins, is_new = (x.repeat_interleave(1 + falls) for x in (ids, origins, falls))
            ids[is_new] = self._halves[chosen[falls]].flatten()

    def with_targets(self, sides: Sequence[Tensor], rng: torch.Generator) -> tuple[Tensor, ...]:
        """Split tokens [rows, time] anew. Each one's target goes to its first piece."""
        real = sides[0] != self._pad_id
        ids, origins = self._split(sides[0][real], rng)
        is_first = origins.diff(prepend=origins.new_tensor([-1])) > 0
        targets = sides[1][real][origins].where(is_first, NO_TARGET)
        sizes = real.nonzero()[origins, 0].bincount(minlength=len(real)).tolist()
        return tuple(pad_sequence([*x.split(sizes)], True, self._pad_id) for x in (ids, targets))

    def __call__(self, side: Tensor, longest: int, is_stream: bool, rng: torch.Generator) -> Tensor:
        """Split `side` [rows, time] anew. A stream's window keeps its width, and loses its end.

        Any other row stays as it was if it would grow past `longest`.
        """
        real = side != self._pad_id
        ids, origins = self._split(side[real], rng)
        split = ids.split(real.nonzero()[origins, 0].bincount(minlength=len(side)).tolist())
        kept = [
            new[: side.size(1)] if is_stream else new if len(new) <= longest else old[is_real]
            for new, old, is_real in zip(split, side, real, strict=True)
        ]
        return pad_sequence(kept, batch_first=True, padding_value=self._pad_id)
