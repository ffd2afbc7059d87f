"""Large arrays that a loop or a solver reads in every iteration."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import logsumexp
from jax.scipy.sparse import linalg

import jaxops
from tests.chunk.checks import assert_chunked, compare
from tests.helpers import normal, temporaries, with_backward

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.oldest, pytest.mark.full]

_RNG = np.random.default_rng(0)
X, Y = normal(_RNG, 48, 3), normal(_RNG, 48, 3)


def _squares(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def _sinkhorn(costs, x, y):
    def iteration(g, _):
        f = -logsumexp(g - costs(), 1)
        return -logsumexp(f[:, None] - costs(), 0), None

    return lax.scan(iteration, jnp.zeros(len(y)), length=4)[0].mean()


def _before_the_loop(x, y, wrap=lambda x: x):
    costs = wrap(_squares(x, y))
    return _sinkhorn(lambda: costs, x, y)


def _solved(solve, x, y):
    kernel = jnp.exp(-_squares(x, x)) + 3 * jnp.eye(len(x))
    return solve(kernel, y[:, 0], tol=1e-6)[0] @ y[:, 1]


PROGRAMS = {
    "made in the loop": lambda x, y: _sinkhorn(partial(_squares, x, y), x, y),
    "made before the loop": _before_the_loop,
    "conjugate gradients": partial(_solved, linalg.cg),
    "a solver that transposes": partial(_solved, linalg.bicgstab),
    "made in the solver": lambda x, y: linalg.cg(
        lambda v: jnp.exp(-_squares(x, x)) @ v + 3 * v, y[:, 0]
    )[0],
    "a branch": lambda x, y: lax.cond(x.sum() < 99, jnp.sum, jnp.max, jnp.tanh(x @ y.T)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_chunked_with_the_same_numbers(name):
    assert_chunked(PROGRAMS[name], X, Y, tolerances=(1e-3, 1e-4))


@pytest.mark.parametrize(
    "name", ["made in the loop", "made before the loop", "conjugate gradients"]
)
def test_32768_points_take_less_than_a_gibibyte(name):
    points = jax.ShapeDtypeStruct((32_768, 3), "f4")
    fun = jaxops.chunk(PROGRAMS[name], max_bytes=2**27)
    assert temporaries(jax.value_and_grad(fun, (0, 1)), points, points) < 2**30


def test_a_clip_before_the_loop_sees_the_sum_of_all_iterations():
    clipped = with_backward(lambda g: jnp.clip(g, -1e-3, 1e-3))
    (said,), _ = compare(partial(_before_the_loop, wrap=clipped), X, Y)
    assert "`scan`" in said


def test_an_array_that_would_stay_whole_inside_stays_outside():
    def fun(x, y):
        costs = _squares(x, y)
        return lax.scan(lambda c, _: (jnp.sort(c * costs, None)[99], None), 1.0, length=2)[0]

    (said,), _ = compare(fun, X, Y)
    assert "`scan`" in said
