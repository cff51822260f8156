"""--freeze and --adapter: keeping some of a trained model's weights as they are."""

from xlm.errors import OptionError
from xlm.nn.transformer import VOCABULARY_WEIGHTS
from xlm.tasks.multitask import MultiTaskModel


def freeze(network: MultiTaskModel, inherited_rows: int) -> tuple[str, list[str]]:
    """Freeze weights. Return a note, and the names of weights frozen only in `inherited_rows`.

    The embedding rows after those belong to new tokens, which must still be trained.
    """
    options = network.options
    transformer = network.transformer
    if options.freezes_base:
        return _freeze_base(network), []

    frozen_parts = []
    partly_frozen = []
    if "embeddings" in options.freeze:
        new_tokens = transformer.config.vocab_size - inherited_rows
        for name, weight in transformer.named_parameters():
            if name in VOCABULARY_WEIGHTS and new_tokens:
                partly_frozen.append(f"transformer.{name}")
            elif name in VOCABULARY_WEIGHTS or _is_in_embeddings(name, network):
                weight.requires_grad_(False)
        but_new = f" of all but {new_tokens:,} new tokens" if new_tokens else ""
        frozen_parts.append(f"the embeddings{but_new}")
    if options.frozen_layers:
        transformer.blocks[: options.frozen_layers].requires_grad_(False)
        frozen_parts.append(f"the lowest {options.frozen_layers} layer(s)")

    if not any(weight.requires_grad for weight in network.parameters()):
        raise OptionError("--freeze leaves nothing to train. Freeze fewer layers.")
    return f"frozen: {' and '.join(frozen_parts) or 'nothing'}", partly_frozen


def _freeze_base(network: MultiTaskModel) -> str:
    network.transformer.requires_grad_(False)
    network.transformer.adapters.requires_grad_(True)
    total = sum(weight.numel() for weight in network.parameters())
    trained = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
    return f"the base is frozen: {trained:,} parameters learn ({trained / total:.1%})"


def _is_in_embeddings(name: str, network: MultiTaskModel) -> bool:
    """Whether `--freeze embeddings` covers this weight, beside the tokens' own."""
    module = name.partition(".")[0]
    if module == "segment_embedding":
        return not network.options.lang_embed  # a language may be new
    if module == "norm":
        return network.transformer.config.switches.post_norm  # there it follows the embeddings
    return module in ("position_embedding", "embedding_norm")
