"""Turns a value and its backward rule into a function that every JAX transform accepts."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxops._arrays import is_float
from jaxops._sharding import shard_like, vary_together

Forward = Callable[..., tuple[Any, Any]]
Backward = Callable[..., Sequence[Array | None]]

_forward_mode = jax.make_user_context(False)  # part of jit's cache key


@contextlib.contextmanager
def forward_mode() -> Iterator[None]:
    """Lets `jax.jvp`, `jax.jacfwd` and `jax.linearize` through every op.

    JAX refuses forward mode on a `custom_vjp`. Inside this context each op is a
    `custom_jvp` whose tangent is the transpose of its backward rule, so both modes agree,
    at kinks too. `jax.hessian` needs no context. Train outside it: reverse mode still
    works inside, but keeps more memory and loses the guard for zero cotangents.

    It also serves as a decorator, `@jaxops.forward_mode()`, on the function that calls
    the transform.

    Examples:
        >>> with jaxops.forward_mode():
        ...     print(jax.jacfwd(jaxops.sigmoid)(0.0))
        0.25
    """
    with _forward_mode(True):
        yield


def _arrays(tree: Any) -> Any:
    """JAX hands constants back as Python or NumPy numbers; rules are written for arrays."""
    return jax.tree.map(jnp.asarray, tree)


def compiled(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Jits `fun`, with positional arguments traced and keyword arguments static.

    An eager call becomes one dispatch, and `jax_debug_nans` does not see the branches
    that a `where` discards. Under an outer `jit` the wrapper disappears.
    """

    def op(options: tuple[tuple[str, Any], ...], *args: Any) -> Any:
        return fun(*_arrays(args), **dict(options))

    jitted = jax.jit(op, static_argnums=0, inline=True)
    return lambda *args, **options: jitted(tuple(options.items()), *args)


def differentiable(forward: Forward, backward: Backward) -> Callable[..., Any]:
    """Builds an op from its rule.

    Args:
        forward: `(*args, **options) -> (y, saved)`. Each argument is an array or `None`.
            The arguments and `saved` are all that is kept for the backward pass. Second
            derivatives differentiate the formula of `saved`, so it must be safe to
            differentiate; they follow the rule for `y`.
        backward: `(g, saved, *args, **options) -> cotangents`, one for each argument. A
            cotangent may be of a wider dtype and a broadcast shape; it is summed, then
            rounded once.
    """

    def op(*args: Array | None, **options: Any) -> Any:
        def cotangents(saved: Any, args: Sequence[Any], g: Any) -> tuple[Array | None, ...]:
            saved, args, g = _arrays((saved, args, g))
            raw = backward(g, saved, *args, **options)
            return tuple(_fit(c, arg) for c, arg in zip(raw, args, strict=True))

        @jax.custom_jvp
        def follow_rule(y: Any, saved: Any, args: Sequence[Any]) -> Any:
            return y

        @partial(follow_rule.defjvp, symbolic_zeros=True)
        def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
            (y, saved, args), (_, _, dargs) = primals, tangents
            # Only live tangents: the infinite slope of a constant must not meet a zero.
            live = [i for i, t in enumerate(dargs) if not isinstance(t, SymbolicZero | None)]
            live = [i for i in live if is_float(args[i])]
            _, transpose = jax.vjp(
                lambda g: [c for i, c in enumerate(cotangents(saved, args, g)) if i in live],
                jax.tree.map(jnp.ones_like, y),
            )
            return follow_rule(*primals), transpose([dargs[i] for i in live])[0]

        def run(*args: Any) -> tuple[Any, Any]:
            y, saved = forward(*_arrays(args), **options)
            return follow_rule(y, saved, args), (saved, args)

        args = vary_together(args)
        if _forward_mode.value:
            return run(*args)[0]
        reverse = jax.custom_vjp(lambda *args: forward(*_arrays(args), **options)[0])
        reverse.defvjp(run, lambda kept, g: cotangents(kept[0], kept[1], g))
        return reverse(*args)

    return compiled(op)


def _fit(cotangent: Array | None, arg: Array | None) -> Array | None:
    """Gives a cotangent the shape, dtype and sharding of its argument."""
    if cotangent is None or arg is None or not is_float(arg):
        return None
    extra = cotangent.ndim - arg.ndim
    stretched = [i for i, n in enumerate(arg.shape, extra) if n != cotangent.shape[i]]
    if extra or stretched:
        cotangent = cotangent.sum((*range(extra), *stretched)).reshape(arg.shape)
    return shard_like(cotangent.astype(arg.dtype), arg)


@jax.custom_jvp
def chain(g: Array, slope: Array) -> Array:
    """`g * slope`, where a zero cotangent gives zero even if the slope is not finite."""
    # This reads `slope` once. XLA:CPU writes a quotient that is read twice to memory.
    return jnp.where(g == 0, 0, g * slope)


@chain.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # The derivative of the `where` above would make every Hessian vanish at an optimum.
    (g, slope), (dg, dslope) = primals, tangents
    guarded = jnp.where((g == 0) & ~jnp.isfinite(slope), 0, slope)
    return chain(g, slope), dg * guarded + g * dslope
