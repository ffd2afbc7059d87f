"""Under `guard` a derivative is the right number, or it is not finite."""

import gc
import warnings
from functools import partial
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.scipy import special
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import guard
from tests.helpers import by_default, close, equal, f64, inf, mesh, nan, normal, temporaries

pytestmark = [pytest.mark.usefixtures("quick_compile")]

MODES = pytest.mark.parametrize("jacobian", [jax.jacrev, jax.jacfwd])
ZERO, WEIGHTS, SHIFT = np.zeros(2, np.float32), np.float32([1, 0]), np.float32([0, 2])
norm = jnp.linalg.norm


def _right_or_nan(found, true):
    found = f64(found)
    close(np.where(np.isnan(found), true, found), np.broadcast_to(true, found.shape), 1e-4, 1e-5)


def _in_a_loop(fun, x):
    return lax.scan(lambda x, _: (fun(x), None), x, length=1)[0]


def _on_devices(fun, x):
    return jax.shard_map(fun, mesh=mesh(i=2), in_specs=P("i"), out_specs=P("i"))(x)


#: A computed zero meets an infinite derivative. Beside each stands the limit from the right.
LIMITS = {
    "a mixture": (lambda w: special.logsumexp(jnp.log(w) + SHIFT), WEIGHTS, [1, np.e**2]),
    "by our op": (lambda w: jaxops.logsumexp(jnp.log(w) + SHIFT), WEIGHTS, [1, np.e**2]),
    "by pairs": (lambda w: jnp.logaddexp(jnp.logaddexp(*jnp.log(w)), 0), ZERO, 1),
    "a cosine": (lambda x: jnp.cos(jnp.sqrt(x)), 0.0, -0.5),
    "our op between": (lambda x: jaxops.tanh(jnp.sqrt(x)) ** 2, 0.0, 1),
    "a product": (lambda x: jnp.sqrt(x) @ jnp.sqrt(x), ZERO, 1),
    "terms that cancel": (lambda x: jnp.exp(jnp.sqrt(x)) - jnp.sqrt(x), 0.0, 0.5),
    "a reciprocal": (lambda x: 1 / (1 / x), 0.0, 1),
    "an angle": (lambda p: (p[0] + p[1]) * jnp.cos(jnp.arctan2(p[1], p[0])), ZERO, nan),
    "a quantile": (lambda x: special.erf(special.erfinv(x)), 1.0, 1),
    "a gamma": (lambda x: special.gammainc(0.5, x) ** 2, 0.0, 4 / np.pi),
    "an FFT": (lambda x: (jnp.abs(jnp.fft.fft(jnp.sqrt(x))) ** 2).sum(), ZERO, 2),
    "a solve": (lambda x: (jnp.linalg.solve(np.tri(2), jnp.sqrt(x)) ** 2)[1], ZERO, 1),
    "a loop": (lambda x: _in_a_loop(jnp.cos, _in_a_loop(jnp.sqrt, x)), 0.0, -0.5),
    "a branch": (lambda x: lax.cond(x < 1, jnp.cos, jnp.sin, jnp.sqrt(x)), 0.0, -0.5),
    "a checkpoint": (lambda x: jax.checkpoint(jnp.cos)(jax.checkpoint(jnp.sqrt)(x)), 0.0, -0.5),
    "devices": (lambda x: _on_devices(jnp.cos, _on_devices(jnp.sqrt, x)).sum(), ZERO, -0.5),
    "an inner guard": (lambda x: jnp.cos(guard(jnp.sqrt)(x)), 0.0, -0.5),
}


@MODES
@pytest.mark.parametrize(("fun", "x", "true"), LIMITS.values(), ids=LIMITS)
def test_a_computed_zero_cancels_no_pole(jacobian, fun, x, true):
    fun = jaxops.forward_mode(fun) if jacobian is jax.jacfwd else fun
    _right_or_nan(jax.jit(jacobian(guard(fun)))(x), true)


def _matern(x):
    r = norm(x)
    return (1 + r + r**2 / 3) * jnp.exp(-r)


def _log_spectrum(s):
    return (jnp.log(jnp.linalg.eigvalsh(jnp.array([[1, s], [s, 1]]))) ** 2).sum()


@pytest.mark.full
@pytest.mark.parametrize("outer", [jax.jacrev, jax.jacfwd])
@MODES
@by_default(lambda outer, jacobian: outer is not jacobian)
def test_a_second_derivative_is_right_or_nan(outer, jacobian):
    funs = _matern, lambda x: _log_spectrum(x[0]), lambda x: jnp.sqrt(x[0] ** 4)
    found = jax.jit(lambda x: [outer(jacobian(guard(fun)))(x) for fun in funs])(ZERO)
    for hessian, true in zip(
        found, [-np.eye(2) / 3, np.diag([4, 0]), np.diag([2, 0])], strict=True
    ):
        _right_or_nan(hessian, true)


def test_a_zero_cotangent_from_outside_keeps_its_own_derivatives():
    def outer(x):  # x² + x³ + ...
        return guard(jnp.expm1)(x) ** 2

    close(jax.jit(jax.hessian(outer))(0.0), 2.0)
    close(jax.jit(jax.grad(jax.hessian(outer)))(0.0), 6.0)


SEGMENTS = np.float32([[1, 1, 0], [0, 0, 1]])
#: Beside each function stands a point, and its gradient there by the convention for norms.
NORMS = {
    "a norm": (norm, ZERO, ZERO),
    "a spread": (jnp.std, ZERO + 1, ZERO),
    "a square": (lambda x: norm(x) ** 2, ZERO, ZERO),
    "a dot": (lambda x: jnp.sqrt(x @ x), ZERO, ZERO),
    "a Gram matrix": (
        lambda x: jnp.sqrt(jnp.diag(x @ x.T)).sum(),
        np.float32([[0, 0], [3, 4]]),
        [[0, 0], [0.6, 0.8]],
    ),
    "segments": (lambda x: jnp.sqrt(SEGMENTS @ x**2).sum(), np.float32([3, 4, 0]), [0.6, 0.8, 0]),
    "learned weights": (
        lambda x: jnp.sqrt(x[0] ** 2 @ x[1] / x[1, 0]),
        np.float32([ZERO, ZERO + 1]),
        [ZERO, ZERO],
    ),
    "a power": (lambda x: (x @ x) ** 0.5, ZERO, ZERO),
    "an angle": (lambda x: jnp.arccos(jnp.cos(x)).sum(), ZERO, ZERO),
    "a checkpoint": (jax.checkpoint(lambda x: norm(x / (x + 1))), ZERO, ZERO),
    "our op": (lambda x: jnp.sqrt(jaxops.squared_norm(x)), ZERO, ZERO),
}


@MODES
@pytest.mark.parametrize(("fun", "x", "true"), NORMS.values(), ids=NORMS)
def test_a_zero_derivative_cancels_the_pole_of_a_square_root(jacobian, fun, x, true):
    fun = jaxops.forward_mode(fun) if jacobian is jax.jacfwd else fun
    close(jax.jit(jacobian(guard(fun)))(x), true)


@MODES
def test_a_kernel_with_self_pairs(rng, jacobian):
    def kernel(x):
        return jnp.exp(-norm(x[:, None] - x, axis=-1)).sum()

    x = normal(rng, 4, 3)
    gaps = f64(x[:, None] - x)
    r = np.linalg.norm(gaps, axis=-1, keepdims=True)
    close(jax.jit(jacobian(guard(kernel)))(x), (-2 * np.exp(-r) * gaps / np.where(r, r, 1)).sum(1))


@MODES
@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_a_fixed_zero_factor_leaves_out(jacobian, dtype):
    def length(x, others):
        return jnp.sqrt(((x[:, None] - x) ** 2).sum(-1) * others).sum()

    x, others = np.float32([[0, 0], [3, 4]]), 1 - np.eye(2)
    close(jax.jit(jacobian(guard(length)))(x, others.astype(dtype)), [[-1.2, -1.6], [1.2, 1.6]])
    picked = guard(lambda x: (SEGMENTS @ jnp.sqrt(x))[0])
    close(jax.jit(jacobian(picked))(np.float32([1, 4, 0])), [0.5, 0.25, 0])


@MODES
def test_a_jacobian_has_zeros_beside_a_pole(jacobian):
    equal(jacobian(guard(jnp.sqrt))(np.float32([0, 4])), [[inf, 0], [0, 0.25]])


@MODES
def test_a_loss_that_is_not_finite_keeps_the_gradient_of_stock_jax(jacobian):
    def hinge(w, x):
        return jnp.maximum(0, 1 - x @ w[:2] - w[2]).mean()

    x, w = np.float32([[1, nan], [0.1, 0.2]]), jnp.ones(3) / 4
    found = jacobian(guard(hinge))(w, x)
    assert np.isnan(found[1])
    equal(found, jacobian(hinge)(w, x))
    assert np.isnan(jacobian(guard(lambda x: jnp.log(x @ x)))(ZERO)).all()


def test_a_rule_may_pass_a_nan_on_by_a_zero():
    total = jax.custom_vjp(lambda x: x.sum())
    total.defvjp(lambda x: (x.sum(), x), lambda x, g: (g + 0 * x,))
    equal(jax.grad(guard(total))(np.float32([1, nan])), [1, nan])


def test_each_batch_element_of_a_vmap_has_its_own_loss():
    rows = np.float32([[0, 0], [0, nan]])
    equal(jax.jit(jax.vmap(jax.grad(guard(norm))))(rows), [[0, 0], [nan, nan]])


@pytest.mark.full
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd, jax.hessian])
@pytest.mark.parametrize(
    "total",
    [partial(special.logsumexp, axis=0), lambda x: jnp.logaddexp(jnp.logaddexp(x[0], x[1]), x[2])],
)
def test_a_hidden_markov_model_with_forbidden_transitions(rng, derivative, total):
    allowed, emissions = np.eye(3) + np.eye(3, k=1), normal(rng, 3, 3)

    def in_logs(logits):
        moves = jnp.log(jnp.exp(logits) * allowed)
        step = lambda alpha, e: (total(alpha[:, None] + moves) + e, None)  # noqa: E731
        return total(lax.scan(step, jnp.array([0, -inf, -inf]), emissions)[0])

    def in_probabilities(logits):
        alpha = jnp.array([1.0, 0, 0])
        for e in emissions:
            alpha = alpha @ (jnp.exp(logits) * allowed) * np.exp(e)
        return jnp.log(alpha.sum())

    logits = normal(rng, 3, 3)
    expected = jax.jit(derivative(in_probabilities))(logits)
    close(jax.jit(derivative(guard(in_logs)))(logits), expected, 1e-4, 1e-5)


@pytest.mark.full
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd, jax.hessian])
def test_an_infinite_operand_and_an_overflow(derivative):
    def mass(p, bound):
        z = (bound - p[0]) / p[1]
        return special.ndtr(z).sum() + jnp.exp(-(z**2)).sum() + (1 / (1 + jnp.exp(z))).sum()

    p = np.float32([0.5, 2])
    expected = jax.jit(derivative(mass))(p, np.float32([1]))
    close(jax.jit(derivative(guard(mass)))(p, np.float32([1, inf, -inf, 1e3])), expected)


def test_the_padded_output_of_a_solver():
    def loss(rate):
        term, at = diffrax.ODETerm(lambda t, y, rate: -rate * y), diffrax.SaveAt(steps=True)
        y = diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.5, 1.0, rate, saveat=at, max_steps=4)
        return jnp.where(jnp.isfinite(y.ts), rate * y.ys, 0).sum()  # r·(1 - r/2) + r·(1 - r/2)²

    close(jax.jit(jax.grad(guard(loss)))(1.0), -0.25)


@pytest.mark.full
def test_a_norm_at_zero_inside_a_solver():
    def loss(start):  # with quadratic drag, a small speed stays as it is
        term = diffrax.ODETerm(lambda t, y, _: -y * norm(y))
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.5, start).ys.sum()

    close(jax.jit(jax.grad(guard(loss)))(ZERO), [1, 1])


def test_masked_pixels_of_a_convolution():
    def loss(x):
        y = lax.conv(jnp.sqrt(x)[None, None], jnp.ones((1, 1, 2)), (1,), "VALID")
        return (y[0, 0, 0] - 1) ** 2

    close(jax.grad(guard(loss))(np.float32([1, 4, -1])), [2, 1, 0])


def test_a_while_loop_in_forward_mode():
    def lengths(x):
        return jax.vmap(
            lambda x: lax.while_loop(lambda x: x > 3, lambda x: jnp.sqrt(x * x) / 2, x)
        )(x)

    close(
        jax.jacfwd(guard(lambda x: lengths(x) + jnp.sqrt(x * x)))(np.float32([0, 8])),
        [[1, 0], [0, 1.25]],
    )


def test_a_transpose_of_the_backward_pass():
    pull_back = jax.vjp(guard(jnp.sqrt), np.float32([0, 4]))[1]
    equal(jax.linear_transpose(pull_back, ZERO)((np.float32([0, 1]),)), ([0, 0.25],))


def test_a_cell_in_a_scan_keeps_one_copy_of_its_cast_weights():
    def loss(wrap, w, xs):
        cell = wrap(lambda h, x: jnp.tanh(h @ w.astype(jnp.bfloat16).T + x))
        return lax.scan(lambda h, x: (cell(h, x), None), xs[0], xs)[0].sum().astype(float)

    args = (
        jax.ShapeDtypeStruct((1024, 1024), np.float32),
        jax.ShapeDtypeStruct((1000, 4, 1024), jnp.bfloat16),
    )
    ours, stock = (
        temporaries(jax.grad(partial(loss, wrap)), *args) for wrap in (guard, lambda f: f)
    )
    assert ours <= 2 * stock


@pytest.mark.full
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_eager_steps_keep_no_compiled_programs():
    def loss(w):
        return norm(_in_a_loop(jnp.sin, w) @ SEGMENTS)

    def mappings(steps):
        for _ in range(steps):
            jax.grad(guard(loss))(ZERO)
        gc.collect()
        return len(Path("/proc/self/maps").read_text().splitlines())

    before = mappings(2)
    assert mappings(6) - before < 6


def _by_a_linear_call(x):
    root = jax.custom_jvp(jnp.sqrt)
    scale = lambda y, t: t / (2 * y)  # noqa: E731
    root.defjvps(lambda t, y, x: jax.custom_derivatives.linear_call(scale, scale, y, t))
    return root(x)


def _with_metadata(x):
    module = pytest.importorskip("jax.experimental.xla_metadata")
    if not hasattr(module, "xla_metadata_call"):
        pytest.skip("this JAX has no `xla_metadata_call`")
    return module.xla_metadata_call(jnp.sqrt, name="root")(x)


@pytest.mark.parametrize("root", [_by_a_linear_call, _with_metadata])
def test_it_sees_through_other_calls(root):
    fun, x = guard(lambda x: root(x * x).sum()), np.float32([0, 4])
    close(jax.jit(lambda x: (jax.grad(fun)(x), jax.jvp(fun, (x,), (x + 1,))[1]))(x), ([0, 1], 5))


def test_an_unknown_call_is_reported():
    double, inner = Primitive("double"), jax.make_jaxpr(lambda x: 2 * x)(1.0)
    double.def_abstract_eval(lambda x, body: x)
    ad.deflinear2(double, lambda g, x, body: [double.bind(g, body=body)])
    mlir.register_lowering(double, mlir.lower_fun(lambda x, body: 2 * x, multiple_results=False))
    with pytest.warns(UserWarning, match="guard: cannot see into `double`"):
        equal(jax.jit(jax.grad(guard(partial(double.bind, body=inner))))(1.0), 2.0)
    with warnings.catch_warnings(action="error"):
        jax.grad(guard(lambda x: x[jnp.array([0, 0])].sum()))(ZERO)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.hessian])
def test_checkify_sees_inside(transform):
    @guard
    def loss(x, i):
        def step(total, x):
            checkify.check(x >= 0, "a negative entry")
            return total + x**2, None

        return lax.scan(step, x[i], x)[0]

    errors = checkify.user_checks | checkify.index_checks
    checked = jax.jit(checkify.checkify(transform(loss), errors))
    assert checked(WEIGHTS, 1)[0].get() is None
    assert "a negative entry" in checked(-WEIGHTS, 1)[0].get()
    assert "out-of-bounds" in checked(WEIGHTS, 5)[0].get()


def test_a_callback_with_a_result_runs_once():
    calls = []

    def loss(x):
        scale = jax.experimental.io_callback(lambda: calls.append(1) or np.float32(2), ZERO[0])
        return scale * norm(x)

    equal(jax.jit(jax.value_and_grad(guard(loss)))(ZERO), (0.0, ZERO))
    jax.effects_barrier()
    assert calls == [1]
