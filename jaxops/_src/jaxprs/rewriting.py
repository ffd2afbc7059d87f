"""Runs a jaxpr with a rule of one's own for each equation.

This file and `control_flow` hold what differs between JAX's versions.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import jax
from jax.core import ShapedArray
from jax.extend import source_info_util

# Newer versions of JAX keep this name as an alias of `Jaxpr`, which they hide from type checkers.
from jax.extend.core import ClosedJaxpr as ClosedJaxpr  # type: ignore[attr-defined]
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

T = TypeVar("T")
#: An operand of an equation, or an output of a jaxpr.
Atom: TypeAlias = Var | Literal
#: A jaxpr with or without the values of its constants.
AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr
#: A function from any number of arrays to a list of arrays, as a jaxpr is.
FlatFunction = Callable[..., list[Any]]


def merged(items: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    """The items, with new ones at the given positions."""
    replaced = dict(zip(positions, new, strict=True))
    return [replaced.get(i, x) for i, x in enumerate(items)]


def picked(items: Sequence[T], positions: Sequence[int]) -> list[T]:
    """The items at the given positions."""
    return [items[i] for i in positions]


def array_type(variable: Atom) -> ShapedArray:
    """The type of a variable that is known to hold an array, and not a token or a `Ref`."""
    return cast(ShapedArray, variable.aval)


def opened(jaxpr: AnyJaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """The open form of a jaxpr, and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def traced(fun: Callable[..., Any], types: Sequence[Any]) -> ClosedJaxpr:
    """The jaxpr of `fun` for arguments of these types. JAX caches nothing under `fun`."""
    return jax.make_jaxpr(lambda *args: fun(*args))(*types)


def hoisted(closed: AnyJaxpr, *args: Any) -> tuple[ClosedJaxpr, list[Any]]:
    """A jaxpr that takes the constants of `closed` before its arguments, and those constants."""
    jaxpr, consts = opened(closed)
    call = jax.make_jaxpr(lambda consts, args: jax.core.eval_jaxpr(jaxpr, consts, *args))
    return call(list(consts), args), list(consts)


def as_function(jaxpr: ClosedJaxpr) -> FlatFunction:
    """The function that a closed jaxpr computes."""
    return lambda *args: list(jaxpr_as_fun(jaxpr)(*args))


def evaluate(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    """The results of one equation."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


@contextlib.contextmanager
def as_written(eqn: JaxprEqn) -> Iterator[None]:
    """Gives new equations the mesh, the source line and the scopes of this one."""
    scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes),
        eqn.ctx.manager,
    ):
        yield


def rewrite(
    closed: AnyJaxpr,
    rule: Callable[[JaxprEqn, list[T]], Sequence[T]],
    args: Sequence[T],
    constant: Callable[[Any], T] = lambda x: x,
) -> list[T]:
    """The results of a jaxpr, where `rule(eqn, operands)` gives those of each equation.

    Args:
        closed: The jaxpr.
        rule: It may take and return anything in the place of arrays.
        args: The inputs, as the rule takes them.
        constant: Turns a constant of the jaxpr into what the rule takes.
    """
    jaxpr, consts = opened(closed)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(constant, consts), *args], strict=True))

    def read(v: Atom) -> T:
        return constant(v.val) if isinstance(v, Literal) else env[v]

    for eqn in jaxpr.eqns:
        with as_written(eqn):
            env.update(zip(eqn.outvars, rule(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))
