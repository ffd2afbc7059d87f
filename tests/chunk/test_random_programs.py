"""Random programs around a large array agree with their plain form, chunked or warned about."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.chunk.checks import compare
from tests.helpers import by_default, normal, with_backward

pytestmark = pytest.mark.usefixtures("quick_compile")

SOURCES = [
    lambda x, w: x @ w,
    lambda x, w: jnp.einsum("dv,btd->vbt", w, x),
    lambda x, w: x[..., :1] - w[0],
    lambda x, w: (x.reshape(-1, 3) @ w).reshape(6, 4, 2, -1),
]


def _cut(x, axis, start=1, stop=None, stride=1):
    return lax.slice_in_dim(x, start, stop, stride, axis) if x.shape[axis] > 3 else x


def _positions(x, axis):
    return lax.broadcasted_iota(x.dtype, x.shape, axis)


def _last(fun):
    return lambda x, axis: jnp.moveaxis(fun(jnp.moveaxis(x, axis, -1)), -1, axis)


def _lower(x):
    return jnp.eye(x.shape[-1]) + jnp.tri(x.shape[-1]) / x.shape[-1]


def _solved(solve):
    return _last(lambda x: solve(_lower(x), x.reshape(-1, x.shape[-1]).T).T.reshape(x.shape))


def _recurrence(x, axis):
    rows = jnp.moveaxis(x, axis, 0)
    states = lax.scan(lambda h, row: (jnp.tanh(h / 2 + row),) * 2, jnp.zeros_like(rows[0]), rows)[1]
    return jnp.moveaxis(states, 0, axis)


def _without_the_diagonal(x, axis):
    rows = jnp.arange(x.shape[0])
    return x.at[rows, rows % x.shape[1]].set(-1.0) if x.ndim > 1 else x


def _segment_sums(x, axis):
    rows = jnp.moveaxis(x, axis, 0)
    return jax.ops.segment_sum(rows, jnp.arange(len(rows)) * 5 % 2, 2)


def _gram(x, axis):
    columns = jnp.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)[:, :3]
    return columns.T @ columns / len(columns)


#: Each takes the array and one of its axes, and leaves it large.
STEPS = [
    lambda x, axis: jnp.tanh(x),
    lambda x, axis: jax.nn.log_softmax(x, axis),
    lambda x, axis: jax.nn.softplus(x),
    lambda x, axis: x - x.mean(axis, keepdims=True),
    lambda x, axis: x / (1 + (x**2).mean()),
    lambda x, axis: jnp.moveaxis(x, axis, 0),
    lambda x, axis: x.reshape(-1, *x.shape[2:]) if x.ndim > 2 else x,
    lambda x, axis: jnp.expand_dims(x, axis),
    lambda x, axis: _cut(x, axis),
    lambda x, axis: _cut(x, axis, 1) * jnp.cos(_cut(x, axis, 0, -1)),
    lambda x, axis: jnp.cumsum(x, axis) / x.shape[axis],
    lambda x, axis: x + jnp.flip(x, axis) / 2,
    lambda x, axis: jnp.roll(x, 1, axis) * jnp.sin(x),
    lambda x, axis: x * jnp.cos(_positions(x, axis)),
    lambda x, axis: jnp.where(_positions(x, axis) > _positions(x, 0), x, 0.5),
    lambda x, axis: jax.jit(jax.checkpoint(jnp.sin))(x),
    lambda x, axis: x * lax.stop_gradient(jnp.cos(x)),
    lambda x, axis: jnp.concatenate([x, jnp.cos(x)], axis),
    lambda x, axis: jnp.tile(x, [1 + (i == axis) for i in range(x.ndim)]),
    lambda x, axis: jnp.sin(x.ravel()).reshape(x.shape[::-1]),
    lambda x, axis: jaxops.normalize(x + 3, axis=axis),
    _last(lambda x: jaxops.rms_norm(x, jnp.cos(x.reshape(-1, x.shape[-1])[0]))),
    lambda x, axis: x * jax.random.bernoulli(jax.random.key(axis), 0.7, x.shape),
    lambda x, axis: with_backward(lambda g: jnp.clip(g, -0.02, 0.02))(x),
    lambda x, axis: with_backward(lambda g: g + 0.01)(x),
    lambda x, axis: with_backward(lambda g: g - g.mean(axis, keepdims=True))(x),
    lambda x, axis: jnp.interp(x, jnp.linspace(-9, 9, 4), jnp.linspace(-2, 3, 4)),
    lambda x, axis: lax.fori_loop(0, 2, lambda i, x: jnp.sin(x + x.mean(axis, keepdims=True)), x),
    lambda x, axis: lax.map(jnp.tanh, x, batch_size=4),
    _solved(partial(jax.scipy.linalg.solve_triangular, lower=True)),
    _solved(jnp.linalg.solve),
    _recurrence,
    _without_the_diagonal,
]
#: Each makes it small, if the axis is its longest.
ENDS = [
    lambda x, axis: jnp.sin(x).sum(axis),
    lambda x, axis: jax.nn.logsumexp(x, axis),
    lambda x, axis: jnp.cos(x).mean(),
    lambda x, axis: jnp.tensordot(x, jnp.linspace(0, 1, x.shape[axis]), (axis, 0)),
    lambda x, axis: (x**2).mean([i for i in range(x.ndim) if i != axis]),
    lambda x, axis: jnp.take(x, 1, axis),
    lambda x, axis: jax.nn.logsumexp(x),
    lambda x, axis: jaxops.l2_norm(x, axis=axis),
    _segment_sums,
    _gram,
]
TAILS = [
    lambda y: y,
    lambda y: y.mean(),
    lambda y: 1 - (y * jnp.cos(jnp.arange(y.size)).reshape(y.shape)).mean(),
    lambda y: jnp.tanh(y.mean()),
    lambda y: jnp.tanh(y).mean() * y.mean(),
]


def random_program(seed):
    def fun(x, w):
        rng = np.random.default_rng(seed)

        def one_of(choices):
            return choices[rng.integers(len(choices))]

        wide, results = one_of(SOURCES)(x, w), []
        for _ in range(rng.integers(1, 3)):
            for _ in range(rng.integers(4)):
                wide = one_of(STEPS)(wide, int(rng.integers(wide.ndim)))
            results.append(one_of(TAILS)(one_of(ENDS)(wide, int(np.argmax(wide.shape)))))
        return results

    return fun


@pytest.mark.parametrize(
    "seed", [pytest.param(i, marks=[pytest.mark.full] * (i > 1)) for i in range(400)]
)
@by_default(lambda seed: seed < 16 or seed == 373)
def test_a_random_program(rng, seed):
    said, shrunk = compare(
        random_program(seed), normal(rng, 6, 8, 3), normal(rng, 3, 50), tolerances=(1e-3, 2e-4)
    )
    assert said or shrunk >= 2
