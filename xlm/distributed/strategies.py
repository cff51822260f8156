"""Data-parallel training, with replicated weights (DDP) or sharded weights (FSDP2).

Every rank builds the whole update's batches and takes its own rows, so the result does not
depend on the world size.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from xlm.distributed.single import MicroBatch, ProcessGroup, Strategy
from xlm.nn.loss import LossMeter
from xlm.tasks.batch import Batch
from xlm.tasks.multitask import MultiTaskModel


class _Root(nn.Module):
    """Runs a loss closure as its `forward`, since DDP and FSDP hook a single forward call."""

    def __init__(self, network: MultiTaskModel) -> None:
        super().__init__()
        self.network = network

    def forward(self, total: Callable[[], Tensor]) -> Tensor:
        return total()


class _DataParallel(Strategy):
    allows_sparse_gradients = False

    def __init__(self, group: ProcessGroup, network: MultiTaskModel) -> None:
        self._group = group
        super().__init__(network, group.device)

    def micro_batches(self, batches: Sequence[Batch]) -> list[MicroBatch]:
        """Give all ranks equally many passes of each objective, padding with uncounted repeats."""
        world_size = self._group.world_size
        micro_batches = []
        for _, same_objective in itertools.groupby(batches, lambda batch: batch.name):
            pieces = []
            for batch in same_objective:
                rows_per_rank = math.ceil(len(batch.tokens) / world_size)
                most_rows = self._options.micro_batch_size or rows_per_rank
                passes = math.ceil(rows_per_rank / most_rows)
                pieces += batch.split(math.ceil(rows_per_rank / passes))
            for turn in range(math.ceil(len(pieces) / world_size)):
                place = turn * world_size + self._group.rank
                if place < len(pieces):
                    micro_batches.append(MicroBatch(pieces[place]))
                else:
                    micro_batches.append(MicroBatch(pieces[-1], is_filler=True))
        return micro_batches

    def halve_micro_batches(self, batches: Sequence[Batch]) -> bool:
        return False  # the other ranks are already waiting for this one's gradients

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        # Each rank drops other units. A CPU generator uses only a seed's low 32 bits.
        with super().seeded((seed + self._group.rank) % 2**32):
            yield

    def to_save(self, tensor: Tensor) -> Tensor:
        return super().to_save(tensor) if self._group.is_main else torch.empty(0)


class _TouchParameters(torch.autograd.Function):
    """Adds `parameters` to the autograd graph without giving them a gradient.

    DDP waits for every parameter, and its `find_unused_parameters` would synchronize the GPU.
    """

    @staticmethod
    def forward(ctx: Any, total: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return total.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        no_gradients = [None] * ctx.count
        return grad, *no_gradients


class Replicated(_DataParallel):
    """DDP: each rank holds the whole model."""

    def __init__(self, group: ProcessGroup, network: MultiTaskModel) -> None:
        super().__init__(group, network)
        self._root = nn.parallel.DistributedDataParallel(
            _Root(network), gradient_as_bucket_view=True
        )
        self._used: set[int] = set()  # the parameters that this rank's update gave a gradient
        for index, parameter in enumerate(self.parameters):
            parameter.register_post_accumulate_grad_hook(partial(self._note_use, index))

    def _note_use(self, index: int, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._used.add(index)

    def gradient_sync(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext() if is_last else self._root.no_sync()

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        total: Tensor = self._root(lambda: _TouchParameters.apply(loss(), *self.parameters))  # type: ignore[no-untyped-call]
        return total

    def reduce(self, losses: LossMeter, norm: float) -> tuple[LossMeter, float]:
        meters, norms, used = zip(*self._group.all_gather((losses, norm, self._used)), strict=True)
        for index in set(range(len(self.parameters))).difference(*used):
            self.parameters[index].grad = None  # with a zero gradient, momentum would move it
        self._used = set()
        return LossMeter.of(meters), norms[0]

    def by_owner(self, work: Callable[[Tensor], Tensor], stack: Tensor, rows: int) -> Tensor:
        # Each rank works on its share of the matrices, and all exchange the results.
        per_rank = math.ceil(len(stack) / self._group.world_size)
        start = self._group.rank * per_rank
        share = _padded(work(stack[start : start + per_rank]), per_rank, rows)
        whole = share.new_empty(self._group.world_size, *share.shape)
        dist.all_gather(list(whole), share)
        return whole.flatten(0, 1)[: len(stack)]


class Sharded(_DataParallel):
    """FSDP: each rank holds some rows of every weight, and a block is all-gathered when used.

    A sharded copy of the network is trained. The original has weights only during evaluation,
    so that the ranks can then work independently.
    """

    def _place(self) -> MultiTaskModel:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

        sharded = self._network.empty_copy()
        for original, copy in zip(_tensors(self._network), _tensors(sharded), strict=True):
            copy.requires_grad_(original.requires_grad)
            copy.data = original.data
        self._free_weights()
        mesh = dist.device_mesh.init_device_mesh(self.device.type, (self._group.world_size,))
        # Autocast's own copies of the weights would all be kept for the backward pass.
        policy = MixedPrecisionPolicy(self.precision, torch.float32, cast_forward_inputs=False)
        for block in sharded.transformer.layers:
            fully_shard(block, mesh=mesh, mp_policy=policy)
        self._root = _Root(sharded)
        fully_shard(self._root, mesh=mesh)
        return sharded

    def _free_weights(self) -> None:
        for parameter in self._network.parameters():
            parameter.data = torch.empty(0, device=self.device)

    def describe(self) -> list[str]:
        return [*super().describe(), "sharded"]

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        result: Tensor = self._root(loss)
        return result

    def reduce(self, losses: LossMeter, norm: float) -> tuple[LossMeter, float]:
        meters, norms = zip(*self._group.all_gather((losses, norm)), strict=True)
        return LossMeter.of(meters), math.hypot(*norms)  # each is the norm of a shard

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        for original, shard in zip(_tensors(self._network), _tensors(self.trained), strict=True):
            original.data = _unsharded(shard)
        yield
        self._free_weights()

    def to_save(self, tensor: Tensor) -> Tensor:
        # Clone, since the gathered tensor may be a view of a larger, padded buffer.
        return super().to_save(_unsharded(tensor)).clone()

    def to_load(self, tensor: Tensor, parameter: Any) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        if tensor.shape != parameter.shape:  # such as Adam's step count
            return tensor
        mesh = parameter.device_mesh
        return distribute_tensor(tensor, mesh, parameter.placements, src_data_rank=None)

    def local(self, tensor: Any) -> Tensor:
        rows: Tensor = tensor.to_local()
        return rows

    def first_rows(self, tensor: Tensor, count: int) -> Tensor:
        offset = self._group.rank * math.ceil(len(tensor) / self._group.world_size)
        return self.local(tensor)[: max(0, count - offset)]

    def by_owner(self, work: Callable[[Tensor], Tensor], stack: Tensor, rows: int) -> Tensor:
        ranks = self._group.world_size
        per_rank = math.ceil(len(stack) / ranks)  # matrices that each rank owns
        shard_rows = math.ceil(rows / ranks)

        # Each rank sends its rows of every matrix to that matrix's owner.
        outgoing = _padded(stack, ranks * per_rank, shard_rows).unflatten(0, (ranks, per_rank))
        shards = _all_to_all(outgoing)  # [holder, matrix, shard_rows, columns]
        owned = max(0, len(stack) - self._group.rank * per_rank)
        matrices = shards.transpose(0, 1).flatten(1, 2)[:owned, :rows]

        # The owner cuts its results into shards again, and sends them back.
        results = _padded(work(matrices), per_rank, ranks * shard_rows)
        outgoing = results.unflatten(1, (ranks, shard_rows)).transpose(0, 1)
        return _all_to_all(outgoing).flatten(0, 1)[: len(stack), : stack.size(1)]


def _tensors(network: MultiTaskModel) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]


def _unsharded(tensor: Any) -> Tensor:
    """Gather the rows of all ranks.

    This is `DTensor.full_tensor`, but for its collective: with gloo, two worker threads that each
    finish such a gather at the same time corrupt the heap (torch 2.13).
    """
    if not hasattr(tensor, "to_local"):
        return cast(Tensor, tensor)
    rows: Tensor = tensor.detach().to_local()
    ranks = tensor.device_mesh.size()
    shard = rows.new_zeros(math.ceil(len(tensor) / ranks), *rows.shape[1:])
    shard[: len(rows)] = rows  # the last ranks may hold fewer
    whole = shard.new_empty(ranks, *shard.shape)
    dist.all_gather(list(whole), shard)
    return whole.flatten(0, 1)[: len(tensor)]


def _padded(stack: Tensor, matrices: int, rows: int) -> Tensor:
    return F.pad(stack, (0, 0, 0, rows - stack.size(1), 0, matrices - len(stack))).contiguous()


def _all_to_all(outgoing: Tensor) -> Tensor:
    incoming = outgoing.new_empty(outgoing.shape)
    dist.all_to_all_single(incoming, outgoing.contiguous())
    return incoming
