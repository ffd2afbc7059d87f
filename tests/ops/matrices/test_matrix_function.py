"""`matrix_function` against SciPy and mpmath, above all where eigenvalues repeat."""

import itertools
from functools import partial, reduce

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import linalg, stats

import jaxops
from jaxops import matrix_function
from tests.helpers import close, equal, f64, inf, mesh, nan, normal, run

pytestmark = pytest.mark.usefixtures("quick_compile")

TURN = stats.special_ortho_group.rvs(4, random_state=0)
G = np.arange(16.0).reshape(4, 4) % 5 - 1.5
GAPS = [0, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 0.3, 1, 3, 30]


def _with_gradient(fun):
    def both(a):
        y, vjp = jax.vjp(partial(matrix_function, fun), a)
        return y, vjp(jnp.asarray(G, y.dtype))[0]

    return jax.jit(both)


def _exactly(fun, a):
    """The value, and the gradient as a central difference along `G`, since it is self-adjoint."""

    def value(a):
        values, vectors = mp.eigsy(a)
        return vectors * mp.diag([fun(x) for x in values]) * vectors.T

    with mp.workdps(60):
        a, step = mp.matrix(f64(a)), mp.matrix(G + G.T) * mp.mpf(10) ** -25 / 2
        derivative = (value(a + step) - value(a - step)) * mp.mpf(10) ** 25 / 2
        return tuple(np.array(x.tolist(), float) for x in (value(a), derivative))


FUNCTIONS = {
    "root": (jnp.sqrt, mp.sqrt),
    "log": (jnp.log, mp.log),
    "inverse root": (jax.lax.rsqrt, lambda x: 1 / mp.sqrt(x)),
    "offset": (lambda x: 1000 + jnp.log(x), lambda x: 1000 + mp.log(x)),
    "our op": (jaxops.log, mp.log),
}


@pytest.mark.full
@pytest.mark.parametrize(("ours", "exact"), FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_eigenvalues_at_any_distance(ours, exact, scale):
    compute = _with_gradient(ours)
    for gap in GAPS:
        a = TURN @ np.diag(scale * np.array([2, 2, 2 + 2 * gap, 5])) @ TURN.T
        a = np.float32(a + a.T) / 2
        (y, da), expected = compute(a), _exactly(exact, a)
        close(y, expected[0], 0, 1e-5 * np.abs(expected[0]).max())
        close(da, expected[1], 0, 3e-5 * np.abs(expected[1]).max())


def test_float64_keeps_its_digits(x64):
    compute = _with_gradient(jnp.exp)
    for gap in [*GAPS[:-1], 1e-15, 1e-12, 1e-9]:
        a = TURN @ np.diag([1, 1, 1 + gap, -2]) @ TURN.T
        close(compute(a), linalg.expm_frechet(a, (G + G.T) / 2), 1e-12, 1e-12)


@pytest.mark.parametrize(
    ("ours", "exact", "values"),
    [
        (jnp.log, mp.log, [1e-7, 1e-6, 1e-5, 1]),
        (lambda x: jnp.exp(x) - 1, mp.expm1, [0, 1e-7, 1e-5, 1e-4]),
        (jnp.sign, mp.sign, [-1, -1e-4, 1e-4, 1e-4]),
        (jax.nn.relu, lambda x: max(x, 0), [-1, -1, 1, 3]),
        (jnp.reciprocal, lambda x: 1 / x, [-1, 1, 1, 2]),
        (lambda x: jnp.tanh(50 * x), lambda x: mp.tanh(50 * x), [-1, 1e-3, 2e-3, 3]),
    ],
    ids=["graded", "cancelling", "step", "kink", "pole", "steep"],
)
def test_awkward_functions(ours, exact, values):
    a = np.diag(np.float32(values))
    close(_with_gradient(ours)(a)[1], _exactly(exact, a)[1], 2e-5, 1e-6)


def test_a_step_between_eigenvalues_of_which_one_is_near_a_minimum():
    def fun(x):
        return 1 + x * x + (x > 0.5)

    low = np.float32([1e-4, 1e-3, 1e-2, 0.1])
    da = run(
        lambda a: matrix_function(fun, a)[:, 0, 1], np.float32([np.diag([x, 1]) for x in low]), g=2
    )[1]
    close(da[:, 0, 1], (fun(1) - fun(f64(low))) / (1 - low))


def test_a_function_that_cancels_near_its_maximum():
    values = np.float32([[1e-4, 2e-4], [1e-5, 4e-5], [1e-6, 8e-6]])
    derivative = jax.grad(lambda a: 2 * matrix_function(lambda x: jnp.cos(x) - 1, a)[:, 0, 1].sum())
    da = jax.jit(derivative)(values[:, None] * np.eye(2))
    close(da[:, 0, 1], -np.sin(f64(values).mean(1)), 1e-4, 0)


def _shrink(x, size):
    return x - jnp.clip(x, -size / 100, size / 100)


@pytest.mark.parametrize(
    ("fun", "values", "expected"),
    [
        (lambda x, size: jax.nn.relu(x), [-0.04, 1], 1 / 1.04),
        (_shrink, [-0.5, 1], 1.48 / 1.5),
        (lambda x, size: x + size * jnp.floor(x / size), [0.5, 100.5], 2),
        (lambda x, size: size * (jnp.exp(x / size) - 1), [1e-6, 3e-6], 1 + 2e-6),
    ],
    ids=["kink", "dead zone", "steps", "cancelling"],
)
def test_the_gradient_does_not_depend_on_the_scale(fun, values, expected):
    def derivative(size):
        a = size * np.diag(np.float32(values))
        return 2 * jax.grad(lambda a: matrix_function(lambda x: fun(x, size), a)[0, 1])(a)[0, 1]

    close(jax.jit(jax.vmap(derivative))(np.float32([1e-12, 1e-6, 1, 1e6])), [expected] * 4)


def test_a_matrix_that_is_not_symmetric():
    s, t = np.float32([[2, 1], [1, 1]]), np.diag(np.float32([1, 4]))
    with pytest.raises(ValueError, match=r"^matrix_function: `a` must be symmetric"):
        matrix_function(jnp.sqrt, 1e-9 * s @ t)
    root = matrix_function(jnp.sqrt, s)
    rounded = root @ t @ root + np.float32([[0, 1e-5], [-1e-5, 0]])
    y, da = run(partial(matrix_function, jnp.sqrt), jnp.stack([s @ t, rounded]))
    assert np.isnan([y[0], da[0]]).all()
    assert np.isfinite(da[1]).all()
    close(jnp.trace(y[1]), np.trace(linalg.sqrtm(f64(s @ t))))


def _is_refused(a):
    """For each matrix. The function is new at each call, so that it is traced for this platform."""
    return np.isnan(jax.jit(lambda a: matrix_function(lambda x: x, a))(a)).all((-2, -1))


def _covariances(rng, n):
    """Of a sample: plain, with features in different units, with a common factor, and turned."""
    x, units = rng.normal(size=(3, 3 * n, n)), np.logspace(-1, 1, n)
    turn = stats.special_ortho_group.rvs(n, random_state=rng)
    samples = x[0], x[1] * units, x[2] + 3 * rng.normal(size=(3 * n, 1))
    return [*(np.cov(x.T) for x in samples), turn * np.logspace(0, -2, n) @ turn.T]


def _check_products(rng, bits, dtype=np.float32):
    """Symmetric formulas pass, although each product rounds its operands. `s @ t` does not."""

    def rounded(x):
        mantissa, exponent = np.frexp(x)
        return np.float32(np.ldexp(np.round(mantissa * 2.0**bits), exponent - bits))

    def product(*factors):
        return reduce(lambda a, b: rounded(a) @ rounded(b), factors)

    good, bad, n = [], [], 8
    for _ in range(10):
        for s, t in zip(_covariances(rng, n), _covariances(rng, n), strict=True):
            (values, v), root, jacobian = linalg.eigh(s), linalg.sqrtm(s), normal(rng, n, n)
            good += [product(root, t, root), product(jacobian, s, jacobian.T), product(v.T, s, v)]
            good += [product(v * np.log(values), v.T)]
            bad += [product(s, t)]
    refused = _is_refused(jnp.asarray(np.array(good + bad), dtype))
    equal(refused, [False] * len(good) + [True] * len(bad))


def _check_large_entries():
    """A feature in other units hides no asymmetry, among the others or between it and them."""
    hidden = [
        np.array([[big, link, 0], [link, 1, 0.5], [0, 0.5, 1]]) @ np.diag([big, last, 1])
        for big in (1e2, 1e4, 1e8)
        for link, last in ((0, 4), (0.3 * big**0.5, 1))
    ]
    assert _is_refused(np.float32(hidden)).all()


def test_each_entry_is_judged_against_its_own_row_and_column(rng):
    _check_large_entries()
    _check_products(rng, 24)
    s, t = np.float32([[100, 0, 0], [0, 1, 0.5], [0, 0.5, 1]]), np.diag(np.float32([100, 4, 1]))
    with pytest.raises(ValueError, match=r"^matrix_function: `a` must be symmetric"):
        matrix_function(jnp.sqrt, s @ t)
    root = matrix_function(jnp.sqrt, s)
    distance = jnp.trace(s + t - 2 * matrix_function(jnp.sqrt, root @ t @ root))
    close(distance, np.trace(s + t - 2 * linalg.sqrtm(f64(s @ t))), 1e-4)


def test_rounding_passes_in_rows_that_cancel_and_beside_a_diagonal_of_zeros(rng):
    v = np.float32(stats.special_ortho_group.rvs(8, 40, random_state=0))
    singular = v.mT @ (v * np.float32([1e3, 1, 0, 0, 0, 0, 0, 0]) @ v.mT) @ v
    hollow = (v + v.mT) * (1 - np.eye(8)) * (1 + 1e-6 * normal(rng, 8, 8))
    assert not _is_refused(np.float32([singular, hollow, 0 * v])).any()


@pytest.mark.full
def test_products_in_half_precision(rng, half):
    _check_products(rng, jnp.finfo(half).nmant + 1, half)


@pytest.mark.usefixtures("plain_forms")
class TestTheLimitOfAccelerators:
    @pytest.mark.parametrize("bits", [11, 8], ids=["tensorfloat32", "bfloat16"])
    def test_products(self, rng, bits):
        _check_products(rng, bits)

    def test_large_entries(self):
        _check_large_entries()


@pytest.mark.full
def test_the_closure_gets_its_gradient(rng):
    def trace(a, power, count):
        y = matrix_function(lambda x: count * x**power, a)
        return jnp.trace(y[0])

    a = np.stack([np.diag(np.float32([2, 2, 3])), np.full((3, 3), nan, np.float32)])
    da, dpower = jax.jit(jax.grad(trace, (0, 1)))(a, 2.0, 3)
    close(da, np.stack([6 * a[0], np.zeros((3, 3))]))
    close(dpower, 3 * (8 * np.log(2) + 9 * np.log(3)))
    spoiled = jax.grad(lambda power: matrix_function(lambda x: x**power, a).sum())(2.0)
    assert np.isnan(spoiled)
    each = jax.vmap(jax.grad(trace, 1), (None, 0, None))(a, jnp.array([2.0, 0.0]), 1)
    close(each, [dpower / 3, np.log(12)])


def test_a_closure_that_devices_share():
    def total(power, a):
        return jax.lax.psum(matrix_function(lambda x: x**power, a).sum(), "i")

    sharded = jax.shard_map(
        total, mesh=mesh(i=2), in_specs=(jax.P(), jax.P("i")), out_specs=jax.P()
    )
    a = np.float32([2 * np.eye(2), 3 * np.eye(2)])
    close(jax.jit(jax.grad(sharded))(2.0, a), 8 * np.log(2) + 18 * np.log(3))


def _curvature(fun, a):
    """The second derivative of the value along `G`, by mpmath."""

    def value(t):
        values, vectors = mp.eigsy(mp.matrix(f64(a)) + t * mp.matrix(G + G.T))
        return vectors * mp.diag([fun(x) for x in values]) * vectors.T

    with mp.workdps(90):
        h = mp.mpf(10) ** -30
        return np.array(((value(h) - 2 * value(0) + value(-h)) / h**2).tolist(), float)


def _spectra():
    yield from ([2, 2, 2 + 2 * gap, 5] for gap in GAPS[:-2])
    yield from ([2, 2 + gap, 2 + 2 * gap, 2 + 3 * gap] for gap in np.logspace(-4, 0, 17))


@pytest.mark.full
@pytest.mark.parametrize(
    ("ours", "exact", "scales", "in_forward_mode"),
    [
        (jnp.log, mp.log, [1e-6, 1, 1e6], False),
        (jnp.exp, mp.exp, [1e-8, 1e-3, 1], False),
        (jaxops.sqrt, mp.sqrt, [1], False),
        (jnp.log, mp.log, [1], True),
    ],
    ids=["log", "exp", "our op", "forward"],
)
def test_second_derivatives_at_any_distance(ours, exact, scales, in_forward_mode):
    def along(t, a):
        return matrix_function(ours, a + t * np.float32(G + G.T))

    inner = jax.jacfwd(jaxops.forward_mode(along)) if in_forward_mode else jax.jacrev(along)
    compute = jax.jit(jax.jacfwd(inner))
    for scale, values in itertools.product(scales, _spectra()):
        a = TURN * (scale * np.array(values)) @ TURN.T
        a = np.float32(a + a.T) / 2
        expected = _curvature(exact, a)
        close(compute(0.0, a), expected, 0, 3e-4 * np.abs(expected).max())


@pytest.mark.full
@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (jnp.reciprocal, lambda x: 1 / x),
        (jnp.sign, mp.sign),
        (lambda x: jnp.sqrt(x * x + 0.01), lambda x: mp.sqrt(x * x + 0.01)),
    ],
    ids=["pole", "step", "even"],
)
def test_second_derivatives_across_zero(ours, exact):
    a = np.diag(np.float32([-1, 1, 1, 1.3]))
    found = jax.jit(jax.hessian(lambda t: matrix_function(ours, a + t * (G + G.T))))(0.0)
    close(found, _curvature(exact, a), 1e-4, 1e-3)


@pytest.mark.oldest
@pytest.mark.full
def test_higher_derivatives_at_the_identity():
    def loss(s, weight):
        y = matrix_function(lambda x: weight * jnp.log(x), jnp.array([[1, s], [s, 1]]))
        return jnp.trace(y @ y) + y[0, 1]

    def looped(s, weight):
        return jax.lax.scan(lambda s, _: (loss(s, weight), None), s, length=1)[0]

    close(jnp.array(jax.jit(jax.hessian(looped, (0, 1)))(0.0, 1.0)), [[4, 1], [1, 0]])
    third = jax.jit(jax.grad(jax.grad(jax.grad(lambda s: loss(s, 1)))))
    assert np.isnan(third(0.0))
    exact = mp.diff(lambda s: mp.log(1 + s) ** 2 + mp.log(1 - s) ** 2 + mp.atanh(s), 0.5, 3)
    close(third(0.5), float(exact), 1e-4)


def test_a_deficient_rank():
    y, da = _with_gradient(jnp.sqrt)(np.diag(np.float32([0, 1, 4, 4])))
    equal(y, np.diag([0, 1, 2, 2]))
    assert not np.isfinite(da[0, 0])
    last = jax.grad(lambda a: matrix_function(jnp.sqrt, a)[1, 1])(np.diag(np.float32([0, 4])))
    equal(last, np.diag([0, 0.25]))


def test_one_matrix_that_is_not_finite_spoils_no_other(rng):
    a = normal(rng, 2, 3, 2, 2)
    a = (a + a.mT) / 2
    a[0, 0, 0, 0] = inf
    y = matrix_function(jnp.exp, a)
    assert np.isnan(y[0, 0]).all()
    close(y[1], linalg.expm(f64(a[1])), 1e-5, 1e-5)


def test_a_changed_closure_is_seen():
    options = {"power": 2}

    def fun(x):
        return x ** options["power"]

    equal(matrix_function(fun, [[3]]), [[9]])
    options["power"] = 3
    equal(matrix_function(fun, [[3]]), [[27]])


def test_refusals():
    for bad in (np.ones(3), np.ones((2, 3)), 1.0):
        with pytest.raises(ValueError, match=r"matrix_function: `a` must have shape \(..., n, n\)"):
            matrix_function(jnp.exp, bad)
    with pytest.raises(TypeError, match="matrix_function: `fun` must be a function"):
        matrix_function(np.eye(2), jnp.exp)
    with pytest.raises(ValueError, match="matrix_function: `fun` must give one number"):
        matrix_function(lambda x: x * jnp.ones(2), np.eye(2))
    with pytest.raises(TypeError, match=r"matrix_function: `fun\(...\)` must be .* real"):
        matrix_function(lambda x: x * 1j, np.eye(2))
