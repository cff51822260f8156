"""Routing each prompt to the task that can answer it."""

import dataclasses
import hashlib
import itertools
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from xlm import registry
from xlm.config import GenerateOptions
from xlm.errors import CheckpointError
from xlm.paths import shell_line
from xlm.tasks.base import Task
from xlm.tasks.batch import Output, Request
from xlm.tasks.lookup import get_model
from xlm.text.tokenizer import checked


class Dispatcher:
    """Routes each prompt to one of a model's tasks, and collects the outputs."""

    def __init__(
        self,
        tasks: Mapping[str, Task],
        path: Path,
        each: Sequence[GenerateOptions],
        job: str | None = None,
    ) -> None:
        """`each` holds the options for each temperature. Every prompt is answered at all."""
        self._tasks, self._path, self._each, self._job = tasks, path, each, job
        self._options = options = each[0]
        self.tasks = list(tasks.values())
        self.outputs = len(each) * options.num_samples  # per prompt
        self.blank = self.tasks[0].blank_output()
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._seen: Counter[bytes] = Counter()

    def check(self, prompt: str) -> None:
        """Raise now whatever answering `prompt` would raise."""
        task, job = self._assign(prompt)
        task.check_prompt(job, prompt, self._options)

    def _assign(self, prompt: str) -> tuple[Task, str]:
        """Return the task and job for a prompt, or raise with advice on training such a model."""
        tasks, options = self._tasks, self._options
        probe = "" if self._job else prompt  # an explicit job overrides what the prompt implies

        def job_of(task: type[Task]) -> str | None:
            job = task.job(probe, options)
            return job if self._job in (None, job) else None

        for task in sorted(tasks.values(), key=lambda task: -task.priority(prompt)):
            if (job := job_of(type(task))) and task.trained_for(job):
                return task, job
        # Prefer a task that the model has, which then lacks only the right settings.
        known = {name: get_model(name) for name in registry.TASKS}
        for name in sorted(known, key=lambda n: (-known[n].priority(prompt), n not in tasks)):
            if job := job_of(known[name]):
                break
        usages = "; ".join(task.usage for task in tasks.values() if task.usage)
        raise CheckpointError(
            f"this {'+'.join(tasks)} model was not trained to {job}. "
            + (f"It can {usages}. " if usages else "")
            + f"To train one that can {job}: xlm train --task {name} --train DATA "
            + f"--init {shell_line([str(self._path)])} --savedir NEW_FOLDER"
        )

    @torch.inference_mode()
    def __call__(self, prompts: Sequence[str]) -> list[list[Output]]:
        requests = [self._request(checked(prompt)) for prompt in prompts]
        groups: dict[tuple[Task, str], list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(self._assign(request.text), []).append(index)
        outputs: list[list[Output]] = [[] for _ in prompts]
        for ((task, job), indices), options in itertools.product(groups.items(), self._each):
            answers = task.respond(job, [requests[index] for index in indices], options)
            extra = {"temperature": options.temperature} if len(self._each) > 1 else {}
            for index, outs in zip(indices, answers, strict=True):
                outputs[index] += [dataclasses.replace(o, details=o.details | extra) for o in outs]
        return outputs

    def _request(self, text: str) -> Request:
        """Seed a request by its text and its repeat count, so that batching changes no output."""
        key = hashlib.blake2b(f"{self._seed} {text}".encode(), digest_size=8).digest()
        self._seen[key] += 1
        return Request(text, (int.from_bytes(key) << 64) + (self._seen[key] << 32))
