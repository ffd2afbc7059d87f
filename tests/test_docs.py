"""Every docstring example, and every Python block of the README and the manual, runs."""

import doctest
import pkgutil
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

import jaxops
from scripts import write_reference
from tests.helpers import run_page

matplotlib.use("agg")

ROOT = Path(__file__).parents[1]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jaxops, jaxops.debug, jaxops.plotting, jaxops.rules, jaxops.testing)
    for name in module.__all__
}
RECORDS = ("jaxops.BatchStats", "jaxops.debug.Finding")  # they need no example
FRAMEWORKS = ["jaxops.nnx.convert", "jaxops.equinox.convert", "jaxops.optax.clip_by_global_norm"]
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in p.read_text()
]


@pytest.fixture(autouse=True)
def _short_numbers():
    with np.printoptions(precision=4, suppress=True):
        yield


@pytest.mark.parametrize("name", [name for name in PUBLIC if name not in RECORDS] + FRAMEWORKS)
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


def test_the_reference_lists_every_public_name():
    listed = write_reference.names(write_reference.OPS, write_reference.TOOLS)
    assert sorted(f"jaxops.{name}" for name in listed) == sorted(PUBLIC)


def test_the_reference_is_not_stale():
    fresh = write_reference.PAGE.read_text(encoding="utf-8") == write_reference.page()
    assert fresh, "run `python scripts/write_reference.py`"
