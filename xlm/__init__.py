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

if TYPE_CHECKING:
    from xlm.classify.task import Classified, Classifier
    from xlm.data.iterators import BPTTIterator, BucketIterator
    from xlm.decoding.filling import Candidate, Filled
    from xlm.inference.scoring import Score
    from xlm.metrics.base import Metric
    from xlm.mine.margin import Mined
    from xlm.model import Model, load
    from xlm.nn.loss import Loss
    from xlm.prompted.task import PromptedLM
    from xlm.tables.encoder import EncodedTable
    from xlm.tables.task import TableLM
    from xlm.tag.spans import Span
    from xlm.tag.task import Tagged, Tagger
    from xlm.tasks.base import Task
    from xlm.tasks.batch import Batch
    from xlm.tasks.causal import CausalLM
    from xlm.tasks.lookup import get_model
    from xlm.tasks.masked import MaskedLM
    from xlm.tasks.translation import TranslationLM
    from xlm.text.tokenizer import Tokenizer
    from xlm.training.stages import train
    from xlm.training.trainer import Trainer

__version__ = "0.2.0"
__all__ = [
    "BPTTIterator", "Batch", "BucketIterator", "Candidate", "CausalLM", "CheckpointError",
    "Classified", "Classifier", "DataError", "EncodedTable", "Filled", "Loss", "MaskedLM", "Metric",
    "Mined", "Model", "OptionError", "PromptedLM", "Score", "Span", "StorageError", "TableLM",
    "Tagged", "Tagger", "Task", "Tokenizer", "Trainer", "TrainingError", "TranslationLM",
    "XLMError", "XLMWarning", "get_model", "load", "option", "train",
]  # fmt: skip

# Imported on first use, so that `--help` answers without torch.
_LAZY = {
    "classify.task": ("Classified", "Classifier"),
    "data.iterators": ("BPTTIterator", "BucketIterator"),
    "decoding.filling": ("Candidate", "Filled"),
    "inference.scoring": ("Score",),
    "metrics.base": ("Metric",),
    "mine.margin": ("Mined",),
    "model": ("Model", "load"),
    "nn.loss": ("Loss",),
    "prompted.task": ("PromptedLM",),
    "tables.encoder": ("EncodedTable",),
    "tables.task": ("TableLM",),
    "tag.spans": ("Span",),
    "tag.task": ("Tagged", "Tagger"),
    "tasks.base": ("Task",),
    "tasks.batch": ("Batch",),
    "tasks.causal": ("CausalLM",),
    "tasks.lookup": ("get_model",),
    "tasks.masked": ("MaskedLM",),
    "tasks.translation": ("TranslationLM",),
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
