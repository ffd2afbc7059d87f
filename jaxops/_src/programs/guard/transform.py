"""The cure for a zero cotangent that meets a slope which is not finite, in any JAX code."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jaxops._src.core import arguments as check
from jaxops._src.programs.guard.primitive import enclose

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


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
    """`fun`, in whose backward pass a zero cotangent, times or over anything, is zero.

    That cures the NaN gradients of entries that a `where`, a mask or an index leaves out, in any
    JAX code. The value stays the same, and so does a gradient that was finite. A NaN or inf that
    meets a cotangent other than zero stays too.

    It covers matrix products and convolutions, and sees through `jit`, `vmap`, loops, branches,
    `checkpoint`, `shard_map` and custom rules. Further derivatives are guarded as well. Put it
    directly inside `grad`, around the whole loss: it guards nothing outside `fun`.

    **Zero is a convention, and not always the limit.** The gradient of `sqrt(x)**2` at 0 becomes 0,
    although the slope from the right is 1.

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
    """
    check.function("guard", "fun", fun)

    @functools.wraps(fun, updated=())
    def guarded(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        nnx = sys.modules.get("flax.nnx")  # whoever passes its objects has imported it
        return _call_with_nnx(nnx, fun, args, kwargs) if nnx else _call(fun, args, kwargs)

    return guarded


guard.__module__ = "jaxops"
