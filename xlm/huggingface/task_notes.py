"""What an export must know about each built-in task, beyond its `exports_as`."""

from xlm.backtranslation.task import BackTranslationLM
from xlm.classify.task import Classifier
from xlm.errors import CheckpointError
from xlm.prompted.task import PromptedLM
from xlm.tables.task import TableLM
from xlm.tag.task import Tagger
from xlm.tasks.base import Task
from xlm.tasks.mixing import MixingTask
from xlm.tasks.multitask import MultiTaskModel
from xlm.tasks.translation import TranslationLM
from xlm.text.splitters import Characters


def export_obstacle(task: Task) -> str | None:
    """Return why the `exports_as` class would not compute what the task does, if so."""
    if isinstance(task, PromptedLM):
        for encoder in task.encoders.values():
            if encoder.template.add_markers or encoder.template.tag_values:
                return "its template adds the embeddings of markers or tags to the text's"
    return None


def refuse_mixture(network: MultiTaskModel) -> None:
    """Raise if transformers would label otherwise than the model that has been scored."""
    for task in network.by_name.values():
        if isinstance(task, MixingTask) and task.is_mixed:
            raise CheckpointError(
                f"this {task.exports_as} adds character n-grams to its network, and transformers "
                "cannot run those. Keep all of it --as model, or add --no-ngrams for the network "
                "alone, which `xlm evaluate` scores as f1_network and accuracy_network."
            )


def export_opening(task: Task) -> list[int]:
    """Return the ids that a causal model's exported tokenizer puts before a prompt."""
    if isinstance(task, PromptedLM):
        return list(task.layout.frame.opening)
    return task.layout.opening()


def export_length(task: Task) -> int:
    """Return the exported tokenizer's limit: up to it, transformers reads an input as xlm does."""
    if isinstance(task, Classifier):
        return task.longest_row
    return task.context


def written_controls(task: Task) -> list[int]:
    """Return the ids of the special tokens that the task generates, besides <eos>."""
    ids = []
    if isinstance(task, PromptedLM):
        for encoder in task.encoders.values():
            ids += encoder.target_marker_ids[1:]  # The first one ends the prompt.
    return ids


def export_limits(task: Task, kind: str) -> list[str]:
    """List, for the model card, what a transformers class of `kind` cannot do of the task."""
    if isinstance(task, TranslationLM):
        return _translation_limits(task, kind)
    if isinstance(task, Classifier) and kind == task.exports_as:
        return [
            f"It reads {task.longest_row} tokens at once, special ones included. xlm averages the "
            "logits of a longer input's windows; transformers cuts it, with `truncation=True`."
        ]
    if isinstance(task, Tagger) and kind == task.exports_as:
        return _tagger_limits(task)
    if isinstance(task, PromptedLM):
        return [
            "Lay a prompt out yourself, as under Objective: each marker, a space where the "
            "tokenizer adds none, and its text. Placeholders and short forms are not put back."
        ]
    if isinstance(task, TableLM):
        return ["It is the encoder alone, and does not lay out, pool or name columns."]
    return []


def _translation_limits(task: TranslationLM, kind: str) -> list[str]:
    limits = []
    if task.options.translate_share:
        limits.append(f"A {kind} class does not translate. Keep the checkpoint for that.")
    if "+" in task.options.task:  # Another task may have taught it to fill masks.
        return limits
    if isinstance(task, BackTranslationLM):
        limits.append("It has not learnt to fill masks.")
    elif not task.learns_masks and kind == "masked":
        limits.append("It was trained only to translate, so it has not learnt to fill masks.")
    return limits


def _tagger_limits(task: Tagger) -> list[str]:
    limits = [f"xlm reads a sentence of over {task.window_length} tokens in overlapping windows."]
    if task.viterbi:
        limits.append(
            "xlm keeps the likely spans of valid BIO; transformers tags each token alone."
        )
    splitter = task.tokenizer.splitter
    (word_after_space,) = splitter.encode([" a"], continued=True)
    if isinstance(splitter, Characters) or task.tokenizer.encode("a") != word_after_space:
        limits.append("Join words by spaces, which `is_split_into_words` would leave out.")
    return limits
