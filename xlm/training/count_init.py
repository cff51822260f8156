"""--count-init: embeddings that start from the text's counts.

Counting takes under a second and shows which tokens have similar neighbours, for which gradient
descent needs hundreds of updates. The vectors are a truncated SVD of the counts' square roots,
after Stratos, Collins and Hsu (2015).

Masking teaches little of what a text is about, which a classifier needs most. So --topic-share adds
latent semantic analysis: an SVD of which tokens each line has. A pair counts as one line, which
puts a word near its translations (Littman, Dumais and Landauer, 1998).

A translator's first need is to know which words translate which, and aligning has counted that. So
--link-weight adds to a token's vector those of its translations. The heads that start out copying
the source (`nn/init.py`) then start out translating it, word for word.
"""

import itertools
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.config import TrainOptions
from xlm.data.dataset import Corpus
from xlm.data.iterators import Ids, Spans
from xlm.lexicon.learning import WordLinks
from xlm.nn.init import scale_copying
from xlm.nn.transformer import Transformer
from xlm.tasks.pair_lengths import ANY_LENGTH
from xlm.training.auto import rules_of

MOST_TOKENS = 4_000_000  # are counted, to bound the time and the memory
_CONTEXTS = 1000  # the commonest tokens; rarer neighbours add more noise than they tell
_HALF_RANDOM = 10  # a token seen this often keeps half of its random variance
_LONGEST_LINE = 512  # tokens; a longer one, such as a whole document, is counted in pieces
_SPARE_AXES = 8  # a randomized SVD finds its last axes better with a few more to work on
# Embeddings that stay small are drowned by the blocks' outputs, which makes worse taggers. So
# unless their learning rate is lowered, they are enlarged by this much.
_GAIN = 3
_LINKED_GAIN = 8  # These know more, so that updates should move them less.


def is_suited(options: TrainOptions, corpus: Corpus) -> bool:
    """Whether this is the kind of run that --count-init is tuned for, and so its default."""
    rules = rules_of(options)
    if not (rules and rules.count_init and options.allows_count_init):
        return False
    if options.optimizer != "muon" or options.embed_path:
        return False
    if len(corpus.languages) > 1 and not rules.topic_share:
        return False
    return sum(len(corpus.stream(language)) for language in corpus.languages) <= MOST_TOKENS


def has_slow_embeddings(options: TrainOptions) -> bool:
    """Whether the run keeps its counted embeddings by a lower learning rate."""
    rules = rules_of(options)
    return options.count_init and rules is not None and rules.slow_counted_embeddings


@torch.no_grad()
def embed_counts(
    transformer: Transformer, corpus: Corpus, options: TrainOptions, links: WordLinks
) -> None:
    """Replace the random part of a new model's embeddings, and start it as the unigram model."""
    embeddings = transformer.embedding.weight  # [vocabulary, width]
    per_language = MOST_TOKENS // len(corpus.languages)
    tokens = np.concatenate([corpus.stream(name).head(per_language) for name in corpus.languages])
    counts = torch.from_numpy(np.bincount(tokens, minlength=len(embeddings))).float()
    vectors = _principal_vectors(_neighbour_counts(tokens, counts), embeddings.size(1))
    if options.topic_share:
        topics = _topic_vectors(_line_counts(corpus, len(embeddings)), embeddings.size(1))
        vectors = (1 - options.topic_share) ** 0.5 * vectors + options.topic_share**0.5 * topics

    # Initial embeddings are `std` in every dimension, the shared direction, plus noise.
    std = transformer.config.embed_std
    noise = embeddings / std - 1
    trust = (counts / (counts + _HALF_RANDOM) * vectors.any(1))[:, None]
    vectors = trust.sqrt() * vectors + (1 - trust).sqrt() * noise
    if links:
        vectors = _standardized(vectors + options.link_weight * _translated(vectors, links))
    embeddings.copy_(std + std * vectors)

    # The final norm turns the shared direction into `signs` / √2, so an output vector's component
    # along `signs` acts as a bias. It is set to the token's log-frequency.
    head = transformer.output_weight
    signs = transformer.norm.weight
    prior = counts.log1p()
    wanted_bias = math.sqrt(2) * (prior - prior.mean())
    head += (wanted_bias - head @ signs)[:, None] * signs / len(signs)

    if not has_slow_embeddings(options):
        gain = _LINKED_GAIN if links else _GAIN
        embeddings *= gain
        if head is embeddings:  # so that the logits stay as they were
            signs.div_(gain)
        if links:
            scale_copying(transformer.blocks, gain)


def _translated(vectors: Tensor, links: WordLinks) -> Tensor:
    """Return the mean vector of each token's translations, or less of it if they are doubtful."""
    tokens = []
    others = []
    counts = []
    for (word, translation), count in links.items():
        for token, other in itertools.product(word, translation):
            tokens += [token, other]
            others += [other, token]
            counts += [count / (len(word) * len(translation))] * 2
    size = len(vectors)
    indices = torch.tensor([tokens, others])
    matrix = torch.sparse_coo_tensor(indices, counts, (size, size), check_invariants=True)
    totals = matrix @ torch.ones(size, 1)
    return matrix @ vectors / (totals + 1)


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
    scaled = axes * strengths.clamp(min=1e-3).rsqrt()
    return _standardized(matrix @ (scaled @ _rotation(axes, width)))


def _line_counts(corpus: Corpus, size: int) -> Any:
    """Return a sparse matrix [lines, vocabulary]. Each sentence pair is a further line."""
    from scipy import sparse  # slow to import, and only some runs need it

    def counts_of(lines: Spans, count: int) -> Any:
        lengths = lines.lengths[:count].astype(np.int64)
        rows = np.repeat(np.arange(count), lengths)  # of each token
        offsets = np.arange(len(rows)) - (np.cumsum(lengths) - lengths)[rows]
        tokens = lines.stream.read(lines.starts[rows] + offsets, np.ones_like(rows), pad_id=0)
        entries = (np.ones(len(rows)), (rows, tokens.numpy()[:, 0]))
        return sparse.csr_matrix(entries, shape=(count, size))

    matrices = []
    for language in corpus.languages:
        lines = corpus.sentences(language).cut(_LONGEST_LINE)
        count = _lines_within(lines.lengths, MOST_TOKENS // len(corpus.languages))
        if count:
            matrices.append(counts_of(lines, count))
    for pair in corpus.language_pairs:
        pairs = corpus.pairs(*pair, ANY_LENGTH)
        lengths = pairs.first.lengths + pairs.second.lengths
        count = _lines_within(lengths, MOST_TOKENS // len(corpus.language_pairs))
        if count:
            matrices.append(counts_of(pairs.first, count) + counts_of(pairs.second, count))
    return sparse.vstack(matrices, format="csr")


def _lines_within(lengths: Ids, tokens: int) -> int:
    """Return how many lines begin within the first `tokens`."""
    return int(np.count_nonzero(np.cumsum(lengths) - lengths < tokens))


def _topic_vectors(counts: Any, width: int) -> Tensor:
    """Return [vocabulary, width], as `_principal_vectors` does, from counts [lines, vocabulary]."""
    from scipy import sparse
    from sklearn.feature_extraction.text import TfidfTransformer
    from sklearn.utils.extmath import randomized_svd

    matrix = TfidfTransformer(sublinear_tf=True).fit_transform(counts)
    # TF-IDF makes all lines equally long, but one of more words tells more.
    matrix = sparse.diags(np.diff(matrix.indptr) ** 0.5) @ matrix
    seed = int(torch.randint(2**31, ()))
    _, strengths, axes = randomized_svd(matrix, 1 + width // 2, random_state=seed)
    axes = torch.tensor(axes[1:].T, dtype=torch.float32)  # [vocabulary, topics]
    scales = torch.tensor(strengths[1:], dtype=torch.float32).sqrt()
    return _standardized(axes * scales @ _rotation(axes, width))


def _rotation(axes: Tensor, width: int) -> Tensor:
    """Return [axes, width], which spreads the strong `axes` over all dimensions.

    It also cancels their signs, which differ between processors.
    """
    left, _, right = torch.linalg.svd(axes.T @ torch.randn(len(axes), width), full_matrices=False)
    rotation: Tensor = left @ right
    return rotation


def _standardized(vectors: Tensor) -> Tensor:
    return F.normalize(vectors - vectors.mean(1, keepdim=True)) * math.sqrt(vectors.size(1))
