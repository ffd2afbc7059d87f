"""Loops over chunks of tokens and of classes.

The last chunk of an axis overlaps the one before, because padding would copy the operands. What
it shares is masked, and it runs first, so that the other chunk writes over those results.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import false_like, is_static, masked
from jaxops._src.core.lanes import max_over_lanes
from jaxops._src.ops.chunked.chunk import Chunk
from jaxops._src.ops.chunked.projection import Projection, project

T = TypeVar("T")


def zeros(shapes: T, model: Array, dtype: Any = None) -> T:
    """A tree of zeros that lie on the mesh of `model`, and vary across devices as it does.

    They are negative, or XLA:GPU would share them with a later mask, and write them out twice.
    """
    zero = false_like(model)
    return jax.tree.map(lambda x: lax.broadcast(-zero.astype(dtype or x.dtype), x.shape), shapes)


def _loop(
    step: Callable[[T, Array, Array], T], carry: T, length: Any, size: int, live: Array | None
) -> T:
    """Calls `step(carry, start, first of its own)` for each chunk that begins before `live`."""

    @jax.checkpoint  # or second derivatives would keep every logit
    def body(carry: T, first: Array) -> tuple[T, None]:
        def run(carry: T) -> T:
            return step(carry, jnp.minimum(first, length - size), first)

        return run(carry) if live is None else lax.cond(first < live, run, lambda c: c, carry), None

    firsts = size * jnp.arange((length - 1) // size + 1, dtype=jnp.int32)
    return lax.scan(body, carry, firsts, reverse=True)[0]


class Rows(NamedTuple):
    """What there is for each token, in arrays of shape `(..., n)`."""

    hidden: Array
    teacher_hidden: Array | None
    labels: Array
    where: Array | None
    extra: Any = None

    def of(self, p: Projection) -> Projection:
        """The projection of these tokens, with zeros for the masked ones."""
        return p._replace(hidden=self.hidden, teacher_hidden=self.teacher_hidden).masked(self.where)


class TokenChunks:
    """Chunks of `size` tokens. Selected tokens go to the front, and the rest is skipped."""

    def __init__(self, rows: Rows, size: int | None) -> None:
        self.rows, self.size, self.shape = rows, size, rows.hidden.shape[:-1]
        self.live = self.places = None
        if size is None:
            return
        self.rows = jax.tree.map(lambda x: x.reshape(math.prod(self.shape), x.shape[-1]), rows)
        if self.rows.where is not None:
            selected = self.rows.where[:, 0]
            order = jnp.argsort(~selected, stable=True)
            self.rows = jax.tree.map(lambda x: x[order], self.rows)
            self.live, self.places = max_over_lanes(selected.sum(dtype=jnp.int32)), order.argsort()

    def restore(self, results: T) -> T:
        """Results for each token, in the order and the shape that the tokens came in."""
        if self.places is not None:
            results = jax.tree.map(lambda x: x[self.places], results)
        return jax.tree.map(lambda x: x.reshape(*self.shape, x.shape[-1]), results)

    def loop(self, step: Callable[[Rows], tuple[Any, Any]], onto: Any = None) -> tuple[Any, Any]:
        """Runs `step(rows) -> (sums, results for each token)`, and adds the latter to `onto`."""
        size, all_rows = self.size, self.rows
        if size is None:
            sums, results = step(all_rows)
            return sums, results if onto is None else jax.tree.map(jnp.add, onto, results)
        length = len(all_rows.hidden)

        def take(tree: T, start: Any) -> T:
            return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), tree)

        def add_chunk(carry: Any, start: Array, first: Array) -> Any:
            rows = take(all_rows, start)
            if length % size:
                own = (start + jnp.arange(size, dtype=start.dtype) >= first)[:, None]
                rows = rows._replace(where=own if rows.where is None else own & rows.where)
            sums, results = step(rows)
            if onto is not None:
                results = jax.tree.map(jnp.add, take(carry[1], start), results)
            return jax.tree.map(jnp.add, carry[0], sums), jax.tree.map(
                lambda old, new: lax.dynamic_update_slice_in_dim(old, new, start, 0),
                carry[1],
                results,
            )

        sums, results = jax.eval_shape(lambda: step(take(all_rows, 0)))
        results = jax.tree.map(lambda x: x.update(shape=(length, x.shape[1])), results)
        sums, results = zeros((sums, results), all_rows.hidden)
        return _loop(add_chunk, (sums, results if onto is None else onto), length, size, self.live)


class Columns(NamedTuple):
    """A chunk of classes: the same `size` of them from each of `blocks` blocks of the kernel.

    With a block for each device, a chunk moves nothing if the compiler splits the kernel.
    """

    blocks: int
    length: Any
    """The classes in a block."""
    size: Any
    offset: Array | int = 0
    """The class of the kernel's first column."""
    start: Array | int = 0
    first: Array | int = 0
    """The first class, in each block, that no other chunk has."""

    @classmethod
    def of(cls, p: Projection, size: int | None, devices: int, offset: Any = 0) -> "Columns":
        """The first chunk of about `size` classes."""
        classes = p.kernel.shape[1]
        if size is None:
            return cls(1, classes, classes, offset)
        if not is_static(classes):
            return cls(1, classes, jax.core.min_dim(size, classes), offset)
        blocks = math.gcd(classes, devices)
        return cls(blocks, classes // blocks, -(-size // blocks), offset)

    def loop(self, step: Callable[[T, "Columns"], T], carry: T) -> T:
        """Runs `step(carry, columns)` for each chunk."""
        if self.size == self.length:
            return step(carry, self)

        def at(carry: T, start: Array, first: Array) -> T:
            return step(carry, self._replace(start=start, first=first))

        return _loop(at, carry, self.length, self.size, None)

    def _blocked(self, x: Array, size: Any) -> Array:
        return x.reshape(*x.shape[:-1], self.blocks, size)

    def take(self, p: Projection) -> Projection:
        """The projection onto these classes."""

        def part(x: Array) -> Array:
            x = lax.dynamic_slice_in_dim(self._blocked(x, self.length), self.start, self.size, -1)
            return lax.collapse(x, x.ndim - 2)

        names = ("kernel", "bias", "teacher_kernel")
        return p._replace(**{name: jax.tree.map(part, getattr(p, name)) for name in names})

    def put(self, whole: Array, part: Array) -> Array:
        """`whole`, with `part` in the place of these classes."""
        part = self._blocked(part.astype(whole.dtype), self.size)
        blocks = self._blocked(whole, self.length)
        return lax.dynamic_update_slice_in_dim(blocks, part, self.start, -1).reshape(whole.shape)

    def chunk(self, part: Projection, labels: Array) -> Chunk:
        """What a loss sees, given the projection from `take`."""
        column = jnp.arange(self.blocks * self.size, dtype=jnp.int32)
        within, logits = self.start + column % self.size, project(part)
        if not is_static(self.length) or self.length % self.size:
            logits = jax.tree.map(lambda x: masked(x, within >= self.first, -jnp.inf), logits)
        local = jnp.clip(labels, -1, jnp.iinfo(jnp.int32).max).astype(jnp.int32) - self.offset
        block, place = local // self.length, local % self.length
        own = (place >= self.first) & (place < self.start + self.size)
        own &= (block >= 0) & (block < self.blocks)
        positions = jnp.where(own, block * self.size + place - self.start, -1)
        classes = self.offset + column // self.size * self.length + within
        return Chunk(*logits, labels, positions, classes)
