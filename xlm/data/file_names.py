"""The language in a file's name. `train.de` is German, but `wiki.ab` may be a shard of `split`."""

import re
from collections.abc import Sequence
from pathlib import Path

from xlm.data.files import file_type, unpacked_name
from xlm.data.languages import UNDETERMINED, by_code, language_name
from xlm.data.sniff import SAMPLE_ROWS, TABLE_SUFFIXES, head_lines, is_json
from xlm.data.table_sample import Kind, kind_of
from xlm.errors import listed, warn

# Many of these are ISO codes too. They count as such only beside one other language.
_FILE_TYPES = frozenset(
    re.findall(
        r"\w+",
        """all asc bak bin bpe cfg cpp css csv dat dev doc htm hyp ids idx in ini jpg log lst new
        ods old org out pdf php png po pot raw ref rst rtf sgm sh spm sql srt tab tar tex tmp tmx
        tok trn tst tsv txt utf val vec vtt xlf xls xml yml zip zst""",
    )
)
# These follow the language, as in train.de.txt.
_TEXT_TYPES = (".txt", ".sgm", ".sgml", ".conllu")
# A user's own code, such as src, need not be in ISO 639-3.
_THREE_LETTER_CODE = re.compile(r"[a-z]{3}([-_][A-Z][A-Za-z]{1,3})?")

# The suffixes of programming languages that are also two-letter codes, as C#'s is Czech's.
_PROGRAM_SUFFIXES = ("as", "cs", "el", "ml", "pl", "sc", "ss", "sv", "ts")
# A brace at the end, an import, a statement, a call or an assignment.
_LINE_OF_CODE = re.compile(
    r"[{}]$|^(using|use|import) .*;$|(\w\(|[=$]).*;$|\w\(.*\)$|\w = [\w\"'(\[]"
)
# The ends of the first lines of a few files are enough to tell programs from prose.
_PROGRAM_FILES = 5
_PROGRAM_LINES = 100
_PROGRAM_LINE_END = 200


def split_name(path: Path) -> tuple[Path, str]:
    """Return the stem that aligned files share, and the suffix that may name a language."""
    name = unpacked_name(path)
    suffix = file_type(path)
    # IWSLT's dev.de-en.de.xml is text, but OPUS's Corpus.de-en.xml holds alignments.
    if suffix in _TEXT_TYPES or (suffix == ".xml" and _inner_language(name)):
        name = name.with_suffix("")
    stem = name.stem
    if suffix != ".txt":
        # WMT's x-src.en.sgm and x-ref.de.sgm are a pair.
        stem = re.sub(r"(?<=.)[-.](src|ref)$", "", stem)
    return name.parent / stem, name.suffix[1:]


def _inner_language(name: Path) -> str | None:
    """Return the language of the suffix before the last."""
    return suffix_language(Path(name.stem).suffix[1:])


def suffix_language(suffix: str) -> str | None:
    """Return the language of a suffix such as `de`, `pt-BR` or `npi_Deva`, judged by itself."""
    if not suffix[:2].islower() or suffix in _FILE_TYPES:
        return None
    if _THREE_LETTER_CODE.fullmatch(suffix) or by_code(suffix):
        return language_name(suffix)
    return None


def table_language(path: Path) -> str:
    """Return the language in a name such as train.de.tsv."""
    if file_type(path) not in (*TABLE_SUFFIXES, ".parquet"):
        return UNDETERMINED
    return _inner_language(unpacked_name(path)) or UNDETERMINED


def languages_by_suffix(paths: Sequence[Path], encoding: str | None) -> dict[Path, str | None]:
    """Return each file's language, if any. Files that only accompany a corpus are left out."""
    suffixes_by_stem: dict[Path, dict[Path, str]] = {}
    files_by_suffix: dict[str, list[Path]] = {}
    for path in dict.fromkeys(paths):
        stem, suffix = split_name(path)
        suffixes_by_stem.setdefault(stem, {})[path] = suffix
        files_by_suffix.setdefault(suffix, []).append(path)

    language_of_suffix = {}
    for suffix, files in files_by_suffix.items():
        language = suffix_language(suffix)
        if language and not _are_programs_or_json(suffix, files, encoding):
            language_of_suffix[suffix] = language

    result: dict[Path, str | None] = {}
    for stem, suffixes in suffixes_by_stem.items():
        languages = {path: language_of_suffix.get(suffix) for path, suffix in suffixes.items()}
        if _are_shards(stem, list(suffixes.values())):
            languages = dict.fromkeys(suffixes)
        elif len(suffixes) > 1:
            languages = _of_one_corpus(stem, suffixes, languages, encoding)
        result |= languages

    left_out = [str(path) for path in paths if path not in result]
    if left_out:
        warn(f"not read, as no side of the corpus: {listed(left_out, 3)}. LANG=FILE reads one.")
    return result


def _of_one_corpus(
    stem: Path, suffixes: dict[Path, str], languages: dict[Path, str | None], encoding: str | None
) -> dict[Path, str | None]:
    """Correct the `languages` of files with one stem, each of which was judged by itself."""
    # The stem of Corpus.de-en.de, .en and .ids says which files are its sides.
    stem_words = re.split(r"[-.]", stem.name)
    announced = []
    for path, suffix in suffixes.items():
        if suffix in stem_words and by_code(suffix):
            announced.append(path)
    announces_pair = len(announced) > 1
    if not announces_pair and not any(languages.values()):
        return languages

    texts = [path for path in suffixes if path in announced or _holds_text(path, encoding)]
    sides = {path for path in texts if languages[path]}
    if len(sides) == 1:
        # Beside dev.es alone, dev.tar is Tarahumara, unless it is a copy such as dev.bak.
        (side,) = sides
        doubtful = [path for path in texts if path != side and _may_be_code(suffixes[path])]
        if len(doubtful) == 1:
            if not _is_copy(side, doubtful[0], encoding):
                sides.update(doubtful, announced)
        elif announces_pair:
            sides.update(doubtful)
    if announces_pair:
        sides.update(announced)
    if len(sides) < 2:
        return languages

    corrected: dict[Path, str | None] = {}
    for path in texts:
        if path in sides:
            corrected[path] = language_name(suffixes[path])
        elif not announces_pair:
            corrected[path] = None
    return corrected


def _may_be_code(suffix: str) -> bool:
    return bool(by_code(suffix)) and f".{suffix}" not in (".txt", *TABLE_SUFFIXES)


def _holds_text(path: Path, encoding: str | None) -> bool:
    """Whether it is more than XML, ids or scores. An empty file counts, so that it is reported."""
    words = " ".join(head_lines(path, encoding)[:SAMPLE_ROWS]).split()
    if not words:
        return True
    return not words[0].startswith("<?xml") and kind_of(words) > Kind.IDENTIFIERS


def _is_copy(original: Path, other: Path, encoding: str | None) -> bool:
    """Whether most of the original's first lines are in the other file too."""
    lines = set(head_lines(original, encoding))
    shared_lines = lines.intersection(head_lines(other, encoding))
    return 2 * len(shared_lines) > len(lines)


def _are_programs_or_json(suffix: str, paths: Sequence[Path], encoding: str | None) -> bool:
    # Any three letters pass for a language, so they may be those of any programming language.
    if suffix not in _PROGRAM_SUFFIXES and len(suffix) != 3:
        return is_json(paths[0], encoding)
    lines = 0
    lines_of_code = 0
    for path in paths[:_PROGRAM_FILES]:
        for line in filter(str.strip, head_lines(path, encoding)[:_PROGRAM_LINES]):
            lines += 1
            if _LINE_OF_CODE.search(line.strip()[-_PROGRAM_LINE_END:]):
                lines_of_code += 1
    return lines_of_code > lines / 3


def _are_shards(stem: Path, suffixes: Sequence[str]) -> bool:
    """Whether `split` wrote these, as wiki.aa, wiki.ab and so on."""
    prefix = "a" * (len(suffixes[0]) - 1)
    first, second, third = [prefix + letter for letter in "abc"]
    # The user may have named only some of the shards.
    present = set(suffixes)
    for suffix in (first, second, third):
        if Path(f"{stem}.{suffix}").exists():
            present.add(suffix)
    # Among other languages, aa and ab without ac are Afar and Abkhaz.
    return present == {first, second} or present >= {first, second, third}
