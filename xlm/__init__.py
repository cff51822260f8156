"""Causal, masked and translation language models, pretrained from raw text."""

import importlib
from typing import TYPE_CHECKING, Any

from xlm.errors import (
    CheckpointError,
    DataError,
    OptionError,
    StorageError,
    TrainingError,
    XLMError,
    XLMWarning,
)

if TYPE_CHECKING:
    from xlm.data.iterators import BPTTIterator, BucketIterator
    from xlm.inference.filling import Candidate, Filled
    from xlm.model import Classified, Model, Score, load
    from xlm.nn.loss import Loss
    from xlm.tasks import get_model
    from xlm.tasks.base import Task
    from xlm.tasks.batch import Batch
    from xlm.tasks.causal import CausalLM
    from xlm.tasks.classify import Classifier
    from xlm.tasks.masked import MaskedLM
    from xlm.tasks.prompted import PromptedLM
    from xlm.tasks.table import TableLM
    from xlm.tasks.table.encoding import EncodedTable
    from xlm.tasks.translation import TranslationLM
    from xlm.text.tokenizer import Tokenizer
    from xlm.training.stages import train
    from xlm.training.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "BPTTIterator",
    "Batch",
    "BucketIterator",
    "Candidate",
    "CausalLM",
    "CheckpointError",
    "Classified",
    "Classifier",
    "DataError",
    "EncodedTable",
    "Filled",
    "Loss",
    "MaskedLM",
    "Model",
    "OptionError",
    "PromptedLM",
    "Score",
    "StorageError",
    "TableLM",
    "Task",
    "Tokenizer",
    "Trainer",
    "TrainingError",
    "TranslationLM",
    "XLMError",
    "XLMWarning",
    "get_model",
    "load",
    "train",
]

# Imported on first use, so that `--help` answers without torch.
_LAZY = {
    "data.iterators": ("BPTTIterator", "BucketIterator"),
    "inference.filling": ("Candidate", "Filled"),
    "model": ("Classified", "Model", "Score", "load"),
    "nn.loss": ("Loss",),
    "tasks": (
        "CausalLM",
        "Classifier",
        "MaskedLM",
        "PromptedLM",
        "TableLM",
        "Task",
        "TranslationLM",
        "get_model",
    ),
    "tasks.batch": ("Batch",),
    "tasks.table.encoding": ("EncodedTable",),
    "text.tokenizer": ("Tokenizer",),
    "training.stages": ("train",),
    "training.trainer": ("Trainer",),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"xlm.{module}"), name)
    raise AttributeError(f"module 'xlm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
