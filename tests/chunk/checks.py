"""What every chunked function must do."""

import math
import warnings

import jax
import jax.numpy as jnp

import jaxops
from jaxops._src.jaxprs.control_flow import equations
from tests.helpers import close
from tests.table import cotangent

MAX_BYTES = 2048


def step(fun):
    """The results, and the gradients of a mixture of all that are floats."""

    def mixture(*args):
        results = jax.tree.leaves(fun(*args))
        floats = [y for y in results if jnp.issubdtype(y.dtype, jnp.floating)]
        return sum((y * cotangent(y)).sum() for y in floats), tuple(results)

    def both(*args):
        (_, results), grads = jax.value_and_grad(mixture, range(len(args)), has_aux=True)(*args)
        return *results, *jax.tree.leaves(grads)

    return jax.jit(both)


def largest(jaxpr):
    """The most entries of any array in a program."""
    return max(math.prod(v.aval.shape) for eqn in equations(jaxpr) for v in eqn.outvars)


def compare(fun, *args, wrap=lambda f: f, tolerances=(2e-4, 2e-5)):
    """Checks `chunk(fun)` against `fun`. Returns its warnings, and how far its arrays shrink."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        ours = step(wrap(jaxops.chunk(fun, max_bytes=MAX_BYTES))).trace(*args)
    plain = step(wrap(fun)).trace(*args)
    found, expected = (each.lower().compile()(*args) for each in (ours, plain))
    assert all(jnp.isfinite(x).all() for x in expected)
    close(found, expected, *tolerances)
    said = [str(x.message) for x in caught if x.category is UserWarning]
    said = [x for x in said if "not much larger" not in x]  # as most arrays are at this limit
    return said, largest(plain.jaxpr) / largest(ours.jaxpr)


def assert_chunked(fun, *args, **options):
    said, shrunk = compare(fun, *args, **options)
    assert said == []
    assert shrunk >= 2


def products(fun, *args):
    """How many matrix products the value and its gradients take."""
    gradient = jax.value_and_grad(fun, range(len(args)), has_aux=True)
    return jax.jit(gradient).lower(*args).as_text().count("stablehlo.dot_general")
