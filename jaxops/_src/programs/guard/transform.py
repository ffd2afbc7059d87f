"""`guard` itself: it traces a function, and hands its arrays to the primitive."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.ref import AbstractRef

from jaxops._src.core import arguments as check
from jaxops._src.programs.control_flow import is_inlined, rebuild
from jaxops._src.programs.guard import plans
from jaxops._src.programs.guard.primitive import bind, with_derivative, without_derivative
from jaxops._src.programs.jaxprs import as_function, evaluate, hoisted, opened, rewrite

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_TRACED = object()


def _has_side_effects(eqn: Any) -> bool:
    """Whether a step must not run twice. To JAX, a collective has an effect too."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def _quiet_step(eqn: Any, operands: list[Any]) -> list[Any]:
    """Leaves out prints and checks, which have no results."""
    if not _has_side_effects(eqn):
        return evaluate(eqn, *operands)
    if not eqn.outvars:
        return []
    if eqn.primitive.name != "jit" and is_inlined(eqn):  # which would lose a custom rule
        return evaluate(eqn, *operands)
    return rebuild(eqn, lambda sub, _, inputs: rewrite(sub.jaxpr, _quiet_step, inputs), operands)


def _guarded_results(program: Any, inputs: list[Any]) -> list[Any]:
    """Runs the program in plain sight. Its derivative runs it again, without prints and checks."""
    quiet = program
    if _has_side_effects(program):
        quiet = jax.make_jaxpr(lambda *inputs: rewrite(program, _quiet_step, inputs))(*inputs)
    if _has_side_effects(quiet):
        return bind(plans.of_function(program), inputs)
    return with_derivative(as_function(quiet), inputs, without_derivative(program, inputs))


def enclose(fun: Callable[[], _Result]) -> _Result:
    """`fun()`, with guarded derivatives. It may close over anything, and return any pytree."""
    leaves: list[Any] = []
    structures: list[Any] = []

    def traced_results() -> list[Any]:
        found, structure = jax.tree.flatten(fun())
        structures.append(structure)
        leaves.extend(_TRACED if isinstance(x, jax.core.Tracer) else x for x in found)
        return [x for x in found if isinstance(x, jax.core.Tracer)]

    traced = jax.make_jaxpr(traced_results)()
    if any(isinstance(v.aval, AbstractRef) for v in opened(traced)[0].constvars):
        raise TypeError("guard: `fun` must not use a `jax.Ref`; pass and return arrays")
    results = iter(_guarded_results(*hoisted(traced)))
    return structures[0].unflatten(next(results) if x is _TRACED else x for x in leaves)


def _call(fun: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return enclose(lambda: fun(*args, **kwargs))


def _call_with_nnx(nnx: Any, *call: Any) -> Any:
    """NNX lets a traced function update only copies of its objects, so this writes those back."""

    def is_object(x: Any) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    leaves, structure = jax.tree.flatten(call, is_object)
    objects = {i: x for i, x in enumerate(leaves) if is_object(x)}
    if not objects:
        return _call(*call)

    def on_copies() -> tuple[Any, Any]:
        copies = nnx.clone(objects)
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(copies))}
        fun, args, kwargs = jax.tree.unflatten(
            structure, (dict(enumerate(leaves)) | copies).values()
        )
        result = fun(*args, **kwargs)
        changed = [
            (path, x)
            for path, x in nnx.to_flat_state(nnx.state(copies))
            if list(map(id, jax.tree.leaves(x))) != list(map(id, before.get(path, ())))
        ]
        return result, nnx.from_flat_state(changed)

    result, updates = enclose(on_copies)
    nnx.update(objects, updates)
    return result


def guard(fun: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`fun`, whose derivatives have no NaN where the right number is known, in any JAX code.

    An entry that is left out, by a `where`, an index, padding or a fixed zero factor, contributes
    nothing. A zero slope cancels the infinite slope of a later step, so a norm at zero gets the
    gradient 0. Any other zero times infinity has no known value, and stays NaN.

    The value stays the same, and so does a gradient that was finite. If the loss is not finite,
    nothing is cancelled.

    It covers matrix products and convolutions, and sees through `jit`, `vmap`, loops, branches,
    `checkpoint`, `shard_map` and custom rules. Further derivatives are guarded as well. Put it
    directly inside `grad`, around the whole loss: it guards nothing outside `fun`, and takes each
    zero that reaches it from there for an entry that is left out.

    Args:
        fun: A function that `jax.jit` could trace, and that uses no `jax.Ref`. Arguments and
            results that are no arrays stay as they are. It may close over arrays, and take Flax and
            Equinox models. What it updates in an NNX model among its arguments is updated for you.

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

    @functools.wraps(fun, updated=())
    def guarded(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        nnx = sys.modules.get("flax.nnx")  # whoever passes its objects has imported it
        return _call_with_nnx(nnx, fun, args, kwargs) if nnx else _call(fun, args, kwargs)

    return guarded


guard.__module__ = "jaxops"
