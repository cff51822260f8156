"""Templates: which fields of a record form the prompt, in what order, and which are targets."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xlm.config.inference import DEFAULT_BEAM
from xlm.config.presets import read_toml, shipped_names
from xlm.config.train import TrainOptions
from xlm.errors import OptionError, did_you_mean
from xlm.prompted import short_forms
from xlm.prompted.metrics import METRIC_NAMES
from xlm.prompted.options import PromptedOptions

FOLDER = "templates"  # among the shipped presets

# Every vocabulary gives these a meaning already, so none can be a marker.
_RESERVED_TOKENS = ("<unk>", "<pad>", "<bos>", "<eos>", "<mask>")
_MARKER = re.compile(r"<[^<>\s]+>")
_NAMED_TEMPLATE = re.compile(r"([\w-]+)=(.+)")  # as in chat=dialogue

# The kinds of value in a template's file, in the words of its error messages.
_BOOLEAN = "true or false"
_COUNT = "a whole number"
_TEXT = "text"
_TEXTS = "text or a list of texts"
_TEXT_TABLE = "a table of texts"
_FIELD_TABLES = "tables, each under [[field]]"


class _Key(NamedTuple):
    kind: str
    default: Any


_TEMPLATE_KEYS = {
    "field": _Key(_FIELD_TABLES, []),
    "add-markers": _Key(_BOOLEAN, False),
    "beam": _Key(_COUNT, DEFAULT_BEAM),
    "metrics": _Key(_TEXTS, ["bleu"]),
}
_FIELD_KEYS = {
    "name": _Key(_TEXTS, []),
    "marker": _Key(_TEXTS, []),
    "limit": _Key(_COUNT, 128),
    "cut": _Key(_TEXT, "end"),
    "target": _Key(_BOOLEAN, False),
    "optional": _Key(_BOOLEAN, False),
    "last": _Key(_COUNT, 0),
    "split": _Key(_TEXT, ""),
    "from-turns": _Key(_TEXT, ""),
    "placeholders": _Key(_BOOLEAN, False),
    "tags": _Key(_TEXTS, []),
    "words": _Key(_TEXT, ""),
    "shorten": _Key(_TEXT_TABLE, {}),
}


@dataclass(frozen=True)
class Field:
    """One [[field]] of a template. Its value in a record is a text, or a list of items."""

    names: Sequence[str]  # its possible keys in a record
    markers: Sequence[str]  # special tokens, which take turns before the items
    limit: int  # in tokens, markers included
    is_firm: bool  # whether the user wrote that limit; any other gives way while the model has room
    cut: str  # which end is lost beyond the limit: "start" or "end"
    target: bool  # whether the model writes it
    optional: bool
    last: int  # how many of the last items to keep; 0 keeps all
    split: str  # a regular expression whose groups split a text into items
    from_turns: str  # for a target: the dialogue whose replies stand in for it
    placeholders: bool  # whether its items are entities, to be masked in the other fields
    tags: Sequence[str]  # the keys of a record's lists that have a value for each word
    words: str  # the key of the list of those words, if spaces do not separate them
    shorten: Mapping[str, str]  # for a target: what the model writes for some long strings

    @property
    def name(self) -> str:
        """The name that messages and outputs use."""
        return self.names[0]


@dataclass(frozen=True)
class Template:
    source: str  # the name or the path that the user gave
    inputs: Sequence[Field]
    targets: Sequence[Field]
    add_markers: bool  # whether a marker's embedding is added to each token of its item
    beam: int
    metrics: Sequence[str]
    tag_values: Mapping[str, Sequence[str]]  # the values that each tag has in the training data
    text: str  # all of this as JSON, for a checkpoint

    @property
    def fields(self) -> list[Field]:
        return [*self.inputs, *self.targets]

    @property
    def required_inputs(self) -> list[Field]:
        return [field for field in self.inputs if not field.optional]

    @property
    def has_placeholders(self) -> bool:
        return any(field.placeholders for field in self.inputs)

    @property
    def required_names(self) -> list[str]:
        """The names of the fields that a training record must have."""
        return [field.name for field in [*self.required_inputs, *self.targets]]

    @property
    def all_names(self) -> list[str]:
        """Every key under which a record may have a field."""
        names: list[str] = []
        for field in self.fields:
            names += field.names
        return names

    @property
    def markers(self) -> list[str]:
        markers: list[str] = []
        for field in self.fields:
            markers += field.markers
        return list(dict.fromkeys(markers))

    @property
    def control_tokens(self) -> list[str]:
        """The tokens that the template adds to a vocabulary."""
        tokens = self.markers
        for tag, values in self.tag_values.items():
            for value in values:
                tokens.append(tag_token(tag, value))
        return tokens

    @property
    def longest_example(self) -> int:
        """In tokens, markers included."""
        return sum(field.limit for field in self.fields)

    @property
    def longest_target(self) -> int:
        return sum(field.limit for field in self.targets)

    def with_tag_values(self, tag_values: Mapping[str, Sequence[str]]) -> "Template":
        stored = json.loads(self.text)
        return _parse_template(self.source, stored["table"], tag_values)


def tag_token(tag: str, value: str) -> str:
    return f"<{tag}:{value}>"


def templates_of(options: TrainOptions) -> dict[str, Template]:
    """Return the templates by data name. Those stored in the options are not read from disk."""
    assert isinstance(options, PromptedOptions)
    stored = {}
    for text in options.template_text:
        template = _restore_template(text)
        stored[template.source] = template

    templates = {}
    for argument in options.template:
        name, source = _name_and_source(argument)
        if name in templates:
            raise OptionError(f"--template has two for {name}. Name each, as in chat=dialogue.")
        templates[name] = stored.get(source) or read_template(source)
    return templates


def _name_and_source(argument: str) -> tuple[str, str]:
    """Split one value of --template. Without `NAME=`, a template is named after its file."""
    named = _NAMED_TEMPLATE.fullmatch(argument)
    if named:
        name, source = named.groups()
    else:
        source = argument
        # Either separator counts, since the checkpoint may come from another system.
        name = re.split(r"[/\\]", source)[-1].removesuffix(".toml")
    return name.replace("-", "_"), source


def read_template(source: str) -> Template:
    """Read a shipped template by its name, or a TOML file."""
    return _parse_template(source, read_toml(source, "template", FOLDER), tag_values={})


@functools.cache
def _restore_template(text: str) -> Template:
    try:
        return _parse_template(**json.loads(text))
    except (ValueError, TypeError, AttributeError):
        raise OptionError("--template-text is for xlm to set. Use --template.") from None


# Parsing and checking a template's TOML table


def _parse_template(
    source: str, table: dict[str, Any], tag_values: Mapping[str, Sequence[str]]
) -> Template:
    where = f"template {source}"
    values = _read_keys(table, _TEMPLATE_KEYS, where)
    is_users = source not in shipped_names(FOLDER)
    fields = []
    for number, field_table in enumerate(values["field"], start=1):
        is_firm = is_users and "limit" in field_table
        fields.append(_parse_field(field_table, f"{where}, field {number}", is_firm))
    template = Template(
        source=source,
        inputs=[field for field in fields if not field.target],
        targets=[field for field in fields if field.target],
        add_markers=values["add_markers"],
        beam=values["beam"],
        metrics=values["metrics"],
        tag_values=tag_values,
        # Checkpoints store and hash this text, so its keys and their order must stay.
        text=json.dumps({"source": source, "table": table, "tag_values": tag_values}),
    )
    fault = _template_fault(template, fields)
    if fault:
        raise OptionError(f"{where}: {fault}.")
    return template


def _template_fault(template: Template, fields_as_written: list[Field]) -> str | None:
    if not template.inputs or not template.targets:
        return "it needs a [[field]] to read and one with target = true"
    if fields_as_written != template.fields:
        return "its targets must come last"
    if _has_duplicates([field.name for field in template.fields]):
        return "two fields have one name"
    if _has_duplicates([field.markers[0] for field in template.targets]):
        return "two targets have one marker"
    entity_fields = [field for field in template.inputs if field.placeholders]
    if len(entity_fields) > 1:
        return "only one field can give placeholders"

    # A dialogue has a marker for each speaker.
    dialogues = [field.name for field in template.inputs if len(field.markers) > 1]
    for target in template.targets:
        if target.from_turns and (target.from_turns not in dialogues or len(template.targets) > 1):
            return "from-turns must name a field with two or more markers, and be the only target"
    if not set(template.metrics).issubset(METRIC_NAMES):
        return f"metrics must be among {', '.join(METRIC_NAMES)}"
    return None


def _parse_field(table: dict[str, Any], where: str, is_firm: bool) -> Field:
    values = _read_keys(table, _FIELD_KEYS, where)
    names = values.pop("name")
    markers = values.pop("marker")
    field = Field(names=names, markers=markers, is_firm=is_firm, **values)
    fault = _field_fault(field)
    if fault:
        raise OptionError(f"{where}: {fault}.")
    return field


def _field_fault(field: Field) -> str | None:
    try:
        re.compile(field.split)
    except re.error as error:
        return f"split is no regular expression: {error}"
    if not field.names or not field.markers:
        return "it needs a name and a marker"
    for marker in field.markers:
        if not _MARKER.fullmatch(marker) or marker in _RESERVED_TOKENS:
            reserved = " ".join(_RESERVED_TOKENS)
            return f"a marker is a word in brackets, as in <text>, and none of {reserved}"
    # The marker takes one token, and the text needs another.
    if field.limit < 2:
        return "limit must be at least 2"
    if field.cut not in ("start", "end"):
        return 'cut must be "start" or "end"'

    if field.target:
        keys_for_inputs = [field.optional, field.last, field.split, field.placeholders, field.tags]
        if len(field.markers) > 1 or field.cut != "end" or any(keys_for_inputs):
            return (
                "a target has one marker, is cut at its end, and takes no optional, last, split, "
                "placeholders or tags"
            )
    elif field.from_turns or field.shorten:
        return "from-turns and shorten are for a target"
    return short_forms.fault_in(field.shorten)


def _has_duplicates(texts: Sequence[str]) -> bool:
    return len(set(texts)) < len(texts)


def _read_keys(table: dict[str, Any], keys: Mapping[str, _Key], where: str) -> dict[str, Any]:
    """Check a TOML table against `keys`, and return the value of each under its Python name."""
    values = {}
    for key, declared in keys.items():
        values[key.replace("-", "_")] = declared.default
    for written_key, value in table.items():
        key = written_key.replace("_", "-")
        if key not in keys:
            hint = did_you_mean(key, keys) or f" The keys are {', '.join(keys)}."
            raise OptionError(f"{where}: unknown key {written_key!r}.{hint}")
        kind = keys[key].kind
        if kind == _TEXTS and isinstance(value, str):
            value = [value]
        if not _is_of_kind(value, kind):
            raise OptionError(f"{where}: {written_key} must be {kind}, not {value!r}.")
        values[key.replace("-", "_")] = value
    return values


def _is_of_kind(value: Any, kind: str) -> bool:
    if kind == _BOOLEAN:
        return isinstance(value, bool)
    if kind == _COUNT:
        return type(value) is int and value >= 0  # to isinstance, True is also an int
    if kind == _TEXT:
        return isinstance(value, str)
    if kind == _TEXT_TABLE:
        return isinstance(value, dict) and _are_filled([*value.keys(), *value.values()], str)
    if kind == _TEXTS:
        return isinstance(value, list) and _are_filled(value, str)
    return isinstance(value, list) and _are_filled(value, dict)


def _are_filled(items: list[Any], item_type: type) -> bool:
    return all(isinstance(item, item_type) and item for item in items)
