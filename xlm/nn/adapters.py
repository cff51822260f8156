"""Adapters: a small trained layer after each block of a frozen model, and rows for new tokens."""

from torch import Tensor, nn

from xlm.nn.ops import Embedding, LayerNorm


class Adapter(nn.Module):
    def __init__(self, embed_dim: int, width: int, *, layers: int, new_tokens: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Bottleneck(embed_dim, width) for _ in range(layers))
        # The embeddings of the tokens that follow the base's vocabulary.
        self.rows = Embedding(new_tokens, embed_dim) if new_tokens else None

    def embed(self, tokens: Tensor, base: nn.Embedding) -> Tensor:
        """Look `tokens` up in the `base` embeddings or, past their end, in the adapter's."""
        if self.rows is None:
            vectors: Tensor = base(tokens)
            return vectors
        size = len(base.weight)
        base_vectors: Tensor = base(tokens.clamp(max=size - 1))
        new_vectors = self.rows((tokens - size).clamp(min=0))
        return base_vectors.where(tokens[..., None] < size, new_vectors)


class Bottleneck(nn.Module):
    """An adapter's layer after one block. It starts as the identity."""

    def __init__(self, embed_dim: int, width: int) -> None:
        super().__init__()
        self.norm = LayerNorm(embed_dim)
        self.down = nn.Linear(embed_dim, width)
        self.up = nn.Linear(width, embed_dim)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.up(self.down(self.norm(x)).relu())
        return x + change
