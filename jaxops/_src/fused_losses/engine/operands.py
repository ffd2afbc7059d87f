"""The arrays of a call, grouped by the axis along which loops and meshes split them.

The same pytree holds their gradients, with `None` for an array that is not differentiated. With a
boolean in the place of each array, it says which arrays are differentiated.
"""

from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arrays import padded_to_width
from jaxops._src.core.dtypes import DType, wide_type

T = TypeVar("T")
Params = TypeVar("Params")
#: The default of a field that is an array wherever it is read.
_UNSET: Any = None


class TokenArrays(NamedTuple):
    """The arrays with an entry for each token. On a device, they are matrices with a row each."""

    hidden: Array
    labels: Array = _UNSET
    """Indices into the classes of all devices. A loss without labels leaves them unset."""
    where: Array | None = None
    shares: Array | None = None
    """The factor of each token's loss in the sum or mean, or `None` if there is no reduction."""
    teacher_hidden: Array | None = None
    per_token: tuple[Array, ...] = ()
    """The loss's own arrays, with the axes of the tokens and one more."""


class ClassArrays(NamedTuple):
    """The arrays whose last axis has an entry for each class.

    If the student's and the teacher's kernel are padded differently, one has columns beyond
    `classes`.
    """

    kernel: Array
    bias: Array | None = None
    teacher_kernel: Array | None = None
    teacher_bias: Array | None = None
    per_class: tuple[Array, ...] = ()
    """The loss's own vectors, which get no gradient."""
    classes: Array = _UNSET
    """The class of each column, in consecutive order. `rule.numbered` sets it on each device."""
    own: Array | None = None
    """Which columns count. The others are padding, or belong to another tile."""

    @property
    def width(self) -> int:
        """The number of columns that all kernels have."""
        width, teacher = self.kernel.shape[1], self.teacher_kernel
        return width if teacher is None else min(width, teacher.shape[1])

    @property
    def counted(self) -> Array:
        """A flag for each column of the kernel: whether it counts."""
        own = jnp.ones(self.classes.shape, bool) if self.own is None else self.own
        return padded_to_width(own, self.kernel.shape[1])

    def padded(self, multiple: int) -> "ClassArrays":
        """Pads the columns to a multiple of `multiple`. The new columns do not count."""
        width = self.classes.size + -self.classes.size % multiple
        if width == self.classes.size:
            return self
        own = jnp.ones(self.classes.shape, bool) if self.own is None else self.own
        padded = jax.tree.map(
            lambda x: padded_to_width(x, width), self._replace(classes=_UNSET, own=own)
        )
        return padded._replace(classes=self.classes[0] + jnp.arange(width, dtype=jnp.int32))

    def positions(self, labels: Array) -> Array:
        """The column of each label, or -1 if it has none here."""
        index = labels - self.classes[0].astype(labels.dtype)
        inside = (index >= 0) & (index < self.classes.size)
        if self.own is not None:
            inside &= self.own.at[index].get(mode="clip", wrap_negative_indices=False)
        return jnp.where(inside, index, -1).astype(jnp.int32)


class Operands(NamedTuple, Generic[Params]):
    """All the arrays of a loss of `hidden @ kernel + bias`. A teacher's get no gradient."""

    rows: TokenArrays
    columns: ClassArrays
    params: Params
    """A pytree of the loss's own arrays, which all tokens and classes share."""

    @property
    def dtype(self) -> DType:
        """The dtype of the logits, in which the products accumulate."""
        rows, columns, _ = self
        return wide_type(rows.hidden, rows.teacher_hidden, columns.kernel, columns.teacher_kernel)

    def with_head(self, hidden: Any, kernel: Any, bias: Any) -> "Operands[Params]":
        """These operands, with `hidden`, `kernel` and `bias` replaced."""
        columns = self.columns._replace(kernel=kernel, bias=bias)
        return Operands(self.rows._replace(hidden=hidden), columns, self.params)


def nones(tree: T) -> T:
    """The same tree, with `None` in the place of each array."""
    return jax.tree.map(lambda _: None, tree)


def zero_rows(tree: T, where: Array | None) -> T:
    """Arrays of any dtype with a row for each token, with zeros for the masked tokens."""
    if where is None:
        return tree
    return jax.tree.map(
        lambda x: jnp.where(
            jnp.expand_dims(where, range(where.ndim, x.ndim)), x, jnp.zeros_like(x)
        ),
        tree,
    )
