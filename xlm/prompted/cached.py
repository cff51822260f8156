"""Tokenized examples in the cache: writing them, and memory-mapping them for training."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from xlm.data.arrays import array_writer, mapped
from xlm.data.dataset import SPLITS
from xlm.data.iterators import Ids, Spans
from xlm.prompted.encoding import TemplateEncoder
from xlm.prompted.records import RecordExample
from xlm.prompted.templates import Template

_SUMMARY_FILE = "summary.json"
# The training log shows what the model writes for some of these.
_SAMPLE_EXAMPLES = 20
# A split's files of ids are numbered. The tags follow these two, with a file for each.
_TARGETS = 0
_PROMPTS = 1
_FIRST_TAG = 2


@dataclass(frozen=True)
class CachedExamples:
    """The examples of one split, with a row for each reference."""

    prompts: Spans
    targets: Spans
    tags: list[Spans]  # each as long as the prompts
    cut: Counter[str]  # how many were truncated: each "prompt" and "target", or by "overflow"
    unused_placeholders: float  # among the targets that are given any, the share that lack one
    samples: list[tuple[str, str]]  # the first records, as JSON, each with a reference


def write_examples(
    folder: Path, examples: Iterable[tuple[str, RecordExample]], encoder: TemplateEncoder
) -> None:
    """Write `examples`, each of which comes with its split."""
    cut = {split: {"prompt": 0, "target": 0, "overflow": 0} for split in SPLITS}
    samples: dict[str, dict[str, str]] = {split: {} for split in SPLITS}
    given = dict.fromkeys(SPLITS, 0)  # targets that were given placeholders,
    lacking = dict.fromkeys(SPLITS, 0)  # and those among them that lack one
    with array_writer(folder) as append:
        for split, example in examples:
            prompt = encoder.encode_prompt(example.input)
            if len(samples[split]) < _SAMPLE_EXAMPLES and not prompt.overflows:
                samples[split].setdefault(example.input.to_json(), example.references[0][0])
            for reference in example.references:
                target = encoder.encode_target(example.input, reference, len(prompt.ids))
                append(f"{split}.lengths", [len(target.ids), len(prompt.ids)])
                append(f"{split}.{_TARGETS}", target.ids)
                append(f"{split}.{_PROMPTS}", prompt.ids)
                for file, tag_ids in enumerate(prompt.tag_ids, start=_FIRST_TAG):
                    append(f"{split}.{file}", tag_ids)
                if prompt.was_cut:
                    cut[split]["prompt"] += 1
                if target.was_cut:
                    cut[split]["target"] += 1
                if prompt.overflows or target.overflows:
                    cut[split]["overflow"] += 1
                if example.input.placeholders.given:
                    given[split] += 1
                    lacking[split] += not encoder.placeholders(example.input).are_met_by(target.ids)
    unused = {split: lacking[split] / max(1, given[split]) for split in SPLITS}
    summary = {"cut": cut, "unused_placeholders": unused, "samples": samples}
    (folder / _SUMMARY_FILE).write_bytes(json.dumps(summary).encode())


def load_examples(folder: Path, split: str, template: Template) -> CachedExamples | None:
    """Return the examples of `split`, or None if it has none."""
    target_lengths, prompt_lengths = mapped(folder / f"{split}.lengths").reshape(-1, 2).T
    if len(prompt_lengths) == 0:
        return None

    def load(file: int, lengths: Ids) -> Spans:
        return Spans.tiling([mapped(folder / f"{split}.{file}")], lengths)

    summary = json.loads((folder / _SUMMARY_FILE).read_bytes())
    return CachedExamples(
        prompts=load(_PROMPTS, prompt_lengths),
        targets=load(_TARGETS, target_lengths),
        tags=[load(_FIRST_TAG + tag, prompt_lengths) for tag in range(len(template.tag_values))],
        cut=Counter(summary["cut"][split]),
        unused_placeholders=summary["unused_placeholders"][split],
        samples=list(summary["samples"][split].items()),
    )
