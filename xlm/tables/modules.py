"""The modules that the table task adds: vertical attention, pooling and a cell recovery head."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlm.nn.attention import attention_mask
from xlm.nn.ops import mean_where, to_device
from xlm.nn.transformer import Block, Context, TransformerConfig, make_norm
from xlm.tables.layout import TableBatch


class VerticalAttention(nn.Module):
    """TaBERT's vertical attention: transformer blocks, without positions, over a column's rows."""

    def __init__(self, config: TransformerConfig, layers: int) -> None:
        super().__init__()
        # The blocks start as the identity, to preserve pretrained states. Only pre-norm ones can.
        if config.switches.post_norm:
            config = dataclasses.replace(config, architecture="gpt2")
        blocks = [Block(config, layer) for layer in range(layers)]
        self.blocks = nn.ModuleList(blocks)
        for block in blocks:
            for projection in (block.attention.output, block.feed_forward.down):
                for parameter in projection.parameters():
                    nn.init.zeros_(parameter)

    def forward(self, x: Tensor, heights: Tensor) -> Tensor:
        """`x` is [vectors, rows, dim]; the rows past `heights` [vectors] are padding."""
        mask = attention_mask(heights, None, None, x.size(1), x, by_spans=False)
        context = Context(None, mask, None)
        for block in self.blocks:
            x = block(x, context)
        return x


class CellHead(nn.Module):
    """Cell value recovery: maps a cell vector [n, dim] and a position [n] to a token's state."""

    def __init__(self, config: TransformerConfig, longest_cell: int) -> None:
        super().__init__()
        dim = config.embed_dim
        self.positions = nn.Embedding(longest_cell, dim)
        self.up = nn.Linear(2 * dim, dim)
        self.down = nn.Linear(dim, dim)
        self.norm = make_norm(config)

    def forward(self, cells: Tensor, positions: Tensor) -> Tensor:
        x = torch.cat([cells, self.positions(positions)], 1)
        x = self.down(F.gelu(self.up(x)))
        # Under autocast the linear layers lower the precision, and the norm needs it back.
        states: Tensor = self.norm(x.to(cells.dtype))
        return states


class PooledStates:
    """A batch's hidden states, pooled into one vector for each context token and each column.

    A table's context tokens and then its columns are its "slots". The methods select by boolean
    masks on the CPU, so that no index has to be read back from a GPU.
    """

    def __init__(
        self, batch: TableBatch, states: Tensor, vertical_attention: VerticalAttention | None
    ) -> None:
        """`states` are [real rows, time, dim]: all rows of all tables, other than padding."""
        assert batch.prefix is not None
        self._states = states
        self._spans = batch.spans
        self._first_column_slot = batch.targets.size(1)
        self._has_row = batch.prefix > 0  # [tables, rows]
        # A padding row gets its table's last row, and is left out of attention and means.
        self._row_index = _index_among_true(self._has_row)  # [tables, rows]

        starts, ends = batch.spans[:, 0].unbind(2)
        has_vector = ends > starts  # [tables, slots]
        self._vector_index = _index_among_true(has_vector)
        tables, slots = has_vector.nonzero(as_tuple=True)  # [vectors]

        span_means = _span_means(states, batch.spans[self._has_row])  # [real rows, slots, dim]
        by_row = _select_2d(span_means, self._row_index[tables], slots[:, None]).to(states.dtype)
        self._cells = by_row  # [vectors, rows, dim]
        if vertical_attention is not None:
            self._cells = vertical_attention(by_row, self._has_row.sum(1)[tables])
        self._vectors = self._mean_over_rows(self._cells, tables)  # [vectors, dim]
        # What vertical attention has added to each vector.
        self._residuals = self._vectors - self._mean_over_rows(by_row, tables)

    def _mean_over_rows(self, states: Tensor, tables: Tensor) -> Tensor:
        return mean_where(states, to_device(self._has_row[tables], states.device))

    def tokens(self, chosen: Tensor) -> Tensor:
        """Return the vectors of the `chosen` [tables, context] context tokens."""
        return _select(self._vectors, self._vector_index[:, : self._first_column_slot][chosen])

    def columns(self, chosen: Tensor) -> Tensor:
        """Return the vectors of the `chosen` [tables, columns] columns."""
        return _select(self._vectors, self._vector_index[:, self._first_column_slot :][chosen])

    def headers(self, chosen: Tensor) -> Tensor:
        """Return the states at the `chosen` [tables, columns, name masks + 1] masks of headers.

        Each is the mask's own state, plus what vertical attention has added to its column. That
        starts at zero, so a pretrained LM head first sees the states that it knows.
        """
        tables, columns, masks = chosen.nonzero(as_tuple=True)
        slots = self._first_column_slot + columns
        # A bar stands between the name's masks and the last mask, which is the type's.
        is_type = masks == chosen.size(2) - 1
        offsets = torch.where(is_type, masks + 1, masks)
        steps = self._spans[tables, :, slots, 0] + offsets[:, None]  # [n, rows]
        by_row = _select_2d(self._states, self._row_index[tables], steps)
        mask_states = self._mean_over_rows(by_row, tables)
        return mask_states + _select(self._residuals, self._vector_index[tables, slots])

    def cells(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cell's vector and the position in it, for each `chosen` token of a value."""
        tables, rows, columns, positions = chosen.nonzero(as_tuple=True)
        vectors = self._vector_index[tables, self._first_column_slot + columns]
        return _select_2d(self._cells, vectors, rows), to_device(positions, self._cells.device)


def _span_means(states: Tensor, spans: Tensor) -> Tensor:
    """Average `states` [rows, time, dim] over each of `spans` [rows, slots, 2]."""
    starts, ends = to_device(spans, states.device)[..., None].unbind(2)  # [rows, slots, 1]
    steps = torch.arange(states.size(1), device=states.device)
    is_inside = (steps >= starts) & (steps < ends)  # [rows, slots, time]
    return is_inside.to(states.dtype) @ states / (ends - starts).clamp(min=1)


def _index_among_true(mask: Tensor) -> Tensor:
    """Return where each element is in `x[mask]`. One that is left out gets its predecessor's."""
    return mask.flatten().cumsum(0).view_as(mask) - 1


def _select(vectors: Tensor, indices: Tensor) -> Tensor:
    """Return `vectors[indices]`, for `vectors` [n, dim] and indices on the CPU."""
    selected = vectors.index_select(0, to_device(indices.flatten(), vectors.device))
    return selected.view(*indices.shape, vectors.size(1))


def _select_2d(vectors: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return `vectors[first, second]`, for `vectors` [n, m, dim] and indices on the CPU."""
    return _select(vectors.flatten(0, 1), first * vectors.size(1) + second)
