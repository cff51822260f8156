"""Training on one device. `group.py` and `strategies.py` extend these classes to many."""

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from xlm.checkpoint import LAST
from xlm.errors import OptionError, TrainingError
from xlm.nn import kernels
from xlm.nn.compile import compile_blocks
from xlm.nn.device import has_bfloat16, pick_precision
from xlm.nn.loss import LossMeter
from xlm.paths import user_path
from xlm.tasks.batch import Batch
from xlm.tasks.multitask import MultiTaskModel

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

# MPS keeps a graph for each shape that it has seen. Building the needed ones again takes a while.
_MPS_UPDATES_PER_RELEASE = 1000


class PeerError(TrainingError):
    """Another rank has failed, and reports the cause."""


@dataclass(frozen=True)
class Launch:
    """The environment variables that torchrun sets for a process."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    restarts: int = 0
    most_restarts: int = 0

    @classmethod
    def read(cls) -> "Launch":
        # A cluster may set some of the variables for jobs that never asked for them.
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        return cls(
            rank=int(os.environ.get("RANK", 0)),
            world_size=int(os.environ.get("WORLD_SIZE", 1)),
            local_rank=int(os.environ.get("LOCAL_RANK", 0)),
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
            restarts=int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)),
            most_restarts=int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)),
        )


def refuse_blind_restart(resume: str | None, savedir: str | None) -> None:
    """Raise if torchrun has restarted a run that would not resume from its last checkpoint."""
    if not Launch.read().restarts or resume == "auto":
        return
    if resume:
        path = user_path(resume)
        folder = path.parent if path.name == LAST else path
        if folder.is_dir() and user_path(savedir or folder) == folder:
            return
    raise OptionError(
        "torchrun has restarted this run, which would now begin anew. "
        "Use --re-training auto, and it goes on from its last checkpoint."
    )


class ProcessGroup:
    """The processes (ranks) of a run; here only one. The main process writes the files."""

    rank = 0
    world_size = 1

    def __init__(self, device: torch.device) -> None:
        if device.type != "cpu" and device.index is None:
            index = torch.cuda.current_device() if device.type == "cuda" else 0
            device = torch.device(device.type, index)
        self.device = device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def strategy(self, network: MultiTaskModel) -> "Strategy":
        return Strategy(network, self.device)

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        return [value]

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


class ShardLayout:
    """How weights are sharded across ranks. This base class keeps them whole in one process."""

    def local(self, tensor: Tensor) -> Tensor:
        """Return this rank's shard of `tensor`."""
        return tensor

    def by_owner(self, work: Callable[[Tensor], Tensor], stack: Tensor, rows: int) -> Tensor:
        """Apply `work` to full matrices of `rows` rows; `stack` holds this rank's shards."""
        return work(stack)


class MicroBatch(NamedTuple):
    batch: Batch
    is_filler: bool = False  # it only keeps this rank in step with the others, and does not count


class Strategy(ShardLayout):
    """The Trainer's interface to DDP and FSDP. On one device, most methods do nothing."""

    allows_sparse_gradients = True

    def __init__(self, network: MultiTaskModel, device: torch.device) -> None:
        self._network = network
        self._options = network.options
        self.device = device
        self.precision = pick_precision(self._options.precision, device)
        self._fitting_tokens = math.inf  # of a micro-batch, as far as the GPU's memory has shown

        self.trained = self._place()  # `network`, unless it is sharded
        self.parameters = [weight for weight in self.trained.parameters() if weight.requires_grad]
        # For each task of `network`, its counterpart in `trained`.
        self.trained_tasks = dict(
            zip(network.by_name.values(), self.trained.by_name.values(), strict=True)
        )
        if self._options.compile:
            compile_blocks(self.trained.transformer)

    def _place(self) -> MultiTaskModel:
        embedding = self._network.transformer.embedding
        # With a few of many embeddings in use, a dense step would take as long as the blocks do.
        embedding.sparse = (
            self.allows_sparse_gradients
            and self.device.type == "cpu"
            and self._options.optimizer in ("muon", "adamw", "adam")
            and embedding.weight.requires_grad
            and "embeddings" not in self._options.freeze
            and not any(task.predicts_tokens for task in self._network.by_name.values())
        )
        return self._network.to(self.device)

    def describe(self) -> list[str]:
        words = [str(self.precision).removeprefix("torch.")]
        if self._options.compile:
            words.append("compiled")
        elif kernels.can_take(*self.parameters):
            words.append("C kernels")
        return words

    @property
    def rounds_products(self) -> bool:
        """Whether this is mixed precision on a CPU that has bfloat16; see `xlm.nn.matmul`."""
        is_cpu = self.device.type == "cpu"
        return is_cpu and self.precision == torch.bfloat16 and has_bfloat16(self.device)

    def validation_autocast(self) -> AbstractContextManager[object]:
        """A CPU validates in float32, in which it has the fast decoding step."""
        return nullcontext() if self.rounds_products else self.autocast()

    def autocast(self) -> AbstractContextManager[object]:
        if self.precision == torch.float32:
            return nullcontext()
        # Mixed precision. Each weight is used once a pass, so caching its cast would waste memory.
        return torch.autocast(self.device.type, self.precision, cache_enabled=False)

    def micro_batches(self, batches: Sequence[Batch]) -> list[MicroBatch]:
        """Return this rank's part of an update, in pieces that fit in memory."""
        micro_batches = []
        for batch in batches:
            passes = max(1, math.ceil(batch.tokens.numel() / self._fitting_tokens))
            rows = math.ceil(len(batch.tokens) / passes)
            if self._options.micro_batch_size:
                rows = min(rows, self._options.micro_batch_size)
            if not batch.divisible and rows < len(batch.tokens):
                batch = dataclasses.replace(batch, rows_at_once=rows)
            micro_batches += [MicroBatch(piece) for piece in batch.split(rows)]
        return micro_batches

    def halve_micro_batches(self, batches: Sequence[Batch]) -> bool:
        """Make micro-batches half as large as those of `batches`. Return whether that can be."""
        sizes = []
        for batch, _ in self.micro_batches(batches):
            at_once = batch.tokens[: batch.rows_at_once]
            if len(at_once) > 1:
                sizes.append(at_once.numel())
        if not sizes:
            return False
        self._fitting_tokens = max(sizes) // 2
        log.warning(
            "An update does not fit in memory, so it is split into micro-batches of about %s "
            "tokens.",
            f"{self._fitting_tokens:,}",
        )
        return True

    def release_memory(self, update: int) -> None:
        """Now and then, free what the device has cached. Call this after each update."""
        if self.device.type == "mps" and update % _MPS_UPDATES_PER_RELEASE == 0:
            torch.mps.empty_cache()

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Make dropout depend on `seed` alone, and restore the caller's random state afterwards."""
        device = self.device
        if device.type == "cpu":
            forked = torch.random.fork_rng(devices=[])
        else:
            forked = torch.random.fork_rng([device.index], device_type=device.type)
        with forked:
            # torch.manual_seed would also seed the cards of other processes.
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            elif device.type == "mps":
                torch.mps.manual_seed(seed)
            yield

    def gradient_sync(self, is_last: bool) -> AbstractContextManager[None]:
        """Synchronize gradients only in the last backward pass of gradient accumulation."""
        return nullcontext()

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()

    def gradients(self) -> list[Tensor]:
        """Return this rank's gradients. Of a sparse one, those are its values."""
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is None:
                continue
            if parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
                gradients.append(parameter.grad.values())
            else:
                gradients.append(self.local(parameter.grad))
        return gradients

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
