"""Every docstring example, and every Python block of the README and the manual, runs."""

import contextlib
import doctest
import io
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

import jaxops

matplotlib.use("agg")

ROOT = Path(__file__).parents[1]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jaxops, jaxops.plotting)
    for name in module.__all__
}
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in p.read_text()
]


@pytest.fixture(autouse=True)
def _short_numbers():
    with np.printoptions(precision=4, suppress=True):
        yield


@pytest.mark.parametrize("name", [name for name in PUBLIC if name != "jaxops.BatchStats"])
def test_docstring(name):
    names = {"jax": jax, "jnp": jnp, "jaxops": jaxops}
    examples = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted > 0
    assert failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    """A page's blocks share their names. A `print(...)  # text` must print that text."""
    names = {}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(block, page.name, "exec"), names)
        promised = re.findall(r"^ *print\(.*\)(?:  |\n *)# (.*)$", block, re.MULTILINE)
        assert printed.getvalue().splitlines() == promised


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs/ops.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(PUBLIC)
