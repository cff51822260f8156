"""Filling each <mask> of a text with its likeliest tokens, all masks in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from xlm.decoding.prompts import Prompt, in_batches, prompt_tensors
from xlm.nn.transformer import Transformer
from xlm.text.splitters import Characters
from xlm.text.tokenizer import MASK, Tokenizer

Ranking = list[tuple[int, float]]  # ids and probabilities, best first


@dataclass(frozen=True)
class Candidate:
    token: str
    probability: float


@dataclass(frozen=True)
class Filled:
    """A text with each <mask> replaced by its best candidate, and the candidates of each."""

    text: str
    candidates: tuple[tuple[Candidate, ...], ...]


def encode_masked(tokenizer: Tokenizer, text: str, continued: bool = False) -> list[int]:
    *leading, last = text.split(MASK)
    ids: list[int] = []
    for part in leading:
        if not isinstance(tokenizer.splitter, Characters):
            part = part.removesuffix(" ")  # a word's first subword includes its space
        ids += [*tokenizer.encode(part, continued=continued or bool(ids)), tokenizer.mask_id]
    return ids + tokenizer.encode(last, continued=continued or bool(ids))


def rank_masks(
    transformer: Transformer,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    count: int,
    batch_size: int,
) -> list[list[Ranking]]:
    """Return the `count` likeliest non-special tokens at each mask of each prompt."""
    special = {*tokenizer.controls.values()}
    count = min(count, len(tokenizer) - len(special))

    def run(batch: list[Prompt]) -> list[list[Ranking]]:
        tokens, positions, segments = prompt_tensors(batch, transformer.device)
        lengths = torch.tensor([len(prompt.ids) for prompt in batch])
        masks = tokens == tokenizer.mask_id
        hidden = transformer(
            tokens, prefix=lengths, positions=positions, segments=segments, select=masks
        )
        probs = transformer.logits(hidden).softmax(-1)
        probs[:, [i for i in special if i < probs.size(1)]] = -1  # adapter tokens lack logits
        probs, ids = probs.topk(count)
        rankings = (
            list(zip(row_ids, row_probs, strict=True))
            for row_ids, row_probs in zip(ids.tolist(), probs.tolist(), strict=True)
        )
        return [[next(rankings) for _ in range(total)] for total in masks.sum(1).tolist()]

    return in_batches(prompts, batch_size, run)


def fill_text(tokenizer: Tokenizer, text: str, rankings: Sequence[Ranking]) -> Filled:
    """Put the best candidates into `text`, leaving all else as the user wrote it."""
    candidates = tuple(
        tuple(Candidate(tokenizer.decode([i]), probability) for i, probability in ranking)
        for ranking in rankings
    )
    filled, *rest = text.split(MASK)
    for ranking, (best, *_), after in zip(rankings, candidates, rest, strict=True):
        word = best.token if isinstance(tokenizer.splitter, Characters) else best.token.lstrip(" ")
        needs_space = tokenizer.starts_word(ranking[0][0]) and filled[-1:].strip()
        filled += (" " if needs_space else "") + word + after
    return Filled(filled, candidates)
