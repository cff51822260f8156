"""From an update's batches to its gradient, on one device. `distributed` extends it to many."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from xlm.errors import TrainingError
from xlm.evaluation.losses import Tally
from xlm.nn.compiling import compile_blocks
from xlm.nn.device import pick_precision, seeded
from xlm.tasks.base import Task
from xlm.tasks.batch import Batch
from xlm.tasks.network import Network
from xlm.training.freezing import partly_frozen
from xlm.training.muon import Layout


@dataclass(frozen=True)
class Gradient:
    losses: Tally
    unit: float  # turns the parameters' `grad` into the gradient of the mean loss
    norm: float  # of that gradient

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.norm) and self.losses.is_finite


class Engine(Layout):
    def __init__(self, network: Network, device: torch.device, inherited_rows: int) -> None:
        self._network, self._options, self.device = network, network.options, device
        self.precision = pick_precision(self._options.precision, device)
        self.trained = self._place()
        self.parameters = [p for p in self.trained.parameters() if p.requires_grad]
        self._tasks = dict(
            zip(network.by_name.values(), self.trained.by_name.values(), strict=True)
        )
        self._inherited_rows, self._partly_frozen = inherited_rows, partly_frozen(self.trained)
        self._losses: list[tuple[str, Tensor, int]] = []
        self._scale = 1.0
        if self._options.compile:
            compile_blocks(self.trained.transformer)

    def describe(self) -> list[str]:
        return [str(self.precision).removeprefix("torch."), *["compiled"] * self._options.compile]

    def backward(self, task: Task, batches: Sequence[Batch], seed: int, loss_scale: float) -> None:
        """Set the device to work, without waiting for it. Only float16 needs the `loss_scale`."""
        self._losses, pieces = [], self._deal(batches)
        if self.precision == torch.float16:
            self._scale = loss_scale / self._options.tokens_per_update
        with seeded(self._own_seed(seed), self.device):
            for number, (piece, counts) in enumerate(pieces, start=1):
                with self._accumulating(is_last=number == len(pieces)):
                    total = self._forward(partial(self._total, self._tasks[task], piece, counts))
                    total.backward(torch.full_like(total, self._scale * counts))
        for weight in self._partly_frozen:
            # Embeddings have no weight decay, so rows that never get a gradient never move.
            if weight.grad is not None:
                self.local(weight.grad)[: max(0, self._inherited_rows - self._offset(weight))] = 0

    def _total(self, task: Task, piece: Batch, counts: bool) -> Tensor:
        with self.autocast():
            losses = task.losses(piece)
        if counts:
            self._losses += [(name, x.logged.float(), x.count) for name, x in losses.items()]
        return torch.stack([loss.total for loss in losses.values()]).sum()

    def gradient(self) -> Gradient:
        """Wait for `backward`. This is the one time in an update that the device is read."""
        grads = [self.local(p.grad) for p in self.parameters if p.grad is not None]
        norms = torch._foreach_norm(grads or [torch.zeros(1, device=self.device)])
        figures = [torch.stack(norms).norm(), *(total for _, total, _ in self._losses)]
        norm, *totals = torch.stack(figures).tolist()
        losses = Tally()
        for (name, _, count), total in zip(self._losses, totals, strict=True):
            losses.add(name, total, count)
        losses, norm, shares = self._combine(losses, norm)
        unit = shares / self._scale / max(1, losses.targets)
        return Gradient(losses, unit, norm * unit)

    def autocast(self) -> AbstractContextManager[object]:
        if self.precision == torch.float32:
            return nullcontext()
        # Each weight is used once in a pass, so keeping its cast would only take memory.
        return torch.autocast(self.device.type, self.precision, cache_enabled=False)

    # What differs with several processes

    def evaluating(self) -> AbstractContextManager[None]:
        """Within this, the network has all its weights, and can be used as any other."""
        return nullcontext()

    def to_save(self, tensor: Tensor) -> Tensor:
        """A weight or a moment, whole and on the CPU."""
        return tensor.cpu()

    def to_load(self, tensor: Tensor, parameter: Tensor) -> Tensor:
        """A saved moment of `parameter`, as this process keeps it."""
        return tensor

    def _place(self) -> Network:
        return self._network.to(self.device)

    def _deal(self, batches: Sequence[Batch]) -> list[tuple[Batch, bool]]:
        """This process's micro-batches, and whether each counts."""
        rows = self._options.micro_batch_size
        return [(piece, True) for batch in batches for piece in batch.split(rows)]

    def _own_seed(self, seed: int) -> int:
        return seed

    def _accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def _forward(self, total: Callable[[], Tensor]) -> Tensor:
        return total()

    def _offset(self, weight: Tensor) -> int:
        """Which row of `weight` is the first of its local ones."""
        return 0

    def _combine(self, losses: Tally, norm: float) -> tuple[Tally, float, int]:
        """The whole update's, and how many processes' mean the gradients are."""
        return losses, norm, 1


@contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if is_memory or any(s in str(error) for s in ("can't allocate memory", "out of memory")):
            raise TrainingError(
                "out of memory. Use a smaller --micro-batch-size, which gives the same result and "
                "may change on resuming, --checkpoint-activations, or --shard on several GPUs; or "
                "start again with a smaller --bptt-len or --preset."
            ) from error
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            raise TrainingError(
                f"--compile failed: {cause.rstrip('.')}. It needs a C++ compiler and, on a GPU, "
                "Triton. Go on without it by --no-compile."
            ) from error
        raise
