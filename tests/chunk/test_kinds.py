"""The kinds of programs that people write around a large array."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.scipy import linalg

import jaxops
from jaxops._src.rows.equivalents import _flat_indices
from jaxops._src.rows.graph import Graph
from jaxops._src.rows.inner import Context, jaxpr_of_a_call
from jaxops._src.rows.program import Origin, Part, RowProgram
from jaxops._src.rows.rules import rule_for
from jaxops._src.rows.views import View
from tests.chunk.checks import MAX_BYTES, assert_chunked
from tests.helpers import close, equal, normal, temporaries

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.full]

_RNG = np.random.default_rng(0)
X, Y = normal(_RNG, 200, 3), normal(_RNG, 12, 3)


def _places(x, count):
    return (jnp.arange(len(x)) * 7 + 1) % count


def graph_network(x, y):
    """`x` has a row for each edge, and `y` one for each node."""
    nodes, weights = jnp.tile(y, (1, 4)), jnp.tile(y[:3], (4, 4))
    messages = jnp.tanh(nodes[_places(x, len(y))] @ weights) * x[:, :1]
    return jax.ops.segment_sum(messages, _places(x, len(y) - 1), len(y))


def dropout(x, y):
    weights = jax.nn.softmax(x @ y.T)
    return jnp.where(random.bernoulli(random.key(3), 0.8, weights.shape), weights / 0.8, 0) @ y


def _covariances(x, y):
    def kernel(a, b):
        return jnp.exp(-((a[:, None] - b) ** 2).sum(-1) / 4)

    return kernel(y, y) + jnp.eye(len(y)), kernel(y, x)


def sparse_gp(x, y):
    inducing, cross = _covariances(x, y)
    a = linalg.solve_triangular(jnp.linalg.cholesky(inducing), cross, lower=True)
    return jnp.linalg.slogdet(jnp.eye(len(y)) + a @ a.T)[1] + (a**2).sum(), a @ x[:, 0]


def solves(x, y):
    inducing, cross = _covariances(x, y)
    solved = linalg.cho_solve(linalg.cho_factor(inducing), cross) + jnp.linalg.solve(
        inducing, cross
    )
    return (cross * solved).sum(0)


def recurrent(x, y):
    def cell(state, inputs):
        return jnp.tanh(state @ (y @ y.T) / len(y) + inputs[:, None] * y[:, 0]), None

    return lax.scan(cell, jnp.zeros((len(x), len(y))), jnp.tile(x.T, (4, 1)))[0].sum(1)


def simclr(x, _):
    rows = jnp.arange(len(x))
    scores = (x @ x.T).at[rows, rows].set(-1e9)
    return -jax.nn.log_softmax(scores)[rows, (rows + len(x) // 2) % len(x)].mean()


def _pooled(x, y):
    """Its entries tie, and every column needs all of a large array."""
    features = jnp.tanh(x @ y.T) @ (y @ y.T)
    rounded = features + lax.stop_gradient(jnp.round(features) - features)
    return (
        jnp.round(lax.stop_gradient(features)).min(0),
        jnp.clip(rounded, -99, 99).max(0),
        (features > 9).any(0),
    )


def _iterated(x, y):
    start = lax.stop_gradient(jnp.abs(x @ y.T)) + 1
    root = jax.vmap(partial(lax.while_loop, lambda r: r.max() > 1.1, jnp.sqrt))(start)
    return (root * (x @ y.T)).sum(1)


def _counted(scores):
    count, scores = lax.scan(lambda c, _: ((c[0] + 1, jnp.sin(c[1])), None), (0, scores), length=2)[
        0
    ]
    return count, scores.sum(1)


def _chain(x, y):
    scores = x @ y.T
    for _ in range(1200):
        scores = lax.neg(scores)
    return scores.max(1)


def _our_op(op):
    return lambda x, y: jnp.sin(op(x @ y.T)).reshape(len(x), -1).sum(1)


def _of_all(op):
    return lambda x, y: op(x @ y.T, axis=None)


KINDS = {
    "softmax_cross_entropy": lambda x, y: jaxops.softmax_cross_entropy(
        x @ y.T, _places(x, len(y))
    ).mean(),
    **{
        name: _our_op(partial(getattr(jaxops, name), axis=-1))
        for name in ("l2_norm", "normalize", "std")
    },
    "rms_norm": lambda x, y: jaxops.rms_norm(x @ y.T, y[:, 0]) @ y,
    "layer_norm": lambda x, y: jaxops.layer_norm(x @ y.T, y[:, 0], y[:, 1]) @ y,
    "a graph network": graph_network,
    "logsumexp of all": lambda x, y: jax.nn.logsumexp(x @ y.T),
    "dropout": dropout,
    "a sparse Gaussian process": sparse_gp,
    "solves": solves,
    "a recurrent network": recurrent,
    "interp": lambda x, y: jnp.interp(x @ y.T, jnp.linspace(-4, 4, 3), y[0]).sum(1),
    "SimCLR": simclr,
    "tile": lambda x, y: jnp.sin(
        jnp.tile(x[:, :1], (1, len(y))) - jnp.tile(y[:, 0], (len(x), 1))
    ).sum(1),
}
OTHERS = {
    "a maximum over the rows": _pooled,
    **{
        f"jaxops.{name} of all": _of_all(getattr(jaxops, name))
        for name in ("l2_norm", "std", "logsumexp")
    },
    "a while loop": _iterated,
    "a loop's counter": lambda x, y: _counted(x @ y.T),
    "a long chain": _chain,
    "lax.map": lambda x, y: lax.map(jnp.sort, x @ y.T, batch_size=8)[:, 0],
    "a flat array": lambda x, y: jnp.sin((x @ y.T).ravel()).reshape(len(x), -1).sum(1),
}


@pytest.mark.parametrize("name", KINDS | OTHERS)
def test_it_is_chunked_with_the_same_numbers(name):
    assert_chunked((KINDS | OTHERS)[name], X, Y, tolerances=(1e-3, 2e-4))


@pytest.mark.parametrize("name", [x for x in KINDS if x != "a graph network"])
def test_it_takes_a_fifth_of_the_memory(name):
    shapes = (jax.ShapeDtypeStruct((n, 3), "f4") for n in (8192, 256))
    funs, args = (jaxops.chunk(KINDS[name], max_bytes=2**18), KINDS[name]), list(shapes)
    ours, plain = (
        temporaries(jax.grad(lambda *xs, f=f: jax.tree.leaves(f(*xs))[0].sum(), (0, 1)), *args)
        for f in funs
    )
    assert 5 * ours <= plain


@pytest.mark.parametrize(
    "name", ["logsumexp of all", "layer_norm", "a sparse Gaussian process", "a recurrent network"]
)
def test_second_derivatives(name):
    def curvature(fun):
        def loss(x, y):
            return jnp.sin(jax.tree.leaves(fun(x, y))[0]).sum()

        gradient = jax.grad(loss, (0, 1))
        return jax.jit(jax.grad(lambda *xs: sum(map(jnp.vdot, gradient(*xs), (X, Y))), (0, 1)))(
            X, Y
        )

    close(
        curvature(jaxops.chunk(KINDS[name], max_bytes=MAX_BYTES)),
        curvature(KINDS[name]),
        2e-3,
        2e-3,
    )


def test_flax_attention_draws_the_same_dropout():
    linen = pytest.importorskip("flax.linen")

    def attend(x, y):
        x = x[:40].reshape(2, 20, 1, 3) * y[:2]
        options = {"dropout_rate": 0.3, "dropout_rng": random.key(1)}
        return [
            linen.dot_product_attention(x, x, x, broadcast_dropout=b, **options)
            for b in (False, True)
        ]

    assert_chunked(attend, X, Y)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_the_bits_of_every_width(dtype):
    def fun(keys):
        return jax.vmap(lambda key: random.bits(key, (3, 50, 40), dtype))(keys).max((0, 1, 3))

    with jax.enable_x64(True):
        keys = random.split(random.key(0), 2)
        equal(jaxops.chunk(fun, max_bytes=MAX_BYTES)(keys), fun(keys))


def test_the_index_of_noise_beyond_four_billion_entries():
    shape, place = (70_001, 3, 100_003), (69_999, 2, 99_999)

    graph = Graph(jax.make_jaxpr(lambda: _flat_indices(shape, 0))(), jaxpr_of_a_call)
    program = RowProgram(Context(rule_for).rule, lambda _: Origin.MADE)
    wanted = [Part(y, View.along(range(3), shape)) for y in graph.outputs]
    for part in wanted:
        program.add(part)
    given = {
        x: jnp.array([place[shape.index(x.variable.size)]]) if x.view else x.variable.known
        for x in program.inputs(wanted)
    }
    found = tuple(x.item() for x in program(wanted, given))
    assert found == divmod(int(np.ravel_multi_index(place, shape)), 2**32)


def test_noise_that_does_not_follow_from_the_index_stays_whole():
    with jax.threefry_partitionable(False), pytest.warns(UserWarning, match="draws other noise"):
        close(jaxops.chunk(dropout, max_bytes=MAX_BYTES)(X, Y), dropout(X, Y))


def test_sums_across_chunks_are_carried_in_float32():
    def gram(x):
        features = jnp.tanh(x @ jnp.ones((1, 4), x.dtype))
        return features.T @ features

    ones = jnp.full((8192, 1), 9, jnp.bfloat16)
    equal(jaxops.chunk(gram, max_bytes=64)(ones), np.full((4, 4), 8192))
