"""Reading JSON: a record has a list of words with their tags, or a text with spans of characters.

The second is what Doccano, Prodigy, spaCy and Label Studio export.
"""

import io
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xlm.data.files import END_OF_FILE_MARK, LONGEST_LINE, converted_lines
from xlm.data.layout import FileLayout
from xlm.data.tabular import parse_json
from xlm.data.tagged.offsets import Annotation, locate, tag_words
from xlm.data.tagged.sentence import Sentence, TaggedFile
from xlm.errors import DataError
from xlm.text.tokenizer import checked, is_unicode, normalise
from xlm.textfile import open_bytes

# In characters. A JSON document is parsed whole, which takes about ten times its size in memory.
LONGEST_DOCUMENT = 100_000_000
# What Label Studio and spaCy's annotators call the list of their spans.
ANNOTATIONS = "annotations"

Record = dict[str, Any]


def read_records(path: Path, layout: FileLayout) -> Iterator[tuple[int, str, Record | None]]:
    """Yield each record's number, its JSON and its fields. In JSON Lines, that is its line's."""
    if layout.extras.get("is_document"):
        for number, value in enumerate(_document_items(path, layout), start=1):
            line = json.dumps(value, ensure_ascii=False)
            if len(line) > LONGEST_LINE:
                raise _too_long(path, f"record {number}")
            yield number, line, _as_record(value)
        return
    for number, line in enumerate(_exact_lines(path, layout), start=1):
        if len(line) > LONGEST_LINE:
            raise _too_long(path, f"line {number}")
        line = line.strip().strip("\ufeff" + END_OF_FILE_MARK)
        if line:
            yield number, line, _as_record(parse_json(line))


def _too_long(path: Path, place: str) -> DataError:
    return DataError(
        f"{path}, {place}: over {LONGEST_LINE:,} characters. Split its text into several records."
    )


def _exact_lines(path: Path, layout: FileLayout) -> Iterator[str]:
    """Yield the lines without NFC, which would move the characters that offsets count."""
    if layout.converter:
        yield from converted_lines(path, layout)
        return
    with open_bytes(path) as raw, io.TextIOWrapper(raw, layout.encoding) as file:
        yield from iter(lambda: file.readline(LONGEST_LINE + 1), "")


def _document_items(path: Path, layout: FileLayout) -> list[Any]:
    with open_bytes(path) as raw, io.TextIOWrapper(raw, layout.encoding) as file:
        text = file.read(LONGEST_DOCUMENT + 1)
    if len(text) > LONGEST_DOCUMENT:
        raise DataError(
            f"{path} is one JSON document of over {LONGEST_DOCUMENT:,} characters. "
            "Export it in parts, or as JSON Lines."
        )
    try:
        document = json.loads(text.strip("\ufeff" + END_OF_FILE_MARK))
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is cut short or is not valid JSON: {error}.") from None
    if isinstance(document, dict):
        is_wrapper = "classes" in document and isinstance(document.get(ANNOTATIONS), list)
        document = document[ANNOTATIONS] if is_wrapper else [document]
    return [item for item in document if item is not None]


def _as_record(value: Any) -> Record | None:
    """Give each tool's record its text and its spans as fields of their own."""
    if isinstance(value, list) and [type(item) for item in value] == [str, dict]:
        text, fields = value  # spaCy's [text, {"entities": […]}]
        return {"text": text, **fields}
    if not isinstance(value, dict):
        return None
    if isinstance(value.get("data"), dict):
        return _label_studio_record(value)
    record = dict(value)
    if isinstance(record.get("spans"), dict):  # spaCy's groups of spans
        groups = [group for group in record["spans"].values() if isinstance(group, list)]
        record["spans"] = list(itertools.chain.from_iterable(groups))
    return record


def _label_studio_record(task: Record) -> Record:
    """Take the annotation that is marked as the truth, or else the first."""
    finished = []
    for annotation in task.get(ANNOTATIONS) or task.get("completions") or []:
        if isinstance(annotation, dict) and not annotation.get("was_cancelled"):
            finished.append(annotation)
    if not finished:
        return {**task["data"], "answer": "ignore"}
    chosen = max(finished, key=lambda annotation: bool(annotation.get("ground_truth")))
    spans = []
    for result in chosen.get("result") or []:
        # Relations and choices are results too.
        value = result.get("value") if isinstance(result, dict) else None
        if isinstance(value, dict) and "labels" in value:
            spans.append(value)
    return {**task["data"], ANNOTATIONS: spans}


def as_annotation(span: Any) -> Annotation | None:
    """Read [start, end, type], or an object with such fields. Return None for anything else."""
    quote = None
    if isinstance(span, list) and len(span) >= 3:
        start, end, span_type = span[:3]
    elif isinstance(span, dict):
        start = _first_field(span, "start", "start_offset", "start_char", "begin")
        end = _first_field(span, "end", "end_offset", "end_char")
        span_type = _first_field(span, "label", "labels", "type", "entity", "entity_group", "tag")
        if isinstance(span.get("text"), str):
            quote = span["text"]
    else:
        return None
    if isinstance(span_type, list) and span_type:
        span_type = span_type[0]
    # `isinstance` would also let a bool pass.
    if type(start) is not int or type(end) is not int or type(span_type) not in (str, int):
        return None
    # Tags are written with spaces between them.
    type_name = "_".join(normalise(str(span_type)).split())
    if not type_name or not is_unicode(type_name):
        return None
    return Annotation(start, end, type_name, quote)


def _first_field(span: Record, *names: str) -> Any:
    for name in names:
        if name in span:
            return span[name]
    return None


class _Records(TaggedFile):
    """A sentence a record. The layout's `fields` are the keys of its text and of its tags."""

    def sentences(self) -> Iterator[Sentence]:
        for number, line, record in read_records(self.path, self.layout):
            try:
                if record is None:
                    raise DataError("not a JSON object")
                sentence = self._sentence(record, number)
            except DataError as error:
                sentence = Sentence(faults={number: str(error)})
            sentence.line_numbers = [number] * len(sentence.words)
            sentence.lines = {number: line}
            yield sentence

    def _sentence(self, record: Record, number: int) -> Sentence:
        """Raise a DataError with the record's fault, if that leaves it no words."""
        raise NotImplementedError


class JsonLines(_Records):
    stored_name = "JsonLines"

    def _sentence(self, record: Record, number: int) -> Sentence:
        word_key, tag_key = self.layout.fields
        words = record.get(word_key)
        if not isinstance(words, list):
            raise DataError(f"no list {word_key!r}")
        sentence = Sentence([_as_text(word) for word in words], [""] * len(words))
        tags = record.get(tag_key, sentence.tags)
        if not isinstance(tags, list) or len(tags) != len(words) or None in tags:
            sentence.faults[number] = "not one tag for each word"
        else:
            sentence.tags = [_as_text(tag).strip() for tag in tags]
        return sentence


def _as_text(value: Any) -> str:
    # Hugging Face's data sets store tags as integers.
    if type(value) is int:
        return str(value)
    try:
        return checked(value)
    except DataError:
        raise DataError("a word or a tag that is not text") from None


@dataclass(frozen=True)
class AnnotatedText:
    text: str
    annotations: list[Annotation]

    @classmethod
    def of(cls, record: Record, text_key: str, span_key: str) -> "AnnotatedText":
        text = record.get(text_key)
        if not isinstance(text, str) or not is_unicode(text):
            raise DataError(f"no text in the field {text_key!r}")
        # Tools leave the key out where a text has no span.
        spans = record.get(span_key) or []
        annotations = list(map(as_annotation, spans)) if isinstance(spans, list) else [None]
        if None in annotations:
            raise DataError("a span without its start, end and type")
        return cls(text, list(filter(None, annotations)))


class Offsets(_Records):
    stored_name = "Offsets"

    def _sentence(self, record: Record, number: int) -> Sentence:
        annotated = AnnotatedText.of(record, *self.layout.fields)
        text, located = locate(annotated.text, annotated.annotations, self.layout.extras["unit"])
        words, tags, overlapping = tag_words(text, located or [])
        sentence = Sentence(words, tags, raw_text=normalise(text), nested_spans=overlapping)
        sentence.is_annotated = record.get("answer") not in ("reject", "ignore")  # as in Prodigy
        if located is None:
            sentence.faults[number] = "offsets that do not fit the text"
        return sentence
