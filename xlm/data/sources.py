"""From what `--train`, `--valid` and `--data` name to sources: files, and their languages."""

import dataclasses
import glob
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from xlm import registry
from xlm.data.columns import ColumnChoice
from xlm.data.file_names import languages_by_suffix, split_name, suffix_language, table_language
from xlm.data.files import read_lines
from xlm.data.formats import ALIGNED, TABLE, TEXT, Claim, DataFormat, ReadOptions, Source
from xlm.data.languages import (
    UNDETERMINED,
    UNNAMED_PAIR,
    Likeness,
    by_code,
    language_name,
    likeness,
)
from xlm.data.sniff import declared_languages, is_json, sniff_text
from xlm.data.sniff_table import count_columns, tables_without
from xlm.data.stem_languages import StemLanguage, languages_by_stem
from xlm.data.tagged.text import AlignedFiles, TaggedSentences
from xlm.errors import DataError
from xlm.paths import find_files, user_path

T = TypeVar("T")

# The role of pairs whose first side a machine wrote.
SYNTHETIC = "synthetic"
# Six languages have 15 pairs, which can still all be validated and checked.
_FEW_LANGUAGES = 6


# Data arguments, such as `en,de=train.en,train.de`


def split_spec(spec: str) -> tuple[tuple[str, ...], list[str]]:
    """Split a data argument into its languages and its path patterns."""
    names, equals, paths = spec.partition("=")
    # A path may have an equals sign of its own, as in runs/lr=1/text.txt.
    if not equals or os.path.lexists(spec) or re.search(r"[/\\*]", names):
        return (), [spec]
    languages = tuple(language_name(name) for name in names.split(","))
    if len(set(languages)) < len(languages):
        raise DataError(f"{spec} names one language twice. Give each side its own name.")
    if len(languages) == 1 or "," not in paths or os.path.lexists(paths):
        patterns = [paths]
    else:
        patterns = _split_paths(paths)
        if len(patterns) != len(languages):
            raise DataError(
                f"{spec} names {len(languages)} languages but {len(patterns)} files. "
                "Give one table, or one file for each language."
            )
    if not all(patterns):
        raise DataError(f"{spec} lacks a path.")
    return languages, patterns


def _split_paths(joined: str) -> list[str]:
    """Split at commas, but not at those within the name of an existing file."""
    pieces = joined.split(",")
    paths = []
    while pieces:
        end = len(pieces)
        while end > 1 and not os.path.lexists(",".join(pieces[:end])):
            end -= 1
        paths.append(",".join(pieces[:end]))
        del pieces[:end]
    return paths


def map_paths(spec: str, change: Callable[[str], str]) -> str:
    """Return a data argument with each of its path patterns changed."""
    languages, patterns = split_spec(spec)
    paths = ",".join(map(change, patterns))
    if not languages:
        return paths
    return f"{','.join(languages)}={paths}"


def absolute(pattern: str) -> str:
    """Return a path or glob pattern as an absolute one."""
    path = user_path(pattern)
    folder = Path.cwd()
    if not os.path.lexists(path):  # it is a glob, in which the folder's name must mean itself
        folder = Path(glob.escape(str(folder)))
    return os.path.normpath(folder / path)


@dataclass(frozen=True)
class _Argument:
    """A data argument, with the files that it matches."""

    spec: str
    languages: tuple[str, ...]
    matches: list[list[Path]]  # the files of each pattern

    @classmethod
    def of(cls, spec: str) -> "_Argument":
        languages, patterns = split_spec(spec)
        return cls(spec, languages, find_sides(patterns))


def find_sides(patterns: Sequence[str]) -> list[list[Path]]:
    """Return the files of each pattern, such that those with one stem have the same place."""
    matches = [find_files(pattern) for pattern in patterns]
    if len(matches) == 1:
        return matches
    # The alphabet puts a.de before a.dev.de, but a.en after a.dev.en.
    stems = [split_name(path)[0] for path in matches[0]]
    sides = []
    for files in matches:
        file_by_stem = {split_name(path)[0]: path for path in files}
        if len(files) != len(stems) or sorted(file_by_stem) != sorted(stems):
            return matches
        sides.append([file_by_stem[stem] for stem in stems])
    return sides


# Sources


def find_sources(
    specs: Sequence[str],
    options: ReadOptions,
    formats: Sequence[DataFormat] = (),
    *,
    pairs: bool = False,
    scoring: bool = False,
    literal: bool = False,
    beside: Sequence[str] = (),
) -> list[Source]:
    """Resolve data arguments to sources. A file that no format claims is text or sentence pairs.

    With `pairs`, files that share a stem are aligned, and plain files may turn out to be tables.
    With `scoring`, such files are aligned only if their lines match up.
    With `literal`, only a suffix names a language, not de.txt, and tags are part of the text.
    `beside` are the command's other data arguments, for whose tables --columns may be meant.
    """
    arguments = [_Argument.of(spec) for spec in specs]
    unnamed_files = []
    for argument in arguments:
        if not argument.languages:
            unnamed_files += argument.matches[0]
    suffix_languages = languages_by_suffix(unnamed_files, options.encoding)
    stem_languages = {}
    if not literal:
        stem_languages = languages_by_stem(_without_language(suffix_languages))

    other_tables = _tables_with_other_columns([*specs, *beside], options)
    finder = _SourceFinder(
        options, formats, other_tables, pairs=pairs, scoring=scoring, literal=literal
    )
    for argument in arguments:
        if len(argument.matches) > 1:
            finder.add_aligned(argument)
            continue
        for path in argument.matches[0]:
            if argument.languages:
                finder.add_file(path, argument.languages)
            elif path in stem_languages:
                finder.add_file_by_stem(path, stem_languages[path])
            elif path in suffix_languages:
                finder.add_unnamed_file(path, suffix_languages[path])

    sources = _merged(finder.sources())
    for data_format in formats:
        sources = data_format.arrange(sources)
    return sources


def _tables_with_other_columns(specs: Sequence[str], options: ReadOptions) -> set[Path]:
    if not options.columns:
        return set()
    files: list[Path] = []
    for argument in map(_Argument.of, specs):
        files += itertools.chain.from_iterable(argument.matches)
    return tables_without(options.column_names, files, options.encoding)


def _without_language(suffix_languages: dict[Path, str | None]) -> list[Path]:
    paths = []
    for path, language in suffix_languages.items():
        # A suffix such as that of main.pl has been judged already.
        _, suffix = split_name(path)
        if not language and not suffix_language(suffix) and table_language(path) == UNDETERMINED:
            paths.append(path)
    return paths


def repeated_files(specs: Sequence[str]) -> list[str]:
    """Return the files that are named more than once, for the same languages."""
    mentions: Counter[tuple[tuple[str, ...], tuple[Path, ...]]] = Counter()
    for argument in map(_Argument.of, specs):
        for part in zip(*argument.matches, strict=False):
            mentions[argument.languages, part] += 1
    return [str(part[0]) for (_, part), count in mentions.items() if count > 1]


class _SourceFinder:
    """Makes a source of each file. Those such as train.en wait until their partners are known."""

    def __init__(
        self,
        options: ReadOptions,
        formats: Sequence[DataFormat],
        other_tables: set[Path],
        *,
        pairs: bool,
        scoring: bool,
        literal: bool,
    ) -> None:
        self._options = options
        self._other_tables = other_tables  # those that --columns is not meant for
        self._formats = formats
        self._needs_pairs = any(data_format.aligned for data_format in formats)
        self._looks_for_pairs = pairs or self._needs_pairs
        self._is_scoring = scoring
        self._is_literal = literal
        self._sources: list[Source] = []
        self._files_by_stem: dict[Path, dict[str, Path]] = {}  # and then by language
        self._loose_stems: set[Path] = set()  # those of files such as en.txt and de.txt
        self._tagged: dict[Path, Source] = {}  # what a waiting file is, if it gets no partner

    def add_aligned(self, argument: _Argument) -> None:
        counts = [str(len(files)) for files in argument.matches]
        if len(set(counts)) > 1:
            raise DataError(
                f"{argument.spec}: the sides match {' and '.join(counts)} files, "
                "so they cannot align."
            )
        parts = tuple(zip(*argument.matches, strict=True))
        self._sources.append(self._aligned(argument.languages, parts))

    def add_file(self, path: Path, languages: tuple[str, ...]) -> None:
        """Add a file that the user gave these languages, or none."""
        source = self._stored_source(path, languages)
        if not source and len(languages) < 2:
            language = languages[0] if languages else table_language(path)
            source = self._claimed_source(path, language)
        self._sources.append(source or self._text_or_table(path, languages))

    def add_unnamed_file(self, path: Path, language: str | None) -> None:
        if not language:
            self.add_file(path, ())
            return
        source = self._claimed_source(path, language)
        if source and self._needs_pairs and source.kind == TaggedSentences.layout:
            self._tagged[path] = source
        elif source:
            self._sources.append(source)
            return
        stem, _ = split_name(path)
        self._wait_for_partners(path, language, stem)

    def add_file_by_stem(self, path: Path, named: StemLanguage) -> None:
        source = self._claimed_source(path, named.language)
        if not source:
            source = self._stored_source(path, ()) or self._text_or_table(path, ())
        if source.kind == TEXT:
            self._loose_stems.add(named.stem)
            self._wait_for_partners(path, named.language, named.stem)
        elif source.languages == (UNDETERMINED,):
            self._sources.append(dataclasses.replace(source, languages=(named.language,)))
        else:  # a table of pairs, such as deu.txt, may be named after one of its sides
            self._sources.append(source)

    def _wait_for_partners(self, path: Path, language: str, stem: Path) -> None:
        files = self._files_by_stem.setdefault(stem, {})
        earlier_file = files.setdefault(language, path)
        if earlier_file != path:
            raise DataError(f"{path} and {earlier_file} look like one file twice.")

    def sources(self) -> list[Source]:
        sources = list(self._sources)
        for stem, files in self._files_by_stem.items():
            paths = tuple(files.values())
            if self._are_aligned(paths) and not self._are_texts_beside_pairs(stem):
                sources.append(self._aligned(tuple(files), (paths,)))
            else:
                for language, path in files.items():
                    sources.append(self._tagged.get(path) or self._source(path, (language,), TEXT))
        return sources

    def _aligned(self, languages: tuple[str, ...], parts: tuple[tuple[Path, ...], ...]) -> Source:
        return Source(languages, ALIGNED, parts, self._options, AlignedFiles())

    def _source(self, path: Path, languages: tuple[str, ...], kind: str) -> Source:
        return Source(languages, kind, ((path,),), self._options_for(path))

    def _options_for(self, path: Path) -> ReadOptions:
        if path in self._other_tables:
            return dataclasses.replace(self._options, columns=())
        return self._options

    def _are_aligned(self, paths: Sequence[Path]) -> bool:
        if len(paths) < 2:
            return False
        return self._looks_for_pairs or (self._is_scoring and _could_align(paths, self._options))

    def _are_texts_beside_pairs(self, stem: Path) -> bool:
        """Whether en.txt and de.txt are plain text, which differs in length, beside other pairs."""
        if stem not in self._loose_stems:
            return False
        has_pairs = any(source.parallel_sides for source in self._sources)
        for other_stem, files in self._files_by_stem.items():
            if other_stem not in self._loose_stems and len(files) > 1:
                has_pairs = True
        return has_pairs and not _could_align(self._files_by_stem[stem].values(), self._options)

    def _stored_source(self, path: Path, languages: tuple[str, ...]) -> Source | None:
        """A resumed run does not guess again whether a file is a table, or of how many sides."""
        readings = self._options.stored_readings(path, (TEXT, TABLE))
        if languages:
            readings = [stored for stored in readings if stored.languages == languages]
        if len(readings) != 1:
            return None
        return self._source(path, readings[0].languages, readings[0].kind)

    def _claimed_source(self, path: Path, language: str) -> Source | None:
        options = self._options_for(path)
        owner = None
        highest_claim = Claim.NONE
        for data_format in self._formats:
            claim = data_format.claim(path, language, options)
            if claim > highest_claim:
                owner = data_format
                highest_claim = claim
        if owner:
            return owner.source(path, language, options)
        # JSON describes itself, so every task and `xlm check` can read the text of another task's.
        if not options.columns and is_json(path, options.encoding):
            for format_class in registry.json_formats():
                other_format: DataFormat = format_class()
                if other_format.claim(path, language, options) == Claim.BY_CONTENT:
                    return other_format.source(path, language, options)
        # To any task but tagging, a file of tagged words is its sentences.
        sentences = TaggedSentences()
        if not self._is_literal and sentences.claim(path, language, options):
            return sentences.source(path, language, options)
        return None

    def _text_or_table(self, path: Path, languages: tuple[str, ...]) -> Source:
        options = self._options_for(path)
        is_table = len(languages) > 1 or options.is_table(path)
        if not languages and not options.columns:
            languages = tuple(map(language_name, declared_languages(path, options.encoding)))
        if not languages and self._count_sides(path, is_table) == 2:
            return self._source(path, UNNAMED_PAIR, TABLE)
        return self._source(path, languages or (UNDETERMINED,), TABLE if is_table else TEXT)

    def _count_sides(self, path: Path, is_table: bool) -> int:
        """Return whether a file without named languages has one text a row, or two."""
        if not is_table and not self._looks_for_pairs:
            return 1
        asked = self._options_for(path).column_names
        choice = ColumnChoice(asked=asked, needs_pairs=self._needs_pairs)
        try:
            sides = count_columns(path, self._options.encoding, choice)
        except DataError:
            if is_table:
                raise
            return 1  # it was only tried as a table
        if sides > 2:
            raise DataError(f"name the languages of {sides} columns, as in en,de,fr={path}.")
        return sides


def _could_align(paths: Iterable[Path], options: ReadOptions) -> bool:
    """Return whether the files are line-aligned, judging by which lines are blank."""
    if options.lines == "document":
        return False
    try:
        readers = [read_lines(path, sniff_text(path, options.encoding)) for path in paths]
        for lines in itertools.zip_longest(*readers, fillvalue=""):
            texts = [line.strip() for line in lines]
            if any(texts) and not all(texts):
                return False
    except DataError:  # as for a very long line, which plain text may have
        return False
    return True


def _merged(sources: list[Source]) -> list[Source]:
    """Merge sources of equal languages and kind, so that many shards make one cache entry."""
    groups: dict[tuple[object, ...], list[Source]] = {}
    for source in sources:
        key = (source.languages, source.kind, source.options.columns)
        groups.setdefault(key, []).append(source)
    merged = []
    for group in groups.values():
        parts = itertools.chain.from_iterable(source.parts for source in group)
        merged.append(dataclasses.replace(group[0], parts=tuple(dict.fromkeys(parts))))
    return merged


# Languages and their pairs


def named_alike(valid: Source, known: Iterable[tuple[str, ...]]) -> Source:
    """Give `valid` the only `known` language or pair, if one of the two has no language name."""
    # Fields repeat their language: a pair of texts to classify is in (en, en).
    valid_languages = tuple(dict.fromkeys(valid.languages))
    candidates = set()
    for languages in known:
        if len(set(languages)) == len(valid_languages):
            candidates.add(tuple(dict.fromkeys(languages)))
    if len(candidates) != 1:
        return valid
    known_languages = candidates.pop()

    unnamed = ((UNDETERMINED,), UNNAMED_PAIR)
    # A classifier is validated in languages that it was not trained in, so those keep their names.
    loses_its_names = known_languages in unnamed and not valid.format.has_fields
    if valid_languages not in unnamed and not loses_its_names:
        return valid
    repeats = len(valid.languages) // len(valid_languages)
    return dataclasses.replace(valid, languages=known_languages * repeats)


def spelt_alike(valid: Source, known: Iterable[str]) -> Source:
    """Give scored files the `known` names of their languages: FLORES's eng_Latn is a model's en."""
    known_names = set(known)
    is_named_by_file = valid.paths[0] in languages_by_stem(valid.paths)
    if not valid.parallel_sides and not is_named_by_file:
        return valid  # the user may want scores for pt_BR beside those for pt
    names = []
    for language in valid.languages:
        alike = [name for name in known_names if likeness(name, language) >= Likeness.RELATED]
        names.append(alike[0] if len(alike) == 1 else language)
    if len(set(names)) < len(set(valid.languages)):
        return valid
    return dataclasses.replace(valid, languages=tuple(names))


def is_alphabetical(names: Sequence[object]) -> bool:
    """Whether a shell could have sorted them, by their bytes or as in a dictionary."""
    texts = [str(name) for name in names]
    letters = [re.sub(r"[\W_]", "", text).casefold() for text in texts]
    folded = [text.casefold() for text in texts]
    return any(keys == sorted(keys) for keys in (texts, letters, folded))


def names_direction(specs: Sequence[str], source: Source) -> bool:
    """Whether the order of a pair's languages is the user's or the file's, not the alphabet's."""
    if any(split_spec(spec)[0] == source.languages for spec in specs):
        return True
    if source.kind == ALIGNED:
        return source.languages == UNNAMED_PAIR or not is_alphabetical(source.parts[0])
    if source.options.columns:
        return True
    # The hub's datasets have their languages in alphabetical order: {"de": …, "en": …}.
    layout = source.file_layout(0)
    columns = list(layout.fields)
    if layout.header and not columns:
        columns = [layout.header[index] for index in layout.columns]
    codes = [column.rpartition(".")[2] for column in columns]
    return not (codes and all(map(by_code, codes)) and is_alphabetical(codes))


def few_pairs(pairs: Sequence[tuple[T, T]]) -> list[tuple[T, T]]:
    """Return all pairs of a few languages; of many, each language's first and last pair.

    A multi-way corpus has a pair for every two languages, too many to validate or check.
    """
    first_pair_of: dict[T, tuple[T, T]] = {}
    last_pair_of: dict[T, tuple[T, T]] = {}
    for pair in pairs:
        for language in pair:
            first_pair_of.setdefault(language, pair)
            last_pair_of[language] = pair
    languages = len(first_pair_of)
    if languages <= _FEW_LANGUAGES or len(pairs) <= 2 * languages:
        return list(pairs)
    kept = {*first_pair_of.values(), *last_pair_of.values()}
    return [pair for pair in pairs if pair in kept]
