"""Where chunks could change a number: custom rules, collectives, keys, types and callbacks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.nn import log_softmax, logsumexp
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._src.jaxprs.control_flow import equations
from tests.chunk.checks import MAX_BYTES, assert_chunked, compare, products, step
from tests.helpers import close, mesh, normal, with_backward

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.oldest, pytest.mark.full]

_RNG = np.random.default_rng(0)
X, Y, LABELS = normal(_RNG, 64, 3), normal(_RNG, 44, 3), _RNG.integers(44, size=64)

_clipped = with_backward(lambda g: jnp.clip(g, -1, 1))
_with_a_term = with_backward(lambda g: g + 0.5)
_rounded = with_backward(lambda g: g.astype(jnp.float16).astype(g.dtype))


def _scaled(factor):
    return lambda fun: lambda *args: factor * fun(*args)


@jax.custom_vjp
def _other_forward(x):
    return jnp.sin(x)


_other_forward.defvjp(lambda x: (jnp.cos(x), x), lambda x, g: (g * x,))
_other_primal = jax.custom_jvp(jnp.sin)
_other_primal.defjvp(lambda xs, dxs: (jnp.cos(*xs), xs[0] * dxs[0]))


@jax.custom_vjp
def _drop_last_row(x):
    return x[:-1]


# The row that it drops gets a cotangent all the same.
_drop_last_row.defvjp(lambda x: (x[:-1], None), lambda _, g: (jnp.concatenate([g, g[:1]]),))


@jax.custom_vjp
def _two_results(x):
    return jnp.sin(x), jnp.cos(x)


_two_results.defvjp(lambda x: (_two_results(x), None), lambda _, g: (jnp.clip(g[0] + g[1], -1, 1),))


@jax.custom_vjp
def _product(x, w):
    return x @ w


_product.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, 2 * saved[0].T @ g))


def _summed_both_ways(x, y):
    scores = _clipped(x @ y.T)
    return 3 * scores.sum(0), 3 * scores.sum(1)


CHUNKED = {
    "a clip, summed along both axes": _summed_both_ways,
    "a clip of the logits": lambda x, y: logsumexp(_clipped(x @ y.T), 1).sum(),
    "a clip of the losses": lambda x, y: _clipped(logsumexp(x @ y.T, 1)).sum(),
    "a clip in a branch": lambda x, y: lax.cond(x.sum() < 99, _clipped, jnp.sin, x @ y.T).sum(),
    "a clip of two cotangents": lambda x, y: sum(_two_results(x @ y.T)).sum(),
    "an added term before a slice": lambda x, y: _with_a_term(x @ y.T)[:-1].sum(1),
    "another forward rule": lambda x, y: _other_forward(x @ y.T).sum(1),
    "another primal in the JVP": lambda x, y: _other_primal(x @ y.T).sum(1),
    "a cotangent for a dropped row": lambda x, y: jnp.sin(_drop_last_row(x @ y.T)).sum(1),
    "the count in a rule": lambda x, y: with_backward(lambda g: g / len(g))(x @ y.T).sum(1),
    "a matrix that the rows share": lambda x, y: _product(jnp.tanh(_product(x, y.T)), y),
    "a pad by a float": lambda x, y: jnp.pad(
        logsumexp(x @ y.T, 1), 2, constant_values=y[0, 0]
    ).mean(),
}


@pytest.mark.parametrize("name", CHUNKED)
def test_a_rule_keeps_its_effect_under_a_scale_from_outside(name):
    def scaled(fun):
        return lambda *args: jax.tree.map(lambda y: 10 * y, fun(*args))

    assert_chunked(CHUNKED[name], X, Y, wrap=scaled, tolerances=(2e-4, 2e-4))


def test_a_rule_that_rounds_sees_the_loss_scale():
    def loss(x, y):
        return logsumexp(_rounded(x @ y.T), 1).mean() / 2**20

    assert_chunked(loss, X, Y, wrap=_scaled(2.0**20), tolerances=(2e-3, 2e-4))


def test_a_rule_that_would_see_shares_of_its_cotangent_stays_whole():
    def loss(x, y):
        return log_softmax(log_softmax(_clipped(x @ y.T), 0), 1)[1:, 1:].sum(1)

    (said,), _ = compare(loss, X, Y, wrap=_scaled(10), tolerances=(1e-3, 1e-3))
    assert "has a backward rule that is not linear" in said


def _with_a_psum(x, y):
    return logsumexp(jnp.tanh(lax.psum(x @ y.T, "i")) * (1 + lax.axis_index("i")), 1).mean()


def _on_devices(fun, check_vma=True):
    def each(x, y):
        return fun(x[0], y)[None]

    specs = {"in_specs": (P("i"), P()), "out_specs": P("i"), "check_vma": check_vma}
    return jax.shard_map(each, mesh=mesh(i=2), **specs)


NAMED_AXES = {
    "vmap": partial(jax.vmap, in_axes=(0, None), axis_name="i"),
    "shard_map": _on_devices,
    "unchecked": partial(_on_devices, check_vma=False),
}
PAIR = np.stack([X, X[::-1] / 2])


@pytest.mark.parametrize("wrap", NAMED_AXES)
def test_a_collective_in_the_rows_with_a_cotangent_for_each_device(wrap):
    assert_chunked(_with_a_psum, PAIR, Y, wrap=NAMED_AXES[wrap])


@pytest.mark.parametrize("wrap", NAMED_AXES)
@pytest.mark.parametrize("of", ["the loss", "each token"])
def test_a_collective_after_the_rows(wrap, of):
    def loss(x, y):
        losses = logsumexp(x @ y.T, 1)
        return lax.pmean(losses.mean(), "i") if of == "the loss" else lax.pmean(losses, "i").mean()

    def first(*args):
        return NAMED_AXES[wrap](jaxops.chunk(loss, max_bytes=MAX_BYTES))(*args)[0], None

    assert_chunked(loss, PAIR, Y, wrap=NAMED_AXES[wrap])
    assert products(first, PAIR, Y) == (3 if of == "the loss" or wrap == "shard_map" else 4)


@pytest.mark.parametrize(
    "tail",
    [lambda x: jax.ops.segment_sum(x, LABELS % 4, 4).mean(), lambda x: jnp.exp(x.mean())],
    ids=["segment_sum", "a function of the mean"],
)
def test_three_products_after(tail):
    def loss(x, y):
        return tail(logsumexp(x @ y.T, 1))

    assert_chunked(loss, X, Y)
    assert products(lambda *xs: (jaxops.chunk(loss, max_bytes=MAX_BYTES)(*xs), None), X, Y) == 3


@pytest.mark.parametrize("order", ["around", "inside"])
def test_labels_by_arange_on_each_device(order):
    def loss(x, y):
        return -log_softmax(x @ y.T)[jnp.arange(len(x)), (x[:, 0] > 0) * 5].mean()

    wrap = {"wrap": _on_devices} if order == "inside" else {}
    assert_chunked(loss if wrap else _on_devices(loss), PAIR, Y, **wrap)


@pytest.mark.parametrize("check_vma", [True, False])
def test_classes_that_are_split_over_devices(check_vma):
    def loss(x, y):
        return jnp.log(lax.psum(jnp.exp(x @ y.T).sum(1), "i")).mean()

    split = jax.shard_map(
        mesh=mesh(i=2), in_specs=(P(), P("i")), out_specs=P(), check_vma=check_vma
    )
    assert_chunked(loss, X, Y, wrap=split)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_keys_whose_noise_vmap_changes(impl):
    def loss(x, y):
        keys = random.split(random.key(0, impl=impl), len(x))
        return jnp.sin(x @ y.T + jax.vmap(lambda key: random.normal(key, (44,)))(keys)).sum(1)

    (said,), _ = compare(loss, X, Y)
    assert "draws other noise" in said


@pytest.mark.parametrize(
    "reduce", [lambda x: x.max(1), lambda x: lax.reduce_sum(x, [1]), lambda x: x[:, 0]]
)
def test_a_weak_type_stays_weak(reduce):
    def fun(x):
        return reduce(jnp.where(x @ Y.T > 0, 1.0, 0.5))

    ours, plain = (jax.eval_shape(f, X) for f in (jaxops.chunk(fun, max_bytes=MAX_BYTES), fun))
    assert (ours.weak_type, ours.dtype) == (plain.weak_type, plain.dtype)


def test_a_callback_reads_what_has_no_derivative():
    def loss(x, y):
        teacher = jnp.sin(X) @ Y.T
        losses = logsumexp(x @ y.T + teacher, 1)
        constants = lax.stop_gradient(losses), teacher.max(1)
        return (losses * jax.pure_callback(np.hypot, losses, *constants)).mean()

    assert_chunked(loss, X, Y)


def test_labels_from_a_network_are_not_computed_while_tracing():
    """Without sharing, the last of these layers would run the first 2**40 times."""

    def loss(x, y):
        states = jnp.asarray(X)
        for _ in range(40):
            states += jnp.tanh(states) / 9
        return log_softmax(x @ y.T)[jnp.arange(64), states.argmax(1)].mean()

    assert_chunked(loss, X, Y)


def test_the_trace_grows_with_the_program():
    def size(steps):
        def sinkhorn(x, y):
            kernel, v = jnp.exp(-((x[:, None] - y) ** 2).sum(-1) / 4), jnp.ones(len(y))
            for _ in range(steps):
                v = 1 / ((1 / (kernel @ v)) @ kernel)
            return v

        return len(
            list(equations(jax.make_jaxpr(jaxops.chunk(sinkhorn, max_bytes=MAX_BYTES))(X, Y)))
        )

    assert size(6) - size(4) == size(4) - size(2)


# `linear_loss` runs the same row programs.


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize(
    "rule", [_clipped, _with_a_term, _other_forward], ids=["clip", "term", "forward"]
)
def test_linear_loss_gives_a_rule_its_true_cotangent(rule, reduction):
    def with_a_closure(x, y):
        def fun(logits):
            return logsumexp(rule(logits * y[0, 0]), 1)

        options = {"chunk_size": 24, "reduction": reduction, "bias": y[:, 1]}
        plain = fun(x @ y.T + y[:, 1])
        return 10 * jaxops.linear_loss(fun, x, y.T, **options), 10 * (
            plain.sum() if reduction == "sum" else plain
        )

    close(*(step(lambda *xs, i=i: with_a_closure(*xs)[i])(X, Y) for i in (0, 1)), 2e-4, 2e-3)


@pytest.mark.parametrize("wrap", NAMED_AXES)
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_linear_loss_with_a_collective_and_a_mask_for_each_device(wrap, reduction):
    def fun(logits):
        return logsumexp(jnp.tanh(lax.psum(logits, "i")) + logits, 1)

    def ours(x, y):
        return jaxops.linear_loss(
            fun, x, y.T, where=x[:, 0] > 0, reduction=reduction, chunk_size=24
        )

    def plain(x, y):
        losses = jnp.where(x[:, 0] > 0, fun(x @ y.T), 0)
        return losses if reduction == "none" else losses.sum()

    close(*(step(NAMED_AXES[wrap](f))(PAIR, Y) for f in (ours, plain)), 2e-4, 2e-4)


def test_linear_loss_with_keys_whose_noise_vmap_changes():
    keys = random.split(random.key(0, impl="rbg"), 64)

    def fun(logits, keys):
        return jnp.sin(logits.sum(1) + jax.vmap(random.normal)(keys))

    close(jaxops.linear_loss(fun, X, Y.T, keys, chunk_size=24), fun(X @ Y.T, keys), 2e-4, 2e-4)


def test_a_zero_keeps_its_sign():
    def negative_zeros(x, y):
        return (-0.0 * jnp.exp(((x[:, None] - y) ** 2).sum(-1))).max(1)

    assert jnp.signbit(jax.jit(jaxops.chunk(negative_zeros, max_bytes=2048))(X, Y)).all()
