"""Compiles each op and its baselines for an accelerator, and estimates them. Nothing runs there."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from benchmarks import compilers
from benchmarks.cases import OF_ONE_OP, SIZES, Case, Function
from benchmarks.hlo_cost import cost
from benchmarks.jax_entrants import value_and_vjp, widened
from tests.table import OPS


def _lower(devices: Sequence[Any], case: Case, fun: Function, args: Any, dtype: str) -> Any:
    """The value with its gradients, each of which is split as its argument is."""
    shardings = [jax.sharding.make_single_device_sharding(devices[0])] * len(args)
    whole = shardings[0]
    if case.mesh is not None:
        grid = np.reshape(devices, case.mesh.axis_sizes)
        mesh = jax.sharding.Mesh(grid, case.mesh.axis_names, case.mesh.axis_types)
        whole, *shardings = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), *case.specs))

    def place(sharding: Any, x: Any, floats: Any = dtype) -> Any:
        kind = floats if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
        return jax.ShapeDtypeStruct(x.shape, kind, sharding=sharding)

    args = [jax.tree.map(partial(place, s), x) for s, x in zip(shardings, args, strict=True)]
    y, results = jax.eval_shape(fun, *args), (whole, *shardings[: case.learned])
    step = jax.jit(partial(value_and_vjp, fun, case.learned), out_shardings=results)
    return step.lower(place(whole, y, y.dtype), *args)


def figures(devices: Sequence[Any], case: Case, fun: Function, size: str, dtype: str) -> Any:
    lowered = _lower(devices, case, fun, case.inputs(None, SIZES[size]), dtype)
    compiled = lowered.compile()
    seconds, kernels, bytes_sent, branches = cost(compiled.as_text(), devices[0].platform)
    alone = {}
    if case.group in OF_ONE_OP:
        args = lowered.args_info[0][1:]
        on_device = jax.sharding.make_single_device_sharding(devices[0])
        args = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_device), args
        )
        text = jax.jit(fun).lower(*args).compile().as_text()
        alone["forward"] = cost(text, devices[0].platform).seconds
    return {
        **alone,
        "vjp": seconds,
        "kernels": kernels,
        "branches": branches,
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
        "lines": len(lowered.as_text().splitlines()),
        **({"sent_bytes": bytes_sent} if case.mesh is not None else {}),
    }


def estimate(target: str, cases: Sequence[Case], size: str, dtype: str) -> list[dict[str, Any]]:
    """A race for each case."""
    devices, races = compilers.devices(target), []
    for case in tqdm(cases, unit="case"):
        if case.mesh is not None and case.mesh.size != len(devices):
            continue
        forms = {"jaxops": case.ours, "stock": case.stock, **case.rivals}
        if dtype != "float32" and case.group not in ("real", "guard"):
            forms["stock in float32"] = partial(widened, case)
        entrants = {name: figures(devices, case, fun, size, dtype) for name, fun in forms.items()}
        label = {"case": case.name, "group": case.group, "size": size, "dtype": dtype}
        races.append({**label, "entrants": entrants})
    return races


def compile_rows(devices: Sequence[Any]) -> None:
    """Compiles each row of the table of ops with its gradients, for errors."""
    for op in OPS:
        row = Case(op.id, "row", op.inputs, op, op.stock)
        lowered = _lower(devices, row, op, [op.inputs()], "bfloat16")
        if "cusolver" not in lowered.as_text():  # whose kernels do not come with the compiler
            lowered.compile()
