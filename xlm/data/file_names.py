"""The language in a file's name. `train.de` is German, but `wiki.ab` may be a shard of `split`."""

import re
from collections.abc import Sequence
from pathlib import Path

from xlm.data.files import head_lines, unpacked_name
from xlm.data.formats import TABLE_SUFFIXES, ReadOptions, is_json
from xlm.data.languages import UNDETERMINED, by_code, language_name
from xlm.errors import listed, warn

# Many of these are ISO codes too. They count as such only beside one other language.
_FILE_TYPES = frozenset(
    re.findall(
        r"\w+",
        """all asc bak bin bpe cfg cpp css csv dat dev doc htm hyp ids idx in ini jpg log lst new
        old org out pdf php png raw ref rst rtf sgm sh spm sql srt tab tar tex tmp tmx tok trn tst
        tsv txt utf val vec vtt xls xml yml zip zst""",
    )
)
_PROGRAMS = ("as", "cs", "el", "ml", "pl", "sc", "ss", "sv", "ts")  # two-letter codes, too
_CODE = re.compile(r"[{}]$|^(using|use|import) .*;$|(\w\(|[=$]).*;$|\w\(.*\)$|\w = [\w\"'(\[]")


def split_name(path: Path) -> tuple[Path, str]:
    """Return the stem that aligned files share, and the suffix that may name a language."""
    name = unpacked_name(path)
    # IWSLT's dev.de-en.de.xml is text, but OPUS's Corpus.de-en.xml holds alignments.
    is_text = (kind := name.suffix.lower()) == ".xml" and suffix_language(
        Path(name.stem).suffix[1:]
    )
    if is_text or kind in (".txt", ".sgm", ".sgml", ".conllu"):
        name = name.with_suffix("")
    stem = name.stem if kind == ".txt" else re.sub(r"(?<=.)[-.](src|ref)$", "", name.stem)
    return name.parent / stem, name.suffix[1:]


def suffix_language(suffix: str) -> str | None:
    """Return the language of a suffix such as `de`, `pt-BR` or `npi_Deva`, judged by itself."""
    # A user's own code, such as src, need not be in ISO 639-3.
    is_own = re.fullmatch(r"[a-z]{3}([-_][A-Z][A-Za-z]{1,3})?", suffix)
    is_code = suffix[:2].islower() and suffix not in _FILE_TYPES and (is_own or by_code(suffix))
    return language_name(suffix) if is_code else None


def table_language(path: Path, options: ReadOptions) -> str:
    """Return the language in a name such as train.de.tsv."""
    name = unpacked_name(path)
    is_table = name.suffix.lower() in (*TABLE_SUFFIXES, ".parquet")
    found = suffix_language(name.with_suffix("").suffix[1:]) if is_table else None
    return found or UNDETERMINED


def languages_by_suffix(
    paths: Sequence[Path], options: ReadOptions, scoring: bool
) -> dict[Path, str | None]:
    """Return each file's language, if any. Files that only accompany a corpus are left out."""
    suffixes = {path: split_name(path)[1] for path in paths}
    stems: dict[Path, list[Path]] = {}
    alike: dict[str, list[Path]] = {}
    for path, suffix in suffixes.items():
        stems.setdefault(split_name(path)[0], []).append(path)
        alike.setdefault(suffix, []).append(path)
    found: dict[Path, str | None] = {}
    if options.settled:
        for path, suffix in suffixes.items():
            is_known = (name := suffix.replace("-", "_")) in options.settled
            found[path] = name if is_known else suffix_language(suffix) if scoring else None
        return found
    sure = {s: suffix_language(s) for s in alike}
    sure = {s: name for s, name in sure.items() if name and not _is_code(s, alike[s], options)}
    for stem, files in stems.items():
        languages = {path: sure.get(suffixes[path]) for path in files}
        if _is_split(stem, [suffixes[path] for path in files]):
            languages = dict.fromkeys(files)
        elif len(files) > 1:
            languages = _of_one_corpus(stem, languages, options)
        found |= languages
    if left_out := [str(path) for path in paths if path not in found]:
        warn(f"not read, as no side of the corpus: {listed(left_out, 3)}. LANG=FILE reads one.")
    return found


def _of_one_corpus(
    stem: Path, languages: dict[Path, str | None], options: ReadOptions
) -> dict[Path, str | None]:
    """Settle the files of one stem, such as Corpus.de-en.de, .en and .ids, or dev.es and .tar."""
    suffixes = {path: split_name(path)[1] for path in languages}
    words = re.split(r"[-.]", stem.name)
    named = [path for path, suffix in suffixes.items() if suffix in words and by_code(suffix)]
    if sum(map(bool, languages.values())) == 0 and len(named) < 2:
        return languages
    texts = [path for path in languages if path in named or _holds_text(path, options)]
    doubtful = [path for path in texts if not languages[path] and by_code(suffixes[path])]
    doubtful = [path for path in doubtful if f".{suffixes[path]}" not in (".txt", *TABLE_SUFFIXES)]
    sides = [path for path in texts if languages[path]]
    if len(sides) == len(doubtful) == 1 and _is_copy(sides[0], doubtful[0], options):
        doubtful = []
    if len(sides) == len(doubtful) == 1 or len(named) > 1:
        sides = [path for path in texts if path in sides + doubtful * (len(sides) == 1) + named]
    if len(sides) < 2:
        return languages
    others = {path: None for path in texts if len(named) < 2}
    return others | {path: language_name(suffixes[path]) for path in sides}


def _holds_text(path: Path, options: ReadOptions) -> bool:
    from xlm.data.columns import Kind, kind_of

    cells = [cell for line in head_lines(path, options.encoding)[:200] for cell in line.split()]
    is_markup = "".join(cells[:1]).startswith("<?xml")
    return not is_markup and (not cells or kind_of(cells) > Kind.IDENTIFIERS)


def _is_copy(first: Path, second: Path, options: ReadOptions) -> bool:
    ours, theirs = ({*head_lines(path, options.encoding)} for path in (first, second))
    return 2 * len(ours & theirs) > len(ours)


def _is_code(suffix: str, paths: Sequence[Path], options: ReadOptions) -> bool:
    """Whether these are JSON or programs: C#, TypeScript and Perl have languages' suffixes."""
    if suffix not in _PROGRAMS and len(suffix) != 3:
        return is_json(paths[0], options.encoding)
    heads = (head_lines(path, options.encoding)[:100] for path in paths[:5])
    lines = [line.strip()[-200:] for head in heads for line in head if line.strip()]
    return 3 * sum(bool(_CODE.search(line)) for line in lines) > len(lines)


def _is_split(stem: Path, suffixes: Sequence[str]) -> bool:
    """Whether these are shards that `split` wrote, as wiki.aa, wiki.ab and so on."""
    first, second, third = ("a" * (len(suffixes[0]) - 1) + letter for letter in "abc")
    beside = {suffix for suffix in (first, second, third) if Path(f"{stem}.{suffix}").exists()}
    known = beside | {*suffixes}
    return {first, second} <= known and (third in known or len(known) == 2)
