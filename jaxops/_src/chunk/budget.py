"""Fits a plan into a budget, by the cheapest means first."""

import functools
import math
import warnings
from collections.abc import Iterator

from jaxops._src.chunk import checkpoints
from jaxops._src.chunk.cover import Unit
from jaxops._src.chunk.large import count_devices, device_bytes
from jaxops._src.chunk.logits import tokens_in_a_chunk
from jaxops._src.chunk.loops import rows_in_a_chunk
from jaxops._src.chunk.memory import CHEAP, Footprint, Timeline, of_primitive, total_bytes
from jaxops._src.chunk.nested import Nested, Recomputes
from jaxops._src.chunk.plan import JaxprPlan, Settings, runs_once
from jaxops._src.chunk.regions import Region
from jaxops._src.chunk.warn import amount
from jaxops._src.core.arrays import is_static
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.fused_losses.engine.plan import ACCELERATOR
from jaxops._src.jaxprs.control_flow import equations, subprograms
from jaxops._src.jaxprs.lines import line_of
from jaxops._src.jaxprs.rewriting import ClosedJaxpr
from jaxops._src.rows.custom_rules import note_of_rule
from jaxops._src.rows.equivalents import is_fused_loss
from jaxops._src.rows.graph import Equation, Variable

_MARGIN = 1.12  # XLA stores some arrays that the estimate takes to be fused
_WORTHWHILE = 0.9  # more work must bring the estimate down to this share


def _in_float32(x: Variable) -> int:
    return device_bytes(x.aval) * max(4, x.aval.dtype.itemsize) // x.aval.dtype.itemsize


def _of_region(region: Region, settings: Settings) -> Footprint:
    inputs = [x for x in region.program.inputs(region.wanted) if is_inexact(x.variable.aval)]
    shared = sum(_in_float32(x.variable) for x in inputs if x.view is None)
    if region.logits is None:
        made = (x for each in region.program.evaluations(region.wanted) for x in each.nested())
        stored = (
            x for x in made if x.equation.name not in CHEAP and not subprograms(x.equation.eqn)
        )
        row = 3 * region.row_bytes + sum(
            x.repeats * y.nbytes for x in stored for y in x.parts if y.view
        )
        copies = sum(region.count * x.nbytes for x in inputs if x.view) // count_devices(
            region.results[0].aval
        )
        return Footprint(
            region.operands,
            0,
            rows_in_a_chunk(region, settings.max_bytes) * row + 2 * (shared + copies),
        )
    tokens = tokens_in_a_chunk(region, settings.logit_bytes)
    tokens = tokens or min(max(ACCELERATOR.tokens, region.count // 8), ACCELERATOR.most_tokens)
    tile = min(tokens, region.count) * max(4 * math.prod(region.logits.shape), region.row_bytes)
    rows = sum(_in_float32(x.variable) for x in inputs if x.view)
    return Footprint(region.operands, shared + rows, 5 * tile // 2 + shared // 2)


def _hands_out_residuals(nested: Nested) -> bool:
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


class _Estimator:
    """Gives the timelines of plans, with whatever checkpoints they have."""

    def __init__(self) -> None:
        self._as_written = functools.cache(self._timeline_as_written)

    def _timeline_as_written(self, closed: ClosedJaxpr) -> Timeline:
        return self.timeline(JaxprPlan(closed, Settings.for_an_estimate()))

    def timeline(self, plan: JaxprPlan, *, is_stacked: bool = False) -> Timeline:
        """Without the plan's own segments."""
        footprint = functools.partial(self.footprint, plan)
        return Timeline(plan.order, plan.graph.outputs, footprint, is_stacked=is_stacked)

    def _totals(self, plan: JaxprPlan, *, is_stacked: bool = False) -> tuple[int, int]:
        """The residuals and the peak."""
        if plan.checkpoints:
            return plan.checkpoints.residuals, plan.checkpoints.peak
        timeline = self.timeline(plan, is_stacked=is_stacked)
        return sum(timeline.residuals), timeline.peak()

    def of_nested(self, nested: Nested) -> Footprint:
        """For a loop, a branch or a call."""
        name, params = nested.equation.name, nested.equation.eqn.params
        is_stacked = _hands_out_residuals(nested)
        residuals, peak = zip(
            *(self._totals(x, is_stacked=is_stacked) for x in nested.plans), strict=True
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

    def footprint(self, plan: JaxprPlan, unit: Unit, differentiated: set[Variable]) -> Footprint:
        """That of one unit of a plan."""
        if isinstance(unit, Region):
            return _of_region(unit, plan.settings)
        if nested := plan.nested_of(unit):
            found = self.of_nested(nested)
        elif not isinstance(unit, Equation):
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
            return Footprint(operands, floats, 2 * max(map(device_bytes, arrays)))
        inner = self._as_written(closed)
        residuals, peak = sum(inner.residuals), inner.peak()
        if equation.name == "custom_vjp_call" and note_of_rule(equation.eqn):
            return Footprint(operands, 0, max(inner.working, default=0))  # as the contract says
        # A rule mostly keeps either its operand or something of that size from inside it.
        largest = max((total_bytes([x]) for x in operands), default=0)
        overlap = min(residuals, largest) if equation.name == "custom_jvp_call" else 0
        return Footprint(operands, residuals - overlap, peak - residuals)

    def fit(self, plan: JaxprPlan, budget: int, *, is_stacked: bool = False) -> Timeline:
        """Adds the checkpoints that a budget needs, inside the plan's loops and branches too."""
        pinned = {i for i, unit in enumerate(plan.order) if plan.runs_once(unit)}
        untried = list(filter(None, map(plan.nested_of, plan.order)))
        places = {plan.nested_of(unit): i for i, unit in enumerate(plan.order)}
        while True:
            timeline = self.timeline(plan, is_stacked=is_stacked)
            plan.checkpoints = checkpoints.choose(timeline, budget, pinned)
            if (excess := plan.checkpoints.peak - budget) <= 0 or not untried:
                return timeline
            nested = max(
                untried, key=lambda x: timeline.residuals[places[x]] + timeline.working[places[x]]
            )
            if not self._shrink(nested, excess):
                untried.remove(nested)

    def _bytes(self, nested: Nested) -> int:
        found = self.of_nested(nested)
        return found.residuals + found.working

    def _shrink(self, nested: Nested, excess: int) -> bool:
        """Takes the next step that makes a loop or a branch smaller, if there is one."""
        before, so_far = self._bytes(nested), nested.recomputes
        if nested.equation.name == "scan" and not runs_once(nested.equation):
            for nested.recomputes in (x for x in Recomputes if x > so_far):
                if self._bytes(nested) <= _WORTHWHILE * before:
                    return True
            nested.recomputes = so_far
        if nested.equation.name not in ("custom_linear_solve", "while"):
            how = {"is_stacked": _hands_out_residuals(nested)}
            for plan in nested.plans:
                self.fit(plan, self._totals(plan, **how)[1] - excess, **how)
        return self._bytes(nested) <= _WORTHWHILE * before


def _limits(settings: Settings, budget: int) -> Iterator[Settings]:
    """From the least work. Logits cost the least to chunk."""
    limit = settings.max_bytes
    yield settings._replace(logit_bytes=min(limit, budget // 8 + 1))
    for share in (8, 32, 128):
        if budget // share < limit:
            limit = budget // share + 1
            yield settings._replace(max_bytes=limit, logit_bytes=limit)


def within(closed: ClosedJaxpr, settings: Settings, given: int) -> JaxprPlan:
    """The plan with the least work that fits a budget, or else the leanest, with a warning."""
    estimator, settings = _Estimator(), settings._replace(has_budget=True)
    first, budget = JaxprPlan(closed, settings), int(given / _MARGIN)
    if estimator.timeline(first).peak() <= budget:
        return first
    best: tuple[int, JaxprPlan, Timeline] | None = None
    for each in _limits(settings, budget):
        plan = first if each == settings else JaxprPlan(closed, each)
        timeline = estimator.fit(plan, budget)
        assert plan.checkpoints is not None
        if plan.checkpoints.peak <= budget:
            return plan
        if best is None or plan.checkpoints.peak <= _WORTHWHILE * best[0]:
            best = plan.checkpoints.peak, plan, timeline
    assert best is not None
    peak, plan, timeline = best
    sizes = [a + b for a, b in zip(timeline.residuals, timeline.working, strict=True)]
    unit = plan.order[sizes.index(max(sizes))]
    equation = next((y.equation for y in unit.results if y.equation), None)
    holder = f"`{equation.name}`{line_of(equation.path)}" if equation else "an effect"
    warnings.warn(
        f"chunk: `budget` is {amount(given)}, but the leanest plan takes an estimated "
        f"{amount(int(peak * _MARGIN))}. The most is held by {holder}.",
        stacklevel=1,
    )
    return plan
