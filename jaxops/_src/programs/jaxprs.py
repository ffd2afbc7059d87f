"""Runs a jaxpr with a rule of one's own for each equation.

This file and `control_flow` hold what differs between JAX's versions.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal, jaxpr_as_fun

T = TypeVar("T")


def merged(items: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    """The items, with new ones in some places."""
    replaced = dict(zip(places, new, strict=True))
    return [replaced.get(i, x) for i, x in enumerate(items)]


def picked(items: Sequence[Any], places: Sequence[int]) -> list[Any]:
    """The items in some places."""
    return [items[i] for i in places]


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, closed or not, and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def traced(fun: Callable[..., Any], types: Sequence[Any]) -> Any:
    """The closed jaxpr of `fun`, for arguments of these types. JAX caches nothing by `fun`."""
    return jax.make_jaxpr(lambda *args: fun(*args))(*types)


def hoisted(closed: Any, *args: Any) -> tuple[Any, list[Any]]:
    """A jaxpr that takes the constants of another before its arguments, and those constants."""
    jaxpr, consts = opened(closed)
    call = jax.make_jaxpr(lambda consts, args: jax.core.eval_jaxpr(jaxpr, consts, *args))
    return call(list(consts), args), list(consts)


def as_function(jaxpr: Any) -> Callable[..., list[Any]]:
    """The function that a closed jaxpr computes."""
    return lambda *args: list(jaxpr_as_fun(jaxpr)(*args))


def evaluate(eqn: Any, *operands: Any) -> list[Any]:
    """The results of one equation."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


@contextlib.contextmanager
def as_written(eqn: Any) -> Iterator[None]:
    """Gives new equations the mesh, the source line and the scopes of this one."""
    scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes),
        eqn.ctx.manager,
    ):
        yield


def rewrite(
    closed: Any,
    rule: Callable[[Any, list[T]], Sequence[T]],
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

    def read(v: Any) -> T:
        return constant(v.val) if isinstance(v, Literal) else env[v]

    for eqn in jaxpr.eqns:
        with as_written(eqn):
            env.update(zip(eqn.outvars, rule(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))
