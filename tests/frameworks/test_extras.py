import subprocess
import sys

import pytest

import jaxops

PROGRAM = """
import sys
sys.modules.update(flax=None, equinox=None, optax=None)
import jaxops
for name in ("nnx", "linen", "equinox", "optax"):
    try:
        getattr(jaxops, name)
    except ImportError as error:
        print(str(error).split()[-1])
"""


@pytest.mark.full
def test_jaxops_needs_no_framework_and_names_the_extra_of_each():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split()
    assert printed == [f"`jaxops[{extra}]`" for extra in ("flax", "flax", "equinox", "optax")]


def test_other_names_stay_missing():
    with pytest.raises(AttributeError, match="haiku"):
        _ = jaxops.haiku
