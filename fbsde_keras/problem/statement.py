"""Problems as users state them: mathematics only, with no grid, network or starting guess."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fbsde_keras.errors import Array, brief, positive, real_array, vector, whole
from fbsde_keras.marks.given import checked_marks
from fbsde_keras.marks.levy import LevyDensity
from fbsde_keras.problem.events import Event, Exercise, checked_events
from fbsde_keras.problem.term import optional_term, required_term


def _paired(names: str, low: Array, high: Array) -> tuple[Array, Array]:
    if low.shape != high.shape and 1 not in (low.size, high.size):
        raise ValueError(f"{names} must have equal sizes; got {low.size} and {high.size}.")
    low, high = np.broadcast_arrays(low, high)
    if not (low <= high).all():
        raise ValueError(f"{names} must have low <= high; got {brief(low)} and {brief(high)}.")
    return low, high


class Box:
    """A region of starting states, `low[i] <= x0[i] <= high[i]`. Equal ends fix a component."""

    def __init__(self, low: Any, high: Any) -> None:
        self.low, self.high = _paired("Box's ends", vector("low", low), vector("high", high))
        self.centre = (self.low + self.high) / 2


class Jumps:
    """A family of l jump sources that share a size function and a law of marks.

    Args:
        rate: A number (one source), l numbers, or a function of `s` giving [B, l].
        size: `size(s, w)` or a constant: [B, d, l], or [B, d] for the whole move when
            l = 1, and for "source j moves component j" when l = d.
        marks: The law of `w`, which without it is 1: a SciPy distribution, or an array of equally
            likely scenarios. `w` is [B, l]; or [B, l, k] for a k-dimensional distribution and for
            scenarios [samples, k].
        compensated: False gives X raw jumps. Y's jumps are always compensated.
    """

    def __init__(self, rate: Any, size: Any, marks: Any = None, compensated: bool = True) -> None:
        self.rate = rate if callable(rate) else vector("rate", rate)
        if not callable(self.rate) and (self.rate < 0).any():
            raise ValueError(f"rate must be zero or more; got {brief(rate)}.")
        if not isinstance(compensated, bool | np.bool_):
            raise TypeError(f"compensated must be True or False; got {brief(compensated)}.")
        self.size = required_term("size", size)
        self.marks = checked_marks(marks)
        self.compensated = bool(compensated)

    @classmethod
    def from_levy(
        cls, density: Callable[[Array], Any], size: Any, rate: Any = 1.0, cutoff: Any = None
    ) -> "Jumps":
        """Compensated jumps with the Levy measure `rate * density(w) dw`, which may be infinite.

        `density` is a NumPy function of an array of non-zero marks. Jumps with `abs(w)` below
        `cutoff` become a diffusion; left out, the cut-off follows from the tolerance.
        """
        return cls(rate, size, LevyDensity(density, cutoff))


class Problem:
    """The forward dynamics that an `FBSDE` and a `Control` have in common.

    Attributes:
        reference: A library problem's known solution, and otherwise None.
    """

    reference: Any = None
    events: Sequence[Event] = ()

    def __init__(
        self, x0: Any, horizon: Any, drift: Any, diffusion: Any, jumps: Any, brownian_dim: Any
    ) -> None:
        self.x0 = x0 if isinstance(x0, Box) else vector("x0", x0)
        self.horizon = positive("horizon", horizon)
        self.drift = optional_term("drift", drift)
        self.diffusion = optional_term("diffusion", diffusion)
        self.brownian_dim = None if brownian_dim is None else whole("brownian_dim", brownian_dim)
        if diffusion is None and brownian_dim is not None:
            raise ValueError(f"brownian_dim={brownian_dim} needs a diffusion; got none.")
        families = [] if jumps is None else jumps if isinstance(jumps, list | tuple) else [jumps]
        if not all(isinstance(family, Jumps) for family in families):
            raise TypeError(f"jumps must be fk.Jumps or a list of them; got {brief(jumps)}.")
        self.jumps: Sequence[Jumps] = tuple(families)


class FBSDE(Problem):
    """dX = b dt + sigma dW + gamma dN~ from x0, and dY = -f dt + Z dW + R dN~ with Y_T = g(X_T).

    A coefficient is a constant, or a function of the state `s` written with `keras.ops` or
    `tf`. One that is left out is zero. B is the batch.

    Args:
        x0: d numbers, or a `Box`.
        horizon: T.
        drift: b, [B, d].
        diffusion: sigma. A number or [B, d] is diagonal; [d, m] or [B, d, m] is the matrix.
        jumps: `Jumps`, or a list of them.
        driver: f, [B, n].
        terminal: g, a function of x [B, d] giving [B, n], or [B] for n = 1.
        brownian_dim: m, where a diffusion that reads `s.z` leaves it open.
        events: `Payment`, `Reset`, `Exit` and `Exercise`. Those of one date happen in this order.
        guess: A formula that is close to Y, as a function of `s.t` and `s.x`, [B, n]. The blocks
            then learn only its error. Leave a component at zero to give no guess for it.
        exact: Whether the guess is Y itself. Its components then add no noise to the others.
    """

    def __init__(
        self,
        x0: Any,
        horizon: Any,
        drift: Any = None,
        diffusion: Any = None,
        jumps: Any = None,
        driver: Any = None,
        terminal: Any = None,
        brownian_dim: Any = None,
        events: Any = None,
        guess: Any = None,
        exact: bool = False,
    ) -> None:
        super().__init__(x0, horizon, drift, diffusion, jumps, brownian_dim)
        self.guess, self.exact = optional_term("guess", guess), bool(exact)
        if exact and guess is None:
            raise ValueError("exact=True says that the guess is Y itself, and there is no guess.")
        self.driver = optional_term("driver", driver)
        self.terminal = optional_term("terminal", terminal)
        self.events = checked_events(events, self.horizon)
        if driver is None and terminal is None and not self.events:
            raise TypeError("FBSDE needs a terminal function or a driver, or events; got none.")


class Control(Problem):
    """Maximises E[integral of reward(s) dt + terminal_reward(X_T)] over the control u.

    The dynamics are those of `FBSDE`, but coefficients read `s.t`, `s.x` and `s.u`.

    Args:
        controls: How many components u has.
        reward: The running reward, [B] or [B, 1].
        terminal_reward: A function of x [B, d] giving [B] or [B, 1].
        bounds: `(low, high)`, each a number, one per control, or None for no bound.
        argmax: An optional formula for the Hamiltonian's maximiser, [B, controls]. It reads
            `s.t`, `s.x`, and the adjoint's `s.y`, `s.z` and `s.r`.
        events: `Payment`, `Reset` and `Exit`. Amounts and payoffs are rewards, [B, 1].
    """

    def __init__(
        self,
        x0: Any,
        horizon: Any,
        controls: Any,
        drift: Any = None,
        diffusion: Any = None,
        jumps: Any = None,
        reward: Any = None,
        terminal_reward: Any = None,
        bounds: Any = None,
        argmax: Any = None,
        brownian_dim: Any = None,
        events: Any = None,
    ) -> None:
        super().__init__(x0, horizon, drift, diffusion, jumps, brownian_dim)
        self.events = checked_events(events, self.horizon)
        if any(isinstance(event, Exercise) for event in self.events):
            raise ValueError("A Control takes no Exercise; only Payment, Reset and Exit.")
        self.controls = whole("controls", controls)
        self.reward = optional_term("reward", reward)
        self.terminal_reward = optional_term("terminal_reward", terminal_reward)
        if reward is None and terminal_reward is None and not self.events:
            raise TypeError("Control needs a reward or a terminal_reward, or events; got none.")
        self.argmax = optional_term("argmax", argmax)
        try:
            low, high = (None, None) if bounds is None else bounds
        except (TypeError, ValueError):
            raise TypeError(f"bounds must be a pair (low, high); got {brief(bounds)}.") from None
        self.bounds = _paired("bounds", self._bound(low, -np.inf), self._bound(high, np.inf))

    def _bound(self, value: Any, default: float) -> Array:
        array = real_array("bounds", default if value is None else value)
        if array.shape not in ((), (1,), (self.controls,)):
            raise ValueError(
                f"Each of bounds must be one number or {self.controls}, one per control; "
                f"got shape {list(array.shape)}."
            )
        return np.broadcast_to(array, self.controls)
