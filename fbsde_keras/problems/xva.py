"""Value adjustments of a netting set, as components of one FBSDE."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops
from scipy import integrate

from fbsde_keras.errors import Array, brief, finite_array, positive, vector, whole
from fbsde_keras.problem.statement import FBSDE, Jumps
from fbsde_keras.problems.formulas import Merton
from fbsde_keras.problems.reference import known

Trade = tuple[str, int, float, float]


def xva(
    trades: Sequence[Trade] = (("call", 0, 100.0, 1.0),),
    spots: Any = 100.0,
    vols: Any = 0.2,
    correlation: Any = 0.0,
    horizon: float = 1.0,
    interest: float = 0.05,
    default_rate: Any = 0.02,
    own_default_rate: Any = 0.0,
    recovery: float = 0.4,
    own_recovery: float = 0.4,
    borrowing_spread: float = 0.0,
    lending_spread: float = 0.0,
) -> FBSDE:
    """Y = (clean value, CVA, DVA, FVA), with close-out at the clean value on the first default.

    X is the assets, then two indicators: the counterparty's default, and ours. The netting set
    is worth clean - CVA + DVA - FVA.

    Args:
        trades: Tuples (kind, asset, strike, quantity), with the kind "call", "put" or "forward".
            All mature at the horizon.
        correlation: One number for every pair of assets, or the matrix.
        default_rate, own_default_rate: Numbers, or functions of the assets [B, assets] that give
            [B] or [B, 1]. A rate that rises with the exposure is wrong-way risk.
        borrowing_spread, lending_spread: Over `interest`, to fund a positive value and on the
            cash from a negative one.
    """
    spots, vols = vector("spots", spots), vector("vols", vols)
    d = len(spots)
    if len(vols) not in (1, d):
        raise ValueError(f"vols must be one number or {d}, one per asset; got {len(vols)}.")
    for name, share in (("recovery", recovery), ("own_recovery", own_recovery)):
        if positive(name, share, True) > 1:
            raise ValueError(f"{name} must be a fraction in [0, 1]; got {share}.")
    loading = np.vstack([vols[:, None] * _cholesky(correlation, d), np.zeros((2, d))])
    assets, strikes, calls, forwards = _netted(trades, d)
    picker = np.eye(d + 2)[:, assets]

    def terminal(x: Any) -> Any:
        moneyness = x @ picker - strikes
        clean = ops.sum(ops.relu(moneyness) * calls + moneyness * forwards, 1, keepdims=True)
        return clean * np.array([1.0, 0, 0, 0])

    def alive(s: Any) -> Any:
        return (1 - s.x[:, d : d + 1]) * (1 - s.x[:, d + 1 :])

    def rates(s: Any) -> Any:
        given = (r(s.x[:, :d]) if callable(r) else r for r in (default_rate, own_default_rate))
        columns = [alive(s) * (ops.reshape(r, (-1, 1)) if ops.is_tensor(r) else r) for r in given]
        return ops.concatenate(columns, 1)

    def driver(s: Any) -> Any:
        clean, cva, dva, fva = ops.split(s.y, 4, 1)
        theirs, ours = ops.split(rates(s), 2, 1)
        funded = clean - cva + dva - fva
        flows = [
            0 * clean,
            theirs * (1 - recovery) * ops.relu(clean),
            ours * (1 - own_recovery) * ops.relu(-clean),
            alive(s) * (borrowing_spread * ops.relu(funded) - lending_spread * ops.relu(-funded)),
        ]
        return ops.concatenate(flows, 1) - interest * s.y

    problem = FBSDE(
        x0=np.append(spots, [0, 0]),
        horizon=horizon,
        drift=lambda s: s.x * (interest * (np.arange(d + 2) < d)),
        diffusion=lambda s: s.x[:, :, None] * loading,
        jumps=Jumps(rates, np.eye(d + 2)[:, d:], compensated=False),
        driver=driver,
        terminal=terminal,
    )

    def y0() -> Array | None:
        """By quadrature, for one asset, constant default rates and no funding costs."""
        if (
            d > 1
            or callable(default_rate)
            or callable(own_default_rate)
            or borrowing_spread
            or lending_spread
        ):
            return None
        options = [Merton(strike, horizon, interest, vols[0], 0, 0, 0) for strike in strikes]
        scores = np.linspace(-8, 8, 4001)
        density = np.exp(-(scores**2) / 2) / np.exp(-(scores**2) / 2).sum()

        def clean(t: float) -> Array:
            x = spots[0] * np.exp((interest - vols[0] ** 2 / 2) * t + vols[0] * np.sqrt(t) * scores)
            linear = (x[:, None] - strikes * np.exp(interest * (t - horizon))) @ forwards
            return linear + calls @ np.array([option.price(t, x) for option in options])

        def losses(t: float) -> Array:
            discount = np.exp(-(interest + default_rate + own_default_rate) * t)
            return discount * np.maximum(np.outer([1, -1], clean(t)), 0) @ density

        exposed = integrate.quad_vec(losses, 0, horizon, epsrel=1e-7)[0]
        lost = np.array([default_rate * (1 - recovery), own_default_rate * (1 - own_recovery)])
        return np.array([clean(0)[0], *(lost * exposed), 0])

    return known(problem, y0)


def cva(kind: str = "call", strike: float = 100.0, default_rate: float = 0.02) -> FBSDE:
    """`xva` for one call, put or forward, when only the counterparty can default."""
    return xva([(kind, 0, strike, 1.0)], default_rate=default_rate)


def _cholesky(correlation: Any, d: int) -> Array:
    matrix = finite_array("correlation", correlation)
    if matrix.ndim == 0:
        matrix = np.where(np.eye(d), 1, matrix)
    valid = (
        matrix.shape == (d, d) and np.allclose(matrix, matrix.T) and np.allclose(np.diag(matrix), 1)
    )
    if not (valid and np.linalg.eigvalsh(matrix)[0] > 1e-10):
        raise ValueError(
            f"correlation must be a number, or a symmetric [{d}, {d}] matrix with a unit diagonal, "
            f"and positive definite; got {brief(correlation)}."
        )
    return np.linalg.cholesky(matrix)


def _netted(trades: Sequence[Trade], d: int) -> tuple[Array, Array, Array, Array]:
    """Assets, strikes, and the net calls and forwards on each; a put is a call less a forward."""
    kinds = {"call": (1, 0), "put": (1, -1), "forward": (0, 1)}
    net: dict[tuple[int, float], Array] = collections.defaultdict(lambda: np.zeros(2))
    for trade in trades:
        if isinstance(trade, str) or len(trade) != 4 or trade[0] not in kinds:
            raise ValueError(
                "Each trade must be (kind, asset, strike, quantity), with the kind 'call', 'put' "
                f"or 'forward'; got {brief(trade)}."
            )
        kind, asset, strike, quantity = trade
        key = whole("A trade's asset", asset, 0, d - 1), positive("A trade's strike", strike)
        net[key] += finite_array("A trade's quantity", quantity) * kinds[kind]
    if not net:
        raise ValueError("trades must hold at least one trade; got none.")
    (assets, strikes), (calls, forwards) = np.array(list(net)).T, np.array(list(net.values())).T
    return assets.astype(int), strikes, calls, forwards
