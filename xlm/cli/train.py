"""`xlm train`."""

import ctypes
import logging
import os
import platform
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from xlm.cli.parser import Parser
from xlm.config.resolve import UserOptions, options_for
from xlm.paths import shell_line

log = logging.getLogger(__name__)

_EXAMPLES = """

examples:
  xlm train --task masked --train corpus.txt --max-epoch 10
  xlm train --task translation --train en,de=pairs.tsv --max-minutes 30
  xlm train --init FacebookAI/xlm-roberta-base --train ne=wiki.txt --savedir ne
  xlm train --re-training checkpoints --max-epoch 20"""


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [--task TASK] [--train DATA ...] [options]"
    parser.description = f"{parser.description}{_EXAMPLES}"
    parser.add_options(options_for(parser.peek("--task")))


def run(flags: dict[str, Any]) -> int:
    UserOptions.read(flags)  # a wrong value need not wait for torch to load

    from xlm.distributed.single import Launch, PeerError
    from xlm.training.trainer import trainers

    launch = Launch.read()
    if launch.rank:
        logging.getLogger("xlm").setLevel(logging.ERROR)  # only the main process logs
    _keep_freed_memory()
    try:
        for trainer, recipe in trainers(flags):
            with _graceful_stop(trainer.request_stop, launch.world_size == 1) as received:
                folder = trainer._train()
            is_last = recipe in (None, folder)
            finished, folder = trainer.finished and is_last, recipe or folder
            del trainer  # so that two stages' models are never in memory at once
            if received:
                break
    except PeerError:
        if launch.local_rank:  # report the error once per machine
            return 1
        raise
    if finished:
        return 0
    log.info("Resume with: %s", _resume_command(folder, flags.get("task", ""), launch.local_size))
    # On a non-zero exit status, torchrun restarts the run or leaves other machines waiting.
    must_succeed = launch.restarts < launch.most_restarts or launch.world_size > launch.local_size
    return 128 + received[0] if received and not must_succeed else 0


def _resume_command(folder: Path, task: str, processes: int) -> str:
    is_plain = str(folder) != "auto" and str(folder)[0] not in "-~"
    words = [*_launcher(processes), "--re-training", str(folder) if is_plain else f"./{folder}"]
    return shell_line([*words, "--task", task] if ":" in task else words)


def _launcher(processes: int) -> list[str]:
    script = Path(sys.argv[0])
    program = [str(script)] if script.name == "train.py" else ["-m", "xlm", "train"]
    if processes > 1:
        return ["torchrun", "--nproc-per-node", str(processes), *program]
    return ["python", *program] if script.suffix == ".py" else ["xlm", "train"]


@contextmanager
def _graceful_stop(request_stop: Callable[[], None], alone: bool) -> Iterator[list[int]]:
    """Stop after the current update on a signal, or at once on a second Ctrl-C; yield signals."""
    received: list[int] = []

    def handle(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        request_stop()
        if not alone:  # torchrun reports the signal, and also sends one when nothing can be saved
            return
        with suppress(OSError):  # not through a stream, which the signal may have interrupted
            os.write(2, b"\nSaving after this update. Ctrl-C again stops at once.\n")

    numbers = [getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP")]
    # Under nohup, a hang-up is meant to be ignored.
    if numbers[2] is None or signal.getsignal(numbers[2]) == signal.SIG_IGN:
        numbers.pop()
    previous = {number: signal.signal(number, handle) for number in numbers if number}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _keep_freed_memory() -> None:
    """Stop glibc from returning freed memory, which each update would page-fault in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
