"""Whether the results of a jaxpr are linear in some of its inputs."""

import functools
import operator
from collections.abc import Iterable, Sequence
from enum import Flag
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.jaxprs.control_flow import has_own_rule, has_side_effects, subprograms
from jaxops._src.jaxprs.primitives import LINEAR, PRODUCTS
from jaxops._src.jaxprs.rewriting import ClosedJaxpr, rewrite


class Dependence(Flag):
    """The kinds of terms of which an array may be the sum. An array of zeros has none."""

    NONE = 0
    CONSTANT = 1
    LINEAR = 2
    OTHER = 4

    @property
    def depends(self) -> bool:
        """Whether the array depends on those inputs."""
        return self not in Dependence.CONSTANT


def _union(terms: Iterable[Dependence]) -> Dependence:
    return functools.reduce(operator.or_, terms, Dependence.NONE)


def _of_constant(x: Any) -> Dependence:
    return Dependence.CONSTANT if isinstance(x, jax.Array) or np.any(x) else Dependence.NONE


def dependence_of_jaxpr(closed: ClosedJaxpr, inputs: Sequence[Dependence]) -> list[Dependence]:
    """Those of each result."""
    return rewrite(closed, dependence_of_results, inputs, _of_constant)


def _may_leave_its_range(eqn: JaxprEqn) -> bool:
    """Whether it rounds to a float such as float16, where the scale of the operand matters."""
    new = eqn.params.get("new_dtype", jnp.float32)
    is_narrow = is_inexact(eqn.outvars[0].aval) and jnp.finfo(new).nexp < 8
    return is_narrow or eqn.params.get("exponent_bits", 8) < 8


def _of_control_flow(eqn: JaxprEqn, operands: Sequence[Dependence]) -> list[Dependence]:
    subs = subprograms(eqn)
    if eqn.primitive.name == "while" or (eqn.primitive.name == "cond" and operands[0].depends):
        return [Dependence.OTHER] * len(eqn.outvars)
    found = []
    for sub in subs:
        inputs, before = [operands[i] for i in sub.operands], None
        while inputs != before:  # a `scan` carries the terms of its results into the next iteration
            results, before = dependence_of_jaxpr(sub.jaxpr, inputs), list(inputs)
            for result, i in enumerate(sub.carried):
                results[result] = inputs[i] = inputs[i] | results[result]
        found.append(results)
    return list(map(_union, zip(*found, strict=True)))


def dependence_of_results(eqn: JaxprEqn, operands: Sequence[Dependence]) -> list[Dependence]:
    """Those of an equation's results, in its values and in its derivatives alike."""
    name, count = eqn.primitive.name, len(eqn.outvars)
    dependent = [i for i, x in enumerate(operands) if x.depends]
    is_ordinary = not (has_own_rule(eqn) or has_side_effects(eqn) or name == "custom_linear_solve")
    if dependent and is_ordinary and subprograms(eqn):
        return _of_control_flow(eqn, operands)
    floats = [i for i, v in enumerate(eqn.invars) if is_inexact(v.aval)]
    if name in LINEAR and floats and all(is_inexact(v.aval) for v in eqn.outvars):
        if set(dependent) <= set(floats) and not (dependent and _may_leave_its_range(eqn)):
            return [_union(operands[i] for i in floats)] * count
    elif name in PRODUCTS and len(dependent) == 1 and dependent[0] in PRODUCTS[name]:
        return [operands[dependent[0]]] * count
    elif name in PRODUCTS and not dependent and any(not operands[i] for i in PRODUCTS[name]):
        return [Dependence.NONE] * count  # as for the cotangent of a result that nothing uses
    if dependent:
        return [Dependence.OTHER] * count
    if is_ordinary and subprograms(eqn) and Dependence.NONE in operands and name != "while":
        return _of_control_flow(eqn, operands)  # as for the zeros of a `where`
    is_cast = name == "convert_element_type"
    return [operands[0] if is_cast else Dependence.CONSTANT] * count
