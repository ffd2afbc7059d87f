"""Follows sharding constraints through a graph, to tell how an automatic mesh splits its arrays.

The type of an array shows only its explicit axes, and a trace does not show how the arguments lie.
So an automatic axis is known to split an array only if a constraint leads there.
"""

import math
from collections.abc import Hashable, Iterator, Sequence

import jax

from jaxops._src.core.arrays import is_static
from jaxops._src.jaxprs.control_flow import subprograms
from jaxops._src.jaxprs.primitives import axes
from jaxops._src.rows.graph import Equation, Graph, Split, Variable


def _constraint(equation: Equation) -> dict[Hashable, Split]:
    sharding = equation.eqn.params["sharding"]
    if not isinstance(sharding, jax.NamedSharding):
        return {}
    return {
        name: Split(axis, sharding.mesh.shape[name])
        for axis, entry in enumerate(sharding.spec)
        for name in jax.tree.leaves(entry)
        if name in sharding.mesh.auto_axes
    }


def _labels(equation: Equation) -> Iterator[Sequence[Hashable]]:
    """For each operand and result, labels that are equal for the axes that are split alike."""
    signature = None if subprograms(equation.eqn) else axes(equation.eqn)
    if signature and not signature.pairwise and equation.name != "reshape":
        yield from (*signature.operands, *signature.results)
        return
    for x in (*equation.operands, *equation.results):
        if equation.name == "reshape":  # axes that begin at the same place
            yield [math.prod(x.shape[:i]) for i in range(len(x.shape))]
        else:  # a call or a loop most likely keeps the leading axes
            yield [x.shape[: i + 1] for i in range(len(x.shape))]


def _spread(equation: Equation, fixed: set[Variable]) -> None:
    variables = [*equation.operands, *equation.results]
    if not any(x.splits for x in variables) or not all(is_static(*x.shape) for x in variables):
        return
    pairs = list(zip(variables, _labels(equation), strict=True))
    known = [(name, own[at.axis], at.parts) for x, own in pairs for name, at in x.splits.items()]
    for x, own in pairs:
        for name, label, parts in () if x in fixed else known:
            for axis, each in enumerate(own):
                if label is not None and each == label and x.shape[axis] % parts == 0:
                    x.splits.setdefault(name, Split(axis, parts))


def follow_constraints(graph: Graph) -> None:
    """Fills in the `splits` of its variables. As in XLA, they spread forwards and backwards."""
    constraints = [x for x in graph.equations if x.name == "sharding_constraint"]
    for equation in constraints:
        equation.results[0].splits = _constraint(equation)
    fixed = {x.results[0] for x in constraints}
    for equation in (*graph.equations, *reversed(graph.equations), *graph.equations):
        _spread(equation, fixed)
