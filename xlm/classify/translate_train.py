"""--translate-train: labelled rows in the model's other languages, by its lexicons."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.lexicon.lexicon import Lexicon
from xlm.text.tokenizer import Tokenizer


class TranslateTrain:
    def __init__(self, lexicons: Sequence[Lexicon], tokenizer: Tokenizer, share: float) -> None:
        """`share` of the rows are translated word for word, each by one of the `lexicons`."""
        self._lexicons = lexicons
        self._tokenizer = tokenizer
        self._share = share

    def __call__(self, sides: Sequence[Tensor], rng: torch.Generator) -> tuple[Tensor, ...]:
        """`sides` are the texts' padded ids, and then the labels."""
        *texts, targets = sides
        is_translated = torch.rand(len(targets), generator=rng) < self._share
        picks = torch.randint(len(self._lexicons), [len(targets)], generator=rng).tolist()
        pad_id = self._tokenizer.pad_id
        new_sides = []
        for side in texts:
            rows = [row[row != pad_id] for row in side]
            for number in is_translated.nonzero()[:, 0].tolist():
                rows[number] = self._translated(rows[number], self._lexicons[picks[number]])
            new_sides.append(pad_sequence(rows, batch_first=True, padding_value=pad_id))
        return *new_sides, targets

    def _translated(self, ids: Tensor, lexicon: Lexicon) -> Tensor:
        (text,) = self._tokenizer.decode_rows([ids.tolist()])
        return torch.tensor(self._tokenizer.encode(lexicon.word_for_word(text)), dtype=torch.long)
