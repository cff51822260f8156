"""One sentence on its way through the network: what is read for it, and what is made of the output.

A span that must survive is first left as it is, and the lexicon offers nothing else for it. If the
translation lacks it all the same, a word that the model copies well stands in for it. If that is
lost too, the span is taken out, and put back where its neighbours went.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import regex

from xlm.data.languages import UNSPACED
from xlm.lexicon.lexicon import Lexicon
from xlm.lexicon.words import OPENING, PLAIN, Word, WordSplitter, capitalised, folded
from xlm.segments.forms import KnownForms
from xlm.segments.projection import Mark, link_words, place_marks, with_marks
from xlm.segments.verbatim import (
    LETTER,
    PLACEHOLDER,
    SYMBOL,
    TAG,
    TERM,
    UNSEEN,
    Span,
    is_garbled,
    is_number,
)
from xlm.text.tokenizer import Tokenizer

_PIECE = regex.compile(
    rf"(?P<word>[\w--{UNSPACED}]+(?:['’\xad-][\w--{UNSPACED}]+)*|{UNSPACED}\p{{M}}*)|\s+|\X",
    regex.V1,
)
_FINAL_STOP = regex.compile(r"(?<=\S)\s?\p{Sentence_Terminal}$")
_ENCLOSING_TAG = regex.compile(r"(?is)<(?!br\b).*[^/]>|\{\\.*\}")
_COUNTS_THINGS = regex.compile(r"(?i)%.*[diuf]$|count|num|total|\{n\}")  # a placeholder that does
_NO_WORDS = ("", TAG, SYMBOL)  # kinds of parts; spaces and punctuation have the first
_LONGEST_COPIED = 3  # tokens; a longer span is not even tried as it is
_MOST_ATTEMPTS = 3  # After as many, all the spans are taken out, which cannot fail.
_SHORT_SOURCE = 3  # words; a network that has seen only sentences loops on as few


@dataclasses.dataclass(frozen=True)
class Knowledge:
    """What is known of one direction of a model."""

    tokenizer: Tokenizer
    forms: KnownForms  # of the source language
    lexicon: Lexicon | None
    split: WordSplitter
    # Stand-ins: words that are as common in the targets as in the sources, the commonest first.
    names: Sequence[str]
    numbers: Sequence[str]


class _Way(IntEnum):
    FREE = 0  # a number that the network may rewrite
    AS_IT_IS = 1
    STAND_IN = 2
    TAKEN_OUT = 3


@dataclasses.dataclass
class _Part:
    """A word, a space, a punctuation mark or a span."""

    typed: str
    read: str  # in the forms that the model knows
    is_word: bool = False
    kind: str = ""  # only a span has one
    written: str = ""  # what a span becomes in the translation
    way: _Way = _Way.AS_IT_IS
    stand_in: str = ""

    @property
    def expected(self) -> str:
        """What the network should write for a span."""
        return self.stand_in if self.way is _Way.STAND_IN else self.written

    @property
    def is_expected(self) -> bool:
        return self.way in (_Way.AS_IT_IS, _Way.STAND_IN)


class _Found(NamedTuple):
    start: int  # in an output
    end: int
    text: str  # for the translation


class Segment:
    """A text that the network reads as it is. `words` and `ids` are what it reads."""

    def __init__(self, typed: str, knowledge: Knowledge) -> None:
        self.typed = typed
        self.knowledge = knowledge
        self._read(typed)
        self.has_words = bool(self.ids)  # whether there is anything to translate
        self.terms: list[tuple[str, str]] = []  # what it must write for some of the words

    def _read(self, text: str) -> None:
        self.words: list[Word] = self.knowledge.split(text)
        self.ids = self.knowledge.tokenizer.encode(text)

    def copied_ids(self) -> list[int]:
        """Return the tokens of the names and numbers, which may well come again."""
        texts = [expected for _, expected in self.terms]
        for word in self.words:
            if word.shape == OPENING:
                is_copied = self.knowledge.forms.usual(word.text).istitle()
            else:
                is_copied = word.shape != PLAIN and not word.is_punctuation
            if is_copied:
                texts.append(word.text)
        return self.knowledge.tokenizer.encode(" ".join(texts))

    def verbatim_share(self) -> float:
        """Return the share of the typed characters that are in spans."""
        return 0.0

    def accepts(self, outputs: Sequence[Sequence[int]]) -> bool:
        """Whether these outputs will do. If not, `ids` has changed for another attempt."""
        return True

    def translation(self, ids: Sequence[int]) -> str:
        return self.knowledge.tokenizer.decode(ids)


class Sentence(Segment):
    """A segment in the forms that the model knows, whose spans survive."""

    def __init__(self, typed: str, spans: Sequence[Span], knowledge: Knowledge) -> None:
        self.typed = typed
        self.knowledge = knowledge
        self._parts = _parts_of(typed, spans, knowledge.forms)
        self._attempts = 0
        self._recase()
        if not knowledge.forms.knows("".join(part.read for part in self._parts if not part.kind)):
            self._parts = _with_unseen_spans(self._parts, knowledge.forms)
        self._spans = [part for part in self._parts if part.kind]
        for span in self._spans:
            span.way = self._first_way(span)
        self.has_words = any(part.is_word for part in self._parts)
        self._compose()

    def verbatim_share(self) -> float:
        return sum(len(span.typed) for span in self._spans) / len(self.typed)

    # What the network reads

    def _recase(self) -> None:
        words = [part for part in self._parts if part.is_word]
        typed = [word.read for word in words]
        for word, form in zip(words, self.knowledge.forms.truecased(typed), strict=True):
            word.read = form
        self._is_in_capitals = "".join(typed).isupper() and typed != [word.read for word in words]

    def _first_way(self, span: _Part) -> _Way:
        if span.kind in (TAG, SYMBOL):
            return _Way.TAKEN_OUT
        knowledge = self.knowledge
        if not knowledge.forms.knows(span.read):
            return _Way.STAND_IN
        if span.kind == TERM or span.way is _Way.FREE:
            return span.way
        is_short = len(knowledge.tokenizer.encode(span.read)) <= _LONGEST_COPIED
        return _Way.AS_IT_IS if is_short else _Way.STAND_IN

    def _choose_stand_ins(self) -> None:
        names = self.knowledge.names
        numbers = self.knowledge.numbers
        taken = " ".join([self.typed, *(span.written for span in self._spans)]).lower()
        chosen: dict[str, str] = {}  # by what it stands for
        for span in self._spans:
            if span.way is not _Way.STAND_IN:
                continue
            is_count = span.kind == PLACEHOLDER and _COUNTS_THINGS.search(span.typed)
            candidates = [*names, *numbers]
            if is_number(span.kind) or is_count:
                candidates = [*numbers, *names]
            free = [word for word in candidates if word.lower() not in taken]
            if span.written not in chosen and free:
                chosen[span.written] = free[0]
                taken += " " + free[0].lower()
            # Any other number would make the sentence plural.
            if span.written in chosen and span.written != "1":
                span.stand_in = chosen[span.written]
            else:
                span.way = _Way.TAKEN_OUT

    def _compose(self) -> None:
        """Set what the network reads, and the marks that are missing from it."""
        self._choose_stand_ins()
        self._marks: list[Mark] = []
        text = ""
        touching = 0  # how many marks stand directly before the next part
        for index, part in enumerate(self._parts):
            if part.way is not _Way.TAKEN_OUT:
                read = part.stand_in if part.way is _Way.STAND_IN else part.read
                if touching and text[-1:].isalnum() and read[:1].isalnum():
                    text += self._gap_for_marks(touching, self._parts[index - touching - 1], part)
                text += read
                touching = 0
                continue
            before = self._parts[index - 1].typed if index else ""
            after = self._parts[index + 1].typed if index + 1 < len(self._parts) else ""
            position = len(self.knowledge.split(text))
            self._marks.append(Mark(part.written, position, before.isspace(), after.isspace()))
            touching += 1
            if regex.match(r"[.,;:!?]", after):
                text = text.rstrip()
        words = text.split()
        # A network that has seen only whole sentences goes on writing until it reads an end.
        is_open = len(words) > 1 and regex.match(r"[\w\p{M}]", words[-1][-1])
        self._added_stop = self.knowledge.forms.full_stop if is_open else ""
        self._read(" ".join(words) + self._added_stop)
        self.terms = []
        for span in self._spans:
            if span.is_expected:
                read = span.stand_in if span.way is _Way.STAND_IN else span.read
                self.terms.append((read, span.expected))

    def _gap_for_marks(self, count: int, before: _Part, after: _Part) -> str:
        """Return what is read for the last marks, which have a letter or a digit on each side."""
        marks = self._marks[-count:]
        neighbours = before.typed[-1] + after.typed[0]
        goes_on = neighbours.isalpha() and (neighbours[1].islower() or neighbours.isupper())
        if not goes_on or not all(_ENCLOSING_TAG.fullmatch(mark.text) for mark in marks):
            self._marks[-count:] = [mark._replace(clings=True) for mark in marks]
            return " "
        # They are within a word, as in un<b>happy</b>. What opens there takes in all of it.
        if not any(mark.text.startswith("</") for mark in marks):
            earlier = [mark.position for mark in self._marks[:-count]]
            position = max([marks[0].position - 1, *earlier])
            self._marks[-count:] = [mark._replace(position=position) for mark in marks]
        return ""

    # Checking an output

    def accepts(self, outputs: Sequence[Sequence[int]]) -> bool:
        lost: set[str] = set()
        for ids in outputs if self._spans else []:
            output = self._output(ids)
            found, missing = self._find_spans(output)
            lost.update(missing, self._garbled_numbers(output, found))
        if not lost:
            return True
        self._attempts += 1
        for span in self._spans:
            if self._attempts >= _MOST_ATTEMPTS:
                span.way = _Way.TAKEN_OUT
            elif span.way is not _Way.TAKEN_OUT and span.expected in lost:
                span.way = _Way(span.way + 1)
        self._compose()
        return False

    def _garbled_numbers(self, output: str, found: Sequence[_Found]) -> list[str]:
        for span in reversed(found):
            output = output[: span.start] + output[span.end :]
        numbers = [span.written for span in self._spans if span.way is _Way.FREE]
        return [number for number in numbers if is_garbled(number, output)]

    def _find_spans(self, output: str) -> tuple[list[_Found], list[str]]:
        """Return the spans in an output, and those that it has too seldom or too often."""
        spans_by_text: dict[str, list[_Part]] = {}
        for span in self._spans:
            if span.is_expected:
                spans_by_text.setdefault(span.expected, []).append(span)

        found: list[_Found] = []
        lost = []
        for expected in sorted(spans_by_text, key=len, reverse=True):
            spans = spans_by_text[expected]
            matches = []
            for match in _pattern_of(spans[0]).finditer(output):
                if all(match.end() <= other.start or other.end <= match.start() for other in found):
                    matches.append(match)
            may_recur = spans[0].kind == TERM and spans[0].way is _Way.AS_IT_IS
            if len(matches) < len(spans) or (len(matches) > len(spans) and not may_recur):
                lost.append(expected)
            for match in matches:
                text = _as_inflected(spans[0], match, is_first=not output[: match.start()].strip())
                found.append(_Found(match.start(), match.end(), text))
        return sorted(found), lost

    def _output(self, ids: Sequence[int]) -> str:
        output = self._without_loop(ids)
        return _FINAL_STOP.sub("", output) if self._added_stop else output

    def _without_loop(self, ids: Sequence[int]) -> str:
        """Decode an output, but that of a short source only until it begins to repeat itself."""
        output = self.knowledge.tokenizer.decode(ids).strip()
        source = [word.key for word in self.words if not word.is_punctuation]
        if not 0 < len(source) <= _SHORT_SOURCE:
            return output
        # A language may double a word, as for a plural, but a single word needs no more than one.
        allowed = max(Counter(source).values()) * min(2, len(source))
        matches = list(regex.finditer(r"\w+(?:['’-]\w+)*", output))
        counts = Counter(match[0].lower() for match in matches)
        if max(counts.values(), default=0) <= allowed:
            return output
        seen: set[str] = set()
        end = 0
        for match in matches:
            if match[0].lower() in seen:
                break
            seen.add(match[0].lower())
            end = match.end()
        return output[:end] + (self.words[-1].text if self.words[-1].is_punctuation else "")

    # The translation

    def translation(self, ids: Sequence[int]) -> str:
        """Return an output with the spans, the marks and the capitals of the source."""
        if not self.has_words:
            texts = [part.written if part.kind else part.typed for part in self._parts]
            return "".join([_at_start(self._parts[0]) or texts[0], *texts[1:]])
        output = self._output(ids)
        found, _ = self._find_spans(output)
        recased = self._recased_words()
        first = next(part for part in self._parts if part.is_word or part.kind not in _NO_WORDS)
        lost_capital = first.typed[0].isupper() and first.read[:1].islower()
        if not (found or self._marks or recased or lost_capital or self._is_in_capitals):
            return output

        spaces, outputs, fixed = self._words_of(output, found)
        terms = {folded(read.partition(" ")[0]): expected for read, expected in self.terms}
        links = link_words(self.words, outputs, self.knowledge.lexicon, terms)
        words = []
        for index, text in enumerate(outputs):
            if index in fixed:
                text = fixed[index]
            elif self._is_in_capitals:
                text = text.upper()
            elif recased and links[index].max() > 0.5:
                typed = recased.get(self.words[links[index].argmax()].key, "")
                text = _with_case_of(typed, text)
            words.append((spaces[index], text))
        if lost_capital and words and 0 not in fixed:
            words[0] = (words[0][0], capitalised(words[0][1]))
        return with_marks(words, self._marks, place_marks(self._marks, links))

    def _recased_words(self) -> dict[str, str]:
        """Return, by their keys, the typed words whose capitals the translation should have."""
        words = [part for part in self._parts if part.is_word]
        recased = {}
        for word in words:
            if word.typed == word.read or self._is_in_capitals:
                continue
            is_stressed = word.typed.isupper() and len(word.typed) > 1 and not word.read.isupper()
            if is_stressed or (self.knowledge.forms.is_lower_cased and not word.typed.islower()):
                recased[folded(word.read)] = word.typed
        return recased

    def _words_of(
        self, output: str, found: Sequence[_Found]
    ) -> tuple[list[str], list[str], dict[int, str]]:
        """Split an output into spaces and words. Spans are words, with texts by index."""
        spaces: list[str] = []
        words: list[str] = []
        fixed = {}
        end = 0
        for span in [*found, _Found(len(output), len(output), "")]:
            for word in self.knowledge.split(output[end : span.start]):
                start = output.index(word.text, end)
                spaces.append(output[end:start])
                words.append(word.text)
                end = start + len(word.text)
            if span.text:
                fixed[len(words)] = span.text
                spaces.append(output[end : span.start])
                words.append(output[span.start : span.end])
                end = span.end
        return spaces, words, fixed


def _parts_of(text: str, spans: Sequence[Span], forms: KnownForms) -> list[_Part]:
    parts = []
    end = 0
    for span in [*spans, Span(len(text), len(text), "", "")]:
        for piece in _PIECE.finditer(text, end, span.start):
            read = forms.in_known_characters(piece[0])
            parts.append(_Part(piece[0], read, is_word=bool(piece["word"] and read)))
        end = span.end
        typed = text[span.start : span.end]
        if span.kind == TERM:
            read = forms.in_known_characters(typed)
            if read.isupper() or forms.is_lower_cased:
                read = " ".join(forms.truecased(read.split()))
            parts.append(_Part(typed, read, kind=TERM, written=span.written))
        elif span.kind:
            way = _Way.FREE if span.may_change else _Way.AS_IT_IS
            parts.append(_Part(typed, typed, kind=span.kind, written=span.written, way=way))
    return parts


def _with_unseen_spans(parts: Sequence[_Part], forms: KnownForms) -> list[_Part]:
    """Make spans of what the model cannot read. Neighbouring words are one span."""
    joined: list[_Part] = []
    for part in parts:
        if part.kind or not part.read.strip() or forms.knows(part.read):
            joined.append(part)
            continue
        kind = UNSEEN if part.is_word else SYMBOL
        typed = part.typed
        if len(joined) > 1 and joined[-1].typed == " " and joined[-2].kind == kind == UNSEEN:
            typed = joined.pop().typed + typed
        if joined and joined[-1].kind == kind:
            typed = joined.pop().typed + typed
        joined.append(_Part(typed, typed if kind == SYMBOL else part.read, False, kind, typed))
    return joined


def _pattern_of(span: _Part) -> regex.Pattern[str]:
    """Match what the network should write for a span, but not within another word or number."""
    text = span.expected
    before = r"(?<!\d[.,]?)" if text[0].isdecimal() else ""
    after = r"(?![.,]?\d)" if text[-1].isdecimal() else ""
    if regex.match(LETTER, text[0], regex.V1):
        before = rf"(?<![{LETTER}\d])"
    if span.way is _Way.STAND_IN:
        after += rf"(?P<ending>{LETTER}*)\d*"
    elif not is_number(span.kind) and text[-1].isalnum():
        after += rf"(?!{LETTER})"
    forms = [text, capitalised(text)] if span.kind == TERM and text.islower() else [text]
    return regex.compile(f"{before}(?:{'|'.join(map(regex.escape, forms))}){after}", regex.V1)


def _as_inflected(span: _Part, match: regex.Match[str], is_first: bool) -> str:
    """Return a span's text for the translation, with the ending that its stand-in has got."""
    if span.way is _Way.AS_IT_IS:
        return match[0]
    text = _at_start(span) if is_first else span.written
    takes_ending = span.kind in (TERM, UNSEEN, PLACEHOLDER) or is_number(span.kind)
    return text + match["ending"] if takes_ending else text


def _at_start(span: _Part) -> str:
    needs_capital = span.kind == TERM and span.written.islower() and span.typed[0].isupper()
    return capitalised(span.written) if needs_capital else span.written


def _with_case_of(typed: str, text: str) -> str:
    if len(typed) > 1 and typed.isupper():
        return text.upper()
    return capitalised(text) if typed else text
