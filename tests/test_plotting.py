import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from scipy import special

import jaxops
from jaxops.plotting import plot_error, plot_op
from tests.helpers import close, equal, inf

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _draw_and_close():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")


def _marks(axes):
    return {dots.get_label(): list(dots.get_offsets()[:, 0]) for dots in axes.collections}


def _worst(figure):
    return [[np.nanmax(line.get_ydata()) for line in axes.lines] for axes in figure.axes]


def test_it_draws_the_hand_written_gradient_beside_autodiff():
    def doubled(x):
        return 2 * x

    rule = jax.custom_vjp(doubled)
    rule.defvjp(lambda x: (2 * x, None), lambda _, g: (7 * g,))
    value, gradient = plot_op(rule, [3, 1, 2], compare=doubled).axes
    equal(value.lines[0].get_xydata(), [[1, 2], [2, 4], [3, 6]])
    equal([line.get_ydata() for line in gradient.lines], [[7] * 3, [2] * 3])


def test_nan_and_inf_are_marked_for_each_function():
    figure = plot_op(jaxops.safe_sqrt, [-1, 0, 4], compare=jnp.sqrt)
    assert _marks(figure.axes[0]) == {"jax: sqrt is NaN": [-1]}
    assert _marks(figure.axes[1]) == {"jax: sqrt is NaN": [-1], "jax: sqrt is inf": [0]}
    assert "jaxops: safe_sqrt" in [text.get_text() for text in figure.legends[0].get_texts()]


def test_infinite_points_are_drawn_past_the_others():
    value, _ = plot_op(jaxops.silu, [-inf, -6, 6], compare=jax.nn.silu).axes
    assert _marks(value) == {"jax: silu is NaN": [-7]}


def test_two_forms_of_one_op_keep_their_own_legend_entries():
    figure = plot_op(partial(jaxops.silu, beta=2), compare=jaxops.silu)
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["jaxops: silu", "jaxops: silu (compare)"]


@pytest.mark.parametrize("dtype", ["float16", jnp.bfloat16, "float64"])
def test_the_op_runs_in_the_dtype(dtype):
    line = plot_op(lambda x: x + 0, [0.1], dtype=dtype).axes[0].lines[0]
    equal(line.get_ydata(), np.array([0.1]).astype(dtype))


def test_the_error_is_in_ulp():
    def off_by_four(x):
        return x * (1 + 4 * 2.0**-23)

    figure = plot_error(lambda x: x, lambda x: x, compare=off_by_four, x=[1, 2, 4])
    equal(_worst(figure), [[0, 4], [0, 4]])


@pytest.mark.full
@pytest.mark.parametrize(
    "reference",
    [
        jax.nn.sigmoid,
        special.expit,
        lambda x: (special.expit(x), special.expit(x) * special.expit(-x)),
    ],
    ids=["jax", "scipy", "pair"],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_any_reference_tells_a_good_gradient_from_a_bad_one(reference, dtype):
    figure = plot_error(jaxops.sigmoid, reference, dtype=dtype, compare=jax.nn.sigmoid)
    (value, _), (ours, stock) = _worst(figure)
    assert max(value, ours) <= 8 < 100 < stock


def test_it_marks_where_the_reference_has_the_same_fault():
    def exact(x):
        return special.expit(x), special.expit(x) * special.expit(-x)

    x = [0, 1, 50, 60]  # in float64 too, the stock derivative is 0 from about 37
    doubtful, sure = (plot_error(jax.nn.sigmoid, f, x=x).axes[1] for f in (jax.nn.sigmoid, exact))
    assert ["trusted" in each.get_label() for each in doubtful.collections] == [True]
    equal(np.isnan(doubtful.lines[0].get_ydata()), [0, 0, 1, 1])
    assert not sure.collections
    assert sure.lines[0].get_ydata()[-1] > 1e6


def test_only_a_wrong_nan_is_marked():
    figure = plot_error(lambda x: jnp.sqrt(x - 2), jnp.sqrt, x=[-1, 1, 4])
    close(_marks(figure.axes[0])["op is NaN"], [1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot_op("sigmoid"), "plot_op: `op` must be a function"),
        (lambda: plot_op(jaxops.l2_norm), "plot_op: `op` must return one number for each"),
        (lambda: plot_op(jnp.sin, compare=3), "plot_op: `compare` must be a function"),
        (lambda: plot_op(jnp.sin, []), "plot_op: `x` must hold"),
        (lambda: plot_op(jnp.sin, [1j]), "plot_op: `x` must be an array of real"),
        (lambda: plot_op(jnp.sin, dtype="int32"), "plot_op: `dtype` must be one of"),
        (lambda: plot_error(jnp.sin, None), "plot_error: `reference` must be a function"),
        (lambda: plot_error(jnp.sin, np.sum), "plot_error: `reference` must return"),
        (lambda: plot_error(jnp.sin, np.sin, dtype="half-ish"), "plot_error: `dtype` must be"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_without_matplotlib_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="plot_op needs matplotlib: run `pip install matplotlib`"):
        plot_op(jaxops.sigmoid)


@pytest.mark.full
def test_importing_jaxops_loads_no_matplotlib_and_starts_no_backend():
    program = """
import sys, jax, jaxops
assert callable(jaxops.plotting.plot_op) and "matplotlib" not in sys.modules
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend has started
"""
    subprocess.run([sys.executable, "-c", program], check=True)
