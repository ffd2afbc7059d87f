"""The loss behind `linear_loss` and the logits of `chunk`: JAX differentiates a row program."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arguments import Shape
from jaxops._src.core.dtypes import widen_if_float
from jaxops._src.core.rule import chain
from jaxops._src.core.sharding import gathered
from jaxops._src.fused_losses.engine.loss import ChunkLoss, LossResults, TileCotangents, Tiles
from jaxops._src.fused_losses.engine.operands import Operands
from jaxops._src.fused_losses.engine.tile import Tile, constant_outside, with_stand_ins
from jaxops._src.guard.interpreter import guarded
from jaxops._src.numerics import platform
from jaxops._src.rows.graph import Variable
from jaxops._src.rows.program import Part, constant_unless

T = TypeVar("T")
_Params = list[Array]
_Rows = tuple[Array, ...]


class Outcome(NamedTuple):
    """What the function gives for one token, or with a leading axis for several."""

    losses: Array
    aux: object


#: `(params, logits, per_token, selected) -> Outcome`, for one token. It closes over nothing traced.
TokenFunction = Callable[[_Params, Array, _Rows, Array | None], Outcome]


def upcast(arrays: Iterable[Array]) -> _Rows:
    """The floats among them in float32 at least."""
    return tuple(map(widen_if_float, arrays))


def _as_real(x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x


def as_part(x: Array, part: Part) -> Array:
    """Gives an operand of the engine the shape and the dtype that a row program takes."""
    dtype = part.variable.aval.dtype
    if jnp.issubdtype(dtype, jnp.complexfloating):
        x = x.reshape(*part.shape, 2)
        x = lax.complex(x[..., 0], x[..., 1])
    x = x.reshape(part.shape)
    return x if x.dtype == dtype else x.astype(dtype)


def as_rows(part: Part, x: Array, tokens: Shape) -> Array:
    """The rows of an array as the engine takes them: one flat and real row for each token."""
    assert part.view is not None
    rows = _as_real(part.view.rows(jnp.asarray(x)).reshape(*tokens, *part.shape))
    return rows.reshape(*tokens, math.prod(rows.shape[len(tokens) :]))


class Inputs(NamedTuple):
    """The inputs of a row program, sorted by how the engine passes them."""

    shared: list[Part]
    by_token: list[Part]
    literals: list[Part]
    """The scalars that are known, which the compiler should see."""

    @classmethod
    def of(cls, parts: Sequence[Part]) -> "Inputs":
        """Sorts them."""
        literals = [
            x
            for x in parts
            if x.variable.is_constant and x.variable.known is not None and not x.variable.shape
        ]
        shared = [x for x in parts if x.view is None and x not in literals]
        return cls(shared, [x for x in parts if x.view], literals)

    def operands(self, arrays: Mapping[Variable, Array], tokens: Shape) -> tuple[_Params, _Rows]:
        """The engine's `params` and `per_token`. The gradients of the former add up in float32."""
        params = (gathered(_as_real(jnp.asarray(x.variable.read(arrays)))) for x in self.shared)
        rows = (as_rows(x, x.variable.read(arrays), tokens) for x in self.by_token)
        return list(upcast(params)), tuple(rows)

    def of_token(self, params: _Params, rows: _Rows) -> dict[Part, Array]:
        """The inputs for one token, from its share of those operands."""
        pairs = zip([*self.shared, *self.by_token], [*params, *rows], strict=True)
        return {x: x.variable.known for x in self.literals} | {x: as_part(a, x) for x, a in pairs}


@dataclass(frozen=True)
class RowLoss(ChunkLoss[_Params, Outcome]):
    """Its params are the arrays that all tokens share."""

    fun: TokenFunction
    """For the tokens of a tile."""
    classes: int
    gradient_error: str | None
    """What to raise if the function is differentiated."""
    differentiated: tuple[tuple[bool, ...], bool, tuple[bool, ...]] = ((), False, ())
    """A flag for each array among the function's arguments."""

    @classmethod
    def of(
        cls,
        of_token: TokenFunction,
        classes: int,
        *,
        is_linear: bool = True,
        collective_axes: Collection[Hashable] = (),
        gradient_error: str | None = None,
    ) -> Self:
        """The loss of a function of one token.

        Args:
            of_token: The function.
            classes: The number of logits that it takes.
            is_linear: Whether its backward pass is linear in the cotangent.
            collective_axes: Those of its collectives, which mix the cotangents of the devices.
            gradient_error: Why it must not be differentiated.
        """
        manual = jax.sharding.get_abstract_mesh().manual_axes
        fun = platform.with_fenced_cumsums(jax.vmap(of_token, (None, 0, 0, 0)))
        return cls(
            jax.jit(fun, inline=True),  # so that it is traced once for each size of a tile
            classes,
            gradient_error,
            needs_all="classes",
            is_linear=is_linear,
            batch_axes=tuple((x, lax.axis_size(x)) for x in collective_axes if x not in manual),
            needs_true_cotangents=bool(collective_axes) or not is_linear,
        )

    def specialized(self, differentiated: Operands[Any], bfloat16_cotangent: bool) -> Self:
        """See `ChunkLoss`. JAX may be unable to differentiate the function by some arguments."""
        rows, columns, params = differentiated
        logits = bool(rows.hidden or columns.kernel or columns.bias)
        flags: Any = tuple(params), logits, tuple(rows.per_token)
        if self.gradient_error and any(jax.tree.leaves(flags)):
            raise ValueError(self.gradient_error)
        return replace(self, differentiated=flags, saves_derivatives=bfloat16_cotangent)

    def _vjp(self, params: _Params, tile: Tile) -> tuple[Array, Any, object]:
        """By the differentiated arguments. The others have `None` for their cotangents."""
        where = tile.rows.where
        rows = upcast(with_stand_ins(x, where) for x in tile.rows.per_token)
        args = tuple(params), tile.logits, rows
        selected = None if where is None or self.is_linear else where[:, 0]

        def run(differentiated: Any) -> tuple[Array, object]:
            params, x, rows = jax.tree.map(
                lambda x, new: x if new is None else new, args, differentiated
            )
            losses, aux = self.fun(list(params), x[:, : self.classes], rows, selected)
            return losses, aux

        differentiated = jax.tree.map(
            lambda x, flag: x if flag else None, args, self.differentiated
        )
        if where is not None:  # without a selected token, none can stand in for the others
            differentiated = jax.tree.map(partial(constant_unless, where.any()), differentiated)
        return jax.vjp(run, differentiated, has_aux=True)

    def summarize(self, tiles: Tiles, params: _Params) -> Outcome:
        """See `ChunkLoss`."""

        def of_tile(tile: Tile) -> Outcome:
            # These are the same equations as in `backward`, so that the compiler merges the two.
            losses, _, aux = self._vjp(params, tile)
            return jax.tree.map(lambda x: jnp.expand_dims(x, 1), Outcome(losses, aux))

        return tiles(of_tile, lambda whole, _: whole)

    def value(self, summary: Outcome, labels: Array, params: _Params) -> tuple[LossResults, object]:
        """See `ChunkLoss`."""
        return LossResults(summary.losses), summary.aux

    def backward(
        self, g: LossResults, summary: Outcome, tile: Tile, params: _Params
    ) -> TileCotangents[_Params]:
        """See `ChunkLoss`."""
        losses, pull_back, _ = self._vjp(params, tile)
        if self.needs_true_cotangents:
            by_params, dlogits, drows = guarded(lambda g: pull_back(g)[0], g.losses[:, 0])
        else:
            by_params, *derivatives = pull_back(jnp.ones_like(losses))[0]
            dlogits, drows = jax.tree.map(
                lambda d: chain(g.losses, d.astype(losses.dtype)), derivatives
            )
            if jax.tree.leaves(by_params):
                # These are sums over the tokens, so a zero cotangent must cancel a NaN on the way.
                by_params = guarded(lambda g: pull_back(g)[0][0], g.losses[:, 0])
        if tile.rows.where is not None:
            selects = partial(constant_outside, where=tile.rows.where.any())
            by_params, dlogits, drows = jax.tree.map(selects, (by_params, dlogits, drows))
        dlogits = jnp.zeros_like(tile.logits) if dlogits is None else dlogits
        return dlogits, list(by_params), drows
