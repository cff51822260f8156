"""Data-parallel training, with replicated weights (DDP) or sharded weights (FSDP2).

Every rank builds the whole update's batches and takes its own rows, so the result does not
depend on the world size.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from xlm.distributed.single import Strategy
from xlm.nn.loss import LossMeter
from xlm.tasks.batch import Batch
from xlm.tasks.multitask import MultiTaskModel

if TYPE_CHECKING:
    from xlm.distributed.group import TorchrunGroup


class _Root(nn.Module):
    """Runs a loss closure as its `forward`, since DDP and FSDP hook a single forward call."""

    def __init__(self, network: MultiTaskModel) -> None:
        super().__init__()
        self.network = network

    def forward(self, total: Callable[[], Tensor]) -> Tensor:
        return total()


class _DataParallel(Strategy):
    allows_sparse = False

    def __init__(self, group: "TorchrunGroup", network: MultiTaskModel) -> None:
        self._group = group
        super().__init__(network, group.device)

    def micro_batches(self, batches: Sequence[Batch]) -> list[tuple[Batch, bool]]:
        """Give all ranks equally many passes of each objective, padding with uncounted repeats."""
        rank, size, local = self._group.rank, self._group.world_size, []
        for _, alike in itertools.groupby(batches, lambda batch: batch.name):
            chunks = []
            for batch in alike:
                share = -(-len(batch.tokens) // size)
                passes = -(-share // (self._options.micro_batch_size or share))
                chunks += batch.split(-(-share // passes))
            for place in range(rank, len(chunks) + -len(chunks) % size, size):
                local.append((chunks[min(place, len(chunks) - 1)], place < len(chunks)))
        return local

    def halve_micro_batches(self, batches: Sequence[Batch]) -> bool:
        return False  # the other ranks are already waiting for this one's gradients

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        return super().seeded((seed + self._group.rank) % 2**32)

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
        return grad, *[None] * ctx.count


class Replicated(_DataParallel):
    """DDP: each rank holds the whole model."""

    def __init__(self, group: "TorchrunGroup", network: MultiTaskModel) -> None:
        super().__init__(group, network)
        self._root = nn.parallel.DistributedDataParallel(
            _Root(network), gradient_as_bucket_view=True
        )
        self._used: set[int] = set()
        for index, parameter in enumerate(self.parameters):
            parameter.register_post_accumulate_grad_hook(
                lambda p, index=index: None if p.grad is None else self._used.add(index)
            )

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
        each = -(-len(stack) // self._group.world_size)
        own = _padded(work(stack[self._group.rank * each :][:each]), each, rows)
        whole = own.new_empty(self._group.world_size, *own.shape)
        dist.all_gather(list(whole), own)
        return whole.flatten(0, 1)[: len(stack)]


class Sharded(_DataParallel):
    """FSDP: each rank holds some rows of every weight, and a block is all-gathered when used.

    A sharded copy of the network is trained. The original has weights only during evaluation,
    so that the ranks can then work independently.
    """

    def _place(self) -> MultiTaskModel:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

        network, sharded = self._network, self._network.empty_copy()
        for ours, theirs in zip(_tensors(network), _tensors(sharded), strict=True):
            theirs.requires_grad_(ours.requires_grad).data = ours.data
        self._free_weights()
        mesh = dist.device_mesh.init_device_mesh(self.device.type, (self._group.world_size,))
        # Autocast's own copies of the weights would all be kept for the backward pass.
        policy = MixedPrecisionPolicy(self.precision, torch.float32, cast_forward_inputs=False)
        for block in sharded.transformer.layers:
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(root := _Root(sharded), mesh=mesh)
        self._root = root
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
        return LossMeter.of(meters), sum(n * n for n in norms) ** 0.5

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        for ours, theirs in zip(_tensors(self._network), _tensors(self.trained), strict=True):
            ours.data = _unsharded(theirs)
        yield
        self._free_weights()

    def to_save(self, tensor: Tensor) -> Tensor:
        # Clone, since the gathered tensor may be a view of a larger, padded buffer.
        return super().to_save(_unsharded(tensor)).clone()

    def to_load(self, tensor: Tensor, parameter: Any) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        if tensor.shape != parameter.shape:
            return tensor
        mesh, placements = parameter.device_mesh, parameter.placements
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)

    def local(self, tensor: Any) -> Tensor:
        rows: Tensor = tensor.to_local()
        return rows

    def first_rows(self, tensor: Tensor, count: int) -> Tensor:
        offset = self._group.rank * -(-len(tensor) // self._group.world_size)
        return self.local(tensor)[: max(0, count - offset)]

    def by_owner(self, work: Callable[[Tensor], Tensor], stack: Tensor, rows: int) -> Tensor:
        size, rank = self._group.world_size, self._group.rank
        each, part = -(-len(stack) // size), -(-rows // size)
        # [owner, matrix, rows, columns] goes out, and [holder, matrix, rows, columns] comes in.
        parts = _all_to_all(_padded(stack, size * each, part).unflatten(0, (size, each)))
        owned = parts.transpose(0, 1).flatten(1, 2)[: max(0, len(stack) - rank * each), :rows]
        done = _padded(work(owned), each, size * part).unflatten(1, (size, part))
        return _all_to_all(done.transpose(0, 1)).flatten(0, 1)[: len(stack), : stack.size(1)]


def _tensors(network: MultiTaskModel) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]


def _unsharded(tensor: Any) -> Tensor:
    whole: Tensor = tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole


def _padded(stack: Tensor, matrices: int, rows: int) -> Tensor:
    return F.pad(stack, (0, 0, 0, rows - stack.size(1), 0, matrices - len(stack))).contiguous()


def _all_to_all(outgoing: Tensor) -> Tensor:
    incoming = outgoing.new_empty(outgoing.shape)
    dist.all_to_all_single(incoming, outgoing.contiguous())
    return incoming
