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
from jaxops._src.core.marks import OWN_RULE, Note, UserRule, marked
from jaxops._src.core.scans import keep_rules, keep_rules_in_jvp
from jaxops._src.core.selective import Argnums, plain_vjp, selective_vjp
from jaxops._src.core.sharding import plainly_sharded, shard_like, vary_together

Forward = Callable[..., tuple[Any, Any]]
Backward = Callable[..., Sequence[Any]]
_Inputs = Sequence[Array | None]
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
    works inside, but takes more memory and loses the guard for zero cotangents.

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
    """Converts the leaves to arrays, since JAX passes constants as Python or NumPy numbers."""
    return jax.tree.map(jnp.asarray, tree)


def _as_one_step(fun: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Calls `fun`. Under `disable_jit`, `jax_debug_nans` sees its results but no intermediate."""
    with jax.debug_nans(False):
        results = fun(*args, **options)
    return jax.tree.map(jnp.copy, results)


def take_selectors(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the `SELECTORS` from a call's keywords, and returns them."""
    return {name: options.pop(name) for name in SELECTORS if name in options}


def compiled(fun: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
    """Jits `fun`. Positional arguments, `where=` and `labels=` are traced; the rest are static.

    An eager call becomes one dispatch, and under an outer `jit` the wrapper disappears. One with a
    `name` stays in the jaxpr, where a transform can find it.
    """

    def op(options: tuple[tuple[str, Any], ...], *args: Any, **selectors: Any) -> Any:
        return _as_one_step(fun, *_arrays(args), **_arrays(selectors), **dict(options))

    op.__name__ = name or op.__name__
    jitted = jax.jit(op, static_argnums=0, inline=name is None)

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
    unguarded: Backward | None = None,
    transposes: Callable[..., bool] | None = None,
) -> Callable[..., Any]:
    """Builds an op from its rule. Keywords go to both functions, as in `compiled`.

    Args:
        forward: `(*args, **options) -> (y, residuals)`. Each argument is an array, `None` or a
            named tuple of those. Only the arguments and `residuals` are saved for the backward
            pass. Second derivatives differentiate the formula of `residuals`, so it must be safe to
            differentiate; they follow the rule for `y`.
        backward: `(g, residuals, *args, **options) -> cotangents`, laid out like `args`. A
            cotangent may be upcast and have a broadcast shape; it is summed, then rounded once.
        has_aux: `y` is a pair, whose second part carries no gradient and has none in `g`.
        reads_all: Every part of `y` is computed from all inputs, so `mapped_with` is not needed.
        selective: The rule skips gradients that are not needed, as `selective_vjp` describes. Both
            functions get `differentiated=`, which has a flag in the place of each array of `args`.
            Higher derivatives may differentiate other arguments, so `backward` also gets
            `prepared=`, which says whether `forward` had the same flags.
        cached: Whether the op is jitted. One whose options are new in each call should not be.
        unguarded: For a rule that the contract does not bind: `backward` as its author wrote it,
            from which the transforms find out whether it is linear.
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

        def call(fun: Callable[..., Any], inputs: _Inputs, *first: Any, **hints: Any) -> Any:
            args, selectors = structure.unflatten(_arrays(inputs))
            return fun(
                *_arrays(first), *args, **selectors, **options, **(hints if selective else {})
            )

        def as_flags(argnums: Argnums) -> Any:
            return structure.unflatten([i in argnums for i in range(structure.num_leaves)])[0]

        def value(inputs: _Inputs, argnums: Argnums) -> tuple[Any, Any]:
            y, residuals = call(forward, inputs, differentiated=as_flags(argnums))
            if reads_all or (not transposes and sum(x is not None for x in inputs) == 1):
                return y, residuals
            if has_aux:
                return (mapped_with(inputs, y[0]), y[1]), residuals
            return mapped_with(inputs, y), residuals

        def cotangents(
            g: Any, residuals: Any, inputs: _Inputs, argnums: Argnums, prepared: bool = True
        ) -> tuple[Array | None, ...]:
            # The cotangents of constant inputs are dropped here, so that a NaN in one of them does
            # not alarm `jax_debug_nans`.
            def asked_for() -> list[Array | None]:
                hints = {"differentiated": as_flags(argnums), "prepared": prepared}
                raw = call(backward, inputs, g[0] if has_aux else g, residuals, **hints)
                raw = structure.flatten_up_to((tuple(raw), no_gradients))
                return [x if i in argnums else None for i, x in enumerate(raw)]

            return tuple(map(_fit, _as_one_step(asked_for), _arrays(inputs)))

        def linear(in_forward_mode: bool, g: Any, residuals: Any, inputs: _Inputs) -> bool:
            return not transposes or call(
                functools.partial(transposes, in_forward_mode), inputs, g, residuals
            )

        inputs = list(vary_together(inputs))
        note, types = OWN_RULE, jax.tree.map(jax.typeof, inputs)

        def users_backward(rule: Backward) -> tuple[Any, int]:
            y, residuals = jax.eval_shape(lambda inputs: value(inputs, ()), types)
            trace = jax.make_jaxpr(lambda g, residuals, inputs: call(rule, inputs, g, residuals))
            return trace(y, residuals, types), len(jax.tree.leaves(y))

        if unguarded:
            note = UserRule("jaxops.user_rule")
            note.backward = functools.partial(users_backward, unguarded)
        y = _custom_derivatives(value, cotangents, selective, note, linear)(*inputs)
        return (y[0], lax.stop_gradient(y[1])) if has_aux else y

    return compiled(op) if cached else op


def _custom_derivatives(
    value: Forward, cotangents: Backward, selective: bool, note: Note, linear: Callable[..., bool]
) -> Callable[..., Any]:
    """A `custom_vjp` whose forward pass is a `custom_jvp`, the transpose of the same rule."""
    in_forward_mode = _forward_mode.value

    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def follow_rule(forward_argnums: Argnums, y: Any, residuals: Any, inputs: _Inputs) -> Any:
        marked(note)
        return y

    @functools.partial(follow_rule.defjvp, symbolic_zeros=True)
    def _(forward_argnums: Argnums, primals: Any, tangents: Any) -> tuple[Any, Any]:
        (y, residuals, inputs), (dy, _, dinputs) = primals, tangents
        result = keep_rules_in_jvp(lambda: follow_rule(forward_argnums, *primals))
        if not linear(in_forward_mode, y, residuals, inputs):
            return result, dy
        # Use only the tangents of differentiated inputs. The partial derivative by a constant input
        # may be infinite, and would give NaN with that input's zero tangent.
        argnums = [i for i, t in enumerate(dinputs) if not isinstance(t, SymbolicZero | None)]
        argnums = [i for i in argnums if is_float(inputs[i])]

        def pull_back(g: Any) -> list[Array]:
            found = cotangents(
                g, residuals, inputs, tuple(argnums), tuple(argnums) == forward_argnums
            )
            return [jnp.zeros_like(inputs[i]) if found[i] is None else found[i] for i in argnums]

        dy = jax.vjp(pull_back, jax.tree.map(jnp.ones_like, y))[1]([dinputs[i] for i in argnums])[0]
        return result, dy

    def followed(inputs: _Inputs, argnums: Argnums) -> tuple[Any, Any]:
        y, residuals = value(inputs, argnums)
        return follow_rule(argnums, y, residuals, inputs), residuals

    def primal(*inputs: Any) -> Any:
        return jax.tree.map(functools.partial(marked, note), value(inputs, ())[0])

    if in_forward_mode:
        return lambda *inputs: keep_rules(lambda: followed(inputs, ())[0])
    return (selective_vjp if selective else plain_vjp)(primal, value, followed, cotangents)


def mapped_with(inputs: Sequence[Array | None], y: Any) -> Any:
    """The same outputs, each of which `vmap` maps as soon as it maps one of the inputs.

    An output that ignores the mapped input would have no batch axis. Its cotangent would be the sum
    over the batch, and the backward rule would count that sum again for every batch element. So
    each output is made to depend on an empty slice of each input, which the compiler removes.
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
def chain(g: Array, partial: Array) -> Array:
    """`g * partial`, where a zero cotangent gives 0 even if that derivative is not finite."""
    return jnp.where(g == 0, 0, g * partial)


@chain.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # The derivative of the `where` above would make every Hessian vanish at an optimum.
    (g, partial), (dg, dpartial) = primals, tangents
    guarded = jnp.where((g == 0) & ~jnp.isfinite(partial), 0, partial)
    return keep_rules_in_jvp(lambda: chain(g, partial)), dg * guarded + g * dpartial
