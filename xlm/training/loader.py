"""Data loading: from the files that the user named to each update's batches."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from xlm import registry
from xlm.checkpoint import Checkpoint
from xlm.config import TrainOptions
from xlm.data.cache import Cache
from xlm.data.dataset import Corpus, distinct_pairs, encode_source, pairs_of
from xlm.data.formats import DataFormat, ReadOptions, Source
from xlm.data.holdout import HeldOut, choose_held_out
from xlm.data.iterators import BPTTIterator, Mixture
from xlm.data.languages import Languages
from xlm.data.sources import SYNTHETIC, absolute, few_pairs, find_sources, map_paths, named_alike
from xlm.data.vocabulary import VocabularyOptions, learn_vocabulary
from xlm.errors import DataError, OptionError, listed
from xlm.evaluation.losses import TaskFeed
from xlm.paths import user_path
from xlm.registry import task_classes
from xlm.tasks.base import Task
from xlm.tasks.batch import Batch, Feed
from xlm.tasks.multitask import MultiTaskModel, data_formats
from xlm.text.tokenizer import Tokenizer
from xlm.training.run_dir import OUTPUTS
from xlm.training.state import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    options: TrainOptions  # including the options that are derived from the data
    tokenizer: Tokenizer
    languages: Languages
    train: Corpus
    valid: Corpus
    synthetic: Corpus
    digests: dict[str, list[str]]  # hashes of the "train" and "valid" sources
    notes: list[str]  # what the reader dropped or assumed
    warnings: list[str]  # what looks wrong with the text
    reader: int  # 1 if its files are read as the first release read them, else 2


def pin_paths(options: TrainOptions) -> TrainOptions:
    """Make data paths absolute and cache piped input, so that a resumed run finds the data."""
    cache = Cache(options.cache_dir)

    def pinned(specs: Sequence[str]) -> tuple[str, ...]:
        return tuple(map_paths(spec, lambda p: absolute(cache.keep_pipe(p))) for spec in specs)

    teacher = Checkpoint.find(options.teacher).path.absolute() if options.teacher else None
    if teacher and teacher.resolve().parent == user_path(options.savedir).resolve():
        raise OptionError("the run would replace its --teacher. Choose another --savedir.")
    return dataclasses.replace(
        options,
        train=pinned(options.train),
        valid=pinned(options.valid),
        synthetic=pinned(options.synthetic),
        teacher=str(teacher) if teacher else None,
        cache_dir=options.cache_dir and str(cache.folder),
    )


def find_data(
    options: TrainOptions, settled: tuple[str, ...] = ()
) -> tuple[list[Source], list[Source]]:
    """Return the training and the validation sources. `settled` is as in `ReadOptions`."""
    reading = ReadOptions(options.lines, options.columns, options.encoding, settled)
    formats = data_formats(options)
    specs = options.train or _sample(formats, Cache(options.cache_dir))
    train = find_sources(specs, reading, formats)
    for each in formats:
        train = each.for_training(train)
    valid = find_sources(options.valid, reading, formats, scoring=True)
    valid = [named_alike(source, [each.languages for each in train]) for source in valid]
    if options.synthetic:
        train += registry.hook("synthetic_sources")(options, reading, train)
    outputs = {(Path(options.savedir) / name).resolve() for name in OUTPUTS}
    for path in (path for source in train + valid for path in source.paths):
        if path.resolve() in outputs:
            raise DataError(
                f"{path} is data, but the run would write it. Choose another --savedir."
            )
    if any(each.parallel for each in formats) and not pairs_of(train):
        raise DataError(
            f"--task {options.task} needs sentence pairs, but --train names only plain text. "
            "Give a table (en,de=pairs.tsv) or two aligned files (en,de=train.en,train.de); "
            "unnamed files pair up only if they share a stem and end in two language codes."
        )
    return train, valid


def with_options_from_files(options: TrainOptions) -> TrainOptions:
    """Return a new run's options, with those that its data formats read from files."""
    decided = (f.options_from_files(lambda: find_data(options)[0]) for f in data_formats(options))
    return dataclasses.replace(options, **{k: v for each in decided for k, v in each.items()})


def _sample(formats: Sequence[DataFormat], cache: Cache) -> list[str]:
    """Write the built-in sample data to the cache, and return its --train arguments."""
    files = {spec: text for each in formats for spec, text in each.sample().items()}

    def build(folder: Path) -> None:
        for spec, text in files.items():
            (folder / spec.partition("=")[2]).write_bytes(text.encode())

    folder = cache.entry("sample", files, build)
    return [map_paths(spec, lambda name: str(folder / name)) for spec in files]


def check_data(train: Sequence[Source], valid: Sequence[Source], cache: Cache) -> list[str]:
    """Return warnings about the text. It reads every file, so a bad one fails early."""
    has_hook = "quick_check" in registry.HOOKS
    return registry.hook("quick_check")(train, valid, cache) if has_hook else []


def held_out(train: Sequence[Source], valid: Sequence[Source], cache: Cache) -> HeldOut:
    if valid:
        return HeldOut()
    ordinary = [source for source in train if not source.role]
    keys = [source.cache_key for source in ordinary]
    texts, by_any_side = cache.json("held", keys, lambda: choose_held_out(ordinary))
    return HeldOut(frozenset(texts), by_any_side)


def _unused(options: TrainOptions, train: Sequence[Source], valid: Sequence[Source]) -> list[str]:
    """Return warnings about named data that no task reads."""
    formats, found = data_formats(options), []
    for sources, use in ((train, "serves only the vocabulary"), (valid, "gives no score")):
        if idle := [s.name for s in sources if not any(each.reads(s) for each in formats)]:
            found.append(
                f"--task {options.task} does not read {listed(idle, 3)}, which {use}. To train on "
                f"plain text too, use --task {options.task}+masked."
            )
    if options.columns and all(source.kind in ("text", "aligned") for source in (*train, *valid)):
        found.append("--columns has no effect, since no file is read as a table.")
    return found


def _validated_pairs(options: TrainOptions, sources: Sequence[Source]) -> list[tuple[str, str]]:
    pairs, named = pairs_of(sources), " ".join([options.best_metric, *options.directions])
    asked = [(a, b) for a, b in pairs if f"{a}-{b}" in named or f"{b}-{a}" in named]
    return pairs if sources[0].options.settled else few_pairs(pairs) + few_pairs(asked)


def prepare_data(
    options: TrainOptions,
    train: Sequence[Source],
    valid: Sequence[Source],
    tokenizer: Tokenizer | None = None,
    known_languages: Iterable[str] = (),
    init: TrainOptions | None = None,
) -> Data:
    """Tokenize the sources, and train a tokenizer first if none is given.

    `known_languages` keep their indices. `init` holds the options of the --init model.
    """
    cache = Cache(options.cache_dir)
    digests = [source.digest for source in train]
    pairs = distinct_pairs(p for f in data_formats(options) for p in f.language_pairs(train))
    warnings = check_data(train, valid, cache) + _unused(options, train, valid)
    held = held_out(train, valid, cache)
    tasks = task_classes(options.task).values()
    controls = [token for task in tasks for token in task.control_tokens(options, pairs)]
    if tokenizer is None:
        kind, size, min_freq = options.tokenizer_name, options.vocab_size, options.min_freq or 1
        wanted = VocabularyOptions(kind, size, len(controls), min_freq, options.lang_alpha)

        def learn() -> object:
            log.info("Learning a %s vocabulary", kind)
            return learn_vocabulary(train, held, wanted).to_state()

        inputs = [[source.cache_key for source in train], bool(valid), dataclasses.astuple(wanted)]
        tokenizer = Tokenizer.from_state(cache.json("vocabulary", inputs, learn))
    tokenizer = tokenizer.with_controls(controls)

    teacher = registry.hook("teacher")(options, pairs) if options.teacher else None
    encoded = [encode_source(source, tokenizer, held, cache, teacher) for source in train]
    given = [encode_source(source, tokenizer, HeldOut(), cache) for source in valid]
    corpus = Corpus([each.train for each in encoded if each.source.role != SYNTHETIC])
    synthetic = Corpus([each.train for each in encoded if each.source.role == SYNTHETIC])
    splits = [each.train for each in given] or [e.held_out for e in encoded if not e.source.role]
    validation = Corpus(splits, None if given else held, _validated_pairs(options, valid or train))
    if not corpus.languages:
        raise DataError("no text is left to train on beside the held-out slice. Give --valid.")

    names = tuple(dict.fromkeys([*known_languages, *(n for each in train for n in each.languages)]))
    if options.lang_embed and (new := [n for n in validation.languages if n not in names]):
        raise DataError(
            f"--valid has text in {', '.join(new)}, which --train lacks, so --lang-embed has no "
            f"embedding for it. Name it as one of {', '.join(names)}, or leave it out."
        )
    counts = np.zeros((len(names), len(tokenizer)), np.int64)
    for language in corpus.languages:
        counts[names.index(language)] = corpus.counts(language)
    for task in tasks:
        options = dataclasses.replace(options, **task.options_from_data(options, corpus, init))
    languages = Languages(names, tuple(pairs), torch.from_numpy(counts))
    made_from = {
        "train": digests + ([teacher.digest] if teacher else []),
        "valid": [source.digest for source in valid] or digests,
    }
    notes = [note for each in encoded + given for note in each.notes]
    parts = options, tokenizer, languages, corpus, validation, synthetic, made_from, notes, warnings
    return Data(*parts, reader=1 if train[0].options.settled else 2)


def update_seeds(seed: int, update: int) -> tuple[int, int]:
    """Return an update's two random seeds: for building its batches, and for dropout."""
    masks, dropout = np.random.SeedSequence([seed, update, 2]).generate_state(2)
    return int(masks), int(dropout)


def _epoch_sizes(groups: Sequence[Sequence[Feed]], synthetic_share: float) -> list[list[int]]:
    """Return each feed's batches an epoch. Real data repeats, so as not to drown in synthetic."""
    synthetic, real = (
        sum(len(feed.batches) for feeds in groups for feed in feeds if feed.synthetic == wanted)
        for wanted in (True, False)
    )
    repeats = max(1, synthetic * (1 / synthetic_share - 1) / max(1, real))
    return [[round(len(f.batches) * (1 if f.synthetic else repeats)) for f in g] for g in groups]


class Loader:
    """Picks the task and feed of each update, and builds its batches."""

    def __init__(self, network: MultiTaskModel, data: Data) -> None:
        self._options = options = network.options
        self._names: list[str] = []
        self.train: list[TaskFeed] = []
        self.valid: list[TaskFeed] = []
        groups: list[Sequence[Feed]] = []

        def add(name: str, task: Task, feeds: Sequence[Feed]) -> None:
            groups.append(feeds)
            self.train += [(task, feed) for feed in feeds]
            self._names += [f"{name}/{feed.name}" for feed in feeds]

        for name, task in network.by_name.items():
            feeds = task.train().feeds(data.train)
            if not feeds:
                raise DataError(f"--train has nothing that the task {name} can read.")
            add(name, task, feeds)
            valid_feeds = task.eval().feeds(data.valid)
            if not valid_feeds and not options.valid:
                message = "Too little text to hold any out: %s validates on what it trains on."
                log.warning(message, name)
                valid_feeds = task.feeds(data.train)
            elif not valid_feeds:
                log.warning("--valid has nothing for the task %s, so it is not validated.", name)
            self.valid += [(task, feed) for feed in valid_feeds]
        if options.synthetic:
            add(SYNTHETIC, *registry.hook("synthetic_feeds")(network, data.synthetic))
        self._dropout = None
        if rate := options.subword_dropout:
            from xlm.training.subword_dropout import SubwordDropout

            marks = [each.marks_tokens for each in data_formats(options) if each.layout]
            if not all(marks):
                raise OptionError("--subword-dropout is for plain text, sentence pairs and tags.")
            self._dropout = SubwordDropout(network.tokenizer, rate, any(marks))
        sizes = _epoch_sizes(groups, options.synthetic_share)
        self._mixture = Mixture(sizes, options.lang_alpha, options.seed)
        real = [[len(f.batches) * (not f.synthetic) for f in feeds] for feeds in groups]
        self._real = Mixture(real, options.lang_alpha, options.seed)
        if options.finetune_share and not 0 < len(self._real) < len(self._mixture):
            raise OptionError("--finetune-share needs real pairs, beside plain or synthetic data.")
        self._ready: dict[tuple[int, int, int], tuple[Task, list[Batch]]] = {}  # by `_pick`

    @property
    def epoch_length(self) -> int:
        return len(self._mixture)

    def next_batches(self, progress: Progress) -> tuple[Task, list[Batch]]:
        pick = self._pick(progress, 0)
        if pick[1] != (planned := self._mixture.pick(progress.epoch, progress.step)[0]):
            for name, change in ((self._names[planned], -1), (self._names[pick[1]], 1)):
                progress.moved[name] = progress.moved.get(name, 0) + change
        return self._ready.pop(pick, None) or self._build(progress, pick)

    def prefetch(self, progress: Progress, ahead: int) -> None:
        """Build a coming update's batches now, while the device is busy."""
        if progress.step + ahead >= self.epoch_length:
            return
        pick = self._pick(progress, ahead)
        if not self.train[pick[1]][0].decodes_batches:  # that must wait for the optimizer's step
            self._ready[pick] = self._build(progress, pick)

    def _pick(self, progress: Progress, ahead: int) -> tuple[int, int, int]:
        """Return the update's number, its feed, and the index of its batch."""
        update, share = progress.update + ahead, self._options.finetune_share
        if share and progress.share_spent(self._options, self.epoch_length) >= 1 - share:
            return update, *self._real.pick(*divmod(update, len(self._real)))
        return update, *self._mixture.pick(progress.epoch, progress.step + ahead)

    def _build(self, progress: Progress, pick: tuple[int, int, int]) -> tuple[Task, list[Batch]]:
        update, source, index = pick
        task, feed = self.train[source]
        rng = torch.Generator().manual_seed(update_seeds(self._options.seed, update)[0])
        sides, options = feed.sides(index), task.options
        if self._dropout and task.data_format().marks_tokens:
            sides = self._dropout.with_targets(sides, rng)
        elif self._dropout:
            limits = (options.src_maxlen, options.tgt_maxlen) if sides[1:] else (options.bptt_len,)
            is_stream = isinstance(feed.batches, BPTTIterator)
            sides = tuple(self._dropout(side, min(limits), is_stream, rng) for side in sides)
        if feed.build:
            return task, feed.build(sides)
        if task.decodes_batches:  # a finished run that is extended does not begin its recipe anew
            share = progress.share_spent(options, self.epoch_length)
            task.budget_spent = 1.0 if progress.leg_update else share
        return task, task.batches(sides, feed.languages, rng)

    def passes(self, progress: Progress) -> dict[str, float]:
        """Return how many passes training has made over each feed."""
        served = self._mixture.served(progress.epoch, progress.step)
        return {
            name: (count + progress.moved.get(name, 0)) / len(feed.batches)
            for name, count, (_, feed) in zip(self._names, served, self.train, strict=True)
        }
