"""Importance sampling: a law of paths under which rare events are common, and the way back.

Each path gives W one of a few drifts, and half of the paths get extra jumps. A path's weight is
its likelihood under the problem's law over that under the whole mixture. Many paths are left as
they are, so no weight is large.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.data import Data
from fbsde_keras.errors import Array
from fbsde_keras.marks.law import Law, alias_table
from fbsde_keras.problem.family import MarkTable
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.noise import PROPOSAL, Noise

PIECES = 4  # Equal parts of the horizon, in each of which a drift is constant.


class ExtraJumps(NamedTuple):
    """Jumps that are added to one family's own, wherever its rate is not zero.

    Attributes:
        rate: [sources].
        marks: Their law, on the family's atoms.
        ratio: That law over the family's own, [atoms].
    """

    rate: Data
    marks: MarkTable
    ratio: Data

    @classmethod
    def of(cls, rate: Array, weights: Array, law: Law, dtype: str) -> "ExtraJumps":
        own = law.jumping / law.jumping.sum()
        ratio = np.divide(weights, own, out=np.zeros_like(own), where=own > 0)
        table = MarkTable(*map(Data, alias_table(weights)))
        return cls(Data(rate, dtype), table, Data(ratio, dtype))


class Proposal:
    """The drifts [K, PIECES, m], their shares of the paths [K], and each family's extra jumps."""

    def __init__(
        self, tilts: Array, shares: Array, extra: tuple[ExtraJumps | None, ...], dtype: str
    ) -> None:
        self.tilts, self.shares, self.extra = tilts, shares / shares.sum(), extra
        self.dtype = dtype
        self.drifts = Data(tilts.swapaxes(0, 1), dtype)
        self.log_shares = Data(np.log(self.shares), dtype)
        self.thresholds = Data(np.cumsum(self.shares)[:-1], dtype)

    @property
    def data(self) -> list[Data]:
        extra = tf.nest.flatten([each for each in self.extra if each])
        return [self.drifts, self.log_shares, self.thresholds, *extra]


class Evidence(NamedTuple):
    """Log-likelihood ratios of paths so far, against the problem's own law.

    Attributes:
        tilts: For each drift, [B, K].
        jumps: For the extra jumps, [B, 1].
        log_weight: The logarithm of the path's weight, [B, 1].
    """

    tilts: Tensor
    jumps: Tensor
    log_weight: Tensor


class Mixture:
    """A proposal, as one batch of paths has drawn from it.

    Attributes:
        boosted: 1 on the paths that get extra jumps and 0 on the others, [B, 1].
    """

    def __init__(self, proposal: Proposal, noise: Noise, per_horizon: Tensor) -> None:
        self._proposal, self._per_horizon = proposal, per_horizon
        for_tilt, for_jumps = tf.split(noise.uniform(PROPOSAL, 0, 2), 2, 1)
        self._chosen = tf.reduce_sum(tf.cast(for_tilt > proposal.thresholds.tensor, tf.int32), 1)
        self.boosted = tf.cast(for_jumps < 0.5, noise.dtype)

    def start(self) -> Evidence:
        zero = tf.zeros_like(self.boosted)
        return Evidence(tf.tile(zero, [1, len(self._proposal.shares)]), zero, zero)

    def tilted(
        self, evidence: Evidence, brownian: Tensor, t: Tensor, dt: Tensor
    ) -> tuple[Tensor, Evidence]:
        """dW [B, m] with each path's drift, for a step that starts at the scalar t."""
        if len(self._proposal.shares) == 1:
            return brownian, evidence
        piece = tf.cast((t + dt / 2) * self._per_horizon * PIECES, tf.int32)
        drifts = tf.gather(self._proposal.drifts.tensor, tf.minimum(piece, PIECES - 1))
        brownian += tf.gather(drifts, self._chosen) * dt
        gain = tf.matmul(brownian, drifts, transpose_b=True)
        gain -= tf.reduce_sum(tf.square(drifts), 1) * (dt / 2)
        return brownian, evidence._replace(tilts=evidence.tilts + gain)

    def weighed(self, evidence: Evidence, from_jumps: Tensor) -> Evidence:
        """After a step whose jumps add this [B, 1] to their log-likelihood ratio."""
        jumps = evidence.jumps + from_jumps
        mixed = tf.reduce_logsumexp(evidence.tilts + self._proposal.log_shares.tensor, 1, True)
        return Evidence(evidence.tilts, jumps, -mixed - (tf.nn.softplus(jumps) - np.log(2)))
