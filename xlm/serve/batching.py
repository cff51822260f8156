"""Answering concurrent requests in common batches, on one thread beside the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)  # Requests with equal ones can share a batch.
Result = TypeVar("Result")

_BATCH_CHARACTERS = 16_000  # A batch of as many takes about a second.
_TURN_CHARACTERS = 4_000  # of one request in a batch, so that a document keeps nobody waiting
# Clients that were answered together come back together. A batch waits for as long as they do.
_GATHERING_SECONDS = 0.004
_MOST_GATHERINGS = 10


class QueueFull(Exception):
    pass


@dataclass(eq=False)
class _Job(Generic[Key, Result]):
    key: Key
    texts: Sequence[str]
    done: "asyncio.Future[list[Result]]"
    results: list[Result] = field(default_factory=list)

    def turn(self) -> Sequence[str]:
        """Return the next few texts."""
        end = len(self.results)
        characters = 0
        while end < len(self.texts) and characters < _TURN_CHARACTERS:
            characters += len(self.texts[end]) + 1
            end += 1
        return self.texts[len(self.results) : end]


class Batcher(Generic[Key, Result]):
    def __init__(self, answer: Callable[[Key, list[str]], list[Result]], most_waiting: int) -> None:
        self._answer = answer
        self._most_waiting = most_waiting
        self._waiting = 0
        self._jobs: deque[_Job[Key, Result]] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1)  # The model is not safe for several.

    async def __call__(self, key: Key, texts: Sequence[str]) -> list[Result]:
        if not texts:
            return []
        if self._waiting >= self._most_waiting:
            raise QueueFull
        job: _Job[Key, Result] = _Job(key, texts, asyncio.get_running_loop().create_future())
        self._jobs.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        self._waiting += 1
        try:
            return await job.done
        finally:
            self._waiting -= 1

    async def _work(self) -> None:
        while self._jobs:
            for _ in range(_MOST_GATHERINGS):
                count = len(self._jobs)
                await asyncio.sleep(_GATHERING_SECONDS)
                if len(self._jobs) == count:
                    break
            await self._run(self._next_batch())

    def _next_batch(self) -> list[_Job[Key, Result]]:
        """Take the oldest job, and as many with the same key as fit."""
        batch: list[_Job[Key, Result]] = []
        characters = 0
        for job in list(self._jobs):
            if job.done.cancelled():
                self._jobs.remove(job)
            elif (not batch or job.key == batch[0].key) and characters < _BATCH_CHARACTERS:
                self._jobs.remove(job)
                batch.append(job)
                characters += sum(map(len, job.turn()))
        return batch

    async def _run(self, batch: Sequence[_Job[Key, Result]]) -> None:
        if not batch:
            return
        turns = [job.turn() for job in batch]
        texts = [text for turn in turns for text in turn]
        loop = asyncio.get_running_loop()
        try:
            results = await loop.run_in_executor(self._thread, self._answer, batch[0].key, texts)
        except Exception as error:
            # One client's bad text must not fail the others.
            if len(batch) > 1:
                for job in batch:
                    await self._run([job])
            elif not batch[0].done.cancelled():
                batch[0].done.set_exception(error)
            return
        for job, turn in zip(batch, turns, strict=True):
            job.results += results[: len(turn)]
            del results[: len(turn)]
            if len(job.results) < len(job.texts):
                self._jobs.append(job)
            elif not job.done.cancelled():
                job.done.set_result(job.results)
