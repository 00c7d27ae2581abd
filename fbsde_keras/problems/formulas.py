"""Reference prices from series, Fourier integrals and quadrature."""

from collections.abc import Callable

import numpy as np
from scipy import integrate, special, stats

from fbsde_keras.errors import Array


class Merton:
    """A call on an asset with normal jumps in its logarithm, by Merton's series."""

    def __init__(
        self,
        strike: float,
        horizon: float,
        interest: float,
        vol: float,
        rate: float,
        mean: float,
        std: float,
    ) -> None:
        self.strike, self.horizon, self.interest, self.vol = strike, horizon, interest, vol
        self.rate, self.mean, self.std = rate, mean, std
        self.growth = np.exp(mean + std**2 / 2)
        self.counts = np.arange(stats.poisson.isf(1e-8, rate * self.growth * horizon) + 2)

    def price_and_delta(self, t: float, x: Array) -> tuple[Array, Array]:
        """Each shaped as x."""
        left, counts = max(self.horizon - t, 1e-12), self.counts
        spread = np.sqrt(self.vol**2 * left + counts * self.std**2)
        carry = (self.interest - self.rate * (self.growth - 1)) * left + counts * np.log(
            self.growth
        )
        upper = (
            np.log(np.maximum(x, 1e-300)[..., None] / self.strike) + carry
        ) / spread + spread / 2
        weights = stats.poisson.pmf(counts, self.rate * self.growth * left)
        delta = special.ndtr(upper) @ weights
        return x * delta - self.strike * special.ndtr(upper - spread) @ (
            weights * np.exp(-carry)
        ), delta

    def price(self, t: float, x: Array) -> Array:
        return self.price_and_delta(t, x)[0]

    def z(self, t: float, x: Array) -> Array:
        return (self.vol * x * self.price_and_delta(t, x)[1])[..., None]

    def r(self, t: float, x: Array, w: Array | float | None = None) -> Array:
        if w is None:
            nodes, weights = special.roots_hermitenorm(40)
            marks = zip(self.mean + self.std * nodes, weights / weights.sum(), strict=True)
            return np.sum([weight * self.r(t, x, mark) for mark, weight in marks], 0)
        return (self.price(t, x * np.exp(w)) - self.price(t, x))[..., None]

    def basket_price(self, spot: float, d: int) -> float:
        """The same call on the mean of d independent assets, by convolving their law."""
        counts, horizon = self.counts, self.horizon
        spread = np.sqrt(self.vol**2 * horizon + counts * self.std**2)
        drift = self.interest - self.rate * (self.growth - 1) - self.vol**2 / 2
        centre = np.log(spot) + drift * horizon + counts * self.mean
        # A put needs the law of the sum only below d * strike, which is a finite range.
        size = 2**17
        cell = d * self.strike / size
        edges = np.log((np.arange(size) + 0.5) * cell)[:, None]
        cdf = special.ndtr((edges - centre) / spread) @ stats.poisson.pmf(
            counts, self.rate * horizon
        )
        damping = np.exp(-12 * np.arange(4 * size) / (2 * size))
        spectrum = np.fft.rfft(np.diff(cdf, prepend=0) * damping[:size], 4 * size)
        law = np.fft.irfft(spectrum**d)[:size] / damping[:size]
        put = law @ (self.strike - np.arange(size) * cell / d)
        return float(spot + np.exp(-self.interest * horizon) * (put - self.strike))


def levy_call(
    exponent: Callable[[complex], complex],
    spot: float,
    strike: float,
    horizon: float,
    interest: float,
) -> float:
    """A call by Lewis's Fourier integral, where E exp(a L_t) = exp(t exponent(a))."""
    moneyness = np.log(spot / strike) + interest * horizon

    def integrand(u: float) -> float:
        a = 0.5 + 1j * u
        power = 1j * u * moneyness + horizon * (exponent(a) - a * exponent(1))
        return float(np.exp(power).real / (u**2 + 0.25))

    area = integrate.quad(integrand, 0, np.inf, limit=2000, epsabs=1e-9)[0]
    return float(spot - np.sqrt(spot * strike) * np.exp(-interest * horizon / 2) * area / np.pi)
