"""`radial` against closed forms and SciPy, at and near a distance of 0."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.linalg import expm

import jaxops
from jaxops import radial
from tests.helpers import close, equal, f64, inf, mesh, nan, run

pytestmark = [pytest.mark.usefixtures("quick_compile")]

DISTANCES = np.r_[0, np.logspace(-9, 1, 101)]


def _matern_3_2(r, scale):
    return (1 + 3**0.5 * r / scale) * jnp.exp(-(3**0.5) * r / scale)


def _matern_5_2(r, scale):
    return (1 + 5**0.5 * r / scale + 5 * r**2 / (3 * scale**2)) * jnp.exp(-(5**0.5) * r / scale)


#: Each with its derivative over the distance, in a form that does not cancel.
KERNELS = {
    "3/2": (_matern_3_2, lambda r, s: -3 / s**2 * jnp.exp(-(3**0.5) * r / s)),
    "5/2": (
        _matern_5_2,
        lambda r, s: -5 / 3 / s**2 * (1 + 5**0.5 * r / s) * jnp.exp(-(5**0.5) * r / s),
    ),
}


def _with_derivatives_by_the_scale(fun):
    def both(r, scale):
        return jnp.stack(jax.jvp(partial(fun, r), (scale,), (scale,)))

    return jax.jit(jax.vmap(both, (0, None)))


@pytest.mark.full
@pytest.mark.parametrize(("kernel", "quotient"), KERNELS.values(), ids=KERNELS)
def test_matern_at_every_distance_and_scale(kernel, quotient):
    def ours(r, scale):
        def of_point(x):
            return radial(partial(kernel, scale=scale), jaxops.squared_distance(x, jnp.zeros(2)))

        x = jnp.stack([r, 0 * r])
        gradient, turn = jax.linearize(jax.grad(of_point), x)
        along, across = jnp.diag(jax.vmap(turn)(jnp.eye(2)))
        return jnp.stack([gradient[0] / jnp.where(r == 0, 1, r) + across * (r == 0), along, across])

    def exact(r, scale):
        q = quotient(r, scale)
        return jnp.stack([q, q + r * jax.grad(quotient)(r, scale), q])

    ours, exact = _with_derivatives_by_the_scale(ours), _with_derivatives_by_the_scale(exact)
    for scale in np.float32([1e-6, 3e-5, 0.013, 0.7, 1, 41, 1e6]):
        r = np.float32(DISTANCES * scale)
        with jax.enable_x64(True):
            expected = np.asarray(exact(f64(r), f64(scale)))
        size = np.abs(expected).max((1, 2), keepdims=True)  # single entries cross zero
        close(ours(r, scale) / size, expected / size, 0, 1e-4)


@pytest.mark.parametrize("in_forward_mode", [False, True])
def test_the_second_derivative_by_the_square(in_forward_mode):
    def fun(squared):
        return radial(lambda r: jnp.exp(-(r**2)), squared)

    inner = jax.jacfwd(jaxops.forward_mode(fun)) if in_forward_mode else jax.grad(fun)
    squared = np.float32(DISTANCES[:-8] ** 2)
    close(jax.jit(jax.vmap(jax.jacfwd(inner)))(squared), np.exp(-squared), 1e-3)


@pytest.mark.full
def test_rodrigues_at_every_angle():
    def cross(w):
        return jnp.cross(jnp.eye(3, dtype=w.dtype), w)

    def rotation(w):
        a = radial(lambda t: jaxops.sinc(t / jnp.pi), w @ w)
        b = radial(lambda t: jaxops.sinc(t / (2 * jnp.pi)) ** 2 / 2, w @ w)
        return jnp.eye(3) + a * cross(w) + b * cross(w) @ cross(w)

    w = np.float32(DISTANCES[:, None] * [0.6, -0.48, 0.64])
    with jax.enable_x64(True):
        expected = np.asarray(jax.jit(jax.vmap(jax.hessian(lambda w: expm(cross(w)))))(f64(w)))
    close(jax.jit(jax.vmap(jax.hessian(rotation)))(w), expected, 0, 2e-5)


@pytest.mark.parametrize(
    ("fun", "derivatives"),
    [
        (lambda r: r, [0, 500, 0.25]),
        (lambda r: jnp.exp(-r), [0, -500 * np.exp(-1e-3), -np.exp(-2) / 4]),
        (lambda r: r**2 + jax.nn.relu(r - 1), [1, 1, 1.25]),
        (lambda r: jax.nn.relu(0.01 - r), [0, -500, 0]),
        (lambda r: r**3, [0, 1.5e-3, 3]),
        (lambda r: 1 / r, [0, -5e8, -1 / 16]),
        (lambda r: 1 - (1 + r) * jnp.exp(-r), np.exp([0, -1e-3, -2]) / 2),
    ],
    ids=["norm", "derivative", "kink", "cut-off", "cube", "pole", "cancelling"],
)
def test_awkward_functions(fun, derivatives):
    close(run(partial(radial, fun), [0, 1e-6, 4], g=1)[1], derivatives, 2e-5, 0)


def _well(r, centre):
    return jnp.exp(-(((r - centre) / 0.01) ** 2))


def _table(r, scale):
    knots = jnp.linspace(0, 3, 32, dtype=r.dtype)
    return jnp.interp(r / scale, knots, jnp.cos(knots))


_AROUND = np.linspace(-2, 2, 17)
_CENTRES, _SCALES = np.linspace(0.05, 3, 60)[:, None], np.logspace(-3, 3, 7)[:, None]
_BASIS = np.linspace(0, 30, 301)[:, None]
#: Functions that a few points do not describe, with their parameters and distances.
FEATURES = {
    "well": (_well, _CENTRES, _CENTRES + _AROUND / 100),
    "well in a bowl": (lambda r, c: r * r - _well(r, c), _CENTRES, _CENTRES + _AROUND / 100),
    "well on a slope": (lambda r, c: r - _well(r, c), _CENTRES, _CENTRES + _AROUND / 100),
    "basis": (lambda r, c: jnp.exp(-10 * (r - c) ** 2), _BASIS, np.abs(_BASIS + _AROUND) + 0.01),
    "table": (lambda r, s: (r / s) ** 2 + _table(r, s), _SCALES, _SCALES * (1.01 + _AROUND / 2)),
}


def _check_against_float64(derivative, fun, parameters, r):
    """Away from 0, the plain formula is accurate."""

    def of(function, *args):
        return np.asarray(jax.jit(jax.vmap(jax.vmap(derivative(function), (0, None))))(*args))

    args = np.float32(r * r), np.float32(parameters[:, 0])
    with jax.enable_x64(True):
        expected = of(lambda squared, p: fun(jnp.sqrt(squared), p), *map(f64, args))
    size = np.abs(expected).max(1, keepdims=True)
    found = of(lambda squared, p: radial(lambda r: fun(r, p), squared), *args)
    close(found / size, expected / size, 0, 2e-4)


@pytest.mark.parametrize("case", FEATURES.values(), ids=FEATURES)
def test_narrow_features_have_their_gradient(case):
    _check_against_float64(jax.grad, *case)


@pytest.mark.full
@pytest.mark.parametrize("name", ["well in a bowl", "basis"])
def test_narrow_features_have_their_second_derivatives(name):
    def hessian(fun):
        return lambda *args: jnp.array(jax.hessian(fun, (0, 1))(*args))

    _check_against_float64(hessian, *FEATURES[name])


def test_the_flank_of_a_narrow_well():
    derivative = jax.jit(jax.grad(lambda r: radial(partial(_well, centre=0.65), r * r)))(0.655)
    close(derivative, -100 * np.exp(-0.25), 1e-4)


def test_a_derivative_at_zero_behaves_as_in_l2_norm():
    for derivative in (jax.grad, jax.hessian):
        ours = derivative(lambda x: radial(lambda r: r, x @ x))
        equal(jax.jit(ours)(jnp.zeros(2)), derivative(jaxops.l2_norm)(jnp.zeros(2)))


@pytest.mark.full
def test_a_term_whose_weight_is_zero_gets_its_gradient():
    def fun(squared, weight):
        return radial(lambda r: jnp.cos(r) + weight * jnp.exp(-100 * r), squared)

    r = np.float32([1e-3, 0.02, 0.1])
    for first, second in ((0, 1), (1, 0)):
        mixed = jax.jit(jax.vmap(jax.grad(jax.grad(fun, first), second), (0, None)))
        close(mixed(r * r, 0.0), -50 * np.exp(-100 * r) / r, 1e-4)


def test_the_closure_gets_its_gradient_past_masked_entries():
    def loss(scale, squared):
        y = radial(lambda r: jnp.exp(-r / scale), squared)
        return jnp.where(jnp.isfinite(squared) & (squared >= 0), y, 0).sum()

    found = jax.jit(jax.grad(loss, (0, 1)))(2.0, np.float32([0, 4, nan, inf, -1]))
    close(found, (np.exp(-1) / 2, [0, -np.exp(-1) / 8, 0, 0, 0]))


def test_a_closure_that_devices_share():
    def total(scale, squared):
        return jax.lax.psum(radial(lambda r: jnp.cos(scale * r), squared).sum(), "i")

    specs = {"in_specs": (jax.P(), jax.P("i")), "out_specs": jax.P()}
    gradient = jax.grad(jax.shard_map(total, mesh=mesh(i=2), **specs), (0, 1))
    close(jax.jit(gradient)(2.0, np.float32([0, 1])), (-np.sin(2), [-2, -np.sin(2)]))


def test_a_negative_square_gives_nan():
    assert np.isnan(run(partial(radial, jnp.cos), [-1e-9])).all()


def test_refusals():
    with pytest.raises(TypeError, match="radial: `fun` must be a function"):
        radial(1.0, jnp.cos)
    with pytest.raises(ValueError, match=r"radial: `fun` must give one number.*`jax.vmap`"):
        radial(lambda r: r / jnp.ones(2), jnp.ones(2))
