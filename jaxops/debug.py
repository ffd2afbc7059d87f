"""Finds the line of your code that makes a NaN or a wrong derivative, or takes the memory."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxops._src.chunk.summary import ChunkedArray
from jaxops._src.core import arguments as check
from jaxops._src.debugging import calls, nans, wrong_gradients
from jaxops._src.debugging.finding import Finding
from jaxops._src.debugging.memory import search as memory
from jaxops._src.debugging.memory.report import MemoryEntry, MemoryReport

__all__ = [
    "ChunkedArray",
    "Finding",
    "MemoryEntry",
    "MemoryReport",
    "find_memory",
    "find_nan",
    "find_wrong_gradient",
]


def find_nan(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Finding | None:
    """Finds what makes an output of `fun(*args, **kwargs)` NaN or infinite, or returns `None`.

    It runs `fun` one primitive at a time, through `jit`, `grad`, `vmap`, loops, branches,
    `checkpoint` and custom rules, and follows each bad entry. Only one that reaches an output is
    blamed; of several, the earliest, and one in the value before one in the gradient. A NaN that
    comes from an overflow is blamed on the overflow. An input that reaches an output unchanged,
    such as the inf in a scheduler's state, is blamed only if nothing else is.

    Before it offers `guard` as the cure, it runs `fun` again with `guard` inside the gradient, to
    see that the NaN is gone. It offers no cure whose result differs from the limit at nearby
    points, or just beyond a threshold. If the NaN trips a check, such as `equinox.error_if`, it
    reports where that NaN began.

    Args:
        fun: A function that `jax.jit` could trace, and that uses no `jax.Ref`. Pass its model and
            data as arguments.
        *args: Pytrees, Flax and Equinox models among them. Arrays and floats are traced; other
            leaves, and a model's float attributes, are static. What `fun` updates in place, as an
            NNX step does its model, counts as an output. Nothing of yours is donated or changed.
        **kwargs: More arguments for `fun`, which are treated in the same way.

    See also:
        `guard`, `find_wrong_gradient`

    Examples:
        >>> finding = jaxops.debug.find_nan(jax.grad(jnp.linalg.norm), jnp.zeros(2))
        >>> print(finding.backward, "jaxops.l2_norm" in finding.cure)
        True True
    """
    with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        return nans.search(calls.trace("find_nan", fun, args, kwargs))


def find_wrong_gradient(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Finding | None:
    """Finds the line at which autodiff and `fun(*args, **kwargs)` part ways, or returns `None`.

    It finds a branch that is taken only at this point, a fallback under a threshold that lacks the
    derivative of the formula beyond, a convention that is not the limit, a wrong custom or hijax
    rule, and a gradient that is not finite. It runs `fun` in float64 on the CPU, here and at nearby
    points along three random directions, and compares each step's derivative with differences. A
    step may be off by 0.1%. The finding gives the derivative of one entry by another, which
    `jax.grad` reproduces.

    If float64 shows no fault, it compares the gradient in your own dtypes with that in float64.
    Where an array of it is off by 10%, it names the line that loses the digits, says how, and names
    the op or the dtype that keeps them. `differences` is then the derivative in float64. An error
    that rounding the inputs or the cotangents explains, as at a minimum, is no finding.

    A true kink, such as `abs` at 0, is no finding, and what `stop_gradient` holds stays fixed.
    Where differences cannot decide, as at a jump, it gives a `RuntimeWarning` and returns `None`.

    Args:
        fun: The function itself, not its gradient. Pass a gradient to examine second derivatives.
        *args: As for `find_nan`. All floats in them move, so close over what must stay as it is.
            After the first argument, a mask of zeros and ones stays too.
        **kwargs: More arguments for `fun`, which are treated in the same way.

    See also:
        `find_nan`, `radial`, `testing.check_rule`

    Examples:
        >>> def mixture(w):
        ...     return jaxops.logsumexp(jaxops.log(w) + jnp.array([0, 2]))
        >>> finding = jaxops.debug.find_wrong_gradient(mixture, jnp.array([1.0, 0.0]))
        >>> print(finding.autodiff, finding.differences, "weights=" in finding.cure)
        0.0 7.389 True
    """
    with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        return wrong_gradients.search(calls.trace("find_wrong_gradient", fun, args, kwargs))


def find_memory(step: Callable[..., Any], *args: Any, **kwargs: Any) -> MemoryReport:
    """Finds the lines that hold the memory at the peak of `step(*args, **kwargs)`, on one device.

    It compiles the step and runs nothing, so the step may be far larger than the device. The report
    has the compiler's own count, and an entry for each line and pass, with a cure where one
    applies: `chunk`, its `budget`, `linear_cross_entropy` or donation. Under `chunk`, it also says
    which arrays are chunked. If the compiler's output cannot be read, it gives a `RuntimeWarning`,
    and only the totals.

    Args:
        step: The whole step, with its gradient and its update. If it is jitted, its donation, its
            shardings and its static arguments hold.
        *args: As for `find_nan`. A `jax.ShapeDtypeStruct` may stand for any array, and may have a
            sharding. Nothing of yours is donated or changed.
        **kwargs: More arguments for `step`, which are treated in the same way.

    See also:
        `chunk`, `plotting.plot_memory`

    Examples:
        >>> def energy(x):
        ...     return jnp.sin(x @ x.T).std(1).mean()
        >>> points = jax.ShapeDtypeStruct((500_000, 8), "float32")
        >>> report = jaxops.debug.find_memory(jax.grad(energy), points)
        >>> print(report.peak_bytes > 10**12, "jaxops.chunk" in report.entries[0].cure)
        True True
    """
    check.function("find_memory", "step", step)
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, kwargs))):
        raise TypeError(
            "find_memory: `args` must not be traced; call it outside `jit`, `grad` and `vmap`"
        )
    caller = inspect.stack(0)[1]
    with jax.disable_jit(False):
        return memory.search(step, args, kwargs, (caller.filename, caller.lineno))
