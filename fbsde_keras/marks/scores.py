"""Weighted points that stand for independent normal scores.

They are Sobol points with exact means and covariances. Some scores are stretched into the tails,
and some points may be moved to where a payoff lies; the weights undo both.
"""

import numpy as np
from scipy import special
from scipy.stats import qmc

from fbsde_keras.errors import Array

STRETCH = 1.6  # It takes the farthest of the points from four standard deviations to over six.
CENTRES, PASSES = 4, 8


def sample(points: int, stretched: int, aims: Array, seed: int) -> tuple[Array, Array]:
    """[points, scores] and their weights. With `aims` [., scores], half lie around those."""
    count, size = aims.shape
    random = np.random.default_rng(seed)
    if not count:
        return _matched(points, size, stretched, random)
    parts = [_matched(points // 2, size, stretched, random)[0]]
    parts += [aim + _matched(points // (2 * count), size, 0, random)[0] for aim in aims]
    scores = random.permutation(np.vstack(parts))
    # The logarithms of each part's density over the normal one.
    wide = np.square(scores[:, :stretched]).sum(1) * (1 - STRETCH**-2) / 2
    moved = scores @ aims.T - np.square(aims).sum(1) / 2 - np.log(count)
    mixed = np.logaddexp(wide - stretched * np.log(STRETCH), special.logsumexp(moved, 1))
    return scores, special.softmax(-mixed)


def centres(scores: Array, importance: Array) -> Array:
    """Of a few clusters of the points that matter, [CENTRES, scores]."""
    scores, importance = scores[importance > 0], importance[importance > 0]
    chosen = np.random.default_rng(0).choice(len(scores), CENTRES, p=importance / importance.sum())
    found = scores[chosen] / 2
    for _ in range(PASSES):
        claims = special.softmax(scores @ found.T - np.square(found).sum(1) / 2, 1).T * importance
        claims = (claims + 1e-300) / (claims + 1e-300).sum(1, keepdims=True)
        found = claims @ scores
        # A score that doesn't stand out from the noise of a few points is none of their doing.
        found *= np.square(found) > 6 * np.minimum(np.square(claims).sum(1, keepdims=True), 0.2)
    return found


def _matched(
    points: int, size: int, stretched: int, random: np.random.Generator
) -> tuple[Array, Array]:
    # A Sobol point has 30 bits. Half of the last one keeps it off zero.
    scores = special.ndtri(qmc.Sobol(size, rng=random).random(points) + 2.0**-31)
    weights = special.softmax((1 - STRETCH**2) * np.square(scores[:, :stretched]).sum(1) / 2)
    scores[:, :stretched] *= STRETCH
    scores -= weights @ scores
    variances, axes = np.linalg.eigh((scores.T * weights) @ scores)
    return scores @ ((axes / np.sqrt(variances)) @ axes.T), weights
