"""Checks that need no references: of a model's collapse into copying, and of swapped columns."""

import itertools
import logging
import statistics
from collections.abc import Mapping, Sequence

from xlm.backtranslation.words import written_words
from xlm.data.dataset import Corpus
from xlm.metrics.base import Metric
from xlm.metrics.translation import bleu_and_chrf
from xlm.tasks.translation import Direction, TranslationLM

log = logging.getLogger(__name__)

_NEEDS = "a model that back-translates, and text in its languages"
COPIED = Metric("copied", lower_is_better=True, scale=1, slow=True, always=True, needs=_NEEDS)
WRONG_LANGUAGE = Metric(
    "wrong_language", lower_is_better=True, scale=1, slow=True, always=True, needs=_NEEDS
)
ROUND_TRIP = Metric("round_trip_chrf", scale=100, slow=True, title="round-trip chrF", needs=_NEEDS)
ROUND_TRIP_GAIN = Metric(
    "round_trip_gain", scale=100, slow=True, title="round-trip gain over copying", needs=_NEEDS
)

_COPY_OVERLAP = 0.7  # of a translation's words; names and numbers make up far less
_COLLAPSED = 0.5  # of the translations
_CHECKED_PAIRS = 200


def output_scores(
    task: TranslationLM, direction: Direction, sources: Sequence[str], written: Sequence[str]
) -> dict[str, float]:
    """Return the shares of translations that are mostly their source, or not in their language."""
    overlaps = (  # of words: letters, which small tokens are, any two languages may share
        sum(map({*source}.__contains__, output)) / max(1, len(output))
        for source, output in zip(
            map(written_words, sources), map(written_words, written), strict=True
        )
    )
    return {
        COPIED.name: statistics.fmean(overlap >= _COPY_OVERLAP for overlap in overlaps),
        WRONG_LANGUAGE.name: statistics.fmean(
            task.languages.guess(task.tokenizer.encode(text), direction) != direction[1]
            for text in written
        ),
    }


def round_trip_scores(
    sources: Sequence[str], written: Sequence[str], back: Sequence[str]
) -> dict[str, float]:
    """Copying makes a perfect round trip, so the gain leaves out what the way there has kept."""
    references = [[source] for source in sources]
    kept, restored = (
        float(bleu_and_chrf(t, references, ["chrf"])["chrf"]) for t in (written, back)
    )
    return {ROUND_TRIP.name: restored, ROUND_TRIP_GAIN.name: restored - kept}


def collapse_warnings(scores: Mapping[str, float]) -> list[str]:
    shares = {
        name.split("/")[1]: s for name, s in scores.items() if name.endswith(f"/{COPIED.name}")
    }
    return [
        f"{share:.0%} of the {direction} translations copy their source: the run has collapsed "
        "into copying. It needs a better start: more time on a word list (--word-list-share), a "
        "larger dictionary, or sentence pairs."
        for direction, share in shares.items()
        if share >= _COLLAPSED
    ]


def warn_if_swapped(task: TranslationLM, corpus: Corpus, pair: Direction, kind: str) -> None:
    """Warn if each side of most pairs looks like the training text of the other's language."""
    guesses = [
        tuple(task.languages.guess(task.tokenizer.encode(side), pair) for side in sides)
        for sides in itertools.islice(corpus.pair_texts(*pair), _CHECKED_PAIRS)
    ]
    if 2 * guesses.count(pair[::-1]) > len(guesses):
        log.warning(
            "The %s side of the %s pairs looks like %s, and the other way round. Are the columns "
            "swapped?", pair[0], kind, pair[1],
        )  # fmt: skip
