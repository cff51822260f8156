"""Preparing a run's data: from what the user named to tokenized corpora."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from xlm.checkpoint import Checkpoint
from xlm.config import TrainOptions
from xlm.config.templates import templates_of
from xlm.data.cache import Cache
from xlm.data.corpus import Corpus, pairs_of
from xlm.data.encoded import encode_source
from xlm.data.holdout import choose_held_out
from xlm.data.languages import Languages
from xlm.data.record_sources import find_records, with_tag_values
from xlm.data.sources import (
    ReadOptions,
    Source,
    absolute,
    find_sources,
    map_paths,
    named_alike,
)
from xlm.data.vocabulary import VocabularyOptions, learn_vocabulary
from xlm.errors import DataError, OptionError
from xlm.sample import sample_files, sample_specs
from xlm.tasks import task_classes
from xlm.text.tokenizer import Tokenizer
from xlm.training.folder import OUTPUTS
from xlm.training.screening import screen
from xlm.training.teacher import Teacher

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    options: TrainOptions  # with those that the data decides
    tokenizer: Tokenizer
    languages: Languages
    train: Corpus
    valid: Corpus
    digests: dict[str, list[str]]  # of what "train" and "valid" are made from
    notes: list[str]  # what the reader dropped or assumed
    warnings: list[str]  # what looks wrong with the text


def pin_paths(options: TrainOptions) -> TrainOptions:
    """Name the data so that it can be found again: from any folder, and after a pipe has ended."""
    cache = Cache(options.cache_dir)

    def pinned(specs: Sequence[str]) -> tuple[str, ...]:
        return tuple(map_paths(spec, lambda p: absolute(cache.keep_pipe(p))) for spec in specs)

    teacher = Checkpoint.find(options.teacher).path.absolute() if options.teacher else None
    if teacher and teacher.resolve().parent == Path(options.savedir).expanduser().resolve():
        raise OptionError("the run would replace its --teacher. Choose another --savedir.")
    return dataclasses.replace(
        options,
        train=pinned(options.train),
        valid=pinned(options.valid),
        teacher=str(teacher) if teacher else None,
        cache_dir=options.cache_dir and str(cache.folder),
    )


def find_data(options: TrainOptions) -> tuple[list[Source], list[Source]]:
    """The training and the validation sources."""
    reading = ReadOptions(options.lines, options.columns, options.encoding)
    tasks = task_classes(options.task).values()
    pairs, labels = any(t.reads_pairs for t in tasks), any(t.reads_labels for t in tasks)
    sheets = any(task.reads_tables for task in tasks)
    kinds = dict.fromkeys(
        "labels" if task.reads_labels else "tables" if task.reads_tables else "pairs"
        for task in tasks
    )
    specs = options.train or [s for kind in kinds for s in _sample(Cache(options.cache_dir), kind)]
    templates = templates_of(options)

    def find(specs: Sequence[str], scoring: bool) -> list[Source]:
        aligned = pairs or bool(templates)
        plain = partial(
            find_sources,
            options=reading,
            pairs=aligned,
            labels=labels,
            sheets=sheets,
            scoring=scoring,
        )
        return find_records(specs, reading, templates, plain) if templates else plain(specs)

    train, valid = find(specs, scoring=False), find(options.valid, scoring=True)
    valid = [named_alike(source, [each.languages for each in train]) for source in valid]
    outputs = {(Path(options.savedir) / name).resolve() for name in OUTPUTS}
    for path in (path for source in train + valid for path in source.paths):
        if path.resolve() in outputs:
            raise DataError(
                f"{path} is data, but the run would write it. Choose another --savedir."
            )
    if pairs and not pairs_of(train):
        raise DataError(
            f"--task {options.task} needs sentence pairs, but --train names only plain text. "
            "Give a table (en,de=pairs.tsv) or two aligned files (en,de=train.en,train.de); "
            "unnamed files pair up only if they share a stem."
        )
    return train, valid


def pin_templates(options: TrainOptions) -> TrainOptions:
    """Store their content in a new run's options, with the tags that its data uses."""
    if not (templates := templates_of(options).values()):
        return dataclasses.replace(options, template_text=())
    train, _ = find_data(options)
    texts = dict.fromkeys(with_tag_values(template, train).text for template in templates)
    return dataclasses.replace(options, template_text=tuple(texts))


def _sample(cache: Cache, kind: str) -> list[str]:
    files = sample_files(kind)

    def build(folder: Path) -> None:
        for name, text in files.items():
            (folder / name).write_bytes(text.encode())

    return sample_specs(cache.entry("sample", files, build), kind)


def held_out(train: Sequence[Source], valid: Sequence[Source], cache: Cache) -> frozenset[str]:
    digests = [source.digest for source in train]
    return frozenset(() if valid else cache.json("held", digests, lambda: choose_held_out(train)))


def prepare_data(
    options: TrainOptions,
    train: Sequence[Source],
    valid: Sequence[Source],
    tokenizer: Tokenizer | None = None,
    known_languages: Iterable[str] = (),
    init: TrainOptions | None = None,
) -> Data:
    """Without a `tokenizer`, one is learnt. `known_languages` keep their places.

    `init` are the options of the model that the run starts from.
    """
    cache = Cache(options.cache_dir)
    digests = [source.digest for source in train]
    # This reads everything once, so a bad file fails before any slow work.
    warnings = screen(train, valid, cache)
    held = held_out(train, valid, cache)
    pairs = pairs_of(train)
    tasks = task_classes(options.task).values()
    controls = [token for task in tasks for token in task.control_tokens(options, pairs)]
    if tokenizer is None:
        wanted = VocabularyOptions(
            options.tokenizer_name,
            options.vocab_size,
            len(controls),
            options.min_freq or 1,
            options.lang_alpha,
        )

        def learn() -> object:
            log.info("Learning a %s vocabulary", wanted.kind)
            return learn_vocabulary(train, held, wanted).to_state()

        inputs = [digests, bool(valid), dataclasses.astuple(wanted)]
        tokenizer = Tokenizer.from_state(cache.json("vocabulary", inputs, learn))
    tokenizer = tokenizer.with_controls(controls)

    teacher = Teacher(options, pairs) if options.teacher else None
    encoded = [encode_source(source, tokenizer, held, cache, teacher) for source in train]
    given = [encode_source(source, tokenizer, frozenset(), cache) for source in valid]
    corpus = Corpus([(each.source, each.sides) for each in encoded])
    validation = Corpus(
        [(each.source, each.sides) for each in given]
        or [(each.source, each.held_out) for each in encoded],
        None if given else held,
    )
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
    return Data(
        options,
        tokenizer,
        Languages(names, tuple(pairs), torch.from_numpy(counts)),
        corpus,
        validation,
        {
            "train": digests + ([teacher.digest] if teacher else []),
            "valid": [source.digest for source in valid] or digests,
        },
        [
            line
            for each in encoded + given
            for line in each.findings.describe(each.source.name, each.source.paths)
        ],
        warnings,
    )
