"""Greedy decoding and sampling. Each row draws its own lots, so batching changes nothing."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from xlm.inference.decoder import Decoder, Hypothesis, Prompt, Search, best_tokens
from xlm.nn.transformer import Transformer


def choose(log_probs: Tensor, uniform: Tensor, search: Search) -> Tensor:
    """A token for each row, by inverting its cumulative distribution at `uniform` [rows]."""
    if search.temperature == 0:
        return best_tokens(log_probs, 1)[1][:, 0]
    ids = None
    if search.top_k or search.top_p < 1:
        log_probs, ids = best_tokens(log_probs, search.top_k or log_probs.size(-1))
    probs = (log_probs.double() / search.temperature).softmax(-1)
    if search.top_p < 1:
        probs = probs * (probs.cumsum(-1) - probs < search.top_p)
    cumulative = probs.cumsum(-1)
    picks = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return (picks if ids is None else ids.gather(1, picks))[:, 0]


def sample(transformer: Transformer, prompts: Sequence[Prompt], search: Search) -> list[Hypothesis]:
    decoder = Decoder(transformer, prompts, search)
    device = transformer.device
    exact = torch.device("cpu") if device.type == "mps" else device  # which has no float64
    rngs = [random.Random(prompt.seed) for prompt in prompts]
    written: list[list[int]] = [[] for _ in prompts]
    totals = [0.0] * len(prompts)
    active = list(range(len(prompts)))
    while True:
        log_probs = decoder.log_probs()[:, 0]
        draws = [rngs[index].random() for index in active]
        uniform = torch.tensor(draws, dtype=torch.float64, device=exact)
        tokens = choose(log_probs.to(exact), uniform, search).to(device)
        scores = log_probs.gather(1, tokens[:, None])[:, 0].tolist()
        going_on = []
        for row, (index, token) in enumerate(zip(active, tokens.tolist(), strict=True)):
            totals[index] += scores[row]
            if token != search.eos_id or not decoder.may_end:
                written[index].append(token)
                if len(written[index]) < prompts[index].max_new:
                    going_on.append(row)
        if not going_on:
            return [Hypothesis(ids, total) for ids, total in zip(written, totals, strict=True)]
        if len(going_on) < len(active):
            decoder.keep(going_on)
            tokens, active = tokens[going_on], [active[row] for row in going_on]
        decoder.advance(tokens[:, None])
