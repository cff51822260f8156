"""--count-init: embeddings that start from the text's bigram counts.

Counting takes under a second and shows which tokens have similar neighbours, for which gradient
descent needs hundreds of updates. The vectors are a truncated SVD of the counts' square roots,
after Stratos, Collins and Hsu (2015).
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.config import TrainOptions
from xlm.data.dataset import Corpus
from xlm.data.iterators import Ids
from xlm.nn.transformer import Transformer
from xlm.training.auto import rules_of

MOST_TOKENS = 4_000_000  # are counted, to bound the time and the memory
_CONTEXTS = 1000  # the commonest tokens; rarer neighbours add more noise than they tell
_HALF_RANDOM = 10  # a token seen this often keeps half of its random variance
_SPARE_AXES = 8  # a randomized SVD finds its last axes better with a few more to work on
# Embeddings that stay small are drowned by the blocks' outputs, which makes worse taggers. So
# unless their learning rate is lowered, they are enlarged by this much.
_GAIN = 3


def is_suited(options: TrainOptions, corpus: Corpus) -> bool:
    """Whether this is the kind of run that --count-init is tuned for, and so its default."""
    rules = rules_of(options)
    if not (rules and rules.count_init and options.allows_count_init):
        return False
    if options.optimizer != "muon" or options.embed_path or len(corpus.languages) > 1:
        return False
    return len(corpus.stream(corpus.languages[0])) <= MOST_TOKENS


def has_slow_embeddings(options: TrainOptions) -> bool:
    """Whether the run keeps its counted embeddings by a lower learning rate."""
    rules = rules_of(options)
    return options.count_init and rules is not None and rules.slow_counted_embeddings


@torch.no_grad()
def embed_counts(transformer: Transformer, corpus: Corpus, options: TrainOptions) -> None:
    """Replace the random part of a new model's embeddings, and start it as the unigram model."""
    embeddings = transformer.embedding.weight  # [vocabulary, width]
    per_language = MOST_TOKENS // len(corpus.languages)
    tokens = np.concatenate([corpus.stream(name).head(per_language) for name in corpus.languages])
    counts = torch.from_numpy(np.bincount(tokens, minlength=len(embeddings))).float()
    vectors = _principal_vectors(_neighbour_counts(tokens, counts), embeddings.size(1))

    # Initial embeddings are `std` in every dimension, the shared direction, plus noise.
    std = transformer.config.embed_std
    noise = embeddings - std
    trust = (counts / (counts + _HALF_RANDOM) * vectors.any(1))[:, None]
    embeddings.copy_(std + trust.sqrt() * std * vectors + (1 - trust).sqrt() * noise)

    # The final norm turns the shared direction into `signs` / √2, so an output vector's component
    # along `signs` acts as a bias. It is set to the token's log-frequency.
    head = transformer.output_weight
    signs = transformer.norm.weight
    prior = counts.log1p()
    wanted_bias = math.sqrt(2) * (prior - prior.mean())
    head += (wanted_bias - head @ signs)[:, None] * signs / len(signs)

    if not has_slow_embeddings(options):
        embeddings *= _GAIN
        if head is embeddings:  # so that the logits stay as they were
            signs.div_(_GAIN)


def _neighbour_counts(tokens: Ids, counts: Tensor) -> Tensor:
    """Return [vocabulary, 2 * contexts]: how often each context follows or precedes a token."""
    size = len(counts)
    contexts = counts.topk(min(_CONTEXTS, size)).indices
    column = torch.full([size], -1)  # of each token as a context; -1 if it is none
    column[contexts] = torch.arange(len(contexts))

    # A bigram is counted as one number, first * size + second.
    codes, occurrences = np.unique(tokens[:-1] * size + tokens[1:], return_counts=True)
    first = torch.from_numpy(codes // size)
    second = torch.from_numpy(codes % size)
    matrix = torch.zeros(size, 2 * len(contexts))
    for side, (token, context) in enumerate([(first, second), (second, first)]):
        # The roots even out the variance of the counts, and the weight of common contexts.
        values = torch.from_numpy(occurrences).sqrt() * counts[context] ** -0.25
        kept = column[context] >= 0
        matrix[token[kept], 2 * column[context[kept]] + side] = values[kept]
    return matrix


def _principal_vectors(matrix: Tensor, width: int) -> Tensor:
    """Return [vocabulary, width] with mean 0 and variance 1, or zeros where nothing is known."""
    _, strengths, axes = torch.svd_lowrank(matrix, min(width + _SPARE_AXES, *matrix.shape))
    # The first axis only tells how frequent a token is.
    strengths = strengths[1 : width + 1]
    axes = axes[:, 1 : width + 1]
    # A rotation spreads the strong axes over all dimensions. This one also cancels their signs,
    # which differ between processors.
    left, _, right = torch.linalg.svd(axes.T @ torch.randn(len(axes), width), full_matrices=False)
    vectors = matrix @ (axes * strengths.clamp(min=1e-3).rsqrt() @ left @ right)
    return F.normalize(vectors - vectors.mean(1, keepdim=True)) * math.sqrt(width)
