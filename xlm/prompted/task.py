"""The prompted task: generating a record's target fields from its inputs, by a template."""

import dataclasses
import json
import logging
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from xlm.config import GenerateOptions, TrainOptions
from xlm.config.inference import Evaluation, ScoredRows
from xlm.config.presets import shipped_names
from xlm.config.sharing import file_name
from xlm.data.dataset import Corpus
from xlm.data.formats import ReadOptions
from xlm.data.iterators import BucketIterator
from xlm.data.tabular import parse_record
from xlm.decoding.phrases import with_phrases
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import generate, plan_search
from xlm.errors import DataError, OptionError, XLMWarning, warn
from xlm.prompted.cached import CachedExamples
from xlm.prompted.data import RecordFormat, examples_in
from xlm.prompted.encoding import TemplateEncoder
from xlm.prompted.metrics import METRIC_NAMES, RECORD_METRICS, record_scores, require_libraries
from xlm.prompted.options import PromptedOptions
from xlm.prompted.records import (
    Record,
    RecordError,
    RecordExample,
    RecordInput,
    examples_of,
    input_of,
)
from xlm.prompted.templates import FOLDER, Field, Template, templates_of
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch, Example, Feed, Output, Request
from xlm.tasks.causal import CausalLM
from xlm.tasks.defaults import Data
from xlm.tasks.layout import CausalLayout
from xlm.tasks.lengths import fitted_length, loses_too_much

log = logging.getLogger(__name__)

WRITE_TARGET = "write a record's target"  # the task's job in `generate`

_CUT_FIELD = "a field is longer than its limit, and is cut as in training"
# In `Batch.added`, this adds no embedding.
_NOTHING_ADDED = -1
# Evaluation seeds each record by its number, shifted to leave room for its samples' seeds.
_SEED_SHIFT = 32
_SELDOM = 0.1  # If more targets leave out an entity, then choosing among them is part of the task.


class PromptedLM(Task):
    """A causal model whose loss is on the target alone.

    Data has a name where other tasks have a language. Of several templates, each reads the data of
    its own name and runs the adapter of that name.
    """

    Options = PromptedOptions
    options: PromptedOptions
    data = RecordFormat
    layout_class = CausalLayout
    metrics = RECORD_METRICS
    exports_as = "causal"
    defaults: ClassVar[Mapping[str, Any]] = {"lines": "sentences", "valid_share": 1}
    # An adapter starts from nothing, so it needs many updates more than it needs regularization.
    adapter_defaults: ClassVar[Mapping[str, Any]] = {
        "optimizer": "muon",
        "batch_tokens": 512,
        "dropout": 0.0,
        "attention_dropout": 0.0,
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.encoders = {}  # by the template's name
        for name, template in templates_of(self.options).items():
            self.encoders[name] = TemplateEncoder(template, self.tokenizer, self.options.record_len)

    @classmethod
    def auto_rules(cls, options: TrainOptions) -> None:
        return None

    @classmethod
    def check(cls, options: TrainOptions) -> None:
        CausalLM.check(options)
        if not templates_of(options):
            shipped = ", ".join(shipped_names(FOLDER))
            raise OptionError(f"--task prompted needs a --template: {shipped}, or a TOML file.")

    @classmethod
    def defaults_for(
        cls, options: TrainOptions, data: Data, init: TrainOptions | None
    ) -> dict[str, Any]:
        assert isinstance(options, PromptedOptions)
        templates = templates_of(options).values()
        limit = min(template.longest_target for template in templates)
        defaults: dict[str, Any] = {
            "use_placeholders": any(template.has_placeholders for template in templates)
        }
        for _, examples in data.train.encoded(RecordFormat.layout):
            fitted = fitted_length(examples.targets.lengths, limit, options.record_len)
            if fitted > defaults.get("longest_target", limit):
                defaults["longest_target"] = fitted
            if examples.unused_placeholders > _SELDOM:
                defaults["use_placeholders"] = False
        return defaults

    @classmethod
    def control_tokens(cls, options: TrainOptions, pairs: Sequence[tuple[str, str]]) -> list[str]:
        tokens = []
        for template in templates_of(options).values():
            tokens += template.control_tokens
        return tokens

    @classmethod
    def control_words(cls, options: TrainOptions) -> dict[str, str]:
        """Initialize each marker's embedding from its word, so markers differ from the start."""
        words = {}
        for template in templates_of(options).values():
            for marker in template.markers:
                words[marker] = marker.strip("<>")
        return words

    @classmethod
    def writes_controls(cls, options: TrainOptions) -> bool:
        # The model writes the marker of each target after the first.
        return any(len(template.targets) > 1 for template in templates_of(options).values())

    @classmethod
    def needs_far_heads(cls, options: TrainOptions) -> bool:
        return True

    def longest_input(self) -> tuple[int, str]:
        longest = max(template.longest_example for template in templates_of(self.options).values())
        flags = "the template's limits"
        # Learned positions must hold the longest record. Others were mostly trained on short ones.
        if self.transformer.config.positions and self.options.record_len > longest:
            longest = self.options.record_len
            flags = "--record-len"
        # One more token is the target's <eos>.
        return len(self.layout.frame.opening) + longest + 1, flags

    def check_lengths(self, data: Data, chosen: Collection[str]) -> None:
        if "record_len" in chosen:
            return
        advice = "Shorten them, or write a `limit` for the long field in a template of your own"
        if not data.context and not self.transformer.config.positions:
            advice = "Raise --record-len, which takes more memory"
        advice += f". To cut them, give --record-len {self.options.record_len}."
        self._refuse_overflow(data.train, advice)

    def check_scored_lengths(self, corpus: Corpus) -> None:
        self._refuse_overflow(corpus, "Shorten them, or leave the loss out of --metrics.")

    def _refuse_overflow(self, corpus: Corpus, advice: str) -> None:
        for _, examples in corpus.encoded(RecordFormat.layout):
            overflowing = examples.cut["overflow"]
            if loses_too_much(overflowing, len(examples.prompts)):
                raise DataError(
                    f"{overflowing:,} of {len(examples.prompts):,} records do not fit in "
                    f"{self.options.record_len:,} tokens, and would be cut. {advice}"
                )

    def describe(self) -> str:
        return "; ".join(_describe_template(encoder.template) for encoder in self.encoders.values())

    def template_name(self, data_name: str) -> str:
        """Return which template reads this data. A single template reads data of any name."""
        if len(self.encoders) > 1:
            return data_name
        (only_name,) = self.encoders
        return only_name

    def _encoder_for(self, data_name: str) -> TemplateEncoder:
        return self.encoders[self.template_name(data_name)]

    # Training

    def feeds(self, corpus: Corpus) -> list[Feed]:
        sources = corpus.encoded(RecordFormat.layout)
        feeds = [self._feed(data_name, examples) for data_name, examples in sources]
        if self.training:
            self._require_data_for_each_template(feeds)
        return feeds

    def _feed(self, data_name: str, examples: CachedExamples) -> Feed:
        batches = BucketIterator(
            examples.prompts, examples.targets, beside=examples.tags, **self.batching()
        )
        notes = []
        for side in ("prompt", "target"):
            if examples.cut[side]:
                notes.append(f"{examples.cut[side]:,} {side}s cut to the limits")
        samples = []
        for record, reference in examples.samples:
            samples.append(Example(record, reference, template=self.template_name(data_name)))
        return Feed((data_name,), batches, summary="; ".join(notes), samples=samples)

    def _require_data_for_each_template(self, feeds: Sequence[Feed]) -> None:
        if not feeds:
            raise DataError(
                "--task prompted needs records, but --train names none. Give JSON Lines, or a "
                "table whose header has the template's fields; --columns names others."
            )
        templates_with_data = {self.template_name(feed.name) for feed in feeds}
        for name in self.encoders:
            if name not in templates_with_data:
                raise DataError(f"the template {name} has no data. Name some, as in {name}=FILE.")

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        """`sides` are the prompts, the targets, and then each tag's ids, aligned with prompts."""
        prompts, targets, *tags = sides
        data_name = languages[0]
        pad_id = self.tokenizer.pad_id
        opening = self.layout.frame.opening
        rows = self.layout.pack([[opening, prompts, targets]], languages).tokens
        tokens = rows[:, :-1]
        next_tokens = rows[:, 1:]

        # A prompt's last token is the target's marker, which already predicts the target.
        marker_positions = len(opening) + (prompts != pad_id).sum(1, keepdim=True) - 1
        is_input = torch.arange(tokens.size(1)) < marker_positions  # [rows, time]
        batch = Batch(
            name=f"prompted/{data_name}",
            tokens=tokens,
            targets=next_tokens.masked_fill(is_input | (next_tokens == pad_id), NO_TARGET),
            segments=self.segments(tokens, data_name),
            added=self._added_ids(self._encoder_for(data_name), tokens, is_input, tags),
            adapter=self.template_name(data_name),
        )
        return [batch]

    def _added_ids(
        self, encoder: TemplateEncoder, tokens: Tensor, is_input: Tensor, tags: Sequence[Tensor]
    ) -> Tensor | None:
        """Return the tags and markers [rows, time, n] whose embeddings are added to each token."""
        start = len(self.layout.frame.opening)
        layers = []
        for tag_ids in tags:
            layer = torch.full_like(tokens, _NOTHING_ADDED)
            has_tag = tag_ids != self.tokenizer.pad_id
            layer[:, start : start + tag_ids.size(1)] = tag_ids.where(has_tag, _NOTHING_ADDED)
            layers.append(layer)

        if encoder.template.add_markers:
            is_marker = torch.isin(tokens, torch.tensor(encoder.marker_ids))
            marker_positions = torch.where(is_marker, torch.arange(tokens.size(1)), 0)
            latest_markers = tokens.gather(1, marker_positions.cummax(1).values)
            # Decoding adds the same to every new token, so all targets get the first's marker.
            layer = latest_markers.where(is_input, encoder.target_marker_ids[0])
            layer[:, :start] = _NOTHING_ADDED
            layers.append(layer)
        return torch.stack(layers, 2) if layers else None

    # Validation

    def evaluate(self, corpus: Corpus, request: Evaluation) -> dict[str, float | str]:
        """Score the first target field, by default with the template's metrics."""
        scores: dict[str, float | str] = {}
        # Several sources may have one name, and are scored together.
        for data_name in dict(corpus.encoded(RecordFormat.layout)):
            subject = f"prompted/{data_name}"
            wanted = request.metrics or self._encoder_for(data_name).template.metrics
            metrics = [metric for metric in wanted if metric in METRIC_NAMES]
            if not metrics or request.subject not in (None, subject):
                continue
            require_libraries(metrics)  # Fail before the slow part.
            examples = examples_in(corpus, data_name)[: request.limit]
            if not request.limit:
                log.info("Writing the targets of %s records", f"{len(examples):,}")
            with warnings.catch_warnings():
                if request.limit:  # Validation would repeat them each time.
                    warnings.simplefilter("ignore", XLMWarning)
                rows = self._written_rows(data_name, examples, request.decoding())
            request.rows[subject] = rows
            entities = _gold_entities([example.input for example in examples])
            data_scores = record_scores(list(rows.outputs), rows.references, metrics, entities)
            for metric, score in data_scores.items():
                scores[f"{subject}/{metric}"] = score
        return scores

    def _written_rows(
        self, data_name: str, examples: Sequence[RecordExample], options: GenerateOptions
    ) -> ScoredRows:
        inputs = [example.input for example in examples]
        seeds = [number << _SEED_SHIFT for number in range(len(examples))]
        outputs = self._generate(data_name, inputs, seeds, options)

        first_target = self._encoder_for(data_name).template.targets[0].name
        hypotheses = []
        references = []
        for example, (output,) in zip(examples, outputs, strict=True):
            hypotheses.append(output.details["fields"][first_target])
            references.append([reference[0] for reference in example.references])
        records = [[json.dumps(each.record, ensure_ascii=False, default=str)] for each in inputs]
        return ScoredRows(records, hypotheses, references)

    # In `generate` and `score`

    def job(self, prompt: str, options: GenerateOptions) -> str | None:
        return WRITE_TARGET

    def check_prompt(self, prompt: str, options: GenerateOptions) -> None:
        """Raise unless exactly one template can read `prompt`, and the model has room for it."""
        name, record_input = self._parse_prompt(prompt, options)
        if self.encoders[name].encode_prompt(record_input).overflows:
            raise self._too_long(prompt)

    def _too_long(self, record: str) -> DataError:
        return DataError(
            f"the record {record[:40]!r}… does not fit, with its target, in the "
            f"{self.options.record_len:,} tokens that this model reads. Shorten its longest field, "
            "or split it among several records."
        )

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        for request in requests:
            self.check_prompt(request.text, options)
        return self.write_targets(requests, options)

    def write_targets(
        self, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        """Return `options.num_samples` targets for each request, whose text is a record."""
        inputs = []
        indices_by_template: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            name, record_input = self._parse_prompt(request.text, options)
            inputs.append(record_input)
            indices_by_template.setdefault(name, []).append(index)

        outputs: dict[int, list[Output]] = {}
        for name, indices in indices_by_template.items():
            template_inputs = [inputs[index] for index in indices]
            seeds = [requests[index].seed for index in indices]
            template_outputs = self._generate(name, template_inputs, seeds, options)
            outputs.update(zip(indices, template_outputs, strict=True))
        return [outputs[index] for index in range(len(requests))]

    def _generate(
        self,
        data_name: str,
        inputs: Sequence[RecordInput],
        seeds: Sequence[int],
        options: GenerateOptions,
    ) -> list[list[Output]]:
        encoder = self._encoder_for(data_name)
        search = plan_search(options, self.tokenizer, self.ensemble, encoder.template.beam)
        # Of the special tokens, the model may write the markers that start its further targets.
        banned = [token for token in search.banned if token not in encoder.target_marker_ids[1:]]
        search = dataclasses.replace(search, banned=banned)

        prompts = []
        for record_input, seed in zip(inputs, seeds, strict=True):
            prompts.append(self._decoding_prompt(data_name, record_input, seed, options))
        transformer = self.transformer.through(self.template_name(data_name))
        results = generate(transformer, prompts, search, options.batch_size)

        outputs = []
        for record_input, prompt, hypotheses in zip(inputs, prompts, results, strict=True):
            if self.options.use_placeholders and encoder.template.has_placeholders:
                placeholders = encoder.placeholders(record_input)
                hypotheses = with_phrases(hypotheses, transformer, prompt, search, placeholders)
            samples = []
            for hypothesis in hypotheses:
                fields = encoder.decode_target(record_input, hypothesis.ids)
                details = {"fields": fields, "log_probability": hypothesis.log_probability}
                samples.append(Output("\t".join(fields.values()), details))
            outputs.append(samples)
        return outputs

    def _decoding_prompt(
        self, data_name: str, record_input: RecordInput, seed: int, options: GenerateOptions
    ) -> Prompt:
        encoder = self._encoder_for(data_name)
        prompt = encoder.encode_prompt(record_input)
        if prompt.was_cut:
            warn(_CUT_FIELD)
        ids = [*self.layout.frame.opening, *prompt.ids]
        is_input = torch.arange(len(ids)) < len(ids) - 1  # all but the target's marker
        tags = list(map(_as_row, prompt.tag_ids))
        added = self._added_ids(encoder, _as_row(ids), is_input, tags)

        language = data_name
        if language not in self.languages.names:
            language = self.layout.input_language(prompt.ids, options)
        longest_target = max(encoder.template.longest_target, self.options.longest_target or 0)
        return Prompt(
            ids=ids,
            max_new=options.max_new_tokens or max(longest_target, options.min_new_tokens),
            segments=[self.layout.segment(language)] * len(ids),
            seed=seed,
            added=None if added is None else added[0].tolist(),
            may_copy=True,
        )

    def scoring_batches(self, text: str, options: GenerateOptions) -> list[Batch] | None:
        """Return a batch that scores a record's last reply, or its first reference."""
        if parse_record(text) is None:
            return None
        name, _ = self._parse_prompt(text, options)
        encoder = self.encoders[name]
        try:
            record = self._record_of(text, encoder.template)
            example = examples_of(encoder.template, record)[-1]
        except RecordError as error:
            raise DataError(f"the record {error}, so there is nothing to score.") from None
        prompt = encoder.encode_prompt(example.input)
        target = encoder.encode_target(example.input, example.references[0], len(prompt.ids))
        if prompt.overflows or target.overflows:
            raise self._too_long(text)
        if prompt.was_cut or target.was_cut:
            warn(_CUT_FIELD)

        data_name = name
        if len(self.encoders) == 1:
            data_name = self.layout.input_language(prompt.ids, options)
        sides = list(map(_as_row, [prompt.ids, target.ids, *prompt.tag_ids]))
        return self.batches(sides, [data_name], rng=None)

    # Reading a user's prompt

    def _parse_prompt(self, prompt: str, options: GenerateOptions) -> tuple[str, RecordInput]:
        """Return the name of the one template that fits a prompt, and the input that it reads."""
        names = self._allowed_templates(options)
        if len(names) > 1 and parse_record(prompt) is None:
            raise OptionError(f"for plain text, choose --template among {', '.join(names)}.")
        inputs = {}
        errors = []
        for name in names:
            template = self.encoders[name].template
            try:
                inputs[name] = input_of(template, self._record_of(prompt, template))
            except RecordError as error:
                which = f"for {name}, " if len(names) > 1 else ""
                errors.append(f"{which}the record {error}")
        if not inputs:
            raise DataError("; ".join(errors) + ".")
        if len(inputs) > 1:
            raise OptionError(
                f"the record fits several templates. Choose --template among {', '.join(inputs)}."
            )
        return inputs.popitem()

    def _allowed_templates(self, options: GenerateOptions) -> list[str]:
        if not options.template:
            return list(self.encoders)
        name = options.template.replace("-", "_")
        if name not in self.encoders:
            raise OptionError(
                f"--template {options.template}: this model has {', '.join(self.encoders)}. That "
                "of an earlier run's adapter comes with --adapter."
            )
        return [name]

    def _record_of(self, prompt: str, template: Template) -> Record:
        """Parse JSON, which may have the names of training's --columns, or else plain text."""
        record = parse_record(prompt)
        if record is None:
            return _plain_text_record(prompt, template)
        renamed = dict(record)
        columns = ReadOptions(columns=self.options.columns).column_names
        for name, column in zip(template.required_names, columns, strict=False):
            if column in record:
                renamed[name] = record[column]
        return renamed


def _plain_text_record(prompt: str, template: Template) -> Record:
    """Read the required inputs, with tabs between them. If none is required, read the last."""
    if prompt.lstrip().startswith('{"'):
        raise RecordError("starts as JSON, but is not valid. Check its quotes, commas and braces")
    names = [field.name for field in template.required_inputs or template.inputs[-1:]]
    # A tab is hard to type in a shell, so it may be spelt out.
    texts = prompt.replace("<TAB>", "\t").split("\t")
    if len(texts) != len(names):
        form = "<TAB>".join(names).upper()
        raise RecordError(f"is neither a JSON object nor plain text of the form {form}")
    return dict(zip(names, texts, strict=True))


def _gold_entities(inputs: Sequence[RecordInput]) -> list[list[str]] | None:
    """Return each record's `entities`, if every record has such a list."""
    entities_by_record = []
    for record_input in inputs:
        entities = record_input.record.get("entities")
        if not isinstance(entities, list):
            return None
        entities_by_record.append(entities)
    return entities_by_record


def _as_row(ids: Sequence[int]) -> Tensor:
    return torch.tensor([ids])


def _describe_template(template: Template) -> str:
    layout = f"{_describe_fields(template.inputs)} → {_describe_fields(template.targets)}"
    if template.tag_values:
        layout += f", with the tags {', '.join(template.tag_values)}"
    return f"{file_name(template.source)} ({layout})"


def _describe_fields(fields: Sequence[Field]) -> str:
    return " ".join(f"{'/'.join(field.markers)} {field.name}" for field in fields)
