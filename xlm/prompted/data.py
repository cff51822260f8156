"""The data format of records: choosing each file's template, and reading its examples."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from xlm.config import GenerateOptions, TrainOptions
from xlm.data.arrays import Side
from xlm.data.blocks import BadRows, Block, Findings
from xlm.data.dataset import Corpus
from xlm.data.formats import Claim, DataFormat, ReadOptions, Source
from xlm.data.languages import UNDETERMINED, UNNAMED_PAIR
from xlm.data.layout import FileLayout
from xlm.data.reader import aligned_rows, read_source, table_rows
from xlm.errors import CheckpointError, DataError
from xlm.prompted.cached import CachedExamples, load_examples, write_examples
from xlm.prompted.encoding import TemplateEncoder
from xlm.prompted.files import RecordRow, holds_records, read_records, sniff_records
from xlm.prompted.options import PromptedOptions
from xlm.prompted.records import RecordError, RecordExample, RecordInput, Reference, examples_of
from xlm.prompted.templates import Template, templates_of
from xlm.tasks.batch import Output
from xlm.text.tokenizer import Tokenizer

# Each value of a tag becomes a token. Parts of speech and syntactic roles have far fewer.
_MOST_TAG_VALUES = 200
# Enough rows for the tokenizer to work in bulk, and little memory beside a model.
_BLOCK_ROWS = 2048


@dataclass(frozen=True, kw_only=True)
class RecordSource(Source):
    """A source of records, whose two sides are the prompt's text and the target's text."""

    template: Template


class _Row(NamedTuple):
    """One row of a `Block`."""

    line: int
    prompt: str
    target: str
    payload: tuple[RecordInput, Reference]
    holdout_key: str


class RecordFormat(DataFormat):
    """Reads a row for each reference of each example. Its payload is (input, reference)."""

    layout = "records"
    aligned = True
    has_fields = True

    def __init__(self, options: TrainOptions) -> None:
        assert isinstance(options, PromptedOptions)
        self._templates = templates_of(options)
        self._record_len = options.record_len

    # Finding files. Here a file's "language" is the name of its data, which picks the template.

    def claim(self, path: Path, language: str, options: ReadOptions) -> Claim:
        templates = list(self._templates.values())
        if language in self._templates:
            templates = [self._templates[language]]
        for template in templates:
            if holds_records(path, options.encoding, template, options.column_names):
                return Claim.BY_CONTENT
        return Claim.NONE

    def source(self, path: Path, language: str, options: ReadOptions) -> RecordSource:
        names = list(self._templates)
        if len(names) == 1:
            template = self._templates[names[0]]
        elif language in names:
            template = self._templates[language]
        else:
            raise DataError(
                f"there are templates for {', '.join(names)}, and none for {language}. Name the "
                f"data after its template, as in {names[0]}={path}."
            )
        return RecordSource(
            languages=(language, language),
            kind=self.layout,
            parts=((path,),),
            options=options,
            format=self,
            template=template,
        )

    def arrange(self, sources: list[Source]) -> list[Source]:
        """Put record sources first, and convert parallel text to records. Keep plain text."""
        records = []
        others: list[Source] = []
        for source in sources:
            if source.kind == self.layout:
                records.append(source)
            elif len(set(source.languages)) == 2:
                others.append(self._pairs_as_records(source))
            else:
                others.append(source)
        return records + others

    def _pairs_as_records(self, pairs: Source) -> RecordSource:
        name = UNDETERMINED if pairs.languages == UNNAMED_PAIR else "_".join(pairs.languages)
        records = self.source(pairs.paths[0], name, pairs.options)
        fields = records.template.required_names
        if len(fields) != 2:
            raise DataError(
                f"{pairs.name} holds pairs, but the template {records.template.source} needs "
                f"{', '.join(fields)}. Give JSON Lines, or a table with those names in its header."
            )
        return dataclasses.replace(records, parts=pairs.parts, pairs=pairs)

    def options_from_files(self, find: Callable[[], list[Source]]) -> dict[str, Any]:
        """Return `template_text`: the templates as JSON, with the training data's tag values."""
        sources = find()
        texts = []
        for template in self._templates.values():
            text = with_tag_values(template, sources).text
            # One template may be used under two names.
            if text not in texts:
                texts.append(text)
        return {"template_text": tuple(texts)}

    # Reading

    def sniff(self, source: Source, path: Path) -> FileLayout:
        assert isinstance(source, RecordSource)
        if source.pairs:
            return source.pairs.format.sniff(source.pairs, path)
        options = source.options
        return sniff_records(path, options.encoding, source.template, options.column_names)

    def digest(self, source: Source) -> list[object]:
        assert isinstance(source, RecordSource)
        pair_languages = source.pairs.languages if source.pairs else None
        described: list[object] = [source.template.text, pair_languages]
        if self._record_len:
            described.append(self._record_len)
        return described

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        assert isinstance(source, RecordSource)
        advice = "Repair them, or name the fields with --columns."
        bad_rows = BadRows(source.paths[file], file, findings, advice)
        pending: list[_Row] = []
        for line, text, record in _records(source, file, findings):
            try:
                if isinstance(record, RecordError):
                    raise record
                examples = examples_of(source.template, record)
            except RecordError as error:
                bad_rows.drop(line, f"the record {error}", text)
                continue
            bad_rows.good += 1
            pending += _rows_of(examples, line)
            if len(pending) >= _BLOCK_ROWS:
                yield _as_block(pending, source, file)
                pending = []
        bad_rows.check()
        if pending:
            yield _as_block(pending, source, file)

    def distill(self, source: Source, block: Block, write: Callable[..., Any]) -> Block:
        """Replace each example's references by the teacher's output or, if empty, by the first."""
        assert isinstance(source, RecordSource)
        block = block.select(_first_rows_of_examples(block))
        prompts = [json.dumps(record_input.record) for record_input, _ in block.payload]
        outputs = write(prompts, GenerateOptions(seed=0), _field_texts)

        names = [field.name for field in source.template.targets]
        payload = []
        targets = []
        for (record_input, reference), texts in zip(block.payload, outputs, strict=True):
            if len(texts) != len(names):
                raise CheckpointError(
                    f"the teacher does not write the template's {', '.join(names)}."
                )
            if all(texts):
                reference = tuple(texts)
            payload.append((record_input, reference))
            targets.append(_target_text(record_input, reference))
        return dataclasses.replace(block, payload=payload, sides=[block.sides[0], targets])

    # Encoding

    def encode(
        self, source: Source, blocks: Iterable[tuple[str, Block]], tokenizer: Tokenizer, to: Path
    ) -> None:
        assert isinstance(source, RecordSource)
        encoder = TemplateEncoder(source.template, tokenizer, self._record_len)
        write_examples(to, _examples_by_split(blocks), encoder)

    def load(
        self, source: Source, sides: Sequence[Side], folder: Path, split: str
    ) -> CachedExamples | None:
        assert isinstance(source, RecordSource)
        return load_examples(folder, split, source.template)

    def size(self, source: Source, side: Side, encoded: Any) -> tuple[str, float]:
        # The sizes of the sides are added up, and two sides make one example.
        return "examples", int((side.lengths > 0).sum()) / 2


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
    names = source.template.required_names
    for number, sides, _, _ in rows:
        yield RecordRow(number, " | ".join(sides), dict(zip(names, sides, strict=True)))


def _rows_of(examples: Sequence[RecordExample], line: int) -> Iterator[_Row]:
    # The examples of one record are held out together.
    holdout_key = examples[-1].input.holdout_key
    for example in examples:
        prompt = example.input.text
        for reference in example.references:
            target = _target_text(example.input, reference)
            yield _Row(line, prompt, target, (example.input, reference), holdout_key)


def _target_text(record_input: RecordInput, reference: Reference) -> str:
    return " ".join(record_input.to_model(reference))


def _field_texts(output: Output) -> list[str]:
    return list(output.details["fields"].values())


def _as_block(rows: list[_Row], source: RecordSource, file: int) -> Block:
    lines, prompts, targets, payload, holdout_keys = zip(*rows, strict=True)
    is_whole = [True] * len(rows)
    return Block(
        file=file,
        lines=lines,
        sides=[prompts, targets],
        starts=is_whole,
        ends=is_whole,
        payload=payload,
        # Pairs are held out by their text, as they are for a translator.
        keys=() if source.pairs else holdout_keys,
    )


def _first_rows_of_examples(block: Block) -> list[int]:
    """Return where each example starts. Its rows are adjacent, and share one input object."""
    first_rows = []
    previous_input = None
    for row, (record_input, _) in enumerate(block.payload):
        if record_input is not previous_input:
            first_rows.append(row)
        previous_input = record_input
    return first_rows


def _examples_by_split(blocks: Iterable[tuple[str, Block]]) -> Iterator[tuple[str, RecordExample]]:
    """Gather the rows into examples again, so that each prompt is tokenized only once."""
    for split, block in blocks:
        for record_input, rows in itertools.groupby(block.payload, key=lambda row: row[0]):
            yield split, RecordExample(record_input, [reference for _, reference in rows])


def examples_in(corpus: Corpus, name: str) -> list[RecordExample]:
    """Read the data called `name`. Identical inputs are one example, with all their references."""

    def is_wanted(source: Source) -> bool:
        return isinstance(source, RecordSource) and source.languages[0] == name

    examples: dict[str, RecordExample] = {}
    for _, block in corpus.blocks(is_wanted):
        for record_input, reference in block.payload:
            example = examples.setdefault(record_input.to_json(), RecordExample(record_input, []))
            example.references.append(reference)
    return list(examples.values())


def with_tag_values(template: Template, sources: Sequence[Source]) -> Template:
    """Return the template with the tag values that its records in `sources` use."""
    if not any(field.tags for field in template.inputs):
        return template
    tag_values = {tag: set(values) for tag, values in template.tag_values.items()}
    for source in sources:
        if not isinstance(source, RecordSource) or source.template.source != template.source:
            continue
        for tag, values in _tags_in(source):
            tag_values.setdefault(tag, set()).update(values)
            if len(tag_values[tag]) > _MOST_TAG_VALUES:
                raise DataError(
                    f"the tag {tag!r} has over {_MOST_TAG_VALUES} values in {source.name}. Is "
                    "that the right field? Rename it, or take it out of the template."
                )
    return template.with_tag_values({tag: sorted(tag_values[tag]) for tag in sorted(tag_values)})


def _tags_in(source: RecordSource) -> Iterator[tuple[str, Sequence[str]]]:
    for block in read_source(source):
        for record_input, _ in block.payload:
            for item in record_input.items:
                yield from item.tags.items()
