"""The process group of a run under torchrun: rendezvous, collectives and error handling.

DDP or FSDP communicates the tensors. Everything else uses gloo, which does not block a GPU and
fails at once when a rank has died.
"""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from xlm.distributed.single import Launch, PeerError, ProcessGroup, Strategy
from xlm.distributed.strategies import Replicated, Sharded
from xlm.errors import OptionError
from xlm.nn.device import pick_device
from xlm.tasks.multitask import MultiTaskModel

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_TIMEOUT = timedelta(days=7)  # rank 0 may take long to prepare a corpus or to save
_CONNECTING = (
    "\nOn several machines, set GLOO_SOCKET_IFNAME to the network's interface, such as eth0: gloo "
    "listens where the host's name points, which is often 127.0.1.1."
)


def join_processes(values: Mapping[str, Any]) -> ProcessGroup:
    """Return the run's processes for the user's options: several, if torchrun started them."""
    device = pick_device(values.get("device", "auto"), require_gpu=values.get("gpu", False))
    launch = Launch.read()
    if launch.world_size > 1:
        return TorchrunGroup(device, launch)
    if values.get("shard"):
        log.warning("--shard does nothing in one process. Start several with torchrun.")
    return ProcessGroup(device)


class TorchrunGroup(ProcessGroup):
    def __init__(self, device: torch.device, launch: Launch) -> None:
        super().__init__(_own_device(device, launch))
        self.rank = launch.rank
        self.world_size = launch.world_size
        self._gloo: Any = None
        # A program that calls xlm may have set up torch's default group itself.
        self._owns_default = not dist.is_initialized()
        with self.closing_on_error():
            if self._owns_default:
                _connect(self.device, launch)
            self._gloo = dist.new_group(backend="gloo", timeout=_TIMEOUT)

    def strategy(self, network: MultiTaskModel) -> Strategy:
        if network.options.shard:
            return Sharded(self, network)
        return Replicated(self, network)

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        dist.all_gather_object(values, value, self._gloo)
        return values

    def all_max(self, *numbers: float) -> list[float]:
        values = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(values, dist.ReduceOp.MAX, self._gloo)
        return values.tolist()

    def map(self, work: Callable[[T], R], jobs: Sequence[T]) -> list[R]:
        # The jobs are dealt out in turn, like cards, and their results collected in that order.
        by_rank = self.all_gather([work(job) for job in jobs[self.rank :: self.world_size]])
        results = []
        for number in range(len(jobs)):
            turn, rank = divmod(number, self.world_size)
            results.append(by_rank[rank][turn])
        return results

    @contextmanager
    def main_first(self) -> Iterator[None]:
        # The others wait at a barrier, which the main process reaches only after the block.
        if not self.is_main:
            self.all_max(0)
        yield
        if self.is_main:
            self.all_max(0)

    def require_same(self, facts: Mapping[str, object]) -> None:
        everyone = self.all_gather(facts)
        with self.main_first():
            for rank, theirs in enumerate(everyone):
                differing = [name for name in facts if theirs[name] != facts[name]]
                if differing:
                    raise OptionError(
                        f"processes 0 and {rank} differ in {', '.join(differing)}. Give all "
                        "machines the same command and files, and a shared --savedir and "
                        "--cache-dir."
                    )

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Close the group on an error, so that the other ranks fail at their next collective."""
        try:
            yield
        except BaseException as error:
            # NCCL would wait for work that the others will never do; it ends with the process.
            if self.device.type == "cuda":
                self._owns_default = False
            advice = _CONNECTING if self._gloo is None else ""
            self.close()
            is_lost = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
            if is_lost or isinstance(error, dist.DistError):
                raise PeerError(
                    "another process of this run has failed or cannot be reached, so this one "
                    f"stops. If none gives a cause: {str(error).splitlines()[0][:200]}" + advice
                ) from None
            raise

    def close(self) -> None:
        if self._owns_default and dist.is_initialized():
            dist.destroy_process_group()
        elif self._gloo is not None:
            dist.destroy_process_group(self._gloo)
        self._gloo = None
        self._owns_default = False


def _own_device(device: torch.device, launch: Launch) -> torch.device:
    if device.type == "cpu":
        return device
    if device.type != "cuda" or device.index is not None:
        raise OptionError(
            f"--device {device} is one device, but each process needs its own. Use cpu or cuda, "
            "and choose cards with CUDA_VISIBLE_DEVICES."
        )
    gpus = torch.cuda.device_count()
    if launch.local_size > gpus:
        raise OptionError(
            f"{launch.local_size} processes need a GPU each, and this machine has {gpus}. "
            "Lower torchrun's --nproc-per-node, or use --device cpu."
        )
    return torch.device("cuda", launch.local_rank)


def _connect(device: torch.device, launch: Launch) -> None:
    store, rank, size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    store = dist.PrefixStore(_new_prefix(store, launch), store)  # type: ignore[attr-defined]
    store.set(f"device/{rank}", device.type)
    if len(set(store.multi_get([f"device/{other}" for other in range(size)]))) > 1:
        raise OptionError("some of this run's processes have a GPU and some do not. Add --gpu.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device)
    else:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def _new_prefix(store: Any, launch: Launch) -> str:
    """Agree on a new key prefix: after a restart, torchrun's store still holds stale addresses.

    Each node has its own restart count, so rank 0 picks a random prefix and tells the others.
    """
    name = uuid.uuid4().hex
    if launch.rank > 0:
        store.set(f"xlm/process/{launch.rank}", name)
        prefix: str = store.get(f"xlm/prefix/{name}").decode()
        store.add(f"xlm/told/{prefix}", 1)
        return prefix
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(f"xlm/told/{name}", 0) < launch.world_size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("not every process has started")
        for rank in range(1, launch.world_size):
            # The name may still be that of a process from before the restart, hence the loop.
            process = store.get(f"xlm/process/{rank}").decode()
            store.set(f"xlm/prefix/{process}", name)
        time.sleep(0.02)
    return name
