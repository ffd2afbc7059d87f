"""The rules for equations that hold jaxprs. Each keeps its control flow around inner programs."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jax import Array, lax

from jaxops._src.guard.transform import enclose
from jaxops._src.jaxprs.control_flow import Subprogram, rebuild, subprograms
from jaxops._src.jaxprs.rewriting import ClosedJaxpr, opened
from jaxops._src.rows import views
from jaxops._src.rows.graph import Equation, Variable
from jaxops._src.rows.inner import Context, InnerProgram, copies, renamed
from jaxops._src.rows.obstacles import Obstacle
from jaxops._src.rows.program import Arrays, Evaluation, Part, Rule
from jaxops._src.rows.views import View


class CallRule(Rule):
    """For an equation whose results are those of a jaxpr of its first operands."""

    def __init__(self, context: Context, equation: Equation, closed: ClosedJaxpr) -> None:
        self._equation, operands = equation, equation.operands[: len(opened(closed)[0].invars)]
        self._inner = InnerProgram(context, equation, closed, copies(operands))
        self._outer = dict(zip(self._inner.inputs, operands, strict=True))

    def _results(self, parts: Sequence[Part]) -> list[Part]:
        return [self._inner.result(self._equation.results.index(x), view) for x, view in parts]

    def needs(self, part: Part) -> Sequence[Part]:
        """See `Rule`."""
        return [renamed(x, self._outer) for x in self._inner.needs(self._results([part]))]

    def inner(self, parts: Sequence[Part]) -> Iterable[Evaluation]:
        """See `Rule`."""
        return self._inner.evaluations(self._results(parts))

    def __call__(self, parts: Sequence[Part], given: Arrays) -> Sequence[Array]:
        """See `Rule`."""
        wanted = self._results(parts)
        return self._inner(
            wanted, {x: given[renamed(x, self._outer)] for x in self._inner.needs(wanted)}
        )


class GuardedCallRule(CallRule):
    """For the equation of `guard`. The program of each row is guarded anew."""

    def __call__(self, parts: Sequence[Part], given: Arrays) -> Sequence[Array]:
        """See `Rule`."""
        return enclose(functools.partial(super().__call__, parts, given))


class IterationRule(CallRule):
    """For a `scan` without a carry, where each row is one iteration, whatever its body does."""

    def __init__(self, context: Context, equation: Equation) -> None:
        (body,), self._equation = subprograms(equation.eqn), equation
        self._inner = InnerProgram(context, equation, body.jaxpr, _body_inputs(equation, body))
        self._outer = dict(zip(self._inner.inputs, equation.operands, strict=True))
        self._scanned = {self._inner.inputs[i] for i in body.rows}
        self._view = View.along([0], (equation.eqn.params["length"],))

    def _results(self, parts: Sequence[Part]) -> list[Part]:
        if any(view != self._view for _, view in parts):
            raise Obstacle
        return [self._inner.result(self._equation.results.index(x), None) for x, _ in parts]

    def _of_operand(self, part: Part) -> Part:
        return renamed(
            part._replace(view=self._view if part.variable in self._scanned else None), self._outer
        )

    def needs(self, part: Part) -> Sequence[Part]:
        """See `Rule`."""
        return list(map(self._of_operand, self._inner.needs(self._results([part]))))

    def __call__(self, parts: Sequence[Part], given: Arrays) -> Sequence[Array]:
        """See `Rule`."""
        wanted = self._results(parts)
        inputs = {x: given[self._of_operand(x)].reshape(x.shape) for x in self._inner.needs(wanted)}
        return [lax.expand_dims(y, [0]) for y in self._inner(wanted, inputs)]


def _body_inputs(equation: Equation, sub: Subprogram) -> list[Variable]:
    """What is known of an operand holds inside a loop only if every iteration gets all of it."""
    is_loop, invars = equation.name in ("scan", "while"), opened(sub.jaxpr)[0].invars
    shared = len(invars) - len(equation.results) if sub.is_condition else sub.carried.start
    own = copies(equation.operands[i] for i in sub.operands)
    return [
        Variable(v.aval) if is_loop and i >= shared else x
        for i, (v, x) in enumerate(zip(invars, own, strict=True))
    ]


_Views = dict[View | None, None]  # an ordered set


class _Demand(NamedTuple):
    """The views in which the jaxprs of an equation give each result, and take each operand."""

    results: list[_Views]
    operands: list[_Views]
    constants: dict[Part, None]
    """The parts that they take besides, such as the rows' positions."""
    condition: View | None
    """That of the condition of a `while`, which has batch axes after a `vmap`."""


class ControlFlowRule(Rule):
    """For a `cond`, a checkpoint, or a loop whose rows stay apart in every iteration."""

    def __init__(self, context: Context, equation: Equation) -> None:
        self._equation, self._subs = equation, subprograms(equation.eqn)
        self._inner = [
            InnerProgram(context, equation, sub.jaxpr, _body_inputs(equation, sub))
            for sub in self._subs
        ]
        body = self._subs[-1]
        self._carried = {body.operands[i]: result for result, i in enumerate(body.carried)}
        """For each operand that a loop carries, the index of its result."""
        self._scanned = {body.operands[i] for i in body.rows}
        self._demand = functools.cache(self._find_demand)

    def _condition(self, view: View | None) -> View | None:
        """The batch axes of the condition are the leading axes of all that is carried."""
        rank = len(self._inner[0].outputs[0].shape) if self._subs[0].is_condition else 0
        return view and views.repeated(view, [x if x.axis < rank else None for x in view.digits])

    def _wanted(self, index: int, demand: _Demand) -> list[Part]:
        inner = self._inner[index]
        if self._subs[index].is_condition:
            return [inner.result(0, demand.condition)]
        return [inner.result(i, view) for i, own in enumerate(demand.results) for view in own]

    def _in_the_body(self, part: Part) -> tuple[int, View | None]:
        """The index of a result, and its view in one iteration."""
        index, view = self._equation.results.index(part.variable), part.view
        is_stacked = self._equation.name == "scan" and index >= len(self._carried)
        if view and is_stacked and view.on(0):
            raise Obstacle
        return index, view.shifted(-1) if view and is_stacked else view

    def _find_demand(self, *parts: Part) -> _Demand:
        """A carry that the body reads must come from the iteration before, in the same view."""
        results, operands = (
            [_Views() for _ in xs] for xs in (self._equation.results, self._equation.operands)
        )
        demand = _Demand(results, operands, {}, self._condition(parts[0].view))
        for index, view in map(self._in_the_body, parts):
            results[index][view] = None
        if self._equation.name == "cond":
            operands[0][None] = None
        count = 0
        while count != (count := sum(map(len, results))):
            for index, (sub, inner) in enumerate(zip(self._subs, self._inner, strict=True)):
                places = dict(zip(inner.inputs, sub.operands, strict=True))
                for x in inner.needs(self._wanted(index, demand)):
                    if x.variable in places:
                        operands[places[x.variable]][x.view] = None
                    else:
                        demand.constants[x] = None
            for operand, result in self._carried.items():
                results[result] = operands[operand] = results[result] | operands[operand]
                for view in results[result]:
                    if (view and view.moves) or self._condition(view) != demand.condition:
                        raise Obstacle
        return demand

    def _of_operand(self, index: int, view: View | None) -> Part:
        is_scanned = view is not None and index in self._scanned
        return Part(
            self._equation.operands[index], view.shifted(1) if view and is_scanned else view
        )

    def needs(self, part: Part) -> Sequence[Part]:
        """See `Rule`."""
        demand = self._demand(part)
        own = (self._of_operand(i, view) for i, each in enumerate(demand.operands) for view in each)
        return [*own, *demand.constants]

    def group(self, part: Part) -> Hashable:
        """See `Rule`."""
        return self._condition(part.view)

    def inner(self, parts: Sequence[Part]) -> Iterable[Evaluation]:
        """See `Rule`."""
        demand, length = self._demand(*parts), self._equation.eqn.params.get("length", 1)
        found = (inner.evaluations(self._wanted(i, demand)) for i, inner in enumerate(self._inner))
        return (x._replace(repeats=length) for x in itertools.chain(*found))

    def __call__(self, parts: Sequence[Part], given: Arrays) -> Sequence[Array]:
        """See `Rule`. In the place of each operand and result stands a list of its parts."""
        demand, jaxprs = self._demand(*parts), [id(sub.jaxpr) for sub in self._subs]

        def run(sub: Subprogram, constants: list[Array], inputs: list[Any]) -> list[Any]:
            index = jaxprs.index(id(sub.jaxpr))
            inner, own = self._inner[index], dict(zip(demand.constants, constants, strict=True))
            for x, operand, arrays in zip(inner.inputs, sub.operands, inputs, strict=True):
                own.update(
                    zip((Part(x, view) for view in demand.operands[operand]), arrays, strict=True)
                )
            found = iter(inner(self._wanted(index, demand), own))
            return (
                list(found)
                if sub.is_condition
                else [[next(found) for _ in each] for each in demand.results]
            )

        operands = [
            [given[self._of_operand(i, view)] for view in each]
            for i, each in enumerate(demand.operands)
        ]
        found = rebuild(self._equation.eqn, run, operands, [given[x] for x in demand.constants])
        places = map(self._in_the_body, parts)
        return [found[i][list(demand.results[i]).index(view)] for i, view in places]


class SolveRule(Rule):
    """For a `custom_linear_solve` of one array, which keeps its implicit derivative.

    Its four jaxprs multiply by the matrix and solve with it, as it is and transposed. Each takes
    operands of its own, and then the right-hand side.
    """

    def __init__(self, context: Context, equation: Equation) -> None:
        params, self._equation = equation.eqn.params, equation
        operands, self._inner = iter(equation.operands), list[InnerProgram | None]()
        self._side = Variable(equation.operands[-1].aval)
        self._outer = {self._side: equation.operands[-1]}
        for closed, count in zip(params["jaxprs"], params["const_lengths"], strict=True):
            own = list(itertools.islice(operands, count))
            inputs = copies(own)
            self._outer.update(zip(inputs, own, strict=True))
            self._inner.append(
                closed and InnerProgram(context, equation, closed, [*inputs, self._side])
            )

    def needs(self, part: Part) -> Sequence[Part]:
        """See `Rule`."""
        side = Part(self._side, part.view)
        found = [
            x
            for inner in filter(None, self._inner)
            for x in inner.needs([inner.result(0, part.view)])
        ]
        if any(x.variable is self._side and x != side for x in found):
            raise Obstacle
        return [renamed(x, self._outer) for x in (*found, side)]

    def group(self, part: Part) -> Hashable:
        """See `Rule`."""
        return part

    def __call__(self, parts: Sequence[Part], given: Arrays) -> Sequence[Array]:
        """See `Rule`."""
        side = Part(self._side, parts[0].view)

        def apply(inner: InnerProgram, *args: Any) -> Array:
            wanted = [inner.result(0, side.view)]
            own = {x: given[renamed(x, self._outer)] for x in inner.needs(wanted)}
            return inner(wanted, own | {side: args[-1]})[0]

        funs = (None if x is None else functools.partial(apply, x) for x in self._inner)
        matvec, _, solve, transposed = funs
        assert matvec is not None
        assert solve is not None
        return [
            lax.custom_linear_solve(matvec, given[renamed(side, self._outer)], solve, transposed)
        ]
