"""Keeping weights as they are: the embeddings and the lowest layers, or an adapter's base."""

from torch import Tensor

from xlm.errors import OptionError
from xlm.nn.transformer import VOCABULARY_WEIGHTS
from xlm.tasks.network import Network


def freeze(network: Network, inherited_rows: int) -> list[str]:
    """Say what is frozen. Tokens after the `inherited_rows` are new, and must still be learnt."""
    options, transformer = network.options, network.transformer
    if options.freezes_base:
        transformer.requires_grad_(False).adapters.requires_grad_(True)
        trained = sum(p.numel() for p in network.parameters() if p.requires_grad)
        share = trained / sum(p.numel() for p in network.parameters())
        return [f"the base is frozen: {trained:,} parameters learn ({share:.1%})"]
    if not options.freeze:
        return []
    transformer.blocks[: options.frozen_layers].requires_grad_(False)
    parts = [f"the lowest {options.frozen_layers} layer(s)"] if options.frozen_layers else []

    if "embeddings" in options.freeze:
        new = transformer.config.vocab_size - inherited_rows
        parts.insert(0, "the embeddings" + (f" of all but {new:,} new tokens" if new else ""))
        for name, weight in transformer.named_parameters():
            if (name in VOCABULARY_WEIGHTS and not new) or _is_in_embeddings(name, network):
                weight.requires_grad_(False)
    if not any(weight.requires_grad for weight in network.parameters()):
        raise OptionError("--freeze leaves nothing to train. Freeze fewer layers.")
    return [f"frozen: {' and '.join(parts) or 'nothing'}"]


def partly_frozen(network: Network) -> list[Tensor]:
    """The weights whose inherited rows must stay as they are, while the others learn."""
    if "embeddings" not in network.options.freeze:
        return []
    named = network.transformer.named_parameters()
    return [weight for name, weight in named if name in VOCABULARY_WEIGHTS and weight.requires_grad]


def _is_in_embeddings(name: str, network: Network) -> bool:
    """Language embeddings are not: a language may be new."""
    return {
        "position_embedding": True,
        "segment_embedding": not network.options.lang_embed,
        "norm": network.transformer.config.switches.post_norm,
    }.get(name.partition(".")[0], False)
