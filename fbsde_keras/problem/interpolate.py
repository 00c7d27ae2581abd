"""Curves and surfaces from tables, for use in coefficients."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array, brief, finite_array, real_array, vector
from fbsde_keras.runtime import Tensor

METHODS = ("linear", "previous")


def interpolate(points: Any, values: Any, method: str = "linear") -> Callable[..., Any]:
    """A function from a table in one or more variables, flat beyond its ends.

    The function takes one argument for each variable, and broadcasts them: `vol(s.t, s.x)`.
    Tensors give a tensor, and numbers or arrays give an array.

    Args:
        points: The table's points in one variable, in any order; or a tuple of such lists.
        values: An axis for each variable. With one axis more, of size k, arguments [B, 1] or
            [B, k] give [B, k]: a curve for each of k components.
        method: "linear", or "previous" for steps, in which each value holds from its point on.
    """
    if method not in METHODS:
        raise ValueError(f"method must be 'linear' or 'previous'; got {brief(method)}.")
    several = isinstance(points, list | tuple) and len(points) > 0 and np.ndim(points[0]) > 0
    axes = [vector("points", each) for each in (points if several else [points])]
    table, sizes = np.atleast_1d(finite_array("values", values)), [len(axis) for axis in axes]
    if list(table.shape[: len(axes)]) != sizes or table.ndim > len(axes) + 1:
        raise ValueError(
            f"values must have the shape {sizes}, one for each of the points, or one axis more; "
            f"got {list(table.shape)}."
        )
    for index, axis in enumerate(axes):
        order = np.argsort(axis)
        axes[index], table = axis[order], table.take(order, index)
        if not np.diff(axes[index]).all():
            raise ValueError(f"points must all differ; got {brief(axis.tolist())}.")

    def function(*arguments: Any) -> Any:
        if len(arguments) != len(axes):
            raise TypeError(
                f"this table has {len(axes)} variables, and needs an argument for each; "
                f"got {len(arguments)}"
            )
        tensors = [each for each in arguments if tf.is_tensor(each)]
        dtype = next((each.dtype for each in tensors if each.dtype.is_floating), tf.float64)
        given = (a if tf.is_tensor(a) else real_array("A table's argument", a) for a in arguments)
        result = _look_up(axes, table, [tf.cast(each, dtype) for each in given], method)
        return result if tensors else result.numpy()

    return function


def _look_up(axes: list[Array], table: Array, arguments: list[Tensor], method: str) -> Tensor:
    """The sum over the corners of each argument's cell, of the value there times its weight."""
    dtype = arguments[0].dtype
    strides = np.cumprod([1, *table.shape[:0:-1]])[::-1].tolist()
    columns = np.arange(table.shape[-1], dtype=np.int32) if table.ndim > len(axes) else 0
    flat, total = tf.constant(table.ravel(), dtype), 0
    neighbours = [_neighbours(axis, x, method) for axis, x in zip(axes, arguments, strict=True)]
    for corner in itertools.product(*neighbours):
        place = sum(index * stride for (index, _), stride in zip(corner, strides, strict=False))
        value = tf.gather(flat, place + columns)
        for _, weight in corner:
            value *= weight
        total += value
    return total


def _neighbours(axis: Array, x: Tensor, method: str) -> list[tuple[Tensor, Tensor]]:
    """The indices of the points that x takes its value from, each with its weight."""
    points, last = tf.constant(axis, x.dtype), len(axis) - 1
    # Bisection for the last point at or below x. XLA's own search compares with every point.
    index = tf.zeros_like(x, tf.int32)
    for power in reversed(range(last.bit_length())):
        trial = tf.minimum(index + 2**power, last)
        index = tf.where(tf.gather(points, trial) <= x, trial, index)
    if method == "previous":
        return [(index, tf.ones([], x.dtype))]
    inverse_gaps = tf.constant(np.append(1 / np.diff(axis), 0), x.dtype)
    inside = tf.minimum(tf.maximum(x, points[0]), points[-1])
    share = (inside - tf.gather(points, index)) * tf.gather(inverse_gaps, index)
    return [(index, 1 - share), (tf.minimum(index + 1, last), share)]
