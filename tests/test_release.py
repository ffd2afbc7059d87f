"""Programs and pickles that were written against a release keep working."""

import base64
import importlib
import io
import pickle
from pathlib import Path

import pytest

import jaxops
from tests.data.record_release import parameters
from tests.helpers import recorded, run_page

RELEASE = recorded("release")
#: The released defaults that gave a wrong number, and what stands in their place.
CORRECTED = {("clip_by_global_norm", "nonfinite"): "'propagate'"}


def _accepts_the_same_calls(new, old):
    """Old parameters keep their places and defaults, and new ones are optional."""
    positional = [p for p in old if p[1] != "KEYWORD_ONLY"]
    added = [p for p in new if p not in old]
    return (
        new[: len(positional)] == positional
        and all(p in new for p in old)
        and all(default is not None or kind == "VAR_KEYWORD" for _, kind, default in added)
    )


@pytest.mark.parametrize("path", RELEASE["signatures"])
def test_a_released_name_takes_its_released_arguments(path):
    module, name = path.split(":")
    if module == "jaxops.nnx":
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    module, released = importlib.import_module(module), RELEASE["signatures"][path]
    assert name in module.__all__
    if released is not None:  # a layer has the arguments of its framework's class
        released = [[p, kind, CORRECTED.get((name, p), default)] for p, kind, default in released]
        assert _accepts_the_same_calls(parameters(getattr(module, name)), released)


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        (lambda x, axis=-1, *, where=None, extra=0: None, True),
        (lambda x, axis=-1, *, where=None, extra: None, False),
        (lambda x, extra=0, axis=-1, *, where=None: None, False),
        (lambda x, axis=0, *, where=None: None, False),
        (lambda x, *, axis=-1, where=None: None, False),
        (lambda x, axis=-1, *, mask=None: None, False),
    ],
)
def test_a_break_would_be_noticed(changed, compatible):
    released = RELEASE["signatures"]["jaxops:softmax"]
    assert _accepts_the_same_calls(parameters(changed), released) == compatible


def test_released_pickles_load():
    first, *later = map(base64.b64decode, RELEASE["pickles"])
    upgrading = run_page(Path(__file__).parents[1] / "CHANGELOG.md")["Upgrading"]
    upgraded = (upgrading(io.BytesIO(stored)).load() for stored in (first, *later))
    for names, stats in (*upgraded, *map(pickle.loads, later)):
        assert all(found is getattr(jaxops, name) for name, found in names.items())
        assert (type(stats), stats) == (jaxops.BatchStats, (1, 2, 3))


@pytest.mark.parametrize("name", jaxops.__all__)
def test_new_pickles_name_no_private_module(name):
    stored = pickle.dumps(getattr(jaxops, name))
    assert b"_src" not in stored
    assert pickle.loads(stored) is getattr(jaxops, name)
