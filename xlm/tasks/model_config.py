"""From a run's options to the config of its transformer."""

import dataclasses

from xlm.config import TrainOptions
from xlm.nn.transformer import ARCHITECTURES, TransformerConfig

# Learned positions cannot be added later, so a new model has at least as many as BERT.
MIN_POSITIONS = 512
MOST_CONTROLS = 4  # special tokens around and between the two sides of a pair


def transformer_config(
    options: TrainOptions,
    vocab_size: int,
    languages: int,
    trained: TransformerConfig | None = None,
) -> TransformerConfig:
    """Return the config that the options describe, or adapt that of a `trained` model."""
    config = trained or _new_config(options)
    base_vocab_size = vocab_size
    if trained and options.freezes_base:
        # A frozen vocabulary cannot grow, so the tokens that a task adds are its adapter's.
        base_vocab_size = trained.vocab_size
    return dataclasses.replace(
        config,
        vocab_size=base_vocab_size,
        layers=options.layers,
        local_layers=tuple(layer for layer in config.local_layers if layer < options.layers),
        adapters=tuple(options.adapters.items()),
        adapter_rows=vocab_size - base_vocab_size,
        segments=languages if options.lang_embed else config.segments,
        dropout=options.dropout,
        attention_dropout=options.attention_dropout,
        activation_dropout=options.activation_dropout,
    )


def _new_config(options: TrainOptions) -> TransformerConfig:
    switches = ARCHITECTURES[options.architecture]
    intermediate_size = options.hidden_dim
    if switches.is_gated:
        # A gated layer's three matrices at 2/3 width cost what two do. Matmuls favour eights.
        intermediate_size = 8 * max(1, round(options.hidden_dim / 12))
    positions = 0
    if switches.positions == "learned":
        longest_text = max(options.bptt_len, options.src_maxlen + options.tgt_maxlen)
        positions = max(MIN_POSITIONS, longest_text + MOST_CONTROLS)
    return TransformerConfig(
        vocab_size=0,
        embed_dim=options.embed_dim,
        intermediate_size=intermediate_size,
        layers=options.layers,
        heads=options.heads,
        segments=2 if options.architecture == "bert" else 0,  # BERT's token types
        tied_embed=options.tied_embed,
        norm_eps=1e-12 if switches.post_norm else 1e-5,  # as in BERT, and in GPT-2 and Llama
        architecture=options.architecture,
        positions=positions,
    )
