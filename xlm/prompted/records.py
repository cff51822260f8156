"""Parsing a record by its template into the texts of a prompt, and its references."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xlm.data.tabular import MISSING
from xlm.errors import DataError
from xlm.prompted.placeholders import Placeholders
from xlm.prompted.short_forms import expanded, shortened
from xlm.prompted.templates import Field, Template
from xlm.text.tokenizer import is_unicode, normalise

Record = Mapping[str, Any]
Reference = tuple[str, ...]  # a text for each target field


class RecordError(DataError):
    """An invalid record. The message completes the sentence "The record …"."""


@dataclass(frozen=True)
class Item:
    """One text of a prompt, with the marker that stands before it."""

    marker: str
    text: str
    tags: Mapping[str, Sequence[str]]  # for each tag, a value for each word
    word_indices: Sequence[int] = ()  # if there are tags, the word of each non-space character


class RecordInput:
    """The model's input from one record: the items of each input field, and never a target."""

    def __init__(self, template: Template, record: Record) -> None:
        self.template = template
        self.record = record

        texts_by_field = {}
        entities = []
        other_texts = []
        for field in template.inputs:
            texts = _field_texts(field, record)
            texts_by_field[field.name] = texts
            if field.placeholders:
                entities += texts
            else:
                other_texts += texts
        self.placeholders = Placeholders(entities, other_texts)
        self.items_by_field = [
            self._items(field, texts_by_field[field.name]) for field in template.inputs
        ]

    def _items(self, field: Field, texts: list[str]) -> list[Item]:
        if field.placeholders:
            return [Item(field.markers[0], text, tags={}) for text in self.placeholders.legend]
        tags = {}
        for tag in field.tags:
            if self.record.get(tag):
                tags[tag] = _flatten(self.record[tag], tag)

        first_turn = 0
        if field.name == self.template.targets[0].from_turns:
            # The reply has the last marker, whoever began. So count back from it: it is turn -1.
            first_turn = -1 - len(texts)
        items = []
        for turn, text in enumerate(texts, start=first_turn):
            marker = field.markers[turn % len(field.markers)]
            word_indices = self._word_indices(field, texts, tags) if tags else []
            text, word_indices = self._mask_entities(text, word_indices)
            items.append(Item(marker, text, tags, word_indices))
        if field.last:
            return items[-field.last :]
        return items

    def _word_indices(
        self, field: Field, texts: list[str], tags: dict[str, list[str]]
    ) -> list[int]:
        """Return the word of each non-space character, and check that the tags fit the words."""
        if self.record.get(field.words):
            words = _flatten(self.record[field.words], field.words)
        else:
            words = texts[0].split()
        if len(texts) > 1 or _without_spaces("".join(words)) != _without_spaces(texts[0]):
            raise RecordError(f"has tags, but its words do not spell the field {field.name!r}")
        for tag, values in tags.items():
            if len(values) != len(words):
                raise RecordError(f"has not one {tag!r} for each word of {field.name!r}")
        indices = []
        for index, word in enumerate(words):
            indices += [index] * len(_without_spaces(word))
        return indices

    def _mask_entities(self, text: str, word_indices: list[int]) -> tuple[str, list[int]]:
        """Replace each mention by its placeholder, which gets the tags of its first word."""
        # Going backwards keeps the offsets of the remaining mentions valid.
        for start, end, entity in reversed(self.placeholders.mentions_in(text)):
            placeholder = self.placeholders.of(entity)
            first = len(_without_spaces(text[:start]))
            stop = len(_without_spaces(text[:end]))
            word_indices[first:stop] = word_indices[first : first + 1] * len(placeholder)
            text = text[:start] + placeholder + text[end:]
        return text, word_indices

    @property
    def items(self) -> list[Item]:
        items = []
        for field_items in self.items_by_field:
            items += field_items
        return items

    @property
    def text(self) -> str:
        return _joined(self.items)

    @property
    def holdout_key(self) -> str:
        """The longest field, so that all the questions on one document are held out together."""
        return max(map(_joined, self.items_by_field), key=len)

    def to_json(self) -> str:
        """Return the record as JSON, with only the keys that the template's inputs read."""
        input_keys: set[str] = set()
        for field in self.template.inputs:
            input_keys.update(field.names, field.tags, [field.words])
        record = {key: value for key, value in self.record.items() if key in input_keys}
        return json.dumps(record, ensure_ascii=False)

    def to_model(self, reference: Reference) -> Reference:
        """Return the targets as the model generates them, with placeholders and short forms."""
        texts = []
        for field, text in zip(self.template.targets, reference, strict=True):
            texts.append(shortened(self.placeholders.mask(text), field.shorten))
        return tuple(texts)

    def from_model(self, generated: Reference) -> Reference:
        """Undo `to_model`."""
        texts = []
        for field, text in zip(self.template.targets, generated, strict=True):
            texts.append(self.placeholders.restore(expanded(text, field.shorten)))
        return tuple(texts)


def _joined(items: Sequence[Item]) -> str:
    return " ".join(item.text for item in items)


def _without_spaces(text: str) -> str:
    return "".join(text.split())


# From a record to its examples


@dataclass(frozen=True)
class RecordExample:
    """An input, and the outputs that are right for it."""

    input: RecordInput
    references: list[Reference]


def examples_of(template: Template, record: Record) -> list[RecordExample]:
    """Return a record's examples: one or, for a dialogue, one for each reply."""
    examples = []
    for example in _unchecked_examples(template, record):
        # A reference counts only if it has a text for every target.
        references = [reference for reference in example.references if all(reference)]
        for reference in references:
            if example.input.from_model(example.input.to_model(reference)) != reference:
                raise RecordError("has a target that already holds a placeholder")
        if references:
            examples.append(RecordExample(example.input, references))
    if not examples:
        raise RecordError(f"has no text in the field {template.targets[0].name!r}")
    return examples


def _unchecked_examples(template: Template, record: Record) -> list[RecordExample]:
    dialogue = _dialogue_field(template)
    if dialogue is None:
        return [_single_example(template, record)]

    # The turns are stored flat, so that `input_of` drops none if it meets this record as JSON.
    key = _key_in(record, dialogue) or dialogue.name
    turns = _field_texts(dialogue, record)
    if _key_in(record, template.targets[0]):
        return [_single_example(template, {**record, key: turns})]

    # The record has no target, so each turn of the last speaker is one.
    speakers = len(dialogue.markers)
    examples = []
    for reply in range(speakers - 1, len(turns), speakers):
        history = RecordInput(template, {**record, key: turns[:reply]})
        examples.append(RecordExample(history, references=[(turns[reply],)]))
    return examples


def _single_example(template: Template, record: Record) -> RecordExample:
    texts_by_target = [_field_texts(field, record) for field in template.targets]
    if len(set(map(len, texts_by_target))) > 1:
        raise RecordError("has more references for one target than for another")
    references = list(zip(*texts_by_target, strict=True))
    return RecordExample(RecordInput(template, record), references)


def input_of(template: Template, record: Record) -> RecordInput:
    """Return the input to generate from. A dialogue of complete exchanges loses its last reply."""
    dialogue = _dialogue_field(template)
    if dialogue and not _key_in(record, template.targets[0]):
        key = _key_in(record, dialogue) or dialogue.name
        turns = _field_texts(dialogue, record)
        if turns and len(turns) % len(dialogue.markers) == 0 and _has_exchanges(record[key]):
            record = {**record, key: turns[:-1]}
    return RecordInput(template, record)


def _has_exchanges(dialogue: Any) -> bool:
    """Whether the turns are grouped, as in [partner, reply]. Otherwise the last awaits a reply."""
    return isinstance(dialogue, list | tuple) and isinstance(dialogue[-1], list)


def _dialogue_field(template: Template) -> Field | None:
    for field in template.inputs:
        if field.name == template.targets[0].from_turns:
            return field
    return None


# From a field's value to its texts


def _key_in(record: Record, field: Field) -> str | None:
    """Return the first of the field's names for which the record has a value."""
    for name in field.names:
        if not _is_missing(record.get(name)):
            return name
    return None


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return value in MISSING
    is_nan = value != value
    return value is None or is_nan


def _field_texts(field: Field, record: Record) -> list[str]:
    key = _key_in(record, field)
    if key is None or (isinstance(record[key], str) and not record[key].strip()):
        if field.optional:
            return []
        raise RecordError(f"lacks the field {' or '.join(map(repr, field.names))}")

    value = record[key]
    if isinstance(value, dict) and len(field.markers) == 2:
        # One marker is for the attributes, and the other for their values.
        pairs = []
        for attribute, values in value.items():
            pairs.append([attribute, ", ".join(_flatten(values, key))])
        return _flatten(pairs, key)
    texts = _flatten(value, key)
    if field.split and isinstance(value, str):
        texts = _split(texts[0], field.split)
        if not texts:
            raise RecordError(f"has a field {key!r} that does not fit the template's split")
    return texts


def _split(text: str, pattern: str) -> list[str]:
    """Return the groups of all matches or, if the pattern has no groups, the whole matches."""
    texts = []
    for match in re.finditer(pattern, text):
        for group in match.groups(default="") or [match[0]]:
            texts.append(group.strip())
    return texts


def _flatten(value: Any, key: str) -> list[str]:
    """Return the texts in a JSON value, however it nests them. `key` is for messages."""
    texts = []
    for text in _leaves(value, key):
        if not is_unicode(text):
            raise RecordError(f"has half a surrogate pair in the field {key!r}")
        texts.append(normalise(text).strip())
    return texts


def _leaves(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif value is None:
        yield ""
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, key)
    elif isinstance(value, dict):
        # SQuAD's answers have `text`, and chat messages have `content`.
        content = value.get("text", value.get("content"))
        if content is None:
            raise RecordError(f"has an object with no `text` or `content` in the field {key!r}")
        yield from _leaves(content, key)
    else:
        yield json.dumps(value)
