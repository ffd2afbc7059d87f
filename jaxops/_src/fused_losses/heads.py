"""Checks the output layers that users pass."""

from typing import NamedTuple

from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike


class Head(NamedTuple):
    """The operands of `hidden @ kernel + bias`."""

    hidden: Array
    kernel: Array
    bias: Array | None = None


def check_head(
    op: str, hidden: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None = None, prefix: str = ""
) -> Head:
    """A head, from the arguments whose names begin with `prefix`."""
    h, w = check.real(op, f"{prefix}hidden", hidden), check.real(op, f"{prefix}kernel", kernel)
    if not check.shape_of(h):
        raise ValueError(f"{op}: `{prefix}hidden` must have shape (..., features), got ()")
    if len(check.shape_of(w)) != 2 or w.shape[0] != h.shape[-1] or w.shape[1] == 0:
        hint = "; transpose it" if check.shape_of(w)[1:] == h.shape[-1:] else ""
        raise ValueError(
            f"{op}: `{prefix}kernel` must have shape ({h.shape[-1]}, vocabulary) for "
            f"`{prefix}hidden` of shape {h.shape}, got {check.shape_of(w)}{hint}"
        )
    if bias is None:
        return Head(h, w)
    meaning = "one offset for each class"
    return Head(h, w, check.parameter(op, f"{prefix}bias", bias, w.shape[1:], meaning))


class ClassCount(NamedTuple):
    """How many classes there are."""

    number: int
    if_padded: int | None
    """`number` if a kernel has more columns than that, and else `None`."""


def check_classes(op: str, num_classes: object, *heads: Head, slices: int = 1) -> ClassCount:
    """Checks `num_classes`. Each head is this device's part of a vocabulary of `slices` parts."""
    widths = [head.kernel.shape[1] * slices for head in heads]
    if num_classes is None:
        return ClassCount(widths[0], None)
    count = check.integer(op, "num_classes", num_classes, "None or a static integer")
    if not 1 <= count <= min(widths):
        raise ValueError(
            f"{op}: `num_classes` must lie between 1 and the {min(widths)} columns of the "
            f"{'narrower ' if len(set(widths)) > 1 else ''}kernel, got {count}"
        )
    return ClassCount(count, count if count < max(widths) else None)
