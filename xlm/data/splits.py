"""Which files of a folder or a pattern are for training, for validation and for testing.

Only their names tell. A file that the user has named on purpose is always taken.
"""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from xlm.data.cache import is_pipe
from xlm.data.file_names import split_name, suffix_language
from xlm.data.files import file_type
from xlm.data.languages import by_code
from xlm.data.sources import find_sides, is_alphabetical, split_spec
from xlm.errors import DataError, listed
from xlm.paths import find_files, user_path

TRAIN = "train"
DEV = "dev"
TEST = "test"
_WHOLE = "whole"  # all.txt beside train.txt and test.txt holds them both
_UNMARKED = "unmarked"
_PAPERWORK = "paperwork"

# Words that mark a split. Numbers are words of their own, as in tst2013.
_MARKS = {
    TRAIN: re.compile(r"(train|training|trn)(set|data|dev|val)?"),
    DEV: re.compile(r"(news[a-z]*)?dev(set|data)?|devel|(val|valid|validation)(set|data)?|testa"),
    TEST: re.compile(r"(news[a-z]*|dev)?test(set|data)?|tst|testb|eval(set)?|h[eo]ldout"),
}
# These also name a topic, as in development-news.txt, so they need more evidence.
_WEAK_MARKS = {
    "development": DEV,
    "tune": DEV,
    "tuning": DEV,
    "evaluation": TEST,
    "testing": TEST,
    "tests": TEST,
}
_WHOLE_MARKS = ("all", "full")
# A word ends where a capital follows a small letter, as in newsTest.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")

_PAPERWORK_NAME = re.compile(
    r"(?i:read_?me|licen[cs]e|copying|changelog|citation|dataset_(infos?|dict))(\.\w+)?"
    r"|(README|LICEN[CS]E|COPYING|COPYRIGHT|NOTICE|AUTHORS|CITATION|CHANGELOG)([-_.].*)?"
    r"|(SOURCES?|ABOUT|CONTRIBUTING|DATASHEET)\.md"
)
# These are paperwork only beside training files of another type. Elsewhere they may be the text.
_PAPERWORK_BESIDE_SPLITS = re.compile(
    r".*\.(md|rst|pdf|html|bib|py|sh|ipynb|ya?ml|toml|log)|(.*_)?(ABOUT|README|INFO)(\.txt)?"
    r"|(stats|metadata|state|info)\.(json|xml|txt)|Makefile"
)

_SHOWN_FILES = 6  # both sides of a dev set and of two test sets

Part = tuple[Path, ...]  # a file, or the sides of an aligned text


@dataclass(frozen=True)
class Choice:
    """Data arguments, narrowed to the files of one split."""

    specs: list[str]
    dev_specs: list[str]  # the dev files that were left out from beside training files
    notes: list[str]


@dataclass(frozen=True)
class _Group:
    """Files that are judged together: those of one argument, or those that a shell has listed."""

    specs: Sequence[str]
    languages: tuple[str, ...]
    parts: list[Part]
    hides_split: bool = False  # as corpus/ and *.en do, but not test.*

    def specs_of(self, parts: Sequence[Part]) -> list[str]:
        if len(parts) == len(self.parts):
            return list(self.specs)
        names = f"{','.join(self.languages)}=" if self.languages else ""
        return [names + ",".join(map(str, part)) for part in parts]


def choose_files(specs: Sequence[str], wanted: str, or_all: bool = False) -> Choice:
    """Keep the files that serve for `wanted`: TRAIN, DEV or TEST.

    If a folder has only other splits, that is an error, unless `or_all` takes them instead.
    """
    chosen_specs = []
    dev_specs = []
    left_out = []
    for group in _groups(specs, wanted):
        parts_by_split = _parts_by_split(group)
        splits = _splits_for(wanted, group, set(parts_by_split))
        if not splits and not or_all:
            raise _no_such_files(wanted, group, parts_by_split.get(_PAPERWORK, []))
        splits = splits or set(parts_by_split) - {_PAPERWORK}

        kept_parts: set[Part] = set()
        for split, parts in parts_by_split.items():
            if split in splits:
                kept_parts.update(parts)
            else:
                left_out += _file_names(parts)
        chosen_specs += group.specs_of([part for part in group.parts if part in kept_parts])
        if TRAIN in parts_by_split and DEV in parts_by_split and DEV not in splits:
            dev_specs += group.specs_of(parts_by_split[DEV])

    notes = []
    if left_out:
        use = {TRAIN: "trained on", DEV: "validated on", TEST: "scored"}[wanted]
        notes.append(f"not {use}, by their names: {listed(left_out, _SHOWN_FILES)}")
    return Choice(chosen_specs, dev_specs, notes)


def _splits_for(wanted: str, group: _Group, present: set[str]) -> set[str]:
    """Return which of the `present` splits to take. None means that the user must choose."""
    data = present - {_PAPERWORK} or present
    if wanted == TRAIN:
        if len(data) == 1 and not group.hides_split:
            return data
        return data - {DEV, TEST, _WHOLE}
    if len(data) == 1:
        return data
    if wanted in data:
        return {wanted}
    if DEV in data:
        return {DEV}
    # Choosing the checkpoint by the test set would spoil it.
    if wanted == DEV and TEST in data:
        return set()
    return data - {TRAIN}


def _no_such_files(wanted: str, group: _Group, paperwork: Sequence[Part]) -> DataError:
    data_parts = [part for part in group.parts if part not in paperwork]
    files = listed(_file_names(data_parts or group.parts), _SHOWN_FILES)
    if wanted == TRAIN:
        advice = "Name the files to train on"
        if not paperwork:  # --train-on-all would take a README too
            advice += ", or give `xlm train` --train-on-all to use all of these"
        return DataError(
            f"by their names, these files are for validating or testing, and none is for training: "
            f"{files}. {advice}."
        )
    return DataError(
        f"by their names, none of these files is for validating: {files}. Name the files to "
        "validate on, or leave out --valid to hold out a slice of the training data."
    )


def _file_names(parts: Iterable[Part]) -> list[str]:
    names = []
    for part in parts:
        names += [os.path.join(*path.parts[-2:]) for path in part]  # noqa: PTH118
    return names


# Which files are judged together


def _groups(specs: Sequence[str], wanted: str) -> list[_Group]:
    """Return the groups in the order of `specs`."""
    expanded = _expanded_by_shell(specs, wanted)
    groups = []
    for spec in specs:
        if spec not in expanded.specs:
            groups.append(_group_of(spec))
        elif expanded not in groups:
            groups.append(expanded)
    return groups


def _group_of(spec: str) -> _Group:
    languages, patterns = split_spec(spec)
    if not any(map(is_pipe, patterns)):
        matches = find_sides(patterns)
        # Sides that do not match up are reported when the sources are found.
        if len({len(files) for files in matches}) == 1:
            path = user_path(patterns[0])
            hides_split = path.is_dir() or not (path.exists() or _has_mark(path.name))
            return _Group([spec], languages, list(zip(*matches, strict=True)), hides_split)
    return _Group([spec], languages, [])


def _expanded_by_shell(specs: Sequence[str], wanted: str) -> _Group:
    """Return the plain paths as one group, if they seem to come from a pattern such as corpus/*."""
    names = [spec for spec in specs if os.path.lexists(user_path(spec)) and not is_pipe(spec)]
    paths = [user_path(name) for name in names]
    nothing = _Group([], (), [])
    if len(set(paths)) < max(2, len(paths)):
        return nothing
    files = []
    for name in names:
        files += find_files(name)
    group = _Group(names, (), [(path,) for path in dict.fromkeys(files)])

    splits = _parts_by_split(group)
    # Scoring dev and test files together is a fair wish, and scoring training files too is not.
    if wanted != TRAIN and TRAIN not in splits and _PAPERWORK not in splits:
        return nothing
    is_listing = _are_sorted(paths) or (TEST in splits and _fill_their_folder(paths))
    return group if is_listing and _share_a_corpus(splits) else nothing


def _share_a_corpus(parts_by_split: dict[str, list[Part]]) -> bool:
    """Whether some folder has files of two splits. If not, each corpus was picked from by hand."""
    splits_by_folder: dict[Path, set[str]] = {}
    for split, parts in parts_by_split.items():
        for (path,) in parts:
            splits_by_folder.setdefault(path.parent, set()).add(split)
            if _has_mark(path.parent.name):
                splits_by_folder.setdefault(path.parent.parent, set()).add(split)
    return any(len(splits) > 1 for splits in splits_by_folder.values())


def _are_sorted(paths: Sequence[Path]) -> bool:
    """Whether they are as a shell lists them, also for several patterns such as *.en *.de."""
    if is_alphabetical(paths):
        return True
    paths_by_kind: dict[tuple[Path, str], list[Path]] = {}
    for path in paths:
        paths_by_kind.setdefault((path.parent, file_type(path)), []).append(path)
    runs = [run for run in paths_by_kind.values() if len(run) > 1]
    return bool(runs) and all(map(is_alphabetical, runs))


def _fill_their_folder(paths: Sequence[Path]) -> bool:
    """Whether they are all of one folder, as Python's `iterdir` gives them, in any order."""
    return set(paths) >= set(paths[0].parent.glob("[!.]*"))


# What a name says


def _parts_by_split(group: _Group) -> dict[str, list[Part]]:
    if not group.parts:
        return {_UNMARKED: []}
    paths = [part[0].absolute() for part in group.parts]
    # The folders above say nothing of how the files differ.
    root = os.path.commonpath([path.parent for path in paths])
    names = [path.relative_to(root) for path in paths]
    training_outlines = set()
    for name in names:
        if _has_mark(str(name), TRAIN):
            training_outlines.add(_outline(name))

    splits = [_split_of(name, training_outlines) for name in names]
    has_training_data = False
    for name, split in zip(names, splits, strict=True):
        if split == TRAIN and not _PAPERWORK_BESIDE_SPLITS.fullmatch(name.name):
            has_training_data = True

    parts_by_split: dict[str, list[Part]] = {}
    for part, name, split in zip(group.parts, names, splits, strict=True):
        if split == _WHOLE and TEST not in splits:
            split = _UNMARKED
        if has_training_data and _PAPERWORK_BESIDE_SPLITS.fullmatch(name.name):
            split = _PAPERWORK
        parts_by_split.setdefault(split, []).append(part)
    return parts_by_split


def _split_of(name: Path, training_outlines: set[tuple[str, ...]]) -> str:
    """Judge a path within a corpus. `training_outlines` are those of its training files."""
    _, suffix = split_name(name)
    if _PAPERWORK_NAME.fullmatch(name.name) and not suffix_language(suffix):
        return _PAPERWORK
    is_like_training_file = _outline(name) in training_outlines
    # The file's own name goes before those of its folders.
    for component in reversed(name.parts):
        splits = set()
        for piece in component.split("."):
            words = [word for word in _words(piece) if len(word) != 2 or not by_code(word)]
            # Amid other words, as in the-test-of-time.txt, a mark counts only in a split corpus.
            for word in words if training_outlines else words[:1] + words[-1:]:
                splits.add(_marked_split(word))
            if is_like_training_file or len(words) == 1:
                splits.update(_WEAK_MARKS.get(word, "") for word in words)
            if is_like_training_file and set(words) & set(_WHOLE_MARKS):
                splits.add(_WHOLE)
        for split in (TRAIN, TEST, DEV, _WHOLE):
            if split in splits:
                return _split_in_folder(split, name)
    return _UNMARKED


def _split_in_folder(split: str, name: Path) -> str:
    """WMT keeps earlier years' test sets in dev/, to validate on."""
    if split == TEST and _marked_split(name.parent.name.lower()) == DEV:
        return DEV
    return split


def _outline(name: Path) -> tuple[str, ...]:
    """Return a name's words without its mark, which all the splits of one corpus share."""
    outline = []
    for word in _words(str(name)):
        is_mark = _marked_split(word) or word in _WEAK_MARKS or word in _WHOLE_MARKS
        outline.append("" if is_mark else word)
    return tuple(outline)


def _has_mark(name: str, split: str | None = None) -> bool:
    marks = {_marked_split(word) for word in _words(name)} - {""}
    return split in marks if split else bool(marks)


def _marked_split(word: str) -> str:
    for split, mark in _MARKS.items():
        if mark.fullmatch(word):
            return split
    return ""


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]
