"""The divergence of a student's output layer from a teacher's."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import public
from jaxops._src.core.sharding import AxisName
from jaxops._src.numerics.exponentials import LogitStats
from jaxops._src.numerics.slices import Slices
from jaxops._src.ops.chunked.chunk import Chunk, Pass
from jaxops._src.ops.chunked.engine import chunked, vocabulary
from jaxops._src.ops.chunked.projection import check_projection
from jaxops._src.ops.chunked.scaling import Scaling, check_scaling, rescale, rescale_backward
from jaxops._src.ops.losses import comparison
from jaxops._src.ops.losses.comparison import JS, KL, Divergence
from jaxops._src.ops.losses.reduction import Reduction

#: Each divergence, and whether the student is its first argument.
_DIVERGENCES = {"kl": (KL, False), "reverse_kl": (KL, True), "js": (JS, False)}


def _merge_stats(a: LogitStats, b: LogitStats) -> LogitStats:
    row_max = jnp.maximum(a.row_max, b.row_max)
    return a._replace(row_max=row_max, rest=a.rebase(row_max).rest + b.rebase(row_max).rest)


@dataclass(frozen=True)
class _Distillation:
    divergence: Divergence
    student_first: bool
    reads_columns = False

    def _ordered(self, teacher: Any, student: Any) -> tuple[Any, Any]:
        return (student, teacher) if self.student_first else (teacher, student)

    def _logits(self, chunk: Chunk, scaling: Scaling) -> tuple[Array, Array]:
        return jax.tree.map(
            lambda x: rescale(x, scaling), self._ordered(chunk.teacher_logits, chunk.logits)
        )

    @property
    def passes(self) -> list[Pass]:
        def normalize(chunk: Chunk, scaling: Scaling) -> list[LogitStats]:
            axes = (chunk.logits.ndim - 1,)
            return [comparison.stats(Slices(x, axes)) for x in self._logits(chunk, scaling)]

        def compare(chunk: Chunk, scaling: Scaling, stats: Any) -> Any:
            (a, b), (p, q) = self._logits(chunk, scaling), stats
            return self.divergence.sums(a, b, p, q, a.ndim - 1)

        return [
            Pass(normalize, lambda a, b: list(map(_merge_stats, a, b))),
            Pass(compare, lambda a, b: jax.tree.map(jnp.add, a, b)),
        ]

    def value(self, summary: Any, labels: Array, params: Scaling) -> tuple[Array, None]:
        (p, q), sums = summary
        return self.divergence.value(p, q, sums), None

    def backward(self, g: Array, summary: Any, chunk: Chunk, params: Scaling) -> tuple[Array, Any]:
        (a, b), ((p, q), sums) = self._logits(chunk, params), summary
        dteacher, dstudent = self._ordered(*self.divergence.backward(g, a, b, p, q, sums))
        assert chunk.teacher_logits is not None
        dx, dparams = rescale_backward(dstudent, chunk.logits, params)
        _, through_teacher = rescale_backward(dteacher, chunk.teacher_logits, params)
        return dx, jax.tree.map(jnp.add, dparams, through_teacher)

    def steepest(self, params: Scaling) -> Array | float:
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

    Examples:
        >>> student, teacher = jnp.zeros((4, 2)), jnp.array([[1.0, 0.0]])
        >>> print(jaxops.linear_distillation_loss(jnp.ones((1, 4)), student, [[1.0]], teacher))
        [0.1109]
    """
    op = "linear_distillation_loss"
    p = check_projection(op, hidden, kernel)
    teacher = check_projection(op, teacher_hidden, teacher_kernel, prefix="teacher_")
    tokens = p.hidden.shape[:-1]
    if teacher.hidden.shape[:-1] != tokens:
        raise ValueError(
            f"{op}: `teacher_hidden` must have the tokens of `hidden`, {tokens}, before its "
            f"features, got shape {teacher.hidden.shape}"
        )
    if teacher.kernel.shape[1] != p.kernel.shape[1]:
        raise ValueError(
            f"{op}: `teacher_kernel` must have the {p.kernel.shape[1]} classes of `kernel`, got "
            f"shape {teacher.kernel.shape}"
        )
    return chunked(
        op,
        _Distillation(*_DIVERGENCES[check.option(op, "divergence", divergence, _DIVERGENCES)]),
        p._replace(teacher_hidden=teacher.hidden, teacher_kernel=teacher.kernel),
        check_scaling(op, temperature=temperature),
        where=check.mask(op, where, tokens),
        weights=weights,
        reduction=reduction,
        chunk_size=chunk_size,
        axis_name=vocabulary(op, p.kernel, vocab_axis_name)[1],
    )[0]
