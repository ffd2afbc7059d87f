"""The divergence of a student's output layer from a teacher's."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import public
from jaxops._src.core.sharding import AxisName
from jaxops._src.numerics.exponentials import LogitStats
from jaxops._src.numerics.slices import Slices
from jaxops._src.ops.chunked.engine.devices import ClassAxis, LogitsSharding
from jaxops._src.ops.chunked.engine.loss import Operands, Results, Tiles, Traits
from jaxops._src.ops.chunked.engine.run import chunked
from jaxops._src.ops.chunked.engine.tile import Tile
from jaxops._src.ops.chunked.heads import check_head
from jaxops._src.ops.chunked.scaling import Scaling, check_scaling, rescale, rescale_backward
from jaxops._src.ops.losses import comparison
from jaxops._src.ops.losses.comparison import JS, KL, Divergence
from jaxops._src.ops.losses.reduction import Reduction
from jaxops._src.ops.losses.summary import Summary, merge, unlabelled

T = TypeVar("T")

#: Each divergence, and whether the student is its first argument.
_DIVERGENCES = {"kl": (KL, False), "reverse_kl": (KL, True), "js": (JS, False)}


class _Comparison(NamedTuple):
    p_stats: LogitStats
    q_stats: LogitStats
    sums: list[Array]


@dataclass(frozen=True)
class _Distillation:
    divergence: Divergence
    student_first: bool
    traits = Traits(passes=2)

    def _ordered(self, teacher: T, student: T) -> tuple[T, T]:
        return (student, teacher) if self.student_first else (teacher, student)

    def _logits(self, tile: Tile, scaling: Scaling) -> tuple[Array, Array]:
        return self._ordered(rescale(tile.fixed_logits, scaling), rescale(tile.logits, scaling))

    def summarize(self, tiles: Tiles, params: Scaling) -> _Comparison:
        def normalize(tile: Tile) -> list[Summary]:
            both = self._logits(tile, params)
            return [unlabelled(comparison.stats(Slices(x, (1,)))) for x in both]

        p, q = (each.stats for each in tiles(normalize, lambda a, b: list(map(merge, a, b))))
        sums = tiles(
            lambda tile: self.divergence.sums(*self._logits(tile, params), p, q, 1),
            lambda a, b: jax.tree.map(jnp.add, a, b),
        )
        return _Comparison(p, q, sums)

    def value(self, summary: _Comparison, labels: Array, params: Scaling) -> tuple[Results, None]:
        return Results(self.divergence.value(*summary)), None

    def backward(
        self, g: Results, summary: _Comparison, tile: Tile, params: Scaling
    ) -> tuple[Array, Scaling]:
        (a, b), (p, q, sums) = self._logits(tile, params), summary
        both = self.divergence.backward(g.losses, a, b, p, q, sums)
        dteacher, dstudent = self._ordered(*both)
        dx, dparams = rescale_backward(dstudent, tile.logits, params)
        _, through_teacher = rescale_backward(dteacher, tile.fixed_logits, params)
        return dx, jax.tree.map(jnp.add, dparams, through_teacher)

    def label_slope(self, params: Scaling) -> Array | float:
        return params.gain


@public
def linear_distillation_loss(
    hidden: ArrayLike,
    kernel: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_kernel: ArrayLike,
    *,
    divergence: Literal["kl", "reverse_kl", "js"] = "kl",
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    chunk_size: int | None = None,
    vocab_axis_name: AxisName = None,
    logits_sharding: LogitsSharding = None,
) -> Array:
    """The divergence between a teacher's and a student's softmax, without holding their logits.

    The student's logits are `hidden @ kernel / temperature`, and the teacher's likewise. The
    teacher gets no gradient. There is no factor of `temperature²`. The result is never negative.

    Args:
        hidden: The student's last hidden states, of shape `(..., features)`.
        kernel: Its output projection, of shape `(features, vocabulary)`.
        teacher_hidden: The teacher's states for the same tokens, of any width.
        teacher_kernel: Its projection onto the same vocabulary.
        divergence: `"kl"` is KL(teacher ‖ student), `"reverse_kl"` is KL(student ‖ teacher), and
            `"js"` is `softmax_js_divergence`.
        temperature: A positive number that divides both sets of logits.
        where: Selects the tokens that count.
        weights: A number for each token, which multiplies its loss and gets its gradient.
        reduction: As in `linear_cross_entropy`.
        chunk_size: As in `linear_cross_entropy`.
        vocab_axis_name: An axis of `shard_map` over which both kernels are split alike.
        logits_sharding: As in `linear_cross_entropy`. It holds for both sets of logits.

    Examples:
        >>> student, teacher = jnp.zeros((4, 2)), jnp.array([[1.0, 0.0]])
        >>> print(jaxops.linear_distillation_loss(jnp.ones((1, 4)), student, [[1.0]], teacher))
        [0.1109]
    """
    op = "linear_distillation_loss"
    student = check_head(op, hidden, kernel)
    teacher = check_head(op, teacher_hidden, teacher_kernel, prefix="teacher_")
    tokens = student.hidden.shape[:-1]
    if teacher.hidden.shape[:-1] != tokens:
        raise ValueError(
            f"{op}: `teacher_hidden` must have the tokens of `hidden`, {tokens}, before its "
            f"features, got shape {teacher.hidden.shape}"
        )
    if teacher.kernel.shape[1] != student.kernel.shape[1]:
        raise ValueError(
            f"{op}: `teacher_kernel` must have the {student.kernel.shape[1]} classes of "
            f"`kernel`, got shape {teacher.kernel.shape}"
        )
    results, _ = chunked(
        op,
        _Distillation(*_DIVERGENCES[check.option(op, "divergence", divergence, _DIVERGENCES)]),
        Operands(student, check_scaling(op, temperature=temperature), teacher),
        where=check.mask(op, where, tokens),
        weights=weights,
        reduction=reduction,
        chunk_size=chunk_size,
        axis=ClassAxis.named(op, vocab_axis_name),
        logits_sharding=logits_sharding,
    )
    return results.losses
