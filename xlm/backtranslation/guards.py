"""Checks that need no references: of a model's collapse into copying, and of misread data."""

import functools
import itertools
import logging
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from xlm.backtranslation.data import is_plain
from xlm.backtranslation.words import written_words
from xlm.data.dataset import Corpus
from xlm.data.dictionaries import DICTIONARY, is_entry
from xlm.data.formats import Source
from xlm.errors import DataError, listed
from xlm.metrics.base import Metric
from xlm.metrics.translation import bleu_and_chrf
from xlm.tasks.defaults import Data
from xlm.tasks.pairs import Direction
from xlm.tasks.translation import TranslationLM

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
METRICS = (COPIED, WRONG_LANGUAGE, ROUND_TRIP, ROUND_TRIP_GAIN)

# A copy has this share of its words from its source. Names and numbers make up far less.
_COPIED_WORDS_SHARE = 0.7
# With this share of copies, most of what the model writes for itself teaches it to copy.
_COLLAPSED_SHARE = 0.5
_CHECKED_PAIRS = 200  # enough for a majority to be clear
_FEWEST_SWAPPED = 8  # fewer pairs may look swapped by chance, if the languages are alike


# The translations


def output_scores(
    task: TranslationLM, direction: Direction, sources: Sequence[str], translations: Sequence[str]
) -> dict[str, float]:
    """Return the shares of translations that are mostly their source, or not in their language."""
    _, target_language = direction
    copies = 0
    in_wrong_language = 0
    for source, translation in zip(sources, translations, strict=True):
        if _is_copy(translation, source):
            copies += 1
        if _guess_language(task, translation, direction) != target_language:
            in_wrong_language += 1
    return {
        COPIED.name: copies / len(translations),
        WRONG_LANGUAGE.name: in_wrong_language / len(translations),
    }


def _is_copy(translation: str, source: str) -> bool:
    # Words are compared, not tokens: small tokens are letters, which any two languages may share.
    source_words = set(written_words(source))
    words = written_words(translation)
    copied_words = [word for word in words if word in source_words]
    return len(copied_words) / max(1, len(words)) >= _COPIED_WORDS_SHARE


def _guess_language(task: TranslationLM, text: str, among: Direction) -> str:
    return task.languages.guess(task.tokenizer.encode(text), among)


def round_trip_scores(
    sources: Sequence[str], translations: Sequence[str], round_trips: Sequence[str]
) -> dict[str, float]:
    """Copying makes a perfect round trip, so the gain leaves out what the way there has kept."""
    kept = _chrf(translations, sources)
    restored = _chrf(round_trips, sources)
    return {ROUND_TRIP.name: restored, ROUND_TRIP_GAIN.name: restored - kept}


def _chrf(hypotheses: Sequence[str], references: Sequence[str]) -> float:
    scores = bleu_and_chrf(hypotheses, [[reference] for reference in references], ["chrf"])
    return float(scores["chrf"])


def collapse_warnings(scores: Mapping[str, float]) -> list[str]:
    """`scores` have names such as backtranslation/en-de/copied."""
    warnings = []
    for name, share in scores.items():
        if name.endswith(f"/{COPIED.name}") and share >= _COLLAPSED_SHARE:
            direction = name.split("/")[1]
            warnings.append(
                f"{share:.0%} of the {direction} translations copy their source: the run has "
                "collapsed into copying. It needs a better start: more time on a word list "
                "(--word-list-share), a larger dictionary, or sentence pairs."
            )
    return warnings


# The data


def refuse_swapped(data: Data, corpus: Corpus) -> None:
    """Raise if each side of most pairs looks like the training text of the other's language."""
    for source, pair, all_rows in _rows_by_source(corpus):
        first, second = pair
        rows = list(itertools.islice(all_rows, _CHECKED_PAIRS))
        swapped_rows = 0
        for row in rows:
            guesses = [data.languages.guess(data.tokenizer.encode(text), pair) for text in row]
            if guesses == [second, first]:
                swapped_rows += 1
        if swapped_rows >= _FEWEST_SWAPPED and 2 * swapped_rows > len(rows):
            raise DataError(
                f"the columns of {source.name} seem swapped: its {first} looks like the other "
                f"files' {second}, and the other way round. Name its languages in the file's "
                f"order, as in {second},{first}=FILE, or pick with --columns. If it is right, "
                "add --trust-data."
            )


def _rows_by_source(
    corpus: Corpus,
) -> Iterator[tuple[Source, Direction, Iterator[tuple[str, str]]]]:
    """Yield each source with each of its pairs of languages, and that pair's texts."""
    for source in corpus.sources:
        of_source = corpus.only(functools.partial(operator.eq, source))
        for pair in of_source.language_pairs:
            yield source, pair, of_source.pair_texts(*pair)


def dictionary_of(corpus: Corpus) -> Corpus:
    """Return the pairs of a run that can use them only as entries of its word lists."""
    return corpus.only(lambda source: source.role == DICTIONARY)


def refuse_sentence_pairs(dictionary: Corpus) -> None:
    """Raise if what would be read as a dictionary is mostly sentences, which no list takes."""
    for source, _, rows in _rows_by_source(dictionary):
        are_entries = [is_entry(row) for row in rows]
        if are_entries.count(False) > are_entries.count(True):
            raise DataError(
                f"{source.name} has sentence pairs, and --task backtranslation takes only a "
                "dictionary of words. To learn from them, use --task "
                "translation+backtranslation. To take only its words, add --trust-data."
            )


def warn_of_unused_pairs(dictionary: Corpus, with_word_list: Collection[frozenset[str]]) -> None:
    for pair in dictionary.language_pairs:
        has_word_list = frozenset(pair) in with_word_list
        unused_rows = 0
        for row in dictionary.pair_texts(*pair):
            if not has_word_list or not is_entry(row):
                unused_rows += 1
        if unused_rows:
            log.warning(
                "%s %s pairs are not trained on. A dictionary of words serves --word-list-share, "
                "and phrases need --task translation+backtranslation.",
                f"{unused_rows:,}",
                "-".join(pair),
            )


def warn_of_aligned_files(corpus: Corpus) -> None:
    """Warn of plain texts that are named as pairs are, such as train.en and train.de."""
    names_by_stem: dict[Path, list[str]] = {}
    for source in corpus.sources:
        if is_plain(source):
            path = source.paths[0]
            names_by_stem.setdefault(path.with_suffix(""), []).append(path.name)
    for names in names_by_stem.values():
        if len(names) > 1:
            log.warning(
                "%s and %s are read as unaligned texts. If their lines translate each other, "
                "--task translation learns far more from them.",
                listed(names[:-1]),
                names[-1],
            )
