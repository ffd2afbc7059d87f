"""Runs a region in a loop, whose backward pass computes each chunk again."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.chunk.large import bytes_of, count_parts, count_unknown_parts
from jaxops._src.chunk.regions import Region
from jaxops._src.core.dtypes import is_float, widen
from jaxops._src.core.selective import with_derivatives_of
from jaxops._src.core.sharding import on_automatic_axes
from jaxops._src.rows.program import Part

_FEWEST_CHUNKS = 8  # a chunk holds several large arrays, and their cotangents


def joined(part: Part, rows: Array) -> Array:
    """The array that has these rows."""
    assert part.view is not None
    return part.view.joined(rows, part.variable.shape)


class _Devices(NamedTuple):
    """The devices that share the rows. A chunk takes an equal share from each.

    They lie along the second axis of the rows. A single device has none, since XLA makes slower
    kernels for an axis of length 1.
    """

    number: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.number,) if self.number > 1 else ()

    def vmap(self, fun: Callable[..., Any], in_axes: Any = 0) -> Callable[..., Any]:
        return jax.vmap(fun, in_axes) if self.shape else fun

    def rows(self, part: Part, x: Array) -> Array:
        assert part.view is not None
        return part.view.rows(x).reshape(*self.shape, -1, *part.shape).swapaxes(0, len(self.shape))


def scan_in_chunks(step: Any, carry: Any, rows: Any, length: int, size: int) -> tuple[Any, Any]:
    """As `lax.scan`, where a step takes `size` rows. A last step takes those that are left."""
    whole = length // size * size
    chunks = jax.tree.map(lambda x: x[:whole].reshape(whole // size, size, *x.shape[1:]), rows)
    carry, found = lax.scan(step, carry, chunks, length=whole // size)
    found = jax.tree.map(lambda y: y.reshape(whole, *y.shape[2:]), found)
    if whole == length:
        return carry, found
    carry, rest = step(carry, jax.tree.map(lambda x: x[whole:], rows))
    return carry, jax.tree.map(lambda *ys: jnp.concatenate(ys), found, rest)


def _count_chunks(region: Region, length: int, max_bytes: int) -> int:
    """For so many rows on each device."""
    inputs, row_bytes = region.program.inputs(region.wanted), max(1, region.row_bytes)
    shared = sum(bytes_of(x.variable) for x in inputs if x.view is None)
    # Each chunk adds to the gradients of the shared operands. Where that is cheap, take more.
    is_cheap = 8 * _FEWEST_CHUNKS * shared <= length * row_bytes
    # If an axis of the mesh does not split the rows after all, each device makes all its shares.
    rows = max_bytes // row_bytes // max(count_unknown_parts(x.variable) for x in region.large)
    fewest = max(_FEWEST_CHUNKS * (1 + is_cheap), math.ceil(length / max(1, rows)))
    # Rows that are left over would take a second copy of the loop's body.
    return next((n for n in range(fewest, fewest * 5 // 4 + 1) if length % n == 0), fewest)


def _devices(region: Region) -> _Devices:
    sharing = max(count_parts(x) * count_unknown_parts(x) for x, _ in region.large)
    return _Devices(math.gcd(region.count, sharing))


def rows_in_a_chunk(region: Region, max_bytes: int) -> int:
    """On each device."""
    length = region.count // _devices(region).number
    return math.ceil(length / _count_chunks(region, length, max_bytes))


def in_a_loop(region: Region, operands: Sequence[Array], max_bytes: int) -> list[Array]:
    """The results of a region."""
    inputs, wanted = region.program.inputs(region.wanted), region.wanted
    devices, size = _devices(region), rows_in_a_chunk(region, max_bytes)
    length = region.count // devices.number

    def run(operands: Sequence[Array]) -> list[Array]:
        arrays = dict(zip(region.operands, map(jnp.asarray, operands), strict=True))
        by_row = [x for x in inputs if x.view]
        shared = {x: arrays[x.variable] for x in inputs if not x.view}
        # The chunks' shares of a gradient are added up in float32 at least.
        upcast = {x: widen(a) for x, a in shared.items() if is_float(a) and a.dtype.itemsize < 4}
        shared |= {x: lax.stop_gradient(shared[x]) for x in upcast}

        def of_row(rows: Sequence[Array], _: Array) -> list[Array]:
            given = shared | {x: with_derivatives_of(upcast[x], shared[x]) for x in upcast}
            return region.program(wanted, given | dict(zip(by_row, rows, strict=True)))

        def step(carries: list[Any], rows: Any) -> tuple[list[Any], list[Array]]:
            found = dict(zip(wanted, jax.vmap(devices.vmap(of_row))(*rows), strict=True))
            carries = [
                devices.vmap(each.add, (0, 1))(carry, [found[x] for x in each.parts])
                for each, carry in zip(region.reduced, carries, strict=True)
            ]
            return carries, [found[x] for x in region.stacked]

        starts = [x.start() for x in region.reduced]
        starts = jax.tree.map(lambda x: lax.broadcast(x, devices.shape), starts)
        rows = [devices.rows(x, arrays[x.variable]) for x in by_row]
        places = jnp.zeros((length, *devices.shape))  # in case no input has rows
        each = jax.checkpoint(step, prevent_cse=False)
        carries, found = scan_in_chunks(each, starts, (rows, places), length, size)
        found = [y.swapaxes(0, len(devices.shape)) for y in found]
        results = list(map(joined, region.stacked, found))
        for reduction, carry in zip(region.reduced, carries, strict=True):
            by_device = jax.tree.map(lambda x: x if devices.shape else x[None], carry)
            results.append(
                reduction.finish(by_device, [arrays[x.variable] for x in reduction.base])
            )
        return results

    return on_automatic_axes(run, [y.aval.sharding for y in region.results], operands)
