"""`chunk` on large arrays that are no logits, and on what it must leave alone."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.race import relative_error
from jaxops._src.chunk.summary import collecting, main_array, regions_of
from tests.chunk.checks import MAX_BYTES, assert_chunked, compare, step
from tests.helpers import close, f64, mesh, normal, temporaries, with_backward

pytestmark = pytest.mark.usefixtures("quick_compile")

_RNG = np.random.default_rng(0)
X, Y = normal(_RNG, 60, 3), normal(_RNG, 44, 3)


def _squares(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def _kernel(x, y):
    return jnp.exp(-_squares(x, y)) @ y[:, 0]


def _chamfer(x, y):
    squares = _squares(x, y)
    return squares.min(0).mean() + squares.min(1).mean()


def _sinkhorn(x, y):
    kernel, v = jnp.exp(-_squares(x, y) / 4), jnp.ones(len(y))
    for _ in range(2):
        u = 1 / (kernel @ v)
        v = 1 / (u @ kernel)
    return u, v


def _max_sim(x, y):
    return jnp.einsum("qtd,nsd->qnts", x.reshape(12, 5, 3), y.reshape(11, 4, 3)).max(3).sum(2)


def _gated_mlp(x, y):
    return x + (jax.nn.silu(x @ y.T) * jax.nn.relu(x @ jnp.cos(y).T)) @ y


def _attention(x, y):
    x = x.reshape(2, 30, 3)
    causal = jnp.arange(30)[:, None] >= jnp.arange(30)
    return jax.nn.softmax(jnp.where(causal, x @ (x * y[0]).mT, -jnp.inf)) @ x


@jax.custom_jvp
def _straight_through(x):
    return jnp.round(x)


_straight_through.defjvps(lambda dx, *_: dx)


def _two_steps(x, y):
    return lax.fori_loop(0, 2, lambda _, x: jnp.tanh(_gated_mlp(x, y) / 9), x)


PROGRAMS = {
    "kernel": _kernel,
    "chamfer": _chamfer,
    "gated MLP": _gated_mlp,
    "sinkhorn": _sinkhorn,
    "MaxSim": _max_sim,
    "attention": _attention,
    "one set": lambda x, y: jnp.where(jnp.eye(60, dtype=bool), 0, 1 / (1 + _squares(x, x))).sum(),
    "a custom JVP": lambda x, y: _straight_through(_squares(x, y)) @ y,
    "our ops": lambda x, y: jaxops.swiglu(x @ y.T, jaxops.gelu(x @ y.T)) @ y,
    "ties": lambda x, y: _straight_through(jnp.tanh(x @ y.T)).max(),
    "sorted rows": lambda x, y: jnp.sort(_squares(x, y), 1)[:, :2],
    "a loop": _two_steps,
    "under guard": jaxops.guard(lambda x, y: jnp.exp(-jnp.sqrt(_squares(x, x))).mean()),
    "layers": lambda x, y: jax.checkpoint(_gated_mlp)(jnp.tanh(_gated_mlp(x, y) / 9), y),
}
_QUICK = ("kernel", "chamfer", "gated MLP")


@pytest.mark.oldest
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.full] * (x not in _QUICK)) for x in PROGRAMS]
)
def test_all_results_and_gradients_agree(name):
    assert_chunked(PROGRAMS[name], X, Y)


_with_a_rule = jax.custom_jvp(_kernel)
_with_a_rule.defjvp(lambda primals, tangents: jax.jvp(_kernel, primals, tangents))


def _sorted_as_a_whole(x, y):
    scores = x @ y.T
    return jnp.sort(scores.ravel())[::99]


def _returned_later(x, y):
    return jnp.tanh(x @ y.T) > 0


def _carried_along_both_axes(x, y):
    return lax.scan(lambda c, row: (jnp.sin(c.mean() + row), 0), y[:, 0], x @ y.T)[0]


def _printed(x, y):
    jax.debug.callback(lambda _: None, scores := x @ y.T)
    return scores.sum()


def _through_a_callback(x, y):
    scores = lax.stop_gradient(x @ y.T)
    return jax.pure_callback(np.tanh, scores, scores) @ y


_LINE = r"at \S+test_chunk.py:\d+"
#: Each with the whole reason that its warning must give.
WHOLE = {
    "it is returned": lambda x, y: (x @ y.T, (x @ y.T).sum()),
    rf"the array bool\[60, 44\] {_LINE} is returned": lambda x, y: (_returned_later(x, y), x),
    f"`sort` {_LINE} combines or moves the rows": _sorted_as_a_whole,
    f"`scan` {_LINE} combines or moves the rows": _carried_along_both_axes,
    f"`debug_callback` {_LINE} has an effect, .*": _printed,
    f"`pure_callback` {_LINE} cannot be seen into, .*": _through_a_callback,
    f"`random_bits` {_LINE} draws other noise in chunks, .*": lambda x, y: (
        jax.random.normal(jax.random.key(0, impl="rbg"), (60, 44)) @ y
    ),
    f"`custom_vjp_call` {_LINE} has a custom derivative that mixes the rows": lambda x, y: jnp.sin(
        with_backward(lambda g: g / jnp.linalg.norm(g))(x @ y.T)
    ).sum(1),
    "it lies inside a custom derivative rule": lambda x, y: jaxops.guard(_with_a_rule)(x, y),
}


@pytest.mark.parametrize("reason", WHOLE, ids=range(len(WHOLE)))
def test_what_stays_whole_gets_one_warning_with_its_true_reason(reason):
    (said,), _ = compare(WHOLE[reason], X, Y)
    assert re.search(rf"{_LINE} stays whole, at [\d,]+ bytes: {reason}\.$", said)


@pytest.mark.parametrize(
    "fun", [_gated_mlp, lambda x, y: (jnp.tile(x, (1, 1)) ** 2).sum()], ids=["small", "no larger"]
)
def test_without_a_large_array_the_program_is_the_same(fun):
    funs = jaxops.chunk(fun, max_bytes=2**20 if fun is _gated_mlp else 8), fun
    ours, plain = (step(each).lower(X, Y).as_text() for each in funs)
    assert ours == plain


@pytest.mark.full
def test_guard_around_it_cures_self_pairs():
    assert_chunked(lambda x: jnp.exp(-jnp.sqrt(_squares(x, x))).mean(), X, wrap=jaxops.guard)


@pytest.mark.full
@pytest.mark.parametrize("order", ["around", "inside"])
def test_guard_cures_the_logits_of_missing_tokens(order):
    def loss(x, y):
        return jnp.where(np.arange(60) > 0, jax.nn.logsumexp(x @ y.T, 1), 0).mean()

    chunk = partial(jaxops.chunk, max_bytes=MAX_BYTES)
    both = jaxops.guard(chunk(loss)) if order == "around" else chunk(jaxops.guard(loss))
    close(step(both)(jnp.asarray(X).at[0].set(jnp.nan), Y), step(loss)(X, Y))


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_fused_loss_inside_is_left_alone(devices):
    def loss(x, y):
        return jaxops.linear_cross_entropy(x, y.T, np.arange(60) % 44, reduction="mean")

    with jax.set_mesh(mesh(data=devices)):
        assert compare(loss, X, Y)[0] == []


def test_effects_happen_once_and_in_order():
    seen = []

    def loss(x, y):
        total = jax.nn.logsumexp(x @ y.T, 1).mean()
        jax.debug.callback(lambda _: seen.append("loss"), total, ordered=True)
        jax.debug.callback(lambda _: seen.append("x"), x, ordered=True)
        return total

    jax.jit(jax.grad(jaxops.chunk(loss, max_bytes=MAX_BYTES)))(X, Y)
    jax.effects_barrier()
    assert seen == ["loss", "x"]


def test_an_eager_call_with_any_arguments():
    found = jaxops.chunk(lambda x, *, name: (name, _kernel(x, Y)), max_bytes=MAX_BYTES)(X, name="a")
    assert found[0] == "a"
    close(found[1], _kernel(X, Y))


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((3,), {}, TypeError, "`fun`"),
        ((abs,), {"max_bytes": 0}, ValueError, "`max_bytes` must be positive"),
        ((abs,), {"max_bytes": "1G"}, TypeError, "`max_bytes`"),
    ],
)
def test_wrong_arguments(args, options, error, message):
    with pytest.raises(error, match=f"chunk: {message}"):
        jaxops.chunk(*args, **options)


@pytest.mark.full
def test_the_shares_of_a_gradient_add_up_in_float32(rng):
    x, y = jnp.bfloat16(1 + normal(rng, 4096, 3) / 9), jnp.bfloat16(Y)

    def gradient(fun, *args):
        return jax.jit(jax.grad(lambda *x: fun(*x).astype(jnp.float32).sum(), 1))(*args)

    def layer(x, y):
        return jnp.tanh(x @ y.T) @ jnp.ones((44, 1), x.dtype)

    exact = [f64(gradient(layer, x.astype(jnp.float32), y.astype(jnp.float32)))]
    found = gradient(jaxops.chunk(layer, max_bytes=256), x, y)
    assert relative_error([found], exact) < 5e-3


@pytest.mark.full
def test_a_jacobian_takes_less_than_the_plain_one():
    jacobian = jax.jacrev(
        lambda c, t: jnp.tanh(jnp.sin(t[..., None] * jnp.arange(1024)) @ c).mean(1)
    )
    args = jax.ShapeDtypeStruct((1024,), "f4"), jax.ShapeDtypeStruct((2048, 256), "f4")
    assert temporaries(jaxops.chunk(jacobian), *args) < temporaries(jacobian, *args)


@pytest.mark.full
def test_the_compiled_memory_follows_max_bytes():
    points = jax.ShapeDtypeStruct((8192, 3), "f4")
    fun = jaxops.chunk(lambda x, y: _kernel(x, y).sum(), max_bytes=2**22)
    assert temporaries(jax.grad(fun, (0, 1)), points, points) < 8 * 2**22


@pytest.mark.full
@pytest.mark.oldest
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_each_device_keeps_its_rows(kind):
    devices = mesh(kind, data=2)
    args = [jax.device_put(a, NamedSharding(devices, s)) for a, s in ((X, P("data")), (Y, P()))]
    with jax.set_mesh(devices):
        assert_chunked(_gated_mlp, *args)
        text = step(jaxops.chunk(_gated_mlp, max_bytes=MAX_BYTES)).lower(*args).compile().as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", text)


@pytest.mark.full
def test_inside_and_around_a_shard_map():
    split = jax.shard_map(mesh=mesh(data=2), in_specs=(P("data"), P()), out_specs=P("data"))
    assert_chunked(_gated_mlp, X, Y, wrap=split)
    assert_chunked(split(lambda x, y: jax.nn.logsumexp(x @ y.T, 1)), X, Y)


@pytest.mark.full
def test_an_nnx_model_is_updated():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def loss(model):
        return jax.nn.logsumexp(model(X), 1).mean()

    def gradients(fun):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 44, rngs=rngs))
        found = nnx.jit(nnx.value_and_grad(fun))(model)
        return tuple(jax.tree.leaves((found, nnx.state(model))))

    close(gradients(jaxops.chunk(loss, max_bytes=MAX_BYTES)), gradients(loss), 2e-4, 2e-5)


@pytest.mark.full
def test_an_equinox_model():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(3, 2, 44, 1, key=jax.random.key(0))

    def loss(model):
        return (jax.vmap(model)(X) ** 2).mean()

    funs = jaxops.chunk(loss, max_bytes=MAX_BYTES), loss
    close(*(tuple(jax.tree.leaves(eqx.filter_jit(eqx.filter_grad(f))(model))) for f in funs))


@pytest.mark.full
@pytest.mark.filterwarnings("error:chunk", "ignore:Explicitly requested dtype int64")
def test_keras_fits_with_a_chunked_step(monkeypatch, tmp_path, rng):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    x, labels = normal(rng, 256, 8), rng.integers(512, size=256)

    def fitted(wrap):
        keras.utils.set_random_seed(0)
        layers = keras.Input((8,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(512)
        model = keras.Sequential(layers)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.5), loss, metrics=["accuracy"])
        model.train_step = wrap(model.train_step)
        history = model.fit(x, labels, batch_size=128, epochs=2, shuffle=False, verbose=0).history
        return history["loss"], history["accuracy"], *model.get_weights()

    with collecting() as plans:
        found = fitted(partial(jaxops.chunk, max_bytes=2**16))
    assert {main_array(x).size for plan in plans for _, x in regions_of(plan)} == {128 * 512}
    close(found, fitted(lambda step: step), 2e-4, 2e-5)
