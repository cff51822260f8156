"""Which of the named files hold records, and which template reads each."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from xlm.config.templates import Template
from xlm.data.files import find_files
from xlm.data.language_names import UNDETERMINED
from xlm.data.reader import read_source
from xlm.data.record_files import holds_records
from xlm.data.sources import UNNAMED_PAIR, ReadOptions, Source, merged, split_spec, table_language
from xlm.errors import DataError

_MOST_TAG_VALUES = 200


def find_records(
    specs: Sequence[str],
    options: ReadOptions,
    templates: Mapping[str, Template],
    find_others: Callable[[list[str]], list[Source]],
) -> list[Source]:
    """Pairs are records too, for a template of two fields. Plain text stays what it is."""
    sources, others = [], []
    for spec in specs:
        names, patterns = split_spec(spec)
        if len(names) > 1:
            others.append(spec)
            continue
        for path in find_files(patterns[0]):
            name = names[0] if names else table_language(path) or UNDETERMINED
            readers = [templates[name]] if name in templates else templates.values()
            if any(holds_records(path, options.encoding, t, options.column_names) for t in readers):
                source = Source((name, name), "records", ((path,),), options)
                sources.append(dataclasses.replace(source, template=_template(source, templates)))
            else:
                others.append(f"{name}={path}" if names else str(path))
    return merged(sources) + [_as_records(each, templates) for each in find_others(others)]


def _as_records(source: Source, templates: Mapping[str, Template]) -> Source:
    if len(set(source.languages)) != 2:
        return source
    name = UNDETERMINED if source.languages == UNNAMED_PAIR else "_".join(source.languages)
    records = Source((name, name), "records", source.parts, source.options, pairs=source)
    template = _template(records, templates)
    if len(template.required) + len(template.targets) != 2:
        fields = ", ".join(field.name[0] for field in (*template.required, *template.targets))
        raise DataError(
            f"{source.name} holds pairs, but the template {template.source} needs {fields}. "
            "Give JSON Lines, or a table with those names in its header."
        )
    return dataclasses.replace(records, template=template)


def _template(source: Source, templates: Mapping[str, Template]) -> Template:
    if len(templates) == 1:
        return next(iter(templates.values()))
    if (name := source.languages[0]) not in templates:
        raise DataError(
            f"there are templates for {', '.join(templates)}, and none for {name}. Name the data "
            f"after its template, as in {next(iter(templates))}={source.paths[0]}."
        )
    return templates[name]


def with_tag_values(template: Template, sources: Sequence[Source]) -> Template:
    """With those that its records in `sources` use."""
    if not any(field.tags for field in template.inputs):
        return template
    found = {tag: set(values) for tag, values in template.tag_values.items()}
    for source in (s for s in sources if s.template and s.template.source == template.source):
        questions = (case.question for block in read_source(source) for case, _ in block.examples)
        for item in (item for question in questions for items in question.fields for item in items):
            for tag, values in (item.tags or {}).items():
                found.setdefault(tag, set()).update(values)
                if len(found[tag]) > _MOST_TAG_VALUES:
                    raise DataError(
                        f"the tag {tag!r} has over {_MOST_TAG_VALUES} values in {source.name}. Is "
                        "that the right field? Rename it, or take it out of the template."
                    )
    return template.with_tag_values({tag: sorted(found[tag]) for tag in sorted(found)})
