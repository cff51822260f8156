"""Aligning a translator's pairs at the start of a run, for its lexicons and for substitution."""

import logging

from xlm.checkpoint import Checkpoint
from xlm.classify.task import Classifier
from xlm.errors import listed
from xlm.lexicon.learning import MOST_CELLS, AlignedPairs
from xlm.lexicon.substitution import Substitution
from xlm.tasks.defaults import Data
from xlm.tasks.multitask import MultiTaskModel
from xlm.tasks.translation import MOST_CALIBRATED, TranslationLM

log = logging.getLogger(__name__)


def align_pairs(
    network: MultiTaskModel, data: Data, earlier: Checkpoint | None, recount: bool = True
) -> list[str]:
    """Give the translator what it takes from aligned pairs. Return notes for the header.

    The lexicons of an `earlier` model are joined with the new ones, or without `recount`, kept.
    """
    options = network.options
    tasks = [task for task in network.by_name.values() if isinstance(task, TranslationLM)]
    if earlier and options.lexicon:
        names = ["-".join(direction) for task in tasks for direction in task.directions]
        _inherit(network, earlier, names + _for_classifiers(network, data, earlier))
    # Without sentence pairs, back-translation has its own word list to start from.
    translators = [task for task in tasks if task.data.parallel and task.directions]
    counts = options.lexicon and recount
    if not translators or not (counts or options.substitution_share):
        return []
    directions = translators[0].directions
    if len(directions) > MOST_CALIBRATED:
        return [f"words are not aligned in more than {MOST_CALIBRATED} --directions: no lexicons"]

    log.info("Aligning words")
    language_pairs = [pair for pair in data.languages.pairs if {pair, pair[::-1]} & {*directions}]
    most_cells = MOST_CELLS / len(language_pairs)
    for pair in language_pairs:
        aligned = AlignedPairs.from_corpus(data.train, network.tokenizer, pair, most_cells)
        if not aligned.texts:
            continue
        if options.substitution_share:
            longest = (options.src_maxlen, options.tgt_maxlen)
            substitution = Substitution(
                aligned, network.tokenizer, options.substitution_share, longest
            )
            for task in translators:
                task.substitutions[pair] = substitution
        for direction, pairs in ((pair, aligned), (pair[::-1], aligned.reversed())):
            if counts and direction in directions:
                name = "-".join(direction)
                lexicon = pairs.lexicon()
                if name in network.lexicons:
                    lexicon = lexicon.joined(network.lexicons[name])
                network.lexicons[name] = lexicon

    sizes = [f"{name} {lexicon.words:,} words" for name, lexicon in network.lexicons.items()]
    return [f"lexicons: {listed(sizes)}"] if counts and sizes else []


def _for_classifiers(network: MultiTaskModel, data: Data, earlier: Checkpoint) -> list[str]:
    """Return the directions in which --translate-train can translate the labelled rows."""
    directions = []
    for task in network.by_name.values():
        if isinstance(task, Classifier):
            for language in data.train.languages:
                directions += task.translated_directions(language, earlier.lexicons)
    return directions


def _inherit(network: MultiTaskModel, earlier: Checkpoint, directions: list[str]) -> None:
    lexicons = earlier.lexicons
    of_base = earlier.base_lexicons if earlier.options.freezes_base else lexicons
    if network.options.freezes_base:
        network.base_lexicons = of_base
    if earlier.options.adapters.keys() != network.options.adapters.keys():
        lexicons = of_base  # What another adapter has learnt is no part of this one.
    for name in directions:
        if name in lexicons:
            network.lexicons[name] = lexicons[name]
