from functools import partial

import mpmath as mp
import numpy as np
import pytest

from jaxops import linear_distillation_loss
from tests.helpers import close, equal, exactly, inf, js_divergence, log_softmax, normal, run

pytestmark = pytest.mark.usefixtures("quick_compile")


def _kl(a, b):
    return sum(mp.exp(p) * (p - q) for p, q in zip(log_softmax(a), log_softmax(b), strict=True))


FORMULAS = {"kl": _kl, "reverse_kl": lambda a, b: _kl(b, a), "js": js_divergence}


@pytest.mark.full
@pytest.mark.parametrize("divergence", FORMULAS)
@pytest.mark.parametrize(
    ("teacher", "student"),
    [
        ([1, 2, 3, 4], [1, 2 + 2**-12, 3, 4]),
        ([1, 2, 3, 4], [1, 2 + 2**-22, 3, 4]),
        ([0, 1, -130], [1, 0, -140]),
        ([21, 0, -2], [20, 1, -2]),
    ],
)
def test_close_distant_and_confident_distributions(divergence, teacher, student):
    def ours(logits):
        both = ([1.0], logits[None], [1.0], np.float32([teacher]))
        return linear_distillation_loss(*both, divergence=divergence, chunk_size=2)

    y, _, derivatives = exactly(FORMULAS[divergence], teacher, student)
    close(run(ours, student, g=1), (y, derivatives), 2e-5, 1e-30)


@pytest.mark.full
@pytest.mark.parametrize("divergence", FORMULAS)
def test_a_student_that_is_its_teacher(rng, divergence):
    both = normal(rng, 9, 4), normal(rng, 4, 7)
    ours = partial(linear_distillation_loss, divergence=divergence, reduction="sum", chunk_size=3)
    y, *grads = run(ours, *both, *both, g=1)
    rounding = 4 * np.finfo(np.float32).eps * np.abs(both[0] @ both[1]).max()
    assert 0 <= y <= 9 * rounding**2
    close(tuple(grads), tuple(map(np.zeros_like, both * 2)), 0, 9 * rounding)


@pytest.mark.full
@pytest.mark.parametrize("chunk_size", [None, 1])
def test_a_class_that_only_the_second_masks_costs_inf(chunk_size):
    def ours(teacher, student, divergence):
        options = {"bias": student, "teacher_bias": teacher, "divergence": divergence}
        return linear_distillation_loss(
            *[[0.0], np.zeros((1, 2))] * 2, **options, chunk_size=chunk_size
        )

    rare, masked = [0, -200], [0, -inf]
    equal(ours(rare, masked, "kl"), inf)
    equal(ours(masked, rare, "reverse_kl"), inf)
    equal(
        (ours(masked, rare, "kl"), ours(masked, masked, "kl"), ours(rare, masked, "js")), (0, 0, 0)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": 0.3}, '`beta` needs `divergence="js"`'),
        ({"beta": 1, "divergence": "js"}, "`beta` must lie strictly"),
        ({"teacher_softcap": 0}, "`teacher_softcap` must be positive"),
        ({"teacher_bias": np.ones(2)}, r"`teacher_bias` must have shape \(7,\)"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        linear_distillation_loss(*[np.ones((2, 4)), np.ones((4, 7))] * 2, **options)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 5), (5, 7)], "`teacher_hidden` must have the tokens"),
        ([(2, 5), (5, 8)], "`teacher_kernel` must have the 7 classes"),
        ([(2, 5), (7, 5)], "`teacher_kernel` must have shape .* transpose"),
    ],
)
def test_a_teacher_that_does_not_fit(shapes, message):
    with pytest.raises(ValueError, match=message):
        linear_distillation_loss(np.ones((2, 4)), np.ones((4, 7)), *map(np.ones, shapes))
