"""--ensemble: the further models that decode with a task's own."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from xlm.errors import CheckpointError
from xlm.loading import load_checkpoint
from xlm.nn.transformer import Transformer
from xlm.tasks.base import Task

_opened: WeakKeyDictionary[Task, dict[str, Transformer]] = WeakKeyDictionary()


def partners_of(task: Task, names: Sequence[str]) -> list[Transformer]:
    """Return those checkpoints' transformers. They stay open until `task` is given others."""
    known = _opened.get(task, {})
    _opened[task] = {name: known.get(name) or _open(name, task) for name in names}
    return [_opened[task][name] for name in names]


def _open(name: str, task: Task) -> Transformer:
    checkpoint = load_checkpoint(name)
    is_named = checkpoint.options.task == task.options.task  # so the user has allowed its code
    network = checkpoint.network(task.options.task if is_named else None)
    same = next((each for each in network.by_name.values() if type(each) is type(task)), None)
    if checkpoint.tokenizer.tokens != task.tokenizer.tokens:
        reason = "has another vocabulary. Train the members with one, by --tokenizer CKPT"
    elif same is None or _layout(same) != _layout(task):
        reason = "differs in its task, --lang-embed, --target-position or --template"
    elif network.options.adapter or task.options.adapter:
        reason = "cannot be combined, since adapters are not ensembled"
    else:
        return same.transformer.to(task.transformer.device).eval()
    raise CheckpointError(f"--ensemble {name} {reason}.")


def _layout(task: Task) -> object:
    """Return what shapes a prompt, which all members read alike."""
    options = task.options
    languages = options.lang_embed and task.languages.names
    return task.frame, languages, options.target_position, getattr(options, "template", ())
