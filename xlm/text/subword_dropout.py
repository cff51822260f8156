"""--subword-dropout: splitting cached tokens at random, in the manner of BPE-dropout.

A token falls into two pieces of the vocabulary that spell it, and those may fall apart in turn.
It works on ids, so the text is tokenized only once.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.errors import OptionError
from xlm.text.tokenizer import Tokenizer


class SubwordDropout:
    def __init__(self, tokenizer: Tokenizer, rate: float) -> None:
        if tokenizer.splitter.kind != "sentencepiece":
            raise OptionError("--subword-dropout needs a bpe or unigram vocabulary of xlm's own.")
        self._rate, self._pad_id = rate, tokenizer.pad_id
        special = {*tokenizer.controls.values(), *tokenizer.splitter.byte_ids}
        ids = {token: i for i, token in enumerate(tokenizer.tokens) if i not in special}
        halves = [
            [(ids[t[:n]], ids[t[n:]]) for n in range(1, len(t)) if t[:n] in ids and t[n:] in ids]
            for t in (token * (i not in special) for i, token in enumerate(tokenizer.tokens))
        ]
        self._counts = torch.tensor(list(map(len, halves)))  # [vocabulary]
        self._starts = self._counts.cumsum(0) - self._counts
        self._halves = torch.tensor([pair for some in halves for pair in some], dtype=torch.long)

    def __call__(self, side: Tensor, longest: int, is_stream: bool, rng: torch.Generator) -> Tensor:
        """Split `side` [rows, time] anew. A stream's window keeps its width, and loses its end.

        Any other row stays as it was if it would grow past `longest`.
        """
        real = side != self._pad_id
        ids, rows = side[real], real.nonzero()[:, 0]
        is_new = torch.ones_like(ids, dtype=torch.bool)
        while True:
            draws, picks = torch.rand(2, len(ids), generator=rng, dtype=torch.float64)
            if not (falls := is_new & (draws < self._rate) & (self._counts[ids] > 0)).any():
                break
            chosen = self._starts[ids] + (picks * self._counts[ids]).long()
            ids, rows, is_new = (each.repeat_interleave(1 + falls) for each in (ids, rows, falls))
            ids[is_new] = self._halves[chosen[falls]].flatten()
        split = ids.split(rows.bincount(minlength=len(side)).tolist())
        kept = [
            new[: side.size(1)] if is_stream else new if len(new) <= longest else old[is_real]
            for new, old, is_real in zip(split, side, real, strict=True)
        ]
        return pad_sequence(kept, batch_first=True, padding_value=self._pad_id)
