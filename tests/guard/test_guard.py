"""`guard` cures what a zero cotangent meets, in any program, and changes nothing else."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export, lax
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import guard
from tests.helpers import close, equal, inf, mesh, nan, normal, pull, run, temporaries

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.oldest]

X = np.float32([4, -1, 0, 9])
DERIVATIVES = np.float32([1 / 4, 0, 0, 1 / 6])
LOOSE = (1e-4, 1e-5)


def _root(x):
    return jnp.where(x > 0, jnp.sqrt(x), 0)


def _cured(fun, *args):
    """The guarded gradient of a function whose own holds a NaN."""
    stock = jax.jit(jax.grad(fun))(*args)
    assert any(np.isnan(x).any() for x in jax.tree.leaves(stock))
    value, found = jax.jit(jax.value_and_grad(guard(fun)))(*args)
    close(value, fun(*args))
    return found


def test_an_angle_at_the_origin():
    def harmonic(points):
        x, y = points.T
        return jnp.where(x**2 + y**2 > 0, jnp.cos(2 * jnp.arctan2(y, x)), 0).sum()

    close(_cured(harmonic, np.float32([[1, 2], [0, 0]])), [[0.64, -0.32], [0, 0]])


def test_a_missing_target():
    x, y = np.float32([0, 1, 2]), np.float32([1, nan, 2])
    close(_cured(lambda w: jnp.nanmean((w * x - y) ** 2), 0.5), -2.0)


def test_an_eigenvector_beside_a_repeated_eigenvalue():
    def loss(a):
        return jnp.linalg.eigh((a + a.T) / 2)[1][:, -1].sum() ** 2

    expected = np.array([[0, 0, 1], [0, 0, 1], [1, 1, 0]]) / 3
    close(_cured(loss, np.diag(np.float32([2, 2, 5]))), expected)


def test_a_step_of_adam_with_a_zero_gradient():
    def after_a_step(w, eps_root=0.0):
        optimizer = optax.adam(0.1, eps_root=eps_root)
        gradient = jax.grad(lambda w: (w @ jnp.array([1.0, 0.0]) - 1) ** 2)(w)
        return ((w + optimizer.update(gradient, optimizer.init(w))[0]) ** 2).sum()

    w = jnp.array([3.0, 2.0])
    close(_cured(after_a_step, w), jax.grad(after_a_step)(w, 1e-30), *LOOSE)


@jax.custom_vjp
def _custom_vjp_sqrt(x):
    return jnp.sqrt(x)


_custom_vjp_sqrt.defvjp(lambda x: (jnp.sqrt(x), x), lambda x, g: (g / (2 * jnp.sqrt(x)),))
_custom_jvp_sqrt = jax.custom_jvp(lambda x: jnp.sqrt(x))
_custom_jvp_sqrt.defjvps(lambda t, y, x: t / (2 * y))


def _on_devices(fun, x, **options):
    return jax.shard_map(fun, mesh=mesh(i=2), in_specs=P("i"), out_specs=P("i"), **options)(x)


TRANSFORMS = {
    "plain": lambda f, x: f(x),
    "jit": lambda f, x: jax.jit(f)(x),
    "vmap": lambda f, x: jax.vmap(f)(x),
    "scan": lambda f, x: lax.map(f, x),
    "carry": lambda f, x: lax.scan(lambda c, _: (c, f(c)), x, length=2)[1][1],
    "cond": lambda f, x: lax.cond(x[0] > 0, f, jnp.sin, x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "all": lambda f, x: lax.map(jax.checkpoint(jax.vmap(jax.jit(f))), x.reshape(2, 2)).ravel(),
    "shard_map": _on_devices,
    "unchecked shard_map": partial(_on_devices, check_vma=False),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("sqrt", [jnp.sqrt, _custom_vjp_sqrt, _custom_jvp_sqrt])
def test_it_sees_through_transforms_and_custom_rules(transform, sqrt):
    close(_cured(lambda x: jnp.where(x > 0, transform(sqrt, x), 0).sum(), X), DERIVATIVES)


@pytest.mark.full
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_it_works_under_transforms(transform, outer):
    fun = partial(transform, guard(_root))
    close(outer(fun)(X), [2, 0, 0, 3])
    close(outer(jax.grad(lambda x: fun(x).sum()))(X), DERIVATIVES)
    close(
        outer(partial(transform, lambda x: pull(guard(_root), x, g=1)[1]))(X)[1:], DERIVATIVES[1:]
    )
    close(outer(lambda x: jax.jvp(fun, (x,), (x,))[1])(X), X * DERIVATIVES)


def test_both_branches_of_a_cond_under_vmap():
    def piecewise(x):
        return jax.vmap(lambda x: lax.switch(jnp.int32(x > 0), [jnp.negative, jnp.sqrt], x))(
            x
        ).sum()

    close(jax.grad(guard(piecewise))(X), [1 / 4, -1, -1, 1 / 6])


def _convolve(x, w):
    return lax.conv(x[:, None], w[None, None], (1,), "SAME")[:, 0]


@pytest.mark.full
@pytest.mark.parametrize("junk", [nan, inf])
@pytest.mark.parametrize(
    ("layer", "shape"), [(jnp.matmul, (5, 3)), (jnp.matmul, (5, 9)), (_convolve, (3,))]
)
@pytest.mark.parametrize("mapped", [False, True])
def test_a_masked_example_leaves_the_weights_alone(rng, junk, layer, shape, mapped):
    def loss(w, x, where):
        y = jax.vmap(lambda row: layer(row[None], w)[0])(x) if mapped else layer(x, w)
        return jnp.where(where, jnp.sin(y).sum(1), 0).sum()

    w, x, where = normal(rng, *shape), normal(rng, 4, 5), np.array([1, 0, 1, 1], bool)
    expected = jax.grad(loss)(w, x, where)
    x[1] = junk
    close(_cured(loss, w, x, where), expected, *LOOSE)
    assert np.isnan(jax.grad(guard(loss))(w, x, ~where)).all()


@pytest.mark.full
def test_a_masked_matrix_in_a_batch_of_solves(rng):
    def loss(a, solve):
        return solve(a)[0].sum()

    a = np.stack([np.float32([[2, 1], [1, 3]]), np.zeros((2, 2), np.float32)])
    for solve in (jnp.linalg.cholesky, jnp.linalg.inv, lambda a: jnp.linalg.slogdet(a)[1]):
        found = _cured(partial(loss, solve=solve), a)
        close(found, np.stack([jax.grad(loss)(a[:1], solve)[0], a[1]]))


def test_complex_numbers():
    z = np.complex64([3 + 4j, 0])
    found = _cured(
        lambda z: jnp.where(abs(z) > 1, jnp.angle(z) + (1 / z).real, 0).sum(), jnp.asarray(z)
    )
    expected = jax.grad(lambda z: jnp.angle(z) + (1 / z).real)(z[0])
    np.testing.assert_allclose(found, [expected, 0], 1e-5)


def test_it_hides_nothing():
    equal(jax.grad(guard(lambda x: jnp.sqrt(x).sum()))(X[:3]), [0.25, nan, inf])
    x = np.float32([[1, nan], [2, 3], [inf, 4]])
    equal(jax.grad(guard(lambda w: (x @ w)[:2].sum()))(jnp.ones(2)), [nan, nan])
    equal(jax.grad(guard(lambda w: (x @ w)[1:].sum()))(jnp.ones(2)), [inf, nan])
    equal(guard(lambda x: 0 * jnp.log(x))(X), [0, nan, nan, 0])


def _network(params, x):
    def layer(x, w):
        y = jaxops.gelu(x @ w) / (1 + jnp.exp(x))
        return jax.nn.softmax(y) * jax.nn.relu(x), None

    return jnp.sin(lax.scan(jax.checkpoint(layer), x, params)[0]).sum()


@pytest.mark.full
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_finite_gradient_stays(rng, dtype):
    args = normal(rng, 2, 4, 4, dtype=dtype), normal(rng, 3, 4, dtype=dtype)
    close(pull(guard(_network), *args), pull(_network, *args), 1e-5, 1e-8)  # up to fusion


def test_what_is_not_used_gets_no_array_of_zeros():
    def outer(x, wrap):
        first, _ = wrap(lambda a, b, c: (2 * a, 2 * b))(x, jnp.sqrt(x), jnp.sqrt(x))
        constant = wrap(lambda a, b: (a + 1, lax.stop_gradient(b) + 1))(x, x)[1]
        return (first + jnp.sqrt(constant - 1)).sum()

    for wrap in (guard, lambda f: guard(jax.jit(f))):
        equal(jax.grad(outer)(jnp.zeros(2), wrap), [2, 2])
        equal(jax.jacfwd(outer)(jnp.zeros(2), wrap), [2, 2])


def test_any_arguments_results_and_closures():
    def outer(x, shift, count):
        def inner(tree, mode, *, times, noise):
            assert (mode, times) == ("root", 3)
            y = times * _root(tree["x"] + shift)[:count].sum() + 0 * jax.random.normal(noise)
            return y, {"name": mode, "positive": (tree["x"] > 0).sum(), "none": None}

        y, aux = guard(inner)({"x": x, "f": len}, "root", times=3, noise=jax.random.key(0))
        assert (aux["name"], aux["none"]) == ("root", None)
        return y, aux["positive"]

    step = jax.grad(outer, (0, 1), has_aux=True)
    for run_step in (step, jax.jit(step, static_argnums=2)):
        with jax.checking_leaks():
            close(run_step(X, 0.0, 4), ((3 * DERIVATIVES, 3 * DERIVATIVES.sum()), 2))


def test_an_equinox_model(rng):
    def loss(model, x, where):
        return jnp.where(where, jax.vmap(model)(x).sum(1), 0).sum()

    model, x = eqx.nn.MLP(2, 2, 4, 1, jnp.tanh, key=jax.random.key(0)), normal(rng, 3, 2)
    expected = eqx.filter_grad(loss)(model, x[:2], True)
    x[2] = nan
    found = eqx.filter_jit(eqx.filter_grad(guard(loss)))(model, x, np.arange(3) < 2)
    close(*(tuple(jax.tree.leaves(each)) for each in (found, expected)))
    close(guard(model)(x[0]), model(x[0]))


@pytest.mark.full
@pytest.mark.parametrize("jitted", [False, True])
def test_an_nnx_model_is_updated(rng, jitted):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def loss(model, x, sqrt):
        y = model(x)
        model.mean = nnx.Intermediate(y.mean())
        return jnp.where(y > 0, sqrt(y), 0).sum()

    def train(loss):
        rngs = nnx.Rngs(0)
        shared = nnx.Linear(2, 2, rngs=rngs)
        layers = shared, nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.2, rngs=rngs), shared
        model, step = nnx.Sequential(*layers), nnx.grad(loss)
        grads = (nnx.jit(step) if jitted else step)(model, x)
        return tuple(jax.tree.leaves((grads, nnx.state(model, nnx.Not(nnx.RngKey)))))

    x = normal(rng, 6, 2)
    expected = train(lambda model, x: loss(model, x, jaxops.sqrt))
    close(train(guard(lambda model, x: loss(model, x, jnp.sqrt))), expected, *LOOSE)


def test_an_nnx_model_from_an_outer_trace_may_be_read():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    found = jax.grad(lambda x: guard(lambda model, x: model(_root(x)).sum())(model, x))(X)
    close(found, DERIVATIVES * model.kernel[:, 0])


def _energy(scale, points, safe):
    """Of all pairs of points, where the distance of a point from itself has no derivative."""
    squares = ((points[:, None] - points) ** 2).sum(-1)
    others = ~jnp.eye(len(points), dtype=bool)
    r = jnp.sqrt(jnp.where(others, squares, 1) if safe else squares)
    return jnp.where(others, jnp.tanh(scale * r) / r + r**1.5, 0).sum()


@pytest.mark.full
@pytest.mark.parametrize("outer", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize("inner", [jax.jacrev, jax.jacfwd])
def test_a_loss_on_forces(rng, outer, inner):
    def gradients(energy):
        def loss(scale, points):
            return (inner(energy, 1)(scale, points) ** 2).sum()

        return jax.jit(outer(loss, (0, 1)))(0.7, points)

    points = normal(rng, 3, 2)
    expected = gradients(partial(_energy, safe=True))
    close(gradients(guard(partial(_energy, safe=False))), expected, *LOOSE)


@pytest.mark.full
def test_a_hessian_at_the_origin_and_a_third_derivative_at_an_optimum():
    def harmonic(p):
        return jnp.where((p**2).sum() > 0, jnp.cos(2 * jnp.arctan2(p[1], p[0])), 0)

    equal(jax.hessian(guard(harmonic))(jnp.zeros(2)), np.zeros((2, 2)))
    fun = guard(lambda x: jnp.expm1(x) ** 2)  # x² + x³ + ..., with a zero cotangent inside
    close(jax.grad(jax.grad(jax.grad(fun)))(0.0), 6.0)
    close(jax.jacfwd(jax.hessian(fun))(0.0), 6.0)


@pytest.mark.full
def test_our_ops_in_forward_mode():
    fun = guard(lambda x: jaxops.sigmoid(_root(x)).sum())
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jacfwd(fun)(X)
    expected = DERIVATIVES * jax.vmap(jax.grad(jax.nn.sigmoid))(_root(X))
    close(jax.jacfwd(jaxops.forward_mode(fun))(X), expected)
    close(jax.grad(jaxops.forward_mode(fun))(X), expected)
    safe = jax.jit(jax.hessian(lambda x: jax.nn.sigmoid(jaxops.safe_sqrt(x)).sum()))
    close(jax.hessian(fun)(X), safe(X))


def test_batch_elements_share_what_they_share_without_it(rng):
    def layer(w, x):
        return _root(x @ jnp.tanh(w)).sum(), jnp.tanh(w)

    def loss(layer, w, x):
        return jax.vmap(layer, (None, 0), (0, None))(w, x)[0].sum()

    w, x = normal(rng, 128, 128), normal(rng, 64, 128)
    assert temporaries(jax.grad(partial(loss, guard(layer))), w, x) < 16 * w.nbytes


def test_collectives_of_a_vmap():
    def centred(x):
        return _root(x - lax.pmean(x, "b")) + lax.axis_index("b")

    def loss(fun, x):
        return jax.vmap(fun, axis_name="b")(x).sum()

    close(jax.grad(partial(loss, guard(centred)))(X), _cured(partial(loss, centred), X))
    found = jax.vmap(guard(lambda: lax.axis_index("b")), axis_name="b", axis_size=2)()
    equal(found, [0, 1])


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_batch_on_a_mesh(rng, kind):
    def loss(w, x):
        return jnp.where(jnp.isnan(x[:, 0]), 0, jnp.sin(x @ w).sum(1)).sum()

    w, x = normal(rng, 3, 2), normal(rng, 4, 3)
    expected = jax.grad(loss)(w, x[1:])
    x[0] = nan
    with jax.set_mesh(mesh(kind, data=2)):
        close(_cured(loss, jax.device_put(w, P()), jax.device_put(x, P("data"))), expected)


def test_a_shared_weight_under_shard_map(rng):
    def loss(w, x):
        return lax.psum(jnp.where(jnp.isnan(x[:, 0]), 0, jnp.sin(x @ w).sum(1)).sum(), "i")

    w, x = normal(rng, 3, 2), normal(rng, 4, 3)
    expected = jax.grad(lambda w: jnp.sin(x[1:] @ w).sum())(w)
    x[0] = nan
    sharded = jax.shard_map(mesh=mesh(i=2), in_specs=(P(), P("i")), out_specs=P())
    for step in (
        jax.grad(guard(sharded(loss))),
        jax.grad(sharded(guard(loss))),
        sharded(jax.grad(guard(loss))),
    ):
        close(jax.jit(step)(w, x), expected)


def test_a_weight_whose_gradient_is_left_unreduced(rng):
    def loss(w, x):
        return lax.scan(lambda total, _: (total + _root(x @ w).sum(), None), 0.0, length=2)[0]

    w, x = normal(rng, 3, 2), normal(rng, 4, 3)
    expected = jax.grad(lambda w: 2 * jaxops.safe_sqrt(x @ w).sum())(w)
    with jax.set_mesh(mesh("Explicit", data=2)):
        placed = jax.reshard(w, P(reduced={"data"})), jax.device_put(x, P("data"))
        close(jax.reshard(jax.jit(jax.grad(guard(loss)))(*placed), P()), expected)


def test_a_callback_runs_once():
    seen = []

    def loss(x):
        jax.debug.callback(seen.append, x, ordered=True)
        return _root(x).sum()

    close(jax.jit(jax.grad(guard(loss)))(X), DERIVATIVES)
    jax.effects_barrier()
    equal(tuple(seen), (X,))


def test_export_with_a_symbolic_batch():
    step = jax.jit(jax.grad(guard(lambda w, x: _root(x[:, None] @ w[None]).sum())))
    x = jax.ShapeDtypeStruct(export.symbolic_shape("b"), np.float32)
    exported = export.export(step, platforms=("cpu", "cuda", "tpu"))(jnp.ones(1), x)
    close(exported.call(jnp.ones(1), X), [2.5])


def test_strict_promotion_and_a_fused_loss(rng):
    loss = partial(jaxops.linear_cross_entropy, labels=np.arange(8), reduction="mean", chunk_size=3)
    args = normal(rng, 8, 3, dtype=jnp.bfloat16), normal(rng, 3, 9, dtype=jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        close(run(guard(loss), *args), run(loss, *args))


def test_refusals():
    with pytest.raises(TypeError, match="guard: `fun` must be a function"):
        guard(X)
    with pytest.raises(TypeError, match=r"guard: `fun` must not use a `jax.Ref`"):
        guard(lambda ref: ref[...])(jax.new_ref(jnp.ones(2)))


@pytest.mark.parametrize("transform", [jaxops.guard, jaxops.chunk])
def test_an_nnx_model_that_is_itself_the_function_is_updated(transform):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    transform(layer)(jnp.array([[1.0], [3.0]]))
    close(layer.mean[...], [1.0])


@pytest.mark.parametrize("transform", [jaxops.guard, jaxops.chunk])
def test_the_attributes_of_an_nnx_model_change_as_under_nnx_jit(transform):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def loss(model, teacher):
        model.train()
        model.calls += 1
        del model.layers[1]
        return teacher(model(X)).sum()

    def step(transform):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs))
        model.eval()
        model.calls = 0
        nnx.grad(transform(loss))(model, teacher)
        return model.calls, len(model.layers), model.layers[0].use_running_average

    teacher = nnx.Linear(4, 1, rngs=nnx.Rngs(1))
    assert step(transform) == step(nnx.jit) == (1, 1, False)


def test_the_example_that_opens_the_source():
    def loss(x):
        return jnp.where(x > 0, jnp.sqrt(x), 0).sum()

    x = np.float32([-1, 4])
    equal(jax.grad(loss)(x), [nan, 0.25])
    equal(jax.grad(guard(loss))(x), [0, 0.25])
    backward = jax.make_jaxpr(jax.grad(guard(loss)))(x).eqns[-1].params["computation"]
    assert {kind.name for kind in backward.kinds} >= {"ROOT_POLE", "CONSTANT", "DERIVATIVE"}
    assert backward.jaxpr.eqns[-1].primitive.name == "mul"
