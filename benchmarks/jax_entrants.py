"""The entrants that run on JAX."""

import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.cases import Case, Function
from benchmarks.entrant import Entrant, Problem

_MEAN, _PER_TOKEN = "linear_cross_entropy[mean]", "linear_cross_entropy[per token]"


def _vjp(fun: Function, learned: int, *args: Any) -> tuple[Any, Function]:
    return jax.vjp(lambda *floats: fun(*floats, *args[learned:]), *args[:learned])


def value_and_vjp(fun: Function, learned: int, g: Any, *args: Any) -> tuple[Any, ...]:
    y, pull_back = _vjp(fun, learned, *args)
    return y, *pull_back(g.astype(y.dtype))


def cast(tree: Any, dtype: Any) -> Any:
    """The tree with its floats in `dtype`."""
    return jax.tree.map(
        lambda x: jnp.asarray(x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x), tree
    )


def _residual_bytes(fun: Function, problem: Problem) -> int:
    """What the backward keeps beyond the inputs: the leaves of the `jax.vjp` closure."""
    keep = jax.make_jaxpr(lambda *args: _vjp(fun, problem.case.learned, *args)[1])
    jaxpr = keep(*problem.args).jaxpr
    kept = {id(v): v.aval for v in jaxpr.outvars if not any(v is x for x in jaxpr.invars)}
    return sum(aval.size * aval.dtype.itemsize for aval in kept.values())


def ready(fun: Function, *args: Any) -> Any:
    return jax.block_until_ready(fun(*args))


def _calls(forward: Function, both: Function, g: Any, args: list[Any]) -> dict[str, Function]:
    return {
        "forward": partial(jax.jit(forward), *args),
        "vjp": partial(jax.jit(both), g, *args),
    }


def jitted(fun: Function, problem: Problem) -> Entrant:
    """A JAX function, with the memory that it needs."""
    g = problem.cotangent.astype(jax.eval_shape(fun, *problem.args).dtype)
    both = partial(value_and_vjp, fun, problem.case.learned)
    calls = _calls(fun, both, g, problem.args)
    entrant = Entrant(calls, calls["vjp"])
    analysis = jax.jit(both).lower(g, *problem.args).compile().memory_analysis()
    if analysis is not None:
        entrant.facts["temporary_bytes"] = analysis.temp_size_in_bytes
    entrant.facts["residual_bytes"] = _residual_bytes(fun, problem)
    return entrant


def compile_seconds(fun: Function, problem: Problem) -> float:
    """The time to trace, lower and compile the value with its VJP, from empty caches."""
    jax.clear_caches()
    both, start = partial(value_and_vjp, fun, problem.case.learned), time.perf_counter()
    jax.jit(both).lower(problem.cotangent, *problem.args).compile()
    return time.perf_counter() - start


def widened(case: Case, *args: Any) -> Any:
    """Stock JAX on widened inputs, with a result of the same dtype as ours."""
    return case.stock(*cast(args, "float32")).astype(jax.eval_shape(case.ours, *args).dtype)


def stock_in_float32(problem: Problem) -> Entrant | None:
    return (
        None
        if problem.dtype == "float32" or problem.case.group == "real"
        else jitted(partial(widened, problem.case), problem)
    )


def roofline(problem: Problem) -> Entrant | None:
    """A program that reads and writes the same large arrays, with next to no arithmetic."""
    if (
        problem.case.group in ("chunked", "matrix", "step", "guard", "chunk", "real")
        or problem.case.name == "embed"
    ):
        return None
    y = jax.eval_shape(problem.case.ours, *problem.args)
    large = [x for x in problem.args if x.shape == problem.args[0].shape]

    def forward(*xs: Any) -> Any:
        total = sum(cast(jax.lax.optimization_barrier(xs), "float32"))  # no copy is shared
        total = -total if y.shape == total.shape else total.sum(range(y.ndim, total.ndim))
        return total.astype(y.dtype)

    def both(g: Any, *xs: Any) -> list[Any]:
        g = jnp.expand_dims(g, range(g.ndim, xs[0].ndim))
        return [forward(*xs), *((g * x).astype(x.dtype) for x in xs[: problem.case.learned])]

    return Entrant(_calls(forward, both, problem.cotangent.astype(y.dtype), large), None)


def tokamax(problem: Problem) -> Entrant | None:
    """Its layer norm, and its chunked linear cross entropy."""
    name = problem.case.name
    if name != "layer_norm" and name not in (_MEAN, _PER_TOKEN):
        return None
    import tokamax
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # or tokamax would read this program's command line
    if name == "layer_norm":
        return jitted(partial(tokamax.layer_norm, epsilon=1e-5), problem)
    loss = partial(
        tokamax.linear_softmax_cross_entropy_loss,
        reduction="mean" if "mean" in name else "none",
        implementation="chunked_xla",
    )
    return jitted(lambda hidden, kernel, labels: loss(hidden, labels, kernel), problem)
