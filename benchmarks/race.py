"""Checks the entrants of one problem against float64, then times them side by side."""

import importlib
import random
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import jax_entrants
from benchmarks.cases import OTHER_STOCK, REAL, SIZES, Case
from benchmarks.entrant import Entrant, Problem
from benchmarks.jax_entrants import cast, compile_seconds, jitted, ready, value_and_vjp

#: The largest relative error, in the 2-norm of each result, that counts as right.
TOLERANCES = {"float32": 1e-4, "bfloat16": 1e-2}
_SAMPLE_SECONDS = 0.01  # short calls are repeated until a sample takes this long
_SLOW_SECONDS = 0.15  # slower calls take part in a third of the rounds
_SETTLE_SECONDS = 0.02


def _peer(module: str, problem: Problem, **options: Any) -> Entrant | None:
    return importlib.import_module(f"benchmarks.{module}").entrant(problem, **options)


def _rival(name: str, problem: Problem) -> Entrant | None:
    rivals = problem.case.rivals
    return jitted(rivals[name], problem) if name in rivals else None


#: Each builds an entrant, returns `None` if it has no such op, or raises an `ImportError`.
ENTRANTS: dict[str, Callable[[Problem], Entrant | None]] = {
    "jaxops": lambda problem: jitted(problem.case.ours, problem),
    "stock": lambda problem: jitted(problem.case.stock, problem),
    "control": lambda problem: jitted(problem.case.ours, problem),
    "stock in float32": jax_entrants.stock_in_float32,
    **{name: partial(_rival, name) for name in (OTHER_STOCK, "checkpoint", "dots_saveable")},
    "roofline": jax_entrants.roofline,
    "lax.map": partial(_rival, "lax.map"),
    "tokamax": jax_entrants.tokamax,
    "PyTorch": partial(_peer, "torch_entrants", compiled=False),
    "torch.compile": partial(_peer, "torch_entrants", compiled=True),
    "DyNet": partial(_peer, "dynet_entrant"),
}


def pose(case: Case, size: str, dtype: str) -> Problem:
    """Seeded arguments and a random cotangent."""
    rng = np.random.default_rng(0)
    args = cast(case.inputs(rng, SIZES[size]), dtype)
    g = np.asarray(rng.standard_normal(jax.eval_shape(case.stock, *args).shape, np.float32))
    real = size == REAL and case.group in ("chunked", "real")
    return Problem(case, dtype, args, cast(g, dtype), real)


def _widened(problem: Problem) -> Problem:
    return replace(problem, args=cast(problem.args, "float32"))


def _truth(problem: Problem) -> list[Any]:
    """In float64 on the CPU, as a TPU has none. For a real model that would take too long.

    So a real head gets float32 on the device, and a real decoder the loss of stock JAX.
    """
    if problem.real:
        reference = jitted(problem.case.stock, problem if problem.whole_step else _widened(problem))
        with jax.default_matmul_precision(None if problem.whole_step else "highest"):
            return jax.tree.leaves(reference.results())[: 1 if problem.whole_step else None]
    case, arrays = problem.case, jax.device_get((problem.cotangent, *problem.args))
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        both = jax.jit(partial(value_and_vjp, case.exact or case.stock, case.learned))
        found = both(*cast(arrays, "float64"))
        return [np.asarray(x) for x in jax.tree.leaves(found)]


def relative_error(found: Any, exact: list[Any]) -> float:
    """The worst over the value and the gradients; NaN if any holds a NaN."""

    def error(x: Any, right: Any) -> Any:
        xp = jnp if isinstance(right, jax.Array) else np  # a truth on the device stays there
        x = xp.asarray(x)
        if x.size < right.size:  # an entrant that sums its losses
            right = right.sum()
        wide = xp.result_type(float)
        return xp.linalg.norm(x.ravel().astype(wide) - right.ravel()) / xp.linalg.norm(right)

    return float(np.max([error(*pair) for pair in zip(jax.tree.leaves(found), exact, strict=True)]))


def _clock(call: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):  # JAX returns before it has computed, so the device's queue stays full
        results = call()
    jax.block_until_ready(results)
    return (time.perf_counter() - start) / repeats


def median_seconds(
    calls: dict[str, Callable[[], Any]], rounds: int, spinning: Collection[str] = ()
) -> dict[str, float]:
    """Times the calls in turn, in a new order each round."""
    repeats = {}
    for name, call in calls.items():
        _clock(call, 1)  # it may compile
        repeats[name] = 1 + int(_SAMPLE_SECONDS / _clock(call, 1))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for done in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            if 3 * done >= rounds and min(samples[name]) > _SLOW_SECONDS:
                continue
            samples[name].append(_clock(calls[name], repeats[name]))
            if name in spinning:
                time.sleep(_SETTLE_SECONDS)
    return {name: statistics.median(times) for name, times in samples.items()}


def race(problem: Problem, names: Collection[str], rounds: int) -> dict[str, dict[str, Any]]:
    """The figures of each entrant. A wrong peer is marked; a wrong jaxops stops the run."""
    exact, entrants = _truth(problem), {}
    figures: dict[str, dict[str, Any]] = {}
    # Products are timed at the device's default precision, which may be too coarse to check.
    precision = (
        "highest"
        if problem.case.group in ("chunked", "matrix", "step", "guard", "chunk")
        and not problem.real
        else None
    )
    for name in names:
        try:
            entrant = ENTRANTS[name](problem)
        except ImportError:
            figures[name] = {"missing": True}
            continue
        if entrant is None:
            continue
        entrants[name], figures[name] = entrant, dict(entrant.facts)
        if entrant.results is not None:
            with jax.default_matmul_precision(precision):
                error = relative_error(jax.tree.leaves(entrant.results())[: len(exact)], exact)
            right = error <= TOLERANCES[problem.dtype]
            figures[name] |= {"error": error if np.isfinite(error) else None, "right": right}
            if name == "jaxops" and not right:
                raise ArithmeticError(
                    f"{problem.case.name} in {problem.dtype} is off by {error:.1e}"
                )
    del exact
    spinning = [name for name, entrant in entrants.items() if entrant.spins]
    for each, samples in (("forward", (rounds + 1) // 2), ("vjp", rounds)):
        calls = {name: entrant.calls[each] for name, entrant in entrants.items()}
        for name, seconds in median_seconds(calls, samples, spinning).items():
            figures[name][each] = seconds
    return figures


def overheads(case: Case, size: str, rounds: int) -> dict[str, dict[str, float]]:
    """Seconds to compile at `size`, and seconds for an eager call on a tiny input."""
    forms = {"jaxops": case.ours, "stock": case.stock}
    problem, tiny = pose(case, size, "float32"), pose(case, "256", "float32").args
    compiles = [
        {k: compile_seconds(f, problem) for k, f in forms.items()} for _ in range(min(rounds, 2))
    ]
    found = {"compile": {name: min(times[name] for times in compiles) for name in forms}}
    if case.group not in ("step", "guard", "chunk"):
        calls = {name: partial(ready, fun, *tiny) for name, fun in forms.items()}
        calls["jax.nn.sigmoid"] = partial(ready, jax.nn.sigmoid, tiny[0])
        found["eager"] = median_seconds(calls, 3 * rounds)
    return found
