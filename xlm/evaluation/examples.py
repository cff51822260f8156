"""What a model makes of a few validation texts, for the log and the report."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from xlm.config import GenerateOptions
from xlm.errors import XLMError
from xlm.evaluation.alignment import Pool
from xlm.evaluation.losses import TaskFeed
from xlm.tasks.base import Task
from xlm.tasks.batch import Example, Feed, Request
from xlm.text.tokenizer import Tokenizer

_NEW_TOKENS = 40
_MAPPED_PAIRS = 30


def _examples(task: Task, feed: Feed) -> Iterator[tuple[Task, Feed, Example]]:
    """From the middle batch on, since pairs come longest first."""
    yield from ((task, feed, example) for example in feed.samples)
    for index in range(len(feed.batches) // 2, len(feed.batches)):
        for row in zip(*feed.sides(index), strict=True):
            sides = [ids.tolist() for ids in row]
            if (example := task.example(sides, feed.languages)) is None:
                return
            yield task, feed, example


@torch.no_grad()
def samples_of(feeds: Sequence[TaskFeed], count: int) -> list[dict[str, str]]:
    """The same prompts at every validation, from each feed in turn, decoded greedily."""
    turns = itertools.zip_longest(*itertools.starmap(_examples, feeds))
    examples = filter(None, itertools.chain.from_iterable(turns))
    return [
        {"prompt": example.prompt, "output": output, "expected": example.expected}
        for task, feed, example in itertools.islice(examples, count)
        if (output := _answer(task, example, feed.languages)) is not None
    ]


def _answer(task: Task, example: Example, languages: Sequence[str]) -> str | None:
    origin = next(name for name in languages if name != example.to)
    known = origin if origin in task.languages.names else None
    options = GenerateOptions(
        to=example.to,
        lang=known,
        template=example.template,
        temperature=0,
        max_new_tokens=_NEW_TOKENS,
    )
    if not (job := task.job(example.prompt, options)) or not task.trained_for(job):
        return None
    with warnings.catch_warnings(action="ignore"):
        try:
            return task.respond(job, [Request(example.prompt, 0)], options)[0][0].text
        except XLMError:  # a text that `generate` would refuse must not end a run
            return None


def map_of(pool: Pool, vectors: Sequence[Tensor], tokenizer: Tokenizer) -> dict[str, Any]:
    """Some pairs, placed by the first two principal components of their last layer's vectors."""
    chosen = range(0, len(pool), -(-len(pool) // _MAPPED_PAIRS))
    points = torch.cat([side[-1, chosen] for side in vectors])
    directions, sizes, _ = torch.linalg.svd(points - points.mean(0), full_matrices=False)
    placed = (directions * sizes)[:, :2].view(2, len(chosen), 2)
    return {
        "languages": list(pool.languages),
        "texts": [[tokenizer.decode(side[row]) for row in chosen] for side in pool.sides],
        "points": placed.double().round(decimals=4).tolist(),
    }
