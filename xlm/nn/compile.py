"""--compile: one graph serves every block, and batches of every shape.

Only training is compiled. The modules stay as they are, and so do the names of their weights.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from xlm.nn.stock import EquivalentForward
from xlm.nn.transformer import Block, Context, Transformer

_DYNAMO_SETTINGS = {
    "recompile_limit": 32,  # Each kind of attention mask has a graph, and so has the last block.
    "optimize_ddp": False,  # A block is already about one bucket of gradients.
}

Forward = Callable[[Tensor, Context], Tensor]


def compile_blocks(transformer: Transformer) -> None:
    for block in transformer.layers:
        # An earlier run's graphs would count towards the limit.
        torch._dynamo.eval_frame.remove_from_cache(type(block).forward)
        eager = block.forward
        with_settings = torch._dynamo.config.patch(_DYNAMO_SETTINGS)
        compiled = with_settings(torch.compile(eager, fullgraph=True))
        EquivalentForward.install(block, functools.partial(_run, block, eager, compiled))


def _run(block: Block, eager: Forward, compiled: Forward, x: Tensor, context: Context) -> Tensor:
    sizes = list(x.shape[:2])
    if context.select is not None:
        sizes.append(len(context.select))
    # Sizes below two would each get a graph of their own.
    if not block.training or min(sizes) < 2:
        return eager(x, context)

    _mark_varying(x, [0, 1])
    _mark_varying(context.select, [0])
    _mark_varying(context.mask.bias, [0, 2, 3])
    _mark_varying(context.mask.spans, [0])
    _mark_varying(context.mask.in_span, [0, 1])
    if context.rotation is not None:
        _mark_varying(context.rotation.cos, [0, 1])
        _mark_varying(context.rotation.signed_sin, [0, 1])
    return compiled(x, context)


def _mark_varying(tensor: Tensor | None, axes: list[int]) -> None:
    if tensor is not None:
        torch._dynamo.maybe_mark_dynamic(tensor, axes)
