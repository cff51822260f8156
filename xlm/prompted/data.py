"""The data format of records: choosing each file's template, and tokenizing its examples."""

import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from xlm.config import GenerateOptions, TrainOptions
from xlm.data.arrays import Side, array_writer, mapped
from xlm.data.blocks import BadRows, Block, Findings
from xlm.data.dataset import SPLITS, Corpus
from xlm.data.files import file_type, read_lines
from xlm.data.formats import Claim, DataFormat, ReadOptions, Source
from xlm.data.header import MOST_TITLE_ROWS
from xlm.data.iterators import Spans
from xlm.data.languages import UNDETERMINED, UNNAMED_PAIR
from xlm.data.layout import Dialect, FileLayout
from xlm.data.reader import aligned_rows, read_source, table_rows
from xlm.data.sniff import head_lines, is_json, sniff_text
from xlm.data.sniff_table import Lines, detect_dialect
from xlm.data.table_sample import Kind, Sample
from xlm.data.tabular import filled_rows, parse_record
from xlm.errors import CheckpointError, DataError
from xlm.prompted.prompting import Prompting
from xlm.prompted.records import Case, RecordError, Reference, cases_of
from xlm.prompted.templates import Template, templates_of
from xlm.text.tokenizer import Tokenizer

_MOST_TAG_VALUES = 200
_BLOCK_EXAMPLES = 2048
_SAMPLES, _CHECKED_RECORDS = 20, 200
# A line number, its text, and the parsed record or an error message.
RecordRow = tuple[int, str, dict[str, Any] | str]


@dataclass(frozen=True, kw_only=True)
class RecordSource(Source):
    """A source of records, whose two sides are the prompt's text and the target's text."""

    template: Template
    pairs: Source | None = None  # the parallel text that the records are made from, if any


@dataclass(frozen=True)
class Templated:
    prompts: Spans
    targets: Spans
    tags: list[Spans]  # as long as the prompts
    cut: Counter[str]  # the numbers of truncated prompts and targets
    samples: list[tuple[str, str]]  # the first records, as JSON, each with a reference


class RecordFormat(DataFormat):
    """Reads a row for each reference of each `Case`. Its payload is (case, reference)."""

    layout = "records"
    aligned = has_fields = True

    def __init__(self, options: TrainOptions) -> None:
        self._templates = templates_of(options)

    def claim(self, path: Path, language: str, options: ReadOptions) -> Claim:
        templates, columns = self._templates, options.column_names
        readers = [templates[language]] if language in templates else templates.values()
        holds = any(holds_records(path, options.encoding, each, columns) for each in readers)
        return Claim.BY_CONTENT if holds else Claim.NONE

    def source(self, path: Path, language: str, options: ReadOptions) -> RecordSource:
        if len(names := list(self._templates)) > 1 and language not in names:
            raise DataError(
                f"there are templates for {', '.join(names)}, and none for {language}. Name the "
                f"data after its template, as in {names[0]}={path}."
            )
        template = self._templates[language if len(names) > 1 else names[0]]
        sides = language, language
        return RecordSource(sides, self.layout, ((path,),), options, self, template=template)

    def arrange(self, sources: list[Source]) -> list[Source]:
        """Put record sources first, and convert parallel text to records. Keep plain text."""
        ordered = sorted(sources, key=lambda source: source.kind != self.layout)
        return [self._of_pairs(each) if len({*each.languages}) == 2 else each for each in ordered]

    def _of_pairs(self, pairs: Source) -> Source:
        name = UNDETERMINED if pairs.languages == UNNAMED_PAIR else "_".join(pairs.languages)
        records = self.source(pairs.paths[0], name, pairs.options)
        if len(fields := records.template.needed) != 2:
            raise DataError(
                f"{pairs.name} holds pairs, but the template {records.template.source} needs "
                f"{', '.join(fields)}. Give JSON Lines, or a table with those names in its header."
            )
        return dataclasses.replace(records, parts=pairs.parts, pairs=pairs)

    def options_from_files(self, find: Callable[[], list[Source]]) -> dict[str, Any]:
        """Return `template_text`: the templates as JSON, with the training data's tag values."""
        train = find()
        texts = (with_tag_values(template, train).text for template in self._templates.values())
        return {"template_text": tuple(dict.fromkeys(texts))}

    def sniff(self, source: Source, path: Path) -> FileLayout:
        assert isinstance(source, RecordSource)
        if source.pairs:
            return source.pairs.format.sniff(source.pairs, path)
        options = source.options
        layout = _sniff_records(path, options.encoding, source.template, options.column_names)
        if not options.columns:
            _check_aliases(path, layout, source.template)
        return layout

    def digest(self, source: Source) -> list[object]:
        assert isinstance(source, RecordSource)
        return [source.template.text, source.pairs and source.pairs.languages]

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        assert isinstance(source, RecordSource)
        pending: list[tuple[int, str, str, tuple[Case, Reference], str]] = []

        def block() -> Block:
            lines, prompts, targets, examples, keys = zip(*pending, strict=True)
            whole, keys = [True] * len(lines), () if source.pairs else keys
            return Block(file, lines, [prompts, targets], whole, whole, examples, keys)

        hint = "Repair them, or name the fields with --columns."
        rows = BadRows(source.paths[file], file, findings, hint)
        for number, line, record in _records(source, file, findings):
            try:
                if isinstance(record, str):
                    raise RecordError(record)
                cases = cases_of(source.template, record)
            except RecordError as error:
                rows.drop(number, f"the record {error}", line)
                continue
            rows.good += 1
            key = cases[-1].question.key  # one record's examples are held out together
            for case in cases:
                prompt, target_of = case.question.text, case.question.to_model
                pending += [
                    (number, prompt, " ".join(target_of(r)), (case, r), key)
                    for r in case.references
                ]
            if len(pending) >= _BLOCK_EXAMPLES:
                yield block()
                pending = []
        rows.check()
        if pending:
            yield block()

    def distill(self, source: Source, block: Block, write: Callable[..., Any]) -> Block:
        """Replace each case's references by the teacher's output or, if empty, by the first."""
        assert isinstance(source, RecordSource)
        cases = [None, *(case for case, _ in block.payload)]
        block = block.select([row for row in range(len(block)) if cases[row + 1] is not cases[row]])
        prompts = [json.dumps(case.question.record) for case, _ in block.payload]
        options, names = GenerateOptions(seed=0), [f.name[0] for f in source.template.targets]
        written = write(prompts, options, lambda out: [*out.details["fields"].values()])
        if any(len(fields) != len(names) for fields in written):
            raise CheckpointError(f"the teacher does not write the template's {', '.join(names)}.")
        pairs = zip(block.payload, written, strict=True)
        examples = [(case, tuple(new) if all(new) else gold) for (case, gold), new in pairs]
        targets = [" ".join(case.question.to_model(reference)) for case, reference in examples]
        return dataclasses.replace(block, payload=examples, sides=[block.sides[0], targets])

    def encode(
        self, source: Source, blocks: Iterable[tuple[str, Block]], tokenizer: Tokenizer, to: Path
    ) -> None:
        assert isinstance(source, RecordSource)
        prompting = Prompting(source.template, tokenizer)
        cut: dict[str, Counter[str]] = {split: Counter() for split in SPLITS}
        samples: dict[str, dict[str, str]] = {split: {} for split in SPLITS}
        with array_writer(to) as append:
            for split, block in blocks:
                earlier = None
                for case, reference in block.payload:
                    if case is not earlier:
                        (prompt, is_cut), earlier = prompting.prompt(case.question), case
                        if len(samples[split]) < _SAMPLES:
                            samples[split].setdefault(case.question.to_json(), reference[0])
                    target, target_is_cut = prompting.target(case.question, reference)
                    cut[split].update({"prompt": int(is_cut), "target": int(target_is_cut)})
                    append(f"{split}.lengths", [len(target), len(prompt[0])])
                    for stream, ids in enumerate([target, *prompt]):
                        append(f"{split}.{stream}", ids)
        (to / "summary.json").write_bytes(json.dumps({"cut": cut, "samples": samples}).encode())

    def load(
        self, source: Source, sides: Sequence[Side], folder: Path, split: str
    ) -> Templated | None:
        assert isinstance(source, RecordSource)
        summary = json.loads((folder / "summary.json").read_bytes())
        lengths = mapped(folder / f"{split}.lengths").reshape(-1, 2)
        targets, prompts, *tags = (
            Spans.tiling([mapped(folder / f"{split}.{stream}")], lengths[:, min(1, stream)])
            for stream in range(2 + len(source.template.tag_values))
        )
        cut, samples = +Counter(summary["cut"][split]), list(summary["samples"][split].items())
        return Templated(prompts, targets, tags, cut, samples) if len(prompts) else None

    def size(self, source: Source, side: Side, encoded: Any) -> tuple[str, float]:
        return "examples", int((side.lengths > 0).sum()) / 2  # two sides make one example


def _records(source: RecordSource, file: int, findings: Findings) -> Iterator[RecordRow]:
    options = source.options
    if source.pairs is None:
        layout = source.file_layout(file)
        yield from read_records(source.paths[file], layout, source.template, options.column_names)
        return
    if len(source.parts[0]) > 1:
        rows = aligned_rows(source, file, findings)
    else:
        rows = table_rows(source, file, findings, keep_line_breaks=options.lines == "document")
    for number, sides, _, _ in rows:
        yield number, " | ".join(sides), dict(zip(source.template.needed, sides, strict=True))


def _check_aliases(path: Path, layout: FileLayout, template: Template) -> None:
    """Ask if an input's second name, such as `source`, holds no text while another field does."""
    rows = itertools.islice(_rows(path, layout), _CHECKED_RECORDS)
    records = [record for _, _, record in rows if isinstance(record, dict)]
    names = list(dict.fromkeys(n for each in records for n in each if isinstance(each[n], str)))
    cells = [[v if isinstance(v := each.get(n), str) else "" for n in names] for each in records]
    table, fields = Sample(path, names, cells, len(names)), (*template.inputs, *template.targets)
    unread = {names[c] for c in table.at_least(Kind.SENTENCES)} - {
        n for f in fields for n in f.name
    }
    for field in template.required if unread else ():
        name = next((name for name in field.name if any(name in each for each in records)), "")
        if (
            name in names
            and name != field.name[0]
            and table.kinds[names.index(name)] < Kind.SENTENCES
        ):
            doubt = f"has no sentences in {name!r}, which would be the {field.name[0]}"
            needed = ", ".join(template.needed)
            raise table.question(doubt, f"Name the columns for {needed} with --columns.")


def cases_in(corpus: Corpus, name: str) -> list[Case]:
    """Read the examples called `name`, merging the references of identical inputs."""
    by_input: dict[str, Case] = {}
    for _, block in corpus.blocks(lambda s: isinstance(s, RecordSource) and s.languages[0] == name):
        for case, reference in block.payload:
            known = by_input.get(key := case.question.to_json(), Case(case.question, []))
            by_input[key] = Case(known.question, [*known.references, reference])
    return list(by_input.values())


def with_tag_values(template: Template, sources: Sequence[Source]) -> Template:
    """Return the template with the tag values that its records in `sources` use."""
    if not any(field.tags for field in template.inputs):
        return template
    found = {tag: set(values) for tag, values in template.tag_values.items()}
    for source in sources:
        if not isinstance(source, RecordSource) or source.template.source != template.source:
            continue
        questions = (case.question for block in read_source(source) for case, _ in block.payload)
        for item in (item for question in questions for items in question.fields for item in items):
            for tag, values in (item.tags or {}).items():
                found.setdefault(tag, set()).update(values)
                if len(found[tag]) > _MOST_TAG_VALUES:
                    raise DataError(
                        f"the tag {tag!r} has over {_MOST_TAG_VALUES} values in {source.name}. Is "
                        "that the right field? Rename it, or take it out of the template."
                    )
    return template.with_tag_values({tag: sorted(found[tag]) for tag in sorted(found)})


def holds_records(
    path: Path, encoding: str | None, template: Template, columns: Sequence[str]
) -> bool:
    if is_json(path, encoding):
        return True
    return bool(_header(path, partial(head_lines, path, encoding), template, columns))


def _sniff_records(
    path: Path, encoding: str | None, template: Template, columns: Sequence[str]
) -> FileLayout:
    layout = sniff_text(path, encoding)
    header = None
    if not is_json(path, encoding):
        header = _header(path, partial(read_lines, path, layout), template, columns)
    if header is None:
        return dataclasses.replace(layout, is_json=True)
    dialect, line, cells, names = header
    return dataclasses.replace(
        layout, dialect=dialect, header_line=line, header=tuple(cells), fields=tuple(names)
    )


def read_records(
    path: Path, layout: FileLayout, template: Template, columns: Sequence[str]
) -> Iterator[RecordRow]:
    """Yield a file's records. `columns` are its names for `template.needed`, in that order."""
    fields = template.needed
    if columns and len(columns) != len(fields):
        raise DataError(f"--columns must name one column for each of {', '.join(fields)}.")
    for number, line, record in _rows(path, layout):
        if isinstance(record, dict) and columns:
            lacking = [f"lacks the field {name!r}" for name in columns if name not in record]
            renamed = {field: record.get(name) for field, name in zip(fields, columns, strict=True)}
            record = lacking[0] if lacking else record | renamed
        yield number, line, record


def _rows(path: Path, layout: FileLayout) -> Iterator[RecordRow]:
    lines = read_lines(path, layout)
    if layout.is_json:
        for number, line in enumerate(lines, start=1):
            if line.strip():
                record = parse_record(line)
                yield number, line, "is not a JSON object on one line" if record is None else record
        return
    header = list(layout.header)
    for number, cells in filled_rows(lines, layout.dialect):
        # Files that were concatenated repeat their header.
        if number > layout.header_line and cells != header:
            line = layout.dialect.delimiter.join(cells)
            spills = any(map(str.strip, cells[len(layout.fields) :]))
            record = dict(zip(layout.fields, cells, strict=False))
            yield number, line, "has more cells than the header" if spills else record


def _header(
    path: Path, read: Lines, template: Template, columns: Sequence[str]
) -> tuple[Dialect, int, list[str], list[str]] | None:
    """Return the dialect and the header's line number, cells and field names, if it has one."""
    dialect = detect_dialect(read, file_type(path) == ".csv")
    fields = (*template.inputs, *template.targets)
    known = columns or [name for field in fields for name in field.name]
    spellings = {name.casefold(): name for name in known}
    for number, cells in itertools.islice(filled_rows(read(), dialect), MOST_TITLE_ROWS):
        names = [spellings.get(cell.strip().casefold(), cell.strip()) for cell in cells]
        while not names[-1]:
            names.pop()
        if len({*names} & {*known}) > 1:
            if twice := [name for name in known if names.count(name) > 1]:
                raise DataError(f"{path} has two columns called {twice[0]}. Rename one.")
            return dialect, number, cells, names
        if len(names) > 1 and {*names} & {*known}:  # as pairs, it might be read the wrong way round
            needed = ", ".join(template.needed)
            raise DataError(
                f"{path} has the columns {', '.join(names)}. Name those for {needed}, in that "
                "order, with --columns."
            )
    return None
