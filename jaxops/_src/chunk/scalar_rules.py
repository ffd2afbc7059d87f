"""A custom rule that reduces a large array to one number, as `logsumexp` does over all axes.

Its result has no rows, so no region can keep its rule. But together with the equations that make
the array it is a scalar function of small arrays. That function is chunked as a jaxpr of its own,
and so is its gradient, which JAX derives from the rule. Higher derivatives take the plain function.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxops._src.chunk.inside_rules import Chunked, in_chunks
from jaxops._src.chunk.large import LargeArrays
from jaxops._src.chunk.producers import Producers, may_not_be_linear
from jaxops._src.core.dtypes import is_inexact, widen
from jaxops._src.core.marks import OWN_RULE
from jaxops._src.core.sharding import varying
from jaxops._src.jaxprs.control_flow import has_own_rule, is_plain_call, subprograms
from jaxops._src.jaxprs.rewriting import (
    as_written,
    evaluate,
    merged,
    picked,
    rewrite,
    traced,
)
from jaxops._src.rows.custom_rules import note_of_rule
from jaxops._src.rows.graph import Equation, Variable


def _on_any_platform(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
    """An equation of one of our ops, without its branches for the CPU, which would hide a sum."""
    if platforms := eqn.params.get("branches_platforms"):
        return rewrite(
            subprograms(eqn)[platforms.index(None)].jaxpr, _on_any_platform, operands[1:]
        )
    if is_plain_call(eqn) or eqn.primitive.name in ("custom_vjp_call", "remat2"):
        return rewrite(subprograms(eqn)[0].jaxpr, _on_any_platform, operands)
    return evaluate(eqn, *operands)


@dataclass(eq=False)
class ScalarRule:
    """The call of the rule, after the equations that make its large operands."""

    call: Equation
    producers: Producers

    @property
    def operands(self) -> list[Variable]:
        """The small arrays that it reads."""
        own = (x for x in self.call.operands if x not in self.producers.results)
        return list(dict.fromkeys([*self.producers.operands, *own]))

    @property
    def results(self) -> list[Variable]:
        """The one number."""
        return self.call.results

    @classmethod
    def of(cls, call: Equation, large: LargeArrays) -> "ScalarRule | None":
        """For an equation that reads a large array, if it is such a call."""
        is_scalar = has_own_rule(call.eqn) and [y.size for y in call.results] == [1]
        # The gradient is formed first and scaled afterwards, which needs a linear rule.
        if not is_scalar or call.eqn.effects or may_not_be_linear(call):
            return None
        if (producers := Producers.of(call, large)) is None:
            return None
        found, result = cls(call, producers), call.results[0].aval
        floats = [x for x in found.operands if is_inexact(x.aval)]
        is_real = all(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in (*call.results, *floats))
        # JAX would sum a gradient over the devices that share its operand.
        is_local = all(x.is_constant or varying(x.aval) == varying(result) for x in floats)
        return found if is_real and is_local else None

    def _given(self, *operands: Array) -> list[Array]:
        """The operands of the call."""
        arrays = dict(zip(self.operands, operands, strict=True))
        arrays |= self.producers([arrays[x] for x in self.producers.operands])
        return [arrays[x] for x in self.call.operands]

    def _value_and_gradients(self, places: Sequence[int], *operands: Array) -> list[Array]:
        """The gradients are those by the operands in some places."""
        eqn = self.call.eqn
        floats = [i for i, v in enumerate(eqn.invars) if is_inexact(v.aval) and places]

        def floats_given(own: list[Array]) -> tuple[list[Array], list[Array]]:
            given = self._given(*merged(operands, places, own))
            return picked(given, floats), given

        def both(*given: Array) -> list[Array]:
            def call(own: list[Array]) -> Array:
                with as_written(eqn):
                    return evaluate(eqn, *merged(given, floats, own))[0].reshape(())

            return jax.tree.leaves(jax.value_and_grad(call)(picked(given, floats)))

        _, pull_back, given = jax.vjp(floats_given, picked(operands, places), has_aux=True)
        if note_of_rule(eqn) is OWN_RULE:
            y, *cotangents = rewrite(traced(both, given), _on_any_platform, given)
        else:
            y, *cotangents = both(*given)
        return [y, *pull_back(cotangents)[0]]

    def __call__(self, chunked: Chunked, operands: Sequence[Array]) -> list[Array]:
        """The result."""
        types = [x.aval for x in self.operands]
        value = traced(functools.partial(self._value_and_gradients, []), types)

        def jvp(xs: Sequence[Array], dxs: Sequence[Any]) -> tuple[Array, Array]:
            places = [
                i
                for i, dx in enumerate(dxs)
                if not isinstance(dx, SymbolicZero) and is_inexact(types[i])
            ]
            y, *gradients = in_chunks(
                chunked, functools.partial(self._value_and_gradients, places), *xs
            )
            terms = (
                (widen(g) * widen(dx)).sum()
                for g, dx in zip(gradients, picked(dxs, places), strict=True)
            )
            return y, sum(terms, jnp.zeros_like(widen(y))).astype(y.dtype)

        fun = jax.custom_jvp(lambda *xs: chunked(value, xs)[0])
        fun.defjvp(jvp, symbolic_zeros=True)
        return [fun(*operands).reshape(self.results[0].shape)]
