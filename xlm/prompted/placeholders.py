"""Entity masking: ENT1, ENT2, … replace a record's entities, so a model need not copy them."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_PREFIX = "ENT"
_PLACEHOLDER = re.compile(rf"(?<!\w){_PREFIX}\d+(?!\w)")
# What begins the part of a label that a question leaves out, as in "Up (film)" or "Paris, Texas".
_QUALIFIER = re.compile(r" \(|, ")


class Entity(NamedTuple):
    name: str  # as a query has it
    label: str  # as a question has it

    @classmethod
    def parse(cls, text: str) -> "Entity":
        """Parse an entity written as `Judy_Hart_Angelo` or as `cairo university: Q194445`."""
        label, _, name = text.rpartition(": ")
        return cls(name, label or name.replace("_", " "))

    def spans_in(self, text: str) -> list[tuple[int, int]]:
        """Return the spans of the whole label in `text`, or else those without its qualifier."""
        short_label = _QUALIFIER.split(self.label)[0]
        return _label_spans(self.label, text) or _label_spans(short_label, text)


def _label_spans(label: str, text: str) -> list[tuple[int, int]]:
    if not label:
        return []
    words = r"[\s_]+".join(map(re.escape, label.split()))
    # \b would not do, since scripts without spaces have no word boundaries.
    pattern = rf"(?<![A-Za-z0-9]){words}(?![A-Za-z0-9])"
    return [match.span() for match in re.finditer(pattern, text, re.IGNORECASE)]


class Mention(NamedTuple):
    start: int
    end: int
    entity: Entity


class Placeholders:
    """The placeholders of one record's `entities`, given the `texts` of its other input fields."""

    def __init__(self, entities: Sequence[str], texts: Iterable[str]) -> None:
        entities_by_name = {}
        for entity in map(Entity.parse, entities):
            if entity.name:
                entities_by_name[entity.name] = entity
        self._longest_first = sorted(
            entities_by_name.values(), key=lambda entity: (-len(entity.label), entity.name)
        )

        # They are numbered by first mention, since the record's order may leak the query's.
        mentioned = []
        for text in texts:
            for mention in self.mentions_in(text):
                if mention.entity not in mentioned:
                    mentioned.append(mention.entity)
        self._unmentioned = sorted(set(self._longest_first).difference(mentioned))

        self._placeholders = {}  # by the entity's name
        self._names = {}  # by the placeholder
        for number, entity in enumerate(mentioned + self._unmentioned, start=1):
            placeholder = f"{_PREFIX}{number}"
            self._placeholders[entity.name] = placeholder
            self._names[placeholder] = entity.name

    def of(self, entity: Entity) -> str:
        return self._placeholders[entity.name]

    @property
    def given(self) -> list[str]:
        return list(self._names)

    def mentions_in(self, text: str) -> list[Mention]:
        """Return the mentions in text order. Of two that overlap, the longer label wins."""
        mentions: list[Mention] = []
        for entity in self._longest_first:
            for start, end in entity.spans_in(text):
                overlaps = any(start < other.end and other.start < end for other in mentions)
                if not overlaps:
                    mentions.append(Mention(start, end, entity))
        return sorted(mentions, key=lambda mention: mention.start)

    @property
    def legend(self) -> list[str]:
        """A text such as "ENT3 Zoo" for each entity that no input mentions."""
        return [f"{self.of(entity)} {entity.label}" for entity in self._unmentioned]

    def mask(self, query: str) -> str:
        """Replace the entity names that follow a prefix or end a URI by their placeholders."""
        if not self._placeholders:
            return query
        pattern = rf"(?<=[/:])(?:{_any_of(self._placeholders)})(?!\w)"
        return re.sub(pattern, lambda match: self._placeholders[match[0]], query)

    def restore(self, query: str) -> str:
        """Undo `mask`. A placeholder that the model has made up stays as it is."""
        return _PLACEHOLDER.sub(lambda match: self._names.get(match[0], match[0]), query)


def placeholders_in(texts: Iterable[str]) -> set[str]:
    return set(_PLACEHOLDER.findall("\n".join(texts)))


def _any_of(texts: Iterable[str]) -> str:
    """Return a regular expression that matches the longest of `texts` that it can."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first))
