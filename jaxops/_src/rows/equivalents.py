"""Equations whose rows are those of another jaxpr with the same results."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry2x32_p

from jaxops._src.core.arrays import is_static
from jaxops._src.core.marks import FusedLoss, note_of
from jaxops._src.core.sharding import vary, varying
from jaxops._src.jaxprs import one_device
from jaxops._src.jaxprs.control_flow import has_own_rule, is_plain_call, subprograms
from jaxops._src.jaxprs.rewriting import ClosedJaxpr, array_type, evaluate, opened, rewrite, traced
from jaxops._src.rows.obstacles import Obstacle, Reason
from jaxops._src.rows.primitives import draws_other_noise


def _fused_loss(eqn: JaxprEqn) -> FusedLoss | None:
    eqns = opened(subprograms(eqn)[0].jaxpr)[0].eqns if is_plain_call(eqn) else ()
    return next((x for x in map(note_of, eqns) if isinstance(x, FusedLoss)), None)


def is_fused_loss(eqn: JaxprEqn) -> bool:
    """Whether an equation calls the engine of the fused losses, as it is or transformed."""
    return eqn.params.get("name") == FusedLoss.FUNCTION


def _without_loops(eqn: JaxprEqn, *operands: Array) -> Any:
    """A fused loss from all logits. The loops of the engine would hide that tokens stay apart."""
    note, shapes = _fused_loss(eqn), [array_type(v).shape for v in (*eqn.invars, *eqn.outvars)]
    if note is None or note.plain is None or note.shapes != shapes:
        raise Obstacle(Reason.UNKNOWN)
    return note.plain(*operands)


def _tile(eqn: JaxprEqn, x: Array) -> Array:
    pairs = zip(eqn.params["reps"], x.shape, strict=True)
    x = lax.broadcast_in_dim(x, [n for pair in pairs for n in pair], range(1, 2 * x.ndim, 2))
    return x.reshape(array_type(eqn.outvars[0]).shape)


def _transposing_reshape(eqn: JaxprEqn, x: Array) -> Array:
    return x.transpose(eqn.params["dimensions"]).reshape(eqn.params["new_sizes"])


def _high_half(x: Array, y: Array) -> Array:
    """The upper 32 bits of a product of two numbers of 32 bits."""
    a, b, c, d = x >> 16, x & 0xFFFF, y >> 16, y & 0xFFFF
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + ((b * c + (middle & 0xFFFF)) >> 16)


def _flat_indices(shape: Sequence[int], first: int) -> tuple[Array, Array]:
    """The upper and lower 32 bits of each entry's flat index, over the axes from the first on."""
    high = low = jnp.zeros(shape, np.uint32)
    for axis, length in list(enumerate(shape))[first:]:
        index = lax.broadcasted_iota(np.uint32, shape, axis)
        factor, size = jnp.asarray(length, np.uint32), math.prod(shape[first : axis + 1])
        before, low = low, low * factor + index
        if not is_static(size) or size > 2**32:
            high = high * factor + _high_half(before, factor) + (low < index)
    return high, low


def _random_bits(eqn: JaxprEqn, keys: Array) -> Array:
    """JAX's default generator hashes the key with the flat index of each entry."""
    if draws_other_noise(eqn) or not jax.config.jax_threefry_partitionable:
        raise Obstacle(Reason.NOISE)
    result, data = array_type(eqn.outvars[0]), jax.random.key_data(keys)
    halves = (lax.broadcast_in_dim(data[..., i], result.shape, range(keys.ndim)) for i in (0, 1))
    words = [*halves, *_flat_indices(result.shape, keys.ndim)]
    # On the CPU, JAX cannot compile a `vmap` of this primitive that maps only some of its operands.
    zeros = functools.reduce(operator.or_, words) & 0
    high, low = threefry2x32_p.bind(*(x | zeros for x in words))
    if result.dtype.itemsize == 8:
        return high.astype(result.dtype) << 32 | low.astype(result.dtype)
    return (high ^ low).astype(result.dtype)


def _all_iterations(eqn: JaxprEqn, *operands: Array) -> Any:
    """A `scan` without a carry, such as `lax.map`, as a `vmap`."""
    (body,) = subprograms(eqn)
    shared, scanned = operands[: body.rows.start], operands[body.rows.start :]

    def iteration(*own: Array) -> list[Array]:
        return rewrite(body.jaxpr, lambda eqn, xs: evaluate(eqn, *xs), [*shared, *own])

    return jax.vmap(iteration, axis_size=eqn.params["length"])(*scanned)


def _all_devices(eqn: JaxprEqn, *operands: Array) -> Any:
    """A `shard_map`, as a `vmap` over its devices."""

    def rule(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        return (
            evaluate(eqn, *operands) if has_own_rule(eqn) else one_device.step(eqn, operands, run)
        )

    def run(jaxpr: ClosedJaxpr, operands: list[Array]) -> list[Array]:
        return one_device.results(jaxpr, operands, rule, lambda x: x)

    return rule(eqn, list(operands))


def empty_results(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """For a slice without entries, a jaxpr that ignores the operand.

    Our ops take such slices to tie one array's batch axes to another. They need no row of it.
    """
    if eqn.primitive.name != "slice" or (aval := array_type(eqn.outvars[0])).size != 0:
        return None
    zeros = functools.partial(jnp.zeros, aval.shape, aval.dtype, out_sharding=aval.sharding)
    return traced(lambda _: vary(zeros(), varying(aval)), [eqn.invars[0].aval])


_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "jit": _without_loops,
    "random_bits": _random_bits,
    "reshape": _transposing_reshape,
    "scan": _all_iterations,
    "shard_map": _all_devices,
    "tile": _tile,
}


def equivalent(eqn: JaxprEqn) -> ClosedJaxpr:
    """The other jaxpr. `rules` says for which equations and rows it serves."""
    fun = functools.partial(_EQUIVALENTS[eqn.primitive.name], eqn)
    try:
        with eqn.ctx.manager:
            return traced(fun, [v.aval for v in eqn.invars])
    except (NotImplementedError, TypeError, ValueError) as error:  # as for a missing batching rule
        raise Obstacle(Reason.UNKNOWN) from error
