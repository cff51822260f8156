"""Fitting a new model's sizes and regularization to its text, its budget and its device.

The rules count and never time, so a command gives the same settings on every machine of a kind.
They do not look at the flags that they choose: a sweep over one of them leaves the others alone.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from xlm.config import TrainOptions
from xlm.config.train import BUDGETS
from xlm.data.cache import Cache
from xlm.data.formats import Source
from xlm.data.reader import read_source
from xlm.data.sources import SYNTHETIC
from xlm.nn import kernels
from xlm.nn.device import has_bfloat16, peak_rate
from xlm.tasks.defaults import AutoRules
from xlm.tasks.lookup import task_classes

_BYTES_PER_TOKEN = 3.5  # as these vocabularies split text
_MOST_BYTES = 2e9  # no rule changes beyond this, so counting stops
_LARGEST_BATCH = 32_768  # tokens; a larger one leaves even a long run too few updates

_CPU_TOKENS_PER_MINUTE = 600_000  # for four layers of width 128, on two cores, in plain torch
# Over that, by whether the C kernels are built and whether the CPU has bfloat16.
_CPU_SPEEDUPS = {(False, False): 1.0, (True, False): 1.4, (False, True): 1.6, (True, True): 2.8}
_GPU_SPEEDUP = 1.25e-12  # over that, for each FLOP/s of a card's peak: a tenth of it is reached
_UNKNOWN_CARD = 24e12  # FLOP/s that a card is credited with if its peak is not known
_APPLE_GPU = 2.6e12  # FLOP/s of the slowest, a base M1
_HOST_MINUTES = 0.014 / 60  # that Python takes to launch an update of four layers

# A budget covers less text if the model writes each line's source: a row is twice as long as its
# line, and decoding takes about as long again as training.
_UPDATES_PER_DECODED_UPDATE = 2
_MINUTES_PER_DECODED_MINUTE = 4

RDROP_PASSES = 12  # that a run must still make with R-Drop; until then, more passes are worth more
_RDROP_COST = 1.7  # of a pass with it, over one without
_RDROP_BYTES = 2e6  # of pairs. On fewer it lowers the loss, but the translations are no better.


@dataclass(frozen=True)
class TextSize:
    bytes: int
    paired_bytes: int  # of the real sentence pairs among them
    alphabet: int  # distinct characters
    paired_texts: int = 0  # how many texts those pairs have, two for each

    @property
    def pair_tokens(self) -> float:
        """The mean length of a pair."""
        if not self.paired_texts:
            return 0
        return 2 * self.paired_bytes / _BYTES_PER_TOKEN / self.paired_texts

    @property
    def tokens(self) -> float:
        return self.bytes / _BYTES_PER_TOKEN

    def __str__(self) -> str:
        megabytes = f"{self.bytes / 1e6:,.2f} MB"
        return f"over {megabytes}" if self.bytes >= _MOST_BYTES else megabytes


@dataclass(frozen=True)
class Budget:
    """A run's limits. Infinity is none."""

    epochs: float
    updates: float
    minutes: float


def measure(sources: Sequence[Source], cache: Cache) -> TextSize:
    keys = [[source.cache_key, source.role] for source in sources]
    return TextSize(*cache.json("text_sizes", keys, lambda: _count(sources)))


def _count(sources: Sequence[Source]) -> list[int]:
    total = 0
    paired = 0
    paired_texts = 0
    alphabet: set[str] = set()
    for source in sources:
        for number, block in enumerate(read_source(source)):
            text = "\n".join(itertools.chain(*block.sides))
            size = len(text.encode()) + 1
            total += size
            if len(block.sides) > 1 and source.role != SYNTHETIC:
                paired += size
                paired_texts += len(block.sides) * len(block)
            if number == 0:  # a source's first block shows enough of its script
                alphabet.update(text)
            if total >= _MOST_BYTES:
                break
    return [total, paired, len(alphabet), paired_texts]


def rules_of(options: TrainOptions) -> AutoRules | None:
    """Return the numbers for a run's tasks, or None if one of them is not fitted."""
    tasks = task_classes(options.task).values()
    rules = set()
    for task in tasks:
        task_rules = task.auto_rules(options)
        if task_rules is None:
            return None
        rules.add(task_rules)
    if len(rules) == 1:
        return rules.pop()
    # Masking beside pairs trains an encoder too, which starts as a masked model's does.
    topic_share = max(task_rules.topic_share for task_rules in rules)
    if topic_share and all(t.exports_as == "masked" and not t.decodes_batches for t in tasks):
        link_weight = max(task_rules.link_weight for task_rules in rules)
        return AutoRules(count_init=True, topic_share=topic_share, link_weight=link_weight)
    return AutoRules()


@dataclass(frozen=True)
class Machine:
    speedup: float = 1.0  # over a CPU in plain torch
    is_gpu: bool = False

    @classmethod
    def of(cls, device: torch.device) -> "Machine":
        if device.type == "cpu":
            has_kernels = kernels.library() is not None
            return cls(_CPU_SPEEDUPS[has_kernels, has_bfloat16(device)])
        if device.type == "cuda":
            return cls.with_gpu(peak_rate(torch.cuda.get_device_name(device)) or _UNKNOWN_CARD)
        return cls.with_gpu(_APPLE_GPU)

    @classmethod
    def with_gpu(cls, peak_flops: float) -> "Machine":
        return cls(_GPU_SPEEDUP * peak_flops, is_gpu=True)


def fit(
    options: TrainOptions,
    rules: AutoRules,
    text: TextSize,
    machine: Machine,
    *,
    has_budget: bool,
    preset: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the settings for a run. The regularization suits any sizes that `preset` sets."""
    tasks = task_classes(options.task).values()
    decodes = any(task.decodes_batches for task in tasks)
    fitted: dict[str, Any] = {}
    if has_budget or not rules.fits_training:
        budget = _budget_of(options, decodes)
    else:
        fitted["max_epoch"] = default_epochs(text.tokens)
        budget = Budget(fitted["max_epoch"], math.inf, math.inf)

    distinct = distinct_tokens(text.tokens, budget, machine)
    fitted["embed_dim"] = model_width(distinct, max_width=768 if machine.is_gpu else 256)
    fitted["layers"] = max(4, fitted["embed_dim"] // 64)
    has_subwords = options.tokenizer_name in ("bpe", "unigram")
    if has_subwords:
        fitted["vocab_size"] = vocab_size(distinct, text.alphabet, rules)
    if not rules.fits_training:
        return fitted

    sizes = fitted | dict(preset)
    pace = Pace.of(sizes["embed_dim"], sizes["layers"], machine)
    fitted["batch_tokens"] = batch_tokens(text.tokens, distinct, budget, pace, rules)
    has_real_pairs = text.paired_bytes and any(task.data.parallel for task in tasks)
    if has_real_pairs:
        fitted["batch_tokens"] = batch_for_pairs(fitted["batch_tokens"], text.pair_tokens)
    batch = preset.get("batch_tokens", fitted["batch_tokens"])
    if "batch_size" in preset:
        batch = preset["batch_size"] * preset.get("bptt_len", TrainOptions.bptt_len)

    trained = training_tokens(text.tokens, budget, pace, batch)
    passes = trained / text.tokens
    if has_real_pairs and (decodes or options.synthetic):
        # Real pairs teach most, so they are repeated, and are what the model would memorize.
        # Beside decoded rows, which are twice their text, they take half of their share.
        pair_bytes = text.paired_bytes / 2 if decodes else text.paired_bytes
        passes_if_alone = passes * text.bytes / pair_bytes
        fitted |= synthetic_shares(passes_if_alone)
        passes = max(passes, passes_if_alone * (1 - fitted["synthetic_share"]))

    if has_real_pairs and not decodes and options.translate_share:
        fitted["decoded_rows"] = decoded_rows(trained)
    fitted |= regularization(passes, trained / batch, rules)
    # Synthetic data changes a run's speed as it goes, and a new dropout would be compiled anew.
    keeps_pace = not (decodes or options.synthetic or options.compile)
    if options.max_minutes and keeps_pace and fitted["dropout"]:
        fitted["expected_passes"] = round(passes, 1)
        # It is paid for with passes, so the budget must be one of time.
        has_time = passes >= RDROP_PASSES * _RDROP_COST
        if rules.rdrop_weight and text.paired_bytes >= _RDROP_BYTES and has_time:
            fitted["rdrop_weight"] = rules.rdrop_weight
    if not has_real_pairs:
        del fitted["substitution_share"]
    if not has_subwords:
        del fitted["subword_dropout"]
    if options.optimizer != "muon":  # the decay is fitted to Muon's learning rate
        del fitted["weight_decay"]
    return fitted


def has_budget(values: Mapping[str, Any]) -> bool:
    return any(name in values for name in BUDGETS)


def _budget_of(options: TrainOptions, decodes: bool) -> Budget:
    updates = options.max_update or math.inf
    minutes = options.max_minutes or math.inf
    if decodes:
        updates /= _UPDATES_PER_DECODED_UPDATE
        minutes /= _MINUTES_PER_DECODED_MINUTE
    return Budget(options.max_epoch or math.inf, updates, minutes)


@dataclass(frozen=True)
class Pace:
    """How fast a model trains on a device."""

    tokens_per_minute: float
    host_minutes: float  # the least that an update takes on a GPU, however small; 0 on a CPU

    @classmethod
    def of(cls, width: int, layers: int, machine: Machine) -> "Pace":
        speed = _CPU_TOKENS_PER_MINUTE * machine.speedup
        # The work grows with the square of the width, but wider products run more efficiently.
        speed *= (128 / width) ** 1.5 * 4 / layers
        return cls(speed, _HOST_MINUTES * layers / 4 if machine.is_gpu else 0)


def default_epochs(tokens: float) -> int:
    """Ten epochs at 2M tokens, doubling for a quarter of the text, from 1 to 40."""
    return round(_clamp(10 * (2e6 / tokens) ** 0.5, 1, 40))


def distinct_tokens(tokens: float, budget: Budget, machine: Machine) -> float:
    """Return how much of the text the budget lets the smallest model see about four times."""
    by_time = Pace.of(128, 4, machine).tokens_per_minute * budget.minutes / 4
    # With a budget in updates, the batch can grow as well.
    by_updates = 4096 * budget.updates
    return min(tokens, by_time, by_updates)


def model_width(distinct: float, max_width: int) -> int:
    """128 at 2M distinct tokens, doubling for 16 times the text, in steps of 64."""
    width = 128 * (distinct / 2e6) ** 0.25
    return 64 * round(_clamp(width, 128, max_width) / 64)


def vocab_size(distinct: float, alphabet: int, rules: AutoRules) -> int:
    """The task's rule, from 1,000 to 32,000 types in steps of 100."""
    types = rules.types * (distinct / 1e5) ** rules.type_growth
    types = min(types, distinct / rules.tokens_per_type)
    size = 100 * round(_clamp(types, 1000, 32_000) / 100)
    # Without room for the bytes, its characters and some words, Chinese would be spelt in bytes.
    return max(size, round(300 + 1.5 * alphabet))


def batch_tokens(
    tokens: float, distinct: float, budget: Budget, pace: Pace, rules: AutoRules
) -> int:
    """1,024 for a run of 10M tokens, doubling for four times as many, up to 32,768."""
    trained = min(tokens * budget.epochs, pace.tokens_per_minute * budget.minutes)
    useful = min(trained, 10 * distinct)  # further passes do not earn a larger batch
    size = 1024 * (useful / 1e7) ** 0.5
    # A GPU idles if an update is over before the host has launched it. So updates grow to fill
    # that time, as long as the run keeps 10,000 of them.
    size = max(size, min(pace.tokens_per_minute * pace.host_minutes, useful / 10_000))

    is_long = min(tokens, trained, 1024 * budget.updates) >= rules.large_batch_from
    smallest = 2048 if is_long else 1024
    power: int = 2 ** round(math.log2(_clamp(size, smallest, _LARGEST_BATCH)))
    return power


def batch_for_pairs(batch: int, pair_tokens: float) -> int:
    """Double a batch until it holds four pairs of the mean length, which contrasting them needs."""
    while batch < min(4 * pair_tokens, _LARGEST_BATCH):
        batch *= 2
    return batch


def training_tokens(tokens: float, budget: Budget, pace: Pace, batch: int) -> float:
    """Return how many tokens a run trains on. One without a limit counts as 1,000 passes."""
    updates = budget.updates
    if pace.host_minutes:
        updates = min(updates, budget.minutes / pace.host_minutes)
    by_epochs = tokens * min(budget.epochs, 1000)
    return min(by_epochs, pace.tokens_per_minute * budget.minutes, updates * batch)


def decoded_rows(trained: float) -> int:
    """200 for each 10M training tokens, up to 1,000: a long run can afford to choose with care."""
    return 200 * int(_clamp(trained / 1e7, 1, 5))


def synthetic_shares(passes_if_alone: float) -> dict[str, float]:
    """Give synthetic data what is left once each real pair is seen about 25 times: 30% to 70%.

    `passes_if_alone` is how often the budget would show the real pairs without other data.
    """
    share = round(_clamp(1 - 25 / passes_if_alone, 0.3, 0.7), 1)
    # Below the largest share, the pairs have more to teach, so the run ends on them alone.
    return {"synthetic_share": share, "finetune_share": 0.3 if share < 0.7 else 0.0}


def repetition(passes: float) -> float:
    """0 up to three passes; then it grows with their logarithm, to 1 at 30 and 1.5 at about 100."""
    return _clamp(math.log10(passes / 3), 0, 1.5)


def regularization(passes: float, updates: float, rules: AutoRules) -> dict[str, Any]:
    """At 30 passes, dropout is 0.22, and weight decay forgets in a seventh of the run.

    At Muon's rate of 0.01, a decay of 700 / updates takes 1 / (0.01 * decay) updates to do so.
    """
    strength = repetition(passes)
    return {
        "dropout": round(0.22 * strength, 2),
        "subword_dropout": round(rules.subword_dropout * strength, 2),
        "substitution_share": round(rules.substitution_share * strength, 2),
        "weight_decay": round(_clamp(700 * strength / updates, 0.01, 0.5), 2),
        "spread_masks": rules.spread_masks and strength == 0,
    }


def _clamp(value: float, least: float, most: float) -> float:
    return min(most, max(least, value))
