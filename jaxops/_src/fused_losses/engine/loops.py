"""Loops over chunks of tokens and of classes.

The last chunk of an axis overlaps the one before it, because padding would copy the operands. It
runs first, so that the chunk before it overwrites the results in the overlap.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxops._src.core.arrays import false_like, is_static
from jaxops._src.core.batching import max_over_batch
from jaxops._src.fused_losses.engine.operands import ClassArrays, Operands, Params, TokenArrays
from jaxops._src.fused_losses.engine.plan import TileSize
from jaxops._src.numerics import platform

T = TypeVar("T")


def zeros(shapes: T, template: Array) -> T:
    """A tree of zeros that lie on the template's mesh, and vary across devices as it does."""
    zero = platform.unshared(false_like(template).astype(jnp.float32))
    return jax.tree.map(lambda x: lax.broadcast(zero.astype(x.dtype), x.shape), shapes)


class ChunkWindow(NamedTuple):
    """One chunk of an axis."""

    axis: int
    size: int
    start: Array | int = 0
    first: Array | None = None
    """If chunks overlap, the first index that belongs to this chunk and not to the one before."""

    def take(self, tree: T) -> T:
        """This chunk of each array."""
        place = self.start, self.size, self.axis
        return jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, *place, allow_negative_indices=False), tree
        )

    def put(self, wholes: T, parts: T) -> T:
        """The arrays, with the parts in this chunk's place."""

        def put(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(
                whole, part.astype(whole.dtype), self.start, self.axis, allow_negative_indices=False
            )

        return jax.tree.map(put, wholes, parts)

    def own(self, mask: Array | None) -> Array | None:
        """Restricts a mask of this chunk's entries to those that belong to no other chunk."""
        if self.first is None:
            return mask
        own = self.start + jnp.arange(self.size, dtype=jnp.int32) >= self.first
        own = own[:, None] if self.axis == 0 else own
        return own if mask is None else own & mask


def _loop(
    step: Callable[[T, ChunkWindow], T],
    carry: T,
    axis: int,
    length: int,
    tile: TileSize,
    runs: Array | None = None,
) -> T:
    """Calls `step(carry, window)` for each chunk, or for those whose flag in `runs` is set."""
    size = tile.tokens if axis == 0 else tile.classes
    assert size is not None
    unrolled = tile.unrolled and (axis == 1 or tile.classes is None)
    steps, overlap = (length - 1) // size + 1, not is_static(length) or length % size != 0

    # Without the checkpoint, second derivatives would save every logit as a residual.
    @jax.checkpoint
    def body(state: tuple[Array, T], index: Array) -> tuple[tuple[Array, T], None]:
        # The position comes from a counter in the carry, not from `index`. XLA:GPU recognizes a
        # counter, and then slices the operands without launching a kernel.
        done, carry = state
        first = size * (jnp.int32(steps - 1) - done if overlap else done)
        start = jnp.minimum(first, length - size) if overlap else first
        start = platform.waiting_for(carry, start) if unrolled else start
        window = ChunkWindow(-axis, size, start, first if overlap else None)
        if runs is None:
            carry = step(carry, window)
        else:
            carry = lax.cond(runs[index], lambda c: step(c, window), lambda c: c, carry)
        return (done + 1, carry), None

    start = jnp.zeros((), jnp.int32), carry
    return lax.scan(body, start, jnp.arange(steps), reverse=overlap, unroll=unrolled)[0][1]


def over_classes(
    step: Callable[[T, ClassArrays, ChunkWindow], T], carry: T, columns: ClassArrays, size: TileSize
) -> T:
    """Calls `step(carry, columns, window)` for each chunk of classes."""

    def at(carry: T, window: ChunkWindow) -> T:
        # A `cond` would copy a tied embedding table that it takes whole. So an unrolled loop slices
        # the table before the `cond`.
        cut = window.take(columns) if size.unrolled else None

        def run(carry: T) -> T:
            part = cut or window.take(columns)
            return step(carry, part._replace(own=window.own(part.own)), window)

        return platform.in_a_branch(run, carry, window.start) if size.in_branches else run(carry)

    return _loop(at, carry, 1, columns.classes.size, size)


def merged_over_classes(
    summarize: Callable[[ClassArrays], T],
    merge: Callable[[T, T], T],
    columns: ClassArrays,
    size: TileSize,
) -> T:
    """Summarizes each chunk of classes, and merges the summaries."""
    summarize = jax.jit(summarize, inline=True)  # so that it is traced once

    def add(state: tuple[Array, T], part: ClassArrays, _: ChunkWindow) -> tuple[Array, T]:
        (begun, so_far), found = state, summarize(part)
        both = merge(so_far, found)
        return jnp.ones((), bool), jax.tree.map(lambda a, b: lax.select(begun, a, b), both, found)

    assert size.classes is not None
    first = ChunkWindow(-1, size.classes)
    shapes = jax.eval_shape(lambda: summarize(first.take(columns)))
    return over_classes(add, (jnp.zeros((), bool), zeros(shapes, columns.kernel)), columns, size)[1]


class TokenChunks:
    """Loops over tokens. With `skips`, selected tokens go first, and masked chunks are skipped.

    A `step` gets one chunk of `rows` and one of `extra`, a pytree with a row for each token.
    """

    def __init__(self, rows: TokenArrays, extra: Any = None, *, skips: bool) -> None:
        self.arrays = rows, extra
        """`rows` and `extra` for all tokens, in the order of the chunks."""
        self.selected: Array | None = None
        """How many tokens are selected, if the others may be skipped."""
        self._hidden, self._length = rows.hidden, rows.hidden.shape[0]
        self._places: Array | None = None
        if skips and rows.where is not None:
            order = jnp.argsort(~rows.where[:, 0], stable=True)
            self.arrays = jax.tree.map(lambda x: x[order], self.arrays)
            self._places = order.argsort()
            self.selected = max_over_batch(rows.where.sum(dtype=jnp.int32))

    def restore(self, results: T) -> T:
        """Puts results for each token back into the order in which the tokens came."""
        return results if self._places is None else jax.tree.map(lambda x: x[self._places], results)

    def _loop(self, step: Callable[[T, ChunkWindow], T], carry: T, size: TileSize) -> T:
        if self.selected is None:
            return _loop(step, carry, 0, self._length, size)
        runs = jnp.arange(0, self._length, size.tokens, jnp.int32) < self.selected
        return _loop(step, carry, 0, self._length, size, runs)

    def _shapes(self, step: Callable[[TokenArrays, Any], T], size: TileSize) -> T:
        assert size.tokens is not None
        first = ChunkWindow(0, size.tokens)
        return jax.eval_shape(lambda: step(*first.take(self.arrays)))

    def _blank(self, shapes: T) -> T:
        """Buffers for each token's results. They are uninitialized unless chunks may be skipped."""
        shapes = jax.tree.map(lambda x: x.update(shape=(self._length, *x.shape[1:])), shapes)
        # `lax.empty` would not be sharded along the batch axis of a `vmap` over an explicit mesh
        # axis, so such a mesh gets zeros too.
        if self.selected is not None or jax.typeof(self._hidden).sharding.mesh.explicit_axes:
            return zeros(shapes, self._hidden)
        # Selecting by this flag gives the buffers the mesh and the batch axes of `hidden`.
        never = false_like(self._hidden)
        # Without `sequential_vmap`, JAX 0.10 would batch the buffers under every `vmap`, such as
        # that of `jax.hessian`.
        empty = sequential_vmap(lambda: jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), shapes))
        return jax.tree.map(lambda x: lax.select(never, x, x), empty())

    def map(
        self,
        step: Callable[[TokenArrays, Any], T],
        size: TileSize,
        redo: tuple[T, Array] | None = None,
    ) -> T:
        """The results of a step for each token, or zeros in a chunk that is skipped.

        With `redo=(results, flags)`, only the chunks that have a flagged token are run again.
        """
        if size.tokens is None:
            if redo is None:
                return step(*self.arrays)
            failed = max_over_batch(redo[1].any())
            return platform.repaired_if(failed, redo[0], lambda: step(*self.arrays))
        step = jax.jit(step, inline=True)  # so that it is traced once

        def write(results: T, window: ChunkWindow) -> T:
            return window.put(results, step(*window.take(self.arrays)))

        if redo is None:
            return self._loop(write, self._blank(self._shapes(step, size)), size)
        flags = jnp.pad(redo[1][:, 0], (0, -self._length % size.tokens))
        runs = flags.reshape(-1, size.tokens).any(1)
        return _loop(write, redo[0], 0, self._length, size, max_over_batch(runs))

    def add_up(
        self,
        step: Callable[[TokenArrays, Any], tuple[Operands[Params], T]],
        size: TileSize,
        onto: TokenArrays | None = None,
    ) -> tuple[Operands[Params], T]:
        """Runs a step that gives gradients, and other results for each token.

        The gradients of the tokens' arrays are written to their rows, or added to `onto`. Those of
        the classes' arrays and of the params are summed over the chunks.
        """
        if size.tokens is None:
            found, results = step(*self.arrays)
            drows = found.rows if onto is None else jax.tree.map(jnp.add, onto, found.rows)
            return found._replace(rows=drows), results
        step = jax.jit(step, inline=True)

        def add_chunk(carry: Any, window: ChunkWindow) -> Any:
            (sums, by_token), (rows, extra) = carry, window.take(self.arrays)
            (drows, *found), results = step(rows._replace(where=window.own(rows.where)), extra)
            if onto is not None:
                drows = jax.tree.map(jnp.add, window.take(by_token[0]), drows)
            return jax.tree.map(jnp.add, sums, found), window.put(by_token, (drows, results))

        (drows, *sums), results = self._shapes(step, size)
        by_token = self._blank((drows, results)) if onto is None else (onto, results)
        sums, (drows, results) = self._loop(add_chunk, (zeros(sums, self._hidden), by_token), size)
        return Operands(drows, *sums), results
