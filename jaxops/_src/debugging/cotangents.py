"""Whether a NaN is due to a zero cotangent: what each step would give under `guard`."""

from collections.abc import Sequence
from typing import Any

from jaxops._src.debugging.places import Place
from jaxops._src.debugging.trails import Lineage, Value
from jaxops._src.programs.guard.origins import PRODUCTS, Origin
from jaxops._src.programs.guard.products import guarded_step


def _ages(inputs: Sequence[Value], place: Place) -> dict[int, int]:
    """For the operands that this backward pass made, the earliest step that they depend on."""
    lineages = enumerate(x.lineage for x in inputs)
    return {i: x.since for i, x in lineages if place.backward and x and x.order == place.order}


def lineage(inputs: Sequence[Value], place: Place, step: int) -> Lineage | None:
    """That of the results of a step."""
    since = min(_ages(inputs, place).values(), default=step)
    return Lineage(place.order, since) if place.backward else None


def _origins(name: str, inputs: Sequence[Value], place: Place) -> list[Origin]:
    """Which operands are cotangents. A finished jaxpr does not say, so this infers it."""
    found = _ages(inputs, place)
    if name in PRODUCTS and place.backward:
        # A custom rule computes its slopes in the backward pass too, but its cotangent began first.
        # If the pass made neither factor, the caller gave the cotangent.
        given = {i: 0 for i in PRODUCTS[name] if not inputs[i].blame}
        ages = {i: since for i, since in found.items() if i < 2} or given
        found = {i: since for i, since in ages.items() if since == min(ages.values())}
    return [Origin.COTANGENT if i in found else Origin.OTHER for i in range(len(inputs))]


def under_guard(eqn: Any, inputs: Sequence[Value], place: Place) -> Sequence[Any] | None:
    """The results of a step under `guard`, or `None` if it can change nothing here."""
    origins = _origins(eqn.primitive.name, inputs, place)
    multiplies = Origin.COTANGENT in origins and eqn.primitive.name in (*PRODUCTS, "shard_map")
    if not multiplies and all(x.guarded is None for x in inputs):
        return None
    return guarded_step(eqn, origins, [x.under_guard for x in inputs])
