"""Turns what a user's function closes over into arguments, so that a rule can differentiate it.

`jax.closure_convert` leaves traced integers and keys behind, and caches by the function's identity.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer, eval_jaxpr
from jax.extend.core import jaxpr_as_fun

from jaxops._src.core.dtypes import is_float, widen
from jaxops._src.core.sharding import gathered, shard_like, vary_as, vary_together, varying
from jaxops._src.programs.jaxprs import opened


class Converted(NamedTuple):
    """A function, traced for several calls."""

    programs: list[Callable[..., Any]]
    """For each call, `(closure, *args) -> results`."""
    closure: list[Array]
    """What the function closed over. None is split, floats are wide, and all vary alike."""
    communicates: bool
    """Whether one of them was the same on all devices of a `shard_map`, and is made so again."""


def _program(traced: Any, shapes: Any) -> Callable[..., Any]:
    flat, structure = jaxpr_as_fun(traced), jax.tree.structure(shapes)
    return lambda *args: jax.tree.unflatten(structure, flat(*jax.tree.leaves(args)))


def _as_it_was(new: Array, old: Array) -> Array:
    return shard_like(vary_as(new.astype(old.dtype), old), old)


def convert(fun: Callable[..., Any], calls: Sequence[Any], template: Array) -> Converted:
    """Traces `fun(*args)` for each call's arguments, which are made to vary as the template."""
    calls = jax.tree.map(lambda x: vary_together([x, template])[0], calls)
    traces = [jax.make_jaxpr(lambda *x: fun(*x), return_shape=True)(*args) for args in calls]
    # Under a `shard_map` a constant stays where it is, since an argument would have to vary.
    consts = (x for traced, _ in traces for x in opened(traced)[1])
    found = {
        id(x): jnp.asarray(x) for x in consts if isinstance(x, Tracer) or not varying(template)
    }
    widest, *closure = vary_together([template, *found.values()])
    assert widest is not None
    if varying(widest) != varying(template):
        return convert(fun, calls, widest)
    closure = jax.tree.map(lambda x: gathered(widen(x) if is_float(x) else x), closure)

    def program(traced: Any, shapes: Any, args: Any) -> Callable[..., Any]:
        jaxpr, consts = opened(traced)

        def with_closure(closure: list[Array], *args: Any) -> Any:
            pairs = zip(found.items(), closure, strict=True)
            given = {key: _as_it_was(new, old) for (key, old), new in pairs}
            return eval_jaxpr(jaxpr, [given.get(id(x), x) for x in consts], *jax.tree.leaves(args))

        return _program(jax.make_jaxpr(with_closure)(closure, *args), shapes)

    programs = [program(*traced, args) for traced, args in zip(traces, calls, strict=True)]
    communicates = any(varying(x) != varying(template) for x in found.values())
    return Converted(programs, closure, communicates)
