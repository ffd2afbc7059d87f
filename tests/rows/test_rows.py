"""The row program, through `linear_loss`: it gives the plain function's numbers, or refuses."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export, lax, random, vmap
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._src.jaxprs.primitives import axes
from tests.helpers import close, mesh, normal, pull, run, with_backward

pytestmark = [pytest.mark.usefixtures("quick_compile")]

CLASSES = 6  # as many as there are tokens in most tests, so that no length tells the axes apart
KEY = np.zeros(2, np.uint32)
TABLE = np.float32(np.eye(CLASSES) + np.arange(CLASSES) / 8)


def _rows(x):
    return jnp.arange(x.shape[0])


def _one_hot(y):
    return jax.nn.one_hot(y, CLASSES)


def _matrices(x):
    halves = x.reshape(-1, 2, 3)
    return halves @ halves.mT + jnp.eye(2)


def _keys(y):
    return vmap(random.key)(y)


def _grown(x):
    return lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x)


def _on_devices(fun):
    return jax.shard_map(fun, mesh=mesh(d=2), in_specs=P("d"), out_specs=P("d"))


_user_op = jaxops.rules.define(
    lambda x, scale: (jnp.sin(x * scale), None),
    lambda g, _, x, scale: (2 * g * scale * jnp.cos(x * scale), g * x * jnp.cos(x * scale)),
)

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
        jnp.sin(jnp.concatenate([x, 2 * x])).reshape(2, *x.shape).sum(0),
    ),
    "loops": lambda x, y: (
        (
            lax.map(jnp.sum, x),
            lax.map(jnp.sum, x, batch_size=4),
            lax.map(jnp.ravel, x, batch_size=5),
        ),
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
        with_backward(lambda g: g / abs(g).max(1, keepdims=True))(x),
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
    "positions": lambda x, y: (
        (_rows(x) * x[:, 0], x[:, 0] * TABLE[0], x[_rows(x), _rows(x)]),
        (jnp.asarray(TABLE)[_rows(x), y], x * jnp.arange(x.size).reshape(x.shape)),
        (jnp.concatenate([2 * x[:4], x[4:]]), x * jnp.cumsum(_rows(x))[:, None]),
        _on_devices(lambda rows: rows * lax.axis_index("d"))(x),
    ),
    "the count": lambda x, y: (
        (x / len(x), x / jnp.ones(len(x)).sum(), jax.grad(lambda x: jnp.sin(x).mean())(x)),
        with_backward(lambda g: g / len(g))(x),
    ),
    "one key": lambda x, y: (
        (random.categorical(KEY, x), x * random.normal(KEY, x.shape, jnp.bfloat16)),
        vmap(random.categorical)(random.split(KEY, len(x)), x),
    ),
    "shared operands": lambda x, y: (
        jaxops.layer_norm(x, jnp.sin(TABLE[0]) * x.shape[1]),
        _user_op(x, 2.0),
    ),
}

MIXING = [
    lambda x, y: x[:, 0] * y / y.sum(),
    lambda x, y: x - x[0],
    lambda x, y: x.T @ TABLE[0],
    lambda x, y: jnp.roll(x, 1, 0),
    lambda x, y: x @ (x.T @ x),
    lambda x, y: x[y],
    lambda x, y: x[_rows(x)[::-1], y],
    lambda x, y: x.at[0].set(0),
    lambda x, y: x.T.reshape(x.shape),
    lambda x, y: jnp.convolve(x[:, 0], np.ones(3), "same"),
    lambda x, y: lax.scan(lambda a, row: ((row, a[0]), a[1]), (TABLE[0], TABLE[0]), x)[1],
    lambda x, y: lax.fori_loop(0, 2, lambda i, a: (a[1], a[1] - a[1].mean()), (x, x))[0],
    lambda x, y: lax.cond(y.any(), jnp.sin, jnp.cos, x),
    lambda x, y: _grown(x),
    lambda x, y: vmap(lambda row: row - lax.pmean(row, "i"), axis_name="i")(x),
    lambda x, y: _on_devices(lambda rows: rows - lax.pmean(rows, "d"))(x),
    lambda x, y: jaxops.batch_norm(x)[0],
    lambda x, y: random.gamma(KEY, x * y.sum()),
]


def _as_losses(fun):
    def losses(logits, labels):
        parts = jax.tree.leaves(fun(logits, labels))
        return sum(jnp.sin(x.reshape(logits.shape[0], -1).astype(float)).sum(1) for x in parts)

    return losses


def _trace(fun, tokens=6, transform=lambda f: f, classes=CLASSES, **options):
    def total(hidden):
        args = hidden, TABLE[:, :classes], np.arange(tokens) % 2
        return jaxops.linear_loss(_as_losses(fun), *args, **options).sum()

    return jax.eval_shape(transform(total), np.ones((tokens, CLASSES), np.float32))


def _agrees(fun, hidden, labels, kernel=TABLE, **options):
    found = run(
        lambda x: jaxops.linear_loss(fun, x, kernel, labels, chunk_size=2, **options), hidden
    )
    close(found, run(lambda x: fun(x @ kernel, jnp.asarray(labels)), hidden), 1e-4, 1e-4)


def test_the_axes_of_a_product_are_those_of_its_einsum():
    product = partial(lax.dot_general, dimension_numbers=(((2,), (0,)), ((1,), (2,))))
    (eqn,) = jax.make_jaxpr(product)(np.ones((2, 3, 4)), np.ones((4, 5, 3))).eqns
    ((i, b, k), (other_k, j, other_b)), (result,) = axes(eqn)[:2]
    assert (k, other_k, other_b, result) == (None, None, b, (b, i, j))
    assert len({b, i, j, None}) == 4


@pytest.mark.parametrize("kind", SINGLY)
@pytest.mark.full
def test_what_passes_has_the_results_of_all_logits(rng, kind):
    _agrees(_as_losses(SINGLY[kind]), normal(rng, 6, CLASSES), rng.integers(CLASSES, size=6))


@pytest.mark.full
def test_a_symbolic_number_of_tokens(rng):
    def fun(x, y):
        return (
            (x[_rows(x), y], x.at[_rows(x), y].set(2.0), lax.map(lambda i: x[i, y[i]], _rows(x))),
            (jnp.sin(x.ravel()).reshape(x.shape), jnp.split(jnp.concatenate([x, 2 * x]), 2)[1]),
            (x * _rows(x)[:, None] / x.shape[0], x * random.normal(KEY, x.shape)),
            jaxops.l2_norm(x, axis=1),
        )

    def ours(hidden, labels):
        return pull(
            lambda x: jaxops.linear_loss(_as_losses(fun), x, TABLE, labels, chunk_size=4),
            hidden,
            g=1,
        )

    (n,) = export.symbolic_shape("n")
    shapes = jax.ShapeDtypeStruct((n, CLASSES), "float32"), jax.ShapeDtypeStruct((n,), "int32")
    exported = export.export(jax.jit(ours))(*shapes)
    for tokens in (1, 9):
        hidden, labels = normal(rng, tokens, CLASSES), np.arange(tokens, dtype=np.int32) % CLASSES
        expected = pull(lambda x, y=labels: _as_losses(fun)(x @ TABLE, jnp.asarray(y)), hidden, g=1)
        close(exported.call(hidden, labels), expected, 1e-4, 1e-4)


@pytest.mark.full
def test_operands_that_the_tokens_share_get_their_gradients(rng):
    def loss(head, hidden, t):
        def fun(x):
            scale = t * TABLE[0]
            return _user_op(jaxops.layer_norm(x, scale), t) + jaxops.forward_mode(jaxops.rms_norm)(
                x, scale
            )

        return jnp.sin(head(lambda x: jnp.sin(fun(x)).sum(1), hidden, TABLE)).sum()

    def derivatives(head, *args):
        gradient = jax.grad(partial(loss, head), (0, 1))
        return gradient(*args), jax.grad(
            lambda *xs: sum((g**2).sum() for g in gradient(*xs)), (0, 1)
        )(*args)

    heads = partial(jaxops.linear_loss, chunk_size=2), lambda f, x, w: f(x @ w)
    args = normal(rng, 5, CLASSES), 0.7
    close(*(jax.jit(partial(derivatives, head))(*args) for head in heads), 1e-3, 1e-3)


def test_one_token_has_no_others_to_mix_with(rng):
    _agrees(lambda x, y: (x - x.mean() * y.sum()).sum(1), normal(rng, 1, CLASSES), np.array([2]))


def test_an_array_as_large_as_the_logits_gets_a_warning():
    with pytest.warns(UserWarning, match=r"test_rows.py:\d+ is as large as all logits.*`cumsum`"):
        _trace(lambda x, y: x * jnp.cumsum(jnp.ones(x.shape), 0))


@pytest.mark.parametrize("index", range(len(MIXING)))
def test_a_function_that_mixes_tokens_is_refused(index):
    with pytest.raises(ValueError, match=r"mixes tokens at .*: `\S+` combines or moves the rows"):
        _trace(MIXING[index])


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

        other = np.concatenate([x[:1], rng.standard_normal((3, 4))])
        verdicts.append(np.allclose(program(np, x)[0], program(np, other)[0]))
        verdicts[-1] &= np.allclose(program(np, x[::-1])[-1], program(np, other[::-1])[-1])
        if not verdicts[-1]:
            with pytest.raises(ValueError, match="mixes tokens"):
                _trace(partial(program, jnp), 4, classes=4)
        elif sum(verdicts) <= 6:
            _agrees(_as_losses(partial(program, jnp)), np.float32(x), np.arange(4), np.eye(4))
        else:
            _trace(partial(program, jnp), 4, classes=4)
    assert 5 <= sum(verdicts) <= 35


@pytest.mark.parametrize(("tokens", "chunk_size"), [(2, None), (6, 1), (4096, None)])
def test_the_message_names_the_line_at_any_size(tokens, chunk_size):
    def fun(logits, gains):
        losses = jax.nn.logsumexp(logits, -1)
        return losses * jax.nn.standardize(gains * 1.0)

    line = inspect.getsourcelines(fun)[1] + 2
    message = f"linear_loss: `fun` mixes tokens at .*test_rows.py:{line}: .*pass it in `per_token`"
    with pytest.raises(ValueError, match=message):
        _trace(fun, tokens, chunk_size=chunk_size)


def test_a_backward_rule_that_mixes_is_refused_once_it_is_needed():
    def fun(logits, labels):
        return with_backward(lambda g: g / jnp.linalg.norm(g))(logits)[:, 0]

    _trace(fun, 3)
    with pytest.raises(
        ValueError, match=r"a custom derivative in `fun` mixes tokens at .*test_rows"
    ):
        _trace(fun, 3, jax.grad)


def test_what_cannot_be_seen_into_is_refused():
    unknown = Primitive("unknown")
    unknown.def_abstract_eval(lambda x: x)
    with pytest.raises(
        ValueError, match=r"test_rows.py:\d+: `unknown` cannot be seen into.*lax.map"
    ):
        _trace(lambda x, y: unknown.bind(x))
    with pytest.raises(ValueError, match="`ragged_dot_general` cannot be seen into"):
        _trace(lambda x, y: lax.ragged_dot(x, np.stack([TABLE, -TABLE]), np.array([2, 4])))
