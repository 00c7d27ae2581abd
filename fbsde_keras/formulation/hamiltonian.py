"""The Hamiltonian as a function of the control alone, at a batch of states."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.networks.functions import Functions
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.bellman import Bellman
from fbsde_keras.problem.controlled import Controlled
from fbsde_keras.problem.family import Family
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor, finite
from fbsde_keras.simulate.jumps import draw_marks
from fbsde_keras.simulate.noise import SPARE, Noise

CURVATURE_TIME = 1 / 64  # Of the horizon. The value's curvature is read over so much diffusion.
MARKS, DIRECTIONS = SPARE, SPARE + 1


class _Jump(NamedTuple):
    """What the jumps of the family at `place` do to Y under the policy's own u.

    Attributes:
        atoms, changes: Marks that were drawn, and Y's change at them, [draws, B, sources].
        by_block: That change as the value block has it, if it is needed.
        noise: What R says that those marks add to the mean gain by chance, [B, sources].
    """

    family: Family
    place: int
    atoms: Tensor
    changes: Tensor
    by_block: Tensor
    noise: Tensor


class Hamiltonian:
    equation: Controlled
    point: Point

    def terms(self, u: Tensor) -> list[Tensor]:
        """Each [B, 1]. Whatever doesn't depend on u may be missing."""
        raise NotImplementedError

    def misfit(self, point: Point) -> Tensor:
        """A squared error that R should descend, beside what the paths teach it, [B, 1]."""
        return tf.zeros_like(point.t)

    def height(self, u: Tensor) -> Tensor:
        return sum(self.terms(u))

    def slope(self, u: Tensor) -> Tensor:
        """[B, controls]."""
        return runtime.gradient(self.height, tf.identity(u))


class OfAdjoint(Hamiltonian):
    """From the adjoint's Y, Z and R.

    Given Y's x-gradient [B, rows, d], `slope` lets Z and R follow u, as they would in use.
    """

    equation: Adjoint

    def __init__(self, equation: Adjoint, point: Point, gradient: Tensor = None) -> None:
        self.equation, self.point, self._gradient = equation, point, gradient

    def terms(self, u: Tensor) -> list[Tensor]:
        return self.equation.hamiltonian_terms(self.point._replace(u=u))

    def slope(self, u: Tensor) -> Tensor:
        point, moved = self.point, self.point._replace(u=u)
        if self._gradient is not None:
            before, after = (self.equation.exposures(v, self._gradient) for v in (point, moved))
            z, r = tf.nest.map_structure(
                lambda v, a, b: v + b - a, (point.z, point.r), before, after
            )
            moved = moved._replace(z=z, r=r)
        return self.equation.ascent(moved)


class OfValue(Hamiltonian):
    """The reward plus X's generator applied to the value, in the units of `Bellman.gain`.

    Y's gradient comes from Z and its jumps from R, which are learned for just that. The value block
    gives the rest: where W doesn't move X, where u changes sigma or a size, and where jumps have
    marks, since R then needs many jumps to settle.

    Args:
        groups: As for `Functions`.
        draws: How many marks, and directions of W, each state averages over.
        block_alone: Takes everything from the value block, for a second opinion.
        error: Made-up errors for that block: their size [B, 1], and the distance [d] they take.
    """

    equation: Bellman

    def __init__(
        self,
        policy: Functions,
        point: Point,
        groups: int | None,
        noise: Noise,
        draws: int = 1,
        block_alone: bool = False,
        error: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        assert isinstance(policy.equation, Bellman)
        self.equation = equation = policy.equation
        self.point, self._noise, self._draws = point, noise, draws

        def y(x: Tensor) -> Tensor:
            value = finite(policy.value(point.t, x, groups))
            if error is None:
                return value
            away = tf.tanh((x - tf.stop_gradient(point.x)) / error[1])
            return value + error[0] * tf.reduce_mean(away + tf.square(away), 1, keepdims=True)

        self._y = y
        self._here = y(point.x)
        self._gradient = self._y_gradient(block_alone) * equation.sense
        self._jumps = [
            self._jump(family, index, block_alone or family.marked)
            for index, family in enumerate(equation.families)
            if "u" in family.reads
        ]

    def misfit(self, point: Point) -> Tensor:
        """R's distance from the value block's changes under marked jumps.

        A control may make jumps too rare for R to be learned from those that happen.
        """
        total = tf.zeros_like(self._here)
        for jump in (each for each in self._jumps if each.family.marked):
            misses = tf.stop_gradient(jump.changes) - _r_at(
                jump.family, point.r[jump.place], jump.atoms
            )
            total += tf.reduce_mean(tf.square(misses), [0, 2])[:, None]
        return total

    def terms(self, u: Tensor) -> list[Tensor]:
        equation, moved = self.equation, self.point._replace(u=u)
        terms = [equation.reward(moved)]
        if "u" in equation.terms["drift"].reads:
            terms.append(tf.reduce_sum(equation.drift(moved) * self._gradient, 1, keepdims=True))
        if "u" in equation.terms["diffusion"].reads:
            terms.append(self._diffusion(moved))
        for family, _, _, changes, by_block, noise in self._jumps:
            if "u" in family.size_term.reads:
                changes += self._block_changes(family, moved)[0] - by_block
            mean = tf.reduce_mean(equation.gain(changes), 0) - noise
            if family.compensated:
                mean -= family.mean_size(moved).pull(self._gradient[:, None])[:, 0]
            terms.append(tf.reduce_sum(family.rate(moved) * mean, 1, keepdims=True))
        return terms

    def _y_gradient(self, block_alone: bool) -> Tensor:
        """[B, d]. A compiled program drops it if no term reads it."""
        equation, point = self.equation, self.point
        # Where u sets sigma, Z says nothing of the gradient as that nears zero.
        if block_alone or not equation.m or "u" in equation.terms["diffusion"].reads:
            return equation.jacobian(self._y, point.x + 0)[:, 0]
        slope, sigma = equation.jacobian(self._y, point.x + 0), equation.diffusion(point)
        return (slope + sigma.unpull(point.z - sigma.pull(slope)))[:, 0]

    def _diffusion(self, moved: Point) -> Tensor:
        equation, x, total = self.equation, moved.x, 0.0
        time, draws = CURVATURE_TIME * equation.end.tensor, self._draws if equation.m > 1 else 1
        for draw in range(draws):
            signs = tf.sign(self._noise.normal(DIRECTIONS, draw, equation.m))
            move = equation.diffusion(moved).move(signs * tf.sqrt(time))
            total += sum(equation.gain(self._y(x + each) - self._here) for each in (move, -move))
        return total / (2 * time * draws)

    def _jump(self, family: Family, index: int, from_block: bool) -> _Jump:
        r, by_block, atoms = self.point.r[index], None, None
        if from_block or "u" in family.size_term.reads:
            by_block, atoms = self._block_changes(family, self.point)
        if not from_block:
            return _Jump(family, index, atoms, r[None, :, 0, 0], by_block, 0.0)
        noise = tf.reduce_mean(_r_at(family, r, atoms), 0) - r[:, 0, 0]
        return _Jump(family, index, atoms, by_block, by_block, noise * self.equation.sense)

    def _block_changes(self, family: Family, point: Point) -> tuple[Tensor, Tensor]:
        """The value block's change under each source's jump, and its atom: [draws, B, sources]."""
        changes, atoms = [], []
        units = np.eye(family.sources, dtype=self.equation.dtype)[:, None]
        for draw in range(self._draws if len(family.law.atoms) > 1 else 1):
            w, atom = draw_marks(family, self._noise, MARKS, draw, family.any_mark)
            size = family.size(point, w)
            values = tf.concat([self._y(point.x + size.move(unit)) for unit in units], 1)
            changes.append(values - self._here)
            atoms.append(tf.broadcast_to(atom, values.shape))
        return tf.stack(changes), tf.stack(atoms)


def _r_at(family: Family, r: Tensor, atoms: Tensor) -> Tensor:
    basis = tf.gather(family.table.tensor, atoms)[..., :-1]
    return tf.reduce_sum(basis * tf.transpose(r[:, 0], [0, 2, 1]), 3)
