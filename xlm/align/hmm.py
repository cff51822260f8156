"""Word links from an HMM alignment model (Vogel et al., 1996) whose emissions are similarities.

A small encoder cannot tell two occurrences of a word apart, but neighbours mostly align with
neighbours. The constants were fitted to eflomal's links on held-out English-French pairs.
"""

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

_TEMPERATURE = 0.05
_UNLINKED = -0.1  # the cosine, above the pair's mean, at which no link is as likely as one
_JUMP_DECAY, _ANY_JUMP = 0.5, 0.005  # a jump's weight: for each word off the next one, and at least


def link_probabilities(cosines: Matrix) -> Matrix:
    """Return the geometric mean of each link's posterior in the two directions."""
    odds = np.exp((cosines - cosines.mean() - _UNLINKED) / _TEMPERATURE)
    found: Matrix = np.sqrt(posteriors(odds) * posteriors(odds.T).T)
    return found


def jump_probabilities(states: int) -> Matrix:
    """Return [1 + states, states]: from before the first word, and from each word."""
    jumps = np.arange(states) - np.arange(-1, states)[:, None]
    weights: Matrix = _JUMP_DECAY ** np.abs(jumps - 1) + _ANY_JUMP
    weights /= weights.sum(1, keepdims=True)
    return weights


def posteriors(odds: Matrix) -> Matrix:
    """Run forward-backward. `odds` [words, other words] are each link's against no link.

    An unlinked word leaves the position where it was, so the state is the last linked position.
    """
    jumps = jump_probabilities(odds.shape[1])
    state, states, linked = np.eye(1, len(jumps))[0], [], np.zeros_like(odds)
    for word, row in enumerate(odds):
        linked[word] = (state @ jumps) * row
        state = state + np.append(0, linked[word])
        linked[word] /= (total := state.sum())
        states.append(state := state / total)
    future = np.ones(len(jumps))
    for word in reversed(range(len(odds))):
        linked[word] *= future[1:] / (states[word] @ future)
        future = future + jumps @ (odds[word] * future[1:])
        future /= future.sum()
    return linked
