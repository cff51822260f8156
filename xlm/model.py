"""A trained model, as Python users and `xlm generate` see it."""

import hashlib
import math
import os
import secrets
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

import torch

from xlm.checkpoint import Checkpoint
from xlm.config import GenerateOptions
from xlm.errors import CheckpointError, DataError, StorageError
from xlm.hub.exporting import export
from xlm.inference.filling import Candidate, Filled
from xlm.nn.device import pick_device
from xlm.opening import open_checkpoint
from xlm.tasks import BUILT_IN
from xlm.tasks.base import Task
from xlm.tasks.batch import Output, Request
from xlm.tasks.translation import TRANSLATE
from xlm.text.tokenizer import MASK, checked

T = TypeVar("T")


@dataclass(frozen=True)
class Score:
    """A text's log-probability in nats, summed over its predicted tokens."""

    log_probability: float
    tokens: int

    @property
    def perplexity(self) -> float:
        return math.exp(-self.log_probability / max(1, self.tokens))


class Responder:
    """Answers prompts with whichever of a model's tasks each is for."""

    def __init__(self, model: "Model", options: GenerateOptions, job: str | None = None) -> None:
        self._model, self._options, self._job = model, options, job
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._seen: Counter[bytes] = Counter()

    def check(self, prompt: str) -> None:
        """Raise now whatever answering `prompt` would raise."""
        task, job = self._assign(prompt)
        task.check_prompt(job, prompt, self._options)

    def _assign(self, prompt: str) -> tuple[Task, str]:
        """The task and the job for a prompt, or an error that says how to get such a model."""
        tasks, options = self._model.tasks, self._options
        probe = "" if self._job else prompt  # a job that the caller names is not up to the prompt

        def job_of(task: type[Task]) -> str | None:
            job = task.job(probe, options)
            return job if self._job in (None, job) else None

        for task in tasks.values():
            if (job := job_of(type(task))) and task.trained_for(job):
                return task, job
        # Prefer a task that the model has, which then lacks only the right settings.
        for name in sorted(BUILT_IN, key=lambda name: name not in tasks):
            if job := job_of(BUILT_IN[name]):
                break
        usages = "; ".join(task.usage for task in tasks.values() if task.usage)
        raise CheckpointError(
            f"this {'+'.join(tasks)} model was not trained to {job}. "
            + (f"It can {usages}. " if usages else "")
            + f"To train one that can {job}: xlm train --task {name} --train DATA "
            + f"--init {shlex.quote(str(self._model.path))} --savedir NEW_FOLDER"
        )

    @torch.inference_mode()
    def __call__(self, prompts: Sequence[str]) -> list[list[Output]]:
        requests = [self._request(checked(prompt)) for prompt in prompts]
        groups: dict[tuple[Task, str], list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(self._assign(request.text), []).append(index)
        outputs: dict[int, list[Output]] = {}
        for (task, job), indices in groups.items():
            answers = task.respond(job, [requests[index] for index in indices], self._options)
            outputs.update(zip(indices, answers, strict=True))
        return [outputs[index] for index in range(len(prompts))]

    def _request(self, text: str) -> Request:
        """Seeded by the text and how often it has come, not by what else is in the batch."""
        key = hashlib.blake2b(f"{self._seed} {text}".encode(), digest_size=8).digest()
        self._seen[key] += 1
        return Request(text, (int.from_bytes(key) << 64) + (self._seen[key] << 32))


class Model:
    """One string in gives one result, and a list gives a list.

    Options are the flags of `xlm generate`, as keywords. With `num_samples` above 1, each result
    is itself a list.
    """

    def __init__(
        self, checkpoint: Checkpoint, device: str = "auto", task: str | None = None
    ) -> None:
        network = checkpoint.network(task).to(pick_device(device)).eval()
        self.path = checkpoint.path
        self.tokenizer = network.tokenizer
        self.languages = network.languages.names
        self.tasks = network.by_name
        self._network, self._scores = network, checkpoint.scores

    def __repr__(self) -> str:
        return f"<xlm.Model {'+'.join(self.tasks)} ({', '.join(self.languages)}) from {self.path}>"

    def generate(self, prompt: str | Sequence[str] = "", **options: Any) -> Any:
        """Whatever the model was trained to do with `prompt`, as text."""
        return self._texts(prompt, options)

    def translate(self, text: str | Sequence[str], **options: Any) -> Any:
        """`text` in the language `to`."""
        return self._texts(text, options, TRANSLATE)

    def _texts(
        self, text: str | Sequence[str], options: dict[str, Any], job: str | None = None
    ) -> Any:
        respond = Responder(self, GenerateOptions.of(options), job)

        def run(texts: list[str]) -> list[Any]:
            found = [[output.text for output in outputs] for outputs in respond(texts)]
            return [samples if len(samples) > 1 else samples[0] for samples in found]

        return _one_or_many(text, run)

    @overload
    def fill(self, text: str, **options: Any) -> Filled: ...
    @overload
    def fill(self, text: Sequence[str], **options: Any) -> list[Filled]: ...
    def fill(self, text: str | Sequence[str], **options: Any) -> Filled | list[Filled]:
        """Each <mask> in `text`, or in `source<TAB>target`, with its likeliest tokens."""
        respond = Responder(self, GenerateOptions.of(options))

        def run(texts: list[str]) -> list[Filled]:
            for each in texts:
                if MASK not in checked(each):
                    raise DataError(f"{each!r} has no {MASK} to fill.")
            return [
                Filled(
                    output.text,
                    tuple(tuple(Candidate(**c) for c in m) for m in output.details["candidates"]),
                )
                for (output,) in respond(texts)
            ]

        return _one_or_many(text, run)

    @overload
    def score(self, text: str, **options: Any) -> Score: ...
    @overload
    def score(self, text: Sequence[str], **options: Any) -> list[Score]: ...
    def score(self, text: str | Sequence[str], **options: Any) -> Score | list[Score]:
        """How likely `text` is; for `source<TAB>target`, how likely the target given the source."""
        settings = GenerateOptions.of(options)
        return _one_or_many(text, lambda texts: [self._score(checked(t), settings) for t in texts])

    @torch.inference_mode()
    def _score(self, text: str, options: GenerateOptions) -> Score:
        for task in sorted(self.tasks.values(), key=lambda task: not task.reads_pairs):
            if (batches := task.scoring_batches(text, options)) is not None:
                parts = [part for batch in batches for part in batch.split(options.batch_size)]
                losses = [loss for part in parts for loss in task.losses(part).values()]
                return Score(-sum(float(x.logged) for x in losses), sum(x.count for x in losses))
        raise CheckpointError(
            f"this {'+'.join(self.tasks)} model cannot score {text[:40]!r}. Causal and masked "
            "models score a text, and models that translate score source<TAB>target."
        )

    def export(
        self, folder: str | os.PathLike[str], *, as_: str | None = None, overwrite: bool = False
    ) -> Path:
        """Write a folder for transformers. `as_` is causal or masked, where it could be either."""
        path = Path(folder).expanduser()
        if self.path.is_dir() and path.exists() and path.samefile(self.path):
            raise StorageError(f"{path} is the folder that this model came from. Name another.")
        export(self._network, self._scores, path, as_, overwrite)
        return path


def _one_or_many(text: str | Sequence[str], run: Callable[[list[str]], list[T]]) -> T | list[T]:
    return run([text])[0] if isinstance(text, str) else run(list(text))


def load(
    checkpoint: str | os.PathLike[str] = "checkpoints",
    *,
    device: str = "auto",
    task: str | None = None,
) -> Model:
    """Open a checkpoint, a run folder's best, or a Hugging Face folder or name.

    A custom `task` must be named again.
    """
    return Model(open_checkpoint(os.fspath(checkpoint)), device, task)
