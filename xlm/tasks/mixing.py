"""How much a classifier or a tagger believes its network and its n-grams, by validation data."""

import itertools
from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.data.dataset import Corpus
from xlm.tasks.base import Task
from xlm.text.tokenizer import Tokenizer


class Mixture(NamedTuple):
    """The weights of the two models' logits."""

    network: float
    ngrams: float

    def logits(self, of_network: Tensor, of_ngrams: Tensor) -> Tensor:
        return self.network * of_network + self.ngrams * of_ngrams


NETWORK_ALONE = Mixture(1.0, 0.0)

_NETWORK_WEIGHTS = [step / 10 for step in range(1, 11)]  # never 0: a foreign text needs it
_NGRAM_WEIGHTS = [step / 4 for step in range(1, 13)]
_PULL = 10  # towards the usual weights, in nats, so that a few dozen rows move them little

# The network stays alone if the mixture loses by this many standard errors of a sign test.
_CLEAR_LOSS = 2.0
_FEWEST_FAULTLESS = 30  # rows; a network may label fewer rightly by luck


class MixingTask(Task):
    """A task whose finished model may add n-grams to its network.

    They are counted at the end of a run, and stored as its calibration.
    """

    usual_mixture: ClassVar[Mixture]  # what the weights are pulled towards

    @staticmethod
    def ngram_defaults(tokenizer: Tokenizer) -> dict[str, Any]:
        """A published model is often exported again, so it is left open whether it mixes."""
        is_published = tokenizer.splitter.frame is not None
        return {} if is_published else {"ngrams": True}

    def read_ahead(self, corpus: Corpus) -> None:
        """Read the rows that `count_ngrams` needs. The corpus keeps what it has read."""
        raise NotImplementedError

    def count_ngrams(self, train: Corpus, valid: Corpus) -> dict[str, Any]:
        """Return the calibration: the n-grams of `train`, and their weight by `valid`."""
        raise NotImplementedError

    def _judging_languages(self, valid: Collection[str], counted: Collection[str]) -> list[str]:
        """Return the languages whose validation rows fit the mixture, if one is wanted."""
        if self.options.ngrams is False:
            return []
        # Only languages that it has counted can tell what the n-grams are worth.
        return [language for language in valid if language in counted] or list(valid)

    def _choose_mixture(self, of_network: Tensor, of_ngrams: Tensor, gold: Tensor) -> Mixture:
        """Take validation logits [rows, labels], and the right labels [rows]."""
        is_below_floor = (of_network.argmax(1) == gold).sum() < (of_ngrams.argmax(1) == gold).sum()
        if self.options.ngrams or is_below_floor:
            return fit_mixture(of_network, of_ngrams, gold, self.usual_mixture)
        return NETWORK_ALONE

    @property
    def mixture(self) -> Mixture:
        return Mixture(*self.calibration.get("mixture", NETWORK_ALONE))

    @property
    def is_mixed(self) -> bool:
        return self.mixture != NETWORK_ALONE


def fit_mixture(of_network: Tensor, of_ngrams: Tensor, gold: Tensor, usual: Mixture) -> Mixture:
    """Take logits [rows, labels], and the right labels [rows]."""
    was_right = of_network.argmax(1) == gold
    if was_right.all() and len(gold) >= _FEWEST_FAULTLESS:
        return NETWORK_ALONE

    def cost(mixture: Mixture) -> float:
        loss = F.cross_entropy(mixture.logits(of_network, of_ngrams), gold, reduction="sum")
        distance = 4 * (mixture.network - usual.network) ** 2
        distance += (mixture.ngrams - usual.ngrams) ** 2
        return float(loss) + _PULL * distance

    candidates = itertools.product(_NETWORK_WEIGHTS, _NGRAM_WEIGHTS)
    best = min(itertools.starmap(Mixture, candidates), key=cost)

    is_right = best.logits(of_network, of_ngrams).argmax(1) == gold
    wins = int((is_right & ~was_right).sum())
    losses = int((was_right & ~is_right).sum())
    is_worse = losses - wins >= _CLEAR_LOSS * max(1, wins + losses) ** 0.5
    return NETWORK_ALONE if is_worse else best


def log_shares(label_rows: Tensor) -> Tensor:
    """Return the log of each label's share of the rows, [labels]. Every label counts as seen."""
    return torch.log((label_rows + 1) / (label_rows + 1).sum())
