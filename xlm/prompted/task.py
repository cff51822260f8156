"""The prompted task: generating a record's target fields from its inputs, by a template."""

import dataclasses
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from xlm.config import GenerateOptions, TrainOptions
from xlm.config.inference import Evaluation
from xlm.config.presets import shipped_names
from xlm.data.dataset import Corpus
from xlm.data.formats import ReadOptions
from xlm.data.iterators import BucketIterator
from xlm.data.tabular import parse_record
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import generate, plan_search
from xlm.errors import DataError, OptionError, XLMWarning, warn
from xlm.prompted.data import RecordFormat, cases_in
from xlm.prompted.metrics import RECORD_METRICS, record_scores, require_libraries
from xlm.prompted.options import PromptedOptions
from xlm.prompted.prompting import Prompting
from xlm.prompted.records import WRITE, Question, RecordError, cases_of, question_of
from xlm.prompted.templates import FOLDER, Template, templates_of
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch, Example, Feed, Output, Request
from xlm.tasks.causal import CausalLM
from xlm.tasks.layout import CausalLayout

log = logging.getLogger(__name__)


class PromptedLM(Task):
    Options = PromptedOptions
    options: PromptedOptions
    data = RecordFormat
    layout_class = CausalLayout
    metrics = RECORD_METRICS
    exports_as = "causal"
    defaults: ClassVar[Mapping[str, Any]] = {"lines": "sentences", "valid_share": 1}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        templates = templates_of(self.options)
        self.promptings = {name: Prompting(t, self.tokenizer) for name, t in templates.items()}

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
    def control_tokens(cls, options: TrainOptions, pairs: Sequence[tuple[str, str]]) -> list[str]:
        return [token for each in templates_of(options).values() for token in each.controls]

    @classmethod
    def control_words(cls, options: TrainOptions) -> dict[str, str]:
        """Initialize each marker's embedding from its word, so markers differ from the start."""
        return {m: m[1:-1] for each in templates_of(options).values() for m in each.markers}

    @classmethod
    def writes_controls(cls, options: TrainOptions) -> bool:
        return any(len(each.targets) > 1 for each in templates_of(options).values())

    @classmethod
    def needs_far_heads(cls, options: TrainOptions) -> bool:
        return True

    def longest_input(self) -> tuple[int, str]:
        longest = max(each.longest for each in templates_of(self.options).values())
        return len(self.layout.frame.opening) + longest + 1, "the template's limits"

    def describe(self) -> str:
        def layout(template: Template) -> str:
            inputs, targets = (
                " ".join(f"{'/'.join(field.marker)} {field.name[0]}" for field in fields)
                for fields in (template.inputs, template.targets)
            )
            tags = f", with the tags {', '.join(template.tag_values)}" * bool(template.tag_values)
            return f"{template.source} ({inputs} → {targets}{tags})"

        return "; ".join(layout(each.template) for each in self.promptings.values())

    def template_name(self, data: str) -> str:
        """Return the name of the template for `data`. A single template reads data of any name."""
        return data if len(self.promptings) > 1 else next(iter(self.promptings))

    def feeds(self, corpus: Corpus) -> list[Feed]:
        feeds = []
        for name, records in corpus.encoded(RecordFormat.layout):
            batches = BucketIterator(
                records.prompts, records.targets, beside=records.tags, **self.batching()
            )
            cut = (f"{n:,} {kind}s cut to the template's limits" for kind, n in records.cut.items())
            summary = "; ".join(cut)
            samples = [
                Example(prompt, expected, template=self.template_name(name))
                for prompt, expected in records.samples
            ]
            feeds.append(Feed((name,), batches, summary, samples=samples))
        if self.training and not feeds:
            raise DataError(
                "--task prompted needs records, but --train names none. Give JSON Lines, or a "
                "table whose header has the template's fields; --columns names others."
            )
        fed = {self.template_name(feed.name) for feed in feeds}
        if self.training and (idle := [name for name in self.promptings if name not in fed]):
            raise DataError(f"the template {idle[0]} has no data. Name some, as in {idle[0]}=FILE.")
        return feeds

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        """`sides` are the prompts, the targets, and then each tag's ids, aligned with prompts."""
        prompts, targets, *tags = sides
        pad_id, opening = self.tokenizer.pad_id, self.layout.frame.opening
        rows = self.layout.pack([[opening, prompts, targets]], languages).tokens
        tokens, following = rows[:, :-1], rows[:, 1:]
        lengths = len(opening) + (prompts != pad_id).sum(1, keepdim=True)
        is_prompt = torch.arange(tokens.size(1)) < lengths - 1
        batch = Batch(
            f"prompted/{languages[0]}",
            tokens,
            following.masked_fill(is_prompt | (following == pad_id), NO_TARGET),
            segments=self.segments(tokens, languages[0]),
            added=self._added(
                self.promptings[self.template_name(languages[0])], tokens, is_prompt, tags
            ),
            adapter=self.template_name(languages[0]),
        )
        return [batch]

    def _added(
        self, prompting: Prompting, tokens: Tensor, is_prompt: Tensor, tags: Sequence[Tensor]
    ) -> Tensor | None:
        """Return the tag and marker ids [rows, time, n] to add as embeddings; -1 adds none."""
        added = torch.full((*tokens.shape, len(tags) + prompting.template.add_markers), -1)
        start = len(self.layout.frame.opening)
        for number, ids in enumerate(tags):
            added[:, start : start + ids.size(1), number] = ids.where(
                ids != self.tokenizer.pad_id, -1
            )
        if prompting.template.add_markers:
            is_marker = torch.isin(tokens, torch.tensor(prompting.markers))
            latest = (is_marker * torch.arange(tokens.size(1))).cummax(1).values
            markers = tokens.gather(1, latest).where(is_prompt, prompting.target_markers[0])
            added[:, start:, -1] = markers[:, start:]
        return added if added.size(2) else None

    def evaluate(self, corpus: Corpus, request: Evaluation) -> dict[str, float | str]:
        """Score the first target field, by default with the template's metrics."""
        scores: dict[str, float | str] = {}
        for name in dict(corpus.encoded(RecordFormat.layout)):
            usual = self.promptings[self.template_name(name)].template.metrics
            metrics = {*(request.metrics or usual)} & {metric.name for metric in RECORD_METRICS}
            if not metrics or request.subject not in (None, f"prompted/{name}"):
                continue
            require_libraries(metrics)  # before the slow part
            cases = cases_in(corpus, name)[: request.limit]
            if not request.limit:
                log.info("Writing the targets of %s records", f"{len(cases):,}")
            questions = [(case.question, n << 32) for n, case in enumerate(cases)]
            with warnings.catch_warnings(action="ignore", category=XLMWarning):
                outputs = self.answer(name, questions, request.decoding())
            written = [next(iter(output.details["fields"].values())) for (output,) in outputs]
            found = record_scores(written, cases, metrics)
            scores |= {f"prompted/{name}/{metric}": score for metric, score in found.items()}
        return scores

    def job(self, prompt: str, options: GenerateOptions) -> str | None:
        return WRITE

    def check_prompt(self, prompt: str, options: GenerateOptions) -> None:
        self._question(prompt, options)

    def _question(self, prompt: str, options: GenerateOptions) -> tuple[str, Question]:
        """Parse a prompt, and return the name of the one template that fits, and its input."""
        names = list(self.promptings)
        if options.template:
            if (asked := options.template.replace("-", "_")) not in names:
                raise OptionError(
                    f"--template {options.template}: this model has {', '.join(names)}. That of "
                    "an earlier run's adapter comes with --adapter."
                )
            names = [asked]
        if len(names) > 1 and parse_record(prompt) is None:
            raise OptionError(f"for plain text, choose --template among {', '.join(names)}.")
        found, errors = [], []
        for name in names:
            template = self.promptings[name].template
            try:
                found.append(
                    (name, question_of(template, _record(template, prompt, self.options.columns)))
                )
            except RecordError as error:
                errors.append(
                    f"for {name}, the record {error}" if len(names) > 1 else f"the record {error}"
                )
        if not found:
            raise DataError("; ".join(errors) + ".")
        if len(found) > 1:
            fitting = ", ".join(name for name, _ in found)
            raise OptionError(
                f"the record fits several templates. Choose --template among {fitting}."
            )
        return found[0]

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        return self.write_targets(requests, options)

    def write_targets(
        self, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        """Return `options.num_samples` targets for each request, whose text is a record."""
        asked = [self._question(request.text, options) for request in requests]
        outputs: dict[int, list[Output]] = {}
        for name in dict.fromkeys(name for name, _ in asked):
            indices = [index for index, (each, _) in enumerate(asked) if each == name]
            questions = [(asked[index][1], requests[index].seed) for index in indices]
            outputs.update(zip(indices, self.answer(name, questions, options), strict=True))
        return [outputs[index] for index in range(len(requests))]

    def answer(
        self, data: str, questions: Sequence[tuple[Question, int]], options: GenerateOptions
    ) -> list[list[Output]]:
        """Generate the targets for each (input, random seed) in `questions`."""
        prompting = self.promptings[self.template_name(data)]
        search = plan_search(options, self.tokenizer, self.ensemble, prompting.template.beam)
        banned = [i for i in search.banned if i not in prompting.target_markers[1:]]
        prompts = [self._prompt(data, *question, options) for question in questions]
        search = dataclasses.replace(search, banned=banned)
        found = generate(
            self.transformer.through(self.template_name(data)), prompts, search, options.batch_size
        )
        return [
            [_output(prompting.read(question, h.ids), h.log_probability) for h in hypotheses]
            for (question, _), hypotheses in zip(questions, found, strict=True)
        ]

    def _prompt(self, data: str, question: Question, seed: int, options: GenerateOptions) -> Prompt:
        prompting = self.promptings[self.template_name(data)]
        (ids, *tags), was_cut = prompting.prompt(question)
        if was_cut:
            warn("a field is longer than the template's limit, and is cut as in training")
        tokens = torch.tensor([[*self.layout.frame.opening, *ids]])
        is_prompt = torch.arange(tokens.size(1)) < tokens.size(1) - 1
        added = self._added(prompting, tokens, is_prompt, [torch.tensor([each]) for each in tags])
        longest = sum(field.limit for field in prompting.template.targets)
        language = (
            data if data in self.languages.names else self.layout.input_language(ids, options)
        )
        return Prompt(
            tokens[0].tolist(),
            options.max_new_tokens or max(longest, options.min_new_tokens),
            segments=[self.layout.segment(language)] * tokens.size(1),
            seed=seed,
            added=None if added is None else added[0].tolist(),
            may_copy=True,
        )

    def scoring_batches(self, text: str, options: GenerateOptions) -> list[Batch] | None:
        """Return a batch that scores a record's last reply, or its first reference."""
        if parse_record(text) is None:
            return None
        name, _ = self._question(text, options)
        prompting = self.promptings[name]
        try:
            case = cases_of(
                prompting.template, _record(prompting.template, text, self.options.columns)
            )[-1]
        except RecordError as error:
            raise DataError(f"the record {error}, so there is nothing to score.") from None
        (ids, *tags), _ = prompting.prompt(case.question)
        target, _ = prompting.target(case.question, case.references[0])
        data = name if len(self.promptings) > 1 else self.layout.input_language(ids, options)
        return self.batches([torch.tensor([each]) for each in (ids, target, *tags)], [data], None)


def _record(template: Template, prompt: str, columns: Sequence[str]) -> dict[str, Any]:
    """Parse a prompt: JSON, which may use the training `columns`, or tab-separated fields."""
    if (record := parse_record(prompt)) is not None:
        own = ReadOptions(columns=tuple(columns)).column_names
        named = zip(template.needed, own, strict=False)
        return record | {field: record[name] for field, name in named if name in record}
    names = [field.name[0] for field in template.required or template.inputs[-1:]]
    cells = prompt.replace("<TAB>", "\t").split("\t")
    if prompt.lstrip().startswith('{"'):
        raise RecordError("starts as JSON, but is not valid. Check its quotes, commas and braces")
    if len(cells) != len(names):
        plain = "<TAB>".join(name.upper() for name in names)
        raise RecordError(f"is neither a JSON object nor plain text of the form {plain}")
    return dict(zip(names, cells, strict=True))


def _output(fields: dict[str, str], log_probability: float) -> Output:
    return Output(
        "\t".join(fields.values()), {"fields": fields, "log_probability": log_probability}
    )
