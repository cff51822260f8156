"""What the table task adds to a transformer: attention across rows, and a head for cells."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlm.nn.attending import sight_of
from xlm.nn.blocks import Block, Context, make_norm
from xlm.nn.config import TransformerConfig


class AcrossRows(nn.Module):
    """Ordinary blocks without positions, to which a column's rows are a sequence."""

    def __init__(self, config: TransformerConfig, layers: int) -> None:
        super().__init__()
        # Only a pre-norm block can start as the identity, and leave trained states as they are.
        if config.switches.post_norm:
            config = dataclasses.replace(config, architecture="gpt2")
        blocks = [Block(config, layer) for layer in range(layers)]
        self.blocks = nn.ModuleList(blocks)
        for linear in (module for module in self.modules() if isinstance(module, nn.Linear)):
            nn.Linear.reset_parameters(linear)
        for block in blocks:
            for weight in (
                *block.attention.output.parameters(),
                *block.feed_forward.down.parameters(),
            ):
                nn.init.zeros_(weight)

    def forward(self, x: Tensor, heights: Tensor) -> Tensor:
        """`x` is [vectors, rows, dim]; the rows past `heights` [vectors] are padding."""
        context = Context(None, sight_of(heights, None, None, x.size(1), x, by_spans=False), None)
        for block in self.blocks:
            x = block(x, context)
        return x


class CellHead(nn.Module):
    """From a cell's vector [n, dim] and a position [n], the state of the value's token there."""

    def __init__(self, config: TransformerConfig, longest: int) -> None:
        super().__init__()
        width = config.embed_dim
        self.positions = nn.Embedding(longest, width)
        self.up, self.down = nn.Linear(2 * width, width), nn.Linear(width, width)
        self.norm = make_norm(config)

    def forward(self, cells: Tensor, positions: Tensor) -> Tensor:
        joined = torch.cat([cells, self.positions(positions)], 1)
        states: Tensor = self.norm(self.down(F.gelu(self.up(joined))).to(cells.dtype))
        return states
