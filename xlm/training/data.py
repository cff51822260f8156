"""Preparing a run's data: from the files that the user named to tokenized corpora."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from xlm.backtranslation.synthetic import find_synthetic
from xlm.check.inspection import quick_check
from xlm.checkpoint import Checkpoint
from xlm.config import TrainOptions
from xlm.data.cache import Cache
from xlm.data.dataset import Corpus, EncodedSource, distinct_pairs, encode_source, pairs_of
from xlm.data.formats import ALIGNED, TEXT, DataFormat, ReadOptions, Source, stored_files_state
from xlm.data.holdout import HeldOut, choose_held_out
from xlm.data.languages import Languages
from xlm.data.layout import StoredFile
from xlm.data.sources import (
    SYNTHETIC,
    absolute,
    few_pairs,
    find_sources,
    map_paths,
    named_alike,
)
from xlm.data.vocabulary import VocabularyOptions, learn_vocabulary
from xlm.errors import DataError, listed
from xlm.finetune.distill import Teacher
from xlm.tasks.defaults import Data
from xlm.tasks.lookup import task_classes
from xlm.tasks.multitask import data_formats
from xlm.text.tokenizer import Tokenizer
from xlm.training.run_dir import OUTPUTS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sources:
    """A run's files, found but not yet tokenized."""

    train: list[Source]
    valid: list[Source]
    cache: Cache

    @cached_property
    def held_out(self) -> HeldOut:
        """The training text that serves for validation, if there is no --valid."""
        if self.valid:
            return HeldOut()
        # An aid to training, such as a dictionary, is never validated on.
        ordinary = [source for source in self.train if not source.role]
        keys = [source.cache_key for source in ordinary]
        texts, by_any_side = self.cache.json("held", keys, lambda: choose_held_out(ordinary))
        return HeldOut(frozenset(texts), by_any_side)

    def check(self) -> list[str]:
        """Return warnings about the text. This reads every file, so a bad one fails early."""
        return quick_check(self.train, self.valid, self.cache)


def pinned_paths(values: Mapping[str, Any], cache_dir: str | None) -> dict[str, Any]:
    """Return the paths among `values` so that a resumed run finds them, from any folder.

    They become absolute, and piped input is copied to the cache.
    """
    cache = Cache(cache_dir)

    def pin(path: str) -> str:
        return absolute(cache.keep_pipe(path))

    pinned: dict[str, Any] = {}
    for name in ("train", "valid", "synthetic"):
        if values.get(name):
            pinned[name] = tuple(map_paths(spec, pin) for spec in values[name])
    if values.get("teacher"):
        pinned["teacher"] = str(Checkpoint.find(values["teacher"]).path.absolute())
    if values.get("cache_dir"):
        pinned["cache_dir"] = str(cache.folder)
    return pinned


def find_data(
    options: TrainOptions, stored_files: Mapping[str, Sequence[StoredFile]] | None = None
) -> Sources:
    """Find a run's files. Those among a resumed run's `stored_files` are read as they were."""
    cache = Cache(options.cache_dir)
    reading = ReadOptions(options.lines, options.columns, options.encoding, stored_files or {})
    formats = data_formats(options)

    train = find_sources(options.train or _write_sample(formats, cache), reading, formats)
    for data_format in formats:
        train = data_format.for_training(train)
    trained_languages = [source.languages for source in train]
    valid = find_sources(options.valid, reading, formats, scoring=True)
    valid = [named_alike(source, trained_languages) for source in valid]
    if options.synthetic:
        train += find_synthetic(options, reading, train)

    _refuse_overwriting(train + valid, Path(options.savedir))
    if any(data_format.parallel for data_format in formats) and not pairs_of(train):
        raise DataError(
            f"--task {options.task} needs sentence pairs, but --train names only plain text. "
            "Give a table (en,de=pairs.tsv) or two aligned files (en,de=train.en,train.de); "
            "unnamed files pair up only if they share a stem and end in two language codes."
        )
    for source in train + valid:
        source.load_file_layouts(cache)
    return Sources(train, valid, cache)


def _write_sample(formats: Sequence[DataFormat], cache: Cache) -> list[str]:
    """Write the built-in sample data to the cache, and return its --train arguments."""
    texts: dict[str, str] = {}  # by LANG=NAME
    for data_format in formats:
        texts |= data_format.sample()

    def build(folder: Path) -> None:
        for spec, text in texts.items():
            (folder / spec.partition("=")[2]).write_bytes(text.encode())

    folder = cache.entry("sample", texts, build)
    return [map_paths(spec, lambda name: str(folder / name)) for spec in texts]


def _refuse_overwriting(sources: Sequence[Source], savedir: Path) -> None:
    outputs = {(savedir / name).resolve() for name in OUTPUTS}
    for source in sources:
        for path in source.paths:
            if path.resolve() in outputs:
                raise DataError(
                    f"{path} is data, but the run would write it. Choose another --savedir."
                )


def options_from_files(options: TrainOptions) -> dict[str, Any]:
    """Return what a data format must read before it can tokenize, such as a template's content."""
    values: dict[str, Any] = {}
    for data_format in data_formats(options):
        values |= data_format.options_from_files(lambda: find_data(options).train)
    return values


def learn_tokenizer(options: TrainOptions, sources: Sources, size: int) -> Tokenizer:
    """Learn a vocabulary of up to `size` types, with room for the tasks' special tokens."""
    wanted = VocabularyOptions(
        kind=options.tokenizer_name,
        size=size,
        reserved=len(_control_tokens(options, sources)),
        min_freq=options.min_freq or 1,
        lang_alpha=options.lang_alpha,
    )

    def learn() -> object:
        log.info("Learning a %s vocabulary", wanted.kind)
        return learn_vocabulary(sources.train, sources.held_out, wanted).to_state()

    file_keys = [source.cache_key for source in sources.train]
    key = [file_keys, bool(sources.valid), dataclasses.astuple(wanted)]
    return Tokenizer.from_state(sources.cache.json("vocabulary", key, learn))


def _language_pairs(options: TrainOptions, sources: Sources) -> list[tuple[str, str]]:
    pairs = []
    for data_format in data_formats(options):
        pairs += data_format.language_pairs(sources.train)
    return distinct_pairs(pairs)


def _control_tokens(options: TrainOptions, sources: Sources) -> list[str]:
    pairs = _language_pairs(options, sources)
    tokens = []
    for task in task_classes(options.task).values():
        tokens += task.control_tokens(options, pairs)
    return tokens


def prepare_data(
    options: TrainOptions,
    sources: Sources,
    tokenizer: Tokenizer,
    known_languages: Iterable[str] = (),
) -> Data:
    """Tokenize the sources, or load them from the cache. `known_languages` keep their indices."""
    warnings = sources.check() + _unused_data(options, sources)
    pairs = _language_pairs(options, sources)
    tokenizer = tokenizer.with_controls(_control_tokens(options, sources))
    teacher = Teacher(options, pairs) if options.teacher else None

    encoded_train = []
    for source in sources.train:
        encoded_train.append(
            encode_source(source, tokenizer, sources.held_out, sources.cache, teacher)
        )
    encoded_valid = []
    for source in sources.valid:
        encoded_valid.append(encode_source(source, tokenizer, HeldOut(), sources.cache))

    train = Corpus([part.train for part in encoded_train if part.source.role != SYNTHETIC])
    synthetic = Corpus([part.train for part in encoded_train if part.source.role == SYNTHETIC])
    valid = _validation_corpus(options, sources, encoded_train, encoded_valid)
    if not train.languages:
        raise DataError("no text is left to train on beside the held-out slice. Give --valid.")

    names = _language_names(known_languages, sources.train)
    if options.lang_embed:
        _require_embeddings(valid.languages, names)
    counts = np.zeros((len(names), len(tokenizer)), np.int64)
    for language in train.languages:
        counts[names.index(language)] = train.counts(language)

    notes = []
    for part in encoded_train + encoded_valid:
        notes += part.notes
    return Data(
        tokenizer=tokenizer,
        languages=Languages(names, tuple(pairs), torch.from_numpy(counts)),
        train=train,
        valid=valid,
        synthetic=synthetic,
        digests=_digests(sources, teacher),
        file_layouts=stored_files_state(sources.train + sources.valid),
        notes=notes,
        warnings=warnings,
    )


def _validation_corpus(
    options: TrainOptions,
    sources: Sources,
    encoded_train: Sequence[EncodedSource],
    encoded_valid: Sequence[EncodedSource],
) -> Corpus:
    # Of a multi-way corpus's many pairs, a few are validated, and those that a flag names.
    pairs = pairs_of(sources.valid or sources.train)
    flags = " ".join([options.best_metric, *options.directions])
    named = [(a, b) for a, b in pairs if f"{a}-{b}" in flags or f"{b}-{a}" in flags]
    validated_pairs = few_pairs(pairs) + few_pairs(named)
    if encoded_valid:
        return Corpus([part.train for part in encoded_valid], None, validated_pairs)
    splits = [part.held_out for part in encoded_train if not part.source.role]
    return Corpus(splits, sources.held_out, validated_pairs)


def _language_names(known: Iterable[str], sources: Sequence[Source]) -> tuple[str, ...]:
    names = list(known)
    for source in sources:
        names += source.languages
    return tuple(dict.fromkeys(names))


def _require_embeddings(valid_languages: Sequence[str], names: Sequence[str]) -> None:
    unknown = [name for name in valid_languages if name not in names]
    if unknown:
        raise DataError(
            f"--valid has text in {', '.join(unknown)}, which --train lacks, so --lang-embed has "
            f"no embedding for it. Name it as one of {', '.join(names)}, or leave it out."
        )


def _digests(sources: Sources, teacher: Teacher | None) -> dict[str, list[str]]:
    """Hash the data, so that a resumed run notices a change."""
    train = [source.digest for source in sources.train]
    valid = [source.digest for source in sources.valid or sources.train]
    if teacher:
        train.append(teacher.digest)
    return {"train": train, "valid": valid}


def _unused_data(options: TrainOptions, sources: Sources) -> list[str]:
    """Return warnings about named data that no task reads."""
    formats = data_formats(options)
    warnings = []
    for group, effect in (
        (sources.train, "serves only the vocabulary"),
        (sources.valid, "gives no score"),
    ):
        unread = []
        for source in group:
            if not any(data_format.reads(source) for data_format in formats):
                unread.append(source.name)
        if unread:
            warnings.append(
                f"--task {options.task} does not read {listed(unread, 3)}, which {effect}. To "
                f"train on plain text too, use --task {options.task}+masked."
            )
    kinds = {source.kind for source in sources.train + sources.valid}
    if options.columns and kinds <= {TEXT, ALIGNED}:
        warnings.append("--columns has no effect, since no file is read as a table.")
    return warnings
