"""How large the chunks are, on each platform."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxops._src.core.arrays import is_static
from jaxops._src.core.dtypes import float_type
from jaxops._src.core.sharding import AxisName
from jaxops._src.numerics import platform
from jaxops._src.ops.chunked.chunk import ChunkLoss
from jaxops._src.ops.chunked.projection import Projection

T = TypeVar("T")


class _Platform(NamedTuple):
    #: With fewer tokens in a chunk, adding to the kernel's gradient takes longer than the product.
    tokens: int
    #: The logits that a chunk aims for.
    logits: int
    #: Whether products of bfloat16 are faster than those of float32.
    narrow: bool


_CPU = _Platform(tokens=512, logits=2**23, narrow=False)
_ACCELERATOR = _Platform(tokens=1024, logits=2**27, narrow=True)
_SMALL = 2**20  # so few logits are not worth a second chunk
_LANES = 128  # accelerators multiply tiles of this width
_FEWEST_CLASSES = 256


class Plan(NamedTuple):
    """The size of a chunk along each axis, where `None` is the whole axis."""

    tokens: int | None
    classes: int | None
    narrow: bool
    """Whether the backward products take the logits' cotangent in bfloat16."""


def _even_size(total: Any, limit: int) -> int | None:
    """The size of the fewest equal chunks of at most `limit`; `None` if one will do."""
    if not is_static(total):
        return limit
    if total <= limit:
        return None
    step = _LANES if limit >= 2 * _LANES else 1
    count = math.ceil(total / (limit // step * step))
    return math.ceil(total / count / step) * step


@dataclass(frozen=True)
class Walk:
    """All that is static about a call."""

    loss: ChunkLoss
    chunk_size: int | None
    axis_name: AxisName
    #: The devices over which the compiler may split the classes.
    devices: int
    #: Whether tokens may be sorted and sliced: their number is known, and one device holds all.
    moves_tokens: bool

    def _plan(self, on: _Platform, p: Projection, whole_rows: bool, masks: bool) -> Plan:
        tokens, classes = math.prod(p.hidden.shape[:-1]), p.kernel.shape[1]
        exact = jax.config.jax_default_matmul_precision in ("highest", "float32")
        narrow = on.narrow and not exact and float_type(p.hidden, p.kernel) == jnp.bfloat16
        rows = max(on.tokens, _SMALL // classes) if is_static(classes) else on.tokens
        if whole_rows:
            if is_static(classes) and not masks:  # a small chunk is more often all masked
                rows = max(rows, min(on.logits // classes, tokens // 8))
            return Plan(_even_size(tokens, self.chunk_size or rows), None, narrow)
        height = None
        if masks and self.moves_tokens:
            height = _even_size(tokens, min(rows, self.chunk_size or rows))
        width = self.chunk_size or _FEWEST_CLASSES * 4
        if self.chunk_size is None and is_static(tokens, classes):
            height_or_all = max(1, height or tokens)
            # An eighth at most, so that a chunk's share of the kernel's gradient is small too.
            width = min(on.logits * self.devices // height_or_all, -(-classes // 8))
            width = max(width, _FEWEST_CLASSES, _SMALL // max(1, tokens, p.kernel.shape[0]))
        return Plan(height, _even_size(classes, width), narrow)

    def planned(
        self, fun: Callable[[Plan], T], p: Projection, *, whole_rows: bool, masks: bool
    ) -> T:
        """Calls `fun` with the plan for the platform that the program is lowered for."""
        return platform.tuned(
            fun, *(self._plan(on, p, whole_rows, masks) for on in (_CPU, _ACCELERATOR))
        )
