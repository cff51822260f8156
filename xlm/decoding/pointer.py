"""Decoding along a draft: a pointer that walks over the source's words and offers their tokens.

The pointer is an HMM. For each hypothesis it holds the probability of being after each word, or
inside one of a word's translations, and how much of each word is covered. A token that the draft
does not expect leaves it where it was, so the network is free to add and to inflect.

Shapes are [rows, hypotheses, …], with `words` for the draft's words and `slots` for the tokens of
all their choices, one after the other.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.nn.ops import to_device

# The two distributions are joined by a power mean. At 1 it would be a mixture, which lets either
# write anything, and at 0 a product, which lets either forbid anything.
_POWER = 0.5
_LEAST_SKIP = 0.05  # the probability of passing over a word that still has to be translated
_RETURN = 0.1  # the weight of going back to such a word,
_RETURN_DECAY = 0.7  # which shrinks by this for each word between
_SUREST_SWAP = 0.9  # Keeps a swap's odds, which add to that weight, finite.
_FINISH = 0.9  # the probability of going on with a translation, and not ending it in another way
_UNEXPECTED = 0.001  # the probability of any one token, if the draft has nothing to do with it
_UNEXPECTED_COST = 0.25  # of such a token, as a share of the coverage penalty
# Each of them in a row adds this to the log-odds of the draft's weight. That ends a loop, and a
# sentence that the network recites from its training pairs.
_STRAY_TRUST = 0.5
# Above this coverage penalty, the odds of leaving a word out fall, by e for each further 1.5.
_FULL_PENALTY = 2.0
_PENALTY_SCALE = 1.5
_TINY = 1e-30


class Choice(NamedTuple):
    """One translation of a word."""

    ids: Sequence[int]
    probability: float
    opens: bool  # whether this is its form at the very start, and not elsewhere


class DraftWord(NamedTuple):
    choices: Sequence[Choice]
    need: float  # the probability that it is translated at all
    swap: float  # the probability that it is translated after the next word
    trust: float  # is added to the log-odds of the draft's weight


Draft = Sequence[DraftWord]


@dataclass
class _Lattice:
    """A batch's drafts as tensors, each [rows, 1, …]. Padding has no probability."""

    need: Tensor  # [words]
    swap: Tensor  # [words]
    trust: Tensor  # [words]
    end_trust: Tensor  # [1]: for <eos>; the least of the words', which is the whole sentence's
    types: Tensor  # [types]: the distinct tokens, <eos> first
    token: Tensor  # [slots]
    type: Tensor  # [slots]: the token's place in `types`
    word: Tensor  # [slots]
    share: Tensor  # [slots]: of its choice's tokens
    goes_on: Tensor  # [slots]: the probability of going on to the next slot
    opening: Tensor  # [slots]: for a choice's first token, its probability at the very start,
    starting: Tensor  # [slots]: and elsewhere

    @classmethod
    def of(cls, drafts: Sequence[Draft], eos_id: int, device: torch.device) -> "_Lattice":
        rows = [_columns(draft, eos_id) for draft in drafts]
        tensors = {}
        for name in rows[0]:
            width = max(1, *(len(row[name]) for row in rows))
            padded = [row[name] + [0] * (width - len(row[name])) for row in rows]
            is_index = name in ("types", "token", "type", "word")
            tensor = torch.tensor(padded, dtype=torch.long if is_index else torch.float32)
            tensors[name] = to_device(tensor[:, None], device)
        return cls(**tensors)

    def select(self, rows: Tensor) -> "_Lattice":
        return _Lattice(**{field.name: getattr(self, field.name)[rows] for field in fields(self)})


def _columns(draft: Draft, eos_id: int) -> dict[str, list[float]]:
    columns: dict[str, list[float]] = {field.name: [] for field in fields(_Lattice)}
    types = {eos_id: 0}
    for position, word in enumerate(draft):
        columns["need"].append(word.need)
        columns["swap"].append(word.swap)
        columns["trust"].append(word.trust)
        for ids, probability, opens in word.choices:
            later = [0.0] * (len(ids) - 1)
            columns["token"] += ids
            columns["type"] += [types.setdefault(token, len(types)) for token in ids]
            columns["word"] += [position] * len(ids)
            columns["share"] += [1 / len(ids)] * len(ids)
            columns["goes_on"] += [_FINISH] * len(later) + [0.0]
            columns["opening"] += [probability if opens else 0.0, *later]
            columns["starting"] += [0.0 if opens else probability, *later]
    columns["types"] = list(types)
    columns["end_trust"] = [min(columns["trust"], default=0.0)]
    return columns


class Pointer:
    def __init__(
        self,
        drafts: Sequence[Draft],
        weight: float,
        coverage_penalty: float,
        eos_id: int,
        device: torch.device,
    ) -> None:
        """`weight` is the draft's against the network's, from 0 to 1."""
        self._lattice = _Lattice.of(drafts, eos_id, device)
        leaving_out = math.exp(min(0, _FULL_PENALTY - coverage_penalty) / _PENALTY_SCALE)
        need = self._lattice.need
        self._lattice.need = need / (need + leaving_out * (1 - need))
        weight = min(max(weight, 1e-6), 1 - 1e-6)
        self._log_odds = math.log(weight / (1 - weight))
        self._coverage_penalty = coverage_penalty
        self._is_first_step = True

        words = self._lattice.need.size(-1)
        self._covered = torch.zeros_like(self._lattice.need)  # [words]
        self._inside = torch.zeros_like(self._lattice.share)  # [slots]: that this one comes next
        # [words + 1]: that it is before this word, or at the end
        self._before = F.pad(self._covered, (1, 0), value=1.0)
        self._strayed = torch.zeros_like(self._lattice.end_trust)  # [1]: unexpected tokens in a row
        self._slots = self._inside  # [slots]: what `mix` has offered
        self._offered = torch.zeros_like(self._lattice.types, dtype=torch.float32)  # [types]

        positions = torch.arange(words + 1, device=device)
        between = positions[:, None] - positions[None, :-1] - 1  # [words + 1, words]
        self._returns = torch.where(between >= 0, _RETURN_DECAY ** between.clamp(min=0), 0.0)

    def mix(self, log_probs: Tensor) -> None:
        """Turn the network's `log_probs` [vocabulary] into scores with the draft's, in place."""
        lattice = self._lattice
        types = self._expanded(lattice.types)
        word = self._expanded(lattice.word)
        uncovered = lattice.need * (1 - self._covered).clamp(min=0)  # [words]
        next_word, ending = self._next_word(uncovered)
        starts = lattice.opening if self._is_first_step else lattice.starting
        self._slots = self._inside + next_word.gather(2, word) * starts
        offered = self._by_type(self._slots)
        offered[..., 0] = ending
        self._offered = offered

        trust = (self._slots * lattice.trust.gather(2, lattice.word)).sum(-1, keepdim=True)
        trust += ending[..., None] * lattice.end_trust
        log_odds = self._log_odds + trust + _STRAY_TRUST * self._strayed
        # With w as the weight, ((1 - w) p^r + w q^r)^(1/r) is p times two factors. The second is 1
        # for all but the draft's few tokens.
        log_ratio = offered.log() - log_probs.gather(2, types).clamp(min=math.log(_TINY))
        gains = F.softplus(log_odds + _POWER * log_ratio) / _POWER
        gains -= self._coverage_penalty * self._left_behind(uncovered, word)
        # Every token pays for being unexpected, and the draft's own get that back.
        expected = offered / (offered + _UNEXPECTED)
        expected[..., 0] = 1
        gains += _UNEXPECTED_COST * self._coverage_penalty * expected
        log_probs += F.logsigmoid(-log_odds) / _POWER - _UNEXPECTED_COST * self._coverage_penalty
        log_probs.scatter_add_(2, types, gains.to(log_probs.dtype))

    def _next_word(self, uncovered: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probabilities of beginning each word [words], and that of ending.

        The pointer walks to the right, and stops at a word as far as that is uncovered.
        """
        swap = self._lattice.swap
        stops = uncovered * (1 - _LEAST_SKIP) * (1 - swap)
        passing = F.pad(torch.log1p(-stops).cumsum(-1), (1, 0))  # [words + 1], from the start
        reached = ((self._before + _TINY).log() - passing).logcumsumexp(-1).add(passing).exp()
        swap_odds = swap / (1 - _SUREST_SWAP * swap)
        returns = (self._before @ self._returns) * uncovered * (_RETURN + swap_odds)
        next_word = reached[..., :-1] * stops + returns
        ending = reached[..., -1]
        scale = self._before.sum(-1) / (next_word.sum(-1) + ending + _TINY)
        return next_word * scale[..., None], ending * scale

    def _left_behind(self, uncovered: Tensor, word: Tensor) -> Tensor:
        """Return how many more uncovered words each token would leave behind it: [types].

        Going back for one earns its penalty back, so in the end only those left out are charged.
        """
        waiting = uncovered * (1 - self._lattice.swap)
        behind = F.pad(waiting.cumsum(-1), (1, 0))  # [words + 1]
        behind_slots = behind.gather(2, word)
        now = (self._before * behind).sum(-1, keepdim=True)
        now += (self._inside * behind_slots).sum(-1, keepdim=True)
        more = self._by_type(self._slots * (behind_slots - now)) / (self._offered + _UNEXPECTED)
        more[..., :1] = uncovered.sum(-1, keepdim=True) - now
        return more

    def _expanded(self, values: Tensor) -> Tensor:
        return values.expand(-1, self._covered.size(1), -1)

    def _by_type(self, slots: Tensor) -> Tensor:
        sums = slots.new_zeros(*slots.shape[:2], self._lattice.types.size(-1))
        return sums.scatter_add_(2, self._expanded(self._lattice.type), slots)

    def probabilities(self, tokens: Tensor) -> Tensor:
        """Return the probability that the draft has just given to each of `tokens` [n]."""
        is_type = tokens[..., None] == self._lattice.types[:, :, None]  # [n, types]
        return (is_type * self._offered[:, :, None]).sum(-1)

    def keep(self, rows: Tensor) -> None:
        self._lattice = self._lattice.select(rows)
        self._covered = self._covered[rows]
        self._inside = self._inside[rows]
        self._before = self._before[rows]
        self._strayed = self._strayed[rows]
        self._slots = self._slots[rows]

    def advance(self, tokens: Tensor, parents: Tensor | None) -> None:
        """Update the probabilities by Bayes' rule, now that `parents` have written `tokens`."""

        def inherited(state: Tensor) -> Tensor:
            return state if parents is None else state.take_along_dim(parents[:, :, None], 1)

        lattice = self._lattice
        written = inherited(self._slots) * (lattice.token == tokens[:, :, None])  # [slots]
        total = written.sum(-1, keepdim=True) + _UNEXPECTED
        written = written / total
        unexpected = _UNEXPECTED / total
        word = lattice.word.expand_as(written)

        self._covered = inherited(self._covered).scatter_add(2, word, written * lattice.share)
        going_on = written * lattice.goes_on
        leaving = written - going_on + inherited(self._inside) * unexpected
        self._before = (inherited(self._before) * unexpected).scatter_add(2, word + 1, leaving)
        self._inside = F.pad(going_on[..., :-1], (1, 0))
        self._strayed = (inherited(self._strayed) + 1) * unexpected
        self._is_first_step = False
