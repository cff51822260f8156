"""The likeliest names that a fixed number of masks stand for."""

import math

from torch import Tensor

from xlm.inference.filling import Candidate
from xlm.text.tokenizer import Tokenizer

_BEAM = 32


def rank_names(logits: Tensor, tokenizer: Tokenizer, count: int) -> list[Candidate]:
    """From `logits` [masks, vocabulary]. A name ends at <eos>, or with the last mask."""
    scores, width = logits.float().log_softmax(1).cpu(), max(_BEAM, count)
    ends = scores[:, tokenizer.eos_id].tolist()
    scores[:, [i for i in tokenizer.controls.values() if i < scores.size(1)]] = -math.inf
    best = scores.topk(min(width, scores.size(1)))
    finished: list[tuple[float, list[int]]] = []
    going: list[tuple[float, list[int]]] = [(0.0, [])]
    for end, gains, tokens in zip(ends, best.values.tolist(), best.indices.tolist(), strict=True):
        finished += [(score + end, ids) for score, ids in going]
        steps = [(gain, i) for gain, i in zip(gains, tokens, strict=True) if gain > -math.inf]
        longer = ((score + gain, [*ids, i]) for score, ids in going for gain, i in steps)
        going = sorted(longer, reverse=True)[:width]
    names: dict[str, float] = {}
    for score, ids in sorted(finished + going, reverse=True):
        name = " ".join(tokenizer.decode(ids).replace("\ufffd", "").split())
        if name and min(name) >= " ":  # bytes can spell control characters
            names.setdefault(name, math.exp(score))
    return [Candidate(name, probability) for name, probability in names.items()]
