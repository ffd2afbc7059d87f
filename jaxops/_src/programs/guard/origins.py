"""Which values of a backward pass are cotangents."""

import itertools
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax.extend.core import Literal

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.programs.jaxprs import CALLS, opened, scan_layout

T = TypeVar("T")


class Origin(IntEnum):
    """Where a value comes from. Of several, the largest counts."""

    ZEROS = 0
    """From constant zeros alone, which JAX gives as the cotangent of a result that nothing uses."""
    OTHER = 1
    COTANGENT = 2


#: The primitives that multiply, and those of their first two operands that may be a cotangent.
PRODUCTS = {
    "mul": (0, 1),
    "div": (0,),
    "dot_general": (0, 1),
    "ragged_dot_general": (0, 1),
    "conv_general_dilated": (0, 1),
    "triangular_solve": (1,),
}
#: These have a result for each operand, and do not mix them.
_PARALLEL = ("optimization_barrier", "device_put", "psum", "psum_invariant", "pvary")


class Inner(NamedTuple):
    """A jaxpr inside an equation."""

    param: str
    place: int | None
    """Its place in that parameter, if it is a tuple."""
    jaxpr: Any
    origins: list[Origin]
    """Those of its inputs."""


class Origins(NamedTuple):
    """Those of all values of a jaxpr."""

    operands: list[list[Origin]]
    """For each equation."""
    results: list[Origin]


def cotangent_operand(eqn: Any, origins: Sequence[Origin]) -> int | None:
    """The operand that is a cotangent, if the equation is a product of one and something else."""
    places = PRODUCTS.get(eqn.primitive.name, ())
    if (
        not places
        or not all(is_inexact(v.aval) for v in eqn.invars[:2])
        or origins[0] == origins[1]
    ):
        return None
    k = origins.index(Origin.COTANGENT if Origin.COTANGENT in origins[:2] else Origin.ZEROS)
    return k if k in places else None


def _in_loop(body: Any, origins: Sequence[Origin], start: int, carried: int) -> list[Origin]:
    """The origins of a loop's inputs, of which so many are carried, over all of its turns."""
    found = list(origins)
    while True:
        before = found[start : start + carried]
        after = list(map(max, before, follow(body, found).results))
        if after == before:
            return found
        found[start : start + carried] = after


def solver(eqn: Any, operands: list[T]) -> tuple[Any, list[T]]:
    """The jaxpr that computes a `custom_linear_solve`, and those of the operands that it takes."""
    _, start, stop, end = itertools.accumulate(eqn.params["const_lengths"])
    return eqn.params["jaxprs"].solve, operands[start:stop] + operands[end:]


def inner_jaxprs(eqn: Any, origins: Sequence[Origin]) -> list[Inner]:
    """The jaxprs that make the equation's results."""
    name, params, given = eqn.primitive.name, eqn.params, list(origins)
    if name in CALLS or name == "shard_map":
        param = CALLS.get(name, "jaxpr")
        return [Inner(param, None, params[param], given)]
    if name == "cond":
        return [Inner("branches", i, x, given[1:]) for i, x in enumerate(params["branches"])]
    if name == "scan":
        body = params["jaxpr"]
        return [Inner("jaxpr", None, body, _in_loop(body, given, *scan_layout(eqn)))]
    if name == "while":
        body, given, consts = (
            params["body_jaxpr"],
            given[params["cond_nconsts"] :],
            params["body_nconsts"],
        )
        return [Inner("body_jaxpr", None, body, _in_loop(body, given, consts, len(eqn.outvars)))]
    if name == "custom_linear_solve":
        return [Inner("jaxprs", 2, *solver(eqn, given))]
    return []


def _of_results(eqn: Any, origins: Sequence[Origin]) -> Sequence[Origin]:
    if eqn.primitive.name in _PARALLEL:
        return origins
    if (k := cotangent_operand(eqn, origins)) is not None:
        return [origins[k]]
    if set(origins) - {Origin.OTHER} and (inner := inner_jaxprs(eqn, origins)):
        results = (follow(each.jaxpr, each.origins).results for each in inner)
        return list(map(max, zip(*results, strict=True)))
    floats = (origin for v, origin in zip(eqn.invars, origins, strict=True) if is_inexact(v.aval))
    return [max(floats, default=Origin.OTHER)] * len(eqn.outvars)


def follow(closed: Any, origins: Sequence[Origin]) -> Origins:
    """Follows the inputs of a jaxpr through it."""
    jaxpr = opened(closed)[0]
    known, operands = dict(zip(jaxpr.invars, origins, strict=True)), []

    def read(v: Any) -> Origin:
        if not is_inexact(v.aval):
            return Origin.OTHER
        if isinstance(v, Literal):
            return Origin.OTHER if np.any(v.val) else Origin.ZEROS
        return known.get(v, Origin.OTHER)

    for eqn in jaxpr.eqns:
        given = list(map(read, eqn.invars))
        if Origin.COTANGENT not in given and "rematted" in str(eqn.source_info.name_stack):
            given = [Origin.OTHER] * len(given)  # what `jax.checkpoint` repeats must not change
        operands.append(given)
        known.update(zip(eqn.outvars, _of_results(eqn, given), strict=True))
    return Origins(operands, list(map(read, jaxpr.outvars)))
