"""Real processes under torchrun, on loopback. As a script, this file is what they run."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import xlm
from tests.support import ROOT, write
from tests.training.mixed_precision import count_reads_per_update
from xlm.training.run_dir import RunDirectory

ALONE = ["--standalone", "--local-addr", "127.0.0.1"]


def launch(options, *program, **environment):
    """`options` are torchrun's."""
    command = [sys.executable, "-m", "torch.distributed.run", *options, *program]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment |= {"PYTHONFAULTHANDLER": "1"}  # so that a crash says where it happened
    environment |= {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        list(map(str, command)), stderr=subprocess.PIPE, text=True, env=os.environ | environment
    )


def finish(*launchers):
    """Each one's status and standard error. A hang is a failure."""
    try:
        errors = [launcher.communicate(timeout=600)[1] for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()
    return [(launcher.returncode, text) for launcher, text in zip(launchers, errors, strict=True)]


def on_two_nodes(program_of, **environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    nodes = (["--nnodes", 2, "--node-rank", node, *meeting] for node in range(2))
    return finish(*(launch(node, *program_of(n), **environment) for n, node in enumerate(nodes)))


def train_together(processes, runs):
    """`runs` are keywords of `xlm.train`. One launch does them all, since starting is slow."""
    write("runs.json", json.dumps(runs))
    options = [*ALONE, "--nproc-per-node", processes]
    ((status, errors),) = finish(launch(options, "-m", "tests.distributed.launching", "runs.json"))
    assert status == 0, errors


class Sabotaged(xlm.CausalLM):
    """Does SABOTAGE in the second process, at the tenth update of the first attempt."""

    updates = itertools.count(1)

    @classmethod
    def check(cls, options):
        _note_saves()

    def losses(self, batch):
        is_target = (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0")
        if self.training and is_target and next(self.updates) == 10:
            if os.environ["SABOTAGE"] == "error":
                raise MemoryError
            signal.raise_signal(signal.Signals[os.environ["SABOTAGE"]])
        return super().losses(batch)


def _note_saves(save=RunDirectory.save):
    def noted(self, state, *more):
        print(f"process {os.environ['RANK']} saves update {state['iteration']}.", file=sys.stderr)
        return save(self, state, *more)

    RunDirectory.save = noted


def _count_gradient_syncs():
    """Leaves syncs.txt with a mark for each time that the first bucket of gradients travels."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from torch.nn.parallel import DistributedDataParallel

    def hook(group, bucket):
        if bucket.index() == 0 and os.environ["RANK"] == "0":
            with Path("syncs.txt").open("a") as file:
                file.write("x")
        return allreduce_hook(group, bucket)

    def init(self, *args, original=DistributedDataParallel.__init__, **kwargs):
        original(self, *args, **kwargs)
        self.register_comm_hook(None, hook)

    DistributedDataParallel.__init__ = init


def _forbid_functional_gathers():
    """They corrupt gloo's heap, but too seldom for a test to wait for that."""
    from torch.distributed.tensor import DTensor

    def full_tensor(self, original=DTensor.full_tensor):
        assert not self.placements[0].is_shard(), "gathered by a functional collective"
        return original(self)

    DTensor.full_tensor = full_tensor


def _train(flags):
    """Three more keywords ask for an observation, which is left in a file."""
    if flags.pop("count_syncs", False):
        _count_gradient_syncs()
    counts_reads = flags.pop("count_reads", False)
    should_fail = flags.pop("should_fail", False)
    trainer = xlm.Trainer(**flags)
    reads = count_reads_per_update(trainer) if counts_reads else None
    folder = Path(trainer.options.savedir)
    rank = os.environ["RANK"]
    try:
        trainer.fit()
    except xlm.TrainingError as error:
        if not should_fail:
            raise
        write(folder / f"error-{rank}.txt", str(error))
    if counts_reads:
        write(folder / f"reads-{rank}.json", json.dumps(reads))


if __name__ == "__main__":
    _forbid_functional_gathers()
    for run in json.loads(Path(sys.argv[1]).read_bytes()):
        _train(run)
