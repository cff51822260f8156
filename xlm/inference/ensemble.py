"""--ensemble: the further models that decode with a task's own."""

import copy
from collections.abc import Sequence
from typing import TypeVar

from xlm.errors import CheckpointError
from xlm.nn.transformer import Transformer
from xlm.tasks.base import Task
from xlm.tasks.multitask import MultiTaskModel

SomeTask = TypeVar("SomeTask", bound=Task)


class Ensemble:
    def __init__(self, members: Sequence[tuple[str, MultiTaskModel]] = ()) -> None:
        """Each member is an opened model, with the name that the user gave for it."""
        self._members = members

    def join(self, task: SomeTask) -> SomeTask:
        """Return a view of `task` that decodes together with the members."""
        if not self._members:
            return task
        view = copy.copy(task)
        view.ensemble = [_transformer_like(task, name, member) for name, member in self._members]
        return view


def _transformer_like(task: Task, name: str, member: MultiTaskModel) -> Transformer:
    """Return the transformer with which `member` does `task`, if it reads prompts alike."""
    if member.tokenizer.tokens != task.tokenizer.tokens:
        raise CheckpointError(
            f"--ensemble {name} has another vocabulary. Train the members with one, by "
            "--tokenizer CKPT."
        )
    counterparts = [other for other in member.by_name.values() if type(other) is type(task)]
    if not counterparts or _prompt_format(counterparts[0]) != _prompt_format(task):
        raise CheckpointError(
            f"--ensemble {name} differs in its task, --lang-embed, --target-position or --template."
        )
    if member.options.adapter or task.options.adapter:
        raise CheckpointError(
            f"--ensemble {name} cannot be combined, since adapters are not ensembled."
        )
    return counterparts[0].transformer.to(task.transformer.device).eval()


def _prompt_format(task: Task) -> dict[str, object]:
    """Return all that shapes a task's prompts."""
    return {
        "frame": task.layout.frame,
        "embedded_languages": task.languages.names if task.options.lang_embed else (),
        "target_position": task.options.target_position,
        "template": getattr(task.options, "template", ()),
    }
