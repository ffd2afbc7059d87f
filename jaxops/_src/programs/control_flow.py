"""Which jaxprs an equation holds, and how its operands and results map to theirs."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from jaxops._src.programs.jaxprs import opened

#: The primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    "closed_call": "call_jaxpr",
    "composite": "call_jaxpr",
    "compute_on": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_partitioning": "call",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "eval_jaxpr": "call_jaxpr",
    "jit": "jaxpr",
    "linear_call": "callee",
    "remat2": "jaxpr",
    "xla_metadata_call": "jaxpr",
}
#: The jaxpr of these combines single numbers, and is no control flow.
_COMBINING = ("reduce", "reduce_window", "select_and_scatter", "scatter")


class Subprogram(NamedTuple):
    """A jaxpr that an equation runs. Its results line up with those of the equation."""

    jaxpr: Any
    operands: Sequence[int]
    """For each of its inputs, the operand of the equation that gives it."""
    carried: range = range(0)
    """In a loop, the inputs that its first results replace in the next turn."""
    rows: range = range(0)
    """In a `scan`, the inputs that get one row of their operand in each turn. The results that
    are not carried are stacked in the same way."""
    is_condition: bool = False
    """Whether its one result only says if a loop goes on."""


def _scan(eqn: Any) -> Subprogram:
    """JAX's versions differ in how the parameters count the carry, so this reads the shapes."""
    body, count = opened(eqn.params["jaxpr"])[0], len(eqn.invars)
    whole, carried = (
        sum(a.aval.shape == b.aval.shape for a, b in zip(*pair, strict=True))
        for pair in ((eqn.invars, body.invars), (eqn.outvars, body.outvars))
    )
    carry = range(whole - carried, whole)
    return Subprogram(eqn.params["jaxpr"], range(count), carry, range(whole, count))


def _while(eqn: Any) -> list[Subprogram]:
    params, count = eqn.params, len(eqn.invars)
    a, b = itertools.accumulate((params["cond_nconsts"], params["body_nconsts"]))
    return [
        Subprogram(params["cond_jaxpr"], [*range(a), *range(b, count)], is_condition=True),
        Subprogram(params["body_jaxpr"], range(a, count), range(b - a, count - a)),
    ]


def _expanded(eqn: Any) -> Any:
    """The jaxpr that a primitive stands for which JAX replaces before it compiles."""
    expand = jax.make_jaxpr(lambda *args: eqn.primitive.to_lojax(*args, **eqn.params))
    with eqn.ctx.manager:
        return expand(*(v.aval for v in eqn.invars))


def subprograms(eqn: Any) -> list[Subprogram]:
    """The jaxprs that an equation runs: a call's, each branch's, or a loop's condition and body.

    The index of a `cond` is its operand 0, and goes to no branch. The body of a `shard_map` sees
    one device's share of each array.
    """
    name, params, every = eqn.primitive.name, eqn.params, range(len(eqn.invars))
    if name in CALLS or name == "shard_map":
        return [Subprogram(params[CALLS.get(name, "jaxpr")], every)]
    if name in ("call_hi_primitive", "guard"):  # the first is a `checkpoint`, under `jax_remat3`
        return [Subprogram(_expanded(eqn), every)]
    if name == "cond":
        return [Subprogram(branch, every[1:]) for branch in params["branches"]]
    if name == "scan":
        return [_scan(eqn)]
    if name == "while":
        return _while(eqn)
    if name == "custom_linear_solve":
        _, start, stop, end = itertools.accumulate(params["const_lengths"])
        return [Subprogram(params["jaxprs"].solve, [*every[start:stop], *every[end:]])]
    return []


def is_opaque(eqn: Any) -> bool:
    """Whether an equation without `subprograms` holds a jaxpr all the same, as a kernel does."""
    holds = next(iter(jaxprs_in_params(eqn.params)), None) is not None
    return (
        holds
        and not eqn.primitive.name.startswith(_COMBINING[-1])
        and (eqn.primitive.name not in _COMBINING)
    )
