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
from xlm.check.questions import require_sound
from xlm.checkpoint import Checkpoint
from xlm.config import TrainOptions
from xlm.config.train import DATA_OPTIONS
from xlm.data.cache import Cache
from xlm.data.dataset import Corpus, EncodedSource, distinct_pairs, encode_source, pairs_of
from xlm.data.dictionaries import DICTIONARY, with_dictionaries_marked
from xlm.data.formats import DataFormat, ReadOptions, Source, stored_files_state
from xlm.data.holdout import HeldOut, choose_held_out
from xlm.data.languages import Languages
from xlm.data.layout import StoredFile
from xlm.data.overlap import Overlap, find_overlap
from xlm.data.sources import (
    SYNTHETIC,
    absolute,
    few_pairs,
    find_sources,
    map_paths,
    named_alike,
    names_direction,
    spelt_alike,
)
from xlm.data.splits import DEV, TRAIN, Choice, choose_files
from xlm.data.text_files import cache_of
from xlm.data.vocabulary import VocabularyOptions, learn_vocabulary
from xlm.errors import DataError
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
    notes: list[str]  # on the files that were left out, or taken for validation
    keeps_overlap: bool  # whether rows that are in `valid` too are trained on

    @cached_property
    def held_out(self) -> HeldOut:
        """The training text that is not trained on: what `valid` has too, or else a slice."""
        if self.valid and self.keeps_overlap:
            return HeldOut()
        if self.valid:
            self._require_rows_beside_overlap()
            return HeldOut(overlap=frozenset(self.overlap.texts))
        # An aid to training, such as a dictionary, is never validated on.
        ordinary = [source for source in self.train if not source.role]
        keys = [source.cache_key for source in ordinary]
        texts, by_any_side = self.cache.json("held", keys, lambda: choose_held_out(ordinary))
        return HeldOut(frozenset(texts), by_any_side)

    @cached_property
    def trained_valid(self) -> list[Source]:
        """The validation sources that are the very files of some training data, on purpose."""
        valid_files = _files_of(self.valid)
        # One shard of several is different: the others are there to be trained on in its place.
        trained_files: set[Path] = set()
        for source in self.train:
            for side in zip(*source.parts, strict=True):
                files = {path.resolve() for path in side}
                if files <= valid_files:
                    trained_files |= files
        return [source for source in self.valid if _files_of([source]) <= trained_files]

    @cached_property
    def overlap(self) -> Overlap:
        valid = [source for source in self.valid if source not in self.trained_valid]
        if not valid:
            return Overlap(texts=[], rows=[], sizes=[])
        keys = [[source.cache_key for source in sources] for sources in (self.train, valid)]
        return Overlap(*self.cache.json("overlap", keys, lambda: find_overlap(self.train, valid)))

    def _require_rows_beside_overlap(self) -> None:
        overlap = self.overlap
        for source, rows, size in zip(self.train, overlap.rows, overlap.sizes, strict=False):
            if rows == size:
                raise DataError(
                    f"all of {source.name} is in the validation data too, so none of it is left to "
                    "train on. Name other --valid data, or none, which holds out a slice. "
                    "--train-on-all trains on it all the same."
                )

    def check(self) -> list[str]:
        """Return warnings about the text. This reads every file, so a bad one fails early."""
        return quick_check(self.train, self.valid, self.cache)


def _files_of(sources: Iterable[Source]) -> set[Path]:
    files: set[Path] = set()
    for source in sources:
        files.update(path.resolve() for path in source.paths)
    return files


def pinned_paths(values: Mapping[str, Any], cache_dir: str | None) -> dict[str, Any]:
    """Return the paths among `values` so that a resumed run finds them, from any folder.

    They become absolute, and piped input is copied to the cache.
    """
    cache = Cache(cache_dir)

    def pin(path: str) -> str:
        return absolute(cache.keep_pipe(path))

    pinned: dict[str, Any] = {}
    for name in DATA_OPTIONS:
        if values.get(name):
            pinned[name] = tuple(map_paths(spec, pin) for spec in values[name])
    if values.get("teacher"):
        pinned["teacher"] = str(Checkpoint.find(values["teacher"]).path.absolute())
    if values.get("cache_dir"):
        pinned["cache_dir"] = str(cache.folder)
    return pinned


def find_data(
    options: TrainOptions,
    stored_files: Mapping[str, Sequence[StoredFile]] | None = None,
    trained_digests: frozenset[str] = frozenset(),
    literal: bool = False,
) -> Sources:
    """Find a run's files. Those among a resumed run's `stored_files` are read as they were."""
    cache = cache_of(options)
    reading = ReadOptions(
        options.lines,
        options.columns,
        options.encoding,
        stored_files or {},
        trained_digests=trained_digests,
    )
    formats = data_formats(options)

    train_files = _chosen_files(options, options.train or _write_sample(formats, cache), TRAIN)
    valid_files = _chosen_files(options, options.valid, DEV)
    valid_specs = valid_files.specs or train_files.dev_specs
    notes = train_files.notes + valid_files.notes

    train = find_sources(train_files.specs, reading, formats, literal=literal, beside=valid_specs)
    for data_format in formats:
        train = data_format.for_training(train)
    if options.lexicon and any(data_format.parallel for data_format in formats):
        train = with_dictionaries_marked(train)
    valid = find_sources(
        valid_specs, reading, formats, scoring=True, literal=literal, beside=train_files.specs
    )
    if not literal:
        valid = [spelt_alike(source, _language_names((), train)) for source in valid]
    trained_languages = [source.languages for source in train]
    valid = [named_alike(source, trained_languages) for source in valid]
    if valid and not options.valid:
        valid = _in_place_of_slice(valid, train, formats)
        notes += [f"no --valid: validating on {source.name}" for source in valid]
    if options.synthetic:
        train += find_synthetic(options, reading, train)

    _refuse_overwriting(train + valid, Path(options.savedir))
    if any(data_format.parallel for data_format in formats) and not pairs_of(train):
        raise DataError(
            f"--task {options.task} needs sentence pairs, but --train names only plain text. "
            "Give a table (en,de=pairs.tsv) or two aligned files (en,de=train.en,train.de); "
            "unnamed files pair up only if their names differ just in a language's code. "
            "To learn from plain text, give --task masked or --task causal."
        )
    for source in train + valid:
        source.load_file_layouts(cache)
    return Sources(train, valid, cache, notes, keeps_overlap=options.train_on_all)


def require_sound_data(options: TrainOptions, sources: Sources) -> None:
    if not options.trust_data:
        reads_pairs = any(data_format.aligned for data_format in data_formats(options))
        require_sound(sources.train, sources.valid, sources.cache, pairs=reads_pairs)


def _chosen_files(options: TrainOptions, specs: Sequence[str], split: str) -> Choice:
    if options.train_on_all:
        return Choice(list(specs), dev_specs=[], notes=[])
    return choose_files(specs, split)


def _in_place_of_slice(
    dev: Sequence[Source], train: Sequence[Source], formats: Sequence[DataFormat]
) -> list[Source]:
    """Return the dev files of --train's folder to validate on, if each task has some."""
    languages = set(_language_names((), train))
    usable = []
    for source in dev:
        is_read = any(data_format.reads(source) for data_format in formats)
        if is_read and languages.issuperset(source.languages):
            usable.append(source)
    if all(any(map(data_format.reads, usable)) for data_format in formats):
        return usable
    return []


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
        lower=not options.keeps_case,
    )

    def learn() -> object:
        log.info("Learning a %s vocabulary", wanted.kind)
        return learn_vocabulary(sources.train, sources.held_out, wanted).to_state()

    file_keys = [source.cache_key for source in sources.train]
    key = [file_keys, sources.held_out.digest, dataclasses.astuple(wanted)]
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
    warnings = sources.check()
    pairs = _language_pairs(options, sources)
    tokenizer = tokenizer.with_controls(_control_tokens(options, sources))
    teacher = Teacher(options, pairs) if options.teacher else None

    encoded_train = []
    for source in sources.train:
        rewriter = None if source.role == DICTIONARY else teacher
        encoded_train.append(
            encode_source(source, tokenizer, sources.held_out, sources.cache, rewriter)
        )
    encoded_valid = []
    for source in sources.valid:
        encoded_valid.append(encode_source(source, tokenizer, HeldOut(), sources.cache))

    everything = Corpus([part.train for part in encoded_train], sources.held_out)
    train = everything.only(lambda source: source.role != SYNTHETIC)
    synthetic = everything.only(lambda source: source.role == SYNTHETIC)
    valid = _validation_corpus(options, sources, encoded_train, encoded_valid)
    if not train.languages:
        raise DataError("no text is left to train on beside the held-out slice. Give --valid.")

    names = _language_names(known_languages, sources.train)
    if options.lang_embed:
        _require_embeddings(valid.languages, names)
    counts = np.zeros((len(names), len(tokenizer)), np.int64)
    for language in train.languages:
        counts[names.index(language)] = train.counts(language)

    notes = sources.notes + _trained_validation_notes(sources)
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
        names_direction=_names_direction(options, sources),
        validates_on_training=bool(sources.trained_valid),
    )


def _trained_validation_notes(sources: Sources) -> list[str]:
    notes = []
    for source in sources.trained_valid:
        notes.append(f"{source.name} is training data too: its scores do not tell of new text")
    if sources.keeps_overlap and any(sources.overlap.rows):
        rows = sum(sources.overlap.rows)
        notes.append(f"--train-on-all keeps {rows:,} row(s) that are in the validation data too")
    return notes


def _names_direction(options: TrainOptions, sources: Sources) -> bool:
    if not options.train:  # the built-in sample
        return True
    # The first data of two languages sets their order for all that follows.
    first_of_pair: dict[frozenset[str], Source] = {}
    for source in sources.train:
        if source.parallel_sides and not source.role:
            first_of_pair.setdefault(frozenset(source.languages), source)
    return all(names_direction(options.train, source) for source in first_of_pair.values())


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
    return Corpus(splits, sources.held_out, validated_pairs, is_held_out=True)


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
