"""Training under torchrun: a team of processes, and the engines that share an update among them.

Every process builds the whole update's batches and takes its own rows, so the result does not
depend on their number. Tensors travel by DistributedDataParallel or FSDP2. All else travels over
gloo, which needs no GPU to wait, and which fails at once when a process has gone.
"""

import itertools
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from xlm.checkpoint import LAST
from xlm.config.layers import with_preset
from xlm.errors import OptionError, TrainingError
from xlm.evaluation.losses import Tally
from xlm.nn.device import pick_device
from xlm.tasks.batch import Batch
from xlm.tasks.network import Network
from xlm.training.engine import Engine

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_PATIENCE = timedelta(days=7)  # for a leader that is preparing a corpus or saving


class TeammateError(TrainingError):
    """Another process has failed, and has the cause."""


@dataclass(frozen=True)
class Launch:
    """What torchrun tells a process."""

    rank: int
    size: int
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


class Team:
    """The processes of a run; without torchrun, only this one. The leader writes the files."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        values, launch = with_preset(flags), Launch.read()
        self.rank, self.size, self.leads = launch.rank, launch.size, launch.rank == 0
        self.device = _own_device(values.get("device", "auto"), values.get("gpu", False), launch)
        if values.get("shard") and self.size == 1:
            log.warning("--shard does nothing in one process. Start several with torchrun.")
        self._group: Any = None
        self._owns_default = self.size > 1 and not dist.is_initialized()
        with self.closing_on_error():
            if self._owns_default:
                _connect(self.device, launch)
            if self.size > 1:
                self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def engine(self, network: Network, inherited_rows: int) -> Engine:
        if self.size == 1:
            return Engine(network, self.device, inherited_rows)
        return (_Sharded if network.options.shard else _Replicated)(self, network, inherited_rows)

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def largest(self, *numbers: float) -> list[float]:
        """Each number's maximum over the processes. It is also a barrier."""
        values = torch.tensor(numbers, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
        return values.tolist()

    def map(self, work: Callable[[T], R], jobs: Sequence[T]) -> list[R]:
        """Each job is done by one process, and all get the results, in order."""
        done = self.gather([work(job) for job in jobs[self.rank :: self.size]])
        return [done[n % self.size][n // self.size] for n in range(len(jobs))]

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """So that the others find the cache filled, and so that a mistake is reported once."""
        if not self.leads:
            self.largest(0)
        yield
        if self.leads:
            self.largest(0)

    def require_same(self, facts: Mapping[str, object]) -> None:
        everyone = self.gather(facts)
        with self.leader_first():
            for rank, theirs in enumerate(everyone):
                if differing := [name for name in facts if theirs[name] != facts[name]]:
                    raise OptionError(
                        f"processes 0 and {rank} differ in {', '.join(differing)}. Give all "
                        "machines the same command and files, and a shared --savedir and "
                        "--cache-dir."
                    )

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """The others then fail too, as soon as they next wait for this process."""
        try:
            yield
        except BaseException as error:
            # NCCL would wait for work that the others will never do; it ends with the process.
            self._owns_default &= self.device.type != "cuda"
            self.close()
            is_lost = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
            if is_lost or isinstance(error, dist.DistError):
                raise TeammateError(
                    "another process of this run has failed or cannot be reached, so this one "
                    f"stops. If none gives a cause: {str(error).splitlines()[0][:200]}"
                ) from None
            raise

    def close(self) -> None:
        if self._owns_default and dist.is_initialized():
            dist.destroy_process_group()
        elif self._group is not None:
            dist.destroy_process_group(self._group)
        self._group, self._owns_default = None, False


def _own_device(name: str, require_gpu: bool, launch: Launch) -> torch.device:
    device = pick_device(name, require_gpu=require_gpu)
    if device.type == "cpu":
        return device
    if launch.size == 1:
        index = torch.cuda.current_device() if device.type == "cuda" else 0
        return device if device.index is not None else torch.device(device.type, index)
    if device.type != "cuda" or device.index is not None:
        raise OptionError(
            f"--device {name} is one device, but each process needs its own. Use cpu or cuda, "
            "and choose cards with CUDA_VISIBLE_DEVICES."
        )
    if launch.local_size > (gpus := torch.cuda.device_count()):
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
    """torchrun's store outlives a restart, and still holds the addresses of dead processes.

    Machines count their restarts apart, so the leader makes up a prefix and tells the others.
    """
    name = uuid.uuid4().hex
    if launch.rank:
        store.set(f"xlm/process/{launch.rank}", name)
        prefix: str = store.get(f"xlm/prefix/{name}").decode()
        store.add(f"xlm/told/{prefix}", 1)
        return prefix
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(f"xlm/told/{name}", 0) < launch.size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("not every process has started")
        for rank in range(1, launch.size):
            store.set(f"xlm/prefix/{store.get(f'xlm/process/{rank}').decode()}", name)
        time.sleep(0.02)
    return name


class _Root(nn.Module):
    """A task has no one `forward`, and PyTorch's wrappers need to see the computation as one."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, total: Callable[[], Tensor]) -> Tensor:
        return total()


class _Shared(Engine):
    def __init__(self, team: Team, network: Network, inherited_rows: int) -> None:
        self._team = team
        super().__init__(network, team.device, inherited_rows)

    def _deal(self, batches: Sequence[Batch]) -> list[tuple[Batch, bool]]:
        """All make as many passes, of the same kinds. One with no rows repeats some, uncounted."""
        rank, size, dealt = self._team.rank, self._team.size, []
        for _, alike in itertools.groupby(batches, lambda batch: batch.name):
            pieces = []
            for batch in alike:
                share = -(-len(batch.tokens) // size)
                passes = -(-share // (self._options.micro_batch_size or share))
                pieces += batch.split(-(-share // passes))
            for place in range(rank, len(pieces) + -len(pieces) % size, size):
                dealt.append((pieces[min(place, len(pieces) - 1)], place < len(pieces)))
        return dealt

    def _own_seed(self, seed: int) -> int:
        return (seed + self._team.rank) % 2**32

    def to_save(self, tensor: Tensor) -> Tensor:
        return tensor.cpu() if self._team.leads else torch.empty(0)


class _Reaching(torch.autograd.Function):
    """Puts `parameters` in the graph, with no gradient.

    DistributedDataParallel waits for each, and its own search for unused ones makes a GPU wait.
    """

    @staticmethod
    def forward(ctx: Any, total: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return total.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * ctx.count


class _Replicated(_Shared):
    """Each process holds the whole model."""

    def __init__(self, team: Team, network: Network, inherited_rows: int) -> None:
        super().__init__(team, network, inherited_rows)
        self._root = nn.parallel.DistributedDataParallel(
            _Root(network), gradient_as_bucket_view=True
        )
        self._used: set[int] = set()
        for index, parameter in enumerate(self.parameters):
            parameter.register_post_accumulate_grad_hook(
                lambda p, index=index: None if p.grad is None else self._used.add(index)
            )

    def _accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext() if is_last else self._root.no_sync()

    def _forward(self, total: Callable[[], Tensor]) -> Tensor:
        reaching: Tensor = self._root(lambda: _Reaching.apply(total(), *self.parameters))  # type: ignore[no-untyped-call]
        return reaching

    def _combine(self, losses: Tally, norm: float) -> tuple[Tally, float, int]:
        tallies, norms, used = zip(*self._team.gather((losses, norm, self._used)), strict=True)
        for index in set(range(len(self.parameters))).difference(*used):
            self.parameters[index].grad = None  # zeros would still move it, by its momentum
        self._used = set()
        return Tally.of(tallies), norms[0], self._team.size

    def by_owner(self, work: Callable[[Tensor], Tensor], stack: Tensor, rows: int) -> Tensor:
        each = -(-len(stack) // self._team.size)
        own = _padded(work(stack[self._team.rank * each :][:each]), each, rows)
        whole = own.new_empty(self._team.size, *own.shape)
        dist.all_gather(list(whole), own)
        return whole.flatten(0, 1)[: len(stack)]


class _Sharded(_Shared):
    """Each process holds some rows of every weight, and a block is put together as it is used.

    A twin of the network is trained. The network itself has weights only while it is evaluated,
    so that processes can then work apart.
    """

    def _place(self) -> Network:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

        network, twin = self._network, self._network.blank_twin()
        for ours, theirs in zip(_tensors(network), _tensors(twin), strict=True):
            theirs.requires_grad_(ours.requires_grad).data = ours.data
        self._let_go()
        mesh = dist.device_mesh.init_device_mesh(self.device.type, (self._team.size,))
        # Autocast's own copies of the weights would all be kept for the backward pass.
        policy = MixedPrecisionPolicy(self.precision, torch.float32, cast_forward_inputs=False)
        for block in twin.transformer.layers:
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(root := _Root(twin), mesh=mesh)
        self._root = root
        return twin

    def _let_go(self) -> None:
        for parameter in self._network.parameters():
            parameter.data = torch.empty(0, device=self.device)

    def describe(self) -> list[str]:
        return [*super().describe(), "sharded"]

    def _forward(self, total: Callable[[], Tensor]) -> Tensor:
        result: Tensor = self._root(total)
        return result

    def _combine(self, losses: Tally, norm: float) -> tuple[Tally, float, int]:
        tallies, norms = zip(*self._team.gather((losses, norm)), strict=True)
        return Tally.of(tallies), sum(n * n for n in norms) ** 0.5, self._team.size

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        for ours, theirs in zip(_tensors(self._network), _tensors(self.trained), strict=True):
            ours.data = _whole(theirs)
        yield
        self._let_go()

    def to_save(self, tensor: Tensor) -> Tensor:
        # A copy, since what is gathered may be the start of a longer, padded block.
        return super().to_save(_whole(tensor)).clone()

    def to_load(self, tensor: Tensor, parameter: Any) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        if tensor.shape != parameter.shape:
            return tensor
        mesh, placements = parameter.device_mesh, parameter.placements
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)

    def local(self, tensor: Any) -> Tensor:
        rows: Tensor = tensor.to_local()
        return rows

    def _offset(self, weight: Tensor) -> int:
        return self._team.rank * -(-len(weight) // self._team.size)

    def by_owner(self, work: Callable[[Tensor], Tensor], stack: Tensor, rows: int) -> Tensor:
        size, rank = self._team.size, self._team.rank
        each, part = -(-len(stack) // size), -(-rows // size)
        # [owner, matrix, rows, columns] goes out, and [holder, matrix, rows, columns] comes in.
        parts = _exchanged(_padded(stack, size * each, part).unflatten(0, (size, each)))
        owned = parts.transpose(0, 1).flatten(1, 2)[: max(0, len(stack) - rank * each), :rows]
        done = _padded(work(owned), each, size * part).unflatten(1, (size, part))
        return _exchanged(done.transpose(0, 1)).flatten(0, 1)[: len(stack), : stack.size(1)]


def _tensors(network: Network) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]


def _whole(tensor: Any) -> Tensor:
    whole: Tensor = tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole


def _padded(stack: Tensor, matrices: int, rows: int) -> Tensor:
    return F.pad(stack, (0, 0, 0, rows - stack.size(1), 0, matrices - len(stack))).contiguous()


def _exchanged(outgoing: Tensor) -> Tensor:
    incoming = outgoing.new_empty(outgoing.shape)
    dist.all_to_all_single(incoming, outgoing.contiguous())
    return incoming
