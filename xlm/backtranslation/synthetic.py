"""--synthetic: pairs whose source a machine wrote, as tagged back-translation.

The tag lets the model learn from the real targets without taking such sources for real text.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from xlm.backtranslation.guards import warn_if_swapped
from xlm.config import TrainOptions
from xlm.data.dataset import Corpus, pairs_of
from xlm.data.formats import ParallelText, ReadOptions, Source
from xlm.data.sources import SYNTHETIC, find_sources, named_alike
from xlm.errors import DataError, OptionError
from xlm.tasks.batch import Batch, Feed
from xlm.tasks.multitask import MultiTaskModel
from xlm.tasks.translation import Direction, TranslationLM, directions_of
from xlm.text.splitters import SYNTHETIC_TAG

_AS_REAL = "To train on these pairs alone, give them as --train, with --directions."


def tagged(task: TranslationLM, source: Tensor) -> Tensor:
    """Append the tag. It goes last, so that the source's positions stay on the diagonal."""
    return F.pad(source, (0, 1), value=task.tokenizer.controls[SYNTHETIC_TAG])


def find_synthetic(
    options: TrainOptions, reading: ReadOptions, train: Sequence[Source]
) -> list[Source]:
    if "translation" not in options.task.split("+") or not options.translate_share:
        raise OptionError("--synthetic is for --task translation, with a --translate-share.")
    if options.teacher:
        raise OptionError("--teacher would rewrite the real side of --synthetic. Give only one.")
    if not options.train:
        raise OptionError(f"--synthetic needs real pairs in --train. {_AS_REAL}")
    real = pairs_of(train)
    found = [
        named_alike(s, real) for s in find_sources(options.synthetic, reading, [ParallelText()])
    ]
    for source in found:
        name = "-".join(source.languages)
        if len(source.languages) != 2:
            raise DataError(
                f"--synthetic {source.name}: name two languages, the machine's and then the real "
                "one, as in en,yo=pairs.tsv."
            )
        if {*source.languages} not in map(set, real):
            raise DataError(f"--synthetic has {name}, and --train has no such pairs. {_AS_REAL}")
        if source.languages not in directions_of(options, real):
            raise OptionError(
                f"--synthetic trains {name}, which --directions leaves out. Name the language "
                "that the machine wrote first."
            )
    return [dataclasses.replace(source, role=SYNTHETIC) for source in found]


def synthetic_feeds(network: MultiTaskModel, corpus: Corpus) -> tuple[TranslationLM, list[Feed]]:
    task = network.by_name["translation"]
    assert isinstance(task, TranslationLM)
    feeds = []
    for origin, target in dict.fromkeys(source.languages for source in corpus.sources):
        direction = origin, target
        own = corpus.only(partial(_goes, direction))
        warn_if_swapped(task, own, direction, SYNTHETIC)
        feed = task.train().pair_feed(own, direction, extra_tokens=1)
        assert feed is not None
        summary, build = (
            f"{feed.summary} with a synthetic source",
            partial(_batches, task, direction),
        )
        feeds.append(dataclasses.replace(feed, summary=summary, synthetic=True, build=build))
    return task, feeds


def _goes(direction: Direction, source: Source) -> bool:
    return source.languages == direction


def _batches(task: TranslationLM, direction: Direction, sides: Sequence[Tensor]) -> list[Batch]:
    batch = task.pair_batch(tagged(task, sides[0]), sides[1], direction)
    return [dataclasses.replace(batch, name=f"{SYNTHETIC}/{'-'.join(direction)}")]
