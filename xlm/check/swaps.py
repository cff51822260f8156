"""Whether the sides of parallel text were given each other's languages."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import regex

from xlm.check.base import IF_DATA_IS_RIGHT
from xlm.data.blocks import Findings, shortened
from xlm.data.cache import Cache
from xlm.data.file_names import split_name
from xlm.data.formats import ALIGNED, TABLE, TEXT, Source
from xlm.data.languages import Languages, identify, is_major, likeness
from xlm.data.reader import read_part
from xlm.data.sources import few_pairs
from xlm.data.table_sample import language_fit
from xlm.errors import DataError
from xlm.text.tokenizer import Tokenizer

# A language shows in a few hundred characters, and more than some pages tell nothing new.
_FEWEST_CHARACTERS = 200
_SAMPLE_CHARACTERS = 20_000

# The commonest words of the languages that others are most often paired with.
_COMMON_WORDS = {
    "de": "der die das und ist nicht ich ein eine einem mit auf zu sie",
    "en": "the and of is that you with it was are this for",
    "es": "el los las y que del una por con es en la",
    "fr": "le les des et est une dans pas je du il sur",
    "pt": "o os não uma do da em que com é um",
}
# They make a tenth or more of their language's text, and a far smaller part of any other's.
_LEAST_COMMON_SHARE = 0.05
_COMMON_WORDS_FACTOR = 4
# Two samples of one language are this much more alike than those of two close languages.
_SIMILARITY_FACTOR = 1.25
_LEAST_SIMILARITY = 0.4  # below it, a sample is like neither language
# A direction, as in de-en.tsv or deu2eng. The lookahead lets matches overlap, for wmt-de-en.
_DIRECTION = re.compile(r"(?<![a-z])(?=([a-z]{2,3})(?:[-_2]|[-_]to[-_])([a-z]{2,3})(?![a-z]))")


def require_right_order(sources: Sequence[Source], cache: Cache | None = None) -> None:
    if cache:
        # The files' names are evidence too.
        keys = [
            [source.cache_key, source.is_resumed, *map(str, source.paths)] for source in sources
        ]
        swap = cache.json("swaps", keys, lambda: find_swap(sources))
    else:
        swap = find_swap(sources)
    if swap:
        raise DataError(f"{swap} {IF_DATA_IS_RIGHT}")


def find_swap(sources: Sequence[Source]) -> str:
    """Describe the first swap that a file's name, its text or an earlier file shows, or give ""."""
    references: dict[str, tuple[Path, Counter[str]]] = {}  # each language's first sample
    for source in sources:
        if source.kind not in (TEXT, TABLE, ALIGNED):
            continue
        for file, samples in _samples_by_part(source).items():
            trigrams = [_trigrams(sample) for sample in samples]
            if not source.is_resumed:
                for sides in few_pairs(source.parallel_sides):
                    reason = _sign_in_names_or_text(source, file, sides, samples)
                    reason = reason or _sign_in_other_files(source, sides, trigrams, references)
                    if reason:
                        return _describe(source, file, sides, reason)
            for side, language in enumerate(source.languages):
                if trigrams[side]:
                    references.setdefault(language, (_path_of(source, file, side), trigrams[side]))
    return _swap_of_texts([source for source in sources if source.kind == TEXT])


def _swap_of_texts(texts: Sequence[Source]) -> str:
    """Look for plain text that is given as in `en=wiki.de de=wiki.en`."""
    languages = sorted({source.languages[0] for source in texts})
    for source in texts:
        path = source.paths[0]
        _, suffix = split_name(path)
        if source.is_resumed or likeness(suffix, source.languages[0]):
            continue
        for language in languages:
            if likeness(suffix, language):
                return (
                    f"the languages seem swapped: {path} is read as {source.languages[0]}. Give it "
                    f"as {language}={path}."
                )
    return ""


def require_model_order(source: Source, languages: Languages, tokenizer: Tokenizer) -> None:
    """Raise if, by a model's training text, two sides are each in the other's language."""
    if source.kind not in (TABLE, ALIGNED):
        return
    for file, samples in _samples_by_part(source).items():
        for first, second in few_pairs(source.parallel_sides):
            pair = [source.languages[first], source.languages[second]]
            texts = [samples[first], samples[second]]
            if not set(pair) <= set(languages.names) or min(map(len, texts)) < _FEWEST_CHARACTERS:
                continue
            guesses = [languages.guess(tokenizer.encode(text), pair) for text in texts]
            if guesses == [pair[1], pair[0]]:
                reason = f"its {pair[0]} side is like the {pair[1]} that the model was trained on"
                swap = _describe(source, file, (first, second), reason)
                raise DataError(f"{swap} {IF_DATA_IS_RIGHT}")


def _describe(source: Source, file: int, sides: tuple[int, int], reason: str) -> str:
    """Describe a swap of two `sides` of the part that starts at path number `file`."""
    first, second = sides
    languages = list(source.languages)
    languages[first], languages[second] = languages[second], languages[first]
    paths = ",".join(map(str, source.paths[file : file + len(source.parts[0])]))
    return (
        f"the sides of {','.join(source.languages)}={paths} seem swapped: {reason}. Give it as "
        f"{','.join(languages)}={paths}."
    )


def _samples_by_part(source: Source) -> dict[int, list[str]]:
    """Return the start of each side, by the number of each part's first path."""
    samples = {}
    # Plain text can only serve as a reference, for which its first file is enough.
    parts = source.parts if source.parallel_sides else source.parts[:1]
    for number, part in enumerate(parts):
        block = next(read_part(source, number * len(part), Findings()), None)
        if block:
            samples[block.file] = [" ".join(side)[:_SAMPLE_CHARACTERS] for side in block.sides]
    return samples


def _path_of(source: Source, file: int, side: int) -> Path:
    return source.paths[file + side if source.kind == ALIGNED else file]


def _sign_in_names_or_text(
    source: Source, file: int, sides: tuple[int, int], samples: Sequence[str]
) -> str:
    """Return why two sides seem swapped, or "". What the text shows overrules a file's name."""
    languages = source.languages
    orders = list(itertools.permutations(sides))
    for side, other in orders:
        if _suits_better(languages[side], samples[side], samples[other]):
            return ""
    for side, other in orders:
        if _suits_better(languages[side], samples[other], samples[side]):
            return f"{shortened(samples[other])!r} is read as {languages[other]}"

    if source.kind == TABLE:
        return _sign_in_table_name(source, file)
    for side, other in orders:
        path = _path_of(source, file, side)
        _, suffix = split_name(path)
        if likeness(suffix, languages[other]) > likeness(suffix, languages[side]):
            return f"{path.name} is read as {languages[side]}"
    return ""


def _suits_better(name: str, text: str, other_text: str) -> bool:
    """Whether `text` is clearly more like the language called `name` than `other_text` is."""
    language = identify(name)
    if not language or not language.language:
        return False
    # A minor language's script is often another than the one that the registry has for it.
    if _is_in_latin(text) != _is_in_latin(other_text) and is_major(language):
        is_latin_language = language.maximize().script == "Latn"
        return _is_in_latin(text) == is_latin_language

    common_words = _COMMON_WORDS.get(language.language, "").split()
    if min(len(text), len(other_text)) < _FEWEST_CHARACTERS:
        return False
    share = _word_share(text, common_words)
    other_share = _word_share(other_text, common_words)
    return share > max(_LEAST_COMMON_SHARE, _COMMON_WORDS_FACTOR * other_share)


def _is_in_latin(text: str) -> bool:
    return 2 * len(regex.findall(r"\p{Latin}", text)) > len(regex.findall(r"\p{L}", text))


def _word_share(text: str, wanted: Sequence[str]) -> float:
    counts = Counter(regex.findall(r"[\w'’]+", text.lower()))
    return sum(counts[word] for word in wanted) / max(1, counts.total())


def _sign_in_table_name(source: Source, file: int) -> str:
    """Look for a direction such as de-en, unless the columns were chosen by their names."""
    layout = source.file_layout(file)
    columns = layout.columns
    if source.options.columns or len(columns) != 2 or columns[0] > columns[1]:
        return ""
    first, second = source.languages
    for name in layout.header:
        if language_fit(name, first) or language_fit(name, second):
            return ""
    if likeness(first, second):
        return ""
    for left, right in _DIRECTION.findall(source.paths[file].name.lower()):
        if likeness(left, second) and likeness(right, first):
            return f"its name says {left}-{right}"
    return ""


def _sign_in_other_files(
    source: Source,
    sides: tuple[int, int],
    trigrams: Sequence[Counter[str]],
    references: dict[str, tuple[Path, Counter[str]]],
) -> str:
    """Return a reason if each language that came earlier is more like the other side here."""
    reason = ""
    for side, other in itertools.permutations(sides):
        language = source.languages[side]
        if language not in references or not trigrams[side] or not trigrams[other]:
            continue
        path, reference = references[language]
        own_similarity = _cosine(trigrams[side], reference)
        other_similarity = _cosine(trigrams[other], reference)
        if other_similarity < max(_LEAST_SIMILARITY, _SIMILARITY_FACTOR * own_similarity):
            return ""
        reason = f"its {source.languages[other]} side is like the {language} of {path}"
    return reason


def _trigrams(sample: str) -> Counter[str]:
    """Count a sample's character trigrams, or none if it is too short to tell."""
    if len(sample) < _FEWEST_CHARACTERS:
        return Counter()
    text = sample.lower()
    return Counter(text[start : start + 3] for start in range(len(text) - 2))


def _cosine(first: Counter[str], second: Counter[str]) -> float:
    product = sum(count * second[trigram] for trigram, count in first.items())
    return product / math.hypot(*first.values()) / math.hypot(*second.values())
