"""--init: a new run's vocabulary and weights, from those of a trained model."""

import logging
from collections.abc import Sequence

from xlm.checkpoint import Checkpoint
from xlm.config import TrainOptions
from xlm.data.cache import Cache
from xlm.data.encoded import encode_source
from xlm.data.sources import Source
from xlm.data.vocabulary import balanced_sample
from xlm.nn.rows import resized, respelt
from xlm.nn.transformer import VOCABULARY_WEIGHTS
from xlm.tasks.base import transformer_config
from xlm.tasks.network import Network
from xlm.text.reshaping import Reshaped, extended, trimmed
from xlm.text.tokenizer import Tokenizer
from xlm.training.data import Data, find_data, held_out, prepare_data

log = logging.getLogger(__name__)

_SAMPLE_CHARACTERS = 5_000_000


def inherit(init: Checkpoint, options: TrainOptions) -> tuple[Data, Network, int, list[str]]:
    """The data, the model, how many of its first tokens are old ones, and what the header says."""
    sources, notes = find_data(options), [f"weights and vocabulary start from {init.path}"]
    reshaped = _reshape(init.tokenizer, options, *sources, notes)
    known = init.languages.names if options.lang_embed else ()  # they keep their embeddings
    data = prepare_data(options, *sources, reshaped.tokenizer, known, init.options)
    options = data.options
    config = transformer_config(
        options, len(data.tokenizer), len(data.languages.names), init.config
    )
    network = Network(
        options, config, data.tokenizer, data.languages, blank=True, imported=init.imported
    )
    with init.unpacking():
        given = init.state["weights"]
        # A task that is new to the model, or has new labels, keeps its own first parameters.
        own = given if options.labels == init.options.labels else {}
        weights = {
            name: own.get(name, first) if name.startswith("tasks.") else given[name]
            for name, first in network.weights().items()
        }
        for name in weights.keys() & {f"transformer.{name}" for name in VOCABULARY_WEIGHTS}:
            weights[name] = respelt(weights[name], reshaped.spellings, config.vocab_size)
        if (name := "transformer.segment_embedding.weight") in weights:
            weights[name] = resized(weights[name], config.segments)
        network.load_weights(weights)
    # The tokens that importing appends are untrained, and all tasks but the causal one use some.
    uses_appended = any(task.exports_as != "causal" for task in network.by_name.values())
    is_fresh = init.languages.counts is None
    old = set((init.tokenizer.splitter if is_fresh and uses_appended else init.tokenizer).tokens)
    rows = next((i for i, t in enumerate(data.tokenizer.tokens) if t not in old), config.vocab_size)
    return data, network, rows, notes


def _reshape(
    tokenizer: Tokenizer,
    options: TrainOptions,
    train: Sequence[Source],
    valid: Sequence[Source],
    notes: list[str],
) -> Reshaped:
    """By the training text alone, so that validation shows what other text will meet."""
    reshaped, cache = Reshaped.of(tokenizer), Cache(options.cache_dir)
    if options.extend_vocab:
        log.info("Learning new tokens")
        held = held_out(train, valid, cache)
        sample = balanced_sample(train, held, options.lang_alpha, _SAMPLE_CHARACTERS)
        reshaped = extended(tokenizer, sample, options.extend_vocab)
        notes.append(f"--extend-vocab added {len(reshaped.tokenizer) - len(tokenizer):,} tokens")
    if options.trim_vocab:
        held, before = held_out(train, valid, cache), reshaped.tokenizer
        encoded = [encode_source(source, before, held, cache) for source in train]
        used = {i for e in encoded for side in e.sides for i in side.counts.nonzero()[0].tolist()}
        reshaped = trimmed(reshaped, used)
        notes.append(f"--trim-vocab left {len(reshaped.tokenizer):,} of {len(before):,} tokens")
    return reshaped
