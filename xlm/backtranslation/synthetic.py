"""--synthetic: pairs whose source a machine wrote, as tagged back-translation.

The tag lets the model learn from the real targets without taking such sources for real text.
"""

import dataclasses
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from xlm.config import TrainOptions
from xlm.data.dataset import Corpus, pairs_of
from xlm.data.formats import ParallelText, ReadOptions, Source
from xlm.data.sources import SYNTHETIC, find_sources, named_alike
from xlm.errors import DataError, OptionError
from xlm.tasks.batch import Batch, Feed
from xlm.tasks.multitask import MultiTaskModel
from xlm.tasks.pairs import Direction
from xlm.tasks.translation import TranslationLM, directions_of
from xlm.text.splitters import SYNTHETIC_TAG

_ADVICE = "To train on these pairs alone, give them as --train, with --directions."


def tagged(task: TranslationLM, source: Tensor) -> Tensor:
    """Append the tag. It goes last, so that the source's positions stay on the diagonal."""
    return F.pad(source, (0, 1), value=task.tokenizer.controls[SYNTHETIC_TAG])


def find_synthetic(
    options: TrainOptions, reading: ReadOptions, train: Sequence[Source]
) -> list[Source]:
    """Return the sources of --synthetic, which must go in directions that the run trains."""
    if "translation" not in options.task.split("+") or not options.translate_share:
        raise OptionError("--synthetic is for --task translation, with a --translate-share.")
    if options.teacher:
        raise OptionError("--teacher would rewrite the real side of --synthetic. Give only one.")
    if not options.train:
        raise OptionError(f"--synthetic needs real pairs in --train. {_ADVICE}")

    real_pairs = pairs_of(train)
    sources = []
    for source in find_sources(options.synthetic, reading, [ParallelText()]):
        source = named_alike(source, real_pairs)
        _check_direction(source, real_pairs, options)
        sources.append(dataclasses.replace(source, role=SYNTHETIC))
    return sources


def _check_direction(
    source: Source, real_pairs: Sequence[Direction], options: TrainOptions
) -> None:
    direction = source.languages
    name = "-".join(direction)
    if len(direction) != 2:
        raise DataError(
            f"--synthetic {source.name}: name two languages, the machine's and then the real "
            "one, as in en,yo=pairs.tsv."
        )
    if direction not in real_pairs and direction[::-1] not in real_pairs:
        raise DataError(f"--synthetic has {name}, and --train has no such pairs. {_ADVICE}")
    if direction not in directions_of(options, real_pairs):
        raise OptionError(
            f"--synthetic trains {name}, which --directions leaves out. Name the language "
            "that the machine wrote first."
        )


def synthetic_feeds(network: MultiTaskModel, corpus: Corpus) -> tuple[TranslationLM, list[Feed]]:
    """Return the task that learns from --synthetic, and a feed for each direction in `corpus`."""
    task = network.by_name["translation"]
    assert isinstance(task, TranslationLM)
    feeds: dict[Direction, Feed] = {}
    for source in corpus.sources:
        source_language, target_language = source.languages
        direction = (source_language, target_language)
        if direction not in feeds:
            feeds[direction] = _feed(task, corpus, direction)
    return task, list(feeds.values())


def _feed(task: TranslationLM, corpus: Corpus, direction: Direction) -> Feed:
    pairs = corpus.only(lambda source: source.languages == direction)
    feed = task.train().pair_feed(pairs, direction, extra_tokens=1)  # room for the tag
    assert feed is not None

    def build(sides: Sequence[Tensor]) -> list[Batch]:
        source, target = sides
        batch = task.pair_batch(tagged(task, source), target, direction)
        return [dataclasses.replace(batch, name=f"{SYNTHETIC}/{'-'.join(direction)}")]

    summary = f"{feed.summary} with a synthetic source"
    return dataclasses.replace(feed, summary=summary, synthetic=True, build=build)
