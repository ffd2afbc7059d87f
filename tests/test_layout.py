"""Imports point down, and one module holds all that depends on the platform."""

import re
from pathlib import Path

import jaxops

SOURCE = Path(jaxops.__file__).parent / "_src"
LAYERS = ["core", "programs", "numerics", "ops", "checking", "debugging", "frameworks"]


def test_imports_point_down():
    for height, layer in enumerate(LAYERS):
        text = "".join(file.read_text() for file in (SOURCE / layer).rglob("*.py"))
        imported = set(re.findall(r"^from jaxops\._src\.(\w+)", text, re.MULTILINE))
        assert imported, layer
        assert imported <= set(LAYERS[: height + 1]), layer


def test_one_module_knows_the_platform():
    tuning = re.compile("platform_dependent|default_backend|lax.optimization_barrier")
    assert [f.name for f in SOURCE.rglob("*.py") if tuning.search(f.read_text())] == ["platform.py"]
