"""Compiles each op and its baselines for an accelerator, and estimates them. Nothing runs there."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from benchmarks import compilers
from benchmarks.cases import SIZES, Case, Function
from benchmarks.hlo_cost import cost
from benchmarks.jax_entrants import value_and_vjp, widened
from benchmarks.table import OPS


def _lower(device: Any, fun: Function, learned: int, args: Sequence[Any], dtype: str) -> Any:
    sharding = jax.sharding.make_single_device_sharding(device)

    def place(x: Any, floats: Any) -> Any:
        kind = floats if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
        return jax.ShapeDtypeStruct(x.shape, kind, sharding=sharding)

    args = jax.tree.map(partial(place, floats=dtype), args)
    y = jax.eval_shape(fun, *args)
    return jax.jit(partial(value_and_vjp, fun, learned)).lower(place(y, y.dtype), *args)


def _figures(device: Any, case: Case, fun: Function, size: str, dtype: str) -> dict[str, float]:
    lowered = _lower(device, fun, case.learned, case.inputs(None, SIZES[size]), dtype)
    compiled = lowered.compile()
    seconds, kernels = cost(compiled.as_text(), device.platform)
    return {
        "vjp": seconds,
        "kernels": kernels,
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
        "lines": len(lowered.as_text().splitlines()),
    }


def estimate(target: str, cases: Sequence[Case], size: str, dtype: str) -> list[dict[str, Any]]:
    """A race for each case. The table's other rows of those ops are compiled too, for errors."""
    device, races = compilers.device(target), []
    for case in tqdm(cases, unit="case"):
        forms = {"jaxops": case.ours, "stock": case.stock, **case.rivals}
        if dtype != "float32":
            forms["stock in float32"] = partial(widened, case)
        entrants = {name: _figures(device, case, fun, size, dtype) for name, fun in forms.items()}
        label = {"case": case.name, "group": case.group, "size": size, "dtype": dtype}
        races.append({**label, "entrants": entrants})
    names = {case.name.partition("[")[0] for case in cases}
    for op in tqdm([op for op in OPS if op.name in names or not op.has_rule], unit="row"):
        _lower(device, op, 1, [op.inputs()], dtype).compile()
    return races
