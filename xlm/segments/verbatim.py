"""Finding what must not be translated: links, addresses, numbers, placeholders, tags and emoji."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

import regex

from xlm.data.languages import UNSPACED

# These kinds are no part of the sentence, and the network does not read them.
TAG = "tag"
SYMBOL = "symbol"
# These stand where a word could. So do numbers, whose kind is their shape: `0`, `0.0` or `$0`.
LINK = "link"
ADDRESS = "address"
HANDLE = "handle"
HASHTAG = "hashtag"
PLACEHOLDER = "placeholder"
CODE = "code"  # such as B52 or file_name
TERM = "term"  # of a glossary
UNSEEN = "unseen"  # words that the model cannot read

LETTER = rf"[[\p{{L}}\p{{M}}]--{UNSPACED}]"
_IN_WORD = rf"[\w--{UNSPACED}]"
# Chinese runs on after a link without a space, so it is part of one only where a name may begin.
_LINK_PART = rf"""(?:\([^\s<>()]*\)|(?<=[/=]){UNSPACED}+|[[^\s<>"“”«»()\p{{ea=W}}\p{{ea=F}}]])"""
_LINK_END = rf"{_LINK_PART}*(?<![.,;:!?'’…\]])"
_NUMBER = r"\d+(?:[.,:/-]\d+)*"
# Any ending would take in a sentence that follows its full stop without a space.
_DOMAINS = "com org net edu gov info io app dev au br ca ch cn de eu fr id jp mx ng nl ru uk za"
_FILE_TYPES = "csv docx? exe html? jpe?g js json md mp[34] pdf png py txt xlsx? xml ya?ml zip"
_ENDING = "|".join([*_DOMAINS.split(), *_FILE_TYPES.split()])
_PRINTF = r"%(?:\d+\$|\(\w+\))?[-+#]?\d*(?:\.\d+)?(?:hh?|ll?|[zjtL])?"
_IN_BRACES = r"\{(?:[^{}]++|\{[^{}]*+\})*+\}"
_PATTERNS = {
    TAG: (
        r"""</?[A-Za-z][\w:.-]*+(?:\s+[\w:.-]++(?:=(?:"[^"]*"|'[^']*'|[^\s<>]+))?)*+\s*/?>"""
        r"|<!--[^<>]*-->|\{\\[^{}]*\}"  # the last is a subtitle's, as in {\an8}
    ),
    ADDRESS: rf"(?<![{_IN_WORD}.+-])(?:mailto:)?[{_IN_WORD}.+-]++@[\w-]+(?:\.[a-zA-Z\d-]+)+",
    LINK: (
        rf"(?i:(?:https?|ftp)://|(?<!{_IN_WORD})www\.){_LINK_END}"
        rf"|(?<![{_IN_WORD}.-])(?:[A-Za-z\d_-]++\.){{1,4}}(?:{_ENDING})"
        rf"(?:\.[a-z]{{2}})?(?!{_IN_WORD})(?:/{_LINK_END})?"
        rf"|(?<![^\s(\"'“])(?:[A-Za-z]:\\|(?:~|\.\.?)?/[\w.-]++/){_LINK_END}"  # a file's path
    ),
    PLACEHOLDER: (
        r"\{\{[^{}]*\}\}|[$%]?\{[\w .:!$,-]{0,60}\}|\[[A-Z_]{2,}\d*\]|\$[A-Z_]{2,}\b"
        rf"|\{{\w+, *(?:plural|select)\w*,(?:[^{{}}]++|{_IN_BRACES})*+\}}"  # ICU's, as a whole
        rf"|(?<!\d)(?:{_PRINTF}(?:[sd][a-z]{{0,2}}|[cefgiopuxEGX@])(?![a-z])|%\d\b)"
        r"|(?<!\w)`[^`\s][^`]{0,80}`(?!\w)"
    ),
    HANDLE: rf"(?<!{_IN_WORD})@{_IN_WORD}+",
    HASHTAG: rf"(?<![{_IN_WORD}&])#(?={LETTER}){_IN_WORD}+",
    CODE: (
        rf"(?<!{_IN_WORD})\d*+{LETTER}++(?:\d|_{_IN_WORD}){_IN_WORD}*"
        rf"(?:[.,]\d+|-(?=[a-zA-Z]*\d){_IN_WORD}+)*"
    ),
    SYMBOL: (
        r"&(?:[A-Za-z]{2,8}|#x?[\da-fA-F]+);|"  # an entity that was left in plain text
        r"(?:(?=[\p{Extended_Pictographic}\p{Regional_Indicator}])\X)+"
        r"|(?<=^\s{0,40})(?:[-*+•–>]|#{1,6}|\d{1,3}[.)])(?=\s+\S)"  # a list's bullet or number
    ),
    "number": (
        r"(?:\+|\b0)\d+(?: \d{2,})+(?!\d)"  # a telephone's
        rf"|\p{{Sc}}?(?:\d{{1,3}}(?:[ \xa0\u202f]\d{{3}})+(?![.,]?\d)|{_NUMBER})[%\p{{Sc}}]?"
    ),
}
_SPAN = regex.compile(
    "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PATTERNS.items()), regex.V1
)
_FEWEST_EXAMPLES = 3  # of a kind, to believe that references rewrite it


class Span(NamedTuple):
    start: int
    end: int
    kind: str
    written: str  # what the translation must have for it
    may_change: bool = False  # whether the network may write this number in its own way

    @property
    def is_mark(self) -> bool:
        return self.kind in (TAG, SYMBOL)


def find_spans(line: str, rewritten: Collection[str] = ()) -> list[Span]:
    """Return a line's spans in order. Of the `rewritten` kinds, only numbers are spans."""
    spans = []
    for match in _SPAN.finditer(line):
        kind = _shape(match[0]) if match.lastgroup == "number" else str(match.lastgroup)
        if kind not in rewritten or is_number(kind):
            spans.append(Span(match.start(), match.end(), kind, match[0], kind in rewritten))
    return spans


def _shape(number: str) -> str:
    shape = regex.sub(r"\p{Sc}", "$", regex.sub(r"\d+", "0", number))
    return regex.sub(r"(\D0)\1+", r"\1", shape)  # 1,000,000 is written as 1,000 is


def is_number(kind: str) -> bool:
    return "0" in kind


def is_garbled(number: str, text: str) -> bool:
    """Whether a text has other digits than a number's. Without any, it may have spelt it out."""
    digits = _digits(text)
    return bool(digits) and _digits(regex.sub(r"[:.]00$", "", number)) not in digits


def _digits(text: str) -> str:
    return "".join(str(int(digit)) for digit in regex.findall(r"\d", text))


def rewritten_kinds(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """Return the kinds that translators mostly change, as German does the comma of 1,000."""
    seen: Counter[str] = Counter()
    kept: Counter[str] = Counter()
    for source, reference in pairs:
        for span in find_spans(source):
            seen[span.kind] += 1
            if span.written.casefold() in reference.casefold():
                kept[span.kind] += 1
    return sorted(kind for kind in seen if seen[kind] >= max(_FEWEST_EXAMPLES, 2 * kept[kind] + 1))


def names_someone(text: str) -> bool:
    """Whether a text has a link, a mail address, a handle or a number as long as a telephone's."""
    for span in find_spans(text):
        if span.kind in (LINK, ADDRESS, HANDLE) or regex.search(r"(\d[ /-]?){7}", span.written):
            return True
    return False
