"""Runs a jaxpr in float64, whatever its dtypes. That needs `one_device.cpu_with_float64`.

Tracing the function anew would change its random numbers and thresholds, and keep its casts.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.programs import one_device
from jaxops._src.programs.control_flow import equations, subprograms
from jaxops._src.programs.guard.primitives import PRODUCTS, WITHOUT_POLES
from jaxops._src.programs.jaxprs import traced
from jaxops._src.programs.lines import OURS, frames_of
from jaxops._src.programs.one_device import Step

#: JAX's own primitives, which take any float. A callback or a kernel keeps its dtypes.
_GENERIC = {
    *one_device.EXPORTED - {"bitcast_convert_type", "nextafter"},
    *(*one_device.COLLECTIVES, *one_device.PLACING, *PRODUCTS, *WITHOUT_POLES, "geqrf"),
}


def _wide_type(dtype: Any) -> Any:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return jnp.dtype(complex if jnp.issubdtype(dtype, jnp.complexfloating) else float)


def wide(x: Any) -> Any:
    """A float in 64 bits, and anything else in its own dtype. It leaves its device first."""
    x = one_device.on_host(x)
    if not is_inexact(aval := jax.typeof(x)):
        return x
    dtype = _wide_type(aval.dtype)
    return x.astype(dtype) if isinstance(x, jax.core.Tracer) else np.asarray(x, dtype)


def _widened_param(name: str, value: Any) -> Any:
    if value is None or name == "precision":
        return None
    if name in ("dtype", "new_dtype", "preferred_element_type"):
        return _wide_type(value)
    if name in ("jaxpr", "update_jaxpr"):  # which combines single numbers
        types = [jax.ShapeDtypeStruct((), _wide_type(v.aval.dtype)) for v in value.invars]
        closed = traced(lambda *args: in_float64(value, args), types)
        return closed if hasattr(value, "consts") else closed.jaxpr
    return value


def wide_step(eqn: Any, operands: list[Any], inner: Step | None = None) -> list[Any]:
    """The results of an equation. `inner` takes the place of this function in its subprograms."""
    name = eqn.primitive.name
    if name == "reduce_precision":
        return [wide(operands[0])]
    if subprograms(eqn):
        return one_device.step(eqn, operands, partial(in_float64, step=inner))
    if name in _GENERIC:
        params = {key: _widened_param(key, value) for key, value in eqn.params.items()}
        return one_device.step(eqn.replace(params=params), list(map(wide, operands)))
    pairs = zip(operands, eqn.invars, strict=True)
    narrow = [jnp.asarray(x, v.aval.dtype) if is_inexact(v.aval) else x for x, v in pairs]
    return list(map(wide, one_device.step(eqn, narrow)))


def in_float64(program: Any, args: Sequence[Any], step: Step | None = None) -> list[Any]:
    """The results of a jaxpr, without its custom rules."""
    return one_device.results(program, list(map(wide, args)), step or wide_step, wide)


def _through_bits(eqns: Sequence[Any]) -> list[Any]:
    """The floats that are taken apart into bits to make others, as by `ldexp`.

    The ops of jaxops do that to an exponent alone, which loses nothing.
    """

    def is_ours(eqn: Any) -> bool:
        files = (x.file_name for x in frames_of(eqn) if not x.file_name.startswith(OURS[0]))
        return next(files, "").startswith(f"{OURS[1]}_src{os.sep}numerics")

    casts = [e for e in eqns if e.primitive.name == "bitcast_convert_type" and not is_ours(e)]
    makes_floats = any(is_inexact(e.outvars[0].aval) for e in casts)
    return [e.invars[0].aval for e in casts] if makes_floats else []


def epsilon(eqn: Any) -> float:
    """The relative rounding of an equation's results, when it runs in this way."""
    held = [e for sub in subprograms(eqn) for e in equations(sub.jaxpr)]
    narrow = (e for e in (eqn, *held) if e.primitive.name not in _GENERIC and not subprograms(e))
    results = [v.aval for e in narrow if "bitcast" not in e.primitive.name for v in e.outvars]
    inner = (epsilon(e) for e in held if e.primitive.name == "call_hi_primitive")
    dtypes = [float, *(aval.dtype for aval in filter(is_inexact, results + _through_bits(held)))]
    return max([*inner, *(float(jnp.finfo(dtype).eps) for dtype in dtypes)])


def compiled_in_float64(program: Any, step: Step | None = None) -> Callable[[Any], list[Any]]:
    """`in_float64` of one program, jitted."""
    return jax.jit(partial(in_float64, program, step=step))
