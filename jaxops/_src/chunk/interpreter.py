"""Runs the plan for a jaxpr."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jaxops._src.chunk import logits, tail
from jaxops._src.chunk.cover import Unit
from jaxops._src.chunk.inside_rules import chunked_inside
from jaxops._src.chunk.loops import in_a_loop
from jaxops._src.chunk.nested import Nested
from jaxops._src.chunk.regions import Bystander, Region
from jaxops._src.chunk.scalar_rules import ScalarRule
from jaxops._src.chunk.summary import main_array
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.selective import with_derivatives_of
from jaxops._src.core.sharding import varying
from jaxops._src.jaxprs.lines import at_its_line
from jaxops._src.jaxprs.rewriting import as_written, evaluate
from jaxops._src.rows.graph import Equation, Variable

if TYPE_CHECKING:
    from jaxops._src.chunk.plan import JaxprPlan

_Arrays = dict[Variable, Any]


def is_a_key(x: Variable) -> bool:
    """Whether it is a key, or the raw data of one."""
    dtype = getattr(x.aval, "dtype", bool)
    return jnp.issubdtype(dtype, jax.dtypes.prng_key) or (dtype == jnp.uint32 and x.shape != ())


def _at_its_line(unit: Unit) -> AbstractContextManager[Any]:
    """A profile or a report of the memory then names the user's line, and not that of `chunk`."""
    return at_its_line((main_array(unit) if isinstance(unit, Region) else unit.results[0]).path)


def _store(unit: Unit, results: Sequence[Any], arrays: _Arrays) -> None:
    """Enters the results of a unit, with the weak types that a loop loses."""
    for y, array in zip(unit.results, results, strict=True):
        arrays[y] = array
        if not isinstance(unit, Equation) and jax.typeof(array).weak_type != y.aval.weak_type:
            options = {"new_dtype": y.aval.dtype, "weak_type": y.aval.weak_type, "sharding": None}
            arrays[y] = lax.convert_element_type_p.bind(array, **options)


class PlanInterpreter:
    """Gives the results of a plan's jaxpr."""

    def __init__(self, plan: "JaxprPlan") -> None:
        self._plan, self._settings = plan, plan.settings

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """For these inputs."""
        plan, done = self._plan, 0
        arrays = dict(zip(plan.graph.inputs, inputs, strict=True))
        last_read = {x: i for i, unit in enumerate(plan.order) for x in unit.operands}
        last_read |= dict.fromkeys(plan.graph.outputs, len(plan.order))
        for segment in plan.checkpoints.segments if plan.checkpoints else ():
            self._run(plan.order[done : segment.start], arrays)
            units, done = plan.order[segment.start : segment.stop], segment.stop
            results = [y for unit in units for y in unit.results if last_read.get(y, 0) >= done]
            self._under_a_checkpoint(units, results, arrays)
        self._run(plan.order[done : len(plan.order) - len(plan.later)], arrays)
        if plan.loss is not None:
            later = [x for x in plan.later if x not in plan.early]
            self._with_early_gradients(plan.loss, plan.early, later, arrays)
        return [x.read(arrays) for x in plan.graph.outputs]

    def _under_a_checkpoint(
        self, units: Sequence[Unit], results: list[Variable], arrays: _Arrays
    ) -> None:
        read = (
            x
            for unit in units
            for x in unit.operands
            if x in arrays or not x.is_constant or is_a_key(x)
        )
        made = {y for unit in units for y in unit.results}
        operands = list(dict.fromkeys(x for x in read if x not in made))

        @jax.checkpoint
        def run(*given: Array) -> list[Array]:
            own = dict(zip(operands, given, strict=True))
            self._run(units, own)
            return [own[y] for y in results]

        arrays.update(zip(results, run(*(x.read(arrays) for x in operands)), strict=True))

    def _run(self, units: Sequence[Unit], arrays: _Arrays) -> None:
        for unit in units:
            operands = [x.read(arrays) for x in unit.operands]
            if isinstance(unit, Equation):
                results = self._of_equation(unit, operands)
            else:
                with _at_its_line(unit):
                    results = self._in_chunks(unit, operands)
            _store(unit, results, arrays)

    def _of_equation(self, equation: Equation, operands: list[Any]) -> Sequence[Any]:
        if (nested := self._plan.nested_of(equation)) and nested.changes:
            return nested(operands)
        rebuilt = self._plan.rebuilt.get(equation)
        with as_written(equation.eqn), at_its_line(equation.path):
            if equation in self._plan.rules:
                return chunked_inside(self._plan.undifferentiated, equation.eqn, operands)
            return rebuilt(operands) if rebuilt else evaluate(equation.eqn, *operands)

    def _in_chunks(
        self, unit: Region | Bystander | ScalarRule | Nested, operands: list[Any]
    ) -> Sequence[Any]:
        if isinstance(unit, ScalarRule):
            return unit(self._plan.undifferentiated, operands)
        if not isinstance(unit, Region):
            return unit(operands)
        if unit.logits:
            return logits.with_gradients(unit, operands, None, self._settings.logit_bytes)
        loop = functools.partial(in_a_loop, unit, max_bytes=self._settings.max_bytes)
        # JAX moves what is the same in all iterations out of a `scan`, which would stack the chunks
        # into the whole array again. It leaves a checkpoint where it is.
        return (jax.checkpoint(loop, prevent_cse=False) if self._settings.in_a_loop else loop)(
            operands
        )

    def _with_cotangents(self, region: Region, cotangents: _Arrays, arrays: _Arrays) -> Array:
        """Finds the results of a region, and returns the sum of some times their cotangents."""
        operands, limit = [x.read(arrays) for x in region.operands], self._settings.logit_bytes
        known = {i: cotangents[y] for i, y in enumerate(region.results) if y in cotangents}
        total, results = logits.on_the_engine(region, operands, known, limit)
        _store(region, logits.with_gradients(region, operands, results, limit), arrays)
        return total

    def _with_early_gradients(
        self, loss: Variable, regions: list[Region], later: list[Unit], arrays: _Arrays
    ) -> None:
        """Runs some regions and all that follows, where the loss is linear in their results.

        It is then a constant, plus the engine's sums of the results times their cotangents. That
        gives the loss its derivatives, which the engine forms in the forward pass.
        """
        total, cotangents = self._at_zero(loss, regions, tail.leading_to(later, loss), arrays)
        for region in regions:
            with _at_its_line(region):
                share = self._with_cotangents(region, cotangents, arrays)
            axes = tuple(sorted(varying(share) - varying(loss.aval), key=str))
            total += lax.psum(share, axes).astype(total.dtype)
        end = 1 + next(i for i, unit in enumerate(later) if loss in unit.results)
        self._run(later[:end], arrays)
        arrays[loss] = with_derivatives_of(total, lax.stop_gradient(arrays[loss]))
        self._run(later[end:], arrays)

    def _at_zero(
        self, loss: Variable, regions: list[Region], units: list[Unit], arrays: _Arrays
    ) -> tuple[Array, _Arrays]:
        """The loss if the regions' results were 0, and its derivatives by those that it reads."""
        needed = {loss, *(x for unit in units for x in unit.operands)}
        zeros = {y: ad.zeros_like_aval(y.aval) for x in regions for y in x.results if y in needed}
        floats = [y for y in zeros if is_inexact(y.aval)]

        def of_results(results: list[Array]) -> Array:
            own = arrays | zeros | dict(zip(floats, results, strict=True))
            self._run(units, own)
            return own[loss]

        total, pull_back = jax.vjp(of_results, [zeros[y] for y in floats])
        return total, dict(zip(floats, pull_back(jnp.ones_like(total))[0], strict=True))
