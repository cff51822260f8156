"""Which of a model's tasks answers a prompt, and what to tell the user if none can."""

import dataclasses
import functools
import hashlib
import itertools
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from xlm.backtranslation.task import BackTranslationLM
from xlm.classify.task import LABEL, Classifier
from xlm.config import GenerateOptions
from xlm.errors import CheckpointError
from xlm.inference.ensemble import Ensemble
from xlm.paths import shell_line
from xlm.prompted.task import WRITE_TARGET, PromptedLM
from xlm.tables.task import NAME_COLUMNS, TableLM, looks_like_table
from xlm.tag.task import TAG, Tagged, Tagger
from xlm.tasks.base import Task
from xlm.tasks.batch import Output, Request
from xlm.tasks.causal import CONTINUE, CausalLM
from xlm.tasks.masked import FILL, MaskedLM, split_pair
from xlm.tasks.translation import FILL_PAIR, TRANSLATE, TranslationLM
from xlm.text.tokenizer import MASK, checked

SomeTask = TypeVar("SomeTask", bound=Task)
Answer = Callable[[Sequence[Request], GenerateOptions], list[list[Output]]]

_PROMPTS_FOR_DIRECTION = 1000

# Each of these completes "It can …".
_USAGE: dict[type, str] = {
    CausalLM: 'continue text (--prompt "Once upon a")',
    MaskedLM: f'fill masks (--prompt "The {MASK} is here.")',
    TranslationLM: (
        f'translate (--prompt TEXT --to LANG) or fill masks in a pair (--prompt "A {MASK}.<TAB>'
        'Ein Hund."), as far as --translate-share let it learn each'
    ),
    BackTranslationLM: "translate (--prompt TEXT --to LANG)",
    Classifier: "label a text (--prompt TEXT) or a pair (--prompt FIRST<TAB>SECOND)",
    Tagger: "tag the words of a sentence (--prompt TEXT)",
    PromptedLM: "write the target of a record, given as a JSON object",
    TableLM: f"name a table's blank or {MASK} columns (--input table.csv)",
}


class TaskFinder:
    """Finds the task for a purpose among those of a model, or says how to train one."""

    def __init__(self, tasks: Mapping[str, Task], path: Path) -> None:
        self._tasks = tasks
        self._path = path

    def translator(self) -> TranslationLM:
        for task in self._all(TranslationLM):
            if task.translates:
                return task
        raise self._not_trained(TRANSLATE, "translation")

    def filler(self, text: str) -> MaskedLM | TranslationLM:
        """Return the task that fills the masks of a text, or of a pair."""
        if not split_pair(text):
            return self._first(MaskedLM, FILL, "masked")
        for task in self._all(TranslationLM):
            if task.learns_masks:
                return task
        raise self._not_trained(FILL_PAIR, "translation")

    def classifier(self) -> Classifier:
        return self._first(Classifier, LABEL, "classify")

    def tagger(self) -> Tagger:
        return self._first(Tagger, TAG, "tag")

    def prompted(self) -> PromptedLM:
        return self._first(PromptedLM, WRITE_TARGET, "prompted")

    def for_prompt(self, prompt: str, options: GenerateOptions) -> tuple[Task, str]:
        """Return the task that `generate` gives a prompt to, and its job."""
        for task in sorted(self._tasks.values(), key=lambda task: -_priority(task, prompt)):
            job = task.job(prompt, options)
            if job:
                return task, job

        # No task takes it, so guess what the user wanted.
        if looks_like_table(prompt):
            raise self._not_trained(NAME_COLUMNS, "table")
        if _looks_like_json(prompt):
            raise self._not_trained(WRITE_TARGET, "prompted")
        if MASK in prompt and split_pair(prompt):
            raise self._not_trained(FILL_PAIR, "translation")
        if MASK in prompt:
            raise self._not_trained(FILL, "masked")
        if options.to or "translation" in self._tasks:
            raise self._not_trained(TRANSLATE, "translation")
        raise self._not_trained(CONTINUE, "causal")

    def _all(self, task_class: type[SomeTask]) -> list[SomeTask]:
        return [task for task in self._tasks.values() if isinstance(task, task_class)]

    def _first(self, task_class: type[SomeTask], purpose: str, task_name: str) -> SomeTask:
        tasks = self._all(task_class)
        if not tasks:
            raise self._not_trained(purpose, task_name)
        return tasks[0]

    def _not_trained(self, purpose: str, task_name: str) -> CheckpointError:
        message = f"this {'+'.join(self._tasks)} model was not trained to {purpose}. "
        usages = [_usage(task) for task in self._tasks.values() if _usage(task)]
        if usages:
            message += f"It can {'; '.join(usages)}. "
        return CheckpointError(
            f"{message}To train one that can {purpose}: xlm train --task {task_name} --train DATA "
            f"--init {shell_line([str(self._path)])} --savedir NEW_FOLDER"
        )


def _usage(task: Task) -> str:
    """Return the usage of the nearest built-in class that the task derives from, if any."""
    for base in type(task).__mro__:
        if base in _USAGE:
            return _USAGE[base]
    return ""


def _priority(task: Task, prompt: str) -> int:
    """Of the tasks that would take a prompt, the highest gets it, and of equals the first."""
    if isinstance(task, TableLM):
        return 2  # It takes only tables, which the others would take for text or a record.
    if isinstance(task, PromptedLM):
        return 1 if _looks_like_json(prompt) else -1
    if isinstance(task, Tagger) and MASK in prompt:
        return -1  # <mask> is a word to tag only if no task fills it.
    return 0


def _looks_like_json(prompt: str) -> bool:
    return prompt.lstrip().startswith("{")


class Seeder:
    """Seeds each prompt by its text and by how often it has come, so batching changes no output."""

    def __init__(self, seed: int | None) -> None:
        self._seed = secrets.randbits(64) if seed is None else seed
        self._occurrences: Counter[bytes] = Counter()

    def requests(self, prompts: Sequence[str]) -> list[Request]:
        requests = []
        for prompt in prompts:
            text = checked(prompt)
            digest = hashlib.blake2b(f"{self._seed} {text}".encode(), digest_size=8).digest()
            self._occurrences[digest] += 1
            # The lowest 32 bits are left for numbering the prompt's samples.
            seed = (int.from_bytes(digest) << 64) + (self._occurrences[digest] << 32)
            requests.append(Request(text, seed))
        return requests


@torch.inference_mode()
def at_each_temperature(
    answer: Answer, requests: Sequence[Request], settings: Sequence[GenerateOptions]
) -> list[list[Output]]:
    """Return each request's outputs under all `settings`, which differ in their temperature."""
    outputs: list[list[Output]] = [[] for _ in requests]
    for options in settings:
        for collected, samples in zip(outputs, answer(requests, options), strict=True):
            for output in samples:
                if len(settings) > 1:
                    details = output.details | {"temperature": options.temperature}
                    output = dataclasses.replace(output, details=details)
                collected.append(output)
    return outputs


class Dispatcher:
    """`generate`: gives each prompt to one of a model's tasks, and collects the outputs."""

    def __init__(
        self,
        tasks: Mapping[str, Task],
        path: Path,
        settings: Sequence[GenerateOptions],
        ensemble: Ensemble,
    ) -> None:
        """`settings` holds the options once for each temperature."""
        self.tasks = list(tasks.values())
        self.options = settings[0]
        self.outputs_per_prompt = len(settings) * self.options.num_samples
        self._finder = TaskFinder(tasks, path)
        self._settings = settings
        self._ensemble = ensemble
        self._seeder = Seeder(self.options.seed)
        self._direction: dict[str, Any] = {}  # --lang and --to, if `settle_direction` chose them

    def __call__(self, prompts: Sequence[str]) -> list[list[Output]]:
        requests = self._seeder.requests(prompts)
        indices_by_job: dict[tuple[Task, str], list[int]] = {}
        for index, request in enumerate(requests):
            task, job = self._finder.for_prompt(request.text, self.options)
            indices_by_job.setdefault((task, job), []).append(index)

        outputs: list[list[Output]] = [[] for _ in requests]
        for (task, job), indices in indices_by_job.items():
            respond = functools.partial(self._ensemble.join(task).respond, job)
            group = [requests[index] for index in indices]
            settings = self._settings
            if job == TRANSLATE:
                settings = [dataclasses.replace(options, **self._direction) for options in settings]
            answers = at_each_temperature(respond, group, settings)
            for index, answer in zip(indices, answers, strict=True):
                outputs[index] = answer
        return outputs

    def settle_direction(self, prompts: Iterable[str]) -> None:
        """Without --to, translate all of a file in the direction that its start suggests."""
        if self.options.to or not any(isinstance(task, TranslationLM) for task in self.tasks):
            return
        sources = []
        for prompt in itertools.islice(filter(str.strip, prompts), _PROMPTS_FOR_DIRECTION):
            if self._finder.for_prompt(prompt.strip(), self.options)[1] == TRANSLATE:
                sources.append(prompt)
        if sources:
            origin, target = self._finder.translator().direction_of(sources, self.options)
            self._direction = {"lang": origin, "to": target}

    def keeps_spacing(self, prompt: str) -> bool:
        """Whether the answer to a line has its indentation, or counts its characters."""
        _, job = self._finder.for_prompt(prompt.strip(), self.options)
        return job in (TRANSLATE, TAG)

    def check(self, prompt: str) -> None:
        """Raise now what answering `prompt` would raise, so that a long file fails early."""
        task, _ = self._finder.for_prompt(prompt, self.options)
        if isinstance(task, TranslationLM | Classifier | PromptedLM | TableLM):
            task.check_prompt(prompt, self.options)

    def blank_outputs(self) -> list[Output]:
        """Return what stands for a blank line of input, with the keys of the other lines."""
        if isinstance(self.tasks[0], Tagger):
            blank = Tagged(words=[], tags=[], spans=[], sentence="").output()
        elif isinstance(self.tasks[0], Classifier):
            blank = Output("", kind="label")
        else:
            blank = Output("")
        return [blank] * self.outputs_per_prompt
