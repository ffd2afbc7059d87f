"""An op from `jaxops.rules` gets what the library's ops have."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import rules
from jaxops.testing import check_rule
from tests.helpers import close, equal, mesh, normal, run

pytestmark = pytest.mark.usefixtures("quick_compile")

cbrt = rules.elementwise(jnp.cbrt, lambda x: 1 / (3 * jnp.cbrt(x) ** 2))
hypot = rules.elementwise(
    lambda a, b: jnp.sqrt(a * a + b * b),
    lambda a, b: a / jnp.sqrt(a * a + b * b),
    lambda a, b: b / jnp.sqrt(a * a + b * b),
)


def _length(x, w, *, axis=-1):
    y = jnp.sqrt((w * x * x).sum(axis))
    return y, y


def _length_backward(g, y, x, w, *, axis=-1):
    share = jnp.expand_dims(g / y, axis)
    return share * w * x, jnp.multiply(share / 2, x * x)


length = rules.define(_length, _length_backward)
clip_gradient = rules.define(lambda x: (x, None), lambda g, _, x: jnp.clip(g, -1, 1))

OPS = {
    "cbrt": (lambda x, w: cbrt(x) * w, lambda x, w: jnp.cbrt(x) * w),
    "hypot": (hypot, jnp.hypot),
    "length": (length, lambda x, w: _length(x, w)[0]),
}


@pytest.fixture
def args(rng):
    return normal(rng, 4, 3), np.float32([0.5, 1, 2])


@pytest.mark.full
@pytest.mark.parametrize("name", OPS)
def test_every_check_and_forward_mode(name, args):
    op, reference = OPS[name]
    check_rule(op, *args, reference=reference)
    close(*(jax.jit(jax.jacfwd(f, (0, 1)))(*args) for f in (jaxops.forward_mode(op), reference)))


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("kind", ["shard_map", "Explicit"])
def test_meshes(name, kind, args):
    op, reference = OPS[name]
    expected = run(reference, *args)
    if kind == "shard_map":
        op = jax.shard_map(op, mesh=mesh(i=2), in_specs=(P("i"), P()), out_specs=P("i"))
        close(run(op, *args), expected)
    else:
        with jax.set_mesh(mesh(kind, i=2)):
            close(run(op, *jax.device_put(args, (P("i"), P()))), expected)


def test_half_precision_is_computed_in_float32():
    x = jnp.float16([300, 400])
    for y, *grads in (run(hypot, x[0], x[1], g=1), run(lambda x: length(x, 1.0), x, g=1)):
        assert {y.dtype, grads[0].dtype} == {np.dtype(np.float16)}
        close((y, np.ravel(grads)), (500, [0.6, 0.8]), 1e-3)


def test_a_where_after_the_op_is_safe_for_each_row():
    x = jnp.array([[0.0, 0.0], [3.0, 4.0]])
    found = run(lambda x, w: jnp.where(x[:, 0] > 0, length(x, w), 0), x, 1.0, g=1)
    close(found, ([0, 5], [[0, 0], [0.6, 0.8]], 2.5))


def test_the_guard_leaves_the_hessian_at_an_optimum():
    close(jax.hessian(lambda x: (length(x, 1.0) - 2) ** 2)(jnp.array([2.0])), [[2]])


def test_lists_integers_pytrees_and_options():
    close((cbrt([8, 27]), hypot(3, np.uint8(4)), length([[3], [4]], 1, axis=0)), ([2, 3], 5, [5]))
    pick = rules.define(
        lambda tree, i: ({"y": tree["x"][i]}, None),
        lambda g, _, tree, i: ({"x": jnp.zeros_like(tree["x"]).at[i].add(g["y"])}, None),
    )
    check_rule(pick, {"x": jnp.arange(3.0)}, 2)


@pytest.mark.full
def test_a_random_key(args):
    def kept(key, x):
        return jax.random.bernoulli(key, np.float32(0.5), x.shape)

    dropout = rules.define(
        lambda x, key: (x * kept(key, x), None), lambda g, _, x, key: (g * kept(key, x), None)
    )
    x, keys = args[0], jax.random.split(jax.random.key(0), 4)
    check_rule(dropout, x, keys[0])
    expected = run(lambda x: x * jax.vmap(kept)(keys, x), x)
    close(run(lambda x: jax.vmap(dropout)(x, keys), x), expected)
    tangent = jax.jvp(jaxops.forward_mode(lambda x: dropout(x, keys[0])), (x,), (x,))[1]
    equal(tangent, x * kept(keys[0], x))
    split = jax.shard_map(dropout, mesh=mesh(i=4), in_specs=(P("i"), P()), out_specs=P("i"))
    close(run(lambda x: split(x, keys[0]), x), run(lambda x: x * kept(keys[0], x[:1]), x))


def test_an_argument_without_a_gradient_in_forward_mode():
    scaled = rules.define(lambda x, s: (x * s, None), lambda g, _, x, s: (g * s, None))
    equal(jax.jvp(jaxops.forward_mode(scaled), (1.0, 3.0), (1.0, 1.0)), (3, 3))


def test_a_rule_that_is_not_linear():
    def loss(x):
        return clip_gradient(x) ** 3

    equal(jax.vmap(jax.grad(loss))(jnp.array([0.5, 2])), [0.75, 1])
    equal(jax.grad(jax.grad(loss))(0.5), 3)
    with pytest.raises(TypeError, match="`backward` must be linear in its cotangent"):
        jax.jvp(jaxops.forward_mode(loss), (0.5,), (1.0,))
    pushed = rules.define(lambda x: (x, None), lambda g, _, x: g + x)
    assert np.isnan(jax.jvp(jaxops.forward_mode(pushed), (0.5,), (1.0,))[1])


def _with_backward(backward):
    return jax.grad(lambda x: rules.define(lambda x: (x.sum(), None), backward)(x))(jnp.ones(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rules.elementwise(jnp.sin), "elementwise: `slopes` must"),
        (lambda: rules.elementwise(jnp.sin, 1), r"elementwise: `slopes\[0\]` must be a function"),
        (lambda: rules.define(jnp.sin, None), "define: `backward` must be a function"),
        (lambda: cbrt(1, 2), "cbrt: `args` must be 1"),
        (lambda: cbrt("8"), r"cbrt: `args\[0\]` must be an array"),
        (lambda: hypot([1, 2], [1, 2, 3]), r"`args\[0\]` and `args\[1\]` must have shapes"),
        (lambda: rules.elementwise(jnp.sum, jnp.cos)([1, 2]), "sum: `value` must be elementwise"),
        (lambda: length([1], 1, axis=[0]), "_length: `axis` must be hashable"),
        (lambda: length([1], 1, axis=jnp.array(0)), "_length: `axis` must be hashable"),
        (lambda: rules.define(jnp.sin, jnp.cos)(1.0), "sin: `forward` must return a pair"),
        (lambda: rules.define(lambda x: (x > 0, None), jnp.cos)(1.0), "must return floats"),
        (lambda: _with_backward(lambda g, _, x: (g * x, g)), "one cotangent for each argument"),
        (
            lambda: _with_backward(lambda g, _, x: g),
            r"give `args\[0\]` a cotangent of shape \(3,\)",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_vmap_of_an_argument_that_the_value_ignores():
    x = jnp.array([1.0, 2.0, 3.0])
    op = rules.define(lambda x: (jnp.zeros(()), None), lambda g, _, x: (g * x,))
    equal(jax.grad(lambda x: jax.vmap(op)(x).sum())(x), x)
    op = rules.elementwise(lambda x, s: x, lambda x, s: s, lambda x, s: s)
    found = jax.grad(lambda x, s: jax.vmap(op, (None, 0))(x, s).sum(), (0, 1))(1.0, x)
    equal(found, (6.0, x))


def test_keywords_that_are_equal_but_not_alike():
    op = rules.define(lambda x, k: (x * len(repr(k)), None), lambda g, _, x, k: (g * len(repr(k)),))
    for k in (3, 3.0, 1, True, (3,), (3.0,), 0.0, -0.0):
        equal(jax.value_and_grad(lambda x, k=k: op(x, k=k))(1.0), (len(repr(k)),) * 2)


def test_none_stands_for_the_cotangent_of_a_pytree():
    op = rules.define(lambda x, p: (x * p["w"][0], None), lambda g, _, x, p: (g * p["w"][0], None))
    found = jax.grad(op, (0, 1))(2.0, {"w": (3.0, 4.0)})
    equal(found, (3.0, {"w": (0.0, 0.0)}))
