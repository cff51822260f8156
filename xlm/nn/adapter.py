"""A few parameters that teach a frozen transformer one more task (Houlsby et al., 2019)."""

from torch import Tensor, nn

from xlm.nn.config import TransformerConfig
from xlm.nn.layers import LayerNorm


class Adapter(nn.Module):
    def __init__(self, config: TransformerConfig, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            _Bottleneck(config.embed_dim, width) for _ in range(config.layers)
        )
        # The embeddings of the tokens that follow the base's vocabulary.
        self.rows = (
            nn.Embedding(config.adapter_rows, config.embed_dim) if config.adapter_rows else None
        )


class _Bottleneck(nn.Module):
    """It follows a block, and starts as the identity."""

    def __init__(self, outer: int, inner: int) -> None:
        super().__init__()
        self.norm, self.down, self.up = (
            LayerNorm(outer),
            nn.Linear(outer, inner),
            nn.Linear(inner, outer),
        )
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.up(self.down(self.norm(x)).relu())
        return x + change
