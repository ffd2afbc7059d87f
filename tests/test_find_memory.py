"""`find_memory`: the compiler's count, by the user's lines, with cures that work."""

import inspect
import linecache
import re
import tempfile
from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from jax import lax

import jaxops
from benchmarks import reports
from jaxops._src.debugging.memory import search
from jaxops.debug import find_memory
from jaxops.plotting import plot_memory
from tests.helpers import mesh, temporaries

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.oldest]

MIB = 2**20


def floats(*shape, sharding=None):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)


def code(entry):
    return linecache.getline(entry.filename, entry.line).strip()


def _energy(x):
    scores = x @ x.T
    return jnp.sin(scores).std(1).mean()


def _head(params, labels):
    logits = params["hidden"] @ params["kernel"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


HEAD = {"hidden": floats(8192, 64), "kernel": floats(64, 8192)}, jax.ShapeDtypeStruct((8192,), "i4")


@pytest.mark.full
@pytest.mark.parametrize("name", reports.MODELS)
def test_the_entries_add_up_and_have_lines(name):
    model = reports.MODELS[name]
    report = find_memory(jax.grad(partial(model.loss, lambda block: block)), *model.args)
    arrays, placed = reports.shares(report)
    assert 0.85 <= arrays <= 1.15
    assert placed >= 0.9


def test_a_step_of_terabytes_has_the_compilers_count():
    x = floats(2**20, 8)
    report = find_memory(jax.grad(_energy), x)
    assert report.temporary_bytes == temporaries(jax.grad(_energy), x) > 2**42
    assert (report.argument_bytes, report.result_bytes) == (32 * MIB, 32 * MIB)
    assert abs(sum(x.bytes for x in report.entries) - report.peak_bytes) < 1024
    assert [x.bytes for x in report.entries] == sorted(x.bytes for x in report.entries)[::-1]
    first = report.entries[0]
    assert (first.filename, first.shapes[0]) == (__file__, "f32[1048576,1048576]")
    assert first.cure == "`jaxops.chunk(loss)` computes them in chunks."
    assert f"test_find_memory.py:{first.line}" in repr(report)
    assert f"test_find_memory.py:{first.line}" in report._repr_html_()


def test_what_a_scan_stacks_belongs_to_the_line_in_its_body():
    def step(u, _):
        u = jnp.roll(u, 1, 0)
        return jnp.sin(u), None

    def loss(u):
        return lax.scan(step, u, length=512)[0].sum()

    first = find_memory(jax.grad(loss), floats(256, 256)).entries[0]
    assert (code(first), first.backward) == ("return jnp.sin(u), None", False)
    assert 128 * MIB <= first.bytes < 130 * MIB
    assert "budget=" in first.cure


class _Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Sequential([nn.Sequential([nn.Sequential([nn.Dense(4096), nn.tanh])])])(x)
        return nn.Dense(1)(x)


@pytest.mark.full
def test_the_line_is_the_users_through_flax_optax_and_an_earlier_compilation():
    x, optimizer = floats(8192, 16), optax.adam(1e-3)
    params = jax.eval_shape(_Network().init, jax.random.key(0), x)

    @jax.jit
    def step(params, state, x):
        grads = jax.grad(lambda p: jax.jit(_Network().apply)(p, x).var())(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    args = params, jax.eval_shape(optimizer.init, params), x
    step.lower(*args)
    entries = find_memory(step, *args).entries
    assert "nn.Dense(4096)" in code(entries[0]) or "nn.Dense(1)" in code(entries[0])
    assert {x.filename for x in entries if x.bytes > 2**16 and x.count} == {__file__}
    assert "params['params']['Dense_0']['kernel']" in {x.name for x in entries}


@pytest.mark.full
def test_the_cure_for_logits_works_and_the_report_says_what_is_chunked():
    before = find_memory(jax.grad(_head), *HEAD)
    assert "linear_cross_entropy" in before.entries[0].cure
    assert before.chunked == ()
    limit = 2 ** int(re.search(r"max_bytes=2\*\*(\d+)", before.entries[0].cure)[1])
    after = find_memory(jax.grad(jaxops.chunk(_head, max_bytes=limit)), *HEAD)
    assert after.peak_bytes < before.peak_bytes / 4
    (logits,) = after.chunked
    assert (code(logits), logits.shape) == (
        'logits = params["hidden"] @ params["kernel"]',
        "float32[8192, 8192]",
    )
    assert f"f32[{8192 // logits.chunks}," in after.entries[0].shapes[0]
    assert f"in {logits.chunks} chunks" in repr(after)


@pytest.mark.full
def test_the_chunks_of_a_loop_are_counted():
    def loss(w, x):
        return (jnp.tanh(x @ w) @ w.T).var()

    step = jax.grad(jaxops.chunk(loss, max_bytes=MIB))
    with pytest.warns(UserWarning, match="not much larger"):
        report = find_memory(step, floats(64, 4096), floats(8192, 64))
    assert [x.chunks for x in report.chunked] == [128]  # of 128 MiB


def test_an_array_that_chunk_cannot_take_gets_the_reason():
    report = find_memory(lambda x: jnp.sort(x @ x.T, None)[::4096], floats(4096, 8))
    assert re.fullmatch(
        "`chunk` cannot take them: .* combines or moves the rows.", report.entries[0].cure
    )


@pytest.mark.full
def test_chunk_goes_around_a_vmap_of_gradients():
    def clipped(w, xs):
        grads = jax.vmap(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()), (None, 0))(w, xs)
        return (grads / jnp.linalg.norm(grads, axis=(1, 2), keepdims=True)).sum(0)

    report = find_memory(clipped, floats(256, 256), floats(1024, 4, 256))
    assert "jaxops.chunk(step, max_bytes=" in report.entries[0].cure


def _update(state, rate):
    return jax.tree.map(lambda x: x - rate * jax.grad(lambda x: jnp.sin(x).sum())(x), state)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: partial(f, rate=0.1)], ids=["jit", "in it"]
)
def test_donation_is_offered_and_respected(wrap):
    state = {"w": floats(1024, 1024)}
    plain, donating = (
        find_memory(wrap(jax.jit(_update, donate_argnums=x)), state, rate=0.1) for x in ((), 0)
    )
    assert (plain.result_bytes // MIB, donating.result_bytes // MIB) == (4, 0)
    assert [x.cure.split(".")[0] for x in plain.entries if x.cure] == [
        "They could reuse the memory of `state`"
    ]
    assert [(x.name, x.cure) for x in donating.entries if x.bytes > MIB] == [("state['w']", None)]


def test_a_gradient_is_not_told_to_reuse_its_parameters():
    report = find_memory(jax.grad(lambda w: jnp.sin(w).sum()), floats(1024, 1024))
    assert [x.cure for x in report.entries] == [None] * len(report.entries)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_on_a_mesh_it_counts_one_device(kind):
    with jax.set_mesh(devices := mesh(kind, data=4)):
        x = floats(8192, 64, sharding=jax.NamedSharding(devices, jax.P("data")))
        w = floats(64, 4096, sharding=jax.NamedSharding(devices, jax.P()))
        report = find_memory(jax.grad(lambda w, x: jnp.sin(x @ w).var()), w, x)
    assert report.entries[0].shapes[0] == "f32[2048,4096]"
    assert {x.name: x.bytes for x in report.entries if x.name in ("w", "x")} == {
        "w": MIB,
        "x": MIB // 2,
    }


@pytest.mark.full
def test_an_nnx_step_is_not_run():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Sequential(nnx.Linear(8, 2048, rngs=nnx.Rngs(0)), jnp.sin)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).var())(model))

    report = find_memory(step, model, optimizer, floats(8192, 8))
    assert "model(x)" in code(report.entries[0])
    assert "jaxops.chunk(loss" in report.entries[0].cure
    assert report.result_bytes >= 9 * 2048 * 4
    assert optimizer.step[...] == 0


def test_a_large_constant_counts_as_an_argument(rng):
    table = jnp.asarray(rng.random(2**20, "f4"))
    first = find_memory(lambda i: table[i], jnp.arange(3)).entries[0]
    assert (first.name, first.bytes) == ("a constant", 4 * MIB)
    assert first.line == inspect.currentframe().f_lineno - 2


def test_it_leaves_no_file_and_no_setting_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = dict(jax.config.values)
    assert find_memory(_energy, floats(64, 8)).entries
    assert list(tmp_path.iterdir()) == []
    assert jax.config.values == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda dump: type(dump)(),
        lambda dump: dump._replace(assignment=dump.assignment.replace("(size=", "(bytes=")),
        lambda dump: dump._replace(program=dump.program.replace("%", "")),
    ],
    ids=["none", "other buffers", "other instructions"],
)
def test_a_dump_that_cannot_be_read_gives_no_table(monkeypatch, spoil):
    def spoiled(lowered):
        compiled, dump = original(lowered)
        return compiled, spoil(dump)

    original = search.compile_with_dump
    monkeypatch.setattr(search, "compile_with_dump", spoiled)
    with pytest.warns(RuntimeWarning, match="could not be read"):
        report = find_memory(jax.grad(_energy), floats(512, 8))
    assert report.entries == ()
    assert report.temporary_bytes >= MIB
    assert "could not be read" in repr(report)
    with pytest.raises(ValueError, match="plot_memory: `report` has only totals"):
        plot_memory(report)


def test_the_plot_reaches_the_peak_and_names_the_lines():
    report = find_memory(jax.grad(_energy), floats(2048, 8))
    figure = plot_memory(report)
    top = max(x.get_paths()[0].vertices[:, 1].max() for x in figure.axes[0].collections)
    assert top == pytest.approx(report.peak_bytes / MIB, 0.02)
    assert report.entries[0].label in [x.get_text() for x in figure.legends[0].get_texts()]


def test_bad_input():
    with pytest.raises(TypeError, match="find_memory: `step`"):
        find_memory(3)
    with pytest.raises(TypeError, match="find_memory: `args` must not be traced"):
        jax.jit(partial(find_memory, _energy))(jnp.ones((2, 2)))
    with pytest.raises(TypeError, match="plot_memory: `report`"):
        plot_memory(None)
