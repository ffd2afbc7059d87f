"""Plans one jaxpr and those inside it."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from jaxops._src.chunk import tail, warn
from jaxops._src.chunk.checkpoints import Checkpoints
from jaxops._src.chunk.cover import Cover, Unit, in_order
from jaxops._src.chunk.interpreter import PlanInterpreter, is_a_key
from jaxops._src.chunk.large import (
    FAR_SMALLER,
    LargeArrays,
    candidates,
    device_bytes,
    logits_among,
    made_from_alike,
    stacked_bytes,
)
from jaxops._src.chunk.nested import NESTING, Nested, only_reads
from jaxops._src.chunk.producers import Producers
from jaxops._src.chunk.reductions import last_axis_first
from jaxops._src.chunk.regions import Region
from jaxops._src.guard.primitive import guarded_program
from jaxops._src.jaxprs.control_flow import (
    Subprogram,
    has_own_rule,
    has_side_effects,
    held_equations,
    is_plain_call,
    rebuild,
    subprograms,
)
from jaxops._src.jaxprs.rewriting import ClosedJaxpr, evaluate, opened, rewrite
from jaxops._src.rows.equivalents import empty_results, is_fused_loss
from jaxops._src.rows.graph import Equation, Graph, Variable, equations_behind


class Settings(NamedTuple):
    """What holds for a jaxpr, and for those inside it."""

    max_bytes: int
    logit_bytes: int
    """The same for logits, which a budget chunks first."""
    reported_bytes: int
    """An array that stays whole gets a warning above this size."""
    guarded: bool
    """Whether `guard` takes its derivatives. It cannot mend those of the engine, so loops run."""
    in_a_loop: bool = False
    """A loop would keep the engine's gradients of every iteration, so none is formed in advance."""
    is_differentiated: bool = True
    """If not, a custom rule is an ordinary call."""
    has_budget: bool = False
    """With one, small equations matter too, so all calls are opened."""

    @classmethod
    def for_an_estimate(cls) -> "Settings":
        """Those under which nothing is chunked."""
        return cls(sys.maxsize, sys.maxsize, sys.maxsize, guarded=False, has_budget=True)


def runs_once(equation: Equation) -> bool:
    """Whether it must stay outside a checkpoint, which repeats effects and bypasses hijax rules."""
    held = held_equations(equation.eqn)
    rules = (x for x in (equation.eqn, *held) if x.primitive.name == "call_hi_primitive")
    return has_side_effects(equation.eqn) or any(map(has_own_rule, rules))


def _constant_keys(order: Sequence[Unit]) -> list[Equation]:
    """The equations that make constant keys. They go first, so that a checkpoint is given the keys.

    If it made them itself, XLA would merge the noise of both passes, and keep it in between.
    """
    keys = [
        y for unit in order for y in unit.results if y.is_constant and is_a_key(y) and y.size == 1
    ]
    behind = set(equations_behind(keys))
    own = [x for x in order if isinstance(x, Equation) and x in behind]
    return own if len(own) == len(behind) else []


class JaxprPlan:
    """A jaxpr as a list of units, with its large intermediates in chunks."""

    def __init__(self, closed: ClosedJaxpr, settings: Settings) -> None:
        self._closed, self.settings, self._limit = closed, settings, settings.logit_bytes
        self.input_types = [v.aval for v in opened(closed)[0].invars]
        self.order: list[Unit] = []
        self.checkpoints: Checkpoints | None = None
        """The segments of that order which are computed again."""
        self.rebuilt: dict[Equation, Callable[[list[Any]], list[Any]]] = {}
        """The calls of `shard_map` whose jaxprs are chunked."""
        self._lost: list[warn.Lost] = []
        self._nested: dict[Unit, Nested] = {}
        self._largest = functools.cache(self._largest_inside)
        self._inside = functools.cache(self._with_producers)
        if not settings.has_budget and self._largest(opened(closed)[0]) <= self._limit:
            return
        self.graph = Graph(closed, self._replacement)
        order = in_order(self.graph, self._cover())
        self.loss, self.early = tail.linear_loss_of(
            order, [] if settings.in_a_loop else self.graph.outputs
        )
        """A scalar whose gradients some regions form in the forward pass, and those regions."""
        self.later = dict.fromkeys(tail.waiting_for(order, self.early))
        """The end of the order: those regions, and all that must wait for them."""
        order = [*_constant_keys(order), *order] if settings.has_budget else order
        self.order = [*(x for x in dict.fromkeys(order) if x not in self.later), *self.later]
        for unit in self.order:
            if isinstance(unit, Equation):
                self._look_inside(unit)

    @property
    def changes(self) -> bool:
        """Whether it differs from the jaxpr."""
        is_chunked = any(not isinstance(x, Equation) for x in self.order)
        has_segments = self.checkpoints is not None and self.checkpoints.segments
        return bool(
            is_chunked
            or has_segments
            or self.rebuilt
            or any(x.changes for x in self._nested.values())
        )

    @property
    def lost(self) -> list[warn.Lost]:
        """The large arrays that stay whole, here and in the jaxprs inside."""
        # The equations of a guarded function also stand before the equation of `guard`.
        nested = (x for x in map(self.nested_of, self.order) if x and x.equation.name != "guard")
        return self._lost + [x for each in nested for plan in each.plans for x in plan.lost]

    def nested_of(self, unit: Unit) -> Nested | None:
        """The plans for the jaxprs of a loop, a branch or a call, if it has any."""
        return unit if isinstance(unit, Nested) else self._nested.get(unit)

    def runs_once(self, unit: Unit) -> bool:
        """Whether a unit must stay outside a checkpoint. The engine's would be too costly."""
        if isinstance(unit, Equation):
            return unit in self.later or runs_once(unit) or is_fused_loss(unit.eqn)
        if isinstance(unit, Nested):
            return unit in self.later or runs_once(unit.equation)
        return unit in self.later or (isinstance(unit, Region) and unit.logits is not None)

    def _largest_inside(self, jaxpr: Jaxpr) -> int:
        """The bytes of the largest array that a jaxpr makes."""
        sizes = [device_bytes(v.aval) for eqn in jaxpr.eqns for v in eqn.outvars]
        sizes += (max(stacked_bytes(eqn), self._largest_within(eqn)) for eqn in jaxpr.eqns)
        return max(sizes, default=0)

    def _largest_within(self, eqn: JaxprEqn) -> int:
        """A fused loss keeps its own memory small, so nothing inside it counts."""
        subs = [] if is_fused_loss(eqn) else subprograms(eqn)
        return max((self._largest(opened(x.jaxpr)[0]) for x in subs), default=0)

    def _is_crossed(self, eqn: JaxprEqn) -> bool:
        """Whether a large operand or result is about the size of the largest array inside."""
        largest = max((device_bytes(v.aval) for v in (*eqn.invars, *eqn.outvars)), default=0)
        return 2 * largest >= max(self.settings.max_bytes, self._largest_within(eqn))

    def _replacement(self, eqn: JaxprEqn) -> ClosedJaxpr | None:
        """Opens the calls that a large array may cross or lie in."""
        sizes = (device_bytes(v.aval) for v in (*eqn.invars, *eqn.outvars))
        may_be_large = FAR_SMALLER * max(sizes, default=0) > self._limit
        is_idle_rule = has_own_rule(eqn) and not self.settings.is_differentiated
        if is_idle_rule or (is_plain_call(eqn) and not is_fused_loss(eqn)):
            opens = (
                self.settings.has_budget or may_be_large or self._largest_within(eqn) > self._limit
            )
        else:
            opens = eqn.primitive.name == "remat2" and self._is_crossed(eqn)
        if opens:
            return subprograms(eqn)[0].jaxpr
        return (last_axis_first(eqn) or empty_results(eqn)) if may_be_large else None

    def _cover(self) -> dict[Variable, Unit]:
        """Gives up the arrays that are needed whole, until regions cover all the others."""
        graph, limit, guarded = self.graph, self.settings.max_bytes, self.settings.guarded
        logits = set[Variable]() if guarded else logits_among(graph, self._limit)
        among, causes = candidates(graph, limit) | logits, dict[Variable, warn.Cause]()
        large = at_first = LargeArrays(graph, among, limit, logits)
        while whole := (
            cover := Cover(graph, large, limit, self._nest, guarded=guarded)
        ).to_give_up():
            causes |= {x: (x, obstacle) for x, obstacle in whole.items()}
            for x in whole:
                before = made_from_alike(x, large.family)
                causes |= {y: causes[x] for y in before if y not in causes}
            among.difference_update(causes)
            large = LargeArrays(graph, among, limit, logits, causes)
        self._lost += warn.lost_arrays(at_first, large, causes, limit)
        return cover.makers

    def _plan_inside(self, equation: Equation) -> Callable[[ClosedJaxpr], "JaxprPlan"]:
        in_a_loop = self.settings.in_a_loop or equation.name in ("scan", "while")
        return functools.partial(JaxprPlan, settings=self.settings._replace(in_a_loop=in_a_loop))

    def _nest(self, equation: Equation, large: LargeArrays) -> Nested | None:
        """The equation with its large operands made inside it, if they are all chunked there."""
        is_nesting = equation.name in NESTING and not is_fused_loss(equation.eqn)
        if not is_nesting or has_side_effects(equation.eqn) or large.families(equation.results):
            return None
        producers = Producers.of(equation, large)
        if not (producers and producers.results and only_reads(equation, producers.results)):
            return None
        return self._inside(equation, producers)

    def _with_producers(self, equation: Equation, producers: Producers) -> Nested | None:
        nested = Nested(equation, self._plan_inside(equation), producers)
        return None if any(plan.lost for plan in nested.plans) else nested

    def _look_inside(self, equation: Equation) -> None:
        eqn, settings = equation.eqn, self.settings
        holds_large = self._largest_within(eqn) > self._limit
        if again := guarded_program(eqn):  # whose derivative its results get
            guarded = functools.partial(JaxprPlan, settings=settings._replace(guarded=True))
            subs = [Subprogram(again, range(len(again.in_avals)))]
            self._nested[equation] = Nested(equation, guarded, subs=subs)
        elif equation.name in NESTING and not is_fused_loss(eqn):
            if holds_large or settings.has_budget:
                self._nested[equation] = Nested(equation, self._plan_inside(equation))
        elif equation.name == "shard_map" and holds_large:
            # The custom rules in its body can be traced only inside it.
            inner = functools.cache(lambda jaxpr: JaxprPlan(jaxpr, settings).reported())
            self.rebuilt[equation] = functools.partial(
                rebuild, eqn, lambda sub, _, x: inner(sub.jaxpr)(x)
            )
        elif holds_large and not self._is_crossed(eqn):
            self._lost += warn.lost_in_a_rule(equation, settings.max_bytes)

    def reported(self) -> "JaxprPlan":
        """Itself, after a warning for each array that stays whole."""
        warn.report(self.lost, self.settings.reported_bytes)
        return self

    def undifferentiated(self, closed: ClosedJaxpr, inputs: Sequence[Any]) -> list[Any]:
        """The results of another jaxpr, in chunks, which the caller will not differentiate."""
        settings = self.settings._replace(is_differentiated=False, has_budget=False)
        return JaxprPlan(closed, settings).reported()(inputs)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """The results of the jaxpr."""
        if not self.changes:
            return rewrite(self._closed, lambda eqn, operands: evaluate(eqn, *operands), inputs)
        return PlanInterpreter(self)(inputs)
