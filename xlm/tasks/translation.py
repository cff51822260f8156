"""The translation language model: XLM's TLM, and translating as a prefix LM.

TLM reads `first <eos> second <eos>` bidirectionally, with tokens of both sides masked. Translation
reads `source <2xx> target <eos>`: the source and the tag are bidirectional, the target is causal.
An imported model also gets its own special tokens before and between the two texts.
"""

import dataclasses
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.config import GenerateOptions, TrainOptions
from xlm.config.inference import DEFAULT_BEAM, Evaluation
from xlm.data.dataset import Corpus
from xlm.data.formats import ParallelText
from xlm.data.iterators import BucketIterator
from xlm.decoding.filling import encode_masked
from xlm.decoding.prompts import Prompt
from xlm.decoding.search import generate, plan_search
from xlm.errors import DataError, OptionError, listed, warn
from xlm.metrics.base import BLEU, CHRF, CHRF_PLUS, FLOORS, LENGTH_RATIO
from xlm.metrics.translation import translation_scores
from xlm.nn.loss import Loss
from xlm.nn.ops import mean_where, to_device
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch, Example, Feed, Output, Request
from xlm.tasks.defaults import AutoRules, Data
from xlm.tasks.layout import lay_out
from xlm.tasks.lookup import task_classes
from xlm.tasks.masked import MaskedLM, MaskingTask, split_pair
from xlm.text.splitters import SYNTHETIC_TAG, language_tag
from xlm.text.tokenizer import MASK

log = logging.getLogger(__name__)

TRANSLATE, FILL_PAIR = "translate", "fill masks in a pair"
LONGEST_SOURCE = 1024  # tokens, or --src-maxlen and --tgt-maxlen if those are more
MOST_PAIRS = 10_000  # of languages; each has its own batches, and a multi-way corpus has n² / 2

_TARGET_POSITION = 512  # twice the longest source, so that a target never overlaps it
_MOST_CALIBRATED = 24  # directions; each takes some seconds

Direction = tuple[str, str]
# The contrastive term pulls a sentence's embedding to its translation's, with in-batch negatives.
CONTRASTED_SHARE = 0.2  # of updates, since the sentences must be read once more, each alone
_TEMPERATURE = 0.05
_GROUP_ROWS = 64  # the most pairs contrasted together; micro-batching cannot split them


def directions_of(options: TrainOptions, pairs: Sequence[Direction]) -> list[Direction]:
    """Return the directions to train: none for pure TLM, else --directions, else all."""
    possible = {f"{a}-{b}": (a, b) for pair in pairs for a, b in (pair, pair[::-1])}
    by_spelling = {name.replace("_", "-"): direction for name, direction in possible.items()}
    asked = [
        name.replace("_", "-") for written in options.directions for name in written.split(",")
    ]
    for name in asked:
        if name not in by_spelling:
            raise OptionError(f"--directions {name}: the data offers {listed(possible)}.")
    chosen = [by_spelling[name] for name in asked] or possible.values()
    return list(dict.fromkeys(chosen)) if options.translate_share else []


def diagonal_defaults(options: TrainOptions) -> dict[str, Any]:
    """Return the fixed position of the target, if the model's positions allow one."""
    if options.architecture != "llama" or options.lang_embed:
        return {}
    return {"target_position": _TARGET_POSITION}


def _wants_both_directions(train: Corpus, back_translates: bool) -> bool:
    """Whether the data asks for both directions alike, and not mainly for the one named first."""
    named = {source.languages for source in train.sources}
    for languages in named:
        if len(languages) > 2:
            return True
        # Plain text in the source language is back-translated for the reverse direction.
        if back_translates and len(languages) == 2 and languages[:1] in named:
            return True
    return False


def _has_references(options: TrainOptions, data: Data, directions: Sequence[Direction]) -> bool:
    """Whether validation has a pair whose source is short enough to translate."""
    longest = max(options.src_maxlen, options.tgt_maxlen)
    for origin, target in directions:
        for source, _ in data.valid.pair_texts(origin, target):
            if len(data.tokenizer.encode(source)) <= longest:
                return True
    return False


class TranslationLM(MaskingTask):
    data = ParallelText
    metrics = (BLEU, CHRF, CHRF_PLUS, LENGTH_RATIO, FLOORS)
    usage = (
        f'translate (--prompt TEXT --to LANG) or fill masks in a pair (--prompt "A {MASK}.<TAB>'
        'Ein Hund."), as far as --translate-share let it learn each'
    )

    @classmethod
    def auto_rules(cls, options: TrainOptions) -> AutoRules:
        if not options.translate_share:  # pure TLM is a masked model
            return MaskedLM.auto_rules(options)
        # A word's counterpart is found soonest if the word is whole, so the tokens are large.
        # The bound keeps a tiny text's rare words in pieces.
        return AutoRules(types=5800, type_growth=0.25, tokens_per_type=19)

    @classmethod
    def defaults_for(
        cls, options: TrainOptions, data: Data, init: TrainOptions | None
    ) -> dict[str, Any]:
        if not options.translate_share:
            return {}
        tasks = task_classes(options.task).values()
        defaults = diagonal_defaults(options)
        if all(issubclass(task, TranslationLM) for task in tasks):
            # With no other objective to serve, TLM is only an aid to translating.
            defaults["translate_share"] = 0.9
            back_translates = any(task.decodes_batches for task in tasks)
            if not _wants_both_directions(data.train, back_translates):
                defaults["reverse_share"] = 0.3

        directions = directions_of(options, data.languages.pairs)
        if _has_references(options, data, directions):
            defaults["calibrate"] = len(directions) <= _MOST_CALIBRATED
            # A translator's loss turns long before its translations get worse. Beside a
            # classifier or a tagger, though, translating is not what the model is for.
            if all(task.predicts_tokens for task in tasks):
                defaults["best_metric"] = f"valid/{CHRF.name}"
        return defaults

    @classmethod
    def control_tokens(cls, options: TrainOptions, pairs: Sequence[Direction]) -> list[str]:
        tags = sorted({language_tag(target) for _, target in directions_of(options, pairs)})
        return tags + [SYNTHETIC_TAG] * bool(options.synthetic)

    @classmethod
    def needs_far_heads(cls, options: TrainOptions) -> bool:
        return options.translate_share < 1

    @cached_property
    def directions(self) -> list[Direction]:
        return directions_of(self.options, self.languages.pairs)

    def longest_input(self) -> tuple[int, str]:
        sides = self.options.src_maxlen + self.options.tgt_maxlen
        return sides + self._controls_in_row, "--src-maxlen and --tgt-maxlen together"

    def describe(self) -> str:
        share, arrows = self.options.translate_share, map("-".join, self.directions)
        translating = f"{share:.0%} of batches translate ({listed(arrows)})"
        if (reverse := self.options.reverse_share) != 0.5 and self._goes_both_ways:
            translating += f", {reverse:.0%} of them in reverse"
        masking = f"{1 - share:.0%} are TLM, predicting {self.options.mask_rate:.0%} of tokens"
        parts = [translating, masking] if 0 < share < 1 else [translating if share else "pure TLM"]
        if self.options.contrastive_weight:
            parts.append(f"{CONTRASTED_SHARE:.0%} also have a contrastive term")
        return "; ".join(parts)

    @property
    def _goes_both_ways(self) -> bool:
        return any(each[::-1] in self._places for each in self.directions)

    @property
    def learns_masks(self) -> bool:
        return self.options.translate_share < 1

    def feeds(self, corpus: Corpus) -> list[Feed]:
        options = self.options
        present = {frozenset(pair) for pair in corpus.language_pairs}
        given = [pair for pair in self.languages.pairs if frozenset(pair) in present]
        used = [pair for pair in given if options.translate_share < 1 or self._directions_in(pair)]
        if len(used) > MOST_PAIRS:
            raise DataError(
                f"the data has {len(used):,} language pairs, and a run takes {MOST_PAIRS:,}. Name "
                "pairs of files, as in en,de=a.en,a.de en,fr=a.en,a.fr."
            )
        if self.training and (idle := {*itertools.chain(*given)} - {*itertools.chain(*used)}):
            warn(f"--directions leaves the text in {listed(sorted(idle))} out of translating")
        return [feed for pair in used if (feed := self.pair_feed(corpus, pair))]

    def pair_feed(self, corpus: Corpus, pair: Direction, extra_tokens: int = 0) -> Feed | None:
        """Return the pairs that fit, if any. `extra_tokens` will be added to each source."""
        options = self.options
        limits = [
            (options.src_minlen, options.src_maxlen - extra_tokens),
            (options.tgt_minlen, options.tgt_maxlen),
        ]
        pairs, extra = corpus.pairs(*pair, limits), self._controls_in_row + extra_tokens
        if len(pairs.first):
            buckets = BucketIterator(
                pairs.first, pairs.second, extra_tokens=extra, **self.batching()
            )
            return Feed(pair, buckets, f"{len(pairs.first):,} pairs", pairs.dropped)
        if self.training:
            reasons = ", ".join(f"{count:,} {why}" for why, count in pairs.dropped.items())
            raise DataError(f"no {'-'.join(pair)} pair is left to train on: {reasons}.")
        return None

    def _directions_in(self, pair: Sequence[str]) -> list[Direction]:
        both = (pair[0], pair[1]), (pair[1], pair[0])
        return sorted(self._places.keys() & both, key=self._places.__getitem__)

    @cached_property
    def _places(self) -> dict[Direction, int]:
        return {direction: place for place, direction in enumerate(self.directions)}

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        """Build one randomly chosen objective in training mode, and all in evaluation mode."""
        by_language = dict(zip(languages, sides, strict=True))
        directions, share = self._directions_in(languages), self.options.translate_share
        with_tlm = share < 1 or not directions
        draw, pick = torch.rand(2, generator=rng).tolist()
        if self.training and directions:
            with_tlm, is_reversed = draw >= share, pick >= 1 - self.options.reverse_share
            directions = [] if with_tlm else [directions[-1 if is_reversed else 0]]
        batches = [self.pair_batch(by_language[a], by_language[b], (a, b)) for a, b in directions]
        if with_tlm:
            order = languages[::-1] if pick < 0.5 else languages
            joined = self._join(by_language[order[0]], by_language[order[1]], order, tagged=False)
            tokens, targets = self.mask(joined.tokens, rng)
            name = f"tlm/{'-'.join(languages)}"
            batches.append(dataclasses.replace(joined, name=name, tokens=tokens, targets=targets))
        if self.training and self.options.contrastive_weight:
            batches += _contrastive_batches(self, sides, languages, rng)
        return batches

    def _join(self, first: Tensor, second: Tensor, languages: Sequence[str], tagged: bool) -> Batch:
        """Build `first <eos> second <eos>`, or with a language tag between; no targets yet."""
        opening, eos = self.frame.opening, [self.tokenizer.eos_id]
        if not tagged:
            return lay_out(self, [[opening, first, self.between], [second, eos]], languages)
        tag = [self.tokenizer.controls[language_tag(languages[1])]]
        joined = lay_out(self, [[opening, first], [tag, second, eos]], languages)
        prefix = len(opening) + (first != self.tokenizer.pad_id).sum(1) + 1
        positions = joined.positions
        if start := self.options.target_position:  # or later, after a source that reaches it
            steps, tag_at = torch.arange(joined.tokens.size(1)), prefix[:, None] - 1
            positions = steps + (steps >= tag_at) * (start - tag_at).relu()
        return dataclasses.replace(joined, prefix=prefix, positions=positions)

    @property
    def _controls_in_row(self) -> int:
        return len(self.frame.opening) + len(self.between) + 1

    def around_sentence(self) -> tuple[Sequence[int], Sequence[int]]:
        return self.frame.opening, [self.tokenizer.eos_id]

    def losses(self, batch: Batch) -> dict[str, Loss]:
        if batch.parts is None:
            return super().losses(batch)
        return {batch.name: _contrastive_loss(self, batch, self.options.contrastive_weight)}

    def evaluate(self, corpus: Corpus, request: Evaluation) -> dict[str, float | str]:
        only = request.to and self.languages.find(request.to, "--to")
        # BLEU and chrF cost little beside the decoding, so validation logs both.
        wanted = {*request.metrics, "bleu", "chrf"} if request.limit else request.metrics
        scores: dict[str, float | str] = {}
        for origin, target in self.directions:
            name = f"translation/{origin}-{target}"
            if only not in (None, target) or request.subject not in (None, name):
                continue
            pairs = self.pairs_to_score(
                corpus, (origin, target), request.limit, not request.subject
            )
            if pairs:
                if not request.limit:
                    log.info(
                        "Translating %s lines from %s into %s", f"{len(pairs):,}", origin, target
                    )
                sources, references = zip(*pairs, strict=True)
                written = self.translations(sources, request.decoding(lang=origin, to=target))
                found = translation_scores(sources, written, references, wanted)
                scores |= {f"{name}/{metric}": score for metric, score in found.items()}
        return scores

    def calibrate(self, corpus: Corpus) -> dict[str, Any]:
        from xlm.tasks.calibration import calibrate

        return calibrate(self, corpus)

    def pairs_to_score(
        self, corpus: Corpus, direction: Direction, limit: int | None, evenly: bool = True
    ) -> list[tuple[str, str]]:
        """Return all pairs, or up to `limit` that fit the model: `evenly` spread, or the first."""
        pairs = list(corpus.pair_texts(*direction))
        if not limit:
            return pairs
        longest = max(self.options.src_maxlen, self.options.tgt_maxlen)
        step = max(1, len(pairs) // limit) if evenly else 1
        spread = (pair for start in range(step) for pair in pairs[start::step])
        fitting = (pair for pair in spread if len(self.tokenizer.encode(pair[0])) <= longest)
        return list(itertools.islice(fitting, limit))

    def translations(self, sources: Sequence[str], options: GenerateOptions) -> list[str]:
        requests = [Request(source, 0) for source in sources]
        return [output.text for (output,) in self.respond(TRANSLATE, requests, options)]

    def export_limits(self, kind: str) -> list[str]:
        share, limits = self.options.translate_share, []
        if share:
            limits.append(f"A {kind} class does not translate. Keep the checkpoint for that.")
        if share == 1 and kind == "masked" and "+" not in self.options.task:
            limits.append("It was trained only to translate, so it has not learnt to fill masks.")
        return limits

    def example(self, sides: Sequence[list[int]], languages: Sequence[str]) -> Example | None:
        texts = dict(zip(languages, map(self.tokenizer.decode, sides), strict=True))
        for origin, target in self._directions_in(languages):
            return Example(texts[origin], texts[target], target)
        first, second = (text.replace("\t", " ") for text in texts.values())
        return Example(f"{self.with_a_mask(first)}\t{second}", f"{first}\t{second}")

    def pair_batch(self, source: Tensor, target: Tensor, direction: Direction) -> Batch:
        """Build the batch that teaches writing `target` from `source`, both padded ids."""
        joined = self._join(source, target, direction, tagged=True)
        following = joined.tokens[:, 1:]
        source_lengths = (source != self.tokenizer.pad_id).sum(1, keepdim=True)
        given = torch.arange(following.size(1)) < len(self.frame.opening) + source_lengths
        return Batch(
            f"translation/{'-'.join(direction)}",
            joined.tokens[:, :-1],
            following.masked_fill(given | (following == self.tokenizer.pad_id), NO_TARGET),
            joined.prefix,
            None if joined.positions is None else joined.positions[:, :-1],
            None if joined.segments is None else joined.segments[:, :-1],
            self.options.label_smoothing if self.training else 0.0,
        )

    @classmethod
    def job(cls, prompt: str, options: GenerateOptions) -> str | None:
        if MASK in prompt:
            return FILL_PAIR if split_pair(prompt) else None
        return TRANSLATE

    def trained_for(self, job: str) -> bool:
        return self.options.translate_share > 0 if job == TRANSLATE else self.learns_masks

    def check_prompt(self, job: str, prompt: str, options: GenerateOptions) -> None:
        for side in (job == FILL_PAIR and split_pair(prompt)) or [prompt]:
            self._encode_side(side, masks=job == FILL_PAIR)

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        if job == TRANSLATE:
            return self._translate(requests, options)
        pairs = [split_pair(request.text) or ("", "") for request in requests]
        prompts = [[self._pair_prompt(pair, options)] for pair in pairs]
        return self.filled(["\t".join(pair) for pair in pairs], prompts, options)

    def _translate(
        self, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        sources = [self._encode_side(request.text) for request in requests]
        directions = [self._direction(source, options) for source in sources]
        outputs: list[list[Output]] = [[] for _ in requests]
        for direction in dict.fromkeys(directions):  # each has its own calibration
            rows = [row for row, each in enumerate(directions) if each == direction]
            calibrated = self.calibration.get("-".join(direction), {})
            chosen = _with_defaults(options, calibrated)
            prompts = [
                dataclasses.replace(
                    self._prompt(sources[row], [], direction, tagged=True),
                    seed=requests[row].seed,
                    **_length_limits(len(sources[row]), chosen),
                )
                for row in rows
            ]
            search = plan_search(chosen, self.tokenizer, self.ensemble(chosen), DEFAULT_BEAM)
            search = dataclasses.replace(search, bias=self._bias(direction, chosen))
            found = generate(self.transformer, prompts, search, options.batch_size)
            for row, some in zip(rows, found, strict=True):
                written = ((self.tokenizer.decode(each.ids), each.log_probability) for each in some)
                kept = written if sources[row] else [("", 0.0)] * len(some)
                to = direction[1]
                outputs[row] = [Output(text, {"to": to, "log_probability": p}) for text, p in kept]
        return outputs

    def _bias(self, direction: Direction, options: GenerateOptions) -> Tensor | None:
        """Return the off-target penalty: a small model copies its source where it is unsure."""
        if not options.off_target_penalty:
            return None
        if (odds := self.languages.log_odds(*direction[::-1])) is None:
            warn(f"--off-target-penalty needs training text in {listed(direction)}; it is left out")
            return None
        return options.off_target_penalty * odds.clamp(max=0)

    def _encode_side(self, text: str, masks: bool = False) -> list[int]:
        text = " ".join(text.strip().split("\n"))
        ids = encode_masked(self.tokenizer, text) if masks else self.tokenizer.encode(text)
        trained = max(self.options.src_maxlen, self.options.tgt_maxlen)
        limit = self.transformer.config.positions
        fitting = (limit - self._controls_in_row) // 2 if limit else LONGEST_SOURCE
        if len(ids) > max(trained, fitting):
            raise DataError(
                f"{text[:40]!r}… has {len(ids):,} tokens, and this model reads sentences of up to "
                f"{trained}. Give it one sentence a line."
            )
        if len(ids) > trained:
            message = f"a sentence has over {trained} tokens, more than any in training"
            warn(f"{message}; give one sentence a line")
        return ids

    def _direction(self, source: Sequence[int], options: GenerateOptions) -> Direction:
        target = options.to and self.languages.find(options.to, "--to")
        origin = options.lang and self.languages.find(options.lang, "--lang")
        fitting = [
            (a, b) for a, b in self.directions if origin in (None, a) and target in (None, b)
        ]
        if not fitting:
            raise OptionError(
                f"this model translates only {listed(map('-'.join, self.directions))}. To teach "
                f"it more: xlm train --task translation --init CKPT --train DATA "
                f"--directions {origin or 'FROM'}-{target or 'TO'}"
            )
        if len(source) > 3 and not origin and self.languages.guess(source) == target:
            warn(f"an input seems to be in {target} already; --to names the language to write")
        origin = self.languages.guess(source, list(dict.fromkeys(a for a, _ in fitting)))
        direction = next(each for each in fitting if each[0] == origin)
        if not target and len({b for _, b in fitting}) > 1:
            message = "translating {} into {}; --to chooses the language".format(*direction)
            warn(message)
        return direction

    def _pair_prompt(self, pair: tuple[str, str], options: GenerateOptions) -> Prompt:
        first, second = (self._encode_side(side, masks=True) for side in pair)
        origin = self.language_of(first, options)
        others = [name for name in self.languages.names if name != origin]
        target = options.to and self.languages.find(options.to, "--to")
        languages = (origin, target or self.languages.guess(second, others))
        return self._prompt(first, second, languages, tagged=False)

    def _prompt(
        self, first: list[int], second: list[int], languages: Direction, tagged: bool
    ) -> Prompt:
        """Build a prompt with the training layout. A tagged prompt ends at its language tag."""
        joined = self._join(_row(first), _row(second), languages, tagged)
        length = len(self.frame.opening) + len(first) + 1 if tagged else joined.tokens.size(1)
        positions, segments = (
            None if tensor is None else tensor[0, :length].tolist()
            for tensor in (joined.positions, joined.segments)
        )
        ids = joined.tokens[0, :length].tolist()
        return Prompt(ids, prefix=length, positions=positions, segments=segments)

    def scoring_batches(self, text: str, options: GenerateOptions) -> list[Batch] | None:
        pair = split_pair(text)
        if pair is None or not self.directions:
            return None
        source, target = map(self._encode_side, pair)
        targets = list(dict.fromkeys(b for _, b in self.directions))
        options = dataclasses.replace(
            options, to=options.to or self.languages.guess(target, targets)
        )
        return [self.pair_batch(_row(source), _row(target), self._direction(source, options))]


def _with_defaults(options: GenerateOptions, calibrated: Mapping[str, Any]) -> GenerateOptions:
    """Fill in the calibrated settings. A limit that the user sets lifts both calibrated ratios."""
    limits = options.min_length_ratio, options.max_length_ratio, options.max_new_tokens
    is_limited = any(limit is not None for limit in limits)
    unset = (name for name in calibrated if getattr(options, name) is None)
    taken = {name: calibrated[name] for name in unset if not (is_limited and "ratio" in name)}
    return dataclasses.replace(options, **taken)


def _length_limits(source: int, options: GenerateOptions) -> dict[str, Any]:
    """Return the fewest and the most new tokens, for a source of this many."""
    least = max(round((options.min_length_ratio or 0) * source), options.min_new_tokens)
    by_ratio = options.max_length_ratio and max(
        math.ceil(options.max_length_ratio * source), least, 1
    )
    given = [limit for limit in (by_ratio, options.max_new_tokens) if limit]
    return {"min_new": least, "max_new": min(given, default=max(3 * source + 10, least))}


def _row(ids: list[int]) -> Tensor:
    return torch.tensor([ids], dtype=torch.long)


def _contrastive_batches(
    task: Task, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
) -> list[Batch]:
    """Return contrastive batches for some updates. A pair shares a row, to minimize padding."""
    if torch.rand((), generator=rng) >= CONTRASTED_SHARE or len(sides[0]) < 2:
        return []
    (before, after), groups = task.around_sentence(), -(-len(sides[0]) // _GROUP_ROWS)
    batches = []
    for group in zip(*(side.tensor_split(groups) for side in sides), strict=True):
        batch = lay_out(task, [[before, side, after] for side in group], languages, apart=True)
        name = f"contrastive/{'-'.join(languages)}"
        targets = torch.full_like(batch.tokens, NO_TARGET)
        batches.append(dataclasses.replace(batch, name=name, targets=targets, divisible=False))
    return batches


def _contrastive_loss(task: Task, batch: Batch, weight: float) -> Loss:
    """Return the InfoNCE loss: each sentence picks its translation by cosine of mean states."""
    assert batch.parts is not None
    states = task.hidden(batch).float()
    parts = to_device(batch.parts, states.device)
    first, second = (F.normalize(mean_where(states, parts == side), dim=1) for side in (0, 1))
    # Not a matmul: the temperature would magnify its reduced-precision rounding on a GPU.
    scores = (first[:, None] * second).sum(-1) / _TEMPERATURE
    own = torch.arange(len(scores), device=scores.device).repeat(2)
    total = F.cross_entropy(torch.cat([scores, scores.T]), own, reduction="sum")
    return Loss(weight * total, len(own), total)
