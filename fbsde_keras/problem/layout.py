"""Matrices that are often diagonal, stored so that the diagonal case costs only its diagonal."""

from typing import NamedTuple

import tensorflow as tf

from fbsde_keras.runtime import Tensor, finite


def solve_psd(gram: Tensor, rows: Tensor) -> Tensor:
    """rows [B, ., k] times the inverse of a covariance [B or 1, k, k] that may be singular."""
    scale = tf.math.divide_no_nan(tf.ones([], gram.dtype), tf.sqrt(tf.linalg.diag_part(gram)))[
        :, None
    ]
    ridge = (1e-5 if gram.dtype == tf.float32 else 1e-10) * tf.eye(gram.shape[-1], dtype=gram.dtype)
    factor = tf.linalg.cholesky(gram * scale * tf.linalg.matrix_transpose(scale) + ridge)
    solved = tf.linalg.cholesky_solve(factor, tf.linalg.matrix_transpose(rows * scale))
    return tf.linalg.matrix_transpose(solved) * scale


class Loading(NamedTuple):
    """How k noises move X: a matrix [B, d, k], or its diagonal [B, d]. B may be 1."""

    values: Tensor

    @property
    def diagonal(self) -> bool:
        return len(self.values.shape) == 2

    def finite(self) -> "Loading":
        return Loading(finite(self.values))

    def move(self, noise: Tensor) -> Tensor:
        """Noises [B, k] to a move of X [B, d]."""
        if self.diagonal:
            return self.values * noise
        if self.values.shape[0] == 1:
            return tf.matmul(noise, self.values[0], transpose_b=True)
        return tf.reduce_sum(self.values * noise[:, None, :], 2)

    def variance(self) -> Tensor:
        """Of each component's move under unit noises, [B, d]."""
        squares = tf.square(self.values)
        return squares if self.diagonal else tf.reduce_sum(squares, 2)

    def pull(self, slope: Tensor) -> Tensor:
        """Gradients in x [B, rows, d] to exposures to the noises [B, rows, k]."""
        if self.diagonal:
            return slope * self.values[:, None, :]
        if self.values.shape[0] == 1:
            return tf.tensordot(slope, self.values[0], 1)
        if slope.shape[1] == 1:
            return tf.reduce_sum(slope[..., None] * self.values[:, None], 2)
        return tf.matmul(slope, self.values)

    def unpull(self, exposure: Tensor) -> Tensor:
        """The smallest gradients [B, rows, d] whose `pull` is nearest to `exposure`."""
        if self.diagonal:
            return tf.math.divide_no_nan(exposure, self.values[:, None, :])
        matrix = self.values
        return tf.matmul(
            solve_psd(tf.matmul(matrix, matrix, transpose_a=True), exposure),
            matrix,
            transpose_b=True,
        )

    def trace(self, z: Tensor) -> Tensor:
        """tr(loading^T z) as [B, 1], for z [B, d, k] or a diagonal z stored as [B, 1, d]."""
        if not self.diagonal:
            return tf.reduce_sum(self.values * z, [1, 2])[:, None]
        entries = z[:, 0] if z.shape[1] == 1 else tf.linalg.diag_part(z)
        return tf.reduce_sum(self.values * entries, 1, keepdims=True)

    def matrix(self) -> Tensor:
        """[B, d, k], whatever the storage."""
        return tf.linalg.diag(self.values) if self.diagonal else self.values


class Rows(NamedTuple):
    """The storage of Z, R and Jacobians, which have a row for each of Y's n components.

    In a separable problem component j depends on component j alone. These matrices are then
    diagonal, and are stored as one row.
    """

    n: int
    separable: bool = False

    @property
    def stored(self) -> int:
        return 1 if self.separable else self.n

    def total(self, matrix: Tensor) -> Tensor:
        """Row sums: [B, stored, k] to [B, n]."""
        return matrix[:, 0] if self.separable else tf.reduce_sum(matrix, 2)

    def across(self, column: Tensor) -> Tensor:
        """One number per row, [B, n], shaped to multiply [B, stored, k]."""
        return column[:, None, :] if self.separable else column[:, :, None]

    def full(self, matrix: Tensor) -> Tensor:
        """[B, stored, k] to [B, n, k]; leading axes pass through."""
        if self.separable and matrix.shape[-1]:
            return matrix * tf.eye(self.n, dtype=matrix.dtype)
        return tf.broadcast_to(matrix, [*matrix.shape[:-2], self.n, matrix.shape[-1]])

    def identity(self, batch: int, dtype: str) -> Tensor:
        """[B, stored, n]."""
        unit = tf.ones([1, self.n], dtype) if self.separable else tf.eye(self.n, dtype=dtype)
        return tf.tile(unit[None], [batch, 1, 1])

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """The matrix product of two [B, stored, n]."""
        return left * right if self.stored == 1 else tf.matmul(left, right)

    def copies(self, value: Tensor) -> Tensor:
        """Each path once per stored row, so that one backward pass gives a whole Jacobian."""
        if self.stored == 1:
            return value
        batch, *rest = value.shape
        tiled = tf.broadcast_to(value[:, None], [batch, self.stored, *rest])
        return tf.reshape(tiled, [batch * self.stored, *rest])

    def own(self, value: Tensor) -> Tensor:
        """Of outputs [B * stored, n] for `copies`, the one that each copy is for: [B, n]."""
        if self.stored == 1:
            return value
        square = tf.reshape(value, [-1, self.n, self.n])
        return tf.reduce_sum(square * tf.eye(self.n, dtype=value.dtype), 2)

    def stack(self, value: Tensor) -> Tensor:
        """[B * stored, ...] to [B, stored, ...]."""
        return tf.reshape(value, [value.shape[0] // self.stored, self.stored, *value.shape[1:]])
