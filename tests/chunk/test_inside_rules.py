"""Large arrays inside a custom rule, or inside a library's own primitive."""

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from jax import lax
from ott.geometry.pointcloud import PointCloud
from ott.solvers import linear

import jaxops
from tests.chunk.checks import MAX_BYTES, assert_chunked, compare
from tests.helpers import close, mesh, normal, temporaries

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.oldest, pytest.mark.full]

_RNG = np.random.default_rng(0)
X, Y = normal(_RNG, 48, 3), normal(_RNG, 48, 3)


def _product(x, y):
    return jnp.tanh(x @ y.T) @ y


@jax.custom_vjp
def _clipped(x, y):
    return _product(x, y), (x @ y.T).argmax(1)


def _clipped_forward(x, y):
    """It has a value of its own, and large residuals."""
    value, pull_back = jax.vjp(_product, x, y)
    return (2 * value, (x @ y.T).argmax(1)), pull_back


_clipped.defvjp(_clipped_forward, lambda pull_back, g: pull_back(jnp.clip(g[0], -0.1, 0.1)))

_doubled = jax.custom_jvp(_product)
_doubled.defjvp(lambda xs, dxs: (_doubled(*xs), 2 * jax.jvp(_product, xs, dxs)[1]))


def _conjugate_gradients(x, y):
    def product(v):
        return jnp.exp(-((x[:, None] - x) ** 2).sum(-1)) @ v + 3 * v

    vector = jax.ShapeDtypeStruct((len(x),), x.dtype)
    operator = lineax.FunctionLinearOperator(product, vector, lineax.positive_semidefinite_tag)
    return lineax.linear_solve(operator, y[:, 0], lineax.CG(1e-5, 1e-5)).value @ y[:, 1]


def _transport(x, y):
    return linear.solve(PointCloud(x, y, epsilon=0.5)).reg_ot_cost


@pytest.mark.parametrize("fun", [_clipped, _doubled, _transport])
def test_it_is_chunked_with_the_same_numbers(fun):
    assert_chunked(fun, X, Y, tolerances=(1e-3, 1e-4))


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, lambda f: lambda *xs: jax.vmap(f)(*(x[None] for x in xs))],
    ids=["plain", "vmap"],
)
def test_a_solver_of_lineax_gives_the_same_numbers(wrap):
    assert compare(_conjugate_gradients, X, Y, wrap=wrap, tolerances=(1e-3, 1e-4))[0] == []


@pytest.mark.parametrize("fun", [_conjugate_gradients, _transport])
def test_32768_points_take_less_than_a_gibibyte(fun):
    points = jax.ShapeDtypeStruct((32_768, 3), "f4")
    step = jax.value_and_grad(jaxops.chunk(fun, max_bytes=2**27), (0, 1))
    assert temporaries(step, points, points) < 2**30


def test_forward_mode_and_second_derivatives_follow_the_rule():
    def derivatives(fun):
        gradient = jax.grad(lambda x: jnp.sin(fun(x, Y)).sum())
        return jax.jvp(fun, (X, Y), (Y, X))[1], jax.jvp(gradient, (X,), (Y,))[1]

    ours = jaxops.chunk(_doubled, max_bytes=MAX_BYTES)
    close(
        jax.jit(lambda: derivatives(ours))(), jax.jit(lambda: derivatives(_doubled))(), 1e-3, 1e-3
    )


def _in_a_shard_map(fun):
    specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}
    return jax.shard_map(
        lambda x, y: fun(x, lax.pcast(y, "data", to="varying")), mesh=mesh(data=2), **specs
    )


AROUND = {
    "vmap": lambda fun: lambda x, y: jax.vmap(fun, (0, None))(jnp.stack([x, -x]), y),
    "scan": lambda fun: (
        lambda x, y: lax.scan(lambda x, _: (fun(x, y)[0] / 9, None), x, length=2)[0]
    ),
    "checkpoint": jax.checkpoint,
    "shard_map": _in_a_shard_map,
    "chunk": lambda fun: jaxops.chunk(fun, max_bytes=MAX_BYTES // 2),
}


@pytest.mark.parametrize("name", AROUND)
def test_a_clipping_rule_under_another_transform(name):
    x = np.concatenate([X, Y, X - Y])
    assert compare(_clipped, x, Y, wrap=AROUND[name], tolerances=(1e-3, 1e-4))[0] == []
