"""`polar` against SciPy and Newton's iteration, above all where singular values repeat."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, stats
from scipy.spatial.transform import Rotation

from jaxops import polar
from tests.helpers import close, equal, f64, inf, normal, run, run_in_float64

pytestmark = pytest.mark.usefixtures("quick_compile")


def _with_values(values, rows, columns):
    u, v = (
        stats.special_ortho_group.rvs(n, random_state=n + k) for k, n in enumerate((rows, columns))
    )
    return np.float32(u[:, : len(values)] * values @ v[: len(values)])


def _by_iteration(a):
    """Newton and Schulz's, which is a polynomial, and so smooth wherever it converges."""
    return jax.lax.fori_loop(0, 40, lambda _, x: 1.5 * x - x @ x.T @ x / 2, a / 8)


def test_a_multiple_of_the_identity():
    found = jax.grad(lambda a: polar(a)[0, 1])(4 * jnp.eye(2))
    equal(found, np.array([[0, 1], [-1, 0]]) / 8)


@pytest.mark.full
@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (3, 5)])
def test_singular_values_at_any_distance(shape):
    for gap in (0, 1e-6, 1e-3, 1):
        a = _with_values([2, 2, 2 + gap], *shape)
        found = run(polar, a)
        close(found[0], linalg.polar(f64(a))[0])
        close(found, run_in_float64(_by_iteration, a))


@pytest.mark.full
@pytest.mark.parametrize("shape", [(3, 3), (4, 3)])
def test_higher_derivatives_where_they_repeat(rng, shape):
    a, weights, along = _with_values([2, 2, 2], *shape), *normal(rng, 2, *shape)

    def derivatives(fun):
        def loss(a):
            return jnp.sin(fun(a) * weights).sum()

        third = jax.grad(jax.grad(jax.grad(lambda t: loss(a + t * along))))
        return jax.jit(lambda: (jax.hessian(loss)(a), third(0.0)))()

    close(derivatives(polar), derivatives(_by_iteration), 1e-4, 1e-5)


@pytest.mark.parametrize("scale", [1e-36, 1e-20, 1e20, 1e37])
def test_any_scale(scale):
    a = _with_values([1, 2, 2], 4, 3)
    y, da = run(polar, a * np.float32(scale), g=min(scale, 1) * 1e10 if scale < 1 else 1e10)
    expected = run_in_float64(_by_iteration, a, g=1)
    close((y, f64(da) * max(scale, 1) / 1e10), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("values", [[3, 2, 1], [3, 2, -1], [2, 2, -1], [2, 2, 0]])
def test_the_nearest_rotation(values):
    def kabsch(a):
        return Rotation.align_vectors(a.T, np.eye(3))[0].as_matrix()

    a, g = _with_values(values, 3, 3), np.arange(9.0).reshape(3, 3)
    y, vjp = jax.vjp(partial(polar, proper=True), a)
    steps = 1e-6 * np.eye(9).reshape(9, 3, 3)
    derivatives = [np.vdot(g, kabsch(a + step) - kabsch(a - step)) / 2e-6 for step in steps]
    close((y, vjp(np.float32(g))[0]), (kabsch(f64(a)), np.reshape(derivatives, (3, 3))), 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("values", "rows", "proper"),
    [([0, 0, 0], 3, False), ([2, 1, 0], 4, False), ([2, 0, 0], 3, True), ([2, 1, -1], 3, True)],
)
def test_where_it_is_not_unique(values, rows, proper):
    a = _with_values(values, rows, 3)
    y, da = run(partial(polar, proper=proper), a)
    close(y.T @ y, np.eye(3))
    close(np.vdot(y, a), np.float32(sum(values)))  # no such matrix is nearer
    assert np.abs(da).max() < 10
    assert not proper or np.linalg.det(y) > 0


def test_one_matrix_that_is_not_finite_spoils_no_other(rng):
    a = normal(rng, 2, 3, 2)
    a[0, 0, 0] = inf
    y = polar(a)
    assert np.isnan(y[0]).all()
    close(y[1], linalg.polar(f64(a[1]))[0])


def test_refusals():
    with pytest.raises(ValueError, match=r"polar: `a` must have shape \(..., rows, columns\)"):
        polar([1, 2])
    with pytest.raises(ValueError, match=r"polar: `a` must .*n, n\) under `proper=True`"):
        polar(np.ones((3, 2)), proper=True)
    with pytest.raises(TypeError, match="polar: `proper` must be True or False"):
        polar(np.eye(2), proper="yes")
