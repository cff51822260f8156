"""Templates: which fields of a record form the prompt, in what order, and which are targets."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xlm.config.inference import DEFAULT_BEAM
from xlm.config.presets import read_toml
from xlm.config.train import TrainOptions
from xlm.errors import OptionError, did_you_mean
from xlm.prompted.metrics import RECORD_METRICS
from xlm.prompted.options import PromptedOptions

FOLDER = "templates"  # among the shipped presets

_RESERVED = ("<unk>", "<pad>", "<bos>", "<eos>", "<mask>")
_TEXTS = "text or a list of texts"
# Each key's default, and what it must be.
_TEMPLATE_KEYS = {
    "field": ([], "tables, each under [[field]]"),
    "add-markers": (False, "true or false"),
    "beam": (DEFAULT_BEAM, "a whole number"),
    "metrics": (["bleu"], _TEXTS),
}
_FIELD_KEYS = {
    "name": ([], _TEXTS),
    "marker": ([], _TEXTS),
    "limit": (128, "a whole number"),
    "cut": ("end", "text"),
    "target": (False, "true or false"),
    "optional": (False, "true or false"),
    "last": (0, "a whole number"),
    "split": ("", "text"),
    "from-turns": ("", "text"),
    "placeholders": (False, "true or false"),
    "tags": ([], _TEXTS),
    "words": ("", "text"),
    "shorten": ({}, "a table of texts"),
}


@dataclass(frozen=True)
class Field:
    name: Sequence[str]  # its possible keys in a record; the output uses the first
    marker: Sequence[str]  # special tokens, one before each item, cycling
    limit: int  # tokens, markers included
    cut: str
    target: bool
    optional: bool
    last: int
    split: str
    from_turns: str
    placeholders: bool
    tags: Sequence[str]
    words: str
    shorten: Mapping[str, str]


@dataclass(frozen=True)
class Template:
    source: str  # the name or the path that the user gave
    inputs: Sequence[Field]
    targets: Sequence[Field]
    add_markers: bool
    beam: int
    metrics: Sequence[str]
    tag_values: Mapping[str, Sequence[str]]  # the values seen in the training data
    text: str  # all of this as JSON, for a checkpoint

    @property
    def markers(self) -> list[str]:
        fields = (*self.inputs, *self.targets)
        return list(dict.fromkeys(marker for field in fields for marker in field.marker))

    @property
    def controls(self) -> list[str]:
        tags = self.tag_values.items()
        return self.markers + [tag_token(tag, value) for tag, values in tags for value in values]

    @property
    def required(self) -> list[Field]:
        return [field for field in self.inputs if not field.optional]

    @property
    def needed(self) -> list[str]:
        """The names of the fields that a training record must have."""
        return [field.name[0] for field in (*self.required, *self.targets)]

    @property
    def longest(self) -> int:
        return sum(field.limit for field in (*self.inputs, *self.targets))

    def with_tag_values(self, values: Mapping[str, Sequence[str]]) -> "Template":
        return _restored(json.dumps(json.loads(self.text) | {"tag_values": values}))


def tag_token(tag: str, value: str) -> str:
    return f"<{tag}:{value}>"


def templates_of(options: TrainOptions) -> dict[str, Template]:
    """Return the templates by data name. Those stored in the options are not read from disk."""
    assert isinstance(options, PromptedOptions)
    stored = {each.source: each for each in map(_restored, options.template_text)}
    templates = {}
    for spec in options.template:
        named = re.fullmatch(r"([\w-]+)=(.+)", spec)
        source = named[2] if named else spec
        name = named[1] if named else re.split(r"[/\\]", spec)[-1].removesuffix(".toml")
        if (name := name.replace("-", "_")) in templates:
            raise OptionError(f"--template has two for {name}. Name each, as in chat=dialogue.")
        templates[name] = stored.get(source) or read_template(source)
    return templates


def read_template(source: str) -> Template:
    return _parse(source, read_toml(source, "template", FOLDER), {})


@functools.cache
def _restored(text: str) -> Template:
    try:
        return _parse(**json.loads(text))
    except (ValueError, TypeError, AttributeError):
        raise OptionError("--template-text is for xlm to set. Use --template.") from None


def _parse(source: str, table: dict[str, Any], tag_values: dict[str, list[str]]) -> Template:
    where = f"template {source}"
    values = _checked(table, _TEMPLATE_KEYS, where)
    tables = enumerate(values.pop("field"), start=1)
    fields = [_field(each, f"{where}, field {number}") for number, each in tables]
    inputs, targets = ([f for f in fields if f.target == kind] for kind in (False, True))
    known = [metric.name for metric in RECORD_METRICS]
    turns = {field.name[0] for field in inputs if len(field.marker) > 1}
    faults = {
        "it needs a [[field]] to read and one with target = true": not inputs or not targets,
        "its targets must come last": fields != inputs + targets,
        "two fields have one name": len({field.name[0] for field in fields}) < len(fields),
        "two targets have one marker": len({field.marker[0] for field in targets}) < len(targets),
        "only one field can give placeholders": sum(f.placeholders for f in inputs) > 1,
        "from-turns must name a field with two or more markers, and be the only target": any(
            f.from_turns and (f.from_turns not in turns or len(targets) > 1) for f in targets
        ),
        f"metrics must be among {', '.join(known)}": {*values["metrics"]} - {*known},
    }
    _refuse(faults, where)
    text = json.dumps({"source": source, "table": table, "tag_values": tag_values})
    return Template(source, inputs, targets, **values, tag_values=tag_values, text=text)


def _field(table: dict[str, Any], where: str) -> Field:
    field = Field(**_checked(table, _FIELD_KEYS, where))
    try:
        re.compile(field.split)
    except re.error as error:
        raise OptionError(f"{where}: split is no regular expression: {error}.") from None
    for_inputs = field.optional, field.last, field.split, field.placeholders, field.tags
    faults = {
        "it needs a name and a marker": not field.name or not field.marker,
        f"a marker is a word in brackets, as in <text>, and none of {' '.join(_RESERVED)}": any(
            not re.fullmatch(r"<[^<>\s]+>", each) or each in _RESERVED for each in field.marker
        ),
        "limit must be at least 2": field.limit < 2,
        'cut must be "start" or "end"': field.cut not in ("start", "end"),
        "a target has one marker, is cut at its end, and takes no optional, last, split, "
        "placeholders or tags": field.target
        and (len(field.marker) > 1 or field.cut != "end" or any(for_inputs)),
        "from-turns and shorten are for a target": not field.target
        and (field.from_turns or field.shorten),
        "no two texts can be shortened alike": len({*field.shorten.values()}) < len(field.shorten),
    }
    _refuse(faults, where)
    return field


def _refuse(faults: Mapping[str, object], where: str) -> None:
    for fault, is_there in faults.items():
        if is_there:
            raise OptionError(f"{where}: {fault}.")


def _checked(table: dict[str, Any], keys: Mapping[str, Any], where: str) -> dict[str, Any]:
    values = {key: default for key, (default, _) in keys.items()}
    for written, value in table.items():
        if (key := written.replace("_", "-")) not in keys:
            hint = did_you_mean(key, keys) or f" The keys are {', '.join(keys)}."
            raise OptionError(f"{where}: unknown key {written!r}.{hint}")
        default, wanted = keys[key]
        value = [value] if wanted == _TEXTS and isinstance(value, str) else value
        fits = type(value) is type(default) and (not isinstance(value, int) or value >= 0)
        if fits and isinstance(value, list | dict):
            inner = [*value, *value.values()] if isinstance(value, dict) else value
            fits = all(each and isinstance(each, dict if key == "field" else str) for each in inner)
        if not fits:
            raise OptionError(f"{where}: {written} must be {wanted}, not {value!r}.")
        values[key] = value
    return {key.replace("-", "_"): value for key, value in values.items()}
