"""`check_rule` passes a right rule, and each of its checks catches a broken one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

import jaxops
from jaxops.testing import check_rule

pytestmark = pytest.mark.usefixtures("quick_compile")

X = np.float32([0.5, 1.25, 2.0])


def _rule(value, backward):
    op = jax.custom_vjp(value)
    op.defvjp(lambda *args: (value(*args), args), lambda args, g: backward(g, *args))
    return op


def _failures(*args, **options):
    with pytest.raises(AssertionError) as caught:
        check_rule(*args, **options)
    return dict(re.findall(r"^(\w+): (.*)$", str(caught.value).partition("\n")[2], re.MULTILINE))


sine = _rule(jnp.sin, lambda g, x: (g * jnp.cos(x),))

#: For each check, a rule that no other check objects to, and what the message must say.
BROKEN = {
    "gradient": (
        _rule(lambda x: x * x + 1e-3 * jnp.where(x > 1.5, x, 0), lambda g, x: (2 * g * x,)),
        r"by `args\[0\]` is .* at entry \(2,\)",
    ),
    "linearity": (
        _rule(jnp.sin, lambda g, x: (jnp.clip(g, -1000, 1000) * jnp.cos(x),)),
        r"`args\[0\]` .* at entry",
    ),
    "dtypes": (_rule(jnp.sin, lambda g, x: (g * jnp.cos(x) * np.float32(1),)), "float32"),
    "zero_cotangent": (_rule(jnp.sqrt, lambda g, x: (g * 0.5 / jnp.sqrt(x),)), "is nan at entry"),
    "second_derivative": (
        _rule(jnp.sin, lambda g, x: (g * lax.stop_gradient(jnp.cos(x)),)),
        r"gradient by `args\[0\]` is .* at entry",
    ),
}


@pytest.mark.parametrize("reference", [None, jnp.sin, np.sin])
@pytest.mark.parametrize("x", [X, jnp.bfloat16(X), 0.5, [0.5, 2.0]])
def test_a_plain_custom_vjp_passes(x, reference):
    check_rule(sine, x, reference=reference)


@pytest.mark.full
@pytest.mark.parametrize("name", BROKEN)
def test_each_check_catches_its_fault_and_can_be_skipped(name):
    op, message = BROKEN[name]
    x = np.float32([0.5, 1.25, 1.6]) if name == "gradient" else X
    with jax.enable_x64(name == "gradient"):
        failures = _failures(op, np.asarray(x, jnp.result_type(float)))
    assert list(failures) == [name]
    assert re.search(message, failures[name])
    check_rule(op, x, skip=[name])


def test_vmap_catches_a_value_that_ignores_the_mapped_argument():
    op = _rule(lambda x, s: jnp.sin(x), lambda g, x, s: (g * jnp.cos(x) * (s / s), 0 * s))
    failures = _failures(op, X, 2.0, skip="zero_cotangent")
    assert list(failures) == ["vmap"]


def test_a_reference_checks_the_value_and_the_gradient():
    assert "the value" in _failures(jaxops.sigmoid, X, reference=special.erf)["gradient"]
    straight_through = _rule(jnp.rint, lambda g, x: (g,))
    assert "gradient" in _failures(straight_through, X + 0.1)
    options = {"reference": lambda x: x + lax.stop_gradient(jnp.round(x) - x)}
    check_rule(straight_through, X + 0.1, **options, skip="second_derivative")


def test_nothing_to_compare_with_is_no_pass():
    assert "no true gradient" in _failures(jaxops.sqrt, -X)["gradient"]
    assert "float64" in _failures(lambda x: sine(x.astype("float32")), X)["gradient"]


def test_the_error_names_a_leaf_of_a_pytree():
    def op(params, power):
        return params["b"] ** power + lax.stop_gradient(params["w"])

    assert "`args[0]['w']`" in _failures(op, {"w": X, "b": X}, 2)["gradient"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check_rule(None, X), "`op` must be a function"),
        (lambda: check_rule(sine, X, reference=1), "`reference` must be a function"),
        (lambda: check_rule(sine, X, skip=["hessian"]), "`skip` must be one of 'gradient'"),
        (lambda: check_rule(sine, 1), "`args` and the result of `op` must hold floats"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=f"^check_rule: {message}"):
        call()


def _scaled_derivative(op, factor):
    return _rule(op, lambda g, x: (factor * jax.vjp(op, x)[1](g)[0],))


@pytest.mark.full
@pytest.mark.parametrize(
    ("op", "x", "wrong"),
    [
        (jaxops.sigmoid, np.arange(-1, 1, 0.1), 1.001),
        (jaxops.sigmoid, np.array([-2e-16]), 1.001),
        (jaxops.sigmoid, np.array([30.0, 32.0]), 2),
        (jaxops.layer_norm, np.array([9999.0, 10000, 10001, 10003]), 1.001),
        (jaxops.l2_norm, np.array([3e-20, 4e-20]), 1.001),
        (jaxops.elu, np.array([-1e-12, 1e-12, 1e9]), 1.001),
    ],
)
def test_the_step_suits_the_point(op, x, wrong):
    check_rule(op, x, skip="zero_cotangent")
    assert "gradient" in _failures(_scaled_derivative(op, wrong), x)
