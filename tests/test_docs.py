"""The examples of the docstrings and the pages run, and the reference lists every public name."""

import doctest
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

import jaxops
from tests.helpers import run_page

matplotlib.use("agg")

ROOT = Path(__file__).parents[1]
MODULES = ["jaxops", *(f"jaxops.{p.stem}" for p in sorted(ROOT.glob("jaxops/[!_]*.py")))]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jaxops, jaxops.debug, jaxops.plotting, jaxops.rules, jaxops.testing)
    for name in module.__all__
}
_REPORTS = "ChunkedArray", "Finding", "MemoryEntry", "MemoryReport"
RECORDS = ("jaxops.BatchStats", *(f"jaxops.debug.{x}" for x in _REPORTS))  # they need no example
FRAMEWORKS = ["jaxops.nnx.convert", "jaxops.equinox.convert", "jaxops.optax.clip_by_global_norm"]
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in p.read_text()
]


@pytest.fixture(autouse=True)
def _short_numbers():
    with np.printoptions(precision=4, suppress=True):
        yield


@pytest.mark.parametrize("name", [name for name in PUBLIC if name not in RECORDS] + FRAMEWORKS)
@pytest.mark.full
def test_docstring(name):
    if "nnx" in name:
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    doc = (PUBLIC.get(name) or pkgutil.resolve_name(name)).__doc__
    names = {"jax": jax, "jnp": jnp, "jaxops": jaxops}
    examples = doctest.DocTestParser().get_doctest(doc, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted > 0
    assert failed == 0


@pytest.mark.full
@pytest.mark.parametrize("page", [p for p in PAGES if p.name != "recipes.md"], ids=lambda p: p.name)
def test_page(page):
    run_page(page)  # `test_recipes.py` runs that one


def _rows():
    """The source file and the summary of each name in the tables of the reference."""
    text = (ROOT / "docs/ops.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| \[`([\w.]+)`\]\(\.\./(.*?)\) \| (.*) \|$", text, re.MULTILINE)
    assert len(rows) == len({name for name, *_ in rows})
    return {f"jaxops.{name}": rest for name, *rest in rows}


@pytest.mark.parametrize("module", MODULES)
def test_the_table_has_a_line_for_every_public_name(module):
    if module == "jaxops.nnx":
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    rows = _rows()
    assert {name.rpartition(".")[0] for name in rows} == set(MODULES)
    names = [f"{module}.{name}" for name in pkgutil.resolve_name(module).__all__]
    assert {name for name in rows if name.rpartition(".")[0] == module} == set(names)
    for name in names:
        summary = re.sub("</?code>", "`", rows[name][1]).replace("&#124;", "|")
        assert summary == inspect.getdoc(pkgutil.resolve_name(name)).partition("\n")[0]


def test_a_name_links_to_the_file_that_defines_it():
    for page in ROOT.glob("docs/*.md"):
        links = re.findall(r"\[`([\w.]+)`\]\(\.\./(.*?\.py)\)", page.read_text(encoding="utf-8"))
        for name, file in links:
            definition = rf"^(def|class) {name.rpartition('.')[2]}\b"
            source = (ROOT / file).read_text(encoding="utf-8")
            assert re.search(definition, source, re.MULTILINE), (page.name, name)


@pytest.mark.full
def test_the_rendered_reference_has_an_entry_for_every_line(tmp_path):
    pytest.importorskip("mkdocstrings")
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--quiet", "--site-dir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    html = (tmp_path / "ops/index.html").read_text(encoding="utf-8")
    assert re.findall(r'<h3 id="(jaxops\.[\w.]+)"', html) == list(_rows())
    assert '<a href="#safe_sqrt"><code>safe_sqrt</code></a>' in html.partition("see-also")[2]
