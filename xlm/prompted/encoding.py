"""Converting between a record's texts and token ids, for both training and generation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from xlm.decoding.phrases import Phrases
from xlm.prompted.placeholders import placeholders_in
from xlm.prompted.records import Item, RecordInput, Reference
from xlm.prompted.templates import Field, Template, tag_token
from xlm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]  # up to and including the first target's marker
    tag_ids: list[list[int]]  # [the template's tags, ids]; the padding id means no tag
    was_cut: bool
    overflows: bool  # whether it has lost text that the template's author did not give up


@dataclass(frozen=True)
class EncodedTarget:
    ids: list[int]  # from after the first target's marker
    was_cut: bool
    overflows: bool


class _Token(NamedTuple):
    id: int
    tag_ids: tuple[int, ...]


class TemplateEncoder:
    """Tokenizes prompts and targets as a template lays them out, and parses generated ids."""

    def __init__(self, template: Template, tokenizer: Tokenizer, record_len: int = 0) -> None:
        """A field outgrows a limit that is not firm, as long as its record fits `record_len`."""
        self._record_len = record_len
        self.template = template
        self.tokenizer = tokenizer
        self.marker_ids = [tokenizer.controls[marker] for marker in template.markers]
        self.target_marker_ids = [
            tokenizer.controls[field.markers[0]] for field in template.targets
        ]
        self._no_tags = (tokenizer.pad_id,) * len(template.tag_values)

    def encode_prompt(self, record_input: RecordInput) -> EncodedPrompt:
        fields = self.template.inputs
        tokens_by_field = []
        for items in record_input.items_by_field:
            field_tokens = []
            for item in items:
                field_tokens += self._encode_item(item)
            tokens_by_field.append(field_tokens)
        lengths = [len(field_tokens) for field_tokens in tokens_by_field]
        kept = _kept_lengths(fields, lengths, self._record_len - self.template.longest_target)

        tokens = []
        for field, field_tokens, length in zip(fields, tokens_by_field, kept, strict=True):
            tokens += self._truncate(field_tokens, field, length)
        tokens.append(_Token(self.target_marker_ids[0], self._no_tags))

        ids, tag_ids_by_token = zip(*tokens, strict=True)
        return EncodedPrompt(
            ids=list(ids),
            tag_ids=list(map(list, zip(*tag_ids_by_token, strict=True))),
            was_cut=kept != lengths,
            overflows=self._overflows(fields, lengths, kept),
        )

    def encode_target(
        self, record_input: RecordInput, reference: Reference, prompt_length: int = 0
    ) -> EncodedTarget:
        fields = self.template.targets
        texts = record_input.to_model(reference)
        ids_by_field = []
        for marker_id, text in zip(self.target_marker_ids, texts, strict=True):
            ids_by_field.append([marker_id, *self._encode_text(text)])
        lengths = [len(field_ids) for field_ids in ids_by_field]
        kept = _kept_lengths(fields, lengths, self._record_len - prompt_length)

        ids = []
        for field_ids, length in zip(ids_by_field, kept, strict=True):
            ids += field_ids[:length]
        # A text that was cut must not teach the model to end there.
        if kept[-1] == lengths[-1]:
            ids.append(self.tokenizer.eos_id)
        return EncodedTarget(
            ids=ids[1:],  # The first marker is the end of the prompt.
            was_cut=kept != lengths,
            overflows=self._overflows(fields, lengths, kept),
        )

    def _overflows(self, fields: Sequence[Field], lengths: list[int], kept: list[int]) -> bool:
        if not self._record_len:  # The template's limits are then all that was asked for.
            return False
        for field, length, kept_length in zip(fields, lengths, kept, strict=True):
            # A field that is cut at its start is a window on a conversation's latest turns.
            if kept_length < length and not field.is_firm and field.cut == "end":
                return True
        return False

    def decode_target(self, record_input: RecordInput, ids: Sequence[int]) -> dict[str, str]:
        """Return the text of each target field."""
        names = [field.name for field in self.template.targets]
        return dict(zip(names, record_input.from_model(self._as_written(ids)), strict=True))

    def placeholders(self, record_input: RecordInput) -> Phrases:
        """Return what a target must have in order to use each of the record's entities."""
        spellings = {}
        for placeholder in record_input.placeholders.given:
            # One follows a prefix such as "dbr:". After a letter, it needs a space to count.
            texts = [placeholder, f" {placeholder}"]
            spellings[placeholder] = self.tokenizer.splitter.encode(texts, continued=True)
        return Phrases(spellings, lambda output: placeholders_in(self._as_written(output)))

    def _as_written(self, ids: Sequence[int]) -> Reference:
        """Split generated ids at the markers, into the target fields' texts."""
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
        return tuple(generated)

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

    def _truncate(self, tokens: list[_Token], field: Field, length: int) -> list[_Token]:
        if field.cut == "end" or len(tokens) == length:
            return tokens[:length]
        # The item in which the cut falls keeps its marker, in place of its first remaining token.
        start = len(tokens) - length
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


def _kept_lengths(fields: Sequence[Field], lengths: Sequence[int], room: int) -> list[int]:
    """Give each field up to its limit, and share out the rest of `room` among those that may grow.

    The shortest come first, so that few are cut, and a conversation's earlier turns come last.
    """
    kept = [min(length, field.limit) for field, length in zip(fields, lengths, strict=True)]
    spare = max(0, room - sum(kept))
    growing = [index for index, field in enumerate(fields) if not field.is_firm]
    growing.sort(key=lambda index: (fields[index].cut == "start", lengths[index]))
    for index in growing:
        extra = min(spare, lengths[index] - kept[index])
        kept[index] += extra
        spare -= extra
    return kept
