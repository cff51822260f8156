"""Parsing a record by its template into the texts of a prompt, and its references."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xlm.data.tabular import MISSING
from xlm.errors import DataError
from xlm.prompted.templates import Field, Template
from xlm.text.tokenizer import is_unicode, normalise

_STEM = "ENT"
_PLACEHOLDER = re.compile(rf"(?<!\w){_STEM}\d+(?!\w)")
WRITE = "write a record's target"  # what `PromptedLM.job` returns

Record = Mapping[str, Any]
Reference = tuple[str, ...]  # a text for each target


@dataclass(frozen=True)
class _Entity:
    name: str  # in a query
    label: str  # in a question

    @classmethod
    def of(cls, written: str) -> "_Entity":
        """Parse an entity written as `Judy_Hart_Angelo` or as `cairo university: Q194445`."""
        label, _, name = written.rpartition(": ")
        return cls(name, label or name.replace("_", " "))

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Return the spans of the label in `text`, or else of it without `(film)` or `, Texas`."""
        for label in filter(None, (self.label, re.split(r" \(|, ", self.label)[0])):
            escaped = r"[\s_]+".join(map(re.escape, label.split()))
            # Not \b: scripts without spaces have no word boundaries.
            pattern = rf"(?<![A-Za-z0-9]){escaped}(?![A-Za-z0-9])"
            if found := [match.span() for match in re.finditer(pattern, text, re.IGNORECASE)]:
                return found
        return []


class Placeholders:
    """Entity masking: ENT1, ENT2, … replace a record's entities, so a model need not copy them.

    They are numbered by first mention in `texts`, since the record's order may leak the query's.
    """

    def __init__(self, entities: Sequence[str], texts: Sequence[str]) -> None:
        self._entities = sorted(
            {each.name: each for each in map(_Entity.of, entities) if each.name}.values(),
            key=lambda entity: (-len(entity.label), entity.name),
        )
        in_text = list(dict.fromkeys(e for text in texts for _, _, e in self._mentions(text)))
        self._absent = sorted({*self._entities} - {*in_text}, key=lambda entity: entity.name)
        self._by_name = {e.name: f"{_STEM}{n}" for n, e in enumerate(in_text + self._absent, 1)}

    def _mentions(self, text: str) -> list[tuple[int, int, _Entity]]:
        """Return (start, end, entity) in text order. Of two that overlap, the longer label wins."""
        found: list[tuple[int, int, _Entity]] = []
        for entity in self._entities:
            for start, end in entity.spans(text):
                if all(end <= other[0] or other[1] <= start for other in found):
                    found.append((start, end, entity))
        return sorted(found, key=lambda mention: mention[0])

    @property
    def unmentioned(self) -> list[str]:
        return [f"{self._by_name[entity.name]} {entity.label}" for entity in self._absent]

    def edits(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Yield (start, end, placeholder) for each mention in an input, last one first."""
        for start, end, entity in reversed(self._mentions(text)):
            yield start, end, self._by_name[entity.name]

    def mask(self, query: str) -> str:
        """Replace the entity names that follow a prefix or end a URI by their placeholders."""
        if not self._by_name:
            return query
        names = "|".join(map(re.escape, sorted(self._by_name, key=len, reverse=True)))
        return re.sub(rf"(?<=[/:])(?:{names})(?!\w)", lambda m: self._by_name[m[0]], query)

    def restore(self, query: str) -> str:
        names = {placeholder: name for name, placeholder in self._by_name.items()}
        return _PLACEHOLDER.sub(lambda match: names.get(match[0], match[0]), query)


class RecordError(DataError):
    """An invalid record. The message completes the sentence "The record …"."""


@dataclass(frozen=True)
class Item:
    marker: str
    text: str
    words: Sequence[int] = ()  # each non-space character's word index in `tags`
    tags: Mapping[str, Sequence[str]] | None = None


class Question:
    """The model's input from one record: the items of each input field, and never a target."""

    def __init__(self, template: Template, record: Record) -> None:
        self.template, self.record = template, record
        texts = [_texts(field, record) for field in template.inputs]
        entity_fields = [n for n, field in enumerate(template.inputs) if field.placeholders]
        others = [text for n, some in enumerate(texts) if n not in entity_fields for text in some]
        self._placeholders = Placeholders(texts[entity_fields[0]] if entity_fields else (), others)
        self.fields = [
            [Item(field.marker[0], text) for text in self._placeholders.unmentioned]
            if field.placeholders
            else self._items(field, some)
            for field, some in zip(template.inputs, texts, strict=True)
        ]

    def _items(self, field: Field, texts: list[str]) -> list[Item]:
        tags = {tag: _flat(self.record[tag], tag) for tag in field.tags if self.record.get(tag)}
        # The turn before a reply is the other speaker's, whoever began.
        has_replies = self.template.targets[0].from_turns == field.name[0]
        items = []
        for number, text in enumerate(texts, start=(-1 - len(texts)) * has_replies):
            words = self._words(field, texts, tags) if tags else []
            for start, end, placeholder in self._placeholders.edits(text):
                first, last = (len("".join(text[:place].split())) for place in (start, end))
                words[first:last] = words[first : first + 1] * len(placeholder)
                text = text[:start] + placeholder + text[end:]
            items.append(Item(field.marker[number % len(field.marker)], text, words, tags))
        return items[-field.last :]

    def _words(self, field: Field, texts: list[str], tags: dict[str, list[str]]) -> list[int]:
        given = self.record.get(field.words)
        words = _flat(given, field.words) if given else texts[0].split()
        if len(texts) > 1 or "".join("".join(words).split()) != "".join(texts[0].split()):
            raise RecordError(f"has tags, but its words do not spell the field {field.name[0]!r}")
        for tag, values in tags.items():
            if len(values) != len(words):
                raise RecordError(f"has not one {tag!r} for each word of {field.name[0]!r}")
        return [place for place, word in enumerate(words) for _ in "".join(word.split())]

    @property
    def text(self) -> str:
        return " ".join(item.text for items in self.fields for item in items)

    @property
    def key(self) -> str:
        """The key for the validation split: the longest field, so one document's examples agree."""
        return max((" ".join(item.text for item in items) for items in self.fields), key=len)

    def to_json(self) -> str:
        """Return the record as JSON, with only the template's input fields."""
        inputs = self.template.inputs
        read = {name for field in inputs for name in (*field.name, *field.tags, field.words)}
        return json.dumps({k: v for k, v in self.record.items() if k in read}, ensure_ascii=False)

    def to_model(self, reference: Reference) -> Reference:
        """Return the targets as the model generates them, with placeholders and short forms."""
        return tuple(
            _replaced(self._placeholders.mask(text), field.shorten)
            for field, text in zip(self.template.targets, reference, strict=True)
        )

    def from_model(self, written: Reference) -> Reference:
        return tuple(
            self._placeholders.restore(_replaced(text, {v: k for k, v in field.shorten.items()}))
            for field, text in zip(self.template.targets, written, strict=True)
        )


@dataclass(frozen=True)
class Case:
    """One example: an input and its reference outputs."""

    question: Question
    references: Sequence[Reference]


def cases_of(template: Template, record: Record) -> list[Case]:
    """Return a record's examples: one or, for a dialogue, one for each reply."""
    target, turns = template.targets[0], _turns(template, record)
    if turns:
        name, texts, speakers = turns
        record = {**record, name: texts}  # flattened, so that `question_of` drops no turn
    if turns and not _name_in(record, target):
        ends = range(speakers - 1, len(texts), speakers)
        cases = [Case(Question(template, {**record, name: texts[:n]}), [(texts[n],)]) for n in ends]
    else:
        columns = [_texts(field, record) for field in template.targets]
        if len(set(map(len, columns))) > 1:
            raise RecordError("has more references for one target than for another")
        cases = [Case(Question(template, record), list(zip(*columns, strict=True)))]
    cases = [Case(c.question, whole) for c in cases if (whole := [*filter(all, c.references)])]
    if not cases:
        raise RecordError(f"has no text in the field {template.targets[0].name[0]!r}")
    for case in cases:
        if any(case.question.from_model(case.question.to_model(r)) != r for r in case.references):
            raise RecordError("has a target that already holds a placeholder or a short form")
    return cases


def question_of(template: Template, record: Record) -> Question:
    """Return a record's input. A dialogue of complete exchanges loses its last reply."""
    if (turns := _turns(template, record)) and not _name_in(record, template.targets[0]):
        name, texts, speakers = turns
        if texts and len(texts) % speakers == 0 and isinstance(record[name][-1], list):
            record = {**record, name: texts[:-1]}
    return Question(template, record)


def _turns(template: Template, record: Record) -> tuple[str, list[str], int] | None:
    """For a dialogue template, return the turns' field name, the turns and the speaker count."""
    for field in template.inputs:
        if field.name[0] == template.targets[0].from_turns:
            name = _name_in(record, field) or field.name[0]
            return name, _texts(field, record), len(field.marker)
    return None


def _name_in(record: Record, field: Field) -> str | None:
    return next((name for name in field.name if not _is_missing(record.get(name))), None)


def _is_missing(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and value in MISSING)


def _texts(field: Field, record: Record) -> list[str]:
    name = _name_in(record, field)
    if name is None or (isinstance(record[name], str) and not record[name].strip()):
        if field.optional:
            return []
        raise RecordError(f"lacks the field {' or '.join(map(repr, field.name))}")
    if isinstance(record[name], dict) and len(field.marker) == 2:
        pairs = ((key, ", ".join(_flat(value, name))) for key, value in record[name].items())
        return _flat(list(pairs), name)
    texts = _flat(record[name], name)
    if field.split and isinstance(record[name], str):
        found = (match.groups("") or [match[0]] for match in re.finditer(field.split, texts[0]))
        if not (texts := [part.strip() for parts in found for part in parts]):
            raise RecordError(f"has a field {name!r} that does not fit the template's split")
    return texts


def _flat(value: Any, name: str) -> list[str]:
    def leaves(value: Any) -> Iterator[str]:
        if isinstance(value, dict):  # as SQuAD's answers and chat messages are
            if (inner := value.get("text", value.get("content"))) is None:
                raise RecordError(
                    f"has an object with no `text` or `content` in the field {name!r}"
                )
            yield from leaves(inner)
        elif isinstance(value, list | tuple):
            for each in value:
                yield from leaves(each)
        else:
            yield value if isinstance(value, str) else "" if value is None else json.dumps(value)

    texts = [normalise(text).strip() for text in leaves(value)]
    if any(not is_unicode(text) for text in texts):
        raise RecordError(f"has half a surrogate pair in the field {name!r}")
    return texts


def _replaced(text: str, changes: Mapping[str, str]) -> str:
    pattern = "|".join(map(re.escape, sorted(changes, key=len, reverse=True)))
    return re.sub(pattern, lambda match: changes[match[0]], text) if changes else text
