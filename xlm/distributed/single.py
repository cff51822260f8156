"""The single-device process group and strategy, which `xlm.distributed` extends to many."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from xlm import registry
from xlm.checkpoint import LAST
from xlm.errors import OptionError, TrainingError
from xlm.nn.device import pick_device, pick_precision
from xlm.nn.loss import LossMeter
from xlm.paths import user_path
from xlm.tasks.batch import Batch
from xlm.tasks.multitask import MultiTaskModel
from xlm.training.optim import ShardLayout

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")


class PeerError(TrainingError):
    """Another rank has failed, and reports the cause."""


@dataclass(frozen=True)
class Launch:
    """The environment variables that torchrun sets for a process."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    restarts: int
    most_restarts: int

    @classmethod
    def read(cls) -> "Launch":
        names = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        names |= {"TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_MAX_RESTARTS": 0}
        # A cluster may set some of these for jobs that never asked for them.
        given = os.environ if "TORCHELASTIC_RUN_ID" in os.environ else {}
        return cls(*(int(given.get(name, default)) for name, default in names.items()))


def refuse_blind_restart(resume: str | None, savedir: str | None) -> None:
    """Raise if torchrun has restarted a run that would not resume from its last checkpoint."""
    if not Launch.read().restarts or resume == "auto":
        return
    path = user_path(resume or "")
    folder = path.parent if path.name == LAST else path
    if not resume or not folder.is_dir() or user_path(savedir or folder) != folder:
        raise OptionError(
            "torchrun has restarted this run, which would now begin anew. "
            "Use --re-training auto, and it goes on from its last checkpoint."
        )


class ProcessGroup:
    """The processes (ranks) of a run; here only one. The main process writes the files."""

    rank, world_size, is_main = 0, 1, True

    def __init__(self, device: torch.device) -> None:
        no_index = device.type != "cpu" and device.index is None
        index = torch.cuda.current_device() if no_index and device.type == "cuda" else 0
        self.device = torch.device(device.type, index) if no_index else device

    @staticmethod
    def start(values: Mapping[str, Any]) -> "ProcessGroup":
        """Return the group for the user's options: distributed, if torchrun started several."""
        device = pick_device(values.get("device", "auto"), require_gpu=values.get("gpu", False))
        if (launch := Launch.read()).world_size > 1:
            group: ProcessGroup = registry.hook("torchrun")(device, launch)
            return group
        if values.get("shard"):
            log.warning("--shard does nothing in one process. Start several with torchrun.")
        return ProcessGroup(device)

    def strategy(self, network: MultiTaskModel) -> "Strategy":
        return Strategy(network, self.device)

    def all_max(self, *numbers: float) -> list[float]:
        """Return each number's maximum over all ranks. This is also a barrier."""
        return list(numbers)

    def map(self, work: Callable[[T], R], jobs: Sequence[T]) -> Iterable[R]:
        """Split the jobs among the ranks, and return all results, in order, on every rank."""
        return map(work, jobs)

    def main_first(self) -> AbstractContextManager[None]:
        """Run the block on rank 0 first, so that it fills the cache and reports errors once."""
        return nullcontext()

    def require_same(self, facts: Mapping[str, object]) -> None:
        """Raise if any of the `facts` differs between ranks."""

    def closing_on_error(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        pass


class Strategy(ShardLayout):
    """The Trainer's interface to DDP and FSDP. On one device, most hooks do nothing."""

    allows_sparse = True  # gradients

    def __init__(self, network: MultiTaskModel, device: torch.device) -> None:
        self._network, self._options, self.device = network, network.options, device
        self.precision = pick_precision(self._options.precision, device)
        self._fitting_tokens = math.inf  # of a micro-batch, as far as the GPU's memory has shown
        self.trained = self._place()  # `network`, unless it is sharded
        self.parameters = [p for p in self.trained.parameters() if p.requires_grad]
        self.trained_tasks = dict(
            zip(network.by_name.values(), self.trained.by_name.values(), strict=True)
        )
        if self._options.compile:
            from xlm.nn.compile import compile_blocks

            compile_blocks(self.trained.transformer)

    def _place(self) -> MultiTaskModel:
        network, embedding = self._network, self._network.transformer.embedding
        # With a few of many embeddings in use, a dense step would take as long as the blocks do.
        embedding.sparse = (
            self.allows_sparse
            and self.device.type == "cpu"
            and self._options.optimizer in ("muon", "adamw", "adam")
            and embedding.weight.requires_grad
            and "embeddings" not in self._options.freeze
            and not any(task.predicts_tokens for task in network.by_name.values())
        )
        return network.to(self.device)

    def describe(self) -> list[str]:
        return [str(self.precision).removeprefix("torch."), *["compiled"] * self._options.compile]

    def autocast(self) -> AbstractContextManager[object]:
        if self.precision == torch.float32:
            return nullcontext()
        # Mixed precision. Each weight is used once a pass, so caching its cast would waste memory.
        return torch.autocast(self.device.type, self.precision, cache_enabled=False)

    def micro_batches(self, batches: Sequence[Batch]) -> list[tuple[Batch, bool]]:
        """Return this rank's micro-batches, each with whether it counts or is only filler."""
        return [(micro, True) for batch in batches for micro in batch.split(self._rows_of(batch))]

    def _rows_of(self, batch: Batch) -> int:
        passes = max(1, math.ceil(batch.tokens.numel() / self._fitting_tokens))
        rows = math.ceil(len(batch.tokens) / passes)
        return min(rows, self._options.micro_batch_size or rows)

    def halve_micro_batches(self, batches: Sequence[Batch]) -> bool:
        """Make micro-batches half as large as those of `batches`. Return whether that can be."""
        micros = (micro for micro, _ in self.micro_batches(batches) if micro.divisible)
        if not (sizes := [micro.tokens.numel() for micro in micros if len(micro.tokens) > 1]):
            return False
        self._fitting_tokens = max(sizes) // 2
        log.warning(
            "An update does not fit in the GPU's memory, so it is split into micro-batches of "
            "about %s tokens.", f"{self._fitting_tokens:,}",
        )  # fmt: skip
        return True

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Seed the random generators for dropout, differently on each rank."""
        return _seeded(seed, self.device)

    def gradient_sync(self, is_last: bool) -> AbstractContextManager[None]:
        """Synchronize gradients only in the last backward pass of gradient accumulation."""
        return nullcontext()

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()

    def gradients(self) -> list[Tensor]:
        """Return this rank's gradients. Of a sparse one, those are its values."""
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        found = (self.local(p.grad) for p in self.parameters if p.grad is not None)
        return [grad.values() if grad.is_sparse else grad for grad in found]

    def reduce(self, losses: LossMeter, norm: float) -> tuple[LossMeter, float]:
        """Return the losses and the gradient norm over all ranks."""
        return losses, norm

    def first_rows(self, tensor: Tensor, count: int) -> Tensor:
        """Return the part of `tensor[:count]` that is in this rank's shard."""
        return tensor[:count]

    def evaluating(self) -> AbstractContextManager[None]:
        """Gather any sharded weights, so that the block can use the network as a plain module."""
        return nullcontext()

    @property
    def saves_in_background(self) -> bool:
        """On a CPU, a snapshot would double the memory, and the writer would take a busy core."""
        return self.device.type != "cpu"

    def to_save(self, tensor: Tensor) -> Tensor:
        """Return a weight or an optimizer state tensor, unsharded and on the CPU."""
        return tensor.to("cpu", copy=self.saves_in_background)

    def to_load(self, tensor: Tensor, parameter: Tensor) -> Tensor:
        """Return a saved optimizer state tensor, sharded like `parameter`."""
        return tensor


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Make randomness depend on `seed` alone, and restore the caller's random state afterwards."""
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            stack.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type == "mps":
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        yield
