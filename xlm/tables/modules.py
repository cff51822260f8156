"""The modules that the table task adds: vertical attention, pooling and a cell recovery head."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlm.nn.attention import attention_mask
from xlm.nn.ops import mean_where, to_device
from xlm.nn.transformer import Block, Context, TransformerConfig, make_norm
from xlm.tables.batches import TableBatch
from xlm.tasks.base import Task
from xlm.tasks.batch import Batch


class AcrossRows(nn.Module):
    """TaBERT's vertical attention: transformer blocks, without positions, over a column's rows."""

    def __init__(self, config: TransformerConfig, layers: int) -> None:
        super().__init__()
        # Only a pre-norm block can be initialized as the identity, preserving pretrained states.
        if config.switches.post_norm:
            config = dataclasses.replace(config, architecture="gpt2")
        blocks = [Block(config, layer) for layer in range(layers)]
        self.blocks = nn.ModuleList(blocks)
        for block in blocks:
            attention, feed_forward = block.attention.output, block.feed_forward.down
            for weight in (*attention.parameters(), *feed_forward.parameters()):
                nn.init.zeros_(weight)

    def forward(self, x: Tensor, heights: Tensor) -> Tensor:
        """`x` is [vectors, rows, dim]; the rows past `heights` [vectors] are padding."""
        mask = attention_mask(heights, None, None, x.size(1), x, by_spans=False)
        context = Context(None, mask, None)
        for block in self.blocks:
            x = block(x, context)
        return x


class CellHead(nn.Module):
    """Cell value recovery: maps a cell vector [n, dim] and a position [n] to a token's state."""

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


def _take(vectors: Tensor, indices: Tensor) -> Tensor:
    """Select rows of `vectors` [n, dim]. Indices are computed on the CPU, to avoid a GPU sync."""
    taken = vectors.index_select(0, to_device(indices.flatten(), vectors.device))
    return taken.view(*indices.shape, vectors.size(1))


class Pooled:
    """Encodes a batch and pools its states. The methods select vectors by boolean masks."""

    def __init__(self, task: Task, across_rows: AcrossRows | None, batch: TableBatch) -> None:
        assert batch.prefix is not None
        self._has_row = has_row = batch.prefix > 0
        self._spans, self._context = batch.spans, batch.targets.size(1)
        segments, added = (x if x is None else x[has_row] for x in (batch.segments, batch.added))
        tokens, lengths = batch.tokens[has_row], batch.prefix[has_row]
        rows = Batch(batch.name, tokens, tokens, lengths, segments=segments, added=added)
        self._states = states = task.hidden(rows)

        starts, ends = to_device(batch.spans[has_row], states.device)[..., None].unbind(2)
        steps = torch.arange(states.size(1), device=states.device)
        inside = ((steps >= starts) & (steps < ends)).to(states.dtype)
        means = inside @ states / (ends - starts).clamp(min=1)  # [rows, context + columns, dim]

        # A padding row points at its table's last row, and is left out of attention and means.
        self._rows = has_row.flatten().cumsum(0).view_as(has_row) - 1
        is_vector = batch.spans[:, 0, :, 1] > batch.spans[:, 0, :, 0]
        self._numbers = is_vector.flatten().cumsum(0).view_as(is_vector) - 1
        tables, places = is_vector.nonzero(as_tuple=True)
        by_row = _take(means.flatten(0, 1), self._rows[tables] * means.size(1) + places[:, None])
        by_row = by_row.to(states.dtype)
        self._cells = across_rows(by_row, has_row.sum(1)[tables]) if across_rows else by_row
        self._vectors = self._row_mean(self._cells, tables)
        self._residual = self._vectors - self._row_mean(by_row, tables)

    def _row_mean(self, states: Tensor, tables: Tensor) -> Tensor:
        return mean_where(states, to_device(self._has_row[tables], states.device))

    def tokens(self, chosen: Tensor) -> Tensor:
        """Return the vectors of the `chosen` [tables, context] context tokens."""
        return _take(self._vectors, self._numbers[:, : self._context][chosen])

    def columns(self, chosen: Tensor) -> Tensor:
        """Return the vectors of the `chosen` [tables, columns] columns."""
        return _take(self._vectors, self._numbers[:, self._context :][chosen])

    def headers(self, chosen: Tensor) -> Tensor:
        """Return the states at masked names and types, plus their column's vertical residual.

        That residual starts at zero, so a pretrained LM head first sees the states that it knows.
        """
        tables, columns, slots = chosen.nonzero(as_tuple=True)
        places, is_type = self._context + columns, slots == chosen.size(2) - 1
        steps = self._spans[tables, :, places, 0] + (slots + is_type)[:, None]  # past a bar
        own = _take(self._states.flatten(0, 1), self._rows[tables] * self._states.size(1) + steps)
        return self._row_mean(own, tables) + _take(self._residual, self._numbers[tables, places])

    def cells(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cell vector and the position in the cell of each `chosen` value token."""
        tables, rows, columns, positions = chosen.nonzero(as_tuple=True)
        numbers = self._numbers[tables, self._context + columns] * self._cells.size(1) + rows
        return _take(self._cells.flatten(0, 1), numbers), to_device(positions, self._cells.device)
