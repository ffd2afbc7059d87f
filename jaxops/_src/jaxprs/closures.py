"""Turns what a user's function closes over into arguments, so that a rule can differentiate it.

`jax.closure_convert` leaves traced integers and keys behind, and caches by the function's identity.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer, eval_jaxpr
from jax.extend.core import jaxpr_as_fun

from jaxops._src.core.dtypes import widen_if_float
from jaxops._src.core.sharding import gathered, shard_like, vary_as, vary_together, varying
from jaxops._src.jaxprs.rewriting import opened, traced


def _as_it_was(new: Array, old: Array) -> Array:
    return shard_like(vary_as(new.astype(old.dtype), old), old)


def convert(
    fun: Callable[[Array], Array], example: Array, template: Array
) -> tuple[Callable[[list[Array], Array], Array], list[Array]]:
    """`fun` as a function `(closure, x)` for arguments like the example, and its closure.

    No array of the closure is split over devices, and its floats are upcast to float32. Under a
    `shard_map` they all vary alike, and at least as the template does.
    """
    argument = vary_together([example, template])[0]
    jaxpr, consts = opened(traced(fun, [argument]))
    # Under a `shard_map` a constant stays where it is, since an argument would have to vary.
    found = {
        id(x): jnp.asarray(x) for x in consts if isinstance(x, Tracer) or not varying(template)
    }
    widest, *closure = vary_together([template, *found.values()])
    assert widest is not None
    if varying(widest) != varying(template):
        return convert(fun, example, widest)
    closure = jax.tree.map(lambda x: gathered(widen_if_float(x)), closure)

    def with_closure(closure: list[Array], x: Array) -> list[Array]:
        pairs = zip(found.items(), closure, strict=True)
        given = {key: _as_it_was(new, old) for (key, old), new in pairs}
        return eval_jaxpr(jaxpr, [given.get(id(c), c) for c in consts], x)

    flat = jaxpr_as_fun(traced(with_closure, [closure, argument]))
    return lambda closure, x: flat(*closure, x)[0], closure
