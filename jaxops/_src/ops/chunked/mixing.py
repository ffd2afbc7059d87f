"""Refuses a function for `linear_loss` whose results on chunks would not be those on all tokens."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.programs.dependence import Cause, Dependence, Digit, Fault, combined
from jaxops._src.programs.follow import CustomRule, Follower, is_followed
from jaxops._src.programs.jaxprs import evaluate, opened
from jaxops._src.programs.lines import line_of

_ADVICE = {
    Cause.MIXED: (
        "`{name}` combines or moves the rows of different tokens",
        "Compute what needs several tokens outside `fun`, and pass it in `per_token` or as "
        "`weights=`; take sums and means with `where=` and `reduction=`. If each token is treated "
        "by itself after all, write `fun` for one token and apply `jax.vmap`.",
    ),
    Cause.POSITION: (
        "`{name}` meets an array that differs from token to token and is none of `fun`'s "
        "arguments, such as `arange(n)` or one that `fun` closes over",
        "Make that array for all tokens outside `fun`, and pass it in `per_token`.",
    ),
    Cause.NOISE: (
        "one key draws the noise of all tokens, which would repeat in every chunk",
        "Pass a key for each token in `per_token`, from `jax.random.split`, and draw under "
        "`jax.vmap`.",
    ),
    Cause.COUNT: (
        "`{name}` uses the number of tokens, which would be that of a chunk",
        'Use `reduction="mean"`, or count the tokens outside `fun`.',
    ),
}


class Checked(NamedTuple):
    """What the check learned of a function whose values are right."""

    closure: Sequence[Any]
    """The types of the arrays that it closes over."""
    gradient_error: str | None
    """Why it must not be differentiated, if one of its custom rules mixes tokens."""


def _message(fault: Fault, subject: str = "`fun`") -> str:
    what, advice = _ADVICE[fault.cause]
    what = what.format(name=fault.path[-1].primitive.name if fault.path else "return")
    return (
        f"linear_loss: {subject} mixes tokens{line_of(fault.path)}: {what}. It runs on chunks of "
        f"the tokens, so a token's results must depend on its own rows alone. {advice}"
    )


def _first_fault(
    follower: Follower, program: Any, found: Sequence[Dependence], expected: Sequence[Dependence]
) -> Fault | None:
    """Compares the results of a program with the rows that they should have."""
    jaxpr = opened(program)[0]
    for v, *pair in zip(jaxpr.outvars, found, expected, strict=True):
        made_by = tuple(eqn for eqn in jaxpr.eqns if any(v is each for each in eqn.outvars))
        if pair[1].row and (fault := combined(pair, made_by, follower.allowed).fault):
            return fault
    return None


def _rule_fault(rule: CustomRule, count: int) -> Fault | None:
    """Follows the cotangents of a custom rule. JAX's own rules mix only what their values mix."""
    eqn = rule.path[-1]
    moving, moved = (
        [i for i, (v, x) in enumerate(zip(*side, strict=True)) if x.row and is_inexact(v.aval)]
        for side in ((eqn.invars, rule.operands), (eqn.outvars, rule.results))
    )

    def both_passes(operands: list[Any], g: list[Any]) -> Any:
        def of_moving(given: dict[int, Any]) -> list[Any]:
            results = evaluate(eqn, *(given.get(i, x) for i, x in enumerate(operands)))
            return [results[i] for i in moved]

        results, pull_back = jax.vjp(of_moving, {i: operands[i] for i in moving})
        return results, pull_back(g)

    if not moving or not moved:
        return None
    try:
        types = [v.aval for v in eqn.invars], [eqn.outvars[i].aval for i in moved]
        program = jax.make_jaxpr(both_passes)(*types)
    except Exception:  # the rule may be unusable, and JAX says so if a gradient ever needs it
        return None
    # JAX's rule for `.at[].set()` numbers the updates, and a custom rule may call it.
    follower, results = Follower(count, allowed=Cause.POSITION), [rule.results[i] for i in moved]
    found = follower.follow(program, [*rule.operands, *results], path=rule.path[:-1])
    _warn(follower)
    fault = _first_fault(follower, program, found, [*results, *(rule.operands[i] for i in moving)])
    return fault if fault is None or line_of(fault.path) else fault._replace(path=rule.path)


def _warn(follower: Follower) -> None:
    for name, line in {(path[-1].primitive.name, line_of(path)) for path in follower.unknown}:
        warnings.warn(
            f"linear_loss: cannot see whether `{name}`{line} mixes tokens. `fun` runs on chunks of "
            "the tokens, so its results are wrong unless that step treats each token by itself.",
            stacklevel=1,
        )


def _follow(program: Any, count: int, twin: Any) -> tuple[Follower, Fault | None]:
    follower, rows = Follower(count), Dependence((Digit(0, 1, count),))
    found = follower.follow(program, [rows] * len(program.in_avals), twin)
    return follower, _first_fault(follower, program, found, [rows] * len(found))


def _examine(
    trace: Callable[[int], Any], program: Any, count: int
) -> tuple[Follower, Fault | None]:
    """Follows the tokens at two sizes, since a shift by their number would move nothing."""
    twin = None
    with contextlib.suppress(Exception):  # then chunks of another size would raise it too
        twin = trace(2 * count)
    follower, fault = _follow(program, count, twin)
    if fault is None and twin is not None:
        fault = _follow(twin, 2 * count, None)[1]
    return follower, fault


def _whole_batches(fault: Fault | None, count: int) -> int | None:
    """A larger count at which `lax.map(..., batch_size=)` would not slice off a remainder.

    A function that slices the tokens for another reason does so at that count too.
    """
    if fault is None or not fault.path or fault.path[-1].primitive.name != "slice":
        return None
    params = fault.path[-1].params
    cut = [*params["start_indices"][:1], *params["limit_indices"][:1]]
    return next((2 * at for at in cut if 2 * at > count), None)


def check_mixing(trace: Callable[[int], Any], count: int) -> Checked:
    """Raises a `ValueError` if a function mixes tokens, and warns if it cannot tell.

    Args:
        trace: Gives its jaxpr for a number of tokens, which lead in all inputs and results.
        count: A number of tokens for which it must work.
    """
    with is_followed(True):
        try:
            program = trace(max(count, 2))
        except Exception:
            if count > 1:
                raise
            return Checked((), None)  # it takes single tokens only, and has none to mix
        count = max(count, 2)
        follower, fault = _examine(trace, program, count)
        if larger := _whole_batches(fault, count):
            with contextlib.suppress(Exception):
                again, still = _examine(trace, trace(larger), larger)
                follower, fault = (follower, fault) if still else (again, None)
        if fault:
            raise ValueError(_message(fault))
        _warn(follower)
        faults = (_rule_fault(rule, follower.count) for rule in follower.rules.values())
        fault = next(filter(None, faults), None)
    closure = [v.aval for v in opened(program)[0].constvars if hasattr(v.aval, "sharding")]
    return Checked(closure, fault and _message(fault, "a custom derivative in `fun`"))
