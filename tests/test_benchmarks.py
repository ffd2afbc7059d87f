"""The benchmark's own logic. No test here depends on a time."""

import dataclasses
import importlib
import re
import sys

import jax
import numpy as np
import pytest

import jaxops
from benchmarks import accuracy, device, report
from benchmarks.cases import CASES
from benchmarks.chart import chart
from benchmarks.chunked import CHUNKED
from benchmarks.hlo_cost import cost
from benchmarks.race import pose, race
from benchmarks.regressions import worse
from benchmarks.results import Run
from benchmarks.summary import summary
from tests.table import OPS

SIGMOID = next(case for case in CASES if case.op == "sigmoid")


@pytest.mark.parametrize("entry", device.TESTS)
def test_the_tests_for_an_accelerator_exist(entry):
    file, _, name = entry.partition(".py")
    module = importlib.import_module(file.replace("/", "."))
    assert not name or hasattr(module, name.removeprefix("::"))


def test_every_rule_is_raced():
    raced = {case.op for case in CASES + CHUNKED}
    assert raced == {op.name for op in OPS if op.has_rule}


def test_a_wrong_result_of_ours_stops_the_run():
    wrong = dataclasses.replace(SIGMOID, ours=jaxops.softsign)
    with pytest.raises(ArithmeticError, match="sigmoid in float32 is off by"):
        race(pose(wrong, "256", "float32"), ["jaxops"], 1)


def test_a_wrong_peer_is_marked_and_an_absent_one_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "benchmarks.dynet_entrant", None)
    case = dataclasses.replace(SIGMOID, rivals={"lax.map": jax.lax.stop_gradient})
    figures = race(pose(case, "256", "float32"), ["jaxops", "stock", "lax.map", "DyNet"], 1)
    assert [figures[name]["right"] for name in ("jaxops", "stock", "lax.map")] == [1, 1, 0]
    assert figures["DyNet"] == {"missing": True}
    assert figures["jaxops"]["residual_bytes"] == 0
    assert figures["stock"]["residual_bytes"] == 256 * 4


@pytest.mark.full
def test_the_page_on_accuracy_has_a_row_for_each_curve(monkeypatch):
    x = np.ones(1, np.float32)
    for curve in accuracy.CURVES:
        assert jax.eval_shape(curve.stock, x).shape == x.shape, curve.name
    monkeypatch.setattr(accuracy, "CURVES", accuracy.CURVES[:1])
    assert re.search(r"^\| `sqrt`( \| \d\.\d/\S+( \(\d+ NaN\))?){6} \|$", accuracy.page(), re.M)


@pytest.fixture
def run():
    def raced(case, stock):
        entrants = {"jaxops": {"vjp": 0.01}, "stock": {"vjp": stock}, "DyNet": {"missing": True}}
        setting = {"group": "elementwise", "size": "16M", "dtype": "float32"}
        return {"case": case, **setting, "entrants": entrants}

    machine = {"device": "abacus", "backend": "cpu", "python": "3", "versions": {"jax": "1"}}
    races = [raced("elu", 0.08), raced("sqrt", 0.005)]
    return Run({**machine, "races": races, "overheads": {}})


def test_an_estimate_that_has_got_worse_is_named():
    recorded = {"head": {"microseconds": 1000, "branches": 0}}
    assert worse({"head": {"microseconds": 900, "branches": 0}}, recorded) == []
    assert worse({"head": {"microseconds": 1020, "branches": 1}}, recorded) == [
        "head: 1 branches, where 0 are recorded",
        "head: 1020 microseconds, where 1000 are recorded",
    ]
    assert worse({}, recorded) == ["head: estimated or recorded, but not both"]


def test_the_tables_and_the_chart_show_the_ratios(run):
    tables = report.tables([run])
    assert "| `elu` | 10.0 | 8.00 | missing |" in tables
    assert chart([run]).axes[0].collections[0].get_offsets()[:, 0].tolist() == [8, 0.5]


def test_new_tables_replace_only_the_old_ones(tmp_path):
    page = tmp_path / "page.md"
    report.write("old figures", page)
    page.write_text(f"# Title\n{page.read_text()}Method\n")
    report.write("new figures", page)
    text = page.read_text()
    assert text.startswith("# Title\n")
    assert text.endswith("Method\n")
    assert "new figures" in text
    assert "old" not in text


def test_the_baseline_is_the_better_stock_form(run):
    run.record["races"][0]["entrants"]["stock in float32"] = {"vjp": 0.02}
    assert run.ratio("elu") == 2
    race = run.record["races"][0]
    race["case"] = "transformer"
    for entrant, size in zip(("jaxops", "stock", "stock in float32"), (1, 4, 8), strict=True):
        race["entrants"][entrant]["temporary_bytes"] = size * 2**20
    assert "| `transformer` | CPU, measured | 2.00 | 1 | 4 |" in summary([run])


_PROGRAM = """
%add (x: f32[1000000]) -> f32[1000000] {
  %x = f32[1000000]{0} parameter(0)
  ROOT %y = f32[1000000]{0} add(%x, %x)
}

%body (s: f32[1000000]) -> f32[1000000] {
  %s = f32[1000000]{0} parameter(0)
  ROOT %t = f32[1000000]{0} fusion(%s), calls=%add, backend_config={"estimated_cycles":"1500"}
}

ENTRY %main (a: f32[1000000]) -> f32[1000000] {
  %a = f32[1000000]{0} parameter(0)
  ROOT %w = f32[1000000]{0} while(%a), body=%body, backend_config={"known_trip_count":{"n":"10"}}
}
"""


def test_an_estimate_counts_each_turn_of_a_loop():
    assert cost(_PROGRAM, "gpu") == (pytest.approx(10 * (8e6 / 3e12 + 3e-6)), 10, 0, 0)
    assert cost(_PROGRAM, "tpu") == (pytest.approx(10 * 1e-6), 10, 0, 0)


_ON_A_MESH = """
%put (a: f32[1000,1000], i: s32[10], u: f32[10]) -> f32[1000,1000] {
  %a = f32[1000,1000]{1,0} parameter(0)
  %i = s32[10]{0} parameter(1)
  %u = f32[10]{0} parameter(2)
  ROOT %s = f32[1000,1000]{1,0} scatter(%a, %i, %u), to_apply=%second
}

ENTRY %main (x: f32[1000,1000], i: s32[10], u: f32[10]) -> f32[8000,1000] {
  %x = f32[1000,1000]{1,0} parameter(0)
  %i = s32[10]{0} parameter(1)
  %u = f32[10]{0} parameter(2)
  %e = f32[1000,1000]{1,0} custom-call(), custom_call_target="AllocateBuffer"
  %y = f32[1000,1000]{1,0} fusion(%x, %i, %u), calls=%put
  %z = f32[1000,1000]{1,0} all-reduce-start(%y), to_apply=%add
  ROOT %g = f32[8000,1000]{1,0} all-gather(%z), dimensions={0}
}
"""


def test_an_estimate_counts_collectives_and_a_scatter_in_place():
    sent = (2 + 7) * 4e6
    assert cost(_ON_A_MESH, "gpu") == (pytest.approx(sent / 4e11 + 120 / 3e12 + 9e-6), 3, sent, 0)
