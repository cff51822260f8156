"""Filling each <mask> of a text with its likeliest tokens, all masks in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from xlm.decoding.prompts import Prompt, in_batches, prompt_inputs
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
    """Encode `text`, with each <mask> in it as the mask token."""
    *before_masks, after_last_mask = text.split(MASK)
    ids: list[int] = []
    for part in before_masks:
        if not isinstance(tokenizer.splitter, Characters):
            part = part.removesuffix(" ")  # A word's first subword includes its space.
        ids += tokenizer.encode(part, continued=continued)
        ids.append(tokenizer.mask_id)
        continued = True
    return ids + tokenizer.encode(after_last_mask, continued=continued)


def rank_masks(
    transformer: Transformer,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    count: int,
    batch_size: int,
) -> list[list[Ranking]]:
    """Return the `count` likeliest non-special tokens at each mask of each prompt."""
    special_ids = set(tokenizer.controls.values())
    count = min(count, len(tokenizer) - len(special_ids))

    def rank_batch(batch: list[Prompt]) -> list[list[Ranking]]:
        inputs = prompt_inputs(batch, transformer.device)
        lengths = torch.tensor([len(prompt.ids) for prompt in batch])
        is_mask = inputs.tokens == tokenizer.mask_id
        hidden = transformer(**vars(inputs), prefix=lengths, select=is_mask)
        probs = transformer.logits(hidden).softmax(-1)  # [masks, vocabulary]
        # An adapter's special tokens may have no logits.
        probs[:, [i for i in special_ids if i < probs.size(1)]] = -1
        best_probs, best_ids = probs.topk(count)

        rankings: list[list[Ranking]] = [[] for _ in batch]
        rows = is_mask.nonzero()[:, 0].tolist()
        for row, ids, id_probs in zip(rows, best_ids.tolist(), best_probs.tolist(), strict=True):
            rankings[row].append(list(zip(ids, id_probs, strict=True)))
        return rankings

    return in_batches(prompts, batch_size, rank_batch)


def fill_text(tokenizer: Tokenizer, text: str, rankings: Sequence[Ranking]) -> Filled:
    """Put the best candidates into `text`, leaving all else as the user wrote it."""
    filled, *after_masks = text.split(MASK)
    all_candidates = []
    for ranking, following_text in zip(rankings, after_masks, strict=True):
        candidates = tuple(Candidate(tokenizer.decode([i]), prob) for i, prob in ranking)
        all_candidates.append(candidates)

        word = candidates[0].token
        if not isinstance(tokenizer.splitter, Characters):
            word = word.lstrip(" ")
        best_id, _ = ranking[0]
        if tokenizer.starts_word(best_id) and filled and not filled[-1].isspace():
            filled += " "
        filled += word + following_text
    return Filled(filled, tuple(all_candidates))
