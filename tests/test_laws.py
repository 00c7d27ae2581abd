"""The tables of SciPy's laws and of scenarios."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from scipy.stats._distr_params import distcont, distdiscrete

import fbsde_keras as fk
from fbsde_keras.marks.given import law_of


def table(marks):
    return law_of(fk.Jumps(1, 0, marks).marks, 1, 1e-3)[0]


def assert_same_law(marks):
    """The table's distribution function, at the middles of its cells."""
    law = table(marks)
    cumulative = np.cumsum(law.weights)
    places = np.searchsorted(cumulative, [0.01, 0.3, 0.6, 0.99])
    if law.widths is None:
        atoms = law.atoms[places]  # Those of a shifted lattice may have been rounded down.
        found, exact = cumulative[places], marks.cdf(atoms + 1e-9 * (atoms % 1))
    else:
        found, exact = (cumulative - law.weights / 2)[places], marks.cdf(law.atoms[places])
    np.testing.assert_allclose(found, np.ravel(exact), atol=2e-6 + law.left_out)


class Narrow(stats.rv_continuous):
    def _pdf(self, w):
        return stats.norm.pdf(w, -0.1, 0.05)


NORMAL, GAMMA = stats.Normal(), stats.make_distribution(stats.gamma)(a=2)
AWKWARD = {
    "truncated": stats.truncate(NORMAL, -1, 2),
    "exponentiated": stats.exp(NORMAL),
    "folded": stats.abs(NORMAL + 1),
    "reflected": 1 - 3 * GAMMA,
    "inverted": 1 / GAMMA,
    "ranked": stats.order_statistic(NORMAL, r=2, n=5),
    "with one formula": stats.make_distribution(stats.triang)(c=0.2),
    "shifted lattice": stats.poisson(3, loc=0.1),
    "boxed parameter": stats.norm([[0.0]], 0.1),
    "searched for": stats.norminvgauss(1.25, 0.5),
    "searched for in vain": stats.norminvgauss(20, -5, 1e3, 0.01),
    "periodic": stats.vonmises(4),
    "a density alone": Narrow()(),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_scalar_laws(name):
    assert_same_law(AWKWARD[name])


@pytest.mark.long
@pytest.mark.parametrize(("name", "shapes"), distcont + distdiscrete, ids=str)
def test_scipys_catalogue(name, shapes):
    assert_same_law(getattr(stats, name)(*shapes))


def test_a_law_with_no_quantile_formula_keeps_its_far_tail():
    marks = stats.exponnorm(1.5)
    law = table(marks)
    beyond = np.cumsum(law.weights[::-1])[::-1] - law.weights / 2 + law.left_out
    np.testing.assert_allclose(marks.sf(law.atoms[-400:]), beyond[-400:], rtol=1e-3)


LOADINGS = np.random.default_rng(0).normal(size=(7, 2))
SINGULAR = LOADINGS @ LOADINGS.T
KERNEL = stats.gaussian_kde(LOADINGS.T)
DIRICHLET, COUNTS = stats.dirichlet([0.5, 2, 3]), stats.multinomial(4, [0.2, 0.8 - 1e-7, 1e-7])
VECTORS = {
    "singular": (stats.multivariate_normal(np.arange(7), SINGULAR, True), np.arange(7), SINGULAR),
    "student": (stats.multivariate_t([1, 2], np.eye(2), df=6), [1, 2], 1.5 * np.eye(2)),
    "dirichlet": (DIRICHLET, DIRICHLET.mean(), DIRICHLET.cov()),
    "counts": (COUNTS, COUNTS.mean(), COUNTS.cov()),
    "kernel": (KERNEL, LOADINGS.mean(0), np.cov(LOADINGS.T, bias=True) + KERNEL.covariance),
    "drawn": (stats.uniform_direction(3), np.zeros(3), np.eye(3) / 3),
}


@pytest.mark.parametrize("name", VECTORS)
def test_vector_laws_keep_their_moments(name):
    """Plain draws are within four standard errors of 2^18, and Sobol points ten times closer."""
    marks, mean, covariance = VECTORS[name]
    law, spread = table(marks), np.sqrt(np.diag(covariance))
    scores, error = (law.atoms - mean) / spread, 4 * 2**-9 * (1 if name == "drawn" else 0.1)
    np.testing.assert_allclose(law.weights @ scores, 0, atol=error)
    found = (scores.T * law.weights) @ scores
    np.testing.assert_allclose(found, covariance / np.outer(spread, spread), atol=2 * error)


def test_a_normal_table_reaches_its_tails_and_can_be_aimed_at_one():
    law = table(stats.multivariate_normal([0, 0]))
    beyond = law.atoms.sum(1) > 4.5 * 2**0.5
    assert beyond.sum() > 40
    aimed = law.aimed(law.weights * beyond)
    found = aimed.weights @ (aimed.atoms.sum(1) > 4.5 * 2**0.5)
    assert found == pytest.approx(special.ndtr(-4.5), rel=0.01)


def test_scenarios_are_the_same_law_in_any_container_and_order():
    days = np.array([[-3, 1], [2, 0], [-3, 1], [5, -4]])
    frame = pd.DataFrame({"a": pd.array(days[:, 0], "Int64"), "b": days[:, 1].astype("float32")})
    law, identity = law_of(fk.Jumps(1, 0, days.astype(float)).marks, 1, 1e-3)
    assert sorted(law.weights) == [0.25, 0.25, 0.5]
    for given in (days, days.tolist(), days[::-1], np.asfortranarray(days), frame):
        other, same = law_of(fk.Jumps(1, 0, given).marks, 1, 1e-3)
        assert (other.atoms == law.atoms).all() and (same == identity).all()
    assert table(frame["a"]).atoms.tolist() == [-3, 2, 5]
    with pytest.raises(TypeError, match="no column of dates"):
        table(frame.assign(day=pd.Timestamp("2020-03-16")))
