"""What back-translation reads: plain text in named languages, and perhaps a dictionary."""

import dataclasses
import itertools
from collections.abc import Sequence

from xlm.backtranslation.diacritics import with_diacritics
from xlm.config import TrainOptions
from xlm.data.cache import Cache
from xlm.data.dataset import pairs_of
from xlm.data.formats import DataFormat, Source
from xlm.data.languages import UNDETERMINED, likeness
from xlm.errors import DataError
from xlm.sample import sample_pairs
from xlm.tasks.lookup import task_classes

DICTIONARY = "dictionary"
_SAMPLE_LINES = 2500


def has_real_pairs(options: TrainOptions) -> bool:
    """Whether the run also learns from sentence pairs. If not, its pairs are a dictionary."""
    return any(task.data_format().parallel for task in task_classes(options.task).values())


def is_plain(source: Source) -> bool:
    return len(source.languages) == 1


class PlainText(DataFormat):
    def __init__(self, options: TrainOptions | None = None) -> None:
        self._options = options or TrainOptions()

    def arrange(self, sources: list[Source]) -> list[Source]:
        if has_real_pairs(self._options):
            return sources
        return [dataclasses.replace(s, role=DICTIONARY) if s.parallel_sides else s for s in sources]

    def for_training(self, sources: list[Source]) -> list[Source]:
        options = self._options
        if not (has_real_pairs(options) and getattr(options, "restore_diacritics", False)):
            return sources
        cache = Cache(options.cache_dir)
        return [
            with_diacritics(each, sources, cache)
            if is_plain(each) and not each.format.layout
            else each
            for each in sources
        ]

    def language_pairs(self, sources: Sequence[Source]) -> list[tuple[str, str]]:
        plain = {source.languages[0]: source for source in reversed(sources) if is_plain(source)}
        if UNDETERMINED in plain:
            path = plain[UNDETERMINED].paths[0]
            raise DataError(f"back-translation needs the language of {path}, as in yo={path.name}.")
        names = [*dict.fromkeys(each.languages[0] for each in sources if is_plain(each))]
        every = dict.fromkeys(name for source in sources for name in source.languages)
        for name, other in itertools.product(names, every):
            if name != other and likeness(name, other) > 1:
                raise DataError(f"{name} and {other} name one language. Use one name in --train.")
        paired = itertools.chain(*pairs_of(sources) * has_real_pairs(self._options))
        if len(names) < 2 and not {*names} & {*paired}:
            raise DataError(
                "back-translation needs plain text in two languages (--train en=a.txt fr=b.txt), "
                "or pairs and plain text in one of their languages (--task "
                "translation+backtranslation --train en,fr=pairs.tsv fr=b.txt). --train has plain "
                f"text in {names[0] if names else 'no language'}."
            )
        return list(itertools.combinations(names, 2))

    def sample(self) -> dict[str, str]:
        pairs = sample_pairs(("en", "de"), 2 * _SAMPLE_LINES, seed=3)
        return {
            f"{name}=synthetic.{name}": "".join(f"{pair[side]}\n" for pair in pairs[side::2])
            for side, name in enumerate(("en", "de"))
        }
