"""Telling a table's header from its rows, and choosing the columns that hold the text."""

import re
from collections.abc import Sequence
from pathlib import Path

from xlm.data.language_names import language_code
from xlm.errors import DataError

_SOURCE_WORDS = {"src", "source", "input", "original", "quelle"}
_TARGET_WORDS = {"tgt", "trg", "target", "output", "translation", "reference", "übersetzung"}
TEXT_WORDS = {"text", "sentence", "sentences", "content", "phrase", "segment", "body"}
_OTHER_WORDS = {
    "id", "index", "lang", "language", "label", "score", "credit", "col", "column", "title", "url",
    "word", "words",
}  # fmt: skip
_IDENTIFIER = re.compile(r"https?://\S+|(?=\D*\d)[\w:/#.-]*\w", re.ASCII)
_HEADER_WORDS = _SOURCE_WORDS | _TARGET_WORDS | TEXT_WORDS | _OTHER_WORDS


def words_in(cell: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", cell)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+#]?\d[\d.,:/ -]*", cell))


def holds_text(rows: Sequence[list[str]], column: int) -> bool:
    """False for ids, links, dates and scores, for empty columns, and for language codes."""
    cells = [row[column] for row in rows if column < len(row) and row[column]]
    if 2 * len(set(cells)) <= len(cells) and all(
        language_code(re.split("[-_]", c)[0]) for c in cells
    ):
        return False
    return sum(not _is_number(c) and not _IDENTIFIER.fullmatch(c) for c in cells) > len(cells) / 10


def is_header(
    cells: list[str], below: Sequence[list[str]], languages: Sequence[str], asked: Sequence[str]
) -> bool:
    wanted = {name.casefold() for name in asked if not name.isdecimal()}
    if wanted and wanted <= {cell.casefold() for cell in cells}:
        return True
    names = {language.casefold() for language in languages}

    def is_column_name(cell: str) -> bool:
        words = words_in(cell)
        known = all(word.casefold() in _HEADER_WORDS or language_code(word) for word in words)
        plain = 0 < len(words) <= 3 and not cell.endswith((".", "!", "?"))
        return cell.casefold().replace("-", "_") in names or (plain and known)

    filled = [cell for cell in cells if cell]
    over_numbers = len(below) > 2 and any(
        not _is_number(cell) and all(i < len(row) and _is_number(row[i]) for row in below)
        for i, cell in enumerate(cells)
    )
    return over_numbers or sum(map(is_column_name, filled)) >= min(2, len(filled))


def choose_columns(
    path: Path,
    header: list[str] | None,
    rows: Sequence[list[str]],
    width: int,
    languages: Sequence[str],
    asked: Sequence[str],
) -> tuple[list[int], bool]:
    """One column for each language (one or two if none is named), and whether that is a guess."""
    listing = ", ".join(filter(None, header)) if header else f"1 to {width}"
    if asked:
        if languages and len(asked) != len(languages):
            raise DataError(
                f"--columns names {len(asked)} of {path}, but it is given {len(languages)} "
                f"language(s): {','.join(languages)}. Name one column for each."
            )
        return [asked_column(path, name, header or [], width, listing) for name in asked], False
    texts = [column for column in range(width) if holds_text(rows, column)]
    named = {column: header[column] for column in texts if header and column < len(header)}
    if by_name := _named_columns(named, languages):
        return by_name, False
    wanted = len(languages) or max(1, min(2, len(texts)))
    if len(texts) < wanted:
        raise DataError(
            f"{path} has {len(texts)} column(s) of text, but {wanted} are needed. Separate the "
            "sides of a pair with a tab, or name two aligned files: en,de=train.en,train.de."
        )
    if wanted == 1 and len(texts) > 1:
        raise DataError(
            f"{path} has several columns ({listing}) but one language. Pick one with --columns, "
            f"or name a language for each, as in en,de={path}."
        )
    # A column that is named after a language goes to that language; the rest go in order.
    matched = [_language_column(named, language) for language in languages] or [None] * wanted
    others = (column for column in texts if column not in matched)
    chosen = [next(others) if column is None else column for column in matched]
    for language, column in zip(languages, chosen, strict=False):
        codes = language_code(language.split("_")[0]), language_code(named.get(column, ""))
        if all(codes) and codes[0] != codes[1]:
            raise DataError(
                f"{path} has the columns {listing}, but none for {language}. "
                "Name the languages as it does, or pick with --columns."
            )
    return chosen, len(texts) > wanted


def asked_column(path: Path, name: str, header: list[str], width: int, listing: str) -> int:
    folded = [cell.casefold() for cell in header]
    if name.isdecimal() and 1 <= int(name) <= width:
        return int(name) - 1
    if folded.count(name.casefold()) == 1:
        return folded.index(name.casefold())
    raise DataError(
        f"--columns {name}: {path} has no single column of that name or number. "
        f"Its columns are {listing}."
    )


def _language_column(named: dict[int, str], language: str) -> int | None:
    code = language_code(language.split("_")[0])
    exact = [c for c, name in named.items() if name.lower().replace("-", "_") == language.lower()]
    alike = [c for c, name in named.items() if code and code in map(language_code, words_in(name))]
    # Only an unadorned code may match by meaning: pt_BR and pt_PT are both Portuguese.
    found = exact or ([] if "_" in language else alike)
    return found[0] if len(found) == 1 else None


def _named_columns(named: dict[int, str], languages: Sequence[str]) -> list[int] | None:
    plain_texts = [c for c, name in named.items() if TEXT_WORDS & set(words_in(name.casefold()))]

    def first(words: set[str]) -> int | None:
        found = [c for c, name in named.items() if words & set(words_in(name.casefold()))]
        return min(found, key=lambda column: column not in plain_texts, default=None)

    attempts = [[_language_column(named, language) for language in languages]]
    if len(languages) in (0, 2):
        attempts.append([first(_SOURCE_WORDS), first(_TARGET_WORDS)])
    if len(plain_texts) == 1 and len(languages) < 2 and (languages or not first(_TARGET_WORDS)):
        attempts.append([plain_texts[0]])
    elif len(plain_texts) == 2 and not languages:
        attempts.append([*plain_texts])
    for attempt in attempts:
        columns = [column for column in attempt if column is not None]
        if columns and len(set(columns)) == len(attempt):
            return columns
    return None
