"""Zeros that hold at one point alone cancel nothing, and those that hold around it do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import softmax
from jax.scipy import special
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import guard
from tests.helpers import close, equal, f64, inf, mesh, nan

pytestmark = [pytest.mark.usefixtures("quick_compile")]

MODES = pytest.mark.parametrize("jacobian", [jax.jacrev, jax.jacfwd])
KEPT = np.array([True, False, True])
POINTS = np.float32([[0, 0], [3, 4], [1, 1]])


def _box_cox(power, is_zero=None):
    is_zero = power == 0 if is_zero is None else is_zero
    return jnp.where(is_zero, jnp.log(3), (3**power - 1) / power)


def _in_a_loop(fun):
    return lax.scan(lambda total, _: (total + fun(), None), 0.0, length=1)[0]


def _condition_before_a_loop(power):
    is_zero = power == 0
    return _in_a_loop(lambda: _box_cox(power, is_zero))


_HALF_A_SQUARE = np.log(3) ** 2 / 2
#: Beside each function stands a point, and its derivative there from the right.
LIMITS = {
    "an underflow": (lambda w: jnp.log(jnp.exp(w)), -150.0, 1),
    "an overflow": (lambda w: jnp.log(jnp.exp(w)), 150.0, 1),
    "a quotient of overflows": (lambda w: jnp.exp(w + 1) / jnp.exp(w / 2 + 50), 100.0, np.e / 2),
    "a power of an underflow": (lambda w: jnp.exp(w) ** 0.01, -200.0, 0.01 / np.e**2),
    "a gamma curve": (lambda x: ((x**2.2) ** (1 / 2.2) - 0.5) ** 2, 0.0, -1),
    "a cube root": (lambda x: jnp.cbrt(x * x * x), 0.0, 1),
    "a root of a norm": (lambda x: jnp.sqrt(jnp.sqrt(x * x)), 0.0, inf),
    "a quantile": (lambda p: special.ndtr(special.ndtri(p)), 0.0, 1),
    "Box-Cox": (_box_cox, 0.0, _HALF_A_SQUARE),
    "by !=": (lambda x: _box_cox(x, ~(x + 1 != 1)), 0.0, _HALF_A_SQUARE),
    "by abs": (lambda x: _box_cox(x, abs(x) <= 0), 0.0, _HALF_A_SQUARE),
    "by all": (lambda x: _box_cox(x, (jnp.stack([x, 2 * x]) == 0).all()), 0.0, _HALF_A_SQUARE),
    "in a loop": (lambda x: _in_a_loop(lambda: _box_cox(x)), 0.0, _HALF_A_SQUARE),
    "before a loop": (_condition_before_a_loop, 0.0, _HALF_A_SQUARE),
    "from a call": (lambda x: _box_cox(x, jax.checkpoint(lambda: x == 0)()), 0.0, _HALF_A_SQUARE),
    "by isnan": (lambda x: jnp.nan_to_num(jnp.expm1(x) / x, nan=1), 0.0, 0.5),
    "a finite branch": (lambda x: jnp.where(x == 0, 1, jnp.cos(jnp.sqrt(x))), 0.0, -0.5),
    "a factor": (lambda x: (x != 0) * jnp.sqrt(x) ** 2, 0.0, 1),
    "a pole after it": (lambda x: jnp.sqrt(jnp.where(x != 0, x, 0)), 0.0, inf),
}


@MODES
def test_a_limit_is_right_or_not_finite_unless_stock_jax_is_finite(jacobian):
    def derivatives(points):
        pairs = ((name, LIMITS[name][0], x) for name, x in points.items())
        return {name: (jacobian(f)(x), jacobian(guard(f))(x)) for name, f, x in pairs}

    found = jax.jit(derivatives)({name: x for name, (_, x, _) in LIMITS.items()})
    expected = {
        name: stock if np.isfinite(stock) else LIMITS[name][2] if np.isfinite(ours) else ours
        for name, (stock, ours) in found.items()
    }
    close({name: ours for name, (_, ours) in found.items()}, expected, 1e-4)
    assert sum(not np.isfinite(stock) for stock, _ in found.values()) >= 6


def test_the_second_derivative_of_a_singular_determinant():
    def determinant(t):  # t² + ...
        return jnp.linalg.det(jnp.diag(jnp.array([1.0, 1, 0, 0])) + t * jnp.eye(4))

    found = jax.jit(jax.grad(jax.grad(guard(determinant))))(0.0)
    assert np.isnan(found) or np.isclose(found, 2)


def _squares(x):
    return ((x[:, None] - x) ** 2).sum(-1)


def _coulomb(x, squares):
    return jnp.where(squares == 0, 0, x[1, 0] * squares**-0.5).sum()


def _squares_before_a_loop(x):
    squares = _squares(x)
    return _in_a_loop(lambda: _coulomb(x, squares))


def _by_distances(x):
    r = jnp.linalg.norm(x[:, None] - x, axis=-1)
    return jnp.where(r != 0, 1 / r, 0).sum()


def _entropy(p):
    return jnp.where(p == 0, 0, p * jnp.log(p)).sum()


def _mixture(p, x):
    return special.logsumexp(jnp.log(p) + x[:, 1])


def _mass(log_cdf, x):
    return jnp.exp(log_cdf((np.float32([-inf, 2, inf]) - x[2, 0]) / x[1, 0])).sum()


#: Each is smooth around `POINTS`.
SMOOTH = {
    "self-pairs": lambda x: _coulomb(x, _squares(x)),
    "self-pairs in a loop": _squares_before_a_loop,
    "self-pairs from a call": lambda x: _coulomb(x, jax.checkpoint(_squares)(x)),
    "self-pairs by distances": _by_distances,
    "self-pairs by a dot": lambda x: _coulomb(x, jnp.vecdot(x[:, None] - x, x[:, None] - x)),
    "self-pairs by our op": lambda x: _coulomb(x, jaxops.squared_norm(x[:, None] - x, axis=-1)),
    "self-pairs by isinf": lambda x: jnp.nan_to_num(1 / _squares(x), posinf=0).sum(),
    "a masked softmax": lambda x: _entropy(softmax(jnp.where(KEPT, x[:, 0], -inf) / x[1, 1])),
    "masked weights": lambda x: _entropy(KEPT * (x[:, 0] + 1) / x[1, 1]),
    "a masked Box-Cox": lambda x: jnp.where(~KEPT, _box_cox(x[:, 0]), 0).sum(),
    "a forbidden class": lambda x: _mixture(softmax(x[:, 0] + jnp.log(KEPT)), x),
    "a forbidden weight": lambda x: _mixture(KEPT * (x[:, 0] + 1) / x[1].sum(), x),
    "a dose of 0": lambda x: ((KEPT * x[1, 0] / x[1, 1]) ** (x[2, 0] / 3)).sum(),
    "a truncated normal": lambda x: _mass(special.log_ndtr, x),
    "a Weibull tail": lambda x: jnp.exp(-((np.float32([2, inf]) / x[1, 0]) ** x[2, 0])).sum(),
    "a power of a half": lambda x: (_squares(x) ** 0.5).sum(),
}


def _all(transform, x):
    return {name: transform(fun)(x) for name, fun in SMOOTH.items()}


def _differences(fun):
    """Central differences in float64, along a first axis."""
    steps = 1e-5 * np.eye(POINTS.size).reshape(-1, *POINTS.shape)
    with jax.enable_x64(True):
        points = f64(POINTS) + np.concatenate([steps, -steps])
        values = jax.tree.map(f64, jax.jit(lambda points: lax.map(fun, points))(points))
    return jax.tree.map(lambda y: np.subtract(*np.split(y, 2)) / 2e-5, values)


@pytest.fixture(scope="module")
def gradients():
    found = _differences(lambda x: _all(lambda fun: fun, x))
    return {name: each.reshape(POINTS.shape) for name, each in found.items()}


@MODES
def test_a_zero_that_holds_nearby_cancels_a_pole(gradients, jacobian):
    def transform(fun):
        return jacobian(guard(jaxops.forward_mode(fun) if jacobian is jax.jacfwd else fun))

    close(jax.jit(lambda x: _all(transform, x))(POINTS), gradients, 1e-4, 1e-5)


@pytest.mark.full
@pytest.mark.parametrize("outer", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize("name", ["self-pairs by distances", "a masked Box-Cox", "a dose of 0"])
def test_its_second_derivatives_are_cured_too(outer, name):
    gradient = jax.grad(guard(SMOOTH[name]))
    found = jax.jit(outer(gradient))(POINTS)
    close(found, _differences(gradient).reshape(found.shape), 1e-3, 1e-4)


def test_a_loss_that_is_not_finite_gets_no_finite_gradient():
    funs = lambda x: jnp.log(KEPT * x / x.sum()).sum(), lambda x: ((x - inf) ** 2.0).sum()
    for found in jax.jit(lambda x: [jax.grad(guard(f))(x) for f in funs])(jnp.ones(3)):
        assert not np.isfinite(found).any()


@pytest.mark.full
@pytest.mark.parametrize("place", ["vmap", "shard_map", "Explicit"])
def test_a_single_point_on_other_axes(place):
    def both(x):
        return _box_cox(x) + jnp.where(x * x == 0, 0, jnp.sqrt(x * x)), None

    def fun(x):
        return lax.scan(lambda x, _: both(x), x, length=1)[0]

    x, expected = np.float32([0, 1]), [nan, 3 * np.log(3) - 1]
    if place == "vmap":
        close(jax.jit(jax.vmap(jax.grad(guard(fun))))(x), expected)
        close(jax.jit(jax.jacfwd(guard(fun)))(x)[1, 1], expected[1])
        return
    with jax.set_mesh(mesh("Explicit", i=2)):
        fun = jax.shard_map(fun, out_specs=P("i")) if place == "shard_map" else fun
        close(jax.jit(jax.grad(guard(lambda x: fun(x).sum())))(jax.device_put(x, P("i"))), expected)


def test_a_long_chain_before_a_comparison():
    def loss(x):
        for _ in range(400):
            x = -x
        return jnp.where(x * x == 0, 0, 1 / x).sum()

    equal(jax.jit(jax.grad(guard(loss)))(np.float32([0, 2])), [0, -0.25])


def test_a_callback_sees_no_condition_of_another_point():
    seen = []

    def loss(x):
        is_zero = jax.pure_callback(lambda flag: seen.append(flag) or flag, KEPT[0], x == 0)
        return jnp.where(is_zero, 2 * x, x * x)

    equal(jax.jit(jax.grad(guard(loss)))(0.0), 2.0)
    assert seen
    assert all(seen)
