"""Which jaxprs an equation holds, how its operands map to theirs, and how to rebuild it."""

import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.jaxprs.primitives import is_known
from jaxops._src.jaxprs.rewriting import (
    AnyJaxpr,
    ClosedJaxpr,
    array_type,
    as_function,
    evaluate,
    hoisted,
    opened,
    rewrite,
    traced,
)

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
#: The calls that are differentiated by a rule of their own, and not through their jaxpr.
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call", "linear_call")
#: The hijax classes behind `checkpoint`, `checkpoint_name` and `scan`, under JAX's flags for them.
_HIJAX_WITHOUT_RULES = ("CheckpointName", "RematTraced", "Scan3")
#: The calls that tell the compiler something, and that `rebuild` therefore keeps.
_KEPT_CALLS = ("remat2", "xla_metadata_call")
#: The jaxpr of these primitives only combines two scalars, and is no control flow.
_COMBINING = re.compile("reduce|reduce_window|select_and_scatter|scatter.*")


class Subprogram(NamedTuple):
    """A jaxpr that an equation runs. Its results line up with those of the equation."""

    jaxpr: AnyJaxpr
    operands: Sequence[int]
    """For each of its inputs, the operand of the equation that gives it."""
    carried: range = range(0)
    """In a loop, the inputs that its first results replace in the next iteration."""
    rows: range = range(0)
    """In a `scan`, the inputs that get one row of their operand in each iteration. The results
    that are not carried are stacked in the same way."""
    is_condition: bool = False
    """Whether its one result only says if a loop goes on."""


def _scan(eqn: JaxprEqn) -> Subprogram:
    """Tells the carry by its shapes, since the parameters that count it differ by version."""
    body, count = opened(eqn.params["jaxpr"])[0], len(eqn.invars)
    whole, carried = (
        sum(array_type(a).shape == array_type(b).shape for a, b in zip(*pair, strict=True))
        for pair in ((eqn.invars, body.invars), (eqn.outvars, body.outvars))
    )
    carry = range(whole - carried, whole)
    return Subprogram(eqn.params["jaxpr"], range(count), carry, range(whole, count))


def _while(eqn: JaxprEqn) -> list[Subprogram]:
    params, count = eqn.params, len(eqn.invars)
    a, b = itertools.accumulate((params["cond_nconsts"], params["body_nconsts"]))
    return [
        Subprogram(params["cond_jaxpr"], [*range(a), *range(b, count)], is_condition=True),
        Subprogram(params["body_jaxpr"], range(a, count), range(b - a, count - a)),
    ]


def _expanded(eqn: JaxprEqn) -> ClosedJaxpr:
    """The jaxpr by which JAX replaces a hijax primitive, or one of ours, before it compiles."""
    expand = jax.make_jaxpr(lambda *args: eqn.primitive.to_lojax(*args, **eqn.params))
    with eqn.ctx.manager:
        return expand(*(v.aval for v in eqn.invars))


def subprograms(eqn: JaxprEqn) -> list[Subprogram]:
    """The jaxprs that an equation runs: a call's, each branch's, or a loop's condition and body.

    The index of a `cond` is its operand 0, and goes to no branch. The body of a `shard_map` sees
    one device's share of each array.
    """
    name, params, every = eqn.primitive.name, eqn.params, range(len(eqn.invars))
    if name in CALLS or name == "shard_map":
        return [Subprogram(params[CALLS.get(name, "jaxpr")], every)]
    if name in ("call_hi_primitive", "guard", "linear_pair"):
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


def implementation(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The jaxpr that a library's own primitive runs, if that is written in JAX, as in lineax."""
    if is_known(eqn) or eqn.effects or subprograms(eqn):
        return None
    try:
        with eqn.ctx.manager:
            closed = traced(partial(eqn.primitive.impl, **eqn.params), [v.aval for v in eqn.invars])
    except Exception:  # it may be written in anything, and need concrete arrays
        return None
    if any(x.primitive is eqn.primitive for x in equations(closed)):
        return None

    def without_checks(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        """A primitive that computes nothing may forbid a `vmap` that the outer one allows."""
        inner = implementation(eqn)
        is_idle = inner is not None and not opened(inner)[0].eqns
        return as_function(inner)(*operands) if inner and is_idle else evaluate(eqn, *operands)

    return traced(lambda *xs: rewrite(closed, without_checks, xs), [v.aval for v in eqn.invars])


def is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether an equation only calls a jaxpr, without a rule of its own or given shardings."""
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    is_placed = any(isinstance(x, jax.sharding.Sharding) for x in shardings)
    return eqn.primitive.name in ("jit", "closed_call", "eval_jaxpr") and not is_placed


def hijax_class(eqn: JaxprEqn) -> type:
    """The class that defines a hijax primitive, also under a `vmap`."""
    primitive = eqn.params["_prim"]
    while type(primitive).__name__ == "VmapOf":
        primitive = primitive.prim
    return type(primitive)


def has_own_rule(eqn: JaxprEqn) -> bool:
    """Whether an equation's derivative can differ from that of its subprogram."""
    if eqn.primitive.name != "call_hi_primitive":
        return eqn.primitive.name in _CUSTOM_RULES
    has_derivative = any(is_inexact(v.aval) for v in eqn.outvars)
    return has_derivative and hijax_class(eqn).__name__ not in _HIJAX_WITHOUT_RULES


def is_opaque(eqn: JaxprEqn) -> bool:
    """Whether an equation without `subprograms` holds a jaxpr all the same, as a kernel does."""
    holds = next(iter(jaxprs_in_params(eqn.params)), None) is not None
    return holds and not _COMBINING.fullmatch(eqn.primitive.name)


def has_side_effects(eqn: JaxprEqn | AnyJaxpr) -> bool:
    """Whether an equation or a jaxpr must run just once. A collective's effect does not count."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def named_axes(eqn: JaxprEqn) -> frozenset[Hashable]:
    """The axes of a `vmap` or a mesh that an equation names, as a collective does."""
    effects: Any = eqn.effects
    return frozenset(x.name for x in effects if type(x).__name__ == "NamedAxisEffect")


def equations(closed: AnyJaxpr) -> Iterator[JaxprEqn]:
    """The equations of a jaxpr, and then those of all the jaxprs that they hold."""
    eqns = opened(closed)[0].eqns
    yield from eqns
    for eqn in eqns:
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def held_equations(eqn: JaxprEqn) -> list[JaxprEqn]:
    """The equations that an equation runs, at any depth."""
    return [x for sub in subprograms(eqn) for x in equations(sub.jaxpr)]


def is_inlined(eqn: JaxprEqn) -> bool:
    """Whether `rebuild` puts the one subprogram in the equation's place, without custom rules."""
    return eqn.primitive.name not in ("cond", "scan", "while", "shard_map", *_KEPT_CALLS)


#: `(subprogram, shared, inputs) -> results`.
SubprogramRunner = Callable[[Subprogram, Any, list[Any]], list[Any]]


def rebuild(
    eqn: JaxprEqn, run: SubprogramRunner, operands: Sequence[Any], shared: Any = None
) -> list[Any]:
    """The results of an equation with the same control flow, and `run` for each subprogram.

    Args:
        eqn: An equation that has subprograms.
        run: Gives the results of one subprogram. It must close over no tracer.
        operands: Each may be a pytree of arrays that have the operand's shape, and so may the
            results of `run`.
        shared: A pytree of scalars, which `run` gets wherever it is called.
    """
    name, params, subs = eqn.primitive.name, eqn.params, subprograms(eqn)
    inputs = [operands[i] for i in subs[-1].operands]
    if name == "scan":
        return rebuild_scan(params, partial(run, subs[0], shared), subs[0], inputs)
    if name == "shard_map":
        on_devices = jax.shard_map(
            lambda shared, *inputs: tuple(run(subs[0], shared, list(inputs))),
            in_specs=(jax.P(), *params["in_specs"]),
            axis_names=params["newly_manual_axes"],
            **{key: params[key] for key in ("mesh", "out_specs", "check_vma")},
        )
        return list(on_devices(shared, *inputs))
    if name == "jit":
        inputs = _placed(inputs, params["in_shardings"])
        return _placed(run(subs[0], shared, inputs), params["out_shardings"])
    return run(subs[0], shared, inputs) if is_inlined(eqn) else _rebind(eqn, run, operands, shared)


def _placed(trees: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    """Applies the shardings that a `jit` was given, each to the first leaf of its pytree."""

    def place(tree: Any, sharding: Any) -> Any:
        if not isinstance(sharding, jax.NamedSharding) or not sharding.mesh.are_all_axes_auto:
            return tree
        (first, *rest), structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, [lax.with_sharding_constraint(first, sharding), *rest])

    return list(map(place, trees, shardings))


def rebuild_scan(
    params: dict[str, Any],
    body: Callable[[list[Any]], list[Any]],
    sub: Subprogram,
    inputs: list[Any],
    scan: Callable[..., Any] = lax.scan,
) -> list[Any]:
    """The results of a `scan` with another body. `scan` is called as `lax.scan` is."""

    def iteration(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body([*inputs[: sub.carried.start], *carry, *rows])
        return results[: len(carry)], results[len(carry) :]

    carry, rows = ([inputs[i] for i in positions] for positions in (sub.carried, sub.rows))
    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    carry, rows = scan(iteration, carry, rows, **options)
    return [*carry, *rows]


def _rebind(
    eqn: JaxprEqn, run: SubprogramRunner, operands: Sequence[Any], shared: Any
) -> list[Any]:
    """Binds the equation's own primitive to new jaxprs.

    That keeps what no public function can ask for, such as the batched condition that a `vmap`
    gives a `while_loop`.
    """
    jaxprs, leaves = [], []
    changes: dict[str, Any]
    for sub in subprograms(eqn):
        inputs = [operands[i] for i in sub.operands]
        jaxpr, shapes = jax.make_jaxpr(partial(run, sub), return_shape=True)(shared, inputs)
        jaxprs.append(jaxpr)
        leaves.append(jax.tree.leaves((shared, inputs)))
    name, args = eqn.primitive.name, leaves[-1]
    if name == "cond":
        changes, args = {"branches": tuple(jaxprs)}, [*jax.tree.leaves(operands[0])[:1], *args]
    elif name == "while":
        a, b = (len(each) - len(jax.tree.leaves(shapes)) for each in leaves)
        changes = {"cond_jaxpr": jaxprs[0], "cond_nconsts": a}
        changes |= {"body_jaxpr": jaxprs[1], "body_nconsts": b}
        args = [*leaves[0][:a], *args]
    else:
        jaxpr, consts = hoisted(jaxprs[0], *args)
        is_closed = hasattr(eqn.params["jaxpr"], "consts")
        changes, args = {"jaxpr": jaxpr if is_closed else jaxpr.jaxpr}, [*consts, *args]
        if isinstance(barriers := eqn.params.get("prevent_cse"), tuple):  # one for each operand
            changes["prevent_cse"] = any(barriers)
    results = evaluate(eqn.replace(params=eqn.params | changes), *args)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
