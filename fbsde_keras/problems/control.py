"""Stochastic control with jumps."""

from typing import Any

import numpy as np
from keras import ops
from scipy import integrate, interpolate, linalg, optimize, stats

from fbsde_keras.errors import Array, whole
from fbsde_keras.problem.events import Exit
from fbsde_keras.problem.statement import FBSDE, Box, Control, Jumps
from fbsde_keras.problems.reference import diagonal, known, total


def lq_jumps(
    d: int = 1,
    horizon: float = 1.0,
    vol: float = 0.3,
    jump: float = 0.5,
    rate: float = 2.0,
    form: str = "control",
    bounds: Any = None,
) -> Control | FBSDE:
    """A linear-quadratic problem where control brings jump risk. form="fbsde" is its adjoint."""
    if form not in ("control", "fbsde"):
        raise ValueError(f"form must be 'control' or 'fbsde'; got {form!r}.")
    d, risk = whole("d", d), rate * jump**2

    def control(s: Any) -> Any:
        if form == "control":
            return s.u
        return -s.y - rate * jump * ops.sum(s.r * ops.eye(d, dtype=s.r.dtype), axis=-1)

    jumps = Jumps(np.full(d, rate), lambda s, w: jump * control(s))
    problem: Control | FBSDE
    if form == "fbsde":
        problem = FBSDE(np.ones(d), horizon, control, vol, jumps, lambda s: s.x, lambda x: x)
    else:
        problem = Control(
            np.ones(d),
            horizon,
            d,
            control,
            vol,
            jumps,
            reward=lambda s: -total(s.x**2 + s.u**2) / 2,
            terminal_reward=lambda x: -total(x**2) / 2,
            bounds=bounds,
        )
    if bounds is not None:
        return known(problem, lambda: None)
    # The cost is P x^2 / 2 + c, with P and c functions of the time that is left.
    riccati = integrate.solve_ivp(
        lambda _, v: [1 - v[0] ** 2 / (1 + risk * v[0]), vol**2 * v[0] / 2],
        (0, horizon),
        [1, 0],
        dense_output=True,
        rtol=1e-10,
        atol=1e-12,
    ).sol
    sign = 1 if form == "fbsde" else -1

    def slope(t: float) -> float:
        return sign * riccati(horizon - t)[0]

    def u(t: float, x: Array) -> Array:
        return -x / (sign / slope(t) + risk)

    def value(t: float, x: Array) -> Array:
        curvature, level = riccati(horizon - t)
        return -(curvature * x**2 / 2 + level).sum(1)

    best = (
        {"u": u, "value": value, "objective": value(0, np.ones((1, d))).item()} if sign < 0 else {}
    )
    return known(
        problem,
        y=lambda t, x: slope(t) * x,
        z=lambda t, x: diagonal(np.full_like(x, vol * slope(t))),
        r=lambda t, x, w=None: diagonal(jump * slope(t) * u(t, x)),
        **best,
    )


def lq_dense(d: int = 4, controls: int = 2, horizon: float = 1.0, draw: int = 0) -> Control:
    """dX = (A X + B u) dt + C dW + D u dN~ with dense random matrices and a quadratic cost."""
    d, k, rate = whole("d", d), whole("controls", controls), 2.0
    random = np.random.RandomState(whole("draw", draw, 0))
    a, b, c, e = (
        size * random.normal(size=(d, columns)) / np.sqrt(d)
        for size, columns in ((0.5, d), (1.0, k), (0.3, d), (0.5, k))
    )
    problem = Control(
        x0=np.ones(d),
        horizon=horizon,
        controls=k,
        drift=lambda s: s.x @ a.T + s.u @ b.T,
        diffusion=c,
        jumps=Jumps(rate, lambda s, w: s.u @ e.T),
        reward=lambda s: -(total(s.x**2) + total(s.u**2)) / 2,
        terminal_reward=lambda x: -total(x**2) / 2,
    )

    def gain(p: Array) -> Array:
        return np.linalg.solve(np.eye(k) + rate * e.T @ p @ e, b.T @ p)

    def change(_: float, flat: Array) -> Array:
        p = flat[:-1].reshape(d, d)
        return np.append(np.eye(d) + a.T @ p + p @ a - p @ b @ gain(p), np.trace(c.T @ p @ c) / 2)

    start = np.append(np.eye(d), 0)
    riccati = integrate.solve_ivp(
        change, (0, horizon), start, dense_output=True, rtol=1e-10, atol=1e-12
    ).sol

    def curvature(t: float) -> Array:
        return riccati(horizon - t)[:-1].reshape(d, d)

    def u(t: float, x: Array) -> Array:
        return -x @ gain(curvature(t)).T

    return known(
        problem,
        y=lambda t, x: -x @ curvature(t),
        z=lambda t, x: np.broadcast_to(-curvature(t) @ c, (len(x), d, d)),
        r=lambda t, x, w=None: (-u(t, x) @ e.T @ curvature(t))[..., None],
        u=u,
        objective=-curvature(0).sum() / 2 - riccati(horizon)[-1],
    )


def portfolio(
    horizon: float = 1.0,
    interest: float = 0.03,
    premium: float = 0.06,
    vol: float = 0.25,
    crash: float = 0.2,
    rate: float = 1.0,
) -> Control:
    """The share of wealth to hold in a stock that can crash, for the utility -1 / x."""
    problem = Control(
        x0=1.0,
        horizon=horizon,
        controls=1,
        drift=lambda s: s.x * (interest + premium * s.u),
        diffusion=lambda s: vol * s.u * s.x,
        jumps=Jumps(rate, lambda s, w: -crash * s.u * s.x),
        terminal_reward=lambda x: -1 / x,
        bounds=(0, 1),
    )

    def growth(u: float) -> float:
        """Of E[1 / X]."""
        return (vol * u) ** 2 - interest - premium * u + rate * (crash * u) ** 2 / (1 - crash * u)

    best = optimize.minimize_scalar(growth, bounds=(0, 1), options={"xatol": 1e-10})

    def y(t: float, x: Array) -> Array:
        return np.exp(best.fun * (horizon - t)) / x**2

    return known(
        problem,
        y=y,
        z=lambda t, x: -2 * vol * best.x * y(t, x)[..., None],
        r=lambda t, x, w=None: ((1 - crash * best.x) ** -2 - 1) * y(t, x)[..., None],
        u=lambda t, x: np.full_like(x, best.x),
        objective=-np.exp(best.fun * horizon),
    )


def consumption(
    horizon: float = 1.0,
    interest: float = 0.03,
    vol: float = 0.2,
    crash: float = 0.1,
    rate: float = 1.0,
) -> Control:
    """The rate at which to spend risky wealth, for logarithmic utility."""
    problem = Control(
        x0=1.0,
        horizon=horizon,
        controls=1,
        drift=lambda s: s.x * (interest - s.u),
        diffusion=lambda s: vol * s.x,
        jumps=Jumps(rate, lambda s, w: -crash * s.x),
        reward=lambda s: ops.log(s.u * s.x),
        terminal_reward=ops.log,
        bounds=(0, None),
    )
    span, growth = 1 + horizon, interest - vol**2 / 2 + rate * (np.log1p(-crash) + crash)

    def y(t: float, x: Array) -> Array:
        return (span - t) / x

    return known(
        problem,
        y=y,
        z=lambda t, x: -vol * y(t, x)[..., None],
        r=lambda t, x, w=None: crash / (1 - crash) * y(t, x)[..., None],
        u=lambda t, x: np.full_like(x, 1 / (span - t)),
        objective=growth * (span**2 - 1) / 2 - span * np.log(span),
    )


def controlled_rate(d: int = 1, x0: Any = 1.0, horizon: float = 1.0) -> Control:
    """Pushing X also brings jumps, at the rate 2 |u|^2 (Cheridito, Dupret and Hainaut).

    x0 is one number for all components, or a Box of them.
    """
    ones = np.ones(whole("d", d))
    start = Box(x0.low * ones, x0.high * ones) if isinstance(x0, Box) else x0 * ones
    marks = stats.multivariate_normal(0 * ones)
    problem = Control(
        x0=start,
        horizon=horizon,
        controls=d,
        drift=lambda s: s.u,
        diffusion=1.0,
        jumps=Jumps(lambda s: 2 * total(s.u**2), lambda s, w: w[:, 0], marks),
        reward=lambda s: -total(s.u**2),
        terminal_reward=lambda x: -total(x**2) / 4,
    )
    # The cost is h |x|^2 / 2 + c, with h and c functions of the time that is left.
    riccati = integrate.solve_ivp(
        lambda _, v: [-(v[0] ** 2) / (2 + 2 * d * v[0]), d * v[0] / 2],
        (0, horizon),
        [0.5, 0],
        dense_output=True,
        rtol=1e-10,
        atol=1e-12,
    ).sol

    def value(t: float, x: Array) -> Array:
        h, c = riccati(horizon - t)
        return -(h * np.square(x).sum(1) / 2 + c)

    def y(t: float, x: Array) -> Array:
        return -riccati(horizon - t)[0] * x

    def u(t: float, x: Array) -> Array:
        return y(t, x) / (2 + 2 * d * riccati(horizon - t)[0])

    centre = start.centre if isinstance(start, Box) else start
    return known(problem, y=y, u=u, value=value, objective=value(0, centre[None]).item())


def dividends(
    x0: float = 1.0,
    horizon: float = 2.0,
    income: float = 0.5,
    vol: float = 0.8,
    most: float = 1.5,
    discount: float = 0.1,
) -> Control:
    """The rate at which to pay out a surplus, until ruin. It is nothing or the `most`."""
    problem = Control(
        x0=x0,
        horizon=horizon,
        controls=1,
        drift=lambda s: income - s.u,
        diffusion=vol,
        reward=lambda s: ops.exp(-discount * s.t) * s.u,
        bounds=(0, most),
        events=[Exit(None, lambda s: s.x)],
    )
    # Bellman's equation by finite differences, and the formula of backward differences in time.
    top = x0 + max(income, most) * horizon + 6 * vol * horizon**0.5
    (levels, cell), times = np.linspace(0, top, 1201, retstep=True), np.linspace(0, horizon, 801)
    step, spread = times[1], vol**2 / (2 * cell**2)
    values = np.zeros((len(times) + 1, len(levels)))
    for i in reversed(range(len(times) - 1)):
        first, worth = i == len(times) - 2, np.exp(-discount * times[i])
        paid = most * (np.gradient(2 * values[i + 1] - values[i + 2], cell) < worth)
        pull = (income - paid) / (2 * cell)
        bands = np.array(
            [-spread - pull, 2 * spread + (1 if first else 1.5) / step + 0 * pull, pull - spread]
        )
        bands[:, 0], bands[0, -1], bands[2, -1] = (0, 1, 0), 0, -2 * spread
        right = worth * paid + (0 if first else 2 * values[i + 1] - values[i + 2] / 2) / step
        shifted = [np.roll(bands[0], 1), bands[1], np.roll(bands[2], -1)]
        values[i] = linalg.solve_banded((1, 1), shifted, right * (levels > 0))
    surface = interpolate.RectBivariateSpline(times, levels, values[:-1])

    def y(t: float, x: Array) -> Array:
        return surface.ev(t, x, dy=1)

    return known(
        problem,
        y=y,
        value=lambda t, x: surface.ev(t, x[:, 0]),
        objective=surface.ev(0, x0).item(),
        accuracy=1e-4,
    )
