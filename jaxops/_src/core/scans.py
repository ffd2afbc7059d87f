"""Keeps the rules that higher derivatives need inside a `scan`, before JAX 0.12.1."""

from collections.abc import Callable
from typing import TypeVar

import jax

_Result = TypeVar("_Result")

_DROPS_RULES = jax.__version_info__ < (0, 12, 1)


def keep_rules(compute: Callable[[], _Result]) -> _Result:
    """`compute()`, for the forward pass of an op, which calls a `custom_jvp`.

    After differentiating a `scan`, those versions hoist loop-invariant equations out of it, and
    thereby replace each `custom_jvp` by its formula. They leave a checkpoint whole.
    """
    return jax.checkpoint(compute, prevent_cse=False)() if _DROPS_RULES else compute()


def keep_rules_in_jvp(compute: Callable[[], _Result]) -> _Result:
    """The same for a call in a JVP rule, whose linearisation removes one checkpoint."""
    return keep_rules(lambda: keep_rules(compute))
