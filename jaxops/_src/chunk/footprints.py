"""What each kind of unit takes, which `memory` adds up: a region, a loop, a branch or a call."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from jaxops._src.chunk.cover import Unit
from jaxops._src.chunk.large import bytes_of, count_parts, most_bytes
from jaxops._src.chunk.logits import tokens_in_a_chunk
from jaxops._src.chunk.loops import rows_in_a_chunk
from jaxops._src.chunk.memory import Footprint, Timeline, of_primitive, total_bytes
from jaxops._src.chunk.nested import NESTING, Nested, Recomputes
from jaxops._src.chunk.regions import Region
from jaxops._src.core.arrays import is_static
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.fused_losses.engine.plan import ACCELERATOR
from jaxops._src.jaxprs.control_flow import equations, subprograms
from jaxops._src.jaxprs.rewriting import ClosedJaxpr
from jaxops._src.rows.custom_rules import note_of_rule
from jaxops._src.rows.equivalents import is_fused_loss
from jaxops._src.rows.graph import Equation, Variable

if TYPE_CHECKING:
    from jaxops._src.chunk.plan import JaxprPlan, Settings


def _in_float32(x: Variable) -> int:
    return bytes_of(x) * max(4, x.aval.dtype.itemsize) // x.aval.dtype.itemsize


def of_region(region: Region, settings: "Settings") -> Footprint:
    inputs = [x for x in region.program.inputs(region.wanted) if is_inexact(x.variable.aval)]
    floats = [x for x in region.shared if is_inexact(x.aval)]
    if region.logits is None:
        shared = sum(map(_in_float32, floats))
        row = 3 * region.row_bytes + region.row_residuals
        copies = sum(region.count * x.nbytes // count_parts(x.variable) for x in inputs if x.view)
        return Footprint(
            region.operands,
            0,
            rows_in_a_chunk(region, settings.max_bytes) * row + 2 * (shared + copies),
        )
    tokens = tokens_in_a_chunk(region, settings.logit_bytes)
    tokens = tokens or min(max(ACCELERATOR.tokens, region.count // 8), ACCELERATOR.most_tokens)
    devices = count_parts(region.logits.variable)
    shared = sum(_in_float32(dataclasses.replace(x, splits={})) for x in floats)  # it gathers them
    copies = sum(most_bytes(x.aval) for x in floats)  # as of a transposed kernel
    tile = min(tokens, region.count // devices) * max(
        4 * math.prod(region.logits.shape), region.row_bytes
    )
    rows = sum(_in_float32(x.variable) for x in inputs if x.view)
    return Footprint(region.operands, shared + rows, 5 * tile // 2 + copies)


def hands_out_residuals(nested: Nested) -> bool:
    return nested.equation.name in ("cond", "scan") and not nested.recomputes


def _of_scan(nested: Nested, residuals: int, peak: int) -> Footprint:
    """From the residuals and the peak of one iteration."""
    (body,), params = subprograms(nested.equation.eqn), nested.equation.eqn.params
    length = max(1, params["length"]) if is_static(params["length"]) else 1
    carry = total_bytes(nested.results[: len(body.carried)])
    # The backward pass adds up the gradients of what all iterations share.
    shared = total_bytes(x for x in nested.operands[: body.carried.start] if is_inexact(x.aval))
    working = peak * min(length, params["unroll"] or length) + 2 * (carry + shared)
    if nested.recomputes is Recomputes.BLOCKS:
        size = math.isqrt(length)
        working += (size + length % size) * carry
        return Footprint(nested.operands, (length // size + 2) * carry, working)
    each = carry if nested.recomputes else carry + residuals
    return Footprint(nested.operands, length * each, working)


class Estimator:
    """Gives the timelines of plans, with whatever checkpoints they have.

    `as_written` gives the plan for a jaxpr that changes nothing.
    """

    def __init__(self, as_written: Callable[..., "JaxprPlan"]) -> None:
        self._nested = functools.cache(lambda equation: Nested(equation, as_written))
        self._as_written = functools.cache(lambda closed: self.timeline(as_written(closed)))

    def timeline(self, plan: "JaxprPlan", *, is_stacked: bool = False) -> Timeline:
        """Without the plan's own segments."""
        if not plan.has_units:
            return self._as_written(plan.closed)
        footprint = functools.partial(self.footprint, plan)
        return Timeline(plan.order, plan.graph.outputs, footprint, is_stacked=is_stacked)

    def totals(self, plan: "JaxprPlan", *, is_stacked: bool = False) -> tuple[int, int]:
        """The residuals and the peak."""
        if plan.checkpoints:
            return plan.checkpoints.residuals, plan.checkpoints.peak
        timeline = self.timeline(plan, is_stacked=is_stacked)
        return sum(timeline.residuals), timeline.peak()

    def of_nested(self, nested: Nested) -> Footprint:
        """For a loop, a branch or a call."""
        name, params = nested.equation.name, nested.equation.eqn.params
        is_stacked = hands_out_residuals(nested)
        residuals, peak = zip(
            *(self.totals(x, is_stacked=is_stacked) for x in nested.plans), strict=True
        )
        if name == "scan":
            return _of_scan(nested, residuals[0], peak[0])
        if name in ("custom_linear_solve", "while") or (name == "remat2" and not params["policy"]):
            return Footprint(nested.operands, 0, max(peak))
        # XLA copies the operands of a branch, and some of the residuals that it hands out.
        floats = total_bytes(x for x in nested.operands if is_inexact(x.aval))
        copies = floats + sum(residuals) // 8 if name == "cond" else 0
        working = max(a - b for a, b in zip(peak, residuals, strict=True))
        return Footprint(nested.operands, sum(residuals) + copies, working + copies)

    def footprint(self, plan: "JaxprPlan", unit: Unit, differentiated: set[Variable]) -> Footprint:
        """That of one unit of a plan."""
        if isinstance(unit, Region):
            return of_region(unit, plan.settings)
        if nested := plan.nested_of(unit):
            found = self.of_nested(nested)
        elif not isinstance(unit, Equation) or unit in plan.rules:
            found = Footprint(unit.operands, 0, 4 * plan.settings.max_bytes)
        elif subs := subprograms(unit.eqn):
            found = self._of_call(unit, subs[0].jaxpr)
        else:
            return of_primitive(unit, differentiated)
        is_constant = differentiated.isdisjoint(unit.results)
        return Footprint(working=found.working) if is_constant else found

    def _of_call(self, equation: Equation, closed: ClosedJaxpr) -> Footprint:
        operands = equation.operands
        if is_fused_loss(equation.eqn):
            floats = sum(_in_float32(x) for x in operands if is_inexact(x.aval))
            arrays = (v.aval for eqn in equations(closed) for v in eqn.outvars)
            return Footprint(operands, floats, 2 * max(map(most_bytes, arrays)))
        if equation.name in NESTING:
            return self.of_nested(self._nested(equation))
        inner = self._as_written(closed)
        residuals, peak = sum(inner.residuals), inner.peak()
        if equation.name == "custom_vjp_call" and note_of_rule(equation.eqn):
            return Footprint(operands, 0, max(inner.working, default=0))  # as the contract says
        # A rule mostly keeps either its operand or something of that size from inside it.
        largest = max((total_bytes([x]) for x in operands), default=0)
        overlap = min(residuals, largest) if equation.name == "custom_jvp_call" else 0
        return Footprint(operands, residuals - overlap, peak - residuals)
