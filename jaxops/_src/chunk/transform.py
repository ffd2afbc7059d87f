"""`chunk` itself."""

from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar

from jaxops._src.chunk.budget import within
from jaxops._src.chunk.plan import JaxprPlan, Settings
from jaxops._src.core import arguments as check
from jaxops._src.guard.transform import is_guarded
from jaxops._src.jaxprs.rewriting import ClosedJaxpr
from jaxops._src.jaxprs.transforms import staged, transformed

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def chunk(
    fun: Callable[_Parameters, _Result], *, max_bytes: int = 2**30, budget: int | None = None
) -> Callable[_Parameters, _Result]:
    """`fun`, with its huge intermediate arrays computed in chunks, in both passes.

    It finds each array that takes more than `max_bytes` on a device: logits, a kernel matrix, the
    inside of an MLP. Where an estimate of the memory says that it pays, that array and what follows
    from it are computed in chunks along axes whose entries are independent. Values, auxiliary
    results, noise and gradients are those of `fun`, up to rounding and the order of sums.

    It looks inside `jit`, `checkpoint`, branches, loops and custom derivative rules, which keep
    their effect. What it does not chunk stays as written, with a warning that gives the line and
    the reason. A function without such an array compiles to the same program as before.

    Put it directly inside `grad`, around the whole loss. Logits then take the three matrix products
    of the plain function if the loss is a weighted sum over the tokens, and four otherwise.

    Args:
        fun: What `guard` takes: a function that `jax.jit` could trace, and that uses no `jax.Ref`.
            It may close over arrays, and take Flax and Equinox models.
        max_bytes: The largest array to leave alone. A chunk of an array takes about as much, or
            less.
        budget: The bytes that both passes may take on one device, beside the arguments, the results
            and the gradients. `chunk` then does what an estimate says is needed, the cheapest
            first: it chunks logits, checkpoints layers and the bodies of scans, nests long scans,
            and chunks smaller arrays. If nothing fits, it takes the leanest plan, with a warning.

    See also:
        `linear_cross_entropy`, `linear_loss`, `guard`

    Examples:
        >>> def energy(x):
        ...     return jnp.exp(-((x[:, None] - x) ** 2)).mean()
        >>> step = jax.jit(jax.value_and_grad(jaxops.chunk(energy, max_bytes=2**16)))
        >>> print(f"{step(jnp.linspace(0, 1, 1000))[0]:.4f}")
        0.8613
    """
    check.function("chunk", "fun", fun)
    if (max_bytes := check.integer("chunk", "max_bytes", max_bytes)) < 1:
        raise ValueError(f"chunk: `max_bytes` must be positive, got {max_bytes}")
    if budget is not None and (budget := check.integer("chunk", "budget", budget)) < 1:
        raise ValueError(
            f"chunk: `budget` must be a positive number of bytes or None, got {budget}"
        )

    def run(closed: ClosedJaxpr) -> list[Any]:
        settings = Settings(max_bytes, max_bytes, max_bytes, is_guarded.value)
        plan = (
            JaxprPlan(closed, settings=settings)
            if budget is None
            else within(closed, settings, budget)
        )
        return plan.reported()([])

    return transformed(fun, partial(staged, "chunk", run))


chunk.__module__ = "jaxops"
