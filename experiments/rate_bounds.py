"""Bounds on the value of `different_rates`, with NumPy alone: python -m experiments.rate_bounds

The value is the best price over interest rates r in [4%, 6%] that may depend on the path. At a
fixed 5% the price y, and the money p invested in its hedge, are one-dimensional integrals. Any
other r adds E integral discount (r - 5%) (p - y) dt, with the assets drifting at r.
"""

import numpy as np
from scipy import special

D, HORIZON, VOL, MIDDLE, SWING = 100, 0.5, 0.2, 0.05, 0.01
PATHS, STEPS = 2000, 40


def price_and_investment(t: float, log_x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At 5%, by integrating the payoff's slope against the law of the best asset."""
    nodes, weights = special.roots_legendre(12)
    pieces = ((135, 15, 1), (160, 10, -1), (205, 35, -1))
    levels = np.concatenate([centre + half * nodes for centre, half, _ in pieces])
    slopes = np.concatenate([sign * half * weights for _, half, sign in pieces])
    left = HORIZON - t
    spread = VOL * np.sqrt(left)
    scores = (np.log(levels)[:, None] - log_x[:, None] - (MIDDLE - VOL**2 / 2) * left) / spread
    logs = special.log_ndtr(scores)
    below = np.exp(logs.sum(2))
    hazard = np.exp(-(scores**2) / 2 - logs).sum(2) / (spread * np.sqrt(2 * np.pi))
    discount = np.exp(-MIDDLE * left)
    return discount * (1 - below) @ slopes, discount * (below * hazard) @ slopes


def main() -> None:
    random, dt = np.random.default_rng(0), HORIZON / STEPS
    start = np.full((PATHS, D), np.log(100.0))
    base = price_and_investment(0, start[:1])[0][0]
    for steered in (True, False):
        log_x, discount, gain, ceiling = start.copy(), np.ones(PATHS), np.zeros(PATHS), 0.0
        rate = np.full(PATHS, MIDDLE)
        for step in range(STEPS):
            h = dt if step else dt / 2  # So that each sample is at the middle of a step.
            log_x += (rate[:, None] - VOL**2 / 2) * h + VOL * h**0.5 * random.normal(
                size=start.shape
            )
            discount *= np.exp(-rate * h)
            t = (step + 0.5) * dt
            y, p = price_and_investment(t, log_x)
            rate = MIDDLE + steered * SWING * np.sign(p - y)
            gain += discount * SWING * np.abs(p - y) * dt
            # By Cauchy-Schwarz, no change of drift within the range can add more than this.
            shift = np.sqrt(np.expm1(D * (SWING / VOL) ** 2 * t))
            ceiling += SWING * (np.abs(p - y).mean() + shift * np.abs(p - y).std()) * dt
        if steered:
            error = 1.96 * gain.std() / PATHS**0.5
            print(f"lower bound, from one policy: {base + gain.mean():.3f} +- {error:.3f}")
        else:
            print(f"upper bound, for any policy:  {base + ceiling:.3f}")


if __name__ == "__main__":
    main()
