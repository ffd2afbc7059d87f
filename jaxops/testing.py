"""Checks a backward rule, from `jaxops.rules` or a plain `jax.custom_vjp`. It needs no pytest."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from jaxops._src.checking.rule_checks import CHECKS, Subject
from jaxops._src.core import arguments as check

__all__ = ["check_rule"]


def check_rule(
    op: Callable[..., Any],
    *args: Any,
    reference: Callable[..., Any] | None = None,
    skip: str | Collection[str] = (),
) -> None:
    r"""Checks the derivatives of `op` at `args`, and raises an `AssertionError` if one is wrong.

    The error names each check that failed, the argument and the worst entry. Choose small arguments
    away from kinks, where finite differences have no one answer. They adapt their step to each
    entry, and their own error is added to the tolerance. An op that draws random numbers must fix
    their dtype, or it draws others in float64. A tolerance is relative to the entry plus a quarter
    of the median entry, so check a tail in a call of its own.

    The gradient in the dtypes of `args` and the zero cotangent run on the default device. All work
    in float64 runs on the CPU, but for a kernel that only an accelerator can compile.

    | check | what must hold |
    |---|---|
    | `"gradient"` | It matches that of `reference`, or central differences in float64 at up to 64 entries of each argument: to 3e-4 in float32, 1e-6 in float64, and 4 steps of half precision. |
    | `"linearity"` | The gradient is linear in the cotangent. |
    | `"dtypes"` | In half precision and float32, a gradient has its argument's dtype, and a result has that or float32. |
    | `"zero_cotangent"` | It gives a zero gradient, also with each array at 0 and at -1. So a `jnp.where` after the op is safe. |
    | `"vmap"` | `vmap` of `grad` and `grad` of `vmap` match a loop, with each argument mapped in turn. |
    | `"second_derivative"` | Both modes over the gradient match its finite differences in float64. |

    Args:
        op: Any function that `jax.jit` and `jax.grad` accept.
        *args: Pytrees. Their floats are differentiated, and other leaves stay as they are. A list
            of numbers is one array.
        reference: The true function, in JAX or NumPy, which is evaluated in float64. The value is
            compared with it too. Entries where it gives NaN are not compared.
        skip: The names of checks to leave out.

    See also:
        `rules.define`, `rules.elementwise`

    Examples:
        >>> jaxops.testing.check_rule(jaxops.sqrt, [0.5, 4.0], reference=jnp.sqrt)
        >>> try:
        ...     jaxops.testing.check_rule(jnp.sqrt, [0.5, 4.0])
        ... except AssertionError as error:
        ...     print(str(error).replace(", the", ",\nthe"))
        check_rule: sqrt fails
        zero_cotangent: with a zero cotangent and `args[0]` at 0,
        the gradient by `args[0]` is nan at entry (0,), expected 0
    """  # noqa: E501
    check.function("check_rule", "op", op)
    if reference is not None:
        check.function("check_rule", "reference", reference)
    skip = [
        check.option("check_rule", "skip", x, CHECKS)
        for x in ([skip] if isinstance(skip, str) else skip)
    ]
    failures, first = [], None
    with np.errstate(all="ignore"), jax.default_matmul_precision("highest"), jax.debug_nans(False):
        subject = Subject(op, reference, [check.listed(x) for x in args])
        if not subject.args or not subject.results:
            raise ValueError("check_rule: `args` and the result of `op` must hold floats")
        for name in (name for name in CHECKS if name not in skip):
            try:
                CHECKS[name](subject)
            except AssertionError as error:
                failures.append(f"{name}: {error}")
            except Exception as error:  # JAX refuses many a broken rule by itself
                failures.append(f"{name}: {type(error).__name__}: {error}")
                first = first or error
    if failures:
        title = f"check_rule: {getattr(op, '__name__', 'the op')} fails"
        raise AssertionError("\n".join([title, *failures])) from first
