"""Causal, masked and translation language models, pretrained from raw text."""

import importlib
from typing import TYPE_CHECKING, Any

from xlm.config.fields import option
from xlm.errors import (
    CheckpointError,
    DataError,
    OptionError,
    StorageError,
    TrainingError,
    XLMError,
    XLMWarning,
)
from xlm.registry import get_model

if TYPE_CHECKING:
    from xlm.classify.task import Classifier
    from xlm.data.iterators import BPTTIterator, BucketIterator
    from xlm.evaluation.metrics import Metric
    from xlm.inference.filling import Candidate, Filled
    from xlm.model import Classified, Model, Score, load
    from xlm.nn.loss import Loss
    from xlm.prompted.task import PromptedLM
    from xlm.tables.inference import EncodedTable
    from xlm.tables.task import TableLM
    from xlm.tasks.base import Task
    from xlm.tasks.batch import Batch
    from xlm.tasks.causal import CausalLM
    from xlm.tasks.masked import MaskedLM
    from xlm.tasks.translation import TranslationLM
    from xlm.text.tokenizer import Tokenizer
    from xlm.training.trainer import Trainer, train

__version__ = "0.1.0"
__all__ = [
    "BPTTIterator", "Batch", "BucketIterator", "Candidate", "CausalLM", "CheckpointError",
    "Classified", "Classifier", "DataError", "EncodedTable", "Filled", "Loss", "MaskedLM", "Metric",
    "Model", "OptionError", "PromptedLM", "Score", "StorageError", "TableLM", "Task", "Tokenizer",
    "Trainer", "TrainingError", "TranslationLM", "XLMError", "XLMWarning", "get_model", "load",
    "option", "train",
]  # fmt: skip

# Imported on first use, so that `--help` answers without torch.
_LAZY = {
    "classify.task": ("Classifier",),
    "data.iterators": ("BPTTIterator", "BucketIterator"),
    "evaluation.metrics": ("Metric",),
    "inference.filling": ("Candidate", "Filled"),
    "model": ("Classified", "Model", "Score", "load"),
    "nn.loss": ("Loss",),
    "prompted.task": ("PromptedLM",),
    "tables.inference": ("EncodedTable",),
    "tables.task": ("TableLM",),
    "tasks.base": ("Task",),
    "tasks.batch": ("Batch",),
    "tasks.causal": ("CausalLM",),
    "tasks.masked": ("MaskedLM",),
    "tasks.translation": ("TranslationLM",),
    "text.tokenizer": ("Tokenizer",),
    "training.trainer": ("Trainer", "train"),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"xlm.{module}"), name)
    raise AttributeError(f"module 'xlm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
