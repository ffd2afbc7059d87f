"""Runs a jaxpr in float64, whatever its dtypes. That needs `one_device.cpu_with_float64`.

Tracing the function anew would change its random numbers and thresholds, and keep its casts.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.jaxprs import one_device
from jaxops._src.jaxprs.control_flow import held_equations, subprograms
from jaxops._src.jaxprs.one_device import EquationRule
from jaxops._src.jaxprs.primitives import ANY_PRECISION
from jaxops._src.jaxprs.rewriting import AnyJaxpr, array_type, traced


def _upcast_dtype(dtype: Any) -> Any:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return jnp.dtype(complex if jnp.issubdtype(dtype, jnp.complexfloating) else float)


def upcast(x: Any) -> Any:
    """Takes `x` off its device, and upcasts it to 64 bits if it is a real or complex float."""
    x = one_device.on_host(x)
    if not is_inexact(aval := jax.typeof(x)):
        return x
    dtype = _upcast_dtype(aval.dtype)
    return x.astype(dtype) if isinstance(x, jax.core.Tracer) else np.asarray(x, dtype)


def _upcast_param(name: str, value: Any) -> Any:
    if value is None or name == "precision":
        return None
    if name in ("dtype", "new_dtype", "preferred_element_type"):
        return _upcast_dtype(value)
    if name in ("jaxpr", "update_jaxpr"):  # the combining function of a reduction or scatter
        types = [jax.ShapeDtypeStruct((), _upcast_dtype(v.aval.dtype)) for v in value.invars]
        closed = traced(lambda *args: in_float64(value, args), types)
        return closed if hasattr(value, "consts") else closed.jaxpr
    return value


def evaluate_in_float64(
    eqn: JaxprEqn, operands: list[Any], inner: EquationRule | None = None
) -> list[Any]:
    """The results of an equation in float64. In its inner jaxprs, `inner` replaces this rule."""
    name = eqn.primitive.name
    if name == "reduce_precision":
        return [upcast(operands[0])]
    if subprograms(eqn):
        return one_device.step(eqn, operands, partial(in_float64, rule=inner))
    if name in ANY_PRECISION:
        params = {key: _upcast_param(key, value) for key, value in eqn.params.items()}
        return one_device.step(eqn.replace(params=params), list(map(upcast, operands)))
    pairs = zip(operands, eqn.invars, strict=True)
    narrow = [jnp.asarray(x, array_type(v).dtype) if is_inexact(v.aval) else x for x, v in pairs]
    return list(map(upcast, one_device.step(eqn, narrow)))


def in_float64(jaxpr: AnyJaxpr, args: Sequence[Any], rule: EquationRule | None = None) -> list[Any]:
    """The results of a jaxpr in float64, without its custom rules."""
    return one_device.results(jaxpr, list(map(upcast, args)), rule or evaluate_in_float64, upcast)


def _through_bits(eqns: Sequence[JaxprEqn]) -> list[ShapedArray]:
    """The types of the floats that are taken apart into bits to make other floats, as by `ldexp`.

    Such a float is rounded to its own dtype. A cast next to a left shift does not count if the bits
    go nowhere else: it only builds the exponent of a power of two, which loses nothing.
    """
    shifts = [e for e in eqns if e.primitive.name == "shift_left"]
    others = (e for e in eqns if e.primitive.name != "shift_left")
    read_elsewhere = {id(v) for e in others for v in e.invars}
    exponents = {id(e.invars[0]) for e in shifts} - read_elsewhere
    shifted = {id(e.outvars[0]) for e in shifts}
    casts = [
        e
        for e in eqns
        if e.primitive.name == "bitcast_convert_type"
        and id(e.outvars[0]) not in exponents
        and id(e.invars[0]) not in shifted
    ]
    makes_floats = any(is_inexact(e.outvars[0].aval) for e in casts)
    return [array_type(e.invars[0]) for e in casts] if makes_floats else []


def epsilon(eqn: JaxprEqn) -> float:
    """The relative rounding error of an equation under `evaluate_in_float64`."""
    held = held_equations(eqn)
    narrow = (
        e for e in (eqn, *held) if e.primitive.name not in ANY_PRECISION and not subprograms(e)
    )
    computing = (e for e in narrow if e.primitive.name != "bitcast_convert_type")
    results = [array_type(v) for e in computing for v in e.outvars]
    inner = (epsilon(e) for e in held if e.primitive.name == "call_hi_primitive")
    dtypes = [float, *(aval.dtype for aval in filter(is_inexact, results + _through_bits(held)))]
    return max([*inner, *(float(jnp.finfo(dtype).eps) for dtype in dtypes)])


def compiled_in_float64(
    jaxpr: AnyJaxpr, rule: EquationRule | None = None
) -> Callable[[Any], list[Any]]:
    """`in_float64` of one jaxpr, jitted."""
    return jax.jit(partial(in_float64, jaxpr, rule=rule))
