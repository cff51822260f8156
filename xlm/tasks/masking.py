"""BERT's masking, shared by the masked and the translation model."""

import torch
from torch import Tensor

from xlm.tasks.batch import NO_TARGET
from xlm.text.tokenizer import Tokenizer

VALIDATION_RATE = 0.15


class Masker:
    """Of the chosen tokens 80% become <mask>, 10% a random token and 10% stay."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._mask_id = tokenizer.mask_id
        self._is_ordinary = torch.ones(len(tokenizer), dtype=torch.bool)
        self._is_ordinary[list(tokenizer.controls.values())] = False
        self._ordinary = self._is_ordinary.nonzero()[:, 0]

    def __call__(
        self,
        tokens: Tensor,
        rate: float,
        rng: torch.Generator | None,
        weights: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The inputs and the targets. Control tokens are never chosen, and never put in.

        With `weights` [vocabulary], tokens are drawn in proportion to them, without replacement.
        """
        eligible = self._is_ordinary[tokens]
        lots, fates = torch.rand(2, *tokens.shape, generator=rng)
        lots = lots.masked_fill(~eligible, 1)
        if weights is not None:  # exponential waiting times, as ranks among the eligible
            waits = -(-lots).log1p() / weights[tokens]
            lots = waits.flatten().argsort().argsort().view_as(tokens) / eligible.sum()
        # The lowest lot is always drawn, so that even a batch of one word has a target.
        chosen = eligible & ((lots < rate) | (lots == lots.min()))
        random = self._ordinary[torch.randint(len(self._ordinary), tokens.shape, generator=rng)]
        replaced = torch.where(fates < 0.8, self._mask_id, torch.where(fates < 0.9, random, tokens))
        return torch.where(chosen, replaced, tokens), torch.where(chosen, tokens, NO_TARGET)
