"""Converting between a record's texts and token ids, for both training and generation."""

from collections.abc import Sequence
from functools import cached_property

from xlm.prompted.records import Item, Question, Reference
from xlm.prompted.templates import Field, Template, tag_token
from xlm.text.tokenizer import Tokenizer

_Token = tuple[int, ...]  # a token id, then its tags' ids; the padding id means no tag


class Prompting:
    """Tokenizes prompts and targets as a template lays them out, and parses generated ids."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self.template, self._tokenizer = template, tokenizer
        self._untagged = (tokenizer.pad_id,) * len(template.tag_values)
        self.markers = [tokenizer.controls[marker] for marker in template.markers]
        self.target_markers = [tokenizer.controls[field.marker[0]] for field in template.targets]

    @cached_property
    def _leading_space(self) -> str:
        """The space, if one is needed, that makes a text's first word tokenize as any other."""
        bare, spaced = (self._tokenizer.encode(text)[0] for text in ("a", " a"))
        return " " * (self._tokenizer.starts_word(spaced) and not self._tokenizer.starts_word(bare))

    def prompt(self, question: Question) -> tuple[list[tuple[int, ...]], bool]:
        """Return [token ids, *tag ids] through the first target marker, and whether it was cut."""
        tokens, was_cut = [], False
        for field, items in zip(self.template.inputs, question.fields, strict=True):
            whole = [token for item in items for token in self._item(item)]
            tokens += self._truncate(whole, field)
            was_cut |= len(whole) > field.limit
        return list(zip(*tokens, (self.target_markers[0], *self._untagged), strict=True)), was_cut

    def _item(self, item: Item) -> list[_Token]:
        controls, pad_id = self._tokenizer.controls, self._tokenizer.pad_id
        ids = self._encode(item.text)
        tags: list[tuple[int, ...]] = [self._untagged] * len(ids)
        if item.tags and self._untagged:
            tags = [
                tuple(
                    controls.get(tag_token(tag, item.tags[tag][word]), pad_id)
                    if tag in item.tags
                    else pad_id
                    for tag in self.template.tag_values
                )
                for word in self._words_of(item, len(ids))
            ]
        marker = (controls[item.marker], *self._untagged)
        return [marker, *((i, *some) for i, some in zip(ids, tags, strict=True))]

    def _words_of(self, item: Item, pieces: int) -> list[int]:
        """Return each subword's word index: that of the first word to end at or after it."""
        ends = (end for end, character in enumerate(item.text, start=1) if not character.isspace())
        words: list[int] = []
        for word, end in dict(zip(item.words, ends, strict=True)).items():
            words += [word] * (len(self._encode(item.text[:end])) - len(words))
        return (words + words[-1:] * pieces)[:pieces]

    def _truncate(self, tokens: list[_Token], field: Field) -> list[_Token]:
        if len(tokens) <= field.limit or field.cut == "end":
            return tokens[: field.limit]
        start = len(tokens) - field.limit
        marker = next(token for token in tokens[start::-1] if token[0] in self.markers)
        return [marker, *tokens[start + 1 :]]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(self._leading_space + text) if text else []

    def target(self, question: Question, reference: Reference) -> tuple[list[int], bool]:
        """Return the target's ids, and whether it was cut. A cut last field gets no <eos>."""
        ids, was_cut, ending = [], False, []
        texts = zip(
            self.template.targets, self.target_markers, question.to_model(reference), strict=True
        )
        for field, marker, text in texts:
            whole = [marker, *self._encode(text)]
            ids += whole[: field.limit]
            was_cut |= len(whole) > field.limit
            ending = [self._tokenizer.eos_id] * (len(whole) <= field.limit)
        return ids[1:] + ending, was_cut

    def read(self, question: Question, ids: Sequence[int]) -> dict[str, str]:
        """Decode generated ids into a text for each target field."""
        parts: dict[int, list[int]] = {marker: [] for marker in self.target_markers}
        current = parts[self.target_markers[0]]
        for token in ids:
            if token in parts:
                current = parts[token]
            else:
                current.append(token)
        texts = question.from_model(
            tuple(self._tokenizer.decode(p).strip() for p in parts.values())
        )
        return dict(zip((field.name[0] for field in self.template.targets), texts, strict=True))
