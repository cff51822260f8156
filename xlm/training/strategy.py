"""How a run is spread over devices. These classes are for one; `distributed` extends them."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from xlm import registry
from xlm.checkpoint import LAST
from xlm.errors import OptionError, TrainingError
from xlm.nn.device import pick_device, pick_precision
from xlm.nn.loss import LossMeter
from xlm.tasks.batch import Batch
from xlm.tasks.multitask import MultiTaskModel
from xlm.training.optim import ShardLayout

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")


class PeerError(TrainingError):
    """Another process has failed, and has the cause."""


@dataclass(frozen=True)
class Launch:
    """What torchrun tells a process."""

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
    """After a restart, a run must go on from the last checkpoint of its own folder."""
    if not Launch.read().restarts or resume == "auto":
        return
    path = Path(resume or "").expanduser()
    folder = path.parent if path.name == LAST else path
    if not resume or not folder.is_dir() or Path(savedir or folder).expanduser() != folder:
        raise OptionError(
            "torchrun has restarted this run, which would now begin anew. "
            "Use --re-training auto, and it goes on from its last checkpoint."
        )


class ProcessGroup:
    """The processes of a run. The main one writes the files."""

    rank, world_size, is_main = 0, 1, True

    def __init__(self, device: torch.device) -> None:
        is_open = device.type != "cpu" and device.index is None
        index = torch.cuda.current_device() if is_open and device.type == "cuda" else 0
        self.device = torch.device(device.type, index) if is_open else device

    @staticmethod
    def start(values: Mapping[str, Any]) -> "ProcessGroup":
        """For the user's options, and for what torchrun says."""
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
        """Each number's maximum over the processes. It is also a barrier."""
        return list(numbers)

    def map(self, work: Callable[[T], R], jobs: Sequence[T]) -> Iterable[R]:
        """Each job is done by one process, and all get the results, in order."""
        return map(work, jobs)

    def main_first(self) -> AbstractContextManager[None]:
        """So that the others find the cache filled, and so that a mistake is reported once."""
        return nullcontext()

    def require_same(self, facts: Mapping[str, object]) -> None:
        """Raise if the processes differ in any of them."""

    def closing_on_error(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        pass


class Strategy(ShardLayout):
    """The Trainer's only seam to DDP and FSDP. On one device, each hook does next to nothing."""

    def __init__(self, network: MultiTaskModel, device: torch.device) -> None:
        self._network, self._options, self.device = network, network.options, device
        self.precision = pick_precision(self._options.precision, device)
        self.trained = self._place()  # `network`, unless it is sharded
        self.parameters = [p for p in self.trained.parameters() if p.requires_grad]
        self.trained_tasks = dict(
            zip(network.by_name.values(), self.trained.by_name.values(), strict=True)
        )
        if self._options.compile:
            from xlm.nn.compile import compile_blocks

            compile_blocks(self.trained.transformer)

    def _place(self) -> MultiTaskModel:
        return self._network.to(self.device)

    def describe(self) -> list[str]:
        return [str(self.precision).removeprefix("torch."), *["compiled"] * self._options.compile]

    def autocast(self) -> AbstractContextManager[object]:
        if self.precision == torch.float32:
            return nullcontext()
        # Each weight is used once in a pass, so keeping its cast would only take memory.
        return torch.autocast(self.device.type, self.precision, cache_enabled=False)

    def micro_batches(self, batches: Sequence[Batch]) -> list[tuple[Batch, bool]]:
        """This process's share of an update, and whether each piece counts."""
        rows = self._options.micro_batch_size
        return [(piece, True) for batch in batches for piece in batch.split(rows)]

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """For dropout, which differs between processes."""
        return _seeded(seed, self.device)

    def gradient_sync(self, is_last: bool) -> AbstractContextManager[None]:
        """Processes exchange gradients only in an update's last backward pass."""
        return nullcontext()

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()

    def reduce(self, losses: LossMeter, norm: float) -> tuple[LossMeter, float]:
        """Return the losses and the gradient norm over all processes."""
        return losses, norm

    def first_rows(self, tensor: Tensor, count: int) -> Tensor:
        """Those of its first `count` rows that this process keeps."""
        return tensor[:count]

    def evaluating(self) -> AbstractContextManager[None]:
        """Within this, the network has all its weights, and can be used as any other."""
        return nullcontext()

    def to_save(self, tensor: Tensor) -> Tensor:
        """A weight or optimizer state, whole and on the CPU."""
        return tensor.cpu()

    def to_load(self, tensor: Tensor, parameter: Tensor) -> Tensor:
        """Saved optimizer state of `parameter`, as this process keeps it."""
        return tensor


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Randomness depends on `seed` alone, and the caller's random state is left as it was."""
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
