"""Runs a jaxpr in float64, whatever it was traced in. That needs `jax.enable_x64`.

Tracing the function anew would change its random numbers and thresholds, and keep its casts.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.programs.control_flow import equations, rebuild, subprograms
from jaxops._src.programs.guard.primitives import PRODUCTS, WITHOUT_POLES
from jaxops._src.programs.jaxprs import evaluate, rewrite, traced

#: JAX's own primitives, which take any float. A callback or a kernel keeps its dtypes.
_GENERIC = {
    x.name
    for module in (primitives, lax, lax.linalg)
    for name, x in vars(module).items()
    if name.endswith("_p")
} - {"bitcast_convert_type", "nextafter"} | {*PRODUCTS, *WITHOUT_POLES, "geqrf"}

Step = Callable[[Any, list[Any]], list[Any]]


def _wide_type(dtype: Any) -> Any:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return jnp.dtype(complex if jnp.issubdtype(dtype, jnp.complexfloating) else float)


def wide(x: Any) -> Any:
    """A float in 64 bits, and anything else as it is."""
    return jnp.asarray(x, _wide_type(jnp.result_type(x))) if is_inexact(jax.typeof(x)) else x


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
        return rebuild(eqn, lambda sub, _, args: in_float64(sub.jaxpr, args, inner), operands)
    if name in _GENERIC:
        params = {key: _widened_param(key, value) for key, value in eqn.params.items()}
        return evaluate(eqn.replace(params=params), *map(wide, operands))
    pairs = zip(operands, eqn.invars, strict=True)
    narrow = (jnp.asarray(x, v.aval.dtype) if is_inexact(v.aval) else x for x, v in pairs)
    return list(map(wide, evaluate(eqn, *narrow)))


def in_float64(program: Any, args: Sequence[Any], step: Step | None = None) -> list[Any]:
    """The results of a jaxpr, without its custom rules."""
    return rewrite(program, step or wide_step, list(map(wide, args)), wide)


def epsilon(eqn: Any) -> float:
    """The relative rounding of an equation's results, when it runs in this way."""
    held = (e for sub in subprograms(eqn) for e in equations(sub.jaxpr))
    narrow = (e for e in (eqn, *held) if e.primitive.name not in _GENERIC and not subprograms(e))
    results = (v.aval for e in narrow if "bitcast" not in e.primitive.name for v in e.outvars)
    dtypes = [float, *(aval.dtype for aval in filter(is_inexact, results))]
    return max(float(jnp.finfo(dtype).eps) for dtype in dtypes)


def compiled_in_float64(program: Any, step: Step | None = None) -> Callable[[Any], list[Any]]:
    """`in_float64` of one program, jitted."""
    return jax.jit(partial(in_float64, program, step=step))
