"""`find_wrong_gradient` names the line that is marked `# here`, and is quiet on healthy code."""

import json
import linecache
import re
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pytest
from jax import lax
from tinygp import kernels

import jaxops
from jaxops.debug import find_wrong_gradient
from tests.helpers import close, hijax_op, inf, nan, normal

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("error:find_wrong_gradient"),
    pytest.mark.oldest,
]

ZERO, X = jnp.zeros(3), jnp.array([0.5, -1.0, 2.0])


def _found(fun, *args, says, numbers=None):
    finding = find_wrong_gradient(fun, *args)
    assert linecache.getline(finding.filename, finding.line).endswith("# here\n"), finding
    assert says in str(finding)
    if numbers:
        close([finding.autodiff, finding.differences], numbers, 1e-3, 1e-6)
    return finding


def _quaternion(w):
    s = w @ w
    t = jnp.where(s == 0, 0, jnp.sqrt(jnp.where(s == 0, 1, s)))
    divisor = jnp.where(t == 0, 1, t)  # here
    return jnp.sin(t / 2) * w[0] / divisor


def _in_a_scan(f):
    return lambda w: lax.scan(lambda total, x: (total + f(x), None), 0.0, jnp.stack([X, w]))[0]


def _in_a_while(f):
    return lambda w: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(w)), (0, 0.0))[1]


def _beside_a_kink(f):
    return lambda w: f(w) + 100 * jnp.abs(w).sum()


WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda w: jax.vmap(f)(w[None])[0],
    "scan": _in_a_scan,
    "while": _in_a_while,
    "cond": lambda f: lambda w: lax.cond(w[0] < 1, f, jnp.sum, w),
    "guard": jaxops.guard,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_branch_that_is_taken_only_at_this_point(wrap):
    finding = _found(wrap(_quaternion), ZERO, says="jaxops.radial", numbers=[0, 0.5])
    assert "`args[0][0]`" in finding.cause
    assert finding.iteration == {_in_a_scan: 1, _in_a_while: 1}.get(wrap)


def test_a_kink_elsewhere_does_not_hide_it():
    _found(_beside_a_kink(_quaternion), ZERO, says="only at this point")


def test_a_cond_and_a_loop_that_only_this_point_skips():
    def shortcut(x):
        return lax.cond(x == 0, lambda: 0.0, lambda: jnp.sin(3 * x))  # here

    def root(a):
        def newton(x):
            return (x + a / x) / 2

        return lax.while_loop(lambda x: jnp.abs(x * x - a) > 1e-12, newton, 1.0)  # here

    _found(shortcut, 0.0, says="only at this point", numbers=[0, 3])
    _found(root, 1.0, says="stops sooner", numbers=[0, 0.5])


def test_a_convention_that_is_not_the_limit():
    def mixture(w):
        logs = jaxops.log(w)  # here
        return jaxops.logsumexp(logs + jnp.array([0, 2]))

    def rodrigues(w):
        angle = jaxops.l2_norm(w)
        axis = jaxops.normalize(w)  # here
        turned = jnp.cross(axis, jnp.array([0.0, 1, 0]))
        return (jnp.sin(angle) * turned + (1 - jnp.cos(angle)) * jnp.cross(axis, turned))[2]

    _found(mixture, jnp.array([1.0, 0.0]), says="weights=", numbers=[0, np.exp(2)])
    _found(rodrigues, ZERO, says="`jaxops.normalize` keeps its convention", numbers=[0, 1])


def test_kinks_that_undo_each_other():
    def softplus(x):
        return jax.nn.relu(x) + jnp.log1p(jnp.exp(-jnp.abs(x)))  # here

    assert _found(softplus, 0.0, says="kink").differences == 0.5


def test_second_derivatives_by_way_of_the_gradient():
    def matern(x):
        r = jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x * x)))  # here
        return (1 + r + r * r / 3) * jnp.exp(-r)

    assert find_wrong_gradient(matern, 0.0) is None
    _found(jax.grad(matern), 0.0, says="jaxops.radial", numbers=[0, -1 / 3])


def _with_vjp(factor):
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (factor * g * jnp.cos(x),))
    return sine


def _with_jvp(factor):
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvps(lambda dx, y, x: factor * dx * jnp.cos(x))
    return sine


def _by_a_callback(factor):
    sine = jax.custom_jvp(lambda x: jax.pure_callback(np.sin, jax.typeof(x), x))
    sine.defjvps(lambda dx, y, x: factor * dx * jnp.cos(x))
    return sine


def _in_hijax(factor):
    return hijax_op(jnp.sin, X, backward=lambda x, g: factor * g * jnp.cos(x))


def _in_hijax_for_forward_mode(factor):
    return hijax_op(jnp.sin, X, forward=lambda x, dx: factor * dx * jnp.cos(x))


@pytest.mark.parametrize(
    "with_rule", [_with_vjp, _with_jvp, _by_a_callback, _in_hijax, _in_hijax_for_forward_mode]
)
def test_a_wrong_rule(with_rule):
    def loss(factor, w, x):
        y = with_rule(factor)(x)  # here
        return jnp.tanh(w).sum() + y[1]

    derivative = np.cos(-1)
    finding = _found(
        partial(loss, 1.1), X, X, says="custom rule", numbers=[1.1 * derivative, derivative]
    )
    assert "`args[1][1]`" in finding.cause
    assert find_wrong_gradient(partial(loss, 1), X, X) is None


@pytest.mark.full
def test_a_wrong_rule_in_a_small_part_of_a_model(rng):
    def loss(model, x, factor=2):
        y = jax.vmap(model)(x)
        small = _with_vjp(factor)(y)  # here
        return (y**2).sum() + 1e-4 * small.sum()

    model = eqx.nn.MLP(8, 4, 64, 2, key=jax.random.key(0))
    x = normal(rng, 16, 8)
    finding = _found(loss, model, x, says="custom rule")
    layer, name, index = re.search(r"layers\[(\d)\]\.(\w+)(\[.*?\])`", finding.cause).groups()
    with jax.enable_x64(True):
        model = jax.tree.map(lambda w: jnp.float64(w) if eqx.is_array(w) else w, model)
        wrong, right = (
            getattr(eqx.filter_grad(loss)(model, x, factor).layers[int(layer)], name)[
                tuple(json.loads(index))
            ].item()
            for factor in (2, 1)
        )
    close([finding.autodiff, finding.differences], [wrong, right], 0, abs(wrong - right) / 20)


def _with_backward(backward, value=jnp.sin):
    op = jax.custom_vjp(lambda x: value(x))
    op.defvjp(lambda x: (value(x), x), lambda x, g: (backward(x, g),))
    return op


def test_the_numbers_are_those_of_a_call_that_the_finding_names():
    ignoring = _with_backward(lambda x, g: jnp.cos(x))
    finding = find_wrong_gradient(lambda x: 3 * ignoring(x), 0.5)
    assert "of `result` by `args[0]`, autodiff gives 0.8776, and differences give 2.633" in str(
        finding
    )
    close(finding.autodiff, jax.grad(lambda x: 3 * ignoring(x))(0.5), 1e-4)

    finding = find_wrong_gradient(ignoring, 0.5)  # which is right for the cotangent 1
    assert "of `2 * result` by `args[0]`, autodiff gives 0.8776, and differences give 1.755" in str(
        finding
    )
    close(finding.autodiff, jax.grad(lambda x: 2 * ignoring(x))(0.5), 1e-4)


@pytest.mark.full
def test_the_numbers_say_what_else_shapes_them():
    doubled = _with_vjp(2)
    for fun, x, says in [
        (lambda x: doubled(x) + 3 * jnp.abs(x), 0.0, "4 from above and -2 from below"),
        (lambda x: doubled(x) + lax.stop_gradient(x), 0.0, "give 1, if what `stop_gradient`"),
        (
            lambda z: _with_backward(lambda z, g: -1j * g, lambda z: 1j * z)(z).real,
            1 + 0j,
            "`args[0].imag`, autodiff gives 1, and differences give -1",
        ),
    ]:
        assert says in find_wrong_gradient(fun, x).cause


def test_a_gradient_that_is_not_finite():
    def f(x):
        r = jnp.sqrt(x)  # here
        return jnp.cos(r)

    finding = _found(f, jnp.array([1.0, 0.0]), says="find_nan", numbers=[nan, -0.5])
    assert "of `result[1]` by `args[0][1]`" in finding.cause
    assert find_wrong_gradient(jnp.sqrt, 0.0).differences is None


def _network(params, x):
    for w in params:
        x = jax.nn.relu(jax.nn.standardize(x) @ w)
    key = jax.random.key(0)
    x *= jax.random.bernoulli(key, 0.9, x.shape) + jax.random.normal(key)
    return optax.softmax_cross_entropy_with_integer_labels(x, jnp.arange(len(x)) % 7).mean()


def _attention(x):
    scores = jnp.where(jnp.tri(3, dtype=bool), x[:, None] * x, -inf)
    return jax.nn.softmax(scores).astype(jnp.bfloat16).astype(float) @ x


def _cube_root(a):
    return optimistix.root_find(lambda y, a: y**3 - a, optimistix.Newton(1e-5, 1e-5), 1.0, a).value


RNG = np.random.default_rng(0)
HEALTHY = {
    "network": (_network, list(normal(RNG, 3, 128, 128) / 8), normal(RNG, 256, 128)),
    "dead network": (
        lambda w: jax.nn.relu(jax.nn.relu(w[0] @ X) @ w[1]).sum(),
        jnp.zeros((2, 3, 3)),
    ),
    "abs": (lambda x: jnp.abs(x).sum(), ZERO),
    "norm": (jaxops.l2_norm, ZERO),
    "ties": (lambda x: 2 * x.max() + jnp.sort(x)[0] * jnp.median(x), ZERO + 1),
    "stop_gradient": (lambda x: x * lax.stop_gradient(x) + lax.stop_gradient(x.round() - x), X),
    "guarded": (jaxops.guard(lambda x: jnp.sqrt(x[0]) * lax.stop_gradient(x)), X),
    "scales": (lambda p: jnp.sin(p[0] / 1e5) * jnp.log(p[1]) + p[2], jnp.array([1e5, 1e-5, 1])),
    "a large offset": (lambda x: jnp.sin(x), X + 1e5),
    "a steep slope": (lambda x: jnp.tanh(1e7 * x), ZERO),
    "a minimum": (lambda x: ((x - X) ** 2).sum() + (x[0] - 0.5) ** 3, X),
    "the edge of a domain": (lambda x: x**1.5 + x, ZERO),
    "a mask of -inf": (_attention, X),
    "missing data": (lambda w, y: jnp.nansum(w + y), X, jnp.array([1, nan, 2])),
    "complex": (lambda z: jnp.abs(jnp.fft.fft(z * z)), X + 1j),
    "scatter": (lambda x: ZERO.at[jnp.array([0, 0, 2])].add(x).at[1].mul(x[0]).cumprod(), X),
    "linear algebra": (lambda x: jnp.linalg.eigvalsh(jnp.linalg.inv(jnp.diag(x) + 0.1)), X),
    "a solve": (lambda x: jnp.linalg.solve(jnp.diag(x) + 0.1, lax.stop_gradient(x)), X),
    "a mask in floats": (lambda w, mask: jnp.where(mask > 0, w, 0), X, jnp.array([0.0, 1, 1])),
    "a gamma draw": (lambda a: jax.random.gamma(jax.random.key(0), a * a), X),
    "an implicit root": (_cube_root, 2.0),
    "a teacher": (
        lambda x: jaxops.linear_distillation_loss(x[None], jnp.eye(3), x[None], jnp.diag(x)),
        X,
    ),
    "ldexp": (lambda x: jnp.ldexp(x, 3), jnp.array([1.3, -2e5])),
    "frexp": (lambda x: jnp.frexp(x)[0], 1.3),
    "interp": (lambda x: jnp.interp(x, jnp.arange(3.0), X), 0.3),
    "our ops": (lambda x: jaxops.softmax(jaxops.gelu(jaxops.layer_norm(x))), X),
    "their gradient": (jax.grad(lambda x: jaxops.logsumexp(jaxops.normalize(x))), X),
    "radial": (jax.grad(lambda x: jaxops.radial(jnp.cos, x @ x)), ZERO),
}


@pytest.mark.full
@pytest.mark.parametrize("call", HEALTHY.values(), ids=HEALTHY)
def test_no_false_alarm(call):
    assert find_wrong_gradient(*call) is None


@pytest.mark.parametrize(
    ("fun", "says"),
    [(jnp.floor, "jumps"), (jaxops.normalize, "jumps"), (jnp.log, "not finite")],
)
def test_it_says_where_it_cannot_decide(fun, says):
    with pytest.warns(RuntimeWarning, match=f"differences cannot decide, since .*{says}"):
        assert find_wrong_gradient(fun, ZERO) is None


def test_ldexp_at_zero_is_a_finding_only_where_jax_has_it_wrong():
    """Before JAX 0.12, its derivative there is 1. Since then, it has a hijax rule that is right."""

    def times_eight(x):
        return jnp.ldexp(x, 3)

    finding, derivative = find_wrong_gradient(times_eight, 0.0), jax.grad(times_eight)(0.0)
    if derivative == 8:
        assert finding is None
    else:
        assert (finding.autodiff, finding.differences) == (derivative, 8)
        assert "only at this point" in finding.cause


def test_an_nnx_model_keeps_its_state():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    assert find_wrong_gradient(lambda model, x: model(x) ** 3, model, X[:, None]) is None
    assert model.mean[0] == 0


def test_refusals():
    with pytest.raises(TypeError, match="find_wrong_gradient: `args` must hold a float"):
        find_wrong_gradient(jnp.sin, 1)
    with pytest.raises(TypeError, match="find_wrong_gradient: `args` must be concrete"):
        jax.jit(partial(find_wrong_gradient, jnp.sin))(X)


def test_the_curvature_of_a_library_s_kernel():
    kernel = kernels.Matern52(distance=kernels.L2Distance())
    finding = find_wrong_gradient(jax.grad(kernel.evaluate), jnp.zeros(2), jnp.zeros(2))
    assert "only at this point" in finding.cause
    close([abs(finding.autodiff), finding.differences], [5 / 3, 0], 1e-3, 1e-6)
