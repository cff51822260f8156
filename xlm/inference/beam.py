"""Beam search. Each prompt ends on its own and leaves the batch, so batching changes nothing."""

import math
from collections.abc import Sequence

import torch

from xlm.inference.decoder import Decoder, Hypothesis, Prompt, Search
from xlm.nn.transformer import Transformer


class _Beam:
    """One prompt's open and finished hypotheses."""

    def __init__(self, prompt: Prompt, search: Search) -> None:
        self._max_new, self._search = prompt.max_new, search
        self.open = [Hypothesis([], 0.0)]
        self._finished: list[tuple[float, Hypothesis]] = []

    def extend(self, options: list[list[tuple[float, int]]], may_end: bool) -> list[int]:
        """Take each hypothesis's best (log-probability, token)s; return the new ones' parents."""
        width, length = self._search.beam, len(self.open[0].ids) + 1
        candidates = [
            (self.open[parent].log_probability + log_prob, parent, token)
            for parent, best in enumerate(options)
            for log_prob, token in best
            if log_prob > -math.inf
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        extended: list[Hypothesis] = []
        parents = []
        for rank, (total, parent, token) in enumerate(candidates):
            ids = self.open[parent].ids
            if token == self._search.eos_id and may_end:
                if rank < width:
                    self._finish(Hypothesis(ids, total), length)
            elif len(extended) < width:
                extended.append(Hypothesis([*ids, token], total))
                parents.append(parent)
        if self._is_settled(extended, length):
            extended = []
        elif length == self._max_new:
            for hypothesis in extended:
                self._finish(hypothesis, length)
            extended = []
        self.open = extended
        return parents if extended else []

    def _rank(self, hypothesis: Hypothesis, length: int) -> float:
        return float(hypothesis.log_probability / length**self._search.length_penalty)

    def _finish(self, hypothesis: Hypothesis, length: int) -> None:
        self._finished.append((self._rank(hypothesis, length), hypothesis))
        self._finished.sort(key=lambda entry: -entry[0])

    def _is_settled(self, extended: list[Hypothesis], length: int) -> bool:
        """A beam's worth has finished, and no open hypothesis ranks above the best of them."""
        if len(self._finished) < self._search.beam or not extended:
            return not extended
        return self._rank(extended[0], length) <= self._finished[self._search.samples - 1][0]

    def best(self) -> list[Hypothesis]:
        found = [hypothesis for _, hypothesis in self._finished]
        # A tiny vocabulary or length limit can leave fewer than were asked for.
        return (found + found[-1:] * self._search.samples)[: self._search.samples]


def beam_search(
    transformer: Transformer, prompts: Sequence[Prompt], search: Search
) -> list[list[Hypothesis]]:
    decoder = Decoder(transformer, prompts, search)
    beams = [_Beam(prompt, search) for prompt in prompts]
    while True:
        log_probs = decoder.log_probs()
        # One more than the width, since one of them may be <eos>.
        values, ids = log_probs.topk(min(search.beam + 1, log_probs.size(-1)))
        options = [
            list(zip(row_values, row_ids, strict=True))
            for row_values, row_ids in zip(values.tolist(), ids.tolist(), strict=True)
        ]
        rows: list[int] = []
        first = 0
        for beam in beams:
            if count := len(beam.open):
                parents = beam.extend(options[first : first + count], decoder.may_end)
                rows += [first + parent for parent in parents]
                first += count
        if not rows:
            return [beam.best() for beam in beams]
        tokens = [hypothesis.ids[-1] for beam in beams for hypothesis in beam.open]
        decoder.advance(*torch.tensor([tokens, rows], device=transformer.device))
