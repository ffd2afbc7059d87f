"""Imports point down, and the modules named `platform` hold all that depends on it."""

import re
from pathlib import Path

import jaxops

SOURCE = Path(jaxops.__file__).parent / "_src"
LAYERS = [
    *("core", "jaxprs", "numerics", "guard", "ops", "rows", "fused_losses", "chunk"),
    *("checking", "debugging", "frameworks"),
]


def test_imports_point_down():
    for height, layer in enumerate(LAYERS):
        text = "".join(file.read_text() for file in (SOURCE / layer).rglob("*.py"))
        imported = set(re.findall(r"^from jaxops\._src\.(\w+)", text, re.MULTILINE))
        assert imported, layer
        assert imported <= set(LAYERS[: height + 1]), layer


def test_only_its_modules_know_the_platform():
    tuning = re.compile("platform_dependent|default_backend|lax.optimization_barrier")
    found = {f for f in SOURCE.rglob("*.py") if tuning.search(f.read_text())}
    assert found == {SOURCE / "core/platform.py", SOURCE / "numerics/platform.py"}
