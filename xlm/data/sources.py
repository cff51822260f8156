"""What `--train`, `--valid` and `--data` name: files, their languages and their layout."""

import dataclasses
import glob
import hashlib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar, cast

from xlm import registry
from xlm.data.file_names import languages_by_suffix, split_name, table_language
from xlm.data.files import content_digest, converter_of, find_files, read_lines, unpacked_name
from xlm.data.formats import TABLE_SUFFIXES, Claim, DataFormat, ReadOptions, is_json, is_table
from xlm.data.languages import UNDETERMINED, UNNAMED_PAIR, language_name
from xlm.errors import DataError, listed, warn
from xlm.paths import user_path

T = TypeVar("T")

_FEW_LANGUAGES = 6  # up to here, all their pairs are validated and checked
SYNTHETIC = "synthetic"  # the role of pairs whose first side a machine wrote


@dataclass(frozen=True)
class Source:
    """Files that are read as one dataset, whose rows have a side (a text) for each language."""

    languages: tuple[str, ...]
    layout: str  # text, table, aligned, or that of its `format`
    parts: tuple[tuple[Path, ...], ...]  # read in turn; an aligned part has a file for each side
    options: ReadOptions
    format: DataFormat = dataclasses.field(default=DataFormat(), compare=False)
    role: str = ""  # marks an aid to training, such as a dictionary, of which nothing is held out

    @property
    def paths(self) -> list[Path]:
        return [path for part in self.parts for path in part]

    @property
    def name(self) -> str:
        more = f" and {len(self.parts) - 1} more" if len(self.parts) > 1 else ""
        return ",".join(map(str, self.parts[0][:3])) + ",…" * (len(self.parts[0]) > 3) + more

    @property
    def parallel_sides(self) -> list[tuple[int, int]]:
        """The index pairs of the sides that are translations of each other."""
        sides = range(len(set(self.languages)))
        return list(itertools.combinations(sides, 2))

    def text_key(self, side: int) -> object:
        """Return a key that deduplicates sides, as when one file is aligned with several."""
        files = tuple(part[side % len(part)] for part in self.parts)
        return self.languages[side], files, side * self.format.has_fields

    @cached_property
    def digest(self) -> str:
        """A hash of the contents and read options, but not the paths. Checkpoints store it."""
        contents = [content_digest(path) for path in self.paths]
        options = self.options.lines, self.options.columns, self.options.encoding
        described = [self.languages, self.layout, contents, options, *filter(None, [self.role])]
        return hashlib.sha256(
            json.dumps([*described, *self.format.digest(self)]).encode()
        ).hexdigest()

    @property
    def cache_key(self) -> list[object]:
        """The digest, and what else decides how the files are parsed."""
        suffixes = [unpacked_name(path).suffix.lower() for path in self.paths]
        return [self.digest, [s * (s in TABLE_SUFFIXES) for s in suffixes], self.options.settled]


def few_pairs(pairs: Sequence[tuple[T, T]]) -> list[tuple[T, T]]:
    """Return all pairs of a few languages; of many, each language's first and last pair.

    A multi-way corpus has a pair for every two languages, too many to validate or check.
    """
    first = {side: pair for pair in reversed(pairs) for side in pair}
    kept = {*first.values(), *{side: pair for pair in pairs for side in pair}.values()}
    is_few = len(first) <= _FEW_LANGUAGES or len(pairs) <= 2 * len(first)
    return [pair for pair in pairs if is_few or pair in kept]


def split_spec(spec: str) -> tuple[tuple[str, ...], list[str]]:
    """Split a data argument such as `en,de=a,b` into its languages and its path patterns."""
    names, equals, rest = spec.partition("=")
    if not equals or os.path.lexists(spec) or re.search(r"[/\\*]", names):
        return (), [spec]
    languages = tuple(language_name(name) for name in names.split(","))
    if len(set(languages)) < len(languages):
        raise DataError(f"{spec} names one language twice. Give each side its own name.")
    if len(languages) == 1 or "," not in rest or os.path.lexists(rest):
        patterns = [rest]
    elif len(patterns := _split_paths(rest)) != len(languages):
        raise DataError(
            f"{spec} names {len(languages)} languages but {len(patterns)} files. "
            "Give one table, or one file for each language."
        )
    if not all(patterns):
        raise DataError(f"{spec} lacks a path.")
    return languages, patterns


def _split_paths(joined: str) -> list[str]:
    """Split at commas, but not at those within the name of an existing file."""
    pieces, paths = joined.split(","), []
    while pieces:
        ends = range(len(pieces), 1, -1)
        end = next((end for end in ends if os.path.lexists(",".join(pieces[:end]))), 1)
        paths.append(",".join(pieces[:end]))
        del pieces[:end]
    return paths


def map_paths(spec: str, change: Callable[[str], str]) -> str:
    languages, patterns = split_spec(spec)
    return (",".join(languages) + "=" if languages else "") + ",".join(map(change, patterns))


def absolute(pattern: str) -> str:
    """Return a path or glob pattern as an absolute one."""
    expanded = user_path(pattern)
    here = Path.cwd() if os.path.lexists(expanded) else Path(glob.escape(str(Path.cwd())))
    return os.path.normpath(here / expanded)


def find_sources(
    specs: Sequence[str],
    options: ReadOptions,
    formats: Sequence[DataFormat] = (),
    *,
    pairs: bool = False,
    scoring: bool = False,
) -> list[Source]:
    """Resolve data arguments to sources. A file that no format claims is text or sentence pairs.

    With `pairs`, files that share a stem are aligned, and plain files may turn out to be tables.
    With `scoring`, such files are aligned only if their lines match up.
    """
    needs_pairs = any(each.aligned for each in formats)
    pairs = pairs or needs_pairs
    named = [(spec, *split_spec(spec)) for spec in specs]
    found = [(spec, names, list(map(find_files, patterns))) for spec, names, patterns in named]
    unnamed = [path for _, languages, groups in found if not languages for path in groups[0]]
    by_suffix = languages_by_suffix(unnamed, options, scoring)
    sources: list[Source] = []
    stems: dict[Path, dict[str, Path]] = {}
    _warn_of_repeats([(n, part) for _, n, groups in found for part in zip(*groups, strict=False)])
    for spec, languages, groups in found:
        if len(groups) > 1:
            if len(set(map(len, groups))) > 1:
                counts = " and ".join(str(len(group)) for group in groups)
                raise DataError(f"{spec}: the sides match {counts} files, so they cannot align.")
            sources.append(Source(languages, "aligned", tuple(zip(*groups, strict=True)), options))
            continue
        for path in (path for path in groups[0] if languages or path in by_suffix):
            own = None if languages else by_suffix[path]
            language = languages[0] if languages else own or table_language(path, options)
            if len(languages) < 2 and (owner := _claiming_format(path, language, options, formats)):
                sources.append(owner.source(path, language, options))
            elif not own:
                sources.append(_single_file(path, languages, options, pairs, needs_pairs))
            elif (twin := stems.setdefault(split_name(path)[0], {}).setdefault(own, path)) != path:
                raise DataError(f"{path} and {twin} look like one file twice.")
    for files in stems.values():
        if len(files) > 1 and (pairs or (scoring and _could_align(files.values(), options))):
            sources.append(Source(tuple(files), "aligned", (tuple(files.values()),), options))
        else:
            sources += [
                Source((name,), "text", ((path,),), options) for name, path in files.items()
            ]
    sources = _merged(sources)
    for each in formats:
        sources = each.arrange(sources)
    return sources


def _warn_of_repeats(parts: list[tuple[tuple[str, ...], tuple[Path, ...]]]) -> None:
    if twice := [str(files[0]) for (_, files), count in Counter(parts).items() if count > 1]:
        warn(f"named more than once, but read once: {listed(twice, 3)}")


def _claiming_format(
    path: Path, language: str, options: ReadOptions, formats: Sequence[DataFormat]
) -> DataFormat | None:
    claims = {each: each.claim(path, language, options) for each in formats}
    if any(claims.values()):
        return max(claims, key=claims.__getitem__)
    # JSON is self-describing, so every task and `xlm check` can read its text.
    if not options.columns and is_json(path, options.encoding):
        for other in (kind() for kind in registry.json_formats()):
            if other.claim(path, language, options) == Claim.BY_CONTENT:
                return cast(DataFormat, other)
    return None


def _could_align(paths: Iterable[Path], options: ReadOptions) -> bool:
    """Return whether the files are line-aligned, judging by which lines are blank."""
    rows = itertools.zip_longest(*(read_lines(p, options.encoding) for p in paths), fillvalue="")
    try:
        return options.lines != "document" and all(
            len({bool(line.strip()) for line in row}) == 1 for row in rows
        )
    except DataError:  # as for a very long line, which plain text may have
        return False


def named_alike(valid: Source, known: Iterable[tuple[str, ...]]) -> Source:
    """Give `valid` the only `known` language or pair, if one of the two has no language name."""
    own = tuple(dict.fromkeys(valid.languages))
    matches = {tuple(dict.fromkeys(each)) for each in known if len(set(each)) == len(own)}
    # A classifier is validated in languages that it was not trained in.
    either = {own} if valid.format.has_fields else {own, *matches}
    if len(matches) == 1 and either & {(UNDETERMINED,), UNNAMED_PAIR}:
        return dataclasses.replace(
            valid, languages=matches.pop() * (len(valid.languages) // len(own))
        )
    return valid


def _single_file(
    path: Path, languages: tuple[str, ...], options: ReadOptions, pairs: bool, needs_pairs: bool
) -> Source:
    tabular = len(languages) > 1 or is_table(path, options)
    if not languages and not options.columns and (kind := converter_of(path, options.encoding)):
        languages = tuple(map(language_name, kind.languages()))
    if not languages and (tabular or pairs):
        from xlm.data.columns import ColumnChoice
        from xlm.data.tabular import open_table

        choice = ColumnChoice((), options.column_names, bool(options.settled), needs_pairs)
        try:
            sides = len(open_table(path, options.encoding, choice, head_only=True).columns)
        except DataError:
            if tabular:
                raise
            sides = 1
        if sides > 2:
            raise DataError(f"name the languages of {sides} columns, as in en,de,fr={path}.")
        if sides == 2:
            languages, tabular = UNNAMED_PAIR, True
    return Source(languages or (UNDETERMINED,), "table" if tabular else "text", ((path,),), options)


def _merged(sources: list[Source]) -> list[Source]:
    """Merge sources of equal languages and layout, so that many shards make one cache entry."""
    groups: dict[tuple[tuple[str, ...], str], list[Source]] = {}
    for source in sources:
        groups.setdefault((source.languages, source.layout), []).append(source)
    return [
        dataclasses.replace(
            group[0], parts=tuple(dict.fromkeys(part for each in group for part in each.parts))
        )
        for group in groups.values()
    ]
