"""Turns a value and its backward rule into a function that every JAX transform accepts."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxops._src.core.arrays import false_like, sum_to_shape
from jaxops._src.core.dtypes import is_float
from jaxops._src.core.sharding import shard_like, vary_together

Forward = Callable[..., tuple[Any, Any]]
Backward = Callable[..., Sequence[Any]]
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_SELECTORS = ("where", "labels")  # the keyword arguments that are arrays, without a gradient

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


forward_mode.__module__ = "jaxops"


def public(op: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes profiles and pickles call an op `jaxops.<name>`."""
    name = f"jaxops.{op.__name__}"

    @functools.wraps(op)
    def named(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        with jax.named_scope(name):
            return op(*args, **kwargs)

    named.__module__ = "jaxops"
    return named


def _arrays(tree: Any) -> Any:
    """JAX hands constants back as Python or NumPy numbers; rules are written for arrays."""
    return jax.tree.map(jnp.asarray, tree)


def _as_one_step(fun: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Under `disable_jit`, lets `jax_debug_nans` see the results, and no discarded branch."""
    with jax.debug_nans(False):
        results = fun(*args, **options)
    return jax.tree.map(jnp.copy, results)


def _take_selectors(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.pop(name) for name in _SELECTORS if name in options}


def compiled(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Jits `fun`. Positional arguments, `where=` and `labels=` are traced; the rest are static.

    An eager call becomes one dispatch, and under an outer `jit` the wrapper disappears.
    """

    def op(options: tuple[tuple[str, Any], ...], *args: Any, **selectors: Any) -> Any:
        return _as_one_step(fun, *_arrays(args), **_arrays(selectors), **dict(options))

    jitted = jax.jit(op, static_argnums=0, inline=True)

    def call(*args: Any, **options: Any) -> Any:
        selectors = _take_selectors(options)
        return jitted(tuple(options.items()), *args, **selectors)

    return call


def differentiable(
    forward: Forward, backward: Backward, *, has_aux: bool = False, reads_all: bool = False
) -> Callable[..., Any]:
    """Builds an op from its rule. Keywords go to both functions, as in `compiled`.

    Args:
        forward: `(*args, **options) -> (y, saved)`. Each argument is an array, `None` or a named
            tuple of those. The arguments and `saved` are all that is kept for the backward pass.
            Second derivatives differentiate the formula of `saved`, so it must be safe to
            differentiate; they follow the rule for `y`.
        backward: `(g, saved, *args, **options) -> cotangents`, laid out like `args`. A cotangent
            may be of a wider dtype and a broadcast shape; it is summed, then rounded once.
        has_aux: `y` is a pair, whose second part carries no gradient and has none in `g`.
        reads_all: Every part of `y` is computed from all inputs, which saves tying it to them.
    """

    def op(*args: Any, **options: Any) -> Any:
        selectors = _take_selectors(options)
        structure: Any  # jaxlib's PyTreeDef has no annotations
        inputs, structure = jax.tree.flatten((args, selectors), lambda x: x is None)

        def call(fun: Callable[..., Any], inputs: Sequence[Any], *first: Any) -> Any:
            args, selectors = structure.unflatten(_arrays(inputs))
            return fun(*_arrays(first), *args, **selectors, **options)

        def value(*inputs: Any) -> tuple[Any, Any]:
            y, saved = call(forward, inputs)
            if reads_all:
                return y, saved
            if has_aux:
                return (_mapped_with(inputs, y[0]), y[1]), saved
            return _mapped_with(inputs, y), saved

        def cotangents(g: Any, saved: Any, inputs: Sequence[Any]) -> tuple[Array | None, ...]:
            raw = _as_one_step(call, backward, inputs, g[0] if has_aux else g, saved)
            raw = structure.flatten_up_to((tuple(raw), dict.fromkeys(selectors)))
            return tuple(map(_fit, raw, _arrays(inputs)))

        y = _custom_derivatives(value, cotangents)(*vary_together(inputs))
        return (y[0], lax.stop_gradient(y[1])) if has_aux else y

    return compiled(op)


def _custom_derivatives(value: Forward, cotangents: Backward) -> Callable[..., Any]:
    """A `custom_vjp` whose forward pass is a `custom_jvp`, the transpose of the same rule."""

    @jax.custom_jvp
    def follow_rule(y: Any, saved: Any, inputs: Sequence[Any]) -> Any:
        return y

    @functools.partial(follow_rule.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
        (y, saved, inputs), (_, _, dinputs) = primals, tangents
        # Only live tangents: the infinite slope of a constant must not meet a zero.
        live = [i for i, t in enumerate(dinputs) if not isinstance(t, SymbolicZero | None)]
        live = [i for i in live if is_float(inputs[i])]
        _, transpose = jax.vjp(
            lambda g: [c for i, c in enumerate(cotangents(g, saved, inputs)) if i in live],
            jax.tree.map(jnp.ones_like, y),
        )
        return follow_rule(*primals), transpose([dinputs[i] for i in live])[0]

    def run(*inputs: Any) -> tuple[Any, Any]:
        y, saved = value(*inputs)
        return follow_rule(y, saved, inputs), (saved, inputs)

    if _forward_mode.value:
        return lambda *inputs: run(*inputs)[0]
    reverse = jax.custom_vjp(lambda *inputs: value(*inputs)[0])
    reverse.defvjp(run, lambda kept, g: tuple(cotangents(g, *kept)))
    return reverse


def _mapped_with(inputs: Sequence[Array | None], y: Any) -> Any:
    """The same outputs, each of which `vmap` maps as soon as it maps one of the inputs.

    The lanes would share an output that ignores the mapped input. Its cotangent would be their
    sum, and the backward rule would count that sum again in every lane. So each output gets to
    depend on an empty slice of each input, which the compiler removes.
    """
    arrays = [jnp.asarray(x) for x in inputs if x is not None]
    if len(arrays) < 2:
        return y
    never = functools.reduce(operator.or_, map(false_like, arrays))
    return jax.tree.map(lambda x: lax.select(never, x, x), y)


def _fit(cotangent: Array | None, arg: Array | None) -> Array | None:
    """Gives a cotangent the shape, dtype and sharding of its argument."""
    if cotangent is None or arg is None or not is_float(arg):
        return None
    cotangent = sum_to_shape(cotangent, arg.shape)
    if arg.dtype == jnp.bfloat16 and sum(size != 1 for size in arg.shape) == 1:
        # This rounds as the cast does. XLA:TPU gives a sum between two casts a pass of its own.
        cotangent = lax.reduce_precision(cotangent, 8, 7)
    return shard_like(cotangent.astype(arg.dtype), arg)


@jax.custom_jvp
def chain(g: Array, slope: Array) -> Array:
    """`g * slope`, where a zero cotangent gives zero even if the slope is not finite."""
    return jnp.where(g == 0, 0, g * slope)


@chain.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # The derivative of the `where` above would make every Hessian vanish at an optimum.
    (g, slope), (dg, dslope) = primals, tangents
    guarded = jnp.where((g == 0) & ~jnp.isfinite(slope), 0, slope)
    return chain(g, slope), dg * guarded + g * dslope
