"""What an interpreter of a jaxpr needs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

#: The primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def called(eqn: Any) -> Any:
    """The jaxpr that an equation only calls, or `None` if it does something else."""
    if eqn.primitive.name == "call_hi_primitive":  # a `checkpoint`, under `jax_remat3`
        expand = jax.make_jaxpr(lambda *args: eqn.primitive.to_lojax(*args, **eqn.params))
        with eqn.ctx.manager:
            return expand(*(v.aval for v in eqn.invars))
    return eqn.params.get(CALLS.get(eqn.primitive.name))


@contextlib.contextmanager
def as_written(eqn: Any) -> Iterator[None]:
    """Gives new equations the mesh, the source line and the scopes of this one."""
    scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes),
        eqn.ctx.manager,
    ):
        yield


def evaluate(eqn: Any, *operands: Any) -> Sequence[Any]:
    """The results of one equation."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, closed or not, and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_layout(eqn: Any) -> tuple[int, int]:
    """How many operands of a `scan` are constants, and how many are carried."""
    body = opened(eqn.params["jaxpr"])[0]
    whole, carried = (
        sum(a.aval.shape == b.aval.shape for a, b in zip(*pair, strict=True))
        for pair in ((eqn.invars, body.invars), (eqn.outvars, body.outvars))
    )
    return whole - carried, carried
