"""What a task needs in order to choose a run's defaults, and what it tells `training/auto.py`."""

import math
from dataclasses import dataclass
from typing import Any

from xlm.data.dataset import Corpus
from xlm.data.languages import Languages
from xlm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Data:
    """A run's tokenized data."""

    tokenizer: Tokenizer
    languages: Languages
    train: Corpus
    valid: Corpus
    synthetic: Corpus  # the pairs of --synthetic
    digests: dict[str, list[str]]  # hashes of the "train" and "valid" sources
    file_layouts: dict[str, Any]  # how each file is read, as a checkpoint stores it
    notes: list[str]  # what the reader dropped or assumed
    warnings: list[str]  # what looks wrong with the text
    # The most tokens that the --init model can read at once. 0 is no bound: a new model is built
    # to fit, and one of ours with rotary positions learns any length.
    context: int = 0
    names_direction: bool = True  # whether the user, and not the alphabet, ordered the pairs' sides
    validates_on_training: bool = False  # whether validation rows are trained on too


@dataclass(frozen=True)
class AutoRules:
    """A task's numbers for fitting a new model to its text. A mixture takes these defaults."""

    # The vocabulary has `types` at 100,000 distinct tokens, and grows with their number to the
    # power `type_growth`, but has at most one type for every `tokens_per_type` tokens.
    types: int = 2600
    type_growth: float = 0.35
    tokens_per_type: int = 1
    # From this many distinct tokens on, an update has at least 2,048 tokens instead of 1,024.
    large_batch_from: float = math.inf
    subword_dropout: float = 0.0  # at 30 passes over the text
    substitution_share: float = 0.0  # at 30 passes too
    rdrop_weight: float = 0.0  # for a timed run that has passes to spare
    spread_masks: bool = False  # for up to three passes; on repeated text it gains little
    count_init: bool = False  # whether counted embeddings help it, on one language
    topic_share: float = 0.0  # of those. With one, they help on several languages too
    link_weight: float = 0.0  # of a token's translations in them
    # The usual learning rate would soon erase counted embeddings. Either it is lowered for them,
    # or they are enlarged.
    slow_counted_embeddings: bool = False
    # A task that learns from labels has only its model and vocabulary fitted. It sets its own
    # batch, budget and regularization.
    fits_training: bool = True
