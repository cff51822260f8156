"""Whether a file that decodes as Windows-1252 is in it, as nearly any old code page decodes so."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import regex

from xlm.data.converters import declared_encoding
from xlm.data.files import raw_chunks
from xlm.data.languages import identify
from xlm.data.layout import FileLayout
from xlm.errors import DataError
from xlm.textfile import CHUNK_BYTES, open_bytes

_WESTERN = "cp1252"
# The languages of the Latin script that it cannot spell, by the code page that Windows gave them.
_LANGUAGES_OF_CODE_PAGE = {
    "cp1250": ("bs", "cs", "dsb", "hr", "hsb", "hu", "pl", "ro", "sk", "sl", "sr"),
    "cp1254": ("az", "crh", "gag", "ku", "tr"),
    "cp1257": ("lt", "ltg", "lv"),
    "cp1258": ("vi",),
    "iso8859-3": ("eo", "mt"),
}
# The same languages on Unix, where a few of their letters have other bytes.
_UNIX_CODE_PAGES = {"cp1250": "iso8859-2", "cp1257": "iso8859-4"}

# What the letters of other code pages turn into, and Western words do not have.
_MISREAD = regex.compile(
    r"""
    [ðþýšžÐÞÝŠŽŸƒˆ]                      # Turkish, Baltic, Czech, Croatian; the Mac's vowels
    | õ(?!e)                             # Hungarian's ő, but not Portuguese's -ões
    | ì(?=\p{Ll})                        # Czech's ě; Italian has ì only at a word's end
    | (?<=\p{Ll})[À-ÖØ-Þ]                # Vietnamese's tones; the Mac's quotation marks
    | (?<=\p{L})[‚„”†‡‰•˜¡-¦¨¬¯±³µ¶¸-º¼-¿×÷](?=\p{L})  # Polish, Romanian, DOS
    | (?<=[À-ÿ]{3})[À-ÿ]                 # another script
    """,
    regex.VERBOSE,
)
# Of the words beyond ASCII. Misread Hungarian has the fewest, and foreign names give a few.
_MOST_MISREAD_SHARE = 0.03
# The Western alphabets that have some of those letters.
_RARE_ALPHABETS = {"et": "äöõüšž", "fo": "áæðíóøúý", "gd": "àèìòùáéó", "is": "áæðéíóöúýþ"}
# Text is in one of them if nearly all its accented letters are, and it uses several of them.
_LEAST_ALPHABET_SHARE = 0.95
_FEWEST_LETTERS_USED = 4

_SAMPLE_WORDS = 5000  # with accents: enough for a share of a few percent
_SHOWN_WORDS = 5
_SHOWN_CHARACTERS = 80


def require_right_code_page(path: Path, layout: FileLayout, languages: Sequence[str] = ()) -> None:
    """Raise if a guess of Windows-1252 does not suit the text, or the languages named for it."""
    if layout.encoding != _WESTERN:
        return
    with open_bytes(path) as file:
        if declared_encoding(file.read(CHUNK_BYTES)):
            return
    words = _words_beyond_ascii(path, layout)
    letters = Counter(regex.findall(r"[\p{L}--\p{ASCII}]", " ".join(words).lower(), regex.V1))
    codes = []
    for name in languages:
        language = identify(name)
        if language and language.language:
            codes.append(language.language)

    misread_words = [word for word in words if _MISREAD.search(word)]
    for code_page, its_languages in _LANGUAGES_OF_CODE_PAGE.items():
        if (letters or misread_words) and not set(codes).isdisjoint(its_languages):
            raise _question(path, misread_words or words, code_page)
    is_misread = len(misread_words) > _MOST_MISREAD_SHARE * len(words)
    if is_misread and not _is_in_rare_alphabet(letters, codes):
        raise _question(path, misread_words, None)


def _words_beyond_ascii(path: Path, layout: FileLayout) -> list[str]:
    words: list[str] = []
    for chunk in raw_chunks(path, layout):
        if not chunk.isascii():
            words += [word for word in chunk.split() if not word.isascii()]
        if len(words) >= _SAMPLE_WORDS:
            break
    return words


def _is_in_rare_alphabet(letters: Counter[str], codes: Sequence[str]) -> bool:
    for code, alphabet in _RARE_ALPHABETS.items():
        counts = [letters[letter] for letter in alphabet if letter in letters]
        is_likely = code in codes or len(counts) >= _FEWEST_LETTERS_USED
        if is_likely and sum(counts) >= _LEAST_ALPHABET_SHARE * max(1, letters.total()):
            return True
    return False


def _question(path: Path, words: Sequence[str], code_page: str | None) -> DataError:
    shown = " ".join(words[:_SHOWN_WORDS])[:_SHOWN_CHARACTERS]
    if code_page:
        raw = shown.encode(_WESTERN, "replace")
        reread = raw.decode(code_page, "replace")
        advice = f"--encoding {code_page} gives {reread!r}"
        unix_code_page = _UNIX_CODE_PAGES.get(code_page, code_page)
        unix_reread = raw.decode(unix_code_page, "replace")
        if unix_reread != reread and unix_reread.isprintable():
            advice += f", and --encoding {unix_code_page} {unix_reread!r}"
    else:
        advice = (
            "--encoding cp1250 is Central European, as is iso8859-2, cp1251 Cyrillic, cp1254 "
            "Turkish, cp1257 Baltic, cp1258 Vietnamese, mac_roman an old Mac's and cp850 DOS's"
        )
    return DataError(
        f"{path} is not UTF-8, and as Windows-1252 it has words such as {shown!r}. Save it as "
        f"UTF-8, or name its encoding: {advice}. If those words are right, give --encoding cp1252."
    )
