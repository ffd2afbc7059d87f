"""Turns a value and its backward rule into a function that every JAX transform accepts."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxops._src.core import arguments as check
from jaxops._src.core.arrays import false_like, sum_to_shape
from jaxops._src.core.dtypes import is_float
from jaxops._src.core.scans import keep_rules, keep_rules_in_jvp
from jaxops._src.core.selective import Live, plain_vjp, selective_vjp
from jaxops._src.core.sharding import plainly_sharded, shard_like, vary_together

Forward = Callable[..., tuple[Any, Any]]
Backward = Callable[..., Sequence[Any]]
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

SELECTORS = ("where", "labels")  # the keyword arguments that are arrays, without a gradient

_forward_mode = jax.make_user_context(False)  # part of jit's cache key


@contextlib.contextmanager
def _in_forward_mode() -> Iterator[None]:
    with _forward_mode(True):
        yield


@overload
def forward_mode() -> "contextlib._GeneratorContextManager[None]": ...
@overload
def forward_mode(fun: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]: ...
def forward_mode(fun: Any = None) -> Any:
    """Lets `jax.jvp`, `jax.jacfwd` and `jax.linearize` through every op.

    JAX refuses forward mode on a `custom_vjp`. Inside `with forward_mode():` each op is a
    `custom_jvp` whose tangent is the transpose of its backward rule, so both modes agree,
    at kinks too. `jax.hessian` needs no context. Train outside it: reverse mode still
    works inside, but keeps more memory and loses the guard for zero cotangents.

    Args:
        fun: A function to wrap, so that the ops that it calls are in forward mode, whoever
            differentiates it. Hand that to a solver which calls `jvp` deep inside.

    Examples:
        >>> with jaxops.forward_mode():
        ...     print(jax.jacfwd(jaxops.sigmoid)(0.0))
        0.25
        >>> print(jax.jacfwd(jaxops.forward_mode(jaxops.sigmoid))(0.0))
        0.25
    """
    if fun is None:
        return _in_forward_mode()
    check.function("forward_mode", "fun", fun)
    return _in_forward_mode()(fun)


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


def take_selectors(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the `SELECTORS` from a call's keywords, and returns them."""
    return {name: options.pop(name) for name in SELECTORS if name in options}


def compiled(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Jits `fun`. Positional arguments, `where=` and `labels=` are traced; the rest are static.

    An eager call becomes one dispatch, and under an outer `jit` the wrapper disappears.
    """

    def op(options: tuple[tuple[str, Any], ...], *args: Any, **selectors: Any) -> Any:
        return _as_one_step(fun, *_arrays(args), **_arrays(selectors), **dict(options))

    jitted = jax.jit(op, static_argnums=0, inline=True)

    def call(*args: Any, **options: Any) -> Any:
        selectors = take_selectors(options)
        return jitted(tuple(options.items()), *args, **selectors)

    return call


def differentiable(
    forward: Forward,
    backward: Backward,
    *,
    has_aux: bool = False,
    reads_all: bool = False,
    selective: bool = False,
    cached: bool = True,
    transposes: Callable[..., bool] | None = None,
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
        selective: The rule skips work that no one asked for, as `selective_vjp` describes. Both
            functions get `learned=`, a flag for each argument that is differentiated. Higher
            derivatives may ask for others, so `backward` also gets `prepared=`, which says
            whether `forward` had the same flags.
        cached: Whether the op is jitted. One whose options are new in each call should not be.
        transposes: For a rule that may not be linear in `g`. It is called as `backward` is, after a
            flag for forward mode, and says whether it is. If not, second derivatives follow the
            formula of `y`.
    """

    def op(*args: Any, **options: Any) -> Any:
        selectors = take_selectors(options)
        no_gradients = dict.fromkeys(selectors)  # a closure over the arrays would leak them
        structure: Any  # jaxlib's PyTreeDef has no annotations
        inputs, structure = jax.tree.flatten(
            (plainly_sharded(args), selectors), lambda x: x is None
        )

        def call(fun: Callable[..., Any], inputs: Sequence[Any], *first: Any, **hints: Any) -> Any:
            args, selectors = structure.unflatten(_arrays(inputs))
            return fun(
                *_arrays(first), *args, **selectors, **options, **(hints if selective else {})
            )

        def learned(live: Live) -> Any:
            return structure.unflatten([i in live for i in range(structure.num_leaves)])[0]

        def value(inputs: Sequence[Any], live: Live) -> tuple[Any, Any]:
            y, saved = call(forward, inputs, learned=learned(live))
            if reads_all or (not transposes and sum(x is not None for x in inputs) == 1):
                return y, saved
            if has_aux:
                return (mapped_with(inputs, y[0]), y[1]), saved
            return mapped_with(inputs, y), saved

        def cotangents(
            g: Any, saved: Any, inputs: Sequence[Any], live: Live, prepared: bool = True
        ) -> tuple[Array | None, ...]:
            def asked_for() -> list[Array | None]:  # a NaN in the others must raise no alarm
                hints = {"learned": learned(live), "prepared": prepared}
                raw = call(backward, inputs, g[0] if has_aux else g, saved, **hints)
                raw = structure.flatten_up_to((tuple(raw), no_gradients))
                return [x if i in live else None for i, x in enumerate(raw)]

            return tuple(map(_fit, _as_one_step(asked_for), _arrays(inputs)))

        def linear(in_forward_mode: bool, g: Any, saved: Any, inputs: Sequence[Any]) -> bool:
            return not transposes or call(
                functools.partial(transposes, in_forward_mode), inputs, g, saved
            )

        y = _custom_derivatives(value, cotangents, selective, linear)(*vary_together(inputs))
        return (y[0], lax.stop_gradient(y[1])) if has_aux else y

    return compiled(op) if cached else op


def _custom_derivatives(
    value: Forward, cotangents: Backward, selective: bool, linear: Callable[..., bool]
) -> Callable[..., Any]:
    """A `custom_vjp` whose forward pass is a `custom_jvp`, the transpose of the same rule."""
    in_forward_mode = _forward_mode.value

    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def follow_rule(live_in_forward: Live, y: Any, saved: Any, inputs: Sequence[Any]) -> Any:
        return y

    @functools.partial(follow_rule.defjvp, symbolic_zeros=True)
    def _(live_in_forward: Live, primals: Any, tangents: Any) -> tuple[Any, Any]:
        (y, saved, inputs), (dy, _, dinputs) = primals, tangents
        result = keep_rules_in_jvp(lambda: follow_rule(live_in_forward, *primals))
        if not linear(in_forward_mode, y, saved, inputs):
            return result, dy
        # Only live tangents: the infinite slope of a constant must not meet a zero.
        live = [i for i, t in enumerate(dinputs) if not isinstance(t, SymbolicZero | None)]
        live = [i for i in live if is_float(inputs[i])]

        def pull_back(g: Any) -> list[Array]:
            found = cotangents(g, saved, inputs, tuple(live), tuple(live) == live_in_forward)
            return [jnp.zeros_like(inputs[i]) if found[i] is None else found[i] for i in live]

        dy = jax.vjp(pull_back, jax.tree.map(jnp.ones_like, y))[1]([dinputs[i] for i in live])[0]
        return result, dy

    def followed(inputs: Sequence[Any], live: Live) -> tuple[Any, Any]:
        y, saved = value(inputs, live)
        return follow_rule(live, y, saved, inputs), saved

    if in_forward_mode:
        return lambda *inputs: keep_rules(lambda: followed(inputs, ())[0])
    return (selective_vjp if selective else plain_vjp)(value, followed, cotangents)


def mapped_with(inputs: Sequence[Array | None], y: Any) -> Any:
    """The same outputs, each of which `vmap` maps as soon as it maps one of the inputs.

    The lanes would share an output that ignores the mapped input. Its cotangent would be their
    sum, and the backward rule would count that sum again in every lane. So each output gets to
    depend on an empty slice of each input, which the compiler removes.
    """
    arrays = [jnp.asarray(x) for x in inputs if x is not None]
    never = functools.reduce(operator.or_, map(false_like, arrays), jnp.zeros((), bool))
    return jax.tree.map(lambda x: lax.select(never, x, x), y)


def _fit(cotangent: Array | None, arg: Array | None) -> Array | None:
    """Gives a cotangent the shape, dtype and sharding of its argument."""
    if cotangent is None or arg is None or not is_float(arg):
        return None
    return shard_like(sum_to_shape(cotangent, arg.shape).astype(arg.dtype), arg)


@jax.custom_jvp
def chain(g: Array, slope: Array) -> Array:
    """`g * slope`, where a zero cotangent gives zero even if the slope is not finite."""
    return jnp.where(g == 0, 0, g * slope)


@chain.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # The derivative of the `where` above would make every Hessian vanish at an optimum.
    (g, slope), (dg, dslope) = primals, tangents
    guarded = jnp.where((g == 0) & ~jnp.isfinite(slope), 0, slope)
    return keep_rules_in_jvp(lambda: chain(g, slope)), dg * guarded + g * dslope
