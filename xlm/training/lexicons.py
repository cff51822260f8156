"""Aligning a translator's words, for its lexicons, substitution and embeddings."""

import logging
from typing import NamedTuple

from xlm.backtranslation.task import BackTranslationLM
from xlm.checkpoint import Checkpoint
from xlm.classify.task import Classifier
from xlm.data.dataset import Corpus
from xlm.errors import listed
from xlm.lexicon.learning import MOST_CELLS, AlignedPairs, WordLinks
from xlm.lexicon.substitution import Substitution
from xlm.tasks.defaults import Data
from xlm.tasks.multitask import MultiTaskModel
from xlm.tasks.translation import MOST_CALIBRATED, TranslationLM

log = logging.getLogger(__name__)

# A model without pairs translates some of its text at the end. This share of the tokens that it
# has trained on takes under a tenth of the run's time.
_SYNTHETIC_SHARE = 0.1
_MOST_SYNTHETIC_TOKENS = 400_000
_FEWEST_SYNTHETIC_TOKENS = 50_000  # for two languages. A shorter run translates too badly.


class Alignment(NamedTuple):
    notes: list[str]  # for the header
    links: WordLinks  # only if the run's embeddings start from them


def align_words(
    network: MultiTaskModel, data: Data, earlier: Checkpoint | None, recount: bool = True
) -> Alignment:
    """Give the translator what it takes from aligned pairs.

    The lexicons of an `earlier` model are joined with the new ones, or without `recount`, kept.
    """
    options = network.options
    tasks = [task for task in network.by_name.values() if isinstance(task, TranslationLM)]
    if earlier and options.lexicon:
        names = ["-".join(direction) for task in tasks for direction in task.directions]
        _inherit(network, earlier, names + _for_classifiers(network, data, earlier))
    wants_links = recount and options.count_init and options.link_weight
    links: WordLinks = {}
    # Without sentence pairs, back-translation has its own word list to start from.
    for task in tasks:
        if wants_links and isinstance(task, BackTranslationLM):
            links |= task.word_links(data.train)
    translators = [task for task in tasks if task.data.parallel and task.directions]
    counts = options.lexicon and recount
    if not translators or not (counts or options.substitution_share or wants_links):
        return Alignment([], links)
    directions = translators[0].directions
    if len(directions) > MOST_CALIBRATED:
        note = f"words are not aligned in more than {MOST_CALIBRATED} --directions: no lexicons"
        return Alignment([note], links)

    log.info("Aligning words")
    language_pairs = [pair for pair in data.languages.pairs if {pair, pair[::-1]} & {*directions}]
    most_cells = MOST_CELLS / len(language_pairs)
    for pair in language_pairs:
        aligned = AlignedPairs.from_corpus(data.train, network.tokenizer, pair, most_cells)
        if not aligned.texts:
            continue
        if wants_links:
            links |= aligned.word_links(network.tokenizer)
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
    return Alignment([f"lexicons: {listed(sizes)}"] if counts and sizes else [], links)


def count_synthetic_lexicons(network: MultiTaskModel, train: Corpus, updates: int) -> None:
    """Give a trained translator that had no pairs the lexicons of its own translations.

    They have the network's knowledge of each word, without its slips in any one sentence.
    """
    for task in network.by_name.values():
        if not (isinstance(task, BackTranslationLM) and task.translates):
            continue
        pairs = [pair for pair in task.languages.pairs if pair in task.directions]
        trained_tokens = updates * network.options.tokens_per_update
        tokens = min(round(_SYNTHETIC_SHARE * trained_tokens), _MOST_SYNTHETIC_TOKENS) // len(pairs)
        if tokens < _FEWEST_SYNTHETIC_TOKENS:
            continue
        for pair in pairs:
            forward = "-".join(pair)
            backward = "-".join(pair[::-1])
            if network.lexicons.keys() & {forward, backward}:  # from the real pairs of --init
                continue
            log.info("Counting a lexicon in the model's own %s translations", forward)
            texts = task.synthetic_pairs(train, pair, tokens)
            aligned = AlignedPairs.synthetic(texts, train, network.tokenizer, pair)
            if aligned.texts:
                network.lexicons[forward] = aligned.lexicon()
                network.lexicons[backward] = aligned.reversed().lexicon()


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
        # A synthetic one would outweigh real pairs, and hold a better network to old mistakes.
        if name in lexicons and not lexicons[name].counts.is_synthetic:
            network.lexicons[name] = lexicons[name]
