"""Replacing a record's entities by placeholders, so that a model need not learn to spell them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_STEM = "ENT"
_PLACEHOLDER = re.compile(rf"(?<!\w){_STEM}\d+(?!\w)")


@dataclass(frozen=True)
class _Entity:
    name: str  # in a query
    label: str  # in a question

    @classmethod
    def of(cls, written: str) -> "_Entity":
        """From `Judy_Hart_Angelo`, or from `cairo university: Q194445`."""
        label, _, name = written.rpartition(": ")
        return cls(name, label or name.replace("_", " "))

    def places(self, text: str) -> list[tuple[int, int]]:
        """Where `text` spells it out: whole or, failing that, without `(film)` or `, Texas`."""
        for label in filter(None, (self.label, re.split(r" \(|, ", self.label)[0])):
            spelt = r"[\s_]+".join(map(re.escape, label.split()))
            # Scripts without spaces have no edges between words.
            pattern = rf"(?<![A-Za-z0-9]){spelt}(?![A-Za-z0-9])"
            if found := [match.span() for match in re.finditer(pattern, text, re.IGNORECASE)]:
                return found
        return []


class Placeholders:
    """They are numbered as the `texts` mention them. A record's own order may be the query's."""

    def __init__(self, entities: Sequence[str], texts: Sequence[str]) -> None:
        self._entities = sorted(
            {each.name: each for each in map(_Entity.of, entities) if each.name}.values(),
            key=lambda entity: (-len(entity.label), entity.name),
        )
        spelt = list(dict.fromkeys(e for text in texts for _, _, e in self._mentions(text)))
        self._unspelt = sorted({*self._entities} - {*spelt}, key=lambda entity: entity.name)
        self._by_name = {e.name: f"{_STEM}{n}" for n, e in enumerate(spelt + self._unspelt, 1)}

    def _mentions(self, text: str) -> list[tuple[int, int, _Entity]]:
        """In order. Where two overlap, the longer label counts."""
        found: list[tuple[int, int, _Entity]] = []
        for entity in self._entities:
            for start, end in entity.places(text):
                if all(end <= other[0] or other[1] <= start for other in found):
                    found.append((start, end, entity))
        return sorted(found, key=lambda mention: mention[0])

    @property
    def unspelt(self) -> list[str]:
        return [f"{self._by_name[entity.name]} {entity.label}" for entity in self._unspelt]

    def edits(self, text: str) -> Iterator[tuple[int, int, str]]:
        """For an input, from its end to its start: what to replace, and by what."""
        for start, end, entity in reversed(self._mentions(text)):
            yield start, end, self._by_name[entity.name]

    def mask(self, query: str) -> str:
        """An entity stands after a prefix or at the end of an address."""
        if not self._by_name:
            return query
        names = "|".join(map(re.escape, sorted(self._by_name, key=len, reverse=True)))
        return re.sub(rf"(?<=[/:])(?:{names})(?!\w)", lambda m: self._by_name[m[0]], query)

    def restore(self, query: str) -> str:
        names = {placeholder: name for name, placeholder in self._by_name.items()}
        return _PLACEHOLDER.sub(lambda match: names.get(match[0], match[0]), query)
