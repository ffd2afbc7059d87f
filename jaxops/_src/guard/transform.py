"""`guard` itself: it traces a function, and attaches the primitive to its results."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import JaxprEqn

from jaxops._src.core import arguments as check
from jaxops._src.guard import computations
from jaxops._src.guard.primitive import bind, with_derivative, without_derivative
from jaxops._src.jaxprs.control_flow import has_side_effects, is_inlined, rebuild
from jaxops._src.jaxprs.rewriting import ClosedJaxpr, as_function, evaluate, hoisted, rewrite
from jaxops._src.jaxprs.transforms import staged, transformed

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


#: True while a function is traced for `guard`. `chunk` then forms no gradient in the forward pass,
#: where `guard` could not cancel its NaNs.
is_guarded = jax.make_user_context(False)


def _without_effects(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """A rule for `rewrite` that drops prints and checks, which have effects and no results."""
    if not has_side_effects(eqn):
        return evaluate(eqn, *operands)
    if not eqn.outvars:
        return []
    if eqn.primitive.name != "jit" and is_inlined(eqn):  # `rebuild` would drop its custom rule
        return evaluate(eqn, *operands)
    return rebuild(eqn, lambda sub, _, xs: rewrite(sub.jaxpr, _without_effects, xs), operands)


def _guarded_results(closed: ClosedJaxpr) -> list[Any]:
    """Runs a jaxpr outside the primitive, and gives its results the guarded derivative.

    The derivative runs the jaxpr again, so it gets a copy without prints and checks. If some effect
    cannot be dropped, the jaxpr runs inside the primitive instead, and so runs only once.
    """
    jaxpr, inputs = hoisted(closed)
    pure = jaxpr
    if has_side_effects(jaxpr):
        pure = jax.make_jaxpr(lambda *inputs: rewrite(jaxpr, _without_effects, inputs))(*inputs)
    if has_side_effects(pure):
        return bind(computations.running(jaxpr), inputs)
    return with_derivative(as_function(pure), inputs, without_derivative(jaxpr, inputs))


def enclose(fun: Callable[[], _Result]) -> _Result:
    """`fun()`, with guarded derivatives. It may close over anything, and return any pytree."""
    return staged("guard", _guarded_results, fun)


def _enclose_with_flag(fun: Callable[[], _Result]) -> _Result:
    def with_flag() -> _Result:
        with is_guarded(True):
            return fun()

    return enclose(with_flag)


def guard(fun: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`fun`, whose derivatives have no NaN where the right number is known, in any JAX code.

    An entry that is left out, by a `where`, an index, padding or a constant zero factor,
    contributes nothing. A zero derivative cancels the pole of a square root, so a norm at zero gets
    the gradient 0. Where an operand is infinite already, any zero cancels. Any other zero times
    infinity has no known value, and stays NaN. So does the other branch of `where(x == 0, ...)`,
    unless the derivative of `x` is 0 too.

    The value stays the same, and so does a gradient that was finite. If the loss is not finite,
    nothing is cancelled.

    It covers matrix products and convolutions, and sees through `jit`, `vmap`, loops, branches,
    `checkpoint`, `shard_map` and custom rules. Further derivatives are guarded as well. Put it
    directly inside `grad`, around the whole loss: it guards nothing outside `fun`, and takes each
    zero that reaches it from there for an entry that is left out.

    Args:
        fun: A function that `jax.jit` could trace, and that uses no `jax.Ref`. Arguments and
            results that are no arrays stay as they are. It may close over arrays, and take Flax and
            Equinox models. What it changes in an NNX model among its arguments is kept, as by
            `nnx.jit`.

    See also:
        `debug.find_nan`, `rules.define`

    Examples:
        >>> def loss(x):
        ...     return jnp.where(x > 0, jnp.sqrt(x), 0).sum()
        >>> x = jnp.array([-1.0, 4.0])
        >>> print(jax.grad(loss)(x), jax.grad(jaxops.guard(loss))(x))
        [ nan 0.25] [0.   0.25]
        >>> print(jax.grad(jaxops.guard(jnp.linalg.norm))(jnp.zeros(2)))
        [0. 0.]
    """
    check.function("guard", "fun", fun)
    return transformed(fun, _enclose_with_flag)


guard.__module__ = "jaxops"
