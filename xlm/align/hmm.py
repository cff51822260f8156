"""Word links from an HMM alignment model (Vogel et al., 1996) whose emissions are similarities.

A small encoder cannot tell two occurrences of a word apart, but neighbours mostly align with
neighbours. The constants were fitted to eflomal's links on held-out English-French pairs.

The model goes through one sentence word by word. Its state is the position in the other sentence
that was linked last: state 0 is before the first word, and state j + 1 is at word j. Each word
either jumps to a position and links to it, or stays unlinked and leaves the state as it was.
"""

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

# A cosine that is higher by this much makes a link e times as likely.
_TEMPERATURE = 0.05
# The cosine, relative to the pair's mean, at which a link is as likely as none.
_UNLINKED_COSINE = -0.1
# A jump's weight is multiplied by this for each word that it lands away from the next one.
_JUMP_DECAY = 0.5
# Every jump gets this weight on top, so that a word can still move across the whole sentence.
_JUMP_FLOOR = 0.005


def link_probabilities(cosines: Matrix) -> Matrix:
    """Return the geometric mean of each link's posterior in the two directions.

    Both `cosines` and the result are [source words, target words].
    """
    odds = np.exp((cosines - cosines.mean() - _UNLINKED_COSINE) / _TEMPERATURE)
    source_to_target = posteriors(odds)
    target_to_source = posteriors(odds.T).T
    probabilities: Matrix = np.sqrt(source_to_target * target_to_source)
    return probabilities


def jump_probabilities(positions: int) -> Matrix:
    """Return the probability of jumping from each state to each position: [states, positions]."""
    origins = np.arange(-1, positions)
    distances = np.arange(positions) - origins[:, None]
    weights: Matrix = _JUMP_DECAY ** np.abs(distances - 1) + _JUMP_FLOOR
    weights /= weights.sum(1, keepdims=True)
    return weights


def posteriors(odds: Matrix) -> Matrix:
    """Run forward-backward. `odds` [words, positions] are each link's against no link."""
    words, positions = odds.shape
    jumps = jump_probabilities(positions)

    # The forward pass gives the probabilities of links and states, given the words up to each.
    linked = np.zeros_like(odds)
    forward = np.zeros((words, 1 + positions))
    state = np.zeros(1 + positions)
    state[0] = 1
    for word in range(words):
        linked[word] = (state @ jumps) * odds[word]
        # A state is reached by a link to it, or kept by an unlinked word, whose odds are 1.
        state[1:] += linked[word]
        # Rescaling at each word keeps a long sentence from overflowing.
        total = state.sum()
        state /= total
        linked[word] /= total
        forward[word] = state

    # The backward pass weighs each link by how well the later words follow from its state.
    backward = np.ones(1 + positions)
    for word in reversed(range(words)):
        linked[word] *= backward[1:] / (forward[word] @ backward)
        backward += jumps @ (odds[word] * backward[1:])
        backward /= backward.sum()
    return linked
