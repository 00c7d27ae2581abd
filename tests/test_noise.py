import numpy as np
import pytest
from helpers import assert_mean, forward
from scipy import stats

import fbsde_keras as fk
from fbsde_keras.marks.law import alias_table
from fbsde_keras.simulate.noise import Noise


def identity(x):
    return x


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_draws_have_their_laws(dtype):
    noise = Noise(3, np.arange(20_000), dtype)
    for name, law in (("uniform", "uniform"), ("normal", "norm"), ("exponential", "expon")):
        draws = getattr(noise, name)(1, 7, 5).numpy()
        assert draws.dtype == dtype
        assert stats.kstest(draws.ravel(), law).pvalue > 1e-4


def test_streams_steps_columns_seeds_and_neighbours_are_uncorrelated():
    paths = np.arange(50_000)
    first = Noise(0, paths, "float64")
    columns = [first.normal(1, 0, 3), first.normal(1, 1, 3), first.normal(2, 0, 3)]
    columns += [
        Noise(1, paths, "float64").normal(1, 0, 3),
        Noise(0, paths + 1, "float64").normal(1, 0, 3),
    ]
    for power in (1, 2):
        correlations = np.corrcoef(np.hstack(columns).T ** power) - np.eye(15)
        assert np.abs(correlations).max() < 4.5 / np.sqrt(len(paths))


def test_alias_table_keeps_every_probability():
    weights = np.array([0.5, 0.3, 0.0, 0.2 - 1e-9, 1e-9])
    thresholds, others = alias_table(weights)
    stay = np.minimum(thresholds / 2**40, 1)
    implied = (stay + np.bincount(others, 1 - stay, len(others))) / len(others)
    np.testing.assert_allclose(implied, np.pad(weights, (0, 3)), atol=1e-12)


@pytest.mark.parametrize("per_step", [1.25, 50])
def test_counts_are_poisson_with_none_dropped(per_step):
    steps, rate = 4, 4 * per_step
    problem = fk.FBSDE(
        [0, 0], 1, jumps=fk.Jumps([rate, rate], 1, compensated=False), terminal=identity
    )
    x, increments = forward(problem, 20_000, steps)
    counts = np.round(increments.jumps[0].basis + per_step).astype(int)
    np.testing.assert_array_equal(x, counts.reshape(steps, -1, 2).sum(0))
    edges = np.unique(stats.poisson.ppf([1e-4, *np.linspace(0.05, 0.95, 10), 1 - 1e-4], per_step))
    observed = np.bincount(np.searchsorted(edges, counts.ravel()), minlength=len(edges) + 1)
    expected = np.diff(stats.poisson.cdf(edges, per_step), prepend=0, append=1) * counts.size
    assert stats.chisquare(observed, expected).pvalue > 1e-4
    assert_mean(counts.ravel(), per_step)


def test_grids_follow_the_same_paths():
    jumps = fk.Jumps(3, lambda s, w: w, stats.norm(0.2, 1))
    problem = fk.FBSDE(0, 1, diffusion=1, jumps=jumps, terminal=identity)
    coarse, fine = (forward(problem, 100, 8 // k, "float64", k)[0] for k in (4, 1))
    np.testing.assert_allclose(coarse, fine, atol=1e-9)
    assert coarse.std() > 1
