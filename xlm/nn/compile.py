"""--compile: one graph serves every block, and batches of every shape.

Only training is compiled. The modules stay as they are, and so do the names of their weights.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from xlm.nn.transformer import Block, Context, Transformer

_SETTINGS = {
    "recompile_limit": 32,  # a graph for each kind of attention mask, and for the last block
    "optimize_ddp": False,  # a block is already about one bucket of gradients
}


def compile_blocks(transformer: Transformer) -> None:
    torch._dynamo.eval_frame.remove_from_cache(Block.forward)  # an earlier run's graphs
    compiled = torch._dynamo.config.patch(_SETTINGS)(torch.compile(Block.forward, fullgraph=True))
    for block in transformer.layers:
        block.forward = functools.partial(_run, compiled, block)  # type: ignore[method-assign]


def _run(
    compiled: Callable[..., Tensor],
    block: Block,
    x: Tensor,
    context: Context,
    select: Tensor | None = None,
) -> Tensor:
    # Sizes below two would each get a graph of their own.
    if not block.training or min(x.shape[:2]) < 2 or (select is not None and len(select) < 2):
        return Block.forward(block, x, context, select)
    mask = context.mask
    varying = [(x, [0, 1]), (context.freqs_cis, [0, 1]), (select, [0])]
    varying += [(mask.bias, [0, 2, 3]), (mask.spans, [0]), (mask.in_span, [0, 1])]
    for tensor, axes in varying:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, axes)
    return compiled(block, x, context, select)
