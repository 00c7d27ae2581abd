"""A jump family in tensor form: its rates, its sizes, and integrals of the size over marks."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from scipy import linalg

from fbsde_keras.equation.coefficient import Coefficient, Shape
from fbsde_keras.equation.layout import Loading
from fbsde_keras.equation.levy import LevyDensity
from fbsde_keras.equation.marks import UNMARKED, Basis, tabulate
from fbsde_keras.equation.problem import Jumps, Term
from fbsde_keras.equation.state import Point
from fbsde_keras.errors import Array, brief
from fbsde_keras.runtime import Tensor

MOST_NODES = 12
HEAVIEST_TAIL = 0.05


class Family:
    """The sources of one `Jumps`.

    As a function of the mark, a size nearly always lies in a space of few dimensions: one, for
    x (e^w - 1). Its values at that many `nodes` then give every integral over the marks.

    Attributes:
        nodes: Those marks, [Q].
        interpolation: The size at each atom of the law from the sizes at the nodes, [atoms, Q].
        projection: The size's coefficients in the basis from the same, [Q, basis].
        shape: How the size varies with the mark, roughly, as a unit vector in the basis.
    """

    def __init__(
        self,
        jumps: Jumps,
        prefix: str,
        coefficient: Callable[[str, Term], Coefficient],
        horizon: float,
        distortion: float,
    ) -> None:
        self.compensated = jumps.compensated
        self.marked = jumps.marks is not None
        self.rate_term = coefficient(f"{prefix}rate", jumps.rate)
        self.size_term = coefficient(f"{prefix}size", jumps.size)
        self.sources = 1 if callable(jumps.rate) else len(jumps.rate)
        if isinstance(jumps.marks, LevyDensity):
            slowest = 1.0 if callable(jumps.rate) else min(jumps.rate[jumps.rate > 0], default=1.0)
            self.law = jumps.marks.tabulate(horizon * slowest, distortion)
        else:
            self.law = tabulate(jumps.marks) if self.marked else UNMARKED
        self.basis = Basis(self.law, 1 + self.marked)
        self._interpolate(np.ones(1), np.ones((len(self.law.atoms), 1)))
        self.diagonal = False

    @property
    def reads(self) -> set[str]:
        return self.rate_term.reads | self.size_term.reads

    @property
    def exact(self) -> bool:
        """Whether so few nodes fitted all the probes that they should fit other states too."""
        return len(self.nodes) <= MOST_NODES // 3

    def rate(self, point: Point) -> Tensor:
        """Each source's total mass, [B or 1, sources]."""
        return self.rate_term((point,)) * self.law.mass

    def size(self, point: Point, w: Tensor | float) -> Loading:
        """The jumps at marks [B, sources], or at one mark for all."""
        if not tf.is_tensor(w):
            w = tf.fill([point.x.shape[0], self.sources], tf.constant(w, point.x.dtype))
        values = self.size_term((point, w))
        if len(values.shape) == 3:
            return Loading(values)
        values = tf.broadcast_to(values, [values.shape[0], point.x.shape[1]])
        return Loading(values if self.diagonal else values[..., None])

    def node_sizes(self, point: Point) -> list[Loading]:
        return [self.size(point, float(node)) for node in self.nodes]

    def mean_size(self, point: Point, weights: Array | None = None) -> Loading:
        """The sizes summed with `weights` on the law's atoms; by default, their mean."""
        shares = (self.law.weights if weights is None else weights) @ self.interpolation
        sizes = self.node_sizes(point)
        return Loading(sum(float(a) * s.values for a, s in zip(shares, sizes, strict=True)))

    def pull(self, point: Point, slope: Tensor) -> Tensor:
        """R's coefficients [B, rows, basis, sources] if Y were linear with slope [B, rows, d]."""
        pairs = zip(self.node_sizes(point), self.projection, strict=True)
        return sum(size.finite().pull(slope)[:, :, None] * row[:, None] for size, row in pairs)

    def check_shapes(self, d: int) -> None:
        """Settles how the size is stored, once its shape is measured."""
        sources = self.sources
        self.diagonal = sources == d and len(self.size_term.shape) < 2
        shapes: list[Shape] = [(d, sources)]
        expected = f"[B, d, l] = [B, {d}, {sources}]"
        if sources in (1, d):
            shapes += [(d,)] + [(1,)] * ("x" not in self.size_term.reads)
            expected += f" or [B, {d}]"
        self.size_term.expect(expected, *shapes)
        if self.size_term.shape == (1,) and sources not in (1, d):
            raise ValueError(f"{self.size_term.name} must give {expected}; got one number.")

    def check_rate(self, value: Array) -> None:
        if (value < 0).any():
            raise ValueError(
                f"{self.rate_term.name} must be zero or more; got {brief(value.tolist())} at x0."
            )

    def fit(self, probes: Point, basis_size: int) -> None:
        """Chooses the basis and the nodes. The first of `probes` is the start."""
        self.basis = Basis(self.law, basis_size)
        if len(self.law.atoms) == 1:
            self._interpolate(self.law.atoms, np.ones((1, 1)))
            return
        unread = {field: None for field in "zr" if field not in self.size_term.reads}
        probes = probes._replace(**unread)
        curves = [self._curves(probes, index) for index in range(probes.x.shape[0])]
        self._check_moments(curves[0], True)
        samples = np.concatenate([curve for curve in curves if np.isfinite(curve).all()])
        self._check_moments(samples, False)
        root = np.sqrt(self.law.weights)
        norms = np.linalg.norm(samples * root, axis=1)
        samples = samples[norms > 0] / norms[norms > 0, None] if norms.any() else samples[:1] + 1
        _, strengths, shapes = np.linalg.svd(samples * root, full_matrices=False)
        noise = 100 * np.finfo(self.size_term.dtype).eps
        rank = min(MOST_NODES, int((strengths > noise * strengths[0]).sum()))
        picked = linalg.qr(shapes[:rank], mode="r", pivoting=True)[1][:rank]
        self._interpolate(self.law.atoms[picked], np.linalg.lstsq(samples[:, picked], samples)[0].T)

    def _interpolate(self, nodes: Array, interpolation: Array) -> None:
        self.nodes, self.interpolation = nodes, interpolation
        self.projection = (interpolation.T * self.law.weights) @ self.basis.table
        self.shape = self.projection[0] / (np.linalg.norm(self.projection[0]) or 1.0)

    def _curves(self, probes: Point, index: int) -> Array:
        """Two random mixtures of the size's entries at one probe, over all atoms: [2, atoms]."""
        atoms, entries = self.law.atoms, int(np.prod(self.size_term.shape))
        mixing = np.random.RandomState(index).normal(size=(entries, 2))
        widest = max(
            entries, *(int(np.prod(v.shape[1:])) for v in tf.nest.flatten(probes) if v is not None)
        )
        parts = []
        for marks in np.array_split(atoms, min(len(atoms), 1 + len(atoms) * widest // 2**22)):
            point = probes.map(functools.partial(tf.gather, indices=np.full(len(marks), index)))
            w = tf.constant(np.repeat(marks[:, None], self.sources, 1), self.size_term.dtype)
            values = self.size_term((point, w)).numpy().reshape(-1, entries)
            with np.errstate(invalid="ignore"):
                parts.append(np.broadcast_to(values @ mixing, (len(marks), 2)))
        return np.concatenate(parts).T

    def _check_moments(self, curves: Array, at_start: bool) -> None:
        name = self.size_term.name
        if np.isnan(curves).any() and at_start:
            mark = self.law.atoms[np.isnan(curves).any(0)]
            raise ValueError(
                f"{name} must have a finite mean, but at x0 it is not finite for marks such as "
                f"w = {mark[np.abs(mark).argmin()]:g}."
            )
        for power, moment in ((1, "mean"), (2, "variance")):
            for curve in np.abs(curves) ** power:
                if np.isinf(curve).any() or self.law.tail_share(curve) > HEAVIEST_TAIL:
                    raise ValueError(
                        f"{name} has no finite {moment} under its marks, or one that rests on "
                        "jumps rarer than 1 in 10^8. Use lighter tails, or bound the size."
                    )
