"""The log-probability of texts, by the task that can score each."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.config import GenerateOptions
from xlm.errors import CheckpointError
from xlm.nn.ops import to_device
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch
from xlm.tasks.translation import TranslationLM
from xlm.text.tokenizer import checked

_TEXTS_AT_ONCE = 512
_TOKENS_AT_ONCE, _LOGITS_AT_ONCE = 1 << 13, 1 << 24
_CROSS_ENTROPIES = (Task.losses, TranslationLM.losses)  # what they score can be told row by row


@dataclasses.dataclass(frozen=True)
class Score:
    """A text's log-probability in nats, summed over its predicted tokens."""

    log_probability: float
    tokens: int

    @property
    def perplexity(self) -> float:
        return math.exp(-self.log_probability / max(1, self.tokens))


def scoring_batches(
    tasks: Mapping[str, Task], text: str, options: GenerateOptions
) -> tuple[Task, list[Batch]]:
    text = checked(text)
    for task in sorted(tasks.values(), key=lambda t: (not t.data.layout, not t.data.parallel)):
        if (batches := task.scoring_batches(text, options)) is not None:
            return task, batches
    raise CheckpointError(
        f"this {'+'.join(tasks)} model cannot score {text[:40]!r}. Causal and masked models score "
        "a text, models that translate score source<TAB>target, and prompted ones a record."
    )


def score_texts(
    tasks: Mapping[str, Task], texts: Sequence[str], options: GenerateOptions
) -> Iterator[Score]:
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        yield from _score_together(tasks, texts[start : start + _TEXTS_AT_ONCE], options)


@torch.inference_mode()
def _score_together(
    tasks: Mapping[str, Task], texts: Sequence[str], options: GenerateOptions
) -> list[Score]:
    """Rows of one length share a batch, so that none needs padding."""
    sums = torch.zeros(len(texts), 2, dtype=torch.float64)  # losses and targets
    waiting: dict[tuple[Task, str, int], list[tuple[int, Batch]]] = {}

    def flush(key: tuple[Task, str, int]) -> None:
        indices, batches = zip(*waiting.pop(key), strict=True)
        owners = torch.tensor(indices).repeat_interleave(
            torch.tensor([len(b.tokens) for b in batches])
        )
        sums.index_add_(0, owners, _row_losses(key[0], batches))

    for index, text in enumerate(texts):
        task, batches = scoring_batches(tasks, text, options)
        for batch in batches:
            key = task, batch.name, batch.tokens.size(1)
            rows = max(1, min(options.batch_size, _TOKENS_AT_ONCE // max(1, key[2])))
            for part in batch.split(rows):
                if not _is_plain(task, part):
                    sums[index] += _own_losses(task, part)
                    continue
                waiting.setdefault(key, []).append((index, part))
                if sum(len(each.tokens) for _, each in waiting[key]) >= rows:
                    flush(key)
    for key in list(waiting):
        flush(key)
    return [Score(-loss, round(targets)) for loss, targets in sums.tolist()]


def _is_plain(task: Task, batch: Batch) -> bool:
    is_usual = type(batch) is Batch and batch.parts is None and batch.added is None
    return is_usual and type(task).losses in _CROSS_ENTROPIES


def _own_losses(task: Task, batch: Batch) -> Tensor:
    named = task.losses(batch)
    # Beside the batch's own loss, the others are auxiliary.
    losses = [named[batch.name]] if batch.name in named else list(named.values())
    total, count = sum(float(each.logged) for each in losses), sum(each.count for each in losses)
    return torch.tensor([total, count], dtype=torch.float64)


def _row_losses(task: Task, batches: Sequence[Batch]) -> Tensor:
    """Return the summed loss and the number of targets of each row of `batches`: [rows, 2]."""
    names = [name for name, value in vars(batches[0]).items() if isinstance(value, Tensor)]
    joined = {name: torch.cat([getattr(each, name) for each in batches]) for name in names}
    batch = dataclasses.replace(batches[0], **joined)  # type: ignore[arg-type]
    wanted, transformer = batch.targets != NO_TARGET, task.transformer.through(batch.adapter)
    hidden, targets = (
        task.hidden(batch, wanted),
        to_device(batch.targets[wanted], transformer.device),
    )
    size = max(1, _LOGITS_AT_ONCE // transformer.config.vocab_size)
    parts = zip(hidden.split(size), targets.split(size), strict=True)
    found = [F.cross_entropy(transformer.logits(h).float(), t, reduction="none") for h, t in parts]
    losses = torch.zeros(wanted.shape, dtype=torch.float64)
    losses[wanted] = torch.cat(found).cpu().double()
    return torch.stack([losses.sum(1), wanted.sum(1)], 1)
