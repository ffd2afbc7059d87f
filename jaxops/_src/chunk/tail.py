"""Whether a loss is linear in the engine's results, so that their cotangents are known beforehand.

The equations between those results and the loss are its tail.
"""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxops._src.chunk.cover import Unit
from jaxops._src.chunk.regions import Region
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.sharding import varying
from jaxops._src.jaxprs.control_flow import (
    has_side_effects,
    held_equations,
    named_axes,
    subprograms,
)
from jaxops._src.rows.graph import Equation, Variable
from jaxops._src.rows.linearity import Dependence, dependence_of_results


def waiting_for(order: Sequence[Unit], first: Iterable[Unit]) -> list[Unit]:
    """Some units, all that need their results, and the effects that must follow those."""
    first, results, later, effects_wait = set(first), set[Variable](), list[Unit](), False
    for unit in order:
        has_effects = isinstance(unit, Equation) and has_side_effects(unit.eqn)
        if unit in first or not results.isdisjoint(unit.operands) or (has_effects and effects_wait):
            later.append(unit)
            results.update(unit.results)
            effects_wait |= has_effects
    return later


def leading_to(order: Sequence[Unit], result: Variable) -> list[Unit]:
    """Those of some units that a result needs."""
    needed, found = {result}, list[Unit]()
    for unit in reversed(order):
        if not needed.isdisjoint(unit.results):
            needed.update(unit.operands)
            found.append(unit)
    return found[::-1]


def _dependence(
    order: Sequence[Unit], regions: Sequence[Region], constant: Variable | None = None
) -> dict[Variable, Dependence]:
    """How each result depends on those of some regions, if one array is taken to be constant."""
    found: dict[Variable, Dependence] = {}
    for unit in order:
        operands = [found.get(x, Dependence.CONSTANT) for x in unit.operands]
        if not any(x.depends for x in operands):
            own = [
                Dependence.LINEAR if is_inexact(y.aval) else Dependence.OTHER for y in unit.results
            ]
            results = own if unit in regions else []
        elif isinstance(unit, Equation):
            results = dependence_of_results(unit.eqn, operands)
        else:
            results = [Dependence.OTHER] * len(unit.results)
        found.update(
            (y, x) for y, x in zip(unit.results, results, strict=False) if y is not constant
        )
    return found


def _primitives(equation: Equation) -> list[JaxprEqn]:
    held = held_equations(equation.eqn)
    return [x for x in (equation.eqn, *held) if not subprograms(x)]


def _pads_by_a_traced_float(equation: Equation, found: dict[Variable, Dependence]) -> bool:
    """JAX 0.10 cannot transpose a pad of constant zeros by a differentiated value."""
    others = (x for x in equation.operands if x not in found and not x.is_constant)
    is_pad = any(x.primitive.name == "pad" for x in _primitives(equation))
    return is_pad and any(is_inexact(x.aval) for x in others)


def _mixes_cotangents(equation: Equation, loss: Variable) -> bool:
    """Whether its transpose adds cotangents of the loss that may differ between devices."""
    for eqn in _primitives(equation):
        if eqn.primitive.name in ("psum_invariant", "pvary"):  # the types say where the loss varies
            if varying(loss.aval).intersection(eqn.params["axes"]):
                return True
        elif named_axes(eqn):
            return True
    return False


def _is_linear(order: Sequence[Unit], regions: Sequence[Region], loss: Variable) -> bool:
    terms = _dependence(order, regions)
    if (
        terms.get(loss, Dependence.CONSTANT) | Dependence.CONSTANT
        != Dependence.LINEAR | Dependence.CONSTANT
    ):
        return False
    tail = (x for x in leading_to(order, loss) if isinstance(x, Equation))
    dependent = (
        x for x in tail if any(terms.get(y, Dependence.CONSTANT).depends for y in x.operands)
    )
    return not any(
        _mixes_cotangents(x, loss) or _pads_by_a_traced_float(x, terms) for x in dependent
    )


def _is_a_float_scalar(x: Variable) -> bool:
    return x.size == 1 and hasattr(x.aval, "dtype") and jnp.issubdtype(x.aval.dtype, jnp.floating)


def linear_loss_of(
    order: Sequence[Unit], outputs: Sequence[Variable]
) -> tuple[Variable | None, list[Region]]:
    """A scalar that is linear in the results of some of the engine's regions, and those regions.

    It is an output, or else the only way by which they reach one, as the operand of a `pmean` is.
    """
    # In float16, cotangents may underflow unless they have the scale of the true ones.
    engine = [x for x in reversed(order) if isinstance(x, Region) and x.logits]
    engine = [x for x in engine if all(y.variable.aval.dtype != jnp.float16 for y in x.large)]
    order = waiting_for(order, engine)
    for output in filter(_is_a_float_scalar, outputs):
        earlier = (y for unit in reversed(leading_to(order, output)) for y in unit.results)
        terms = _dependence(order, engine[:1])
        scalars = (
            y
            for y in earlier
            if _is_a_float_scalar(y) and Dependence.OTHER not in terms.get(y, Dependence.OTHER)
        )
        for loss in dict.fromkeys([output, *scalars]):
            regions: list[Region] = []
            for region in engine:
                if _is_linear(order, [region], loss) and _is_linear(
                    order, [region, *regions], loss
                ):
                    regions.append(region)
            if (
                regions
                and not _dependence(order, regions, loss).get(output, Dependence.CONSTANT).depends
            ):
                return loss, regions
    return None, []
