"""Whether a loss is linear in some results, so that their cotangents are known before they are."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any

import jax.numpy as jnp

from jaxops._src.chunking.graph import Step, Value
from jaxops._src.chunking.regions import Region
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.programs.control_flow import has_side_effects, is_plain_call, subprograms
from jaxops._src.programs.jaxprs import rewrite


class Degree(IntEnum):
    """How an array depends on those results."""

    CONSTANT = 0
    LINEAR = 1
    """Up to a constant."""
    OTHER = 2


#: Linear in all their floats together. An integer that depends on the results is never `LINEAR`.
_SUMS = """add add_any broadcast_in_dim concatenate convert_element_type copy cumsum dynamic_slice
    gather name neg pad reduce_sum reshape reshard rev select_n sharding_constraint slice split
    squeeze stack sub transpose""".split()  # noqa: SIM905


def _of_results(eqn: Any, operands: Sequence[Degree]) -> list[Degree]:
    name, highest = eqn.primitive.name, max(operands, default=Degree.CONSTANT)
    if highest and is_plain_call(eqn) and not has_side_effects(eqn):
        return rewrite(subprograms(eqn)[0].jaxpr, _of_results, operands, lambda _: Degree.CONSTANT)
    is_linear = (
        name in _SUMS
        or (name in ("dot_general", "mul") and not all(operands))
        or (name == "div" and not operands[1])
    )
    is_linear = is_linear and all(is_inexact(v.aval) for v in eqn.outvars)
    return [highest if is_linear or not highest else Degree.OTHER] * len(eqn.outvars)


def degrees(
    order: Sequence[Step | Region], regions: Iterable[Region]
) -> tuple[dict[Value, Degree], list[Step | Region]]:
    """The degree of each result in those of some regions, and all that must wait for these."""
    found: dict[Value, Degree] = {}
    later: list[Step | Region] = []
    regions, effects_wait = set(regions), False
    for unit in order:
        operands = [found.get(x, Degree.CONSTANT) for x in unit.operands]
        has_effects = isinstance(unit, Step) and has_side_effects(unit.eqn)
        if not (any(operands) or unit in regions or (has_effects and effects_wait)):
            continue
        results = [Degree.OTHER] * len(unit.results)
        if unit in regions and not any(operands):
            results = [Degree.LINEAR if is_inexact(y.aval) else Degree.OTHER for y in unit.results]
        elif isinstance(unit, Step) and not has_effects:
            results = [x or Degree.OTHER for x in _of_results(unit.eqn, operands)]
        found.update(zip(unit.results, results, strict=True))
        later.append(unit)
        effects_wait |= has_effects
    return found, later


def linear_output(
    order: Sequence[Step | Region], outputs: Sequence[Value]
) -> tuple[Value | None, list[Region]]:
    """The first scalar output that is linear in the results of the engine, and their regions."""
    # In float16, cotangents may underflow unless they have the scale of the true ones.
    on_engine = [x for x in order if isinstance(x, Region) and x.logits]
    on_engine = [x for x in on_engine if all(y.value.aval.dtype != jnp.float16 for y in x.wide)]
    alone = {region: degrees(order, [region])[0] for region in on_engine}
    for loss in (x for x in outputs if not x.shape and jnp.issubdtype(x.aval.dtype, jnp.floating)):
        regions: list[Region] = []
        for region in (x for x in reversed(on_engine) if alone[x].get(loss) is Degree.LINEAR):
            if degrees(order, [region, *regions])[0][loss] is Degree.LINEAR:
                regions.append(region)
        if regions:
            return loss, regions
    return None, []
