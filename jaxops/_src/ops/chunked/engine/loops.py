"""Loops over chunks of tokens and of classes.

The last chunk of an axis overlaps the one before, because padding would copy the operands. It runs
first, so that the other chunk writes over the results that they share.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxops._src.core.arrays import false_like, is_static
from jaxops._src.core.lanes import max_over_lanes
from jaxops._src.numerics import platform
from jaxops._src.ops.chunked.engine.operands import Columns, Operands, Params, Rows
from jaxops._src.ops.chunked.engine.plan import Size

T = TypeVar("T")


def zeros(shapes: T, template: Array) -> T:
    """A tree of zeros that lie on the template's mesh, and vary across devices as it does."""
    zero = platform.unshared(false_like(template).astype(jnp.float32))
    return jax.tree.map(lambda x: lax.broadcast(zero.astype(x.dtype), x.shape), shapes)


class Window(NamedTuple):
    """One chunk of an axis."""

    axis: int
    size: int
    start: Array | int = 0
    first: Array | None = None
    """The first index that no other chunk has, if chunks overlap."""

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
        """A mask of this chunk's entries, without those that another chunk has too."""
        if self.first is None:
            return mask
        own = self.start + jnp.arange(self.size, dtype=jnp.int32) >= self.first
        own = own[:, None] if self.axis == 0 else own
        return own if mask is None else own & mask


def _loop(
    step: Callable[[T, Window], T], carry: T, axis: int, length: int, tile: Size, runs: Any = None
) -> T:
    """Calls `step(carry, window)` for each chunk, or for those whose flag in `runs` is set."""
    size, unrolled = tile[axis], tile.unrolled and (axis == 1 or tile.classes is None)
    steps, overlap = (length - 1) // size + 1, not is_static(length) or length % size != 0

    @jax.checkpoint  # or second derivatives would keep every logit
    def body(state: tuple[Array, T], index: Array) -> tuple[tuple[Array, T], None]:
        done, carry = state  # XLA:GPU sees through a counter, and slices without a kernel
        first = size * (jnp.int32(steps - 1) - done if overlap else done)
        start = jnp.minimum(first, length - size) if overlap else first
        start = platform.waiting_for(carry, start) if unrolled else start
        window = Window(-axis, size, start, first if overlap else None)
        if runs is None:
            carry = step(carry, window)
        else:
            carry = lax.cond(runs[index], lambda c: step(c, window), lambda c: c, carry)
        return (done + 1, carry), None

    start = jnp.zeros((), jnp.int32), carry
    return lax.scan(body, start, jnp.arange(steps), reverse=overlap, unroll=unrolled)[0][1]


def over_classes(
    step: Callable[[T, Columns, Window], T], carry: T, columns: Columns, size: Size
) -> T:
    """Calls `step(carry, columns, window)` for each chunk of classes."""

    def at(carry: T, window: Window) -> T:
        # A branch would copy a tied table that it takes whole, so an unrolled loop cuts it first.
        cut = window.take(columns) if size.unrolled else None

        def run(carry: T) -> T:
            part = cut or window.take(columns)
            return step(carry, part._replace(own=window.own(part.own)), window)

        return platform.in_a_branch(run, carry, window.start) if size.in_branches else run(carry)

    return _loop(at, carry, 1, columns.classes.size, size)


def merged_over_classes(
    summarize: Callable[[Columns], T], merge: Callable[[T, T], T], columns: Columns, size: Size
) -> T:
    """Sums up each chunk of classes, and merges what they give."""
    summarize = jax.jit(summarize, inline=True)  # so that it is traced once

    def add(state: tuple[Array, T], part: Columns, _: Window) -> tuple[Array, T]:
        (begun, so_far), found = state, summarize(part)
        both = merge(so_far, found)
        return jnp.ones((), bool), jax.tree.map(lambda a, b: lax.select(begun, a, b), both, found)

    shapes = jax.eval_shape(lambda: summarize(Window(-1, size.classes).take(columns)))
    return over_classes(add, (jnp.zeros((), bool), zeros(shapes, columns.kernel)), columns, size)[1]


class TokenChunks:
    """Chunks of tokens. With `skips`, the selected ones go first, and the rest is left out.

    A step gets a chunk of the rows, and one of `extra`, a tree with a row for each token.
    """

    def __init__(self, rows: Rows, extra: Any = None, *, skips: bool) -> None:
        self.arrays = rows, extra
        """Those of all tokens, in the order of the chunks."""
        self.selected: Array | None = None
        """How many tokens are selected, if the others may be skipped."""
        self._hidden, self._length = rows.hidden, rows.hidden.shape[0]
        self._places: Array | None = None
        if skips and rows.where is not None:
            order = jnp.argsort(~rows.where[:, 0], stable=True)
            self.arrays = jax.tree.map(lambda x: x[order], self.arrays)
            self._places = order.argsort()
            self.selected = max_over_lanes(rows.where.sum(dtype=jnp.int32))

    def restore(self, results: T) -> T:
        """Results for each token, in the order that the tokens came in."""
        return results if self._places is None else jax.tree.map(lambda x: x[self._places], results)

    def _loop(self, step: Callable[[T, Window], T], carry: T, size: Size) -> T:
        if self.selected is None:
            return _loop(step, carry, 0, self._length, size)
        runs = jnp.arange(0, self._length, size.tokens, jnp.int32) < self.selected
        return _loop(step, carry, 0, self._length, size, runs)

    def _shapes(self, step: Callable[[Rows, Any], T], size: Size) -> T:
        return jax.eval_shape(lambda: step(*Window(0, size.tokens).take(self.arrays)))

    def _blank(self, shapes: T) -> T:
        """Room for each token's results. It costs no pass unless chunks may be skipped."""
        shapes = jax.tree.map(lambda x: x.update(shape=(self._length, *x.shape[1:])), shapes)
        # An empty array would not be split as the lanes of a `vmap` over an explicit axis are.
        if self.selected is not None or jax.typeof(self._hidden).sharding.mesh.explicit_axes:
            return zeros(shapes, self._hidden)
        never = false_like(self._hidden)  # which gives them its mesh and its lanes
        # Left in sight, JAX 0.10 maps them under every `vmap`, such as that of `jax.hessian`.
        empty = sequential_vmap(lambda: jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), shapes))
        return jax.tree.map(lambda x: lax.select(never, x, x), empty())

    def map(
        self, step: Callable[[Rows, Any], T], size: Size, redo: tuple[T, Array] | None = None
    ) -> T:
        """The results of a step for each token, or zeros in a chunk that is skipped.

        With `redo=(results, flags)`, only the chunks that have a flagged token are run again.
        """
        if size.tokens is None:
            if redo is None:
                return step(*self.arrays)
            failed = max_over_lanes(redo[1].any())
            return platform.repaired_if(failed, redo[0], lambda: step(*self.arrays))
        step = jax.jit(step, inline=True)  # so that it is traced once

        def write(results: T, window: Window) -> T:
            return window.put(results, step(*window.take(self.arrays)))

        if redo is None:
            return self._loop(write, self._blank(self._shapes(step, size)), size)
        flags = jnp.pad(redo[1][:, 0], (0, -self._length % size.tokens))
        runs = flags.reshape(-1, size.tokens).any(1)
        return _loop(write, redo[0], 0, self._length, size, max_over_lanes(runs))

    def add_up(
        self,
        step: Callable[[Rows, Any], tuple[Operands[Params], T]],
        size: Size,
        onto: Rows | None = None,
    ) -> tuple[Operands[Params], T]:
        """Runs a step that gives gradients, and other results for each token.

        Those of the rows are put in their places, or added to `onto`. The others are summed.
        """
        if size.tokens is None:
            found, results = step(*self.arrays)
            drows = found.rows if onto is None else jax.tree.map(jnp.add, onto, found.rows)
            return found._replace(rows=drows), results
        step = jax.jit(step, inline=True)

        def add_chunk(carry: Any, window: Window) -> Any:
            (sums, by_token), (rows, extra) = carry, window.take(self.arrays)
            (drows, *found), results = step(rows._replace(where=window.own(rows.where)), extra)
            if onto is not None:
                drows = jax.tree.map(jnp.add, window.take(by_token[0]), drows)
            return jax.tree.map(jnp.add, sums, found), window.put(by_token, (drows, results))

        (drows, *sums), results = self._shapes(step, size)
        by_token = self._blank((drows, results)) if onto is None else (onto, results)
        sums, (drows, results) = self._loop(add_chunk, (zeros(sums, self._hidden), by_token), size)
        return Operands(drows, *sums), results
