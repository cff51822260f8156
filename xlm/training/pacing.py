"""Regularizing a timed run for the passes that it really makes.

Its settings were fitted to a guess at the machine's speed. A slower one repeats the text less, and
would underfit with them.
"""

import logging

from xlm.config import flag
from xlm.errors import listed
from xlm.tasks.multitask import MultiTaskModel
from xlm.tasks.translation import TranslationLM
from xlm.training.auto import RDROP_PASSES, repetition
from xlm.training.loader import Loader
from xlm.training.state import Progress

log = logging.getLogger(__name__)

_REPORTED_AT = 0.1  # of --max-minutes, when the speed has settled
_REPORTED_BELOW = 0.9


class Pacing:
    def __init__(self, network: MultiTaskModel, trained: MultiTaskModel, loader: Loader) -> None:
        """`network` builds the batches. Under torchrun, `trained` may be a copy of it."""
        self._network = network
        self._trained = trained
        self._loader = loader
        self._has_reported = False

    def apply(self, progress: Progress) -> None:
        """Set the dropout and the noise of the next update."""
        options = self._network.options
        expected = options.expected_passes
        if not (options.paced and expected and repetition(expected) and progress.seconds):
            return
        passes = progress.projected_passes(options, self._loader.epoch_length)
        scale = min(1, repetition(passes) / repetition(expected))

        if "dropout" in options.paced:
            self._trained.transformer.set_dropout(scale * options.dropout)
        if "subword_dropout" in options.paced and self._loader.subword_dropout:
            self._loader.subword_dropout.rate = scale * options.subword_dropout
        for task in self._network.by_name.values():
            if not isinstance(task, TranslationLM):
                continue
            if "substitution_share" in options.paced:
                for substitution in task.substitutions.values():
                    substitution.share = scale * options.substitution_share
            # Skipping it gains passes, so a run near the limit uses it in some of its updates.
            task.skips_rdrop = "rdrop_weight" in options.paced and passes < RDROP_PASSES

        if not self._has_reported and progress.share_of_time(options) >= _REPORTED_AT:
            self._has_reported = True
            if scale < _REPORTED_BELOW:
                scaled = [name for name in options.paced if name != "rdrop_weight"]
                log.info(
                    "At this speed the run makes %.1f passes and not %g, so it uses %.0f%% of %s.",
                    passes,
                    expected,
                    100 * scale,
                    listed(map(flag, scaled)),
                )
