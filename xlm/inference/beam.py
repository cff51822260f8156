"""Beam search. Each prompt ends on its own and leaves the batch, so batching changes nothing."""

import math
from collections.abc import Sequence

import torch

from xlm.inference.decoder import Decoder, Hypothesis, Prompt, Search, best_tokens
from xlm.nn.transformer import Transformer


class _Beam:
    """One prompt's open and finished hypotheses."""

    def __init__(self, prompt: Prompt, search: Search) -> None:
        self._max_new, self._search = prompt.max_new, search
        self.open = [Hypothesis([], 0.0)]
        self._finished: list[tuple[float, Hypothesis]] = []

    def extend(
        self, log_probs: list[list[float]], tokens: list[list[int]], *, may_end: bool
    ) -> list[int]:
        """Take each hypothesis's best next tokens; return the new hypotheses' parents."""
        width, length = self._search.beam, len(self.open[0].ids) + 1
        candidates = [
            (hypothesis.log_probability + log_prob, parent, token)
            for parent, hypothesis in enumerate(self.open)
            for log_prob, token in zip(log_probs[parent], tokens[parent], strict=True)
            if log_prob > -math.inf
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        extended: list[Hypothesis] = []
        parents = []
        for rank, (total, parent, token) in enumerate(candidates):
            if len(extended) == width:
                break
            ids = self.open[parent].ids
            if token == self._search.eos_id and may_end:
                if rank < width:
                    self._finish(Hypothesis(ids, total), length)
            else:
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
    active = beams = [_Beam(prompt, search) for prompt in prompts]
    while True:
        # One more than the width, since one of them may be <eos>.
        values, ids = best_tokens(decoder.log_probs(), search.beam + 1)
        rows, tokens, parents = [], [], []
        for row, (beam, *best) in enumerate(
            zip(active, values.tolist(), ids.tolist(), strict=True)
        ):
            if chosen := beam.extend(*best, may_end=decoder.may_end):
                idle = [0] * (search.beam - len(chosen))  # a tiny vocabulary may not fill a beam
                rows.append(row)
                tokens.append([hypothesis.ids[-1] for hypothesis in beam.open] + idle)
                parents.append(chosen + idle)
        if not rows:
            return [beam.best() for beam in beams]
        active = [active[row] for row in rows]
        decoder.keep(rows)
        decoder.advance(*torch.tensor([tokens, parents], device=transformer.device))
