"""Languages that are named elsewhere than in a file's suffix: en.txt, train_de.txt, yor/train.txt.

So many short words are codes that one alone proves nothing. It takes files whose names differ just
in that word, or a code with its script, as in FLORES's eng_Latn.devtest.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from xlm.data.file_names import suffix_language
from xlm.data.files import unpacked_name
from xlm.data.languages import UNNAMED_PAIR, by_code, by_name, is_major, language_name

# A word, with any script or region: train, pt-BR, yor_Latn.
_WORD = re.compile(r"[^\W_]+(?:[-_](?:[A-Z][a-z]{3}|[A-Z]{2})(?![^\W_]))?")
_CODE_WITH_SCRIPT = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")
# eBible names a translation by its language and its id, which begins with the language again.
_EBIBLE_NAME = re.compile(r"([a-z]{3})-\1\w*\.txt")
# `split` and WikiExtractor begin their shards' names so.
_FIRST_SHARDS = {"aa", "ab"}


class StemLanguage(NamedTuple):
    language: str
    stem: Path  # the path without the language, which aligned files share


class _Slot(NamedTuple):
    """The place of a word in the name of a file or a folder."""

    folder: Path
    before: str
    after: str


def languages_by_stem(paths: Sequence[Path]) -> dict[Path, StemLanguage]:
    """Return the language of each of the files whose paths tell it."""
    words_by_slot: dict[_Slot, set[str]] = {}
    for path in paths:
        for slot, word, _ in _slots(path):
            words_by_slot.setdefault(slot, set()).add(word)
    languages_by_slot = {slot: _languages_in(slot, words) for slot, words in words_by_slot.items()}

    languages = _of_bibles(paths)
    for path in paths:
        for slot, word, stem in _slots(path):
            if word in languages_by_slot[slot]:
                languages.setdefault(path, StemLanguage(languages_by_slot[slot][word], stem))
    return languages


def _slots(path: Path) -> Iterator[tuple[_Slot, str, Path]]:
    """Yield each word of the path, from its end, with its place and the path that is left."""
    path = unpacked_name(path)
    for named in (path, *path.parents):
        for match in _WORD.finditer(named.name):
            slot = _Slot(named.parent, named.name[: match.start()], named.name[match.end() :])
            stem = named.parent / f"{slot.before}*{slot.after}" / path.relative_to(named)
            yield slot, match[0], stem


def _languages_in(slot: _Slot, words: set[str]) -> dict[str, str]:
    """Return the language of each of the `words` that are found in one place, if they are such."""
    if words == set(UNNAMED_PAIR):
        return {word: word for word in words}
    with_script = [word for word in words if _CODE_WITH_SCRIPT.fullmatch(word) and by_code(word)]
    if len(words) < 2 and not with_script:
        return {}
    # de-en.txt beside fr-en.txt holds two languages.
    other_words = _WORD.findall(f"{slot.before} {slot.after.rpartition('.')[0] or slot.after}")
    if words >= _FIRST_SHARDS or any(map(_major_language, other_words)):
        return {}

    languages = {word: word for word in with_script}
    for word in words:
        language = _major_language(word)
        if language:
            languages[word] = language
    # The code of a small language, such as pos or neg, counts only among nothing but languages.
    codes = [word for word in words - languages.keys() if suffix_language(word) and by_code(word)]
    if languages and len(languages) + len(codes) == len(words):
        languages |= {code: language_name(code) for code in codes}
    is_evident = len(languages) >= 2 and 2 * len(languages) > len(words)
    if is_evident and len(set(languages.values())) == len(languages):
        return languages
    return {word: word for word in with_script}


def _major_language(word: str) -> str | None:
    """Return the name in a run for a word such as `de`, `deu` or `German`."""
    language = by_code(word)
    if language:
        return suffix_language(word) if is_major(language) else None
    if len(word) > 3 and word.isalpha():
        language = by_name(word)
    if language and is_major(language) and language.language_name().lower() == word.lower():
        return language_name(str(language))
    return None


def _of_bibles(paths: Sequence[Path]) -> dict[Path, StemLanguage]:
    bibles = {}
    for path in paths:
        match = _EBIBLE_NAME.fullmatch(unpacked_name(path).name)
        if match and by_code(match[1]):
            bibles[path] = StemLanguage(match[1], path.parent / "*-*.txt")
    # Of two translations into one language, only the user knows which is to be paired.
    if len(set(bibles.values())) < max(2, len(bibles)):
        return {}
    return bibles
