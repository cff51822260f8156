"""--preset auto: a run's settings, from the size of its text, its budget and its device.

The rules count and never time, so a command gives the same settings on every machine of a kind.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from xlm.config import TrainOptions, flag
from xlm.config.resolve import laid_over
from xlm.config.train import BUDGETS
from xlm.data.cache import Cache
from xlm.data.formats import Source
from xlm.data.reader import read_source
from xlm.data.sources import SYNTHETIC
from xlm.nn.device import pick_device
from xlm.registry import AUTO_TASKS, task_classes
from xlm.training.loader import find_data

_SHAPE = {"architecture", "embed_dim", "hidden_dim", "layers", "heads"}
_BYTES_PER_TOKEN = 3.5
_MOST_BYTES = 2e9  # no rule changes beyond this, so counting stops
_TOKENS_PER_MINUTE = 600_000  # at width 128 on two CPU cores
_GPU_SPEEDUP = 1.25e-12  # over that, for each FLOP/s of a card's peak: a tenth of it is reached
_USUAL_CARD = 24e12  # FLOP/s, if its peak is not known
_HOST_MINUTES = 0.007 / 60  # of Python, for an update of four layers
_LEAST_UPDATES = 10_000  # updates are enlarged for a GPU only while a run keeps so many
# How much less text a budget covers if the model writes each line's source: a row is twice as long
# as its line, and decoding takes about as long as training.
_DECODING = {"max_update": 2, "max_minutes": 4}
_REAL_PASSES = 25  # over the real pairs, before synthetic ones get more than the least share
_TARGET_POSITION = 512  # twice the longest source


def rules(
    size: float, budget: Mapping[str, Any], card: float, task: str = "masked", real: float = 0
) -> dict[str, Any]:
    """Return the settings for `size` bytes of text. `budget` has the user's flags.

    `card` is the GPU's peak FLOP/s, or 0 on a CPU.
    `real` is the bytes of the real pairs, if the rest has synthetic sources.
    A causal model has a target at every token and memorises soonest, so it gets smaller tokens.
    A translator finds a word's counterpart soonest if the word is whole, so it gets larger ones.
    """
    tokens, speed = size / _BYTES_PER_TOKEN, _TOKENS_PER_MINUTE * (_GPU_SPEEDUP * card or 1)
    minutes, updates = (budget.get(name) or math.inf for name in ("max_minutes", "max_update"))
    usual: dict[str, Any] = {"max_epoch": round(_within(1, 10 * (2e6 / tokens) ** 0.5, 40))}
    usual = {} if budget.keys() & {*BUDGETS} else usual
    epochs = usual.get("max_epoch") or budget.get("max_epoch") or math.inf

    # Width and vocabulary grow with the distinct tokens that the budget lets the model see.
    distinct = min(tokens, speed * minutes / 4, 4096 * updates)
    width = 64 * round(_within(2, 2 * (distinct / 2e6) ** 0.25, 12 if card else 4))
    layers = max(4, width // 64)
    types = (1400 if task == "causal" else 2600) * (distinct / 1e5) ** 0.35
    if task == "translation":  # the second bound keeps a tiny text's rare words in pieces
        types = min(5800 * (distinct / 1e5) ** 0.25, distinct / 19)
    speed *= (128 / width) ** 1.5 * 4 / layers
    seen, host = min(tokens * epochs, speed * minutes), _HOST_MINUTES * layers / 4
    useful = min(seen, distinct * 10)
    busy = min(speed * host, useful / _LEAST_UPDATES) if card else 0  # as long as the host takes
    # A masked update has fewer targets, so it gains sooner from more tokens.
    least = 11 if task == "masked" and min(tokens, seen, 1024 * updates) >= 2e6 else 10
    batch = 2 ** round(_within(least, math.log2(max(busy, 1024 * (useful / 1e7) ** 0.5)), 15))
    updates = min(updates, minutes / host) if card else updates
    given = budget.get("batch_tokens") or (budget.get("batch_size") or 0) * TrainOptions.bptt_len
    seen = min(seen, updates * (given or batch), 1000 * tokens)

    passes = seen / tokens
    if real:  # they teach most, so they are repeated, and are what the model would memorise
        alone = passes * size / real
        share = round(_within(0.3, 1 - _REAL_PASSES / alone, 0.7), 1)
        usual["finetune_share"] = 0.3 * (share < 0.7)  # while the pairs have more to teach
        usual["synthetic_share"] = share = budget.get("synthetic_share", share)
        passes = max(passes, alone * (1 - share))
    # Regularisation grows with the passes. Weight decay acts over a share of the whole run.
    repetition = _within(0, math.log10(passes / 3), 1.5)
    decay = _within(0.01, repetition * 700 * (given or batch) / seen, 0.5)
    return usual | {
        "embed_dim": width,
        "hidden_dim": 4 * width,
        "layers": layers,
        "heads": width // (32 if width <= 256 else 64),
        "vocab_size": 100 * round(_within(10, types / 100, 320)),
        "batch_tokens": batch,
        "dropout": round(0.22 * repetition, 2),
        "subword_dropout": round(0.18 * repetition * (task == "causal"), 2),
        "weight_decay": round(decay, 2),
        "spread_masks": task == "masked" and not repetition,  # it gains little on repeated text
    }


def _within(least: float, value: float, most: float) -> float:
    return min(most, max(least, value))


def _peak_of(device: torch.device) -> float:
    if device.type != "cuda":
        return _USUAL_CARD * (device.type != "cpu")
    from xlm.nn.device import peak_rate

    return peak_rate(torch.cuda.get_device_name(device)) or _USUAL_CARD


def sized(options: TrainOptions, flags: Mapping[str, Any]) -> tuple[TrainOptions, list[str]]:
    """Return the options with what `flags` leave open filled in, and a line for the header."""
    kinds = dict.fromkeys(AUTO_TASKS[name] for name in options.task.split("+"))
    translates = "translation" in kinds and options.translate_share
    if translates and options.architecture == "llama" and not options.lang_embed:
        position = flags.get("target_position", _TARGET_POSITION)
        options = dataclasses.replace(options, target_position=position)
    if flags.keys() & _SHAPE:
        return options, ["--preset auto: the shape is set, so the other sizes are small's"]
    sources = find_data(options)[0]
    keys = [[source.cache_key, source.role] for source in sources]
    size, paired, alphabet = Cache(options.cache_dir).json("sizes", keys, lambda: _sizes(sources))
    task = "+".join(kinds)
    task = "masked" if task == "translation" and not translates else task
    budget, real = dict(flags), 0.0
    if decodes := any(each.decodes_batches for each in task_classes(options.task).values()):
        budget |= {name: flags[name] / cost for name, cost in _DECODING.items() if name in flags}
    if "translation" in options.task.split("+") and (decodes or options.synthetic):
        real = paired / (1 + decodes)  # their rows are not doubled
    chosen = rules(size, budget, _peak_of(pick_device(options.device)), task, real)
    if "translation" in options.task.split("+"):
        from xlm.training.auto_translation import has_unpaired_direction, shares

        chosen |= shares(sources, decodes) if task == "translation" else {}
        if decodes and has_unpaired_direction(sources):  # fine-tuning would forget it
            chosen["finetune_share"] = 0.0
    # Without room for its characters and some words, Chinese would be spelt in bytes.
    chosen["vocab_size"] = max(chosen["vocab_size"], round(300 + 1.5 * alphabet))
    if options.tokenizer_name not in ("bpe", "unigram"):
        chosen = {k: v for k, v in chosen.items() if k not in ("vocab_size", "subword_dropout")}
    if options.optimizer != "muon":  # the decay is fitted to its rate
        del chosen["weight_decay"]
    chosen = {name: value for name, value in laid_over(chosen, flags).items() if name not in flags}
    pairs = (word for name, value in chosen.items() if value for word in (flag(name), value))
    shown = " ".join(str(word) for word in pairs if word is not True)
    fixed: dict[str, Any] = {"src_maxlen": 256, "tgt_maxlen": 256}  # few types make long rows
    fixed["valid_pairs"] = 200
    if not options.patience and options.schedule != "plateau":  # those count validations
        fixed["valid_share"] = 0.1
    chosen |= {name: value for name, value in fixed.items() if name not in flags}
    amount = f"{'over ' * (size >= _MOST_BYTES)}{size / 1e6:,.2f} MB"
    return dataclasses.replace(options, **chosen), [f"--preset auto, for {amount} of text: {shown}"]


def _sizes(sources: Sequence[Source]) -> list[int]:
    """Return the bytes of all text and of real pairs, and the characters in the first blocks."""
    sizes, alphabet = Counter[bool](), set[str]()
    for source in sources:
        for number, block in enumerate(read_source(source)):
            text = "\n".join(itertools.chain(*block.sides))
            sizes[len(block.sides) > 1 and source.role != SYNTHETIC] += len(text.encode()) + 1
            alphabet.update(() if number else text)
            if sizes.total() >= _MOST_BYTES:
                break
    return [sizes.total(), sizes[True], len(alphabet)]
