"""Converting between a record's texts and token ids, for both training and generation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from xlm.prompted.records import Item, RecordInput, Reference
from xlm.prompted.templates import Field, Template, tag_token
from xlm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]  # up to and including the first target's marker
    tag_ids: list[list[int]]  # [the template's tags, ids]; the padding id means no tag
    was_cut: bool


@dataclass(frozen=True)
class EncodedTarget:
    ids: list[int]  # from after the first target's marker
    was_cut: bool


class _Token(NamedTuple):
    id: int
    tag_ids: tuple[int, ...]


class TemplateEncoder:
    """Tokenizes prompts and targets as a template lays them out, and parses generated ids."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self.template = template
        self.tokenizer = tokenizer
        self.marker_ids = [tokenizer.controls[marker] for marker in template.markers]
        self.target_marker_ids = [
            tokenizer.controls[field.markers[0]] for field in template.targets
        ]
        self._no_tags = (tokenizer.pad_id,) * len(template.tag_values)

    def encode_prompt(self, record_input: RecordInput) -> EncodedPrompt:
        tokens = []
        was_cut = False
        for field, items in zip(self.template.inputs, record_input.items_by_field, strict=True):
            field_tokens = []
            for item in items:
                field_tokens += self._encode_item(item)
            if len(field_tokens) > field.limit:
                field_tokens = self._truncate(field_tokens, field)
                was_cut = True
            tokens += field_tokens
        tokens.append(_Token(self.target_marker_ids[0], self._no_tags))

        ids, tag_ids_by_token = zip(*tokens, strict=True)
        tag_ids = list(map(list, zip(*tag_ids_by_token, strict=True)))
        return EncodedPrompt(list(ids), tag_ids, was_cut)

    def encode_target(self, record_input: RecordInput, reference: Reference) -> EncodedTarget:
        texts = record_input.to_model(reference)
        ids = []
        cuts = []
        for field, marker_id, text in zip(
            self.template.targets, self.target_marker_ids, texts, strict=True
        ):
            field_ids = [marker_id, *self._encode_text(text)]
            ids += field_ids[: field.limit]
            cuts.append(len(field_ids) > field.limit)
        # A text that was cut must not teach the model to end there.
        if not cuts[-1]:
            ids.append(self.tokenizer.eos_id)
        # The first marker is the end of the prompt.
        return EncodedTarget(ids[1:], was_cut=any(cuts))

    def decode_target(self, record_input: RecordInput, ids: Sequence[int]) -> dict[str, str]:
        """Split generated ids at the markers, and return the text of each target field."""
        ids_by_marker: dict[int, list[int]] = {marker: [] for marker in self.target_marker_ids}
        marker_id = self.target_marker_ids[0]
        for token_id in ids:
            if token_id in ids_by_marker:
                marker_id = token_id
            else:
                ids_by_marker[marker_id].append(token_id)

        generated = []
        for field_ids in ids_by_marker.values():
            generated.append(self.tokenizer.decode(field_ids).strip())
        names = [field.name for field in self.template.targets]
        return dict(zip(names, record_input.from_model(tuple(generated)), strict=True))

    def _encode_item(self, item: Item) -> list[_Token]:
        ids = self._encode_text(item.text)
        tokens = [_Token(self.tokenizer.controls[item.marker], self._no_tags)]
        if item.tags and self.template.tag_values:
            for token_id, word in zip(ids, self._word_of_each_token(item, len(ids)), strict=True):
                tokens.append(_Token(token_id, self._tag_ids(item, word)))
        else:
            tokens += [_Token(token_id, self._no_tags) for token_id in ids]
        return tokens

    def _tag_ids(self, item: Item, word: int) -> tuple[int, ...]:
        """Return a word's tags. One that the record lacks, or that training never saw, is none."""
        tag_ids = []
        for tag in self.template.tag_values:
            tag_id = self.tokenizer.pad_id
            if tag in item.tags:
                tag_id = self.tokenizer.controls.get(tag_token(tag, item.tags[tag][word]), tag_id)
            tag_ids.append(tag_id)
        return tuple(tag_ids)

    def _word_of_each_token(self, item: Item, token_count: int) -> list[int]:
        """Give each token to the first word that ends at or after it."""
        word_indices = iter(item.word_indices)
        word_ends = {}
        for end, character in enumerate(item.text, start=1):
            if not character.isspace():
                word_ends[next(word_indices)] = end

        # Not every tokenizer gives offsets, so count the tokens of the text up to each word's end.
        words: list[int] = []
        for word, end in word_ends.items():
            tokens_so_far = len(self._encode_text(item.text[:end]))
            words += [word] * (tokens_so_far - len(words))
        # The start of a text may take more tokens than the whole, if it ends within a token.
        return words[:token_count]

    def _truncate(self, tokens: list[_Token], field: Field) -> list[_Token]:
        if field.cut == "end":
            return tokens[: field.limit]
        # The item in which the cut falls keeps its marker, in place of its first remaining token.
        start = len(tokens) - field.limit
        marker_index = start
        while tokens[marker_index].id not in self.marker_ids:
            marker_index -= 1
        return [tokens[marker_index], *tokens[start + 1 :]]

    def _encode_text(self, text: str) -> list[int]:
        if not text:
            return []
        return self.tokenizer.encode(self._leading_space + text)

    @cached_property
    def _leading_space(self) -> str:
        """A space if, as with GPT-2's tokenizer, a first word needs one to be like other words."""
        bare_id = self.tokenizer.encode("a")[0]
        spaced_id = self.tokenizer.encode(" a")[0]
        if self.tokenizer.starts_word(spaced_id) and not self.tokenizer.starts_word(bare_id):
            return " "
        return ""
