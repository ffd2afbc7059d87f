"""Every op takes ordinary input, and refuses the rest by name."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import (
    by_default,
    close,
    equal,
    for_each,
    for_each_group,
    in_one_program,
    naming,
    one_row_of_each_loop,
    pull,
    run,
)
from tests.table import OPS, shape

pytestmark = [pytest.mark.usefixtures("quick_compile"), one_row_of_each_loop]

PYTREES = ("global_norm", "clip_by_global_norm", "l2_sgd_update")  # to these a list is a tree


def _takes(name):
    return lambda op: name in inspect.signature(getattr(jaxops, op.name)).parameters


def _checks_its_own_arguments(op):
    """Of the rows with loops, one for each op."""
    return not op.has_loops or op is next(other for other in OPS if other.name == op.name)


def _refuses(op, name, error=(TypeError, ValueError)):
    return pytest.raises(error, match=rf"^{op.name}: .*`{re.escape(name)}(\[0\])?`.* must ")


@pytest.mark.full
@for_each_group(default=_checks_its_own_arguments)
def test_lists_and_python_scalars(ops):
    def with_lists(op, _):
        y = op({name: x.tolist() for name, x in op.inputs().items()})
        assert isinstance(y, jax.Array)
        return y

    for op, y in in_one_program(with_lists, [op for op in ops if op.name not in PYTREES]).items():
        with naming(op):
            assert y.dtype == np.float32
            close(y, op.expected[0])


@pytest.mark.full
@for_each_group(default=_checks_its_own_arguments)
def test_integers_and_booleans_count_as_floats(ops):
    def with_each_dtype(op, args):
        ones, dtypes = args[op.data] > 0, (np.float32, np.int32, np.uint8, bool)
        return [op({**args, op.data: ones.astype(dtype)}) for dtype in dtypes]

    for op, (expected, *others) in in_one_program(with_each_dtype, ops).items():
        with naming(op):
            for y in others:
                assert y.dtype == np.float32
                close(y, expected)


@pytest.mark.full
@for_each_group()
def test_an_empty_batch(ops):
    for op, (y, grads) in in_one_program(pull, ops, lambda op: op.inputs(b=0)).items():
        with naming(op):
            assert y.shape == shape(op.out, b=0)
            if op.id != "fold_batch_norm-bias":
                equal((y, grads), (np.zeros(y.shape), jax.tree.map(np.zeros_like, op.inputs(b=0))))


@for_each(lambda op: op.mask == "bf" and op.out == "b")
def test_empty_vectors(op):
    y, _ = run(op, op.inputs(f=0))
    equal(y, np.full(shape("b"), op.fill))


@pytest.mark.full
@for_each()
@pytest.mark.parametrize("enable_x64", [False, True])
def test_strict_promotion_of_dtypes_and_ranks(op, enable_x64):
    args = {k: x.astype(jnp.bfloat16) if k == op.data else x for k, x in op.inputs().items()}
    options = {"where": np.ones(shape(sorted(op.mask)[-1]), bool)} if op.mask else {}
    with (
        jax.enable_x64(enable_x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        y, grads = jax.eval_shape(lambda args: pull(lambda args: op(args, **options), args), args)
    assert y.dtype in (jnp.bfloat16, np.float32)
    assert grads[op.data].dtype == jnp.bfloat16


@pytest.mark.full
@for_each()
@pytest.mark.parametrize("disable_jit", [False, True])
# Without `jit`, only the frame of a rule hides its steps, and each step is a program to compile.
@by_default(lambda op, disable_jit: not disable_jit or op.leads or not op.has_rule)
def test_debug_nans_stays_quiet_at_zero(op, disable_jit):
    args = op.inputs()
    args[op.data][:2] = 0
    options = {"where": np.arange(shape(sorted(op.mask))[-1]) > 0} if op.mask else {}
    if op.labels:
        options |= {"ignore_index": -100}
    labels = {"labels": np.array([0, -100, 1, 2, 3, 4, 5, -100])} if op.labels else {}
    with jax.debug_nans(True), jax.disable_jit(disable_jit):
        found = pull(lambda args: op({**args, **labels}, **options), args)
    assert not any(np.isnan(x).any() for x in jax.tree.leaves(found))


@pytest.mark.full
@for_each(lambda op: _takes("axis")(op) and op.mask == "bf")
@pytest.mark.parametrize("kind", [tuple, np.array])
@by_default(lambda op, kind: kind is tuple or op.leads)
def test_negative_and_several_axes(op, kind):
    def split_features(args):
        args = {k: x.reshape(*x.shape[:-1], 2, 3) if x.ndim else x for k, x in args.items()}
        return op(args, axis=kind([-1, 1])).reshape(shape(op.out))

    close(run(split_features, op.inputs()), op.expected, 1e-4, 2e-5)


@pytest.mark.full
@for_each(lambda op: _takes("axis")(op))
def test_a_leading_axis(op):
    def turn(args):
        return {k: jnp.atleast_2d(x).T if k == "b" else x.T for k, x in args.items()}

    def transposed(args):
        return op(turn(args), axis=0).T

    if op.labels:
        labels = np.arange(8) * 3 % 4

        def transposed(args):
            return getattr(jaxops, op.name)(**turn(args), labels=labels, axis=0)

    close(run(transposed, op.inputs()), op.expected, 1e-4, 2e-5)


@for_each(_takes("keepdims"))
def test_keepdims(op):
    y, grads = run(lambda args: op(args, keepdims=True), op.inputs())
    close((y, grads), (op.expected[0][:, None], op.expected[1]), 1e-4, 2e-5)


@for_each()
def test_complex_and_text_are_refused(op):
    for name, x in op.inputs().items():
        for bad in (x.astype(np.complex64), x.astype(str)):
            with _refuses(op, name, TypeError):
                op({**op.inputs(), name: bad})


@for_each()
def test_a_masked_array_points_to_where(op):
    for name, x in op.inputs().items():
        with pytest.raises(
            TypeError, match=rf"^{op.name}: `{name}(\[0\])?` must .*masked.*`where="
        ):
            op({**op.inputs(), name: np.ma.masked_array(x, np.ones(x.shape, bool))})


def test_masks_are_found_in_lists_and_labels_and_an_empty_one_loses_nothing():
    with pytest.raises(TypeError, match="masked array"):
        jaxops.l2_norm([np.ma.masked_invalid([3, np.nan])])
    with pytest.raises(TypeError, match="`labels` must not be a NumPy masked array"):
        jaxops.softmax_cross_entropy(np.eye(2), np.ma.masked_equal([0, 1], 1))
    close(jaxops.l2_norm(np.ma.masked_invalid([3.0, 4.0])), 5)


class Boxed:
    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __jax_array__(self):
        return self.array


@pytest.mark.full
@for_each_group(default=_checks_its_own_arguments)
def test_what_holds_a_jax_array_works_like_it(ops):
    def boxed(op, args):
        extras = {"where": jnp.array(True)} if op.mask else {}
        extras |= {"labels": jnp.arange(8) * 3 % 4} if op.labels else {}
        return op({k: Boxed(x) for k, x in (args | extras).items()})

    for op, y in in_one_program(boxed, ops).items():
        with naming(op):
            close(y, op.expected[0])


@for_each(lambda op: len(op.args) > 1)
def test_shapes_that_do_not_fit_are_refused(op):
    for name in list(op.args)[1:]:
        with pytest.raises(ValueError, match=rf"^{op.name}: .*`.* must "):
            op({**op.inputs(), name: np.ones((2, 11), np.float32)})


@for_each(lambda op: op.mask)
def test_a_mask_may_not_enlarge_or_weigh(op):
    fitting = shape(sorted(op.mask))
    for bad in (np.ones((*fitting, 1), bool), np.ones((2, *fitting), bool), np.ones(fitting)):
        with _refuses(op, "where"):
            op(op.inputs(), where=bad)


@for_each(lambda op: "targets" in op.args)
def test_a_column_of_targets_does_not_fit_a_vector(op):
    args = {op.data: np.full(4, 0.5), "targets": np.ones((4, 1))}
    with _refuses(op, "targets", ValueError):
        op(args)


BAD_OPTIONS = {
    "axis": [2, -3, 0.5, "rows", (0, 0)],
    "channel_axis": [2, None],
    "out_axis": [-3, 1.0],
    "keepdims": ["yes", None],
    "reduction": ["average", None],
    "rule": ["dynet", True],
    "nonfinite": ["ignore", None],
    "loss": ["hinge"],
    "metric": ["manhattan"],
    "axis_name": ["unbound"],
    "vocab_axis_name": ["unbound"],
    "chunk_size": [0, 1.5],
    "logits_sharding": ["data", jax.P("unbound")],
    "ignore_index": [0.5, [1, 2]],
    "epsilon": [-1e-5],
    "decay": [1.5],
    "max_norm": [-1],
    "label_smoothing": [-0.1, 2],
    "softcap": [0, -1.0, np.float32(0)],
    "temperature": [0, np.float64(-1), np.inf],
    "divergence": ["forward_kl"],
    "with_stats": ["yes"],
    "approximate": ["tanh", None],
    "groups": [0, 4, 1.5],
}


@for_each(lambda op: any(_takes(name)(op) for name in BAD_OPTIONS))
def test_unknown_options_are_refused(op):
    for name in (name for name in BAD_OPTIONS if _takes(name)(op)):
        args = {k: x for k, x in op.inputs().items() if k != name}
        for bad in BAD_OPTIONS[name]:
            with _refuses(op, name):
                op(args, **{name: bad})


MEANINGLESS = {"epsilon": -1e3, "max_norm": -1.0, "softcap": 0.0, "temperature": 0.0}


@pytest.mark.full
@for_each(lambda op: any(_takes(name)(op) for name in MEANINGLESS))
def test_a_traced_parameter_without_a_meaning_gives_nan(op):
    for name in (name for name in MEANINGLESS if _takes(name)(op)):
        args = {k: x for k, x in op.inputs().items() if k != name}

        @jax.jit
        def with_gradients(bad, args=args, name=name):
            return pull(lambda args: op(args, **{name: bad}), args)

        y, grads = with_gradients(MEANINGLESS[name])
        assert np.isnan(y).any(), name
        assert any(np.isnan(g).any() for g in grads.values()), name


@pytest.mark.full
@for_each(lambda op: _takes("weights")(op) and _takes("reduction")(op))
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float64])
def test_weights_do_not_decide_the_dtype_of_a_mean(op, dtype):
    args = op.inputs(b=3) | {"weights": np.array([1, 2, 3], dtype)}
    with jax.enable_x64(dtype == np.float64), jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(lambda: op(args, reduction="mean")).dtype == np.float32
