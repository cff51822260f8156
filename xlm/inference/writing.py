"""From the user's options to a search, and from any number of prompts to batches."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from tqdm import tqdm

from xlm.config.generate import DEFAULT_TEMPERATURE, GenerateOptions
from xlm.inference.beam import beam_search
from xlm.inference.decoder import Hypothesis, Prompt, Search
from xlm.inference.sampling import sample
from xlm.nn.transformer import Transformer
from xlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

T = TypeVar("T")


def plan_search(options: GenerateOptions, tokenizer: Tokenizer, default_beam: int = 0) -> Search:
    """With a `default_beam`, search unless the options ask for sampling or greedy decoding."""
    undecided = options.temperature is None and not options.asks_for_sampling
    fallback = max(default_beam, options.num_samples) if default_beam and undecided else 0
    return Search(
        eos_id=tokenizer.eos_id,
        banned=[i for i in tokenizer.controls.values() if i != tokenizer.eos_id],
        min_new=options.min_new_tokens,
        samples=options.num_samples,
        repetition_penalty=options.repetition_penalty,
        temperature=DEFAULT_TEMPERATURE if options.temperature is None else options.temperature,
        top_k=options.top_k or 0,
        top_p=options.top_p or 1.0,
        beam=options.beam or fallback,
        length_penalty=options.length_penalty,
    )


def in_batches(
    prompts: Sequence[Prompt], size: int, run: Callable[[list[Prompt]], Sequence[T]]
) -> list[T]:
    """`run` on batches of like lengths, with the results put back in the prompts' order."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
    results: dict[int, T] = {}
    quiet = None if log.isEnabledFor(logging.INFO) else True  # None shows it on a terminal
    with tqdm(total=len(prompts), unit="text", disable=quiet, delay=2, leave=False) as bar:
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            results.update(zip(batch, run([prompts[index] for index in batch]), strict=True))
            bar.update(len(batch))
    return [results[index] for index in range(len(prompts))]


def write(
    transformer: Transformer, prompts: Sequence[Prompt], search: Search, batch_size: int
) -> list[list[Hypothesis]]:
    """`search.samples` hypotheses for each prompt."""
    if limit := transformer.config.positions:  # the last token written needs none
        prompts = [
            dataclasses.replace(p, max_new=min(p.max_new, limit + 1 - len(p.ids))) for p in prompts
        ]
    if search.beam:
        return in_batches(prompts, batch_size, lambda some: beam_search(transformer, some, search))
    count = search.samples
    copies = [dataclasses.replace(p, seed=p.seed + n) for p in prompts for n in range(count)]
    found = in_batches(copies, batch_size, lambda some: sample(transformer, some, search))
    return [found[start : start + count] for start in range(0, len(found), count)]
