"""The analysis of axes, through `linear_loss`, which refuses a function that mixes tokens."""

import inspect
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax, random, vmap
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._src.ops.chunked.mixing import check_mixing
from jaxops._src.programs.axes import axes
from tests.helpers import close, mesh, normal, run

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.oldest]

CLASSES = 6  # as many as there are tokens in most tests, so that no length tells the axes apart
KEY = np.zeros(2, np.uint32)
TABLE = np.float32(np.eye(CLASSES) + np.arange(CLASSES) / 8)


def _rows(x):
    return jnp.arange(len(x))


def _one_hot(y):
    return jax.nn.one_hot(y, CLASSES)


def _matrices(x):
    halves = x.reshape(-1, 2, 3)
    return halves @ halves.mT + jnp.eye(2)


def _keys(y):
    return vmap(random.key)(y)


def _grown(x):
    return lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x)


def _with_rule(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
    return identity


def _on_devices(fun):
    return jax.shard_map(fun, mesh=mesh(d=2), in_specs=P("d"), out_specs=P("d"))


#: Functions of the logits and the labels. Each returns a tree of arrays with a row for each token.
SINGLY = {
    "indexing": lambda x, y: (
        (x[_rows(x), y], x[np.arange(len(x)), y], x.T[y, _rows(x)], x[:, 2], x[:, ::-1]),
        (x[_rows(x)[:, None], lax.top_k(x, 2)[1]], jnp.take_along_axis(x, y[:, None], 1)),
        (x.at[_rows(x), y].set(x[:, 0]), jnp.zeros(x.shape).at[_rows(x), y].add(2), _one_hot(y)),
    ),
    "classes": lambda x, y: (
        (jnp.sort(x), jnp.cumsum(x, 1), jnp.roll(x, 1, 1), jnp.std(x, 1), abs(jnp.fft.rfft(x))),
        (
            x * TABLE[0],
            x * np.ones((len(x), 1)),
            jnp.asarray(TABLE)[y],
            jnp.pad(x, [(0, 0), (1, 1)]),
        ),
        vmap(jnp.convolve)(x, x[:, :2]),
    ),
    "shapes": lambda x, y: (
        (x.ravel() * jnp.tile(TABLE[0], len(x))).reshape(x.shape),
        x.reshape(-1, 2).sum(1).reshape(len(x), 3),
        x.reshape(2, -1, CLASSES).swapaxes(0, 1).max(-1).T.ravel(),
        jnp.split(jnp.tanh(jnp.concatenate([x, 2 * x])), 2)[1],
    ),
    "loops": lambda x, y: (
        (lax.map(jnp.sum, x), lax.map(jnp.sum, x, batch_size=4)),
        lax.map(lambda i: x[i, y[i]], _rows(x)),
        lax.fori_loop(0, CLASSES, lambda i, total: total + i * x[:, i], jnp.zeros(len(x))),
        vmap(_grown)(lax.stop_gradient(x)),
        lax.map(lambda row: lax.cond(row[0] > 0, jnp.sin, jnp.cos, row), x),
    ),
    "algebra": lambda x, y: (
        (jnp.linalg.cholesky(_matrices(x)), jnp.linalg.eigvalsh(_matrices(x))),
        (jnp.linalg.solve(TABLE, x.T).T, jnp.einsum("na,nb,ab->n", x, x, TABLE)),
    ),
    "noise": lambda x, y: (
        (vmap(random.categorical)(_keys(y), x), vmap(random.gamma)(_keys(y), _one_hot(y) + 1)),
        x * random.normal(KEY, (CLASSES,)),
    ),
    "rules and meshes": lambda x, y: (
        _with_rule(lambda g: g / abs(g).max(1, keepdims=True))(x),
        (_on_devices(jnp.sin)(x), jax.checkpoint(jnp.sin)(x), jaxops.guard(jnp.sin)(x)),
    ),
    "optax": lambda x, y: (
        optax.softmax_cross_entropy_with_integer_labels(x, y),
        optax.losses.multiclass_hinge_loss(x, y),
        optax.losses.multiclass_sparsemax_loss(x, y),
    ),
    "jaxops": lambda x, y: (
        (jaxops.cdist(x, TABLE), vmap(jaxops.embed)(_matrices(x), y)),
        jaxops.linear_loss(lambda z: z.max(1), x, TABLE, where=y > 0),
        (jaxops.softmax_cross_entropy(x, y), jaxops.cosine_similarity(x, TABLE[0])),
        (jaxops.layer_norm(x), jaxops.linear_cross_entropy(x, TABLE, y, where=y > 0, chunk_size=2)),
    ),
}

#: By a part of the message.
MIXING = {
    "combines or moves": [
        lambda x, y: x[:, 0] * y / y.sum(),
        lambda x, y: x - x[0],
        lambda x, y: x.T @ TABLE[0],
        lambda x, y: jnp.roll(x, 6, 0),
        lambda x, y: x @ (x.T @ x),
        lambda x, y: x[y],
        lambda x, y: x[_rows(x)[::-1], y],
        lambda x, y: x.at[0].set(0),
        lambda x, y: x.T.reshape(x.shape),
        lambda x, y: jnp.concatenate([2 * x[:4], x[4:]]),
        lambda x, y: jnp.convolve(x[:, 0], np.ones(3), "same"),
        lambda x, y: lax.scan(lambda a, row: ((row, a[0]), a[1]), (TABLE[0], TABLE[0]), x)[1],
        lambda x, y: lax.fori_loop(0, 2, lambda i, a: (a[1], a[1] - a[1].mean()), (x, x))[0],
        lambda x, y: lax.cond(y.any(), jnp.sin, jnp.cos, x),
        lambda x, y: _grown(x),
        lambda x, y: vmap(lambda row: row - lax.pmean(row, "i"), axis_name="i")(x),
        lambda x, y: _on_devices(lambda rows: rows - lax.pmean(rows, "d"))(x),
        lambda x, y: jaxops.batch_norm(x)[0],
    ],
    "differs from token to token": [
        lambda x, y: _rows(x),
        lambda x, y: x[:, 0] * TABLE[0],
        lambda x, y: x[_rows(x), _rows(x)],
        lambda x, y: jnp.asarray(TABLE)[_rows(x), y],
        lambda x, y: lax.scan(lambda i, row: (i + 1, i * row), 0, x)[1],
        lambda x, y: _on_devices(lambda rows: rows * lax.axis_index("d"))(x),
    ],
    "noise": [
        lambda x, y: random.categorical(KEY, x),
        lambda x, y: random.gamma(KEY, x),
        lambda x, y: vmap(random.categorical)(random.split(KEY, len(x)), x),
    ],
    "number of tokens": [
        lambda x, y: x / len(x),
        lambda x, y: x / jnp.ones(len(x)).sum(),
        lambda x, y: jax.grad(lambda x: jnp.sin(x).mean())(x),
    ],
}


def _check(fun, tokens=6, classes=CLASSES):
    def trace(n):
        types = jax.ShapeDtypeStruct((n, classes), "float32"), jax.ShapeDtypeStruct((n,), "int32")
        return jax.make_jaxpr(fun)(*types)

    return check_mixing(trace, tokens)


def _trace(fun, tokens, transform=lambda f: f, **options):
    def total(hidden):
        return jaxops.linear_loss(fun, hidden, TABLE, np.arange(tokens) % 2, **options).sum()

    return jax.eval_shape(transform(total), np.ones((tokens, CLASSES), np.float32))


def test_the_axes_of_a_product_are_those_of_its_einsum():
    product = partial(lax.dot_general, dimension_numbers=(((2,), (0,)), ((1,), (2,))))
    (eqn,) = jax.make_jaxpr(product)(np.ones((2, 3, 4)), np.ones((4, 5, 3))).eqns
    ((i, b, k), (other_k, j, other_b)), (result,) = axes(eqn)[:2]
    assert (k, other_k, other_b, result) == (None, None, b, (b, i, j))
    assert len({b, i, j, None}) == 4


@pytest.mark.parametrize("kind", SINGLY)
def test_a_function_that_treats_tokens_singly_passes(kind):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "linear_loss")
        assert _check(SINGLY[kind]).gradient_error is None


@pytest.mark.parametrize("kind", ["indexing", "classes", "shapes", "loops", "algebra", "noise"])
@pytest.mark.full
def test_what_passes_has_the_results_of_all_logits(rng, kind):
    def fun(logits, labels):
        parts = jax.tree.leaves(SINGLY[kind](logits, labels))
        return sum(jnp.sin(x.reshape(len(logits), -1)).sum(1) for x in parts)

    hidden, labels = normal(rng, 10, CLASSES), rng.integers(CLASSES, size=10)
    found = run(lambda x: jaxops.linear_loss(fun, x, TABLE, labels, chunk_size=2), hidden)
    close(found, run(lambda x: fun(x @ TABLE, jnp.asarray(labels)), hidden), 1e-4, 1e-4)


@pytest.mark.parametrize("cause", MIXING)
def test_a_function_that_mixes_tokens_is_refused(cause):
    for fun in MIXING[cause]:
        with pytest.raises(ValueError, match=f"mixes tokens.*{cause}"):
            _check(fun)


def _random_step(rng):
    """Lays the logits out anew, acts along one axis, and lays them back; in NumPy or in JAX."""
    order, (cut, axis, action) = rng.permutation(3), rng.integers([3, 3, 6])

    def step(xp, x):
        parts = x.reshape(len(x), 2, 2).transpose(order)
        a, b, c = parts.shape
        x = parts.reshape([(a, b, c), (a * b, c), (a, b * c)][cut])
        along = axis % x.ndim
        places = np.expand_dims(np.arange(x.shape[along]), [i for i in range(x.ndim) if i != along])
        x = (
            x
            + [
                lambda: xp.cumsum(x, along),
                lambda: xp.sort(x, along),
                lambda: xp.roll(x, 1, along),
                lambda: xp.flip(x, along) / 2,
                lambda: x.sum(along, keepdims=True),
                lambda: x * places,
            ][action]()
        )
        return xp.sin(x).reshape(parts.shape).transpose(np.argsort(order)).reshape(-1, 4)

    return step


def test_random_programs_are_refused_just_if_chunks_would_change_them(rng):
    verdicts = []
    for _ in range(40):
        first, second, x = _random_step(rng), _random_step(rng), rng.standard_normal((4, 4))

        def program(xp, x, _=None, first=first, second=second):
            return second(xp, first(xp, x))

        by_token = np.concatenate([program(np, row[None]) for row in x])
        verdicts.append(np.allclose(program(np, x), by_token))
        if verdicts[-1]:
            _check(partial(program, jnp), 4, 4)
        else:
            with pytest.raises(ValueError, match="mixes tokens"):
                _check(partial(program, jnp), 4, 4)
    assert 5 <= sum(verdicts) <= 35


@pytest.mark.parametrize(("tokens", "chunk_size"), [(0, None), (1, None), (6, 1), (4096, None)])
def test_the_message_names_the_line_at_any_size(tokens, chunk_size):
    def fun(logits, gains):
        losses = jax.nn.logsumexp(logits, -1)
        return losses * jax.nn.standardize(gains * 1.0)

    line = inspect.getsourcelines(fun)[1] + 2
    message = f"linear_loss: `fun` mixes tokens at .*test_axes.py:{line}: .*pass it in `per_token`"
    with pytest.raises(ValueError, match=message):
        _trace(fun, tokens, chunk_size=chunk_size)


def test_a_backward_rule_that_mixes_is_refused_once_it_is_needed():
    def fun(logits, labels):
        return _with_rule(lambda g: g / jnp.linalg.norm(g))(logits)[:, 0]

    _trace(fun, 3)
    with pytest.raises(
        ValueError, match=r"a custom derivative in `fun` mixes tokens at .*test_axes"
    ):
        _trace(fun, 3, jax.grad)


def test_an_unknown_primitive_is_not_passed_in_silence():
    unknown = Primitive("unknown")
    unknown.def_abstract_eval(lambda x: x)
    with pytest.warns(UserWarning, match=r"cannot see whether `unknown` at .*test_axes.py"):
        _check(lambda x, y: unknown.bind(x))
    with pytest.raises(ValueError, match="`cumsum` combines"):
        _check(lambda x, y: jnp.cumsum(unknown.bind(x), 0))
