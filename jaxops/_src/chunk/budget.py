"""Fits a plan into a budget, by the cheapest means first."""

import warnings
from collections.abc import Iterator

from jaxops._src.chunk import checkpoints
from jaxops._src.chunk.footprints import Estimator, hands_out_residuals
from jaxops._src.chunk.memory import Timeline
from jaxops._src.chunk.nested import Nested, Recomputes
from jaxops._src.chunk.plan import JaxprPlan, Settings, runs_once
from jaxops._src.chunk.warn import amount
from jaxops._src.jaxprs.lines import line_of
from jaxops._src.jaxprs.rewriting import ClosedJaxpr

_MARGIN = 1.12  # XLA stores some arrays that the estimate takes to be fused
_WORTHWHILE = 0.9  # more work must bring the estimate down to this share


class _Fitter(Estimator):
    """Adds checkpoints to plans until their estimates are small enough."""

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
            how = {"is_stacked": hands_out_residuals(nested)}
            for plan in nested.plans:
                self.fit(plan, self.totals(plan, **how)[1] - excess, **how)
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
    estimator, settings = _Fitter(JaxprPlan.as_written), settings._replace(has_budget=True)
    first, budget = JaxprPlan(closed, settings=settings), int(given / _MARGIN)
    if estimator.timeline(first).peak() <= budget:
        return first
    best: tuple[int, JaxprPlan, Timeline] | None = None
    for each in _limits(settings, budget):
        plan = first if each == settings else JaxprPlan(closed, settings=each)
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
