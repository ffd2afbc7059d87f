"""The divergence of a student's output layer from a teacher's."""

import numbers
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import public
from jaxops._src.core.sharding import AxisName
from jaxops._src.fused_losses.engine.loss import ChunkLoss, LossResults, TileCotangents, Tiles
from jaxops._src.fused_losses.engine.mesh import ClassAxis, LogitsSharding
from jaxops._src.fused_losses.engine.operands import ClassArrays, Operands, TokenArrays
from jaxops._src.fused_losses.engine.run import chunked
from jaxops._src.fused_losses.engine.tile import Tile
from jaxops._src.fused_losses.heads import Head, check_classes, check_head
from jaxops._src.fused_losses.scaling import Scaling, check_scaling, rescale, rescale_backward
from jaxops._src.ops.losses import comparison
from jaxops._src.ops.losses.comparison import KL, Divergence, Pair, Sums
from jaxops._src.ops.losses.divergences import check_js
from jaxops._src.ops.losses.reduction import Reduction

T = TypeVar("T")


class _DistillationParams(NamedTuple):
    """The real-valued options of the loss, or their cotangents."""

    teacher_softcap: Array | None
    student: Scaling
    divergence: Divergence

    @property
    def teacher(self) -> Scaling:
        return self.student._replace(softcap=self.teacher_softcap)


class _Comparison(NamedTuple):
    pair: Pair
    total: Sums


@dataclass(frozen=True)
class _Distillation(ChunkLoss[_DistillationParams, _Comparison]):
    student_first: bool

    def _ordered(self, teacher: T, student: T) -> tuple[T, T]:
        return (student, teacher) if self.student_first else (teacher, student)

    def _logits(self, tile: Tile, params: _DistillationParams) -> tuple[Array, Array]:
        teacher = rescale(tile.teacher_logits, params.teacher)
        return self._ordered(teacher, rescale(tile.logits, params.student))

    def summarize(self, tiles: Tiles, params: _DistillationParams) -> _Comparison:
        def normalize(tile: Tile) -> Pair:
            return comparison.normalize(*self._logits(tile, params), 1, tile.products.dtype)

        def sums(tile: Tile) -> Sums:
            return comparison.sums(params.divergence, *self._logits(tile, params), pair, 1)

        pair = tiles(normalize, comparison.merge)
        return _Comparison(pair, tiles(sums, lambda a, b: jax.tree.map(jnp.add, a, b)))

    def value(
        self, summary: _Comparison, labels: Array, params: _DistillationParams
    ) -> tuple[LossResults, None]:
        return LossResults(comparison.value(*summary)), None

    def backward(
        self, g: LossResults, summary: _Comparison, tile: Tile, params: _DistillationParams
    ) -> TileCotangents[_DistillationParams]:
        a, b = self._logits(tile, params)
        da, db, ddivergence = comparison.backward(params.divergence, g.losses, a, b, *summary)
        dteacher, dstudent = self._ordered(da, db)
        dx, of_student = rescale_backward(dstudent, tile.logits, params.student)
        _, of_teacher = rescale_backward(dteacher, tile.teacher_logits, params.teacher)
        shared = jax.tree.map(jnp.add, of_student.temperature, of_teacher.temperature)
        dparams = _DistillationParams(
            of_teacher.softcap, of_student._replace(temperature=shared), ddivergence
        )
        return dx, dparams, None

    def label_derivative(self, params: _DistillationParams) -> Array | float:
        return params.student.gain


def _check_teacher(op: str, student: Head, teacher: Head, may_differ: bool) -> None:
    tokens, width = student.hidden.shape[:-1], student.kernel.shape[1]
    if teacher.hidden.shape[:-1] != tokens:
        raise ValueError(
            f"{op}: `teacher_hidden` must have the tokens of `hidden`, {tokens}, before its "
            f"features, got shape {teacher.hidden.shape}"
        )
    if teacher.kernel.shape[1] != width and not may_differ:
        raise ValueError(
            f"{op}: `teacher_kernel` must have the {width} classes of `kernel`, got shape "
            f"{teacher.kernel.shape}; kernels that are padded differently need `num_classes`, and "
            "cannot be split by `vocab_axis_name`"
        )


@public
def linear_distillation_loss(
    hidden: ArrayLike,
    kernel: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_kernel: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    teacher_softcap: ArrayLike | None = None,
    divergence: Literal["kl", "reverse_kl", "js"] = "kl",
    beta: ArrayLike = 0.5,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    num_classes: int | None = None,
    chunk_size: int | None = None,
    vocab_axis_name: AxisName = None,
    logits_sharding: LogitsSharding = None,
) -> Array:
    """The divergence between a teacher's and a student's softmax, without holding their logits.

    The student's logits are `hidden @ kernel + bias`, then capped, then divided by the temperature,
    and the teacher's likewise. The teacher gets no gradient. There is no factor of `temperature²`.

    The result is never negative, and inf where `softmax_kl_divergence` is. A student that equals
    its teacher need not get exactly 0, because a GPU may round the two products differently. Its
    loss is then below the square of that rounding error: about 1e-14 for float32 logits near 1.

    Args:
        hidden: The student's last hidden states, of shape `(..., features)`.
        kernel: Its output projection, of shape `(features, vocabulary)`.
        teacher_hidden: The teacher's states for the same tokens, of any width.
        teacher_kernel: Its projection onto the same vocabulary.
        bias: One offset for each of the student's classes; -inf masks a class.
        softcap: Turns the student's logits into `softcap·tanh(logits / softcap)`.
        teacher_bias: As `bias`, for the teacher.
        teacher_softcap: As `softcap`, for the teacher.
        divergence: `"kl"` is KL(teacher ‖ student), `"reverse_kl"` is KL(student ‖ teacher), and
            `"js"` is `softmax_js_divergence`.
        beta: For `"js"`, the teacher's share of the mixture, strictly between 0 and 1.
        temperature: A positive number that divides both sets of logits.
        where: Selects the tokens that count.
        weights: A number for each token, which multiplies its loss and gets its gradient.
        reduction: As in `linear_cross_entropy`.
        num_classes: As in `linear_cross_entropy`. The two kernels may then differ in width.
        chunk_size: As in `linear_cross_entropy`.
        vocab_axis_name: An axis of `shard_map` over which both kernels are split alike.
        logits_sharding: As in `linear_cross_entropy`. It holds for both sets of logits.

    See also:
        `softmax_kl_divergence`, `softmax_js_divergence`, `linear_loss`

    Examples:
        >>> student, teacher = jnp.zeros((4, 2)), jnp.array([[1.0, 0.0]])
        >>> print(jaxops.linear_distillation_loss(jnp.ones((1, 4)), student, [[1.0]], teacher))
        [0.1109]
    """
    op = "linear_distillation_loss"
    student, axis = check_head(op, hidden, kernel, bias), ClassAxis.named(op, vocab_axis_name)
    teacher = check_head(op, teacher_hidden, teacher_kernel, teacher_bias, "teacher_")
    _check_teacher(op, student, teacher, may_differ=num_classes is not None and axis.size == 1)
    divergence_name = check.option(op, "divergence", divergence, ("kl", "reverse_kl", "js"))
    if divergence_name != "js" and not (isinstance(beta, numbers.Real) and beta == 0.5):
        raise ValueError(f'{op}: `beta` needs `divergence="js"`, got {divergence!r}')
    of_teacher = check_scaling(op, teacher_softcap, temperature, "teacher_")
    settings = _DistillationParams(
        lax.stop_gradient(of_teacher.softcap),
        check_scaling(op, softcap, temperature),
        check_js(op, beta) if divergence_name == "js" else KL(),
    )
    mask = check.mask(op, where, student.hidden.shape[:-1])
    rows = TokenArrays(student.hidden, where=mask, teacher_hidden=teacher.hidden)
    columns = ClassArrays(student.kernel, student.bias, teacher.kernel, teacher.bias)
    results, _ = chunked(
        op,
        _Distillation(student_first=divergence_name == "reverse_kl", passes=2),
        Operands(rows, columns, settings),
        weights=weights,
        reduction=reduction,
        num_classes=check_classes(op, num_classes, student, teacher, slices=axis.size).if_padded,
        chunk_size=chunk_size,
        axis=axis,
        logits_sharding=logits_sharding,
    )
    return results.losses
