"""SubRip and WebVTT. A library finds the cues, and their text is replaced where it stands."""

import html
import re
from collections.abc import Sequence

import regex
import srt
import webvtt

from xlm.documents.inline import Document, InlineText, Kind
from xlm.errors import DataError

_TIMES = re.compile(r"^[ \t]*\d[\d:.,，．。：]* *-[ -] *>.*\n?", re.MULTILINE)
_TAG = re.compile(r"(</?[A-Za-z][^<>]*>|<\d[\d:.]+>|\{\\[^{}]*\})")
_NEW_SPEAKER = re.compile(r"(<[^<>]*>)*([-–—]|>>|&gt;&gt;|<v[ .])")
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}\W*$")


class Subtitles(Document):
    def __init__(self, name: str, text: str, is_vtt: bool) -> None:
        self._is_vtt = is_vtt
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._mark = "\ufeff" if text.startswith("\ufeff") else ""
        self._text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))

        cues = _cues(name, self._text, is_vtt)
        times = list(_TIMES.finditer(self._text))
        if len(times) != len(cues):
            raise DataError(
                f"{name} has {len(times):,} lines of times, but {len(cues):,} cues that can be "
                "read. Each cue needs valid times, and a blank line after it."
            )
        self._cues: list[tuple[int, int, InlineText]] = []  # with their start and end
        for line_of_times, lines in zip(times, cues, strict=True):
            lines = [line.strip() for line in lines if line.strip()]
            inline = self._inline(lines)
            if inline.has_words:
                start = end = self._text.index(lines[0], line_of_times.end())
                for line in lines:
                    end = self._text.index(line, end) + len(line)
                self._cues.append((start, end, inline))
        self.sources = [inline.source for _, _, inline in self._cues]

    def _inline(self, lines: Sequence[str]) -> InlineText:
        """A line break within a sentence is only a mark, so that the sentence is read whole."""
        inline = InlineText()
        for number, line in enumerate(lines):
            if number:
                ends_sentence = _SENTENCE_END.search(_TAG.sub("", lines[number - 1]))
                if ends_sentence or _NEW_SPEAKER.match(line):
                    inline.add(Kind.TEXT, "\n")
                else:
                    inline.add(Kind.TEXT, " ")
                    inline.add(Kind.EMPTY, "\n")
            for index, part in enumerate(_TAG.split(line)):
                if index % 2 == 0:
                    inline.add(Kind.TEXT, html.unescape(part) if self._is_vtt else part)
                elif part.startswith("</"):
                    inline.add(Kind.CLOSING, part)
                else:
                    inline.add(Kind.OPENING if part[1].isalpha() else Kind.EMPTY, part)
        return inline

    def translated(self, translations: Sequence[str], direction: tuple[str, str]) -> bytes:
        parts = [self._mark]
        position = 0
        for (start, end, inline), translation in zip(self._cues, translations, strict=True):
            lines = inline.written(translation, self._escaped).split("\n")
            # A blank line would end the cue.
            cue = "\n".join(line.strip() for line in lines if line.strip())
            parts += [self._text[position:start], cue or self._text[start:end]]
            position = end
        parts.append(self._text[position:])
        return "".join(parts).replace("\n", self._newline).encode()

    def _escaped(self, text: str) -> str:
        return html.escape(text, quote=False) if self._is_vtt else text


def _cues(name: str, text: str, is_vtt: bool) -> list[list[str]]:
    """Return the lines of each cue's text."""
    try:
        if is_vtt:
            return [list(cue.lines) for cue in webvtt.from_string(text.lstrip()).captions]
        return [cue.content.split("\n") for cue in srt.parse(text)]
    except srt.SRTParseError as error:
        line = text.count("\n", 0, error.expected_start) + 1
        raise DataError(f"{name}, line {line}: this is no cue of SubRip.") from None
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise DataError(f"{name} is not valid WebVTT: {error}.") from None
