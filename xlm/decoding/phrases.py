"""Beam search for an output that has each of some phrases, and no other of their kind.

The beam is shared among hypotheses by how far they have got with the phrases, so that those that
comply are not crowded out by likelier ones (Post and Vilar, 2018).
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from xlm.decoding.prompts import Prompt
from xlm.decoding.search import Decoder, Hypothesis, Search, within_positions
from xlm.nn.transformer import Transformer

_HYPOTHESES_PER_LEVEL = 3
_FREE_TOKENS = 4  # of a hypothesis's likeliest next tokens are tried, beside those that it owes


@dataclasses.dataclass(frozen=True)
class Phrases:
    spellings: Mapping[str, Sequence[list[int]]]  # by the phrase: some ways to write it
    found_in: Callable[[Sequence[int]], set[str]]  # an output's phrases, be they wanted or not

    def are_met_by(self, output: Sequence[int]) -> bool:
        return self.found_in(output) == self.spellings.keys()

    @property
    def longest(self) -> int:
        return max(map(len, itertools.chain(*self.spellings.values())), default=0)


class _Open(NamedTuple):
    hypothesis: Hypothesis
    parent: int
    level: int  # `Phrases.longest` for each phrase that it has, and 1 for each token of a begun one
    owed: list[int]  # the tokens that would begin or go on with a phrase that it lacks


def with_phrases(
    outputs: Sequence[Hypothesis],
    transformer: Transformer,
    prompt: Prompt,
    search: Search,
    phrases: Phrases,
) -> list[Hypothesis]:
    """Keep those `outputs` of an ordinary search that comply, and search again for the rest."""
    kept = [output for output in outputs if phrases.are_met_by(output.ids)]
    if len(kept) == len(outputs):
        return kept
    kept_ids = [output.ids for output in kept]
    found = _search(transformer, prompt, search, phrases)
    new = [output for output in found if output.ids not in kept_ids]
    # A tiny vocabulary or length limit can leave fewer than were asked for.
    return list(itertools.islice(itertools.cycle(kept + new), len(outputs)))


def _search(
    transformer: Transformer, prompt: Prompt, search: Search, phrases: Phrases
) -> list[Hypothesis]:
    """Return outputs, the best first. One lacks a phrase only if it has run out of room."""
    prompt = within_positions(prompt, [transformer, *search.ensemble])
    levels = 1 + len(phrases.spellings) * phrases.longest
    size = max(search.beam, search.samples, _HYPOTHESES_PER_LEVEL * levels)
    decoder = Decoder(transformer, [prompt], dataclasses.replace(search, beam=size))

    def score(hypothesis: Hypothesis) -> float:
        length = len(hypothesis.ids) + 1
        return float(hypothesis.log_probability / length**search.length_penalty)

    beam = [_opened(Hypothesis([], 0.0), 0, set(), phrases)]
    finished: list[Hypothesis] = []
    while True:
        log_probs = decoder.log_probs()[0].cpu()  # [hypotheses, vocabulary]
        for row, (hypothesis, _, _, owed) in enumerate(beam):
            total = hypothesis.log_probability + float(log_probs[row, search.eos_id])
            if not owed and total > -math.inf:
                finished.append(Hypothesis(hypothesis.ids, total))
        finished.sort(key=score, reverse=True)

        log_probs[:, search.eos_id] = -math.inf
        extended = _shared_by_level(list(_extensions(beam, log_probs, phrases)), size)
        beam = extended or beam
        if len(finished) >= search.samples:
            best_open = max(score(each.hypothesis) for each in beam)
            if best_open <= score(finished[search.samples - 1]):
                return finished
        if not extended or decoder.steps + 1 >= prompt.max_new:
            beam.sort(key=lambda each: (each.level, score(each.hypothesis)), reverse=True)
            return finished or [each.hypothesis for each in beam if each.level == beam[0].level]

        padding = [0] * (size - len(beam))
        tokens = [each.hypothesis.ids[-1] for each in beam] + padding
        parents = [each.parent for each in beam] + padding
        decoder.advance(decoder.indices([tokens]), decoder.indices([parents]))


def _extensions(beam: Sequence[_Open], log_probs: Tensor, phrases: Phrases) -> Iterator[_Open]:
    likeliest = log_probs.topk(min(_FREE_TOKENS, log_probs.size(1))).indices.tolist()
    for row, parent in enumerate(beam):
        for token in dict.fromkeys(likeliest[row] + parent.owed):
            ids = [*parent.hypothesis.ids, token]
            total = parent.hypothesis.log_probability + float(log_probs[row, token])
            found = phrases.found_in(ids)
            if total > -math.inf and found <= phrases.spellings.keys():
                yield _opened(Hypothesis(ids, total), row, found, phrases)


def _opened(hypothesis: Hypothesis, parent: int, found: set[str], phrases: Phrases) -> _Open:
    owed = []
    most_begun = 0
    for phrase, spellings in phrases.spellings.items():
        if phrase not in found:
            for spelling in spellings:
                begun = _begun(hypothesis.ids, spelling)
                owed.append(spelling[begun])
                most_begun = max(most_begun, begun)
    return _Open(hypothesis, parent, len(found) * phrases.longest + most_begun, owed)


def _begun(output: list[int], spelling: list[int]) -> int:
    """Return how many of a phrase's first tokens the output ends in, short of all."""
    for count in range(len(spelling) - 1, 0, -1):
        if output[-count:] == spelling[:count]:
            return count
    return 0


def _shared_by_level(candidates: list[_Open], size: int) -> list[_Open]:
    """Take each level's best, the highest level first; then each level's second, and so on."""
    candidates.sort(key=lambda each: -each.hypothesis.log_probability)
    taken: Counter[int] = Counter()
    ranked = []
    for candidate in candidates:
        ranked.append(((taken[candidate.level], -candidate.level), candidate))
        taken[candidate.level] += 1
    ranked.sort(key=lambda entry: entry[0])
    return [candidate for _, candidate in ranked[:size]]
