"""Loops over chunks of tokens and of classes.

The last chunk of an axis overlaps the one before, because padding would copy the operands. It runs
first, so that the other chunk writes over the results that they share.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxops._src.core.arrays import false_like, is_static
from jaxops._src.core.lanes import max_over_lanes
from jaxops._src.numerics import platform
from jaxops._src.ops.chunked.engine.tile import Columns, Extra, Rows

T = TypeVar("T")
Sums = TypeVar("Sums")


def zeros(shapes: T, model: Array) -> T:
    """A tree of zeros that lie on the mesh of `model`, and vary across devices as it does."""
    zero = platform.unshared(false_like(model).astype(jnp.float32))
    return jax.tree.map(lambda x: lax.broadcast(zero.astype(x.dtype), x.shape), shapes)


class Window(NamedTuple):
    """One chunk of an axis."""

    axis: int
    size: int
    start: Array | int
    first: Array | None = None
    """The first index that no other chunk has, if chunks overlap."""

    def take(self, tree: T) -> T:
        """This chunk of each array."""
        return jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, self.start, self.size, self.axis), tree
        )

    def put(self, wholes: T, parts: T) -> T:
        """The arrays, with the parts in this chunk's place."""

        def put(whole: Array, part: Array) -> Array:
            part = part.astype(whole.dtype)
            return lax.dynamic_update_slice_in_dim(whole, part, self.start, self.axis)

        return jax.tree.map(put, wholes, parts)

    def own(self, mask: Array | None) -> Array | None:
        """A mask of this chunk's entries, without those that another chunk has too."""
        if self.first is None:
            return mask
        own = self.start + jnp.arange(self.size, dtype=jnp.int32) >= self.first
        own = own[:, None] if self.axis == 0 else own
        return own if mask is None else own & mask


class _Axis(NamedTuple):
    axis: int
    length: int
    size: int
    unrolled: bool

    @property
    def steps(self) -> int:
        return (self.length - 1) // self.size + 1

    def loop(self, step: Callable[[T, Window], T], carry: T, runs: Array | None = None) -> T:
        """Calls `step(carry, window)` for each chunk, or for those whose flag in `runs` is set."""
        overlap = not is_static(self.length) or self.length % self.size != 0

        @jax.checkpoint  # or second derivatives would keep every logit
        def body(state: tuple[Array, T], index: Array) -> tuple[tuple[Array, T], None]:
            done, carry = state  # XLA:GPU sees through a counter, and slices without a kernel
            flag = None if runs is None else runs[index]
            first = self.size * (jnp.int32(self.steps - 1) - done if overlap else done)
            start = jnp.minimum(first, self.length - self.size) if overlap else first
            start = platform.after(start, carry) if self.unrolled else start

            def run(carry: T) -> T:
                return step(carry, Window(self.axis, self.size, start, first if overlap else None))

            carry = run(carry) if flag is None else lax.cond(flag, run, lambda c: c, carry)
            return (done + 1, carry), None

        done, indices = jnp.zeros((), jnp.int32), jnp.arange(self.steps)
        (_, carry), _ = lax.scan(body, (done, carry), indices, None, overlap, self.unrolled)
        return carry


def over_classes(
    step: Callable[[T, Columns, Window], T], carry: T, columns: Columns, size: int, unrolled: bool
) -> T:
    """Calls `step(carry, columns, window)` for each chunk of `size` classes."""
    length = columns.classes.size
    size = size if is_static(length) else jax.core.min_dim(size, length)

    def at(carry: T, window: Window) -> T:
        part = window.take(columns)
        part = part._replace(own=window.own(part.own))
        if unrolled:
            return platform.in_turn(lambda carry: step(carry, part, window), carry, window.start)
        return step(carry, part, window)

    return _Axis(-1, length, size, unrolled).loop(at, carry)


class TokenChunks(Generic[Extra]):
    """Chunks of `size` tokens. With `skips`, the selected go first, and the rest is left out."""

    def __init__(self, rows: Rows[Extra], size: int | None, *, skips: bool, unrolled: bool) -> None:
        self.rows = rows
        """All tokens, in the order of the chunks."""
        self.live: Array | None = None
        """How many of them are selected, if some may be skipped."""
        self._places: Array | None = None
        self._axis = None if size is None else _Axis(0, rows.hidden.shape[0], size, unrolled)
        if skips and size is not None and rows.where is not None:
            order = jnp.argsort(~rows.where[:, 0], stable=True)
            self.rows, self._places = jax.tree.map(lambda x: x[order], rows), order.argsort()
            self.live = max_over_lanes(rows.where.sum(dtype=jnp.int32))

    def restore(self, results: T) -> T:
        """Results for each token, in the order that the tokens came in."""
        return results if self._places is None else jax.tree.map(lambda x: x[self._places], results)

    def _loop(self, axis: _Axis, step: Callable[[T, Window], T], carry: T) -> T:
        firsts = axis.size * jnp.arange(axis.steps, dtype=jnp.int32)
        return axis.loop(step, carry, None if self.live is None else firsts < self.live)

    def _shapes(self, axis: _Axis, step: Callable[[Rows[Extra]], T]) -> T:
        return jax.eval_shape(lambda: step(Window(0, axis.size, 0).take(self.rows)))

    def _blank(self, shapes: T) -> T:
        """Room for each token's results. It costs no pass unless chunks may be skipped."""
        hidden = self.rows.hidden
        shapes = jax.tree.map(lambda x: x.update(shape=(hidden.shape[0], *x.shape[1:])), shapes)
        # An empty array would not be split as the lanes of a `vmap` over an explicit axis are.
        if self.live is not None or jax.typeof(hidden).sharding.mesh.explicit_axes:
            return zeros(shapes, hidden)
        never = false_like(hidden)  # which gives them its mesh and its lanes
        # Left in sight, JAX 0.10 maps them under every `vmap`, such as that of `jax.hessian`.
        empty = sequential_vmap(lambda: jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), shapes))
        return jax.tree.map(lambda x: lax.select(never, x, x), empty())

    def _writer(self, step: Callable[[Rows[Extra]], T]) -> Callable[[T, Window], T]:
        return lambda results, window: window.put(results, step(window.take(self.rows)))

    def map(self, step: Callable[[Rows[Extra]], T]) -> T:
        """The results of `step(rows)` for each token, or zeros in a chunk that is skipped."""
        if self._axis is None:
            return step(self.rows)
        step = jax.jit(step, inline=True)  # so that it is traced once
        return self._loop(
            self._axis, self._writer(step), self._blank(self._shapes(self._axis, step))
        )

    def redo(self, step: Callable[[Rows[Extra]], T], results: T, flags: Array) -> T:
        """`results`, with those of `step(rows)` for each chunk in which a token's flag is set."""
        if self._axis is None:
            return platform.unless(max_over_lanes(flags.any()), results, lambda: step(self.rows))
        size = self._axis.size
        runs = jnp.pad(flags[:, 0], (0, -len(flags) % size)).reshape(-1, size).any(1)
        return self._axis.loop(self._writer(step), results, max_over_lanes(runs))

    def add_up(
        self, step: Callable[[Rows[Extra]], tuple[Sums, T]], onto: T | None = None
    ) -> tuple[Sums, T]:
        """Runs `step(rows) -> (sums, results for each token)`, and adds the latter to `onto`."""
        if self._axis is None:
            sums, results = step(self.rows)
            return sums, results if onto is None else jax.tree.map(jnp.add, onto, results)

        def add_chunk(carry: tuple[Sums, T], window: Window) -> tuple[Sums, T]:
            (so_far, all_results), rows = carry, window.take(self.rows)
            sums, results = step(rows._replace(where=window.own(rows.where)))
            if onto is not None:
                results = jax.tree.map(jnp.add, window.take(all_results), results)
            return jax.tree.map(jnp.add, so_far, sums), window.put(all_results, results)

        sums, results = self._shapes(self._axis, step)
        start = zeros(sums, self.rows.hidden), self._blank(results) if onto is None else onto
        return self._loop(self._axis, add_chunk, start)
