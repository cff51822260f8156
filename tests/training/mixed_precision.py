"""What the tests of float16 share, in one process and under torchrun."""

from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

import xlm
from tests.support import state_of

READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__"}


class Overflowing(xlm.CausalLM):
    """Its loss is finite and its gradient is not, however small the loss scale is."""

    def losses(self, batch):
        losses = super().losses(batch)
        if self.training:
            for loss in losses.values():
                loss.total.register_hook(lambda gradient: gradient + torch.inf)
        return losses


class ReadCounter(TorchFunctionMode):
    """Counts reads of floating-point tensors. Those of ids and masks stay on the host anyway."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in READS and args[0].is_floating_point():
            self.count += 1
        return function(*args, **kwargs or {})


def count_reads_per_update(trainer):
    """Return a list, to which each update of `trainer` adds its number of reads."""
    train_step = trainer.train_step
    trainer.loader.prefetch = lambda ahead: None  # building batches reads random numbers
    counts = []

    def counting(*arguments):
        with ReadCounter() as counter:
            result = train_step(*arguments)
        counts.append(counter.count)
        return result

    trainer.train_step = counting
    return counts


def edit_progress(folder, **changes):
    """Change the progress that a run's last checkpoint has stored."""
    state = state_of(folder)
    state["progress"] |= changes
    path = Path(folder) / "checkpoint_last.pt"
    path.unlink()  # it may be a hard link to another checkpoint
    torch.save(state, path)
