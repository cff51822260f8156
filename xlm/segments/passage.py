"""Splitting a text into the sentences that a translator reads, and joining their translations."""

import bisect
import dataclasses
import itertools
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import regex
import sentencex

from xlm.data.languages import identify
from xlm.lexicon.lexicon import Lexicon
from xlm.lexicon.words import WordSplitter, folded, is_unspaced
from xlm.segments.forms import KnownForms
from xlm.segments.glossary import Glossary
from xlm.segments.projection import pair_tags
from xlm.segments.segment import Knowledge, Segment, Sentence
from xlm.segments.verbatim import Span, find_spans
from xlm.text.tokenizer import Tokenizer

Range = tuple[int, int]  # a start and an end, in characters

_LINE = regex.compile(r"[^\t\n\r\v\f\x1c-\x1e\x85\u2028\u2029]+")  # a tab ends one too
_LONGEST_PARAGRAPH = 2.5  # times the mean of the training lines
_MOST_STAND_INS = 12  # of names, and of numbers
_LEAST_BALANCE = 0.5  # A stand-in has at least this share of its count in the other language.
# A span is hidden from the splitter behind as many of this letter, which is no abbreviation.
_MASK_LETTER = "Ẍ"
_MASK = regex.compile(f"{_MASK_LETTER}+")
_OPENING_QUOTE = regex.compile(r"(?<=\S)(\s+)\p{Quotation_Mark}+$")
# The library splits no quotation or bracket, and takes an apostrophe for the start of one.
_SENTENCE_GAP = regex.compile(r"(?<=\p{Sentence_Terminal}[\p{Quotation_Mark})]*)\s+(?=\W*\p{Lu})")
_CLAUSE_GAP = regex.compile(r"(?<=[,;:])\s+|(?<=[，；、])\s*")
_WORD_GAP = regex.compile(r"\s+")
_CHARACTER_GAP = regex.compile(rf"(?<=[^\s{_MASK_LETTER}])(?=[^\s\p{{M}}])")


def knowledge_of(
    tokenizer: Tokenizer,
    counts: Sequence[Sequence[int]],
    lexicon: Lexicon | None,
    is_pretrained: bool,
) -> Knowledge:
    """`counts` are those of the source language's tokens, and of the target's."""
    forms = KnownForms(tokenizer, counts[0], lexicon, is_pretrained)
    names = []
    numbers = []
    for token in sorted(forms.texts, key=lambda token: -min(counts[0][token], counts[1][token])):
        text = forms.texts[token].strip()
        fewer, more = sorted((counts[0][token], counts[1][token]))
        if fewer < _LEAST_BALANCE * more or not text.isalnum():
            continue
        if token not in tokenizer.encode(text):
            continue  # It is the middle of a word.
        if text.isdecimal() and int(text) > 1 and text[0] != "0":
            numbers.append(text)
        elif len(text) > 2 and text.istitle() and text.isalpha():
            is_word = not lexicon or folded(text) in lexicon.counts.occurrences
            if is_word and forms.usual(text) == text:
                names.append(text)
    # The small numbers are often spelt out.
    numbers.sort(key=lambda text: len(text) == 1)
    split = lexicon.split if lexicon else WordSplitter()
    return Knowledge(
        tokenizer, forms, lexicon, split, names[:_MOST_STAND_INS], numbers[:_MOST_STAND_INS]
    )


def sentence_ranges(text: str, language: str) -> list[Range]:
    """Return where the sentences of one line are, without the spaces around them."""
    known = identify(language)
    code = (known and known.language) or "en"  # whose abbreviations it knows
    ranges: list[Range] = []
    end = 0
    for sentence in sentencex.segment(code, text):
        sentence = sentence.strip()
        if not sentence:
            continue
        start = text.index(sentence, end)
        touches = bool(ranges) and start == end
        end = start + len(sentence)
        opening = _OPENING_QUOTE.search(text, ranges[-1][0], start) if touches else None
        if opening:  # The library gives it to the sentence before.
            ranges[-1] = (ranges[-1][0], opening.start())
            start = opening.end(1)
        elif touches and text[start - 1].isascii():  # as in Main.Java
            start, _ = ranges.pop()
        ranges.append((start, end))
    return ranges


class Passage(NamedTuple):
    """A text as segments, and all that stands before, between and after them."""

    segments: list[Segment]
    gaps: list[str]  # one more

    def joined(self, translations: Sequence[str]) -> tuple[str, list[Range]]:
        """Return the whole translation, and where each segment's is. The last may be missing."""
        text = self.gaps[0]
        ranges = []
        for index, translation in enumerate(translations):
            ranges.append((len(text), len(text) + len(translation)))
            gap = self.gaps[index + 1]
            if index + 1 < len(translations) and translation:
                gap = _as_target_spaces(gap, self.segments[index].typed, translation)
            elif index + 1 == len(translations):
                gap = self.gaps[-1]
            text += translation + gap
        return text, ranges


def _as_target_spaces(gap: str, source: str, translation: str) -> str:
    """Chinese and Japanese have no space between sentences, and most languages have one."""
    if _ends_wide(translation):
        return "" if gap == " " else gap
    lacks_space = not gap or (_ends_wide(source) and not regex.search(r"\s", gap))
    return gap + " " if lacks_space and not is_unspaced(translation[-1]) else gap


def _ends_wide(text: str) -> bool:
    return unicodedata.east_asian_width(text[-1]) in ("F", "W")


@dataclasses.dataclass(frozen=True)
class Segmenter:
    knowledge: Knowledge
    language: str
    longest: int  # the most tokens that a source had in training
    rewritten: Collection[str] = ()  # kinds of spans that are left to the network
    glossary: Glossary | None = None

    def split(self, text: str) -> Passage:
        passage = Passage([], [])
        end = 0
        for line in _LINE.finditer(text):
            spans = self._spans(line[0])
            for start, stop, inside in self._segments(line[0], spans):
                passage.gaps.append(text[end : line.start() + start])
                passage.segments.append(Sentence(line[0][start:stop], inside, self.knowledge))
                end = line.start() + stop
        passage.gaps.append(text[end:])
        return passage

    def split_as_is(self, text: str) -> Passage:
        """Change nothing, and split a text only if it is longer than any in training."""
        line = text.strip().replace("\n", " ")
        ranges = [(0, len(line))]
        if self._tokens(line) > self.longest:
            ranges = list(self._fitted(line, sentence_ranges(line, self.language)))
        segments = [Segment(line[start:end], self.knowledge) for start, end in ranges]
        return Passage(segments, ["", *[" "] * (len(segments) - 1), ""])

    def _spans(self, line: str) -> list[Span]:
        """A term wins against the numbers within it, and loses against a link around it."""
        spans = find_spans(line, self.rewritten)
        if self.glossary:
            spans = self.glossary.find(line) + spans
        kept: list[Span] = []
        for span in sorted(spans, key=lambda span: (span.start, -span.end)):
            if not kept or kept[-1].end <= span.start:
                kept.append(span)
        return kept

    def _segments(self, line: str, spans: Sequence[Span]) -> Iterator[tuple[int, int, list[Span]]]:
        """Yield each segment's start and end, and its spans, whose places count from that start."""
        masked = _masked(line, spans)
        ranges = sentence_ranges(masked, self.language)
        if self.knowledge.forms.reads_paragraphs:
            ranges = self._as_paragraphs(masked, ranges)
        ranges = _with_enclosing_tags(list(self._fitted(masked, ranges)), spans)
        starts = [span.start for span in spans]
        for start, end in ranges:
            moved = []
            for span in spans[bisect.bisect_left(starts, start) : bisect.bisect_left(starts, end)]:
                moved.append(span._replace(start=span.start - start, end=span.end - start))
            yield start, end, moved

    def _as_paragraphs(self, masked: str, ranges: Sequence[Range]) -> list[Range]:
        """Keep a line whole if it is like those of training, or else group its sentences so."""
        usual = self.knowledge.forms.tokens_a_line
        lengths = [self._tokens(masked[start:end]) for start, end in ranges]
        is_usual = sum(lengths) <= min(self.longest, _LONGEST_PARAGRAPH * usual)
        groups: list[Range] = []
        total = 0
        for (start, end), length in zip(ranges, lengths, strict=True):
            if groups and (is_usual or total + length <= usual):
                groups[-1] = (groups[-1][0], end)
                total += length
            else:
                groups.append((start, end))
                total = length
        return groups

    def _fitted(self, masked: str, ranges: Sequence[Range]) -> Iterator[Range]:
        """Halve what is too long, at a comma or else between words."""
        for start, end in ranges:
            text = masked[start:end]
            cut = _middle(text) if self._tokens(text) > self.longest else None
            if cut is None:
                yield start, end
            else:
                halves = [(start, start + cut[0]), (start + cut[1], end)]
                yield from self._fitted(masked, halves)

    def _tokens(self, masked: str) -> int:
        return len(self.knowledge.tokenizer.encode(_MASK.sub("X", " ".join(masked.split()))))


def _masked(line: str, spans: Sequence[Span]) -> str:
    """Hide the spans, whose dots end no sentence. A mark counts as a space."""
    parts = []
    end = 0
    for span in spans:
        filler = " " if span.is_mark else _MASK_LETTER
        parts += [line[end : span.start], filler * (span.end - span.start)]
        end = span.end
    return "".join(parts) + line[end:]


def _middle(text: str) -> Range | None:
    """Return the best gap near a text's middle. It is never within a span or a character."""
    quarter = len(text) // 4
    kinds = [(_SENTENCE_GAP, 0), (_CLAUSE_GAP, quarter), (_WORD_GAP, 0), (_CHARACTER_GAP, 0)]
    for pattern, margin in kinds:
        gaps = [match.span() for match in pattern.finditer(text)]
        gaps = [gap for gap in gaps if margin < gap[0] and gap[1] < len(text) - margin]
        if gaps:
            return min(gaps, key=lambda gap: abs(2 * gap[0] - len(text)))
    return None


def _with_enclosing_tags(ranges: Sequence[Range], spans: Sequence[Span]) -> list[Range]:
    """Take a tag at a sentence's edge into it, if its partner is within: it may have to move."""
    marks = [span for span in spans if span.is_mark]
    starts = [start for start, _ in ranges]
    widened = [list(bounds) for bounds in ranges]

    def place(mark: Span) -> int:
        """Count gaps and sentences in turn: the gap before sentence n is 2n, and n is 2n + 1."""
        index = bisect.bisect_right(starts, mark.start) - 1
        return 2 * index + 1 if index >= 0 and mark.start < ranges[index][1] else 2 * index + 2

    for first, last in pair_tags([mark.written for mark in marks]).items():
        opening = place(marks[first])
        if place(marks[last]) == opening + 1:
            bounds = widened[opening // 2]
            bounds[0] = min(bounds[0], marks[first].start)
            bounds[1] = max(bounds[1], marks[last].end)
    # Tags that cross each other could make two sentences overlap.
    if any(one[1] > other[0] for one, other in itertools.pairwise(widened)):
        return list(ranges)
    return [(start, end) for start, end in widened]
