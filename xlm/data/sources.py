"""What `--train`, `--valid` and `--data` name: files, their languages and their layout."""

import dataclasses
import glob
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from xlm.config.templates import Template
from xlm.data.files import content_digest, find_files, unpacked_name
from xlm.data.language_names import UNDETERMINED, language_name, suffix_language
from xlm.data.lines import read_lines
from xlm.data.sheet_files import has_json_sheets, holds_sheets, is_json
from xlm.data.spreadsheet import file_context
from xlm.data.tables import TABLE_SUFFIXES, Wanted, looks_like_table, open_table
from xlm.errors import DataError

UNNAMED_PAIR = ("src", "tgt")


@dataclass(frozen=True)
class ReadOptions:
    lines: str = "sentences"
    columns: tuple[str, ...] = ()
    encoding: str | None = None

    @property
    def column_names(self) -> list[str]:
        return [name.strip() for written in self.columns for name in written.split(",")]


@dataclass(frozen=True)
class Source:
    """Rows with one side for each language. A labelled row has one or two, in one language.

    The two sides of a record are the text of its prompt and that of its target. Sheets have one.
    """

    languages: tuple[str, ...]
    layout: Literal["text", "table", "aligned", "labelled", "records", "sheets"]
    parts: tuple[tuple[Path, ...], ...]  # read in turn; an aligned part has a file for each side
    options: ReadOptions
    template: Template | None = None  # which reads the records
    pairs: "Source | None" = None  # if those are what the records are made of

    @property
    def paths(self) -> list[Path]:
        return [path for part in self.parts for path in part]

    @property
    def name(self) -> str:
        more = f" and {len(self.parts) - 1} more" if len(self.parts) > 1 else ""
        return ",".join(map(str, self.parts[0])) + more

    @property
    def parallel_sides(self) -> list[tuple[int, int]]:
        """Those that translate each other."""
        sides = range(len(set(self.languages)))
        return list(itertools.combinations(sides, 2))

    def text_key(self, side: int) -> object:
        """Equal for sides that are the same text, as when one file is aligned with several."""
        files = tuple(part[side % len(part)] for part in self.parts)
        return self.languages[side], files, side * (self.layout in ("labelled", "records"))

    @cached_property
    def digest(self) -> str:
        """Changes when what is read changes, but not when the files move."""
        contents = [content_digest(path) for path in self.paths]
        described: list[object] = [
            self.languages,
            self.layout,
            contents,
            dataclasses.astuple(self.options),
        ]
        if self.template:
            described += [self.template.text, self.pairs and self.pairs.languages]
        if self.layout == "sheets":  # a spreadsheet's name is its context
            encoding = self.options.encoding
            described += [file_context(p) for p in self.paths if not is_json(p, encoding)]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def split_spec(spec: str) -> tuple[tuple[str, ...], list[str]]:
    """`en,de=a,b` as its languages and its path patterns."""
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
    """The pattern in a form that means the same from any folder."""
    expanded = os.path.expanduser(pattern)  # noqa: PTH111
    here = Path.cwd() if os.path.lexists(expanded) else Path(glob.escape(str(Path.cwd())))
    return os.path.normpath(here / expanded)


def find_sources(
    specs: Sequence[str],
    options: ReadOptions,
    *,
    pairs: bool,
    labels: bool = False,
    sheets: bool = False,
    scoring: bool = False,
) -> list[Source]:
    """With `pairs`, files with one stem are aligned, and plain files may turn out to be tables.

    For `scoring` they are aligned too, if they can be. With `labels`, a table in one language is
    read for its labels; or else, with `sheets`, as a whole.
    """
    sources: list[Source] = []
    stems: dict[Path, dict[str, Path]] = {}
    for spec in specs:
        languages, patterns = split_spec(spec)
        groups = [find_files(pattern) for pattern in patterns]
        if len(groups) > 1:
            if len(set(map(len, groups))) > 1:
                counts = " and ".join(str(len(group)) for group in groups)
                raise DataError(f"{spec}: the sides match {counts} files, so they cannot align.")
            sources.append(Source(languages, "aligned", tuple(zip(*groups, strict=True)), options))
            continue
        for path in groups[0]:
            stem, by_suffix = _stem_and_language(path)
            if len(languages) < 2 and _are_sheets(path, options, sheets, labels):
                named = languages or (table_language(path) or UNDETERMINED,)
                sources.append(Source(named, "sheets", ((path,),), options))
            elif by_suffix and not languages and not (labels and _is_table(path, options)):
                if stems.setdefault(stem, {}).setdefault(by_suffix, path) != path:
                    raise DataError(
                        f"{path} and {stems[stem][by_suffix]} look like one file twice."
                    )
            elif labels and len(languages) < 2 and _is_table(path, options):
                sources.append(_labelled_file(path, languages, options))
            else:
                sources.append(_single_file(path, languages, options, pairs))
    for files in stems.values():
        if len(files) > 1 and (pairs or (scoring and _could_align(files.values(), options))):
            sources.append(Source(tuple(files), "aligned", (tuple(files.values()),), options))
        else:
            sources += [
                Source((name,), "text", ((path,),), options) for name, path in files.items()
            ]
    return merged(sources)


def _could_align(paths: Iterable[Path], options: ReadOptions) -> bool:
    """Whether the same lines of each hold text."""
    rows = itertools.zip_longest(*(read_lines(p, options.encoding) for p in paths), fillvalue="")
    try:
        return options.lines != "document" and all(
            len({bool(line.strip()) for line in row}) == 1 for row in rows
        )
    except DataError:  # as for a very long line, which plain text may have
        return False


def named_alike(valid: Source, known: Iterable[tuple[str, ...]]) -> Source:
    """Where either is unnamed, validation is in the only `known` language or pair."""
    own = tuple(dict.fromkeys(valid.languages))
    kinds = {tuple(dict.fromkeys(each)) for each in known if len(set(each)) == len(own)}
    # A classifier is validated in languages that it was not trained in.
    either = {own} if valid.layout in ("labelled", "records") else {own, *kinds}
    if len(kinds) == 1 and either & {(UNDETERMINED,), UNNAMED_PAIR}:
        return dataclasses.replace(
            valid, languages=kinds.pop() * (len(valid.languages) // len(own))
        )
    return valid


def _stem_and_language(path: Path) -> tuple[Path, str | None]:
    name = unpacked_name(path)
    name = name.with_suffix("") if name.suffix.lower() == ".txt" else name
    return name.with_suffix(""), suffix_language(name.suffix)


def _is_table(path: Path, options: ReadOptions) -> bool:
    if unpacked_name(path).suffix.lower() in TABLE_SUFFIXES:
        return True
    may_be_one = options.columns or options.lines != "document"
    return bool(may_be_one) and looks_like_table(path, options.encoding, bool(options.columns))


def _are_sheets(path: Path, options: ReadOptions, sheets: bool, labels: bool) -> bool:
    """JSON says so itself, so that other tasks and `xlm check` read its text too."""
    if sheets and not labels:
        return holds_sheets(path, options.encoding)
    is_open = sheets or not (labels or options.columns)
    return is_open and is_json(path, options.encoding) and has_json_sheets(path, options.encoding)


def table_language(path: Path) -> str | None:
    """As in train.de.tsv."""
    name = unpacked_name(path)
    return suffix_language(name.suffix) or suffix_language(name.with_suffix("").suffix)


def _labelled_file(path: Path, languages: tuple[str, ...], options: ReadOptions) -> Source:
    table = open_table(path, options.encoding, Wanted((), options.column_names, labelled=True))
    sides = (languages or (table_language(path) or UNDETERMINED,)) * (len(table.columns) - 1)
    return Source(sides, "labelled", ((path,),), options)


def _single_file(
    path: Path, languages: tuple[str, ...], options: ReadOptions, pairs: bool
) -> Source:
    is_table = len(languages) > 1 or _is_table(path, options)
    if not languages and (is_table or pairs):
        try:
            sides = len(
                open_table(path, options.encoding, Wanted((), options.column_names)).columns
            )
        except DataError:
            if is_table:
                raise
            sides = 1
        if sides > 2:
            raise DataError(f"name the languages of {sides} columns, as in en,de,fr={path}.")
        if sides == 2:
            languages, is_table = UNNAMED_PAIR, True
    return Source(
        languages or (UNDETERMINED,), "table" if is_table else "text", ((path,),), options
    )


def merged(sources: list[Source]) -> list[Source]:
    """One source for each kind of row, so that a thousand shards make one cache entry."""
    kinds: dict[tuple[tuple[str, ...], str], list[Source]] = {}
    for source in sources:
        kinds.setdefault((source.languages, source.layout), []).append(source)
    return [
        dataclasses.replace(
            alike[0], parts=tuple(dict.fromkeys(part for each in alike for part in each.parts))
        )
        for alike in kinds.values()
    ]
