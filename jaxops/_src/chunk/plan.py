"""Plans one jaxpr and those inside it."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from jaxops._src.chunk import summary, tail, warn
from jaxops._src.chunk.checkpoints import Checkpoints
from jaxops._src.chunk.choice import Choice
from jaxops._src.chunk.cover import Unit
from jaxops._src.chunk.footprints import Estimator
from jaxops._src.chunk.interpreter import PlanInterpreter, is_a_key
from jaxops._src.chunk.large import FAR_SMALLER, LargeArrays, most_bytes, stacked_bytes
from jaxops._src.chunk.nested import NESTING, Nested, only_reads
from jaxops._src.chunk.producers import Producers
from jaxops._src.chunk.reductions import last_axis_first
from jaxops._src.chunk.regions import Region
from jaxops._src.chunk.splits import follow_constraints
from jaxops._src.core.marks import OWN_RULE
from jaxops._src.guard.primitive import guarded_program
from jaxops._src.jaxprs.control_flow import (
    Subprogram,
    has_own_rule,
    has_side_effects,
    held_equations,
    implementation,
    is_plain_call,
    rebuild,
    subprograms,
)
from jaxops._src.jaxprs.rewriting import ClosedJaxpr, evaluate, opened, rewrite
from jaxops._src.rows.custom_rules import note_of_rule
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
    """A jaxpr as a list of units, with its large intermediates in chunks.

    For the jaxpr of a loop or a call, `operands` are what gives its inputs.
    """

    def __init__(
        self, closed: ClosedJaxpr, operands: Sequence[Variable] = (), *, settings: Settings
    ) -> None:
        self.closed, self.settings, self._limit = closed, settings, settings.logit_bytes
        self.input_types = [v.aval for v in opened(closed)[0].invars]
        self.order: list[Unit] = []
        self.checkpoints: Checkpoints | None = None
        """The segments of that order which are computed again."""
        self.rebuilt: dict[Equation, Callable[[list[Any]], list[Any]]] = {}
        """The calls of `shard_map` whose jaxprs are chunked."""
        self.rules: dict[Equation, JaxprPlan] = {}
        """The calls of custom rules, and of libraries' primitives, that are chunked inside.

        Each has the plan for its value."""
        self._lost: list[warn.Lost] = []
        self._nested: dict[Unit, Nested] = {}
        self._largest = functools.cache(self._largest_inside)
        self._implementation = functools.cache(implementation)
        self._inside = functools.cache(self._with_producers)
        self.has_units = settings.has_budget or self._largest(opened(closed)[0]) > self._limit
        """If not, nothing is large, and the jaxpr is not even read."""
        if not self.has_units:
            return
        self.graph = Graph(closed, self._replacement)
        for x, operand in zip(self.graph.inputs, operands, strict=False):
            x.splits = dict(operand.splits) if x.shape == operand.shape else {}
        follow_constraints(self.graph)
        footprint = functools.partial(Estimator(self.as_written).footprint, self)
        logit_bytes = None if settings.guarded else settings.logit_bytes
        choice = Choice(self.graph, settings.max_bytes, logit_bytes, self._nest, footprint)
        order = choice.order
        self._lost += (x for x in choice.lost if x.reason or not settings.has_budget)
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

    @classmethod
    def as_written(cls, closed: ClosedJaxpr, operands: Sequence[Variable] = ()) -> "JaxprPlan":
        """The plan that chunks nothing, for an estimate."""
        return cls(
            closed,
            operands,
            settings=Settings(sys.maxsize, sys.maxsize, sys.maxsize, False, has_budget=True),
        )

    @property
    def changes(self) -> bool:
        """Whether it differs from the jaxpr."""
        is_chunked = any(not isinstance(x, Equation) for x in self.order)
        has_segments = self.checkpoints is not None and self.checkpoints.segments
        return bool(
            is_chunked
            or has_segments
            or self.rebuilt
            or self.rules
            or any(x.changes for x in self._nested.values())
        )

    @property
    def lost(self) -> list[warn.Lost]:
        """The large arrays that stay whole, here and in the jaxprs inside."""
        found = list(self._lost)
        for nested in filter(None, map(self.nested_of, self.order)):
            # The equations of a guarded function also stand before the equation of `guard`.
            known = {x.array.shape for x in found if nested.equation.name == "guard"}
            found += (x for plan in nested.plans for x in plan.lost if x.array.shape not in known)
        return found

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
        sizes = [most_bytes(v.aval) for eqn in jaxpr.eqns for v in eqn.outvars]
        sizes += (max(stacked_bytes(eqn), self._largest_within(eqn)) for eqn in jaxpr.eqns)
        return max(sizes, default=0)

    def _largest_within(self, eqn: JaxprEqn) -> int:
        """A fused loss keeps its own memory small, so nothing inside it counts."""
        jaxprs: list[ClosedJaxpr | None] = [x.jaxpr for x in subprograms(eqn)]
        jaxprs = jaxprs or [self._implementation(eqn)]
        jaxprs = [] if is_fused_loss(eqn) else jaxprs
        return max((self._largest(opened(x)[0]) for x in jaxprs if x is not None), default=0)

    def _is_crossed(self, eqn: JaxprEqn) -> bool:
        """Whether a large operand or result is about the size of the largest array inside."""
        largest = max((most_bytes(v.aval) for v in (*eqn.invars, *eqn.outvars)), default=0)
        return 2 * largest >= max(self.settings.max_bytes, self._largest_within(eqn))

    def _is_a_large_primitive(self, eqn: JaxprEqn) -> bool:
        return self._implementation(eqn) is not None and self._largest_within(eqn) > self._limit

    def _replacement(self, eqn: JaxprEqn) -> ClosedJaxpr | None:
        """Opens the calls that a large array may cross or lie in."""
        sizes = (most_bytes(v.aval) for v in (*eqn.invars, *eqn.outvars))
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
        if not self.settings.is_differentiated and self._is_a_large_primitive(eqn):
            return self._implementation(eqn)
        return (last_axis_first(eqn) or empty_results(eqn)) if may_be_large else None

    def _plan_inside(self, equation: Equation) -> Callable[..., "JaxprPlan"]:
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
        return None if any(x.reason for plan in nested.plans for x in plan.lost) else nested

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
            inner = functools.cache(lambda jaxpr: JaxprPlan(jaxpr, settings=settings).reported())
            self.rebuilt[equation] = functools.partial(
                rebuild, eqn, lambda sub, _, x: inner(sub.jaxpr)(x)
            )
        elif holds_large and not self._is_crossed(eqn):
            self._look_inside_a_rule(equation)

    def _look_inside_a_rule(self, equation: Equation) -> None:
        eqn, own = equation.eqn, self._implementation(equation.eqn)
        closed = subprograms(eqn)[0].jaxpr if own is None else own
        is_foreign = own is not None or (has_own_rule(eqn) and note_of_rule(eqn) is not OWN_RULE)
        if not is_foreign or self.settings.guarded or has_side_effects(eqn):
            self._lost += warn.lost_in_a_rule(equation, closed, self.settings.max_bytes)
        elif (plan := self._undifferentiated(closed)).changes:
            self.rules[equation] = plan
        else:
            self._lost += plan.lost

    def reported(self) -> "JaxprPlan":
        """Itself, after a warning for each array that stays whole."""
        summary.collect(self)
        warn.report(self.lost, self.settings.reported_bytes)
        return self

    def _undifferentiated(self, closed: ClosedJaxpr) -> "JaxprPlan":
        settings = self.settings._replace(is_differentiated=False, has_budget=False)
        return JaxprPlan(closed, settings=settings)

    def undifferentiated(self, closed: ClosedJaxpr, inputs: Sequence[Any]) -> list[Any]:
        """The results of another jaxpr, in chunks, which the caller will not differentiate."""
        return self._undifferentiated(closed).reported()(inputs)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """The results of the jaxpr."""
        if not self.changes:
            return rewrite(self.closed, lambda eqn, operands: evaluate(eqn, *operands), inputs)
        return PlanInterpreter(self)(inputs)
