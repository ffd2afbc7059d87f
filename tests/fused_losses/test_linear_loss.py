import gc
import re
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.experimental import checkify
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.hlo_cost import cost
from jaxops import linear_loss
from tests.helpers import (
    by_default,
    close,
    equal,
    inf,
    mesh,
    nan,
    normal,
    pull,
    run,
    run_in_float64,
    temporaries,
    workspace,
)

pytestmark = pytest.mark.usefixtures("quick_compile")

LOOSE = (1e-4, 1e-5)
REDUCTIONS = pytest.mark.parametrize("reduction", ["none", "mean"])


def _surprise(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], -1)[:, 0]


def _rich(temperature, table, logits, labels, rows):
    """Closes over a scalar and a matrix, and is NaN for a row of zeros."""
    lengths = jnp.linalg.norm(logits @ table, axis=-1)
    return _surprise(logits / temperature, labels) / rows["size"] + lengths * rows["mix"].sum(
        (1, 2)
    )


@pytest.fixture
def batch(rng):
    rows = {"size": np.float32(rng.uniform(1, 2, (4, 6))), "mix": normal(rng, 4, 1, 2, 3)}
    floats = normal(rng, 4, 6, 5), normal(rng, 5, 12), normal(rng, 12), rows
    closure = np.float32(0.7), normal(rng, 12, 2)
    return (*floats, *closure), rng.integers(12, size=(4, 6)), rng.uniform(size=(4, 6)) < 0.5


def _ours(labels, hidden, kernel, bias, rows, *closure, **options):
    return linear_loss(partial(_rich, *closure), hidden, kernel, labels, rows, bias=bias, **options)


def _stock(labels, hidden, kernel, bias, rows, *closure, where=True, reduction="none"):
    rows = {"size": rows["size"].reshape(-1), "mix": rows["mix"].repeat(6, 1).reshape(-1, 2, 3)}
    logits = (hidden @ kernel + bias).reshape(labels.size, -1)
    losses = jnp.where(where, _rich(*closure, logits, labels.ravel(), rows).reshape(4, 6), 0)
    return losses if reduction == "none" else losses.mean(where=where)


@pytest.mark.full
@REDUCTIONS
@pytest.mark.parametrize("chunk_size", [None, 5])
def test_every_gradient_beside_junk_under_the_mask(batch, reduction, chunk_size):
    (hidden, kernel, bias, rows, *closure), labels, where = batch
    options = {"where": where, "reduction": reduction}
    junk = np.where(where[..., None], hidden, nan), kernel, bias
    junk_rows = {**rows, "size": np.where(where, rows["size"], nan)}
    ours = partial(_ours, np.where(where, labels, -100), **options, chunk_size=chunk_size)
    expected = run_in_float64(partial(_stock, labels, **options), *batch[0])
    close(run(ours, *junk, junk_rows, *closure), expected, *LOOSE)


@pytest.mark.full
@REDUCTIONS
def test_a_mask_that_selects_nothing(batch, reduction):
    args, labels, where = batch
    ours = partial(_ours, labels, where=where & False, reduction=reduction, chunk_size=5)
    found = run(ours, *jax.tree.map(lambda x: x * nan, args))
    equal(found, jax.tree.map(np.zeros_like, found))


@pytest.mark.full
@pytest.mark.parametrize("differentiated", range(6))
def test_one_argument_alone_is_differentiated(batch, differentiated):
    args, labels, _ = batch

    def of_one(fun, x):
        return fun(labels, *args[:differentiated], x, *args[differentiated + 1 :])

    found = run(partial(of_one, partial(_ours, chunk_size=5)), args[differentiated])
    close(found, run(partial(of_one, _stock), args[differentiated]), *LOOSE)


def test_a_zero_cotangent_cancels_a_token_s_nan_in_the_closure_too():
    def total(scale, sizes):
        losses = linear_loss(
            lambda x, s: jnp.sqrt(scale * s) + x[:, 0], np.eye(3), np.eye(3), sizes
        )
        return jnp.where(sizes > 0, losses, 0).sum()

    close(jax.grad(total, (0, 1))(1.0, jnp.array([4.0, 0, -1])), (1.0, [0.25, 0, 0]))


@REDUCTIONS
def test_auxiliary_results(batch, reduction):
    (hidden, kernel, *_), labels, where = batch

    def fun(logits, labels):
        aux = {"top": jax.lax.top_k(logits, 3), "right": logits.argmax(-1) == labels}
        return _surprise(logits, labels), aux

    def ours(hidden):
        options = {"where": where, "reduction": reduction, "chunk_size": 5}
        loss, aux = linear_loss(fun, hidden, kernel, labels, has_aux=True, **options)
        return aux["top"][0].sum() + 0 * loss.sum(), aux

    gradient, aux = jax.jit(jax.grad(ours, has_aux=True))(hidden)
    equal(gradient, np.zeros_like(hidden))
    logits = hidden @ kernel
    close(tuple(aux["top"]), tuple(x * where[..., None] for x in jax.lax.top_k(logits, 3)))
    equal(aux["right"], (logits.argmax(-1) == labels) & where)
    assert (aux["right"].dtype, aux["top"][1].dtype) == (bool, jnp.int32)


def test_an_effect_runs_once_for_each_chunk_of_selected_tokens(rng):
    seen = []

    def fun(logits):
        jax.debug.callback(lambda x: seen.append(len(x)), logits)
        return logits.sum(-1)

    where = np.arange(64) % 8 == 3
    loss = partial(linear_loss, fun, kernel=normal(rng, 2, 3), where=where, chunk_size=4)
    pull(loss, normal(rng, 64, 2))
    jax.effects_barrier()
    assert seen == [4, 4]


def test_a_check_sees_no_masked_token():
    def fun(logits, labels):
        checkify.check((labels >= 0).all(), "a negative label")
        return _surprise(logits, labels)

    def error(where):
        loss = partial(linear_loss, fun, np.ones((3, 2)), np.ones((2, 4)), where=where)
        return checkify.checkify(loss)(jnp.array([1, -100, 2]))[0].get()

    assert error(np.array([True, False, True])) is None
    assert "a negative label" in error(None)


@pytest.mark.parametrize(("differentiated", "products"), [((0, 1, 2), 3), ((0, 1), 3), ((0,), 2)])
def test_the_matrix_products_of_a_mean(rng, differentiated, products):
    def mean(hidden, kernel, temperature, labels):
        def fun(logits, labels):
            return _surprise(logits / temperature, labels)

        return linear_loss(fun, hidden, kernel, labels, reduction="mean", chunk_size=16)

    args = normal(rng, 64, 48), normal(rng, 48, 50), 2.0, rng.integers(50, size=64)
    with jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(jax.value_and_grad(mean, differentiated)).lower(*args).compile()
    assert program.as_text().count(" dot(") == products


def test_traced_integers_and_keys(rng):
    hidden, kernel = normal(rng, 7, 3), normal(rng, 3, 5)

    def both(hidden, column, key):
        def fun(logits, keys):
            noise = jax.vmap(jax.random.normal)(keys) + jax.random.normal(key)
            return jnp.sin(logits[:, column]) * noise

        keys = jax.random.split(key, 7)
        ours = pull(lambda x: linear_loss(fun, x, kernel, keys, chunk_size=3), hidden)
        return ours, pull(lambda x: fun(x @ kernel, keys), hidden)

    close(*jax.jit(both)(hidden, 2, jax.random.key(1)))


@pytest.mark.full
def test_a_function_is_traced_anew_and_not_kept(request):
    gc.freeze()  # or each look for leaks would walk all that earlier tests have left
    request.addfinalizer(gc.unfreeze)
    settings = {"factor": 1.0}

    def fun(logits):
        return settings["factor"] * logits[:, 0]

    equal(linear_loss(fun, [[2.0]], [[1.0]]), [2.0])
    settings["factor"] = factor = jnp.full(1, 3.0)
    equal(linear_loss(fun, [[2.0]], [[1.0]]), [6.0])
    with jax.checking_leaks():
        equal(jax.grad(lambda t: linear_loss(lambda x: t * x[:, 0], [2.0], [[1.0]]))(1.0), 2.0)
    alive = weakref.ref(fun)
    del fun, factor
    gc.collect()
    assert alive() is None


@pytest.mark.full
def test_our_own_ops_inside_have_second_derivatives(rng):
    hidden, kernel, labels = normal(rng, 5, 2), normal(rng, 2, 4), rng.integers(4, size=5)

    def ours(hidden, t):
        def fun(logits, labels):
            return jaxops.softmax_cross_entropy(logits * t, labels)

        return (linear_loss(fun, hidden, kernel, labels, chunk_size=2) ** 2).sum()

    def stock(hidden, t):
        return (_surprise(hidden @ kernel * t, labels) ** 2).sum()

    close(*(jax.jit(jax.hessian(f, (0, 1)))(hidden, 0.8) for f in (ours, stock)), *LOOSE)


@pytest.mark.full
@pytest.mark.parametrize("tokens", [3, 12], ids=["all logits", "in chunks"])
@pytest.mark.parametrize("mapped", [(0, None, 0, None), (None, None, None, 0)])
def test_a_vmap_that_shares_the_kernel(rng, tokens, mapped):
    shapes = (tokens, 4), (4, 9), (tokens,), ()
    args = [normal(rng, *((2,) if a == 0 else ()), *s) for a, s in zip(mapped, shapes, strict=True)]

    def loss(head, hidden, kernel, shift, t):
        return head(lambda x, shift: jax.nn.logsumexp(x * t, -1) * shift, hidden, kernel, shift)

    heads = partial(linear_loss, num_classes=7), lambda f, x, w, shift: f(x @ w[:, :7], shift)
    close(*(run(jax.vmap(partial(loss, head), mapped), *args) for head in heads), *LOOSE)


@pytest.mark.full
def test_a_symbolic_number_of_tokens(rng):
    kernel = normal(rng, 3, 5)

    def step(head, hidden, labels):
        return jax.value_and_grad(lambda x: head(x, labels).sum())(hidden)

    def ours(hidden, labels):
        return linear_loss(_surprise, hidden, kernel, labels, where=labels > 0, chunk_size=4)

    (n,) = export.symbolic_shape("n")
    shapes = jax.ShapeDtypeStruct((n, 3), "float32"), jax.ShapeDtypeStruct((n,), "int32")
    exported = export.export(jax.jit(partial(step, ours)))(*shapes)
    for tokens in (2, 9):
        args = normal(rng, tokens, 3), np.arange(tokens, dtype=np.int32) % 5
        close(exported.call(*args), step(lambda x, y: _surprise(x @ kernel, y) * (y > 0), *args))


@pytest.mark.full
@REDUCTIONS
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("split", [P("data"), P()], ids=["split tokens", "whole tokens"])
@by_default(  # each pair of settings meets once
    lambda kind, reduction, split: (kind == "Auto") ^ (reduction == "mean") ^ (split == P())
)
def test_on_a_mesh_that_splits_the_classes(batch, kind, reduction, split):
    args, labels, where = batch
    devices, options = mesh(kind, data=2, model=2), {"where": where, "reduction": reduction}
    specs = split, P(None, "model"), P("model"), split, P(), P()
    with jax.set_mesh(devices):
        placed = [jax.device_put(x, spec) for x, spec in zip(args, specs, strict=True)]
        found = run(partial(_ours, labels, chunk_size=2, **options), *placed)
    close(found, run(partial(_stock, labels, **options), *args), *LOOSE)


@pytest.mark.full
def test_an_explicit_mesh_that_splits_nothing(batch):
    args, labels, _ = batch
    with jax.set_mesh(mesh("Explicit", data=4)):
        found = run(partial(_ours, labels, chunk_size=5), *jax.device_put(args, P()))
    close(found, run(partial(_stock, labels), *args), *LOOSE)


@pytest.mark.full
def test_vmap_over_an_explicit_axis(rng):
    hidden, kernel, t = normal(rng, 4, 9, 3), normal(rng, 3, 5), np.float32(0.5)

    def mapped(head, hidden, kernel, t):
        return jax.vmap(lambda x: head(lambda z: jnp.sin(z * t).sum(-1), x, kernel))(hidden)

    with jax.set_mesh(mesh("Explicit", data=4)):
        placed = jax.device_put((hidden, kernel, t), (P("data"), P(), P()))
        found = run(partial(mapped, linear_loss), *placed)
    close(found, run(partial(mapped, lambda f, x, w: f(x @ w)), hidden, kernel, t), *LOOSE)


@pytest.mark.full
def test_a_reduced_kernel(batch):
    args, labels, _ = batch

    def ours(hidden, kernel, *others):
        kernel = jax.reshard(kernel, P(reduced={"data"}))
        return _ours(labels, hidden, kernel, *others, reduction="mean")

    with jax.set_mesh(mesh("Explicit", data=4)):
        found = run(ours, jax.device_put(args[0], P("data")), *jax.device_put(args[1:], P()))
    close(found, run(partial(_stock, labels, reduction="mean"), *args), *LOOSE)


@pytest.mark.full
def test_each_device_takes_its_own_tokens(rng):
    split = NamedSharding(mesh(data=2, model=2), P("data", "model"))
    hidden, kernel = normal(rng, 24, 3), normal(rng, 3, 8)
    loss = jax.jit(partial(linear_loss, lambda x: jnp.sin(x).sum(-1), logits_sharding=split))
    close(loss(hidden, kernel), np.sin(hidden @ kernel).sum(-1))
    program = loss.lower(hidden, kernel).compile().as_text()
    assert set(re.findall(r"f32\[(\d+),(?:1,)?8\]\S* sine", program)) == {"6"}


@pytest.mark.full
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_neither_tokens_nor_logits_are_sent(rng, kind):
    def mean(hidden, kernel, t, labels):
        def fun(logits, labels):
            return _surprise(logits * t, labels)

        options = {"where": labels > 9, "reduction": "mean", "chunk_size": 16}
        return linear_loss(fun, hidden, kernel, labels, **options)

    args = normal(rng, 1024, 8), normal(rng, 8, 96), np.float32(2), rng.integers(96, size=1024)
    with jax.set_mesh(mesh(kind, data=4)):
        args = jax.device_put(args, (P("data"), P(), P(), P("data")))
        program = jax.jit(jax.grad(mean, (0, 1, 2))).lower(*args).compile().as_text()
    assert "[256,8]" in program
    assert not re.search(r"\[(1024|4,256)[],]", program.partition("\n")[2])
    assert cost(program, "cpu").bytes_sent < 1.25 * 2 * args[1].nbytes


@pytest.mark.full
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_closure_under_shard_map_with_a_cotangent_for_each_device(batch, check_vma):
    args, labels, where = batch
    where = where & (np.arange(4) != 1)[:, None]  # one device has nothing to do

    def total(labels, where, *args):
        return _ours(labels, *args, where=where, reduction="sum", chunk_size=2)[None]

    specs = P("x"), P("x"), P("x"), P(), P(), P("x"), P(), P()
    split = jax.shard_map(
        total, mesh=mesh(x=4), in_specs=specs, out_specs=P("x"), check_vma=check_vma
    )
    expected = run(lambda *args: _stock(labels, *args, where=where).sum(1), *args)
    close(run(partial(split, labels, where), *args), expected, *LOOSE)


@pytest.mark.full
def test_a_closure_that_alone_varies_across_devices(rng):
    hidden, kernel, t = normal(rng, 5, 3), normal(rng, 3, 4), normal(rng, 4, 1)

    def element(head, hidden, t):
        return head(lambda z: jnp.sin(z * t).sum(-1), hidden, kernel)[None]

    ours = jax.shard_map(
        partial(element, partial(linear_loss, chunk_size=2)),
        mesh=mesh(x=4),
        in_specs=(P(), P("x")),
        out_specs=P("x"),
    )
    stock = jax.vmap(lambda x, t: element(lambda f, x, w: f(x @ w), x, t)[0], (None, 0))
    close(run(ours, hidden, t), run(stock, hidden, t), *LOOSE)


@pytest.mark.full
@pytest.mark.oldest
def test_a_closure_that_is_split_like_the_classes(rng):
    def loss(head, hidden, kernel, gains):
        return head(lambda x: jax.nn.logsumexp(x * gains, -1), hidden, kernel)

    args = normal(rng, 10, 3), normal(rng, 3, 6), normal(rng, 6)
    with jax.set_mesh(mesh("Explicit", data=2, model=2)):
        placed = jax.device_put(args, (P("data"), P(None, "model"), P("model")))
        found = run(partial(loss, partial(linear_loss, chunk_size=3)), *placed)
    close(found, run(partial(loss, lambda f, x, w: f(x @ w)), *args), *LOOSE)


@pytest.mark.full
@pytest.mark.oldest
def test_a_row_that_tokens_share_is_not_copied_for_each():
    def mean(hidden, kernel, offsets):
        def fun(logits, offsets):
            return jax.nn.logsumexp(logits + offsets, -1)

        return linear_loss(fun, hidden, kernel, offsets, reduction="mean", chunk_size=256)

    shapes = (4, 2048, 8), (8, 4096), (4, 1, 4096)
    needed = temporaries(jax.grad(mean, (0, 2)), *(jax.ShapeDtypeStruct(s, "f") for s in shapes))
    assert needed < 4 * (4 * 2048 * 4096) / 4 + workspace()


@pytest.mark.full
@pytest.mark.oldest
@pytest.mark.parametrize("tokens", [3, 7], ids=["all logits", "in chunks"])
def test_only_what_is_differentiated_is_differentiated(rng, tokens):
    """Neither the loop nor the callback has a transpose."""

    def loss(head, hidden, gain, targets, start):
        def fun(logits, targets):
            doubled = jax.lax.while_loop(lambda x: x < 5, lambda x: 2 * x, start)
            root = partial(jax.pure_callback, np.sqrt, jax.ShapeDtypeStruct((), "float32"))
            return jnp.sin(gain * logits).sum(-1) * jax.lax.map(root, targets) * doubled

        return head(fun, hidden, kernel, targets).sum()

    kernel, targets = normal(rng, 2, 4), np.float32(rng.uniform(1, 2, tokens))
    args = normal(rng, tokens, 2), 0.5, targets, 1.0
    heads = linear_loss, lambda f, x, w, targets: f(x @ w, targets)
    close(*(jax.jit(jax.grad(partial(loss, head), (0, 1)))(*args) for head in heads), *LOOSE)


@pytest.mark.full
@pytest.mark.oldest
def test_second_derivatives_beside_rows_that_do_not_count(rng):
    """The last chunk has a filler row, and the function has no derivative at logits of zero."""

    def fun(power, logits):
        return (logits / jnp.linalg.norm(logits, axis=-1, keepdims=True) ** power)[:, 0]

    def ours(where, hidden, kernel, power):
        options = {"where": where, "reduction": "sum", "chunk_size": 4}
        return linear_loss(partial(fun, power), hidden, kernel, **options)

    def stock(where, hidden, kernel, power):
        return fun(power, hidden @ kernel).sum(where=where)

    def second(loss, masks, *args):
        def total(*args):
            return jax.vmap(lambda where: loss(where, *args))(masks).sum()

        def length(*args):
            return sum((g**2).sum() for g in jax.grad(total, (0, 1, 2))(*args))

        return jax.grad(length, (0, 1, 2))(*args)

    masks = np.stack([np.arange(7) >= 0, np.arange(7) % 3 == 1, np.arange(7) < 0])
    args = masks, normal(rng, 7, 2), normal(rng, 2, 3), 1.0
    close(*(jax.jit(partial(second, loss))(*args) for loss in (ours, stock)), 1e-3, 1e-4)


@pytest.mark.full
@pytest.mark.oldest
@pytest.mark.parametrize("chunk_size", [None, 1])
def test_one_column_of_a_cumsum(chunk_size):
    def total(hidden):
        options = {"reduction": "sum", "chunk_size": chunk_size}
        return linear_loss(lambda x: jnp.cumsum(x, -1)[:, 3], hidden, np.eye(7), **options)

    equal(jax.grad(total)(np.ones((2, 7), np.float32)), [[1, 1, 1, 1, 0, 0, 0]] * 2)


@pytest.mark.full
def test_an_infinite_loss_of_weight_zero():
    args = lambda x, s: x[:, 0] + s, np.eye(2), np.eye(2), [1.0, inf]
    equal(linear_loss(*args, weights=[2, 0], reduction="mean"), 2.0)


@pytest.mark.full
@pytest.mark.parametrize(
    ("fun", "options", "message"),
    [
        (
            lambda x: x.sum(),
            {},
            r"one loss for each token, of shape \(6,\).*`reduction=`.*got \(\)",
        ),
        (lambda x: x[:, :1], {}, r"of shape \(6,\).*logits of shape \(6, 5\); got \(6, 1\)"),
        (lambda x: (x[:, 0], x), {}, "only under `has_aux=True`"),
        (lambda x: None, {}, "one loss for each token"),
        (lambda x: x[:, 0] * 1j, {}, "real numbers"),
        (lambda x: x[:, 0], {"has_aux": True}, "a pair"),
        (lambda x: (x[:, 0], x.sum()), {"has_aux": True}, r"a row for each token, \(6, \.\.\.\)"),
        (3, {}, "`fun` must be a function"),
    ],
)
def test_a_function_that_returns_something_else(fun, options, message):
    with pytest.raises((TypeError, ValueError), match=f"linear_loss: .*{message}"):
        linear_loss(fun, np.ones((2, 3, 4)), np.ones((4, 5)), **options)


@pytest.mark.full
@pytest.mark.parametrize("shape", [(2,), (3,), (3, 2), (2, 2, 7)])
def test_rows_that_do_not_fit_the_tokens(shape):
    with pytest.raises(ValueError, match=r"`per_token\[0\]\['old'\]` must .* \(2, 3\)"):
        linear_loss(_surprise, np.ones((2, 3, 4)), np.ones((4, 5)), {"old": np.ones(shape)})
