"""A transformer's shape. Each architecture is one row of switches on the same code."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Architecture:
    norm: Literal["rms", "layer"]
    post_norm: bool  # after each sub-layer and the embeddings, not before each and the head
    positions: Literal["rotary", "learned"]
    activation: Literal["swiglu", "gelu", "gelu-tanh"]
    bias: bool
    head: Literal["plain", "biased", "dense"]  # dense is a layer and a norm before a biased head


ARCHITECTURES = {
    "llama": Architecture("rms", False, "rotary", "swiglu", False, "plain"),
    "gpt2": Architecture("layer", False, "learned", "gelu-tanh", True, "plain"),
    "bert": Architecture("layer", True, "learned", "gelu", True, "dense"),
    "xlm": Architecture("layer", True, "learned", "gelu", True, "biased"),
}


@dataclass(frozen=True)
class TransformerConfig:
    vocab_size: int
    embed_dim: int
    gated_dim: int  # the feed-forward layer's width, also where it has no gate
    layers: int
    heads: int
    segments: int = 0  # rows of the additive table of languages or token types; 0 is no table
    tied_embed: bool = True
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    rotary_base: float = 10_000.0
    norm_eps: float = 1e-5
    architecture: str = "llama"
    positions: int = 0  # how many learned positions there are; rotary ones have no limit
    adapters: tuple[tuple[str, int], ...] = ()  # names and widths
    adapter_rows: int = 0  # tokens after `vocab_size`, which each adapter embeds itself
    adapter_writes: bool = False  # whether those have logits too
    # Only imported models set the rest.
    first_position: int = 0  # RoBERTa's table starts with rows that are no positions
    context: int = 0  # the longest sequence of its pretraining
    shared_heads: int = 0  # heads of keys and values, if the queries share fewer
    projection_bias: bool = False  # on queries, keys and values alone, as in Qwen2
    # Llama 3's: the factor, the turns at which it fades in and out, and the length turned over.
    rotary_stretch: tuple[float, float, float, int] | None = None

    @property
    def switches(self) -> Architecture:
        return ARCHITECTURES[self.architecture]

    @property
    def head_dim(self) -> int:
        return self.embed_dim // self.heads

    @property
    def is_fused(self) -> bool:
        """Whether the block is the default one, which has the fast paths."""
        return self.architecture == "llama" and not (self.shared_heads or self.projection_bias)

    @property
    def embed_std(self) -> float:
        """Gives a tied head first logits of deviation near 1, at any width."""
        return float(0.1 * (128 / self.embed_dim) ** 0.5)
