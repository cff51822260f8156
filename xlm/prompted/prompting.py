"""Between a record's texts and ids, alike for training and for generating."""

from collections.abc import Sequence
from functools import cached_property

from xlm.prompted.records import Item, Question, Reference
from xlm.prompted.templates import Field, Template, tag_token
from xlm.text.tokenizer import Tokenizer

_Token = tuple[int, ...]  # its id, then its tags' ids; padding stands for no tag


class Prompting:
    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self.template, self._tokenizer = template, tokenizer
        self._untagged = (tokenizer.pad_id,) * len(template.tag_values)
        self.markers = [tokenizer.controls[marker] for marker in template.markers]
        self.target_markers = [tokenizer.controls[field.marker[0]] for field in template.targets]

    @cached_property
    def _lead(self) -> str:
        """With a space before it, a text's first word has the ids that it has anywhere else."""
        bare, spaced = (self._tokenizer.encode(text)[0] for text in ("a", " a"))
        return " " * (self._tokenizer.starts_word(spaced) and not self._tokenizer.starts_word(bare))

    def prompt(self, question: Question) -> tuple[list[tuple[int, ...]], bool]:
        """Its ids, up to the first target's marker, and each tag's; and whether it was cut."""
        tokens, was_cut = [], False
        for field, items in zip(self.template.inputs, question.fields, strict=True):
            whole = [token for item in items for token in self._item(item)]
            tokens += self._cut(whole, field)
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
        """A piece goes with the first word whose end it does not lie beyond."""
        ends = (end for end, character in enumerate(item.text, start=1) if not character.isspace())
        words: list[int] = []
        for word, end in dict(zip(item.words, ends, strict=True)).items():
            words += [word] * (len(self._encode(item.text[:end])) - len(words))
        return (words + words[-1:] * pieces)[:pieces]

    def _cut(self, tokens: list[_Token], field: Field) -> list[_Token]:
        if len(tokens) <= field.limit or field.cut == "end":
            return tokens[: field.limit]
        start = len(tokens) - field.limit
        marker = next(token for token in tokens[start::-1] if token[0] in self.markers)
        return [marker, *tokens[start + 1 :]]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(self._lead + text) if text else []

    def target(self, question: Question, reference: Reference) -> tuple[list[int], bool]:
        """What follows the prompt, and whether it was cut. A cut one does not teach an ending."""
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
        """What a model wrote, by field."""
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
