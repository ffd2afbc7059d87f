"""Runs a region in a loop, whose backward pass computes each chunk again."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.chunk.large import FAR_SMALLER, bytes_of, count_parts, count_unknown_parts
from jaxops._src.chunk.regions import Region
from jaxops._src.core.dtypes import is_float, widen
from jaxops._src.core.selective import with_derivatives_of
from jaxops._src.core.sharding import on_automatic_axes, vary, varying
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


def _is_added_up(part: Part, region: Region) -> bool:
    """Whether the chunks of a result are added into one array, which costs a pass over it.

    A `scan` could stack them instead. But under `jacrev` it would transpose a whole batch of their
    cotangents, which XLA:CPU does in a copy.
    """
    is_small = FAR_SMALLER * part.variable.size <= region.largest
    return is_small and jnp.issubdtype(part.variable.aval.dtype, jnp.floating)


def _zeros(part: Part, rows: tuple[int, ...]) -> Array:
    """Without the part's axes of length 1, for which JAX 0.10 would copy it to another layout."""
    aval, shape = part.variable.aval, (n for n in part.shape if n != 1)
    return vary(jnp.full((*rows, *shape), -0.0, aval.dtype), varying(aval))  # 0 + -0 would be 0


def _added(whole: Array, chunk: Array, start: Array) -> Array:
    numbers = lax.ScatterDimensionNumbers(tuple(range(whole.ndim)), (), (0,))
    return lax.scatter_add(
        whole,
        start[None],
        chunk.reshape(len(chunk), *whole.shape[1:]),
        numbers,
        indices_are_sorted=True,
        unique_indices=True,
        mode="promise_in_bounds",
    )


def _wanted_chunks(region: Region, length: int, max_bytes: int) -> int:
    """For so many rows on each device."""
    shared, row_bytes = sum(map(bytes_of, region.shared)), max(1, region.row_bytes)
    # Each chunk adds to the gradients of the shared operands. Where that is cheap, take more.
    is_cheap = 8 * _FEWEST_CHUNKS * shared <= length * row_bytes
    # If an axis of the mesh does not split the rows after all, each device makes all its shares.
    rows = max_bytes // row_bytes // max(count_unknown_parts(x.variable) for x in region.large)
    fewest = max(_FEWEST_CHUNKS * (1 + is_cheap), math.ceil(length / max(1, rows)))
    # Rows that are left over would take a second copy of the loop's body, and of its inputs.
    return next((n for n in range(fewest, 2 * fewest) if length % n == 0), fewest)


def _devices(region: Region) -> _Devices:
    sharing = max(count_parts(x) * count_unknown_parts(x) for x, _ in region.large)
    return _Devices(math.gcd(region.count, sharing))


def rows_in_a_chunk(region: Region, max_bytes: int) -> int:
    """On each device."""
    length = region.count // _devices(region).number
    return math.ceil(length / _wanted_chunks(region, length, max_bytes))


def count_chunks(region: Region, max_bytes: int) -> int:
    """On each device. The last one may be shorter."""
    return math.ceil(region.count // _devices(region).number / rows_in_a_chunk(region, max_bytes))


def in_a_loop(region: Region, operands: Sequence[Array], max_bytes: int) -> list[Array]:
    """The results of a region."""
    inputs, wanted = region.program.inputs(region.wanted), region.wanted
    devices, size = _devices(region), rows_in_a_chunk(region, max_bytes)
    length = region.count // devices.number
    added = [x for x in region.stacked if _is_added_up(x, region)]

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

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(carries: list[Any], rows: Any) -> tuple[list[Any], list[Array]]:
            found = dict(zip(wanted, jax.vmap(devices.vmap(of_row))(*rows), strict=True))
            carries = [
                devices.vmap(each.add, (0, 1))(carry, [found[x] for x in each.parts])
                for each, carry in zip(region.reduced, carries, strict=True)
            ]
            return carries, [found[x] for x in region.stacked]

        def iteration(carry: Any, rows: Any) -> tuple[Any, list[Array]]:
            carries, found = step(carry[0], rows)
            own, start = dict(zip(region.stacked, found, strict=True)), rows[1].ravel()[0]
            sums = [_added(y, own.pop(x), start) for x, y in zip(added, carry[1], strict=True)]
            return (carries, sums), list(own.values())

        starts = [x.start() for x in region.reduced]
        starts = jax.tree.map(lambda x: lax.broadcast(x, devices.shape), starts)
        rows = [devices.rows(x, arrays[x.variable]) for x in by_row]
        places = lax.broadcasted_iota(jnp.int32, (length, *devices.shape), 0)
        zeros = [_zeros(x, places.shape) for x in added]
        (carries, sums), others = scan_in_chunks(
            iteration, (starts, zeros), (rows, places), length, size
        )
        found = [(sums if x in added else others).pop(0) for x in region.stacked]
        found = [
            y.reshape(*places.shape, *x.shape).swapaxes(0, len(devices.shape))
            for x, y in zip(region.stacked, found, strict=True)
        ]
        results = list(map(joined, region.stacked, found))
        for reduction, carry in zip(region.reduced, carries, strict=True):
            by_device = jax.tree.map(lambda x: x if devices.shape else x[None], carry)
            results.append(
                reduction.finish(by_device, [arrays[x.variable] for x in reduction.base])
            )
        return results

    return on_automatic_axes(run, [y.aval.sharding for y in region.results], operands)
