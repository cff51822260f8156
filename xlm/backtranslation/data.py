"""What back-translation reads: plain text in named languages, and perhaps a dictionary."""

import dataclasses
import itertools
from collections.abc import Sequence

from xlm.backtranslation.diacritics import with_diacritics
from xlm.backtranslation.options import BackTranslationOptions
from xlm.config import TrainOptions
from xlm.data.dataset import pairs_of
from xlm.data.dictionaries import DICTIONARY
from xlm.data.formats import DataFormat, Source
from xlm.data.languages import UNDETERMINED, Likeness, likeness
from xlm.data.text_files import cache_of
from xlm.errors import DataError
from xlm.sample import sample_pairs
from xlm.tasks.lookup import task_classes

_SAMPLE_LINES = 2500  # of each language: enough to induce the built-in sample's small word list


def has_real_pairs(options: TrainOptions) -> bool:
    """Whether the run also learns from sentence pairs. If not, its pairs are a dictionary."""
    return any(task.data.parallel for task in task_classes(options.task).values())


def is_plain(source: Source) -> bool:
    return len(source.languages) == 1


class PlainText(DataFormat):
    def __init__(self, options: TrainOptions | None = None) -> None:
        self._options = options or TrainOptions()

    def arrange(self, sources: list[Source]) -> list[Source]:
        """Mark the pairs as a dictionary, if no task of the run learns from them."""
        if has_real_pairs(self._options):
            return sources
        arranged = []
        for source in sources:
            if source.parallel_sides:
                source = dataclasses.replace(source, role=DICTIONARY)
            arranged.append(source)
        return arranged

    def for_training(self, sources: list[Source]) -> list[Source]:
        """Give the plain text any diacritics that the pairs have and it lacks."""
        options = self._options
        if not isinstance(options, BackTranslationOptions):
            return sources
        if not options.restore_diacritics or not has_real_pairs(options):
            return sources
        cache = cache_of(options)
        restored = []
        for source in sources:
            # Another task's data, such as labelled rows, stays with its own format.
            if is_plain(source) and not source.format.layout:
                source = with_diacritics(source, sources, cache)
            restored.append(source)
        return restored

    def language_pairs(self, sources: Sequence[Source]) -> list[tuple[str, str]]:
        """Return every pair of the languages that have plain text."""
        languages = _plain_languages(sources)
        _refuse_two_names_for_one_language(languages, sources)
        if len(languages) < 2 and self._paired_languages(sources).isdisjoint(languages):
            raise DataError(
                "back-translation needs plain text in two languages (--train en=a.txt fr=b.txt), "
                "or pairs and plain text in one of their languages (--task "
                "translation+backtranslation --train en,fr=pairs.tsv fr=b.txt). --train has plain "
                f"text in {languages[0] if languages else 'no language'}."
            )
        return list(itertools.combinations(languages, 2))

    def _paired_languages(self, sources: Sequence[Source]) -> set[str]:
        """Return the languages of the sentence pairs. A dictionary does not count."""
        languages: set[str] = set()
        if has_real_pairs(self._options):
            for pair in pairs_of(sources):
                languages.update(pair)
        return languages

    def sample(self) -> dict[str, str]:
        # Each pair gives only one of its sides, so that the two texts are not translations.
        pairs = sample_pairs(("en", "de"), 2 * _SAMPLE_LINES, seed=3)
        return {
            "en=synthetic.en": "".join(f"{english}\n" for english, _ in pairs[0::2]),
            "de=synthetic.de": "".join(f"{german}\n" for _, german in pairs[1::2]),
        }


def _plain_languages(sources: Sequence[Source]) -> list[str]:
    """Return the languages that have plain text, in the order of --train. Each must be named."""
    languages = []
    for source in sources:
        if not is_plain(source):
            continue
        (language,) = source.languages
        if language == UNDETERMINED:
            path = source.paths[0]
            raise DataError(f"back-translation needs the language of {path}, as in yo={path.name}.")
        if language not in languages:
            languages.append(language)
    return languages


def _refuse_two_names_for_one_language(languages: Sequence[str], sources: Sequence[Source]) -> None:
    """With yo=news.txt beside en,yor=pairs.tsv, the text would not help the pairs."""
    for language, source in itertools.product(languages, sources):
        for other in source.languages:
            if language != other and likeness(language, other) >= Likeness.SAME_LANGUAGE:
                raise DataError(
                    f"{language} and {other} name one language. Use one name in --train."
                )
