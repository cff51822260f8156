"""--count-init: embeddings that start from the text's bigram counts.

Counting takes under a second and shows which tokens have similar neighbours, for which gradient
descent needs hundreds of updates. The vectors are a truncated SVD of the counts' square roots,
after Stratos, Collins and Hsu (2015).
"""

import dataclasses
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.data.iterators import Ids
from xlm.nn.transformer import Transformer
from xlm.training.loader import Data

_MOST_TOKENS = 4_000_000  # are counted
_CONTEXTS = 1000  # the commonest tokens; rarer neighbours add more noise than they tell
_HALF_RANDOM = 10  # a token seen this often keeps half of its random variance
# The usual rate would soon erase the vectors. A causal model lowers it. The others enlarge them,
# since embeddings that stay small are drowned by the blocks' outputs, which makes worse taggers.
_GAIN = 3


def with_default(data: Data) -> Data:
    """Turn --count-init on in the kind of run that it is tuned for, unless the user has chosen."""
    options, (language, *others) = data.options, data.train.languages
    suits = options.task in ("causal", "masked") and not others
    suits &= options.architecture == "llama" and options.optimizer == "muon"
    suits &= not options.embed_path and len(data.train.stream(language)) <= _MOST_TOKENS
    chosen = suits if options.count_init is None else options.count_init
    return dataclasses.replace(data, options=dataclasses.replace(options, count_init=chosen))


def _vectors(tokens: Ids, counts: Tensor, width: int) -> Tensor:
    """Return [vocabulary, width] with mean 0 and variance 1, or zeros where nothing is known."""
    size, contexts = len(counts), counts.topk(min(_CONTEXTS, len(counts))).indices
    column = torch.full([size], -1).scatter_(0, contexts, torch.arange(len(contexts)))
    bigrams = np.unique(tokens[:-1] * size + tokens[1:], return_counts=True)
    pairs, times = map(torch.from_numpy, bigrams)
    matrix, sides = torch.zeros(size, 2 * len(contexts)), (pairs // size, pairs % size)
    for side, (own, other) in enumerate((sides, sides[::-1])):
        kept, values = column[other] >= 0, times.sqrt() * counts[other] ** -0.25
        matrix[own[kept], 2 * column[other[kept]] + side] = values[kept]
    _, strengths, axes = torch.svd_lowrank(matrix, min(width + 8, *matrix.shape))
    strengths, axes = strengths[1 : width + 1], axes[:, 1 : width + 1]  # the first is frequency
    # A rotation spreads the strong axes over all dimensions. This one also cancels their signs.
    left, _, right = torch.linalg.svd(axes.T @ torch.randn(len(axes), width), full_matrices=False)
    vectors = matrix @ (axes * strengths.clamp(min=1e-3).rsqrt() @ left @ right)
    return F.normalize(vectors - vectors.mean(1, keepdim=True)) * math.sqrt(width)


@torch.no_grad()
def embed_counts(transformer: Transformer, data: Data) -> None:
    """Replace the random part of a new model's embeddings, and start it as the unigram model."""
    weight, std = transformer.embedding.weight, transformer.config.embed_std
    corpus, most = data.train, _MOST_TOKENS // len(data.train.languages)
    tokens = np.concatenate([corpus.stream(name).head(most) for name in corpus.languages])
    counts = torch.from_numpy(np.bincount(tokens, minlength=len(weight))).float()
    vectors = _vectors(tokens, counts, weight.size(1))
    share = (counts / (counts + _HALF_RANDOM) * vectors.any(1))[:, None]
    weight.copy_(std + share.sqrt() * std * vectors + (1 - share).sqrt() * (weight - std))
    # The final norm turns the shared direction into `signs` / √2, so this acts as an output bias.
    head, signs, prior = transformer.output_weight, transformer.norm.weight, counts.log1p()
    head += (math.sqrt(2) * (prior - prior.mean()) - head @ signs)[:, None] * signs / len(signs)
    if data.options.task != "causal":
        weight *= _GAIN
        signs.div_(_GAIN if head is weight else 1)  # the logits stay as they were
