"""A wide pilot, which looks for payoffs that ordinary paths would miss, and aims paths at them."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import ndimage, spatial, special, stats

from fbsde_keras.errors import Array
from fbsde_keras.marks.law import Law
from fbsde_keras.networks.scales import Scales
from fbsde_keras.problem.equation import Equation
from fbsde_keras.simulate.proposal import PIECES, ExtraJumps, Proposal

RARE = 0.05  # Jumps to the horizon. A batch of training paths holds about ten of them.
# Kurtosis. A Gaussian has 3 and a call at the money about 7; an event of chance p has 1 / p.
HEAVY = 400.0
RADII = (2.5, 5.0, 7.5)  # Standard deviations. W's own spread fills the gaps between them.
MOST_AXES = 128  # Up to this many components of W, each is also tried by itself.
RANDOM_DIRECTIONS = 4
WIDE_JUMPS = 3.0  # Extra jumps to the horizon, so that some paths have eight.
CLUSTERS = 8  # Drifts that are fitted, of which the first stays zero.
FITTING_PASSES = 6
# Shares of the paths: the least without a drift, and those along single components of W, which
# cover payoffs that any one of many assets can set off.
UNTILTED, ALONG_AXES = 0.3, 0.25
NOTABLE = 0.25  # More jumps than usual, on the paths that matter, that earn a source extra ones.
UNUSUAL_MARK = 30.0  # How much likelier the extra jumps made it. A few usual marks come to 10.
# Shares of the extra jumps' marks: as the law has them, even over its atoms, and as was seen.
USUAL_MARKS, EVEN_MARKS, SEEN_MARKS = 0.25, 0.05, 0.7
# A vector mark that was seen stands for this small a part of its table, in so many directions.
NEIGHBOURHOODS, NEIGHBOUR_AXES = 256, 3


class Sample(NamedTuple):
    """B weighted paths.

    Attributes:
        weight: [B], with sum 1.
        median: Of the payoff, which is g(X_T) plus the integral of f, [n].
        excess: The payoff less that, [B, n].
        unhedged: The same less the martingale that Z and R would give if Y had g's gradient.
        brownian: W's move over each piece of time, in standard deviations, [B, PIECES, m].
        jumps: For each family, the compensated sums of R's basis, [B, basis, sources].
        rarest: For each family, the atom of each source's rarest jump or -1, [B, sources].
        x, g: On all steps, [steps, B, .].
        distance: On all steps, from g to the payoff that is left, weighted from there on.
        weight_so_far: On all steps, [steps, B, 1].
        running: On all steps, whether no `Exit` has ended the path, [steps, B].
    """

    weight: Array
    median: Array
    excess: Array
    unhedged: Array
    brownian: Array
    jumps: list[Array]
    rarest: list[Array]
    x: Array
    g: Array
    distance: Array
    weight_so_far: Array
    running: Array

    def moment(self, values: Array, power: int) -> Array:
        return self.weight @ np.abs(values) ** power

    @property
    def heavy(self) -> bool:
        """Whether rare paths carry much of some component's spread, even after the hedge."""
        both = [
            self.moment(v, 4) > HEAVY * self.moment(v, 2) ** 2 for v in (self.excess, self.unhedged)
        ]
        return bool(np.all(both, 0).any())

    @property
    def importance(self) -> Array:
        """Each path's part in the payoff's size, in its variance and in that of the variance."""
        total = self.weight * 1e-12
        for power, share in ((1, 0.6), (2, 0.3), (4, 0.1)):
            parts = self.weight[:, None] * np.abs(self.excess) ** power
            total = total + share * (parts / np.maximum(parts.sum(0), 1e-300)).sum(1)
        return total / total.sum()


def wide_proposal(equation: Equation, scales: Scales, may_tilt: bool, reverts: bool) -> Proposal:
    """Drifts in many directions and of several sizes, and extra jumps with marks of all sizes."""
    tilts = np.zeros((1, PIECES, equation.m))
    if equation.m and may_tilt:
        directions = _directions(equation, scales)
        # Where X reverts, only a late push lasts to the horizon.
        profiles = [np.ones(PIECES), np.eye(PIECES)[-1] * PIECES**0.5][: 1 + reverts]
        pushes = np.einsum("r,qp,km->rqkpm", RADII, profiles, directions)
        tilts = np.vstack([tilts, pushes.reshape(-1, PIECES, equation.m) / equation.horizon**0.5])
    shares = np.append(UNTILTED, np.full(len(tilts) - 1, (1 - UNTILTED) / max(1, len(tilts) - 1)))
    extra = tuple(
        ExtraJumps.of(
            np.full(family.sources, WIDE_JUMPS / (equation.l * equation.horizon)),
            (_usual(family.law) + 2 * _even(family.law)) / 3,
            family.law,
            equation.dtype,
        )
        for family in equation.families
    )
    return Proposal(tilts, shares, extra, equation.dtype)


def fitted_proposal(
    equation: Equation, sample: Sample, before: Proposal, rare: list[Array], tilted: bool
) -> Proposal:
    """One that draws the important paths of a sample from `before` often."""
    tilts, shares = np.zeros((1, PIECES, equation.m)), np.ones(1)
    if tilted and len(before.shares) > 1:
        unit = (equation.horizon / PIECES) ** 0.5
        centres, shares = _clusters(sample, before.tilts * unit, before.shares)
        if 1 < equation.m <= MOST_AXES:
            radius = np.average(np.linalg.norm(centres[1:], axis=(1, 2)), weights=shares[1:])
            axes = np.vstack([np.eye(equation.m), -np.eye(equation.m)]) * radius / PIECES**0.5
            centres = np.vstack([centres, np.repeat(axes[:, None], PIECES, 1)])
            share = ALONG_AXES * min(1, len(axes) / (2 * CLUSTERS))
            shares = np.append(shares, np.full(len(axes), share / len(axes)))
        tilts = centres / unit
    importance, seldom = sample.importance, max(1, sum(each.sum() for each in rare))
    extra = []
    for index, family in enumerate(equation.families):
        surplus = importance @ sample.jumps[index][:, 0]
        if earlier := before.extra[index]:  # One jump may matter by its mark, and not as one more.
            rarest = sample.rarest[index]
            unusual = (rarest >= 0) & (earlier.ratio.array[rarest] > UNUSUAL_MARK)
            surplus = np.maximum(surplus, importance @ unusual)
        wanted = rare[index].any() or (tilted and surplus.sum() > NOTABLE)
        count = np.maximum(surplus, np.where(rare[index], 1 / seldom, NOTABLE / family.sources))
        # Over many sources, the noise in each one's surplus would add up.
        count *= min(1, (1 + max(0, surplus.sum())) / count.sum())
        marks = _marks(family.law, sample.rarest[index], importance)
        made = ExtraJumps.of(count / equation.horizon, marks, family.law, equation.dtype)
        extra.append(made if wanted else None)
    return Proposal(tilts, shares, tuple(extra), equation.dtype)


def _directions(equation: Equation, scales: Scales) -> Array:
    """Unit vectors in W's space: single components, all of X at once, g's slope, and at random."""
    m = equation.m
    found = [np.eye(m)] * (m <= MOST_AXES)
    if m > 1:
        sigma = equation.diffusion(equation.probe_at(scales.x_mean)).finite()
        slopes = np.vstack([1 / scales.x_std, scales.slope[:RANDOM_DIRECTIONS]])
        pulled = sigma.pull(tf.constant(slopes[None], equation.dtype))
        # Repeats give these the paths that they deserve beside many single components.
        found.append(np.repeat(pulled[0], 1 + min(m, MOST_AXES) // 4, 0).astype(float))
        found.append(np.random.default_rng(0).normal(size=(RANDOM_DIRECTIONS, m)))
    every = np.vstack(found)
    lengths = np.linalg.norm(every, axis=1)
    every = every[lengths > 0] / lengths[lengths > 0, None]
    return np.vstack([every, -every])


def _clusters(sample: Sample, candidates: Array, shares: Array) -> tuple[Array, Array]:
    """A mixture of unit Gaussians for the important paths' W, by expectation-maximisation."""
    moves, importance = sample.brownian.reshape(len(sample.weight), -1), sample.importance

    def claims(centres: Array, shares: Array) -> Array:
        scores = moves @ centres.T - np.square(centres).sum(1) / 2 + np.log(shares + 1e-300)
        return special.softmax(scores, 1) * importance[:, None]

    centres, places = np.unique(candidates.reshape(len(shares), -1), axis=0, return_inverse=True)
    claimed = claims(centres, np.bincount(places, shares)).sum(0)
    claimed[places[0]] = np.inf
    centres = centres[np.resize(np.argsort(-claimed), CLUSTERS)]
    shares = np.full(CLUSTERS, 1 / CLUSTERS)
    start = centres.copy()
    for _ in range(FITTING_PASSES):
        claimed = claims(centres, shares)
        shares = claimed.sum(0) + 1e-300
        parts = claimed / shares
        shift = (parts.T @ moves - start).reshape(CLUSTERS, PIECES, -1)
        noise = np.square(parts).sum(0)[:, None, None] * shift.shape[2]
        # What a few paths suggest in many dimensions is mostly noise: shrink as James and Stein do.
        steady = shift.mean(1, keepdims=True) + 0 * shift
        kept = 0.0
        for part, freedom in ((steady, 1), (shift - steady, PIECES - 1)):
            size = np.square(part).sum((1, 2), keepdims=True) + 1e-300
            kept += part * np.clip(1 - 2 * freedom * noise / size, 0, 1)
        centres[1:] = (start + np.reshape(kept, start.shape) * (shares > 1e-9)[:, None])[1:]
    # A small part of the payoff still needs enough paths to be measured.
    shares = np.sqrt(shares / shares.sum()) + 0.01
    shares[0] = max(shares[0], shares[1:].sum() * UNTILTED / (1 - UNTILTED))
    return centres.reshape(CLUSTERS, PIECES, -1), shares / shares.sum()


def seen_marks(law: Law, rarest: Array, importance: Array) -> Array:
    """For each atom, the importance of the paths whose rarest jump it was."""
    parts = np.broadcast_to(importance[:, None], rarest.shape)[rarest >= 0]
    return np.bincount(rarest[rarest >= 0], parts, len(law.atoms))


def _marks(law: Law, rarest: Array, importance: Array) -> Array:
    """A law on the atoms for extra jumps."""
    seen = seen_marks(law, rarest, importance)
    if law.k and seen.any():
        seen = _spread_to_neighbours(law, seen)
    else:  # A twentieth of a standard score, in the table of a continuous law.
        seen = ndimage.gaussian_filter1d(seen, len(seen) / 256) * (law.jumping > 0)
    seen = seen / seen.sum() if seen.any() else _usual(law)
    return USUAL_MARKS * _usual(law) + EVEN_MARKS * _even(law) + SEEN_MARKS * seen


def _spread_to_neighbours(law: Law, seen: Array) -> Array:
    """Shares each atom's part with those that are near it in the directions that matter."""
    scores = stats.rankdata(law.atoms, axis=0) / (len(law.atoms) + 1)
    scores, atoms = special.ndtri(scores), np.flatnonzero(seen)
    axes = np.linalg.eigh((scores[atoms].T * seen[atoms]) @ scores[atoms])[1]
    places, count = scores @ axes[:, -NEIGHBOUR_AXES:], 1 + len(seen) // NEIGHBOURHOODS
    near = spatial.KDTree(places).query(places[atoms], [*range(1, count + 1)])[1]
    return np.bincount(near.ravel(), np.repeat(seen[atoms], count), len(seen))


def _usual(law: Law) -> Array:
    return law.jumping / law.jumping.sum()


def _even(law: Law) -> Array:
    """Equal on the atoms, which is equal in the normal score for a continuous law."""
    possible = _usual(law) > 1e-20
    return possible / possible.sum()
