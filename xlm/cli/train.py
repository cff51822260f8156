"""`xlm train`."""

import ctypes
import dataclasses
import logging
import os
import pkgutil
import platform
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from xlm.cli.parser import Parser
from xlm.config import TrainOptions, options_class
from xlm.config.presets import read_preset, to_toml
from xlm.config.train import AUTO
from xlm.paths import shell_line
from xlm.registry import TASKS

log = logging.getLogger(__name__)

_EXAMPLES = """

examples:
  xlm train --task masked --train corpus.txt --max-epoch 10
  xlm train --task translation --train en,de=pairs.tsv --max-minutes 30
  xlm train --init FacebookAI/xlm-roberta-base --train ne=wiki.txt --savedir ne
  xlm train --re-training checkpoints --max-epoch 20"""

# What --help shows: these flags, and those of the tasks that --task names.
_COMMON_FLAGS = (
    "task", "train", "valid", "savedir", "preset", "max_epoch", "max_minutes", "max_update",
    "re_training", "init", "vocab_size", "device", "seed", "embed_dim", "layers", "dropout",
    "batch_tokens", "optimizer", "lr", "best_metric",
)  # fmt: skip
_TASK_FLAGS = {
    "causal": ("lines", "bptt_len"),
    "masked": ("lines", "bptt_len", "mask_rate"),
    "translation": ("columns", "directions", "translate_share", "synthetic"),
    "backtranslation": ("directions", "synthetic_share"),
    "classify": ("columns", "labels", "trim_vocab"),
    "tag": ("columns", "labels", "trim_vocab"),
    "prompted": ("columns", "adapter"),
}


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [--task TASK] [--train DATA ...] [options]"
    parser.description = f"{parser.description}{_EXAMPLES}"
    parser.add_argument("--help-all", action="help", help="show every flag and exit")
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check the data, print the run's settings as options.toml, and exit without training",
    )
    task = parser.peek("--task")
    kind = _options_class(task)
    # Without arguments to go by, the parser is for the reference, which has every flag.
    shows_all = not parser.argv or "--help-all" in parser.argv
    parser.add_options(kind, shown=None if shows_all else _flags_for(task, kind))


def _options_class(task: str) -> type[TrainOptions]:
    if ":" not in task:
        return options_class()
    from xlm.tasks.lookup import options_for  # only a custom task's flags need torch

    return options_for(task)


def _flags_for(task: str, kind: type[TrainOptions]) -> set[str]:
    built_in = options_class().declared()
    names = {*_COMMON_FLAGS, *(kind.declared().keys() - built_in.keys())}
    for part in (task or TrainOptions.task).split("+"):
        names.update(_TASK_FLAGS.get(part, ()))
        entry = TASKS.get(part)
        if entry and entry.options:
            task_options = pkgutil.resolve_name(entry.options).declared()
            names |= task_options.keys() - TrainOptions.declared().keys()
    return {name for name in names if not kind.declared()[name].derived}


def run(flags: dict[str, Any]) -> int:
    dry_run = flags.pop("dry_run")
    # A wrong value need not wait for torch to load.
    kind = _options_class(flags.get("task", ""))
    kind.convert(flags)
    read_preset(flags.get("preset", AUTO), kind, task_is_named="task" in flags)

    from xlm.distributed.single import Launch, PeerError

    launch = Launch.read()
    if launch.rank > 0:
        logging.getLogger("xlm").setLevel(logging.ERROR)  # only the main process logs
    try:
        if dry_run:
            _print_options(flags, is_main=launch.rank == 0)
            return 0
        outcome = _train(flags, alone=launch.world_size == 1)
    except PeerError:
        if launch.local_rank > 0:  # report the error once per machine
            return 1
        raise
    if outcome.finished:
        return 0

    command = _resume_command(outcome.folder, flags.get("task", ""), launch.local_size)
    log.info("Resume with: %s", command)
    # On a non-zero exit status, torchrun restarts the run or leaves other machines waiting.
    must_succeed = launch.restarts < launch.most_restarts or launch.world_size > launch.local_size
    if outcome.signals and not must_succeed:
        return 128 + outcome.signals[0]
    return 0


def _print_options(flags: dict[str, Any], is_main: bool) -> None:
    from xlm.training.stages import trainers

    trainer, _ = next(trainers(flags, dry_run=True))
    trainer.close()
    if is_main:
        print(to_toml(trainer.options), end="")


@dataclasses.dataclass(frozen=True)
class _Outcome:
    folder: Path  # to resume from
    finished: bool
    signals: list[int]  # that paused it


def _train(flags: dict[str, Any], alone: bool) -> _Outcome:
    from xlm.training.stages import trainers

    _keep_freed_memory()
    for trainer, recipe_folder in trainers(flags):
        with _graceful_stop(trainer.request_stop, alone) as signals:
            folder = trainer.fit()
        is_last_stage = recipe_folder in (None, folder)
        outcome = _Outcome(recipe_folder or folder, trainer.finished and is_last_stage, signals)
        del trainer  # so that two stages' models are never in memory at once
        if signals:
            break
    return outcome


def _resume_command(folder: Path, task: str, processes: int) -> str:
    name = str(folder)
    if name == "auto" or name.startswith(("-", "~")):  # it would be read as something else
        name = f"./{name}"
    words = [*_launcher(processes), "--re-training", name]
    if ":" in task:  # a custom task is imported only if the command names it
        words += ["--task", task]
    return shell_line(words)


def _launcher(processes: int) -> list[str]:
    """Return the words that start training in the way that the user did."""
    script = Path(sys.argv[0])
    program = [str(script)] if script.name == "train.py" else ["-m", "xlm", "train"]
    if processes > 1:
        return ["torchrun", "--nproc-per-node", str(processes), *program]
    if script.suffix == ".py":
        return ["python", *program]
    return ["xlm", "train"]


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

    numbers = [signal.SIGINT, signal.SIGTERM]
    # Windows has no hang-up, and under nohup it is meant to be ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _keep_freed_memory() -> None:
    """Stop glibc from returning freed memory, which each update would page-fault in again."""
    if platform.libc_ver()[0] != "glibc":
        return
    # These are M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h.
    trim_threshold = -1
    mmap_max = -4
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)
